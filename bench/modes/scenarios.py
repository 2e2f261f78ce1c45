"""Nine situations in which LLM servers are known to fail, for any server that takes llama-server's flags."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import Any, Final, NamedTuple

import uvloop

from manyslot.bench.load.client import Endpoint, Exchange, completion, post
from manyslot.bench.load.drift import repeats, speed_ratio, steady_seconds
from manyslot.bench.load.measures import measure
from manyslot.bench.load.memory import MIB
from manyslot.bench.load.replies import Reply, Response, read_reply, send_all
from manyslot.bench.load.servers import Program
from manyslot.bench.load.workload import Prompts, Workload, warm_up
from manyslot.slots.runner import PAGE_TOKENS

# Unstreamed, because a stream leaves out the ids of tokens that end inside a character.
WITH_TOKENS: Final = {"stream": False, "return_tokens": True, "temperature": 0}
UNCACHED: Final = {"cache_prompt": False}
TOLERANCE = 0.05
TIMED_SECONDS, FEWEST_REPEATS, MOST_REPEATS = 22.0, 3, 40
TURN_TOKENS, ANSWER_TOKENS = 100, 48  # an answer longer than a page shows whether generated tokens are cached
BATCH_PROMPTS, BATCH_PROMPT, CHATS, CHAT = 1000, Workload(24, 8), 5, Workload(32, 16)


class Outcome(NamedTuple):
    holds: bool
    summary: str
    values: dict[str, float]


class Refused(Exception):
    """A request failed that the scenario cannot go on without."""


@dataclass(frozen=True)
class Ask:
    prompt: list[int]
    new_tokens: int
    fields: Mapping[str, Any]


def _together(endpoint: Endpoint, asks: Sequence[Ask], fields: Mapping[str, Any] | None = None) -> list[Reply]:
    exchanges = [completion(endpoint, ask.prompt, ask.new_tokens, {**ask.fields, **(fields or {})}) for ask in asks]
    return send_all(exchanges, asks[0].new_tokens)


def _alone(endpoint: Endpoint, asks: Sequence[Ask]) -> list[Reply]:
    return _required([_together(endpoint, [ask], UNCACHED)[0] for ask in asks])


def _required(replies: list[Reply]) -> list[Reply]:
    for reply in replies:
        if reply.failure:
            raise Refused(reply.failure)
    return replies


def _chats(endpoint: Endpoint, prompts: Prompts, count: int, final_tokens: int) -> Outcome:
    histories: list[list[int]] = [[] for _ in range(count)]
    turns = final_tokens // (TURN_TOKENS + ANSWER_TOKENS)
    first_tokens = final_tokens - turns * (TURN_TOKENS + ANSWER_TOKENS) + TURN_TOKENS
    recomputed, failure = 0, ""
    for history in histories * turns:
        added = prompts.take(TURN_TOKENS if history else first_tokens)
        [reply] = _together(endpoint, [Ask(history + added, ANSWER_TOKENS, WITH_TOKENS)])
        if failure := reply.failure:
            break
        recomputed = max(recomputed, reply.computed_tokens - len(added))
        history += added + reply.tokens
    reached = min(map(len, histories))
    return Outcome(
        reached == final_tokens and recomputed <= PAGE_TOKENS,
        f"reached {reached:,} of {final_tokens:,} tokens; a turn computed at most {recomputed} old ones "
        f"({PAGE_TOKENS} allowed)" + (f"; then {failure}" if failure else ""),
        {"reached_tokens": reached, "recomputed_tokens": recomputed},
    )


def long_chat(program: Program, prompts: Prompts) -> Outcome:
    """One chat grows to 97% of -c 2048, with four slots."""
    with program.running("-c", "2048", "-np", "4") as server:
        return _chats(server.endpoint, prompts, 1, int(2048 * 0.97))


def taking_turns(program: Program, prompts: Prompts) -> Outcome:
    """Three chats take turns on two slots, to 90% of the pool."""
    with program.running("-c", "2048", "-np", "2") as server:
        return _chats(server.endpoint, prompts, 3, int(2048 * 0.9 / 3))


def shared_prompt(program: Program, prompts: Prompts) -> Outcome:
    """16 users arrive together with one cold 600-token system prompt and 20 tokens each."""
    users, small_pool_tokens = 16, 4096
    workload = Workload(20, 4, shared_tokens=600)
    with program.running("-c", "12288", "-np", str(users)) as server:
        computed = sum(reply.computed_tokens for reply in _required(workload.send(server.endpoint, users, prompts)))
    # From outside, one stored copy shows as more streams at once than the pool has room for copies.
    with program.running("-c", str(small_pool_tokens), "-np", str(users), "-kvu") as server:
        replies = Workload(20, 128, shared_tokens=600).send(server.endpoint, users, prompts)
    spans = [(reply.token_times[0], reply.token_times[-1]) for reply in replies if not reply.failure]
    at_once = max((sum(first <= start <= last for first, last in spans) for start, _ in spans), default=0)
    copies = small_pool_tokens // workload.depth_tokens
    allowed = workload.shared_tokens + users * (workload.prompt_tokens + PAGE_TOKENS)
    return Outcome(
        computed <= allowed and at_once > copies and len(spans) == users,
        f"computed {computed:,} prompt tokens ({allowed:,} allowed); in a pool with room for {copies} copies, "
        f"{at_once} streamed at once and {len(spans)} of {users} ended whole",
        {"computed_tokens": computed, "streams_at_once": at_once, "whole": len(spans)},
    )


def full_pool(program: Program, prompts: Prompts) -> Outcome:
    """8 requests need three times the pool between them."""
    asks = [Ask(prompts.take(96), 192, WITH_TOKENS) for _ in range(8)]
    with program.running("-c", "768", "-np", "8", "-kvu") as server:
        crowd = _together(server.endpoint, asks)
        whole = [(ask, reply) for ask, reply in zip(asks, crowd, strict=True) if not reply.failure]
        same = sum(reply.tokens == _alone(server.endpoint, [ask])[0].tokens for ask, reply in whole)
    return Outcome(
        same == len(asks),
        f"{len(whole)} of {len(asks)} ended whole, {same} with the answer that they get alone",
        {"whole": len(whole), "same_as_alone": same},
    )


def _seconds(workload: Workload, endpoint: Endpoint, users: int, prompts: Prompts) -> float:
    return measure(workload, _required(workload.send(endpoint, users, prompts))).seconds


def recovery(program: Program, prompts: Prompts) -> Outcome:
    """Workload A, a heavier B, then A again. A twin that is spared B shows what the host's speed does meanwhile."""
    light, heavy, pool_tokens = Workload(24, 20), Workload(88, 32), 2048
    sizing = ("-c", str(pool_tokens), "-np", "16", "-kvu")
    with program.running(*sizing) as server, program.running(*sizing) as twin:
        endpoint, memory = server.endpoint, server.memory
        assert memory

        def speed_beside_twin() -> float:
            # Always the same prompts, or A would fill the twin's pool as B fills the other's.
            turns = repeats(TIMED_SECONDS / 2, FEWEST_REPEATS, MOST_REPEATS)
            return speed_ratio(
                endpoint, twin.endpoint, lambda each: _seconds(light, each, 4, prompts.branch("A")), turns
            )

        before = speed_beside_twin()
        _required(heavy.send(endpoint, 48, prompts))
        resident_bytes = memory.resident_bytes()  # B has filled the pool, so nothing is left to commit
        after = speed_beside_twin()
        grown_bytes = memory.resident_bytes() - resident_bytes
        [last] = Workload(pool_tokens - 16, 8).send(endpoint, 1, prompts)
    return Outcome(
        after >= before * (1 - TOLERANCE) and grown_bytes <= resident_bytes * TOLERANCE and not last.failure,
        f"the second A ran at {after / before:.1%} of the first; memory changed by {grown_bytes / MIB:+.1f} MiB "
        f"after B; a request for the whole pool then {'failed: ' + last.failure if last.failure else 'ended whole'}",
        {"speed_ratio": after / before, "grown_bytes": grown_bytes, "whole_pool_usable": not last.failure},
    )


