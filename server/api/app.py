"""Mounts every dialect's routes, and turns whatever they raise into an error reply."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from manyslot.server.api import anthropic, generate, llamacpp, models, status, tgi, vllm
from manyslot.server.api.openai import chat as openai_chat
from manyslot.server.api.openai import completions as openai
from manyslot.server.errors import ApiError, not_found
from manyslot.server.flags.config import Config
from manyslot.server.http.body import Intake
from manyslot.server.http.responses import as_api_error, error_reply
from manyslot.slots.errors import RequestError


async def _reply_to_error(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # the router's: no such path, or not with this method
        error = not_found()
    return error_reply(http.scope, as_api_error(error))


def create_app(config: Config) -> FastAPI:
    """`app.state.service` is set once the model is loaded."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.config = config
    app.state.intake = Intake(config.timeout_s)
    for kind in (ApiError, RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _reply_to_error)
    for dialect in (llamacpp, models, openai, openai_chat, anthropic, tgi, generate, vllm, status):
        app.include_router(dialect.router)
    return app
