"""What this process may use of the machine, read once into a plain value."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path, PurePosixPath

NO_LIMIT_BYTES = 1 << 60
# Cores of one kind differ by a few percent in their top clocks, and so in their capacities.
EFFICIENT_BELOW = 0.8


@dataclass(frozen=True)
class Cpu:
    number: int
    core: int  # the lowest-numbered of its SMT siblings
    l3_group: int = 0
    node: int = 0  # where the pages that it touches land: the nearest node whose memory we may use
    efficient: bool = False


@dataclass(frozen=True)
class Host:
    cpus: tuple[Cpu, ...]
    available_bytes: int
    quota_cpus: float | None = None
    confined: bool = False  # a cpuset or an affinity mask keeps us off some of the machine's CPUs

    def within_quota(self, threads: int) -> int:
        return threads if self.quota_cpus is None else max(1, min(threads, int(self.quota_cpus)))

    @property
    def most_threads(self) -> int:
        return self.within_quota(len(self.cpus))


def parse_list(text: str) -> list[int]:
    """Reads the kernel's notation for sets of CPUs and nodes, such as 0-3,8."""
    spans = [span.split("-") for span in text.split(",") if span]
    return [number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)]


def format_list(numbers: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def lines(path: Path) -> list[str]:
    """Returns no lines where the kernel has no such file, or hides it."""
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


def words(path: Path) -> list[str]:
    return " ".join(lines(path)).split()


def read_fields(path: Path) -> dict[str, str]:
    """Reads lines such as `Node 0 MemFree: 12 kB`, by the last word before the colon and the first after it."""
    halves = ((name.split(), value.split()) for name, _, value in (line.partition(":") for line in lines(path)))
    return {name[-1]: value[0] for name, value in halves if name and value}


def read_list(path: Path) -> list[int]:
    return parse_list("".join(words(path)))


def read_host(root: Path = Path("/"), affinity: Iterable[int] | None = None) -> Host:
    allowed = sorted(os.sched_getaffinity(0) if affinity is None else affinity)
    cpus, nodes = root / "sys/devices/system/cpu", root / "sys/devices/system/node"
    with_memory = read_list(nodes / "has_memory")
    mems = parse_list(read_fields(root / "proc/self/status").get("Mems_allowed_list", ""))
    usable_nodes = [node for node in with_memory if node in mems] or with_memory
    homes, efficient = home_nodes(nodes, usable_nodes), efficiency_cpus(root, allowed)
    groups = list(cgroup_folders(root))
    limits = [int(read_fields(root / "proc/meminfo").get("MemAvailable", NO_LIMIT_BYTES >> 10)) << 10]
    if usable_nodes != with_memory:
        limits.append(sum(node_available_bytes(nodes / f"node{node}") for node in usable_nodes))
    return Host(
        tuple(Cpu(n, *core_and_l3_group(cpus, n), homes.get(n, 0), n in efficient) for n in allowed),
        min([*limits, *map(memory_left, groups)]),
        min(filter(None, map(cpu_quota, groups)), default=None),
        confined=bool(set(read_list(cpus / "online")) - set(allowed)),
    )


def core_and_l3_group(cpus: Path, number: int) -> tuple[int, int]:
    """Each is named after its lowest-numbered CPU."""
    folder = cpus / f"cpu{number}"
    l3 = [cache for cache in folder.glob("cache/index*") if words(cache / "level") == ["3"]]
    sharers = read_list(l3[0] / "shared_cpu_list" if l3 else folder / "topology/core_siblings_list")
    return min(read_list(folder / "topology/thread_siblings_list"), default=number), min(sharers, default=0)


def home_nodes(nodes: Path, usable: list[int]) -> dict[int, int]:
    """Maps each CPU to its own node if that is usable, else to the nearest that is."""
    online = read_list(nodes / "online")
    homes: dict[int, int] = {}
    for node in online:
        distances = dict(zip(online, map(int, words(nodes / f"node{node}/distance")), strict=False))
        # As in the kernel's own fallback order, a tie goes to a higher number.
        ranked = sorted((other != node, distances.get(other, 0), other < node, other) for other in usable or online)
        homes |= dict.fromkeys(read_list(nodes / f"node{node}/cpulist"), ranked[0][-1])
    return homes


def efficiency_cpus(root: Path, allowed: list[int]) -> set[int]:
    """Intel lists them; Arm gives each CPU a capacity."""
    if listed := read_list(root / "sys/devices/cpu_atom/cpus"):
        return set(listed)
    capacities = {n: int(c) for n in allowed for c in words(root / f"sys/devices/system/cpu/cpu{n}/cpu_capacity")}
    largest = max(capacities.values(), default=0)
    return {number for number, capacity in capacities.items() if capacity < EFFICIENT_BELOW * largest}


def node_available_bytes(node: Path) -> int:
    kibibytes = read_fields(node / "meminfo")
    return sum(int(kibibytes.get(name, 0)) for name in ("MemFree", "Active(file)", "Inactive(file)")) << 10


def cgroup_folders(root: Path) -> Iterator[Path]:
    """Yields our groups and their visible ancestors, any of which may set a limit."""
    memberships = [line.split(":", 2)[1:] for line in lines(root / "proc/self/cgroup") if line.count(":") >= 2]
    for mount in map(str.split, lines(root / "proc/self/mountinfo")):
        kind, options = mount[-3], mount[-1].split(",")
        for controllers, path in memberships:
            # Version 1 has a tree for each set of controllers; version 2 has one, and names none.
            if (kind == "cgroup" and controllers.split(",")[0] in options) if controllers else kind == "cgroup2":
                # A container is often shown only its own subtree, while the path is still the host's.
                subtree, group = mount[3].replace("\\134", "\\"), PurePosixPath(path)
                visible = group.is_relative_to(subtree) and ".." not in group.parts
                inside = group.relative_to(subtree) if visible else PurePosixPath()
                yield from (root / mount[4].lstrip("/") / level for level in (inside, *inside.parents))


def cpu_quota(folder: Path) -> float | None:
    match words(folder / "cpu.max") or words(folder / "cpu.cfs_quota_us") + words(folder / "cpu.cfs_period_us"):
        case [quota, period] if quota.isdigit():
            return int(quota) / int(period)
    return None


def memory_left(folder: Path) -> int:
    statistics = words(folder / "memory.stat")
    counts = dict(zip(statistics[::2], statistics[1::2], strict=False))
    limits = [counts.get("hierarchical_memory_limit", "")]  # version 1 reports hidden ancestors' limits here
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        limits += words(folder / name)
    # Cached file pages count against the limit too, but give way.
    held = ("total_rss", "total_shmem") if "total_rss" in counts else ("anon", "shmem")
    limit = min((int(limit) for limit in limits if limit.isdigit()), default=NO_LIMIT_BYTES)
    return limit - sum(int(counts.get(name, 0)) for name in held)
