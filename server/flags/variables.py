"""Environment variables as people write them: with what an env file leaves around a value, or under a wrong name."""

import difflib
import os
import re
from collections.abc import Iterable, MutableMapping
from typing import Final

from manyslot.server.flags.flag import Flag

# Read by the cache, `make`, the systemd unit and the benchmark rather than by the parser.
OTHER_VARIABLES: Final = ("MANYSLOT_CACHE", "MANYSLOT_GPU", "MANYSLOT_FLAGS", "MANYSLOT_BENCH_STEP_LOG")
# Read by libraries, or by the engine's process, straight from the environment.
PLAIN_VARIABLES: Final = (
    *("MANYSLOT_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "LLAMA_CPP_LIB_PATH"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"),
)
OUR_PREFIX: Final = re.compile("^(LLAMA_ARG_|LLAMA_(?=API)|MANYSLOT_)")


def unwrapped(text: str, quotes: str = "'\"") -> str:
    """`docker --env-file` keeps a value's quotes, and a shell keeps the CR of a file from Windows."""
    text = text.removesuffix("\r")
    is_quoted = len(text) > 1 and text[0] in quotes and text.find(text[0], 1) == len(text) - 1
    return text[1:-1] if is_quoted else text


def unwrap_plain_variables(environment: MutableMapping[str, str]) -> None:
    """An env file expands no `~` either. An empty variable is removed, or a cache would land in the working folder."""
    for name in PLAIN_VARIABLES:
        if text := unwrapped(environment.pop(name, "")):
            environment[name] = os.path.expanduser(text)


def unknown_variable(name: str, flags: Iterable[Flag]) -> str:
    """Words the warning. It never shows the value, which may be a key."""
    meant = {OUR_PREFIX.sub("", variable): variable for variable in OTHER_VARIABLES}
    for flag in flags:
        for spelling in (*flag.variables, *(long for long in flag.names if long.startswith("--"))):
            stem = OUR_PREFIX.sub("", spelling).lstrip("-").replace("-", "_").upper()
            meant[stem] = flag.variable or f"the flag {spelling}"
    nearest = difflib.get_close_matches(OUR_PREFIX.sub("", name).upper(), meant, 1, 0)[0]
    return f"The variable {name!r} is unknown, and is ignored. Did you mean {meant[nearest]}?"
