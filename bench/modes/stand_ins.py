"""Back ends that take the native one's place in a real server: one costs nothing, one notes each step."""

import os
import time
from pathlib import Path
from typing import Final, cast

import numpy as np

from manyslot.bench.modes.overhead import STEP_LOG_VARIABLE, STEP_RECORD
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.runner import NativeRunner
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.flags.config import Config
from manyslot.server.model import native_backend
from manyslot.server.model.backend import Backend
from manyslot.slots.runner import BatchPlan, Outputs, Span

FIRST_TOKEN: Final = Span(sequence=0, first_position=0, tokens=[0], pages=[0], logit_rows=1, window_pages=[1], state=0)


def free(path: Path, config: Config) -> Backend:
    """Every row gets the logits of one real token, so that the sampler and the text have their usual work."""
    backend = native_backend.load(GgufFile(path), config)
    one_row, hidden, _ = backend.runner.run([FIRST_TOKEN])
    logits = np.repeat(one_row, config.slots, axis=0)
    end_tokens = np.array(sorted(Vocabulary(path).end_tokens), np.int64)

    def run(plan: BatchPlan) -> Outputs:
        logits[:, end_tokens] = 0  # the sampler bans them in place; copying whole rows back would not be free
        return Outputs(logits[: sum(span.logit_rows for span in plan)], hidden)

    backend.runner.run = run  # type: ignore[method-assign]
    return backend._replace(draft_types=())


def watched(path: Path, config: Config) -> Backend:
    """The notes go to a mapped file, which costs no system call and needs no flush."""
    backend = native_backend.load(GgufFile(path), config)
    real_run, workers = backend.runner.run, cast(NativeRunner, backend.runner).workers
    log = np.asarray(np.memmap(os.environ[STEP_LOG_VARIABLE], STEP_RECORD))
    free_rows = iter(range(len(log)))

    def run(plan: BatchPlan) -> Outputs:
        if (row := next(free_rows, None)) is not None:
            log[row] = time.perf_counter(), workers.busy_seconds, len(plan), sum(len(span.tokens) for span in plan)
        return real_run(plan)

    backend.runner.run = run  # type: ignore[method-assign]
    return backend
