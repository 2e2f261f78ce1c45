"""llama.cpp's config.ini, which holds the settings that come before variables and flags."""

import configparser
import os
from collections.abc import Iterator, Mapping
from typing import Final

from manyslot.native.errors import StartupError
from manyslot.server.flags.kinds import FILE_TEXT

SYSTEM_FOLDER: Final = "/etc"


def settings_files(environment: Mapping[str, str]) -> Iterator[str]:
    """A later one wins."""
    own = environment.get("XDG_CONFIG_HOME") or os.path.join(environment.get("HOME", "/"), ".config")
    return filter(os.path.isfile, (os.path.join(folder, "llama.cpp", "config.ini") for folder in (SYSTEM_FOLDER, own)))


def read_settings_file(path: str) -> list[tuple[str, str]]:
    """`[*]`, then `[default]` with what precedes any section. Other sections are for llama-server's router."""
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
