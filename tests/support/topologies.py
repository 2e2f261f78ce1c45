"""Invented machines, written out as the files that Linux would show for them."""

from dataclasses import dataclass, field

from manyslot.native.host.topology import format_list, read_host

CPUS, NODES = "sys/devices/system/cpu", "sys/devices/system/node"


@dataclass(frozen=True)
class Core:
    threads: tuple[int, ...]
    l3: int | None = 0
    node: int = 0
    socket: int = 0


@dataclass(frozen=True)
class Topology:
    cores: list[Core]
    files: dict[str, object] = field(default_factory=dict)  # added last

    def tree(self):
        def cpus(**like):
            alike = (core for core in self.cores if all(getattr(core, key) == like[key] for key in like))
            return format_list(thread for core in alike for thread in core.threads)

        sockets = {core.node: core.socket for core in self.cores}
        files = {f"{CPUS}/online": cpus(), "proc/meminfo": "MemTotal: 99999999 kB\nMemAvailable:   67108864 kB"}
        files |= dict.fromkeys((f"{NODES}/online", f"{NODES}/has_memory"), format_list(sockets))
        for node, socket in sockets.items():
            distances = (10 if n == node else 12 if sockets[n] == socket else 32 for n in sorted(sockets))
            files[f"{NODES}/node{node}/distance"] = " ".join(map(str, distances))
            files[f"{NODES}/node{node}/cpulist"] = cpus(node=node)
            files[f"{NODES}/node{node}/meminfo"] = f"Node {node} MemFree:  1000 kB\nNode {node} Inactive(file):  24 kB"
        for core in self.cores:
            own = {"topology/thread_siblings_list": format_list(core.threads)}
            own |= {"cache/index2/level": 2, "cache/index2/shared_cpu_list": format_list(core.threads)}
            if core.l3 is not None:
                own |= {"cache/index3/level": 3, "cache/index3/shared_cpu_list": cpus(l3=core.l3)}
            files |= {f"{CPUS}/cpu{thread}/{name}": text for thread in core.threads for name, text in own.items()}
        return files | self.files

    def read(self, root, cpuset=None, files=None):
        for name, content in (self.tree() | (files or {})).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{content}\n")
        return read_host(root, cpuset or [thread for core in self.cores for thread in core.threads])


def genoa(nodes_a_socket):
    """Two sockets of 96 cores, 8 to an L3."""
    return Topology([Core((n, n + 192), n // 8, n // (96 // nodes_a_socket), n // 96) for n in range(192)])


# Two sockets of 16 cores, numbered in turn. Each is split into two nodes, which share its L3.
SUB_NUMA_XEON = Topology([Core((n, n + 32), n % 2, n % 2 * 2 + n // 2 % 2, n % 2) for n in range(32)])
GRAVITON = Topology([Core((n,)) for n in range(64)], {f"{CPUS}/cpu{n}/cpu_capacity": 1024 - n for n in range(64)})
INTEL_LAPTOP = Topology(
    [Core((2 * n, 2 * n + 1)) for n in range(4)] + [Core((n,)) for n in range(8, 16)],
    {"sys/devices/cpu_core/cpus": "0-7", "sys/devices/cpu_atom/cpus": "8-15"},
)
ARM_LAPTOP = Topology(
    [Core((n,), l3=None) for n in range(8)], {f"{CPUS}/cpu{n}/cpu_capacity": 1024 if n >= 4 else 446 for n in range(8)}
)
FOUR_NODES = Topology([Core((n,), n // 2, n // 2, n // 4) for n in range(8)])
