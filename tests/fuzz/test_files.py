"""Damaged model files and slot files are refused or run, in bounded memory. MANYSLOT_SEED=N replays one."""

import hashlib
import math
import tracemalloc
from collections import Counter
from contextlib import closing, contextmanager
from random import Random

import numpy as np
import pytest

from manyslot.bench.random_model import write_random_model
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.loader import read_model
from manyslot.native.runner import NativeRunner
from manyslot.native.settings import NativeSettings
from manyslot.server.flags.config import Config
from manyslot.server.model.facts import read_facts
from manyslot.slots.events import Failed, Fault, SlotDone
from manyslot.slots.runner import Span
from tests.fuzz.damage import EDGES, damaged, naming, runs, seeds
from tests.slots.driver import Driver, text
from tests.support.guard_pages import guard_buffers

MOST_BYTES = 64 << 20
ODD_VALUES = [*EDGES, -1, 1e-45, 1.0, 3e38, math.inf, math.nan, True, False, "", "yarn", np.int32([1, 0]), np.int32([])]
OTHER_KEYS = ["pooling_type", "expert_count", "expert_used_count", "rope.scaling.factor", "rope.scale_linear"]
OTHER_KEYS += ["rope.freq_base_swa", "attention.sliding_window_pattern", "rope.scaling.original_context_length"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about frequencies that overflow


@contextmanager
def in_bounded_memory():
    tracemalloc.start()
    try:
        yield
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak_bytes < MOST_BYTES


def serve(open_file):
    """Whether the kernels ran."""
    try:
        with in_bounded_memory():  # not the runner, which may have kernels to compile
            read_facts(file := open_file(), Config()).request_defaults()
            read_model(file)
        runner = NativeRunner(file, NativeSettings(pool_tokens=64, threads=1))
    except StartupError:
        return False
    with closing(runner):
        runner.run([Span(0, 0, [0, runner.model.vocabulary - 1] * 20, [1, 0], 1, window_pages=[2, 1])])
    return True


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    return [write_random_model(folder / shape, shape) for shape in ("tiny-qwen3moe", "tiny-gemma3", "tiny-qwen2")]


@runs
def test_bytes_of_a_header(models, tmp_path, monkeypatch, count):
    guard_buffers(monkeypatch, "end")
    outcomes, contents, path = Counter(), [model.read_bytes() for model in models], tmp_path / "model.gguf"
    for seed in seeds(count):
        content = contents[seed % len(contents)]
        tensors_at = content.index(b"token_embd.weight")
        places = [*range(content.index(b"tokenizer.ggml.tokens") + 50), *range(tensors_at - 300, tensors_at + 1500)]
        path.write_bytes(damaged(content, places, Random(seed)))
        with naming(seed):
            outcomes[serve(lambda: GgufFile(path))] += 1
    assert outcomes.total() == 1 or min(outcomes[True], outcomes[False]) > count // 30


@runs
def test_values_of_settings(models, monkeypatch, count):
    guard_buffers(monkeypatch, "end")
    outcomes = Counter()
    for seed in seeds(count):
        random, file = Random(seed), GgufFile(models[seed % len(models)])
        family = file.metadata["general.architecture"]
        keys = [*file.metadata, "general.sampling.sequence", *(f"{family}.{key}" for key in OTHER_KEYS)]
        file.metadata |= {key: random.choice(ODD_VALUES) for key in random.sample(keys, random.choice([1, 1, 2]))}
        with naming(seed):
            outcomes[serve(lambda file=file: file)] += 1
    assert outcomes.total() == 1 or min(outcomes[True], outcomes[False]) > count // 30


@runs
def test_slot_files_whose_checksums_are_right(tmp_path, count):
    driver, path, outcomes = Driver.paged(512), tmp_path / "slot", Counter()
    driver.ask(text("chat", 70), slot=0, cache_salt="salt")
    driver.act("save", 0, path)
    content = path.read_bytes()
    head_bytes = next(
        at for at in range(len(content)) if hashlib.sha256(content[:at]).digest() == content[at : at + 32]
    )
    for seed in seeds(count):
        random = Random(seed)
        new = damaged(content, random.choice([range(8, 80), range(len(content))]), random)
        new[head_bytes : head_bytes + 32] = hashlib.sha256(new[:head_bytes]).digest()
        path.write_bytes(new)
        with naming(seed), in_bounded_memory():
            ending = driver.act("restore", 1, path)
            assert isinstance(ending, SlotDone) or ending.fault is Fault.BAD_REQUEST
            assert not driver.engine.load.held_pages
            outcomes[type(ending)] += 1
    assert outcomes.total() == 1 or min(outcomes[SlotDone], outcomes[Failed]) > count // 30
    later = driver.ask(text("chat", 70), cache_salt="salt")
    assert later.tokens == driver.alone(later)
