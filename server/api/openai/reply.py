"""What OpenAI's chat and text completions have in common."""

import time
from collections.abc import Callable, Sequence

from fastapi import Response

from manyslot import __version__
from manyslot.server.api.llamacpp.reply import final_object, final_size, probabilities_json
from manyslot.server.api.service import Service
from manyslot.server.chat.parser import random_id
from manyslot.server.generation.options import Options
from manyslot.server.generation.updates import Result, Stop
from manyslot.server.http.responses import Json
from manyslot.slots.events import Token


def reply_id() -> str:
    return f"chatcmpl-{random_id()}"


def envelope(service: Service, kind: str) -> Json:
    """The keys that a reply, or every chunk of a stream, has beside `choices`."""
    return {
        "id": reply_id(),
        "object": kind,
        "created": int(time.time()),
        "model": service.model.name,
        "system_fingerprint": f"manyslot-{__version__}",
    }


async def whole_reply(
    service: Service,
    kind: str,
    results: Sequence[Result],
    choice: Callable[[Result], Json],
    extras: Callable[[], Json] = dict,
) -> Response:
    def reply() -> Json:
        totals = {"usage": usage(results), "timings": results[0].timings.as_json()}
        return {
            "choices": list(map(choice, results)),
            **envelope(service, kind),
            **totals,
            **extras(),
            **_verbose(service, results[0]),
        }

    size = sum(result.token_entries for result in results)
    return await service.reply(size + (final_size(results[0]) if results[0].options.verbose else 0), reply)


def _verbose(service: Service, result: Result) -> Json:
    return {"__verbose": final_object(service, result)} if result.options.verbose else {}


async def verbose_details(service: Service, result: Result) -> Json:
    """What `verbose` adds to the chunk that ends a choice."""
    size = final_size(result) if result.options.verbose else 0
    return await service.threads.run_if_long(size, lambda: _verbose(service, result))


def finish_reason(result: Result, called_tools: bool = False) -> str:
    return "length" if result.stop is Stop.LIMIT else "tool_calls" if called_tools else "stop"


def usage(results: Sequence[Result]) -> Json:
    first = min(results, key=lambda result: result.index)
    completion_tokens = sum(len(result.tokens) for result in results)
    return {
        "prompt_tokens": len(first.prompt),
        "completion_tokens": completion_tokens,
        "total_tokens": len(first.prompt) + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": first.timings.cached_tokens},
    }


def logprobs(service: Service, options: Options, tokens: Sequence[Token]) -> Json | None:
    if options.sampling.n_probs is None or not tokens:
        return None
    return {"content": probabilities_json(tokens, service.shown, options.sampling.post_sampling_probs)}
