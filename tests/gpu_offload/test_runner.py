"""The slot manager on llama.cpp, with each kind of cache. `offload_driver` checks every logit."""

from contextlib import closing
from functools import partial
from random import Random

import numpy as np
import pytest

from manyslot.native.tokeniser.llama_log import transcribed
from manyslot.slots.cache.page_pool import pages_for
from manyslot.slots.request import Cancel, Pooling, Scoring
from manyslot.slots.runner import PAGE_TOKENS
from tests.gpu_offload.harness import TOLERANCE, offload_driver, reference, worst_error
from tests.gpu_offload.models import FAMILIES
from tests.gpu_offload.scenarios import SCENARIOS, shared_prompt, take_turn
from tests.slots.driver import text

every_family = pytest.mark.parametrize("family", FAMILIES)
RECURRENT = ("mamba", "qwen35")


@pytest.mark.parametrize(
    ("family", "scenario"),
    [(f, s) for f in FAMILIES for s in SCENARIOS if s is not shared_prompt or f == "llama"],
)
def test_the_schedulers_promises(models, family, scenario):
    scenario(partial(offload_driver, models[family]))


@every_family
def test_the_check_sees_one_wrong_token_a_page_back(models, family):
    with offload_driver(models[family], 256) as driver:
        client = driver.ask(text("right", 40))
    client.command = type(client.command)(client.id, (7, *client.command.tokens[1:]))
    assert worst_error(models[family], driver) > 2 * TOLERANCE


@every_family
def test_scored_prompts_get_more_rows_than_one_of_llama_cpps_batches_has(models, family):
    with offload_driver(models[family], 2048, slots=4) as driver:
        driver.ask(text("cached", 300))
        driver.send(text("stream", 9), 20)
        clients = [driver.send(text(name, 300), 2, scoring=Scoring()) for name in ("cached", "new")]
        driver.run()
    assert max(report.step.prompt_tokens for report in driver.reports) > 600
    assert all(len(client.scores) == 299 for client in clients)


@every_family
def test_a_shared_prompt_is_soon_reused(models, family):
    with offload_driver(models[family], 2048) as driver:
        clients = [driver.ask(text("system", 200) + text(user, 150), 40) for user in range(4)]
    assert [client.started.cached_tokens for client in clients[2:]] == [192, 192]


@every_family
@pytest.mark.parametrize("prompt_tokens", [110, 126, 127])
def test_a_turn_that_rewrites_the_last_reply_starts_where_that_began(models, family, prompt_tokens):
    question = text("question", prompt_tokens)
    with offload_driver(models[family], 1024) as driver:
        driver.ask(question + text("opens the thoughts", 2), 200)
        assert driver.ask(question + text("reply without thoughts", 50)).started.cached_tokens == 96


def fill_every_id(driver):
    for user in range(10):
        driver.ask(text(f"unrelated {user}", 100), 40)


@pytest.mark.parametrize("family", RECURRENT)
@pytest.mark.parametrize("new_tokens", [0, 1, 40])
def test_users_find_a_system_prompt_that_was_sent_before_them(models, family, new_tokens):
    system = text("system", 205)
    with offload_driver(models[family], 8192, slots=1) as driver:
        fill_every_id(driver)
        driver.ask(system, new_tokens)
        clients = [driver.ask(system + text(user, 70), 40) for user in range(6)]
    assert [client.started.cached_tokens for client in clients] == [192] * 6


def test_a_warmed_system_prompt_outlasts_other_chats_turns(models):
    system, chat, found = text("system", 205), (), []
    with offload_driver(models["mamba"], 8192, slots=1) as driver:
        fill_every_id(driver)
        driver.ask(system, 0)
        for user in range(3):
            found.append(driver.ask(system + text(user, 70), 40).started.cached_tokens)
            for turn in range(4):
                chat = take_turn(driver, chat, text(f"{user} {turn}", 40))
    assert found == [192] * 3


