"""A model in which one token's embedding is NaN and another's infinite fails only the requests that hold them."""

import gguf
import numpy as np
import pytest

from manyslot.bench.random_model import write_random_model
from manyslot.slots.runner import PAGE_TOKENS
from tests.faults.answers import GREEDY, answer, at_once, cold_answer, native_server, words
from tests.server.talk import stream, streaming, wait_until_idle

POOL_TOKENS = 512
NAN, INFINITE = 1, 2
HEALTHY = {"logit_bias": [[NAN, False], [INFINITE, False]]}
poisons = pytest.mark.parametrize("poison", [NAN, INFINITE], ids=["nan", "infinite"])


@pytest.fixture(scope="module", params=["auto", "f16", "q8_0"])
def server(request, tmp_path_factory):
    model = write_random_model(tmp_path_factory.mktemp("poisoned") / "model.gguf", "tiny", "Q8_0")
    (embeddings,) = [tensor for tensor in gguf.GGUFReader(model, "r+").tensors if tensor.name == "token_embd.weight"]
    first_scales = embeddings.data.view(np.float16)[:, 0]
    first_scales[[NAN, INFINITE]] = np.nan, np.inf
    flags = ("-c", POOL_TOKENS, "-np", 4, "-t", 1, "-ctk", request.param, "-ctv", request.param)
    with native_server(model, *flags) as running:
        yield running


def assert_fails(server, prompt):
    reply = server.http.post("/completion", json={"prompt": prompt, "n_predict": 4})
    assert reply.status_code == 500 and "not finite" in reply.json()["error"]["message"], reply.text


@poisons
def test_a_poisoned_prompt_gets_an_error_and_a_stream_beside_it_goes_on(server, poison):
    prompt = words("beside", 40)
    alone = cold_answer(server, prompt, 250, **HEALTHY)
    with streaming(server, prompt, n_predict=250, **GREEDY, **HEALTHY) as events:
        at_once(lambda place: assert_fails(server, [*prompt[:place], poison, *prompt[place:]]), [0, 35, 40])
        *pieces, _ = events
    assert [entry for piece in pieces for entry in piece["completion_probabilities"]] == alone


@poisons
def test_a_stream_that_draws_the_poison_ends_with_an_error_and_no_filler(server, poison):
    *pieces, last = stream(server, words("draws", 10), n_predict=8, logit_bias=[[poison, 1000]])
    assert [piece["tokens"] for piece in pieces] == [[poison]]
    assert "not finite" in last["error"]["message"]
    wait_until_idle(server)


@poisons
def test_poisoned_pages_leave_no_trace_in_prompts_that_end_in_mid_page(server, poison):
    prompts = [words(length, length) for length in (1, 7, PAGE_TOKENS - 1, PAGE_TOKENS + 1, 2 * PAGE_TOKENS + 17)]
    alone = [cold_answer(server, prompt, 6, **HEALTHY) for prompt in prompts]
    for _ in ("computed", "cached"):
        assert_fails(server, [poison, *words("every page", POOL_TOKENS - 2)])
    assert at_once(lambda prompt: answer(server, prompt, 6, **HEALTHY), prompts) == alone


@poisons
def test_poison_reaches_no_cached_page_before_it(server, poison):
    prefix = words(f"before {poison}", 2 * PAGE_TOKENS + 5)
    alone = cold_answer(server, prefix, 6, **HEALTHY)
    assert_fails(server, [*prefix[: 2 * PAGE_TOKENS], poison, *prefix])
    assert answer(server, prefix, 6, **HEALTHY) == alone
