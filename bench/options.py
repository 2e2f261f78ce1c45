"""The command line of `manyslot bench`."""

import argparse
import json
import math
import shlex
import sys
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Final

from manyslot.bench.modes.scenarios import SCENARIOS
from manyslot.native.settings import ISA_NAMES

PEER_SETTINGS: Final = {"default": (), "no-repack": ("--no-repack",)}
MOST_USERS = 1000  # each has a socket, and a process may usually open 1,024 files
MOST_TOKENS = 1 << 20
RESERVED_FIELDS: Final = ("prompt", "stream", "n_predict", "max_tokens", "max_completion_tokens", "n", "n_cmpl")
FLAG_LISTS: Final = ("--flags", "--peer-flags")
MODES: Final = {
    "sweep": "Speed and latency over HTTP as users are added. This is the default mode.",
    "evidence": "The proof of every instruction set of this CPU, and then the sweep, saved in a file to send us.",
    "threads": "Speed as threads are added, beside the peer's and beside what `manyslot plan` predicts.",
    "scenarios": "Nine situations in which servers are known to fail.",
    "embeddings": "Passages/s that a model embeds for a few clients.",
    "engine": "Steps of chosen sizes without HTTP, split by kernel, waiting and Python.",
    "overhead": "Streamed tokens/s through the real server and engine, with a model that costs nothing.",
    "idle": "How long the workers stand idle between steps, under HTTP load.",
    "startup": "Start to first token with the kernel cache empty and filled, and peak memory.",
    "speculation": "What drafts gain when one user asks a chat model to repeat, edit or invent a passage.",
    "probes": "How long /health, /metrics and /slots wait beside one heavy request.",
    "soak": "A long, unruly load on every dialect, and whether the server is then as it was.",
    "report": "Merge saved results, and print or plot them again.",
    "model": "Write a GGUF file of a real shape with random weights.",
}


def _whole(least: int, most: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most:,}")
        return int(text)

    return convert


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _counts(text: str) -> list[int]:
    counts: set[int] = set()
    for part in text.split(","):
        ends = [_whole(1, MOST_USERS)(end) for end in part.split("-", 1)]
        if ends[0] > ends[-1]:
            raise argparse.ArgumentTypeError(f"the range {part!r} runs backwards")
        counts.update(range(ends[0], ends[-1] + 1))
    return sorted(counts)


def _lengths(text: str) -> list[tuple[int, int]]:
    pairs = [part.split("/") for part in text.split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of tokens in/out, such as 32/256,256/32")
    tokens = _whole(1, MOST_TOKENS)
    return list(dict.fromkeys((tokens(prompt), tokens(new)) for prompt, new in pairs))


def _fields(text: str) -> str:
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError(f'{text!r} is not a JSON object, such as {{"repeat_penalty": 1.1}}')
    if reserved := [name for name in RESERVED_FIELDS if name in fields]:
        raise argparse.ArgumentTypeError(f"the benchmark sets {reserved[0]} itself; use --lengths and --users")
    return json.dumps(fields, sort_keys=True)


def _some_of(names: Collection[str]) -> Callable[[str], list[str]]:
    def convert(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in names]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(names)}")
        return list(dict.fromkeys(text.split(",")))

    return convert


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be split into flags: {error}") from None


def _add_sweep(add: Callable[..., Any]) -> None:
    add("--users", type=_counts, default="1,3,10,30,100", help="counts or ranges, such as 1,3 or 1-128 (%(default)s)")
    add("--lengths", type=_lengths, default="32/256,256/32", help="tokens in/out; N/1 times prompts (%(default)s)")
    add("--deep", action="store_true", help="compute the prompts first, then time generation alone")
    add("--shared-prefix", type=_whole(0, MOST_TOKENS), default=0, metavar="N", help="tokens before every prompt")
    add("--rate", type=_positive, default=0.0, help="Poisson arrivals per second (all at once)")
    add("--served-speed", type=_positive, default=0.0, help="tokens/s that a user needs to count as served")
    add("--fields", type=_fields, default="{}", metavar="JSON", help="added to every request")
    add("--point-seconds", type=_positive, default=0.0, metavar="S", help="repeat each point within this time (once)")
    add("--rounds", type=_whole(1, 100), default=1, help="repeat the whole sweep, on fresh servers")
    add("--restart", action="store_true", help="start a fresh server for every point, with a slot per user")
    add("--seed", type=int, help="of the prompts (new each time, so that a running server has none cached)")
    add("-c", "--ctx-size", type=_whole(1, 1 << 30), help="for every server started (what the workload needs)")
    add("-np", "--parallel", type=_whole(1, MOST_USERS), help="for every server started (the most users)")
    add("--url", help="measure this running server; a URL ending in /v1 is spoken to as OpenAI")
    add("--api-key", default="", help="for --url")
    add("--pid", type=_whole(1, 1 << 31), help="of the server at --url, for its memory")
    add("--name", help="what the results call the measured server")
    add("--peer-settings", type=_some_of(PEER_SETTINGS), default=",".join(PEER_SETTINGS), help="(%(default)s)")
    add("--peer-results", type=Path, action="append", default=[], metavar="FILE", help="reuse its peer figures")
    add("--no-limit", action="store_true", help="do not measure the machine's peaks")


