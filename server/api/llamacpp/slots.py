"""/slots, with save, restore and erase. It shows no text, and of another key's request only its size."""

import asyncio
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from fastapi import APIRouter, Request, Response

from manyslot.server.api.llamacpp.reply import numeric_settings
from manyslot.server.api.service import Service, service_of
from manyslot.server.errors import ApiError, switched_off
from manyslot.server.generation.api_key import client_name
from manyslot.server.generation.choice import Choice
from manyslot.server.http.body import read_body
from manyslot.server.http.context import context_of
from manyslot.server.http.fields import Fields
from manyslot.server.http.responses import json_reply
from manyslot.slots.request import Claim, SlotAction

# The last five are look-alikes that some file systems turn into dots and slashes, and marks of broken text.
_UNSAFE_IN_NAME: Final = re.compile(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|\uff0e\u2215\u2216\ufffd\ufeff]|\.\.|^ |[ .]$')
_RESULT_KEYS: Final = {SlotAction.SAVE: ("n_saved", "n_written"), SlotAction.RESTORE: ("n_restored", "n_read")}

router = APIRouter()


@router.get("/slots")
async def slots(http: Request) -> Response:
    service = service_of(http)
    if not service.config.endpoint_slots:
        raise switched_off("GET /slots", "--slots")
    entries = [_slot(number, service, context_of(http).owner) for number in range(service.config.slots)]
    if http.query_params.get("fail_on_no_slot") and all(entry["is_processing"] for entry in entries):
        raise ApiError(503, "no slot available")
    return json_reply(entries)


def _slot(number: int, service: Service, owner: int) -> dict[str, Any]:
    last = service.open_requests.last_in_slot.get(number)
    use = last.slot_use(is_open=True) if isinstance(last, Choice) else last
    entry = {
        "id": number,
        "n_ctx": service.context_tokens,
        "speculative": bool(service.defaults.draft_types),
        "is_processing": use is not None and use.is_open,
    }
    if use is None:
        return entry
    next_token = {"has_next_token": use.is_open, "n_decoded": use.generated_tokens}
    entry |= {"n_prompt_tokens": use.prompt_tokens}
    if use.owner != owner:
        return entry | {"next_token": [next_token]}
    limit = use.options.max_new_tokens
    next_token |= {"has_new_line": use.has_new_line, "n_remain": -1 if limit is None else limit - use.generated_tokens}
    return entry | {
        "id_task": use.request,
        "n_prompt_tokens_processed": use.processed_tokens - use.cached_tokens,
        "n_prompt_tokens_cache": use.cached_tokens,
        "params": numeric_settings(use.options),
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
    context = context_of(http)
    if action is SlotAction.ERASE:
        name = ""
        context.end_with_connection(http.receive)
    else:
        name = _file_name(await read_body(http))
    began = time.monotonic()
    path = name and await asyncio.to_thread(_path, Path(folder).absolute(), context.key.slot_folder, name, action)
    slot, claim = int(number) % service.config.slots, Claim(client_name(context.key, context.peer), context.peer)
    done = await service.open_requests.act_on_slot(action, slot, path, context.owner, claim)
    if action is SlotAction.ERASE:
        return json_reply({"id_slot": done.slot, "n_erased": done.tokens})
    amounts = dict(zip(_RESULT_KEYS[action], (done.tokens, done.file_bytes), strict=True))
    timings = {f"{action}_ms": 1000 * (time.monotonic() - began)}
    return json_reply({"id_slot": done.slot, "filename": name, **amounts, "timings": timings})


def _path(shared: Path, own_folder: str, name: str, action: SlotAction) -> str:
    """A key with a folder saves only there. It may still restore the files that belong to no key."""
    own = shared / own_folder / name
    if action is SlotAction.RESTORE:
        return str(own if os.path.lexists(own) else shared / name)
    if own_folder:
        with suppress(OSError):  # if it matters, the save fails and says why
            own.parent.mkdir(mode=0o700)
    return str(own)


def _file_name(body: Fields) -> str:
    name = body.string("filename", "")
    if not 0 < len(name.encode()) <= 255 or _UNSAFE_IN_NAME.search(name):
        raise body.error("filename", "must be a plain file name of 1 to 255 bytes, without a folder or odd characters.")
    return name
