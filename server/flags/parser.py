"""Reads config.ini, the environment and the command line by llama-server's rules, which are not argparse's."""

import configparser
import dataclasses
import difflib
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from manyslot.native.errors import StartupError
from manyslot.server.flags.config import MODEL_DRAFTS, MTP_DRAFTS, Config
from manyslot.server.flags.flag import FALSEHOOD, FILE_TEXT, KEYS, SCALED_FILES, SWITCH, Flag, unescaped
from manyslot.server.flags.foreign import PROMPT_NAMES, ForeignFlag, Treatment, foreign_flag
from manyslot.server.flags.key_file import KEY_FILE
from manyslot.server.flags.variables import OTHER_VARIABLES, OUR_PREFIX, unknown_variable, unwrapped

SYSTEM_FOLDER: Final = "/etc"
FLAGS: Final[Mapping[str, Flag]] = {field.name: field.metadata["flag"] for field in dataclasses.fields(Config)}
_FIELD_OF: Final = {name: field for field, flag in FLAGS.items() for name in flag.names + flag.off_names}
_FIELD_OF_VARIABLE: Final = {name: field for field, flag in FLAGS.items() for name in flag.variables}
_ONCE_BARE: Final = ("-fa", "--flash-attn", "--log-colors")  # switches, in llama-server's older releases
_SAME_SETTING: Final = (
    {"sampler_names", "sampler_letters"},
    {"grammar", "grammar_from_file", "json_schema", "json_schema_from_file"},
    {"chat_template", "chat_template_from_file"},
    {"rope_frequency_scale", "rope_context_scale"},
    {"load_mode", "mlock"},
    {"load_mode", "direct_io"},
    {"hf_url", "hf_repo"},
)


class CommandLine(NamedTuple):
    config: Config
    warnings: list[str]
    prompt: str | None  # of -p, whose warning waits until the port is known


def parse(arguments: Sequence[str], environment: Mapping[str, str]) -> CommandLine:
    reader = _Reader()
    for path in _ini_files(environment):
        reader.read_file(path)
    reader.read_environment(environment)
    reader.read_arguments(deque(arguments))
    config = reader.checked(Config(**reader.values))
    return CommandLine(config, list(reader.warnings.values()), reader.prompt)


def request_defaults(config: Config) -> dict[str, Any]:
    """Gives the flags that are defaults for requests, as the body that would say the same."""
    given = {flag.request_field: value for name, flag in FLAGS.items() if (value := getattr(config, name)) is not None}
    return {field: list(value) if isinstance(value, tuple) else value for field, value in given.items() if field}


class _Reader:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.warnings: dict[object, str] = {}
        self.prompt: str | None = None

    def read_file(self, path: str) -> None:
        """A setting goes by a flag's name without its dashes, or by its variable."""
        self.warnings[path] = f"Settings are also read from {path}, as llama-server reads them."
        for key, text in _read_ini(path):
            where, dashed = f"{key} in {path}", key.replace("_", "-")
            names = (key, f"--{dashed.lower()}", f"-{dashed}")
            if name := next((name for name in names if name in _FIELD_OF or name in _FIELD_OF_VARIABLE), None):
                field = _FIELD_OF.get(name) or _FIELD_OF_VARIABLE[name]
                self._read_setting(field, where, text, is_negated=name in FLAGS[field].off_names)
            elif foreign := next(filter(None, map(foreign_flag, names)), None):
                self._read_foreign_setting(foreign, where, unwrapped(text))
            else:
                self.warnings[where] = f"{where} is ignored: it is not a setting of this server."

    def read_environment(self, environment: Mapping[str, str]) -> None:
        unread = {name: text for name, text in environment.items() if name not in OTHER_VARIABLES}
        for field, flag in FLAGS.items():
            for name in reversed(flag.variables):  # today's name wins
                if name in unread:
                    self._read_setting(field, name, unread.pop(name))
            for name in flag.variables if flag.off_names else ():
                if unread.pop(name.replace("_ARG_", "_ARG_NO_", 1), None) is not None:
                    self._set(field, False, name)
        for name, text in sorted(unread.items()):
            if name.startswith(("LLAMA_", "MANYSLOT_")):
                self._read_other_variable(name, unwrapped(text))

    def _read_setting(self, field: str, name: str, written: str, is_negated: bool = False) -> None:
        flag = FLAGS[field]
        if text := unwrapped(written, "'" if flag.kind.is_csv else "'\""):
            value = _value(flag, name, text)
            self._set(field, not value if is_negated else value, name, adds=flag.repeats)
        elif flag.kind in (KEYS, KEY_FILE):
            self.warnings[name] = f"{name} is empty, so it sets no key. Without a key, anyone may connect."

    def _read_other_variable(self, name: str, text: str) -> None:
        if foreign := foreign_flag(name):
            self._read_foreign_setting(foreign, name, text)
        elif foreign := foreign_flag(name.replace("_ARG_NO_", "_ARG_", 1)):
            self._read_foreign_setting(foreign._replace(values=0), name, text and "off")
        elif OUR_PREFIX.match(name):
            self.warnings[name] = unknown_variable(name, FLAGS.values())

    def _read_foreign_setting(self, foreign: ForeignFlag, name: str, text: str) -> None:
        is_off = not foreign.values and text.lower() in FALSEHOOD
        meant = foreign_flag(f"--no-{foreign.names[-1][2:]}") if is_off else foreign
        if meant and text:
            self._set_aside(meant, name)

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
            elif name in _ONCE_BARE and (not arguments or re.match("-[^0-9]", arguments[0])):
                arguments.appendleft("on")
            if field := _FIELD_OF.get(name):
                flag = FLAGS[field]
                if flag.kind is SWITCH:
                    value = (attached is None or _value(flag, name, arguments.popleft())) == (name in flag.names)
                else:
                    value = _value(flag, name, _take_value(flag, arguments, name))
                self._set(field, value, name, adds=flag.repeats and field in seen)
                seen.add(field)
            elif name in PROMPT_NAMES:
                self.prompt = arguments.popleft() if arguments else ""
            else:
                foreign = _foreign(name)
                self._set_aside(foreign, name)
                for _ in range(max(foreign.values, attached is not None)):
                    _take(arguments, name)

    def _set(self, field: str, value: Any, name: str, adds: bool = False) -> None:
        if FLAGS[field].kind is FILE_TEXT and not value.strip():
            self.warnings[field] = f"The file of {name} is empty, and is ignored."
            return
        if field == "tensor_places":  # the first match wins, in the order of the command line
            value = Config(**self.values).places_of_shorthands + value
        if adds and field in self.values:
            value = self.values[field] | value if isinstance(value, dict) else self.values[field] + value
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
        if bool(config.ssl_key_file) != bool(config.ssl_cert_file):
            raise StartupError("HTTPS needs both --ssl-key-file and --ssl-cert-file.")
        if not config.jinja:
            self.warnings["jinja"] = "--no-jinja is ignored: only built-in template names go without Jinja."
        known = ("none", MODEL_DRAFTS, MTP_DRAFTS)
        if others := [kind for kind in config.spec_types if kind not in known and not kind.startswith("ngram-")]:
            self.warnings["drafts"] = (
                f"--spec-type {others[0]} is ignored: the types are {', '.join(known)} and ngram-*."
            )
        return _in_one_form(config)


