"""Health, metrics, and the live view of the scheduler. None shows a request's text."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client.core import GaugeMetricFamily

from manyslot.server.api.service import service_of
from manyslot.server.errors import switched_off
from manyslot.server.generation.choice import Choice
from manyslot.server.http.context import context_of
from manyslot.server.http.responses import SpelledName, json_reply
from manyslot.slots.runner import PAGE_TOKENS

router = APIRouter()


@router.get("/health")
@router.head("/health")
@router.get("/v1/health")
@router.head("/v1/health")
async def health() -> Response:
    return json_reply({"status": "ok"})


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    service = service_of(http)
    if not service.config.endpoint_metrics:
        raise switched_off("GET /metrics", "--metrics")
    state = http.app.state
    reload = GaugeMetricFamily("manyslot:reload_failed", "1 if the last SIGHUP met an error.", state.has_reload_failed)
    page = service.open_requests.metrics.page(state.replies.metric(), reload)
    reply = Response(page, headers={"content-type": "text/plain; version=0.0.4"})
    name = SpelledName(b"Process-Start-Time-Unix")  # scripts match its capitals
    reply.raw_headers.append((name, b"%d" % service.created))
    return reply


@router.get("/status")
async def status(http: Request) -> Response:
    service, now = service_of(http), time.monotonic()
    if not service.config.endpoint_slots:
        raise switched_off("GET /status", "--slots")
    open_requests, owner = service.open_requests, context_of(http).owner
    totals, load, step = (
        open_requests.metrics.totals,
        open_requests.metrics.load,
        open_requests.metrics.totals.last_step,
    )
    started = sorted((choice for choice in open_requests.open.values() if choice.slot >= 0), key=lambda one: one.slot)
    waits_s = [now - choice.arrived_at for choice in open_requests.open.values() if choice.slot < 0]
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
            "window_pages": load.window_pages._asdict(),
            "states": load.states._asdict(),
            "snapshots": {"count": load.snapshots, "bytes": load.snapshot_bytes},
            "shortage": load.shortage.name.lower() if load.shortage else None,
            "waiting": {reason.name.lower(): requests for reason, requests in load.waiting_for.items()},
            "totals": {
                "prompt_tokens": totals.prompt_tokens,
                "cached_tokens": totals.cached_tokens,
                "generated_tokens": totals.generated_tokens,
                "preemptions": totals.preemptions,
                "steps": totals.steps,
                "finished_requests": totals.finished,
                "refused_requests": totals.refused,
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
