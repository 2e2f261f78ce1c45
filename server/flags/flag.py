"""What a flag is, and the kinds of value that one takes. A reader raises `ValueError` with what it wanted."""

import csv
import dataclasses
import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from manyslot.native.llama_library import OVERRIDE_BYTES, Override

MOST_DEVICES: Final = 16
TRUTH: Final = ("1", "true", "on", "enabled")
FALSEHOOD: Final = ("0", "false", "off", "disabled")
ENVIRONMENT_PREFIX: Final = "LLAMA_ARG_"


@dataclass(frozen=True)
class Kind:
    placeholder: str  # empty for a switch, which takes no value
    read: Callable[[str], Any]


@dataclass(frozen=True)
class Flag:
    names: tuple[str, ...]
    off_names: tuple[str, ...]  # the spellings that turn a switch off
    kind: Kind
    variable: str
    help: str
    repeats: bool  # repeats add up, rather than the last one winning
    request_field: str  # the body field whose default this flag sets


def flag(
    names: str,
    kind: Kind,
    default: Any,
    help: str,
    *,
    env: str = "",
    off: str = "",
    repeats: bool = False,
    field: str = "",
) -> Any:
    """A field of `Config`. `env` omits the `LLAMA_ARG_` prefix, unless it starts with `$`."""
    variable = env[1:] if env.startswith("$") else env and ENVIRONMENT_PREFIX + env
    definition = Flag(tuple(names.split()), tuple(off.split()), kind, variable, help, repeats, field)
    return dataclasses.field(default=default, metadata={"flag": definition})


def _read_switch(text: str) -> bool:
    if text.lower() not in TRUTH + FALSEHOOD:
        raise ValueError(f"one of {', '.join(TRUTH + FALSEHOOD)}")
    return text.lower() in TRUTH


def _numeric(placeholder: str, wanted: str, convert: Callable[[str], float], low: float, high: float) -> Kind:
    if low > -math.inf:
        wanted += f" from {low} to {high}" if high < math.inf else f" of at least {low}"

    def read(text: str) -> float:
        try:
            value = convert(text)
            if math.isfinite(value) and low <= value <= high:
                return value
        except (ValueError, OverflowError):
            pass
        raise ValueError(wanted)

    return Kind(placeholder, read)


def integer(low: float = -math.inf, high: float = math.inf) -> Kind:
    return _numeric("N", "a whole number", int, low, high)


def number(low: float = -math.inf) -> Kind:
    return _numeric("X", "a number", float, low, math.inf)


def choice(*options: str, shown: str = "") -> Kind:
    def read(text: str) -> str:
        if text not in options:
            raise ValueError(f"one of {', '.join(options)}")
        return text

    return Kind(shown or "|".join(options), read)


def text(placeholder: str) -> Kind:
    return Kind(placeholder, str)


def separated(placeholder: str, separator: str = ",") -> Kind:
    return Kind(placeholder, lambda value: tuple(part.strip() for part in value.split(separator) if part.strip()))


def _read_file(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"a readable UTF-8 file ({getattr(error, 'strerror', None) or error})") from None


def _read_json_object(value: str) -> dict[str, Any]:
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a JSON object ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError("a JSON object")
    return parsed


def _read_keys(path: str) -> tuple[str, ...]:
    lines = (line.strip() for line in _read_file(path).splitlines())
    if keys := tuple(line for line in lines if line and not line.startswith("#")):
        return keys
    raise ValueError("a file with at least one key")  # an empty file must not leave the server open


def _read_escaped(value: str) -> tuple[str]:
    return (value.replace("\\n", "\n").replace("\\t", "\t").replace("\\r", "\r"),)


def _read_bias(value: str) -> tuple[list[Any]]:
    split = next((at for at, sign in enumerate(value) if sign in "+-"), 0)
    try:
        bias = float(value[split:])
        return ([int(value[:split]), False if bias == -math.inf else bias],)
    except ValueError:
        raise ValueError("a token id, a sign and a bias, such as 15043+1") from None


