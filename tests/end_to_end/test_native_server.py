"""The whole path on our own kernels, from a llama.cpp user's command line."""

import json
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from threading import Barrier

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.talk import complete, joined, speaking_to, status, stream, wait_until_idle
from tests.support.server import running_server

COMMAND_LINE = "-b 8192 -ub 128 -p 8082 -c 40960 --no-mmap --threads 48 --parallel 100"


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def server(tiny_model, saves):
    extras = ("--metrics", "--props", "--embeddings", "--pooling", "mean", "--slot-save-path", saves)
    with running_server("-m", tiny_model, *COMMAND_LINE.split(), *extras) as running, speaking_to(running):
        yield running


def random_prompt(seed, length):
    return Random(seed).choices(range(300, 1000), k=length)


def test_p_warns_once_and_gives_the_real_port(server):
    (warning,) = [line for line in server.log().splitlines() if "WARNING -p " in line]
    assert server.url.rpartition(":")[2] in warning and "--port 8082" in warning


def test_the_printed_request_works(server):
    command = server.wait_for(lambda: re.search(r"curl .*\n", server.log()), "a request to paste")[0]
    reply = subprocess.run([*shlex.split(command), "--noproxy", "*"], capture_output=True, check=True)
    assert json.loads(reply.stdout)["tokens_predicted"] > 0


def test_start_up_ends_with_the_model_the_address_the_engine_and_the_memory(server, tiny_model):
    lines = server.wait_for(lambda: re.search(r"Serving (.*)\n  Engine: (.*)\n  Memory: (.*)\n", server.log()), "them")
    assert lines[1].endswith(f"{tiny_model.name} at {server.url}") and lines[2].startswith("native on CPU, with 100")
    now, most, cache, requests = (
        float(number) * (1024 if unit == "G" else 1) for number, unit in re.findall(r"([\d.]+) ([MG])iB", lines[3])
    )
    values = 40960 * 2 * 2 * 2 * 64  # tokens, layers, K and V, heads and their size
    assert 2 * values >> 20 <= cache <= int(re.search(r"KV pool .* up to (\d+) MiB", server.log())[1])
    assert now > 0 and most == pytest.approx(now + cache + requests, abs=105)  # GiB are rounded to a tenth


def test_a_hundred_streams_at_once_get_the_answers_that_they_get_alone(server):
    together = Barrier(100)

    def fields(user):
        return {"n_predict": 256, "ignore_eos": True, "seed": user}

    def as_user(user):
        together.wait()
        return stream(server, random_prompt(user, 32), **fields(user))

    with ThreadPoolExecutor(100) as users:
        streams = list(users.map(as_user, range(100)))
    for *pieces, final in streams:
        assert sum(len(piece["tokens"]) for piece in pieces) == final["tokens_predicted"] == 256
    for user in (0, 57, 99):
        assert complete(server, random_prompt(user, 32), **fields(user))["content"] == joined(streams[user])
    wait_until_idle(server)


def test_completions_share_their_prompt_and_take_consecutive_seeds(server):
    prompt, before = random_prompt("shared", 321), status(server)["totals"]["prompt_tokens"]
    finals = complete(server, prompt, n_cmpl=4, n_predict=8, seed=5, ignore_eos=True)
    assert status(server)["totals"]["prompt_tokens"] - before <= 321 + 3 * 32
    assert len({final["content"] for final in finals}) == 4
    assert complete(server, prompt, n_predict=8, seed=7, ignore_eos=True)["content"] == finals[2]["content"]


def test_bias_probabilities_and_grammars_reach_the_sampler(server):
    final = complete(server, "a", n_predict=2, n_probs=2, post_sampling_probs=True, logit_bias={"500": 1000})
    assert [(entry["id"], entry["prob"]) for entry in final["completion_probabilities"]] == [(500, 1), (500, 1)]
    assert complete(server, "a", grammar='root ::= "yes" | "no"')["content"] in ("yes", "no")
    assert complete(server, "a", json_schema={"enum": [42]})["content"].strip() == "42"


def test_a_slot_is_saved_erased_and_restored(server, saves):
    def act(action, **body):
        return server.http.post(f"/slots/103?action={action}", json=body)

    prompt = random_prompt("saved", 100)
    first = complete(server, prompt, n_predict=1, id_slot=3, temperature=0)
    assert server.http.get("/slots").json()[3].items() >= {"n_prompt_tokens": 100, "is_processing": False}.items()
    saved = act("save", filename="chat.bin").json()
    assert (saved["id_slot"], saved["n_saved"], saved["n_written"]) == (3, 100, (saves / "chat.bin").stat().st_size)
    assert act("erase").json() == {"id_slot": 3, "n_erased": 100}
    assert act("restore", filename="chat.bin").json()["n_restored"] == 100
    again = complete(server, prompt, n_predict=1, temperature=0)
    assert (again["content"], again["timings"]["cache_n"]) == (first["content"], 96)
    for name in ("", "../up", "a/b", "a\\b", "dot.", " lead", "a\0b", "a:b", "é" * 128):
        assert act("save", filename=name).status_code == 400
    assert act("restore", filename="absent").status_code == act("melt").status_code == 400
    assert server.http.post("/slots/x?action=erase").status_code == 400
    assert [path.name for path in saves.iterdir()] == ["chat.bin"]


def test_embeddings_are_normalised_as_asked(server):
    def embedded(**fields):
        replies = server.http.post("/embedding", json={"content": ["one", "two words"], **fields}).json()
        return np.array([reply["embedding"] for reply in replies])

    raw = embedded(embd_normalize=-1)
    assert raw.shape == (2, 1, 256)
    np.testing.assert_allclose(embedded(), raw / np.linalg.norm(raw, axis=2, keepdims=True), atol=1e-6)
    np.testing.assert_allclose(np.abs(embedded(embd_normalize=1)).sum(axis=2), 1, atol=1e-5)


def test_prometheus_reads_the_metrics_and_they_count_what_happened(server):
    def scrape():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    prompt, before = random_prompt("metrics", 70), scrape()
    for _ in range(2):
        complete(server, prompt, n_predict=5, ignore_eos=True)
    after = scrape()
    for name, growth in {
        "llamacpp:prompt_tokens_total": 70 + 6,
        "llamacpp:prompt_tokens_cached_total": 64,
        "llamacpp:tokens_predicted_total": 10,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 8,
        "vllm:iteration_tokens_total_sum": 76 + 8,
    }.items():
        assert after[name] - before[name] == growth, name
    assert (after["last_finished_request_prefill_tokens"], after["last_finished_request_decode_tokens"]) == (6, 4)
    assert after["vllm:kv_cache_usage_perc"] == after["vllm:num_requests_running"] == 0
    assert after["llamacpp:predicted_tokens_seconds"] > 0 == scrape()["llamacpp:predicted_tokens_seconds"]
    reply = server.http.get("/metrics")
    assert reply.headers["content-type"] == "text/plain; version=0.0.4" and "\nllamacpp:n_tokens_max " in reply.text


def test_the_server_describes_itself(server, tiny_model):
    properties = server.http.get("/props").json()
    assert (properties["total_slots"], properties["default_generation_settings"]["n_ctx"]) == (100, 8192)
    assert server.http.post("/props").json() == {"success": True}
    (model,) = server.http.get("/v1/models").json()["data"]
    assert (model["id"], model["meta"]["n_vocab"], model["meta"]["ftype"]) == (str(tiny_model), 1024, "Q4_K - Medium")


def test_the_http_process_loads_no_compiler(server):
    assert "llvmlite" not in Path(f"/proc/{server.process.pid}/maps").read_text()
