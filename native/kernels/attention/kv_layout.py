"""How one head's keys and values lie in a page: in subpages of 16 positions, keys across lanes, then values by row."""

from dataclasses import dataclass, replace

from manyslot.slots.runner import PAGE_TOKENS

SUBPAGE_TOKENS = 16
PAGE_SUBPAGES = PAGE_TOKENS // SUBPAGE_TOKENS


@dataclass(frozen=True)
class CacheType:
    """A head's vector is stored as f16, or as integer codes under one float32 scale."""

    code_bytes: int
    largest_key: int = 0
    largest_value: int = 0
    is_spread: bool = False  # by a Hadamard matrix, or one outlying dimension would leave the others few bits

    @property
    def is_integer(self) -> bool:
        return self.largest_key > 0

    def vector_bytes(self, head_size: int) -> int:
        return head_size * self.code_bytes + 4 * self.is_integer


CACHE_TYPES = {
    # A segment's sum of weights times values must fit 32 bits, so the values leave some of theirs to the weights.
    "i16": CacheType(2, largest_key=32767, largest_value=8191),
    "q8_0": CacheType(1, largest_key=127, largest_value=127, is_spread=True),
    "f16": CacheType(2),
}


@dataclass(frozen=True)
class KvLayout:
    head_size: int
    heads: int
    group: int  # query heads per KV head
    keys: CacheType
    values: CacheType
    # If not 0, the keys are a latent that serves as values too. In the values' place lies the rest of a key, so long.
    turned_size: int = 0

    @property
    def halves(self) -> tuple["KvLayout", "KvLayout"]:
        """A latent's subpage is the keys of the first, and then those of the second."""
        both = replace(self.keys, largest_key=self.keys.largest_value)
        return KvLayout(self.head_size, 1, 1, both, both), KvLayout(self.turned_size, 1, 1, self.keys, self.keys)

    @property
    def query_bytes(self) -> int:
        return 4 * (self.head_size + self.turned_size)

    @property
    def key_bytes(self) -> int:
        return self.keys.vector_bytes(self.head_size)

    @property
    def value_bytes(self) -> int:
        return self.values.vector_bytes(self.turned_size or self.head_size)

    @property
    def key_scales_at(self) -> int:
        return SUBPAGE_TOKENS * self.head_size * self.keys.code_bytes

    @property
    def values_at(self) -> int:
        return SUBPAGE_TOKENS * self.key_bytes

    @property
    def value_scales_at(self) -> int:
        return self.values_at + SUBPAGE_TOKENS * self.head_size * self.values.code_bytes

    @property
    def subpage_bytes(self) -> int:
        return SUBPAGE_TOKENS * (self.key_bytes + self.value_bytes)

    @property
    def head_bytes(self) -> int:
        return PAGE_SUBPAGES * self.subpage_bytes


@dataclass(frozen=True)
class PageArea:
    """Room in every page for what is no KV, and is shared, kept and saved with it all the same."""

    head_bytes: int
    heads: int = 1


PageLayout = KvLayout | PageArea
