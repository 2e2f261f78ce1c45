"""OpenAI's text completions and embeddings."""

import base64
from array import array
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from manyslot.server.api.embeddings import embed, rows_of
from manyslot.server.api.infill import NO_INFILL_TOKENS, around_gap, can_infill
from manyslot.server.api.openai.reply import envelope, finish_reason, usage, verbose_details, whole_reply
from manyslot.server.api.openai.scores import TextLogprobs, prompt_logprobs, read_prompt_logprobs, with_scoring
from manyslot.server.api.prompts import read_prompts
from manyslot.server.api.service import Service, service_of
from manyslot.server.generation.choice import Generation
from manyslot.server.generation.options import Options, Prompt
from manyslot.server.generation.scores import PromptScores
from manyslot.server.generation.updates import NewText, PromptProgress, Result
from manyslot.server.http.body import read_body
from manyslot.server.http.fields import Fields
from manyslot.server.http.responses import Json, json_list
from manyslot.server.http.streams import DONE, event_stream, sse
from manyslot.slots.events import Token

router = APIRouter()


class _Form(NamedTuple):
    """What a request wants beside its answers."""

    echoes: list[str] | None  # for each prompt, the text that goes before its answers
    prompt_alternatives: int | None  # of `prompt_logprobs`
    include_usage: bool


@router.post("/v1/completions")
async def completions(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    options = await service.read_options(body.without("suffix", "prompt_logprobs"))
    prompt_alternatives = read_prompt_logprobs(body, service.vocabulary.size)
    options = _with_logprobs(body, options, prompt_alternatives)
    echoed = body.raw("prompt") if body.boolean("echo", False) else None
    prompts = await (
        _with_suffix(body, service) if body.string("suffix", "") else read_prompts(body, "prompt", service)
    )
    echoes = None if echoed is None else await _echoes(service, body, echoed, prompts)
    form = _Form(echoes, prompt_alternatives, body.object("stream_options").boolean("include_usage", False))
    generation = await service.submit(http, [Prompt(tokens, options) for tokens in prompts])
    if options.stream:
        return await event_stream(generation, _chunks(service, options, generation, form))
    results = await generation.results()
    return await whole_reply(service, "text_completion", results, partial(_whole_choice, service, form))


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


def _with_logprobs(body: Fields, options: Options, prompt_alternatives: int | None) -> Options:
    sampling = options.sampling
    if "n_probs" not in body and (given := body.raw("logprobs")) is not False and given in (0, 1):
        sampling = replace(sampling, n_probs=int(given))  # 0 asks for each token's own, and true is 1
    echoed_alternatives = sampling.n_probs if body.boolean("echo", False) else None
    if echoed_alternatives is not None and sampling.post_sampling_probs:
        raise body.error("post_sampling_probs", "cannot be combined with 'echo': a prompt is not sampled. Drop one.")
    if sampling is not options.sampling:
        options = replace(options, sampling=sampling)
    return with_scoring(options, echoed_alternatives, prompt_alternatives)


async def _echoes(service: Service, body: Fields, sent: object, prompts: Sequence[Sequence[int]]) -> list[str]:
    texts = [sent] if isinstance(sent, str) else sent
    if (
        isinstance(texts, list)
        and all(isinstance(text, str) for text in texts)
        and "truncate_prompt_tokens" not in body
    ):
        return texts
    return await service.threads.run_if_long(
        sum(map(len, prompts)), lambda: list(map(service.spelled_out.text, prompts))
    )


class _Answer:
    """Writes one choice: its opening, which is about the prompt, and then its own text."""

    def __init__(self, service: Service, form: _Form, options: Options, index: int) -> None:
        self._service, self._form, self._index = service, form, index
        self._echo = form.echoes[index // options.completions] if form.echoes else ""
        self.logprobs = TextLogprobs(service, options, self._echo)

    def opening(self, scores: PromptScores | None, text: str = "", tokens: Sequence[Token] = ()) -> Json:
        listed = self.logprobs.write(tokens, scores if self._form.echoes else None)
        beside = prompt_logprobs(self._service, scores, self._form.prompt_alternatives)
        return _choice(self._index, self._echo + text, listed) | beside


def _whole_choice(service: Service, form: _Form, result: Result) -> Json:
    answer = _Answer(service, form, result.options, result.index)
    choice = answer.opening(result.prompt_scores, result.text, result.visible_tokens)
    return choice | {"finish_reason": finish_reason(result)}


def _choice(index: int, text: str, scores: Json | None = None, reason: str | None = None) -> Json:
    return {"text": text, "index": index, "logprobs": scores, "finish_reason": reason}


async def _chunks(service: Service, options: Options, generation: Generation, form: _Form) -> AsyncIterator[bytes]:
    shared = envelope(service, "text_completion")
    results: list[Result] = []
    answers = [_Answer(service, form, options, choice.index) for choice in generation.choices]
    unopened = set(range(len(answers)) if form.echoes or options.scoring else ())
    async for update in generation.after_scores():
        answer = answers[update.index]
        if update.index in unopened and not isinstance(update, PromptProgress):
            unopened.remove(update.index)
            scores = generation.choices[update.index].prompt_scores
            opening = await service.threads.run_if_long(
                scores.entries if scores else 0, partial(answer.opening, scores)
            )
            yield sse({"choices": [opening], **shared})
        if isinstance(update, NewText):
            chunk = {"choices": [_choice(update.index, update.text, answer.logprobs.write(update.tokens))], **shared}
        elif isinstance(update, Result):
            results.append(update)
            choice = _choice(update.index, "", None, finish_reason(update))
            chunk = {"choices": [choice], **shared, **await verbose_details(service, update)}
            if not form.include_usage:
                chunk |= {"usage": usage(results), "timings": update.timings.as_json()}
        else:
            chunk = {"choices": [_choice(update.index, "")], **shared, "prompt_progress": update.as_json()}
        if options.timings_per_token and not isinstance(update, Result):
            chunk["timings"] = generation.timings_at(update).as_json()
        yield sse(chunk)
    if form.include_usage:
        yield sse({"choices": [], **shared, "usage": usage(results), "timings": results[-1].timings.as_json()})
    yield DONE


@router.post("/v1/embeddings")
async def embeddings(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    encoding = body.string("encoding_format", "float")
    if encoding not in ("float", "base64"):
        raise body.error("encoding_format", f"must be 'float' or 'base64', but is '{encoding}'.")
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
