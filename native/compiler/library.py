"""Chooses the instruction set, and turns kernel descriptions into addresses of code for it."""

import hashlib
import inspect
import platform
import re
from pathlib import Path
from typing import Protocol

import llvmlite.binding as llvm
from llvmlite import ir

from manyslot.native.compiler import amx, arm, x86
from manyslot.native.compiler.cache import KernelCache
from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import Value
from manyslot.native.errors import StartupError

FASTEST_FIRST = (
    amx.Amx(),
    x86.Avx512Vnni(),
    x86.AvxVnni(),
    x86.Avx512Bw(),
    x86.Avx2(),
    arm.ArmMatrices(),
    arm.ArmDotProduct(),
    Isa(),
)


class Kernel(Protocol):
    """A frozen dataclass, whose `repr` says everything that its code depends on."""

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        """Writes the body of `void kernel(int64 *arguments, int64 tile, int64 worker)`."""


def host_features() -> frozenset[str]:
    if platform.machine() == "aarch64":
        return arm.host_features()
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def host_isas() -> list[Isa]:
    """Lists the instruction sets that this CPU can run, fastest first."""
    features = host_features()
    return [isa for isa in FASTEST_FIRST if features.issuperset(isa.features) and isa.is_permitted()]


def module_text(kernel: Kernel, isa: Isa) -> str:
    module = ir.Module()
    e = Emitter(module, "kernel", 3)
    kernel.emit(e, isa, *e.parameters[:2])
    e.finish()
    return str(module)


def describe(isa: Isa) -> str:
    """Names the class and its sizes, since several sets may need the same features."""
    values = inspect.getmembers(isa, lambda value: isinstance(value, int | float | str | tuple))
    return f"{type(isa).__qualname__} {[(name, value) for name, value in values if not name.startswith('__')]}"


def cache_name(kernel: Kernel) -> str:
    """The words are for people. They lose signs and dots, so a digest follows."""
    words = "-".join(re.findall(r"\w+\b(?!=)", repr(kernel)))
    return f"{words[:100]}-{hashlib.sha256(repr(kernel).encode()).hexdigest()[:12]}"


class Library:
    """Compiles each kernel once, for one instruction set, and keeps it loaded."""

    def __init__(self, isa_name: str = "auto") -> None:
        runnable = {isa.name: isa for isa in host_isas()}
        fastest = next(iter(runnable.values()))
        if isa_name != "auto" and isa_name not in runnable:
            raise StartupError(f"This CPU cannot run --isa {isa_name}. Choose from: auto, {', '.join(runnable)}.")
        self.isa = runnable.get(isa_name, fastest)
        # Only a set that the fastest builds on gets the host's extras. Another's code is what its own CPUs run.
        extras = host_features().intersection(self.isa.extras if isinstance(fastest, type(self.isa)) else ())
        self.cache = KernelCache(
            "kernels",
            [
                *Path(__file__).parent.rglob("*.py"),
                *Path(__file__).parents[1].glob("kernels/**/*.py"),
                *(Path(inspect.getfile(kind)) for kind in type(self.isa).__mro__[:-1]),
            ],
            "generic",
            ",".join(f"+{name}" for name in (*self.isa.features, *self.isa.tuning, *sorted(extras))),
            describe(self.isa),
        )
        # From how many tokens AMX pays, for each way of using it. It changes no bit, so it is no part of the digest.
        self.matrix_unit_tokens: dict[str, int] = {}
        self._addresses: dict[Kernel, int] = {}

    @property
    def description(self) -> str:
        if not isinstance(self.isa, amx.Amx):
            return self.isa.name
        uses = [f"from {tokens} tokens for weights in {way}" for way, tokens in self.matrix_unit_tokens.items()]
        return f"{self.isa.name} ({', '.join(uses) or 'unused, since VNNI was timed to be as fast'})"

    def address(self, kernel: Kernel) -> int:
        if kernel not in self._addresses:
            self._addresses[kernel] = self.cache.load(cache_name(kernel), lambda: module_text(kernel, self.isa))
        return self._addresses[kernel]
