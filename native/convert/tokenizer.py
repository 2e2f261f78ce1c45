"""Translates a checkpoint's tokenizer, byte-level BPE or SentencePiece, into GGUF metadata."""

import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final, NamedTuple

from gguf import GGUFWriter, SpecialVocab, TokenType

from manyslot.native.convert.checkpoint import OTHER_CONVERTER, read_json, read_text
from manyslot.native.errors import StartupError

TOKENIZER_FILES: Final = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
SPECIAL_VOCABULARY_FILES: Final = (
    *("tokenizer.json", "tokenizer_config.json", "config.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)

# GGUF names the way that text is split before merging, where tokenizer.json spells it out in steps.
CONTRACTIONS_AND_WORDS: Final = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
SYMBOLS_AND_SPACES: Final = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PRE_TOKENIZERS: Final[Mapping[tuple[str, ...], str]] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (CONTRACTIONS_AND_WORDS + r"|\p{N}{1,3}|" + SYMBOLS_AND_SPACES,): "llama-bpe",
    (CONTRACTIONS_AND_WORDS + r"|\p{N}|" + SYMBOLS_AND_SPACES,): "qwen2",
    (
        f"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ): "tekken",
}
SPACE_MARK: Final = "\u2581"


class Token(NamedTuple):
    text: str
    kind: TokenType = TokenType.NORMAL
    score: float = 0.0


def add_tokenizer(header: GGUFWriter, folder: Path, vocabulary_size: int) -> None:
    with malformed_tokenizer(folder):
        translate(header, folder, vocabulary_size)


@contextmanager
def malformed_tokenizer(folder: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise StartupError(
            f"The tokenizer files in {folder} are malformed ({error!r}). Download them again."
        ) from error


def translate(header: GGUFWriter, folder: Path, vocabulary_size: int) -> None:
    description, config, extras = (
        read_json(folder / name) if (folder / name).exists() else {}
        for name in ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")
    )
    model = description.get("model", {})
    steps = list(splitting_steps(description.get("pre_tokenizer")))
    # The oldest files, such as GPT-2's, name no type.
    byte_level = model.get("type", "BPE") == "BPE" and any(step["type"] == "ByteLevel" for step in steps)
    if byte_level:
        tokens = {index: Token(text) for text, index in model["vocab"].items()}
    elif (folder / "tokenizer.model").exists():
        tokens = sentencepiece_tokens(folder / "tokenizer.model")
    elif model.get("type") == "BPE" and model.get("byte_fallback"):
        tokens = tokens_scored_by_merges(model)
    else:
        raise StartupError(f"{folder} has no tokenizer.model, and no BPE tokenizer.json. {OTHER_CONVERTER}")

    added = {index: {"content": text} for text, index in extras.items()}
    added |= {int(index): entry for index, entry in config.get("added_tokens_decoder", {}).items()}
    added |= {entry["id"]: entry for entry in description.get("added_tokens", [])}
    tokens |= {index: added_token(entry) for index, entry in added.items()}
    listed = padded(tokens, added, vocabulary_size, folder)

    header.add_tokenizer_model("gpt2" if byte_level else "llama")
    header.add_tokenizer_pre(pre_tokenizer_name(steps, folder) if byte_level else "default")
    header.add_token_list([token.text for token in listed])
    header.add_token_types([token.kind for token in listed])
    if not byte_level:
        header.add_token_scores([token.score for token in listed])
    if isinstance(adds_space := config.get("add_prefix_space"), bool):
        header.add_add_space_prefix(adds_space)
    if isinstance(cleans_spaces := config.get("clean_up_tokenization_spaces"), bool):
        header.add_bool("tokenizer.ggml.clean_spaces", cleans_spaces)
    special = special_vocabulary(folder, byte_level, vocabulary_size)
    special.add_special_token.setdefault("bos", not byte_level)
    special.add_to_gguf(header, quiet=True)


def padded(tokens: Mapping[int, Token], added: Container[int], vocabulary_size: int, folder: Path) -> list[Token]:
    # Some checkpoints add a padding token that has no row in the embedding; only that much can be left out.
    if beyond := [index for index in tokens if index >= vocabulary_size and index not in added]:
        raise StartupError(
            f"The tokenizer in {folder} has {max(beyond) + 1:,} tokens, but the model has {vocabulary_size:,}. "
            "Take all the files from one checkpoint."
        )
    return [tokens.get(index) or Token(f"[PAD{index}]", TokenType.UNUSED) for index in range(vocabulary_size)]


def special_vocabulary(folder: Path, has_merges: bool, vocabulary_size: int) -> SpecialVocab:
    """gguf reads these files itself, as UTF-8 with no byte-order mark, so it is given copies in that form."""
    with TemporaryDirectory() as copies:
        for pattern in SPECIAL_VOCABULARY_FILES:
            for path in folder.glob(pattern):
                copy = Path(copies) / path.relative_to(folder)
                copy.parent.mkdir(exist_ok=True)
                copy.write_bytes(read_text(path).encode())
        return SpecialVocab(copies, load_merges=has_merges, n_vocab=vocabulary_size)


def splitting_steps(step: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step["pretokenizers"]:
            yield from splitting_steps(inner)
    elif step:
        yield step


def pre_tokenizer_name(steps: list[Mapping[str, Any]], folder: Path) -> str:
    splits = []
    for step in steps:
        if step["type"] == "Split":
            splits.append(step["pattern"].get("Regex", "Split"))
        elif step["type"] == "Digits" and not step.get("individual_digits"):
            splits.append("Digits in runs")
        elif step.get("use_regex", True):  # a ByteLevel step without its regex splits nothing
            splits.append(step["type"])
    if (name := PRE_TOKENIZERS.get(tuple(splits))) is None:
        raise StartupError(f"{folder / 'tokenizer.json'} splits text in an unknown way, {splits!r}. {OTHER_CONVERTER}")
    return name


def added_token(entry: Mapping[str, Any]) -> Token:
    text = entry["content"]
    # Many checkpoints forget to mark their <|markers|> as special.
    if entry.get("special") or re.fullmatch("<[|\uff5c].*[|\uff5c]>", text):
        return Token(text, TokenType.CONTROL, -1000.0)
    return Token(text.replace(SPACE_MARK, " "), TokenType.USER_DEFINED, -1000.0)


def sentencepiece_tokens(path: Path) -> dict[int, Token]:
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_proto=path.read_bytes())
    kinds = {
        TokenType.UNKNOWN: pieces.IsUnknown,
        TokenType.CONTROL: pieces.IsControl,
        TokenType.UNUSED: pieces.IsUnused,
        TokenType.BYTE: pieces.IsByte,
    }
    tokens = {}
    for index in range(pieces.vocab_size()):
        kind = next((kind for kind, applies in kinds.items() if applies(index)), TokenType.NORMAL)
        tokens[index] = Token(pieces.IdToPiece(index), kind, pieces.GetScore(index))
    return tokens


def tokens_scored_by_merges(model: Mapping[str, Any]) -> dict[int, Token]:
    """SentencePiece merges the pair with the best score first; tokenizer.json keeps only that order."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(model["merges"]):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    tokens = {}
    for text, index in model["vocab"].items():
        kind = TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else TokenType.NORMAL
        tokens[index] = Token(text, kind, -float(ranks.get(text, len(model["merges"]))))
    return tokens
