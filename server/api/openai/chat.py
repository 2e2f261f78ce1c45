"""OpenAI's chat completions."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Final, NamedTuple

from fastapi import APIRouter, Request, Response

from manyslot.server.api.chat import chat_prompt, submit_chat
from manyslot.server.api.openai.conversation import last_reply, read_conversation, uses_functions
from manyslot.server.api.openai.reply import envelope, finish_reason, logprobs, usage, verbose_details, whole_reply
from manyslot.server.api.openai.scores import prompt_logprobs, read_prompt_logprobs, with_scoring
from manyslot.server.api.service import Service, service_of
from manyslot.server.chat.conversation import Message
from manyslot.server.chat.formats.base import ReplySyntax
from manyslot.server.chat.parser import Delta, Part, whole_message
from manyslot.server.generation.choice import Generation
from manyslot.server.generation.options import Options
from manyslot.server.generation.updates import NewText, Result
from manyslot.server.http.body import read_body
from manyslot.server.http.fields import Fields
from manyslot.server.http.responses import Json, json_list, json_reply
from manyslot.server.http.streams import DONE, event_stream, sse
from manyslot.slots.events import Token

DEFAULT_TOP_LOGPROBS: Final = 20

router = APIRouter()


class _Form(NamedTuple):
    """How a request wants its reply written."""

    echo: Message  # goes before what the model writes
    shows_thoughts: bool
    as_function_call: bool
    include_usage: bool
    prompt_alternatives: int | None  # of `prompt_logprobs`

    def finish_reason(self, result: Result, has_calls: bool) -> str:
        reason = finish_reason(result, has_calls)
        return "function_call" if reason == "tool_calls" and self.as_function_call else reason


@router.post("/apply-template")
async def apply_template(http: Request) -> Response:
    prompt = await chat_prompt(http, await read_body(http), read_conversation)
    return json_reply({"prompt": prompt.text})


@router.post("/v1/chat/completions/input_tokens")
@router.post("/chat/completions/input_tokens")
async def input_tokens(http: Request) -> Response:
    prompt = await chat_prompt(http, await read_body(http), read_conversation)
    return json_reply({"object": "response.input_tokens", "input_tokens": len(prompt.tokens)})


@router.post("/v1/chat/completions/render")
async def render_chat(http: Request) -> Response:
    """vllm-router asks for a request's tokens in order to find the replica with that prefix."""
    tokens = (await chat_prompt(http, await read_body(http), read_conversation)).tokens
    return await service_of(http).reply(len(tokens), lambda: {"token_ids": json_list(tokens)})


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat_completions(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    options = _with_logprobs(body, await service.read_options(body.without("prompt_logprobs")), service.vocabulary.size)
    form = await _read_form(service, body)
    generation = await submit_chat(http, body, read_conversation, with_scoring(options, form.prompt_alternatives))
    if options.stream:
        return await event_stream(generation, _chunks(service, options, generation, form))
    results = await generation.results()
    scores = partial(prompt_logprobs, service, results[0].prompt_scores, form.prompt_alternatives)
    return await whole_reply(service, "chat.completion", results, partial(_whole_choice, service, form), scores)


async def _read_form(service: Service, body: Fields) -> _Form:
    echoes = body.boolean("echo", False) and (body.raw("continue_final_message") or service.config.prefill_assistant)
    begun = await service.threads.run_if_long(body.size_bytes, lambda: last_reply(body)) if echoes else None
    return _Form(
        echo=begun or Message("assistant"),
        shows_thoughts=body.boolean("include_reasoning", not body.object("reasoning").boolean("exclude", False)),
        as_function_call=uses_functions(body),
        include_usage=body.object("stream_options").boolean("include_usage", False),
        prompt_alternatives=read_prompt_logprobs(body, service.vocabulary.size),
    )


def _with_logprobs(body: Fields, options: Options, vocabulary_size: int) -> Options:
    if not body.raw("logprobs"):
        if "top_logprobs" in body:
            raise body.error("top_logprobs", "needs 'logprobs' to be true.")
        return options
    if options.stream and body.raw("tools"):
        raise body.error("logprobs", "cannot be streamed together with tools. Turn 'stream' off.")
    count = body.integer("top_logprobs", options.sampling.n_probs or DEFAULT_TOP_LOGPROBS, 0)
    return replace(options, sampling=replace(options.sampling, n_probs=min(count, vocabulary_size)))


def _whole_choice(service: Service, form: _Form, result: Result) -> Json:
    parser = result.options.reply_syntax.parser()
    reply = whole_message(parser.read(result.text, last=True))
    message: Json = {"role": "assistant", "content": form.echo.content + reply.content}
    if (thoughts := form.echo.reasoning + reply.reasoning) and form.shows_thoughts:
        message["reasoning_content"] = thoughts
    if calls := [_call(call.id, call.name, call.arguments) for call in reply.tool_calls]:
        message |= {"function_call": calls[0]["function"]} if form.as_function_call else {"tool_calls": calls}
    choice = {"index": result.index, "finish_reason": form.finish_reason(result, parser.calls > 0), "message": message}
    if scores := logprobs(service, result.options, result.visible_tokens):
        choice["logprobs"] = scores
    return choice


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class _StreamedChoice:
    def __init__(self, form: _Form, syntax: ReplySyntax) -> None:
        self.parser = syntax.parser()
        self.unscored: list[Token] = []  # tokens whose probabilities wait for a chunk to travel in
        self._form = form
        self._begun = False
        self._call_index = -1

    def deltas(self, text: str, last: bool = False) -> list[Json]:
        read = self.parser.read(text, last=last)
        deltas: list[Json] = []
        if not self._begun:
            self._begun, echo = True, self._form.echo
            deltas.append({"role": "assistant", "content": None})
            read = [Delta(Part.REASONING, echo.reasoning), Delta(Part.CONTENT, echo.content), *read]
        for delta in read:
            if delta.text and (written := self._delta(delta)):
                deltas.append(written)
        return deltas

    def _delta(self, delta: Delta) -> Json:
        if delta.part is Part.CONTENT:
            return {"content": delta.text}
        if delta.part is Part.REASONING:
            return {"reasoning_content": delta.text} if self._form.shows_thoughts else {}
        if delta.part is Part.ARGUMENTS:
            call: Json = {"function": {"arguments": delta.text}}
        else:
            self._call_index += 1
            call = _call(delta.call_id, delta.text, "")
        if self._form.as_function_call:
            return {"function_call": call["function"]} if self._call_index == 0 else {}
        return {"tool_calls": [{"index": self._call_index, **call}]}


async def _chunks(service: Service, options: Options, generation: Generation, form: _Form) -> AsyncIterator[bytes]:
    shared = envelope(service, "chat.completion.chunk")
    choices = [_StreamedChoice(form, choice.options.reply_syntax) for choice in generation.choices]
    results: list[Result] = []
    unsent_scores = generation.choices[0].prompt_scores
    async for update in generation.after_scores():
        choice, reason = choices[update.index], None
        extras: Json = {}
        if isinstance(update, NewText):
            deltas = choice.deltas(update.text)
            if options.sampling.n_probs is not None:
                choice.unscored += update.tokens
        elif isinstance(update, Result):
            results.append(update)
            deltas = [*choice.deltas("", last=True), {}]
            reason = form.finish_reason(update, choice.parser.calls > 0)
            extras = await verbose_details(service, update)
            if not form.include_usage:
                extras["timings"] = update.timings.as_json()
        else:
            deltas = choice.deltas("") or [{}]
            extras["prompt_progress"] = update.as_json()
        if not deltas:
            continue
        if options.timings_per_token and not isinstance(update, Result):
            extras["timings"] = generation.timings_at(update).as_json()
        if unsent_scores and not unsent_scores.missing_tokens:
            write = partial(prompt_logprobs, service, unsent_scores, form.prompt_alternatives)
            extras |= await service.threads.run_if_long(unsent_scores.entries, write)
            unsent_scores = None
        for delta in deltas[:-1]:
            yield sse({"choices": [{"index": update.index, "delta": delta, "finish_reason": None}], **shared})
        last: Json = {"index": update.index, "delta": deltas[-1], "finish_reason": reason}
        if choice.unscored:
            last["logprobs"], choice.unscored = logprobs(service, options, choice.unscored), []
        yield sse({"choices": [last], **shared, **extras})
    if form.include_usage:
        yield sse({"choices": [], **shared, "usage": usage(results), "timings": results[-1].timings.as_json()})
    yield DONE
