"""vLLM's routes that show a request's tokens. vllm-router asks them in order to find the replica with that prefix."""

from fastapi import APIRouter, Request, Response

from manyslot.server.api.chat import chat_prompt
from manyslot.server.api.openai.conversation import read_conversation
from manyslot.server.api.prompts import read_prompts
from manyslot.server.api.service import service_of
from manyslot.server.http.body import read_body
from manyslot.server.http.responses import json_list

router = APIRouter()


@router.post("/v1/chat/completions/render")
async def render_chat(http: Request) -> Response:
    tokens = (await chat_prompt(http, await read_body(http), read_conversation)).tokens
    return await service_of(http).reply(len(tokens), lambda: {"token_ids": json_list(tokens)})


@router.post("/v1/completions/render")
async def render_completions(http: Request) -> Response:
    service = service_of(http)
    prompts = await read_prompts(await read_body(http), "prompt", service)
    return await service.reply(sum(map(len, prompts)), lambda: [{"token_ids": json_list(tokens)} for tokens in prompts])
