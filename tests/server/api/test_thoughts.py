"""In a reply with thoughts, stop strings and grammars apply to the answer."""

import pytest

from tests.server.chat.toy_chat import template_text
from tests.server.talk import ACTOR, ROOT, speaking_to
from tests.support.server import running_server


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("-m", tiny_model, "--temp", 0, "--chat-template", template_text("hermes"))
    flags += ("--reasoning-budget-message", " Enough.")
    with running_server(*flags, command=ACTOR, cwd=ROOT) as running, speaking_to(running):
        yield running


def said(server, line, opens_thoughts, **fields):
    line = line if opens_thoughts else f"<think>{line}"
    body = {"messages": [{"role": "user", "content": "?"}], "cache_salt": line, "max_tokens": 60, **fields}
    reply = server.http.post(
        "/chat/completions", json=body | {"chat_template_kwargs": {"always_think": opens_thoughts}}
    )
    message = reply.json()["choices"][0]["message"]
    return message.get("reasoning_content"), message["content"]


@pytest.mark.parametrize("opens_thoughts", [True, False])
def test_a_stop_string_in_the_thoughts_does_not_end_the_reply(server, opens_thoughts):
    assert said(server, "the sea</think>Blue sea water", opens_thoughts, stop=["sea"]) == ("the sea", "Blue ")


@pytest.mark.parametrize(
    "constraint", [{"grammar": 'root ::= "yes" | "no"'}, {"guided_choice": ["yes", "no"]}, {"guided_regex": "yes|no"}]
)
@pytest.mark.parametrize("gap", ["", "\n\n"])
def test_a_grammar_holds_the_answer_and_leaves_open_thoughts_free(server, constraint, gap):
    assert said(server, f"perhaps so</think>{gap}yes, I think", True, **constraint) == ("perhaps so", "yes")


@pytest.mark.parametrize(("message", "last_words"), [(None, " Enough."), ("公园!", "公园!"), ("", "")])
@pytest.mark.parametrize("constraint", [{}, {"grammar": 'root ::= "X"+'}, {"json_schema": {"const": "X"}}])
def test_thoughts_that_spend_their_budget_end_with_its_message(server, message, last_words, constraint):
    fields = {"reasoning_budget_tokens": 1, "reasoning_budget_message": message, **constraint}
    thoughts, answer = said(server, "X" * 40, True, **fields)
    assert thoughts == "X" + last_words
    assert "X" in answer


def test_the_budgets_message_has_a_limit(server):
    body = {"messages": [{"role": "user", "content": "?"}], "reasoning_budget_message": "a" * 4097}
    reply = server.http.post("/v1/messages", json=body)
    assert reply.status_code == 400 and "4,096" in reply.text
