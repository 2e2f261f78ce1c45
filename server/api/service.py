"""What dialects are given: the model's facts, its vocabulary, and the way in to the engine.

A route reads like this:

    service, body = service_of(http), await read_body(http)
    settings = await service.read_settings(body)
    prompts = await read_prompts(body, "prompt", service)
    generation = await service.submit(http, [Job(tokens, settings) for tokens in prompts])
    if settings.stream:
        return await event_stream(generation, events(generation))  # an async generator of `sse(...)` bytes
    return json_reply([translate(result) for result in await generation.results()])
"""

import io
import math
import secrets
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Final, TypeVar
from urllib.parse import quote

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from manyslot.server.api.options import RANDOM_SEED, Settings, read_settings
from manyslot.server.flags.config import Config
from manyslot.server.generation.admission import check_jobs
from manyslot.server.generation.choice import Choice
from manyslot.server.generation.detokeniser import Spellings
from manyslot.server.generation.generation import Generation
from manyslot.server.generation.open_requests import Dispatcher
from manyslot.server.generation.threads import WorkLine
from manyslot.server.generation.updates import Job
from manyslot.server.http.context import RequestContext, context_of
from manyslot.server.http.fields import Fields
from manyslot.server.http.responses import json_reply
from manyslot.server.ipc.frames import Ready
from manyslot.server.metrics import Metrics
from manyslot.server.model.loading import LoadedModel
from manyslot.slots.request import Constraint, Request

MAX_HEADER_CHARACTERS: Final = 1024
INLINE_CHARACTERS: Final = 1024  # shorter work costs less than the hop to a thread
ORDINARY_CHARACTERS: Final = 1 << 18  # longer work waits in a line of its own

Value = TypeVar("Value")


