"""llama-server's own routes."""

from fastapi import APIRouter

from manyslot.server.api.llamacpp import completion, information, slots, tokens, unsupported

router = APIRouter()
for _part in (completion, information, slots, tokens, unsupported):
    router.include_router(_part.router)
