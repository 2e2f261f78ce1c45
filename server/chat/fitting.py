"""Finds the form of a history that a template takes whole: as it is, or else with the fewest rewrites."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import reduce
from itertools import count
from typing import Any, Final, Generic, TypeVar

from manyslot.server.chat import rewrites
from manyslot.server.chat.budget import Budget
from manyslot.server.chat.conversation import Conversation, Message, Tool, ToolCall
from manyslot.server.chat.formats.base import CONTENT_ONLY, ChatFormat
from manyslot.server.chat.formats.hermes import HERMES
from manyslot.server.chat.rewrites import History, Rewrite
from manyslot.server.chat.sandbox import Refusal
from manyslot.server.chat.template import ChatTemplate, probe_tool
from manyslot.slots.errors import RequestError

Prompt = TypeVar("Prompt")

_LABEL: Final = re.compile(r"probe(\d+)x", re.IGNORECASE)
_LADDER: Final = (  # the mildest first; a later one also mends what an earlier one leaves, such as two user turns
    rewrites.without_empty_turns,
    rewrites.with_one_opening_system,
    rewrites.with_late_system_as_user,
    rewrites.with_known_roles,
    rewrites.with_object_arguments,
    rewrites.with_results_named,
    rewrites.with_one_call_per_turn,
    rewrites.with_text_apart_from_calls,
    rewrites.with_user_turns_merged,
    rewrites.with_assistant_turns_merged,
    rewrites.with_user_first,
    rewrites.with_alternation_across_calls,
    rewrites.without_thoughts,
)


class DroppedMessage(RequestError):
    """The template ran, but left something out."""


class Fitting(Generic[Prompt]):
    """One request's search. `write` makes the prompt from the template's variables, or raises `Refusal`."""

    def __init__(
        self, template: ChatTemplate, variables: Mapping[str, Any], write: Callable[[dict[str, Any], Budget], Prompt]
    ) -> None:
        self._template = template
        self._variables = variables
        self._write = write

    def fit(self, history: History, conversation: Conversation) -> tuple[Prompt, ChatFormat]:
        """Also tells how the prompt asks the model to write calls."""
        template, tools = self._template, conversation.tools
        budget = Budget(len(history) + len(tools) + sum(len(turn.tool_calls) for turn in history))
        last_resort = (
            rewrites.with_system_in_last_question
            if template.writes_system_last
            else rewrites.with_opening_system_as_user
        )
        ladder = (*_LADDER, last_resort)
        if template.format is not CONTENT_ONLY and (found := self._climb(history, tools, ladder, budget)):
            return found, template.format
        as_text = rewrites.with_tools_as_text(history, conversation.callable_tools and tools)
        if found := self._climb(as_text, (), (*ladder, rewrites.as_transcript), budget):
            return found, HERMES
        with suppress(Refusal):
            if not self._keeps_all(as_text, False, budget):
                raise DroppedMessage(
                    "The chat template leaves the messages out of the prompt. It must write the content of each of "
                    "'messages'. Give another with --chat-template or --chat-template-file."
                )
        # The template refuses either the request's variables, or the labels, since it wants texts of a certain form.
        return self._write(template.variables(as_text, (), self._variables), budget), HERMES

    def _climb(
        self, history: History, tools: Sequence[Tool], ladder: Sequence[Rewrite], budget: Budget
    ) -> Prompt | None:
        """Adds rewrites until the template takes the history, then takes back each that was not needed.

        An unneeded one would change earlier turns, which the cache holds as they were.
        """
        if not self._template.caps["supports_system_role"]:
            history = rewrites.with_system_as_user(history)
        if found := self._attempt(history, tools, budget):
            return found
        used: list[Rewrite] = []
        latest = history
        for rewrite in ladder:
            if (rewritten := rewrite(latest)) != latest:
                used.append(rewrite)
                latest = rewritten
                if found := self._attempt(latest, tools, budget):
                    break
        else:
            return None
        for doubted in reversed(used[:-1]):
            fewer = [rewrite for rewrite in used if rewrite is not doubted]
            if milder := self._attempt(reduce(lambda turns, rewrite: rewrite(turns), fewer, history), tools, budget):
                used, found = fewer, milder
        return found

    def _attempt(self, history: History, tools: Sequence[Tool], budget: Budget) -> Prompt | None:
        try:
            if not self._keeps_all(history, bool(tools), budget):
                return None
            return self._write(self._template.variables(history, tools, self._variables), budget)
        except Refusal:
            return None

    def _keeps_all(self, history: History, has_tools: bool, budget: Budget) -> bool:
        """Renders the history with a numbered label in place of each text, and looks for every label.

        The real texts would not do: a template may trim or escape them, and a short one turns up by chance.
        """
        numbers = count()

        def label() -> str:
            return f"probe{next(numbers)}x"

        def labelled(turn: Message) -> Message:
            calls = tuple(ToolCall(call.id, label(), f'{{"key": "{label()}"}}') for call in turn.tool_calls)
            content = label() if turn.content.strip() else turn.content
            return Message(turn.role, content, turn.reasoning and "thought", calls, turn.tool_call_id, turn.name)

        tools = [probe_tool(label())] if has_tools else []
        variables = self._template.variables(list(map(labelled, history)), tools, deepcopy(self._variables))
        arrived = set(_LABEL.findall(self._template.render(variables, budget)))
        return arrived.issuperset(map(str, range(next(numbers))))
