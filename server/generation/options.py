"""What a dialect asks for: a prompt's tokens, and the options of its answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from manyslot.server.chat.formats.base import ReplySyntax
from manyslot.slots.request import Pooling, Sampling, Scoring

RANDOM_SEED: Final = 2**32 - 1
ENTRY_BYTES: Final = 32  # a logit bias, as a reply repeats it


class Precedence(NamedTuple):
    """What a request says of its place among others."""

    user: str = ""  # a digest of its name
    priority: int = 0
    is_flex: bool = False


@dataclass(frozen=True)
class Options:
    """Everything about a request but its prompt. Dialects adjust it with `dataclasses.replace`."""

    sampling: Sampling = Sampling()  # noqa: RUF009 (frozen). Its own seed is overwritten from `seed`.
    seed: int | None = None  # None is random; completion j uses seed + j
    max_new_tokens: int | None = None
    completions: int = 1
    stop: tuple[str, ...] = ()
    keep_stop_string: bool = False  # as TGI does; nothing is then held back
    stop_tokens: frozenset[int] = frozenset()  # besides the vocabulary's end tokens
    ignore_eos: bool = False
    cache_prompt: bool = True
    cache_salt: str = ""
    slot: int | None = None
    precedence: Precedence = Precedence()  # noqa: RUF009 (a tuple)
    preserved_tokens: frozenset[int] = frozenset()  # control tokens to print
    newline_deadline_ms: float = -1
    least_indent: int = 0
    pooling: Pooling | None = None  # asks for an embedding instead of text
    scoring: Scoring | None = None  # also asks for the log-probabilities of the prompt's tokens
    score_listings: int = 1  # the reply has them in so many forms
    stream: bool = False
    ping_interval_s: float = -1
    return_tokens: bool = False
    return_progress: bool = False
    timings_per_token: bool = False
    verbose: bool = False  # an OpenAI reply also holds /completion's
    reply_syntax: ReplySyntax = ReplySyntax()  # noqa: RUF009 (frozen). Of a chat.
    draft_types: tuple[str, ...] = ()  # the server's choice, only reported

    @property
    def size_bytes(self) -> int:
        """Roughly, and only of what a client can make large."""
        sampling = self.sampling
        texts = [self.cache_salt, *self.stop, *sampling.dry_sequence_breakers]
        if sampling.constraint:
            texts += [sampling.constraint.text, *sampling.constraint.trigger_patterns]
        entries = len(sampling.logit_bias) + len(self.stop_tokens) + len(self.preserved_tokens)
        return sum(map(len, texts)) + ENTRY_BYTES * entries


class Prompt(NamedTuple):
    """It gets `options.completions` answers."""

    tokens: Sequence[int]
    options: Options
