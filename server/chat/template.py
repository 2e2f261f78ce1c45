"""A chat template, and what it can do, found by trying it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any, Final

from manyslot.server.chat.conversation import Message, Tool, ToolCall
from manyslot.server.chat.formats import FORMATS, THINKING_TAGS, mistral
from manyslot.server.chat.formats.base import CONTENT_ONLY, PROBE_CALLS, ChatFormat, ThinkingTags
from manyslot.server.chat.formats.learning import Learner
from manyslot.server.chat.formats.unwritten import CallWriter, call_writer
from manyslot.server.chat.sandbox import RenderLimits, SandboxedTemplate
from manyslot.server.chat.template_source import BuiltInTemplate, is_jinja
from manyslot.slots.errors import RequestError

_QUESTION: Final = Message("user", "probe-question")
_THOUGHT: Final = Message("assistant", "probe-answer", reasoning="probe-thought")
_THOUGHT_KEYS: Final = ("reasoning_content", "thinking", "reasoning")
_OFFERED: Final = "probe_offered"
_EFFORTS: Final = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# TranslateGemma reads these from each part of a user's message. The default is llama-server's.
_LANGUAGES: Final = {"source_lang_code": "en-GB", "target_lang_code": "en-GB"}
# Step 3.5 offers tools in these words. llama-server trims its messages, since blank space makes its thoughts loop.
_SIGN_OF_TRIMMING: Final = "the following functions in JSONSchema format"
_THINKING_TAG: Final = r"<[^<>\s]*think[^<>\s]*>"  # such as <seed:think> and <|END_THINKING|>
_THOUGHTS: Final = re.compile(  # the other two tags are Gemma 4's
    rf"({_THINKING_TAG}|<\|channel>thought)\s*(?:probe-thought\s*)?({_THINKING_TAG}|<channel\|>)", re.IGNORECASE
)


def probe_tool(name: str) -> Tool:
    return Tool(name, "A probe.", {"type": "object", "properties": {"key": {"type": "string"}}})


class ChatTemplate:
    """`source` and `caps` are what /props shows. `format` is CONTENT_ONLY if its tool calls are none that we read."""

    def __init__(self, source: str, bos_token: str = "", eos_token: str = "") -> None:
        self.source = source
        self._compiled = SandboxedTemplate(source) if is_jinja(source) else BuiltInTemplate(source)
        self._constants = {"bos_token": bos_token, "eos_token": eos_token}
        self.format: ChatFormat = CONTENT_ONLY
        self.thinking_tags: ThinkingTags | None = None
        self._write_calls: CallWriter | None = None
        self._thought_key = "reasoning_content"
        self._languages = {key: code for key, code in _LANGUAGES.items() if key in source}
        self._typed_content = self._object_arguments = self._needs_thoughts = self._null_content = False
        self._trims = _SIGN_OF_TRIMMING in source
        self._thinking_parts = mistral.takes_thinking_parts(source)
        self.caps: dict[str, Any] = self._probe_content()
        if not self._try(_QUESTION, replace(_THOUGHT, reasoning=""), _QUESTION):
            self._needs_thoughts = bool(self._try(_QUESTION, _THOUGHT, _QUESTION))
        self.caps |= self._probe_tools()
        self._probe_thought_key()
        self._learn_format()
        self.caps |= self._probe_reasoning()
        self._end_of_turn = self._try(_QUESTION, add_generation_prompt=False).rpartition(_QUESTION.content)[2]
        self._header = self._after_question(None, thinking=True).removeprefix(self._end_of_turn)
        self.writes_system_last = self._probe_system_place()

    def variables(self, messages: Sequence[Message], tools: Sequence[Tool], given: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the conversation to `given`, as OpenAI's JSON, with what this template cannot take converted."""
        languages = {key: given.get(key, code) for key, code in self._languages.items()}
        variables = {**given, "messages": [self._message(message, languages) for message in messages]}
        if tools:
            variables["tools"] = [tool.definition() for tool in tools]
        return variables

    def _with_written_calls(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        """Puts calls into the text of their messages, if the template would leave them out. They are escaped by now."""
        if self._write_calls is None:
            return variables
        messages = [
            {**turn, "content": turn["content"] + self._write_calls([call["function"] for call in turn["tool_calls"]])}
            if "tool_calls" in turn
            else turn
            for turn in variables["messages"]
        ]
        return {**variables, "messages": messages}

    def render(self, variables: Mapping[str, Any], limits: RenderLimits) -> str:
        variables = self._with_written_calls(variables)
        return self._compiled.render({**_implied(variables), **variables, **self._constants}, limits)

    def missing_header(self, prompt: str) -> str:
        """Gemma 4's template ends the turn after the results of calls that had text beside them, and opens no other."""
        has_ended = self._end_of_turn.strip() and prompt.endswith(self._end_of_turn)
        return self._header if has_ended and not prompt.endswith(self._header) else ""

    def _written_thinking_tags(self) -> ThinkingTags | None:
        """Finds the tags around the thoughts of a reply, or around the empty ones that switch thinking off."""
        found = _THOUGHTS.search(self._with_thoughts() + self._try(_QUESTION, enable_thinking=False))
        return ThinkingTags(found[1], found[2], "") if found and found[1] != found[2] else None

    def thought_spacing(self, tags: ThinkingTags) -> tuple[str, str]:
        """Returns what opens and what ends the thoughts of a reply, with the blank space that this template writes."""
        opening, closing = re.escape(tags.opening), re.escape(tags.closing)
        found = re.search(rf"({opening}\s*)probe-thought(\s*{closing}\s*)probe-answer", self._with_thoughts())
        if self.format.heading:
            return tags.opening, tags.closing + self.format.after_thoughts
        if not found and not tags.padding:
            found = re.search(rf"({opening}\s*)({closing}\s*)$", self._try(_QUESTION, enable_thinking=False))
        return (found[1], found[2]) if found else (tags.opening + tags.padding, tags.ending)

    def _with_thoughts(self) -> str:
        """Some templates write thoughts only before a call."""
        calling = replace(_THOUGHT, content="", tool_calls=PROBE_CALLS[:1])
        answering = self._try(_QUESTION, _THOUGHT, add_generation_prompt=False, preserve_reasoning=True)
        return answering + self._after_question(calling, thinking=True)

    def _message(self, message: Message, languages: Mapping[str, Any]) -> dict[str, Any]:
        if self._trims:
            message = replace(message, content=message.content.strip(), reasoning=message.reasoning.strip())
        content: Any = message.content
        if self._typed_content and (message.role == "user" or not languages):
            content = [{"type": "text", "text": message.content, **languages}]
        if message.reasoning and self._thinking_parts:
            content = [{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": message.content}]
        optional = {
            "reasoning_content": message.reasoning,
            self._thought_key: message.reasoning,
            "tool_calls": [self._call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
            "name": message.name,
        }
        required = {"role": message.role, "content": None if self._null_content and message.tool_calls else content}
        if self._needs_thoughts and message.role == "assistant":
            required["reasoning_content"] = ""
        written = required | {key: value for key, value in optional.items() if value}
        self.format.adapt_message(written)
        return written

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.parsed_arguments() if self._object_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _try(self, *messages: Message, tools: Sequence[Tool] = (), **variables: Any) -> str:
        try:
            return self.render(
                self.variables(messages, tools, {"add_generation_prompt": True} | variables), RenderLimits()
            )
        except RequestError:
            return ""

    def _probe_content(self) -> dict[str, bool]:
        self._typed_content = True
        typed = self._try(_QUESTION)
        takes_parts = _QUESTION.content in typed and "'type'" not in typed and '"type"' not in typed
        self._typed_content = False
        self._typed_content = takes_parts and _QUESTION.content not in self._try(_QUESTION)
        return {
            "supports_string_content": not self._typed_content,
            "supports_typed_content": takes_parts,
            "supports_system_role": "probe-system" in self._try(Message("system", "probe-system"), _QUESTION),
        }

    def _probe_system_place(self) -> bool:
        written = self._try(Message("system", "probe-system"), _QUESTION, _THOUGHT, _QUESTION)
        return written.find("probe-system") > written.find("probe-answer") >= 0

    def _with_calls(self, calls: tuple[ToolCall, ...]) -> str:
        results = [Message("tool", "probe-result", tool_call_id=call.id, name=call.name) for call in calls]
        return self._try(_QUESTION, Message("assistant", tool_calls=calls), *results, tools=[probe_tool(_OFFERED)])

    def _probe_tools(self) -> dict[str, bool]:
        """Finds the form in which the template takes calls."""
        for self._null_content, self._object_arguments in ((False, True), (False, False), (True, True), (True, False)):
            written = self._with_calls(PROBE_CALLS[:1])
            if (
                "probe-value" in written and "'key': 'probe-value'" not in written
            ):  # a Python repr: it wants the JSON text
                break
        else:
            self._null_content, self._write_calls = False, call_writer(self.source)
            self._object_arguments = self._write_calls is not None
        return {
            "supports_tools": _OFFERED in self._try(_QUESTION, tools=[probe_tool(_OFFERED)]),
            "supports_tool_calls": PROBE_CALLS[0].name in self._with_calls(PROBE_CALLS[:1]),
            "supports_parallel_tool_calls": PROBE_CALLS[1].name in self._with_calls(PROBE_CALLS),
            "supports_object_arguments": self._object_arguments,
        }

    def _probe_thought_key(self) -> None:
        for self._thought_key in (*_THOUGHT_KEYS, _THOUGHT_KEYS[0]):
            if _THOUGHT.reasoning in self._with_thoughts():
                return

    def _learn_format(self) -> None:
        detected = (known.detect(self._with_calls) for known in FORMATS if self.caps["supports_tools"])
        self.format = next(filter(None, detected), CONTENT_ONLY)
        in_source = (tags for tags in THINKING_TAGS if tags.closing in self.source)
        self.thinking_tags = self.format.own_thinking or next(in_source, None) or self._written_thinking_tags()
        if self.caps["supports_tool_calls"]:
            learner = Learner(self._after_question, self.thinking_tags)
            # A template may wrap a known format's calls in markers of its own.
            if not learner.reads_back(self.format) and (layout := learner.layout()):
                self.format, self.thinking_tags = layout, learner.tags

    def _after_question(self, reply: Message | None, *, thinking: bool = False) -> str:
        variables = {"add_generation_prompt": reply is None, "enable_thinking": thinking, "preserve_reasoning": True}
        written = self._try(_QUESTION, *filter(None, [reply]), tools=[probe_tool(_OFFERED)], **variables)
        return written.rpartition(_QUESTION.content)[2]

    def _probe_reasoning(self) -> dict[str, Any]:
        history = self._try(_QUESTION, _THOUGHT, replace(_QUESTION, content="probe-next"), preserve_reasoning=True)
        prompts = {effort: self._try(_QUESTION, reasoning_effort=effort) for effort in _EFFORTS}
        distinct = {prompt: effort for effort, prompt in prompts.items() if prompt}
        heeded = len(set(prompts.values())) > 1
        return {
            "supports_preserve_reasoning": "probe-thought" in history,
            "supports_reasoning_effort": heeded,
            "reasoning_effort_levels": [effort for effort in _EFFORTS if heeded and effort in distinct.values()],
            "reasoning_effort_rejected": [effort for effort in _EFFORTS if heeded and not prompts[effort]],
        }


def _implied(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what llama-server defines unasked: the date, and each family's own name for an option."""
    today = date.today()  # Llama 3's templates would claim a day in 2024
    implied: dict[str, Any] = {"date_string": today.strftime("%d %b %Y"), "datetime": today.strftime("%b %d %Y")}
    if isinstance(keep := variables.get("preserve_reasoning"), bool):
        implied |= dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), not keep)
        implied["preserve_thinking"] = keep
    if variables.get("enable_thinking") is False:
        implied["thinking"] = False
    if effort := variables.get("reasoning_effort"):
        implied["reasoning_strength"] = effort
    return implied
