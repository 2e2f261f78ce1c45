"""Drafts change no answer, and are made only while they pay."""

from dataclasses import replace

import pytest

from manyslot.slots.drafts.lookup import Lookup
from manyslot.slots.events import Token
from manyslot.slots.request import Sampling
from tests.slots.driver import Driver, text
from tests.slots.fakes import FakeSampler, Machine

IDLE_ARITHMETIC = Machine(floor_ms=20, token_ms=2, position_ms=0)
NO_IDLE_ARITHMETIC = Machine(floor_ms=0, token_ms=2, position_ms=0)


def guess(tokens, count):
    lookup = Lookup(list(tokens))
    lookup.catch_up()
    return lookup.draft(count) if next(lookup.chances(), 0) else None


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3], None),
        ([1, 2, 3, 4, 1], [2, 3, 4]),
        ([1, 2, 7, 7, 7, 3, 2, 8, 8, 8, 1, 2], [7, 7, 7]),  # the longer match, not the later
        ([1, 5, 5, 5, 1, 6, 6, 6, 1], [6, 6, 6]),
        ([9, 1, 2, 1, 2], [1, 2, 1]),
        ([1, 4, 5, 6, 256, 0, 1], [4, 5, 6]),  # the bytes of 256 and 0 hold those of 1
    ],
)
def test_the_guess_is_what_followed_the_best_match(tokens, draft):
    assert guess(tokens, 3) == draft


def test_a_guess_that_keeps_failing_loses_its_chance():
    lookup = Lookup(tokens := [0])
    for other in range(1, 40):
        for token in (other, 0):
            tokens.append(token)
            lookup.catch_up()
    assert next(lookup.chances()) < 0.01


class SlowGrammar(FakeSampler):
    is_busy = False

    def draw(self, logits, requests):
        self.is_busy = True
        return super().draw(logits, requests)

    def is_ready(self, request):
        was_busy, self.is_busy = self.is_busy, False
        return not was_busy


def run(machine, users, drafts, seed, sampler=FakeSampler):
    driver = Driver.paged(1 << 15, replace(machine), sampler=sampler(), slots=users, drafts=drafts)
    clients = [driver.send(text(user, 20), 300, sampling=Sampling(seed=seed)) for user in range(users)]
    driver.run()
    assert all(client.tokens == driver.alone(client) for client in clients)
    return driver


@pytest.mark.parametrize("users", [1, 2, 3, 10, 30])
@pytest.mark.parametrize("machine", [IDLE_ARITHMETIC, NO_IDLE_ARITHMETIC], ids=["idle", "busy"])
@pytest.mark.parametrize("seed", [0, FakeSampler.LOOPS], ids=["random", "loops"])
def test_drafts_gain_where_they_can_and_lose_little_elsewhere(machine, users, seed):
    gain = run(machine, users, False, seed).machine.now / run(machine, users, True, seed).machine.now
    can_gain = machine is IDLE_ARITHMETIC and seed and users <= 3
    assert gain > (1.5 if can_gain else 0.97)


def test_a_request_whose_grammar_cannot_keep_up_is_rarely_drafted_for():
    driver = run(IDLE_ARITHMETIC, 1, True, FakeSampler.LOOPS, SlowGrammar)
    assert 0 < sum(report.step.drafted_tokens for report in driver.reports) < 200


def test_tokens_say_what_was_drafted_and_accepted():
    driver = run(IDLE_ARITHMETIC, 1, True, FakeSampler.LOOPS)
    tokens, steps = driver.clients[0].heard(Token), [report.step for report in driver.reports]
    assert sum(token.drafted_tokens for token in tokens) == sum(step.drafted_tokens for step in steps)
    assert len(tokens) - sum(token.was_drafted for token in tokens) == len(steps) < 100
