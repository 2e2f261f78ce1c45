"""Runs a draft model or an MTP head on the target's workers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from manyslot.native.drafts.gemma_assistant import GemmaAssistant
from manyslot.native.drafts.head import HeadForward, HeadPasses, MtpHead
from manyslot.native.drafts.loader import Draft
from manyslot.native.host.memory import lock
from manyslot.native.layers.forward import Forward
from manyslot.native.layers.passes import Passes
from manyslot.native.runner import NativeRunner
from manyslot.native.runtime.kv_pool import KvPool
from manyslot.native.runtime.pass_inputs import PassInputs
from manyslot.native.runtime.state_pool import StatePool
from manyslot.native.runtime.weights import Weights
from manyslot.slots.drafts.drafter import Drafter, Guess, Hidden
from manyslot.slots.drafts.heads import AssistantDrafter, HeadDrafter
from manyslot.slots.drafts.model import ModelDrafter
from manyslot.slots.runner import BatchPlan, Outputs

NEGLIGIBLE_LOGITS = 10  # below the largest


class NativeDraftRunner:
    """This is a `DraftRunner`. The target must have been made with the draft's needs, which its budget then counts."""

    def __init__(self, draft: Draft, target: NativeRunner) -> None:
        model, settings, states = draft.needs.model, draft.needs.settings, draft.needs.states
        library, workers, most_tokens = target.library, target.workers, settings.most_pass_tokens
        self.model, self._vocabulary = model, min(model.vocabulary, target.model.vocabulary)
        weights = Weights(draft.file, library, workers)  # not the target's, whose digest goes into slot files
        inputs = PassInputs(most_tokens, workers.count, model.vocabulary)
        self.states = StatePool(model.state_layouts, states, most_tokens, library, workers) if states else None
        layouts = draft.needs.kv_layouts
        pools = [KvPool(layouts, target.pool_pages, workers)] if layouts else target.pools
        if isinstance(model, MtpHead):
            graph = HeadForward(library, weights, inputs, pools, model, target.weights)
            self._passes: Passes = HeadPasses(graph, model, workers, self._vocabulary)
        else:
            whole = Forward(library, weights, inputs, pools, self.states, model.norm_epsilon)
            self._passes = Passes(whole, model.forward(whole), workers, self._vocabulary)
        if settings.lock_memory:
            lock(part for matrix in weights.matrices for part in matrix.parts)

    def drafter(self) -> Drafter:
        if isinstance(self.model, GemmaAssistant):
            return AssistantDrafter(self)
        return HeadDrafter(self) if isinstance(self.model, MtpHead) else ModelDrafter(self)

    def run(
        self, plan: BatchPlan, hidden: Hidden | None = None, positions: Sequence[int] = ()
    ) -> tuple[list[Guess], Hidden]:
        logits, next_hidden, _ = self.outputs(plan, hidden, positions)
        return list(map(likeliest, logits)), next_hidden

    def outputs(self, plan: BatchPlan, hidden: Hidden | None = None, positions: Sequence[int] = ()) -> Outputs:
        """Any token will do in place of one that only the target has."""
        size = self._vocabulary
        plan = [span._replace(tokens=[token if token < size else 0 for token in span.tokens]) for span in plan]
        if isinstance(self._passes, HeadPasses):
            assert hidden is not None
            self._passes.give(hidden, positions)
        return self._passes.run(plan)


def likeliest(logits: NDArray[np.float32]) -> Guess:
    token = int(logits.argmax())
    if not np.isfinite(top := logits[token]):
        return Guess(token, 0.0)
    return Guess(token, 1 / float(np.exp(logits[logits >= top - NEGLIGIBLE_LOGITS] - top).sum()))
