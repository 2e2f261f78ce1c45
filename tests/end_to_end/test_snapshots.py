"""The cache's promises over HTTP, on models with windows or recurrent layers. Every answer is the one from cold."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from manyslot.bench.random_model import write_random_model
from tests.server.talk import speaking_to, status, streaming, wait_until_idle
from tests.support.models import SNAPSHOT_SHAPES
from tests.support.server import running_server

CONTEXT_TOKENS, USERS = 2048, 16
QUICK_SHAPES = ("tiny-qwen35", "tiny-gemma4moe")
TURNS = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
# Like Qwen3.5's, it opens the thoughts, and earlier turns have none.
TEMPLATE = TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"


@pytest.fixture(
    scope="module",
    params=[pytest.param(shape, marks=() if shape in QUICK_SHAPES else pytest.mark.slow) for shape in SNAPSHOT_SHAPES],
)
def server(request, tmp_path_factory):
    path = write_random_model(tmp_path_factory.mktemp("snapshots") / "model.gguf", request.param)
    flags = ("-m", path, "-t", 1, "-c", 8192, "--kv-unified-per-slot", CONTEXT_TOKENS, "--chat-template", TEMPLATE)
    with running_server(*flags, "--metrics") as running, speaking_to(running):
        yield running


def words(seed, count):
    return " ".join(Random(seed).choices(["ab", "cd", "ef", "gh", "ij", "ba"], k=count))


def post(server, route, **fields):
    reply = server.http.post(route, json={"seed": 1, "ignore_eos": True, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


def chat(server, messages, **fields):
    return post(server, "/v1/chat/completions", messages=messages, **fields)


@pytest.mark.parametrize("at_once", [1, USERS], ids=["one by one", "together"])
def test_sixteen_users_compute_their_system_prompt_once(server, at_once):
    def ask(user, **fields):
        messages = [{"role": "system", "content": words(at_once, 300)}, {"role": "user", "content": words(user, 20)}]
        return chat(server, messages, max_tokens=4, **fields)

    before = status(server)["totals"]["prompt_tokens"]
    with ThreadPoolExecutor(at_once) as users:
        replies = list(users.map(ask, range(USERS)))
    computed = status(server)["totals"]["prompt_tokens"] - before
    first, *others = sorted((reply["timings"]["prompt_n"] for reply in replies), reverse=True)
    assert computed == first + sum(others) and first > 300 > 100 > max(others)
    assert replies[-1]["choices"] == ask(USERS - 1, cache_prompt=False)["choices"]


def test_a_turn_computes_its_new_text_and_at_most_64_tokens_to_the_end_of_the_context(server):
    history = []
    while len(history) + 150 < CONTEXT_TOKENS:
        prompt = history + Random(len(history)).choices(range(300, 1000), k=150)
        reply = post(server, "/completion", prompt=prompt, n_predict=53, return_tokens=True)
        assert reply["timings"]["prompt_n"] <= 150 + 64
        history = prompt + reply["tokens"]
    cold = post(server, "/completion", prompt=prompt, n_predict=53, return_tokens=True, cache_prompt=False)
    assert cold["tokens"] == reply["tokens"]


def test_so_does_one_whose_template_strips_the_earlier_thoughts(server):
    messages, earlier_tokens = [], 0
    while earlier_tokens + 500 < CONTEXT_TOKENS:
        messages.append({"role": "user", "content": words(len(messages), 130)})
        reply = chat(server, messages, max_tokens=120)  # longer than the window
        assert reply["timings"]["prompt_n"] <= reply["usage"]["prompt_tokens"] - earlier_tokens + 64
        earlier_tokens = reply["usage"]["prompt_tokens"]
        messages.append({"role": "assistant", "content": "ab"})
    assert reply["choices"] == chat(server, messages[:-1], max_tokens=120, cache_prompt=False)["choices"]


def test_status_and_metrics_count_window_pages_states_and_snapshots(server):
    wait_until_idle(server)
    before = status(server)
    kind = "states" if before["states"]["total"] else "window_pages"
    with streaming(server, [*range(300, 400)], ignore_eos=True) as events:
        next(events)
        assert status(server)[kind]["held"] > 0
    wait_until_idle(server)
    after, families = status(server), text_string_to_metric_families(server.http.get("/metrics").text)
    assert after[kind]["total"] > after[kind]["cached"] > after[kind]["held"] == 0 and after["shortage"] is None
    gauges = {family.name.removeprefix("manyslot:"): [each.value for each in family.samples] for family in families}
    assert gauges[kind] + gauges[f"held_{kind}"] + gauges[f"cached_{kind}"] == [*after[kind].values()]
    assert gauges["snapshots"] + gauges["snapshot_bytes"] == [*after["snapshots"].values()]
    assert all(after["snapshots"].values()) and not any(gauges["shortage"])


def test_with_swa_full_any_cached_prefix_is_reused(tmp_path):
    path, prompt = write_random_model(tmp_path / "model.gguf", "tiny-gemma4moe"), [*range(300, 900)]
    with running_server("-m", path, "-t", 1, "--swa-full") as server, speaking_to(server):
        post(server, "/completion", prompt=prompt, n_predict=1)
        assert post(server, "/completion", prompt=[*prompt[:320], 5], n_predict=1)["timings"]["cache_n"] == 320
