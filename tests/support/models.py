"""The models that tests use, and what they feed to models."""

from pydoc_data.topics import topics
from random import Random

SMOLLM_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Compiling a format takes seconds, and other formats' tests cover the code that these share.
SLOW_QUANTS = ("Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "Q2_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_S", "IQ3_XXS", "F8_E4M3")
FAMILY_SHAPES = [f"tiny-{name}" for name in ("mixtral", "qwen2", "qwen3", "qwen3moe", "gemma3", "phi", "granite")]
RECURRENT_SHAPES = ["tiny-qwen35", "tiny-qwen35moe", "tiny-qwen3next"]
RECURRENT_SHAPES += [f"tiny-{name}" for name in ("qwen4exp", "lfm2", "lfm2moe", "lfm3")]
RECURRENT_SHAPES += ["tiny-nemotron", "tiny-nemotronmoe", "tiny-granitehybrid"]
FAMILY_SHAPES += RECURRENT_SHAPES
FAMILY_SHAPES += [f"tiny-{name}" for name in ("gemma4", "gemma4moe", "gpt-oss", "muse")]
FAMILY_SHAPES += [f"tiny-{name}" for name in ("qwen3vl", "qwen3vlmoe", "mistral3", "deepseek2")]
WINDOW_SHAPES = [f"tiny-{name}" for name in ("gemma3", "gemma4", "gemma4moe", "gpt-oss", "muse", "lfm3")]
SNAPSHOT_SHAPES = list(dict.fromkeys([*RECURRENT_SHAPES, *WINDOW_SHAPES]))
# A test that has one of these as a parameter is slow: other shapes run the same layers, and digests guard their logits.
SLOW_SHAPES = [f"tiny-{name}" for name in ("qwen3vl", "qwen3vlmoe", "mistral3", "muse", "lfm2", "lfm2moe")]
SLOW_SHAPES += ["tiny-nemotron", "tiny-granitehybrid"]


def english_text(names=("objects", "naming", "exceptions")):
    """Some pages of the language reference that comes with Python."""
    return " ".join(" ".join(topics[name] for name in names).split())


def random_tokens(count, vocabulary_size):
    return Random(count).choices(range(vocabulary_size), k=count)
