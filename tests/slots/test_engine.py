"""What one request may ask of the engine, and how it ends."""

import re

import numpy as np
import pytest

from manyslot.slots.events import Failed, Fault, Finish, Progress, Started
from manyslot.slots.request import Cancel, Pooling, Sampling
from tests.slots.driver import Driver, text
from tests.slots.fakes import POISON, VOCABULARY, SequenceRunner
from tests.slots.world import embedding_alone


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [((), "empty"), ((1,) * 128, "128 tokens.*holds 128"), ((1, VOCABULARY), "token 1000"), ((-1, 1), "token -1")],
)
def test_a_prompt_that_can_never_run_is_refused_at_once(tokens, cause):
    driver = Driver.paged(128, slots=1, context_tokens=4096)
    driver.send(text("busy", 5), 50)
    client = driver.send(tokens)
    driver.step()
    assert client.events == [client.ending] and client.ending.fault is Fault.BAD_REQUEST
    assert re.search(cause, client.ending.message)


def test_an_answer_without_a_limit_ends_with_the_context():
    driver = Driver.paged(256)
    client = driver.ask(text(1, 10), None)
    assert client.ending.reason is Finish.CONTEXT_FULL and len(client.conversation) == 256
    assert not driver.engine.busy and driver.engine.load.held_pages == 0


def test_no_new_tokens_only_fills_the_cache():
    driver = Driver.paged()
    client = driver.ask(text(1, 100), 0)
    assert client.tokens == [] and client.ending.reason is Finish.TOKEN_LIMIT
    assert driver.ask(text(1, 100)).started.cached_tokens == 96


def test_the_last_prompt_token_is_always_computed_and_repeats_do_not_fill_the_cache():
    driver = Driver.paged()
    assert [driver.ask(text(1, 64)).started.cached_tokens for _ in range(5)] == [0, 32, 32, 32, 32]
    assert driver.engine.load.cached_pages == 2


def test_a_salt_keeps_tenants_apart_even_while_they_compute():
    driver = Driver.paged()
    clients = [driver.send(text(1, 100), cache_salt=salt) for salt in ("a", "b", "", "a")]
    driver.run()
    assert [client.started.cached_tokens for client in clients] == [0, 0, 0, 96]


def test_without_cache_prompt_a_request_neither_reads_nor_publishes():
    driver = Driver.paged()
    hits = [driver.ask(text(1, 100), cache_prompt=cache).started.cached_tokens for cache in (False, True, False, True)]
    assert hits == [0, 0, 0, 96]


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    driver = Driver.paged(8 * 32)
    for name in ("old", "older", "old"):
        driver.ask(text(name, 100), 1)
    driver.ask(text("new", 100), 1)
    assert [driver.ask(text(name, 100), 1).started.cached_tokens for name in ("old", "older")] == [96, 32]


def test_choices_share_their_prompts_pages():
    driver = Driver.paged()
    choices = [driver.send(text(1, 330), sampling=Sampling(seed=choice)) for choice in range(4)]
    driver.run()
    assert driver.prompt_tokens == 330 + 3 * 10
    assert len({tuple(choice.tokens) for choice in choices}) == 4


def test_those_who_waited_for_a_cancelled_prefix_compute_the_rest_once():
    driver = Driver.paged()
    leader, *others = [driver.send(text("system", 640) + text(user, 5)) for user in range(4)]
    driver.step()
    driver.engine.accept(Cancel(leader.id))
    driver.run()
    assert driver.prompt_tokens == 640 + 3 * 5
    assert all(client.tokens == driver.alone(client) for client in others)


def test_a_prefix_that_the_runner_forgot_is_cached_again():
    driver = Driver(SequenceRunner(64))
    driver.ask(text(1, 200))
    driver.runner.shorten_rate = 1
    shortened = driver.ask(text(1, 200))
    driver.runner.shorten_rate = 0
    assert shortened.started.cached_tokens < 192 and shortened.tokens == driver.alone(shortened)
    assert driver.ask(text(1, 200)).started.cached_tokens == 192
    assert driver.runner.occupied_pages == 6


def test_a_preempted_request_resumes_from_its_cached_pages():
    driver = Driver.paged(12 * 32)
    older, newer = driver.send(text(1, 10), 200), driver.send(text(2, 10), 300)
    driver.run()
    assert driver.preempted == [request for report in driver.reports for request in report.resumed] == [newer.id]
    assert driver.prompt_tokens <= 20 + 33
    assert [older.tokens, newer.tokens] == [driver.alone(older), driver.alone(newer)]


