"""Qwen3-Next and Qwen3-Coder-Next. They differ from `qwen35moe` only in the order of their delta net's heads."""

from functools import partial

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import ExpertsWithShared
from manyslot.native.layers.model import Model
from manyslot.native.models.qwen.qwen35 import hybrid


def describe(keys: Keys) -> Model:
    return hybrid(keys, partial(ExpertsWithShared.read, keys), grouped=True)