@pytest.mark.parametrize("family", ["llama", "mamba"])
@pytest.mark.parametrize("pool_tokens", [64, 300])
def test_one_batch_may_fill_a_small_pool_to_the_end_of_its_last_page(models, family, pool_tokens):
    with offload_driver(models[family], pool_tokens) as driver:
        for user in range(pages_for(pool_tokens)):
            driver.send(text(user, PAGE_TOKENS - 1), 1)
        driver.run()


def test_a_recurrent_model_remembers_more_chats_than_it_runs(models):
    with offload_driver(models["qwen35"], 8192, slots=8) as driver:
        histories = [()] * 11
        for turn in range(4):
            histories = [take_turn(driver, past, text(f"{turn} {chat}", 70)) for chat, past in enumerate(histories)]


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_more_slots_and_prefixes_than_there_are_ids(models, family):
    with offload_driver(models[family], 32768, slots=300) as driver:
        for user in range(300):
            driver.send(text(user, 33), 8)
        driver.run()
        assert max(report.load.running for report in driver.reports) == (82 if family in RECURRENT else 255)
        assert driver.ask(text(0, 33)).started.cached_tokens == 0


@pytest.mark.parametrize(("family", "turns"), [("llama", 300), ("qwen35", 30)])
def test_a_busy_chat_does_not_crowd_out_an_idle_one(models, family, turns):
    with offload_driver(models[family], 16384, slots=1) as driver:
        idle, busy = take_turn(driver, (), text("idle", 100)), ()
        for turn in range(turns):
            busy += text(turn, 32)
            driver.ask((*busy, 0), 0)
        take_turn(driver, idle, text("back", 10))


@every_family
@pytest.mark.parametrize("seed", range(3))
def test_chats_that_branch_and_cancel_in_a_small_pool(models, family, seed, caplog):
    random, past = Random(seed), [()]
    with offload_driver(models[family], 768, slots=4, batch_tokens=random.choice([19, 100, 2048])) as driver:
        for turn in range(60):
            start = random.choice(past[-8:])
            start = start[: random.choice([len(start), random.randint(0, len(start))])][:400]
            client = driver.send(start + text(turn, random.randint(1, 90)), random.randint(0, 70))
            for _ in range(random.randint(0, 40)):
                driver.step()
            if random.random() < 0.2:
                driver.engine.accept(Cancel(client.id))
            past.append(client.conversation)
        driver.run()
        assert sum(1 for c in driver.clients.values() if c.events[1:] and c.started.cached_tokens) > 5
        driver.ask(text("the whole pool", 760), 8)
    assert "failed" not in caplog.text


@every_family
@pytest.mark.parametrize("pass_tokens", [50, 512])
def test_embeddings_beside_a_stream_reserve_no_graph_again(models, family, pass_tokens):
    prompt = text("embed", 300)
    with (
        offload_driver(models[family], 1024, slots=2, embeddings=True, pass_tokens=pass_tokens) as driver,
        transcribed() as said,
    ):
        driver.send(text("stream", 20), 30)
        rows = driver.ask(prompt, pooling=Pooling.NONE).embedding
        driver.run()
    assert not [line for _, line in said if "reserv" in line]
    with closing(reference(models[family], embedding=True, pooling_type=0)) as alone:
        alone.tokenize = lambda *_: list(prompt)
        assert np.abs(rows - alone.embed("")).max() < TOLERANCE * rows.std()


@every_family
def test_a_saved_slot_is_computed_again_from_its_tokens(models, family, tmp_path):
    with offload_driver(models[family], 512) as driver:
        chat = driver.ask(text("chat", 100), 20, slot=0).conversation
        driver.act("save", 0, tmp_path / "chat")
    with offload_driver(models[family], 512) as driver:
        assert driver.act("restore", 0, tmp_path / "chat").tokens == 119
        take_turn(driver, chat, text("next", 9))
