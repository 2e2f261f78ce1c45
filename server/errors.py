"""Errors that become HTTP replies, in the shape of the dialect that was spoken."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Final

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
_SHAPE_KEY: Final = "manyslot.error_shape"


class ApiError(Exception):
    """Raise it anywhere under a route. The engine's `RequestError` is treated as `ApiError(400, ...)`."""

    def __init__(self, status: int, message: str, *, kind: str = "", details: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.kind = kind or ERROR_TYPES.get(status, "invalid_request_error")
        self.details = details or {}


def field_error(name: str, problem: str) -> ApiError:
    return ApiError(400, f"Field '{name}': {problem}")


def not_found() -> ApiError:
    return ApiError(404, "File Not Found")


def client_gone() -> ApiError:
    return ApiError(CLIENT_GONE, "The client closed the connection.")


def switched_off(what: str, flag: str) -> ApiError:
    return ApiError(501, f"{what} is switched off. Start the server with {flag}.")


ErrorShape = Callable[[ApiError], tuple[int, Any]]  # gives the status and the JSON body


def llamacpp_shape(error: ApiError) -> tuple[int, dict[str, Any]]:
    # LangChain trims a conversation when it finds OpenAI's code anywhere in the error. Our `code` is the status.
    message = f"{error.message} (context_length_exceeded)" if error.kind == CONTEXT_EXCEEDED else error.message
    return error.status, {"error": {"code": error.status, "message": message, "type": error.kind, **error.details}}


def use_error_shape(scope: MutableMapping[str, Any], shape: ErrorShape) -> None:
    """Later errors of this request (`http.scope`), plain or in a stream, take this shape instead of llama.cpp's."""
    scope[_SHAPE_KEY] = shape


def error_shape(scope: Mapping[str, Any]) -> ErrorShape:
    shape: ErrorShape = scope.get(_SHAPE_KEY, llamacpp_shape)
    return shape
