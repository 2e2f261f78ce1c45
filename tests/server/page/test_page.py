"""The page, in Chromium. `make test-page` runs the slow tests too."""

import json
import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.server.page.user import KEY, MARKUP

RICH = """<think>Let me see.</think>## Plan

1. **Read** the [guide](https://example.com/guide)
2. Run `it`

| Name | Size |
| --- | ---: |
| a | 12 |

```python
if a < b:
    print("<b>")
```
Done."""
FILL_STORAGE = """() => {
    for (let size = 1 << 22, index = 0; size >= 1;) {
        try { localStorage.setItem(index++, "x".repeat(size)); } catch { size >>= 1; }
    }
}"""


def set_options(tab, **fields):
    tab.button("Options").click()
    for name, value in fields.items():
        tab.page.locator(f"#{name}").fill(value)
    tab.button("Options").click()


# Nothing typed is lost


def test_a_reload_keeps_the_chat_the_options_the_draft_and_an_edit(tab):
    set_options(tab, system="Be brief.", temperature="0,5", limit="1,000")
    tab.ask("One", "First.")
    tab.button("Edit").click()
    tab.page.keyboard.type(", edited")
    tab.message.fill("Half a thou")
    tab.page.reload()
    expect(tab.page.get_by_label("Edited message")).to_have_value("One, edited")
    expect(tab.answers).to_have_text(["First."])
    tab.page.keyboard.type("ght\n")
    expect(tab.answers).to_have_count(2)
    assert tab.last_messages == ["Be brief.", "One", "First.", "Half a thought"]
    assert (tab.sent[-1]["temperature"], tab.sent[-1]["max_tokens"]) == (0.5, 1000)
    expect(tab.page.locator(".timings").last).to_have_text(re.compile(r"\d+ tokens · .* [1-9]\d* cached"))
    expect(tab.page.locator("#hits")).to_have_text(re.compile(r"[1-9]\d*%"))


@pytest.mark.slow
def test_a_reload_in_mid_answer_keeps_what_had_come(tab):
    tab.begin("Tell me", "Once upon a")
    tab.page.reload()
    expect(tab.problem).to_contain_text("closed before the answer ended")
    expect(tab.answers).to_have_text(["Once upon a"])
    expect(tab.headline).to_have_text("Idle")
    tab.model_says("All of it.")
    tab.button("Retry").click()
    expect(tab.answers).to_have_text(["All of it."])
    tab.button("Previous version").click()
    expect(tab.answers).to_have_text(["Once upon a"])


@pytest.mark.slow
def test_two_tabs_lose_nothing_of_each_others(open_tab):
    left, right = open_tab(), open_tab()
    left.message.fill("Left draft")
    right.begin("Right question")
    expect(left.chats).to_have_text(["Right question", "Left draft"])
    expect(left.message).to_have_value("Left draft")

    left.chats.first.click()
    expect(left.answers).to_have_text(["So far"])
    left.button("Stop").click()
    expect(right.page.locator(".timings")).to_contain_text("stopped")
    left.wait_for_ending()
    left.ask("From the left")
    expect(right.answers).to_have_count(2)
    right.wait_for_ending()
    right.ask("From the right")
    assert right.last_messages == ["Right question", "So far", "From the left", "Fine.", "From the right"]
    left.page.close()
    right.page.reload()
    expect(right.questions).to_have_count(3)
    right.chats.last.click()
    expect(right.message).to_have_value("Left draft")


@pytest.mark.slow
def test_a_chat_that_another_tab_is_answering_stays_deleted(open_tab):
    left = open_tab()
    left.begin("Hello")
    right = open_tab()
    right.button("Delete this chat").click()
    expect(left.chats).to_have_count(0)
    expect(right.headline).to_have_text("Idle")
    right.button("Undo").click()
    expect(left.answers).to_have_text(["So far"])


