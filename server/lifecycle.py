"""The life of the HTTP process: answer 503 while the model loads, serve, reload on SIGHUP, then drain."""

import asyncio
import gc
import logging
import math
import os
import signal
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Final, NoReturn

import psutil
import uvloop

from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.server.api.app import create_app
from manyslot.server.api.options import default_options
from manyslot.server.api.service import Service
from manyslot.server.errors import ApiError
from manyslot.server.flags.config import Config
from manyslot.server.generation.open_requests import OpenRequests
from manyslot.server.generation.options import Options
from manyslot.server.http.listeners import Listeners
from manyslot.server.http.middleware import Middleware
from manyslot.server.http.web_server import WebServer
from manyslot.server.ipc.connection import EngineConnection
from manyslot.server.ipc.lifeline import stalled_seconds
from manyslot.server.ipc.process import STOP_SIGNALS, EngineProcess
from manyslot.server.logs import announce, reopen_log_file
from manyslot.server.model.loading import LoadedModel, load_model
from manyslot.server.systemd import Systemd
from manyslot.slots.runner import PAGE_TOKENS

SHUTTING_DOWN: Final = "The server is shutting down."
STALLED: Final = "The engine has work but makes no progress."

log = logging.getLogger(__name__)


def _give_up(service: Service, message: str, reason: str) -> NoReturn:
    service.open_requests.fail_all(ApiError(500, message, reason=reason))
    raise StartupError(message)


