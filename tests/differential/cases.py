"""The requests that both servers get, in order, and the differences that docs/compatibility.md allows in each."""

from dataclasses import dataclass
from typing import Any

from tests.server.api.wire import CITY, QUESTION


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    body: Any = None  # None is a GET; bytes are sent as they are
    exact: bool = False  # the values must be equal too
    subject: str = ""  # the row of the manual that allows a difference
    differences: tuple[str, ...] = ()  # patterns, each of which must match: "+" is only ours, "-" only theirs


def both_ways(name, path, body, **of_the_stream):
    return [Case(name, path, body), Case(f"{name}, streamed", path, body | {"stream": True}, **of_the_stream)]


def allowed(subject, *differences):
    return {"subject": subject, "differences": differences}


SERVED_HERE = allowed(
    "A history that the template refuses or drops part of", "-status 400", "-body.error*", "+status 200", "+body.*"
)


def not_500(status, kind, *more):
    errors = ("-status 500", "-body.error.type: 'server_error'", f"+status {status}", f"+body.error.type: '{kind}'")
    return allowed("Some bad requests", *errors, *more)


GREEDY = {"temperature": 0, "max_tokens": 4}
TEXT = GREEDY | {"prompt": "1 2 3 4"}
CHAT = GREEDY | {"messages": QUESTION}
WATCHED = {"return_progress": True, "timings_per_token": True}
LONG = "word " * 3000
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Rain.", "parameters": CITY}}]
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CALLED = [
    *QUESTION,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "wet"},
]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]}]
BEGUN = [*QUESTION, {"role": "assistant", "content": "It is"}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]}]
SYSTEM = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}]
FILE = {"filename": "slot.bin"}
OPENAI, ANTHROPIC = "/v1/chat/completions", "/v1/messages"
NO_NULL_EVENT = allowed("A stream of several prompts", "-event(): null", "-first(): null", "+first()*")
NO_PROGRESS_TOKEN = allowed("`tokens` in a progress event", "-first().tokens.item: integer")
EMPTY_INPUT = allowed(
    "The start of a streamed `tool_use` block", "+event(content_block_start).content_block.input: object"
)
OPENAIS_ARRAYS = allowed(
    "`logprobs` of a text completion",
    *(f"+*.logprobs.{name}*" for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")),
)
MORE_METRICS = allowed("Metrics", "+vllm:*", "+manyslot:*", "+last_finished_request_*")

GENERATION = [
    Case("health", "/health", exact=True),
    Case("health, v1", "/v1/health", exact=True),
    Case("props", "/props", **allowed("`/props`", "+body.engine*", "+body.guesses*")),
    Case("props, posted", "/props", {}, exact=True),
    Case("unused slots", "/slots"),
    Case("models", "/v1/models"),
    Case("models, bare", "/models"),
    Case("adapters", "/lora-adapters", exact=True),
    Case("unknown route", "/nothing", exact=True),
    Case("tokenize", "/tokenize", {"content": "Hi<|im_end|> 🦦", "add_special": True}, exact=True),
    Case("tokenize, pieces", "/tokenize", {"content": "Hi 🦦", "with_pieces": True}, exact=True),
    Case("tokenize, plain", "/tokenize", {"content": "<|im_end|>", "parse_special": False}, exact=True),
    Case("tokenize, nothing", "/tokenize", {}, exact=True),
    Case("detokenize", "/detokenize", {"tokens": [1, 4000, 2]}, exact=True),
    Case("template", "/apply-template", {"messages": QUESTION}, exact=True),
    Case("template, parts", "/apply-template", {"messages": PARTS}, exact=True),
    Case("template, prefill", "/apply-template", {"messages": BEGUN}, exact=True),
    Case("template, closed", "/apply-template", {"messages": QUESTION, "add_generation_prompt": False}, exact=True),
    *both_ways("completion", "/completion", TEXT),
    *both_ways("completion, probabilities", "/completion", TEXT | {"n_probs": 2, "return_tokens": True}),
    *both_ways("completion, after sampling", "/completions", TEXT | {"n_probs": 2, "post_sampling_probs": True}),
    *both_ways("completion, several", "/completion", TEXT | {"prompt": ["1 2", [33, "b"]]}, **NO_NULL_EVENT),
    *both_ways("completion, stop", "/completion", TEXT | {"stop": ["6"], "logit_bias": [[9, 0.5]]}),
    *both_ways("completion, progress", "/completion", TEXT | WATCHED, **NO_PROGRESS_TOKEN),
    Case(
        "completion, no tokens",
        "/completion",
        TEXT | {"n_predict": 0, "response_fields": ["tokens_predicted"]},
        exact=True,
        **allowed("`n_predict: 0`", "-body.tokens_predicted: 1", "+body.tokens_predicted: 0"),
    ),
    Case("completion, grammar", "/completion", TEXT | {"grammar": 'root ::= "yes"'}),
    Case("completion, fields", "/completion", TEXT | {"response_fields": ["content", "timings/cache_n", "no"]}),
    Case("completion, in a slot", "/completion", TEXT | {"id_slot": 0}),
    Case("used slots", "/slots"),
    Case("save", "/slots/0?action=save", FILE),
    Case("erase", "/slots/0?action=erase", {}),
    Case("restore", "/slots/0?action=restore", FILE),
    Case("bad slot action", "/slots/0?action=fold", FILE),
    Case("bad slot file", "/slots/0?action=save", {"filename": "a/b"}),
    Case("broken JSON", "/completion", b'{"prompt": '),
    Case("no prompt", "/completion", {}),
    Case("empty prompts", "/completion", {"prompt": []}),
    Case("unknown token", "/completion", {"prompt": [10**6]}),
    Case("wrong type", "/completion", TEXT | {"top_k": "many"}),
    Case(
        "misspelt sampler",
        "/completion",
        TEXT | {"samplers": ["top_q"], "response_fields": ["stop"]},
        **allowed("Fields that cannot be obeyed", "-status 200", "-body.stop: boolean", "+status 400", "+body.error*"),
    ),
    Case("bad grammar", "/completion", TEXT | {"grammar": "root ::= ("}),
    *both_ways("long prompt", "/completion", {"prompt": LONG}),
    *both_ways("text", "/v1/completions", TEXT),
    Case("text, logprobs", "/v1/completions", TEXT | {"logprobs": 2, "n": 2}, **OPENAIS_ARRAYS),
    Case("text, logprobs, streamed", "/v1/completions", TEXT | {"logprobs": 2, "stream": True}, **OPENAIS_ARRAYS),
    Case("text, verbose", "/v1/completions", TEXT | {"verbose": True}),
    *both_ways("text, progress", "/v1/completions", TEXT | WATCHED),
    *both_ways("chat", OPENAI, CHAT),
    *both_ways("chat, to its end", "/chat/completions", CHAT | {"max_tokens": 40, "stop": "Paris"}),
    *both_ways("chat, logprobs", OPENAI, CHAT | {"logprobs": True, "top_logprobs": 2, "n": 2}),
    *both_ways("chat, usage", OPENAI, CHAT | {"stream_options": {"include_usage": True}}),
    *both_ways("chat, progress", OPENAI, CHAT | WATCHED),
    Case("chat, schema", OPENAI, CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}),
    Case("chat, count", f"{OPENAI}/input_tokens", CHAT, exact=True),
    Case("chat, verbose", OPENAI, CHAT | {"verbose": True}),
    Case("chat, no messages", OPENAI, {}),
    Case("chat, no content", OPENAI, {"messages": [{"role": "user"}]}),
    Case("chat, two replies", OPENAI, {"messages": [*BEGUN, BEGUN[-1]], "max_tokens": 2}, **SERVED_HERE),
    Case("chat, bad format", OPENAI, CHAT | {"response_format": {"type": "xml"}}),
    Case("chat, bare top_logprobs", OPENAI, CHAT | {"top_logprobs": 2}),
    Case("chat, long", OPENAI, {"messages": [{"role": "user", "content": LONG}]}),
    Case("chat, image", OPENAI, {"messages": IMAGE}, **not_500(400, "invalid_request_error")),
    Case(
        "chat, two constraints",
        OPENAI,
        CHAT | {"json_schema": {}, "grammar": 'root ::= "a"'},
        **not_500(400, "invalid_request_error"),
    ),
    *both_ways("message", ANTHROPIC, CHAT),
    *both_ways("message, stop", ANTHROPIC, CHAT | {"stop_sequences": [" of"]}),
    Case("message, count", f"{ANTHROPIC}/count_tokens", {"messages": PARTS, "system": SYSTEM}, exact=True),
    Case("message, no messages", ANTHROPIC, {}, **not_500(400, "invalid_request_error", "+body.type: 'error'")),
    Case(
        "message, long",
        ANTHROPIC,
        {"messages": [{"role": "user", "content": LONG}]},
        **allowed("Anthropic errors", "+body.type: 'error'"),
    ),
    Case("embeddings, off", "/v1/embeddings", {"input": "one"}),
    Case("metrics", "/metrics", **MORE_METRICS),
]

