"""A real model copies a passage, with drafts and without."""

from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from manyslot.bench.modes.speculation import PASSAGE
from tests.server.talk import complete, joined, speaking_to, stream
from tests.support.server import running_server

PROMPT = f"{PASSAGE}\n\nOnce more:\n\n{PASSAGE[:60]}"


@pytest.fixture(scope="module")
def servers(smollm_q4_0):
    with ExitStack() as stack:
        both = [
            stack.enter_context(running_server("-m", smollm_q4_0, "--metrics", *flags))
            for flags in ((), ("--spec-type", "none"))
        ]
        for server in both:
            stack.enter_context(speaking_to(server))
        yield both


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 0.9, "seed": 3, "n_probs": 3},
        {"temperature": 0.5, "seed": 4, "mirostat": 2, "repeat_penalty": 1.05},
        {"temperature": 0, "grammar": "root ::= [^y]*"},
        {"temperature": 0, "stop": ["fifty"]},
    ],
    ids=str,
)
def test_the_answer_is_the_same(servers, fields):
    drafted, plain = (complete(server, PROMPT, n_predict=80, return_tokens=True, **fields) for server in servers)
    for name in ("content", "tokens", "stop_type", "completion_probabilities"):
        assert drafted.get(name) == plain.get(name)
    assert joined(stream(servers[0], PROMPT, n_predict=80, **fields)) == plain["content"]
    assert drafted["timings"]["draft_n"] >= drafted["timings"]["draft_n_accepted"] > 0
    assert "draft_n" not in plain["timings"]


def test_metrics_and_slots_report_it(servers):
    def counted(name):
        families = text_string_to_metric_families(servers[0].http.get("/metrics").text)
        return next(family.samples[0].value for family in families if family.name == f"llamacpp:spec_decode_num_{name}")

    before = counted("draft_tokens"), counted("accepted_tokens"), counted("drafts")
    timings = complete(servers[0], PROMPT, n_predict=40, temperature=0)["timings"]
    assert counted("draft_tokens") - before[0] == timings["draft_n"] >= counted("drafts") - before[2] > 0
    assert counted("accepted_tokens") - before[1] == timings["draft_n_accepted"]
    assert [server.http.get("/slots").json()[0]["speculative"] for server in servers] == [True, False]
    settings = [complete(server, "a", n_predict=1)["generation_settings"] for server in servers]
    assert [each["speculative.types"] for each in settings] == ["ngram-simple", "none"]


@pytest.mark.slow
def test_a_draft_model_changes_no_answer_to_a_prompt_with_nothing_to_copy(smollm_f16, smollm_q4_0):
    def replies(*flags):
        with running_server("-m", smollm_f16, *flags) as server, speaking_to(server):
            return [complete(server, "Once upon a time", n_predict=80, temperature=heat, seed=1) for heat in (0, 0.7)]

    drafted, looked_up = replies("-md", smollm_q4_0), replies()
    assert [reply["content"] for reply in drafted] == [reply["content"] for reply in looked_up]
    accepted = [sum(reply["timings"].get("draft_n_accepted", 0) for reply in each) for each in (drafted, looked_up)]
    assert accepted[0] > accepted[1]
