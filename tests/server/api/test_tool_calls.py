"""Each family's way of calling tools, from the sampler's grammar through a socket to the SDKs."""

import json

import anthropic
import openai
import pytest

from tests.server.chat.layouts import TEMPLATES
from tests.server.chat.toy_chat import template_text
from tests.server.talk import ACTOR, ROOT
from tests.support.server import running_server

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMES = ("weather", "time")
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in NAMES]
CALLS = [("weather", {"city": 'Zürich "HB" }'}), ("time", {"city": "東京"})]
OPENING = "<|im_start|>"  # a control token of the tiny model, as the markers of many models are
QUESTION = [{"role": "user", "content": "Weather and time?"}]


def spoken(family, calls):
    key = "parameters" if family == "llama" else "arguments"
    objects = [json.dumps({"name": name, key: arguments}, ensure_ascii=False) for name, arguments in calls]
    parameters = (
        "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in given.items()) for _, given in calls
    )
    return {
        "qwen": "".join(
            f"{OPENING}\n<function={name}>\n{text}</function>\n</tool_call>"
            for (name, _), text in zip(calls, parameters, strict=True)
        ),
        "hermes": "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects),
        "llama": "; ".join(objects),
        "mistral_list": f"[TOOL_CALLS][{', '.join(objects)}]",
        "mistral_named": "".join(
            f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments, ensure_ascii=False)}" for name, arguments in calls
        ),
    }[family]


@pytest.fixture(scope="module", params=["hermes", "llama", "mistral_list", "mistral_named", "qwen"])
def server(request, tiny_model):
    source = TEMPLATES["qwen"].replace("<tool_call>", OPENING) if request.param == "qwen" else request.param
    flags = ("-m", tiny_model, "--temp", 0, "--chat-template", template_text(source), "--reasoning", "off")
    with running_server(*flags, command=ACTOR, cwd=ROOT) as running:
        running.family = request.param
        yield running


def ask(server, line, messages=QUESTION, **fields):
    """The choice of a whole reply, which a stream must add up to."""
    fields |= {"model": "m", "messages": messages, "tools": TOOLS, "max_tokens": 250}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        whole = client.chat.completions.create(**fields, extra_body={"cache_salt": line}).choices[0]
        with client.chat.completions.stream(**fields, extra_body={"cache_salt": line}) as stream:
            streamed = stream.until_done().current_completion_snapshot.choices[0]
    assert (streamed.finish_reason, streamed.message.content or "") == (whole.finish_reason, whole.message.content)
    assert calls_of(streamed) == calls_of(whole)
    return whole


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_parallel_calls(server):
    choice = ask(server, spoken(server.family, CALLS), parallel_tool_calls=True)
    assert (choice.finish_reason, choice.message.content, calls_of(choice)) == ("tool_calls", "", CALLS)
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_a_call_goes_back_with_its_result_and_the_model_may_then_just_answer(server):
    message = ask(server, spoken(server.family, CALLS[:1]), tool_choice="auto").message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"}
    choice = ask(server, "It is sunny.", [*QUESTION, message.model_dump(), result], tool_choice="auto")
    assert (choice.finish_reason, choice.message.content, calls_of(choice)) == ("stop", "It is sunny.", [])


@pytest.mark.parametrize("server", ["qwen"], indirect=True)
def test_a_call_that_ends_the_thoughts_is_not_cut_by_their_budget(server):
    fields = {"cache_salt": "Hm" + spoken("qwen", CALLS), "enable_thinking": True, "reasoning_budget_tokens": 20}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        choice = client.chat.completions.create(model="m", messages=QUESTION, tools=TOOLS, extra_body=fields).choices[0]
    assert (choice.message.reasoning_content, calls_of(choice)) == ("Hm", CALLS)


def test_with_tool_choice_none_a_call_stays_text(server):
    line = spoken(server.family, CALLS[:1]).replace(OPENING, "")
    choice = ask(server, line, tool_choice="none")
    assert (choice.finish_reason, choice.message.content, calls_of(choice)) == ("stop", line, [])


def test_a_second_call_is_cut_off_unless_calls_may_be_parallel(server):
    choice = ask(server, spoken(server.family, CALLS), parallel_tool_calls=False)
    assert (choice.finish_reason, calls_of(choice)) == ("tool_calls", CALLS[:1])


def test_a_call_holds_no_invented_argument(server):
    choice = ask(server, spoken(server.family, [("time", {"city": "Oslo", "zone": "CET"})]), tool_choice="required")
    assert "zone" not in choice.message.tool_calls[0].function.arguments


def test_anthropic_gets_the_call_as_a_block(server):
    fields = {
        "model": "m",
        "max_tokens": 250,
        "messages": QUESTION,
        "tools": [{"name": name, "input_schema": SCHEMA} for name in NAMES],
        "extra_body": {"extra_params": {"cache_salt": spoken(server.family, CALLS[:1])}},
    }
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    with client, client.messages.stream(**fields) as stream:
        for message in (stream.get_final_message(), client.messages.create(**fields)):
            assert message.stop_reason == "tool_use"
            assert [(block.name, block.input) for block in message.content] == CALLS[:1]
