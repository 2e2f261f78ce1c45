"""Routes that generate nothing: /tokenize, /detokenize and /embedding."""

from functools import cache
from typing import Any

from fastapi import APIRouter, Request, Response

from manyslot.server.api.embeddings import embed, rows_of
from manyslot.server.api.prompts import encode_prompt
from manyslot.server.api.service import service_of
from manyslot.server.http.body import read_body
from manyslot.server.http.responses import json_list

router = APIRouter()


@router.post("/tokenize")
async def tokenize(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    content = body.raw("content") if "content" in body else []
    add_special, parse_special = body.boolean("add_special", False), body.boolean("parse_special", True)
    with_pieces = body.boolean("with_pieces", False)

    def with_piece(token: int) -> dict[str, Any]:
        piece = service.spelled_out[token]
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(piece)}

    def reply() -> dict[str, Any]:
        tokens = encode_prompt(content, "content", service, add_special=add_special, parse_special=parse_special)
        return {"tokens": json_list(map(cache(with_piece), tokens) if with_pieces else tokens)}

    return await service.reply(body.size_bytes, reply)


@router.post("/detokenize")
async def detokenize(http: Request) -> Response:
    service, body = service_of(http), await read_body(http)
    tokens: list[Any] = body.array("tokens", [])

    def reply() -> dict[str, str]:
        checked = [body.token("tokens", token, service.vocabulary.size) for token in tokens]
        return {"content": service.spelled_out.text(checked)}

    return await service.reply(len(tokens), reply)


@router.post("/embedding")
@router.post("/embeddings")
async def embedding(http: Request) -> Response:
    results = await embed(http, await read_body(http), needs_pooling=False)
    entries = ({"index": result.index, "embedding": json_list(rows_of(result), at_a_time=16)} for result in results)
    return await service_of(http).reply(sum(rows_of(result).size for result in results), lambda: list(entries))
