"""Records every reply: one line in the log, and a count by route and status.

Neither holds a request's text, nor an error's message, which may quote it.
"""

import logging
import time
from collections import Counter
from typing import Any, Final

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from prometheus_client.core import CounterMetricFamily, Metric
from starlette.types import Scope

from manyslot.server.errors import CLIENT_GONE, ApiError, client_gone
from manyslot.server.http.context import RequestContext
from manyslot.server.http.keys import Keys
from manyslot.server.http.responses import ERROR_SENT
from manyslot.server.logs import REQUEST_FIELDS

UNKNOWN_ROUTE: Final = "other"  # clients must not be able to add labels
_POLLED_BY_POST: Final = ("/page/markdown",)
_MOST_PATH_CHARACTERS: Final = 100
_WORK: Final = (
    ": {prompt_tokens} prompt tokens ({cached_tokens} cached), {generated_tokens} generated, slot {slot}, "
    "queued {queued_ms:.0f} ms"
)

log = logging.getLogger(__name__)


class Replies:
    def __init__(self, app: FastAPI, keys: Keys) -> None:
        routes = list(iter_route_contexts(app.routes))
        self._plain_paths = {route.path for route in routes if "{" not in str(route.path)}
        self._patterns = {str(route.path_format): route.path_regex for route in routes if "{" in str(route.path)}
        self._keys = keys
        self._counts: Counter[tuple[str, int]] = Counter()

    def record(self, scope: Scope, context: RequestContext, status: int) -> None:
        """`status` is the one sent, or 0. A stream that began with 200 counts as the error that ended it."""
        error: ApiError | None = scope.get(ERROR_SENT) or (client_gone() if context.hung_up or not status else None)
        status = status or CLIENT_GONE
        route = self._route(scope["path"])
        self._counts[route, error.status if error and status == 200 else status] += 1
        is_probe = (scope["method"] != "POST" or route in _POLLED_BY_POST) and status in (200, 503)
        level = logging.DEBUG if is_probe else logging.INFO  # or probes would drown the rest
        if log.isEnabledFor(level):
            _log(level, self._fields(scope, context, status, error))

    def record_refusal(self, peer: str, error: ApiError) -> None:
        """For a connection that was turned away before it had made a request."""
        self._counts[UNKNOWN_ROUTE, error.status] += 1
        fields = {"peer": peer, "status": error.status, "error": error.reason}
        log.info(
            "A connection from %s got %d: %s", peer or "-", error.status, error.reason, extra={REQUEST_FIELDS: fields}
        )

    def metric(self) -> Metric:
        family = CounterMetricFamily("manyslot:replies", "Replies by route and status.", labels=["route", "status"])
        for (route, status), count in self._counts.items():
            family.add_metric([route, str(status)], count)
        return family

    def _route(self, path: str) -> str:
        if path in self._plain_paths:
            return path
        return next((route for route, pattern in self._patterns.items() if pattern.match(path)), UNKNOWN_ROUTE)

    def _fields(self, scope: Scope, context: RequestContext, status: int, error: ApiError | None) -> dict[str, Any]:
        path, hidden_in = scope["path"], self._keys.hidden_in
        if path not in self._plain_paths:
            path = hidden_in(path[: 10 * _MOST_PATH_CHARACTERS])[:_MOST_PATH_CHARACTERS]
        fields = {
            "id": hidden_in(context.id) if context.is_id_given else context.id,
            "key": context.key.name,
            "peer": context.peer,
            "method": scope["method"],
            "path": path,
            "status": status,
            "elapsed_ms": round(1000 * (time.monotonic() - context.arrived_at), 1),
        }
        if generation := context.generation:
            fields |= generation.summary()
            if generation.choices[0].options.pooling is not None:  # to the engine, it met its limit of no tokens
                fields["finish"] = "done"
        if error:
            fields |= {"finish": None, "error": hidden_in(error.reason), "error_status": error.status}
        return fields


def _log(level: int, fields: dict[str, Any]) -> None:
    path = fields["path"].encode("unicode_escape").decode().replace(" ", "%20")
    line = f"{fields['method']} {path} {fields['status']} in {fields['elapsed_ms']:.0f} ms"
    if "prompt_tokens" in fields:
        line += _WORK.format_map(fields)
    if fields.get("first_token_ms") is not None:
        line += f", first token at {fields['first_token_ms']:.0f} ms"
    if "error" in fields:
        line += f", ended by error {fields['error_status']} ({fields['error']})"
    elif fields.get("finish"):
        line += f", ended by {fields['finish']}"
    caller = " ".join(f"{name}={fields[name]}" for name in ("id", "key", "peer") if fields[name])
    log.log(level, "%s; %s", line, caller, extra={REQUEST_FIELDS: fields})