def _ini_files(environment: Mapping[str, str]) -> Iterator[str]:
    """Finds llama.cpp's config.ini files, whose settings come before variables and flags. A later one wins."""
    own = environment.get("XDG_CONFIG_HOME") or os.path.join(environment.get("HOME", "/"), ".config")
    return filter(os.path.isfile, (os.path.join(folder, "llama.cpp", "config.ini") for folder in (SYSTEM_FOLDER, own)))


def _read_ini(path: str) -> list[tuple[str, str]]:
    """Reads `[*]`, then `[default]` with what precedes any section. The others are for llama-server's router."""
    parser = configparser.ConfigParser(
        delimiters="=", inline_comment_prefixes=(";", "#"), strict=False, default_section="*", interpolation=None
    )
    parser.optionxform = str  # type: ignore[assignment, method-assign]  # -c is not -C
    try:
        # configparser would join an indented line to the value above it.
        parser.read_file(["[default]", *map(str.strip, FILE_TEXT.read(path).split("\n"))])
    except configparser.ParsingError as error:  # its own message shows the line, which may hold a key
        raise StartupError(f"Line {error.errors[0][0] - 1} of {path} is not `name = value`. Correct it.") from None
    except ValueError as wanted:
        raise StartupError(f"{path} must be {wanted}.") from None
    # Readers take a value as the command line gives it, whatever the locale.
    return [(name, os.fsdecode(value.encode())) for name, value in parser.items("default") if name != "version"]


def _in_one_form(config: Config) -> Config:
    """Folds the flags that only spell or bound another setting into that setting."""
    prefix = config.api_prefix.strip("/")
    changes: dict[str, Any] = {
        "api_prefix": prefix and f"/{prefix}",
        "pass_tokens": min(config.pass_tokens, config.batch_tokens),
        "pool_tokens": config.pool_tokens or config.slots * (config.slot_tokens or 0),
    }
    if config.rope_context_scale:
        changes["rope_frequency_scale"] = 1 / config.rope_context_scale
    if config.hf_url:
        changes["hf_repo"], changes["hf_file"] = config.hf_url
    if (preserves := config.preserves_reasoning) is not None:
        changes["chat_template_kwargs"] = (config.chat_template_kwargs or {}) | {"preserve_reasoning": preserves}
    if config.direct_io:
        changes["load_mode"] = "dio"
    for field in ("stop", "dry_sequence_breakers") if config.escapes else ():
        try:
            changes[field] = (texts := getattr(config, field)) and tuple(map(unescaped, texts))
        except UnicodeDecodeError:
            raise StartupError(f"The escapes in {FLAGS[field].names[-1]} do not spell text in UTF-8.") from None
    return dataclasses.replace(config, **changes)


def _take(arguments: deque[str], name: str) -> str:
    if not arguments:
        raise StartupError(f"{name} needs a value. See --help.")
    return arguments.popleft()


def _take_value(flag: Flag, arguments: deque[str], name: str) -> str:
    text = _take(arguments, name)
    more_follows = arguments and not re.match("-[^0-9.]", arguments[0])
    if more_follows and flag.kind is SCALED_FILES:  # older releases take the file, then the scale
        return '"{}:{}"'.format(text.replace('"', '""'), arguments.popleft())
    if more_follows and flag.kind.is_secret:  # refused here, where it need not be shown
        raise StartupError(f"{name} takes one argument, and another follows it. Leave no blank space inside it.")
    return text


def _value(flag: Flag, name: str, text: str) -> Any:
    try:
        return flag.kind.read(text)
    except ValueError as wanted:
        given = "" if flag.kind.is_secret else f", not {text[:200]!r}"
        raise StartupError(f"{name} takes {wanted}{given}.") from None


def _foreign(name: str) -> ForeignFlag:
    if not name.startswith("-"):
        raise StartupError(f"The argument {name!r} follows no flag. A model is given with -m; see --help.")
    if found := foreign_flag(name):
        return found
    similar = difflib.get_close_matches(name, _FIELD_OF, 1, 0.75)
    raise StartupError(f"Unknown flag {name!r}. " + (f"Did you mean {similar[0]}?" if similar else "See --help."))
