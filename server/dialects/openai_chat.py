"""OpenAI's chat completions."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Final

from fastapi import APIRouter, Request, Response

from manyslot.server.chat.conventions import ReplyShape
from manyslot.server.chat.jobs import chat_job, chat_prompt
from manyslot.server.chat.reply import Delta, Part, ReplyReader, read_whole
from manyslot.server.dialects.openai_conversation import read_conversation
from manyslot.server.dialects.openai_reply import envelope, finish_reason, logprobs, usage, whole_reply
from manyslot.server.fields import Fields
from manyslot.server.generation import Generation
from manyslot.server.intake import read_body
from manyslot.server.replies import Json, json_reply
from manyslot.server.service import Service, service_of
from manyslot.server.settings import Settings
from manyslot.server.streams import DONE, event_stream, sse
from manyslot.server.updates import Piece, Result
from manyslot.slots.events import Token

DEFAULT_TOP_LOGPROBS: Final = 20

router = APIRouter()


@router.post("/apply-template")
async def apply_template(http: Request) -> Response:
    prompt = await chat_prompt(http, await read_body(http), read_conversation)
    return json_reply({"prompt": prompt.text})


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat_completions(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    settings = _with_logprobs(body, await service.read_settings(body), service.vocabulary.size)
    include_usage = body.object("stream_options").boolean("include_usage", False)
    prompt = await chat_prompt(http, body, read_conversation)
    generation = await service.submit(http, [chat_job(prompt, settings)])
    if settings.stream:
        return await event_stream(generation, _chunks(service, settings, generation, prompt.shape, include_usage))
    choice = partial(_whole_choice, service, prompt.shape)
    return await whole_reply(service, "chat.completion", await generation.results(), choice)


def _with_logprobs(body: Fields, settings: Settings, vocabulary_size: int) -> Settings:
    if not body.raw("logprobs"):
        if "top_logprobs" in body:
            raise body.error("top_logprobs", "needs 'logprobs' to be true.")
        return settings
    if settings.stream and body.raw("tools"):
        raise body.error("logprobs", "cannot be streamed together with tools. Turn 'stream' off.")
    count = body.integer("top_logprobs", settings.sampling.n_probs or DEFAULT_TOP_LOGPROBS, 0)
    return replace(settings, sampling=replace(settings.sampling, n_probs=min(count, vocabulary_size)))


def _whole_choice(service: Service, shape: ReplyShape, result: Result) -> Json:
    reply = read_whole(shape, result.text)
    message: Json = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in reply.tool_calls]
    choice = {"index": result.index, "finish_reason": finish_reason(result, bool(reply.tool_calls)), "message": message}
    if scores := logprobs(service, result.job.settings, result.visible_tokens):
        choice["logprobs"] = scores
    return choice


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class _StreamedChoice:
    def __init__(self, shape: ReplyShape) -> None:
        self.reader = ReplyReader(shape)
        self.unscored: list[Token] = []  # tokens whose probabilities wait for a chunk to travel in
        self._begun = False
        self._call_index = -1

    def deltas(self, text: str, last: bool = False) -> list[Json]:
        deltas = [self._delta(delta) for delta in self.reader.read(text, last=last)]
        if not self._begun:
            self._begun = True
            deltas.insert(0, {"role": "assistant", "content": None})
        return deltas

    def _delta(self, delta: Delta) -> Json:
        if delta.part is Part.CONTENT:
            return {"content": delta.text}
        if delta.part is Part.REASONING:
            return {"reasoning_content": delta.text}
        if delta.part is Part.ARGUMENTS:
            return {"tool_calls": [{"index": self._call_index, "function": {"arguments": delta.text}}]}
        self._call_index += 1
        return {"tool_calls": [{"index": self._call_index, **_call(delta.call_id, delta.text, "")}]}


async def _chunks(
    service: Service, settings: Settings, generation: Generation, shape: ReplyShape, include_usage: bool
) -> AsyncIterator[bytes]:
    shared = envelope(service, "chat.completion.chunk")
    choices = [_StreamedChoice(shape) for _ in generation.choices]
    results: list[Result] = []
    async for update in generation:
        choice, reason = choices[update.index], None
        extras: Json = {}
        if isinstance(update, Piece):
            deltas = choice.deltas(update.text)
            if settings.sampling.n_probs is not None:
                choice.unscored += update.tokens
        elif isinstance(update, Result):
            results.append(update)
            deltas = [*choice.deltas("", last=True), {}]
            reason = finish_reason(update, choice.reader.calls > 0)
            if not include_usage:
                extras["timings"] = update.timings.as_json()
        else:
            deltas = choice.deltas("") or [{}]
            extras["prompt_progress"] = update.as_json()
        if not deltas:
            continue
        if settings.timings_per_token and not isinstance(update, Result):
            extras["timings"] = generation.timings_at(update).as_json()
        for delta in deltas[:-1]:
            yield sse({"choices": [{"index": update.index, "delta": delta, "finish_reason": None}], **shared})
        last: Json = {"index": update.index, "delta": deltas[-1], "finish_reason": reason}
        if choice.unscored:
            last["logprobs"], choice.unscored = logprobs(service, settings, choice.unscored), []
        yield sse({"choices": [last], **shared, **extras})
    if include_usage:
        yield sse({"choices": [], **shared, "usage": usage(results), "timings": results[-1].timings.as_json()})
    yield DONE
