"""POST /completion, and /infill, which differs only in its prompt."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from manyslot.server.api.infill import NO_INFILL_TOKENS, can_infill, infill_prompt
from manyslot.server.api.llamacpp.echo import generation_settings
from manyslot.server.api.options import Settings
from manyslot.server.api.probabilities import probabilities_json
from manyslot.server.api.prompts import read_prompts
from manyslot.server.api.service import Service, service_of
from manyslot.server.api.truncation import truncated
from manyslot.server.errors import ApiError
from manyslot.server.generation.generation import Generation
from manyslot.server.generation.updates import Job, Piece, PromptProgress, Result, Stop
from manyslot.server.http.body import read_body
from manyslot.server.http.fields import Fields, bounded_strings
from manyslot.server.http.streams import event_stream, sse

router = APIRouter()


@router.post("/completion")
@router.post("/completions")
async def completion(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    settings = await service.read_settings(body)
    return await _complete(http, body, settings, await read_prompts(body, "prompt", service))


@router.post("/infill")
async def infill(http: Request) -> Response:
    service = service_of(http)
    if not can_infill(service):
        raise ApiError(501, f"This route is not supported: {NO_INFILL_TOKENS}")
    body = await read_body(http)
    settings = await service.read_settings(body)
    prompt = await service.off_loop(body.size_bytes, lambda: infill_prompt(body, settings.max_new_tokens, service))
    return await _complete(http, body, settings, [truncated(prompt, body, service.context_tokens)])


async def _complete(http: Request, body: Fields, settings: Settings, prompts: Sequence[Sequence[int]]) -> Response:
    service, kept_fields = service_of(http), bounded_strings(body, "response_fields")
    generation = await service.submit(http, [Job(tokens, settings) for tokens in prompts])
    if settings.stream:
        return await event_stream(generation, _events(generation, settings, kept_fields, service))
    results = await generation.results()

    def finals() -> Any:
        each = [final_object(service, result, kept_fields) for result in results]
        return each if len(each) > 1 else each[0]

    return await service.reply(sum(map(final_size, results)), finals)


async def _events(
    generation: Generation, settings: Settings, kept_fields: Sequence[str], service: Service
) -> AsyncIterator[bytes]:
    sampling, choices = settings.sampling, generation.choices
    async for update in generation:
        choice = choices[update.index]
        if isinstance(update, Piece):
            ids = [event.token for event in update.tokens]
            event = _partial(update.index, update.text, ids, update.predicted_tokens, choice.prompt_tokens)
            if sampling.n_probs:
                scores = probabilities_json(update.tokens, service.shown, sampling.post_sampling_probs)
                event["completion_probabilities"] = scores
        elif isinstance(update, PromptProgress):
            event = _partial(update.index, "", [], 0, choice.prompt_tokens) | {"prompt_progress": update.as_json()}
        else:
            event = await service.off_loop(
                len(sampling.logit_bias), partial(final_object, service, update, kept_fields)
            )
        if settings.timings_per_token and not isinstance(update, Result):
            event["timings"] = generation.timings_at(update).as_json()
        yield sse(event)


def _partial(index: int, text: str, tokens: list[int], predicted: int, prompt_tokens: int) -> dict[str, Any]:
    return {
        "index": index,
        "content": text,
        "tokens": tokens,
        "stop": False,
        "id_slot": -1,
        "tokens_predicted": predicted,
        "tokens_evaluated": prompt_tokens,
    }


def final_size(result: Result) -> int:
    prompt, settings = result.job
    return len(prompt) + len(settings.sampling.logit_bias) + result.token_entries


def final_object(service: Service, result: Result, kept_fields: Sequence[str] = ()) -> dict[str, Any]:
    prompt, settings = result.job
    final = {
        "index": result.index,
        "content": "" if settings.stream else result.text,
        "tokens": [event.token for event in result.tokens] if settings.return_tokens and not settings.stream else [],
        "id_slot": result.slot,
        "stop": True,
        "model": service.model.name,
        "tokens_predicted": len(result.tokens),
        "tokens_evaluated": len(prompt),
        "generation_settings": generation_settings(settings, result.index),
        "prompt": service.decode(prompt),
        "has_new_line": "\n" in result.text,
        "truncated": result.truncated,
        "stop_type": result.stop.value,
        "stopping_word": result.stop_string if result.stop is Stop.STRING else "",
        "tokens_cached": len(prompt) + max(len(result.tokens) - 1, 0),
        "timings": result.timings.as_json(),
    }
    if settings.sampling.n_probs and not settings.stream:
        final["completion_probabilities"] = probabilities_json(
            result.visible_tokens, service.shown, settings.sampling.post_sampling_probs
        )
    if not kept_fields:
        return final
    return {path: value for path in kept_fields if (value := _reach(final, path)) is not None}


def _reach(value: Any, path: str) -> Any:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
