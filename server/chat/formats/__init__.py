"""The ways in which model families write tool calls and thoughts. One file holds all that is known of each."""

from typing import Final

from manyslot.server.chat.formats.hermes import HERMES
from manyslot.server.chat.formats.llama import Llama
from manyslot.server.chat.formats.mistral import MistralList, MistralNamed

FORMATS: Final = (HERMES, MistralList(), MistralNamed(), Llama())  # a template gets the first that detects it
THINKING_TAGS: Final = tuple(dict.fromkeys(known.thinking for known in FORMATS if known.thinking))
