"""The list of models, which has one entry."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from manyslot.server.api.anthropic import anthropic_error
from manyslot.server.api.service import service_of
from manyslot.server.errors import ApiError
from manyslot.server.http.responses import Json, json_reply, use_error_format

router = APIRouter()


@router.get("/models")
@router.get("/v1/models")
async def list_models(http: Request) -> Response:
    model = service_of(http).model
    details = dict.fromkeys(("parent_model", "family", "parameter_size", "quantization_level"), "")
    ollama_entry = {
        "name": model.name,
        "model": model.name,
        **dict.fromkeys(("modified_at", "size", "digest", "description", "parameters"), ""),
        "type": "model",
        "tags": [""],
        "capabilities": [_capability(http)],
        "details": {"format": "gguf", "families": [""], **details},
    }
    listing: Json = {"models": [ollama_entry], "object": "list", "data": [_entry(http)]}
    if _is_from_anthropic_client(http):
        listing |= {"has_more": False, "first_id": model.name, "last_id": model.name}
    return json_reply(listing)


@router.get("/models/{name:path}")
@router.get("/v1/models/{name:path}")
async def retrieve_model(http: Request) -> Response:
    if _is_from_anthropic_client(http):
        use_error_format(http.scope, anthropic_error)
    model = service_of(http).model
    if http.path_params["name"] not in model.aliases:
        raise ApiError(404, f"No model has that id. This server's is {model.name!r}.")
    return json_reply(_entry(http))


def _capability(http: Request) -> str:
    model = service_of(http).model
    return "rerank" if model.ranks else "embedding" if model.is_encoder else "completion"


def _is_from_anthropic_client(http: Request) -> bool:
    return "anthropic-version" in http.headers


def _entry(http: Request) -> Json:
    service = service_of(http)
    model = service.model
    entry: Json = {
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
    if _is_from_anthropic_client(http):
        entry |= {
            "type": "model",
            "display_name": model.name,
            "created_at": datetime.fromtimestamp(service.created, UTC),
            "max_input_tokens": service.context_tokens - 1,
        }
    return entry
