"""The server's routes over a parrot's engine, in the test's own process, so that a test can look inside."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx

from manyslot.native.files.gguf_file import GgufFile
from manyslot.server.api.app import create_app
from manyslot.server.api.options import default_options
from manyslot.server.api.service import Service
from manyslot.server.flags.parser import parse
from manyslot.server.generation.open_requests import OpenRequests
from manyslot.server.http.middleware import Middleware
from manyslot.server.model.backend import engine_settings
from manyslot.server.model.loading import load_model
from manyslot.slots.engine import Engine
from tests.server import parrot


@asynccontextmanager
async def in_process(model, *flags):
    config = parse(["-m", str(model), *map(str, flags)], {}).config
    backend = parrot.load(model, config)
    settings = engine_settings(config, backend)
    engine, app = Engine(backend.runner, backend.sampler, settings), create_app(config)
    open_requests = OpenRequests(config, engine.accept, engine.load, "parrot")
    ready = SimpleNamespace(context_tokens=settings.context_tokens, backend={}, draft_types=(), slots=config.slots)
    loaded = load_model(GgufFile(model), config)
    app.state.service = Service(config, loaded, default_options(config, loaded), ready, open_requests)
    middleware = Middleware(app, config)
    middleware.closed_because = None

    async def step():
        while True:
            if engine.busy:
                open_requests.take_report(engine.step())
            await asyncio.sleep(0 if engine.busy else 0.001)

    async with (
        asyncio.TaskGroup() as tasks,
        httpx.AsyncClient(transport=httpx.ASGITransport(middleware), base_url="http://localhost") as http,
    ):
        stepping = tasks.create_task(step())
        yield SimpleNamespace(
            http=http, middleware=middleware, service=app.state.service, open_requests=open_requests, engine=engine
        )
        stepping.cancel()


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.001)
