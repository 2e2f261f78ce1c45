"""An instruction set is used only after its proof, and a warm start repeats none."""

import subprocess
from pathlib import Path

import pytest

from manyslot.native.compiler import amx, library
from manyslot.native.compiler.library import Library, host_isas
from manyslot.native.errors import StartupError
from manyslot.native.kernels.matmul.on_amx import MatmulOnAmx
from manyslot.native.runtime import isa_choice, proof
from manyslot.native.runtime.isa_choice import STORED_DIGEST, proven_library
from tests.support.instruction_sets import REAL_ISAS, WrittenOutUnit

pytestmark = pytest.mark.skipif(len(REAL_ISAS) < 2, reason="`portable` has no proof")
BEST, NEXT = [*REAL_ISAS, None][:2]
DIGEST = STORED_DIGEST.read_text().strip()
# Run at the child's start, as `sitecustomize`.
TRAP = """
from manyslot.native.compiler.library import host_isas
from tests.support.instruction_sets import trap
isa = host_isas()[0]
isa.block_dots = lambda e, block: trap(e) or dict.fromkeys(isa.cells(block.tokens), e.constant(0, isa.integers))
isa.variant = "traps"  # keeps these kernels apart in the cache
"""


@pytest.fixture
def records(tmp_path, monkeypatch):
    """No proof is on record, but the usual cache still spares compiling."""
    record_of = isa_choice._record_of
    monkeypatch.setattr(isa_choice, "_record_of", lambda made: tmp_path / f"{made.isa.name}-{record_of(made).name}")
    return lambda: list(tmp_path.glob("*.json"))


def in_the_child(tmp_path, monkeypatch, code):
    (tmp_path / "sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(Path(__file__).parents[3])
    monkeypatch.syspath_prepend(tmp_path)


def test_a_proof_is_made_once_and_again_if_its_record_is_damaged(records, monkeypatch):
    first = proven_library()
    (record,) = records()
    with monkeypatch.context() as patched:
        patched.delattr(subprocess, "run")
        again = proven_library()
    assert (again.isa.name, again.matrix_unit_tokens) == (BEST, first.matrix_unit_tokens)
    record.write_text("[")
    assert proven_library().isa.name == BEST and record.read_text().endswith("}")


def test_a_set_that_crashes_gives_way_to_the_next_unless_it_was_asked_for(records, tmp_path, monkeypatch, caplog):
    in_the_child(tmp_path, monkeypatch, TRAP)
    assert proven_library().isa.name == NEXT
    assert f"{BEST} failed its proof on this CPU. It crashed" in caplog.text
    assert not any(record.name.startswith(f"{BEST}-proof") for record in records())
    with pytest.raises(StartupError, match=r"crashed.*Leave out --isa"):
        proven_library(BEST)


def test_other_bits_fail_the_proof(records, tmp_path, monkeypatch):
    (tmp_path / "digest").write_text(DIGEST[::-1])
    monkeypatch.setattr(isa_choice, "STORED_DIGEST", tmp_path / "digest")
    with pytest.raises(StartupError, match="other bits"):
        proven_library(BEST)


def test_a_child_that_hangs_fails_the_proof(records, tmp_path, monkeypatch):
    in_the_child(tmp_path, monkeypatch, "import time; time.sleep(60)")
    monkeypatch.setattr(isa_choice, "PROOF_SECONDS", 0.1)
    with pytest.raises(StartupError, match="did not finish"):
        proven_library(BEST)


def test_amx_is_left_out_if_linux_refuses_it(monkeypatch):
    monkeypatch.setattr(library, "host_features", lambda: frozenset(amx.Amx.features))
    for granted, best in ((True, "amx"), (False, "avx512-vnni")):
        monkeypatch.setattr(amx, "request_permission", lambda granted=granted: granted)
        assert host_isas()[0].name == best


@pytest.mark.skipif("avx2" not in REAL_ISAS or "amx" in REAL_ISAS, reason="needs x86 without AMX")
def test_linuxs_refusal_is_noticed_and_told(caplog):
    assert not amx.request_permission.__wrapped__()
    assert "Linux refuses" in caplog.text


@pytest.mark.skipif("avx2" not in REAL_ISAS, reason="needs x86")
def test_timing_takes_whichever_is_faster(monkeypatch):
    """The clock is invented: AMX costs as much as 20 tokens to start on Q4_K, and on Q4_0 it loses only at 24."""
    now, multiply = [0.0], proof.Product.multiply

    def timed(product, kernel, tokens):
        on_amx = 20 + tokens / 4 if product.weights.factor else tokens * (1 if tokens == 24 else 0.5)
        now[0] += on_amx if isinstance(kernel, MatmulOnAmx) else tokens
        return multiply(product, kernel, 1)

    monkeypatch.setattr(proof.Product, "multiply", timed)
    monkeypatch.setattr(proof.time, "perf_counter", lambda: now[0])
    gops = proof.time_products(Library("emulated-amx"))
    assert proof.where_amx_pays(gops) == {"one plane": 32, "two planes": 48}
    assert proof.where_amx_pays(gops | {"Q4_K on AMX x 256": gops["Q4_K x 256"]}) == {"one plane": 32}


@pytest.mark.slow
@pytest.mark.parametrize("primitive", ["dot4", "dot2", "look_up", "fma", "from_half"])
def test_the_proof_notices_a_fault_in_each_primitive(monkeypatch, tmp_path, primitive):
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path))
    made = Library()
    right = getattr(made.isa, primitive)
    monkeypatch.setattr(made.isa, primitive, lambda *operands, **named: right(*operands, **named) + 1)
    assert proof.digests_of(made)[0] != DIGEST


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in REAL_ISAS, reason="needs x86")
@pytest.mark.parametrize("signed", [False, True])
def test_the_proof_notices_a_wrong_sign_in_either_of_amxs_products(monkeypatch, tmp_path, signed):
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path))
    right = WrittenOutUnit.add_products
    monkeypatch.setattr(WrittenOutUnit, "add_products", lambda *operands, **_: right(*operands, signed=signed))
    on_vectors, on_amx = proof.digests_of(Library("emulated-amx"))
    assert on_vectors == DIGEST != on_amx
