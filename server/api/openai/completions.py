"""OpenAI's text completions and embeddings."""

import base64
from array import array
from collections.abc import AsyncIterator, Sequence
from functools import partial

from fastapi import APIRouter, Request, Response

from manyslot.server.api.embeddings import embed, rows_of
from manyslot.server.api.infill import NO_INFILL_TOKENS, around_gap, can_infill
from manyslot.server.api.openai.reply import envelope, finish_reason, logprobs, usage, verbose_details, whole_reply
from manyslot.server.api.prompts import read_prompts
from manyslot.server.api.service import Service, service_of
from manyslot.server.generation.choice import Generation
from manyslot.server.generation.options import Options, Prompt
from manyslot.server.generation.updates import NewText, Result
from manyslot.server.http.body import read_body
from manyslot.server.http.fields import Fields
from manyslot.server.http.responses import Json, json_list
from manyslot.server.http.streams import DONE, event_stream, sse

router = APIRouter()


@router.post("/v1/completions")
async def completions(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    options = await service.read_options(body.without("suffix"))
    echoed = _echoed_prompt(body, options)
    prompts = await (
        _with_suffix(body, service) if body.string("suffix", "") else read_prompts(body, "prompt", service)
    )
    include_usage = body.object("stream_options").boolean("include_usage", False)
    echoes = await _echoes(service, echoed, prompts)
    generation = await service.submit(http, [Prompt(tokens, options) for tokens in prompts])
    if options.stream:
        return await event_stream(generation, _chunks(service, options, generation, echoes, include_usage))
    results = await generation.results()
    return await whole_reply(service, "text_completion", results, partial(_whole_choice, service, echoes))


@router.post("/v1/completions/render")
async def render_completions(http: Request) -> Response:
    service = service_of(http)
    prompts = await read_prompts(await read_body(http), "prompt", service)
    return await service.reply(sum(map(len, prompts)), lambda: [{"token_ids": json_list(tokens)} for tokens in prompts])


async def _with_suffix(body: Fields, service: Service) -> "list[array[int]]":
    if not can_infill(service):
        raise body.error("suffix", NO_INFILL_TOKENS)
    if body.boolean("echo", False):
        raise body.error("suffix", "cannot be combined with 'echo'. Drop one.")
    body.values = {**body.values, "add_special_tokens": False}
    prefixes = await read_prompts(body, "prompt", service)
    if len(prefixes) > 1:
        raise body.error("suffix", "goes with one prompt. Send a request for each.")
    suffix = await service.encode(body.string("suffix", ""), add_special=False, parse_special=False)
    return [await service.threads.run_if_long(body.size_bytes, lambda: around_gap(prefixes[0], suffix, service))]


def _echoed_prompt(body: Fields, options: Options) -> object:
    if not body.boolean("echo", False):
        return None
    if options.sampling.n_probs or type(body.raw("logprobs")) is int:
        raise body.error("echo", "cannot be combined with 'logprobs': a prompt's tokens are not scored.")
    return body.raw("prompt")


async def _echoes(service: Service, sent: object, prompts: Sequence[Sequence[int]]) -> list[str]:
    """For each prompt, the text that goes before its answers."""
    if sent is None:
        return [""] * len(prompts)
    texts = [sent] if isinstance(sent, str) else sent
    if isinstance(texts, list) and all(isinstance(text, str) for text in texts):
        return texts
    return await service.threads.run_if_long(
        sum(map(len, prompts)), lambda: list(map(service.spelled_out.text, prompts))
    )


def _whole_choice(service: Service, echoes: list[str], result: Result) -> Json:
    options = result.options
    text = echoes[result.index // options.completions] + result.text
    return _choice(result.index, text, logprobs(service, options, result.visible_tokens), finish_reason(result))


def _choice(index: int, text: str, scores: Json | None = None, reason: str | None = None) -> Json:
    return {"text": text, "index": index, "logprobs": scores, "finish_reason": reason}


async def _chunks(
    service: Service, options: Options, generation: Generation, echoes: list[str], include_usage: bool
) -> AsyncIterator[bytes]:
    shared = envelope(service, "text_completion")
    results: list[Result] = []
    for index in range(len(generation.choices)):
        if echo := echoes[index // options.completions]:
            yield sse({"choices": [_choice(index, echo)], **shared})
    async for update in generation:
        if isinstance(update, NewText):
            choice = _choice(update.index, update.text, logprobs(service, options, update.tokens))
            chunk = {"choices": [choice], **shared}
        elif isinstance(update, Result):
            results.append(update)
            choice = _choice(update.index, "", None, finish_reason(update))
            chunk = {"choices": [choice], **shared, **await verbose_details(service, update)}
            if not include_usage:
                chunk |= {"usage": usage(results), "timings": update.timings.as_json()}
        else:
            chunk = {"choices": [_choice(update.index, "")], **shared, "prompt_progress": update.as_json()}
        if options.timings_per_token and not isinstance(update, Result):
            chunk["timings"] = generation.timings_at(update).as_json()
        yield sse(chunk)
    if include_usage:
        yield sse({"choices": [], **shared, "usage": usage(results), "timings": results[-1].timings.as_json()})
    yield DONE


@router.post("/v1/embeddings")
async def embeddings(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    encoding = body.string("encoding_format", "float")
    if encoding not in ("float", "base64"):
        raise body.error("encoding_format", f"must be 'float' or 'base64', but is '{encoding}'.")
    if body.integer("dimensions", None) not in (None, service.model.embedding_width):
        raise body.error("dimensions", f"this model's vectors have {service.model.embedding_width}. Leave it out.")
    model_name = body.string("model", service.model.name)
    results = await embed(http, body, needs_pooling=True)
    tokens = sum(len(result.prompt) for result in results)
    vectors = ({"object": "embedding", "index": result.index, **_vector(result, encoding)} for result in results)
    return await service.reply(
        len(results) * service.model.embedding_width,
        lambda: {
            "object": "list",
            "model": model_name,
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
