"""MiniMax M3 writes arguments as nested XML elements that are named after their keys, with a mark before every tag."""

import json
from dataclasses import dataclass
from typing import ClassVar

from manyslot.native.grammar.schema.argument_types import ArgumentTypes, Types
from manyslot.native.grammar.schema.notation import Notation
from manyslot.native.grammar.schema.quoting import RawQuoting
from manyslot.server.chat.conversation import Tool
from manyslot.server.chat.formats.literals import Literals
from manyslot.server.chat.formats.parameters import UnquotedValue
from manyslot.server.chat.formats.phrases import Phrase
from manyslot.server.chat.grammar import literal
from manyslot.server.chat.parser import ReplyParser
from manyslot.server.chat.scanner import Reading


@dataclass
class _Container:
    brackets: str
    members: int = 0


@dataclass(frozen=True)
class Elements:
    """A member is `<KEY> TEXT mark </KEY> mark`, or `<KEY> mark MEMBERS </KEY> mark`. `closing` follows the last."""

    mark: str
    item: str  # the key of an array's members
    closing: str

    before_key: ClassVar[Phrase] = ("<",)

    @property
    def markers(self) -> tuple[str, ...]:
        return self.mark, self.closing

    def notation(self) -> Notation:
        def level(closing: str, inner: Notation | None, mark: str) -> Notation:
            return Notation(
                quotings=(RawQuoting("", self.mark),),
                key_quotings=(),
                has_bare_keys=True,
                opening="BLANK?",
                before_key='"<"',
                colon='">"',
                before_repeated_key='"</"',
                after_value=f'">" BLANK? {literal(self.mark)}',
                comma="BLANK?",
                closing=closing,
                item_key=self.item,
                mark=mark,
                inner=inner,
            )

        return level(f"BLANK? {literal(self.closing)}", level("BLANK?", None, literal(self.mark)), "")

    def parse(self, parser: ReplyParser, tool: Tool) -> Reading[bool]:
        """The object stays open if the text does not go on to `closing`: no client may run such a call."""
        types, sink = ArgumentTypes(tool.parameters), parser.add_arguments
        containers = [_Container("{}")]
        path: list[str | int] = []  # to the innermost container
        sink("{")
        while path or not (yield from parser.accept(self.closing)):
            container = containers[-1]
            if (sign := (yield from parser.accept("<", "</"))) == "<":
                key = yield from self._parse_key(parser)
                is_item = container.brackets == "[]"
                sink("," * bool(container.members) + ("" if is_item else json.dumps(key, ensure_ascii=False) + ":"))
                path.append(container.members if is_item else key)
                container.members += 1
                if brackets := (yield from self._parse_value(parser, types.of(*path))):
                    containers.append(_Container(brackets))
                    sink(brackets[0])
                    continue
                if not (yield from parser.accept("</")):
                    return False
            elif sign and path:
                sink(containers.pop().brackets[1])
            else:
                return False
            path.pop()
            yield from self._parse_key(parser)
            if not (yield from parser.accept(self.mark)):
                return False
        sink("}")
        return True

    def _parse_key(self, parser: ReplyParser) -> Reading[str]:
        pieces: list[str] = []
        parser.take(len((yield from parser.until((">",), pieces.append, trim=False))))
        return "".join(pieces)

    def _parse_value(self, parser: ReplyParser, types: Types) -> Reading[str]:
        """Reads up to the next tag. Returns the brackets of a value that has members, and passes on any other."""
        value = UnquotedValue(types - {"array", "object"}, Literals(), parser.add_arguments)
        is_empty = yield from parser.ahead(self.mark)
        if not parser.take(len((yield from parser.until((self.mark,), value.add, trim=False)))):
            return ""
        yield from parser.skip_blank()
        tag = yield from parser.ahead("<", "</", f"<{self.item}>")
        if is_empty and types & {"array", "object"} and not (tag == "</" and "string" in types):
            return "[]" if "array" in types and (tag != "<" or "object" not in types) else "{}"
        value.finish()
        return ""
