"""The memory budget: how many pages and recurrent states fit beside the weights and a pass's buffers."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from manyslot.native.errors import StartupError
from manyslot.native.kernels.attention.kv_layout import PageLayout
from manyslot.native.kernels.recurrent.states import state_bytes
from manyslot.native.layers.model import Model
from manyslot.native.layers.rope import table_bytes
from manyslot.native.runtime.attention_work import waiting_results_bytes
from manyslot.native.runtime.kv_pool import page_stride
from manyslot.native.settings import NativeSettings
from manyslot.slots.cache.page_pool import pages_for
from manyslot.slots.runner import PAGE_TOKENS

log = logging.getLogger(__name__)
PROCESS_BYTES = 400 << 20  # both processes, with their libraries and vocabularies
REQUEST_BYTES = 64 << 20  # the least that the server lets open requests hold
OVERHEAD_BYTES = PROCESS_BYTES + REQUEST_BYTES


class Budget(NamedTuple):
    pool_pages: int
    window_pages: int  # 0 if the model has no use for any, as with states
    states: int
    most_running: int | None


class DraftNeeds(NamedTuple):
    """What a model that drafts holds beside the served one."""

    model: Model
    settings: NativeSettings
    weight_bytes: int
    states: int = 0
    floats_per_page: int = 0  # beside its KV

    @property
    def kv_layouts(self) -> dict[int, PageLayout]:
        """Its window layers keep all their KV, so that it needs only the numbers of the served model's main pages."""
        return self.model.kv_layouts(self.settings) | self.model.window_layouts(self.settings)

    @property
    def page_bytes(self) -> int:
        return page_stride(self.kv_layouts.values()) + 4 * self.floats_per_page

    @property
    def state_bytes(self) -> int:
        return self.states * sum(state_bytes(each) + each.draft_bytes for each in self.model.state_layouts.values())


class TooLittleMemory(StartupError):
    pass


class Demand(NamedTuple):
    """How many window pages or recurrent states are of use."""

    item_bytes: int = 0
    least: int = 0  # for one request
    running: int = 0  # for every slot
    wanted: int = 0  # for the snapshots too


def weights_fit(weight_bytes: int, available_bytes: int) -> bool:
    return weight_bytes + OVERHEAD_BYTES < available_bytes


def pass_bytes(model: Model, settings: NativeSettings) -> int:
    """About what a pass's buffers hold: rows of floats for each token, and attention's waiting results."""
    widest = max(shape[-1] for part in model.parts for shape in part.tensors().values())
    buffers = {(type(part), part.buffer_floats(widest)) for part in model.parts}  # equal sizes share theirs
    floats = model.own_buffer_floats + 2 * widest + sum(floats for _, floats in buffers)
    layouts = {mixer.kv_layout(settings) for mixer in model.attention.values()}
    return 4 * floats * settings.most_pass_tokens + sum(map(waiting_results_bytes, layouts))


