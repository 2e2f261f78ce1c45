"""Runners whose output is a hash of the KV that they read, so that a wrong page is a wrong token."""

import zlib
from dataclasses import dataclass
from random import Random

import numpy as np

from manyslot.slots.errors import RequestError
from manyslot.slots.events import Scores
from manyslot.slots.runner import DUMMY_PAGE, PAGE_TOKENS, Drawn, Outputs

VOCABULARY = 1000
POISON = VOCABULARY - 1  # any batch that holds it fails
CELL_BYTES = 4
PAGE_BYTES = PAGE_TOKENS * CELL_BYTES
EXACT_IN_FLOAT32 = (1 << 24) - 1


def attend(state, tokens):
    """The KV of `tokens` after KV that hashes to `state`, and the hash after each of them."""
    cells, states = [], []
    for token in tokens:
        cell = ((state + token + 1) * 2654435761 >> 7 & 0xFFFFFFFF).to_bytes(CELL_BYTES, "little")
        state = zlib.crc32(cell, state)
        cells.append(cell)
        states.append(state)
    return b"".join(cells), states


def hidden_rows(states):
    # Of very different sizes, so that a sum in another order has other bits.
    return [(state & EXACT_IN_FLOAT32, (state >> 8) * 2.0 ** -(state % 60)) for state in states]


def pick(logit, seed, tokens_drawn):
    if seed == FakeSampler.LOOPS and int(logit) % 16:
        return tokens_drawn % 7
    return (int(logit) + seed + tokens_drawn) % POISON


def answer_alone(request, context_tokens):
    """What the fakes must give, worked out with no engine, page or batch."""
    room = context_tokens - len(request.tokens)
    limit = room if request.max_new_tokens is None else min(room, request.max_new_tokens)
    state, unread, answer = 0, request.tokens, []
    while len(answer) < limit and not request.stop_tokens.intersection(answer[-1:]):
        state = attend(state, unread)[1][-1]
        answer.append(pick(state & EXACT_IN_FLOAT32, request.sampling.seed, len(answer)))
        unread = answer[-1:]
    return answer


def scores_alone(request):
    """Each scored token, after the logit that predicts it."""
    states = attend(0, request.tokens)[1]
    positions = range(request.scoring.first_position, len(states)) if request.scoring else ()
    return [(states[at - 1] & EXACT_IN_FLOAT32, request.tokens[at]) for at in positions]


@dataclass
class Machine:
    """A clock that moves only when a runner works. The defaults are like a 135M model on two cores."""

    floor_ms: float = 2.5
    token_ms: float = 0.3
    position_ms: float = 0.0002
    row_ms: float = 0.0
    now: float = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def charge(self, plan):
        tokens = sum(len(span.tokens) for span in plan)
        positions = sum(len(span.tokens) * (span.first_position + len(span.tokens) / 2) for span in plan)
        self.now += (max(self.floor_ms, self.token_ms * tokens) + self.position_ms * positions) / 1000
        self.now += self.row_ms * sum(span.logit_rows for span in plan) / 1000


class FakeRunner:
    fingerprint = "fake"
    page_bytes = 0
    windows = states = None

    def __init__(self, pool_pages, machine=None, random=None, error_rate=0.0):
        self.pool_pages = pool_pages
        self.machine = machine or Machine()
        self.random = random or Random(0)
        self.error_rate = error_rate
        self.lone_failures = 0
        self.inspect = lambda plan: None

    def run(self, plan):
        self.inspect(plan)
        self.machine.charge(plan)
        logits, hidden = [], []
        for span in plan:
            cells, states = attend(self.hash_before(span), span.tokens)
            failing = POISON in span.tokens or self.random.random() < self.error_rate
            self.extend_sequence(span, bytes(len(cells)) if failing else cells)
            if failing:
                self.lone_failures += len(plan) == 1
                raise RuntimeError("the runner broke down")
            logits += [state & EXACT_IN_FLOAT32 for state in states[len(states) - span.logit_rows :]]
            hidden += hidden_rows(states) if span.wants_hidden else []
        return Outputs(np.array(logits, np.float32).reshape(-1, 1), np.array(hidden, np.float32))

    def hash_before(self, span):
        return zlib.crc32(self.read_sequence(span))


