"""One random history of the real slot manager on a fake runner, drawn from a seed and audited at every step."""

from collections import Counter
from random import Random

import numpy as np

from manyslot.slots.cache.page_pool import pages_for
from manyslot.slots.drafts.drafter import DraftModel
from manyslot.slots.events import Failed, Fault, Finish, Finished, Moved, Progress, SlotDone, Started, Token
from manyslot.slots.request import Cancel, Claim, Pooling, Request, Sampling, Scoring, SlotCommand
from manyslot.slots.runner import DUMMY_PAGE, PAGE_TOKENS
from tests.slots.draft_fakes import DRAFTERS, fake_drafter
from tests.slots.driver import Driver
from tests.slots.fakes import (
    PAGE_BYTES,
    POISON,
    FakeSampler,
    FakeStates,
    FakeWindows,
    Machine,
    PagedRunner,
    SequenceRunner,
    SnapshotRunner,
    attend,
    hidden_rows,
    scores_alone,
)

KINDS = ("paged", "by-sequence", "windowed", "recurrent")


class World:
    def __init__(self, kind, seed, folder):
        self.random = random = Random(seed)
        self.folder = folder / f"{kind}-{seed}"
        pool_pages = random.choice([1, 2, 3, 4, 5, 6, 8, 12, 20])
        machine = Machine(random.choice([0, 2, 100]), random.choice([0.01, 0.3, 14]))
        behaviour = (machine, random, random.choice([0, 0, 0.01]))
        limits = {}
        if kind == "paged":
            self.runner = PagedRunner(pool_pages, *behaviour)
        elif kind == "by-sequence":
            self.runner = SequenceRunner(pool_pages, *behaviour, shorten_rate=random.choice([0, 0.3]))
        else:
            self.runner = SnapshotRunner(pool_pages, *behaviour, **self.draw_layers(kind, pool_pages))
            limits["snapshot_bytes"] = random.choice([0, 8, 2 * PAGE_BYTES + 8, 9999, 9999, 9999])
            limits["snapshots_per_request"] = random.choice([0, 1, 2, *[32] * 7])
        self.runner.inspect = self.audit_plan
        self.draft_runner = None
        if kind != "by-sequence" and seed % 2:
            drafter, self.draft_runner = self.draw_drafter(Random(seed))
            limits["draft_model"] = DraftModel(drafter)
        self.claims = Random(f"claims {seed}") if seed % 3 else None
        if self.claims:
            limits["pass_tokens"] = self.claims.choice([None, 16, 70])
            limits["min_tokens_per_second"] = self.claims.choice([0, 0, 0, 5, 200])
            self.key_slots = {"a": None, "b": self.claims.choice([None, 1, 2]), "c": None}
        self.driver = Driver(
            self.runner,
            slots=random.choice([1, 2, 3, 8, 8]),
            context_tokens=min(pool_pages * PAGE_TOKENS, random.choice([75, 128, 192])),
            batch_tokens=random.choice([3, 17, 32, 50, 2048, 2048]),
            step_budget_ms=random.choice([1, 50]),
            drafts=random.random() < 0.7,
            scored_rows=random.choice([1, 7, 40, 4096]),
            **limits,
        )
        self.driver.disk.is_slow = random.random() < 0.5
        self.scheduler = self.driver.engine.scheduler
        if self.draft_runner:
            self.draft_runner.scheduler = self.scheduler
        self.outgrows_pool = 2 < pool_pages < 8 and random.random() < 0.55
        self.texts = [self.new_text(200)]
        self.cancelled = set()
        self.plan_defects = []
        self.restorers = set()

    def draw_layers(self, kind, pool_pages):
        """Some recurrent models have windows too. The smallest pools are the least that a runner may offer."""
        random, window_tokens = self.random, self.random.choice([5, 32, 33, 34, 64, 70])
        window_pages = pages_for(window_tokens) + 2 + random.choice([0, 1, 3, 8, 30])
        window_pages = min(window_pages, pool_pages + 1)
        has_windows = kind == "windowed" or random.random() < 0.25
        return {
            "windows": FakeWindows(window_pages, window_tokens) if has_windows else None,
            "states": FakeStates(random.choice([1, 2, 3, 5, 9, 30])) if kind == "recurrent" else None,
        }

    def draw_drafter(self, random):
        behaviour = {"accuracy": random.choice([0.6, 0.9, 1]), "error_rate": random.choice([0, 0, 0.02])}
        return fake_drafter(random.choice(DRAFTERS), self.runner, states=random.choice([1, 2, 9]), **behaviour)

    def live(self):
        random, driver = self.random, self.driver
        for _ in range(random.randint(3, 14)):
            actions = [self.arrive, self.cancel, self.stall_a_grammar, self.use_a_file, self.resume_from_a_file]
            random.choices(actions, [20, 2, 2, 1, 1])[0]()
            for _ in range(random.choice([0, 0, 0, 1, 3, 12])):
                self.step()
        driver.sampler.unready.clear()
        while driver.engine.busy:
            assert len(driver.reports) < 5000, "a request starved"
            self.step()
        driver.disk.catch_up()
        self.audit_end()
        return self

    def new_text(self, tokens):
        return tuple(self.random.choices(range(POISON), k=tokens))

    def draw_claim(self):
        if not (random := self.claims):
            return Claim()
        key, group = random.choice("aaaaabbc"), random.choice([None, None, 1, 1, 2])
        priority = random.choice([0, 0, 0, -1, 1]) if group is None else group - 1
        return Claim(key, random.choice("uuuv"), group, priority, random.random() < 0.15, self.key_slots[key])

    def arrive(self):
        random, driver = self.random, self.driver
        length = random.choice([random.randint(1, 160), 32 * random.randint(1, 4) + random.randint(-1, 1)])
        length = min(length, driver.context_tokens - random.choice([0, *[1, 5, 20, 31] * 8]))
        if self.outgrows_pool:
            length = random.randint(24, 33)
        known = random.choice(self.texts)[: random.choice([0, 32, 70, 999, 999, 999])]
        tokens = (known + self.new_text(length))[:length]
        if random.random() < 0.02:
            tokens = (*tokens[:-1], POISON)
        unlimited = None if driver.context_tokens - length < 50 else 5
        scoring = Scoring(first_position=random.choice([1, 1, 33, 34, random.randint(1, length + 1)]))
        extra = random.choices([{}, {"pooling": random.choice(list(Pooling))}, {"scoring": scoring}], [73, 12, 15])[0]
        client = driver.send(
            tokens,
            random.choice([10, 45] if self.outgrows_pool else [0, 1, 3, 10, 34, unlimited]),
            sampling=Sampling(seed=random.choice([0, 7, FakeSampler.LOOPS, FakeSampler.LOOPS])),
            stop_tokens=(stop_tokens := frozenset(random.choices(range(POISON), k=10))),
            message_ends=stop_tokens,
            cache_prompt=random.random() < 0.9,
            cache_salt=random.choice(["", "", "", "tenant"]),
            owner=random.choice([0, 0, 0, 0, 1]),
            slot=random.randrange(10) if random.random() < 0.1 else None,
            report_progress=random.random() < 0.3,
            claim=self.draw_claim(),
            **extra,
        )
        self.texts.append(tokens + tuple(driver.alone(client)))
        if random.random() < 0.02:
            driver.sampler.refusing.add(client.id)
        elif random.random() < 0.03:
            driver.sampler.failing_at[client.id] = random.randrange(5)

    def cancel(self):
        if self.driver.clients:
            request = self.random.choice(list(self.driver.clients))
            self.cancelled.add(request)
            self.driver.engine.accept(Cancel(request))
            self.step()
            assert self.driver.clients[request].ending, "a cancel took more than a step"

    def stall_a_grammar(self):
        self.driver.sampler.unready ^= {self.random.randrange(len(self.driver.clients) + 1)}

    def use_a_file(self):
        self.folder.mkdir(exist_ok=True)
        file = self.folder / "slot"
        action = self.random.choice(["restore", "restore", "save", "erase"] if file.exists() else ["save"])
        owner = self.random.choice([0, 0, 1])
        if action == "restore":
            self.restorers.add(owner)
        client = self.driver.send_action(action, self.random.randrange(2), file, owner)
        if not file.exists() and not self.driver.sampler.unready:
            self.wait_for(client)
            self.use_a_file()

    def resume_from_a_file(self):
        """The erase makes the restore read what the save wrote, and a next turn then builds on that."""
        driver = self.driver
        chats = [each for each in driver.clients.values() if each.ending and each.tokens]
        if not chats or driver.sampler.unready:
            return
        self.folder.mkdir(exist_ok=True)
        chat, file = chats[-1], self.folder / "chat"
        salt, owner = chat.command.cache_salt, chat.command.owner
        slot = chat.heard(Started | Moved)[-1].slot
        if isinstance(self.wait_for(driver.send_action("save", slot, file, owner)), SlotDone):
            self.restorers.add(owner)
            driver.send_action("erase", slot, file, owner)
            self.wait_for(driver.send_action("restore", slot, file, owner))
            start = self.random.choice([chat.conversation, chat.command.tokens])
            driver.send((*start, 1), 3, cache_salt=salt, owner=owner)

    def wait_for(self, client):
        while not client.ending:
            assert len(self.driver.reports) < 5000, "a request starved"
            self.step()
        return client.ending

    def step(self):
        report = self.driver.step()
        if self.random.random() < 0.4:
            self.driver.disk.catch_up()
        assert not self.plan_defects, self.plan_defects[0]
        assert not self.draft_runner or not self.draft_runner.defects, self.draft_runner.defects[0]
        self.audit_pages(report.load)
        self.audit_shares(report)
        if self.scheduler.snapshots:
            self.audit_snapshots(self.scheduler.snapshots)

    def audit_shares(self, report):
        slots = self.scheduler.prefilling + self.scheduler.decoding + self.scheduler.waiting
        held = Counter(slot.request.claim.key for slot in slots)
        limits = {slot.request.claim.key: slot.request.claim.key_slots or 99 for slot in slots}
        assert all(held[key] <= limits[key] for key in held), "a key is over its limit"
        assert sum(report.load.waiting_for.values()) == report.load.waiting, "a request waits for no reason"

    def audit_plan(self, plan):
        """Notes defects and raises nothing: the engine would take that for a failure of the runner."""
        running = self.scheduler.prefilling + self.scheduler.decoding
        holders = Counter(page for slot in running for page in slot.pages)
        cached = {copy.page for prefix in self.scheduler.pool.prefixes.values() for copy in prefix.copies}
        if not 0 < sum(len(span.tokens) for span in plan) <= self.driver.settings.batch_tokens:
            self.plan_defects.append("the batch is empty or over -b")
        if len({span.sequence for span in plan if span.tokens}) < len(plan):
            self.plan_defects.append("a span is empty or repeated")
        scoring = {slot.sequence for slot in running if slot.unscored}
        if sum(span.logit_rows for span in plan if span.sequence in scoring) > self.driver.settings.scored_rows:
            self.plan_defects.append("too many rows are scored at once")
        for span in plan:
            last_index = (span.first_position + len(span.tokens) - 1) // PAGE_TOKENS
            written = span.pages[span.first_position // PAGE_TOKENS : last_index + 1]
            if last_index >= len(span.pages) or any(holders[page] != 1 or page in cached for page in written):
                self.plan_defects.append("a shared or missing page is written")
            if self.runner.windows:
                cache, written = self.scheduler.snapshots, span.window_pages[span.first_position // PAGE_TOKENS :]
                if any(cache.windows.users[page] != 1 or page in cache.window_page_of.values() for page in written):
                    self.plan_defects.append("a shared or released window page is written")
        if self.runner.states:
            written = [state for span in plan for state in (span.state, *dict(span.snapshots).values())]
            kept = [state for snapshot in self.scheduler.snapshots.snapshots.values() for state in snapshot.states]
            if len({*written, *kept}) < len(written + kept):
                self.plan_defects.append("a state has two owners")

    def audit_pages(self, load):
        pool, running = self.scheduler.pool, self.scheduler.prefilling + self.scheduler.decoding
        cached = [copy for prefix in pool.prefixes.values() for copy in prefix.copies]
        private = [page for slot in running for page in slot.pages[len(slot.shared) :]]
        assert sorted(pool.free + private + [copy.page for copy in cached]) == list(range(pool.size)), "a page is lost"
        chains = [slot.shared for slot in running] + [
            transfer.held_pages for transfer in self.driver.engine.store.transfers.values()
        ]
        holds = Counter(copy for chain in chains for copy in chain)
        assert all(copy.references == holds[copy] for copy in cached), "a reference count is wrong"
        assert set(pool.idle) == {copy for copy in cached if copy not in holds}
        assert all(copy.parent is None or copy.parent in cached for copy in cached), "a page outlived its parent"
        assert load.held_pages == len(private) + len(holds)
        numbers = [slot.number for slot in running + self.scheduler.waiting]
        assert len(set(numbers)) == len(numbers) <= self.driver.settings.slots
        if isinstance(self.runner, SequenceRunner):
            assert self.runner.occupied_pages <= pool.size - len(pool.free), "the runner holds cells that it should not"
            assert set(self.runner.sequences) == {owner.sequence for owner in running + cached}

    def audit_snapshots(self, cache):
        running = [slot.holdings for slot in self.scheduler.prefilling + self.scheduler.decoding]
        snapshots, saves = cache.snapshots.values(), self.driver.engine.store.transfers.values()
        assert all(
            self.scheduler.pool.prefixes.get(prefix.key) is prefix
            for prefix in (*cache.snapshots, *cache.window_page_of)
        ), "a snapshot outlived its pages"
        assert all(len(each.trail.snapshots) <= self.driver.settings.snapshots_per_request for each in snapshots)
        cached_bytes = 0
        if windows := self.runner.windows:
            own = [[page for page in held.window_pages if page != DUMMY_PAGE] for held in running]
            # The window, the page that is being filled, and one that a draft has reached.
            assert all(len(pages) <= pages_for(windows.window_tokens - 1) + 2 for pages in own), "a window is too long"
            used, kept = own + [save.held_window_pages for save in saves], [each.window_pages for each in snapshots]
            cached_bytes += windows.page_bytes * audit_stock(cache.windows, range(1, windows.pages), used, kept)
        if states := self.runner.states:
            used = [[held.state] for held in running] + [save.held_states for save in saves]
            kept = [each.states for each in snapshots] + [dict(held.planned).values() for held in running]
            idle = audit_stock(cache.states, range(states.count), used, kept)
            cached_bytes += states.layers * states.layer_bytes * idle
        assert cached_bytes == self.driver.engine.load.snapshot_bytes
        assert cached_bytes <= self.driver.settings.snapshot_bytes, "snapshots are over their budget"

    def audit_end(self):
        driver, sampler = self.driver, self.driver.sampler
        assert driver.engine.load.held_pages == 0 and not sampler.states
        queue = driver.engine._queue
        assert not (queue._standard.children or queue._flex.children or queue._key_slots), "an account is left"
        assert not list(self.folder.glob("*.partial"))
        endings = [client.ending for client in driver.clients.values()]
        assert all(endings), "a request never ended"
        breakdowns = sum(isinstance(ending, Failed) and "broke down" in ending.message for ending in endings)
        assert breakdowns == self.runner.lone_failures, "a runner's error failed a neighbour"
        for client in driver.clients.values():
            ending = client.ending
            if isinstance(ending, Finished) and ending.reason is Finish.CANCELLED:
                assert client.id in self.cancelled
            elif isinstance(ending, Failed):
                assert "broke down" in ending.message or self.deserves(client, ending.fault), ending
            elif isinstance(client.command, SlotCommand):
                assert isinstance(ending, SlotDone)
            else:
                self.audit_whole_answer(client)
            if client.heard(Started):
                self.audit_events(client)

    def deserves(self, client, fault):
        if fault is Fault.FORBIDDEN:
            others = [other.command for other in self.driver.clients.values()]
            return client.command.action != "restore" and any(other.owner != client.command.owner for other in others)
        if fault is Fault.INTERNAL:
            if FakeSampler.UNSCORABLE in [token for _, token in scores_alone(client.command)]:
                return not client.tokens
            return self.driver.sampler.failing_at.get(client.id) == len(client.tokens)
        return client.id in self.driver.sampler.refusing or len(client.command.tokens) >= self.driver.context_tokens

    def audit_whole_answer(self, client):
        request = client.command
        if request.pooling:
            assert np.array_equal(client.embedding, embedding_alone(request)), "an embedding differs from its own alone"
            return
        assert client.tokens == self.driver.alone(client), "an answer differs from its own alone"
        assert [row[:2] for row in client.scores] == scores_alone(request), "scores differ from their own alone"
        reason = Finish.TOKEN_LIMIT
        if request.stop_tokens.intersection(client.tokens):
            reason = Finish.STOP_TOKEN
        elif len(client.conversation) == self.driver.context_tokens:
            reason = Finish.CONTEXT_FULL
        assert client.ending.reason is reason
        assert [token.finish for token in client.heard(Token)][::-1] == ([reason] + [None] * 999)[: len(client.tokens)]

    def audit_events(self, client):
        request, started = client.command, client.started
        assert client.events[0] is started
        assert client.tokens == self.driver.alone(client)[: len(client.tokens)], "an answer differs from its own alone"
        numbers = {event.slot for event in client.heard(Started | Moved)}
        assert request.slot is None or numbers == {request.slot % self.driver.settings.slots}
        progress = [started.cached_tokens] + [event.computed_tokens for event in client.heard(Progress)]
        assert progress == sorted(set(progress))
        if request.report_progress and client.tokens:
            assert progress[-1] == len(request.tokens)
        lenders = [
            other.conversation
            for other in self.driver.clients.values()
            if other is not client and isinstance(other.command, Request) and self.may_share(request, other.command)
        ]
        honest_hit = max((common_length(request.tokens[:-1], other) for other in lenders), default=0)
        assert started.cached_tokens <= honest_hit, "a cache hit crossed tenants, or was invented"

    def may_share(self, request, other):
        published = other.cache_prompt or self.restorers
        is_own = other.owner == request.owner or request.owner in self.restorers
        return request.cache_prompt and published and is_own and other.cache_salt == request.cache_salt


def audit_stock(stock, numbers, used, kept):
    """Returns how many numbers only snapshots hold."""
    users, keepers = (Counter(number for holder in holders for number in holder) for holders in (used, kept))
    assert (dict(stock.users), dict(stock.keepers)) == (dict(users), dict(keepers)), "a reference count is wrong"
    assert sorted([*stock.free, *{*users, *keepers}]) == list(numbers), "a window page or a state is lost"
    return len(keepers.keys() - users.keys())


def common_length(first, second):
    same = [ours == theirs for ours, theirs in zip(first, second, strict=False)]
    return [*same, False].index(False)


def embedding_alone(request):
    rows = np.array(hidden_rows(attend(0, request.tokens)[1]), np.float32)
    mean = np.cumsum(rows, axis=0, dtype=np.float64)[-1:] / len(rows)
    pooled = {Pooling.NONE: rows, Pooling.CLS: rows[:1], Pooling.LAST: rows[-1:], Pooling.MEAN: mean}
    return pooled[request.pooling].astype(np.float32)
