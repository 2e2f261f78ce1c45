"""How long /health, /metrics and /slots wait beside one heavy request, and what ten times its size costs."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from itertools import cycle
from typing import Any, Final

import uvloop

from manyslot.bench.errors import BenchError
from manyslot.bench.limits import ModelCosts
from manyslot.bench.load.client import Endpoint, Exchange, post
from manyslot.bench.load.replies import Response
from manyslot.bench.load.servers import Program
from manyslot.bench.reports.results import Finding

ROUTES: Final = ("/health", "/metrics", "/slots")
MOST_WAIT_SECONDS: Final = 0.1
POLL_SECONDS: Final = 0.005
SENTENCE: Final = "The quick brown fox jumps over the lazy dog. "


def _asking(**fields: Any) -> dict[str, Any]:
    return {"prompt": "Once", "n_predict": 16, "ignore_eos": True, "cache_prompt": False, **fields}


def _schema(fields: int) -> dict[str, Any]:
    properties = {f"field{index}": {"type": "string", "maxLength": 9} for index in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def _chat(turns: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[turn % 2], "content": SENTENCE * 10} for turn in range(turns + 1)]


# Each is a route, and its body at a scale of 1 or 10.
LOADS: Final[Mapping[str, tuple[str, Callable[[int], Any]]]] = {
    "7,000-token prompt": ("/completion", lambda scale: _asking(prompt=[300] * 700 * scale, n_predict=1)),
    "1 MB tokenised": ("/tokenize", lambda scale: {"content": SENTENCE * 2400 * scale, "with_pieces": True}),
    "2,000 turns rendered": ("/apply-template", lambda scale: {"messages": _chat(200 * scale)}),
    "3,000-field schema": ("/completion", lambda scale: _asking(json_schema=_schema(300 * scale))),
    "250 stop strings": ("/completion", lambda scale: _asking(stop=[f"stop {n}" for n in range(25 * scale)])),
    "30,000 biases": ("/completion", lambda scale: _asking(logit_bias=[[n % 256, 0.1] for n in range(3000 * scale)])),
}


def measure_probes(program: Program, model: ModelCosts) -> Iterator[Finding]:
    with program.running("-c", "8192", "--metrics") as server:
        for name, (route, body) in LOADS.items():
            _, (small_seconds, _), (seconds, wait_seconds) = (
                uvloop.run(_poll_beside(server.endpoint, route, body(scale))) for scale in (1, 1, 10)
            )
            summary = (
                f"probes waited at most {1000 * wait_seconds:.0f} ms; it took {seconds:.2f} s, "
                f"{seconds / small_seconds:.1f} times as long as a tenth of it"
            )
            values = {"wait_seconds": wait_seconds, "seconds": seconds, "growth": seconds / small_seconds}
            yield Finding(model.digest, "manyslot", name, summary, values, wait_seconds < MOST_WAIT_SECONDS)


async def _poll_beside(endpoint: Endpoint, route: str, body: Any) -> tuple[float, float]:
    """Returns the request's time, and the longest of the probes'."""
    heavy = post(endpoint, route, body)
    running, routes, exchanges = asyncio.create_task(heavy.run()), cycle(ROUTES), [heavy]
    while not running.done():
        exchanges.append(probe := Exchange(endpoint, endpoint.message("GET", next(routes))))
        await probe.run(POLL_SECONDS)
    if failure := next(filter(None, (Response(exchange).failure for exchange in exchanges)), None):
        raise BenchError(f"A request failed: {failure}")
    seconds, *waits = (exchange.received[-1][0] - exchange.sent_at for exchange in exchanges)
    return seconds, max(waits)
