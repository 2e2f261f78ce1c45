"""The routes of the Responses API, and the response object around the output."""

import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Final

import orjson
from fastapi import APIRouter, Request, Response

from manyslot.server.api.chat import chat_prompt, submit_chat
from manyslot.server.api.openai.responses.conversation import read_conversation, read_items
from manyslot.server.api.openai.responses.output import Output
from manyslot.server.api.openai.responses.tools import Toolbox, is_served, read_toolbox
from manyslot.server.api.service import Service, service_of
from manyslot.server.chat.conversation import Conversation
from manyslot.server.chat.parser import random_id
from manyslot.server.errors import CONTEXT_EXCEEDED, ApiError
from manyslot.server.generation.choice import Generation
from manyslot.server.generation.options import Options
from manyslot.server.generation.updates import NewText, Result, Stop
from manyslot.server.http.body import read_body
from manyslot.server.http.fields import Fields
from manyslot.server.http.responses import Json, json_reply, llamacpp_error, use_error_format
from manyslot.server.http.streams import event_stream, sse

_TOO_LONG: Final = "context_length_exceeded"
_REPEATED: Final[Json] = {  # the request's fields that a response repeats, with their defaults
    **dict.fromkeys(
        ("instructions", "max_output_tokens", "prompt_cache_key", "reasoning", "safety_identifier", "user")
    ),
    **{"metadata": {}, "parallel_tool_calls": True, "text": {"format": {"type": "text"}}, "tool_choice": "auto"},
}
_FIXED: Final = {"background": False, "previous_response_id": None, "store": False, "truncation": "disabled"}

router = APIRouter()


@router.post("/v1/responses/input_tokens")
@router.post("/responses/input_tokens")
async def input_tokens(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    toolbox = await service.threads.run_if_long(body.size_bytes, lambda: read_toolbox(body, read_items(body)))
    prompt = await chat_prompt(http, body, _conversation_reader(service, toolbox))
    return json_reply({"object": "response.input_tokens", "input_tokens": len(prompt.tokens)})


@router.post("/v1/responses")
@router.post("/responses")
async def responses(http: Request) -> Response:
    use_error_format(http.scope, _responses_error)
    service, body = service_of(http), await read_body(http)
    included = body.strings("include", ())
    options = await _read_options(body, service, "message.output_text.logprobs" in included)
    toolbox = await service.threads.run_if_long(body.size_bytes, lambda: read_toolbox(body, read_items(body)))
    response = await service.threads.run_if_long(body.size_bytes, lambda: _Response(service, body, options))
    # A whole reply is read token by token too: that tells which tokens are thoughts, and which are the message's.
    generation = await submit_chat(http, body, _conversation_reader(service, toolbox), replace(options, stream=True))
    output = Output(generation.choices[0].options, toolbox, service.shown, "reasoning.encrypted_content" in included)
    events = response.events(generation, output)
    if options.stream:
        return await event_stream(generation, response.written(events), response.failure, response.ping)
    async for _ in events:
        pass
    return json_reply(response.fields)


def _responses_error(error: ApiError) -> tuple[int, Json]:
    status, content = llamacpp_error(error)
    if error.kind == CONTEXT_EXCEEDED:
        content["error"]["code"] = _TOO_LONG
    return status, content


def _conversation_reader(service: Service, toolbox: Toolbox) -> Callable[[Fields], Conversation]:
    rejected = service.chat.template.caps["reasoning_effort_rejected"]
    return partial(read_conversation, toolbox=toolbox, rejected_efforts=rejected)


async def _read_options(body: Fields, service: Service, wants_logprobs: bool) -> Options:
    options = await service.read_options(body)
    if options.completions != 1:
        raise body.error("n", "a response is one completion. Send the request again for another.")
    alternatives = min(body.integer("top_logprobs", 0, 0), service.vocabulary.size)
    return replace(
        options,
        max_new_tokens=body.integer("max_output_tokens", options.max_new_tokens, 0),
        sampling=replace(options.sampling, n_probs=alternatives if wants_logprobs or alternatives else None),
    )


class _Response:
    """`fields` is the response as of now."""

    def __init__(self, service: Service, body: Fields, options: Options) -> None:
        repeated = {name: body.raw(name) if name in body else default for name, default in _REPEATED.items()}
        repeated["tools"] = [tool.values for tool in body.objects("tools") if is_served(tool)]
        self.fields: Json = {
            "id": f"resp_{random_id()}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.model.name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            "temperature": options.sampling.temperature,
            "top_p": options.sampling.top_p,
            **{name: orjson.Fragment(orjson.dumps(value)) for name, value in repeated.items()},
            **_FIXED,
        }
        self._numbers = count()
        self._is_announced = False

    async def events(self, generation: Generation, output: Output) -> AsyncIterator[Json]:
        self.fields["output"] = output.items
        for event in self._opening():
            yield event
        async for update in generation:
            if isinstance(update, NewText):
                events = output.add(update.text, update.tokens)
            elif isinstance(update, Result):
                events = self._ending(update, output)
            else:
                events = iter([self._event("in_progress") | {"prompt_progress": update.as_json()}])
            for event in events:
                yield event

    async def written(self, events: AsyncIterator[Json]) -> AsyncIterator[bytes]:
        async for event in events:
            yield self._write(event)

    def ping(self) -> bytes:
        """Codex gives up after five minutes without an event, and a comment does not count as one."""
        return b"".join(map(self._write, [*self._opening()] or [self._event("in_progress")]))

    def failure(self, error: ApiError) -> bytes:
        """The SDKs raise on the first event's `error`. Codex reads the second."""
        opening = b"".join(map(self._write, self._opening()))
        code = (
            _TOO_LONG if error.kind == CONTEXT_EXCEEDED else "invalid_prompt" if error.status == 400 else "server_error"
        )
        cause = {"code": code, "message": error.message, "param": None}
        self.fields |= {"status": "failed", "error": cause}
        told = {"type": "error", **cause, "error": {"type": error.kind, **cause}}
        return opening + self._write(told) + self._write(self._event("failed"))

    def _opening(self) -> list[Json]:
        was_announced, self._is_announced = self._is_announced, True
        return [] if was_announced else [self._event("created"), self._event("in_progress")]

    def _ending(self, result: Result, output: Output) -> Iterator[Json]:
        is_cut = result.stop is Stop.LIMIT
        yield from output.close(is_cut)
        if is_cut:
            self.fields |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self.fields |= {"status": "completed", "completed_at": int(time.time())}
        self.fields["usage"] = {
            "input_tokens": len(result.prompt),
            "input_tokens_details": {"cached_tokens": result.timings.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(result.tokens),
            "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
            "total_tokens": len(result.prompt) + len(result.tokens),
        }
        yield self._event(self.fields["status"]) | {"timings": result.timings.as_json()}

    def _event(self, kind: str) -> Json:
        return {"type": f"response.{kind}", "response": self.fields}

    def _write(self, event: Json) -> bytes:
        return sse({**event, "sequence_number": next(self._numbers)}, event["type"])
