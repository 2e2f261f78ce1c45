"""`manyslot bench`: carries out the mode that its command line names."""

import importlib.util
import os
import secrets
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Final

import psutil

from manyslot.bench.errors import BenchError
from manyslot.bench.gauge import Gauge
from manyslot.bench.limits import ModelCosts, Rates, cpu_name, read_layer_windows
from manyslot.bench.load.client import Endpoint
from manyslot.bench.load.drift import repeats
from manyslot.bench.load.servers import MANYSLOT, Program
from manyslot.bench.load.workload import Prompts, Workload, rounded_up
from manyslot.bench.modes import overhead, scenarios
from manyslot.bench.modes.embeddings import EmbeddingLoad, measure_embeddings
from manyslot.bench.modes.probes import LOADS, measure_probes
from manyslot.bench.modes.soak import CHECKS, soak
from manyslot.bench.modes.speculation import TASKS, measure_speculation
from manyslot.bench.modes.startup import measure_startup
from manyslot.bench.modes.sweep import Sweep, Target
from manyslot.bench.modes.threads import doubling_up_to, measure_threads
from manyslot.bench.options import PEER_SETTINGS, parse
from manyslot.bench.reports.progress import progress_bar
from manyslot.bench.reports.results import Finding, Results, Run, load, merge
from manyslot.bench.reports.tables import describe_finding, print_results
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.placement import place_workers
from manyslot.native.host.topology import read_host
from manyslot.native.settings import NativeSettings
from manyslot.slots.runner import PAGE_TOKENS

INTERRUPTED = 130
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Session:
    """One command's options and results. Whatever is recorded is saved at once."""

    def __init__(self, options: Namespace) -> None:
        self.options = options
        self.model = ModelCosts.read(options.model) if options.model else None
        # As many as manyslot would really use, so that the peer gets no more and no fewer.
        threads = len(place_workers(read_host(), NativeSettings(threads=options.threads or -1)))
        self.results = Results(cpu_name(), threads)
        self._gauge: Gauge | None = None
        if self.model:
            self.results.models[self.model.digest] = self.model

    def save(self) -> None:
        if self._gauge:
            self.results.measured_peaks = self._gauge.highest.raised_to(self.results.measured_peaks or Rates())
        self.results.save(self.options.json)

    @contextmanager
    def gauge(self) -> Iterator[Gauge]:
        self._gauge = Gauge(self.results.threads)
        with closing(self._gauge):
            yield self._gauge

    def manyslot(self) -> Program:
        options = self.options
        no_drafts = {"LLAMA_ARG_SPEC_TYPE": "none"}  # repetitive benchmark text would flatter them
        return Program(MANYSLOT, options.model, self.results.threads, tuple(options.flags), no_drafts, options.timeout)

    def peer(self) -> tuple[str, Program]:
        options = self.options
        program = Program.found(options.peer, options.model, self.results.threads).with_flags(*options.peer_flags)
        return os.path.basename(program.command[0]), replace(program, timeout_seconds=options.timeout)

    def record(self, measure: Callable[[Program, ModelCosts], Iterable[Finding]], total: int) -> None:
        """Runs a mode that yields `total` findings."""
        assert self.model
        with progress_bar(total) as bar:
            bar.begin(self.options.mode)
            for finding in measure(self.manyslot(), self.model):
                self.results.findings.append(finding)
                self.save()
                bar.finish(describe_finding(finding))


def run_sweep(session: Session) -> None:
    options, results = session.options, session.results
    workloads = [
        Workload(prompt, new, options.shared_prefix, options.deep, options.rate, options.served_speed, options.fields)
        for prompt, new in options.lengths
    ]
    if options.deep and (options.rate or any(workload.times_prompts for workload in workloads)):
        raise BenchError("--deep times users who all generate at once. Drop --rate, and ask for more than 1 token out.")
    targets = _targets(session)
    _reuse_peer_runs(session, workloads)

    def record(run: Run) -> None:
        results.runs.append(run)
        session.save()

    seed = secrets.randbits(31) if options.seed is None else options.seed
    sizes = options.rounds, options.restart, options.parallel, options.ctx_size, options.point_seconds
    with session.gauge() if session.model and not options.no_limit else nullcontext() as gauge:
        windows = read_layer_windows(options.model) if options.model else ()
        Sweep(targets, workloads, options.users, session.model, seed, *sizes, gauge, windows).run(results.runs, record)


