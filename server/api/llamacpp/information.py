"""Routes that describe the server: health, the page, properties and metrics."""

from dataclasses import replace
from functools import cache
from importlib import resources
from typing import Final

from fastapi import APIRouter, Request, Response

from manyslot import __version__
from manyslot.server.api.llamacpp.echo import numeric_settings
from manyslot.server.api.service import Service, service_of
from manyslot.server.chat.formats.base import ReplySyntax
from manyslot.server.errors import not_found, switched_off
from manyslot.server.http.responses import SpelledName, json_reply

_PAGE_HEADERS: Final = {
    "content-security-policy": "default-src 'self' 'unsafe-inline' data:",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

router = APIRouter()


@router.get("/health")
@router.head("/health")
@router.get("/v1/health")
@router.head("/v1/health")
async def health() -> Response:
    return json_reply({"status": "ok"})


@cache
def _page() -> bytes:
    return (resources.files("manyslot.server") / "page" / "index.html").read_bytes()


@router.get("/")
@router.head("/")
@router.get("/index.html")
@router.head("/index.html")
async def page(http: Request) -> Response:
    if not http.app.state.config.ui:
        raise not_found()
    return Response(_page(), headers=_PAGE_HEADERS, media_type="text/html")


def _spelling(token: int, service: Service) -> str:
    return service.decode([token]) if token >= 0 else ""


def _chat_syntax(service: Service) -> ReplySyntax:
    """What the model's replies may hold, in a chat with tools."""
    chat, in_content = service.chat, service.config.reasoning_format == "none"
    return ReplySyntax(thinking=chat.thinking_tags, thoughts_in_content=in_content, format=chat.template.format)


def _guesses(service: Service) -> list[str]:
    splitter = "The model's file names no pre-tokenizer, so the default one is used."
    return [*service.chat.guesses, *([splitter] if service.vocabulary.lacks_pre_tokenizer else [])]


@router.get("/props")
async def properties(http: Request) -> Response:
    service = service_of(http)
    config, model = service.config, service.model
    return json_reply(
        {
            "default_generation_settings": {
                "params": numeric_settings(replace(service.defaults, reply_syntax=_chat_syntax(service))),
                "n_ctx": service.context_tokens,
            },
            "total_slots": config.slots,
            "model_alias": model.name,
            "model_ftype": model.file_type,
            "model_path": model.path,
            "modalities": {"vision": False, "video": False, "audio": False},
            "media_marker": "<__media__>",
            "endpoint_slots": config.endpoint_slots,
            "endpoint_props": config.endpoint_props,
            "endpoint_metrics": config.endpoint_metrics,
            "ui": config.ui,
            "ui_settings": {},
            "chat_template": service.chat.template.source,
            "chat_template_caps": service.chat.template.caps,
            "bos_token": _spelling(service.vocabulary.bos, service),
            "eos_token": _spelling(service.vocabulary.eos, service),
            "build_info": f"manyslot-{__version__}",
            "is_sleeping": False,
            "cors_proxy_enabled": False,
            "engine": service.engine,
            "guesses": _guesses(service),
        }
    )


@router.post("/props")
async def change_properties(http: Request) -> Response:
    """As in llama-server, there is nothing that it can change."""
    if not service_of(http).config.endpoint_props:
        raise switched_off("POST /props", "--props")
    return json_reply({"success": True})


@router.get("/lora-adapters")
async def lora_adapters(http: Request) -> Response:
    adapters = enumerate(service_of(http).config.adapters)
    return json_reply([{"id": index, "path": path, "scale": scale} for index, (path, scale) in adapters])


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    service = service_of(http)
    if service.metrics is None:
        raise switched_off("GET /metrics", "--metrics")
    reply = Response(service.metrics.page(), headers={"content-type": "text/plain; version=0.0.4"})
    name = SpelledName(b"Process-Start-Time-Unix")  # scripts match its capitals
    reply.raw_headers.append((name, b"%d" % service.created))
    return reply
