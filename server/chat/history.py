"""Renders a history in a form that the template takes whole: as it is, or else with the fewest rewrites."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from itertools import count
from typing import Any, Final, NamedTuple

from manyslot.server.chat import rewrites
from manyslot.server.chat.conversation import Conversation, Message, Tool, ToolCall
from manyslot.server.chat.escaping import Escaper, unused_mark
from manyslot.server.chat.formats.base import CONTENT_ONLY, ChatFormat
from manyslot.server.chat.formats.hermes import HERMES
from manyslot.server.chat.formats.layout import Layout
from manyslot.server.chat.rewrites import History, Rewrite
from manyslot.server.chat.sandbox import Refusal, RenderLimits
from manyslot.server.chat.template import ChatTemplate, probe_tool
from manyslot.slots.errors import RequestError

_LABEL: Final = re.compile(r"probe(\d+)x", re.IGNORECASE)
_REWRITES: Final = (  # the mildest first; a later one also mends what an earlier one leaves, such as two user turns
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


class Rendered(NamedTuple):
    text: str
    mark: str  # the character that escapes the client's part of the text
    format: ChatFormat  # in which the text asks the model to write calls


class HistoryRenderer:
    """Serves one request. `prefill` is the message that the reply continues, which the mark must suit too."""

    def __init__(
        self, template: ChatTemplate, escaper: Escaper, variables: Mapping[str, Any], prefill: Message | None
    ) -> None:
        self._template, self._escaper, self._variables = template, escaper, variables
        self._prefill_texts = prefill and (prefill.content, prefill.reasoning)

    def render(self, messages: Sequence[Message], conversation: Conversation) -> Rendered:
        template, tools = self._template, conversation.listed_tools
        history = [replace(turn, role="system") if turn.role == "developer" else turn for turn in messages]
        self._limits = RenderLimits(len(history) + len(tools) + sum(len(turn.tool_calls) for turn in history))
        last_resort = (
            rewrites.with_system_in_last_question
            if template.writes_system_last
            else rewrites.with_opening_system_as_user
        )
        offered = (*_REWRITES, last_resort)
        if isinstance(template.format, Layout) and not template.caps["supports_tools"]:
            described = rewrites.with_tools_described(
                history, conversation.callable_tools and tools, template.format.example
            )
            if found := self._with_fewest_rewrites(described, (), offered):
                return found
        elif template.format is not CONTENT_ONLY and (found := self._with_fewest_rewrites(history, tools, offered)):
            return found
        as_text = rewrites.with_tools_as_text(history, conversation.callable_tools and tools)
        if found := self._with_fewest_rewrites(as_text, (), (*offered, rewrites.as_transcript)):
            return found._replace(format=HERMES)
        with suppress(Refusal):
            if not self._keeps_all(as_text, False):
                raise DroppedMessage(
                    "The chat template leaves the messages out of the prompt. It must write the content of each of "
                    "'messages'. Give another with --chat-template or --chat-template-file."
                )
        # The template refuses either the request's variables, or the labels, since it wants texts of a certain form.
        return self._write(as_text, ())._replace(format=HERMES)

    def _with_fewest_rewrites(
        self, history: History, tools: Sequence[Tool], offered: Sequence[Rewrite]
    ) -> Rendered | None:
        """Adds rewrites until the template takes the history, then takes back each that was not needed.

        An unneeded one would change earlier turns, which the cache holds as they were.
        """
        if not self._template.caps["supports_system_role"]:
            history = rewrites.with_system_as_user(history)
        if found := self._attempt(history, tools):
            return found
        used: list[Rewrite] = []
        latest = history
        for rewrite in offered:
            if (rewritten := rewrite(latest)) != latest:
                used.append(rewrite)
                latest = rewritten
                if found := self._attempt(latest, tools):
                    break
        else:
            return None
        for doubted in reversed(used[:-1]):
            fewer = [rewrite for rewrite in used if rewrite is not doubted]
            if milder := self._attempt(reduce(lambda turns, rewrite: rewrite(turns), fewer, history), tools):
                used, found = fewer, milder
        return found

    def _attempt(self, history: History, tools: Sequence[Tool]) -> Rendered | None:
        try:
            return self._write(history, tools) if self._keeps_all(history, bool(tools)) else None
        except Refusal:
            return None

    def _write(self, history: History, tools: Sequence[Tool]) -> Rendered:
        variables = self._template.variables(history, tools, self._variables)
        mark = unused_mark(variables, self._template.source, self._prefill_texts)
        text = self._template.render(self._escaper.escape_variables(variables, mark), self._limits)
        return Rendered(text, mark, self._template.format)

    def _keeps_all(self, history: History, has_tools: bool) -> bool:
        """Renders the history with a numbered label in place of each text, and looks for every label.

        The real texts would not do: a template may trim or escape them, and a short one turns up by chance.
        """
        numbers = count()

        def label() -> str:
            return f"probe{next(numbers)}x"

        def arguments(call: ToolCall) -> str:
            """Keeps their form, since a template may skip all but an object."""
            forms: dict[type, str] = {dict: '{"key": "%s"}', list: '["%s"]'}
            return forms.get(type(call.parsed_arguments()), "%s") % label()

        def labelled(turn: Message) -> Message:
            calls = tuple(ToolCall(call.id, label(), arguments(call)) for call in turn.tool_calls)
            content = label() if turn.content.strip() else turn.content
            return Message(turn.role, content, turn.reasoning and "thought", calls, turn.tool_call_id, turn.name)

        tools = [probe_tool(label())] if has_tools else []
        variables = self._template.variables(list(map(labelled, history)), tools, deepcopy(self._variables))
        arrived = set(_LABEL.findall(self._template.render(variables, self._limits)))
        return arrived.issuperset(map(str, range(next(numbers))))
