"""Log-probabilities in the two forms that can cover a prompt: OpenAI's arrays, and vLLM's `prompt_logprobs`."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from manyslot.server.api.llamacpp.reply import probabilities_json
from manyslot.server.api.service import Service
from manyslot.server.generation.detokeniser import Pieces
from manyslot.server.generation.options import Options
from manyslot.server.generation.scores import PromptScores, ScoredToken
from manyslot.server.http.fields import FLOAT32_MAX, Fields
from manyslot.server.http.responses import Json, json_list
from manyslot.slots.events import Token
from manyslot.slots.request import Scoring


def read_prompt_logprobs(body: Fields, vocabulary_size: int) -> int | None:
    """How many alternatives to list. As in vLLM, -1 is all of them, and true is 1."""
    if isinstance(switch := body.raw("prompt_logprobs"), bool):
        return switch or None
    count = body.integer("prompt_logprobs", None, -1)
    return vocabulary_size if count == -1 else count and min(count, vocabulary_size)


def with_scoring(options: Options, *alternatives: int | None) -> Options:
    """Each count that is not None is one form in which the reply lists the prompt's scores."""
    if not (counts := [int(count) for count in alternatives if count is not None]):
        return options
    return replace(options, scoring=Scoring(max(counts)), score_listings=len(counts))


def prompt_logprobs(service: Service, scores: PromptScores | None, alternatives: int | None) -> Json:
    """The key for a reply, if it was asked for. Clients take each position's first entry for the prompt's own."""

    def position(scored: ScoredToken) -> Json | None:
        if not scored.probabilities:
            return None
        own = scored.token, scored.probabilities.drawn, scored.rank
        others = ((*candidate, rank) for rank, candidate in enumerate(scored.probabilities.top, 1))
        return {
            str(token): {"logprob": _finite(logprob), "rank": rank, "decoded_token": _name(service.spelled_out, token)}
            for token, logprob, rank in (own, *others)
        }

    if scores is None or alternatives is None:
        return {}
    return {"prompt_logprobs": json_list(map(position, scores.tokens(alternatives)), at_a_time=16)}


class TextLogprobs:
    """Writes the `logprobs` of one text completion, whole or piece by piece."""

    def __init__(self, service: Service, options: Options, echo: str) -> None:
        self._service, self._options, self._echo = service, options, echo
        self._offsets = _Offsets(len(echo))

    def write(self, drawn: Sequence[Token], echoed: PromptScores | None = None) -> Json | None:
        """llama-server's `content`, with OpenAI's arrays beside it."""
        service, sampling = self._service, self._options.sampling
        if (alternatives := sampling.n_probs) is None or not (drawn or echoed):
            return None

        def tokens() -> Iterator[Token | ScoredToken]:
            return chain(echoed.tokens(alternatives) if echoed else (), drawn)

        content = {"content": probabilities_json(tokens(), service.shown, sampling.post_sampling_probs)}
        if sampling.post_sampling_probs:
            return content
        offsets = self._prompt_offsets(echoed) if echoed else ()
        return content | {
            "tokens": json_list(_name(service.spelled_out, each.token) for each in tokens()),
            "token_logprobs": json_list(each.probabilities and _finite(each.probabilities.drawn) for each in tokens()),
            "top_logprobs": json_list(map(self._top, tokens()), at_a_time=16),
            "text_offset": json_list(chain(offsets, self._offsets.of(drawn, self._piece))),
        }

    def _top(self, each: Token | ScoredToken) -> dict[str, float] | None:
        """Includes the token itself. Of two tokens with one spelling, the likelier is listed."""
        if not each.probabilities:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*each.probabilities.top, (each.token, each.probabilities.drawn)):
            top.setdefault(_name(self._service.spelled_out, token), _finite(logprob))
        return top

    def _piece(self, token: int) -> bytes:
        return (self._service.spelled_out if token in self._options.preserved_tokens else self._service.shown)[token]

    def _prompt_offsets(self, scores: PromptScores) -> Iterator[int]:
        """The echo is the text as it was sent, without the BOS or the space that the tokeniser may put first."""
        pieces, echo = self._service.spelled_out, self._echo
        spelled = pieces.text(each.token for each in scores.tokens(0))
        added = at if (at := spelled.rfind(echo)) >= 0 else len(spelled) - len(echo)
        return (min(max(offset, 0), len(echo)) for offset in _Offsets(-added).of(scores.tokens(0), pieces.__getitem__))


class _Offsets:
    """Counts characters. A token that begins inside one has that character's offset."""

    def __init__(self, first: int) -> None:
        self._next, self._decoder = first, codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, tokens: Iterable[Token | ScoredToken], piece: Callable[[int], bytes]) -> Iterator[int]:
        for each in tokens:
            yield self._next
            self._next += len(self._decoder.decode(piece(each.token)))


def _name(pieces: Pieces, token: int) -> str:
    """Names are keys, so a part of a character is spelled in bytes, as OpenAI does."""
    try:
        return pieces[token].decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in pieces[token])


def _finite(logprob: float) -> float:
    return max(logprob, -FLOAT32_MAX)
