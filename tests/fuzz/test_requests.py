"""Mutated bodies for every POST route. `MANYSLOT_SEED=N pytest tests/fuzz/test_requests.py` replays one."""

import copy
import json
import os
import re
from collections import Counter
from random import Random

import psutil
import pytest

from manyslot.server.api.app import create_app
from manyslot.server.flags.config import Config
from tests.server.talk import complete, parrot_server, wait_until_idle

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "array", "items": {"$ref": "#/$defs/b"}, "maxItems": 2}, "c": {"enum": [1, "d"]}},
    "required": ["a"],
    "$defs": {"b": {"anyOf": [{"type": "string", "pattern": "^a+$"}, {"type": "integer", "minimum": 0}]}},
}
SAMPLING = {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "seed": 1, "stop": ["zz"], "frequency_penalty": 0.1}
SETTINGS = SAMPLING | {
    **{"max_tokens": 4, "n": 2, "stream": False, "n_probs": 2, "id_slot": -1, "cache_salt": "s", "n_indent": 1},
    **{"samplers": ["top_k", "dry"], "dry_sequence_breakers": ["\n"], "mirostat": 0, "preserved_tokens": ["a"]},
    **{"logit_bias": [[5, 1.5], ["a", False]], "return_progress": True, "timings_per_token": True},
}
TRIGGERS = [{"type": 0, "token": 5}, {"type": 1, "value": "a"}, {"type": 2, "value": "(a|b)+"}]
COMPLETIONS = [
    SETTINGS | {"prompt": "a b", "response_fields": ["content", "timings/cache_n"], "logit_bias": {"5": 1}},
    SETTINGS | {"prompt": [[5, "a"], {"prompt_string": "b"}], "stream": True, "sse_ping_interval": 1},
    {"prompt": "a", "grammar": 'root ::= "a" [b-d]{1,2} root?', "grammar_lazy": True, "grammar_triggers": TRIGGERS},
    {"prompt": [5, 6], "json_schema": SCHEMA},
    {"prompt": ["a é", [5]], "echo": True, "logprobs": 1, "max_tokens": 0, "n": 2, "stream": True},
    {
        **{"prompt": ["a b", [5]], "echo": True, "verbose": True, "max_tokens": 4, "min_tokens": 2, "best_of": 1},
        **{"stop_token_ids": [7], "bad_words": ["c"], "repetition_penalty": 1.1, "skip_special_tokens": False},
        **{"truncate_prompt_tokens": -1, "truncation_side": "right", "logit_bias": [{"token": 5, "bias": None}]},
    },
]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": [1]}'}}
MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "reasoning_content": "b", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "name": "f", "content": "d"},
    {"role": "user", "content": "e"},
]
CHATS = [
    SETTINGS | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"a": 1}},
    {
        "messages": MESSAGES,
        "tools": [{"type": "function", "function": {"name": "f", "description": "g", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        **{"max_tokens": 4, "stream": True, "stream_options": {"include_usage": True}, "reasoning_effort": "low"},
    },
    {"messages": MESSAGES[3:], "prompt_logprobs": 1, "max_tokens": 1},
    {"messages": MESSAGES[3:], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {
        "messages": [
            {"role": "assistant", "function_call": CALL["function"], "refusal": "a"},
            {"role": "function", "name": "f", "content": {"a": 1}},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "b"}, "c"]},
        ],
        **{
            "functions": [{"name": "f"}],
            "echo": True,
            "verbose": True,
            "max_tokens": 4,
            "reasoning": {"effort": "low"},
        },
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"name": "f"}]}},
    },
]
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": [1]}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "c", "content": [{"type": "web_search_result", "url": "d"}]}
ANTHROPIC = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "b"}, USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "d"}, "e"]},
        {"role": "assistant", "content": [USE | {"type": "server_tool_use"}, FOUND, "f"]},
        {"role": "user", "content": [{"type": "document", "title": "g", "source": {"type": "text", "data": "h"}}]},
    ],
    **{"max_tokens": 4, "stop_sequences": ["zz"], "thinking": {"type": "enabled", "budget_tokens": 2}},
}
ANTHROPICS = [
    ANTHROPIC | {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "f"}},
    ANTHROPIC | {"stream": True, "output_config": {"format": {"schema": SCHEMA}}, "extra_params": SAMPLING},
    {
        "messages": [
            {"role": "user", "content": "a"},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}]},
            {"role": "assistant", "content": [USE | {"input": {"c": False, "a": [1]}}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "content": [{"type": "tool_reference", "name": "f"}]}],
            },
        ],
        "tools": [{"name": "ToolSearch"}, {"name": "f", "input_schema": SCHEMA, "defer_loading": True}],
        "max_tokens": 4,
    },
]
FUNCTION = {"type": "function", "name": "f", "description": "g", "parameters": SCHEMA}
CUSTOM = {"type": "custom", "name": "h", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
RESPONSES = [
    {
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "additional_tools", "tools": [CUSTOM]},
            {"role": "user", "content": "b"},
            {"type": "reasoning", "summary": [{"text": "c"}], "encrypted_content": "manyslot:Yw=="},
            {"type": "function_call", "call_id": "c", "namespace": "n", "name": "f", "arguments": '{"a": [1]}'},
            {"type": "custom_tool_call", "call_id": "d", "name": "h", "input": "a"},
            {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "e"}]},
            {"type": "tool_search_output", "call_id": "d", "tools": [FUNCTION]},
        ],
        "tools": [{"type": "namespace", "name": "n", "description": "i", "tools": [FUNCTION]}, {"type": "web_search"}],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "h"}]},
        **{"max_output_tokens": 4, "stream": True, "include": ["reasoning.encrypted_content"], "store": False},
    },
    {
        **{"input": "a", "instructions": "b", "max_output_tokens": 4, "top_logprobs": 2, "metadata": {"c": "d"}},
        **{"text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "reasoning": {"effort": "low"}},
    },
]
TGIS = [
    {"inputs": "a b", "parameters": SAMPLING | {"details": True, "top_n_tokens": 2, "truncate": 2}, "stream": False},
    {"inputs": "a", "parameters": {"max_new_tokens": 4, "grammar": {"type": "json", "value": SCHEMA}}},
]
SGLANGS = [
    {"text": "a b c", "return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 2},
    {"text": ["a", "b"], "rid": ["c", "d"], "sampling_params": [SAMPLING, {"n": 2, "regex": "a+"}], "stream": True},
    {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 4, "stop_token_ids": [7], "json_schema": "{}"}},
]
EMBEDDINGS = [{"input": ["a", [5, 6]], "encoding_format": "base64", "embd_normalize": 2}]
VALID_BODIES = {
    **dict.fromkeys(("/completion", "/completions", "/v1/completions", "/v1/completions/render"), COMPLETIONS),
    **dict.fromkeys(("/chat/completions", "/v1/chat/completions", "/v1/chat/completions/render"), CHATS),
    **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens"), ANTHROPICS),
    **dict.fromkeys(
        ("/responses", "/responses/input_tokens", "/v1/responses", "/v1/responses/input_tokens"), RESPONSES
    ),
    **dict.fromkeys(("/embedding", "/embeddings", "/v1/embeddings"), EMBEDDINGS),
    **dict.fromkeys(("/", "/generate_stream"), TGIS),
    "/generate": [*TGIS, {"inputs": "a b", "parameters": {"decoder_input_details": True}}, *SGLANGS],
    **dict.fromkeys(("/apply-template", "/chat/completions/input_tokens", "/v1/chat/completions/input_tokens"), CHATS),
    "/infill": [
        SAMPLING | {"input_prefix": ["a", 5], "input_suffix": "b", "prompt": "c", "input_extra": [{"text": "d"}]},
    ],
    "/page/markdown": [{"text": "# A\n\n- *b*"}],
    "/tokenize": [{"content": ["a b", 5], "add_special": True, "parse_special": False, "with_pieces": True}],
    "/detokenize": [{"tokens": [5, 6]}],
    "/slots/0?action=save": [{"filename": "a"}],
    "/props": [{"a": 1}],
}
FAILURE_IN_STREAM = re.compile(r'"type":"server_error"|"error_type":"generation"')
ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 2, 0.5, 1e-320, 1e308, -1e308, 2**31, -(2**63), 2**64 - 1, 10**30),
    *("", " ", "\0", "a" * 5000, "🙂", "\ud800", "<|im_end|>", "{{ 1 }}", "(", "a{999999999}", "-1", "[" * 2000),
    *('"\\ud800"', '{"a": NaN}', "1" * 5000, "assistant", "image", "#"),
    *([], [[]], [None], [{}], [""], [-1], [0] * 300, {}, {"": None}, json.loads("[" * 250 + "]" * 250)),
]


