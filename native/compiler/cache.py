"""Compiles LLVM modules for one CPU, and keeps their object code so that a second start compiles nothing."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

import manyslot
from manyslot.native.files.atomic import appearing_whole
from manyslot.native.files.cache_folder import cache_directory

log = logging.getLogger(__name__)
DIGEST_BYTES = hashlib.sha256().digest_size
# The loader lists libc's addresses in writable memory, but forgets to reserve any. This makes it reserve a page.
ROOM_FOR_ADDRESSES = "\n@room_for_addresses = global i64 1"

IMPORT = re.compile(r"^ *(?:from|import) manyslot\b([\w.]*)(?: import (\([^)]*|.*))?", re.MULTILINE)


def with_imports(sources: Iterable[Path]) -> set[Path]:
    """Found in the text: importing the sampler's sources would load numba, which a warm start does without."""
    found: set[Path] = set()
    waiting = list(sources)
    while waiting:
        if (source := waiting.pop().resolve()) not in found:
            found.add(source)
            for module, names in IMPORT.findall(source.read_text("utf-8")):
                stem = Path(manyslot.__file__).parent.joinpath(*module.split("."))
                submodules = (stem / f"{name}.py" for name in re.findall(r"\w+", names) if stem.is_dir())
                waiting += filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py", *submodules))
    return found


class KernelCache:
    """Code stays loaded for as long as this object lives."""

    def __init__(self, folder: str, sources: Iterable[Path], cpu: str, features: str, variant: str = "") -> None:
        """The key covers `sources`, all of manyslot that they import, and `variant`, which names anything else."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        self._cpu, self._features = cpu, features
        identity = f"{llvmlite.__version__} {llvm.llvm_version_info} {llvm.get_process_triple()} {cpu} {features}"
        texts = sorted(source.read_bytes() for source in with_imports([Path(__file__), *sources]))
        self.digest = hashlib.sha256(b"\0".join([f"{identity} {variant}".encode(), *texts])).hexdigest()[:24]
        self.directory = cache_directory() / folder / self.digest
        self._engines: list[Any] = []
        self._warned = False
        self.compiled = 0

    def load(self, name: str, build_ir: Callable[[], str], symbol: str = "kernel") -> int:
        """The address of `symbol`. `name` must change whenever anything outside the sources changes the IR."""
        path = self.directory / f"{name}.o"
        code = self._read(path)
        if code is None:
            log.info("Compiling the kernel %s for this CPU, once.", name)
            code = self._machine().emit_object(self._optimised(build_ir() + ROOM_FOR_ADDRESSES))
            self.compiled += 1
            self._write(path, code)
        # That memory manager keeps code within 2 GiB of its constants; the default maps each wherever there is room.
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine(), use_lmm=True)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self._engines.append(engine)
        return int(engine.get_function_address(symbol))

    def _optimised(self, ir: str) -> Any:
        """Only turns variables into registers: generators order their code by hand, and it should stay so."""
        machine, module = self._machine(), llvm.parse_assembly(ir)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
        return module

    def _machine(self) -> Any:
        target = llvm.Target.from_triple(llvm.get_process_triple())
        return target.create_target_machine(self._cpu, self._features, opt=3, reloc="pic", codemodel="small", jit=True)

    def _read(self, path: Path) -> bytes | None:
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        code = stored[DIGEST_BYTES:]
        return code if hashlib.sha256(code).digest() == stored[:DIGEST_BYTES] else None

    def _write(self, path: Path, code: bytes) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with appearing_whole(path, only_writer=False) as partial:
                partial.write_bytes(hashlib.sha256(code).digest() + code)
        except OSError as error:
            if not self._warned:
                log.warning("Kernels cannot be cached (%s). Set MANYSLOT_CACHE to a writable folder.", error)
            self._warned = True
