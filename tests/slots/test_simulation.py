"""Thousands of random histories. `MANYSLOT_SEED=N pytest tests/slots/test_simulation.py -k histories` replays one."""

import inspect
import os
import textwrap
from collections import Counter

import pytest

from manyslot.slots import slot_store
from manyslot.slots.cache.page_pool import PagePool
from manyslot.slots.cache.snapshots import SnapshotCache
from manyslot.slots.drafts.model import ModelDrafter
from manyslot.slots.drafts.stamps import Stamps
from manyslot.slots.engine import Engine
from manyslot.slots.events import Moved, Scored, SlotDone, Started, Token
from manyslot.slots.fairness.request_queue import RequestQueue
from manyslot.slots.outputs import OutputProcessor
from manyslot.slots.scheduler import Scheduler
from manyslot.slots.slot import Pooler
from manyslot.slots.slot_store import SlotStore
from tests.slots.world import KINDS, World


@pytest.fixture(autouse=True)
def files_take_several_steps(monkeypatch):
    monkeypatch.setattr(slot_store, "SLICE_BYTES", 1)


def simulate(kind, seeds, folder):
    """Counts what the histories met with."""
    seen = Counter()
    for seed in seeds:
        try:
            driver = (world := World(kind, seed, folder).live()).driver
        except Exception as error:
            raise AssertionError(f"MANYSLOT_SEED={seed} fails on the {kind} runner: {error!r}") from error
        seen["preemptions"] += len(driver.preempted)
        seen["runner errors"] += driver.runner.lone_failures
        if world.draft_runner:
            seen["a model's drafts"] += world.draft_runner.guesses > 0
        for client in driver.clients.values():
            seen["cache hits"] += any(started.cached_tokens for started in client.heard(Started))
            seen["accepted drafts"] += any(token.was_drafted for token in client.heard(Token))
            seen["prompts scored in chunks"] += len(client.heard(Scored)) > 1
            seen["slots given up"] += 3 * len(client.heard(Moved))  # a third of the histories have enough clients
            seen["slot files"] += isinstance(client.ending, SlotDone) and client.ending.tokens > 0
    return seen


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seeds", [range(400), pytest.param(range(400, 10_000), marks=pytest.mark.slow)], ids=str)
def test_histories_keep_every_invariant(kind, seeds, tmp_path):
    if seed := os.environ.get("MANYSLOT_SEED"):
        simulate(kind, [int(seed)], tmp_path)
        return
    seen = simulate(kind, seeds, tmp_path)
    assert min(seen.values()) > len(seeds) / 10, f"the histories are too tame: {seen}"


PLANTED_BUGS = {
    "a page is leaked": ("paged", PagePool.release, "reversed(private_pages)", "private_pages[1:]"),
    "a hit is not counted": ("paged", PagePool.hold, "shared.references += 1", "shared.references = 1"),
    "parents leave before leaves": ("paged", PagePool.release, "in reversed(chain)", "in chain"),
    "the scope is ignored": ("paged", PagePool.longest_prefix, "or scope", "or [*self.prefixes, [scope]][0][0]"),
    "a page is shared a token early": ("paged", Scheduler.publish_full_pages, "slot.computed", "(slot.computed + 1)"),
    "the wrong page is published": ("paged", Scheduler.publish_full_pages, "slot.pages[index]", "slot.pages[-1]"),
    "a preempted request is forgotten": ("paged", Scheduler._preempt, "self.add(slot)", "pass"),
    "a key's limit is ignored": ("paged", RequestQueue._is_at_limit, "share.held >=", "0 >="),
    "a chunk is pooled twice": ("paged", Pooler.add, "hidden[self.next_position - first_position :", "hidden[:"),
    "a row is scored twice": ("paged", OutputProcessor._score, "[span.logit_rows :]", "[span.logit_rows - 1 :]"),
    "a shortened hit is ignored": ("by-sequence", Scheduler._start, "if granted < len(hit)", "if 0 > len(hit)"),
    "a fork has the wrong source": ("by-sequence", Scheduler._start, "hit[-1].sequence", "hit[0].sequence"),
    "an eviction is not passed on": ("by-sequence", PagePool._evict, "self._runner.truncate", "max"),
    "a wrong draft is accepted": (
        "paged",
        OutputProcessor._verify_drafts,
        "if is_right and self",
        "if offset < len(span.tokens) and self",
    ),
    "a wrong draft is not undone": ("by-sequence", Scheduler.forget_draft, "self._runner.truncate", "max"),
    "a failed batch is not undone": ("by-sequence", Scheduler.undo, "self._runner.truncate", "max"),
    "a window is released early": ("windowed", SnapshotCache._slide, "computed // PAGE_TOKENS", "pages_for(computed)"),
    "a window is never released": ("windowed", SnapshotCache._slide, "self.window_tokens", "0"),
    "a hit lacks its oldest window page": ("windowed", SnapshotCache.longest_hit, "<= oldest", "<= oldest + 1"),
    "a freed window page stays cached": ("windowed", SnapshotCache._release_pages, "del self", "self"),
    "a file's window is not read": ("windowed", SlotStore._write_next_page, "self._runner.windows.write", "slice"),
    "snapshots ignore their budget": ("windowed", SnapshotCache._trim, "> self._most_bytes", "> 9999"),
    "a snapshot outlives its pages": ("recurrent", SnapshotCache.forget, "self._drop(snapshot)", "pass"),
    "a hit's state is not copied": ("recurrent", SnapshotCache.start, "self._state_pool.copy", "max"),
    "a draft enters the state": ("recurrent", SnapshotCache.complete, "tokens=drafted_tokens", "tokens=0"),
    "a lost state is used again": ("recurrent", Scheduler.undo, "if self._runner.states:", "return True\n    if 0:"),
    "a failing request never runs alone": ("recurrent", Scheduler.undo, "slot.runs_alone_until =", "_ ="),
    "a planned snapshot is leaked": ("recurrent", SnapshotCache.stop, "in held.planned]", "in ()]"),
    "a stale page keeps its stamp": ("paged", Stamps.erase, "self._stamps.pop(page, None)", "pass"),
    "a page's stamp is not compared": ("paged", Stamps.holds, "== self.hash_of(slot, index + 1)", "is not None"),
    "a wrong guess stays in the KV": ("paged", ModelDrafter.backlog, "guessed != token", "False"),
    "a preempted draft is trusted": ("paged", Engine._stop_drafting, "self._speculator.forget(slot)", "pass"),
    "a file's state is not read": ("recurrent", SlotStore._fill_to, "self._runner.states.write", "slice"),
}


@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_a_planted_bug_is_caught_and_its_seed_printed(bug, monkeypatch, tmp_path):
    kind, method, right, wrong = PLANTED_BUGS[bug]
    source = textwrap.dedent(inspect.getsource(method))
    assert source.count(right) == 1
    broken = {}
    exec(source.replace(right, wrong), method.__globals__, broken)
    monkeypatch.setattr(f"{method.__module__}.{method.__qualname__}", broken[method.__name__])
    with pytest.raises(AssertionError, match=r"MANYSLOT_SEED=\d+ fails"):
        simulate(kind, range(1000), tmp_path)
