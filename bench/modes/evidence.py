"""Whether each instruction set of this CPU gives the stored bits, and how fast one core multiplies with it."""

import platform
from collections.abc import Iterator

import llvmlite.binding as llvm

import manyslot
from manyslot.bench.limits import ModelCosts
from manyslot.bench.load.servers import Program
from manyslot.bench.reports.results import Finding
from manyslot.native.compiler.isa import Modern
from manyslot.native.compiler.library import Library, host_features, host_isas
from manyslot.native.runtime.isa_choice import ProofFailed, prove


def provable_sets() -> list[str]:
    return [isa.name for isa in host_isas() if isinstance(isa, Modern)]


def check_instruction_sets(program: Program, model: ModelCosts) -> Iterator[Finding]:
    """Every proof is made anew, whatever the cache has on record."""
    versions = f"manyslot {manyslot.__version__}, LLVM {llvm.llvm_version_info[0]}, Linux {platform.release()}"
    yield Finding(model.digest, "manyslot", "host", f"{versions}; {' '.join(sorted(host_features()))}", {})
    for name in provable_sets():
        library = Library(name)
        try:
            timings = prove(library)
        except ProofFailed as failure:
            yield Finding(model.digest, "manyslot", name, f"It {failure}.", {}, holds=False)
        else:
            library.matrix_unit_tokens = timings.matrix_unit_tokens
            rates = (f"{rate:,.0f} for {what}" for what, rate in timings.gops.items() if what.endswith(" 64"))
            summary = f"{library.description} gives the stored bits. One core's GOP/s: {', '.join(rates)}."
            yield Finding(model.digest, "manyslot", name, summary, timings.gops, holds=True)
