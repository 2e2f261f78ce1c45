"""Writes `--help` and docs/flags.md from the flags' definitions. Run this module to print the latter."""

import dataclasses
import textwrap
from typing import Any

from manyslot.server.flags.config import Config
from manyslot.server.flags.flag import FALSEHOOD, TRUTH, Flag
from manyslot.server.flags.foreign import GROUPS, flags_of

_INTRODUCTION = f"""\
# Flags

<!-- Generated: python -m manyslot.server.flags.manual > docs/flags.md -->

`manyslot [flags]` takes llama-server's flags and variables.

- A flag beats its variable, and the last repeat wins. Keys, adapters, overrides, `-ot`, template variables, biases,
  stop strings and DRY breakers add up instead.
- Flags match whole, never by prefix. In a long flag `_` equals `-`, and `--flag=value` works.
- A switch's variable is true for `{" ".join(TRUTH)}` and false for `{" ".join(FALSEHOOD)}`. Where a switch has a
  `--no-` twin, setting `LLAMA_ARG_NO_<NAME>` to anything turns it off.
- An unknown flag stops start-up. An unknown `LLAMA_ARG_` or `MANYSLOT_` variable gets a warning. An empty variable is
  ignored, with a warning if it should hold a key.
- Before both come llama.cpp's settings files: `/etc/llama.cpp/config.ini`, then `llama.cpp/config.ini` under
  `$XDG_CONFIG_HOME` or `~/.config`. Lines such as `ctx-size = 4096` count before any section, in `[*]` and in
  `[default]`. Start-up names each file that it reads.
- A variable loses a trailing CR and the quotes around its value, which env files often leave there.
- `--api-key`, `--host`, `--lora`, `--lora-scaled` and `--override-kv` take a row of CSV, so `"a,b",c` is two values.
- Files are UTF-8, UTF-16 or UTF-32, with any line ending.
- A default for requests that no flag sets comes from the GGUF's `general.sampling.*` keys, else from
  [the API's table](api.md#post-completion).
"""


def _rows(section: Any) -> list[tuple[Flag, str]]:
    return [(field.metadata["flag"], _shown(field.default)) for field in dataclasses.fields(section)]


def _shown(default: Any) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return "" if default is None else f"{default:g}" if isinstance(default, float) else str(default)


def _usage(flag: Flag) -> str:
    return f"{', '.join(flag.names + flag.off_names)} {flag.kind.placeholder}".strip()


def help_text() -> str:
    lines = [
        "usage: manyslot -m MODEL [flags]    serve a model",
        "       manyslot plan --help         predict placement, memory and speed",
        "       manyslot bench --help        measure a server",
    ]
    for section in Config.__bases__:
        lines += ["", f"{section.__doc__}:"]
        for flag, default in _rows(section):
            notes = "; ".join(filter(None, (default and f"default {default}", flag.variable)))
            text = flag.help.replace("`", "") + (f" ({notes})" if notes else "")
            lines += [f"  {_usage(flag)}", textwrap.fill(text, 100, initial_indent=" " * 8, subsequent_indent=" " * 8)]
    return "\n".join([*lines, "", "llama-server's other flags are ignored with a warning, or refused."])


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _code(text: str) -> str:
    return text and f"`{text}`"


def markdown() -> str:
    lines = [_INTRODUCTION]
    for section in Config.__bases__:
        lines += [f"## {section.__doc__}\n", _row("Flag", "Variable", "Default", "Meaning"), _row(*["---"] * 4)]
        for flag, default in _rows(section):
            lines.append(_row(_code(_usage(flag)), " ".join(map(_code, flag.variables)), _code(default), flag.help))
        lines.append("")
    lines += [
        "## llama-server's other flags\n",
        "`-p` is llama.cpp's prompt, not the port: it is ignored, with a warning that gives the port in use.\n",
        _row("Treatment", "Because", "Flags"),
        _row(*["---"] * 3),
    ]
    for group in GROUPS:
        names = " ".join(_code(name) for flag in flags_of(group) for name in flag.names)
        lines.append(_row(group.treatment.value, group.reason, names))
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown())
