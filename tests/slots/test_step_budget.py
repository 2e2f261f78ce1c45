"""How a step's time is divided between streams and prompts, on machines whose costs the test knows."""

from statistics import mean

import pytest

from manyslot.slots.events import Token
from manyslot.slots.prefill_budget import CostModel, StepWork, depth_of
from manyslot.slots.request import Scoring
from tests.slots.driver import Driver, text
from tests.slots.fakes import Machine


def small_model():
    return Machine(floor_ms=5, token_ms=0.7, position_ms=0.0003)


def large_model():
    return Machine(floor_ms=100, token_ms=14, position_ms=0.001)


def start_streams(driver, streams):
    clients = [driver.send(text(f"stream {user}", 4), None) for user in range(streams)]
    driver.run_until(lambda: len(clients[-1].tokens) >= 3)
    driver.reports.clear()


def steps_with_prompts(driver):
    return [report.step for report in driver.reports if report.step.prompt_tokens]


@pytest.mark.parametrize("budget_ms", [50, 200])
def test_steps_follow_the_budget_as_a_prompt_gets_deeper(budget_ms):
    driver = Driver.paged(8192, step_budget_ms=budget_ms)
    start_streams(driver, 1)
    driver.ask(text("long", 5000), 1)
    steps = steps_with_prompts(driver)[1:-1]
    assert all(0.7 * budget_ms < step.seconds * 1000 < 1.3 * budget_ms for step in steps[1:])
    assert steps[-1].prompt_tokens < steps[1].prompt_tokens / 2


def test_scored_prompts_keep_a_streams_gaps_near_the_budget_and_leave_plain_prompts_their_chunks():
    driver = Driver.paged(16384, Machine(token_ms=0.1, row_ms=0.5), scored_rows=2048)
    start_streams(driver, 1)
    driver.ask(text("plain", 1000), 1)
    driver.reports.clear()
    driver.ask([1] * 2000, 1, scoring=Scoring())
    assert all(0.035 < step.seconds < 0.065 for step in steps_with_prompts(driver)[3:-1])
    driver.reports.clear()
    driver.ask(text("next", 1000), 1)
    assert steps_with_prompts(driver)[1].prompt_tokens > 200


def test_the_first_step_after_a_deep_cache_hit_is_within_the_budget():
    driver = Driver.paged(16384)
    driver.ask(text("long", 4000), 1)
    start_streams(driver, 1)
    for user in range(40):
        driver.ask(text(user, 150), 1)
    driver.reports.clear()
    assert driver.ask(text("long", 4000) + text("more", 500), 1).started.cached_tokens == 4000
    assert max(step.seconds for step in steps_with_prompts(driver)) < 0.075


def test_with_nobody_generating_a_newcomer_does_not_wait_out_a_large_batch():
    driver = Driver.paged(16384, batch_tokens=8192)
    driver.ask(text("long", 8000), 1)
    assert 0.08 < max(step.seconds for step in steps_with_prompts(driver)) < 0.13


@pytest.mark.parametrize("streams", [0, 3])
def test_deep_chunks_stay_as_large_as_the_runner_asks(streams):
    def chunks(**settings):
        driver = Driver.paged(8192, Machine(floor_ms=100, token_ms=14, position_ms=0.02), **settings)
        if streams:
            start_streams(driver, streams)
        driver.ask(text("long", 3000), 1)
        return [step.prompt_tokens for step in steps_with_prompts(driver)[:-1]]

    assert min(chunks()) < 64 <= min(chunks(least_chunk_tokens=64))


def test_a_slow_model_keeps_chunks_worth_a_pass_over_its_weights():
    driver = Driver.paged(4096, large_model())
    start_streams(driver, 1)
    driver.ask(text("long", 2000), 1)
    assert all(48 <= step.prompt_tokens <= 80 for step in steps_with_prompts(driver)[:-1])


def test_prompts_get_as_long_as_generation_that_is_over_budget():
    driver = Driver.paged(65536, Machine(floor_ms=5, token_ms=2, position_ms=0), slots=256)
    start_streams(driver, 200)
    driver.ask(text("long", 3000), 1)
    assert all(200 <= step.prompt_tokens <= 300 for step in steps_with_prompts(driver)[:-1])


def test_seven_long_prompts_keep_a_streams_gaps_near_the_budget():
    driver = Driver.paged(16384)
    start_streams(driver, 1)
    prompts = [driver.send(text(user, 2000), 1) for user in range(7)]
    driver.run_until_ended(prompts[-1])
    assert all(report.step.generated_tokens == 1 and report.step.seconds < 0.07 for report in driver.reports)


@pytest.mark.parametrize("machine", [small_model, large_model])
@pytest.mark.parametrize("prompt_tokens", [32, 256])
def test_a_burst_is_answered_in_order_and_wastes_little(machine, prompt_tokens):
    driver = Driver.paged(65536, machine(), slots=100, batch_tokens=8192)
    clients = [driver.send(text(user, prompt_tokens - user % 3), 256) for user in range(100)]
    driver.run_until(lambda: clients[-1].tokens)
    waits = [client.first_token_seconds for client in clients]
    token_seconds = (driver.machine.token_ms + driver.machine.position_ms * prompt_tokens / 2) / 1000
    assert waits == sorted(waits)
    # The least possible is the time of the prompts alone, each answered the moment that it is done.
    assert mean(waits) < 1.3 * 50.5 * prompt_tokens * token_seconds
    early = [report.step for report in driver.reports[: len(driver.reports) // 2]]
    assert sum(step.prompt_tokens for step in early) > 5 * sum(step.generated_tokens for step in early)
    assert all(step.prompt_tokens >= 48 for step in steps_with_prompts(driver)[:-1])


def test_a_short_prompt_passes_a_line_of_long_ones_even_late():
    driver = Driver.paged(16384)
    long = [driver.send(text(user, 2000), 1) for user in range(7)]
    driver.run_until_ended(long[3])
    driver.step()
    short = driver.send(text(6, 40), 1)  # it shares a page with the last of the line, and does not wait for that
    driver.step()
    assert short.tokens


def test_a_long_prompt_ages_past_an_endless_supply_of_short_ones():
    driver = Driver.paged(16384, slots=64)
    long = driver.send(text("long", 1000), 1)
    while not long.ending:
        assert driver.prompt_tokens < 3 * 1000 + 400
        while driver.engine.load.waiting < 20:
            driver.send(text(len(driver.clients), 30), 1)
        driver.step()
    assert sum(bool(client.heard(Token)) for client in driver.clients.values()) > 50


def test_chunks_follow_a_machine_that_slows_down():
    driver = Driver.paged(16384)
    start_streams(driver, 1)
    driver.ask(text("fast", 2000), 1)
    driver.machine.token_ms *= 2
    driver.reports.clear()
    driver.ask(text("slow", 1000), 1)
    assert max(step.seconds for step in steps_with_prompts(driver)[3:]) < 0.07


def test_a_step_that_was_held_up_barely_moves_the_prices():
    costs = CostModel()
    for step in range(12):
        work = StepWork(prefill_tokens=100, prefill_depth=depth_of(100 * step, 100))
        costs.record(work, 5.0 if step in (0, 11) else 0.05 + 2e-7 * work.prefill_depth)
    work = StepWork(prefill_tokens=100, prefill_depth=depth_of(2000, 100))
    predicted = sum(price * amount for price, amount in zip(costs.prices(), work, strict=True))
    assert predicted == pytest.approx(0.05 + 2e-7 * work.prefill_depth, rel=0.1)
