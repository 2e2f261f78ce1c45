"""What a flag is, and the kinds of value that it takes. A kind's reader raises `ValueError` with what it wanted."""

import csv
import dataclasses
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final
from urllib.parse import unquote

from manyslot.native.tokeniser.llama_library import OVERRIDE_BYTES, Override

ENVIRONMENT_PREFIX: Final = "LLAMA_ARG_"
MOST_DEVICES: Final = 16
MOST_CPUS: Final = 8192
TRUTH: Final = ("1", "true", "on", "enabled")
FALSEHOOD: Final = ("0", "false", "off", "disabled")


@dataclass(frozen=True)
class Kind:
    placeholder: str  # empty for a switch, which takes no value
    read: Callable[[str], Any]
    is_csv: bool = False  # double quotes belong to its syntax
    is_secret: bool = False  # no error may show the value


@dataclass(frozen=True)
class Flag:
    names: tuple[str, ...]
    off_names: tuple[str, ...]  # the spellings that turn a switch off
    kind: Kind
    variables: tuple[str, ...]  # today's name, then the others that mean the same
    help: str
    repeats: bool  # repeats add up, rather than the last one winning
    request_field: str  # the body field whose default this flag sets

    @property
    def variable(self) -> str:
        return self.variables[0] if self.variables else ""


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
    """Declares a field of `Config`. Each name in `env` omits the `LLAMA_ARG_` prefix, unless it starts with `$`."""
    variables = tuple(map(variable_name, env.split()))
    definition = Flag(tuple(names.split()), tuple(off.split()), kind, variables, help, repeats, field)
    return dataclasses.field(default=default, metadata={"flag": definition})


def variable_name(short: str) -> str:
    return short[1:] if short.startswith("$") else ENVIRONMENT_PREFIX + short


def _read_switch(text: str) -> bool:
    return one_of(*TRUTH, *FALSEHOOD).read(text.lower()) in TRUTH


def _checked(placeholder: str, wanted: str, convert: Callable[[str], Any], holds: Callable[[Any], Any] = bool) -> Kind:
    """Makes a kind that says `wanted` if the text does not convert, or if its value fails the test `holds`."""

    def read(text: str) -> Any:
        with suppress(ValueError, OverflowError):
            if holds(value := convert(text)):
                return value
        raise ValueError(wanted)

    return Kind(placeholder, read)


def _numeric(placeholder: str, wanted: str, convert: Callable[[str], float], low: float, high: float) -> Kind:
    if low > -math.inf:
        wanted += f" from {low} to {high}" if high < math.inf else f" of at least {low}"
    return _checked(placeholder, wanted, convert, lambda value: math.isfinite(value) and low <= value <= high)


def integer(low: float = -math.inf, high: float = math.inf) -> Kind:
    return _numeric("N", "a whole number", int, low, high)


def number(low: float = -math.inf) -> Kind:
    return _numeric("X", "a number", float, low, math.inf)


def one_of(*options: str, shown: str = "") -> Kind:
    return _checked(shown or "|".join(options), f"one of {', '.join(options)}", str, lambda value: value in options)


def _read_text(value: str) -> str:
    try:
        return os.fsencode(value).decode()
    except UnicodeError:
        raise ValueError("text in UTF-8") from None


def text(placeholder: str) -> Kind:
    return Kind(placeholder, _read_text)


def path(placeholder: str) -> Kind:
    """A path may hold any bytes."""
    return Kind(placeholder, str)


def _filled(parts: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, parts)))


def separated(placeholder: str, separator: str = ",") -> Kind:
    return Kind(placeholder, lambda value: _filled(_read_text(value).split(separator)))


def _read_row(value: str) -> tuple[str, ...]:
    try:
        return _filled(next(csv.reader([value], skipinitialspace=True), ()))
    except csv.Error:
        raise ValueError("one line of values with commas between them") from None


def csv_row(placeholder: str) -> Kind:
    return Kind(placeholder, _read_row, is_csv=True)


def _read_file(path: str) -> str:
    try:
        data = Path(os.path.expanduser(path)).read_bytes()  # no shell expands --flag=~/file, or an env file
        return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise ValueError(f"a readable file ({error.strerror})") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"a text file in UTF-8 (byte {error.start + 1:,} of this one is not)") from None


def _read_json_object(value: str) -> dict[str, Any]:
    try:
        parsed = json.loads(value)
        json.dumps(parsed, ensure_ascii=False).encode()  # bytes that are not UTF-8 would fail each request
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a JSON object ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError("a JSON object")
    return parsed


def _checked_secret(secret: str, place: str) -> str:
    if " " in secret or not secret.isprintable():
        raise ValueError(f"no blank space or invisible character inside a key, and {place} has some")
    return secret


def _read_keys(value: str) -> tuple[str, ...]:
    if not (keys := _read_row(value)):
        raise ValueError("at least one key, since none would leave the server open")
    return tuple(_checked_secret(key, f"key {count}") for count, key in enumerate(keys, 1))