def places(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places(holder[key])


KNOWN_FIELDS = [(key, holder[key]) for holder, key in places(VALID_BODIES) if isinstance(key, str)]


def mutate(body, random):
    holder, key = random.choice(list(places(body)) or [({"": 0}, "")])
    name, known = copy.deepcopy(random.choice(KNOWN_FIELDS))
    odd, old = json.loads(json.dumps(random.choice(ODD_VALUES))), holder[key]
    match random.randrange(8):
        case 0:
            del holder[key]
        case 1:
            holder[key] = random.choice([known, [old], {name: old}])
        case 2 if isinstance(old, list | str):
            holder[key] = random.choice([old * 10, old[: len(old) // 2], old[::-1]])
        case 3 if isinstance(holder, dict):
            holder[name] = known
        case _:
            holder[key] = odd


def request_of(seed):
    random = Random(seed)
    path = random.choice(list(VALID_BODIES))
    body = json.loads(json.dumps(random.choice(VALID_BODIES[path])))
    for _ in range(random.choice([1, 1, 2, 4])):
        mutate(body, random)
    text = json.dumps(body).encode()
    if random.random() < 0.05:
        at = random.randrange(len(text))
        text = text[:at] + random.randbytes(random.randrange(3)) + text[at + random.choice([1, len(text)]) :]
    return path, text


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    flags = ("--embeddings", "--pooling", "mean", "--props", "--slot-save-path", tmp_path_factory.mktemp("slots"))
    marks = ",".join(
        f"tokenizer.ggml.fim_{part}_token_id=int:{256 + at}" for at, part in enumerate(("pre", "suf", "mid"))
    )
    with parrot_server(tiny_model, "-np", 4, "-c", 2048, "--override-kv", marks, *flags) as running:
        yield running


def test_every_route_has_bodies_that_it_accepts(server):
    routes = {path for path, methods in create_app(Config()).openapi()["paths"].items() if "post" in methods}
    routes = {path for path in routes if "rerank" not in path}  # they need a reranker: see test_retrieval.py
    assert routes == {path.replace("0?action=save", "{number}") for path in VALID_BODIES}
    for path, bodies in VALID_BODIES.items():
        for body in bodies:
            assert (reply := server.http.post(path, json=body)).status_code == 200, (path, reply.text)


@pytest.mark.parametrize("seeds", [range(600), pytest.param(range(600, 9000), marks=pytest.mark.slow)], ids=str)
def test_no_body_breaks_the_server(server, seeds):
    replayed, statuses = os.environ.get("MANYSLOT_SEED"), Counter()
    for seed in [int(replayed)] if replayed else seeds:
        path, body = request_of(seed)
        try:
            reply = server.http.post(path, content=body, timeout=60)
            assert reply.status_code in (200, 400, 413, 422), reply.text
            assert not FAILURE_IN_STREAM.search(reply.text), reply.text
        except Exception as error:
            raise AssertionError(f"MANYSLOT_SEED={seed} fails: {path} {body[:2000]}\n{server.log()[-3000:]}") from error
        statuses[reply.status_code == 200] += 1
    wait_until_idle(server)
    assert complete(server, "fine")["content"] == "fine"
    assert psutil.Process(server.process.pid).memory_info().rss < 512 << 20
    assert replayed or min(statuses[True], statuses[False]) > len(seeds) // 5, f"the bodies are too alike: {statuses}"
