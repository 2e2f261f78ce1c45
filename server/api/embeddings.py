"""Runs an embedding request, for whichever dialect asked."""

import math
from dataclasses import replace
from typing import Final

import numpy as np
from numpy.typing import NDArray
from starlette.requests import Request as HttpRequest

from manyslot.server.api.options import read_cache_salt
from manyslot.server.api.prompts import read_prompts
from manyslot.server.api.service import service_of
from manyslot.server.errors import ApiError, switched_off
from manyslot.server.generation.options import Options, Prompt
from manyslot.server.generation.updates import Result
from manyslot.server.http.fields import Fields
from manyslot.slots.request import Pooling

OPENAI_MOST_INPUTS: Final = 2048


async def embed(http: HttpRequest, body: Fields, *, needs_pooling: bool) -> list[Result]:
    """Reads `input` (or `content`) and `embd_normalize`. Each result's `embedding` is normalised if it is pooled."""
    service = service_of(http)
    pooling = service.model.pooling
    if not service.config.embeddings:
        raise switched_off("Embedding", "--embeddings")
    if needs_pooling and pooling is Pooling.NONE:
        raise ApiError(400, "This route gives one vector an input. Start the server with --pooling mean, cls or last.")
    norm = body.integer("embd_normalize", service.config.embd_normalize, -1)
    name = body.first("input", "content")
    if (given := body.raw(name)) == "":
        raise body.error(name, "must not be empty.")
    if isinstance(given, list) and "" in given and int not in map(type, given):
        raise body.error(f"{name}[{given.index('')}]", "must not be empty.")
    del given
    options = Options(pooling=pooling, max_new_tokens=0, cache_salt=read_cache_salt(body))
    inputs = await read_prompts(body, name, service, most=max(OPENAI_MOST_INPUTS, service.open_requests.capacity))
    results = await (await service.submit(http, [Prompt(tokens, options) for tokens in inputs])).results()
    if pooling is Pooling.NONE:
        return results
    return [replace(result, embedding=_normalised(rows_of(result), norm)) for result in results]


def rows_of(result: Result) -> NDArray[np.float32]:
    assert result.embedding is not None
    return result.embedding


def _normalised(rows: NDArray[np.float32], norm: int) -> NDArray[np.float32]:
    largest = float(np.abs(rows).max())
    if norm < 0 or not largest:
        return rows
    scaled = rows[0].astype(np.float64) / largest  # so that a high power cannot overflow
    # llama.cpp's 0 spans the range of int16. The sum is exact, since BLAS adds in another order on each CPU.
    divisor = math.fsum(np.abs(scaled) ** norm) ** (1 / norm) if norm else 1 / 32760
    return np.asarray([scaled / divisor], np.float32)
