"""The `manyslot` command. Each slow import waits until the checks that need none have passed."""

import errno
import functools
import io
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from manyslot import __version__
from manyslot.native.errors import StartupError
from manyslot.native.host.heap import unmap_large_buffers
from manyslot.native.host.topology import Host, read_host
from manyslot.native.tokeniser.llama_library import NEEDS_ENGINE
from manyslot.server.flags.config import Config
from manyslot.server.flags.manual import help_text
from manyslot.server.flags.parser import CommandLine, parse
from manyslot.server.flags.variables import unwrap_plain_variables
from manyslot.server.http.listeners import Listeners, allow_many_connections
from manyslot.server.ipc.process import DEFAULT_BACKEND, STOP_SIGNALS, EngineProcess
from manyslot.server.logs import announce, open_log, write_last_lines
from manyslot.server.model.processors import limit_library_threads, move_to_spare_cpus, unset_openmp_placement
from manyslot.server.model.resolve import may_take_long, resolve_model

if TYPE_CHECKING:
    from manyslot.native.files.gguf_file import GgufFile

log = logging.getLogger("manyslot.server")


def main(argv: Sequence[str] | None = None, backend: str = DEFAULT_BACKEND) -> NoReturn:
    """`backend` names what the engine's process runs, as model/backend.py describes."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    environment, cpus = dict(os.environ), os.sched_getaffinity(0)
    _prepare_standard_streams()
    unwrap_plain_variables(os.environ)
    host, unset_variables = read_host(), unset_openmp_placement()
    limit_library_threads(host)
    if arguments[:1] == ["bench"]:
        from manyslot.bench.main import main as bench

        sys.exit(bench(arguments[1:]))
    with ExitStack() as cleanup:
        for number in STOP_SIGNALS:  # from the first moment: as process 1, we would otherwise ignore them
            signal.signal(number, lambda *_: _exit(0, cleanup))
        try:
            if arguments[:1] == ["plan"]:
                from manyslot.bench.predict.main import plan

                with _printing():
                    plan(arguments[1:])
            elif (command_line := parse(arguments, os.environ)).config.only_prints:
                with _printing():
                    _print_facts(command_line.config)
            else:
                _serve(command_line, host, unset_variables, backend, cleanup)
        except StartupError as error:
            cleanup.close()  # the engine's last lines come first
            if str(error).endswith(NEEDS_ENGINE) and (checkout := _checkout_with_only_the_core()):
                print(f"{error}\nRunning that now. The server then starts again.", file=sys.stderr)
                _install_and_start_again(checkout, environment, cpus)
            with suppress(OSError):
                print("manyslot: error:", " ".join(str(error).splitlines()), file=sys.stderr)
            _exit(1, cleanup)
        _exit(0, cleanup)


def _prepare_standard_streams() -> None:
    """A closed stream gets a stand-in that refuses writes, or a socket would take its number and receive the log."""
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path need not be UTF-8
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)


@contextmanager
def _printing() -> Iterator[None]:
    """Wraps a command that only prints. A reader may leave early, as `head` does."""
    logging.raiseExceptions = False
    try:
        yield
        print(end="", flush=True)  # argparse and logging hide a failed write
    except BrokenPipeError:
        pass
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise StartupError(f"Cannot write to {error.filename or 'standard output'}: {error.strerror}.") from None


def _exit(status: int, cleanup: ExitStack) -> NoReturn:
    cleanup.close()
    write_last_lines()
    os._exit(status)  # a plain exit would wait for a thread that still downloads or tokenises


def _checkout_with_only_the_core() -> Path | None:
    """Finds the checkout whose `make run` set up this venv, if we may change it."""
    receipt = Path(sys.prefix, "manyslot-receipt.json")
    is_ours = os.access(receipt, os.R_OK | os.W_OK) and "-core-" in json.loads(receipt.read_bytes())["llama"]
    return Path(sys.prefix).parent if is_ours else None


def _install_and_start_again(checkout: Path, environment: Mapping[str, str], cpus: set[int]) -> NoReturn:
    """`environment` and `cpus` are those that this process began with."""
    write_last_lines()
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)
    command = [sys.executable, "-m", "scripts.install"]
    installer = subprocess.Popen(command, cwd=checkout, env=environment, stdout=sys.stderr.fileno(), process_group=0)
    for number in (*STOP_SIGNALS, signal.SIGHUP):  # the compilers must end with us
        signal.signal(number, lambda *_: os.killpg(installer.pid, signal.SIGINT))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    if status := installer.wait():
        os._exit(status)
    os.execve(sys.executable, sys.orig_argv, environment)


def _print_facts(config: Config) -> None:
    if config.help:
        print(help_text())
    elif config.version:
        print(f"manyslot {__version__}")
    else:
        from manyslot.gpu_offload.devices import find_devices, why_no_gpu

        devices = [str(device) for device in find_devices(config.rpc_servers)]
        print("Available devices:", *(devices or [f"(none) {why_no_gpu()}"]), sep="\n  ")


def _serve(command_line: CommandLine, host: Host, unset_variables: list[str], backend: str, cleanup: ExitStack) -> None:
    config = command_line.config
    # It waits for the event loop's handler. The engine inherits the mask, and so never gets it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    open_log(config)
    if config.slot_save_path is not None and not os.path.isdir(config.slot_save_path):
        raise StartupError(f"--slot-save-path {config.slot_save_path} is not a folder. Create it first.")
    allow_many_connections()
    unmap_large_buffers()
    listeners = Listeners(config)
    cleanup.callback(listeners.remove_files)
    engine = EngineProcess(config, backend)
    cleanup.callback(engine.stop)
    open_model = functools.cache(lambda: _open_model(config, host, engine))
    if not may_take_long(config.model, config.hf_repo):  # otherwise /health must answer meanwhile
        open_model()
    for listener in listeners.sockets:
        announce(
            config, f"listening on {listeners.url(listener)}" + (" once loaded" if listener in listeners.shared else "")
        )
    for warning in command_line.warnings:
        log.warning("%s", warning)
    if unset_variables:
        log.warning(
            "Ignoring %s: -t sets the number of workers, and --cpu-range their CPUs.", ", ".join(unset_variables)
        )
    if command_line.prompt is not None:
        log.warning(
            "-p is llama.cpp's prompt flag, and is ignored. It does not set the port, which is %d: use --port%s.",
            listeners.port,
            f" {command_line.prompt}" if command_line.prompt.isdecimal() else "",
        )

    from manyslot.server.lifecycle import Lifecycle

    Lifecycle(config, listeners, engine).run(open_model)


def _open_model(config: Config, host: Host, engine: EngineProcess) -> "GgufFile":
    path = resolve_model(config.model, config.hf_repo, config.hf_file, config.hf_token, config.offline)

    from manyslot.native.files.gguf_file import GgufFile
    from manyslot.server.model.vocabulary_check import check_vocabulary

    file = GgufFile(path)
    check_vocabulary(file)  # before either process gives it to llama.cpp
    engine.send(path)
    move_to_spare_cpus(host, config)  # only now: the engine and a conversion must inherit every CPU
    return file


if __name__ == "__main__":
    main()
