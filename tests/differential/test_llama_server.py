"""Sends the same requests to llama-server and to manyslot. LLAMA_SERVER names the binary."""

from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path

import httpx
import pytest

from tests.differential.cases import EMBEDDINGS, GENERATION, INFILL, TOOL_USE
from tests.differential.outline import outline
from tests.differential.peer import llama_server
from tests.support.server import running_server

HERE = Path(__file__).parent
COMMON_FLAGS = ("--host", "127.0.0.1", "-c", 2048, "-np", 2, "-kvu", "-t", 1, "-a", "smol", "--metrics", "--props")
COMMON_FLAGS += ("--spec-type", "none")  # drafts add to `timings`, and only we make them by default
# SmolLM2 has no fill-in-the-middle tokens, so others of its control tokens stand in.
MARKS = ",".join(f"tokenizer.ggml.fim_{part}_token_id=int:{7 + at}" for at, part in enumerate(("pre", "suf", "mid")))
SETUPS = {
    "generation": (GENERATION, ()),
    "tool use": (TOOL_USE, ("--chat-template-file", HERE / "calls.jinja")),
    "embeddings": (EMBEDDINGS, ("--embeddings", "--pooling", "mean")),
    "infill": (INFILL, ("--override-kv", MARKS, "-b", 64)),
}


def send(server, case):
    body = {"content": case.body} if isinstance(case.body, bytes) else {"json": case.body}
    method = "GET" if case.body is None else "POST"
    return outline(httpx.request(method, server.url + case.path, **body, timeout=120, trust_env=False), case.exact)


def surprises(case, theirs, ours):
    found = [f"-{fact}" for fact in sorted(theirs - ours)] + [f"+{fact}" for fact in sorted(ours - theirs)]
    unlisted = [fact for fact in found if not any(fnmatchcase(fact, pattern) for pattern in case.differences)]
    gone = [pattern for pattern in case.differences if not any(fnmatchcase(fact, pattern) for fact in found)]
    return [f"{case.name}: {fact}" for fact in unlisted] + [f"{case.name}: no longer {pattern}" for pattern in gone]


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_only_the_listed_differences_show(setup, smollm_q4_0, tmp_path_factory):
    cases, flags = SETUPS[setup]
    with ExitStack() as running:
        theirs, ours = (
            running.enter_context(
                running_server(
                    *("-m", smollm_q4_0, *COMMON_FLAGS, *flags, "--slot-save-path", tmp_path_factory.mktemp("slots")),
                    **options,
                )
            )
            for options in (llama_server(), {})
        )
        found = [line for case in cases for line in surprises(case, send(theirs, case), send(ours, case))]
    assert not found, "\n".join(["", *found])


def test_the_manual_lists_every_allowed_difference():
    manual = (HERE.parents[1] / "docs" / "compatibility.md").read_text()
    allowed = [case for cases, _ in SETUPS.values() for case in cases if case.differences]
    assert [case.name for case in allowed if not case.subject or f"| {case.subject} |" not in manual] == []
