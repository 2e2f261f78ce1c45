"""Follows grammars byte by byte, so that a test needs no model."""

import ctypes
import json

from manyslot.native.grammar.matcher import Matcher, TokenIndex, lark_definition
from manyslot.native.grammar.schema.to_grammar import answer_rules

END = 255
BYTES = TokenIndex([*(bytes([byte]) for byte in range(END)), b"\xffend"], [END], sliced=False)
# Punctuation is likelier, so that a random text comes to an end.
WEIGHTS = [
    40 if byte in b'"]},' else 8 if byte in b"0123456789-.\\abc[{" else 1 if byte < 128 else 0.1 for byte in range(END)
]


class Speller:
    def __init__(self, grammar):
        self.definition = lark_definition(grammar)
        self.matcher = Matcher(BYTES, self.definition)
        assert self.matcher.error() is None

    def allows(self, text):
        return self.matcher.allows_all([*text.encode(), END])

    def random_text(self, random, most_bytes=300):
        """None if it does not end in time. Asserts that there is always a way on."""
        matcher, text = Matcher(BYTES, self.definition), bytearray()
        mask = ctypes.create_string_buffer(BYTES.mask_bytes)
        while len(text) < most_bytes:
            matcher.write_mask(ctypes.addressof(mask))
            bits = int.from_bytes(mask.raw, "little")
            allowed = [byte for byte in range(END) if bits >> byte & 1]
            if matcher.is_accepting() and (not allowed or random.random() < 0.3):
                return text.decode()
            assert allowed and matcher.error() is None, (text, matcher.error())
            text += bytes(random.choices(allowed, [WEIGHTS[byte] for byte in allowed]))
            matcher.consume(text[-1])
        return None


def compiled(schema):
    """A speller, and the keywords that it does not enforce."""
    rules = answer_rules(json.dumps(schema))
    return Speller(rules.grammar()), rules.unenforced
