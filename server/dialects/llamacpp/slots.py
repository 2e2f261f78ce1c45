"""Routes about slots: llama-server's /slots with save, restore and erase, and our own /status. None shows text."""

import asyncio
import os
import re
import time
from typing import Any, Final

from fastapi import APIRouter, Request, Response

from manyslot.server.choice import Choice
from manyslot.server.dialects.llamacpp.echo import numeric_settings
from manyslot.server.errors import CLIENT_GONE, ApiError, switched_off
from manyslot.server.fields import Fields
from manyslot.server.intake import read_body
from manyslot.server.replies import json_reply
from manyslot.server.service import Service, disconnected, service_of
from manyslot.slots.messages import SlotAction
from manyslot.slots.runner import PAGE_TOKENS

# The last five are look-alikes that some file systems turn into dots and slashes, and marks of broken text.
_UNSAFE_IN_NAME: Final = re.compile(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|\uff0e\u2215\u2216\ufffd\ufeff]|\.\.|^ |[ .]$')
_RESULT_KEYS: Final = {SlotAction.SAVE: ("n_saved", "n_written"), SlotAction.RESTORE: ("n_restored", "n_read")}

router = APIRouter()


@router.get("/slots")
async def slots(http: Request) -> Response:
    service = service_of(http)
    if not service.config.endpoint_slots:
        raise switched_off("GET /slots", "--slots")
    entries = [_slot(number, service) for number in range(service.config.slots)]
    if http.query_params.get("fail_on_no_slot") and all(entry["is_processing"] for entry in entries):
        raise ApiError(503, "no slot available")
    return json_reply(entries)


def _slot(number: int, service: Service) -> dict[str, Any]:
    choice = service.dispatcher.last_in_slot.get(number)
    busy = choice is not None and choice.request.id in service.dispatcher.open
    entry = {
        "id": number,
        "n_ctx": service.context_tokens,
        "speculative": service.defaults.drafts,
        "is_processing": busy,
    }
    if choice is None:
        return entry
    limit, generated = choice.request.max_new_tokens, len(choice.tokens)
    next_token = {
        "has_next_token": busy,
        "has_new_line": choice.has_new_line,
        "n_remain": -1 if limit is None else limit - generated,
        "n_decoded": generated,
    }
    return entry | {
        "id_task": choice.request.id,
        "n_prompt_tokens": choice.prompt_tokens,
        "n_prompt_tokens_processed": choice.processed_tokens - choice.cached_tokens,
        "n_prompt_tokens_cache": choice.cached_tokens,
        "params": numeric_settings(choice.job.settings),
        "next_token": [next_token],
    }


@router.post("/slots/{number}")
async def act_on_slot(http: Request) -> Response:
    service, number = service_of(http), http.path_params["number"]
    if (folder := service.config.slot_save_path) is None:
        raise switched_off("Saving, restoring and erasing slots", "--slot-save-path")
    if not re.fullmatch(r"-?[0-9]{1,18}", number):
        raise ApiError(400, "Invalid slot ID: it must be a whole number.")
    try:
        action = SlotAction(http.query_params.get("action", ""))
    except ValueError:
        raise ApiError(400, "Invalid action: add ?action=save, restore or erase.") from None
    name = "" if action is SlotAction.ERASE else _file_name(await read_body(http))
    began = time.monotonic()
    path = name and os.path.abspath(os.path.join(folder, name))
    outcome = service.dispatcher.act_on_slot(action, int(number) % service.config.slots, path)
    endings: list[asyncio.Future[Any]] = [outcome, asyncio.create_task(disconnected(http))]
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    if outcome.cancel():
        raise ApiError(CLIENT_GONE, "The client closed the connection.")
    done = outcome.result()
    if action is SlotAction.ERASE:
        return json_reply({"id_slot": done.slot, "n_erased": done.tokens})
    amounts = dict(zip(_RESULT_KEYS[action], (done.tokens, done.file_bytes), strict=True))
    timings = {f"{action}_ms": 1000 * (time.monotonic() - began)}
    return json_reply({"id_slot": done.slot, "filename": name, **amounts, "timings": timings})


def _file_name(body: Fields) -> str:
    name = body.string("filename", "")
    if not 0 < len(name.encode()) <= 255 or _UNSAFE_IN_NAME.search(name):
        raise body.error("filename", "must be a plain file name of 1 to 255 bytes, without a folder or odd characters.")
    return name


@router.get("/status")
async def status(http: Request) -> Response:
    service, now = service_of(http), time.monotonic()
    dispatcher = service.dispatcher
    tally, load, step = dispatcher.tally, dispatcher.load, dispatcher.tally.last_step
    started = sorted((choice for choice in dispatcher.open.values() if choice.slot >= 0), key=lambda one: one.slot)
    waits_s = [now - choice.arrived_at for choice in dispatcher.open.values() if choice.slot < 0]
    return json_reply(
        {
            "model": service.model.name,
            "time_s": now,
            "total_slots": service.config.slots,
            "context_tokens": service.context_tokens,
            "slots": [_activity(choice, now) for choice in started],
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


def _activity(choice: Choice, now: float) -> dict[str, Any]:
    return {
        "id": choice.slot,
        "state": "preempted" if choice.preempted else "generating" if choice.tokens else "prompt",
        "prompt_tokens": choice.prompt_tokens,
        "cached_tokens": choice.cached_tokens,
        "computed_tokens": choice.processed_tokens - choice.cached_tokens,
        "generated_tokens": len(choice.tokens),
        "queued_s": choice.started_at - choice.arrived_at,
        "age_s": now - choice.arrived_at,
    }
