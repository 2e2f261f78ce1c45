"""Chooses the fastest instruction set that works here. Each first proves itself in a child process, which may crash."""

import contextlib
import hashlib
import json
import logging
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from manyslot.native.compiler.isa import Modern
from manyslot.native.compiler.library import Library, host_features, host_isas
from manyslot.native.errors import StartupError
from manyslot.native.files.atomic import appearing_whole

log = logging.getLogger(__name__)
PROOF = Path(__file__).with_name("proof.py")
STORED_DIGEST = Path(__file__).with_name("proof_digest.txt")
PROOF_SECONDS = 300  # it takes three, but the host may be very busy


class ProofFailed(Exception):
    """Its message completes a sentence that starts with "It"."""


class Timings(NamedTuple):
    gops: dict[str, float]
    matrix_unit_tokens: dict[str, int]


def proven_library(isa_name: str = "auto") -> Library:
    for name in [isa.name for isa in host_isas()] if isa_name == "auto" else [isa_name]:
        library = Library(name)
        try:
            # `portable` rounds differently, and has no other set to give way to.
            if isinstance(library.isa, Modern) and not _recall(library):
                _remember(library, prove(library).matrix_unit_tokens)
            return library
        except ProofFailed as failure:
            problem = f"The instruction set {name} failed its proof on this CPU. It {failure}."
            if isa_name != "auto":
                raise StartupError(f"{problem} Leave out --isa, and the fastest that works is chosen.") from None
            log.warning("%s The next one is tried. Please report this, with `manyslot bench evidence`.", problem)
    raise AssertionError("every CPU runs `portable`")


def prove(library: Library) -> Timings:
    log.info("Proving the instruction set %s on this CPU, once.", library.isa.name)
    command = [sys.executable, "-P", "-m", f"{__package__}.{PROOF.stem}", library.isa.name]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    try:
        child = subprocess.run(
            command, env=environment, input="", capture_output=True, errors="replace", timeout=PROOF_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ProofFailed(f"did not finish in {PROOF_SECONDS} seconds") from None
    except OSError as error:
        raise StartupError(f"No process can be started to prove the kernels ({error}). Raise `ulimit -u`.") from None
    if child.returncode < 0:
        raise ProofFailed(f"crashed ({signal.strsignal(-child.returncode)})")
    if child.returncode:
        raise ProofFailed(f"ended with an error ({child.stderr.strip().rpartition(os.linesep)[2][:200]})")
    report = json.loads(child.stdout.splitlines()[-1])
    if set(report["digests"]) != {STORED_DIGEST.read_text().strip()}:
        raise ProofFailed("computed other bits than those stored")
    return Timings(report["gops"], report["matrix_unit_tokens"])


def _record_of(library: Library) -> Path:
    """Hosts may share a cache, and a set may fail only on one model of CPU, or under one operating system."""
    host = f"{llvm.get_host_cpu_name()} {sorted(host_features())} {platform.release()}"
    key = hashlib.sha256(host.encode() + PROOF.read_bytes() + STORED_DIGEST.read_bytes()).hexdigest()[:12]
    return library.cache.directory / f"proof-{key}.json"


def _recall(library: Library) -> bool:
    try:
        library.matrix_unit_tokens = {k: int(n) for k, n in json.loads(_record_of(library).read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return False
    return True


def _remember(library: Library, matrix_unit_tokens: dict[str, int]) -> None:
    """A failure is never stored, since its cause may pass. An unwritable cache has its warning elsewhere."""
    library.matrix_unit_tokens = matrix_unit_tokens
    with contextlib.suppress(OSError), appearing_whole(_record_of(library), only_writer=False) as partial:
        partial.write_text(json.dumps(matrix_unit_tokens))
