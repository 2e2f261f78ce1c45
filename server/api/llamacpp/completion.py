"""POST /completion, and /infill, which differs only in its prompt."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from manyslot.server.api.infill import NO_INFILL_TOKENS, can_infill, infill_prompt
from manyslot.server.api.llamacpp.reply import final_object, final_size, probabilities_json
from manyslot.server.api.prompts import read_prompts, truncated
from manyslot.server.api.service import Service, service_of
from manyslot.server.errors import ApiError
from manyslot.server.generation.choice import Generation
from manyslot.server.generation.options import Options, Prompt
from manyslot.server.generation.updates import NewText, PromptProgress, Result
from manyslot.server.http.body import read_body
from manyslot.server.http.fields import Fields, bounded_strings
from manyslot.server.http.streams import event_stream, sse

router = APIRouter()


@router.post("/completion")
@router.post("/completions")
async def completion(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    options = await service.read_options(body)
    return await _complete(http, body, options, await read_prompts(body, "prompt", service))


@router.post("/infill")
async def infill(http: Request) -> Response:
    service = service_of(http)
    if not can_infill(service):
        raise ApiError(501, f"This route is not supported: {NO_INFILL_TOKENS}")
    body = await read_body(http)
    options = await service.read_options(body)
    prompt = await service.threads.run_if_long(
        body.size_bytes, lambda: infill_prompt(body, options.max_new_tokens, service)
    )
    return await _complete(http, body, options, [truncated(prompt, body, service.context_tokens)])


async def _complete(http: Request, body: Fields, options: Options, prompts: Sequence[Sequence[int]]) -> Response:
    service, kept_fields = service_of(http), bounded_strings(body, "response_fields")
    kept_fields = kept_fields or body.strings("response_fields", ())[:1]  # llama.vim names "" to get nothing
    generation = await service.submit(http, [Prompt(tokens, options) for tokens in prompts])
    if options.stream:
        return await event_stream(generation, _events(generation, options, kept_fields, service))
    results = await generation.results()

    def finals() -> Any:
        each = [final_object(service, result, kept_fields) for result in results]
        return each if len(each) > 1 else each[0]

    return await service.reply(sum(map(final_size, results)), finals)


async def _events(
    generation: Generation, options: Options, kept_fields: Sequence[str], service: Service
) -> AsyncIterator[bytes]:
    sampling, choices = options.sampling, generation.choices
    async for update in generation:
        choice = choices[update.index]
        if isinstance(update, NewText):
            ids = [event.token for event in update.tokens]
            event = _partial(update.index, update.text, ids, update.predicted_tokens, choice.prompt_tokens)
            if sampling.n_probs:
                scores = probabilities_json(update.tokens, service.shown, sampling.post_sampling_probs)
                event["completion_probabilities"] = scores
        elif isinstance(update, PromptProgress):
            event = _partial(update.index, "", [], 0, choice.prompt_tokens) | {"prompt_progress": update.as_json()}
        else:
            event = await service.threads.run_if_long(
                len(sampling.logit_bias), partial(final_object, service, update, kept_fields)
            )
        if options.timings_per_token and not isinstance(update, Result):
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
