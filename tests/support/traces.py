"""What a model's formula has put in its table of operations."""

from collections import Counter

from manyslot.bench.predict.replay import name_of
from manyslot.bench.predict.trace import Trace
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.shares import Seat
from manyslot.native.settings import NativeSettings


def trace_of(path, runner):
    return Trace(GgufFile(path), runner.model, NativeSettings(), runner.library.isa, [Seat()])


def notes_of(trace):
    return [note for phase in trace.phases for note in phase]


def matmuls_for_all_rows(trace):
    """By name. The others run only for the rows whose outputs are wanted."""
    matmuls = (note for note in notes_of(trace) if note.matrix)
    return Counter(name_of(note) for note in matmuls if note.reads[1].count is trace.inputs.tokens.count)