@pytest.mark.slow
def test_a_full_storage_is_announced_and_loses_nothing(tab, open_tab):
    tab.ask("Old " * 300)
    tab.button("New chat").click()
    tab.page.evaluate(FILL_STORAGE)
    tab.ask("New")
    tab.message.fill("Draft")
    expect(tab.page.get_by_role("alert")).to_contain_text("storage is full")
    new = json.loads(tab.download("Export")[1])["chats"][0]
    assert (new["turns"][0]["question"], new["draft"]) == ("New", "Draft")

    warnings = []
    tab.page.on("dialog", lambda dialog: (warnings.append(dialog.type), dialog.accept()))
    tab.page.reload()
    expect(tab.message).to_have_value("Draft")
    expect(tab.answers).to_have_text(["Fine."])
    assert warnings == ["beforeunload"]

    tab.chats.last.click()
    tab.button("Delete this chat").click()
    expect(tab.page.locator("#storage-notice")).to_be_hidden()
    another = open_tab()
    expect(another.questions).to_have_text(["New"])
    expect(another.message).to_have_value("Draft")


@pytest.mark.slow
def test_it_chats_in_a_browser_that_allows_no_storage(open_tab):
    tab = open_tab(key=None)
    tab.page.add_init_script(
        "for (const name of ['localStorage', 'sessionStorage'])"
        "  Object.defineProperty(window, name, {get() { throw new DOMException('', 'SecurityError'); }});"
    )
    tab.page.reload()
    tab.give_key(KEY)
    expect(tab.message).to_be_focused()
    tab.ask("Hello")
    expect(tab.answers).to_have_text(["Fine."])
    expect(tab.page.get_by_role("alert")).to_contain_text("full or blocked")


# Chats


@pytest.mark.slow
def test_an_edit_keeps_the_version_before_it_and_export_has_both(tab):
    tab.ask("One", "First.")
    tab.ask("Two", "Second.")
    tab.button("Edit").first.click()
    tab.model_says("Other.")
    tab.page.get_by_label("Edited message").fill("Uno")
    tab.page.keyboard.press("Enter")
    expect(tab.answers).to_have_text(["Other."])
    assert tab.last_messages == ["Uno"]
    tab.button("Previous version").click()
    expect(tab.questions).to_have_text(["One", "Two"])

    tab.page.get_by_label("Chat name").fill("Up/down")
    whole = "# Up/down\n\n## You\n\nOne\n\n## Model\n\nFirst.\n\n## You\n\nTwo\n\n## Model\n\nSecond.\n"
    assert tab.download("Export this chat") == ("Up-down.md", whole)
    one, two, uno = json.loads(tab.download("Export all chats")[1])["chats"][0]["turns"]
    assert (two["parent"], uno["parent"], uno["question"], uno["answer"]) == (one["id"], None, "Uno", "Other.")


@pytest.mark.slow
def test_deleting_can_be_undone_even_after_a_reload(tab):
    tab.ask("Another chat")
    tab.button("New chat").click()
    tab.ask("One", "First.")
    tab.ask("Two", "Second.")
    tab.button("Delete this message").first.click()
    tab.ask("Three")
    assert tab.last_messages == ["Two", "Second.", "Three"]
    tab.message.fill("Draft")
    tab.chats.first.hover()
    tab.button("Delete Two").dblclick(delay=50)
    expect(tab.chats).to_have_text(["Another chat"])
    assert "Second." not in tab.page.evaluate("JSON.stringify(localStorage)")

    tab.page.reload()
    tab.button("Undo").click()
    expect(tab.questions).to_have_text(["Two", "Three"])
    expect(tab.message).to_have_value("Draft")
    tab.button("Undo").click()
    expect(tab.questions).to_have_text(["One", "Two", "Three"])


@pytest.mark.slow
def test_a_chat_answers_while_another_is_open_and_stops_when_deleted(tab):
    tab.begin("Slow")
    tab.button("New chat").click()
    tab.ask("Quick")
    expect(tab.page.locator("#chat-list small")).to_have_text(["", "answering"])
    expect(tab.headline).to_have_text("Answering 1 request")
    tab.page.go_back()
    expect(tab.answers).to_have_text(["So far"])
    tab.button("Delete this chat").click()
    expect(tab.headline).to_have_text("Idle")
    expect(tab.chats).to_have_text(["Quick"])


# Answers


