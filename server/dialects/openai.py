"""OpenAI's text completions and embeddings."""

import base64
from collections.abc import AsyncIterator
from functools import partial

from fastapi import APIRouter, Request, Response

from manyslot.server.dialects.openai_reply import envelope, finish_reason, logprobs, usage, whole_reply
from manyslot.server.embeddings import embed, rows_of
from manyslot.server.generation import Generation
from manyslot.server.intake import read_body
from manyslot.server.prompts import read_prompts
from manyslot.server.replies import Json, json_list
from manyslot.server.service import Service, service_of
from manyslot.server.settings import Settings
from manyslot.server.streams import DONE, event_stream, sse
from manyslot.server.updates import Job, Piece, Result

router = APIRouter()


@router.post("/v1/completions")
async def completions(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    settings = await service.read_settings(body)
    prompts = await read_prompts(body, "prompt", service)
    generation = await service.submit(http, [Job(tokens, settings) for tokens in prompts])
    if settings.stream:
        return await event_stream(generation, _chunks(service, settings, generation))
    results = await generation.results()
    return await whole_reply(service, "text_completion", results, partial(_whole_choice, service))


def _whole_choice(service: Service, result: Result) -> Json:
    scores = logprobs(service, result.job.settings, result.visible_tokens)
    return _choice(result.index, result.text, scores, finish_reason(result))


def _choice(index: int, text: str, scores: Json | None = None, reason: str | None = None) -> Json:
    return {"text": text, "index": index, "logprobs": scores, "finish_reason": reason}


async def _chunks(service: Service, settings: Settings, generation: Generation) -> AsyncIterator[bytes]:
    shared = envelope(service, "text_completion")
    results: list[Result] = []
    async for update in generation:
        if isinstance(update, Piece):
            choice = _choice(update.index, update.text, logprobs(service, settings, update.tokens))
            chunk = {"choices": [choice], **shared}
        elif isinstance(update, Result):
            results.append(update)
            choice = _choice(update.index, "", None, finish_reason(update))
            chunk = {"choices": [choice], **shared, "usage": usage(results), "timings": update.timings.as_json()}
        else:
            chunk = {"choices": [_choice(update.index, "")], **shared, "prompt_progress": update.as_json()}
        if settings.timings_per_token and not isinstance(update, Result):
            chunk["timings"] = generation.timings_at(update).as_json()
        yield sse(chunk)
    yield DONE


@router.post("/v1/embeddings")
async def embeddings(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    encoding = body.string("encoding_format", "float")
    if encoding not in ("float", "base64"):
        raise body.error("encoding_format", f"must be 'float' or 'base64', but is '{encoding}'.")
    if body.integer("dimensions", None) not in (None, service.model.embedding_width):
        raise body.error("dimensions", f"this model's vectors have {service.model.embedding_width}. Leave it out.")
    results = await embed(http, body, needs_pooling=True)
    tokens = sum(len(result.job.tokens) for result in results)
    vectors = ({"object": "embedding", "index": result.index, **_vector(result, encoding)} for result in results)
    return await service.reply(
        len(results) * service.model.embedding_width,
        lambda: {
            "object": "list",
            "model": service.model.name,
            "data": json_list(vectors, at_a_time=16),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        },
    )


def _vector(result: Result, encoding: str) -> Json:
    if encoding == "float":
        return {"embedding": rows_of(result)[0].copy()}
    return {
        "embedding": base64.b64encode(rows_of(result)[0].astype("<f4").tobytes()).decode(),
        "encoding_format": encoding,
    }
