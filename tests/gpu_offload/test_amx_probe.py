"""A build that dies in its AMX kernels is found out."""

import sys

from manyslot.gpu_offload.amx_probe import PROBE, survives


def test_our_build_passes_the_probe():
    assert survives(PROBE)


def test_an_illegal_instruction_is_named_with_the_cure(caplog):
    assert not survives([sys.executable, "-c", "import signal; signal.raise_signal(signal.SIGILL)"])
    assert "died of SIGILL" in caplog.text and "-fno-tree-dse" in caplog.text
