"""DRY's sequence breakers: strings that end a repeat, wherever the tokens' edges fall."""

from manyslot.native.sampling.state import RequestState
from manyslot.native.tokeniser.vocabulary import Vocabulary

MAX_BREAKER_BYTES = 40  # as in llama.cpp, a longer one is cut


class Breakers:
    def __init__(self, breakers: tuple[str, ...], vocabulary: Vocabulary, state: RequestState) -> None:
        self._breakers = {breaker.encode(errors="replace")[:MAX_BREAKER_BYTES] for breaker in breakers if breaker}
        self._vocabulary, self._record = vocabulary, state.record
        self._tail = b""
        for index, token in enumerate(state.prompt_history.tolist()):
            if self._follow(token):
                state.prompt_history[index] = ~token

    def accept(self, token: int) -> None:
        self._record["proposed_breaker"] = self._follow(token)

    def _follow(self, token: int) -> bool:
        """Updates the distance to the last breaker, and says whether the token holds a whole one."""
        piece = self._vocabulary.piece(token, special=True)
        text = self._tail + piece
        ending = [
            breaker for breaker in self._breakers if breaker in text[max(len(self._tail) - len(breaker) + 1, 0) :]
        ]
        self._record["dry_reach"] = 0 if ending else self._record["dry_reach"] + 1
        self._tail = text[-MAX_BREAKER_BYTES:]
        return any(breaker in piece for breaker in ending)