def plan_memory(
    model: Model, settings: NativeSettings, weight_bytes: int, available_bytes: int, draft: DraftNeeds | None = None
) -> Budget:
    """Sizes the KV pool first. Windows and states get up to two thirds of what it leaves, and at least one each."""
    context_tokens = min(settings.sequence_tokens or model.trained_context, model.trained_context)
    page_bytes, buffer_bytes = page_stride(model.kv_layouts(settings).values()), pass_bytes(model, settings)
    models = [model, draft.model] if draft else [model]
    ropes = [
        rope for each in models for rope in {(m.rope, size) for m in each.attention.values() for size in m.turned_sizes}
    ]
    if draft:
        weight_bytes, page_bytes = weight_bytes + draft.weight_bytes, page_bytes + draft.page_bytes
        buffer_bytes += pass_bytes(draft.model, draft.settings) + draft.state_bytes

    def demands(pages: int) -> tuple[Demand, Demand]:
        return _window_demand(model, settings, pages, context_tokens), _state_demand(model, settings, pages)

    def working_bytes(pages: int) -> int:
        rotations = sum(table_bytes(head_size, min(pages * PAGE_TOKENS, context_tokens)) for _, head_size in ropes)
        # A running request holds a page of its own.
        logits = min(pages, settings.slots) * 4 * sum(each.vocabulary for each in models)
        return buffer_bytes + rotations + logits + sum(each.least * each.item_bytes for each in demands(pages))

    def further_bytes(pages: int) -> int:
        return sum((each.wanted - each.least) * each.item_bytes for each in demands(pages))

    sizes = page_bytes, weight_bytes, available_bytes
    pages = pool_pages(settings.pool_tokens, settings.slots * context_tokens, *sizes, working_bytes, further_bytes)
    left_bytes = available_bytes - weight_bytes - OVERHEAD_BYTES - pages * page_bytes - working_bytes(pages)
    granted = Fraction(min(further_bytes(pages), 2 * left_bytes // 3), further_bytes(pages) or 1)
    windows, states = demands(pages)
    window_pages, state_count = (each.least + int(granted * (each.wanted - each.least)) for each in (windows, states))
    if window_pages:
        _log_windows(window_pages, windows, settings)
    _warn_without_snapshots(model, settings, windows, state_count)
    return Budget(pages, window_pages, state_count, _share_states(state_count, states) if state_count else None)


def _window_demand(model: Model, settings: NativeSettings, pool_pages: int, context_tokens: int) -> Demand:
    if not model.window_tokens:
        return Demand()
    page_bytes = page_stride(model.window_layouts(settings).values())
    one_window = min(pages_for(model.window_tokens) + 1, pages_for(context_tokens))
    running = settings.slots * one_window + pages_for(settings.most_pass_tokens)
    # Each has a twin in the KV pool, but for the dummy page.
    counts = (one_window, running, running + settings.snapshot_bytes // page_bytes)
    return Demand(page_bytes, *(1 + min(count, pool_pages) for count in counts))


def _state_demand(model: Model, settings: NativeSettings, pool_pages: int) -> Demand:
    if not (layouts := model.state_layouts.values()):
        return Demand()
    whole_bytes, draft_bytes = _state_bytes(model), sum(each.draft_bytes for each in layouts)
    # A running request has a page of its own, and so has a snapshot.
    running, snapshots = min(settings.slots, pool_pages), min(settings.snapshot_bytes // whole_bytes, pool_pages)
    return Demand(whole_bytes + draft_bytes, 1, running, running + snapshots)


def _state_bytes(model: Model) -> int:
    return sum(state_bytes(each) for each in model.state_layouts.values())


def _log_windows(pages: int, demand: Demand, settings: NativeSettings) -> None:
    size = f"{(pages - 1) * PAGE_TOKENS:,} tokens, up to {pages * demand.item_bytes >> 20:,} MiB as pages are used"
    if pages >= demand.running:
        log.info("Window pool, for running requests and snapshots: %s.", size)
    else:
        whole = (pages - 1) // (demand.least - 1)
        log.info("Window pool: %s. That is %d whole windows for %d slots; others wait.", size, whole, settings.slots)


def _warn_without_snapshots(model: Model, settings: NativeSettings, windows: Demand, states: int) -> None:
    """People give llama-server `--cache-ram 0` to save memory, and there an idle slot still continues its chat."""
    needed_bytes = _state_bytes(model) + max(windows.least - 2, 0) * windows.item_bytes
    if settings.snapshot_bytes < needed_bytes:
        cure = f"Each takes up to {-(-needed_bytes >> 20):,} MiB of --cache-ram, and --ctx-checkpoints must be above 0"
    elif states == 1:  # a window's snapshot is its own pages, but a state's is a copy
        cure = "A smaller -c leaves room for some"
    else:
        return
    log.warning("There is no room for snapshots, so A CHAT'S EVERY TURN COMPUTES ITS WHOLE PROMPT. %s.", cure)


def _share_states(count: int, demand: Demand) -> int:
    """Returns how many requests may run. If they took every state, each would compute its system prompt again."""
    running = min(demand.running, count - min(demand.wanted - demand.running, count // 4))
    log.info(
        "Recurrent states: %s for running requests and %s for snapshots, up to %s MiB as they are used.%s",
        *(f"{n:,}" for n in (running, count - running, count * demand.item_bytes >> 20)),
        " Further requests wait; a smaller -c leaves room for more." if running < demand.running else "",
    )
    return running


def pool_pages(
    asked_tokens: int,
    useful_tokens: int,
    page_bytes: int,
    weight_bytes: int,
    available_bytes: int,
    working_bytes: Callable[[int], int],
    further_bytes: Callable[[int], int] = lambda pages: 0,
) -> int:
    """`asked_tokens` if it fits. If that is 0, what is useful, within half of the most that would fit.

    `working_bytes` is all else that the runner needs with a pool of so many pages. `further_bytes` is what it could
    use beyond that, for which the default pool gives up as much as half of its size.
    """
    spare_bytes = available_bytes - weight_bytes - OVERHEAD_BYTES
    sizes = range(1, spare_bytes // page_bytes + 1)
    fitting = bisect_right(sizes, spare_bytes, key=lambda pages: pages * page_bytes + working_bytes(pages))
    server_bytes = OVERHEAD_BYTES + working_bytes(fitting)
    needs = f"The weights take {weight_bytes >> 20:,} MiB and the server {server_bytes >> 20:,} MiB"
    if fitting < 2:
        raise TooLittleMemory(
            f"{needs}, but only {available_bytes >> 20:,} MiB is available. Use a smaller file, or allow more memory."
        )
    given_up = min(further_bytes(fitting // 2) // page_bytes, fitting // 2)
    pages = pages_for(asked_tokens) or min(pages_for(useful_tokens), max((fitting - given_up) // 2, 1))
    if pages > fitting:
        raise TooLittleMemory(
            f"-c {asked_tokens} needs {pages * page_bytes >> 20:,} MiB. {needs}, of {available_bytes >> 20:,} MiB "
            f"available. The largest that fits is -c {fitting * PAGE_TOKENS}."
        )
    log.info(
        "Memory: %s MiB available; weights %s MiB; KV pool %s tokens, up to %s MiB as pages are used.",
        *(f"{n:,}" for n in (available_bytes >> 20, weight_bytes >> 20, pages * PAGE_TOKENS, pages * page_bytes >> 20)),
    )
    return pages
