"""Text, spellings and constraints mean the same in every dialect, on a real vocabulary that adds BOS."""

import json
from collections.abc import Callable
from typing import NamedTuple

import pytest

from manyslot.bench.random_model import CHAT_TEMPLATE, write_random_model
from tests.faults.answers import GREEDY, cold_answer, native_server, post, words
from tests.server.talk import complete, streaming

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "hello"}]
BLANKS = [[byte, 100] for byte in b" \t\r\n"]


class Dialect(NamedTuple):
    path: str
    body: Callable  # of a grammar, a limit and stop strings
    whole: Callable
    joined: Callable


def in_chat(events):
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])


DIALECTS = {
    "llama.cpp": Dialect(
        "/completion",
        lambda grammar, limit, stop: {
            "prompt": "hi",
            "grammar": grammar,
            "n_predict": limit,
            "stop": stop,
            "n_probs": 2,
        },
        lambda reply: reply["content"],
        lambda events: "".join(event["content"] for event in events),
    ),
    "openai text": Dialect(
        "/v1/completions",
        lambda grammar, limit, stop: {
            "prompt": "hi",
            "grammar": grammar,
            "max_tokens": limit,
            "stop": stop,
            "logprobs": 2,
        },
        lambda reply: reply["choices"][0]["text"],
        lambda events: "".join(choice["text"] for event in events for choice in event["choices"]),
    ),
    "openai chat": Dialect(
        CHAT,
        lambda grammar, limit, stop: {
            "messages": MESSAGES,
            "grammar": grammar,
            "max_tokens": limit,
            "stop": stop,
            "logprobs": True,
        },
        lambda reply: reply["choices"][0]["message"]["content"],
        in_chat,
    ),
    "anthropic": Dialect(
        "/v1/messages",
        lambda grammar, limit, stop: {
            "messages": MESSAGES,
            "extra_params": {"grammar": grammar},
            "max_tokens": limit,
            "stop_sequences": stop,
        },
        lambda reply: "".join(block["text"] for block in reply["content"]),
        lambda events: "".join(event.get("delta", {}).get("text", "") for event in events),
    ),
    "sglang": Dialect(
        "/generate",
        lambda grammar, limit, stop: {
            "text": "hi",
            "sampling_params": {"ebnf": grammar, "max_new_tokens": limit, "stop": stop},
        },
        lambda reply: reply["text"],
        lambda events: events[-1]["text"],
    ),
}
each_dialect = pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_random_model(tmp_path_factory.mktemp("bos") / "model.gguf", adds_bos=True)
    template = "{% if writes_bos %}{{ bos_token }}{% endif %}" + CHAT_TEMPLATE
    with native_server(model, "-c", 2048, "-t", 1, "--temp", 0, "--chat-template", template) as running:
        yield running


def streamed(server, path, body):
    reply = server.http.post(path, json=body | {"stream": True})
    assert reply.status_code == 200, reply.text
    lines = reply.content.decode().split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]


def whole_and_joined(server, dialect, text, limit, stop=None):
    body = dialect.body(f'root ::= "{text}"', limit, stop)
    return dialect.whole(post(server, dialect.path, **body)), dialect.joined(streamed(server, dialect.path, body))


@each_dialect
def test_whole_characters_survive_wherever_the_limit_falls(server, dialect):
    text = "中🙂é!"
    for limit in range(1, len(text.encode()) + 1):
        assert set(whole_and_joined(server, dialect, text, limit)) == {text.encode()[:limit].decode(errors="replace")}


def test_tgis_tokens_join_to_its_text_wherever_the_limit_falls(server):
    text = "中🙂é!"
    for limit in range(1, len(text.encode()) + 1):
        parameters = {"grammar": {"type": "regex", "value": text}, "max_new_tokens": limit, "top_n_tokens": 2}
        events = streamed(server, "/generate_stream", {"inputs": "hi", "parameters": parameters})
        joined = "".join(event["token"]["text"] for event in events)
        assert joined == events[-1]["generated_text"] == text.encode()[:limit].decode(errors="replace")


@each_dialect
@pytest.mark.parametrize(
    ("text", "limit", "stop", "expected"),
    [("1<2>3", 9, "<2>", "1"), ("1中文2", 9, "文", "1中"), ("1<<2>3", 9, "<2>", "1<"), ("1<2>3", 3, "<2>", "1<2")],
)
def test_a_stop_string_is_never_sent_but_its_mere_beginning_is(server, dialect, text, limit, stop, expected):
    assert whole_and_joined(server, dialect, text, limit, [stop]) == (expected, expected)


@pytest.mark.parametrize("writes_bos", [False, True])
def test_a_chat_has_exactly_one_bos(server, writes_bos):
    plain = "<|endoftext|><|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    with_one_bos = post(server, "/tokenize", content=plain)["tokens"]
    body = {"messages": MESSAGES, "chat_template_kwargs": {"writes_bos": writes_bos}}
    reply = post(server, CHAT, **body, max_tokens=1, logprobs=True)
    assert reply["usage"]["prompt_tokens"] == len(with_one_bos)
    assert (
        reply["choices"][0]["logprobs"]["content"][0]["logprob"] == cold_answer(server, with_one_bos, 1)[0]["logprob"]
    )
    shown = post(server, "/apply-template", **body)["prompt"]
    assert complete(server, shown, n_predict=1)["tokens_evaluated"] == len(with_one_bos)


