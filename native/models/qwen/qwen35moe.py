"""Qwen3.5 and 3.6 with experts."""

from functools import partial

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import ExpertsWithShared
from manyslot.native.layers.model import Model
from manyslot.native.models.qwen.qwen35 import hybrid, require_plain_rope


def describe(keys: Keys) -> Model:
    require_plain_rope(keys)
    return hybrid(keys, partial(ExpertsWithShared.read, keys), grouped=False)