def _foreground_group() -> int | None:
    """Of our terminal. None if we have none, or it has closed."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno())
    except OSError:
        return None


def _describe_engine(description: Mapping[str, Any]) -> str:
    devices = dict.fromkeys(description.get("layer_devices") or ["CPU"])
    return f"{description['name']} on {' and '.join(devices)}"


def _size(size_bytes: int) -> str:
    return f"{size_bytes / (1 << 30):.1f} GiB" if size_bytes >> 30 else f"{math.ceil(size_bytes / (1 << 20))} MiB"


class Lifecycle:
    def __init__(self, config: Config, listeners: Listeners, engine: EngineProcess) -> None:
        self._config = config
        self._listeners = listeners
        self._engine = engine
        self._app = create_app(config)
        self._middleware = Middleware(self._app, config)
        self._web_server = WebServer(self._middleware, config, listeners)
        self._systemd = Systemd(os.environ)
        self._signals = self._cache_bytes = 0
        self._is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._ends_with_terminal = False

    def run(self, open_model: Callable[[], GgufFile]) -> None:
        """Returns after a signal. Raises `StartupError` if the model does not load or the engine dies."""
        uvloop.run(self._run(open_model))

    async def _run(self, open_model: Callable[[], GgufFile]) -> None:
        loop = asyncio.get_running_loop()
        signalled = loop.create_future()
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, self._note_signal, signalled)
        self._note_job_control()
        loop.add_signal_handler(signal.SIGCONT, self._note_job_control)  # as after `bg` and `fg`
        loop.add_signal_handler(signal.SIGHUP, self._note_hang_up, signalled)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        self._systemd.loading()
        web = asyncio.create_task(self._web_server.serve())
        # A copy, since the thread that finds the model still has to send its path.
        _, connection = await loop.create_unix_connection(EngineConnection, sock=self._engine.socket.dup())
        loading = asyncio.create_task(self._load(open_model, connection))
        try:
            await asyncio.wait([loading, signalled, connection.lost], return_when=asyncio.FIRST_COMPLETED)
            if loading.done():
                await self._serve(loading.result(), signalled, connection.lost)
            elif connection.ready.done() and (error := connection.ready.exception()):
                raise error
            elif not signalled.done():
                raise StartupError(f"The engine {self._engine.cause_of_death()} while it loaded the model.")
        finally:
            loading.cancel()
            self._web_server.should_exit = True
            logging.getLogger("uvicorn").setLevel(logging.CRITICAL)  # it would report each stalled client it cuts off
            await web

    def _note_signal(self, signalled: asyncio.Future[None]) -> None:
        self._signals += 1
        if not signalled.done():
            signalled.set_result(None)

    def _note_job_control(self) -> None:
        if (group := _foreground_group()) is not None:  # a terminal that closes sends SIGCONT as well
            self._ends_with_terminal = group == os.getpgrp() and not self._is_under_nohup

    def _note_hang_up(self, signalled: asyncio.Future[None]) -> None:
        """A terminal that closes sends SIGHUP too, and must not leave its foreground job behind."""
        if not (self._ends_with_terminal and _foreground_group() is None):
            self._reload()
        elif not signalled.done():
            self._note_signal(signalled)

    def _reload(self) -> None:
        keys, failures = self._middleware.keys, 0
        for part in (partial(reopen_log_file, self._config), keys.reload, self._web_server.reload_certificate):
            try:
                part()
            except StartupError as error:
                failures += 1
                log.error("%s The server keeps what it had.", error)
        self._app.state.has_reload_failed = failures > 0
        log.info("Reloaded%s. API keys in force: %d.", " in part" if failures else "", len(keys))

    async def _load(self, open_model: Callable[[], GgufFile], connection: EngineConnection) -> Service:
        def load() -> tuple[LoadedModel, Options]:
            model = load_model(open_model(), self._config)
            return model, default_options(self._config, model)

        thread = ThreadPoolExecutor(1, "model")  # not the loop's own: closing the loop would wait for a download
        loading = asyncio.wrap_future(thread.submit(load))
        thread.shutdown(wait=False)
        (model, defaults), ready = await asyncio.gather(loading, connection.ready)
        self._middleware.memory.grow_into(ready.spare_bytes)
        self._cache_bytes = ready.cache_bytes
        open_requests = OpenRequests(self._config, connection.send, ready.load, model.facts.name)
        connection.on_report = open_requests.take_report
        return Service(self._config, model, defaults, ready, open_requests)

    async def _serve(self, service: Service, signalled: asyncio.Future[None], lost: asyncio.Future[None]) -> None:
        gc.freeze()  # or each full collection would walk the libraries' objects while streams wait
        self._app.state.service = service
        self._middleware.closed_because = None
        self._web_server.join_shared_ports()
        self._announce(service)
        self._systemd.ready()
        watchdog = asyncio.create_task(self._watch_engine(service.open_requests))
        await asyncio.wait([signalled, lost, watchdog], return_when=asyncio.FIRST_COMPLETED)
        if watchdog.done():
            _give_up(service, f"The engine made no progress for {self._config.stall_s:g} s (--stall-seconds).", "stuck")
        watchdog.cancel()  # systemd stops its watchdog on hearing that we stop
        self._systemd.stopping(self._config.drain_s)
        if await self._web_server.leave_shared_ports() and not lost.done():
            log.info("Another server has the port. Open connections may make one more request each.")
            await self._drain(lost, self._web_server.has_connections)
        else:
            stopping = ApiError(503, SHUTTING_DOWN, reason="stopping")
            self._middleware.closed_because = service.open_requests.closed = stopping
            await self._drain(lost, lambda: self._middleware.open_requests > 0)
        if lost.done():
            hint = " A lost --rpc server does that; check that each still runs." if self._config.rpc_servers else ""
            _give_up(service, f"The engine {self._engine.cause_of_death()}.{hint}", "engine_died")
        too_late = ApiError(503, f"{SHUTTING_DOWN} This request did not finish in time.", reason="drain_deadline")
        service.open_requests.fail_all(too_late)

    async def _watch_engine(self, open_requests: OpenRequests) -> None:
        """Returns if the engine is stuck for good. It runs on the event loop, so a stuck loop starves systemd too."""
        limit_s = self._config.stall_s or math.inf
        interval_s = min(1, limit_s / 8, self._systemd.feed_interval_s)
        async for stalled_s in stalled_seconds(self._engine.lifeline, interval_s, open_requests.has_work):
            if stalled_s >= limit_s:
                return
            if not stalled_s:
                self._systemd.feed_watchdog()
            is_stalled = stalled_s >= limit_s / 4
            if is_stalled and not self._middleware.closed_because:
                log.warning("%s New requests get a 503, and the server exits after %g s in all.", STALLED, limit_s)
            self._middleware.closed_because = ApiError(503, STALLED, reason="stuck") if is_stalled else None

    async def _drain(self, lost: asyncio.Future[None], has_work: Callable[[], bool]) -> None:
        """Waits for the open requests to finish. A second signal cuts it short."""
        now, middleware, limit_s = asyncio.get_running_loop().time, self._middleware, self._config.drain_s
        deadline = now() + limit_s
        if middleware.open_requests and not lost.done():
            log.info("Stopping: %d open requests have %g s to finish.", middleware.open_requests, limit_s)
        while has_work() and now() < deadline and self._signals < 2 and not lost.done():
            await asyncio.sleep(0.02)

    def _announce(self, service: Service) -> None:
        config, listener = self._config, self._listeners.sockets[0]
        pool_tokens = service.open_requests.metrics.load.pool_pages * PAGE_TOKENS
        url = self._listeners.url(listener).replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        target = url
        if listener.family == socket.AF_UNIX:
            target = f"--unix-socket {listener.getsockname()} {self._listeners.scheme}://localhost{config.api_prefix}"
        key = ' -H "Authorization: Bearer $LLAMA_API_KEY"' if self._middleware.keys else ""
        sizes = f"a pool of {pool_tokens:,} tokens, {service.context_tokens:,} for one request"
        route, body = "completion", '{"prompt": "The capital of France is", "n_predict": 32}'
        if service.model.is_encoder:
            sizes = f"{service.context_tokens:,} tokens for one input"
            route, body = "v1/embeddings", '{"input": ["Paris is in France.", "Cats purr."]}'
        if service.model.ranks:
            route, body = "v1/rerank", '{"query": "Where is Paris?", "documents": ["Cats purr.", "It is in France."]}'
        slots = "1 slot" if service.usable_slots == 1 else f"{service.usable_slots} slots"
        announce(
            config,
            f"Serving {service.model.name} at {url}\n"
            f"  Engine: {_describe_engine(service.backend)}, with {slots}, {sizes}\n"
            f"  Memory: {self._describe_memory()}\n"
            f"  Try:    curl {target}/{route}{key} -d '{body}'",
        )

    def _describe_memory(self) -> str:
        """Pools and requests take their memory only as they fill."""
        now_bytes, request_bytes = 0, self._middleware.memory.limit_bytes
        with suppress(psutil.Error):  # an engine that has just died is reported next
            now_bytes = sum(each.memory_info().rss for each in (psutil.Process(), *psutil.Process().children()))
        parts = {"the KV cache": self._cache_bytes, "open requests": request_bytes}
        growth = " and ".join(f"{_size(size)} for {name}" for name, size in parts.items() if size)
        return f"{_size(now_bytes)} now, up to about {_size(now_bytes + sum(parts.values()))} with {growth}"