class Service:
    def __init__(self, config: Config, model: LoadedModel, ready: Ready, dispatcher: Dispatcher) -> None:
        self.config = config
        self.model = model.facts
        self.vocabulary = vocabulary = model.vocabulary
        self.chat = model.chat
        self.defaults = replace(model.defaults, drafts=ready.drafts)  # from the flags, else the GGUF, else llama.cpp's
        self.context_tokens = ready.context_tokens  # n_ctx: the limit for one request
        self.engine, self.usable_slots = ready.engine, ready.slots
        self.dispatcher = dispatcher
        self.created = int(time.time())
        self.spelled_out = Spellings(vocabulary, special=True)
        self.shown = self.spelled_out if config.special else Spellings(vocabulary, special=False)
        self.metrics = Metrics(dispatcher, self.model.name) if config.endpoint_metrics else None
        capacity = config.slots + max(config.max_queue, 256)
        self._ordinary_work = WorkLine("texts", threads=2, most_jobs=2 * capacity)
        self._huge_work = WorkLine("very long texts", threads=1, most_jobs=capacity)
        self._grammar_work = WorkLine("grammars", threads=4, most_jobs=capacity)

    async def off_loop(self, size: int, work: Callable[[], Value]) -> Value:
        """Runs work on `size` characters or tokens: in a thread, unless it is brief."""
        return work() if size <= INLINE_CHARACTERS else await self.in_thread(size, work)

    async def in_thread(self, size: int, work: Callable[[], Value]) -> Value:
        return await (self._ordinary_work if size <= ORDINARY_CHARACTERS else self._huge_work).run(work)

    async def read_settings(self, body: Fields) -> Settings:
        read = partial(read_settings, body, self.defaults, self.vocabulary)
        if "logit_bias" in body:  # the one field that can be long work
            return await self._ordinary_work.run(read)
        return read()

    async def reply(self, size: int, content: Callable[[], object]) -> Response:
        """Makes and writes JSON of about `size` values. Its long lists should be `json_list`s."""
        return await self.off_loop(size, lambda: json_reply(content()))

    async def encode(self, text: str, *, add_special: bool, parse_special: bool) -> "array[int]":
        encode = partial(self.vocabulary.encode, text, add_special=add_special, parse_special=parse_special)
        return await self.off_loop(len(text), lambda: array("I", encode()))

    def decode(self, tokens: Sequence[int]) -> str:
        """Control tokens are spelled out."""
        text = io.BytesIO()  # `join` would take 80 bytes a token
        text.writelines(map(self.spelled_out.exact, tokens))
        return text.getvalue().decode(errors="replace")

    async def submit(self, http: HttpRequest, jobs: Sequence[Job]) -> Generation:
        """Admits all the jobs or none. They live no longer than `http`, whose body must have been read."""
        context = context_of(http)
        check_jobs(jobs, self.context_tokens, self.model, self.config.slots, context.account)
        count = sum(job.settings.completions for job in jobs)
        at_once = count if jobs[0].settings.pooling is None else min(count, self.config.slots)
        self.dispatcher.check_room(at_once)
        enforced = await self._enforceable({job.settings.sampling.constraint for job in jobs}, context)
        self.dispatcher.check_room(at_once)  # others may have come in meanwhile
        wants_pieces = any(job.settings.stream for job in jobs)
        generation = Generation(self.dispatcher.cancel, context.account, wants_pieces=wants_pieces)
        for job in jobs:
            tokens = job.tokens if isinstance(job.tokens, array) else array("I", job.tokens)
            constraint = enforced.get(job.settings.sampling.constraint)
            for completion in range(job.settings.completions):
                request = self._request(tokens, job.settings, completion, constraint, context.owner)
                choice = Choice(generation, job, request, self.shown, self.spelled_out, context.arrived_at)
                generation.choices.append(choice)
        context.generation = generation
        generation.unsent.extend(generation.choices[at_once:])
        self.dispatcher.admit(generation.choices[:at_once])
        return generation

    async def _enforceable(
        self, constraints: set[Constraint | None], context: RequestContext
    ) -> dict[Constraint | None, Constraint]:
        """Each constraint as the engine will enforce it. A header of the reply names what that leaves out."""

        def check(constraint: Constraint) -> Constraint:
            from manyslot.native.grammar.constraints import check_constraint  # llguidance loads when first needed

            return check_constraint(constraint, self.vocabulary)

        enforced: dict[Constraint | None, Constraint] = {}
        for constraint in filter(None, constraints):
            enforced[constraint] = await self._grammar_work.run(partial(check, constraint))
        if names := sorted({name for constraint in enforced.values() for name in constraint.unenforced}):
            listed = ", ".join(quote(name, safe="$") for name in names)[:MAX_HEADER_CHARACTERS]
            context.reply_headers.append((b"x-manyslot-unenforced", listed.encode()))
        return enforced

    def _request(
        self, tokens: Sequence[int], settings: Settings, completion: int, constraint: Constraint | None, owner: int
    ) -> Request:
        end_tokens = self.vocabulary.end_tokens
        banned = {*self.vocabulary.suppressed_tokens, *(end_tokens if settings.ignore_eos else ())}
        bans = tuple((token, -math.inf) for token in sorted(banned))
        seed = secrets.randbelow(RANDOM_SEED) if settings.seed is None else settings.seed + completion
        biases = settings.sampling.logit_bias + bans
        return Request(
            id=self.dispatcher.new_id(),
            tokens=tokens,
            sampling=replace(settings.sampling, seed=seed % 2**64, logit_bias=biases, constraint=constraint),
            max_new_tokens=settings.max_new_tokens,
            stop_tokens=end_tokens | settings.stop_tokens if settings.stop_tokens else end_tokens,
            cache_prompt=settings.cache_prompt,
            cache_salt=settings.cache_salt,
            owner=owner,
            slot=None if settings.slot is None else settings.slot % self.config.slots,
            report_progress=True,  # /slots and /status show it
            pooling=settings.pooling,
        )


def service_of(http: HttpRequest) -> Service:
    """Routes run only once the model is loaded."""
    service: Service = http.app.state.service
    return service