def read_cells(memory, pages, start, end):
    return b"".join([memory[page] for page in pages])[start * CELL_BYTES : end * CELL_BYTES]


def write_cells(memory, pages, position, cells):
    at = position * CELL_BYTES
    while cells:
        index, offset = divmod(at, PAGE_BYTES)
        part, cells = cells[: PAGE_BYTES - offset], cells[PAGE_BYTES - offset :]
        memory[pages[index]][offset : offset + len(part)] = part
        at += len(part)


class PagedRunner(FakeRunner):
    page_bytes = PAGE_BYTES

    def __init__(self, pool_pages, *arguments, **keywords):
        super().__init__(pool_pages, *arguments, **keywords)
        self.memory = [bytearray(b"?" * PAGE_BYTES) for _ in range(pool_pages)]

    def read_sequence(self, span):
        return read_cells(self.memory, span.pages, 0, span.first_position)

    def extend_sequence(self, span, cells):
        write_cells(self.memory, span.pages, span.first_position, cells)

    def fork(self, sequence, source, tokens):
        return tokens

    def truncate(self, sequence, tokens):
        pass

    def drop(self, sequence):
        pass

    def read_page(self, page):
        return bytes(self.memory[page])

    def write_page(self, page, content):
        self.memory[page][:] = content


class FakeWindows:
    page_bytes = PAGE_BYTES

    def __init__(self, pages, window_tokens):
        self.pages, self.window_tokens = pages, window_tokens
        self.memory = [bytearray(b"?" * PAGE_BYTES) for _ in range(pages)]
        self.memory[DUMMY_PAGE] = bytes(PAGE_BYTES)  # cannot be written

    def read(self, page):
        return bytes(self.memory[page])

    def write(self, page, content):
        self.memory[page][:] = content


class FakeStates:
    """A state is the hash of its sequence so far, with one half in each layer."""

    layers, layer_bytes = 2, 2

    def __init__(self, count):
        self.count = count
        self.memory = [b"????"] * count
        self.pending = {}  # where a state's tentative tokens start, and their cells

    def resume(self, span):
        """Returns the hash before the span, with the tentative tokens that it has accepted."""
        if not span.first_position:
            return 0
        start, cells = self.pending.get(span.state, (span.first_position, b""))
        accepted = cells[: (span.first_position - start) * CELL_BYTES]
        return zlib.crc32(accepted, int.from_bytes(self.memory[span.state]))

    def extend(self, span, cells):
        before, firm = self.resume(span), len(span.tokens) - span.tentative_tokens
        if not firm and span.state in self.pending:
            start, earlier = self.pending[span.state]
            self.pending[span.state] = start, earlier[: (span.first_position - start) * CELL_BYTES] + cells
            return
        for end, state in [*span.snapshots, (span.first_position + firm, span.state)]:
            applied = cells[: min(end - span.first_position, firm) * CELL_BYTES]
            self.store(state, zlib.crc32(applied, before).to_bytes(4))
        self.pending[span.state] = span.first_position + firm, cells[firm * CELL_BYTES :]

    def store(self, state, content):
        self.memory[state] = content
        self.pending.pop(state, None)

    def copy(self, source, target):
        self.store(target, self.memory[source])

    def read(self, state, layer):
        return self.memory[state][2 * layer : 2 * layer + 2]

    def write(self, state, layer, content):
        self.store(state, self.memory[state][: 2 * layer] + content + self.memory[state][2 * layer + 2 :])


