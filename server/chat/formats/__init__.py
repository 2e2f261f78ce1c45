"""The ways in which model families write tool calls and thoughts."""

from typing import Final

from manyslot.server.chat.formats.harmony import Harmony
from manyslot.server.chat.formats.hermes import HERMES
from manyslot.server.chat.formats.llama import Llama
from manyslot.server.chat.formats.mistral import MistralList, MistralNamed

# A template gets the first that detects it, and otherwise a format that is learned from it.
FORMATS: Final = (HERMES, MistralList(), MistralNamed(), Llama(), Harmony())
THINKING_TAGS: Final = tuple(dict.fromkeys(known.thinking for known in FORMATS if known.thinking))
