"""Has a template write a reply, and checks that the server's parser and grammar take it."""

import json
import re

from manyslot.server.chat.conversation import Conversation, Message, Tool, ToolCall
from manyslot.server.chat.parser import whole_message
from manyslot.server.chat.sandbox import RenderLimits
from tests.native.grammar.spelling import Speller

TEXT = {"type": "string"}
CLOSED = {"additionalProperties": False}  # Command R+'s template fails on an object without it
EDIT = {"type": "object", "properties": {"old": TEXT, "line": {"type": "integer"}}, "required": ["old"]} | CLOSED
WRITE = Tool(
    "write_file",
    "Writes a file.",
    {
        "type": "object",
        "properties": {
            "path": TEXT | {"description": "Where."},
            "text": TEXT,
            "version": TEXT,
            "mode": TEXT | {"enum": ["new", "append"]},
            "count": {"type": "integer", "minimum": -5},
            "ratio": {"type": "number"},
            "force": {"type": "boolean"},
            "edits": {"type": "array", "items": EDIT},
            "options": {"type": "object", "properties": {"deep": {"type": "boolean"}, "label": TEXT}} | CLOSED,
        },
        "required": ["path", "text"],
    },
)
CLOCK = Tool("write", "Tells the time.", {"type": "object", "properties": {}})
TOOLS = (WRITE, CLOCK)
CODE = '  if (a < b && c["d"]) {\n\treturn \'雨\\n\', "é";\n}\n'
ARGUMENTS = {
    "text": CODE,
    "path": "a b/it's.txt",
    "version": "12",
    "mode": "append",
    "count": -3,
    "ratio": 0.5,
    "force": True,
    "edits": [{"line": 2, "old": "x, y: }"}, {"old": ""}],
    "options": {"deep": False, "label": "true"},
}
QUESTION = Message("user", "The question?")
THOUGHT, ANSWER = "Some thoughts.", "Here: a < b."


def calls_of(arguments):
    return (ToolCall("call00001", WRITE.name, json.dumps(arguments)), ToolCall("call00002", CLOCK.name, "{}"))


def read(syntax, pieces):
    parser = syntax.parser()
    message = whole_message([delta for piece in pieces for delta in parser.read(piece)] + parser.read("", last=True))
    return message.reasoning, message.content, [(call.name, call.parsed_arguments()) for call in message.tool_calls]


def written_reply(chat, reply, thinking, end_tokens, instructions="(?!)"):
    """Returns the prompt, and what the template adds to it for `reply`, up to an end token. None if it adds nothing.

    `instructions` matches what the template writes after the last message, whichever that is.
    """
    prompt = chat.prepare(Conversation((QUESTION,), TOOLS, thinking=thinking, parallel_calls=True))
    given = {"enable_thinking": thinking, "preserve_reasoning": True, "add_generation_prompt": False}
    whole = chat.template.render(chat.template.variables([QUESTION, reply], TOOLS, given), RenderLimits())
    header, whole = (re.sub(instructions, "", text.rpartition(QUESTION.content)[2]) for text in (prompt.text, whole))
    tags, thoughts = chat.thinking_tags, ""
    if prompt.syntax.thinking_open and tags.closing not in whole:  # the template leaves earlier thoughts out
        thoughts = THOUGHT + tags.closing
    if prompt.syntax.thinking_open and tags.opening not in whole:
        header = header.rpartition(tags.opening)[0]
    found = re.match(r"\s*".join(["", *map(re.escape, header.split())]) + r"\n*" * header[-1:].isspace(), whole)
    return prompt, found and thoughts + re.split("|".join(map(re.escape, end_tokens)), whole[found.end() :])[0]


def assert_taken(prompt, text, reply, *, cuts=True):
    """Whatever part of `reply` is in `text` comes back, wherever the text is cut, and the grammar allows it."""
    calls = [(call.name, call.parsed_arguments()) for call in reply.tool_calls if re.search(rf"\b{call.name}\b", text)]
    reasoning, content, found = whole = read(prompt.syntax, [text])
    expected = THOUGHT * (THOUGHT in text), ANSWER * (ANSWER in text), calls
    assert (reasoning.strip(), content.strip(), found) == expected, (text, whole)
    for pieces in [text, *([text[:cut], text[cut:]] for cut in range(len(text) * cuts))]:
        assert read(prompt.syntax, pieces) == whole, pieces
    assert Speller(prompt.constraint.text).allows(text), text
    return len(calls)
