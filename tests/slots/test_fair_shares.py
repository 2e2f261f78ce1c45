"""How clients share a machine whose costs the test knows. Its clock moves only when the runner works."""

from itertools import pairwise
from random import Random
from statistics import mean

import pytest

from manyslot.slots.events import Shortage, Token
from manyslot.slots.fair_order import QUANTUM_TOKENS
from manyslot.slots.request import Claim
from tests.slots.driver import Driver, text
from tests.slots.fakes import Machine

BATCH, CHAT = Claim("batch"), Claim("chat")
PASS_TOKENS = 256  # the native engine's
MACHINES = [(2.5, 0.3, 0.0002), (100, 14, 0.001), (20, 0.5, 0.0001)]  # small and large on few cores; large on many


def send_many(driver, claim, count, prompt_tokens=8, new_tokens=8):
    first = len(driver.clients)
    return [driver.send(text(first + index, prompt_tokens), new_tokens, claim=claim) for index in range(count)]


def run_steps(driver, steps):
    return [driver.step() for _ in range(steps)][-1].load


def run_for(driver, seconds):
    end = driver.machine.now + seconds
    driver.run_until(lambda: driver.machine.now >= end or not driver.engine.busy)


def assert_all_answered_as_alone(driver):
    driver.run()
    assert all(client.tokens == driver.alone(client) for client in driver.clients.values())


def computed_tokens(clients):
    return sum(len(client.conversation) - client.started.cached_tokens for client in clients if client.tokens)


def batch_beside_chats(seed, chat_every_seconds=None):
    """Returns the driver, and each chat's wait for its first token over that of one alone."""
    random = Random(seed)
    machine = Machine(*MACHINES[seed % 3])
    driver = Driver.paged(random.choice([2048, 32768]), machine, slots=128, pass_tokens=PASS_TOKENS)
    alone = driver.ask(text("alone", 32), 16, claim=CHAT).first_token_seconds
    claim, chats = BATCH._replace(group=random.choice([None, 1])), []
    for index in range(1000):
        driver.send(text(index, random.randint(8, 70)), random.randint(1, 12), claim=claim)
    while chat_every_seconds and len(chats) < 10:
        due = machine.now + chat_every_seconds
        run_for(driver, chat_every_seconds)
        chats.append(driver.send(text(f"chat {len(chats)}", 32), 16, claim=CHAT))
        chats[-1].sent_at = due  # in mid-step
    driver.run()
    return driver, [chat.first_token_seconds / alone for chat in chats]


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))])
def test_a_chat_is_prompt_beside_a_thousand_prompts_and_costs_them_little(seed):
    undisturbed, _ = batch_beside_chats(seed)
    driver, waits = batch_beside_chats(seed, undisturbed.machine.now / 12)
    assert len(waits) == 10 and max(waits) < 10
    assert driver.machine.now < 1.05 * undisturbed.machine.now  # the chats' own work included
    assert_all_answered_as_alone(driver)


def test_a_lone_client_gets_every_slot_in_order_of_arrival():
    driver = Driver.paged(slots=8)
    clients = send_many(driver, BATCH, 20)
    assert run_steps(driver, 2).running == 8
    assert_all_answered_as_alone(driver)
    assert sorted(clients, key=lambda client: client.started.at) == clients and not driver.preempted


@pytest.mark.parametrize("rivals", [(BATCH, CHAT), (Claim("team", "ann"), Claim("team", "bob"))], ids=["keys", "users"])
def test_backlogged_clients_get_equal_tokens_whatever_their_requests_size(rivals):
    driver = Driver.paged(16384, slots=8)
    large, small = send_many(driver, rivals[0], 60, 400, 20), send_many(driver, rivals[1], 400, 30, 10)
    driver.run_until_ended(small[300])
    assert computed_tokens(large) == pytest.approx(computed_tokens(small), rel=0.1)


def test_a_key_gains_nothing_by_inventing_users():
    driver = Driver.paged(16384, slots=8)
    invented = [send_many(driver, Claim("greedy", str(user)), 1, 40)[0] for user in range(300)]
    honest = send_many(driver, CHAT, 300, 40)
    driver.run_until_ended(honest[150])
    assert computed_tokens(invented) == pytest.approx(computed_tokens(honest), rel=0.1)


