"""Turns a conversation into the tokens of its prompt and the rules of its reply. Blocking: call it in a thread."""

import re
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Final

from manyslot.native.errors import StartupError
from manyslot.native.tokeniser.vocabulary import Vocabulary, utf8
from manyslot.server.chat.conversation import Conversation, Message, ToolChoice
from manyslot.server.chat.escaping import Escaper
from manyslot.server.chat.formats import THINKING_TAGS
from manyslot.server.chat.formats.base import CONTENT_ONLY, ChatFormat, ReplySyntax, ThinkingTags
from manyslot.server.chat.formats.hermes import HERMES
from manyslot.server.chat.history import DroppedMessage, HistoryRenderer
from manyslot.server.chat.rewrites import joined
from manyslot.server.chat.template import ChatTemplate
from manyslot.server.chat.template_source import CHATML, template_sources
from manyslot.server.flags.config import REASONING_FORMATS, Config
from manyslot.server.json_size import count_values
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint, ThinkingBudget

MAX_BUDGET_MESSAGE_CHARACTERS: Final = 4096
_SIGN_OF_THOUGHTS: Final = re.compile("reasoning_content|reasoning_effort")


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    tokens: "array[int]"  # four bytes each, since a queued prompt is held for long
    syntax: ReplySyntax
    constraint: Constraint | None
    thinking_budget: ThinkingBudget | None
    shown_tokens: frozenset[int]  # control tokens that the reply's parser must see


