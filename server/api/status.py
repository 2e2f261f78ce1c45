"""GET /status, our own route: the page's live view of the scheduler. It shows no text of any request."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from manyslot.server.api.service import service_of
from manyslot.server.errors import switched_off
from manyslot.server.generation.choice import Choice
from manyslot.server.http.context import context_of
from manyslot.server.http.responses import json_reply
from manyslot.slots.runner import PAGE_TOKENS

router = APIRouter()


@router.get("/status")
async def status(http: Request) -> Response:
    service, now = service_of(http), time.monotonic()
    if not service.config.endpoint_slots:
        raise switched_off("GET /status", "--slots")
    dispatcher, owner = service.dispatcher, context_of(http).owner
    tally, load, step = dispatcher.tally, dispatcher.load, dispatcher.tally.last_step
    started = sorted((choice for choice in dispatcher.open.values() if choice.slot >= 0), key=lambda one: one.slot)
    waits_s = [now - choice.arrived_at for choice in dispatcher.open.values() if choice.slot < 0]
    return json_reply(
        {
            "model": service.model.name,
            "time_s": now,
            "total_slots": service.config.slots,
            "context_tokens": service.context_tokens,
            "slots": [_activity(choice, now, owner) for choice in started],
            "queue": {
                "length": len(waits_s),
                "limit": service.config.max_queue,
                "oldest_wait_s": max(waits_s, default=0.0),
            },
            "pool": {
                "page_tokens": PAGE_TOKENS,
                "total_pages": load.pool_pages,
                "held_pages": load.held_pages,
                "cached_pages": load.cached_pages,
            },
            "totals": {
                "prompt_tokens": tally.prompt_tokens,
                "cached_tokens": tally.cached_tokens,
                "generated_tokens": tally.generated_tokens,
                "preemptions": tally.preemptions,
                "steps": tally.steps,
                "finished_requests": tally.finished,
                "refused_requests": tally.refused,
            },
            "last_step": step._asdict(),
        }
    )


def _activity(choice: Choice, now: float, owner: int) -> dict[str, Any]:
    cached_tokens = choice.cached_tokens if choice.request.owner == owner else 0  # it tells how a prompt begins
    return {
        "id": choice.slot,
        "state": "preempted" if choice.preempted else "generating" if choice.tokens else "prompt",
        "prompt_tokens": choice.prompt_tokens,
        "cached_tokens": cached_tokens,
        "computed_tokens": choice.processed_tokens - cached_tokens,
        "generated_tokens": len(choice.tokens),
        "queued_s": choice.started_at - choice.arrived_at,
        "age_s": now - choice.arrived_at,
    }
