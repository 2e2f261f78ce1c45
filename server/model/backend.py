"""What computes for the engine.

The server names a back end as `module:function`. Only the engine's process imports it, and calls
`function(model_path, config)` for a `Backend`. So a benchmark or a test can serve over a runner of its own.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from manyslot.slots.runner import Runner, Sampler


class Backend(NamedTuple):
    runner: Runner
    sampler: Sampler
    vocabulary_size: int
    trained_tokens: int
    most_running: int | None = None
    engine: Mapping[str, Any] = {"name": "native"}  # for /props
    checks_drafts: bool = False  # whether a token's logits are the same however many tokens follow it
    pulse: Callable[[], bytes] = bytes  # changes while a step makes progress, since one may take minutes
