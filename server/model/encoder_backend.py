"""Builds an encoder's back end, on our own kernels or on llama.cpp's, and presents it to the engine as a runner."""

import logging
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from manyslot.gpu_offload.devices import Device
from manyslot.native.encoders.bert import DENSE, read_bert
from manyslot.native.encoders.runner import NativeEncoder, Readout
from manyslot.native.errors import StartupError
from manyslot.native.files.encoder_keys import MOST_TOKENS_KEY
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.placement import describe, place_workers
from manyslot.native.host.topology import read_host
from manyslot.server.flags.config import Config
from manyslot.server.model.backend import Backend
from manyslot.server.model.facts import needs_token_types, read_facts
from manyslot.server.model.native_backend import native_settings
from manyslot.slots.cache.page_pool import pages_for
from manyslot.slots.request import Pooling, Request
from manyslot.slots.runner import BatchPlan, Drawn, Outputs

log = logging.getLogger(__name__)


class Encoder(Protocol):
    pass_tokens: int

    def pulse(self) -> bytes: ...

    def encode(self, inputs: Sequence[Sequence[int]]) -> list[NDArray[np.float32]]:
        """Takes inputs of at most `pass_tokens` in all, or a single longer one. Gives the rows of each."""


def describe_encoder(file: GgufFile, config: Config) -> str:
    """Says what start-up and `manyslot plan` both report. It reads no weight."""
    if config.adapters:
        raise StartupError(
            "--lora does not apply to an encoder. Merge the adapter into the model, or start without it."
        )
    facts = read_facts(file, config)
    pooled = f"{facts.embedding_width:,} values for each {'token' if facts.pooling is Pooling.NONE else 'input'}"
    output = "a score for each document" if facts.ranks else f"{pooled} (--pooling {facts.pooling.value})"
    tokens = _most_tokens(file, config, facts.trained_tokens)
    more = f" (-c allows up to {facts.trained_tokens:,})" if tokens < facts.trained_tokens else ""
    return (
        f"Encoder: {file.weight_bytes / 2**20:,.0f} MiB of weights, and no KV. It gives {output}. "
        f"An input has at most {tokens:,} tokens{more}."
    )


def load(file: GgufFile, config: Config, llama_cpp: tuple[str, Sequence[Device]] | None) -> Backend:
    """`llama_cpp` has the reason why that engine serves, and its devices."""
    facts, settings, host = read_facts(file, config), native_settings(config), read_host()
    readout, most_tokens = Readout(facts.pooling, facts.ranks), _most_tokens(file, config, facts.trained_tokens)
    for line in (*describe(host, settings), describe_encoder(file, config)):
        log.info("%s", line)
    if needs_token_types(file, config) and f"{DENSE}.weight" not in file.tensors:
        log.warning(
            "This reranker lacks BERT's pooler, which llama.cpp's converter drops, so its scores are not its makers'. "
            "Give its checkpoint to -hf or -m instead."
        )
    encoder: Encoder
    if llama_cpp:
        from manyslot.gpu_offload.encoder import LlamaCppEncoder  # these bring in all of llama-cpp-python
        from manyslot.server.model.llama_cpp_backend import offload_settings

        reason, devices = llama_cpp
        log.info("Engine: llama.cpp (%s). Its vectors may vary a little with the load.", reason)
        if needs_token_types(file, config):
            log.warning("llama.cpp lacks BERT's second token type, so this model ranks worse than on --engine native.")
        offload, seats = offload_settings(file, config), place_workers(host, settings)
        encoder = LlamaCppEncoder(file.path, offload, devices, seats, readout, most_tokens)
    else:
        encoder = NativeEncoder(file, read_bert(file), readout, settings)
    runner = EncoderRunner(encoder, config.slots * pages_for(most_tokens))
    sizes = file.tensors["token_embd.weight"].shape[0], most_tokens
    description = {"name": "llama.cpp" if llama_cpp else "native"}
    return Backend(runner, NoSampler(), *sizes, description=description, pulse=encoder.pulse, encodes=True)


def _most_tokens(file: GgufFile, config: Config, positions: int) -> int:
    """The limit that the model's makers set is the default. -c may raise it as far as the model has positions."""
    own = file.metadata.get(MOST_TOKENS_KEY)
    return min(positions, config.pool_tokens or (own if isinstance(own, int) and own > 1 else positions))


class EncoderRunner:
    """A `Runner` that caches nothing. Its pages only keep the engine's books, and there are enough for every slot."""

    fingerprint, page_bytes = "encoder", 0
    windows = states = None

    def __init__(self, encoder: Encoder, pool_pages: int) -> None:
        self._encoder, self.pool_pages = encoder, pool_pages

    def run(self, plan: BatchPlan) -> Outputs:
        assert not any(span.first_position for span in plan), "an encoder reads each input whole"
        nothing = np.empty((0, 0), np.float32)
        return Outputs(
            nothing, nothing, [rows for inputs in self._passes(plan) for rows in self._encoder.encode(inputs)]
        )

    def _passes(self, plan: BatchPlan) -> Iterator[list[Sequence[int]]]:
        inputs: list[Sequence[int]] = []
        tokens = 0
        for span in plan:
            if inputs and tokens + len(span.tokens) > self._encoder.pass_tokens:
                yield inputs
                inputs, tokens = [], 0
            inputs.append(span.tokens)
            tokens += len(span.tokens)
        yield inputs

    def fork(self, sequence: int, source: int | None, tokens: int) -> int:
        return 0

    def truncate(self, sequence: int, tokens: int) -> None:
        pass

    def drop(self, sequence: int) -> None:
        pass

    def read_page(self, page: int) -> bytes:
        return b""

    def write_page(self, page: int, content: bytes) -> None:
        pass


class NoSampler:
    """The engine opens no request of an encoder's, and draws for none."""

    def open(self, request: Request) -> None:
        raise TypeError("An encoder has no logits to sample.")

    def is_ready(self, request: int) -> bool:
        return True

    def draw(self, logits: NDArray[np.float32], requests: Sequence[int]) -> Sequence[Drawn | Exception]:
        raise TypeError("An encoder has no logits to sample.")

    def close(self, request: int) -> None:
        pass
