"""A model drafts while that pays, costs nearly nothing otherwise, and computes no page twice."""

from dataclasses import replace

import pytest

from manyslot.slots.drafts.drafter import DraftModel
from manyslot.slots.events import Token
from manyslot.slots.request import Pooling, Sampling
from manyslot.slots.runner import PAGE_TOKENS
from tests.slots.draft_fakes import DRAFTERS, fake_drafter
from tests.slots.driver import Driver, text
from tests.slots.fakes import FakeSampler, Machine, PagedRunner

IDLE_ARITHMETIC = Machine(floor_ms=20, token_ms=2, position_ms=0)
NO_IDLE_ARITHMETIC = Machine(floor_ms=0, token_ms=2, position_ms=0)
TENTH = Machine(floor_ms=2, token_ms=0.2, position_ms=0)
AS_SLOW = IDLE_ARITHMETIC


def drafting(kind, machine=IDLE_ARITHMETIC, cost=TENTH, limits=(), pool_pages=1024, **behaviour):
    target = PagedRunner(pool_pages, replace(machine))
    drafter, runner = fake_drafter(kind, target, replace(cost), **behaviour)
    driver = Driver(target, slots=32, drafts=True, draft_model=DraftModel(drafter, *limits))
    runner.scheduler = driver.engine.scheduler
    return driver, runner


def serve(driver, users=1, prompt_tokens=40, new_tokens=200, **fields):
    """Returns the seconds that a burst of new users takes."""
    began, prompts = driver.machine.now, [text(f"{len(driver.clients)} {n}", prompt_tokens) for n in range(users)]
    clients = [driver.send(prompt, new_tokens, **fields) for prompt in prompts]
    driver.run()
    assert all(client.tokens == driver.alone(client) for client in clients)
    return driver.machine.now - began


def plain(machine=IDLE_ARITHMETIC):
    return Driver.paged(1 << 15, replace(machine), slots=32)


@pytest.mark.parametrize("kind", DRAFTERS)
@pytest.mark.parametrize(("users", "least_gain"), [(1, 2), (3, 1.4)])
def test_a_good_drafter_serves_every_user_in_one_pass(kind, users, least_gain):
    driver, runner = drafting(kind, accuracy=0.85)
    assert serve(plain(), users) / serve(driver, users) > least_gain
    assert all(sum(token.was_drafted for token in client.heard(Token)) > 60 for client in driver.clients.values())
    assert not runner.defects
    assert sum(report.step.seconds for report in driver.reports) == pytest.approx(driver.machine.now)


@pytest.mark.parametrize("kind", DRAFTERS)
@pytest.mark.parametrize(
    ("machine", "users", "drafter"),
    [
        (IDLE_ARITHMETIC, 1, {"accuracy": 0.05}),
        (IDLE_ARITHMETIC, 1, {"cost": AS_SLOW}),
        (IDLE_ARITHMETIC, 1, {"error_rate": 1}),
        (IDLE_ARITHMETIC, 12, {"accuracy": 0.8}),
        (NO_IDLE_ARITHMETIC, 2, {}),
    ],
    ids=["wrong", "slow", "broken", "a dozen users", "no idle arithmetic"],
)
def test_one_that_does_not_pay_costs_next_to_nothing(kind, machine, users, drafter):
    driver, baseline = drafting(kind, machine, **drafter)[0], plain(machine)
    seconds, plain_seconds = (
        [serve(each, users, 100, 600 // (users + 3)) for _ in range(4)] for each in (driver, baseline)
    )
    assert sum(seconds[1:]) < 1.02 * sum(plain_seconds[1:])


@pytest.mark.parametrize("kind", DRAFTERS)
def test_it_is_not_run_for_a_crowd_or_for_prompts_alone(kind):
    driver, runner = drafting(kind)
    serve(driver, users=30, prompt_tokens=8, new_tokens=40)
    runner.tokens = 0  # the last few of a crowd may get drafts
    clients = [driver.send(text(user, 100), 999) for user in range(30)]
    driver.run_until(lambda: all(len(client.tokens) > 20 for client in clients))
    assert runner.tokens == 0

    driver, runner = drafting(kind)
    serve(driver, prompt_tokens=500, new_tokens=1)
    driver.ask(text(0, 500), pooling=Pooling.MEAN)
    assert runner.tokens == 0


@pytest.mark.parametrize("kind", DRAFTERS)
def test_drafts_come_back_when_the_crowd_has_left(kind):
    driver, runner = drafting(kind, accuracy=0.9)
    last = driver.send(text("last", 100), 300)
    serve(driver, users=25, new_tokens=50)
    assert sum(token.was_drafted for token in last.heard(Token)) > 150
    assert last.tokens == driver.alone(last) and not runner.defects


@pytest.mark.parametrize("kind", DRAFTERS)
def test_drafts_come_back_when_guesses_get_better(kind):
    driver, runner = drafting(kind, accuracy=0)
    serve(driver, new_tokens=400)
    runner.accuracy = 0.9
    for _ in range(4):
        serve(driver)
    assert serve(plain()) / serve(driver) > 2


def test_a_long_prompt_is_not_computed_again_for_short_replies():
    driver, runner = drafting("model")
    for _ in range(2):
        serve(driver)
    before = runner.tokens
    serve(driver, prompt_tokens=3000, new_tokens=10)
    assert runner.tokens == before


@pytest.mark.parametrize("kind", ["model", "recurrent model", "head"])
def test_a_next_turn_finds_the_drafters_kv_in_the_cached_pages(kind):
    driver, runner = drafting(kind, accuracy=0.9, limits=[1])
    first = driver.ask(text(0, 1000), 200)
    before = runner.tokens
    second = driver.ask(first.conversation + text(1, 10), 100)
    assert before > 1000 and sum(token.was_drafted for token in second.heard(Token)) > 30
    # A recurrent model goes back to the earlier prompt's end.
    assert runner.tokens - before < 110 + 2 * PAGE_TOKENS + (200 if kind == "recurrent model" else 0)
    assert not runner.defects and not getattr(runner, "blind_cells", 0)


def test_lookup_is_used_where_it_is_likelier():
    driver, runner = drafting("model", accuracy=0.5)
    seconds = serve(driver, new_tokens=400, sampling=Sampling(seed=FakeSampler.LOOPS))
    alone = Driver.paged(1 << 15, replace(IDLE_ARITHMETIC), drafts=True)
    assert seconds < 1.05 * serve(alone, new_tokens=400, sampling=Sampling(seed=FakeSampler.LOOPS))
    assert 0 < runner.guesses < 150


@pytest.mark.parametrize(("limits", "longest"), [((), 15), ((3,), 3), ((15, 0.9), 0)])
def test_the_flags_bound_a_draft(limits, longest):
    driver, _ = drafting("assistant", Machine(100, 1, 0), Machine(0, 0, 0), limits)
    serve(driver, prompt_tokens=2, new_tokens=40 if longest < 15 else 200)
    assert max(report.step.drafted_tokens for report in driver.reports) == longest
