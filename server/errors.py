"""Errors that end one request, each with its HTTP status."""

import logging
import re
from collections.abc import Mapping
from typing import Any, Final

from manyslot.slots.errors import RequestError

ERROR_TYPES: Final = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
CLIENT_GONE: Final = 499  # nginx's code for it; nobody is left to read the reply
CONTEXT_EXCEEDED: Final = "exceed_context_size_error"
_REASONS: Final = {
    400: "invalid_request",
    401: "invalid_key",
    403: "forbidden",
    404: "not_found",
    408: "client_stalled",
    413: "too_large",
    CLIENT_GONE: "hang_up",
    501: "not_supported",
    503: "unavailable",
}
_FIELD_NAME: Final = re.compile(r"[a-z0-9_.\[\]]{1,64}")  # a client can make one up

log = logging.getLogger(__name__)


class ApiError(Exception):
    """Raise it anywhere under a route. The engine's `RequestError` is treated as `ApiError(400, ...)`.

    The log gets `reason`, which must be fixed words. It never gets `message`, which may quote the request.
    """

    def __init__(
        self, status: int, message: str, *, kind: str = "", details: Mapping[str, Any] | None = None, reason: str = ""
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.kind = kind or ERROR_TYPES.get(status, "invalid_request_error")
        self.details = details or {}
        self.reason = reason or ("context_exceeded" if kind == CONTEXT_EXCEEDED else _REASONS.get(status, self.kind))


def field_error(name: str, problem: str) -> ApiError:
    reason = f"invalid_field:{name}" if _FIELD_NAME.fullmatch(name) else "invalid_field"
    return ApiError(400, f"Field '{name}': {problem}", reason=reason)


def not_found() -> ApiError:
    return ApiError(404, "File Not Found")


def client_gone() -> ApiError:
    return ApiError(CLIENT_GONE, "The client closed the connection.")


def switched_off(what: str, flag: str) -> ApiError:
    return ApiError(501, f"{what} is switched off. Start the server with {flag}.", reason="switched_off")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error))
    log.error("A request met a bug in the server", exc_info=error)
    return ApiError(500, f"The server failed on this request ({type(error).__name__}). Its log has the details.")
