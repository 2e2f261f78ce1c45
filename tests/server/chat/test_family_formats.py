"""Replies as each family's models write them, under its published template. LLAMA_CPP_SOURCE names a checkout."""

import pytest

from tests.native.grammar.spelling import Speller
from tests.server.chat.round_trip import read
from tests.server.chat.toy_chat import WEATHER, prepare, published_templates

pytestmark = pytest.mark.slow
TEMPLATES = {path.stem: path for path in published_templates()}
CALLED = [("weather", {"city": "Oslo"})]
TAGGED = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
MUSE_THOUGHT = " to=self<|message|>Hm.<|eom|><|start|>assistant"
MUSE_CALL = ' to=weather<|message|><atem:function_calls>\n<atem:invoke name="weather">\n'
MUSE_CALL += '<atem:parameter name="city">Oslo</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
# Each has a template, the thoughts that are read, and a reply.
REPLIES = {
    "qwen3vl": ("Qwen-Qwen3-0.6B", "Hm.", f"<think>\nHm.\n</think>\n\n{HERMES}"),
    "mistral3": (
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "Hm.",
        '[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
    ),
    "muse-glimmer": ("muse-glimmer", "Hm.", MUSE_THOUGHT + MUSE_CALL),
    "qwen4exp": ("Qwen3.5-4B", "Hm.", f"Hm.\n</think>\n\n{TAGGED}"),
    "lfm2": ("LFM2.5-Instruct", "", '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>'),
    "lfm2moe": ("LFM2.5-8B-A1B", "Hm.", "<think>Hm.</think><|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|>"),
    "lfm3": ("LFM3", "Hm.", f"<think>Hm.</think>{TAGGED}"),
    "nemotron_h": (
        *("NVIDIA-Nemotron-Nano-v2", "Hm."),
        'Hm.\n</think>\n\n<TOOLCALL>[{"name": "weather", "arguments": {"city": "Oslo"}}]</TOOLCALL>',
    ),
    "nemotron_h_moe": ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Hm.", f"Hm.\n</think>\n{TAGGED}\n"),
    "granitehybrid": ("ibm-granite-granite-4.0", "", HERMES),
    "deepseek2": (
        "GLM-4.7-Flash",
        "Hm.",
        "Hm.</think><tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
    ),
}


def prompt_of(name):
    if name not in TEMPLATES:
        pytest.skip("needs LLAMA_CPP_SOURCE")
    return prepare(TEMPLATES[name].read_text(), tools=(WEATHER,), thinking=True)


@pytest.mark.parametrize("family", REPLIES)
def test_thoughts_and_a_call_are_allowed_and_read(family):
    name, thoughts, reply = REPLIES[family]
    prompt = prompt_of(name)
    reply = reply.removeprefix("<think>") if prompt.syntax.thinking_open else reply
    for pieces in ([reply], reply):
        reasoning, content, calls = read(prompt.syntax, pieces)
        assert (reasoning.strip(), content.strip(), calls) == (thoughts, "", CALLED)
    assert Speller(prompt.constraint.text).allows(reply)


@pytest.mark.parametrize(
    ("reply", "thoughts"),
    [
        (MUSE_THOUGHT + " to=user<|message|>Yes.", "Hm."),
        (2 * MUSE_THOUGHT + " to=user<|message|>Yes.", "Hm.\n\nHm."),
        (MUSE_THOUGHT + "<|message|>Yes.", "Hm."),
        ("<|message|>Yes.", ""),
    ],
)
def test_muse_glimmer_may_think_twice_or_address_nobody(reply, thoughts):
    syntax = prompt_of("muse-glimmer").syntax
    assert read(syntax, [reply]) == read(syntax, reply) == (thoughts, "Yes.", [])
