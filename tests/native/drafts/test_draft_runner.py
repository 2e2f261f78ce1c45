"""Each head gives llama.cpp's logits, and no drafter changes a bit of the target's."""

import hashlib
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from manyslot.bench.head_shapes import HEAD_SHAPES, with_head
from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.native.drafts.loader import read_draft
from manyslot.native.drafts.runner import NativeDraftRunner, likeliest
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.runner import NativeRunner
from manyslot.native.settings import NativeSettings
from manyslot.slots.drafts.drafter import DraftModel, Guess
from manyslot.slots.events import Token
from manyslot.slots.request import Sampling
from tests.slots.driver import Driver, text
from tests.slots.fakes import Machine
from tests.slots.test_native_engine import RecordingSampler, outcome
from tests.support.models import FAMILY_SHAPES
from tests.support.mtp_reference import llama_cpp_draft_logits
from tests.support.references import kl_divergence, softmax

slow = pytest.mark.slow
MODELS = {
    **HEAD_SHAPES,
    "head with its own matrices": replace(with_head("tiny-qwen35"), head_matrices=("embed_tokens", "shared_head_head")),
    "untied experts": with_head("tiny-qwen35moe"),
    "next": with_head("tiny-qwen3next"),
    "moe assistant": replace(HEAD_SHAPES["tiny-gemma4-assistant"], head_size=128, window_kv_heads=2),
    "padded": replace(SHAPES["tiny"], vocabulary_size=1152),
    "unpadded": replace(SHAPES["tiny"], vocabulary_size=900),
}
HEADS = [
    ("tiny-qwen35-mtp", "tiny-qwen35-mtp"),
    ("tiny-qwen35", "mtp-tiny-qwen35"),
    ("tiny-gemma4", "tiny-gemma4-assistant"),
    pytest.param("head with its own matrices", "head with its own matrices", marks=slow),
    pytest.param("untied experts", "untied experts", marks=slow),
    pytest.param("next", "next", marks=slow),
    pytest.param("tiny-gemma4moe", "moe assistant", marks=slow),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def path(name):
        return write_random_model(tmp_path_factory.mktemp("drafts") / f"{name}.gguf", MODELS.get(name, name), "F16")

    return path


class WatchedRunner(NativeDraftRunner):
    """It keeps its logits by the tokens that they follow. A random head is never right, unless it knows `answers`."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scheduler, self.logits, self.answers, self._drafts = None, {}, (), {}

    def run(self, plan, hidden=None, positions=()):
        (logits, next_hidden, _), guesses = self.outputs(plan, hidden, positions), []
        slots = {slot.sequence: slot for slot in self.scheduler.decoding}
        for slot, row in zip([slots[span.sequence] for span in plan if span.logit_rows], logits, strict=True):
            draft = self._drafts.setdefault((slot.sequence, len(slot.tokens)), [])
            self.logits[tuple(slot.tokens), tuple(draft)] = row.copy()
            known = (*slot.tokens, *draft)
            right = [each[len(known)] for each in self.answers if each[: len(known)] == known and len(known) % 6]
            draft.append(right[0] if right else likeliest(row).token)
            guesses.append(Guess(draft[-1], 0.9))
        return guesses, next_hidden


@contextmanager
def drafting(target_path, draft_path=None, pool_tokens=2048, **settings):
    """By its clock every step takes the same time, and drafts none."""
    settings, file = NativeSettings(pool_tokens, slots=4, **{"threads": 1} | settings), GgufFile(target_path)
    draft = draft_path and read_draft(file if draft_path == target_path else GgufFile(draft_path), file, settings)
    with closing(NativeRunner(file, settings, draft=draft and draft.needs)) as target:
        machine, run, runner = Machine(), target.run, draft and WatchedRunner(draft, target)
        target.run = lambda plan: machine.sleep(0.01) or run(plan)
        driver = Driver(
            *(target, RecordingSampler(target.workers, target_path), 4, target.model.vocabulary),
            machine=machine,
            drafts=bool(draft),
            draft_model=draft and DraftModel(runner.drafter(), 3),
        )
        if runner:
            runner.scheduler = driver.engine.scheduler
        yield driver, runner


@pytest.mark.parametrize(("target", "head"), HEADS)
def test_a_heads_logits_agree_with_llama_cpp(model, target, head):
    check_against_llama_cpp(model(target), model(head))


def check_against_llama_cpp(target, head):
    """The draft that is compared lies past the window, and follows accepted and rejected ones."""
    with drafting(target) as (driver, _):
        answers = [driver.ask(text(0, 90, 500), 40, sampling=Sampling(seed=1)).conversation]
    with drafting(target, head, pass_tokens=50) as (driver, runner):
        runner.answers = answers
        driver.ask(text(0, 90, 500), 40, sampling=Sampling(seed=1))
    tokens, guesses = max(runner.logits, key=lambda key: (len(key[1]), len(key[0])))
    ours = np.array([runner.logits[tokens, guesses[:depth]] for depth in range(len(guesses) + 1)])
    assert len(guesses) == 2 and len(tokens) > 110 and ours.std() > 0.5
    assert kl_divergence(llama_cpp_draft_logits(target, head, tokens, guesses), ours) < 1e-5


def crowd(driver):
    """Half are greedy. They share a page, and together outgrow a pool of 320 tokens."""
    samplings = [Sampling(seed=user, temperature=user % 2) for user in range(3)]
    clients = [driver.send(text("system", 40) + text(user, 25), 100, sampling=samplings[user]) for user in range(3)]
    driver.run()
    return [outcome(driver, client) for client in clients]


def accepted(driver):
    return sum(token.was_drafted for client in driver.clients.values() for token in client.heard(Token))


@pytest.mark.parametrize(("target", "head"), [HEADS[0], HEADS[2]])
def test_a_head_changes_no_logit_in_a_crowd_cached_or_preempted(model, target, head):
    with drafting(model(target)) as (driver, _):
        expected = crowd(driver)
    answers = [client.conversation for client in driver.clients.values()]
    with drafting(model(target), model(head), 320, threads=2, pass_tokens=19) as (driver, runner):
        runner.answers = answers
        assert crowd(driver) == crowd(driver) == expected
    assert driver.preempted and accepted(driver) > 50 and len(runner.logits) > 30


def test_a_head_gives_the_same_logits_after_a_cache_hit_that_went_on_otherwise(model):
    path, prompt, sampling = model("tiny-qwen35-mtp"), text(0, 64) + text(1, 9), Sampling(seed=1)
    with drafting(path, path) as (driver, cold):
        driver.ask(prompt, 10, sampling=sampling)
    with drafting(path, path) as (driver, cached):
        driver.ask(text(0, 64) + text(2, 9), 10, sampling=sampling)
        assert driver.ask(prompt, 10, sampling=sampling).started.cached_tokens == 64
    common = cold.logits.keys() & cached.logits.keys()
    assert common and all(np.array_equal(cold.logits[key], cached.logits[key]) for key in common)


QUICK = ("tiny-qwen35", "tiny-gemma4")


@pytest.mark.parametrize("shape", [*QUICK, *(pytest.param(s, marks=slow) for s in FAMILY_SHAPES if s not in QUICK)])
def test_a_model_that_drafts_for_itself_has_the_targets_own_logits(model, shape):
    with drafting(model(shape)) as (driver, _):
        expected = crowd(driver)
    with drafting(model(shape), model(shape), 320, threads=2, pass_tokens=19) as (driver, runner):
        assert crowd(driver) == crowd(driver) == expected
    assert driver.preempted and accepted(driver) > 100
    true_digests = {
        client.conversation[: len(client.command.tokens) + index]: digest
        for client in driver.clients.values()
        for index, digest in enumerate(driver.sampler.digests[client.id])
    }
    drafted = {(*tokens, *draft): hashlib.sha256(row).digest() for (tokens, draft), row in runner.logits.items()}
    common = drafted.keys() & true_digests.keys()
    assert len(common) > 100 and all(drafted[tokens] == true_digests[tokens] for tokens in common)


@pytest.mark.parametrize("draft", ["padded", "unpadded", "tiny-qwen35"])
def test_a_draft_model_may_differ_in_family_and_in_padding(model, draft, caplog):
    with drafting(model("tiny")) as (driver, _):
        expected = crowd(driver)
    with drafting(model("tiny"), model(draft)) as (driver, runner):
        assert crowd(driver) == expected
    assert runner.logits and "Drafting failed" not in caplog.text


def test_a_guess_has_its_probability_or_none():
    logits = np.random.default_rng(0).normal(0, 4, 5000).astype(np.float32)
    assert likeliest(logits) == (logits.argmax(), pytest.approx(softmax(logits).max(), rel=0.01))
    logits[7] = np.nan
    assert likeliest(logits) == (7, 0)