def _read_cpu_mask(value: str) -> frozenset[int]:
    try:
        mask = int(value, 16)
    except ValueError:
        mask = 0
    if mask <= 0:
        raise ValueError("a hexadecimal mask with a bit set, such as 0xff")
    return frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def _read_cpu_range(value: str) -> frozenset[int]:
    most_cpus = 8192
    low, dash, high = value.partition("-")
    if dash and (low or "0").isdecimal() and (high or "0").isdecimal():
        cpus = range(int(low or 0), min(int(high or most_cpus) + 1, most_cpus))
        if cpus:
            return frozenset(cpus)
    raise ValueError("a range of CPUs, such as 0-15")


def _read_layers(value: str) -> str:
    if value not in ("auto", "all") and not value.removeprefix("-").isdecimal():
        raise ValueError("a count, all or auto")
    return value


def _read_shares(value: str) -> tuple[float, ...]:
    try:
        shares = tuple(map(float, re.split("[,/]", value)))
    except ValueError:
        shares = ()
    if not 0 < len(shares) <= MOST_DEVICES or not all(0 <= share < math.inf for share in shares):
        raise ValueError(f"a share for each of up to {MOST_DEVICES} devices, such as 3,1")
    return shares


def _read_margins(value: str) -> tuple[int, ...]:
    margins = re.split("[,/]+", value)
    if len(margins) > MOST_DEVICES or not all(margin.strip().isdecimal() for margin in margins):
        raise ValueError(f"MiB for each of up to {MOST_DEVICES} devices, such as 1024,512")
    return tuple(map(int, margins))


def _read_scaled_files(value: str) -> tuple[tuple[str, float], ...]:
    entries = [entry.strip().rpartition(":") for entry in value.split(",")]
    try:
        if all(path for path, _, _ in entries):
            return tuple((path, number().read(scale)) for path, _, scale in entries)
    except ValueError:
        pass
    raise ValueError("a file and its scale, such as adapter.gguf:0.5")


def _read_overrides(value: str) -> tuple[Override, ...]:
    readers = {"int": integer(-(2**63), 2**63 - 1).read, "float": number().read, "bool": _read_switch, "str": str}
    overrides = []
    for entry in next(csv.reader([value]), ()):
        found = re.fullmatch("([^=]+)=(int|float|bool|str):(.*)", entry, re.DOTALL)
        if not found or max(len(os.fsencode(part)) for part in found.groups()) >= OVERRIDE_BYTES:
            raise ValueError(f"KEY=TYPE:VALUE, with int, float, bool or str, and parts under {OVERRIDE_BYTES} bytes")
        overrides.append((found[1], readers[found[2]](found[3])))
    return tuple(overrides)


def _read_tristate(value: str) -> str:
    if value not in ("auto", "-1", *TRUTH, *FALSEHOOD):
        raise ValueError("on, off or auto")
    return "on" if value in TRUTH else "off" if value in FALSEHOOD else "auto"


SWITCH: Final = Kind("", _read_switch)
ON_OFF: Final = Kind("on|off", _read_switch)
ON_OFF_AUTO: Final = Kind("on|off|auto", _read_tristate)
FILE_TEXT: Final = Kind("FILE", _read_file)
JSON_OBJECT: Final = Kind("JSON", _read_json_object)
JSON_FILE: Final = Kind("FILE", lambda path: _read_json_object(_read_file(path)))
KEY_FILE: Final = Kind("FILE", _read_keys)
ESCAPED_TEXT: Final = Kind("TEXT", _read_escaped)
TOKEN_BIAS: Final = Kind("ID+BIAS", _read_bias)
CPU_MASK: Final = Kind("HEX", _read_cpu_mask)
CPU_RANGE: Final = Kind("LO-HI", _read_cpu_range)
LAYERS: Final = Kind("N|all|auto", _read_layers)
SHARES: Final = Kind("X,...", _read_shares)
MARGINS: Final = Kind("MIB,...", _read_margins)
SCALED_FILES: Final = Kind("FILE:SCALE,...", _read_scaled_files)
OVERRIDES: Final = Kind("KEY=TYPE:VALUE,...", _read_overrides)