def test_markdown_is_formatted_and_thoughts_are_folded(tab):
    tab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    tab.ask("Go", RICH)
    expect(tab.answers.get_by_role("heading")).to_have_text("Plan")
    expect(tab.answers.locator("ol strong")).to_have_text("Read")
    expect(tab.answers.get_by_role("link")).to_have_attribute("href", "https://example.com/guide")
    expect(tab.answers.get_by_role("cell", name="12")).to_have_css("text-align", re.compile("right"))
    expect(tab.answers.locator("> p")).to_have_text("Done.")
    tab.button("Copy code").click()
    assert tab.page.evaluate("navigator.clipboard.readText()") == 'if a < b:\n    print("<b>")'
    tab.page.keyboard.press("ControlOrMeta+v")
    expect(tab.message).to_have_value('if a < b:\n    print("<b>")')
    tab.page.evaluate("window.clipboard = navigator.clipboard; delete Navigator.prototype.clipboard")  # as over HTTP
    tab.button("Copy answer").click()
    assert tab.page.evaluate("clipboard.readText()") == RICH.partition("</think>")[2]

    expect(tab.page.get_by_text("Let me see.")).to_be_hidden()
    tab.page.get_by_text("Thoughts").click()
    expect(tab.page.get_by_text("Let me see.")).to_be_visible()
    tab.ask("More")
    assert "Let me see" not in json.dumps(tab.sent[-1])


def test_markup_stays_text_and_no_image_loads(tab, root):
    tab.ask(MARKUP, f"{MARKUP} [a](javascript:void(0))\n\n![cat]({root}/cat.png)")
    expect(tab.answers.get_by_role("link")).to_have_text(["Image: cat"])
    expect(tab.answers.locator("p").first).to_have_text(f"{MARKUP} [a](javascript:void(0))")
    for text in (tab.questions, tab.chats, tab.page.locator("#model")):
        expect(text).to_have_text(MARKUP)
    expect(tab.page.locator("img, #turns b")).to_have_count(0)


@pytest.mark.slow
def test_an_answer_is_plain_text_until_it_can_be_formatted(tab):
    tab.page.route("**/page/markdown", lambda route: route.abort())
    tab.ask("Go", f"**So** {MARKUP}")
    expect(tab.answers).to_have_text(f"**So** {MARKUP}")
    tab.page.unroute("**/page/markdown")
    expect(tab.answers).to_have_text(f"So {MARKUP}")


# What goes wrong


def test_a_wrong_key_leaves_the_dialog_open_with_the_error(open_tab):
    tab = open_tab(key=None)
    tab.page.evaluate("document.querySelector('dialog').addEventListener('close', () => window.hasClosed = true)")
    tab.give_key("wrong")
    expect(tab.page.get_by_role("dialog")).to_contain_text("That key was refused.")
    assert not tab.page.evaluate("window.hasClosed")
    tab.button("Not now").click()
    tab.send("Hello")
    expect(tab.problem).to_contain_text("needs an API key")
    tab.give_key(f" {KEY} ")
    tab.button("Retry").click()
    expect(tab.answers).to_have_text(["Fine."])
    expect(tab.page.locator("#slots i")).to_have_count(2)
    expect(tab.page.locator("#pool-note")).to_have_text("2,048 tokens")


def test_a_message_that_missed_the_server_says_so_and_goes_with_the_next(tab):
    tab.is_offline = True
    tab.page.route("**/status", lambda route: route.abort())
    tab.ask("One")
    expect(tab.problem).to_contain_text("Not sent. The server cannot be reached.")
    expect(tab.problem.get_by_role("button")).to_have_text(["Retry", "Edit"])
    expect(tab.headline).to_have_text("No answer from the server")
    tab.is_offline = False
    tab.ask("Two")
    assert tab.last_messages == ["One\n\nTwo"]
    expect(tab.problem).to_have_count(0)


@pytest.mark.slow
def test_a_full_queue_is_shown_throughout_and_a_refused_message_can_be_retried(tab, others):
    with others(5):
        expect(tab.headline).to_have_text("The queue is full")  # though nobody was refused yet
        tab.ask("Hello")
        expect(tab.problem).to_contain_text("Not sent. The server is busy, and its queue is full.")
        for _ in range(3):
            tab.page.wait_for_event("response", lambda response: response.url.endswith("/status"))
            assert tab.headline.text_content() == "The queue is full"
    expect(tab.headline).to_have_text("Idle")
    tab.button("Retry").click()
    expect(tab.answers).to_have_text(["Fine."])
    expect(tab.page.locator(".versions")).to_have_count(0)


