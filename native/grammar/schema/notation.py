"""How values are written: as JSON, or in what a chat format uses in its place for a tool's arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from manyslot.native.grammar.schema.builder import RuleBuilder
from manyslot.native.grammar.schema.characters import verbatim
from manyslot.native.grammar.schema.quoting import JSON_QUOTING, Quoting

BARE_KEY: Final = r"""/[^\s<>"'=:,(){}\[\]][^\n<>"=:,(){}\[\]]*/"""


@dataclass(frozen=True)
class Notation:
    """The defaults are JSON's. Texts are parts of Lark rules.

    A notation may hold for one level alone. The members of its objects and arrays are then written in `inner`.
    """

    quotings: tuple[Quoting, ...] = (JSON_QUOTING,)
    key_quotings: tuple[Quoting, ...] = (JSON_QUOTING,)
    has_bare_keys: bool = False
    has_python_words: bool = False  # True, False and None beside JSON's
    opening: str = "OPEN_OBJECT"
    before_key: str = ""
    colon: str = "COLON"
    before_repeated_key: str = ""  # if the key follows its value again, as in a closing tag
    after_value: str = ""
    comma: str = "COMMA"
    closing: str = "CLOSE_OBJECT"
    leads: Mapping[str, str] = field(default_factory=dict)  # what comes before a value, for each of JSON's types
    ending: str = ""  # what follows a value that is no string, as part of a terminal
    item_key: str = ""  # if set, an array is written as an object whose keys are all this one
    mark: str = ""  # a literal that ends a scalar, and precedes the members of anything else
    inner: "Notation | None" = None

    @property
    def has_json_keys(self) -> bool:
        return self.key_quotings == (JSON_QUOTING,) and not self.has_bare_keys

    def key(self, name: str) -> str:
        ways = [quoting.around(quoting.spelled(name)) for quoting in self.key_quotings]
        return _any_of(ways + [f"/{verbatim(name)}/"] * self.has_bare_keys)

    def any_key(self) -> str:
        return _any_of([quoting.any() for quoting in self.key_quotings] + [BARE_KEY] * self.has_bare_keys)

    def member(self, key: str, value: str) -> str:
        repeated = self.before_repeated_key and f"{self.before_repeated_key} {key}"
        return " ".join(filter(None, (self.before_key, key, self.colon, value, repeated, self.after_value)))

    @property
    def array_signs(self) -> tuple[str, str, str]:
        return (self.opening, self.comma, self.closing) if self.item_key else ("OPEN_ARRAY", "COMMA", "CLOSE_ARRAY")

    def word(self, value: bool | None) -> str:
        spelling = "null" if value is None else str(value).lower()
        return f"/{spelling}|{value}/" if self.has_python_words else f'"{spelling}"'

    def framed(self, builder: RuleBuilder, kind: str, rule: str | None) -> str | None:
        """Puts `mark`, or `leads` and `ending`, around the rule for a value of one type."""
        if rule is not None and self.mark and kind != "string":
            # The lexer prefers a lazy lexeme, such as a string that this mark would end, to any other.
            if kind in ("array", "object"):
                return builder.rule(f"{builder.lazy(self.mark)} {rule}")
            return (builder.rule if rule[0].islower() else builder.lazy)(f"{rule} {self.mark}")
        if rule is None or not self.leads:
            return rule
        if kind != "string":
            # As one lexeme, `null` can go on after its first letter, which a listed string may share.
            rule = (builder.rule if rule[0].islower() else builder.terminal)(f"BLANK? {rule} {self.ending}")
        return builder.rule(f"{self.leads[kind]} {rule}")


JSON: Final = Notation()


def _any_of(terminals: list[str]) -> str:
    return terminals[0] if len(terminals) == 1 else "(" + " | ".join(f"({one})" for one in terminals) + ")"
