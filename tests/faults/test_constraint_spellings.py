"""However a client spells a constraint, it is enforced."""

import pytest

from tests.faults.answers import native_server

CHAT, TEXT, SCHEMA = "/v1/chat/completions", "/v1/completions", {"enum": [42]}
ASK = {"prompt": "hi", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 30}
SPELLINGS = [
    {"response_format": {"type": "json_schema", "json_schema": {"name": "number", "schema": SCHEMA}}},
    {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
    {"response_format": {"schema": SCHEMA}},
    {"structured_outputs": {"json": SCHEMA}},
    {"structured_outputs": {"regex": "42"}},
    {"guided_json": '{"enum": [42]}'},
    {"guided_choice": ["42"]},
    {"regex": "42"},
    {"ebnf": 'root ::= "42"'},
    {"structured_outputs": {"regex": "42"}, "guided_regex": "42"},
    {"response_format": {"type": "json_object"}, "json_schema": SCHEMA},
    {"response_format": {"type": "json_object", "value": SCHEMA}},
    {"guided_grammar": 'root ::= "42"'},
]
ANTHROPIC = {"output_config": {"effort": "low"}, "output_format": {"type": "json_schema", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def server(tiny_model):
    with native_server(tiny_model, "-c", 512, "-t", 1, "--temp", 0) as running:
        yield running


@pytest.mark.parametrize(
    ("path", "fields"),
    [*((path, fields) for path in (CHAT, TEXT, "/completion") for fields in SPELLINGS), ("/v1/messages", ANTHROPIC)],
)
def test_it_is_enforced(server, path, fields):
    reply = server.http.post(path, json=ASK | fields).json()
    (choice,) = reply.get("choices", [reply])
    content = choice.get("text", choice.get("message", choice).get("content"))
    assert (content if isinstance(content, str) else content[0]["text"]).strip() == "42"


@pytest.mark.parametrize(
    "fields", [{"guided_json": "{"}, {"guided_json": "[]"}, {"structured_outputs": {"regex": "("}}]
)
def test_a_broken_one_is_refused(server, fields):
    assert server.http.post(TEXT, json=ASK | fields).status_code == 400


def test_two_that_clash_are_refused(server):
    regex = {"guided_regex": "7"}
    assert server.http.post(CHAT, json=ASK | SPELLINGS[0] | regex).status_code == 400
    assert server.http.post("/v1/messages", json=ASK | ANTHROPIC | {"extra_params": regex}).status_code == 400


@pytest.mark.parametrize("path", [CHAT, TEXT, "/completion"])
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"guided_regex": "7", "json_schema": SCHEMA}, "cannot be combined"),
        ({"grammar": 'root ::= "7"', "guided_regex": "8"}, "only one"),
        ({"json_schema": SCHEMA, "guided_json": {"enum": [7]}}, "only one"),
        ({"guided_choice": []}, "at least one"),
        ({"structured_outputs": {"schema": SCHEMA}}, "not offered"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "a schema is given"),
        ({"response_format": {"type": "json_object", "properties": {}}}, "belongs to a schema"),
    ],
)
def test_none_is_dropped_in_silence(server, path, fields, reason):
    reply = server.http.post(path, json=ASK | fields)
    assert reply.status_code == 400
    assert reason in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, TEXT])
@pytest.mark.parametrize("stream", [False, True])
def test_what_is_not_enforced_is_named_in_a_header(server, path, stream):
    fields = {"response_format": {"schema": {"type": "array", "uniqueItems": True}}, "stream": stream}
    reply = server.http.post(path, json=ASK | fields)
    assert (reply.status_code, reply.headers["X-Manyslot-Unenforced"]) == (200, "uniqueItems")


def test_a_grammar_wins_over_a_schema_as_in_llama_cpp_and_says_so(server):
    reply = server.http.post("/completion", json=ASK | {"grammar": 'root ::= "7"', "json_schema": SCHEMA})
    assert (reply.json()["content"], reply.headers["X-Manyslot-Unenforced"]) == ("7", "json_schema")


@pytest.mark.parametrize(("begun", "rest"), [(" 4", "2"), ("42", ""), ("7", None)])
def test_a_continued_message_is_the_start_of_the_answer(server, begun, rest):
    messages = [*ASK["messages"], {"role": "assistant", "content": begun}]
    reply = server.http.post(CHAT, json=ASK | SPELLINGS[0] | {"messages": messages})
    if rest is None:
        assert reply.status_code == 400 and "begins no answer" in reply.text
    else:
        assert (reply.json()["choices"][0]["message"]["content"] or "") == rest
