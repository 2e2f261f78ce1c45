"""What a flag is: its spellings, its variables and the kind of value that it takes."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

ENVIRONMENT_PREFIX: Final = "LLAMA_ARG_"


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
    """A field of `Config`. Each name in `env` omits the `LLAMA_ARG_` prefix, unless it starts with `$`."""
    variables = tuple(map(variable_name, env.split()))
    definition = Flag(tuple(names.split()), tuple(off.split()), kind, variables, help, repeats, field)
    return dataclasses.field(default=default, metadata={"flag": definition})


def variable_name(short: str) -> str:
    return short[1:] if short.startswith("$") else ENVIRONMENT_PREFIX + short
