"""Machines that we do not have, read from invented /sys and /proc trees."""

from collections import Counter

import pytest

from manyslot.native.host.placement import describe, place_workers, spare_cpus
from manyslot.native.host.shares import l3_workers, node_workers
from manyslot.native.host.topology import read_host
from manyslot.native.settings import NativeSettings
from tests.support.topologies import ARM_LAPTOP, FOUR_NODES, GRAVITON, INTEL_LAPTOP, NODES, SUB_NUMA_XEON, genoa

V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup ro,nosuid shared:4 - cgroup2 cgroup rw,nsdelegate"


def seats(host, **settings):
    return place_workers(host, NativeSettings(**settings))


def cpus(host, **settings):
    return [seat.cpu for seat in seats(host, **settings)]


def spare(host, **settings):
    return spare_cpus(host, NativeSettings(**settings))


def quota(count):
    limit = f"{int(count * 100000)} 100000"
    return {"proc/self/cgroup": "0::/", "proc/self/mountinfo": V2_MOUNT, "sys/fs/cgroup/cpu.max": limit}


@pytest.mark.parametrize(("nodes_a_socket", "node_sizes"), [(1, [48]), (4, [24, 24])])
def test_a_48_core_cpuset_of_genoa(tmp_path, nodes_a_socket, node_sizes):
    host = genoa(nodes_a_socket).read(tmp_path, [*range(48), *range(192, 240)])
    assert cpus(host) == list(range(48))
    assert list(map(len, node_workers(seats(host)))) == node_sizes
    assert list(map(len, l3_workers(seats(host)))) == [8] * 6
    assert list(map(len, l3_workers(seats(host, threads=12)))) == [2] * 6
    assert spare(host) == set(range(192, 240))
    assert spare(host, threads=47) == {47, 239}
    assert spare(host, threads=96) == set()
    assert f"Node 0: {node_sizes[0]} workers" in describe(host, NativeSettings())[1]


def test_sub_numa_nodes_that_share_an_l3_are_filled_evenly(tmp_path):
    host = SUB_NUMA_XEON.read(tmp_path)
    assert list(map(len, node_workers(seats(host)))) == [8] * 4
    assert Counter(seat.node for seat in seats(host, threads=8)) == dict.fromkeys(range(4), 2)
    assert cpus(host, numa="isolate") == list(range(0, 32, 4))
    assert cpus(host, numa="distribute") == cpus(host, numa="numactl") == cpus(host)


def test_graviton_has_one_kind_of_core_and_no_siblings(tmp_path):
    host = GRAVITON.read(tmp_path)
    assert not any(cpu.efficient for cpu in host.cpus)
    assert (cpus(host), spare(host), spare(host, threads=63)) == (list(range(64)), set(), {63})


def test_performance_cores_come_before_efficiency_cores_and_those_before_siblings(tmp_path):
    host = INTEL_LAPTOP.read(tmp_path)
    assert cpus(host) == [0, 2, 4, 6, *range(8, 16)]
    assert (cpus(host, threads=4), spare(host, threads=4)) == ([0, 2, 4, 6], set(range(8, 16)))
    assert "efficiency cores: 8-15" in describe(host, NativeSettings())[1]


def test_arms_little_cores_come_last_although_they_are_numbered_first(tmp_path):
    assert cpus(ARM_LAPTOP.read(tmp_path), threads=5) == [4, 5, 6, 7, 0]


@pytest.mark.parametrize(
    ("files", "nodes", "available_mib"),
    [
        ({}, [0, 0, 1, 1, 2, 2, 3, 3], 65536),
        ({f"{NODES}/has_memory": "0,2"}, [0] * 4 + [2] * 4, 65536),
        ({"proc/self/status": "Name:\tpython\nMems_allowed_list:\t1-2"}, [1] * 4 + [2] * 4, 2),
    ],
)
def test_cpus_without_usable_memory_join_the_nearest_node(tmp_path, files, nodes, available_mib):
    host = FOUR_NODES.read(tmp_path, files=files)
    assert [seat.node for seat in seats(host)] == nodes
    assert host.available_bytes == available_mib << 20


