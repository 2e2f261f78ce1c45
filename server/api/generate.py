"""POST /generate, which TGI and SGLang both claim. The body's keys tell them apart."""

from fastapi import APIRouter, Request, Response

from manyslot.server.api import sglang, tgi
from manyslot.server.errors import ApiError
from manyslot.server.http.body import read_body

router = APIRouter()


@router.post("/generate")
async def generate(http: Request) -> Response:
    body = await read_body(http)
    for_sglang = "text" in body or "input_ids" in body
    if for_sglang == ("inputs" in body):
        raise ApiError(400, "Send either 'inputs', as for TGI, or 'text' or 'input_ids', as for SGLang.")
    return await (sglang.generate if for_sglang else tgi.generate)(http, body)
