"""`manyslot plan`: prints what the server would do with these flags, without loading the weights."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from manyslot.bench.predict import loads
from manyslot.bench.predict.burst import CountedWindows, Stopwatch, predict_burst
from manyslot.bench.predict.gpus import described_gpu, measured_gpu
from manyslot.bench.predict.machine import described_machine, shipped_names, this_machine
from manyslot.bench.predict.replay import Pass, Replay
from manyslot.bench.predict.trace import Trace
from manyslot.native.budget import plan_memory
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.files.keys import Unsupported
from manyslot.native.host.placement import counted, describe
from manyslot.native.host.topology import read_host
from manyslot.native.loader import read_model
from manyslot.native.runtime.weights import loaded_bytes
from manyslot.native.tokeniser.llama_library import require_engine
from manyslot.server.flags.config import Config
from manyslot.server.flags.parser import parse
from manyslot.server.model.backend import Backend, engine_settings
from manyslot.server.model.draft_source import find_draft, within_memory
from manyslot.server.model.encoder_backend import describe_encoder
from manyslot.server.model.facts import apply_overrides, is_encoder
from manyslot.server.model.native_backend import native_settings
from manyslot.server.model.resolve import resolve_model
from manyslot.server.model.selection import LlamaCpp, choose_backend

MOST_USERS = 4096


def _within(least: int, most: int, text: str) -> int:
    if not (text.isdecimal() and least <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"takes whole numbers from {least} to {most:,}, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "manyslot plan",
        "manyslot plan -m MODEL [the server's flags] [options]",
        "Prints the placement, the memory budget and predicted speeds, without loading the weights.",
        add_help=False,  # -h would swallow the server's -hf
        allow_abbrev=False,
    )
    add, length = parser.add_argument, partial(_within, most=1 << 20)
    add("--machine", metavar="FILE", help=f"a described machine instead of this one; or {', '.join(shipped_names())}")
    add("--gpu", type=described_gpu, metavar="GIB,GB/S,TFLOPS", help="would this card help? From its data sheet")
    add(
        "--users",
        type=lambda text: [_within(1, MOST_USERS, count) for count in text.split(",")],
        default="1,3,10,30,100",
        metavar="N,...",
        help="users who arrive at once (%(default)s)",
    )
    add("--prompt-tokens", type=lambda text: length(1, text=text), default=32, metavar="N", help="each (%(default)s)")
    add("--new-tokens", type=lambda text: length(2, text=text), default=96, metavar="N", help="each (%(default)s)")
    add("--tiles", action="store_true", help="also replay a pass of each typical load, phase by phase")
    add("--json", nargs="?", const="-", metavar="FILE", help="write the figures as JSON, by default to standard output")
    return parser


def plan(arguments: Sequence[str]) -> None:
    options, server_flags = _parser().parse_known_args(arguments)
    config, warnings, _ = parse(server_flags, os.environ)
    if config.help:
        _parser().print_help()
        return
    with redirect_stdout(sys.stderr if options.json == "-" else sys.stdout):
        figures = json.dumps(_print_plan(options, config, warnings), indent=1)
    if options.json == "-":
        print(figures)
    elif options.json:
        try:
            Path(options.json).write_text(figures + "\n")
        except OSError as error:
            raise StartupError(f"--json {options.json} cannot be written: {error.strerror}.") from None


def _print_plan(options: argparse.Namespace, config: Config, warnings: Sequence[str]) -> dict[str, Any]:
    """Returns its figures."""
    logging.basicConfig(stream=sys.stdout, format="%(message)s")  # the budget is start-up's own line of log
    logging.getLogger("manyslot.native.budget").setLevel(logging.INFO)
    for warning in warnings:
        print(warning)
    file = GgufFile(resolve_model(config.model, config.hf_repo, config.hf_file, config.hf_token, config.offline))
    apply_overrides(file, config.overrides)
    if is_encoder(file):
        return _print_encoder(options, config, file)
    if options.gpu:
        return _print_offload(options, config, file, LlamaCpp("--gpu describes a card", [options.gpu.device]))
    if not options.machine and (selected := choose_backend(file, config)):
        return _print_offload(options, config, file, selected)
    settings = native_settings(config)
    machine = described_machine(options.machine, settings) if options.machine else this_machine(settings)
    try:
        model = read_model(file, settings)
    except Unsupported as lack:
        raise StartupError(f"{lack}. Leave out --machine to see llama.cpp's layout on this one.") from None
    trace, peaks = Trace(file, model, settings, machine.isa, machine.seats), machine.peaks
    print(f"Machine: {machine.description}.", *describe(machine.host, settings), sep="\n")
    print(
        f"Peaks: {peaks.int8_ops_per_second / 1e9:,.0f} int8 GOP/s with {machine.isa.name}, "
        f"{peaks.bytes_per_second / 1e9:,.1f} GB/s."
    )
    planned = partial(plan_memory, model, settings, loaded_bytes(file), machine.host.available_bytes)
    budget, _ = within_memory(file, find_draft(file, config, settings), planned)
    replay = Replay(trace, machine, model.vocabulary)
    windows = CountedWindows(budget.window_pages, model.window_tokens) if budget.window_pages else None
    rows, bursts = [], []
    for users in options.users:
        stopwatch = Stopwatch(budget.pool_pages, replay.step_seconds, windows)
        sizes = model.vocabulary, model.trained_context, budget.most_running
        engine = engine_settings(config, Backend(stopwatch, stopwatch, *sizes, pass_tokens=settings.most_pass_tokens))
        _check_room(options.prompt_tokens, options.new_tokens, engine.context_tokens, model.trained_context, config)
        burst = predict_burst(users, options.prompt_tokens, options.new_tokens, engine, stopwatch)
        total, each, first, last = burst
        bursts.append({"users": users, **burst._asdict()})
        rows.append((str(users), f"{total:,.1f}", f"{each:,.1f}", f"{first:.3f}", f"{last:.3f}"))
    _print_table(
        f"A prediction, for users who arrive at once with {options.prompt_tokens:,} prompt tokens and get "
        f"{options.new_tokens:,} new ones:",
        ("users", "total tokens/s", "a user tokens/s", "median first token, s", "slowest first token, s"),
        rows,
    )
    passes = loads.replay_loads(replay, settings.most_pass_tokens) if options.tiles or options.json else {}
    if options.tiles:
        _print_passes(passes, len(machine.seats))
    figures = {"machine": machine.description, "workers": len(machine.seats), "predictions": bursts}
    return figures | {"passes": [loads.as_json(load, one) for load, one in passes.items()]}


def _print_encoder(options: argparse.Namespace, config: Config, file: GgufFile) -> dict[str, Any]:
    settings = native_settings(config)
    if selected := choose_backend(file, config):
        print(f"Engine: llama.cpp ({selected.reason}).")
    host = described_machine(options.machine, settings).host if options.machine else read_host()
    print(*describe(host, settings), describe_encoder(file, config), sep="\n")
    print("Speeds are predicted only for models that generate. `manyslot bench embeddings` measures an encoder's.")
    return {}


def _print_offload(options: argparse.Namespace, config: Config, file: GgufFile, selected: LlamaCpp) -> dict[str, Any]:
    require_engine(selected.reason)  # before these import llama_cpp
    from manyslot.bench.predict.gpu_advice import HEADING, Comparison
    from manyslot.bench.predict.gpu_layout import Estimate
    from manyslot.server.model.llama_cpp_backend import lay_out

    settings = native_settings(config)
    described = described_machine(options.machine, settings) if options.machine else None
    host = described.host if described else read_host()
    fitted = lay_out(file, config, *selected, host, print, Estimate(file) if options.gpu else None)
    if fitted.offloaded_layers == 0:
        print("No layer is on a GPU. On the CPU alone, speeds are predicted only for the native engine.")
        return {}
    machine = described or this_machine(settings)
    gpus = [options.gpu] if options.gpu else [measured_gpu(device) for device in fitted.layout.devices]
    print(f"Machine: {machine.description}.", *gpus, sep="\n")
    comparison, lengths = Comparison(file, config, fitted, machine, gpus), (options.prompt_tokens, options.new_tokens)
    _check_room(*lengths, comparison.context_tokens, comparison.trained_tokens, config)
    advice = [comparison.advise(users, *lengths) for users in options.users]
    title = "A rough prediction with the GPU and with -ngl 0, for users who arrive at once with {:,} prompt tokens"
    _print_table(f"{title} and get {{:,}} new ones:".format(*lengths), HEADING, [each.row() for each in advice])
    return {"machine": machine.description, "workers": len(machine.seats), "gpu": [each.as_json() for each in advice]}


def _check_room(prompt_tokens: int, new_tokens: int, context_tokens: int, trained_tokens: int, config: Config) -> None:
    if (needed := prompt_tokens + new_tokens) <= context_tokens:
        return
    if needed > trained_tokens:
        limit = f"The model's trained context is {trained_tokens:,} tokens"
        cure = "Stretch it with --rope-scaling yarn and --rope-scale"
    else:
        limit = f"A request holds {context_tokens:,} tokens"
        cure = "Raise --kv-unified-per-slot" if context_tokens == config.slot_tokens else "Raise -c"
    raise StartupError(
        f"{limit}, fewer than {prompt_tokens:,} + {new_tokens:,}. {cure}, or lower --prompt-tokens or --new-tokens."
    )


def _print_passes(passes: dict[str, Pass], workers: int) -> None:
    for load, one in passes.items():
        _print_table(f"The phases of a pass for {load}:", loads.DETAIL, loads.detail_rows(one))
    rows = [loads.summary_row(load, one) for load, one in passes.items()]
    _print_table(f"A replay of one pass on {counted(workers, 'worker')}:", loads.SUMMARY, rows)


def _print_table(title: str, heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*(Column(name, justify="right") for name in heading), box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    print(f"\n{title}")
    Console(width=1000, color_system=None).print(table)  # never wrapped, so that it can be pasted as Markdown
