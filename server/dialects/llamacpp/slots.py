"""/slots, with save, restore and erase. It shows no text of any request."""

import asyncio
import os
import re
import time
from typing import Any, Final

from fastapi import APIRouter, Request, Response

from manyslot.server.dialects.llamacpp.echo import numeric_settings
from manyslot.server.errors import ApiError, client_gone, switched_off
from manyslot.server.fields import Fields
from manyslot.server.intake import read_body
from manyslot.server.replies import json_reply
from manyslot.server.service import Service, disconnected, service_of
from manyslot.slots.messages import SlotAction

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
        raise client_gone()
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
