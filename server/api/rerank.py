"""POST /rerank: scores documents against a query, in Jina's and Cohere's form, or in TEI's if they come as `texts`."""

import math
import re
from array import array
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
from fastapi import APIRouter, Request, Response

from manyslot.server.api.embeddings import InputLimit, encode, most_inputs, rows_of
from manyslot.server.api.service import Service, service_of
from manyslot.server.errors import ApiError
from manyslot.server.generation.admission import PROMPT_TOKEN_BYTES
from manyslot.server.generation.updates import Result
from manyslot.server.http.body import read_body
from manyslot.server.http.context import context_of
from manyslot.server.http.fields import Fields, describe
from manyslot.server.http.responses import Json

TEMPLATE_KEY: Final = "tokenizer.chat_template.rerank"
_BLANKS: Final = re.compile(r"\{(query|document)\}")

router = APIRouter()


@router.post("/rerank")
@router.post("/reranking")
@router.post("/v1/rerank")
@router.post("/v1/reranking")
async def rerank(http: Request) -> Response:
    service = service_of(http)
    if not service.model.ranks:
        raise ApiError(
            501, f"{service.model.name} does not rank. Serve a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    body = await read_body(http)
    name, for_tei = body.first("documents", "texts"), "texts" in body
    query, documents = _text(body, "query", body.required("query")), _read_documents(body, name, most_inputs(service))
    top_n, limit = body.integer("top_n", len(documents), 0), InputLimit.read(body, service)
    model_name = body.string("model", service.model.name)
    repeats_texts = body.boolean("return_text" if for_tei else "return_documents", False)
    service.open_requests.check_room(1)  # before any work is spent on them

    def tokenise() -> "list[array[int]]":
        pairs = _Pairs(service, query)
        if (query_tokens := len(pairs.tokens(""))) > limit.tokens:
            raise limit._replace(cut_side="right").refusal("query", query_tokens)  # never cut, so advise no `truncate`
        context_of(http).account.check(len(documents) * query_tokens * PROMPT_TOKEN_BYTES, "a query for each document")
        start, end = pairs.around_document()
        return [
            limit.fitted(pairs.tokens(text), f"{name}[{index}]", start, end) for index, text in enumerate(documents)
        ]

    size = body.size_bytes + len(query) * len(documents)
    results = await encode(http, body, await service.threads.run_if_long(size, tokenise))
    tokens = sum(len(result.prompt) for result in results)

    def entry(index: int, score: float) -> Json:
        if for_tei:
            return {"index": index, "score": score} | ({"text": documents[index]} if repeats_texts else {})
        repeated = {"document": {"text": documents[index]}} if repeats_texts else {}
        return {"index": index, "relevance_score": score} | repeated

    def reply() -> object:
        scores = [_score(result, service) for result in results]
        entries = [entry(*scored) for scored in sorted(enumerate(scores), key=lambda scored: -scored[1])[:top_n]]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return entries if for_tei else {"model": model_name, "object": "list", "usage": usage, "results": entries}

    return await service.reply(body.size_bytes + sum(rows_of(result).size for result in results), reply)


def _read_documents(body: Fields, name: str, most: int) -> list[str]:
    body.required(name)
    if not 1 <= len(given := body.array(name, [])) <= most:
        raise body.error(name, f"must hold from 1 to {most:,} texts, but has {len(given):,}.")
    return [_text(body, f"{name}[{index}]", item) for index, item in enumerate(given)]


def _text(body: Fields, name: str, item: Any) -> str:
    if isinstance(item, str):
        return item
    if not isinstance(item, dict):
        raise body.error(name, f'must be a string, or an object with a "text", but is {describe(item)}.')
    if item.get("image") or item.get("video"):
        raise ApiError(400, "Images, audio and video are not supported: this server takes text only.")
    (fields := Fields(item, f"{name}.")).required("text")
    return "".join(fields.strings("text", ()))


class _Pairs:
    """Joins the query to documents, by the model's template if it has one. Neither can spell a control token."""

    def __init__(self, service: Service, query: str) -> None:
        self._vocabulary, self._query = service.vocabulary, query
        self._parts: list[str | int] = []
        if isinstance(template := service.model.metadata.get(TEMPLATE_KEY), str):
            special = {text: token for text, token in self._vocabulary.special_spellings.items() if text in template}
            pattern = "|".join(map(re.escape, sorted(filter(None, special), key=len, reverse=True))) or "(?!)"
            self._parts = [special.get(part, part) for part in re.split(f"({pattern})", template) if part]
        else:
            start, self._end = self._vocabulary.added_tokens
            self._start = start + self._encoded(query) + self._vocabulary.pair_separators

    def tokens(self, document: str) -> "array[int]":
        if not self._parts:
            return array("I", self._start + self._encoded(document) + self._end)
        texts, tokens = {"query": self._query, "document": document}, array("I")
        for part in self._parts:
            tokens.extend([part] if isinstance(part, int) else self._encoded(_BLANKS.sub(lambda m: texts[m[1]], part)))
        return tokens

    def around_document(self) -> tuple[Sequence[int], Sequence[int]]:
        """The tokens before any document, and those after it, which a cut must spare."""
        if not self._parts:
            return self._start, self._end
        one, other = (np.array(self.tokens(text)) for text in ("a", "0 0 0"))
        differ_from_start, differ_from_end = one != other[: len(one)], one[::-1] != other[::-1][: len(one)]
        return one[: differ_from_start.argmax()].tolist(), one[len(one) - differ_from_end.argmax() :].tolist()

    def _encoded(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, add_special=False, parse_special=False)


def _score(result: Result, service: Service) -> float:
    """As in llama.cpp, an encoder's is its classifier's logit, and a decoder's the probability of "yes" over "no"."""
    row = rows_of(result)[0]
    if (classifier := service.model.classifier) is None:
        return float(row[0])
    yes, no = (math.fsum(terms) for terms in (classifier.astype(np.float64) * row).tolist())
    return 1 / (1 + math.exp(min(no - yes, 700)))
