import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.server.api.wire import CITY, QUESTION, stream_data


@pytest.fixture(scope="module")
def client(chat_server):
    return InferenceClient(chat_server.url, token="none")


def test_the_hub_client_generates_streams_and_chats(client):
    request = {"max_new_tokens": 4, "details": True, "top_n_tokens": 2, "return_full_text": False}
    whole = client.text_generation("1 2 3 4", **request)
    events = list(client.text_generation("1 2 3 4", **request, stream=True))
    assert whole.generated_text == events[-1].generated_text == " 5 6"
    assert [dict(token) for token in whole.details.tokens] == [dict(event.token) for event in events]
    assert [event.index for event in events] == [1, 2, 3, 4]
    assert [event.top_tokens[0].id for event in events] == [event.token.id for event in events]
    assert (events[-1].details.finish_reason, events[-1].details.input_length) == ("length", 7)
    assert "Paris" in client.chat_completion(QUESTION, max_tokens=10).choices[0].message.content


def test_the_hub_client_raises_its_own_error(client):
    with pytest.raises(ValidationError, match="best_of"):
        client.text_generation("1 2", best_of=2)


def generated(chat_http, inputs, **parameters):
    reply = chat_http.post("/generate", json={"inputs": inputs, "parameters": {"max_new_tokens": 6} | parameters})
    return reply.json()


def test_the_text_keeps_its_stop_string(chat_http):
    reply = generated(chat_http, "1 2 3 4", stop=["5 6"], details=True)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (" 5 6", "stop_sequence")


def test_truncation_keeps_the_end(chat_http):
    assert generated(chat_http, "Some words.\n1 2 3 4", truncate=7) == {"generated_text": " 5 6 7"}


def test_sampling_follows_the_seed(chat_http):
    first, again, other = (generated(chat_http, "Once", temperature=2, seed=seed) for seed in (2**63 + 5, 2**63 + 5, 5))
    assert first == again != other


def test_a_grammar_ends_with_a_special_token(chat_http):
    reply = generated(chat_http, "City:", grammar={"type": "json", "value": CITY}, max_new_tokens=40, details=True)
    assert list(json.loads(reply["generated_text"])) == ["city"]
    assert (reply["details"]["finish_reason"], reply["details"]["tokens"][-1]["special"]) == ("eos_token", True)


def test_a_token_that_ends_inside_a_character_has_no_text(chat_http):
    body = {"inputs": "Otter:", "parameters": {"grammar": {"type": "regex", "value": "🦦"}}}
    *spelled, end = (event["token"] for event in stream_data(chat_http.post("/generate_stream", json=body)))
    assert len(spelled) > 1
    assert [token["text"] for token in spelled] == [""] * (len(spelled) - 1) + ["🦦"]
    assert end["special"]


def test_the_root_route_returns_a_list_with_the_full_text(chat_http):
    reply = chat_http.post("/", json={"inputs": "1 2 3 4", "parameters": {"max_new_tokens": 2, "stop": None}})
    assert reply.json() == [{"generated_text": "1 2 3 4 5"}]


def test_info_gives_the_limits_and_a_longer_prompt_is_refused(chat_http):
    limits = chat_http.get("/info").json()
    assert (limits["max_input_tokens"], limits["max_total_tokens"]) == (2047, 2048)
    reply = chat_http.post("/generate_stream", json={"inputs": "1" * 2048})
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")


@pytest.mark.parametrize("body", [{}, {"inputs": "a", "text": "a"}])
def test_generate_needs_one_dialect(chat_http, body):
    reply = chat_http.post("/generate", json=body)
    assert reply.status_code == 400
    assert all(name in reply.json()["error"]["message"] for name in ("inputs", "text", "input_ids"))