# llama-server lets text precede a required call, so the model is shown examples.
EXAMPLE = [
    *QUESTION,
    {"role": "assistant", "content": '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'},
]
CALLING = GREEDY | {"messages": [*EXAMPLE * 3, *QUESTION], "max_tokens": 80, "parallel_tool_calls": False}
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": CITY}]
TOOL_USE = [
    Case("template, tools", "/apply-template", {"messages": CALLED, "tools": TOOLS}, exact=True),
    *both_ways("call", OPENAI, CALLING | {"tools": TOOLS, "tool_choice": "required"}),
    *both_ways(
        "tool use", ANTHROPIC, CALLING | {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "any"}}, **EMPTY_INPUT
    ),
    Case("tools and a grammar", OPENAI, CALLING | {"tools": TOOLS, "grammar": 'root ::= "a"'}),
]

EMBEDDINGS = [
    Case("embeddings", "/v1/embeddings", {"input": ["one", "two"]}),
    Case("embeddings, base64", "/v1/embeddings", {"input": "one", "encoding_format": "base64"}),
    Case("embeddings, bad format", "/v1/embeddings", {"input": "one", "encoding_format": "hex"}),
    Case("embeddings, empty", "/v1/embeddings", {"input": ""}),
    Case("embedding", "/embedding", {"content": "one"}),
    Case("embedding, several", "/embeddings", {"input": ["one", [33, 34]]}),
]

GAP = GREEDY | {"input_prefix": "def one():\n", "input_suffix": "\nprint(one())", "response_fields": ["prompt"]}
INFILL = [
    Case("infill", "/infill", GAP | {"prompt": "  ret", "input_extra": [{"filename": "a", "text": "b"}]}, exact=True),
    Case("infill, cut", "/infill", GAP | {"input_prefix": LONG, "input_suffix": LONG}, exact=True),
    Case("infill, warm-up", "/infill", GAP | {"n_predict": 0, "samplers": [], "response_fields": [""]}, exact=True),
    Case("infill, its sampler", "/infill", GAP | {"samplers": ["top_k", "top_p", "infill"], "response_fields": []}),
    *both_ways("infill, whole reply", "/infill", GAP | {"response_fields": []}),
]
