"""The engine on the real runner and sampler: load, cache, preemption and slot files change no bit of any logit."""

import hashlib
from collections import defaultdict
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from manyslot.bench.random_model import write_random_model
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.runner import NativeRunner
from manyslot.native.sampling.sampler import NativeSampler
from manyslot.native.settings import NativeSettings
from manyslot.slots.events import Finish, Token
from manyslot.slots.request import Pooling, Sampling, Scoring
from tests.slots.driver import Driver, text
from tests.slots.fakes import Machine
from tests.support.models import FAMILY_SHAPES, SNAPSHOT_SHAPES

ROOMY = NativeSettings(pool_tokens=4096, slots=16, threads=1)
NEW_TOKENS = 70
# The last ones cross a segment of attention. Half are greedy.
PROMPTS = [text("system", 40) + text(user, 20 * user + 1) for user in range(12)]
SAMPLINGS = [Sampling(seed=user, temperature=user % 2, repeat_penalty=1.1) for user in range(12)]


class RecordingSampler(NativeSampler):
    def __init__(self, workers, model):
        super().__init__(workers, model)
        self.digests = defaultdict(list)

    def draw(self, logits, requests):
        for row, request in zip(logits, requests, strict=True):
            self.digests[request].append(hashlib.sha256(row.tobytes()).digest())
        return super().draw(logits, requests)


class FastMachine(Machine):
    """Every step seems instant, so chunks grow until -b stops them, whatever the load on the real machine."""

    def __call__(self):
        self.now += 1e-6
        return self.now


@contextmanager
def native_driver(model, batch_tokens=2048, drafts=False, **settings):
    with closing(NativeRunner(GgufFile(model), replace(ROOMY, **settings))) as runner:
        sampler = RecordingSampler(runner.workers, model)
        machine, run = FastMachine(), runner.run
        if drafts:  # or else their price would follow from how often the engine reads the clock
            runner.run = lambda plan: machine.sleep(1e-4) or run(plan)
        yield Driver(runner, sampler, vocabulary_size=1024, batch_tokens=batch_tokens, drafts=drafts, machine=machine)


def outcome(driver, client):
    assert client.ending.reason is Finish.TOKEN_LIMIT
    return client.tokens, driver.sampler.digests[client.id]


def crowd(driver):
    clients = [driver.send(PROMPTS[user], NEW_TOKENS, sampling=SAMPLINGS[user]) for user in range(12)]
    driver.run()
    return [outcome(driver, client) for client in clients]


@pytest.fixture(scope="module")
def alone(tiny_model):
    with native_driver(tiny_model) as driver:
        outcomes = [
            outcome(driver, driver.ask(prompt, NEW_TOKENS, sampling=sampling, cache_prompt=False))
            for prompt, sampling in zip(PROMPTS, SAMPLINGS, strict=True)
        ]
    assert len({digest for _, digests in outcomes for digest in digests}) == 12 * NEW_TOKENS
    return outcomes


@pytest.mark.parametrize(("batch_tokens", "pass_tokens", "threads"), [(2048, 512, 1), (8192, 7, 2), (19, 16, 2)])
def test_logits_are_the_same_alone_in_a_crowd_and_cached(tiny_model, alone, batch_tokens, pass_tokens, threads):
    with native_driver(tiny_model, batch_tokens, pass_tokens=pass_tokens, threads=threads) as driver:
        assert crowd(driver) == alone
        assert max(report.step.prompt_tokens for report in driver.reports) >= min(batch_tokens, 600)
        cold_tokens = driver.prompt_tokens
        assert crowd(driver) == alone
        assert driver.prompt_tokens - cold_tokens <= 12 * 32 < cold_tokens


def test_requests_that_need_three_times_the_pool_end_as_they_do_alone(tiny_model, alone):
    with native_driver(tiny_model, pool_tokens=640) as driver:
        assert crowd(driver) == alone
        assert driver.preempted


@pytest.mark.parametrize("shape", ["tiny", *FAMILY_SHAPES])
def test_drafts_and_a_cached_prefix_change_no_logit_in_any_family(tmp_path, shape):
    path, few_tokens = write_random_model(tmp_path / "model.gguf", shape), ((300, 16.0), (301, 15.0))
    loose = Sampling(logit_bias=few_tokens, top_p=1, min_p=0)  # so that some drafts are wrong, whatever the weights
    requests = [(PROMPTS[user + 8], replace(loose, seed=user, temperature=user)) for user in range(3)]
    with native_driver(path) as driver:
        expected = [outcome(driver, driver.ask(p, NEW_TOKENS, sampling=s, cache_prompt=False)) for p, s in requests]
    with native_driver(path, drafts=True, threads=2) as driver:
        for _ in range(2):
            clients = [driver.send(prompt, NEW_TOKENS, sampling=sampling) for prompt, sampling in requests]
            driver.run()
            assert [outcome(driver, client) for client in clients] == expected
    assert clients[0].started.cached_tokens == 192  # past Gemma's window
    tokens = [token for client in clients for token in client.heard(Token)]
    assert sum(token.drafted_tokens for token in tokens) > sum(token.was_drafted for token in tokens) > 10