def test_cached_tokens_are_free_and_sharing_keeps_the_hits():
    driver = Driver.paged(16384, slots=4)
    system = text("system", 640)
    sharing = [driver.send(system + text(index, 40), 8, claim=CHAT) for index in range(100)]
    cold = send_many(driver, BATCH, 100, 40)
    driver.run_until_ended(cold[-1])
    assert computed_tokens(sharing) == pytest.approx(computed_tokens(cold), rel=0.15)  # cold had a head start
    assert all(client.started.cached_tokens == 640 for client in sharing[1:] if client.ending)


def test_time_alone_is_no_debt():
    driver = Driver.paged(16384, slots=4)
    early = send_many(driver, BATCH, 400, 60, 2)
    driver.run_until_ended(early[200])
    before, late = computed_tokens(early), send_many(driver, CHAT, 100, 60, 2)
    driver.run_until_ended(late[-1])
    assert computed_tokens(early) - before > 0.8 * computed_tokens(late)


def test_two_long_prompts_share_the_time_for_prompts():
    driver = Driver.paged(32768)
    [long] = send_many(driver, BATCH, 1, 16000, 1)
    run_steps(driver, 3)
    before, [late] = driver.prompt_tokens, send_many(driver, CHAT, 1, 6000, 1)
    driver.run_until_ended(late)
    assert not long.ending and abs(driver.prompt_tokens - before - 2 * 6000) < 1.5 * QUANTUM_TOKENS


def test_a_request_with_many_prompts_takes_one_turn_among_its_clients_own():
    driver = Driver.paged(slots=2)
    many = send_many(driver, BATCH._replace(group=1), 50)
    run_steps(driver, 3)
    driver.run_until_ended(send_many(driver, BATCH, 3)[-1])
    assert 2 <= sum(bool(client.ending) for client in many) <= 5
    assert_all_answered_as_alone(driver)


def test_a_newcomer_takes_a_slot_from_whoever_holds_most():
    driver = Driver.paged(slots=8)
    few, many = send_many(driver, Claim("few"), 2, 8, 200), send_many(driver, BATCH, 6, 8, 200)
    run_steps(driver, 5)
    [chat] = send_many(driver, CHAT, 1)
    driver.step()
    assert chat.tokens and driver.preempted == [many[-1].id] and not few[-1].ending
    assert_all_answered_as_alone(driver)


def test_a_full_pool_preempts_whoever_holds_most_and_not_the_newest():
    driver = Driver.paged(512)
    many = send_many(driver, BATCH, 5, 30, 150)
    run_steps(driver, 3)
    send_many(driver, CHAT, 1, 30, 100)
    assert_all_answered_as_alone(driver)
    assert driver.preempted and set(driver.preempted) <= {client.id for client in many}


def test_a_request_for_the_whole_pool_outlasts_an_endless_supply_of_small_ones():
    driver = Driver.paged(1024, slots=8)
    send_many(driver, CHAT, 20, 40, 30)
    run_steps(driver, 5)
    [large] = send_many(driver, BATCH, 1, 900, 100)
    while not large.ending:
        assert len(driver.clients) < 400, "it starved"
        if driver.step().load.waiting < 10:
            send_many(driver, Claim(f"key {len(driver.clients) % 5}"), 1, 40, 30)
    assert_all_answered_as_alone(driver)


def test_priority_orders_a_clients_own_requests_and_nobody_elses():
    driver = Driver.paged(slots=1)
    own = {priority: send_many(driver, BATCH._replace(priority=priority), 1)[0] for priority in (0, 5, -9, -7, -8)}
    [other] = send_many(driver, CHAT._replace(priority=100), 1)
    driver.run()
    assert sorted(own, key=lambda priority: own[priority].started.at) == sorted(own)
    assert other.started.at < own[-8].started.at


def test_flex_fills_an_idle_machine_and_gives_way_at_once():
    driver = Driver.paged(slots=4)
    flex = send_many(driver, BATCH._replace(is_flex=True), 6, 8, 100)
    assert run_steps(driver, 3).running == 4
    before, standard = computed_tokens(flex), send_many(driver, CHAT, 8, 8, 20)
    assert run_steps(driver, 1).waiting_for == {Shortage.SLOTS: 4, Shortage.FLEX: 6}
    driver.run_until_ended(standard[-1])
    assert computed_tokens(flex) == before
    assert_all_answered_as_alone(driver)