def test_a_call_with_null_content_and_text_in_parts_lose_no_text(server):
    call = {"id": "call1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "first"}]},
        {"role": "user", "content": [{"type": "text", "text": "second"}, {"type": "text", "text": "third"}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None, "function_call": None},
        {"role": "tool", "tool_call_id": "call1", "content": [{"type": "text", "text": "fourth"}]},
    ]
    prompt = post(server, "/apply-template", messages=messages)["prompt"]
    places = [prompt.index(text) for text in ("first", "second", "third", "weather", "Oslo", "fourth")]
    assert places == sorted(places) and "None" not in prompt and "null" not in prompt
    assert post(server, CHAT, messages=messages, max_tokens=1)["usage"]["completion_tokens"] == 1


@each_dialect
def test_null_is_absent_for_every_setting_that_the_server_lists(server, dialect):
    names = [*server.http.get("/props").json()["default_generation_settings"]["params"]]
    names += ["model", "system", "tools", "tool_choice", "thinking", "metadata", "response_format", "stream_options"]
    body = dialect.body('root ::= "12345"', 3, None)
    assert dialect.whole(post(server, dialect.path, **dict.fromkeys(names) | body)) == "123"


@each_dialect
@pytest.mark.parametrize("headers", [{}, {"content-type": "application/x-www-form-urlencoded"}], ids=["none", "form"])
def test_json_is_served_whatever_its_type_and_broken_json_is_a_400(server, dialect, headers):
    content = json.dumps(dialect.body('root ::= "1&2=%33+"', 20, None))
    assert dialect.whole(server.http.post(dialect.path, content=content, headers=headers).json()) == "1&2=%33+"
    broken = server.http.post(dialect.path, content=content[:-1], headers=headers)
    assert (broken.status_code, broken.json()["error"]["type"]) == (400, "invalid_request_error")
    assert broken.json().get("type") == ("error" if dialect.path == "/v1/messages" else None)


@pytest.mark.parametrize("path", ["/", "/generate_stream"])
def test_broken_json_gets_tgis_own_error(server, path):
    broken = server.http.post(path, content='{"inputs": ')
    assert (broken.status_code, broken.json()["error_type"]) == (422, "validation")


@pytest.mark.parametrize("name", ["n_predict", "max_tokens", "max_completion_tokens"])
def test_text_completions_obey_each_spelling_of_the_limit_and_say_length(server, name):
    body = {"prompt": "hi", "ignore_eos": True, name: 3}
    final, reply = post(server, "/completion", **body), post(server, "/v1/completions", **body)
    assert (final["tokens_predicted"], final["stop_type"]) == (3, "limit")
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (3, "length")


@pytest.mark.parametrize("ignore_eos", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [42]},
        {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2},
        {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]},
    ],
    ids=["number", "array", "object"],
)
def test_json_without_a_limit_ends_with_its_value_although_blanks_are_favoured(server, schema, ignore_eos):
    fields = {"logit_bias": BLANKS, "ignore_eos": ignore_eos}
    final = complete(server, "hi", json_schema=schema, **fields)
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    (choice,) = post(server, CHAT, messages=MESSAGES, response_format=wanted, **fields)["choices"]
    assert (final["stop_type"], choice["finish_reason"]) == ("eos", "stop")
    for text in (final["content"], choice["message"]["content"]):
        json.loads(text)
        assert len(text) < 400 and text == text.rstrip()


@each_dialect
def test_an_invalid_grammar_is_refused_with_its_reason_and_disturbs_no_stream(server, dialect):
    reasons = {'root ::= ("a"': "Expected", 'other ::= "a"': "root", "root ::= absent": "absent"}
    prompt = words("undisturbed", 20)
    with streaming(server, prompt, n_predict=100, **GREEDY) as events:
        for grammar, reason in reasons.items():
            for is_streamed in (False, True):
                reply = server.http.post(dialect.path, json=dialect.body(grammar, 4, None) | {"stream": is_streamed})
                assert reply.status_code == 400 and reason in reply.json()["error"]["message"], reply.text
        *pieces, _ = events
    assert [token for piece in pieces for token in piece["tokens"]] == [
        entry["id"] for entry in cold_answer(server, prompt, 100)
    ]


BROKEN = {"type": "object", "properties": {"a": {"type": "string", "pattern": "["}}, "required": ["a"]}
BROKEN_SCHEMAS = {
    "completion": ("/completion", {"prompt": "hi", "json_schema": BROKEN}),
    "text": ("/v1/completions", {"prompt": "hi", "json_schema": BROKEN}),
    "chat": (
        CHAT,
        {"messages": MESSAGES, "response_format": {"type": "json_schema", "json_schema": {"schema": BROKEN}}},
    ),
    "anthropic": ("/v1/messages", {"messages": MESSAGES, "output_config": {"format": {"schema": BROKEN}}}),
    "sglang": ("/generate", {"text": "hi", "sampling_params": {"json_schema": json.dumps(BROKEN)}}),
    "tgi": ("/", {"inputs": "hi", "parameters": {"grammar": {"type": "json", "value": BROKEN}}}),
}


@pytest.mark.parametrize(("path", "body"), BROKEN_SCHEMAS.values(), ids=BROKEN_SCHEMAS)
def test_a_broken_pattern_is_refused_wherever_a_schema_may_stand(server, path, body):
    reply = server.http.post(path, json=body | {"stream": True, "max_tokens": 4})
    assert reply.status_code == (422 if path == "/" else 400) and "unclosed character class" in reply.text


def test_but_in_a_tool_it_fails_no_chat(server):
    tools = [{"function": {"name": "f", "parameters": BROKEN}}]
    assert server.http.post(CHAT, json={"messages": MESSAGES, "tools": tools, "max_tokens": 4}).status_code == 200
