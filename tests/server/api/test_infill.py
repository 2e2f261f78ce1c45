"""Filling in the middle. The prompts' layout is the one that llama-server documents for /infill."""

import pytest

from tests.server.talk import parrot_server

# The tiny model has few control tokens, so bytes stand for the marks.
MARKS = {"pre": "<", "suf": ">", "mid": "|", "rep": "@", "sep": "#"}
GAP = {"input_prefix": "12", "input_suffix": "34", "n_predict": 1}
FILES = [{"filename": "a.py", "text": "56"}, {"text": "78"}]


def coder_server(model, marks, *flags):
    overrides = ",".join(f"tokenizer.ggml.fim_{part}_token_id=int:{ord(MARKS[part])}" for part in marks)
    return parrot_server(model, "-c", 256, "-b", 64, "--override-kv", overrides, *flags)


@pytest.fixture(scope="module")
def coder(tiny_model):
    with coder_server(tiny_model, MARKS) as server:
        yield server


def prompt_of(server, **fields):
    reply = server.http.post("/infill", json=GAP | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["prompt"]


def test_other_files_come_before_the_gap(coder):
    assert prompt_of(coder, input_extra=FILES, prompt="9") == "@myproject\n#a.py\n56#tmp\n78#filename\n<129>34|"


def test_the_text_nearest_to_the_gap_is_kept(coder):
    far, near = "0" * 300, "1" * 300
    prompt = prompt_of(coder, input_prefix=far + near, input_suffix=near + far, input_extra=[{"text": far + near}])
    others, file = prompt.split("#filename\n")
    assert file == f"<{near[:48]}>{near[:14]}|"
    assert set(others) == {"1"} and len(others) > 150


def test_llama_vims_warm_up_caches_the_other_files_as_its_next_request_cuts_them(coder):
    others = [{"text": "".join(map(str, range(200))), "time": [1, 2], "filename": "a.py"}]
    shared = {"id_slot": 0, "input_extra": others, "cache_prompt": True, "model": "", "t_max_prompt_ms": 1}
    nothing = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "samplers": []}
    assert coder.http.post("/infill", json=shared | nothing | {"response_fields": [""]}).json() == {}
    fields = {"samplers": ["top_k", "top_p", "infill"], "stop": [], "n_indent": 0, "t_max_predict_ms": 250}
    kept = ["content", "timings/prompt_n", "truncated", "tokens_cached"]
    reply = coder.http.post("/infill", json=shared | GAP | fields | {"response_fields": kept}).json()
    assert list(reply) == kept and reply["tokens_cached"] - reply["timings/prompt_n"] == 160


@pytest.mark.parametrize(("flags", "file"), [((), "<12>34|"), (("--spm-infill",), ">34<12|")])
def test_a_model_without_marks_for_files(tiny_model, flags, file):
    with coder_server(tiny_model, ("pre", "suf", "mid"), *flags) as server:
        assert prompt_of(server, input_extra=FILES[:1]) == f"\n\n--- snippet ---\n\n56{file}"


def test_openais_suffix_fills_in_the_middle(coder):
    body = {"prompt": "12", "suffix": "34"}
    assert coder.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "<12>34|"
    for more in ({"echo": True}, {"prompt": ["1", "2"]}):
        assert "'suffix'" in coder.http.post("/v1/completions", json=body | more).json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"input_suffix": None}, "input_suffix"),
        ({"input_extra": [{}]}, "input_extra[0].text"),
        ({"prompt": 1}, "prompt"),
    ],
)
def test_a_bad_field_is_named(coder, fields, name):
    reply = coder.http.post("/infill", json=GAP | fields)
    assert reply.status_code == 400 and f"'{name}'" in reply.text


def test_the_route_is_off_for_a_model_without_the_tokens(parrot):
    reply = parrot.http.post("/infill", json=GAP)
    assert reply.status_code == 501 and "fill-in-the-middle" in reply.text
