"""Runs an embedding request, for whichever dialect asked."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray
from starlette.requests import Request as HttpRequest

from manyslot.server.api.options import read_cache_salt, read_precedence
from manyslot.server.api.prompts import read_prompts
from manyslot.server.api.service import Service, service_of
from manyslot.server.errors import CONTEXT_EXCEEDED, ApiError, field_error, switched_off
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
    options = replace(options, cache_prompt=not service.model.is_encoder, precedence=read_precedence(body))
    return await (await service.submit(http, [Prompt(tokens, options) for tokens in inputs])).results()


def most_inputs(service: Service) -> int:
    return max(OPENAI_MOST_INPUTS, service.open_requests.capacity)


async def _read_inputs(body: Fields, service: Service) -> Sequence[Sequence[int]]:
    name, is_encoder = body.first("input", "content"), service.model.is_encoder
    is_list = isinstance(given := body.required(name), list) and int not in map(type, given)
    names = [f"{name}[{index}]" for index in range(min(len(given), most_inputs(service)))] if is_list else [name]
    if is_list and len(names) < len(given):
        raise body.error(name, f"holds {len(given):,} inputs, and the most is {len(names):,}. Send fewer at a time.")
    given = list(map(_joined_parts, given if is_list else [given], names))
    if "" in given and not is_encoder:  # an encoder still has its [CLS] and [SEP] to read
        raise body.error(names[given.index("")], "must not be empty.")
    # A generating model's prompts are cut at their start, on this route too.
    limit = InputLimit.read(body, service, "left" if "truncate_prompt_tokens" in body and not is_encoder else "right")
    body.values = {**body.values, name: given if is_list else given[0], "truncate_prompt_tokens": None}
    del given
    inputs = await read_prompts(body, name, service, most=most_inputs(service))
    if not (is_encoder or limit.cut_side):
        return inputs  # admission refuses a long one, as it does any prompt
    start, end = service.vocabulary.added_tokens
    return [limit.fitted(tokens, each, start, end) for tokens, each in zip(inputs, names, strict=True)]


def _joined_parts(item: Any, name: str) -> Any:
    """As in llama-server, an input may be written like a chat message's content."""
    if not (isinstance(item, dict) and "content" in item):
        return item
    texts = []
    for index, part in enumerate(Fields(item, f"{name}.").array("content", [])):
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise field_error(f"{name}.content[{index}]", 'must have a "text": this server takes text only.')
        texts.append(part["text"])
    return "".join(texts)


class InputLimit(NamedTuple):
    """How many tokens an input may have, and what becomes of one with more."""

    tokens: int
    cut_side: str | None  # None refuses it
    with_larger_context: int  # the most that -c could allow, or 0 if it is not what limits

    @classmethod
    def read(cls, body: Fields, service: Service, side: str = "right") -> "InputLimit":
        """Reads TEI's `truncate`, and vLLM's `truncate_prompt_tokens` and `truncation_side`."""
        most = service.context_tokens - (not service.model.is_encoder)
        asked = body.integer("truncate_prompt_tokens", None, -1, 2**63)
        if (side := body.string("truncation_side", side)) not in ("left", "right"):
            raise body.error("truncation_side", f"must be 'left' or 'right', but is '{side}'.")
        cuts = body.boolean("truncate", False) or asked is not None
        tokens = most if asked is None or asked < 0 else min(asked, most)
        return cls(tokens, side if cuts else None, service.model.trained_tokens * (tokens == most))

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
            f"{cures}{', or start the server with a larger -c' if tokens <= self.with_larger_context else ''}.",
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
