"""From a dialect's chat body to a job for the engine."""

from collections.abc import Callable
from dataclasses import replace

from starlette.requests import Request as HttpRequest

from manyslot.server.chat.conversation import Conversation
from manyslot.server.chat.prompt import ChatPrompt
from manyslot.server.fields import Fields
from manyslot.server.service import service_of
from manyslot.server.settings import Settings
from manyslot.server.truncation import truncated
from manyslot.server.updates import Job


async def chat_prompt(http: HttpRequest, body: Fields, read: Callable[[Fields], Conversation]) -> ChatPrompt:
    """Always in a thread: even a short conversation runs the template, which is a program of unknown length."""
    service = service_of(http)
    prompt = await service.in_thread(body.size_bytes, lambda: service.chat.prepare(read(body)))
    return replace(prompt, tokens=truncated(prompt.tokens, body, service.context_tokens))


def chat_job(prompt: ChatPrompt, settings: Settings) -> Job:
    constraint, budget, shape = prompt.constraint, prompt.thinking_budget, prompt.shape
    if constraint is None and (constraint := settings.sampling.constraint):
        is_lazy = constraint.trigger_patterns or constraint.trigger_tokens
        if shape.thinking and shape.thinking_open and not is_lazy:
            constraint = replace(constraint, starts_after=shape.thinking.closing)
        elif not is_lazy:
            budget = None  # the grammar has no place for the forced end of thoughts
    sampling = replace(settings.sampling, constraint=constraint, thinking_budget=budget)
    shown = settings.preserved_tokens | prompt.shown_tokens
    return Job(prompt.tokens, replace(settings, sampling=sampling, preserved_tokens=shown, reply_shape=shape))
