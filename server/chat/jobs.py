"""From a dialect's chat body to a job for the engine."""

from collections.abc import Callable
from dataclasses import replace

from starlette.requests import Request as HttpRequest

from manyslot.server.chat.conversation import Conversation
from manyslot.server.chat.prompt import ChatPrompt
from manyslot.server.fields import Fields
from manyslot.server.service import service_of
from manyslot.server.settings import Settings
from manyslot.server.updates import Job


async def chat_prompt(http: HttpRequest, body: Fields, read: Callable[[Fields], Conversation]) -> ChatPrompt:
    """Always in a thread: even a short conversation runs the template, which is a program of unknown length."""
    service = service_of(http)
    return await service.in_thread(body.size_bytes, lambda: service.chat.prepare(read(body)))


def chat_job(prompt: ChatPrompt, settings: Settings) -> Job:
    constraint = prompt.constraint or settings.sampling.constraint
    # A plain grammar has no place for the forced end of the thoughts.
    budget = prompt.thinking_budget if constraint is prompt.constraint else None
    sampling = replace(settings.sampling, constraint=constraint, thinking_budget=budget)
    shown = settings.preserved_tokens | prompt.shown_tokens
    return Job(prompt.tokens, replace(settings, sampling=sampling, preserved_tokens=shown, reply_shape=prompt.shape))
