"""Compares prompts with llama-server's, for every template of the llama.cpp checkout that LLAMA_CPP_SOURCE names."""

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import httpx
import pytest

from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.chat.conversation import Conversation, Message
from manyslot.server.chat.prompt import Chat
from manyslot.server.flags.config import Config
from tests.differential.peer import llama_server
from tests.server.chat.round_trip import ANSWER, ARGUMENTS, QUESTION, THOUGHT, TOOLS, calls_of
from tests.server.chat.toy_chat import published_templates
from tests.support.server import running_server

CALLS = calls_of(ARGUMENTS)
RESULTS = tuple(Message("tool", "Done.", tool_call_id=call.id, name=call.name) for call in CALLS)
CALLED = (QUESTION, Message("assistant", tool_calls=CALLS[:1]), RESULTS[0])
CONVERSATIONS = {
    "no tools": Conversation((Message("system", "Be brief."), QUESTION, Message("assistant", ANSWER), QUESTION)),
    "tools": Conversation((Message("system", "Be brief."), QUESTION), TOOLS),
    "no thinking": Conversation((QUESTION,), TOOLS, variables={"enable_thinking": False}),
    "call": Conversation(CALLED, TOOLS),
    "two calls": Conversation((QUESTION, Message("assistant", tool_calls=CALLS), *RESULTS), TOOLS),
    "thoughts": Conversation((QUESTION, Message("assistant", "", THOUGHT, CALLS[:1]), RESULTS[0]), TOOLS),
    "text and call": Conversation((QUESTION, Message("assistant", ANSWER, "", CALLS[:1]), RESULTS[0]), TOOLS),
    "all three": Conversation((QUESTION, Message("assistant", ANSWER, THOUGHT, CALLS[:1]), RESULTS[0]), TOOLS),
    "next question": Conversation((*CALLED, Message("assistant", ANSWER, THOUGHT), QUESTION), TOOLS),
    "agent": Conversation((Message("system", "Be brief."), *CALLED[:2], replace(RESULTS[0], content="é\n")), TOOLS),
}
WITH_CALLS = ("call", "two calls", "thoughts", "text and call", "all three", "next question", "agent")
# For each row of the table in docs/tools.md: the conversations whose prompts differ, and the templates.
DIFFERENCES = {
    "Lists no tools": [(("tools", "no thinking", *WITH_CALLS), "*R1-Distill* *DeepSeek-V3.1 *firefunction*")],
    "Leaves calls out": [(WITH_CALLS, "LFM2-8B-A1B LFM2.5-Instruct *granite-3.3*")],
    "Drops the text beside a call": [
        (("text and call", "all three"), "Cohere2MoE *r7b* MiniMax-M1 Mistral-Small* Nous* llama-cpp-deepseek-r1"),
        (("text and call", "all three"), "llm-jp* meta-llama* *Nemo-Instruct* muse-glimmer upstage*"),
        (("all three",), "*gpt-oss* *Devstral*"),
    ],
    "Drops the system message after a call": [(("agent",), "*Nemo-Instruct*")],
    "Writes only a turn's first call": [(("two calls",), "GigaChat* *gpt-oss*")],
    "Opens the thoughts when thinking is off": [
        (("no thinking",), "Apriel-1.6* Cohere2MoE IFM* Kimi-K3 MiniMax-M2 *Nano-v2 StepFun* llama-cpp-deepseek-r1")
    ],
    "Loses something in llama-server alone": [
        (WITH_CALLS, "*MiniCPM5*"),
        (("next question",), "*Devstral*"),
        (("thoughts",), "upstage*"),
    ],
}


def body_of(conversation):
    def message(turn):
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.tool_calls
        ]
        optional = {"reasoning_content": turn.reasoning, "tool_calls": calls}
        optional |= {"tool_call_id": turn.tool_call_id, "name": turn.name}
        return {"role": turn.role, "content": turn.content} | {key: value for key, value in optional.items() if value}

    body = {"messages": list(map(message, conversation.messages)), "chat_template_kwargs": conversation.variables}
    return body | ({"tools": [tool.definition() for tool in conversation.tools]} if conversation.tools else {})


def their_prompts(model, template):
    """None where llama-server refuses the conversation."""
    flags = ("-m", model, "--host", "127.0.0.1", "-c", 256, "-t", 1, "--no-warmup", "--chat-template-file", template)
    with running_server(*flags, **llama_server()) as server, httpx.Client(trust_env=False) as http:
        return {
            name: http.post(f"{server.url}/apply-template", json=body_of(conversation)).json().get("prompt")
            for name, conversation in CONVERSATIONS.items()
        }


@pytest.mark.slow
@pytest.mark.parametrize("path", published_templates(), ids=lambda path: path.stem)
def test_only_the_listed_prompts_differ(path, tiny_model):
    chat = Chat(Vocabulary(tiny_model), {}, Config(chat_template=path.read_text()))
    if not chat.template.caps["supports_tool_calls"]:
        pytest.skip("It has no tool calls.")
    theirs = their_prompts(tiny_model, path)
    assert theirs["no tools"]
    found = {name for name, text in theirs.items() if text and text != chat.prepare(CONVERSATIONS[name]).text}
    assert found == {
        name
        for cases in DIFFERENCES.values()
        for names, templates in cases
        for name in names
        if any(fnmatchcase(path.stem, pattern) for pattern in templates.split())
    }


def test_the_manual_lists_every_difference():
    manual = (Path(__file__).parents[2] / "docs" / "tools.md").read_text()
    assert [reason for reason in DIFFERENCES if f"| {reason} |" not in manual] == []
