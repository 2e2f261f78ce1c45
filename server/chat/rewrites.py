"""Rewrites of a history, each for one thing that some templates refuse or drop.

Each keeps all text, and leaves a history without that thing as it is. All but the last two change a message by what
stands next to it alone, so a chat that grows keeps its prefix, and with it the cached pages.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Final

from manyslot.server.chat.conversation import Message, Tool, ToolCall
from manyslot.server.chat.formats import hermes

History = list[Message]
Rewrite = Callable[[History], History]

_KNOWN_ROLES: Final = frozenset({"system", "user", "assistant", "tool"})
_RESULT_ROLES: Final = frozenset({"function", "ipython"})
_FILLER: Final = " "  # the content of a turn that only keeps roles alternating; some templates refuse an empty one


def joined(turns: History) -> Message:
    content = "\n\n".join(turn.content for turn in turns if turn.content)
    reasoning = "\n\n".join(turn.reasoning for turn in turns if turn.reasoning)
    return replace(turns[0], content=content, reasoning=reasoning)


def with_tools_as_text(history: History, tools: Sequence[Tool]) -> History:
    """Teaches the Hermes format in the system message, and writes earlier calls and results in it."""
    plain: History = []
    for run in _runs(history, opener="tool"):  # many templates insist that roles alternate
        if (turn := run[0]).role == "tool":
            texts = (hermes.result_text(one.content) if one.role == "tool" else one.content for one in run)
            plain.append(Message("user", "\n".join(texts)))
        else:
            calls = [hermes.call_text(call.name, call.parsed_arguments()) for call in turn.tool_calls]
            plain.append(replace(turn, content="\n".join(filter(None, [turn.content, *calls])), tool_calls=()))
    return with_tools_described(plain, tools, hermes.call_text("NAME", {"PARAMETER": "VALUE"}))


def with_tools_described(history: History, tools: Sequence[Tool], example: str) -> History:
    """Lists the tools in the system message, with an example of a call."""
    if not tools:
        return history
    has_system = bool(history) and history[0].role == "system"
    opening = f"{history[0].content}\n\n" if has_system else ""
    listing = "\n".join(json.dumps(tool.definition(), ensure_ascii=False) for tool in tools)
    text = f"These functions are at your disposal:\n<tools>\n{listing}\n</tools>\n\nTo use one, write:\n{example}"
    return [Message("system", opening + text), *history[has_system:]]


def with_system_as_user(history: History) -> History:
    """System text opens the user message that follows it."""
    return [
        replace(run[-1], role="user", content="\n".join(message.content for message in run))
        if run[0].role == "system"
        else run[0]
        for run in _runs(history, opener="system")
    ]


def without_empty_turns(history: History) -> History:
    return [turn for turn in history if turn.content or turn.reasoning or turn.tool_calls or turn.role == "tool"]


def with_one_opening_system(history: History) -> History:
    opening, rest = _split_opening(history)
    return [*_merged(opening, "system"), *rest]


def with_late_system_as_user(history: History) -> History:
    """Joined to the first system message, it would change the prompt from its beginning.

    Amid tool calls it joins the result before it: at a user's turn, templates drop the thoughts of all those calls.
    """
    opening, rest = _split_opening(history)
    kept: History = []
    for run in _runs(rest, opener="system"):
        if run[-1].role == "system" and kept and kept[-1].role == "tool":
            kept[-1] = joined([kept[-1], *run])
        else:
            kept += with_system_as_user(run)
    return [*opening, *kept]


def with_known_roles(history: History) -> History:
    def known(turn: Message) -> Message:
        if turn.role in _RESULT_ROLES:
            return _result_as_user(turn)
        return turn if turn.role in _KNOWN_ROLES else replace(turn, role="user", content=f"{turn.role}: {turn.content}")

    return [known(turn) for turn in history]


def with_object_arguments(history: History) -> History:
    def as_object(call: ToolCall) -> ToolCall:
        if isinstance(arguments := call.parsed_arguments(), dict):
            return call
        return replace(call, arguments=json.dumps({"arguments": arguments}, ensure_ascii=False))

    return [
        replace(turn, tool_calls=tuple(map(as_object, turn.tool_calls))) if turn.tool_calls else turn
        for turn in history
    ]


def with_results_named(history: History) -> History:
    """Each result gets the id and name of its call. One that answers no call becomes the user's text."""
    named: History = []
    for turn, results in _with_results(history):
        paired, strays = _paired(turn, results)
        named += [turn] if turn else []
        named += [replace(result, tool_call_id=call.id, name=call.name) for call, result in paired if result]
        named += map(_result_as_user, strays)
    return named


