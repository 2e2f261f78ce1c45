"""Mounts every dialect's routes, and turns whatever they raise into an error reply."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from manyslot.server.api import anthropic, models, monitoring, rerank, sglang, tgi
from manyslot.server.api.llamacpp import completion, information, slots, tokens, unsupported
from manyslot.server.api.openai import chat, completions
from manyslot.server.api.openai.responses import routes as responses
from manyslot.server.api.page import routes as page
from manyslot.server.errors import ApiError, as_api_error, not_found
from manyslot.server.flags.config import Config
from manyslot.server.http.body import BodyReader, read_body
from manyslot.server.http.responses import error_reply
from manyslot.slots.errors import RequestError

_LLAMACPP = (completion, information, slots, tokens)


async def _generate(http: Request) -> Response:
    """TGI and SGLang both claim this route. The body's keys tell them apart."""
    body = await read_body(http)
    for_sglang = "text" in body or "input_ids" in body
    if for_sglang == ("inputs" in body):
        raise ApiError(400, "Send either 'inputs', as for TGI, or 'text' or 'input_ids', as for SGLang.")
    return await (sglang.generate if for_sglang else tgi.generate)(http, body)


async def _reply_to_error(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # the router's: no such path, or not with this method
        error = not_found()
    return error_reply(http.scope, as_api_error(error))


def create_app(config: Config) -> FastAPI:
    """`app.state.service` is set once the model is loaded."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.config = config
    app.state.body_reader = BodyReader(config.timeout_s)
    for kind in (ApiError, RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _reply_to_error)
    for routes in (
        *_LLAMACPP,
        completions,
        chat,
        responses,
        anthropic,
        tgi,
        rerank,
        models,
        monitoring,
        page,
        unsupported,
    ):
        app.include_router(routes.router)
    app.post("/generate")(_generate)
    return app
