"""Passages a second that a server embeds, while a few clients each keep one request open."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Final

import numpy as np
import uvloop

from manyslot.bench.errors import BenchError
from manyslot.bench.limits import ModelCosts
from manyslot.bench.load.client import Endpoint, Exchange, post
from manyslot.bench.load.replies import Response
from manyslot.bench.load.servers import Program
from manyslot.bench.reports.results import Finding
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.tokeniser.vocabulary import Vocabulary

WORD_MARKS: Final = ("\N{LOWER ONE EIGHTH BLOCK}", "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}")  # how a space is spelt
ADDED_TOKENS: Final = 2


@dataclass(frozen=True)
class EmbeddingLoad:
    clients: int
    inputs: int  # in a request
    tokens: int  # in a passage, on average: the lengths are spread evenly from half of this to one and a half times
    seconds: float  # for each server in a round
    rounds: int

    @property
    def longest(self) -> int:
        return self.tokens * 3 // 2


def passages(model: Path, load: EmbeddingLoad) -> Iterator[str]:
    """Texts of random words of one token each, so that the server tokenises too. Every server gets the same."""
    vocabulary, random = Vocabulary(model), Random(0)
    spellings = GgufFile(model).metadata["tokenizer.ggml.tokens"]
    words = [
        text[1:] for text in spellings if text.startswith(WORD_MARKS) and text[1:].isascii() and text[1:].isalpha()
    ]
    words = [
        word for word in words[:5000] if len(vocabulary.encode(f" {word}", add_special=False, parse_special=False)) == 1
    ]
    if not words:
        raise BenchError(f"{model.name} has no words in its vocabulary to make passages of.")
    while True:
        tokens = random.randint(load.tokens // 2, load.longest)
        yield " ".join(random.choices(words, k=max(tokens - ADDED_TOKENS, 1)))


def measure_embeddings(
    ours: Program | None, model: ModelCosts, peers: Sequence[tuple[str, Program]], load: EmbeddingLoad
) -> Iterator[Finding]:
    """The servers take turns, since a shared host's speed drifts. A ratio is the median over the rounds."""
    # llama-server needs a whole input in one pass, and gives each slot its part of -c.
    room = -(-load.longest // 256) * 256
    sizings: list[tuple[str, Program, tuple[object, ...]]] = [("manyslot", ours, ("-c", room))] if ours else []
    sizings += [(name, peer, ("-b", room, "-ub", room, "-np", 4, "-c", 4 * room)) for name, peer in peers]
    with ExitStack() as servers:
        turns = []
        for _, program, sizing in sizings:
            endpoint = servers.enter_context(program.running("--embeddings", *map(str, sizing))).endpoint
            texts = passages(program.model, load)
            _rates(endpoint, texts, replace(load, inputs=2, seconds=0))  # the first passes touch their memory
            turns.append(partial(_rates, endpoint, texts, load))
        rates = np.array([[turn() for turn in turns] for _ in range(load.rounds)])
    for index, (name, _, _) in enumerate(sizings):
        passage_rate, token_rate = np.median(rates[:, index], axis=0).tolist()
        values = {"passages_per_second": passage_rate, "tokens_per_second": token_rate}
        summary = f"{passage_rate:,.1f} passages/s, {token_rate:,.0f} tokens/s"
        if ours and index:
            values["manyslot_ratio"] = float(np.median(rates[:, 0, 1] / rates[:, index, 1]))
            summary += f"; manyslot is {values['manyslot_ratio']:.2f}x as fast"
        yield Finding(model.digest, name, "embeddings", summary, values)


def _rates(endpoint: Endpoint, texts: Iterator[str], load: EmbeddingLoad) -> tuple[float, float]:
    """Passages a second, and tokens."""
    began = time.perf_counter()
    exchanges = uvloop.run(_keep_busy(endpoint, texts, load))
    seconds = time.perf_counter() - began
    return len(exchanges) * load.inputs / seconds, sum(map(_tokens_of, exchanges)) / seconds


async def _keep_busy(endpoint: Endpoint, texts: Iterator[str], load: EmbeddingLoad) -> list[Exchange]:
    """Each client sends at least one request, and none once its time is up."""
    exchanges: list[Exchange] = []
    deadline = time.perf_counter() + load.seconds

    async def client() -> None:
        while True:
            body = {"input": [next(texts) for _ in range(load.inputs)], "encoding_format": "base64"}
            exchanges.append(exchange := post(endpoint, "/v1/embeddings", body))
            await exchange.run()
            if exchange.failure or time.perf_counter() >= deadline:
                return

    await asyncio.gather(*(client() for _ in range(load.clients)))
    return exchanges


def _tokens_of(exchange: Exchange) -> int:
    if (response := Response(exchange)).failure:
        raise BenchError(f"A request for embeddings failed: {response.failure}")
    return int(json.loads(response.body)["usage"]["prompt_tokens"])
