"""The page, in Chromium, against a real server that has a key and a prefix."""

import json
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import running_server

KEY, PREFIX = "open-sesame", "/llm"
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b>'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def root(smollm_q4_0):
    flags = ("-m", smollm_q4_0, "-a", MARKUP, "-c", 4096, "-np", 2, "-t", 1, "--api-key", KEY)
    with running_server(*flags, "--api-prefix", PREFIX, wait_until_healthy=False) as server:
        server.url += PREFIX
        server.wait_for(server.is_healthy, "/health")
        yield server.url


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def locked_page(browser, root):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(root) or faults.append(request.url))
    page.goto(root)
    yield page
    page.close()
    assert not faults


def give_key(page, key):
    page.get_by_label("This server needs an API key").fill(key)
    page.get_by_role("button", name="Connect").click()


@pytest.fixture
def page(locked_page):
    give_key(locked_page, KEY)
    return locked_page


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def add_to_requests(page, **fields):
    def forward(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route("**/v1/chat/completions", forward)


def test_it_asks_for_the_key_until_it_is_right(locked_page):
    give_key(locked_page, "wrong")
    expect(locked_page.get_by_text("That key was refused.")).to_be_visible()
    give_key(locked_page, KEY)
    expect(locked_page.locator("#headline")).to_have_text("Idle")
    expect(locked_page.locator("#slots i")).to_have_count(2)
    expect(locked_page.locator("#pool-note")).to_have_text("4,096 tokens")


def test_a_chat_keeps_its_history_and_shows_timings(page):
    page.get_by_text("Options").click()
    page.get_by_label("Most tokens").fill("8")
    page.get_by_label("Temperature").fill("0")
    say(page, "Tell me a long story about the sea, with many ships in it.")
    expect(page.locator(".timings")).to_have_text(re.compile(r"8 tokens · .* · reached the token limit"))
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    answer = page.locator(".assistant .text").text_content()
    with page.expect_request("**/v1/chat/completions") as second:
        say(page, "Go on.")
    assert [message["content"] for message in second.value.post_data_json["messages"]][1:] == [answer, "Go on."]
    expect(page.locator(".timings").last).to_have_text(re.compile(r" [1-9]\d* cached"))
    expect(page.locator("#hits")).to_have_text(re.compile(r"[1-9]\d*%"))


def test_markup_stays_text(page):
    add_to_requests(page, grammar=f"root ::= {json.dumps(MARKUP)}")
    say(page, MARKUP)
    for selector in (".user", ".assistant .text", "#model"):
        expect(page.locator(selector)).to_have_text(MARKUP)
    expect(page.locator("img, #turns b")).to_have_count(0)


def test_stop_frees_the_slot(page):
    add_to_requests(page, ignore_eos=True)
    say(page, "Hello")
    expect(page.locator("#headline")).to_have_text("Answering 1 request")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".timings")).to_contain_text("stopped")
    expect(page.locator("#slots-note")).to_have_text("0 of 2 busy")


def test_a_refusal_is_shown_in_the_servers_words(page):
    say(page, "word " * 5000)
    expect(page.locator(".error")).to_contain_text("Shorten the prompt")


def test_it_says_why_a_request_waits(page, root):
    body = {"prompt": "a", "n": 2, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{root}/completion", json=body, headers={"X-Api-Key": KEY}, trust_env=False, timeout=60):
        say(page, "Hello")
        expect(page.locator("#headline")).to_have_text("Every slot is busy")
        expect(page.locator("#queue")).to_have_text("1")
        expect(page.locator("#slots .answering")).to_have_count(2)
    expect(page.locator(".assistant .text")).not_to_be_empty()


@pytest.mark.parametrize(
    ("state", "queued", "headline"),
    [("preempted", 0, "The KV pool is full"), ("prompt", 0, "Reading 1 prompt"), ("generating", 3, "Waiting for room")],
)
def test_it_names_the_other_causes_of_slowness(page, state, queued, headline):
    def with_a_slow_request(route):
        status = route.fetch().json()
        tokens = {"prompt_tokens": 900, "cached_tokens": 32, "computed_tokens": 100, "generated_tokens": 0}
        status["slots"] = [{"id": 0, "state": state, "queued_s": 0.1, "age_s": 4.0, **tokens}]
        status["queue"] |= {"length": queued, "oldest_wait_s": 100.0 * queued}
        route.fulfill(json=status)

    page.route("**/status", with_a_slow_request)
    expect(page.locator("#headline")).to_have_text(headline)


@pytest.mark.parametrize(
    ("kind", "headline", "title"),
    [
        ("states", "Every state is in use", "Recurrent states 8"),
        ("window_pages", "The window pool is full", "Window pool 256 tokens"),
    ],
)
def test_it_shows_windows_and_states_on_a_model_that_has_them(page, kind, headline, title):
    def short_of_them(route):
        status = route.fetch().json() | {kind: {"total": 8, "held": 6, "cached": 2}, "shortage": kind}
        status["snapshots"] = {"count": 2, "bytes": 40 << 20}
        status["queue"] |= {"length": 1, "oldest_wait_s": 100.0}
        route.fulfill(json=status)

    expect(page.locator("#pool-note")).not_to_be_empty()
    expect(page.locator("#snapshots-card")).to_be_hidden()
    page.route("**/status", short_of_them)
    expect(page.locator("#headline")).to_have_text(headline)
    expect(page.locator("#snapshots-card")).to_have_text(f"{title} 75% in use25% in 2 snapshots (40 MiB)")


def test_it_says_when_the_server_is_gone(page):
    page.route("**/status", lambda route: route.abort())
    expect(page.locator("#headline")).to_have_text("No answer from the server")


def test_it_fits_a_phone_and_follows_dark_mode(page):
    page.set_viewport_size({"width": 340, "height": 700})
    expect(page.locator("#model")).to_have_text(MARKUP)
    say(page, "x" * 300)
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 21, 20)")