@pytest.mark.parametrize(
    "shape", [*SNAPSHOT_SHAPES, "tiny-deepseek2", "tiny-mistral3", "tiny-qwen3vl", "tiny-qwen3vlmoe"]
)
def test_windows_states_and_latents_change_no_logit_when_preempted_or_restored(tmp_path, shape):
    path = write_random_model(tmp_path / "model.gguf", shape)
    requests = list(zip(PROMPTS, SAMPLINGS, strict=True))[5:9]
    with native_driver(path) as driver:
        expected = [outcome(driver, driver.ask(p, NEW_TOKENS, sampling=s, cache_prompt=False)) for p, s in requests]
        next_turn = driver.ask(PROMPTS[11], 40, slot=0).conversation + text("next", 9)
        driver.act("save", 0, tmp_path / "chat")
        cold = outcome(driver, driver.ask(next_turn, cache_prompt=False))
    with native_driver(path, 50, pool_tokens=448, pass_tokens=19, threads=2) as driver:
        clients = [driver.send(prompt, NEW_TOKENS, sampling=sampling) for prompt, sampling in requests]
        driver.run()
        assert driver.preempted and [outcome(driver, client) for client in clients] == expected
        before = driver.prompt_tokens
        assert driver.act("restore", 0, tmp_path / "chat").tokens == 300
        assert outcome(driver, driver.ask(next_turn)) == cold
        assert driver.prompt_tokens - before < 64


@pytest.mark.parametrize("cache_type", ["i16", "f16"])
def test_a_restored_chat_goes_on_as_it_would_from_cold(tiny_model, tmp_path, cache_type):
    with native_driver(tiny_model) as driver:
        next_turn = driver.ask(PROMPTS[11], 40, slot=0).conversation + text("next", 9)
        driver.act("save", 0, tmp_path / "chat")
    with native_driver(tiny_model, key_type=cache_type, value_type=cache_type, threads=2) as driver:
        driver.ask(text("other", 70))  # so that the pages land elsewhere
        assert driver.act("restore", 0, tmp_path / "chat").tokens == 300
        assert driver.prompt_tokens - 70 == (300 - 288 if cache_type == "i16" else 300)
        restored, cold = driver.ask(next_turn), driver.ask(next_turn, cache_prompt=False)
        assert restored.started.cached_tokens == 288
        assert outcome(driver, restored) == outcome(driver, cold)


@pytest.mark.parametrize("shape", ["tiny", *FAMILY_SHAPES])
def test_scores_equal_the_generated_tokens_in_chunks_cached_and_preempted(tmp_path, shape):
    path = write_random_model(tmp_path / "model.gguf", shape)
    with native_driver(path) as driver:
        generated = driver.ask([5], 270, sampling=Sampling(seed=1, temperature=2, top_k=0, min_p=0, n_probs=3))
        prompt, expected = generated.conversation, [token.probabilities for token in generated.heard(Token)]
        whole = driver.ask(prompt, 0, scoring=Scoring(3))
        assert [(logprob, top) for logprob, _, top in whole.scores] == expected and len(expected) == 270
        end = driver.ask(prompt, 0, scoring=Scoring(3, first_position=257))
        assert end.scores == whole.scores[256:] and end.started.cached_tokens == 256
        answer = outcome(driver, driver.ask(prompt))
    with native_driver(path, batch_tokens=7, pass_tokens=3, pool_tokens=352, threads=2) as driver:
        driver.send(text("neighbour", 30), 60)
        crowded = driver.ask(prompt, scoring=Scoring(3))
        assert crowded.id in driver.preempted
        assert crowded.scores == whole.scores and outcome(driver, crowded) == answer


def test_embeddings_are_the_same_in_chunks_beside_a_stream_and_preempted(tiny_model):
    prompt = text(1, 250)
    with native_driver(tiny_model) as driver:
        expected = {pooling: driver.ask(prompt, pooling=pooling).embedding for pooling in Pooling}
    rows = expected[Pooling.NONE]
    assert len(np.unique(rows, axis=0)) == 250
    assert np.array_equal(expected[Pooling.CLS], rows[:1]) and np.array_equal(expected[Pooling.LAST], rows[-1:])
    assert np.allclose(expected[Pooling.MEAN], rows.mean(axis=0), atol=1e-5)
    with native_driver(tiny_model, batch_tokens=4, pool_tokens=320) as driver:
        for pooling in Pooling:
            driver.send(text(pooling, 30), 100)
            client = driver.ask(prompt, pooling=pooling, cache_salt=pooling)
            assert client.id in driver.preempted
            assert np.array_equal(client.embedding, expected[pooling])