@pytest.mark.parametrize("flex_slot", [None, 0])
@pytest.mark.parametrize("claim", [CHAT, BATCH._replace(key_slots=1)], ids=["another key", "its own key at its limit"])
def test_flex_gives_way_to_a_request_that_names_its_slot(claim, flex_slot):
    driver = Driver.paged(slots=2)
    flex = driver.send(text("flex", 8), 200, claim=BATCH._replace(is_flex=True), slot=flex_slot)
    run_steps(driver, 3)
    named = driver.send(text("named", 8), 8, claim=claim, slot=0)
    driver.step()
    assert named.tokens and named.started.slot == 0 and driver.preempted == [flex.id]
    assert_all_answered_as_alone(driver)


def test_flex_keeps_a_neighbours_steps_within_the_budget():
    driver = Driver.paged(65536, Machine(5, 2, 0), slots=128)
    send_many(driver, BATCH._replace(is_flex=True), 120, 40, 400)
    run_for(driver, 5)
    chat = driver.run_until_ended(send_many(driver, CHAT, 1, 20, 40)[0])
    assert max(gaps(chat)) < 0.06


def test_a_key_never_holds_more_slots_than_its_limit():
    driver = Driver.paged(slots=8)
    send_many(driver, BATCH._replace(key_slots=2), 5)
    send_many(driver, CHAT, 3)
    load = run_steps(driver, 2)
    assert (load.running, load.waiting_for) == (5, {Shortage.KEY_LIMIT: 3})
    assert_all_answered_as_alone(driver)


@pytest.mark.parametrize(
    ("pool_tokens", "prompts", "fields", "reasons"),
    [
        (2048, [text(user, 970) for user in range(4)], {}, {Shortage.KV_PAGES: 2}),
        (8192, [text(user, 970) for user in range(4)], {}, {Shortage.SLOTS: 2}),
        (1024, [text(user, 970) for user in range(4)], {}, {Shortage.KV_PAGES: 3}),
        (2048, [text(0, 970)] * 3, {}, {Shortage.SHARED_PREFIX: 1, Shortage.SLOTS: 1}),
        (8192, [text(user, 970) for user in range(3)], {"slot": 1}, {Shortage.ID_SLOT: 2}),
    ],
)
def test_the_load_names_the_limit_whose_lifting_would_help(pool_tokens, prompts, fields, reasons):
    driver = Driver.paged(pool_tokens, slots=2)
    for prompt in prompts:
        driver.send(prompt, 40, **fields)
    assert run_steps(driver, 2).waiting_for == reasons


def gaps(client):
    return [later.at - earlier.at for earlier, later in pairwise(client.heard(Token))]


def speeds(clients):
    return [1 / mean(gaps(client)) for client in clients]


@pytest.mark.parametrize(
    ("count", "lengths"), [(100, (8, 100)), (60, (300, 100)), (16, (2500, 100)), (12, (2000, 600))]
)
def test_a_speed_floor_queues_requests_rather_than_slow_the_streams(count, lengths):
    machine = Machine(floor_ms=10, token_ms=1.5, position_ms=0.002)
    driver = Driver.paged(65536, machine, slots=128, pass_tokens=PASS_TOKENS, min_tokens_per_second=20)
    driver.ask(text("shallow", 8), 20)
    clients = send_many(driver, BATCH, count, *lengths)
    assert_all_answered_as_alone(driver)
    assert min(speeds(clients)) >= 20
    assert any(Shortage.SPEED_FLOOR in report.load.waiting_for for report in driver.reports)
    unlimited = Driver.paged(65536, Machine(10, 1.5, 0.002), slots=128, pass_tokens=PASS_TOKENS)
    crowded = send_many(unlimited, BATCH, count, *lengths)
    unlimited.run()
    assert min(speeds(crowded)) < 15 and driver.machine.now < 1.25 * unlimited.machine.now


def test_a_speed_floor_that_nobody_can_reach_serves_one_at_a_time():
    driver = Driver.paged(min_tokens_per_second=1e6)
    send_many(driver, BATCH, 5)
    assert_all_answered_as_alone(driver)
    assert max(report.load.running for report in driver.reports) == 1
