"""Finds where a text can be tokenised in parts to the same tokens: at special tokens, which llama.cpp takes out first.

It takes time in the square of their number, 5 s for 30,000, and in some vocabularies every newline is one.
"""

import re
from collections.abc import Collection, Iterator
from itertools import groupby

SPECIAL_TOKENS_AT_ONCE = 512


class Stretches:
    def __init__(self, spellings: Collection[bytes], *, strips_blanks: bool) -> None:
        """`strips_blanks` says that some special token swallows the blanks beside it."""
        self._longest, self._strips_blanks = max(map(len, spellings), default=0), strips_blanks
        # In this order a spelling comes before its own prefixes. Grouped, few of thousands are tried at each byte.
        groups = groupby(sorted(filter(None, spellings), reverse=True), lambda spelling: spelling[:2])
        branches = (
            b"%s(?:%s)" % (re.escape(start), b"|".join(re.escape(spelling[2:]) for spelling in group))
            for start, group in groups
        )
        self._spelling = re.compile(b"|".join(branches) or b"(?!)")

    def of(self, text: bytes) -> Iterator[bytes]:
        """Neighbours both hold the special token between them, since it may strip blanks on either side."""
        start = count = 0
        for special in self._spelling.finditer(text):
            count += 1
            if count > SPECIAL_TOKENS_AT_ONCE and self._is_sure(text, special):
                yield text[start : special.end()]
                start, count = special.start(), 1
        yield text[start:]

    def _is_sure(self, text: bytes, special: re.Match[bytes]) -> bool:
        """Whether it becomes a token, in whatever order llama.cpp looks for the spellings."""
        if self._strips_blanks and special[0] != special[0].strip():
            return False
        start, end = special.span()
        others = filter(None, (self._spelling.match(text, at) for at in range(max(start - self._longest, 0), end)))
        return not any(other.start() < edge < other.end() for other in others for edge in (start, end))
