"""Which CPU each worker gets, and which are left for other threads: pure functions of the host and the flags."""

import logging
from collections import Counter

from manyslot.native.errors import StartupError
from manyslot.native.host.shares import Seat, l3_workers, node_workers
from manyslot.native.host.topology import Cpu, Host, format_list
from manyslot.native.settings import NativeSettings

log = logging.getLogger(__name__)


def place_workers(host: Host, settings: NativeSettings) -> list[Seat]:
    seats = choose_seats(host, settings)
    if settings.threads > len(seats):
        log.warning(
            "%d threads were asked for, but this process may use %d CPUs: using those.", settings.threads, len(seats)
        )
    return seats


def choose_seats(host: Host, settings: NativeSettings) -> list[Seat]:
    cpus = candidates(host, settings)
    cores = len({cpu.core for cpu in cpus})
    count = host.within_quota(min(len(cpus), settings.threads) if settings.threads > 0 else cores)
    # A quota for fewer cores than we see means that others see them too, and would choose the same ones.
    ours_alone = host.quota_cpus is None or (host.confined and host.quota_cpus >= cores)
    if not (ours_alone or settings.cpus or settings.numa == "isolate"):
        return [Seat()] * count
    # Neighbouring workers take each other's leftover tiles first, so they should share a cache. Worker 0 also runs
    # the scheduler, so performance cores come first.
    chosen = sorted(spread(cpus)[:count], key=lambda cpu: (cpu.node, cpu.l3_group, cpu.efficient, cpu.number))
    return [Seat(cpu.node, cpu.l3_group, cpu.number) for cpu in chosen]


def candidates(host: Host, settings: NativeSettings) -> list[Cpu]:
    cpus = [cpu for cpu in host.cpus if settings.cpus is None or cpu.number in settings.cpus]
    if not cpus:
        allowed = format_list(cpu.number for cpu in host.cpus)
        raise StartupError(f"--cpu-mask or --cpu-range names no CPU that this process may use. Choose from {allowed}.")
    if settings.numa == "isolate":
        [(largest, _)] = Counter(cpu.node for cpu in cpus).most_common(1)
        return [cpu for cpu in cpus if cpu.node == largest]
    return cpus


def spread(cpus: list[Cpu]) -> list[Cpu]:
    """Orders performance cores, efficiency cores, then siblings. L3 groups alternate: each has a path to memory."""
    taken: Counter[tuple[object, ...]] = Counter()

    def turn(*key: object) -> int:
        taken[key] += 1
        return taken[key]

    def rank(cpu: Cpu) -> tuple[int, ...]:
        tier = turn("core", cpu.core), cpu.efficient
        in_group = turn("group", tier, cpu.node, cpu.l3_group)
        return *tier, in_group, turn("node", tier, in_group, cpu.node)

    return sorted(cpus, key=rank)


def spare_cpus(host: Host, settings: NativeSettings) -> set[int]:
    """The event loop and side threads get the cores without a worker, else the workers' SMT siblings, else none.

    CPUs outside --cpu-range or an isolated node come last, since another server's workers may be there.
    """
    pinned = {seat.cpu for seat in choose_seats(host, settings)}
    if None in pinned:
        return set()
    busy_cores = {cpu.core for cpu in host.cpus if cpu.number in pinned}
    free = [cpu for cpu in host.cpus if cpu.number not in pinned]
    our_cores = {cpu.core for cpu in candidates(host, settings)}
    near = [cpu for cpu in free if cpu.core in our_cores] or free
    return {cpu.number for cpu in near if cpu.core not in busy_cores} or {cpu.number for cpu in near}


def describe(host: Host, settings: NativeSettings) -> list[str]:
    seats, spare = choose_seats(host, settings), spare_cpus(host, settings)
    quota = f", with a quota of {host.quota_cpus:g} CPUs" if host.quota_cpus else ""
    cores, allowed = len({cpu.core for cpu in host.cpus}), format_list(cpu.number for cpu in host.cpus)
    heading = f"Placement: {counted(len(seats), 'worker')}; {counted(cores, 'core')} allowed (CPUs {allowed}){quota}."
    if seats[0].cpu is None:
        return [heading, "  Not pinned, since others may share these CPUs. A cpuset or --cpu-range pins the workers."]
    efficient, lines = {cpu.number for cpu in host.cpus if cpu.efficient}, [heading]
    for owners in node_workers(seats):
        here = seats[owners.start : owners.stop]
        cpus = {seat.cpu for seat in here if seat.cpu is not None}
        lines.append(
            f"  Node {here[0].node}: {counted(len(here), 'worker')} in {counted(len(l3_workers(here)), 'L3 group')}, "
            f"on CPUs {format_list(cpus)}"
            + (f" (efficiency cores: {format_list(cpus & efficient)})." if cpus & efficient else ".")
        )
    others = f"CPUs {format_list(spare)}" if spare else "the workers' CPUs, since none is spare"
    return [*lines, f"  HTTP and side threads: {others}."]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
