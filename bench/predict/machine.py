"""A machine to plan for: this one, measured, or one described in a file."""

import json
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from manyslot.bench.predict.peaks import READ_BYTES, Peaks, measure_peaks
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.library import FASTEST_FIRST, Library
from manyslot.native.errors import StartupError
from manyslot.native.host.placement import place_workers
from manyslot.native.host.shares import Seat, l3_workers, node_workers
from manyslot.native.host.topology import Cpu, Host, parse_list, read_host
from manyslot.native.settings import NativeSettings

SHIPPED = Path(__file__).parent / "machines"
ISAS = {isa.name: isa for isa in FASTEST_FIRST}
FORMAT_VERSION, MOST_CPUS = 1, 8192
# Measured on two cores that share an L3. Each level of counters above that is assumed to add as much again.
WAIT_SECONDS = 1e-6


class Machine(NamedTuple):
    description: str
    host: Host
    seats: list[Seat]
    isa: Isa
    peaks: Peaks  # of the workers together
    core_bytes_per_second: float  # what one worker can read while the others rest
    wait_seconds: float  # after each phase


def this_machine(settings: NativeSettings) -> Machine:
    host, isa = read_host(), Library(settings.isa).isa
    seats = place_workers(host, settings)
    if host.available_bytes < READ_BYTES * 1.25:
        raise StartupError("Measuring this machine takes 1.25 GiB of free memory. Describe it with --machine instead.")
    if isa is not Library().isa:
        raise StartupError("Only this CPU's fastest kernels are measured. Drop --isa, or use --machine.")
    # The probes place their own workers, so they are shown only the CPUs that these would get.
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {seat.cpu for seat in seats if seat.cpu is not None} or allowed)
    try:
        peaks = measure_peaks(len(seats))
    finally:
        os.sched_setaffinity(0, allowed)
    levels = 1 + (len(l3_workers(seats)) > 1) + (len(node_workers(seats)) > 1)
    core_rate = peaks.bytes_per_second / len(seats)
    return Machine("this one, measured just now", host, seats, isa, peaks, core_rate, levels * WAIT_SECONDS)


Integer = Annotated[int, Field(gt=0, description="a positive integer")]
Number = Annotated[float, Field(gt=0, allow_inf_nan=False, description="a positive number")]


class Description(BaseModel):
    """The keys of a machine's file. A field's description completes "it must be"."""

    model_config = ConfigDict(strict=True, extra="forbid")

    version: int = Field(ge=FORMAT_VERSION, le=FORMAT_VERSION, description=str(FORMAT_VERSION))
    description: str = Field(description="a string")
    isa: str = Field(pattern=f"^({'|'.join(ISAS)})$", description=f"one of {', '.join(ISAS)}")
    nodes: Integer
    l3_groups_a_node: Integer
    cores_an_l3_group: Integer
    threads_a_core: Integer
    cpuset: str = Field(pattern=r"^\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*$", description="a list such as 0-3,8")
    available_gib: Number
    core_int8_gops: Number
    core_gb_per_second: Number
    l3_group_gb_per_second: Number
    node_gb_per_second: Number
    wait_microseconds: Number

    @property
    def cores(self) -> int:
        return self.nodes * self.l3_groups_a_node * self.cores_an_l3_group

    def host(self) -> Host:
        """As Linux numbers a server: a thread of every core first, then their siblings."""
        cores = {number: number % self.cores for number in sorted(parse_list(self.cpuset))}
        groups = {number: core // self.cores_an_l3_group for number, core in cores.items()}
        cpus = (Cpu(number, cores[number], group, group // self.l3_groups_a_node) for number, group in groups.items())
        return Host(tuple(cpus), int(self.available_gib * 2**30))

    def peaks(self, seats: Sequence[Seat]) -> Peaks:
        """Reads go through a core, its L3 group's link and its node's channels, and the narrowest decides."""

        def cores(owners: range, among: Sequence[Seat]) -> int:
            return len({(among[worker].cpu or 0) % self.cores for worker in owners})

        gb_per_second = 0.0
        for owners in node_workers(seats):
            here = seats[owners.start : owners.stop]
            groups = (cores(group, here) * self.core_gb_per_second for group in l3_workers(here))
            gb_per_second += min(self.node_gb_per_second, sum(min(g, self.l3_group_gb_per_second) for g in groups))
        return Peaks(cores(range(len(seats)), seats) * self.core_int8_gops * 1e9, gb_per_second * 1e9)


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def described_machine(name: str, settings: NativeSettings) -> Machine:
    path = SHIPPED / f"{name}.toml" if name in shipped_names() else Path(name)
    try:
        data = path.read_bytes()
        described = checked(tomllib.loads(data.decode(json.detect_encoding(data))))
    except OSError as error:
        raise StartupError(
            f"--machine {name!r} cannot be read: {error.strerror}. Give a file, or one of {', '.join(shipped_names())}."
        ) from None
    except UnicodeDecodeError as error:
        raise StartupError(f"--machine {name} is not text in UTF-8 ({error}). Save it as UTF-8.") from None
    except ValueError as error:
        raise StartupError(f"--machine {name}: {error}. Start from a file in {SHIPPED}.") from None
    if settings.isa not in ("auto", described.isa):
        raise StartupError(f"The figures of --machine {name} are for {described.isa}. Drop --isa.")
    host = described.host()
    seats, title = place_workers(host, settings), f"{described.description}; assumed, not measured"
    rates = described.peaks(seats), described.core_gb_per_second * 1e9, described.wait_microseconds / 1e6
    return Machine(title, host, seats, ISAS[described.isa], *rates)


def checked(values: dict[str, object]) -> Description:
    try:
        described = Description.model_validate(values)
    except ValidationError as errors:
        # Another version may have other keys, and a misspelt key is also a missing one.
        first = min(errors.errors(), key=lambda error: (error["loc"] != ("version",), error["type"] == "missing"))
        if field := Description.model_fields.get(key := str(first["loc"][0])):
            raise ValueError(
                f"{key} must be {field.description}" if key in values else f"the key {key!r} is missing"
            ) from None
        raise ValueError(f"the key {key!r} is unknown") from None
    cpus = min(MOST_CPUS, described.cores * described.threads_a_core)
    if max(parse_list(described.cpuset), default=cpus) >= cpus:
        raise ValueError(f"cpuset must be a list such as 0-3,8 of CPUs below {cpus}")
    return described
