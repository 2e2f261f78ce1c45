"""The models that tests use, and what they feed to models."""

from pydoc_data.topics import topics
from random import Random

SMOLLM_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Compiling a format takes seconds, and other formats' tests cover the code that these share.
SLOW_QUANTS = ("Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "Q2_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_S", "IQ3_XXS", "F8_E4M3")
FAMILY_SHAPES = [f"tiny-{name}" for name in ("mixtral", "qwen2", "qwen3", "qwen3moe", "gemma3", "phi", "granite")]
RECURRENT_SHAPES = ["tiny-qwen35", "tiny-qwen35moe", "tiny-qwen3next"]
FAMILY_SHAPES += RECURRENT_SHAPES
FAMILY_SHAPES += ["tiny-gemma4", "tiny-gemma4moe", "tiny-gpt-oss"]
SNAPSHOT_SHAPES = [*RECURRENT_SHAPES, "tiny-gemma3", "tiny-gemma4", "tiny-gemma4moe", "tiny-gpt-oss"]


def english_text(names=("objects", "naming", "exceptions")):
    """Some pages of the language reference that comes with Python."""
    return " ".join(" ".join(topics[name] for name in names).split())


def random_tokens(count, vocabulary_size):
    return Random(count).choices(range(vocabulary_size), k=count)
