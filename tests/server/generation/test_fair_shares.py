"""Fair shares as clients meet them: keys, `user`, `priority`, `service_tier`, a key's limits and a full queue."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from tests.server.in_process import in_process, until

KEYS = "batch-key name=batch\nchat-key name=chat\nsmall-key name=small requests=1 tokens=3\n"


class Team:
    """Sends prompts that the parrot says back. A held one stops after its first token, until `release`."""

    def __init__(self, server, folder):
        self.server, self.open, self._gate = server, server.open_requests.open, folder / "gate"

    def send(self, key, prompt="a b", path="/completion", **fields):
        headers = {"authorization": f"Bearer {key}-key"}
        return asyncio.create_task(self.server.http.post(path, json={"prompt": prompt, **fields}, headers=headers))

    async def hold(self, key, prompt="a b", **fields):
        known = set(self.open)
        task = self.send(key, prompt, cache_salt=f"hold:{self._gate}", **fields)
        await until(lambda: task.done() or set(self.open) - known)
        return task

    async def waiting(self):
        """Returns the reasons in /status, once the engine has seen every request."""
        steps = self.server.open_requests.metrics
        await until(lambda: steps.load.running + steps.load.waiting == len(self.open))
        return (await self.server.http.get("/status", headers={"authorization": "Bearer chat-key"})).json()["waiting"]

    def release(self):
        self._gate.touch()


@pytest.fixture
def team(tiny_model, tmp_path):
    @asynccontextmanager
    async def start(*flags):
        (keys := tmp_path / "keys").write_text(KEYS)
        async with in_process(tiny_model, "--api-key-file", keys, *flags) as server, asyncio.timeout(60):
            yield Team(server, tmp_path)

    return start


async def contents(*tasks):
    return [reply.json().get("content", reply.status_code) for reply in await asyncio.gather(*tasks)]


def test_a_chat_passes_a_request_that_fills_the_queue_and_every_prompt_is_still_answered(team):
    prompts = [f"prompt {index}" for index in range(1000)]

    async def scenario():
        async with team("-np", 4, "--max-queue", 996) as clients:
            batch = await clients.hold("batch", prompts)
            assert await clients.waiting() == {"slots": 996}
            assert await contents(clients.send("chat", "hello")) == ["hello"]
            clients.release()
            assert [result["content"] for result in (await batch).json()] == prompts

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("key", "fields"),
    [
        ("chat", {}),
        ("batch", {"user": "ann"}),
        ("batch", {"user": 17}),
        ("batch", {"safety_identifier": "ann"}),
        ("batch", {"metadata": {"user_id": "ann"}}),
    ],
)
def test_in_a_full_queue_the_last_of_the_largest_client_gives_its_place(team, key, fields):
    async def scenario():
        async with team("-np", 2, "--max-queue", 2) as clients:
            held = [await clients.hold("batch") for _ in range(4)]
            assert await contents(clients.send("batch")) == [503]
            assert await contents(clients.send(key, "hello", **fields)) == ["hello"]
            clients.release()
            assert await contents(*held) == ["a b", "a b", "a b", 503]
            assert held[-1].result().headers["retry-after"]

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ("192.0.2.1", "192.0.2.2", 200),
        ("2001:db8::1", "2001:db8:0:1::1", 200),
        ("2001:db8::1", "2001:db8::2", 200),
        ("::ffff:192.0.2.1", "fe80::1%eth0", 200),
        ("192.0.2.1", "192.0.2.1", 503),
    ],
)
def test_without_keys_each_address_is_a_client(tiny_model, tmp_path, first, second, status):
    async def post(server, address, **fields):
        transport = httpx.ASGITransport(server.middleware, client=(address, 1))  # in this process, with no socket
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return await http.post("/completion", json={"prompt": "a b", **fields})

    async def scenario():
        async with in_process(tiny_model, "-np", 2, "--max-queue", 1) as server, asyncio.timeout(60):
            held = [asyncio.create_task(post(server, first, cache_salt=f"hold:{tmp_path}/go")) for _ in range(3)]
            await until(lambda: len(server.open_requests.open) == 3)
            assert (await post(server, second)).status_code == status
            (tmp_path / "go").touch()
            await asyncio.gather(*held)

    asyncio.run(scenario())


def test_priority_orders_a_keys_requests_and_flex_comes_last(team):
    async def scenario():
        async with team("-np", 1) as clients:
            fields = [{}, {"service_tier": "flex", "priority": -9}, {"priority": 5}, {"service_tier": "auto"}]
            held = [await clients.hold("batch", **each) for each in (*fields, {"priority": -1})]
            assert await clients.waiting() == {"slots": 3, "flex": 1}
            choices = list(clients.open.values())
            clients.release()
            assert await contents(*held) == ["a b"] * 5
            assert sorted(range(5), key=lambda index: choices[index].started_at) == [0, 4, 3, 2, 1]
            refused = await clients.send("batch", priority="high")
            assert refused.status_code == 400 and "priority" in refused.text

    asyncio.run(scenario())


def test_a_keys_limits_queue_its_requests_and_end_its_replies(team):
    async def scenario():
        async with team("-np", 4) as clients:
            held = [await clients.hold("small") for _ in range(3)]
            assert await clients.waiting() == {"key_limit": 2}
            clients.release()
            await asyncio.gather(*held)
            for key, asked, given in (("small", -1, 3), ("small", 50, 3), ("small", 2, 2), ("chat", 50, 50)):
                reply = (await clients.send(key, path="/v1/completions", max_tokens=asked, ignore_eos=True)).json()
                assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (given, "length")

    asyncio.run(scenario())


def test_the_flag_for_a_speed_floor_reaches_the_engine(team):
    async def scenario():
        async with team("-np", 4, "--min-tokens-per-second", 1e9) as clients:
            held = [await clients.hold("chat") for _ in range(3)]
            assert await clients.waiting() == {"speed_floor": 2}
            clients.release()
            assert await contents(*held) == ["a b"] * 3

    asyncio.run(scenario())


def test_a_key_that_fills_the_memory_for_requests_neither_shuts_others_out_nor_ends_an_answer(team):
    async def scenario():
        async with team("-np", 2, "--max-queue", 1000) as clients:
            clients.server.middleware.memory.limit_bytes = 4 << 20
            started = await clients.hold("batch", "a b " * 20)
            while not (last := await clients.hold("batch")).done():
                pass
            assert last.result().status_code == 503 and "MiB" in last.result().text
            assert await contents(clients.send("chat", "hello")) == ["hello"]
            clients.release()
            assert await contents(started) == ["a b " * 20]
            await until(lambda: not clients.server.middleware.open_requests)
            assert not clients.server.middleware.memory.by_client

    asyncio.run(scenario())


def test_a_command_for_a_slot_counts_among_its_senders_places(team, tmp_path):
    async def scenario():
        async with team("-np", 1, "--max-queue", 3, "--slot-save-path", tmp_path) as clients:
            held = [await clients.hold("batch") for _ in range(4)]
            assert await contents(clients.send("batch", path="/slots/0?action=erase")) == [503]
            erases = [clients.send("chat", path="/slots/0?action=erase") for _ in range(3)]
            done, _ = await asyncio.wait(erases, return_when=asyncio.FIRST_COMPLETED)
            assert await contents(*done) == [503]
            clients.release()
            assert await contents(*held) == ["a b", "a b", 503, 503]
            await asyncio.gather(*erases)
            assert not clients.server.open_requests._places.has_key("chat")

    asyncio.run(scenario())
