"""Qwen3-VL, text only, which is Qwen3.

M-RoPE gives a text token one position in all its sections, so every pair turns as usual. That is how the model was
trained. llama.cpp leaves two of the slowest pairs unturned.
"""

from manyslot.native.models.qwen.qwen3 import describe

__all__ = ["describe"]
