"""/props and /lora-adapters, which describe the server."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response

from manyslot import __version__
from manyslot.server.api.llamacpp.reply import numeric_settings
from manyslot.server.api.service import Service, service_of
from manyslot.server.chat.formats.base import ReplySyntax
from manyslot.server.errors import switched_off
from manyslot.server.http.responses import json_reply

router = APIRouter()


def _spelling(token: int, service: Service) -> str:
    return service.spelled_out.text([token]) if token >= 0 else ""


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
            "engine": service.backend,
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