def with_one_call_per_turn(history: History) -> History:
    split: History = []
    for turn, results in _with_results(history):
        if turn is None or len(turn.tool_calls) < 2:
            split += [turn, *results] if turn else results
            continue
        paired, strays = _paired(turn, results)
        for index, (call, result) in enumerate(paired):
            split.append(replace(Message(turn.role) if index else turn, tool_calls=(call,)))
            split += [result] if result else []
        split += strays
    return split


def with_text_apart_from_calls(history: History) -> History:
    split: History = []
    for turn in history:
        if turn.tool_calls and turn.content:
            split += [replace(turn, tool_calls=()), Message(turn.role, tool_calls=turn.tool_calls)]
        else:
            split.append(turn)
    return split


def with_user_turns_merged(history: History) -> History:
    return _merged(history, "user")


def with_assistant_turns_merged(history: History) -> History:
    return _merged(history, "assistant")


def with_user_first(history: History) -> History:
    opening, rest = _split_opening(history)
    return history if rest and rest[0].role == "user" else [*opening, Message("user", _FILLER), *rest]


def with_alternation_across_calls(history: History) -> History:
    """Mistral's templates leave calls and results out when they check that the user and the assistant take turns."""
    filled: History = []
    last_role, calls_between = "", False
    for turn in history:
        if turn.tool_calls or turn.role not in ("user", "assistant"):
            calls_between = True
        else:
            if calls_between and turn.role == last_role:
                filled.append(Message("assistant" if turn.role == "user" else "user", _FILLER))
            last_role, calls_between = turn.role, False
        filled.append(turn)
    return filled


def without_thoughts(history: History) -> History:
    """Most templates leave earlier thoughts out by themselves."""
    return [replace(turn, reasoning="") if turn.reasoning else turn for turn in history]


def with_opening_system_as_user(history: History) -> History:
    opening, rest = _split_opening(history)
    return [*with_system_as_user([*opening, *rest[:1]]), *rest[1:]]


def with_system_in_last_question(history: History) -> History:
    """Some templates write it there by themselves, but only while that message is the last of all."""
    opening, rest = _split_opening(history)
    last = max((index for index, turn in enumerate(rest) if turn.role == "user"), default=None)
    if not opening or last is None:
        return history
    return [*rest[:last], replace(joined([*opening, rest[last]]), role="user"), *rest[last + 1 :]]


def as_transcript(history: History) -> History:
    """This is the last resort, for a template that takes a single message."""
    return [Message("user", "\n\n".join(f"{turn.role}: {turn.content}" for turn in history))]


def _result_as_user(result: Message) -> Message:
    return Message("user", hermes.result_text(result.content))


def _runs(history: History, opener: str) -> list[History]:
    """Neighbours with the role `opener` share a run, with the user message that follows them. Others are alone."""
    runs: list[History] = []
    for message in history:
        if runs and runs[-1][-1].role == opener and message.role in (opener, "user"):
            runs[-1].append(message)
        else:
            runs.append([message])
    return runs


def _split_opening(history: History) -> tuple[History, History]:
    opening = list(takewhile(lambda turn: turn.role == "system", history))
    return opening, history[len(opening) :]


def _merged(history: History, role: str) -> History:
    merged: History = []
    for can_merge, turns in groupby(history, lambda turn: turn.role == role and not turn.tool_calls):
        run = list(turns)
        merged += [joined(run)] if can_merge else run
    return merged


def _with_results(history: History) -> list[tuple[Message | None, History]]:
    """Pairs each turn with the results that follow it. Results that open the history follow None."""
    turns: list[tuple[Message | None, History]] = [(None, [])]
    for message in history:
        if message.role == "tool":
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _paired(turn: Message | None, results: History) -> tuple[list[tuple[ToolCall, Message | None]], History]:
    """Pairs each call with its result, by id or else in order, and also returns the results that are left over."""
    calls = turn.tool_calls if turn else ()
    places = {call.id: place for place, call in enumerate(calls) if call.id}
    answers: dict[int, Message] = {}
    unmatched: History = []
    for result in results:
        if (place := places.pop(result.tool_call_id, None)) is None:
            unmatched.append(result)
        else:
            answers[place] = result
    left = iter(unmatched)
    return [(call, answers.get(place) or next(left, None)) for place, call in enumerate(calls)], list(left)
