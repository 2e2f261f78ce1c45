"""The commands that the engine accepts, in token ids and plain values."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

# Penalties, DRY, top-n-sigma, top-k, typical, top-p, min-p, XTC, temperature.
DEFAULT_CHAIN = "edskypmxt"


class GrammarKind(StrEnum):
    GBNF = "gbnf"
    LARK = "lark"
    JSON_SCHEMA = "json_schema"
    REGEX = "regex"


@dataclass(frozen=True)
class Constraint:
    """A grammar that the output must follow. With triggers, it starts where the first of them matches."""

    kind: GrammarKind
    text: str
    trigger_patterns: tuple[str, ...] = ()
    trigger_tokens: tuple[int, ...] = ()
    starts_after: str = ""  # the tag that closes thoughts which the prompt has opened; they are free text
    begun: str = ""  # the start of the answer, which the prompt already holds
    unenforced: tuple[str, ...] = ()  # the keywords that were taken out of a schema to make it enforceable
    spelled_tokens: frozenset[int] = frozenset()  # control tokens that the grammar takes as their text


@dataclass(frozen=True)
class ThinkingBudget:
    """After `tokens` tokens between `opening` and `closing`, the tokens of `message` and `closing` are forced."""

    tokens: int
    opening: tuple[int, ...]
    closing: tuple[int, ...]
    already_open: bool = False
    message: tuple[int, ...] = ()
    call_opening: str = ""  # ends the thoughts for good, with no `closing`


@dataclass(frozen=True)
class Sampling:
    """These are llama.cpp's sampling options, under its names. `chain` holds one letter per stage, in order."""

    seed: int = 0
    chain: str = DEFAULT_CHAIN
    min_keep: int = 0
    min_tokens: int = 0  # no stop token is drawn before so many others
    logit_bias: tuple[tuple[int, float], ...] = ()  # minus infinity bans a token
    repeat_last_n: int = 64
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    top_n_sigma: float = -1.0
    top_k: int = 40
    typical_p: float = 1.0
    top_p: float = 0.95
    min_p: float = 0.05
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    temperature: float = 0.8
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    adaptive_target: float = -1.0
    adaptive_decay: float = 0.9
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    n_probs: int | None = None  # None reports nothing; 0 only the drawn token's own probability
    post_sampling_probs: bool = False
    constraint: Constraint | None = None
    thinking_budget: ThinkingBudget | None = None


class Pooling(StrEnum):
    NONE = "none"
    MEAN = "mean"
    CLS = "cls"
    LAST = "last"


class Scoring(NamedTuple):
    """Asks for the log-probabilities of the prompt's own tokens, and of the likeliest others at each position."""

    alternatives: int = 0
    first_position: int = 1  # at least 1: nothing predicts the first token


class Claim(NamedTuple):
    """Whose work a request is, and how urgent."""

    key: str = ""  # the API key's name or, on a server without keys, the peer's address
    user: str = ""  # within the key
    group: int | None = None  # is the same for all prompts and choices of one HTTP request
    priority: int = 0  # among the user's own requests; the lowest goes first
    is_flex: bool = False  # it runs only on spare capacity
    key_slots: int | None = None  # the most that the key may hold


@dataclass(frozen=True)
class Request:
    """One prompt and one answer. Several choices are several requests, which share the prompt's pages."""

    id: int
    tokens: Sequence[int]
    sampling: Sampling = Sampling()
    max_new_tokens: int | None = None  # 0 only fills the cache
    stop_tokens: frozenset[int] = frozenset()
    message_ends: frozenset[int] = frozenset()  # the tokens with which a chat template ends a message
    cache_prompt: bool = True
    cache_salt: str = ""
    owner: int = 0  # stands for the API key, within this run of the server
    slot: int | None = None
    report_progress: bool = False
    pooling: Pooling | None = None  # asks for an embedding instead of tokens
    scoring: Scoring | None = None
    claim: Claim = Claim()  # noqa: RUF009 (a tuple)

    @cached_property
    def cache_scope(self) -> bytes:
        """Requests share pages only within a scope. It is a digest because it outlives them, and a salt can be long."""
        return sha256(f"{self.owner}:{self.cache_salt}".encode(errors="surrogatepass")).digest()


class Cancel(NamedTuple):
    """Ends a request with `Finish.CANCELLED`, unless it has ended already."""

    request: int


class SlotAction(StrEnum):
    SAVE = "save"
    RESTORE = "restore"
    ERASE = "erase"


class SlotCommand(NamedTuple):
    """Waits for a busy slot. `request` is an id like any request's."""

    request: int
    action: SlotAction
    slot: int
    path: str = ""
    owner: int = 0
    claim: Claim = Claim()


Command = Request | Cancel | SlotCommand
