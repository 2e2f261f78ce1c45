"""The memory budget: how many KV pages fit beside the weights and a pass's buffers."""

import logging
from bisect import bisect_right
from collections.abc import Callable

from manyslot.native.errors import StartupError
from manyslot.native.layers.model import Model
from manyslot.native.layers.rope import table_bytes
from manyslot.native.runtime.kv_pool import page_stride
from manyslot.native.runtime.pass_inputs import waiting_results_bytes
from manyslot.native.settings import NativeSettings
from manyslot.slots.cache.page_pool import pages_for
from manyslot.slots.runner import PAGE_TOKENS

log = logging.getLogger(__name__)
PROCESS_BYTES = 400 << 20  # both processes, with their libraries and vocabularies
REQUEST_BYTES = 64 << 20  # the least that the server lets open requests hold
OVERHEAD_BYTES = PROCESS_BYTES + REQUEST_BYTES


def weights_fit(weight_bytes: int, available_bytes: int) -> bool:
    return weight_bytes + OVERHEAD_BYTES < available_bytes


def pass_bytes(model: Model, settings: NativeSettings) -> int:
    """About what a pass's buffers hold: rows of floats for each token, and attention's waiting results."""
    widest = max(shape[-1] for part in model.sublayers for shape in part.tensors().values())
    buffers = {(type(part), part.buffer_floats(widest)) for part in model.sublayers}  # equal sizes share theirs
    floats = model.own_buffer_floats + widest + sum(floats for _, floats in buffers)
    layouts = {mixer.kv_layout(settings) for mixer in model.attention.values()}
    return 4 * floats * settings.most_pass_tokens + sum(map(waiting_results_bytes, layouts))


def pages_to_reserve(model: Model, settings: NativeSettings, weight_bytes: int, available_bytes: int) -> int:
    context_tokens = min(settings.sequence_tokens or model.trained_context, model.trained_context)
    page_bytes, buffer_bytes = page_stride(model.kv_layouts(settings).values()), pass_bytes(model, settings)
    ropes = {(mixer.rope, mixer.head_size) for mixer in model.attention.values()}

    def working_bytes(pages: int) -> int:
        rotations = sum(table_bytes(head_size, min(pages * PAGE_TOKENS, context_tokens)) for _, head_size in ropes)
        logits = min(pages, settings.slots) * 4 * model.vocabulary  # a running request holds a page of its own
        return buffer_bytes + rotations + logits

    useful_tokens = settings.slots * context_tokens
    return pool_pages(settings.pool_tokens, useful_tokens, page_bytes, weight_bytes, available_bytes, working_bytes)


def pool_pages(
    asked_tokens: int,
    useful_tokens: int,
    page_bytes: int,
    weight_bytes: int,
    available_bytes: int,
    working_bytes: Callable[[int], int],
) -> int:
    """`asked_tokens` if it fits. If that is 0, what is useful, within half of the most that would fit.

    `working_bytes` is all else that the runner may come to hold with a pool of so many pages.
    """
    spare_bytes = available_bytes - weight_bytes - OVERHEAD_BYTES
    sizes = range(1, spare_bytes // page_bytes + 1)
    fitting = bisect_right(sizes, spare_bytes, key=lambda pages: pages * page_bytes + working_bytes(pages))
    server_bytes = OVERHEAD_BYTES + working_bytes(fitting)
    needs = f"The weights take {weight_bytes >> 20:,} MiB and the server {server_bytes >> 20:,} MiB"
    if fitting < 2:
        raise StartupError(
            f"{needs}, but only {available_bytes >> 20:,} MiB is available. Use a smaller file, or allow more memory."
        )
    pages = pages_for(asked_tokens) or min(pages_for(useful_tokens), fitting // 2)
    if pages > fitting:
        raise StartupError(
            f"-c {asked_tokens} needs {pages * page_bytes >> 20:,} MiB. {needs}, of {available_bytes >> 20:,} MiB "
            f"available. The largest that fits is -c {fitting * PAGE_TOKENS}."
        )
    log.info(
        "Memory: %s MiB available; weights %s MiB; KV pool %s tokens, up to %s MiB as pages are used.",
        *(f"{n:,}" for n in (available_bytes >> 20, weight_bytes >> 20, pages * PAGE_TOKENS, pages * page_bytes >> 20)),
    )
    return pages
