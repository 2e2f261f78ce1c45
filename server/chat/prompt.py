"""Turns a conversation into the tokens of its prompt and the rules of its reply. Blocking: call it in a thread."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Final, Protocol

from manyslot.server.chat.conventions import REASONING_FORMATS, THINKING_TAGS, CallStyle, ReplyShape, ThinkingTags
from manyslot.server.chat.conversation import Conversation, Message, ToolChoice
from manyslot.server.chat.reply_grammar import reply_constraint
from manyslot.server.chat.shield import Encoder, Shield, unused_mark
from manyslot.server.chat.stand_ins import with_system_as_user, with_tools_as_text
from manyslot.server.chat.template import ChatTemplate, template_source
from manyslot.server.json_size import count_values
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint, ThinkingBudget

_ROLES: Final = frozenset({"system", "user", "assistant", "tool", "ipython"})


class ChatVocabulary(Encoder, Protocol):
    @property
    def bos(self) -> int: ...

    @property
    def eos(self) -> int: ...

    @property
    def adds_bos(self) -> bool: ...

    def piece(self, token: int, *, special: bool) -> bytes: ...


@dataclass(frozen=True)
class ChatSettings:
    template: str | None = None  # Jinja text or a built-in name
    variables: Mapping[str, Any] = field(default_factory=dict)
    prefill_assistant: bool = True
    reasoning_format: str = "auto"
    thinking: bool | None = None
    thinking_tokens: int = -1  # no limit


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    tokens: tuple[int, ...]
    shape: ReplyShape
    constraint: Constraint | None
    thinking_budget: ThinkingBudget | None
    shown_tokens: frozenset[int]  # control tokens that the reply's reader must see


class Chat:
    def __init__(self, vocabulary: ChatVocabulary, metadata: Mapping[str, Any], settings: ChatSettings) -> None:
        self._vocabulary = vocabulary
        self._settings = settings
        self.guesses: list[str] = []  # about the model, each a sentence: logged at start, and shown in /props
        ends = [
            vocabulary.piece(token, special=True).decode(errors="replace") if token is not None and token >= 0 else ""
            for token in (vocabulary.bos, vocabulary.eos)
        ]
        self.template = self._tool_template = ChatTemplate(template_source(settings.template, metadata), *ends)
        if not settings.template and (key := "tokenizer.chat_template.tool_use") in metadata:
            self._tool_template = ChatTemplate(template_source(None, metadata, key), *ends)
        self._shield = Shield(vocabulary, self.template.source + self._tool_template.source)
        self.thinking_tags = next((tags for tags in THINKING_TAGS if self._thinks_with(tags)), None)

    def prepare(self, conversation: Conversation) -> ChatPrompt:
        _check(conversation)
        template = self._tool_template if conversation.tools else self.template
        messages, begun = self._split_prefill(conversation)
        variables = self._variables(template, conversation, messages)
        variables["add_generation_prompt"] = conversation.add_generation_prompt or begun is not None
        mark = unused_mark(variables, template.source, begun and (begun.content, begun.reasoning))
        rendered = template.render(self._covered(variables, mark))
        shape = self._shape(conversation, template, rendered)
        if shape.thinking and shape.thinking_open and not variables["enable_thinking"]:
            rendered += shape.thinking.ending  # some templates open the thoughts whatever they are told
            shape = shape._replace(thinking=None, thinking_open=False)
        if begun is not None:
            prefill, shape = self._prefill(begun, shape, mark)
            rendered += prefill
        parallel_calls = conversation.parallel_calls
        if parallel_calls is None:
            parallel_calls = template.caps["supports_parallel_tool_calls"]
        controls = self._vocabulary.special_spellings
        return ChatPrompt(
            text=self._without_bos(rendered.replace(mark, "")),
            tokens=self._with_one_bos(self._shield.encode(rendered, mark)),
            shape=shape,
            constraint=reply_constraint(conversation, shape, parallel_calls, controls),
            thinking_budget=self._thinking_budget(conversation, shape),
            shown_tokens=frozenset(controls[marker] for marker in shape.markers if marker in controls),
        )

    def _thinks_with(self, tags: ThinkingTags) -> bool:
        return tags.closing in self.template.source or len(self._encode(tags.closing)) == 1

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._vocabulary.encode(text, add_special=False, parse_special=True))

    def _split_prefill(self, conversation: Conversation) -> tuple[tuple[Message, ...], Message | None]:
        """A last assistant message is not history, but the beginning of the reply."""
        *earlier, last = conversation.messages
        wanted = self._settings.prefill_assistant if conversation.continue_last is None else conversation.continue_last
        if not wanted or last.role != "assistant":
            return conversation.messages, None
        if earlier and earlier[-1].role == "assistant":
            raise RequestError("The last two messages are both the assistant's. Join them, or add a user message.")
        if last.tool_calls:
            raise RequestError("The last message holds tool calls. Add a 'tool' message with the result of each.")
        if last.content and conversation.answer_schema is not None:
            raise RequestError("A schema binds the whole answer, so it cannot continue an assistant message. Drop one.")
        return tuple(earlier), last

    def _variables(
        self, template: ChatTemplate, conversation: Conversation, history: tuple[Message, ...]
    ) -> dict[str, Any]:
        tools = conversation.tools
        messages = [replace(message, role="system") if message.role == "developer" else message for message in history]
        if template.call_style is None:
            messages, tools = with_tools_as_text(messages, conversation.callable_tools and tools), ()
        if not template.caps["supports_system_role"]:
            messages = with_system_as_user(messages)
        variables = {"enable_thinking": self._settings.thinking is not False, **self._settings.variables}
        variables |= conversation.variables
        if conversation.thinking is not None:
            variables["enable_thinking"] = conversation.thinking
        if not isinstance(variables["enable_thinking"], bool):
            raise RequestError("Field 'chat_template_kwargs': enable_thinking must be true or false, without quotes.")
        return variables | template.variables(messages, tools)

    def _covered(self, variables: dict[str, Any], mark: str) -> dict[str, Any]:
        covered: dict[str, Any] = self._shield.cover(variables, mark)
        for message in covered["messages"]:
            if message["role"] not in _ROLES and f"<|{message['role']}|>" in self._vocabulary.special_spellings:
                message["role"] = mark + message["role"]  # some templates make a control token of any role
        return covered

    def _shape(self, conversation: Conversation, template: ChatTemplate, rendered: str) -> ReplyShape:
        tags, ending = self.thinking_tags, rendered[-100:].rstrip()
        names = tuple(tool.name for tool in conversation.callable_tools)
        return ReplyShape(
            thinking=None if tags is None or ending.endswith(tags.closing) else tags,
            thinking_open=tags is not None and ending.endswith(tags.opening),
            thoughts_in_content=(conversation.reasoning_format or self._settings.reasoning_format) == "none",
            calls=(template.call_style or CallStyle.HERMES) if names else None,
            tool_names=names,
        )

    def _prefill(self, begun: Message, shape: ReplyShape, mark: str) -> tuple[str, ReplyShape]:
        thoughts, content, tags = begun.reasoning, begun.content, shape.thinking
        if tags is None or not (thoughts or content):
            return self._shield.cover(content, mark), shape
        opening = "" if shape.thinking_open else tags.opening + tags.padding
        if content.lstrip().startswith(tags.opening):
            thoughts, closing, content = (
                content.lstrip().removeprefix(tags.opening).lstrip("\n").partition(tags.closing)
            )
        else:
            closing = tags.ending if content else ""
            if not thoughts and tags.closing not in self.template.source:
                opening = closing = ""
        text = opening + self._shield.cover(thoughts, mark) + closing + self._shield.cover(content, mark)
        if closing or content:
            return text, shape._replace(thinking=None, thinking_open=False)
        return text, shape._replace(thinking_open=True)

    def _without_bos(self, text: str) -> str:
        """The text as /completion wants it, which adds the BOS itself."""
        if not self._vocabulary.adds_bos:
            return text
        return text.removeprefix(self._vocabulary.piece(self._vocabulary.bos, special=True).decode(errors="replace"))

    def _with_one_bos(self, tokens: list[int]) -> tuple[int, ...]:
        bos = self._vocabulary.bos
        return (bos, *tokens) if self._vocabulary.adds_bos and tokens[:1] != [bos] else tuple(tokens)

    def _thinking_budget(self, conversation: Conversation, shape: ReplyShape) -> ThinkingBudget | None:
        tokens = conversation.thinking_tokens
        if tokens is None or tokens < 0:
            tokens = self._settings.thinking_tokens
        if shape.thinking is None or tokens < 0:
            return None
        opening, closing = self._encode(shape.thinking.opening), self._encode(shape.thinking.closing)
        return ThinkingBudget(tokens, opening, closing, shape.thinking_open)


def _check(conversation: Conversation) -> None:
    names = [tool.name for tool in conversation.tools]
    if not conversation.messages:
        raise RequestError("Field 'messages': it is empty. Send at least one message.")
    if conversation.tool_choice is ToolChoice.REQUIRED and not conversation.callable_tools:
        wanted = "a call" if conversation.chosen_tool is None else repr(conversation.chosen_tool)
        raise RequestError(
            f"Field 'tool_choice': it asks for {wanted}, but the tools are: {', '.join(names) or 'none'}."
        )
    for_parsing = ",".join(call.arguments for message in conversation.messages for call in message.tool_calls)
    count_values(for_parsing.encode(), "The arguments of all tool calls")
    if conversation.reasoning_format not in (None, *REASONING_FORMATS):
        raise RequestError(f"Field 'reasoning_format': it must be one of {', '.join(REASONING_FORMATS)}.")