def test_a_large_prompt_is_not_starved_of_pages_by_small_ones():
    driver = Driver.paged(8 * 32)
    driver.send(text("first", 10), 20)
    large = driver.send(text("large", 250))
    while not large.ending:
        assert len(driver.reports) < 30
        driver.send(text(len(driver.reports), 10), 20)
        driver.step()


def test_more_requests_than_slots_wait_in_order():
    driver = Driver.paged(slots=2)
    clients = [driver.send(text(user, 300 - 40 * user)) for user in range(7)]
    assert driver.step().load.waiting == 5
    driver.run()
    starts = [event.request for report in driver.reports for event in report.events if isinstance(event, Started)]
    assert starts == [client.id for client in clients]


def test_waiting_for_a_named_slot_delays_nobody_else():
    driver = Driver.paged(slots=2)
    first, second, free = driver.send(text(1, 5), 30, slot=1), driver.send(text(2, 5), slot=3), driver.send(text(3, 5))
    driver.run()
    assert [client.started.slot for client in (first, second, free)] == [1, 1, 0]
    assert free.ending.at < first.ending.at <= second.started.at


@pytest.mark.parametrize("steps_before", [0, 1, 20])
def test_a_cancel_frees_the_slot_for_the_next_step(steps_before):
    driver = Driver.paged(slots=1)
    leaving, next_in_line = driver.send(text(1, 500), None), driver.send(text(2, 5), 1)
    driver.run_until(lambda: len(driver.reports) == steps_before)
    driver.engine.accept(Cancel(leaving.id))
    driver.engine.accept(Cancel(leaving.id))
    assert driver.step().load.held_pages == 0
    assert leaving.ending.reason is Finish.CANCELLED and next_in_line.tokens


def test_progress_follows_each_chunk_and_counts_the_cache():
    driver = Driver.paged(batch_tokens=40)
    assert not driver.ask(text(1, 70)).heard(Progress)
    client = driver.ask(text(1, 170), report_progress=True)
    assert [event.computed_tokens for event in client.heard(Progress)] == [104, 144, 170]


def test_a_runners_error_fails_only_the_request_that_causes_it():
    driver = Driver.paged()
    before, poisoned, after = driver.send(text(1, 9)), driver.send((1, POISON)), driver.send(text(2, 9))
    driver.run()
    assert poisoned.ending.fault is Fault.INTERNAL and "broke down" in poisoned.ending.message
    assert [before.tokens, after.tokens] == [driver.alone(before), driver.alone(after)]


def test_a_sampler_that_raises_fails_its_batch_and_the_engine_goes_on(monkeypatch):
    driver = Driver.paged()
    with monkeypatch.context() as patch:
        patch.setattr(driver.sampler, "draw", lambda logits, requests: 1 / 0)
        assert isinstance(driver.ask(text(1, 9)).ending, Failed)
    client = driver.ask(text(1, 9))
    assert client.tokens == driver.alone(client)


def test_a_slow_grammar_costs_only_its_own_request():
    driver = Driver.paged()
    slow, sharing = driver.send(text(1, 64)), driver.send(text(1, 80))
    driver.sampler.unready.add(slow.id)
    driver.run_until_ended(sharing)
    before = driver.machine.now
    assert driver.step().step.slots == 0 and driver.machine.now > before, "the engine should sleep, not spin"
    assert not slow.tokens
    driver.sampler.unready.clear()
    assert driver.run_until_ended(slow).tokens == driver.alone(slow)


@pytest.mark.parametrize("cache_prompt", [True, False])
@pytest.mark.parametrize("pooling", Pooling)
def test_an_embedding_is_pooled_over_chunks_and_through_preemption(pooling, cache_prompt):
    driver = Driver.paged(10 * 32, batch_tokens=4)
    driver.send(text("stream", 30), 100)
    client = driver.ask(text(1, 250), pooling=pooling, cache_prompt=cache_prompt)
    assert driver.preempted == [client.id]
    assert np.array_equal(client.embedding, embedding_alone(client.command))
    assert np.array_equal(driver.ask(text(1, 250), pooling=pooling).embedding, client.embedding)


def test_an_embedding_that_is_not_finite_is_an_error(monkeypatch):
    monkeypatch.setattr("tests.slots.fakes.hidden_rows", lambda states: [(np.nan, 0)] * len(states))
    assert "not finite" in Driver.paged().ask(text(1, 5), pooling=Pooling.MEAN).ending.message
