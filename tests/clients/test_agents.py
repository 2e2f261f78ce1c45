"""Codex, Claude Code and OpenAI's agents SDK, unmodified and set up as docs/clients.md says, against our server.

Their telemetry and updates are off, and their homes are temporary. AGENTS_PREFIX names an npm prefix that has the
first two, and AGENTS_PYTHON a Python that has the third. Otherwise they are installed.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from manyslot.slots.runner import PAGE_TOKENS
from tests.clients.stage import assert_only_new_text_is_computed, line, shared_tokens, staged
from tests.server.talk import ROOT
from tests.support.programs import installed_apart

pytestmark = pytest.mark.slow

PACKAGES = ("@openai/codex@0.177.4", "@anthropic-ai/claude-code@2.1.358")
QUIET_CODEX = """
[analytics]
enabled = false
[feedback]
enabled = false
[features]
apps = false
plugins = false
daemon_auto_start = false
daemon_updates = false
"""
QUIET = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER")
SDK_PROGRAM = """
import asyncio, pydantic
from agents import function_tool

class Verdict(pydantic.BaseModel):
    steps: int

@function_tool
def step(number: int) -> str:
    return f"cue-{number + 1}"

async def main():
    agent = Agent("worker", instructions="Take steps.", model="local", tools=[step], output_type=Verdict)
    print((await Runner.run(agent, "Start at cue-1.")).final_output.steps)
    streamed = Runner.run_streamed(Agent("desk", model="local", handoffs=[agent]), "Start at cue-11.")
    print(*[event.name async for event in streamed.stream_events() if hasattr(event, "name")])
    print(streamed.last_agent.name, streamed.final_output.steps)

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    if not (prefix := os.environ.get("AGENTS_PREFIX")):
        prefix = tmp_path_factory.mktemp("npm")
        subprocess.run(["npm", "install", "--prefix", prefix, "--ignore-scripts", "--no-audit", *PACKAGES], check=True)
    return Path(prefix).absolute() / "node_modules"


@pytest.fixture(scope="module", params=["tiny", "tiny-qwen35"])
def stage(request, tmp_path_factory):
    with staged(request.param, tmp_path_factory.mktemp("stage")) as stage:
        yield stage


def documented(language, stage):
    block = re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / "clients.md").read_text(), re.DOTALL)[1]
    return block.replace("http://localhost:9931", stage.server.url)


def run(folder, *command):
    folder.mkdir(exist_ok=True)
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder.parent)} | dict.fromkeys(QUIET, "1")
    ended = subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def assert_runs_reuse_the_cache(stage, home, command, script):
    stage.set_script(*script, line("Done."))
    for folder, task in [("a", "Start at cue-1."), ("a", "Another task, cue-10."), ("b", "Elsewhere, cue-10.")]:
        assert run(home / folder, *command, task).strip() == "Done."
    *turns, again, elsewhere = everything = stage.turns()
    print("\nComputed of each prompt:", *(f"{len(t.prompt) - t.cached}/{len(t.prompt)}" for t in everything))
    assert [turn.cue for turn in turns] == list(range(1, 11))
    assert_only_new_text_is_computed(turns)
    assert again.cached > stage.system_tokens(again) - PAGE_TOKENS
    assert shared_tokens(again.prompt, elsewhere.prompt) - elsewhere.cached <= stage.system_tokens(again) // 6
    return stage.text(turns[-1].prompt)


def test_codex(stage, packages, tmp_path):
    (tmp_path / ".codex").mkdir()
    settings = f"check_for_update_on_startup = false\n{documented('toml', stage)}{QUIET_CODEX}"
    (tmp_path / ".codex" / "config.toml").write_text(settings)
    script = [line("Looking." * (cue % 2), exec_command={"cmd": f"echo é cue-$(({cue} + 1))"}) for cue in range(1, 10)]
    script[3] = line(goals__get_goal={}, exec_command={"cmd": "echo cue-5"})
    patch = "apply_patch <<'END'\n*** Begin Patch\n*** Add File: new.txt\n+cue-6\n*** End Patch\nEND"
    script[4] = line(exec_command={"cmd": patch})
    command = (packages / ".bin" / "codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write")
    assert '{"goal":null' in assert_runs_reuse_the_cache(stage, tmp_path, command, script)
    assert (tmp_path / "a" / "new.txt").read_text() == "cue-6\n"


def test_claude_code(stage, packages, tmp_path):
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude" / "settings.json").write_text(documented("json", stage))
    notes = tmp_path / "a" / "notes.txt"
    script = [line("Looking." * (cue % 2), Bash={"command": f"echo é cue-{cue + 1}"}) for cue in range(1, 10)]
    script[1] = line(Write={"file_path": str(notes), "content": "cue-3\n"})
    script[2] = line(Edit={"file_path": str(notes), "old_string": "cue-3", "new_string": "cue-4"})
    script[5] = line(ToolSearch={"query": "select:CronList", "max_results": 1}, Bash={"command": "echo cue-7"})
    script[6] = line(CronList={}, Bash={"command": "echo cue-8"})
    program = ("node", packages / "@anthropic-ai" / "claude-code" / "cli-wrapper.cjs")
    command = (*program, "--allowedTools", "Bash(echo *)", "--permission-mode", "acceptEdits", "--print")
    assert '{"name": "CronList", "description"' in assert_runs_reuse_the_cache(stage, tmp_path, command, script)
    assert notes.read_text() == "cue-4\n"


@pytest.fixture(scope="module")
def sdk_python(tmp_path_factory):
    return installed_apart("python", "AGENTS_PYTHON", ["openai-agents==0.30.0"], tmp_path_factory)


def test_the_agents_sdk_runs_tools_a_handoff_and_a_typed_answer(stage, sdk_python, tmp_path):
    steps = [line(step={"number": cue}) for cue in range(1, 10)]
    handoff = line(transfer_to_worker={}).replace("Let me", "With cue-9, let me", 1)
    stage.set_script(*steps, line(json.dumps({"steps": 9})), handoff)
    setup = documented("python", stage).rpartition("\nprint(")[0]
    whole, events, streamed = run(tmp_path / "a", sdk_python, "-c", setup + SDK_PROGRAM).splitlines()
    assert (whole, streamed) == ("9", "worker 9")
    assert {"reasoning_item_created", "handoff_requested", "tool_called", "tool_output"} <= set(events.split())
    turns = stage.turns()
    assert [turn.cue for turn in turns] == [*range(1, 12), 9, 10]
    assert_only_new_text_is_computed(turns[:10])