def fewer_requests(program: Program, prompts: Prompts) -> Outcome:
    """1 to 8 requests on 8 slots."""
    workload, counts = Workload(6, 24), range(1, 9)
    with program.running("-c", "2048", "-np", "8") as server:
        warm_up(server.endpoint, prompts)
        samples = [
            (users, _seconds(workload, server.endpoint, users, prompts))
            for _ in repeats(TIMED_SECONDS, FEWEST_REPEATS, MOST_REPEATS)
            for users in prompts.random.sample(counts, len(counts))
        ]
    seconds = steady_seconds(samples)
    ratio, fewer, more = max((seconds[a] / seconds[b], a, b) for a in counts for b in counts if a < b)
    return Outcome(
        ratio <= 1 + TOLERANCE,
        f"{', '.join(f'{time:.3f}' for time in seconds.values())} s; at worst {fewer} took {ratio:.0%} of the time of "
        f"{more}",
        {"worst_ratio": ratio} | {f"seconds_{users}": time for users, time in seconds.items()},
    )


def same_answers(program: Program, prompts: Prompts) -> Outcome:
    """12 prompts, greedy or seeded: alone, in a crowd, cached, with other -b, -ub and -t, and in a tight pool."""
    seeded = [{"temperature": 0.8, "seed": index} if index % 2 else {} for index in range(12)]
    asks = [Ask(prompts.take(35 + 7 * index), 48, WITH_TOKENS | fields) for index, fields in enumerate(seeded)]
    roomy = ("-c", "3072", "-np", "12")
    others: dict[str, list[Reply]] = {}
    with program.running(*roomy) as server:
        alone = _alone(server.endpoint, asks)
        others["crowd"] = _together(server.endpoint, asks, UNCACHED)
        _together(server.endpoint, asks)  # a server need not keep what was sent as uncached
        others["cached"] = _together(server.endpoint, asks)
    other_threads = str(program.threads // 2 or 2)
    with program.with_flags("-b", "96", "-ub", "40", "-t", other_threads).running(*roomy) as server:
        others["other_flags"] = _together(server.endpoint, asks)
    with program.running("-c", "512", "-np", "12", "-kvu") as server:
        others["tight_pool"] = _together(server.endpoint, asks)
    changed = {
        name: {
            index for index, reply in enumerate(replies) if not reply.failure and reply.tokens != alone[index].tokens
        }
        for name, replies in others.items()
    }
    total = len(set().union(*changed.values()))
    failed = sum(bool(reply.failure) for replies in others.values() for reply in replies)
    details = ", ".join(f"{name.replace('_', ' ')} {len(indices)}" for name, indices in changed.items())
    return Outcome(
        not total and not failed,
        f"{total} of {len(asks)} answers changed ({details}); {failed} requests failed",
        {"changed": total, "failed": failed} | {name: len(indices) for name, indices in changed.items()},
    )


def _long_prompt_times(endpoint: Endpoint, prompts: Prompts) -> dict[str, float]:
    async def interleave(stream: Exchange, long: Exchange, short: Exchange, short_delay_seconds: float) -> None:
        streaming = asyncio.create_task(stream.run())
        await stream.streaming.wait()
        await asyncio.gather(long.run(), short.run(short_delay_seconds))
        stream.hang_up()
        await streaming

    alone_seconds = _required(Workload(3000, 1).send(endpoint, 1, prompts))[0].first_token_seconds
    stream = completion(endpoint, prompts.take(10), 4000)
    long, short = completion(endpoint, prompts.take(3000), 1), completion(endpoint, prompts.take(10), 1)
    uvloop.run(interleave(stream, long, short, alone_seconds / 10))
    long_reply, short_reply = _required([read_reply(long, 1), read_reply(short, 1)])
    streamed = read_reply(stream, 4000)
    if not streamed.token_times:
        raise Refused(streamed.failure)
    start, end = long_reply.sent_at, long_reply.token_times[0]
    if not streamed.failure:  # it ran to its end, and silence after that is no pause
        end = max(start, min(end, streamed.token_times[-1]))
    pause = max(b - a for a, b in pairwise([start, *(at for at in streamed.token_times if start < at < end), end]))
    wait, short_wait = long_reply.first_token_seconds, short_reply.first_token_seconds
    return {"alone_seconds": alone_seconds, "long_seconds": wait, "pause_seconds": pause, "short_seconds": short_wait}


def long_prompt(program: Program, prompts: Prompts) -> Outcome:
    """A 3,000-token prompt arrives while a stream runs; then a 10-token one."""
    with program.running("-c", "12288", "-np", "3") as server:
        warm_up(server.endpoint, prompts)
        rounds = [_long_prompt_times(server.endpoint, prompts) for _ in repeats(TIMED_SECONDS, 1, 5)]
    values = {name: median(times[name] for times in rounds) for name in rounds[0]}
    alone, pause, short = (
        median(times[name] / times["long_seconds"] for times in rounds)
        for name in ("alone_seconds", "pause_seconds", "short_seconds")
    )
    return Outcome(
        max(pause, short) < 1 / 10 and 1 / alone <= 4 / 3,
        f"the long prompt waited {values['long_seconds']:.2f} s, {1 / alone:.0%} of its wait alone (133% allowed); the "
        f"stream paused for {pause:.1%} of that and the short prompt waited {short:.1%} (10% allowed)",
        values,
    )


def _batch_beside_chats(
    endpoint: Endpoint, prompts: Prompts, chat_delays_seconds: Sequence[float] = ()
) -> tuple[float, list[Reply]]:
    """Returns the time until the last answer, and the chats' replies."""
    texts = [prompts.take(BATCH_PROMPT.prompt_tokens) for _ in range(BATCH_PROMPTS)]
    fields = {"n_predict": BATCH_PROMPT.new_tokens, "ignore_eos": True, "response_fields": ["tokens_predicted"]}
    batch = post(replace(endpoint, api_key="batch"), endpoint.path, {"prompt": texts, **fields})
    chats = [completion(endpoint, prompts.take(CHAT.prompt_tokens), CHAT.new_tokens) for _ in chat_delays_seconds]

    async def interleave() -> None:
        await asyncio.gather(batch.run(), *map(Exchange.run, chats, chat_delays_seconds))

    uvloop.run(interleave())
    if (response := Response(batch)).failure:
        raise Refused(response.failure)
    if [result["tokens_predicted"] for result in json.loads(response.body)] != [BATCH_PROMPT.new_tokens] * len(texts):
        raise Refused("the batch's answers are not all whole")
    replies = _required([read_reply(chat, CHAT.new_tokens) for chat in chats])
    return max(exchange.received[-1][0] for exchange in (batch, *chats)) - batch.sent_at, replies


def fair_shares(program: Program, prompts: Prompts) -> Outcome:
    """One key sends 1,000 prompts. Meanwhile, another sends five short chats."""
    more_work = 1 + CHATS * CHAT.sequence_tokens / (BATCH_PROMPTS * BATCH_PROMPT.sequence_tokens)
    waits, totals = [], []
    with program.running("-c", "32768", "-np", "128", "--api-key", "batch,chat") as server:
        endpoint = replace(server.endpoint, api_key="chat")
        warm_up(endpoint, prompts)
        alone = median(_required(CHAT.send(endpoint, 1, prompts))[0].first_token_seconds for _ in range(CHATS))
        for _ in repeats(2 * TIMED_SECONDS, 1, 5):
            undisturbed, _ = _batch_beside_chats(endpoint, prompts)
            delays = [undisturbed * (1 + chat) / (CHATS + 3) for chat in range(CHATS)]
            seconds, chats = _batch_beside_chats(endpoint, prompts, delays)
            waits += [chat.first_token_seconds for chat in chats]
            totals.append(more_work * undisturbed / seconds)
    wait, total = median(waits), median(totals)
    return Outcome(
        wait <= 10 * alone and total >= 1 - TOLERANCE,
        f"a chat's first token took {wait:.2f} s, {wait / alone:.1f} times its time alone (10 allowed; the slowest "
        f"{max(waits) / alone:.1f}); total tokens/s were {total:.1%} of the batch's alone (95% needed)",
        {"alone_seconds": alone, "chat_seconds": wait, "slowest_chat_seconds": max(waits), "total_ratio": total},
    )


SCENARIOS: Final[Mapping[str, Callable[[Program, Prompts], Outcome]]] = {
    play.__name__.replace("_", "-"): play
    for play in (
        *(long_chat, taking_turns, shared_prompt, full_pool, recovery),
        *(fewer_requests, same_answers, long_prompt, fair_shares),
    )
}


def play(name: str, program: Program, prompts: Prompts) -> Outcome:
    try:
        return SCENARIOS[name](program, prompts)
    except Refused as refusal:
        return Outcome(False, f"a request failed: {refusal}", {})
