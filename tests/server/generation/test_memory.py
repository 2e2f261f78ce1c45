"""What open requests hold is counted against one budget, and what outlives them is small."""

import asyncio
import gc
import json
import tracemalloc
from contextlib import contextmanager

import pytest

from manyslot.server.errors import ApiError
from manyslot.server.generation.memory import LEAST_BYTES, MOST_BYTES, Account, RequestMemory
from manyslot.slots.events import Token
from tests.server.in_process import in_process, until
from tests.server.talk import parrot_server

MIB = 1 << 20


@pytest.fixture(scope="module")
def server(tiny_model):
    with parrot_server(tiny_model, "--embeddings", "--pooling", "mean") as running:
        yield running


@contextmanager
def no_collections():
    gc.collect(), gc.disable()
    try:
        yield
    finally:
        gc.enable()


def test_the_budget_follows_the_spare_memory():
    memory, limits = RequestMemory(), []
    for spare_bytes in (-MIB, 1024 * MIB, 1 << 40):
        memory.grow_into(spare_bytes)
        limits.append(memory.limit_bytes)
    assert limits == [LEAST_BYTES, 512 * MIB, MOST_BYTES]


def test_large_requests_leave_room_for_small_ones_and_nothing_passes_the_limit():
    def status_of(size_bytes):
        account = Account(memory)
        account.client = f"client {len(memory.by_client)}"
        try:
            return account.hold(size_bytes, "it") or 200
        except ApiError as error:
            return error.status

    memory = RequestMemory()
    assert [status_of(size * MIB) for size in (49, 48, 1)] == [400, 200, 503]
    assert [status_of(MIB // 4) for _ in range(65)] == [200] * 64 + [503]
    assert memory.held_bytes == memory.limit_bytes


def test_bodies_prompts_and_answers_share_the_budget_and_give_it_back(tiny_model, tmp_path):
    async def scenario():
        async with in_process(tiny_model, "--embeddings") as server:

            async def status_of(path="/completion", **body):
                return (await server.http.post(path, json={"prompt": "a b"} | body)).status_code

            server.middleware.memory.limit_bytes = 4 * MIB
            holder = asyncio.create_task(status_of(padding="z" * 2 * MIB, cache_salt=f"hold:{tmp_path}/go"))
            await until(lambda: server.open_requests.open)
            large = [
                {"padding": "z" * MIB},
                {"prompt": ["a"] * 200},
                {"prompt": "a b " * 40, "n_probs": 128},
            ]
            assert [await status_of(**body) for body in (*large, {})] == [503, 503, 503, 200]
            (tmp_path / "go").touch()
            assert [await holder] + [await status_of(**body) for body in large[:2]] == [200] * 3
            assert await status_of(padding="z" * 3 * MIB) == 413
            assert await status_of(prompt="a b " * 200, n_probs=128) == 400
            assert await status_of("/embedding", content=[[5] * 500] * 20) == 400
            assert server.middleware.memory.held_bytes == 0

    asyncio.run(scenario())


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": ["a"] * 1000, "n_probs": 49152, "n_predict": 5, "ignore_eos": True},
        {"prompt": ["a"] * 1000, "n_probs": 128, "n_predict": 500, "ignore_eos": True},
        {"prompt": ["a"] * 33, "grammar": 'root ::= "a" #'.ljust(250_000, "z"), "n": 5},
        {"prompt": "a", "cache_salt": "z" * 65_537},
    ],
)
def test_what_could_never_fit_is_refused_before_any_work(server, body):
    steps = server.http.get("/status").json()["totals"]["steps"]
    assert server.http.post("/completion", json=body).status_code == 400
    assert server.http.get("/status").json()["totals"]["steps"] == steps


def test_a_finished_request_leaves_no_token_behind_even_without_a_collection(tiny_model):
    async def scenario():
        async with in_process(tiny_model) as server:
            with no_collections():
                for fields in ({}, {"stream": True}, {"cache_salt": "fail"}):
                    await server.http.post("/completion", json={"prompt": "a b c", "n_probs": 2, **fields})
                await until(lambda: not server.engine.busy)
                assert len(server.open_requests.last_in_slot) == 3
                assert not [kept for kept in gc.get_objects() if type(kept) is Token and kept.probabilities]

    asyncio.run(scenario())


def test_a_queued_prompt_takes_under_30_bytes_a_token(tiny_model, tmp_path):
    prompts, tokens = 40, 2000

    async def scenario():
        async with in_process(tiny_model, "-np", prompts // 2, "-c", tokens + 48) as server:
            salt = f"hold:{tmp_path}/go"
            body = json.dumps({"prompt": [300] * tokens, "cache_salt": salt, "cache_prompt": False, "n_predict": 2})
            await server.http.post("/completion", json={"prompt": "a"})
            tracemalloc.start()
            asked = [
                asyncio.create_task(server.http.post("/completion", content=body.encode())) for _ in range(prompts)
            ]
            await until(lambda: len(server.open_requests.open) == prompts and server.engine.load.running)
            held_bytes, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            (tmp_path / "go").touch()
            assert {reply.status_code for reply in await asyncio.gather(*asked)} == {200}
            return held_bytes

    assert asyncio.run(scenario()) < 30 * prompts * tokens


def test_openais_most_inputs_are_embedded_though_the_queue_holds_fewer(server):
    reply = server.http.post("/v1/embeddings", json={"input": ["a"] * 2048}).json()
    assert [entry["index"] for entry in reply["data"]] == list(range(2048))
    assert "the most is 2,048" in server.http.post("/v1/embeddings", json={"input": ["a"] * 2049}).text


@pytest.mark.parametrize(
    ("inputs", "place"),
    [(["a", "", "c"], "input[1]"), (["a", "b", "c " * 70_000], "Input 2:"), ([[1], [-1]], "Input 1:")],
)
def test_an_error_names_the_input(server, inputs, place):
    reply = server.http.post("/v1/embeddings", json={"input": inputs})
    assert (reply.status_code, place in reply.json()["error"]["message"]) == (400, True)