def _add_threads(add: Callable[..., Any]) -> None:
    add("--counts", type=_counts, help="of threads, such as 8,24,48 (1, 2, 4 and so on, up to -t)")
    add("--users", type=_counts, default="1,10", help="(%(default)s)")
    add("--lengths", type=_lengths, default="32/32", help="tokens in/out; N/1 times prompts (%(default)s)")
    add("--point-seconds", type=_positive, default=0.0, metavar="S", help="repeat each point within this time (once)")
    add("--peer-settings", type=_some_of(PEER_SETTINGS), default=",".join(PEER_SETTINGS), help="(%(default)s)")


def _add_embeddings(add: Callable[..., Any]) -> None:
    add("--clients", type=_whole(1, MOST_USERS), default=4, help="each keeps one request open (%(default)s)")
    add("--inputs", type=_whole(1, 2048), default=16, help="passages in a request (%(default)s)")
    add("--tokens", type=_whole(4, MOST_TOKENS), default=128, help="in a passage, give or take half (%(default)s)")
    add("--seconds", type=_positive, default=3.0, help="for each server in a round (%(default)g)")
    add("--rounds", type=_whole(1, 100), default=5, help="in which the servers take turns (%(default)s)")


def _add_engine(add: Callable[..., Any]) -> None:
    add("-p", "--tokens", type=_counts, default="1,2,4,8,10,16,32,64,100,128", help="in a step (%(default)s)")
    add("--style", choices=("generation", "prompt"), default="generation", help="a token per sequence, or all in one")
    add("-d", "--depth", type=_whole(0, MOST_TOKENS), default=0, help="tokens already cached, rounded up to pages")
    add("--steps", type=_whole(1, 1000), default=1, help="in a row at each size (%(default)s)")
    add("--rounds", type=_whole(1, 1000), default=15, help="over all sizes, each in a new order (%(default)s)")
    add("--seconds", type=_positive, default=math.inf, help="stop early, after the last round that fits")
    add("--isa", choices=ISA_NAMES, default="auto")


def _add_shared(mode: str, add: Callable[..., Any]) -> None:
    saved = f"evidence-{time.strftime('%Y%m%d-%H%M%S')}.json" if mode == "evidence" else None
    add("--json", type=Path, default=saved, metavar="FILE", help="save the results here, after every point")
    if mode in ("sweep", "evidence", "report"):
        add("--plot", type=Path, metavar="FILE", help="draw speed against users: .png, .svg or .pdf")
    if mode == "report":
        return
    add("-m", "--model", type=Path, required=mode != "sweep", metavar="GGUF")
    add("-t", "--threads", type=_whole(1, 4096), help="for every server and for the peaks (the usable physical cores)")
    if mode != "engine":
        add("--flags", type=_words, default=[], help='more flags for manyslot, such as "-ub 128"')
        add("--timeout", type=_positive, default=1800.0, help="seconds for a start or a request (%(default)g)")
    if mode in ("sweep", "evidence", "scenarios", "threads", "embeddings"):
        add("--peer", metavar="BINARY", help="a llama-server, or a command with its flags, to start and compare")
        add("--peer-flags", type=_words, default=[], help="more flags for the peer")
    if mode in ("sweep", "evidence", "scenarios"):
        add("--only-peer", action="store_true", help="leave manyslot out")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="manyslot bench", epilog="Each mode has a --help of its own.")
    parser.set_defaults(plot=None, only_peer=False, url=None, pid=None, name=None, peer_results=[])  # for modes without
    modes = parser.add_subparsers(dest="mode", metavar="MODE")
    add: dict[str, Callable[..., Any]] = {}
    for mode, description in MODES.items():
        add[mode] = modes.add_parser(mode, help=description, description=description, allow_abbrev=False).add_argument
        _add_shared(mode, add[mode])
    _add_sweep(add["sweep"])
    _add_sweep(add["evidence"])
    _add_threads(add["threads"])
    _add_embeddings(add["embeddings"])
    _add_engine(add["engine"])
    names = ", ".join(SCENARIOS)
    add["scenarios"]("--only", type=_some_of(SCENARIOS), default=list(SCENARIOS), metavar="NAMES", help=names)
    for mode, users, new_tokens in (("overhead", "100", 1000), ("idle", "1,100", 64)):
        add[mode]("--users", type=_counts, default=users, help="(%(default)s)")
        add[mode]("--new-tokens", type=_whole(2, MOST_TOKENS), default=new_tokens, help="per user (%(default)s)")
        add[mode]("--fields", type=_fields, default="{}", metavar="JSON", help="added to every request")
    add["soak"]("--clients", type=_whole(1, MOST_USERS), default=200, help="(%(default)s)")
    add["soak"]("--minutes", type=_positive, default=30.0, help="(%(default)g)")
    add["report"]("files", type=Path, nargs="+", metavar="FILE")
    if not argv:
        parser.print_help(sys.stderr)
        parser.exit(2)
    named = argv[0] in ("-h", "--help") or not argv[0].startswith("-")
    return parser.parse_args(_joined(argv if named else ["sweep", *argv]))


def _joined(argv: Sequence[str]) -> list[str]:
    """argparse would take the `-kvu` of `--flags -kvu` for a flag of ours."""
    words = iter(argv)
    return [f"{word}={next(words, '')}" if word in FLAG_LISTS else word for word in words]
