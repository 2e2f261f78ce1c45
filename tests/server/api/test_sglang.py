from itertools import pairwise

from tests.server.api.wire import stream_data

GREEDY = {"temperature": 0, "max_new_tokens": 6}


def test_shortfins_request(chat_http):
    body = {"text": "1 2 3 4 5 6 7 ", "sampling_params": {"max_completion_tokens": 50, "ignore_eos": True}}
    reply = chat_http.post("/generate", json=body).json()
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 50}
    assert len(reply["output_ids"]) == 50


def test_a_stream_is_cumulative(chat_http):
    body = {"text": "1 2 3 4", "sampling_params": GREEDY, "stream": True, "rid": "mine"}
    *events, done = stream_data(chat_http.post("/generate", json=body))
    assert all(later["text"].startswith(earlier["text"]) for earlier, later in pairwise(events))
    assert [event["meta_info"]["finish_reason"] is None for event in events] == [True] * 5 + [False]
    assert (events[-1]["text"], events[-1]["meta_info"]["id"], done) == (" 5 6 7", "mine", "[DONE]")


def test_a_batch_with_parameters_for_each_prompt(chat_http):
    prompt, (six,) = (chat_http.post("/tokenize", json={"content": text}).json()["tokens"] for text in ("1 2 3 4", "6"))
    each = [GREEDY | {"stop": "6"}, GREEDY | {"stop_token_ids": [six]}, GREEDY | {"regex": "no"}]
    replies = chat_http.post("/generate", json={"input_ids": [prompt] * 3, "sampling_params": each}).json()
    assert [reply["meta_info"]["finish_reason"]["matched"] for reply in replies[:2]] == ["6", six]
    assert (replies[0]["text"], replies[2]["text"]) == (" 5 ", "no")


def test_parameters_must_match_the_prompts(chat_http):
    reply = chat_http.post("/generate", json={"text": ["a", "b"], "sampling_params": [GREEDY]})
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