@pytest.mark.slow
def test_too_long_a_message_can_be_edited_and_spoils_no_later_turn(tab):
    tab.ask("word " * 3000)
    expect(tab.problem).to_contain_text(re.compile(r"too long: it has [\d,]+ tokens, and the context holds 2,048"))
    tab.ask("Short")
    assert tab.last_messages == ["Short"]
    tab.problem.get_by_role("button", name="Edit").click()
    expect(tab.page.get_by_label("Edited message")).to_have_value(("word " * 3000).strip())


@pytest.mark.slow
def test_a_full_chat_offers_a_new_one_or_to_drop_old_turns(tab):
    tab.ask("Fill it", "word " * 3000)
    expect(tab.page.locator(".timings")).to_contain_text("the chat is full")
    tab.ask("hi")
    expect(tab.problem).to_contain_text("The chat is full")
    tab.button("Ask in a new chat").click()
    expect(tab.answers).to_have_text(["Fine."])
    assert tab.last_messages == ["hi"]

    tab.ask("a " * 500)
    tab.ask("Recent", "Kept.")
    tab.ask("b " * 200)
    for _ in range(10):
        if not tab.problem.count():
            tab.ask("b " * 200)
    tab.button("Drop old turns").click()
    tab.wait_for_ending()
    expect(tab.page.get_by_text("no longer sees")).to_have_count(1)
    kept = tab.last_messages
    assert len(kept) >= 3 and "hi" not in kept
    tab.ask("Next")
    assert tab.last_messages == [*kept, "Fine.", "Next"]
    expect(tab.questions.first).to_have_text("hi")


def test_a_wrong_option_is_unfolded_with_its_error_and_minus_one_is_no_limit(tab):
    set_options(tab, limit="0")
    tab.send("Hello")
    limit = tab.page.get_by_label("Token limit")
    expect(limit).to_be_focused()
    expect(limit).to_have_accessible_description(re.compile("from 1 up, or -1"))
    expect(tab.message).to_have_value("Hello")
    limit.fill("-1")
    expect(limit).to_have_accessible_description("")
    tab.button("Send").click()
    expect(tab.answers).to_have_text(["Fine."])
    assert [body["max_tokens"] for body in tab.sent] == [-1]
    limit.fill("2")
    tab.ask("Again", "A longer answer than that")
    expect(tab.page.locator(".timings").last).to_have_text(re.compile(r"^2 tokens .* reached the token limit"))


# The mouse and the keyboard


def test_a_double_click_is_one_action_and_typing_reaches_the_message_box(tab):
    tab.model_says("So far", hold=True)
    tab.page.keyboard.type("Hello")
    tab.button("Send").dblclick(delay=50)
    tab.page.keyboard.type("Half\n")
    expect(tab.headline).to_have_text("Answering 1 request")
    tab.button("Stop").dblclick(delay=50)
    tab.page.keyboard.type(" typed")
    expect(tab.headline).to_have_text("Idle")
    expect(tab.message).to_have_value("Half typed")
    assert len(tab.sent) == 1

    tab.begin("Again", "And so")
    tab.answers.last.click()
    tab.page.keyboard.press("Escape")
    expect(tab.page.locator(".timings").last).to_contain_text("stopped")
    expect(tab.message).to_be_focused()


@pytest.mark.slow
def test_every_option_can_be_used_on_a_small_screen(tab):
    tab.ask("x" * 300, RICH + "y" * 300)
    set_options(tab, system="A line\n" * 20, temperature="hot", limit="0")
    tab.send("A draft\n" * 20)
    for width, height in ((740, 360), (320, 568)):
        tab.page.set_viewport_size({"width": width, "height": height})
        for name in ("system", "temperature", "limit", "message", "send"):
            tab.page.locator(f"#{name}").click()  # fails if it is covered
            expect(tab.page.locator(f"#{name}")).to_be_in_viewport(ratio=0.95)
        assert tab.page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]") == [width, height]
    tab.button("Chats").click()
    tab.button("New chat").click()
    expect(tab.message).to_be_focused()
    tab.headline.click()
    expect(tab.page.locator("#pool-note")).to_be_visible()


