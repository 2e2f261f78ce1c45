"""What the cache promises on models with windows or recurrent layers, counted in tokens and pages."""

import pytest

from manyslot.native.runtime.kv_pool import page_stride
from manyslot.native.settings import NativeSettings
from manyslot.slots.events import Failed, Shortage, Token
from manyslot.slots.request import Cancel, Sampling
from manyslot.slots.runner import DUMMY_PAGE, PAGE_TOKENS
from tests.native.test_budget import model_of
from tests.slots.driver import Driver, text
from tests.slots.fakes import PAGE_BYTES, POISON, FakeSampler

both_kinds = pytest.mark.parametrize("kind", ["windowed", "recurrent"])
SNAPSHOT_BYTES = {"windowed": 4 * PAGE_BYTES, "recurrent": 4}
SYSTEM = text("system", 608, 900)
END_OF_TURN = 950


def computed_for(driver, prompt, new_tokens=4, **fields):
    """Returns how many tokens of its prompt a request computes, and its conversation."""
    before, client = driver.prompt_tokens, driver.ask(prompt, new_tokens, **fields)
    assert client.tokens == driver.alone(client)
    return driver.prompt_tokens - before, client.conversation


def crowd(driver, prompts, new_tokens=40):
    before, clients = driver.prompt_tokens, [driver.send(prompt, new_tokens) for prompt in prompts]
    driver.run()
    assert [client.tokens for client in clients] == [driver.alone(client) for client in clients]
    return driver.prompt_tokens - before


@both_kinds
@pytest.mark.parametrize("own_tokens", [20, 400])
def test_users_who_arrive_together_compute_their_system_prompt_once(kind, own_tokens):
    driver = Driver.with_snapshots(kind, 16384)
    assert crowd(driver, [SYSTEM + text(user, own_tokens) for user in range(16)]) == 608 + 16 * own_tokens


@both_kinds
@pytest.mark.parametrize("system", [SYSTEM, (*SYSTEM[:70], END_OF_TURN, *SYSTEM[71:])], ids=["first", "second"])
def test_users_who_arrive_one_by_one_compute_their_system_message_once(kind, system):
    driver, fields = Driver.with_snapshots(kind, 16384), {"message_ends": frozenset([END_OF_TURN])}
    prompts = [(*system, END_OF_TURN, *text(user, 298, 900), END_OF_TURN) for user in range(16)]
    counts = [computed_for(driver, prompt, **fields)[0] for prompt in prompts]
    assert counts == [908] + [300] * 15


@both_kinds
@pytest.mark.parametrize(("shared_tokens", "most_lost"), [(3300, 800), (4100, 800), (4700, 256)])
def test_a_long_system_prompt_with_another_ending_is_mostly_reused(kind, shared_tokens, most_lost):
    driver, fields = Driver.with_snapshots(kind, 16384), {"message_ends": frozenset([END_OF_TURN])}
    for folder in ("here", "there"):
        system = text("system", shared_tokens, 900) + text(folder, 4800 - shared_tokens, 900)
        computed, _ = computed_for(driver, (*system, END_OF_TURN, *text("task", 598, 900), END_OF_TURN), **fields)
    assert computed <= 5400 - shared_tokens + most_lost


@both_kinds
def test_a_prefix_first_seen_inside_a_longer_prompt_is_computed_once_for_all_who_follow(kind):
    driver = Driver.with_snapshots(kind, 16384)
    driver.ask(SYSTEM + text("first", 400))
    assert crowd(driver, [SYSTEM + text(user, 50) for user in range(16)]) == 608 + 16 * 50
    assert computed_for(driver, SYSTEM + text("late", 50))[0] == 50


@pytest.mark.parametrize(
    ("kind", "pool_tokens", "settings", "shortage"),
    [
        ("windowed", 16384, {"sequences": 2}, Shortage.WINDOW_PAGES),
        ("recurrent", 16384, {"sequences": 2}, Shortage.STATES),
        ("recurrent", 16384, {"most_running": 2}, Shortage.STATES),
        ("recurrent", 16384, {"batch_tokens": 2}, Shortage.BATCH),
        ("windowed", 512, {"sequences": 2}, Shortage.KV_PAGES),
        ("recurrent", 512, {"sequences": 2}, Shortage.KV_PAGES),
    ],
)
def test_the_load_says_what_a_waiting_request_lacks(kind, pool_tokens, settings, shortage):
    driver = Driver.with_snapshots(kind, pool_tokens, **settings)
    for user in range(12):
        driver.send(text(user, 200), 20)
    assert [driver.step().load.shortage for _ in range(3)] == [shortage] * 3
    driver.run()
    assert driver.engine.load.shortage is None


@both_kinds
def test_a_shared_prompt_outlasts_its_users_own_snapshots(kind):
    driver = Driver.with_snapshots(kind, 16384, snapshot_bytes=4 * SNAPSHOT_BYTES[kind])
    crowd(driver, [SYSTEM + text(user, 200) for user in range(16)])
    assert computed_for(driver, SYSTEM + text("late", 50))[0] == 50


@both_kinds
@pytest.mark.parametrize("drafts", [False, True])
def test_a_turn_computes_little_more_than_its_new_text_to_the_end_of_the_context(kind, drafts):
    driver, history = Driver.with_snapshots(kind, 2048, sequences=3, drafts=drafts), ()
    while len(history) + 30 < 2048:
        computed, history = computed_for(
            driver, history + text(len(history), 30), 71, sampling=Sampling(FakeSampler.LOOPS)
        )
        assert computed <= 30 + PAGE_TOKENS
    assert drafts == any(token.was_drafted for client in driver.clients.values() for token in client.heard(Token))


