"""Reads the command line and the environment by llama-server's rules, which are not argparse's."""

import dataclasses
import difflib
from collections import deque
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Final, NamedTuple

from manyslot.server.config import Config
from manyslot.server.flags.flag import ENVIRONMENT_PREFIX, FALSEHOOD, SWITCH, Flag
from manyslot.server.flags.foreign import FOREIGN_FLAGS, PROMPT_NAMES, ForeignFlag, Treatment
from manyslot.slots.errors import StartupError

FLAGS: Final[Mapping[str, Flag]] = {field.name: field.metadata["flag"] for field in dataclasses.fields(Config)}
_FIELD_OF: Final = {name: field for field, flag in FLAGS.items() for name in flag.names + flag.off_names}
_FOREIGN: Final = {name: flag for flag in FOREIGN_FLAGS for name in flag.names}
_SAME_SETTING: Final = (
    {"sampler_names", "sampler_letters"},
    {"grammar", "grammar_from_file", "json_schema", "json_schema_from_file"},
    {"chat_template", "chat_template_from_file"},
    {"rope_frequency_scale", "rope_context_scale"},
    {"load_mode", "mlock"},
)


class CommandLine(NamedTuple):
    config: Config
    warnings: list[str]
    prompt: str | None  # of -p, whose warning waits until the port is known


def parse(arguments: Sequence[str], environment: Mapping[str, str]) -> CommandLine:
    reader = _Reader()
    reader.read_environment(environment)
    reader.read_arguments(deque(arguments))
    config = reader.checked(Config(**reader.values))
    return CommandLine(config, list(reader.warnings.values()), reader.prompt)


def request_defaults(config: Config) -> dict[str, Any]:
    """The flags that are defaults for requests, as the body that would say the same."""
    given = {flag.request_field: value for name, flag in FLAGS.items() if (value := getattr(config, name)) is not None}
    return {field: list(value) if isinstance(value, tuple) else value for field, value in given.items() if field}


class _Reader:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.warnings: dict[object, str] = {}
        self.prompt: str | None = None

    def read_environment(self, environment: Mapping[str, str]) -> None:
        for field, flag in FLAGS.items():
            if flag.off_names and flag.variable and flag.variable.replace("_ARG_", "_ARG_NO_", 1) in environment:
                self._set(field, False)
            elif flag.variable and (text := environment.get(flag.variable)):
                self._set(field, _value(flag, flag.variable, text))
        for foreign in FOREIGN_FLAGS:
            variable = ENVIRONMENT_PREFIX + foreign.variable
            text = environment.get(variable) if foreign.variable else None
            if text and (foreign.values or text.lower() not in FALSEHOOD):
                self._set_aside(foreign, variable)

    def read_arguments(self, arguments: deque[str]) -> None:
        seen: set[str] = set()
        while arguments:
            name = arguments.popleft()
            attached = None
            if name.startswith("--"):
                name, equals, rest = name.partition("=")
                name, attached = name.replace("_", "-"), rest if equals else None
            if attached is not None:
                arguments.appendleft(attached)
            if field := _FIELD_OF.get(name):
                flag = FLAGS[field]
                if flag.kind is SWITCH:
                    value = (attached is None or _value(flag, name, arguments.popleft())) == (name in flag.names)
                else:
                    value = _value(flag, name, _take(arguments, name))
                self._set(field, self.values[field] + value if flag.repeats and field in seen else value)
                seen.add(field)
            elif name in PROMPT_NAMES:
                self.prompt = arguments.popleft() if arguments else ""
            else:
                foreign = _foreign(name)
                self._set_aside(foreign, name)
                for _ in range(max(foreign.values, attached is not None)):
                    _take(arguments, name)

    def _set(self, field: str, value: Any) -> None:
        for rivals in _SAME_SETTING:
            if field in rivals:
                self.values = {name: kept for name, kept in self.values.items() if name not in rivals}
        self.values[field] = value

    def _set_aside(self, foreign: ForeignFlag, name: str) -> None:
        if foreign.group.treatment is Treatment.REFUSE:
            raise StartupError(f"{name} is refused: {foreign.group.reason}. Start without it.")
        if foreign.group.treatment is Treatment.WARN:
            self.warnings[name if "*" in foreign.names[0] else foreign] = f"{name} is ignored: {foreign.group.reason}."

    def checked(self, config: Config) -> Config:
        if not config.hosts:
            raise StartupError("--host names no address. Give one, such as 127.0.0.1.")
        if config.parallel == 0:
            raise StartupError("-np 0 leaves no slot. Give at least 1, or -1 for the default.")
        if "api_keys" in self.values and not config.api_keys + config.api_keys_from_file:
            raise StartupError("--api-key holds no key, which would leave the server open. Give a key, or drop it.")
        if bool(config.ssl_key_file) != bool(config.ssl_cert_file):
            raise StartupError("HTTPS needs both --ssl-key-file and --ssl-cert-file.")
        if not config.jinja:
            self.warnings["jinja"] = "--no-jinja is ignored: chat templates are always Jinja."
        if others := [kind for kind in config.spec_types if kind != "none" and not kind.startswith("ngram-")]:
            self.warnings["drafts"] = f"--spec-type {others[0]} is ignored: drafts come from the request's own text."
        prefix = config.api_prefix.strip("/")
        pass_tokens = min(config.pass_tokens, config.batch_tokens)
        return dataclasses.replace(config, pass_tokens=pass_tokens, api_prefix=prefix and f"/{prefix}")


def _take(arguments: deque[str], name: str) -> str:
    if not arguments:
        raise StartupError(f"{name} needs a value. See --help.")
    return arguments.popleft()


def _value(flag: Flag, name: str, text: str) -> Any:
    try:
        return flag.kind.read(text)
    except ValueError as wanted:
        raise StartupError(f"{name} takes {wanted}, not {text[:200]!r}.") from None


def _foreign(name: str) -> ForeignFlag:
    found = _FOREIGN.get(name) or next((flag for mask, flag in _FOREIGN.items() if fnmatchcase(name, mask)), None)
    if found:
        return found
    if not name.startswith("-"):
        raise StartupError(f"The argument {name!r} follows no flag. A model is given with -m; see --help.")
    similar = difflib.get_close_matches(name, _FIELD_OF, 1, 0.75)
    raise StartupError(f"Unknown flag {name!r}. " + (f"Did you mean {similar[0]}?" if similar else "See --help."))
