"""Turns prompts into the engine's requests. What can never be served is refused before any stream begins."""

import math
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.errors import CONTEXT_EXCEEDED, ApiError, field_error
from manyslot.server.generation.api_key import ApiKey, client_name
from manyslot.server.generation.choice import Choice, Generation, bytes_per_token
from manyslot.server.generation.detokeniser import Pieces
from manyslot.server.generation.memory import Account
from manyslot.server.generation.open_requests import OpenRequests
from manyslot.server.generation.options import RANDOM_SEED, Options, Prompt
from manyslot.server.generation.scores import PromptScores
from manyslot.server.model.facts import ModelFacts
from manyslot.server.threads import WorkQueue
from manyslot.slots.request import Claim, Constraint, Pooling, Request

FREE_N_PROBS: Final = 128
MAX_PROBABILITIES: Final = 1 << 18
MAX_COPIED_BYTES: Final = 32 << 20  # each result has its own copy of the options, in the engine and in the reply
MAX_SALT_CHARACTERS: Final = 1 << 16  # a slot keeps its last one
PROMPT_TOKEN_BYTES: Final = 16  # in both processes, and on the way between them
RESULT_BYTES: Final = 8192
EMBEDDING_VALUE_BYTES: Final = 24  # as a float and as text
SCORE_BYTES: Final = 512  # of a scored token or an alternative to it, while a reply is written and sent


