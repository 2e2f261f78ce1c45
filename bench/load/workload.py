"""What the users of a benchmark ask for."""

import itertools
import json
from dataclasses import dataclass
from random import Random
from typing import Any

from manyslot.bench.errors import BenchError
from manyslot.bench.load.client import Endpoint, completion
from manyslot.bench.load.replies import Reply, send_all


class Prompts:
    """Random token ids. Each stream of them has a name, so that two servers can be sent the same prompts."""

    def __init__(self, name: str, vocabulary_size: int) -> None:
        self._name, self._vocabulary_size = name, vocabulary_size
        self.random = Random(name)
        # Control tokens sit at either end of a vocabulary.
        self._ordinary = range(vocabulary_size // 16, vocabulary_size * 7 // 8)

    def branch(self, name: str) -> "Prompts":
        """Returns another stream, from its start."""
        return Prompts(f"{self._name} {name}", self._vocabulary_size)

    def take(self, tokens: int) -> list[int]:
        return self.random.choices(self._ordinary, k=tokens)


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    new_tokens: int
    shared_tokens: int = 0  # come before each user's own prompt, the same for all
    deep: bool = False  # the prompts are computed beforehand, and only generation is timed
    arrivals_per_second: float = 0.0  # Poisson; 0 sends all at once
    served_tokens_per_second: float = 0.0  # a user whose stream is slower does not count as served
    fields_json: str = "{}"  # added to each request

    @property
    def depth_tokens(self) -> int:
        return self.shared_tokens + self.prompt_tokens

    @property
    def sequence_tokens(self) -> int:
        return self.depth_tokens + self.new_tokens

    @property
    def times_prompts(self) -> bool:
        return self.new_tokens == 1

    @property
    def unit(self) -> str:
        return "prompt tokens/s" if self.times_prompts else "tokens/s"

    def __str__(self) -> str:
        parts = [f"{self.prompt_tokens:,} {'deep' if self.deep else 'in'}, {self.new_tokens:,} out"]
        if self.shared_tokens:
            parts.append(f"after {self.shared_tokens:,} shared")
        if self.arrivals_per_second:
            parts.append(f"{self.arrivals_per_second:g} arrivals/s")
        parts += [f"{name}={json.dumps(value)}" for name, value in json.loads(self.fields_json).items()]
        return ", ".join(parts)

    def send(
        self, endpoint: Endpoint, users: int, prompts: Prompts, fields: dict[str, Any] | None = None
    ) -> list[Reply]:
        """Sends one request per user."""
        fields = (fields or {}) | json.loads(self.fields_json)
        shared = prompts.take(self.shared_tokens)
        texts = [shared + prompts.take(self.prompt_tokens) for _ in range(users)]
        delays: list[float] = []
        if self.arrivals_per_second:
            gaps = (prompts.random.expovariate(self.arrivals_per_second) for _ in range(users - 1))
            delays = list(itertools.accumulate(gaps, initial=0.0))
        exchanges = [
            completion(endpoint, text, self.new_tokens, {"seed": prompts.random.getrandbits(31)} | fields)
            for text in texts
        ]
        return send_all(exchanges, self.new_tokens, delays)


WARM_UP, WARM_UP_USERS = Workload(16, 4), 2
SLOT_GRAIN_TOKENS = 256  # llama-server rounds each slot's share of -c to this


def rounded_up(tokens: int, grain: int) -> int:
    return -(-tokens // grain) * grain


def pool_tokens_for(workload: Workload, slots: int) -> int:
    """Asks for no more than is needed: llama-server commits all of -c at once, and splits it between its slots."""
    return slots * rounded_up(max(workload.sequence_tokens, WARM_UP.sequence_tokens) + 1, SLOT_GRAIN_TOKENS)


def warm_up(endpoint: Endpoint, prompts: Prompts, fields_json: str = "{}") -> None:
    """Also finds a wrong URL, key or field before any time is spent."""
    workload = Workload(WARM_UP.prompt_tokens, WARM_UP.new_tokens, fields_json=fields_json)
    replies = workload.send(endpoint, WARM_UP_USERS, prompts)
    if all(reply.failure for reply in replies):
        raise BenchError(f"The warm-up request to {endpoint.host}:{endpoint.port} failed: {replies[0].failure}")
