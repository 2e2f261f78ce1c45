"""Histories that clients keep. Every text is a word of its own, so that a test can look for it in the prompt."""

import json
import re
from itertools import count

from manyslot.server.chat.conversation import Message, Tool, ToolCall

# One letter is one message: system, developer, user, assistant, function, and `x` for a role that nobody knows.
# `c` is a call, `C` two calls, `t` text beside a call, `T` text beside two, `j` a call cut short, `l` a call whose
# arguments are a list; `r` is a result, and `n` one without an id. `S`, `U`, `A` and `R` are empty.
SHAPES = """
    u su suau ssu sdu du suasu suadu usu usau suaus s ss a sa au sau uu suu uauu uuau uaau uaa uaaa U Su uAu uaU sUAU
    ucr sucr sucrau sucrcr suCrr suCrrau sutr sutrau suTrrau sutrtrau suatr sucru sucruau sucrsu sucsr sucra
    uc ut ucu ucau uCr uCrau ur uru uar r sr cr scr ucrr ucn uCnn ucR ujr ujrau ulr uafu ucf ux uxau x suCrrsuutrau
""".split()  # noqa: SIM905

WEATHER = Tool("word_weather", "Tells it.", {"type": "object", "properties": {"city": {"type": "string"}}})
ODD_TOOLS = (
    Tool("word_bare", "", {}),
    Tool("word_empty", "", {"type": "object"}),
    Tool("word_lists", "Odd.", {"type": "object", "properties": {"a": {"type": ["string", "null"]}, "b": True}}),
    Tool(
        "word_untyped", "Odd.", {"properties": {"a": {}, "b": {"anyOf": [{"type": "array"}]}, "items": {"$ref": "#"}}}
    ),
)
_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "f": "function", "x": "critic"}


def history(shape, thoughts=False):
    numbers, open_calls, messages = count(), [], []

    def word():
        return f"word_{next(numbers)}_"

    for letter in shape:
        reasoning = "Hm." if thoughts and letter in "acCtT" else ""
        if letter in "cCtTjl":
            form = {"j": '{{"city": "{}', "l": '["{}"]'}.get(letter, '{{"city": "{}"}}')
            calls = [
                ToolCall(f"call_{next(numbers)}", word(), form.format(word())) for _ in range(1 + letter.isupper())
            ]
            open_calls = [call.id for call in calls]
            messages.append(Message("assistant", word() if letter in "tT" else "", reasoning, tuple(calls)))
        elif letter in "rRn":
            call_id = "" if letter == "n" else open_calls.pop(0) if open_calls else "call_lost"
            messages.append(Message("tool", "" if letter == "R" else word(), tool_call_id=call_id))
        else:
            messages.append(Message(_ROLES[letter.lower()], "" if letter.isupper() else word(), reasoning))
    return tuple(messages)


def missing_from(text, messages, tools=()):
    sent = json.dumps([[repr(message) for message in messages], [tool.name for tool in tools]])
    words = re.compile(r"word_(?:\d+_|[a-z]+)")
    return sorted(set(words.findall(sent)) - set(words.findall(text)))