def test_axe_finds_nothing(open_tab):
    def check():
        results = Axe().run(tab.page)
        assert not results.violations_count, results.generate_report()

    tab = open_tab(key=None)
    tab.give_key("wrong")
    expect(tab.page.get_by_text("That key was refused.")).to_be_visible()
    check()
    tab.give_key(KEY)
    expect(tab.message).to_be_focused()
    tab.ask("Go", RICH)
    tab.button("Retry").click()
    tab.wait_for_ending()
    tab.ask("word " * 3000)
    tab.ask("To delete")
    tab.button("Delete this message").last.click()
    tab.begin("Last")
    tab.page.get_by_text("Thoughts").click()
    tab.button("Edit").first.click()
    tab.button("Options").click()
    expect(tab.page.locator("#requests tr")).to_have_count(1)
    check()
    tab.page.emulate_media(color_scheme="dark")
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(17, 21, 20)")
    check()
    tab.page.set_viewport_size({"width": 360, "height": 700})
    check()


# The live view


def test_it_says_why_requests_wait(tab, others):
    with others(4, prompt_tokens=970):
        expect(tab.headline).to_have_text("The KV pool is full")
        expect(tab.page.locator("#reason")).to_contain_text("raise -c")
    expect(tab.headline).to_have_text("Idle")
    with others(2):
        expect(tab.headline).to_have_text("Answering 2 requests")
        tab.send("Hello")
        expect(tab.headline).to_have_text("Every slot is busy")
        expect(tab.page.locator("#queue")).to_have_text("1")
        expect(tab.page.locator("#slots .answering")).to_have_count(2)
    expect(tab.answers).to_have_text(["Fine."])


@pytest.mark.slow
def test_it_names_the_other_causes_of_slowness(tab):
    idle = tab.page.wait_for_event("response", lambda response: response.url.endswith("/status")).json()
    tokens = {"prompt_tokens": 900, "cached_tokens": 32, "computed_tokens": 100, "generated_tokens": 0}
    slot = {"id": 0, "queued_s": 0.1, "age_s": 4.0, **tokens}
    changes = {"slots": [slot | {"state": "prompt"}], "model": "/srv/models/small.gguf"}
    tab.page.route("**/status", lambda route: route.fulfill(json=idle | changes))
    expect(tab.headline).to_have_text("Reading 1 prompt")
    expect(tab.page.locator("#model")).to_have_text("small.gguf")
    expect(tab.page.locator("#snapshots-card")).to_be_hidden()
    changes = {"slots": [slot | {"state": "preempted"}], "waiting": {"kv_pages": 1}}
    expect(tab.headline).to_have_text("The KV pool is full")

    for kind, headline, title in [
        ("states", "Every state is in use", "Recurrent states 8"),
        ("window_pages", "The window pool is full", "Window pool 256 tokens"),
    ]:
        changes = {
            kind: {"total": 8, "held": 6, "cached": 2},
            "waiting": {kind: 1},
            "snapshots": {"count": 2, "bytes": 40 << 20},
            "queue": {"length": 1, "limit": 3, "oldest_wait_s": 100.0},
        }
        expect(tab.headline).to_have_text(headline)
        expect(tab.page.locator("#snapshots-card")).to_have_text(f"{title} 75% in use25% in 2 snapshots (40 MiB)")


@pytest.mark.slow
def test_the_queue_is_called_full_while_requests_are_refused_though_it_has_room_for_a_moment(tab):
    status = tab.page.wait_for_event("response", lambda response: response.url.endswith("/status")).json()

    def refuse_one_more(route):
        status["time_s"] += 1
        status["totals"]["refused_requests"] += 1
        route.fulfill(json=status)

    tab.page.route("**/status", refuse_one_more)
    expect(tab.headline).to_have_text("The queue is full")
    tab.page.unroute("**/status")
    expect(tab.headline).to_have_text("Idle")


@pytest.mark.slow
def test_a_live_view_that_is_off_is_asked_for_once(tab):
    asked = []
    tab.page.clock.install()
    tab.page.route("**/status", lambda route: (asked.append(route), route.fulfill(status=501)))
    tab.page.reload()
    expect(tab.headline).to_have_text("The live view is off")
    asked.clear()
    tab.page.clock.run_for(5000)
    tab.ask("Hello")
    expect(tab.answers).to_have_text(["Fine."])
    assert not asked