def test_http_stays_beside_its_own_range_of_cpus(tmp_path):
    host = genoa(1).read(tmp_path)
    assert spare(host, cpus=frozenset(range(96))) == set(range(192, 288))
    assert spare(host, numa="isolate", threads=95) < set(range(96)) | set(range(192, 288))


def test_isolate_takes_the_node_with_the_most_allowed_cpus(tmp_path):
    assert cpus(FOUR_NODES.read(tmp_path, [1, 2, 3]), numa="isolate") == [2, 3]


@pytest.mark.parametrize(
    ("limit", "cpuset", "settings", "expected"),
    [
        (2.5, None, {}, [None] * 2),
        (16, None, {"threads": 2}, [None] * 2),
        (2, range(8), {}, [None] * 2),  # a pool of CPUs that many containers share
        (4, range(8), {}, [0, 2, 4, 6]),
        (2, None, {"cpus": frozenset(range(8, 16))}, [8, 9]),
        (2, None, {"numa": "isolate"}, [0, 2]),
        (2, None, {"numa": "distribute"}, [None, None]),
    ],
)
def test_under_a_quota_only_cores_of_our_own_are_pinned(tmp_path, limit, cpuset, settings, expected):
    host = INTEL_LAPTOP.read(tmp_path, cpuset, quota(limit))
    assert cpus(host, **settings) == expected
    assert bool(spare(host, **settings)) == (None not in expected)


def v1_mounts(subtree):
    return (
        f"40 35 0:33 {subtree} /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpuacct,cpu\n"
        f"41 35 0:34 {subtree} /sys/fs/cgroup/memory ro master:10 - cgroup cgroup rw,memory"
    )


V2_LIMITS = {"cpu.max": "150000 100000", "memory.max": 9000, "memory.stat": "anon 900\nfile 7000\nshmem 100"}
V2_UNLIMITED = {"cpu.max": "max 100000", "memory.max": "max", "memory.high": "max"}
V1_CPU = {"cpu.cfs_quota_us": 150000, "cpu.cfs_period_us": 100000}
V1_MEMORY = {"memory.limit_in_bytes": 9000, "memory.stat": "rss 5\ntotal_rss 1000"}
V1_INHERITED = {"memory.limit_in_bytes": 2**63 - 4096, "memory.stat": "hierarchical_memory_limit 9000\ntotal_rss 1000"}
V1_DOCKER = "4:cpuacct,cpu:/docker/us\n3:memory:/docker/us\n0::/"
CGROUPS = {
    "v2 in a namespace": ("0::/", V2_MOUNT, {"": V2_LIMITS}),
    "v2 with the limit on the pod": ("0::/pod/us", V2_MOUNT, {"pod": V2_LIMITS, "pod/us": V2_UNLIMITED}),
    "v2 with MemoryHigh": ("0::/us", V2_MOUNT, {"us": V2_LIMITS | {"memory.max": "max", "memory.high": 9000}}),
    "v1 with its subtree mounted": (V1_DOCKER, v1_mounts("/docker/us"), {"cpu,cpuacct": V1_CPU, "memory": V1_MEMORY}),
    "v1 under a hidden parent": (V1_DOCKER, v1_mounts("/docker/us"), {"cpu,cpuacct": V1_CPU, "memory": V1_INHERITED}),
    "v1 on the host": (V1_DOCKER, v1_mounts("/"), {"cpu,cpuacct/docker/us": V1_CPU, "memory/docker": V1_MEMORY}),
}


@pytest.mark.parametrize("case", CGROUPS)
def test_cgroup_limits_are_read(tmp_path, case):
    membership, mounts, folders = CGROUPS[case]
    files = {f"sys/fs/cgroup/{folder}/{name}": text for folder, own in folders.items() for name, text in own.items()}
    host = FOUR_NODES.read(tmp_path, files=files | {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts})
    assert (host.quota_cpus, host.available_bytes, host.most_threads) == (1.5, 8000, 1)


def test_without_sys_every_cpu_is_a_core(tmp_path):
    assert cpus(read_host(tmp_path, range(3))) == [0, 1, 2]
