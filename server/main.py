"""The `manyslot` command. Each slow import waits until the checks that need none have passed."""

import functools
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, NoReturn

from manyslot import __version__
from manyslot.native.host import Host, read_host
from manyslot.server.config import Config
from manyslot.server.engine.process import ANY_BACKEND, STOP_SIGNALS, EngineProcess
from manyslot.server.flags.manual import help_text
from manyslot.server.flags.parser import CommandLine, parse
from manyslot.server.listeners import Listeners, allow_many_connections
from manyslot.server.logs import configure_logging
from manyslot.server.models.resolve import resolve_model
from manyslot.server.processors import limit_library_threads, move_to_spare_cpus
from manyslot.slots.errors import StartupError

if TYPE_CHECKING:
    from manyslot.native.gguf_file import GgufFile

log = logging.getLogger("manyslot.server")


def main(argv: Sequence[str] | None = None, backend: str = ANY_BACKEND) -> NoReturn:
    """`backend` names what the engine's process runs, as engine/backend.py describes."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    host = read_host()
    limit_library_threads(host)
    if arguments[:1] == ["bench"]:
        from manyslot.bench.main import main as bench

        sys.exit(bench(arguments[1:]))
    with ExitStack() as cleanup:
        for number in STOP_SIGNALS:  # from the first moment: as process 1, we would otherwise ignore them
            signal.signal(number, lambda *_: _exit(0, cleanup))
        try:
            if arguments[:1] == ["plan"]:
                from manyslot.server.plan import plan

                plan(arguments[1:])
            else:
                _run(parse(arguments, os.environ), host, backend, cleanup)
        except StartupError as error:
            print("manyslot: error:", " ".join(str(error).splitlines()), file=sys.stderr)
            _exit(1, cleanup)
        _exit(0, cleanup)


def _exit(status: int, cleanup: ExitStack) -> NoReturn:
    cleanup.close()
    with suppress(OSError, RuntimeError):  # a closed pipe, or a signal in mid-write
        sys.stdout.flush()
    os._exit(status)  # a plain exit would wait for a thread that still downloads or tokenises


def _run(command_line: CommandLine, host: Host, backend: str, cleanup: ExitStack) -> None:
    config = command_line.config
    if config.help:
        print(help_text())
    elif config.version:
        print(f"manyslot {__version__}")
    elif config.list_devices:
        from manyslot.gpu_offload.devices import find_devices, why_no_gpu

        devices = [str(device) for device in find_devices(config.rpc_servers)]
        print("Available devices:", *(devices or [f"(none) {why_no_gpu()}"]), sep="\n  ")
    else:
        _serve(command_line, host, backend, cleanup)


def _serve(command_line: CommandLine, host: Host, backend: str, cleanup: ExitStack) -> None:
    config = command_line.config
    configure_logging(config)
    if config.slot_save_path is not None and not os.path.isdir(config.slot_save_path):
        raise StartupError(f"--slot-save-path {config.slot_save_path} is not a folder. Create it first.")
    allow_many_connections()
    listeners = Listeners(config)
    cleanup.callback(listeners.remove_files)
    engine = EngineProcess(config, backend)
    cleanup.callback(engine.stop)
    open_model = functools.cache(lambda: _open_model(config, host, engine))
    if not _takes_long_to_find(config):
        open_model()
    for listener in listeners.sockets:
        print(f"listening on {listeners.url(listener)}", flush=True)
    for warning in command_line.warnings:
        log.warning("%s", warning)
    if command_line.prompt is not None:
        log.warning(
            "-p is llama.cpp's prompt flag, and is ignored. It does not set the port, which is %d: use --port%s.",
            listeners.port,
            f" {command_line.prompt}" if command_line.prompt.isdecimal() else "",
        )

    from manyslot.server.serving import Serving

    Serving(config, listeners, engine).run(open_model)


def _takes_long_to_find(config: Config) -> bool:
    """A download or a conversion, during which /health must answer. A folder may be followed by `:QUANT`."""
    path = os.path.expanduser(config.model or "")
    return bool(config.hf_repo) or os.path.isdir(path) or os.path.isdir(path.rpartition(":")[0])


def _open_model(config: Config, host: Host, engine: EngineProcess) -> "GgufFile":
    path = resolve_model(config.model, config.hf_repo, config.hf_file, config.hf_token, config.offline)

    from manyslot.native.gguf_file import GgufFile
    from manyslot.native.vocabulary_check import check_vocabulary

    file = GgufFile(path)
    check_vocabulary(file)  # before either process gives it to llama.cpp
    engine.load(path)
    move_to_spare_cpus(host, config)  # only now: the engine and a conversion must inherit every CPU
    return file


if __name__ == "__main__":
    main()