def run_evidence(session: Session) -> None:
    from manyslot.bench.modes import evidence  # loads the compiler

    if session.options.url:
        raise BenchError("Evidence is about this machine's own server. Drop --url.")
    session.record(evidence.check_instruction_sets, len(evidence.provable_sets()) + 1)
    run_sweep(session)
    print(f"Please send {session.options.json} to manyslot's maintainers.", file=sys.stderr)


def run_threads(session: Session) -> None:
    options, most = session.options, session.results.threads
    if (counts := options.counts or doubling_up_to(most))[-1] > most:
        raise BenchError(f"--counts goes up to {counts[-1]}, but manyslot would use {most}. Lower it, or give -t.")
    workloads = [Workload(prompt, new) for prompt, new in options.lengths]
    sweep = Sweep(_targets(session), workloads, options.users, session.model, secrets.randbits(31))
    for finding in measure_threads(replace(sweep, point_seconds=options.point_seconds), counts):
        session.results.findings.append(finding)
        session.save()


def _targets(session: Session) -> list[Target]:
    options, targets = session.options, []
    if not options.model and (not options.url or options.peer or options.peer_results):
        raise BenchError("Name the model with -m FILE.gguf. Only --url with no peer can do without.")
    if options.pid and not (options.url and psutil.pid_exists(options.pid)):
        raise BenchError("--pid must name the running process of the server at --url.")
    if options.url:
        endpoint = Endpoint.from_url(options.url, options.api_key, options.timeout)
        targets.append(Target(options.name or f"{endpoint.host}:{endpoint.port}", endpoint, pid=options.pid))
    elif not options.only_peer:
        targets.append(Target(options.name or shlex.join(["manyslot", *options.flags]), session.manyslot()))
    if options.peer:
        name, program = session.peer()
        for setting in options.peer_settings:
            variant = program.with_flags(*PEER_SETTINGS[setting])
            targets.append(Target(" ".join([name, *variant.last_flags]), variant, is_peer=True))
    return targets


def _reuse_peer_runs(session: Session, workloads: Sequence[Workload]) -> None:
    options, model = session.options, session.model
    for path in options.peer_results:
        assert model
        saved = load(path)
        if not (runs := [run for run in saved.runs if run.is_peer and run.model == model.digest]):
            others = ", ".join(dict.fromkeys(saved.model_name(run.model) for run in saved.runs if run.is_peer))
            raise BenchError(
                f"{path} holds no peer figures for this {model.name}"
                + (f", only for a different file ({others})" if others else "")
                + ". Measure the peer on this file with --peer."
            )
        wanted = [run for run in runs if run.workload in workloads and run.users in options.users]
        session.results.absorb(Results(saved.cpu, saved.threads, saved.peaks(), runs=wanted), path)
    if options.peer_results and not session.results.runs and not options.peer:
        raise BenchError("The saved peer figures are all for other lengths, users or fields. Add --peer to measure.")


def run_scenarios(session: Session) -> None:
    options = session.options
    peers = [session.peer()] if options.peer else []

    def play_all(ours: Program, model: ModelCosts) -> Iterator[Finding]:
        programs = peers if options.only_peer else [("manyslot", ours), *peers]
        for name, (target, program) in product(options.only, programs):
            outcome = scenarios.play(name, program, Prompts(name, model.vocabulary_size))
            yield Finding(model.digest, target, name, outcome.summary, outcome.values, outcome.holds)

    session.record(play_all, len(options.only) * (len(peers) + (not options.only_peer)))


def run_embeddings(session: Session) -> None:
    options = session.options
    peers = [session.peer()] if options.peer else []
    load = EmbeddingLoad(options.clients, options.inputs, options.tokens, options.seconds, options.rounds)

    def measure(ours: Program, model: ModelCosts) -> Iterator[Finding]:
        return measure_embeddings(None if options.only_peer else ours, model, peers, load)

    session.record(measure, len(peers) + (not options.only_peer))


