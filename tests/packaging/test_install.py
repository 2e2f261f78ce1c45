"""What users install works away from the checkout, and `make` finds the right build of llama.cpp."""

import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import httpx
import pytest

from manyslot.native.files.cache_folder import cache_directory
from scripts import install, llama_wheel
from scripts.llama_wheel import ROOT
from tests.support.server import running_server

FOLDERS = ("bench", "gpu_offload", "native", "server", "slots")


def built_wheel(folder):
    """By way of the source distribution, so that both are checked."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def last_commit(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(tmp_path):
    listed = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *FOLDERS]
    sources = [*subprocess.check_output(listed, cwd=ROOT, text=True).splitlines(), "__init__.py", "py.typed"]
    with zipfile.ZipFile(built_wheel(tmp_path)) as wheel:
        packed = [name for name in wheel.namelist() if ".dist-info/" not in name]
    assert sorted(packed) == sorted(f"manyslot/{name}" for name in sources)


@pytest.mark.slow
@pytest.mark.parametrize("source", [built_wheel, last_commit])
def test_an_install_in_a_new_venv_serves(tmp_path, tiny_model, source):
    programs = tmp_path / "venv" / "bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    kept = ["--find-links", llama_wheel.kept_wheel(programs / "python").parent, "--only-binary", "llama-cpp-python"]
    subprocess.run([programs / "pip", "install", "--quiet", *kept, source(tmp_path / "dist")], check=True, cwd=tmp_path)

    fresh = {"MANYSLOT_CACHE": str(tmp_path / "cache"), "PYTHONPATH": ""}
    with running_server(
        "-m", tiny_model, "-c", 512, command=[programs / "manyslot"], cwd=tmp_path, env=fresh
    ) as server:
        body = {"prompt": "Once upon a time", "n_predict": 8, "ignore_eos": True}
        assert httpx.post(f"{server.url}/completion", json=body, timeout=60).json()["tokens_predicted"] == 8
        assert "<html" in httpx.get(server.url).text
        assert "import" in httpx.get(f"{server.url}/page/main.js").text
        assert "<em>a</em>" in httpx.post(f"{server.url}/page/markdown", json={"text": "*a*"}).json()["open_html"]
    subprocess.run([programs / "manyslot", "bench", "--help"], check=True, cwd=tmp_path)


def imported_packages(source):
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_import_is_a_declared_dependency(folder):
    """The tools for development bring packages of their own, and so would hide a missing one from the other tests."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + (project["optional-dependencies"]["bench"] if folder == "bench" else [])
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    provided = {
        package
        for package, distributions in packages_distributions().items()
        if declared & {name.lower().replace("_", "-") for name in distributions}
    }
    imported = {package for source in (ROOT / folder).rglob("*.py") for package in imported_packages(source)}
    assert imported - provided - sys.stdlib_module_names == {"manyslot"}


def test_a_kept_wheel_belongs_to_one_cpu_and_one_set_of_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path))
    folders = [llama_wheel.wheel_folder(), llama_wheel.wheel_folder()]
    monkeypatch.setenv("CMAKE_ARGS", "-DSOMETHING_ELSE=ON")
    folders.append(llama_wheel.wheel_folder())
    monkeypatch.setattr(llama_wheel, "cpu_features", lambda: "another")
    folders.append(llama_wheel.wheel_folder())
    assert folders[0] == folders[1] and len(set(folders)) == 3
    assert folders[0].is_relative_to(cache_directory())


def test_a_failed_compile_shows_its_progress_and_its_cause_and_keeps_no_wheel(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path))
    python = tmp_path / "python"
    python.write_text(
        "#!/bin/sh\necho '  [43/86] /usr/bin/g++ -c x.cpp'; echo '[ 70%] Building'; echo no memory; exit 1"
    )
    python.chmod(0o755)
    with pytest.raises(SystemExit, match=r"did not build.*build\.log"):
        llama_wheel.kept_wheel(python)
    printed = capsys.readouterr()
    assert "several minutes" in printed.out and "compiling: 50%\ncompiling: 70%" in printed.out
    assert "no memory" in printed.err
    assert [path.name for path in llama_wheel.wheel_folder().iterdir()] == ["build.log"]


@pytest.mark.parametrize(
    ("flags", "default"), [("", True), ("--port 9", True), ("-m x.gguf", False), ("-hf a/b", False)]
)
def test_make_run_serves_the_default_model_unless_another_is_named(flags, default):
    command = [
        "env",
        "-u",
        "MAKEFLAGS",
        "make",
        "--dry-run",
        "run",
        f"ARGS={flags}",
        "LLAMA_ARG_MODEL=",
        "LLAMA_ARG_HF_REPO=",
    ]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert ("-hf HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0" in printed) == default
    assert flags in printed


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Lists what set-up runs, in place of running it."""
    python, commands = tmp_path / "python", []
    python.touch()
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "sh")
    for name in ("MANYSLOT_GPU", "CMAKE_ARGS", "GGML_BACKEND_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(install, "run", lambda *command: commands.append(command))
    monkeypatch.setattr(install, "compile_packages", lambda: commands.append(("compileall",)))
    monkeypatch.setattr(install, "kept_wheel", lambda _, core: "core.whl" if core else "whole.whl")
    monkeypatch.setattr(install, "PYTHON", python)
    monkeypatch.setattr(install, "RECEIPT", tmp_path / "receipt")
    return commands


def installed_wheels(commands):
    return [command[-1] for command in commands if "--force-reinstall" in command]


def test_set_up_shows_pips_progress_starts_afresh_if_interrupted_and_then_does_nothing(commands, monkeypatch):
    interruptions = [KeyboardInterrupt()]

    def run(*command):
        commands.append(command)
        if "--editable" in command and interruptions:
            raise interruptions.pop()

    monkeypatch.setattr(install, "run", run)
    with pytest.raises(KeyboardInterrupt):
        install.install({"dev"})
    first = commands.copy()
    assert "--clear" in first[0] and "--quiet" not in first[-1]
    install.install({"dev"})
    install.install(set())
    assert commands == first * 2


def test_the_core_serves_until_the_whole_is_asked_for_and_never_replaces_it(commands):
    for core in (True, True, False, True):
        install.install(set(), core=core)
    assert installed_wheels(commands) == ["core.whl", "whole.whl"]
    assert commands[-1] == ("compileall",)
    assert not any(llama_wheel.pinned_requirement() in command for command in commands)  # pip would build it all


@pytest.mark.parametrize("cause", ["a kept wheel", "MANYSLOT_GPU", "CMAKE_ARGS"])
def test_make_run_takes_the_whole_if_it_is_at_hand_or_configured(commands, monkeypatch, cause):
    if cause == "a kept wheel":
        llama_wheel.wheel_folder().mkdir(parents=True)
        (llama_wheel.wheel_folder() / "whole.whl").touch()
    else:
        monkeypatch.setenv(cause, "cuda")
        monkeypatch.setitem(llama_wheel.GPU_COMPILERS, "cuda", "sh")
    install.install(set(), core=True)
    assert installed_wheels(commands) == ["whole.whl"]


@pytest.mark.parametrize(("name", "message"), [("CXX", "needs a C.. compiler"), ("MANYSLOT_GPU", "not a back end")])
def test_a_missing_compiler_is_reported_before_anything_is_installed(commands, monkeypatch, name, message):
    monkeypatch.setenv(name, "missing")
    with pytest.raises(SystemExit, match=message):
        install.install(set(), core=True)
    assert not commands
