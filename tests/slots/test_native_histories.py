"""Random histories on the real runner, with few window pages or states: every logit is the one from cold."""

from random import Random

import pytest

from manyslot.bench.random_model import write_random_model
from manyslot.native import runner as runner_module
from manyslot.native.budget import Budget
from manyslot.slots.events import Finish, SlotDone
from manyslot.slots.request import Cancel, Sampling
from tests.slots.driver import text
from tests.slots.test_native_engine import native_driver
from tests.support.models import RECURRENT_SHAPES, SNAPSHOT_SHAPES, WINDOW_SHAPES

MESSAGE_END, MOST_PROMPT_TOKENS = 999, 300
REPETITIVE = {"logit_bias": ((300, 16.0), (301, 15.0)), "top_p": 1, "min_p": 0}  # so that tokens are drafted


def next_prompt(random, clients):
    """It continues a conversation, or parts from it."""
    earlier = random.choice(clients).conversation if clients and random.random() < 0.8 else ()
    kept = random.choice([len(earlier), len(earlier), random.randint(0, len(earlier))])
    message = text(random.random(), random.choice([0, 5, 31, 100]))
    return (*earlier[: min(kept, MOST_PROMPT_TOKENS)], *message, MESSAGE_END)


def live_through(random, driver, saved):
    clients = []
    for _ in range(14):
        sampling = Sampling(seed=len(clients), temperature=random.choice([0, 1]), **random.choice([{}, REPETITIVE]))
        fields = {"sampling": sampling, "message_ends": frozenset([MESSAGE_END])}
        clients.append(driver.send(next_prompt(random, clients), random.choice([1, 20, 70]), **fields))
        for _ in range(random.choice([0, 3, 40])):
            driver.step()
        match random.randrange(8):
            case 0:
                driver.engine.accept(Cancel(random.choice(clients).id))
            case 1 | 2:
                assert isinstance(driver.act("save", random.randrange(2), saved), SlotDone)
            case 3 | 4 if saved.exists():
                driver.send_action("erase", random.randrange(2))
                driver.send_action("restore", random.randrange(2), saved)
    driver.run()
    assert all(isinstance(each.ending, SlotDone) for each in driver.clients.values() if each not in clients)
    assert {client.ending.reason for client in clients} <= {Finish.TOKEN_LIMIT, Finish.CANCELLED}
    return [(client.command, driver.sampler.digests[client.id]) for client in clients]


@pytest.mark.parametrize(
    ("shape", "seed"),
    [
        pytest.param(
            shape, seed, marks=() if seed < 2 and shape in ("tiny-qwen35", "tiny-gemma4") else pytest.mark.slow
        )
        for shape in SNAPSHOT_SHAPES
        for seed in range(20)
    ],
)
def test_no_history_changes_a_logit(tmp_path, monkeypatch, shape, seed):
    path, random = write_random_model(tmp_path / "model.gguf", shape), Random(f"{shape} {seed}")
    pool_pages, sequences = random.choice([16, 24, 64]), random.choice([1, 2, 3, 8])
    budget = Budget(pool_pages, 0, 0, None)
    if shape in RECURRENT_SHAPES:
        budget = budget._replace(states=sequences + random.choice([0, 1, 6]), most_running=sequences)
    if shape in WINDOW_SHAPES:
        budget = budget._replace(window_pages=1 + min(4 * sequences + random.choice([0, 1, 9]), pool_pages))
    settings = {"batch_tokens": random.choice([37, 2048]), "pass_tokens": random.choice([3, 19, 256]), "drafts": True}
    with monkeypatch.context() as patch:
        patch.setattr(runner_module, "plan_memory", lambda *_: budget)
        with native_driver(path, **settings) as driver:
            outcomes = live_through(random, driver, tmp_path / "chat")
    with native_driver(path) as driver:
        for request, digests in filter(lambda outcome: outcome[1], outcomes):
            cold = driver.ask(request.tokens, len(digests), sampling=request.sampling, cache_prompt=False)
            assert driver.sampler.digests[cold.id] == digests
