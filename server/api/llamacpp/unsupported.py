"""llama-server's routes that manyslot lacks. Each answers 501 and says why."""

from collections.abc import Awaitable, Callable
from typing import Final

from fastapi import APIRouter, Response

from manyslot.server.errors import ApiError

_ONE_MODEL: Final = "manyslot serves one model, chosen at start-up"
_NOT_STORED: Final = "responses are not stored, so send the whole conversation with each POST /v1/responses"
_REASONS: Final = {
    "manyslot serves text only": "/v1/audio/{rest:path} /audio/{rest:path} /tts /v1/realtime",
    "manyslot runs no agent tools and no proxy": "/tools /cors-proxy",
    _ONE_MODEL: "/models/load /models/unload /models/sse",
    "LoRA adapters are fixed at start-up, by --lora": "/lora-adapters",
    _NOT_STORED: "/responses/{rest:path} /v1/responses/{rest:path}",
    "it is not in this release": "/v1/chat/completions/control /v1/stream /v1/streams/lookup /v1/systemone",
}

router = APIRouter()


def _refusal(reason: str) -> Callable[[object], Awaitable[Response]]:
    async def refuse(_: object) -> Response:
        raise ApiError(501, f"This route is not supported: {reason}.")

    return refuse


for _reason, _paths in _REASONS.items():
    for _path in _paths.split():
        router.add_route(_path, _refusal(_reason), ["GET", "POST", "DELETE"])
router.add_route("/models", _refusal(_ONE_MODEL), ["POST", "DELETE"])
