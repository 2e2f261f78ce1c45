"""How many prompt tokens one step may add to its generation."""

import math

from manyslot.slots.cost_model import CostModel, StepWork, depth_of

# Smaller chunks spend their time reading weights, so a slow model overruns the budget rather than waste the machine.
EFFICIENT_CHUNK_TOKENS = 64
SMALLEST_CHUNK_TOKENS = 32  # deep in a context, where attention is most of the work

_BUDGETS_WITH_NOBODY_GENERATING = 2
_PROMPTS_PER_SHARE = 4
_FEWEST_SHARES = 1.2  # an equal share, with room for a wrong estimate
_MOST_SHARES = 6  # with more, steps grow so long that first tokens come later again
_STRETCH_TO_FINISH = 1.2


class PromptBudget:
    def __init__(
        self, costs: CostModel, budget_ms: float, most_tokens: int, generation: StepWork, prompts: int
    ) -> None:
        self._tokens_left = most_tokens
        self._spent_seconds = 0.0
        self._spent_tokens = 0
        prices = costs.prices()
        # A prediction is trusted only a little way beyond what was measured.
        self._trusted_tokens = max(EFFICIENT_CHUNK_TOKENS, 4 * costs.most_prompt_tokens)
        self._prices = prices or StepWork(steps=0, prompt_tokens=1)
        generation_seconds = 0.0
        if generation.generated_tokens:
            generation_seconds = sum(price * amount for price, amount in zip(self._prices, generation, strict=True))
        else:
            budget_ms *= _BUDGETS_WITH_NOBODY_GENERATING
        # The longer the line of prompts, the more first tokens every pause for generation delays.
        self._fair_seconds = generation_seconds * min(max(prompts / _PROMPTS_PER_SHARE, _FEWEST_SHARES), _MOST_SHARES)
        self._seconds = max(budget_ms / 1000, self._fair_seconds, EFFICIENT_CHUNK_TOKENS * self._prices.prompt_tokens)

    def hurry(self) -> None:
        """From here on, prompts get only the time that they are owed against generation."""
        self._seconds = self._fair_seconds

    def take(self, first_position: int, wanted_tokens: int) -> int:
        """Spends what fits of a prompt's next `wanted_tokens`."""
        tokens = self._tokens_within(self._seconds - self._spent_seconds, first_position)
        if not self._spent_tokens:
            tokens = max(tokens, SMALLEST_CHUNK_TOKENS)
        tokens = min(tokens, self._trusted_tokens - self._spent_tokens)
        if wanted_tokens <= tokens * _STRETCH_TO_FINISH:  # a short tail would cost its request a whole step
            tokens = wanted_tokens
        tokens = max(0, min(tokens, self._tokens_left))
        self._tokens_left -= tokens
        self._spent_tokens += tokens
        self._spent_seconds += self._prices.prompt_tokens * tokens + self._prices.prompt_depth * depth_of(
            first_position, tokens
        )
        return tokens

    def _tokens_within(self, seconds: float, first_position: int) -> int:
        if seconds <= 0:
            return 0
        # Each token costs a little more than the one before, so this is the root of a quadratic.
        first = self._prices.prompt_tokens + self._prices.prompt_depth * first_position
        return math.ceil(2 * seconds / (first + math.sqrt(first * first + 2 * self._prices.prompt_depth * seconds)))
