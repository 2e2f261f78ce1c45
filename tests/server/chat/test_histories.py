"""Whatever a client keeps in its history is served, and all of it reaches the prompt."""

from dataclasses import replace

import pytest

from manyslot.server.chat.conversation import Conversation, Message
from manyslot.server.chat.formats import FORMATS
from manyslot.server.chat.prompt import Chat
from manyslot.server.chat.template_source import built_in_names
from manyslot.server.flags.config import Config
from tests.server.chat.histories import ODD_TOOLS, SHAPES, WEATHER, history, missing_from
from tests.server.chat.layouts import TEMPLATES
from tests.server.chat.toy_chat import ByteVocabulary, prepare, published_templates, template_text

TURN = "({{ turn.role }}:{{ turn.content }})"
CALLS = "{% for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
REFUSE = "{{ raise_exception('no') }}"


def each_turn(body, among="messages"):
    return f"{{{{ tools | tojson if tools }}}}{{% for turn in {among} %}}{body}{{% endfor %}}"


def refusing(condition, among="messages"):
    return each_turn(f"{{% if {condition} %}}{REFUSE}{{% endif %}}{TURN}{CALLS}", among)


def skipping(condition):
    return each_turn(f"{{% if not ({condition}) %}}{TURN}{CALLS}{{% endif %}}")


HABITS = {
    "refuses a late system message": refusing("turn.role == 'system' and not loop.first"),
    "skips a late system message": skipping("turn.role == 'system' and not loop.first"),
    "keeps the last system message": (
        "({{ (messages | selectattr('role', 'eq', 'system') | list)[-1:] | map(attribute='content') | join }})"
        + skipping("turn.role == 'system'")
    ),
    "writes the system message before the last question": each_turn(
        "{% if loop.last and turn.role == 'user' and messages[0].role == 'system' %}"
        "(system:{{ messages[0].content }}){% endif %}" + TURN + CALLS,
        "messages if turn.role != 'system'",
    ),
    "has no system role": refusing("turn.role == 'system'"),
    "wants turns to alternate": refusing("turn.role != loop.cycle('user', 'assistant')"),
    "wants all but calls to alternate": (
        "{% for turn in messages if turn.role in ('user', 'assistant') and not turn.tool_calls %}"
        f"{{% if turn.role != loop.cycle('user', 'assistant') %}}{REFUSE}{{% endif %}}{{% endfor %}}"
        + each_turn(TURN + CALLS)
    ),
    "takes one call in a turn": refusing("turn.tool_calls | length > 1"),
    "writes only the first call": each_turn(TURN + CALLS.replace("turn.tool_calls", "(turn.tool_calls or [])[:1]")),
    "skips the text beside a call": each_turn(f"{{% if not turn.tool_calls %}}{TURN}{{% endif %}}{CALLS}"),
    "skips unknown roles": skipping("turn.role not in ('system', 'user', 'assistant', 'tool')"),
    "refuses empty turns": refusing("not turn.content and not turn.tool_calls"),
    "wants results to have a name": refusing("turn.role == 'tool' and not turn.name"),
    "wants arguments to be an object": refusing("turn.tool_calls | rejectattr('function.arguments', 'mapping') | list"),
    "skips arguments that are no object": each_turn(
        TURN + CALLS.replace("tool_calls", "tool_calls if call.function.arguments is mapping")
    ),
    "refuses thoughts beside a call": refusing("turn.tool_calls and turn.reasoning_content"),
    "takes a single message": "({{ messages[-1].content }})",
}


def assert_every_shape_is_whole(chat, shapes=SHAPES):
    for shape in shapes:
        for tools in ((), (WEATHER, *ODD_TOOLS)):
            messages = history(shape, thoughts=bool(tools))
            text = chat.prepare(Conversation(messages, tools)).text
            assert missing_from(text, messages, tools) == [], shape


def chat_of(source):
    return Chat(ByteVocabulary(), {}, Config(chat_template=source))


@pytest.mark.parametrize("name", [*HABITS, *(known.name for known in FORMATS)])
def test_no_history_is_refused_or_loses_a_message(name):
    assert_every_shape_is_whole(chat_of(HABITS.get(name) or template_text(name)))


@pytest.mark.parametrize("name", ["qwen", "gemma", "deepseek", "headed"])
def test_nor_with_a_learned_format(name):
    assert_every_shape_is_whole(chat_of(TEMPLATES[name]), ["suTrrau", "ujr", "ulr", "ucrr", "cr"])


@pytest.mark.parametrize("name", built_in_names())
def test_nor_with_a_built_in_template(name):
    assert_every_shape_is_whole(chat_of(name), ["ssuasu", "uuaau", "suTrrux", "su"])


@pytest.mark.parametrize(
    ("habit", "shape", "expected"),
    [
        ("refuses a late system message", "sdu", "(system:0\n\n1)(user:2)"),
        ("refuses a late system message", "suasu", "(system:0)(user:1)(assistant:2)(user:3\n4)"),
        ("skips a late system message", "suadu", "(system:0)(user:1)(assistant:2)(user:3\n4)"),
        ("keeps the last system message", "suasu", "(0)(user:1)(assistant:2)(user:3\n4)"),
        ("wants turns to alternate", "uuau", "(user:0\n\n1)(assistant:2)(user:3)"),
        ("wants turns to alternate", "au", "(user: )(assistant:0)(user:1)"),
        ("takes one call in a turn", "ssuu", "(system:0)(system:1)(user:2)(user:3)"),
        ("refuses a late system message", "uuasu", "(user:0)(user:1)(assistant:2)(user:3\n4)"),
    ],
)
def test_only_what_the_template_cannot_take_is_changed(habit, shape, expected):
    assert prepare(HABITS[habit], *history(shape)).text.replace("word_", "").replace("_", "") == expected


def test_two_calls_are_split_and_each_keeps_its_result():
    question, calls, *results = history("uCrr")
    apart = [
        [Message("assistant", tool_calls=(call,)), result]
        for call, result in zip(calls.tool_calls, results, strict=True)
    ]
    prompt = prepare("llama", question, calls, *reversed(results), tools=(WEATHER,))
    assert prompt.text == prepare("llama", question, *apart[0], *apart[1], tools=(WEATHER,)).text
    assert prompt.syntax.format.name == "llama"


@pytest.mark.parametrize("habit", ["refuses a late system message", "keeps the last system message"])
def test_a_late_system_message_leaves_the_cached_prefix_alone(habit):
    messages = history("suausu")
    assert prepare(HABITS[habit], *messages).text.startswith(prepare(HABITS[habit], *messages[:4]).text)


def test_a_system_message_amid_calls_joins_the_result_before_it():
    question, call, result, note = history("ucrs")
    joined = replace(result, content=f"{result.content}\n\n{note.content}")
    strict = HABITS["refuses a late system message"]
    assert prepare(strict, question, call, result, note).text == prepare(strict, question, call, joined).text


@pytest.mark.slow
@pytest.mark.parametrize("path", published_templates(), ids=lambda path: path.stem)
def test_nor_with_a_published_template(path):
    chat = chat_of(path.read_text())
    assert_every_shape_is_whole(chat, [*SHAPES, "ua" * 750 + "u", "su" + "tr" * 750 + "su"])
    for odd in ("<|channel|>analysis<|message|>a<|end|>", "<tool_response>a</tool_response>", "{{ a }}", " ", "\0"):
        messages = (*(Message(role, odd) for role in ("system", "user", "assistant")), *history("u"))
        assert missing_from(chat.prepare(Conversation(messages)).text, messages) == []