def unescaped(value: str) -> str:
    r"""llama-server knows \n, \r, \t, \xNN, and a backslash before a quote or a backslash."""

    def meaning(escape: re.Match[bytes]) -> bytes:
        return escape[0].decode("unicode_escape").encode("latin-1")

    return re.sub(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""", meaning, value.encode()).decode()


def _bias(value: str) -> tuple[list[Any]]:
    split = next((at for at, sign in enumerate(value) if sign in "+-"), 0)
    bias = float(value[split:])
    return ([int(value[:split]), False if bias == -math.inf else bias],)


def _cpus_in_mask(value: str) -> frozenset[int]:
    mask = max(int(value, 16), 0)
    return frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def _cpus_in_range(value: str) -> frozenset[int]:
    if not (ends := re.fullmatch(r"(\d*)-(\d*)", value)):
        raise ValueError
    return frozenset(range(int(ends[1] or 0), min(int(ends[2] or MOST_CPUS) + 1, MOST_CPUS)))


def _read_token_limit(value: str) -> int:
    return max(int(integer(-2).read(value)), -1)  # -2 meant "until the context is full", as -1 does here


def _read_hub_url(value: str) -> tuple[str, str]:
    pattern = r"https://(?:huggingface|hf)\.co/([^/]+/[^/]+)/resolve/main/([^?#]+)(?:\?download=true)?"
    if found := re.fullmatch(pattern, value):
        return found[1], unquote(found[2])
    raise ValueError("https://huggingface.co/OWNER/MODEL/resolve/main/FILE (download any other file, and give -m)")


def _per_device(placeholder: str, what: str, example: str, separator: str, each: Kind) -> Kind:
    def convert(value: str) -> tuple[Any, ...]:
        return tuple(map(each.read, re.split(separator, value)))

    wanted = f"{what} for each of up to {MOST_DEVICES} devices, such as {example}"
    return _checked(placeholder, wanted, convert, lambda values: len(values) <= MOST_DEVICES)


def _read_scaled_files(value: str) -> tuple[tuple[str, float], ...]:
    entries = [entry.rpartition(":") for entry in _read_row(value)]
    with suppress(ValueError):
        if entries and all(path for path, _, _ in entries):
            return tuple((path, number().read(scale)) for path, _, scale in entries)
    raise ValueError("a file and its scale, such as adapter.gguf:0.5")


def _read_overrides(value: str) -> tuple[Override, ...]:
    readers = {"int": integer(-(2**63), 2**63 - 1).read, "float": number().read, "bool": _read_switch, "str": str}
    overrides = []
    for entry in _read_row(value):
        found = re.fullmatch("([^=]+)=(int|float|bool|str):(.*)", entry, re.DOTALL)
        if not found or max(len(os.fsencode(part)) for part in found.groups()) >= OVERRIDE_BYTES:
            raise ValueError(f"KEY=TYPE:VALUE, with int, float, bool or str, and parts under {OVERRIDE_BYTES} bytes")
        overrides.append((found[1], readers[found[2]](found[3])))
    return tuple(overrides)


def _read_tensor_places(value: str) -> tuple[tuple[str, str], ...]:
    entries = [entry.partition("=") for entry in _filled(_read_text(value).split(","))]
    if not entries or not all(place for _, _, place in entries):
        raise ValueError("a pattern of tensor names and a device, such as exps=CPU")
    for pattern, _, _ in entries:
        try:
            with warnings.catch_warnings(action="ignore"):  # of POSIX classes, which llama.cpp knows
                re.compile(pattern)
        except re.error as defect:
            raise ValueError(f"a regular expression before each = ({defect})") from None
    return tuple((pattern, place) for pattern, _, place in entries)


def _read_draft_types(value: str) -> tuple[str, ...]:
    types = _filled(_read_text(value).split(","))
    return ("none",) if "none" in types else types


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
KEYS: Final = Kind("KEY,...", _read_keys, is_csv=True, is_secret=True)
HUB_TOKEN: Final = Kind("TOKEN", lambda value: _checked_secret(value.strip(), "this one"), is_secret=True)
HUB_URL: Final = Kind("URL", _read_hub_url)
ONE_TEXT: Final = Kind("TEXT", lambda value: (_read_text(value),))
DRAFT_TYPES: Final = Kind("TYPE,...", _read_draft_types)
TOKEN_LIMIT: Final = Kind("N", _read_token_limit)
TOKEN_BIAS: Final = _checked("ID+BIAS", "a token id, a sign and a bias, such as 15043+1", _bias)
CPU_MASK: Final = _checked("HEX", "a hexadecimal mask with a bit set, such as 0xff", _cpus_in_mask)
CPU_RANGE: Final = _checked("LO-HI", "a range of CPUs, such as 0-15", _cpus_in_range)
LAYERS: Final = _checked("N|all|auto", "a count, all or auto", str, re.compile(r"auto|all|-?\d+").fullmatch)
PROPORTIONS: Final = _per_device("X,...", "a share", "3,1", "[,/]", number(0))
MARGINS: Final = _per_device("MIB,...", "MiB", "1024,512", "[,/]+", integer(0))
TENSOR_PLACES: Final = Kind("REGEX=DEVICE,...", _read_tensor_places)
SCALED_FILES: Final = Kind("FILE:SCALE,...", _read_scaled_files, is_csv=True)
OVERRIDES: Final = Kind("KEY=TYPE:VALUE,...", _read_overrides, is_csv=True)