@dataclass(frozen=True)
class Admission:
    open_requests: OpenRequests
    model: ModelFacts
    vocabulary: Vocabulary
    shown: Pieces
    spelled_out: Pieces
    grammar_threads: WorkQueue
    context_tokens: int
    slots: int

    async def submit(
        self, prompts: Sequence[Prompt], key: ApiKey, peer: str, account: Account, arrived_at: float
    ) -> Generation:
        """Admits all of the prompts, or none."""
        if (most := key.most_reply_tokens) is not None:
            prompts = [Prompt(tokens, _with_at_most(options, most)) for tokens, options in prompts]
        self._set_memory_aside(prompts, account)
        count = sum(options.completions for _, options in prompts)
        at_once = count if prompts[0].options.pooling is None else min(count, self.slots)
        user, priority, is_flex = prompts[0].options.precedence
        group = self.open_requests.new_id() if count > 1 else None
        claim = Claim(client_name(key, peer), user or peer, group, priority, is_flex, key.most_requests)
        enforced: dict[Constraint | None, Constraint] = {}
        for wanted in filter(None, {options.sampling.constraint for _, options in prompts}):
            self.open_requests.find_room(claim, at_once)
            enforced[wanted] = await self.grammar_threads.run(partial(enforceable, wanted, self.vocabulary))
        at_once = self.open_requests.make_room(claim, at_once)

        is_streamed = any(options.stream for _, options in prompts)
        generation = Generation(self.open_requests.cancel, account, arrived_at, is_streamed, key)
        for tokens, options in prompts:
            tokens = tokens if isinstance(tokens, array) else array("I", tokens)
            scores = options.scoring and PromptScores(tokens, options.scoring)
            for completion in range(options.completions):
                constraint = enforced.get(options.sampling.constraint)
                request = self._request(tokens, options, completion, constraint, key.owner, claim)
                generation.choices.append(Choice(generation, options, request, self.shown, self.spelled_out))
                generation.choices[-1].prompt_scores = scores
        generation.unsent.extend(generation.choices[at_once:])
        self.open_requests.admit(generation.choices[:at_once])
        return generation

    def _set_memory_aside(self, prompts: Sequence[Prompt], account: Account) -> None:
        held_bytes = copied_bytes = sure_bytes = score_bytes = probabilities = results = 0
        for index, (tokens, options) in enumerate(prompts):
            try:
                self._check(len(tokens), options)
            except ApiError as error:
                raise about_input(error, index, len(prompts)) from None
            results += options.completions
            copied_bytes += options.size_bytes * options.completions
            held_bytes += len(tokens) * PROMPT_TOKEN_BYTES + RESULT_BYTES * options.completions
            if options.pooling is not None:
                rows = len(tokens) if options.pooling is Pooling.NONE else 1
                held_bytes += rows * self.model.embedding_width * EMBEDDING_VALUE_BYTES
            if options.scoring:
                listings = options.score_listings * options.completions
                score_bytes += PromptScores(tokens, options.scoring).entries * listings * SCORE_BYTES
            limit = self.context_tokens if options.max_new_tokens is None else options.max_new_tokens
            most_tokens = min(limit, self.context_tokens - len(tokens)) * options.completions
            if (n_probs := options.sampling.n_probs or 0) > FREE_N_PROBS:
                probabilities += n_probs * most_tokens
            if options.ignore_eos and not options.stop:
                sure_bytes += most_tokens * bytes_per_token(options)
        if probabilities > MAX_PROBABILITIES:
            raise field_error(
                "n_probs",
                f"over {FREE_N_PROBS}, n_probs times n_predict may be at most {MAX_PROBABILITIES:,}, over all results.",
            )
        if results > 1 and copied_bytes > MAX_COPIED_BYTES:
            raise ApiError(
                400,
                f"Repeated for each of {results:,} results, the logit biases, grammar and other settings come to over "
                f"{MAX_COPIED_BYTES >> 20} MiB. Ask for fewer results at a time.",
            )
        account.hold(held_bytes + copied_bytes, "its prompts and results")
        if score_bytes:
            account.hold(score_bytes, "the log-probabilities of its prompts")
        account.check(sure_bytes, "its answers")

    def _check(self, prompt_tokens: int, options: Options) -> None:
        if self.model.is_encoder and options.pooling is None:
            raise ApiError(
                501,
                f"{self.model.name} is an encoder: it embeds or ranks texts, and cannot generate any. "
                "Use /v1/embeddings or /v1/rerank, or send this to a server with a generating model.",
            )
        if not prompt_tokens:
            raise ApiError(400, "The prompt has no tokens. Send some text.")
        if prompt_tokens + (not self.model.is_encoder) > self.context_tokens:
            cure = "" if self.context_tokens >= self.model.trained_tokens else ", or start the server with a larger -c"
            raise ApiError(
                400,
                f"The prompt ({prompt_tokens} tokens) exceeds the available context size ({self.context_tokens} "
                f"tokens for prompt and answer together). Shorten the prompt{cure}.",
                kind=CONTEXT_EXCEEDED,
                details={"n_prompt_tokens": prompt_tokens, "n_ctx": self.context_tokens},
            )
        if not 1 <= (count := options.completions) <= self.slots:
            raise field_error("n", f"this, or n_cmpl, must be from 1 to {self.slots} (-np), but is {count}.")
        if len(options.cache_salt) > MAX_SALT_CHARACTERS:
            raise field_error("cache_salt", f"may have at most {MAX_SALT_CHARACTERS:,} characters.")

    def _request(
        self,
        tokens: Sequence[int],
        options: Options,
        completion: int,
        constraint: Constraint | None,
        owner: int,
        claim: Claim,
    ) -> Request:
        end_tokens = self.vocabulary.end_tokens
        banned = {*self.vocabulary.suppressed_tokens, *(end_tokens if options.ignore_eos else ())}
        biases = options.sampling.logit_bias + tuple((token, -math.inf) for token in sorted(banned))
        seed = secrets.randbelow(RANDOM_SEED) if options.seed is None else options.seed + completion
        return Request(
            id=self.open_requests.new_id(),
            tokens=tokens,
            sampling=replace(options.sampling, seed=seed % 2**64, logit_bias=biases, constraint=constraint),
            max_new_tokens=options.max_new_tokens,
            stop_tokens=end_tokens | options.stop_tokens if options.stop_tokens else end_tokens,
            message_ends=self.vocabulary.message_ends,
            cache_prompt=options.cache_prompt,
            cache_salt=options.cache_salt,
            owner=owner,
            slot=None if options.slot is None else options.slot % self.slots,
            report_progress=True,  # /slots and /status show it
            pooling=options.pooling,
            scoring=None if completion else options.scoring,  # the other answers can then share its pages
            claim=claim,
        )


def _with_at_most(options: Options, most_tokens: int) -> Options:
    is_within = options.max_new_tokens is not None and options.max_new_tokens <= most_tokens
    return options if is_within else replace(options, max_new_tokens=most_tokens)


def enforceable(constraint: Constraint, vocabulary: Vocabulary) -> Constraint:
    """The constraint as the engine will enforce it. Raises `RequestError` if it is invalid."""
    from manyslot.native.grammar.constraints import check_constraint  # llguidance loads when first needed

    return check_constraint(constraint, vocabulary)


def about_input(error: ApiError, index: int, inputs: int) -> ApiError:
    """Names the one at fault among several."""
    prefix = f"Input {index}: " if inputs > 1 else ""
    return ApiError(error.status, prefix + error.message, kind=error.kind, details=error.details)
