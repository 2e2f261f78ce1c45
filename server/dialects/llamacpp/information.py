"""Routes that describe the server: health, the page, properties, models and metrics."""

from functools import cache
from importlib import resources
from typing import Final

from fastapi import APIRouter, Request, Response

from manyslot import __version__
from manyslot.server.dialects.llamacpp.echo import numeric_settings
from manyslot.server.errors import not_found, switched_off
from manyslot.server.replies import json_reply
from manyslot.server.service import Service, service_of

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


@router.get("/props")
async def properties(http: Request) -> Response:
    service = service_of(http)
    config, model = service.config, service.model
    return json_reply(
        {
            "default_generation_settings": {
                "params": numeric_settings(service.defaults),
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


@router.get("/models")
@router.get("/v1/models")
async def models(http: Request) -> Response:
    service = service_of(http)
    model = service.model
    entry = {
        "id": model.name,
        "aliases": model.aliases,
        "tags": service.config.tags,
        "object": "model",
        "architecture": {"input_modalities": ["text"], "output_modalities": ["text"]},
        "created": service.created,
        "owned_by": "llamacpp",
        "meta": {
            "vocab_type": service.vocabulary.kind,
            "n_vocab": service.vocabulary.size,
            "n_ctx": service.context_tokens,
            "n_ctx_train": model.trained_tokens,
            "n_embd": model.embedding_width,
            "n_params": model.parameters,
            "size": model.weight_bytes,
            "ftype": model.file_type,
        },
    }
    details = dict.fromkeys(("parent_model", "family", "parameter_size", "quantization_level"), "")
    ollama_entry = {
        "name": model.name,
        "model": model.name,
        **dict.fromkeys(("modified_at", "size", "digest", "description", "parameters"), ""),
        "type": "model",
        "tags": [""],
        "capabilities": ["completion"],
        "details": {"format": "gguf", "families": [""], **details},
    }
    return json_reply({"models": [ollama_entry], "object": "list", "data": [entry]})


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    service = service_of(http)
    if service.metrics is None:
        raise switched_off("GET /metrics", "--metrics")
    headers = {"content-type": "text/plain; version=0.0.4", "process-start-time-unix": str(service.created)}
    return Response(service.metrics.page(), headers=headers)
