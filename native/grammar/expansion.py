"""Bounds the work that one lexeme of a client's grammar gives llguidance, which checks its fuel only between steps.

A row of optional parts takes memory by its square, and a failed allocation ends the process. Terminals are pasted into
one another, so 20 short lines can make a row of a million.
"""

import re
from collections import Counter, defaultdict
from graphlib import CycleError, TopologicalSorter
from typing import Final

MAX_PARTS: Final = 4096
FOLDED_CLASS_PARTS: Final = 16  # to ignore case, each character of a class is looked up

# Whatever may be empty needs a repeat or a bracket. Inside a %json, those may be escaped.
_PART: Final = re.compile(r"(\[|\\[dswp])|([?*{(]|\\u00(?:3f|2a|7b|28))|\\.", re.IGNORECASE | re.DOTALL)
_IGNORES_CASE: Final = re.compile(r"\(\?[a-zA-Z]*i|/[a-z]*i[a-z]*$")
_LARK: Final = re.compile(
    r"""(?://|\#).*
    | (?:^|%lark\s*\{)[ \t]*[?!]?(?P<defined>[\w-]+)
    | (?P<name>[\w-]+)
    | "(?:[^"\\]|\\.)*"? | /(?:[^/\\]|\\.)*/?[a-z]* | [?*{(\[]""",
    re.VERBOSE | re.MULTILINE,
)


def regex_parts(pattern: str) -> int:
    """Counts repeats, groups and classes."""
    class_parts = FOLDED_CLASS_PARTS if _IGNORES_CASE.search(pattern) else 1
    return sum(class_parts if is_class else bool(other) for is_class, other in _PART.findall(pattern))


def lark_parts(text: str) -> int:
    """Returns the most in any one definition, with the terminals that it names."""
    parts: Counter[str] = Counter()
    terminals: defaultdict[str, list[str]] = defaultdict(list)
    defined = ""
    for found in _LARK.finditer(text):
        defined = found["defined"] or defined
        if (found["name"] or "").isupper():
            terminals[defined].append(found["name"])
        elif not found[0].startswith(("//", "#")):
            parts[defined] += regex_parts(found[0])
    try:
        for name in TopologicalSorter(terminals).static_order():
            parts[name] = min(parts[name] + sum(parts[inner] or 1 for inner in terminals.get(name, ())), MAX_PARTS + 1)
    except CycleError as error:
        raise ValueError(f"the terminal {error.args[1][0]} holds itself. Make it a rule, in lower case.") from None
    return max(parts.values(), default=0)