@both_kinds
@pytest.mark.parametrize("reply_tokens", [57, 60, 64, 80])
def test_a_turn_may_rewrite_the_last_tokens_of_a_reply(kind, reply_tokens):
    driver = Driver.with_snapshots(kind)
    history = driver.ask(text(1, 200), reply_tokens).conversation
    assert computed_for(driver, history[:-6] + text(2, 30))[0] <= 30 + PAGE_TOKENS


@both_kinds
@pytest.mark.parametrize("message_tokens", [3, 45])
def test_a_template_that_strips_thoughts_starts_at_the_end_of_the_earlier_prompt(kind, message_tokens):
    driver, history = Driver.with_snapshots(kind, snapshot_bytes=3 * SNAPSHOT_BYTES[kind]), ()
    for turn in range(25):
        history += text(turn, message_tokens)
        assert computed_for(driver, history + text("opens the thoughts", 4), 150)[0] <= message_tokens + 4 + 40


@both_kinds
def test_thoughts_that_are_stripped_after_several_tool_calls_cost_only_what_follows_the_users_message(kind):
    driver, history = Driver.with_snapshots(kind, 16384, snapshot_bytes=8 * SNAPSHOT_BYTES[kind]), ()
    for turn in range(3):
        history += text(turn, 300)
        computed, with_thoughts = computed_for(driver, history + text("opens the thoughts", 4), 100)
        assert computed <= 304 + 40
        for call in range(8):
            with_thoughts = driver.ask(with_thoughts + text(call, 100), 100).conversation


@both_kinds
def test_another_question_about_a_document_starts_near_its_end(kind):
    driver, document = Driver.with_snapshots(kind), text("document", 2000)
    driver.ask(document + text(1, 150))
    assert computed_for(driver, document + text(2, 150))[0] <= 256 + PAGE_TOKENS


@both_kinds
def test_a_prompt_that_was_cancelled_goes_on_where_it_stopped(kind):
    driver, prompt = Driver.with_snapshots(kind, batch_tokens=100), text(1, 900)
    client = driver.send(prompt)
    driver.run_until(lambda: driver.prompt_tokens > 500)
    driver.engine.accept(Cancel(client.id))
    computed_for(driver, prompt)
    assert driver.prompt_tokens < 900 + PAGE_TOKENS


@both_kinds
def test_a_busy_chat_does_not_crowd_out_an_idle_one(kind):
    driver, busy = Driver.with_snapshots(kind, 16384, snapshot_bytes=8 * SNAPSHOT_BYTES[kind]), ()
    idle = driver.ask(text("idle", 200), 40).conversation
    for turn in range(30):
        busy = driver.ask(busy + text(turn, 70), 70).conversation
    assert computed_for(driver, idle + text("back", 10))[0] <= 10 + PAGE_TOKENS


@both_kinds
@pytest.mark.parametrize("limit", ["snapshot_bytes", "snapshots_per_request"])
def test_a_limit_of_zero_keeps_nothing(kind, limit):
    driver = Driver.with_snapshots(kind, **{limit: 0})
    assert [computed_for(driver, text(1, 300))[0] for _ in range(2)] == [300, 300]


def test_any_prefix_whose_window_is_cached_is_a_hit():
    driver, prompt = Driver.with_snapshots("windowed"), text(1, 130)
    driver.ask(prompt)
    assert [driver.ask(prompt[:end] + text(end, 5)).started.cached_tokens for end in (100, 70, 40)] == [96, 64, 32]


def test_a_long_sequence_of_gemma_4s_shape_holds_under_900_mib():
    model, settings = model_of("gemma4-26b-a4b"), NativeSettings()
    full, window = (page_stride(layouts(settings).values()) for layouts in (model.kv_layouts, model.window_layouts))
    driver, held_bytes = Driver.with_snapshots("windowed", 32768, window_tokens=model.window_tokens), []

    def weigh(plan):
        (span,) = plan
        if len(span.tokens) == 1:
            held_bytes.append(full * len(span.pages) + window * len({*span.window_pages} - {DUMMY_PAGE}))

    driver.runner.inspect = weigh
    driver.runner.machine.position_ms = 0
    computed_for(driver, text(1, 32700), None)
    assert len(held_bytes) >= 67 and 840 << 20 < max(held_bytes) < 900 << 20


@both_kinds
def test_requests_wait_for_a_state_or_a_window_rather_than_preempt(kind):
    driver = Driver.with_snapshots(kind, 16384, sequences=3)
    assert crowd(driver, [text(user, 300) for user in range(8)], 100) == 8 * 300
    assert max(report.load.running for report in driver.reports) == 3 and not driver.preempted


def test_windows_that_outgrow_their_pool_preempt_the_newest():
    driver = Driver.with_snapshots("windowed", sequences=2)
    crowd(driver, [text(user, 10) for user in range(5)], 200)
    assert driver.preempted and 0 not in driver.preempted


def test_after_a_failed_batch_a_state_comes_back_from_its_last_snapshot():
    driver = Driver.with_snapshots("recurrent")
    stream = driver.send(text(1, 500), 100)
    driver.run_until(lambda: len(stream.tokens) == 50)
    poisoned = driver.send((*text(2, 9), POISON))
    driver.run()
    assert isinstance(poisoned.ending, Failed) and stream.tokens == driver.alone(stream)
    assert driver.prompt_tokens <= 500 + 2 * 10 + PAGE_TOKENS


def test_a_hit_keeps_its_window_when_its_new_pages_evict_the_snapshot_that_held_it():
    driver = Driver.with_snapshots("windowed", pool_tokens=128, window_tokens=70)
    driver.ask(text(0, 110))
    second = driver.ask(text(0, 32) + text(1, 80))
    assert second.started.cached_tokens == 32 and second.tokens == driver.alone(second)
