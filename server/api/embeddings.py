"""Runs an embedding request, for whichever dialect asked."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray
from starlette.requests import Request as HttpRequest

from manyslot.server.api.options import read_cache_salt
from manyslot.server.api.prompts import read_prompts
from manyslot.server.api.service import Service, service_of
from manyslot.server.errors import CONTEXT_EXCEEDED, ApiError, switched_off
from manyslot.server.generation.options import Options, Prompt
from manyslot.server.generation.updates import Result
from manyslot.server.http.fields import Fields
from manyslot.slots.request import Pooling

OPENAI_MOST_INPUTS: Final = 2048


async def embed(http: HttpRequest, body: Fields, *, needs_pooling: bool) -> list[Result]:
    """Reads `input` (or `content`), `dimensions` and `embd_normalize`. A pooled `embedding` is normalised."""
    service = service_of(http)
    model = service.model
    if not model.embeds:
        raise switched_off("Embedding", "--embeddings")
    if model.ranks:
        raise ApiError(
            501, f"{model.name} is a reranker, and gives scores. Use /v1/rerank, or serve an embedding model."
        )
    if needs_pooling and model.pooling is Pooling.NONE:
        raise ApiError(400, "This route gives one vector an input. Start the server with --pooling mean, cls or last.")
    norm = body.integer("embd_normalize", model.embedding_norm, -1)
    dimensions = body.integer("dimensions", model.embedding_width, 1, model.embedding_width)
    results = await encode(http, body, await _read_inputs(body, service))

    def finished(result: Result) -> Result:
        rows = np.ascontiguousarray(rows_of(result)[:, :dimensions])
        return replace(result, embedding=rows if model.pooling is Pooling.NONE else _normalised(rows, norm))

    return await service.threads.run_if_long(len(results) * dimensions, lambda: list(map(finished, results)))


async def encode(http: HttpRequest, body: Fields, inputs: Sequence[Sequence[int]]) -> list[Result]:
    service = service_of(http)
    options = Options(pooling=service.model.pooling, max_new_tokens=0, cache_salt=read_cache_salt(body))
    options = replace(options, cache_prompt=not service.model.is_encoder)
    return await (await service.submit(http, [Prompt(tokens, options) for tokens in inputs])).results()


def most_inputs(service: Service) -> int:
    return max(OPENAI_MOST_INPUTS, service.open_requests.capacity)


async def _read_inputs(body: Fields, service: Service) -> Sequence[Sequence[int]]:
    name = body.first("input", "content")
    if (given := body.raw(name)) == "":
        raise body.error(name, "must not be empty.")
    is_list = isinstance(given, list) and int not in map(type, given)
    if is_list and "" in given:
        raise body.error(f"{name}[{given.index('')}]", "must not be empty.")
    del given
    if not service.model.is_encoder:
        return await read_prompts(body, name, service, most=most_inputs(service))
    limit = InputLimit.read(body, service)
    body.values = body.without("truncate_prompt_tokens").values  # which would cut [CLS] or [SEP] off
    inputs = await read_prompts(body, name, service, most=most_inputs(service))
    start, end = service.vocabulary.added_tokens
    return [
        limit.fitted(tokens, f"{name}[{index}]" if is_list else name, start, end) for index, tokens in enumerate(inputs)
    ]


class InputLimit(NamedTuple):
    """How many tokens an input may have, and what becomes of one with more."""

    tokens: int
    cut_side: str | None  # None refuses it
    may_be_raised: bool

    @classmethod
    def read(cls, body: Fields, service: Service) -> "InputLimit":
        """Reads TEI's `truncate`, and vLLM's `truncate_prompt_tokens` and `truncation_side`."""
        most = service.context_tokens - (not service.model.is_encoder)
        asked = body.integer("truncate_prompt_tokens", None, -1, 2**63)
        if (side := body.string("truncation_side", "right")) not in ("left", "right"):
            raise body.error("truncation_side", f"must be 'left' or 'right', but is '{side}'.")
        cuts = body.boolean("truncate", False) or asked is not None
        tokens = most if asked is None or asked < 0 else min(asked, most)
        return cls(tokens, side if cuts else None, service.context_tokens < service.model.trained_tokens)

    def fitted(self, tokens: "array[int]", name: str, start: Sequence[int], end: Sequence[int]) -> "array[int]":
        """A cut spares `start` and `end`, such as [CLS] and [SEP], if the input has them."""
        if len(tokens) <= self.tokens:
            return tokens
        first = len(start) * (list(tokens[: len(start)]) == list(start))
        last = len(tokens) - len(end) * (list(tokens[len(tokens) - len(end) :]) == list(end))
        excess = len(tokens) - self.tokens
        if self.cut_side is None or excess >= last - first:
            raise self.refusal(name, len(tokens))
        cut_at = first if self.cut_side == "left" else last - excess
        return tokens[:cut_at] + tokens[cut_at + excess :]

    def refusal(self, name: str, tokens: int) -> ApiError:
        cures = "Split it" if self.cut_side else 'Split it, or send "truncate": true'
        return ApiError(
            400,
            f"Field '{name}': this input has {tokens:,} tokens, and the most is {self.tokens:,}. "
            f"{cures}{', or start the server with a larger -c' if self.may_be_raised else ''}.",
            kind=CONTEXT_EXCEEDED,
            details={"n_prompt_tokens": tokens, "n_ctx": self.tokens},
        )


def rows_of(result: Result) -> NDArray[np.float32]:
    assert result.embedding is not None
    return result.embedding


def _normalised(rows: NDArray[np.float32], norm: int) -> NDArray[np.float32]:
    largest = float(np.abs(rows).max())
    if norm < 0 or not largest:
        return rows
    scaled = rows[0].astype(np.float64) / largest  # so that a high power cannot overflow
    # llama.cpp's 0 spans the range of int16. The sum is exact, since BLAS adds in another order on each CPU.
    divisor = math.fsum((np.abs(scaled) ** norm).tolist()) ** (1 / norm) if norm else 1 / 32760
    return np.asarray([scaled / divisor], np.float32)
