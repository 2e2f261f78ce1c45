"""How model families write tool calls and thoughts."""

from enum import Enum, auto
from typing import Final, NamedTuple

HERMES_OPENING: Final = "<tool_call>"
HERMES_CLOSING: Final = "</tool_call>"
LLAMA_OPENING: Final = "<|python_tag|>"
MISTRAL_OPENING: Final = "[TOOL_CALLS]"
MISTRAL_ID: Final = "[CALL_ID]"
MISTRAL_ARGUMENTS: Final = "[ARGS]"
MISTRAL_ID_LENGTH: Final = 9  # its templates refuse any other
ARGUMENT_KEYS: Final = ("arguments", "parameters")  # models mix them up, so every style takes both


class CallStyle(Enum):
    HERMES = auto()  # <tool_call>{"name": N, "arguments": A}</tool_call>, also Qwen's
    LLAMA = auto()  # {"name": N, "parameters": A} as the whole reply
    MISTRAL_LIST = auto()  # [TOOL_CALLS][{"name": N, "arguments": A, "id": I}]
    MISTRAL_NAMED = auto()  # [TOOL_CALLS]N[CALL_ID]I[ARGS]A; later models leave the id out

    @property
    def markers(self) -> tuple[str, ...]:
        """The one that opens a call comes first."""
        return _MARKERS[self]

    @property
    def is_mistral(self) -> bool:
        return self.markers[0] == MISTRAL_OPENING


_MARKERS: Final = {
    CallStyle.HERMES: (HERMES_OPENING, HERMES_CLOSING),
    CallStyle.LLAMA: (LLAMA_OPENING,),
    CallStyle.MISTRAL_LIST: (MISTRAL_OPENING,),
    CallStyle.MISTRAL_NAMED: (MISTRAL_OPENING, MISTRAL_ID, MISTRAL_ARGUMENTS),
}


class ThinkingTags(NamedTuple):
    opening: str
    closing: str
    padding: str  # between a tag and the thoughts; twice before the answer

    @property
    def ending(self) -> str:
        return self.padding + self.closing + 2 * self.padding


MISTRAL_THINKING: Final = ThinkingTags("[THINK]", "[/THINK]", "")
THINKING_TAGS: Final = (ThinkingTags("<think>", "</think>", "\n"), MISTRAL_THINKING)


class ReplyShape(NamedTuple):
    """What one reply may hold. Its grammar and its reader are both made from this."""

    thinking: ThinkingTags | None = None  # None: it cannot think, or the prompt has closed its thoughts
    thinking_open: bool = False  # the prompt ends inside the thoughts
    thoughts_in_content: bool = False
    calls: CallStyle | None = None
    tool_names: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return (*(self.thinking[:2] if self.thinking else ()), *(self.calls.markers if self.calls else ()))