class SnapshotRunner(PagedRunner):
    """It also has window layers, recurrent layers, or both. Whatever they read amiss shifts the hash."""

    def __init__(self, pool_pages, *arguments, windows=None, states=None, **keywords):
        super().__init__(pool_pages, *arguments, **keywords)
        self.windows, self.states = windows, states

    def run(self, plan):
        try:
            return super().run(plan)
        except RuntimeError:
            for span in plan if self.states else ():
                for state in (span.state, *dict(span.snapshots).values()):
                    self.states.store(state, b"lost")
            raise

    def hash_before(self, span):
        whole, shift = super().hash_before(span), 0
        if self.windows:
            visible = max(span.first_position + 1 - self.windows.window_tokens, 0), span.first_position
            shift += zlib.crc32(read_cells(self.windows.memory, span.window_pages, *visible))
            shift -= zlib.crc32(read_cells(self.memory, span.pages, *visible))
        if self.states:
            shift += whole - self.states.resume(span)
        return whole + shift & 0xFFFFFFFF

    def extend_sequence(self, span, cells):
        super().extend_sequence(span, cells)
        if self.windows:
            write_cells(self.windows.memory, span.window_pages, span.first_position, cells)
        if self.states:
            self.states.extend(span, cells)


class SequenceRunner(FakeRunner):
    """Like llama.cpp: it ignores page ids, shares cells between forks, and has only so many. It may shorten a hit."""

    def __init__(self, pool_pages, *arguments, shorten_rate=0.0, **keywords):
        super().__init__(pool_pages, *arguments, **keywords)
        self.shorten_rate = shorten_rate
        self.sequences = {}  # each a list of runs of cells; forks share the same objects
        self.ever_forked = set()

    @property
    def occupied_pages(self):
        return len({id(run) for runs in self.sequences.values() for run in runs})

    def read_sequence(self, span):
        return b"".join(self.sequences[span.sequence])

    def extend_sequence(self, span, cells):
        runs = self.sequences[span.sequence]
        if runs and len(runs[-1]) < PAGE_BYTES:
            cells = bytes(runs.pop()) + cells
        runs += [bytearray(cells[at : at + PAGE_BYTES]) for at in range(0, len(cells), PAGE_BYTES)]

    def fork(self, sequence, source, tokens):
        assert sequence not in self.ever_forked
        self.ever_forked.add(sequence)
        if self.random.random() < self.shorten_rate:
            tokens = self.random.randint(0, tokens)
        self.sequences[sequence] = [] if source is None else list(self.sequences[source])
        self.truncate(sequence, tokens)
        return tokens

    def truncate(self, sequence, tokens):
        runs = self.sequences[sequence]
        assert tokens * CELL_BYTES <= sum(map(len, runs))
        whole, rest = divmod(tokens * CELL_BYTES, PAGE_BYTES)
        runs[whole:] = [runs[whole][:rest]] if rest else []

    def drop(self, sequence):
        del self.sequences[sequence]


class FakeSampler:
    """Its tokens depend on how many it has drawn, so a draw repeated or lost changes the answer."""

    LOOPS = 11  # with this seed it mostly goes round a few tokens, which drafts can guess
    UNSCORABLE = 998

    def __init__(self):
        self.states = {}
        self.unready = set()
        self.refusing = set()
        self.failing_at = {}

    def open(self, request):
        assert request.id not in self.states
        if request.id in self.refusing:
            raise RequestError("The grammar is broken.")
        self.states[request.id] = [request.sampling.seed, 0]

    def is_ready(self, request):
        assert request in self.states
        return request not in self.unready

    def draw(self, logits, requests):
        draws = []
        for logit, request in zip(logits[:, 0].tolist(), requests, strict=True):
            assert request not in self.unready
            state = self.states[request]
            failing = self.failing_at.get(request) == state[1]
            draws.append(FloatingPointError("not finite") if failing else Drawn(pick(logit, *state)))
            state[1] += 1
        return draws

    def score(self, logits, tokens, alternatives):
        """The logit stands for the log-probability, and the token for its rank."""
        if self.UNSCORABLE in tokens:
            raise FloatingPointError("not finite")
        return Scores(logits[:, 0].copy(), np.array(tokens), *np.empty((2, len(tokens), 0)))

    def close(self, request):
        del self.states[request]
