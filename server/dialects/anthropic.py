"""Anthropic's messages."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Any, Final

from fastapi import APIRouter, Request, Response

from manyslot.server.chat.conventions import ReplyShape
from manyslot.server.chat.jobs import chat_job, chat_prompt
from manyslot.server.chat.reply import Delta, Part, ReplyReader, read_whole
from manyslot.server.chat.template import parsed_arguments
from manyslot.server.dialects.anthropic_conversation import read_conversation
from manyslot.server.dialects.openai_reply import reply_id
from manyslot.server.errors import ApiError, llamacpp_shape, use_error_shape
from manyslot.server.fields import Fields
from manyslot.server.generation import Generation
from manyslot.server.intake import read_body
from manyslot.server.replies import Json, json_reply
from manyslot.server.service import Service, service_of
from manyslot.server.settings import Settings, read_cache_salt
from manyslot.server.streams import event_stream, sse
from manyslot.server.updates import Piece, Result, Stop

DEFAULT_MAX_TOKENS: Final = 4096
_DELTAS: Final = {
    Part.REASONING: ("thinking_delta", "thinking"),
    Part.CONTENT: ("text_delta", "text"),
    Part.ARGUMENTS: ("input_json_delta", "partial_json"),
}

router = APIRouter()


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: Request) -> Response:
    use_error_shape(http.scope, anthropic_shape)
    prompt = await chat_prompt(http, await read_body(http), read_conversation)
    return json_reply({"input_tokens": len(prompt.tokens)})


@router.post("/v1/messages")
async def messages(http: Request) -> Response:
    use_error_shape(http.scope, anthropic_shape)
    service, body = service_of(http), await read_body(http)
    settings = await _read_settings(body, service)
    prompt = await chat_prompt(http, body, read_conversation)
    generation = await service.submit(http, [chat_job(prompt, settings)])
    if settings.stream:
        return await event_stream(generation, _events(service, generation, prompt.shape), _error_event)
    (result,) = await generation.results()
    reply = await service.off_loop(len(result.tokens), lambda: read_whole(prompt.shape, result.text))
    blocks: list[Json] = [{"type": "thinking", "thinking": reply.reasoning, "signature": ""}] if reply.reasoning else []
    if reply.content:
        blocks.append({"type": "text", "text": reply.content})
    for call in reply.tool_calls:
        arguments = parsed_arguments(call)
        blocks.append(_tool_use(call.id, call.name, arguments if isinstance(arguments, dict) else {}))
    return json_reply(
        _message(service, generation, blocks, len(result.tokens)) | _ending(result, len(reply.tool_calls))
    )


def anthropic_shape(error: ApiError) -> tuple[int, Json]:
    status, content = llamacpp_shape(error)
    return status, {"type": "error", **content}


def _error_event(error: ApiError) -> bytes:
    return sse(llamacpp_shape(error)[1]["error"], "error")


async def _read_settings(body: Fields, service: Service) -> Settings:
    own = {name: body.raw(name) for name in ("max_tokens", "temperature", "top_p", "top_k", "stream") if name in body}
    if stop := body.strings("stop_sequences", None):
        own["stop"] = list(stop)
    fields = Fields({"max_tokens": DEFAULT_MAX_TOKENS, **body.object("extra_params").values, **own})
    settings = await service.read_settings(fields)
    if settings.completions != 1:
        raise body.error("extra_params", "a message is one completion. Send the request again for another.")
    return replace(settings, cache_salt=read_cache_salt(body, body.object("extra_params")))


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


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _event(kind: str, **content: Any) -> bytes:
    return sse({"type": kind, **content}, kind)


class _Blocks:
    """Numbers the content blocks of a stream as they begin."""

    def __init__(self) -> None:
        self._count = 0
        self._indices: dict[Part, int] = {}

    def add(self, delta: Delta) -> Iterator[bytes]:
        if delta.part is Part.CALL:
            yield self._start(Part.ARGUMENTS, _tool_use(delta.call_id, delta.text, {}))
            return
        kind, key = _DELTAS[delta.part]
        if delta.part not in self._indices:
            yield self._start(delta.part, {"type": key, key: ""})
        yield _event("content_block_delta", index=self._indices[delta.part], delta={"type": kind, key: delta.text})

    def _start(self, part: Part, block: Json) -> bytes:
        self._indices[part] = self._count
        self._count += 1
        return _event("content_block_start", index=self._indices[part], content_block=block)

    def close(self) -> Iterator[bytes]:
        if (index := self._indices.get(Part.REASONING)) is not None:
            yield _event("content_block_delta", index=index, delta={"type": "signature_delta", "signature": ""})
        for index in range(self._count):
            yield _event("content_block_stop", index=index)


async def _events(service: Service, generation: Generation, shape: ReplyShape) -> AsyncIterator[bytes]:
    reader, blocks, begun = ReplyReader(shape), _Blocks(), False
    async for update in generation:
        if not isinstance(update, Piece | Result):
            continue
        if not begun:
            begun = True
            yield _event("message_start", message=_message(service, generation, [], 0))
        for delta in reader.read(update.text) if isinstance(update, Piece) else reader.read("", last=True):
            for event in blocks.add(delta):
                yield event
        if isinstance(update, Result):
            for event in blocks.close():
                yield event
            yield _event(
                "message_delta", delta=_ending(update, reader.calls), usage={"output_tokens": len(update.tokens)}
            )
    yield _event("message_stop")
