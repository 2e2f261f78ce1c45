"""Brings .venv up to date with pyproject.toml and the extras named as arguments. With nothing to do, it is silent.

With --core, llama.cpp's tokeniser and quantiser are enough. The server runs this again if it needs the rest.
"""

import fcntl
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 - whichever python3 is on PATH runs this
    sys.exit(f"manyslot needs Python 3.11 or later; {sys.executable} is older. Name another: make PYTHON=python3.12")

from scripts.llama_wheel import ROOT, check_compilers, kept_wheel, pinned_requirement, project, wheel_folder

VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
# Absent while pip works, so that an interrupted install is started afresh and never half trusted.
RECEIPT = VENV / "manyslot-receipt.json"


def read_receipt() -> dict[str, str]:
    try:
        return dict(json.loads(RECEIPT.read_text())) if PYTHON.exists() else {}
    except (OSError, ValueError):
        return {}


def run(*command: str | Path) -> None:
    if subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(f"Set-up failed at: {' '.join(map(str, command))}\nMend the cause above, then run make again.")


def compile_packages() -> None:
    subprocess.run([PYTHON, "-m", "compileall", "-qq", "-j0", VENV / "lib"])  # may fail: not every file is meant to


def needs_whole(before: dict[str, str]) -> bool:
    """A GPU and CMake's flags concern only the engine. A whole build that is at hand costs nothing."""
    is_at_hand = before.get("llama") == wheel_folder().name or any(wheel_folder().glob("*.whl"))
    return is_at_hand or any(map(os.environ.get, ("MANYSLOT_GPU", "CMAKE_ARGS", "GGML_BACKEND_PATH")))


def install(extras: set[str], *, core: bool = False) -> None:
    before = read_receipt()
    core = core and not needs_whole(before)
    wanted = {
        "format": "1",
        "checkout": str(ROOT),
        "project": hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest(),
        "llama": wheel_folder(core=core).name,
        "extras": ",".join(sorted(extras | set(before.get("extras", "").split(",")) - {""})),
    }
    if before == wanted:
        return
    if not any(wheel_folder(core=core).glob("*.whl")):
        check_compilers()
    if before.get("checkout") != wanted["checkout"]:  # a venv's scripts hold its absolute path
        print(f"Creating {VENV}", flush=True)
        run(sys.executable, "-m", "venv", "--clear", VENV)
        before = {}
    # Python compiles the few modules that it imports anyway. A service may be unable to store them, so it needs all.
    options = ["--disable-pip-version-check", *["--no-compile"] * core]
    pip_install: list[str | Path] = [PYTHON, "-m", "pip", "install", *options]
    with ThreadPoolExecutor(1) as beside:
        compiling = beside.submit(kept_wheel, PYTHON, core=core)
        if not before:
            run(*pip_install, *(line for line in project()["dependencies"] if line != pinned_requirement()))
        wheel = compiling.result()
    RECEIPT.unlink(missing_ok=True)
    print("Installing manyslot.", flush=True)
    if before.get("llama") != wanted["llama"]:
        run(*pip_install, "--quiet", "--no-deps", "--force-reinstall", wheel)
    run(*pip_install, "--editable", f".[{wanted['extras']}]" if wanted["extras"] else ".")
    if "-core-" in before.get("llama", "") and not core:
        compile_packages()
    RECEIPT.write_text(json.dumps(wanted))


if __name__ == "__main__":
    with Path(__file__).open() as lock:  # `make run` and `make test` may start side by side
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            install(set(sys.argv[1:]) - {"--core"}, core="--core" in sys.argv)
        except KeyboardInterrupt:
            sys.exit("Interrupted. Run make again to finish the set-up.")
