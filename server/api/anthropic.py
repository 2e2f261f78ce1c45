"""Anthropic's messages."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Final

from fastapi import APIRouter, Request, Response

from manyslot.server.api.anthropic_conversation import read_conversation, with_extra_params
from manyslot.server.api.chat import chat_prompt, submit_chat
from manyslot.server.api.openai.reply import reply_id
from manyslot.server.api.options import read_cache_salt
from manyslot.server.api.service import Service, service_of
from manyslot.server.chat.conversation import Conversation, ToolCall
from manyslot.server.chat.parser import Delta, Part, ReplyParser
from manyslot.server.errors import CONTEXT_EXCEEDED, ApiError
from manyslot.server.generation.choice import Generation
from manyslot.server.generation.options import Options
from manyslot.server.generation.updates import NewText, Result, Stop
from manyslot.server.http.body import read_body
from manyslot.server.http.fields import Fields
from manyslot.server.http.responses import Json, json_reply, llamacpp_error, use_error_format
from manyslot.server.http.streams import event_stream, sse

DEFAULT_MAX_TOKENS: Final = 4096
_DELTAS: Final = {
    Part.REASONING: ("thinking_delta", "thinking"),
    Part.CONTENT: ("text_delta", "text"),
    Part.ARGUMENTS: ("input_json_delta", "partial_json"),
}

router = APIRouter()


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: Request) -> Response:
    use_error_format(http.scope, anthropic_error)
    prompt = await chat_prompt(http, await read_body(http), _conversation_reader(service_of(http)))
    return json_reply({"input_tokens": len(prompt.tokens)})


@router.post("/v1/messages")
async def messages(http: Request) -> Response:
    use_error_format(http.scope, anthropic_error)
    service, body = service_of(http), await read_body(http)
    options = await _read_options(body, service)
    generation = await submit_chat(http, body, _conversation_reader(service), options)
    parser = generation.choices[0].options.reply_syntax.parser()
    if options.stream:
        return await event_stream(generation, _events(service, generation, parser), _error_event)
    (result,) = await generation.results()
    blocks = await service.threads.run_if_long(
        len(result.tokens), lambda: _whole_blocks(parser.read(result.text, last=True))
    )
    return json_reply(_message(service, generation, blocks, len(result.tokens)) | _ending(result, parser.calls))


def anthropic_error(error: ApiError) -> tuple[int, Json]:
    status, content = llamacpp_error(error)
    if error.kind == CONTEXT_EXCEEDED:  # Claude Code and LangChain know it by Anthropic's own words
        sizes = f"{error.details['n_prompt_tokens']} tokens > {error.details['n_ctx'] - 1} maximum"
        content["error"]["message"] = f"prompt is too long: {sizes}. {error.message}"
    return status, {"type": "error", **content}


def _error_event(error: ApiError) -> bytes:
    return sse(anthropic_error(error)[1]["error"], "error")


def _conversation_reader(service: Service) -> Callable[[Fields], Conversation]:
    return partial(read_conversation, rejected_efforts=service.chat.template.caps["reasoning_effort_rejected"])


async def _read_options(body: Fields, service: Service) -> Options:
    options = await service.read_options(Fields({"max_tokens": DEFAULT_MAX_TOKENS, **with_extra_params(body).values}))
    if options.completions != 1:
        raise body.error("n", "a message is one completion. Send the request again for another.")
    return replace(options, cache_salt=read_cache_salt(body, body.object("extra_params")))


def _message(service: Service, generation: Generation, blocks: list[Json], output_tokens: int) -> Json:
    choice = generation.choices[0]
    usage = {
        "input_tokens": choice.prompt_tokens - choice.cached_tokens,
        "cache_read_input_tokens": choice.cached_tokens,
        "output_tokens": output_tokens,
    }
    head = {"id": reply_id(), "type": "message", "role": "assistant", "model": service.model.name}
    return {**head, "content": blocks, "stop_reason": None, "stop_sequence": None, "usage": usage}


def _ending(result: Result, calls: int) -> Json:
    reason = "max_tokens" if result.stop is Stop.LIMIT else "tool_use" if calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": result.stop_string or None}


def _empty_block(first: Delta) -> Json:
    if first.part is Part.CALL:
        return {"type": "tool_use", "id": first.call_id, "name": first.text, "input": {}}
    if first.part is Part.REASONING:
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _whole_blocks(deltas: Iterable[Delta]) -> list[Json]:
    """In the order in which they were written, as a stream has them. One read joins neighbours of the same part."""
    blocks: list[Json] = []
    for delta in deltas:
        if delta.part is Part.ARGUMENTS:
            arguments = ToolCall("", "", delta.text).parsed_arguments()
            blocks[-1]["input"] = arguments if isinstance(arguments, dict) else {}
        else:
            text = {} if delta.part is Part.CALL else {_DELTAS[delta.part][1]: delta.text}
            blocks.append(_empty_block(delta) | text)
    return blocks


def _event(kind: str, **content: Any) -> bytes:
    return sse({"type": kind, **content}, kind)


class _Blocks:
    """Numbers the content blocks of a stream. Each stops before the next one starts."""

    def __init__(self) -> None:
        self._index = -1
        self._open: Part | None = None

    def add(self, delta: Delta) -> Iterator[bytes]:
        if delta.part is not self._open:
            yield from self.close()
            self._index += 1
            self._open = Part.ARGUMENTS if delta.part is Part.CALL else delta.part
            yield _event("content_block_start", index=self._index, content_block=_empty_block(delta))
        if delta.part is not Part.CALL:
            kind, key = _DELTAS[delta.part]
            yield _event("content_block_delta", index=self._index, delta={"type": kind, key: delta.text})

    def close(self) -> Iterator[bytes]:
        if self._open is Part.REASONING:
            yield _event("content_block_delta", index=self._index, delta={"type": "signature_delta", "signature": ""})
        if self._open is not None:
            yield _event("content_block_stop", index=self._index)


async def _events(service: Service, generation: Generation, parser: ReplyParser) -> AsyncIterator[bytes]:
    blocks, begun = _Blocks(), False
    async for update in generation:
        if not isinstance(update, NewText | Result):
            continue
        if not begun:
            begun = True
            yield _event("message_start", message=_message(service, generation, [], 0))
        for delta in parser.read(update.text) if isinstance(update, NewText) else parser.read("", last=True):
            for event in blocks.add(delta):
                yield event
        if isinstance(update, Result):
            for event in blocks.close():
                yield event
            yield _event(
                "message_delta", delta=_ending(update, parser.calls), usage={"output_tokens": len(update.tokens)}
            )
    yield _event("message_stop")
