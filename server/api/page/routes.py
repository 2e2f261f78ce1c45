"""The page's files, and the route that formats its answers."""

from functools import cache
from importlib import resources
from pathlib import PurePath
from typing import Final

from fastapi import APIRouter, Request, Response

from manyslot.server.errors import not_found
from manyslot.server.http.body import read_body
from manyslot.server.http.responses import json_reply
from manyslot.server.threads import WorkQueue

_MEDIA_TYPES: Final = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS: Final = {
    "content-security-policy": "default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}

router = APIRouter()
_rendering = WorkQueue("texts to format", threads=1, most_tasks=256)  # its own, so that no prompt waits for it


def _check_switched_on(http: Request) -> None:
    if not http.app.state.config.ui:
        raise not_found()


@cache
def _files() -> dict[str, bytes]:
    folder = resources.files("manyslot.server") / "page"
    return {file.name: file.read_bytes() for file in folder.iterdir() if PurePath(file.name).suffix in _MEDIA_TYPES}


@router.get("/page/{name}")
@router.head("/page/{name}")
async def page_file(http: Request, name: str) -> Response:
    _check_switched_on(http)
    if name not in _files():
        raise not_found()
    return Response(_files()[name], headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])


@router.get("/")
@router.head("/")
@router.get("/index.html")
@router.head("/index.html")
async def page(http: Request) -> Response:
    return await page_file(http, "index.html")


@router.post("/page/markdown")
async def markdown(http: Request) -> Response:
    _check_switched_on(http)
    text = (await read_body(http)).required_string("text")
    return await _rendering.run(lambda: _rendered_reply(text))


def _rendered_reply(text: str) -> Response:
    from manyslot.server.api.page.markdown import render  # its libraries load when first needed

    return json_reply(render(text)._asdict())
