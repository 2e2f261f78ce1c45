"""The CPU quota and the memory limit of this process's control groups, in versions 1 and 2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from manyslot.native.host.system_files import lines, words

NO_LIMIT_BYTES = 1 << 60


def cgroup_folders(root: Path) -> Iterator[Path]:
    """Our groups and their visible ancestors, any of which may set a limit."""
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