class Chat:
    def __init__(self, vocabulary: Vocabulary, metadata: Mapping[str, Any], config: Config) -> None:
        self._vocabulary, self._config = vocabulary, config
        self._given_template = config.chat_template or config.chat_template_from_file
        self.guesses: list[str] = []  # about the model, each a sentence: logged at start, and shown in /props
        ends = self._spelling(vocabulary.bos), self._spelling(vocabulary.eos)
        default, tool_use = template_sources(self._given_template, metadata)
        self.template = ChatTemplate(default or CHATML, *ends)
        self._tool_template = ChatTemplate(tool_use, *ends) if tool_use else self.template
        self._escaper = Escaper(vocabulary, self.template.source + self._tool_template.source)
        self.thinking_tags = self._find_thinking_tags()
        self._thought_spacing = self.template.thought_spacing(self.thinking_tags) if self.thinking_tags else ("", "")
        self._markers = {
            template: self._controls_in(ReplySyntax(self.thinking_tags, format=template.format).markers)
            for template in (self.template, self._tool_template)
        }
        if default is None:
            self.guesses.append(
                "The model has no chat template, so ChatML is assumed, and chats may be answered badly. "
                "Give its own with --chat-template or --chat-template-file."
            )
        if self._tool_template.format is CONTENT_ONLY:
            self.guesses.append(
                "The chat template writes tool calls in no format that this server reads, so a request with tools "
                "teaches the model the Hermes format. Calls may be worse than in the model's own."
            )
        if self.thinking_tags is None and _SIGN_OF_THOUGHTS.search(self.template.source):
            self.guesses.append(
                "The chat template marks thoughts in no way that this server reads, so they stay in a reply's content."
            )
        self._try_a_question()

    def prepare(self, conversation: Conversation) -> ChatPrompt:
        _check(conversation)
        template = self._tool_template if conversation.tools else self.template
        messages, begun = self._split_prefill(conversation)
        variables = self._variables(conversation)
        variables["add_generation_prompt"] = conversation.add_generation_prompt or begun is not None
        renderer = HistoryRenderer(template, self._escaper, variables, begun)
        try:
            rendered, mark, chat_format = renderer.render(messages, conversation)
        except RecursionError:
            raise RequestError("A tool, a call or a variable is nested too deeply for the chat template.") from None
        if variables["add_generation_prompt"] and messages and messages[-1].role == "tool":
            rendered += template.missing_header(rendered)
        syntax = self._syntax(conversation, chat_format, rendered)
        if syntax.thinking and syntax.thinking_open and not variables["enable_thinking"]:
            rendered += syntax.thinking.ending  # some templates open the thoughts whatever they are told
            syntax = syntax._replace(thinking=None, thinking_open=False)
        answer = ""
        if begun is not None:
            prefill, answer, syntax = self._prefill(begun, syntax, mark)
            rendered += prefill
        if conversation.parallel_calls is None:
            conversation = replace(conversation, parallel_calls=template.caps["supports_parallel_tool_calls"])
        # The same for every grammar of a template, since each set of them needs an index of the vocabulary.
        controls = self._markers[template] | self._controls_in(chat_format.markers if chat_format is HERMES else ())
        constraint = syntax.constraint(conversation, controls)
        shown = frozenset(token for spelling, token in controls.items() if any(spelling in m for m in syntax.markers))
        if constraint and conversation.answer_schema is not None:
            constraint = replace(constraint, begun=answer.lstrip())
        added_bos = self._spelling(self._vocabulary.bos) if self._vocabulary.adds_bos else ""
        unparsed = syntax._replace(format=CONTENT_ONLY, thoughts_in_content=True)
        text = utf8(rendered.replace(mark, "")).decode()  # a call's arguments may spell half of a surrogate pair
        return ChatPrompt(
            text=text.removeprefix(added_bos),  # as /completion wants it, which adds the BOS
            tokens=self._with_one_bos(self._escaper.encode(rendered, mark)),
            syntax=unparsed if self._config.skips_chat_parsing else syntax,
            constraint=constraint,
            thinking_budget=self._thinking_budget(conversation, syntax),
            shown_tokens=shown | constraint.spelled_tokens if constraint else shown,
        )

    def _try_a_question(self) -> None:
        try:
            self.prepare(Conversation((Message("user", "Hello"),)))
        except RequestError as error:
            # The model's own template must not cost it /completion, and a request's variables may mend a refusal.
            if self._given_template and isinstance(error, DroppedMessage):
                raise StartupError(str(error)) from None
            self.guesses.append(f"Chats may fail, since a plain question does. {error}")

    def _find_thinking_tags(self) -> ThinkingTags | None:
        """The vocabulary comes last, since it may hold tags that this model was never trained on."""
        in_vocabulary = (tags for tags in THINKING_TAGS if len(self._encode(tags.closing)) == 1)
        return self.template.thinking_tags or next(in_vocabulary, None)

    def _controls_in(self, markers: tuple[str, ...]) -> dict[str, int]:
        """Returns the control tokens in these markers, but for those that end a reply."""
        controls, ends = self._vocabulary.special_spellings, self._vocabulary.end_tokens
        found = (spelling for marker in markers for spelling in self._escaper.spellings_in(marker))
        return {spelling: controls[spelling] for spelling in found if controls[spelling] not in ends}

    def _spelling(self, token: int) -> str:
        return self._vocabulary.piece(token, special=True).decode(errors="replace") if token >= 0 else ""

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._vocabulary.encode(text, add_special=False, parse_special=True))

    def _split_prefill(self, conversation: Conversation) -> tuple[tuple[Message, ...], Message | None]:
        """A last assistant message is not history, but the beginning of the reply."""
        messages, last = conversation.messages, conversation.messages[-1]
        wanted = self._config.prefill_assistant if conversation.continue_last is None else conversation.continue_last
        if conversation.continue_last and last.tool_calls:
            raise RequestError("The last message holds tool calls. Add a 'tool' message with the result of each.")
        ending = list(takewhile(lambda turn: turn.role == "assistant" and not turn.tool_calls, reversed(messages)))
        if not wanted or not ending:
            return messages, None
        return messages[: -len(ending)], joined(ending[::-1])

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        config = self._config
        # Thoughts that cannot be told from the answer are not asked for, as in llama-server.
        thinks = config.reasoning == "on" or (config.reasoning != "off" and self.thinking_tags is not None)
        variables: dict[str, Any] = {"enable_thinking": thinks, "preserve_reasoning": True}
        if config.reasoning_effort != "default":
            variables["reasoning_effort"] = config.reasoning_effort
        variables |= {**(config.chat_template_kwargs or {}), **conversation.variables}
        if conversation.thinking is not None:
            variables["enable_thinking"] = conversation.thinking
        if not isinstance(variables["enable_thinking"], bool):
            raise RequestError("Field 'chat_template_kwargs': enable_thinking must be true or false, without quotes.")
        return variables

    def _syntax(self, conversation: Conversation, chat_format: ChatFormat, rendered: str) -> ReplySyntax:
        tags, ending = self.thinking_tags, rendered[-100:].rstrip()
        tools, heading = conversation.callable_tools, chat_format.heading.strip()
        text_open = bool(heading) and ending.endswith(heading)
        # Where text has a heading, the closing tag may be that of any message.
        is_closed = tags is None or (text_open if heading else ending.endswith(tags.closing))
        return ReplySyntax(
            thinking=None if is_closed else tags,
            thinking_open=tags is not None and ending.endswith(tags.opening),
            thoughts_in_content=(conversation.reasoning_format or self._config.reasoning_format) == "none",
            format=chat_format if tools else chat_format.without_tools(),
            tools=tools,
            text_open=text_open,
        )

    def _prefill(self, begun: Message, syntax: ReplySyntax, mark: str) -> tuple[str, str, ReplySyntax]:
        """Returns the text that ends the prompt, the part of the answer in it, and what may follow."""
        thoughts, content, tags = begun.reasoning, begun.content, syntax.thinking
        heading = syntax.format.heading if content and not syntax.text_open else ""
        syntax = syntax._replace(text_open=syntax.text_open or bool(content))
        if tags is None or not (thoughts or content):
            return heading + self._escaper.escape(content, mark), content, syntax
        spaced_opening, spaced_ending = self._thought_spacing
        opening = "" if syntax.thinking_open else spaced_opening
        if content.lstrip().startswith(tags.opening):
            thoughts, closing, content = (
                content.lstrip().removeprefix(tags.opening).lstrip("\n").partition(tags.closing)
            )
        else:
            closing = spaced_ending if content else ""
            if not (thoughts or syntax.thinking_open) and (heading or tags.closing not in self.template.source):
                opening = closing = ""
        text = opening + self._escaper.escape(thoughts, mark) + closing
        text += heading + self._escaper.escape(content, mark) if content else ""
        syntax = syntax._replace(text_open=bool(content))
        if closing or content:
            return text, content, syntax._replace(thinking=None, thinking_open=False)
        return text, "", syntax._replace(thinking_open=True)

    def _with_one_bos(self, tokens: list[int]) -> "array[int]":
        bos = self._vocabulary.bos
        return array("I", [bos, *tokens] if self._vocabulary.adds_bos and tokens[:1] != [bos] else tokens)

    def _thinking_budget(self, conversation: Conversation, syntax: ReplySyntax) -> ThinkingBudget | None:
        tokens = conversation.thinking_tokens
        if tokens is None or tokens < 0:
            tokens = self._config.reasoning_budget
        if syntax.thinking is None or tokens < 0:
            return None
        opening, closing = self._encode(syntax.thinking.opening), self._encode(syntax.thinking.closing)
        given = conversation.budget_message
        text = self._config.reasoning_budget_message if given is None else given
        message = tuple(self._vocabulary.encode(text, add_special=False, parse_special=False)) if text else ()
        return ThinkingBudget(tokens, opening, closing, syntax.thinking_open, message, syntax.call_in_thoughts)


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
    if len(conversation.budget_message or "") > MAX_BUDGET_MESSAGE_CHARACTERS:
        raise RequestError(
            f"Field 'reasoning_budget_message': it may hold at most {MAX_BUDGET_MESSAGE_CHARACTERS:,} characters."
        )
    if conversation.reasoning_format not in (None, *REASONING_FORMATS):
        raise RequestError(f"Field 'reasoning_format': it must be one of {', '.join(REASONING_FORMATS)}.")
