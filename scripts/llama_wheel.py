"""Compiles llama-cpp-python once for each release, set of flags and CPU, and keeps the wheel.

pip's own cache would not do: it ignores CMAKE_ARGS, and would hand one CPU's build to another.

A wheel holds the whole of llama.cpp, or only the core that the native engine calls, which compiles much sooner.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TRIMMING = ROOT / "scripts" / "llama_build.cmake"
CORE = ROOT / "scripts" / "llama_core"
BUILD_VARIABLES = (
    "CMAKE_ARGS",
    "CC",
    "CXX",
    "CFLAGS",
    "CXXFLAGS",
    "LDFLAGS",
    "MANYSLOT_GPU",
    "CUDAARCHS",
    "CUDACXX",
    "HIPCXX",
)
GPU_COMPILERS = {"cuda": "nvcc", "rocm": "hipcc", "vulkan": "glslc"}
NINJA_OR_MAKE_PROGRESS = re.compile(r"\s*\[ *(\d+)(?:/(\d+)|%)\] ")


def project() -> Any:
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pinned_requirement() -> str:
    dependencies: list[str] = project()["dependencies"]
    return next(line for line in dependencies if line.startswith("llama-cpp-python=="))


def cpu_features() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    if listed is None:
        return platform.processor()
    # Only the instruction sets that a compiler uses: the other flags change with the kernel and the microcode.
    families = ("sse", "ssse", "avx", "amx", "apx", "fma", "f16c", "bmi", "abm", "adx", "movbe", "gfni", "vaes", "vpcl")
    flags = listed[1].split()
    return " ".join(sorted(flag for flag in flags if platform.machine() != "x86_64" or flag.startswith(families)))


def wheel_folder(*, core: bool = False) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "manyslot"
    core_files = [path.read_text() for path in sorted(CORE.iterdir())]
    commands = core_files if core else re.sub(r"#.*", "", TRIMMING.read_text()).split()
    host = (sys.platform, platform.machine(), platform.libc_ver(), cpu_features())
    recipe = repr((commands, [os.environ.get(name, "") for name in BUILD_VARIABLES], host))
    digest = hashlib.sha256(recipe.encode()).hexdigest()[:12]
    name = f"{pinned_requirement().replace('==', '-')}-{'core-' * core}{digest}"
    return Path(os.environ.get("MANYSLOT_CACHE") or default).resolve() / "wheels" / name


def check_compilers() -> None:
    compilers = shlex.split(os.environ.get("CXX", ""))[:1] or ["c++", "g++", "clang++"]
    if not any(map(shutil.which, compilers)):
        sys.exit(f"llama-cpp-python needs a C++ compiler, and {compilers[0]} is not on PATH. Install g++ or clang.")
    gpu = os.environ.get("MANYSLOT_GPU", "")
    if gpu and gpu not in GPU_COMPILERS:
        sys.exit(f"GPU={gpu} is not a back end. Choose one of {', '.join(GPU_COMPILERS)}.")
    if gpu and not shutil.which(GPU_COMPILERS[gpu]):
        sys.exit(f"GPU={gpu} needs {GPU_COMPILERS[gpu]}, which is not on PATH. docs/gpu.md says what to install.")


def kept_wheel(python: Path, *, core: bool = False) -> Path:
    """`python` has the pip that compiles it, if that is needed."""
    folder = wheel_folder(core=core)
    if not any(folder.glob("*.whl")):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as unfinished:
            compile_wheel(python, Path(unfinished), folder / "build.log", core)
            wheel = next(Path(unfinished).glob("*.whl"))
            wheel.replace(folder / wheel.name)
    return next(folder.glob("*.whl"))


def compile_wheel(python: Path, output: Path, log_path: Path, core: bool) -> None:
    defines: dict[str, object] = {"CMAKE_PROJECT_INCLUDE": TRIMMING}
    if core:
        defines = {"CMAKE_PROJECT_INCLUDE": CORE / "build.cmake", "LLAMA_BUILD": "OFF"}
        subject, duration = "llama.cpp's tokeniser and quantiser", "about a minute"
    elif gpu := os.environ.get("MANYSLOT_GPU"):
        defines["MANYSLOT_GPU"] = gpu
        subject, duration = f"llama.cpp for this CPU and {gpu}", "up to an hour"
    else:
        subject, duration = "the whole of llama.cpp for this CPU", "several minutes"
    print(f"Compiling {subject}. This takes {duration}, and happens once.")
    print(f"The wheel and the log are kept in {log_path.parent}", flush=True)
    command = [
        *(str(python), "-m", "pip", "wheel", "--verbose", "--no-cache-dir", "--no-deps", f"--wheel-dir={output}"),
        "--no-binary=llama-cpp-python",
        *(f"--config-settings=cmake.define.{name}={value}" for name, value in defines.items()),
        pinned_requirement(),
    ]
    shown_percent = most_steps = 0
    with (
        log_path.open("w", buffering=1) as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace") as pip,
    ):
        for line in pip.stdout or ():
            log.write(line)
            if not (step := NINJA_OR_MAKE_PROGRESS.match(line)):
                continue
            most_steps = max(most_steps, int(step[2] or 100))  # a build within the build counts its own few
            if (percent := 10 * int(step[1]) // most_steps * 10) > shown_percent:
                shown_percent = percent
                print(f"compiling: {percent}%", flush=True)
    if pip.returncode:
        print(*log_path.read_text().splitlines()[-20:], sep="\n", file=sys.stderr)
        sys.exit(f"llama-cpp-python did not build. The whole log is {log_path}")


if __name__ == "__main__":
    print(wheel_folder())
