"""What routes are given: the loaded model, and the way in to the engine.

A route reads like this:

    service, body = service_of(http), await read_body(http)
    options = await service.read_options(body)
    prompts = await read_prompts(body, "prompt", service)
    generation = await service.submit(http, [Prompt(tokens, options) for tokens in prompts])
    if options.stream:
        return await event_stream(generation, events(generation))  # an async generator of `sse(...)` bytes
    return json_reply([translate(result) for result in await generation.results()])
"""

import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Final
from urllib.parse import quote

from fastapi import Request, Response

from manyslot.server.api.options import read_options
from manyslot.server.flags.config import Config
from manyslot.server.generation.admission import Admission
from manyslot.server.generation.choice import Generation
from manyslot.server.generation.detokeniser import Pieces
from manyslot.server.generation.open_requests import OpenRequests
from manyslot.server.generation.options import Options, Prompt
from manyslot.server.http.context import context_of
from manyslot.server.http.fields import Fields
from manyslot.server.http.responses import json_reply
from manyslot.server.ipc.frames import Ready
from manyslot.server.model.loading import LoadedModel
from manyslot.server.threads import Threads

MAX_HEADER_CHARACTERS: Final = 1024


class Service:
    def __init__(
        self, config: Config, model: LoadedModel, defaults: Options, ready: Ready, open_requests: OpenRequests
    ) -> None:
        self.config = config
        self.model, self.vocabulary, self.chat = model.facts, model.vocabulary, model.chat
        self.defaults = replace(defaults, draft_types=ready.draft_types)
        self.context_tokens = ready.context_tokens  # n_ctx: the limit for one request
        self.backend, self.usable_slots = ready.backend, ready.slots
        self.open_requests = open_requests
        self.created = int(time.time())
        self.spelled_out = Pieces(self.vocabulary, special=True)
        self.shown = self.spelled_out if config.special else Pieces(self.vocabulary, special=False)
        self.threads = Threads(config.slots + max(config.max_queue, 256))
        self._admission = Admission(
            open_requests,
            self.model,
            self.vocabulary,
            self.shown,
            self.spelled_out,
            self.threads.grammars,
            self.context_tokens,
            config.slots,
        )

    async def read_options(self, body: Fields) -> Options:
        read = partial(read_options, body, self.defaults, self.vocabulary)
        return await self.threads.run(0, read) if "logit_bias" in body else read()  # the one field that can be long

    async def encode(self, text: str, *, add_special: bool, parse_special: bool) -> "array[int]":
        encode = partial(self.vocabulary.encode, text, add_special=add_special, parse_special=parse_special)
        return await self.threads.run_if_long(len(text), lambda: array("I", encode()))

    async def submit(self, http: Request, prompts: Sequence[Prompt]) -> Generation:
        """The answers live no longer than `http`, whose body must have been read."""
        context = context_of(http)
        generation = await self._admission.submit(
            prompts, context.key, context.peer, context.account, context.arrived_at
        )
        context.generation = generation
        constraints = filter(None, {choice.request.sampling.constraint for choice in generation.choices})
        if names := sorted({name for constraint in constraints for name in constraint.unenforced}):
            listed = ", ".join(quote(name, safe="$") for name in names)[:MAX_HEADER_CHARACTERS]
            context.reply_headers.append((b"x-manyslot-unenforced", listed.encode()))
        return generation

    async def reply(self, size: int, content: Callable[[], object]) -> Response:
        """Makes and writes JSON of about `size` values. Its long lists should be `json_list`s."""
        return await self.threads.run_if_long(size, lambda: json_reply(content()))


def service_of(http: Request) -> Service:
    """Routes run only once the model is loaded."""
    service: Service = http.app.state.service
    return service
