"""Runs of ten turns in the shapes that Codex 0.177 and Claude Code 2.1 send, on a model that cannot rewind.

`test_agents.py` runs the programs themselves.
"""

import anthropic
import openai
import pytest

from manyslot.slots.runner import PAGE_TOKENS
from tests.clients.stage import assert_only_new_text_is_computed, line, staged

RULES = "Work in small steps, and check each of them. " * 8
FOLDER = "The folder holds a small program and its tests. " * 8
COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
EDIT = {"type": "object", "properties": {"path": {"type": "string"}, "all": {"type": "boolean", "default": False}}}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with staged("tiny-qwen35", tmp_path_factory.mktemp("stage")) as stage:
        yield stage


def codex_message(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{role}", "role": role, "content": parts}


def run_like_codex(stage, task):
    def function(name):
        return {"type": "function", "name": name, "description": "Runs it.", "strict": False, "parameters": COMMAND}

    def namespace(name, tool):
        return {"type": "namespace", "name": name, "description": "Helpers.", "tools": [tool]}

    tools = [function("shell"), namespace("jobs", function("start")), {"type": "custom", "name": "patch"}]
    tools += [{"type": "web_search", "external_web_access": False}]
    tools += [{"type": "tool_search", "execution": "client", "description": "Finds more.", "parameters": COMMAND}]
    items = [codex_message("developer", RULES), codex_message("developer", "Skills: none.", FOLDER)]
    items += [codex_message("user", "<place>/a</place>"), codex_message("user", task)]
    fixed = {"model": "local", "tools": tools, "tool_choice": "auto", "parallel_tool_calls": True, "store": False}
    fixed |= {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"], "prompt_cache_key": task}
    client = openai.OpenAI(base_url=f"{stage.server.url}/v1", api_key="none", max_retries=0)
    for cue in range(2, 12):
        *_, last = client.responses.create(input=items, stream=True, **fixed, extra_body={"client_metadata": {}})
        items += [item.to_dict() for item in last.response.output]
        if not (calls := [item for item in last.response.output if item.type.endswith("_call")]):
            return last.response.usage
        for call in calls:
            if call.type == "tool_search_call":
                found = [namespace("mcp__notes__", function("add") | {"defer_loading": True})]
                items += [{"type": "tool_search_output", "call_id": call.call_id, "tools": found}]
            else:
                items += [{"type": f"{call.type}_output", "call_id": call.call_id, "output": f"cue-{cue}"}]
        if cue == 8:
            items += [codex_message("developer", "That command needs no approval from now on.")]


def run_like_claude_code(stage, task):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    def result(call, cue):
        found = [{"type": "tool_reference", "tool_name": "Notes"}] if call["name"] == "ToolSearch" else f"cue-{cue}"
        return {"type": "tool_result", "tool_use_id": call["id"], "content": found, "is_error": False}

    schemas = {"Bash": COMMAND, "Edit": EDIT, "ToolSearch": COMMAND}
    tools = [{"name": name, "description": "Does it.", "input_schema": schema} for name, schema in schemas.items()]
    messages = [{"role": "user", "content": [text("Be kind."), text(task)]}, {"role": "system", "content": FOLDER}]
    fixed = {"model": "local", "max_tokens": 4000, "thinking": {"type": "adaptive", "display": "omitted"}}
    fixed |= {"output_config": {"effort": "high"}, "metadata": {"user_id": task}}
    fixed |= {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    client = anthropic.Anthropic(base_url=stage.server.url, auth_token="none", max_retries=0)
    for cue in range(2, 12):
        system = [text(f"x-anthropic-billing-header: cc_version=2.1.{cue}; cc_entrypoint=cli;"), text(RULES)]
        with client.beta.messages.stream(system=system, messages=messages, tools=tools, **fixed) as stream:
            reply = stream.get_final_message()
        blocks = [block.model_dump(exclude_none=True) for block in reply.content]
        if not (calls := [block for block in blocks if block["type"] == "tool_use"]):
            return reply.usage
        messages += [{"role": "assistant", "content": blocks}]
        messages += [{"role": "user", "content": [result(call, cue) for call in calls]}]
        for call in calls:
            if call["name"] == "Edit":
                call["input"] = {"all": False, **call["input"]}
            elif call["name"] == "ToolSearch":
                tools.insert(2, {"name": "Notes", "input_schema": COMMAND, "defer_loading": True})
        if cue == 3:
            tools.insert(1, {"name": "Mail", "input_schema": COMMAND, "defer_loading": True})
            added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "Mail"}}
            messages += [{"role": "system", "content": [text("A server has connected."), added]}]


def assert_runs_reuse_the_cache(stage, run, script, late_tools):
    """Returns the usage of the second run, and its one turn."""
    stage.set_script(*script, line("Done."))
    run(stage, "Start at cue-1.")
    usage = run(stage, "Another task, cue-10.")
    *turns, again = stage.turns()
    assert [turn.cue for turn in turns] == list(range(1, 11))
    assert_only_new_text_is_computed(turns)
    for name in late_tools:
        assert f'{{"name": "{name}", "description"' in stage.text(turns[-1].prompt)
    assert FOLDER in stage.text(again.prompt[: stage.system_tokens(again)])
    assert again.cached > stage.system_tokens(again) - PAGE_TOKENS
    return usage, again


def test_codex_computes_only_its_new_text(stage):
    given = {"cmd": 'echo "é"'}
    script = [line("Looking.", shell=given), line(jobs__start=given, shell=given), line(patch={"input": "+a\n-b\n"})]
    script += [line(tool_search=given, shell=given), line(mcp__notes__add=given), *[line(shell=given)] * 4]
    usage, turn = assert_runs_reuse_the_cache(stage, run_like_codex, script, ["mcp__notes__add"])
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (len(turn.prompt), turn.cached)


def test_claude_code_computes_only_its_new_text(stage):
    given = {"cmd": 'echo "é"'}
    script = [line("Looking.", Bash=given), line(Edit={"path": "a"}), line(Mail=given)]
    script += [line(ToolSearch=given, Bash=given), line(Notes=given), *[line(Bash=given)] * 4]
    usage, turn = assert_runs_reuse_the_cache(stage, run_like_claude_code, script, ["Mail", "Notes"])
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(turn.prompt) - turn.cached, turn.cached)