def run_engine(session: Session) -> None:
    from manyslot.bench.modes.engine_steps import EngineBench, Series  # loads the compiler

    options, results = session.options, session.results
    assert session.model
    series = Series(options.style, options.tokens, rounded_up(options.depth, PAGE_TOKENS), options.steps)
    settings = NativeSettings(series.pool_tokens, series.sequences, threads=results.threads, isa=options.isa)
    with (
        session.gauge() as gauge,  # first, or its child would inherit the runner's pinning
        closing(EngineBench(GgufFile(options.model), session.model, settings, series)) as bench,
        progress_bar(options.rounds) as bar,
    ):
        for done in repeats(options.seconds, 1, options.rounds):
            results.steps += bench.one_round(gauge)
            session.save()
            bar.finish(f"round {done + 1} is done")


def run_overhead_or_idle(session: Session) -> None:
    options = session.options
    probe = overhead.measure_idle if options.mode == "idle" else overhead.measure_overhead
    workload = Workload(8, options.new_tokens, fields_json=options.fields)
    session.record(partial(probe, workload=workload, counts=options.users), len(options.users))


def run_soak(session: Session) -> None:
    session.record(partial(soak, clients=session.options.clients, seconds=60 * session.options.minutes), CHECKS)


MEASURING_MODES: Final[dict[str, Callable[[Session], None]]] = {
    "sweep": run_sweep,
    "evidence": run_evidence,
    "threads": run_threads,
    "scenarios": run_scenarios,
    "embeddings": run_embeddings,
    "engine": run_engine,
    "overhead": run_overhead_or_idle,
    "idle": run_overhead_or_idle,
    "startup": lambda session: session.record(measure_startup, 2),
    "probes": lambda session: session.record(measure_probes, len(LOADS)),
    "soak": run_soak,
    "speculation": lambda session: session.record(measure_speculation, len(TASKS)),
}


def _check_before_measuring(options: Namespace) -> None:
    if options.plot and options.plot.suffix not in PLOT_SUFFIXES:
        raise BenchError(f"The plot's name must end in {', '.join(PLOT_SUFFIXES)}; {options.plot.name} does not.")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise BenchError("A plot needs matplotlib. Install manyslot with its [bench] extra, or leave out --plot.")
    for path in filter(None, (options.json, options.plot)):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise BenchError(f"{path} cannot be written. Name a file in a folder that exists and is writable.")
    if options.json and options.json.exists():
        raise BenchError(f"{options.json} exists, and measurements are never overwritten. Give --json a new name.")
    if options.only_peer and (not options.peer or options.url):
        raise BenchError("--only-peer needs --peer BINARY, and no --url.")


def _run(options: Namespace) -> int:
    _check_before_measuring(options)
    if options.mode == "report":
        results = merge(options.files)
        results.save(options.json)
    else:
        session = Session(options)
        results = session.results
        MEASURING_MODES[options.mode](session)
        session.save()
    print_results(results)
    if options.plot:
        from manyslot.bench.reports.plot import plot  # matplotlib is optional

        plot(results, options.plot)
    # A peer's failures are a result like any other. Those of the server under test fail the command.
    subject = next((finding.target for finding in results.findings), None)
    failed_runs = any(run.measures.failures for run in results.runs if not run.is_peer)
    failed_scenarios = any(finding.holds is False for finding in results.findings if finding.target == subject)
    return int(options.mode != "report" and (failed_runs or failed_scenarios))


def main(argv: Sequence[str]) -> int:
    """Returns the exit status."""
    if list(argv[:1]) == ["model"]:
        from manyslot.bench import random_model

        random_model.main(argv[1:])
        return 0
    options = parse(argv)
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers are ended too
    try:
        return _run(options)
    except (BenchError, StartupError, OSError) as error:
        print(f"manyslot bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        saved = f" What had finished is in {options.json}." if options.json and options.json.exists() else ""
        print(f"manyslot bench: interrupted.{saved}", file=sys.stderr)
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
