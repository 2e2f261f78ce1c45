"""Tells a head from a whole model, and accepts either only if it suits the target."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from manyslot.native.budget import DraftNeeds
from manyslot.native.drafts import gemma_assistant, qwen_head
from manyslot.native.drafts.head import MtpHead
from manyslot.native.files.gguf_file import GgufFile, Strings
from manyslot.native.layers.forward import tensor_name
from manyslot.native.layers.model import Model
from manyslot.native.loader import read_model
from manyslot.native.runtime.weights import loaded_bytes, repacked_bytes
from manyslot.native.settings import NativeSettings

# As in llama.cpp. Sizes of one family pad their vocabularies differently, and tuning may rename the first tokens.
MOST_EXTRA_TOKENS, FIRST_COMPARED_TOKEN = 128, 5
MOST_STATES = 16  # drafts pay only for a few users at once, and each leaves a snapshot
CURE = "Give -md a model with the same tokeniser, such as a smaller one of the same family"


class Draft(NamedTuple):
    file: GgufFile
    needs: DraftNeeds

    @property
    def is_head(self) -> bool:
        return isinstance(self.needs.model, MtpHead)


def is_assistant(file: GgufFile) -> bool:
    return str(file.metadata.get("general.architecture")) == gemma_assistant.ARCHITECTURE


def has_head(file: GgufFile) -> bool:
    has_block = any(name.endswith(tensor_name(qwen_head.PROJECTION)) for name in file.tensors)
    is_qwen = str(file.metadata.get("general.architecture")) in qwen_head.ARCHITECTURES
    return is_assistant(file) or (is_qwen and has_block)


def is_head_alone(file: GgufFile) -> bool:
    return is_assistant(file) or (has_head(file) and tensor_name("attn_norm", 0) not in file.tensors)


def read_draft(file: GgufFile, target_file: GgufFile, settings: NativeSettings, *, prefers_head: bool = True) -> Draft:
    """`file` may be the target's own."""
    target = read_model(target_file, settings)
    own_settings = replace(settings, key_type=settings.draft_key_type, value_type=settings.draft_value_type)
    is_as_wide = str(file.metadata.get(file.own_key("embedding_length"))) == str(target.width)
    if not is_head_alone(file) and not (has_head(file) and prefers_head and is_as_wide):
        model = read_model(file, settings)
        check_token_count(file, model, target_file, target, MOST_EXTRA_TOKENS)
        check_spellings(file, target_file)
        states = min(2 * settings.slots, MOST_STATES) if model.state_layouts else 0
        return Draft(file, DraftNeeds(model, own_settings, loaded_bytes(file), states))
    family = gemma_assistant if is_assistant(file) else qwen_head
    head = read_model(file, settings, partial(family.describe, target=target))
    assert isinstance(head, MtpHead)
    if head.target_width != target.width:
        raise file.error(
            f"is the MTP head of a model {head.target_width:,} wide, and {target_file.path.name} is {target.width:,} "
            "wide. Give -md the one made for this model"
        )
    weight_bytes = 0  # the size of the target's file includes its own head's
    if file is not target_file:
        check_token_count(file, head, target_file, target, 0)  # a fine-tune may have renamed some
        weight_bytes = sum(repacked_bytes(file.tensors[name]) for name in head.tensor_shapes())
    if is_assistant(file):  # it has no KV of its own
        return Draft(file, DraftNeeds(head, settings, weight_bytes))
    return Draft(file, DraftNeeds(head, own_settings, weight_bytes, floats_per_page=target.width))


def check_token_count(file: GgufFile, model: Model, target_file: GgufFile, target: Model, most_extra: int) -> None:
    if abs(model.vocabulary - target.vocabulary) > most_extra:
        sizes = f"it has {model.vocabulary:,} tokens, and that has {target.vocabulary:,}"
        raise file.error(f"cannot draft for {target_file.path.name}: {sizes}. {CURE}")


def check_spellings(file: GgufFile, target_file: GgufFile) -> None:
    ours, theirs = (each.metadata.get("tokenizer.ggml.tokens") for each in (file, target_file))
    if isinstance(ours, Strings) and isinstance(theirs, Strings):
        for token, (own, other) in enumerate(zip(ours.encoded(), theirs.encoded(), strict=False)):
            if own != other and token >= FIRST_COMPARED_TOKEN:
                texts = f"its token {token} is {ours[token][:40]!r}, not {theirs[token][:40]!r}"
                raise file.error(f"cannot draft for {target_file.path.name}: {texts}. {CURE}")
