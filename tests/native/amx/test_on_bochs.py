"""AMX's real encodings and register set-up, executed by Bochs as a Sapphire Rapids. `make test-amx` runs this.

Bochs 3.0 multiplies signed bytes as if they were unsigned, so no byte here is negative. Signs are checked by
`test_written_out.py`, and on a real CPU by the proof at start.
"""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from manyslot.native.compiler.amx import Amx, MatrixUnit
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.kernels.matmul.matmul import MatmulArguments
from manyslot.native.kernels.portions import Portion
from manyslot.native.runtime.proof import Product, amx_matmul, noise, noisy_blocks, vector_matmul
from tests.support.instruction_sets import compiled_for, library_of

ROOT = os.environ.get("BOCHS_ROOT")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ROOT, reason="needs Bochs 3: run `make test-amx`")]
CODE, DATA = 0x400000, 0x1000000
ROWS, COLUMNS, COUNTS = 64, 768, (1, 2, 13, 32, 33, 70)
# The bytes to set and to keep in a field, so that no weight is negative and no bias is NaN.
NOT_NEGATIVE = {
    Kind.Q4_0: {"nibbles": (0x88, 0xFF)},
    Kind.Q8_0: {"codes": (0, 0x7F)},
    Kind.Q4_1: {"bias": (0, 0x2F)},
    Kind.Q4_K: {},
    Kind.Q5_K: {},
    Kind.Q6_K: {"high_bits": (0xAA, 0xFF), "factors": (0, 0x7F)},
}


def product_of(kind):
    blocks = noisy_blocks(kind, ROWS, COLUMNS)
    for name, (ones, kept) in NOT_NEGATIVE[kind].items():
        field = FORMATS[kind].fields[name]
        blocks[..., field.at : field.end] = blocks[..., field.at : field.end] & kept | ones
    floats = noise("activations", max(COUNTS), COLUMNS).astype(np.float32)
    return Product(library_of("emulated-amx"), kind, blocks, floats)


def memory_for(product):
    memory = bytearray(4096)

    def put(array):
        memory.extend(bytes(-len(memory) % 64))
        address = DATA + len(memory)
        memory.extend(np.asarray(array).tobytes())
        return address

    portions, activations = put(Portion(0, product.tiles, put(product.matrix), 0)), put(product.activations)
    outputs, calls = put(np.full((sum(COUNTS), ROWS), np.nan, np.float32)), []
    for index, count in enumerate(COUNTS):
        target = outputs + 4 * ROWS * sum(COUNTS[:index])
        arguments = put(MatmulArguments(portions, COLUMNS, activations, put(count), target, 4 * ROWS, 0))
        calls += [word for tile in range(product.tiles) for word in (arguments, tile)]
    header = np.array([outputs, outputs + 4 * ROWS * sum(COUNTS), *calls]).tobytes()
    memory[: len(header)] = header
    return memory


def emulate(folder, product):
    """Returns the outputs, or None if the CPU faulted, and Bochs's log."""
    (folder / "kernel.o").write_bytes(compiled_for(Amx(), amx_matmul(product.weights), "object"))
    (folder / "data").write_bytes(memory_for(product))
    for command in (
        ["as", f"--defsym=DATA={DATA}", "-o", "boot.o", Path(__file__).with_name("boot.s")],
        ["ld", "-N", "--section-start=.boot=0x7c00", f"-Ttext={CODE:#x}", "-e", "kernel", "boot.o", "kernel.o"],
        ["objcopy", "-O", "binary", "--only-section=.boot", "a.out", "floppy"],
        ["objcopy", "-O", "binary", "--remove-section=.boot", "a.out", "code"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    os.truncate(folder / "floppy", 1440 * 1024)
    (folder / "bochsrc").write_text(f"""
        cpu: model=sapphire_rapids, reset_on_triple_fault=0
        memory: guest=64, host=64, block_size=1024  # KiB; an image is loaded into one block
        romimage: file={ROOT}/usr/share/bochs/BIOS-bochs-latest
        vgaromimage: file={ROOT}/usr/share/vgabios/vgabios.bin
        optramimage1: file=code, address={CODE:#x}
        optramimage2: file=data, address={DATA:#x}
        floppya: 1_44=floppy, status=inserted
        boot: floppy
        display_library: term
        sound: driver=dummy
        port_e9_hack: enabled=1
        panic: action=fatal
        log: log
    """)
    libraries = f"{ROOT}/usr/lib/x86_64-linux-gnu"
    loader = [f"{libraries}/ld-linux-x86-64.so.2", "--library-path", f"{libraries}:{libraries}/pulseaudio"]
    environment = {"LTDL_LIBRARY_PATH": f"{libraries}/bochs/plugins", "TERM": "vt100"}
    command = [*loader, f"{ROOT}/usr/bin/bochs-bin", "-q", "-f", "bochsrc"]
    ran = subprocess.run(command, cwd=folder, env=environment, input=b"c\n", capture_output=True, timeout=300)
    log = ran.stderr.decode() + (folder / "log").read_text()
    if not (printed := re.search(rb"<([a-p]+)>", ran.stdout)):
        return None, log
    nibbles = np.frombuffer(printed[1], np.uint8) - ord("a")
    return (nibbles[::2] << 4 | nibbles[1::2]).view(np.float32).reshape(-1, ROWS), log


@pytest.mark.parametrize("kind", NOT_NEGATIVE, ids=lambda kind: kind.name)
def test_the_real_instructions_give_the_vector_units_bits(tmp_path, kind):
    product = product_of(kind)
    outputs, log = emulate(tmp_path, product)
    assert outputs is not None, log
    expected = product.multiply(vector_matmul(product.weights), max(COUNTS))
    assert np.array_equal(outputs, np.concatenate([expected[:count] for count in COUNTS]))


def test_the_emulator_faults_on_a_wrong_set_up(tmp_path, monkeypatch):
    configure = MatrixUnit.configure
    monkeypatch.setattr(MatrixUnit, "configure", lambda unit, shapes: configure(unit, shapes[::-1]))
    outputs, log = emulate(tmp_path, product_of(Kind.Q4_0))
    assert outputs is None and "TDPBSSD" in log
