"""Qwen3-VL with experts, text only. As `qwen3vl` explains, that is Qwen3 with experts."""

from manyslot.native.models.qwen.qwen3moe import describe

__all__ = ["describe"]
