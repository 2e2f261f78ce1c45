"""A real server with a key and a prefix, whose model plays a script, and Chromium with the page open."""

import json
import shutil
import sys
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.chat.toy_chat import template_text
from tests.server.page.user import KEY, MARKUP, PREFIX, Tab
from tests.server.talk import ROOT
from tests.support.server import running_server

PLAYER = (sys.executable, "-c", "from manyslot.server.main import main; main(backend='tests.server.page.player:load')")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def root(tiny_model):
    flags = ("-m", tiny_model, "-a", MARKUP, "-c", 2048, "-np", 2, "--max-queue", 3, "--api-key", KEY)
    flags += ("--api-prefix", PREFIX, "--chat-template", template_text("hermes"))
    with running_server(*flags, command=PLAYER, cwd=ROOT, wait_until_healthy=False) as server:
        server.url += PREFIX
        server.wait_for(server.is_healthy, "/health")
        yield server.url


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture
def open_tab(browser, root):
    """Tabs share their storage. Each must throw nothing, break no policy, and ask nothing of another host."""
    context, faults = browser.new_context(reduced_motion="reduce"), []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    context.on("request", lambda request: request.url.startswith(root) or faults.append(request.url))

    def open_tab(key=KEY):
        tab = Tab(context.new_page())
        tab.page.goto(root)
        if key:
            tab.give_key(key)
            expect(tab.message).to_be_focused()
        return tab

    yield open_tab
    context.close()
    assert not faults


@pytest.fixture
def tab(open_tab):
    return open_tab()


@pytest.fixture
def others(root):
    """Other users' requests, each of which stays open until the block ends."""

    @contextmanager
    def others(requests, prompt_tokens=8):
        address, script = urlsplit(root), json.dumps({"say": "a", "hold": True})
        with ExitStack() as connections:
            for index in range(requests):  # one by one, since a request with many prompts would give way to the page's
                body = {"prompt": [100 + index] * prompt_tokens, "stream": True, "cache_salt": script}
                connection = connections.enter_context(closing(HTTPConnection(address.netloc)))
                connection.request("POST", f"{address.path}/completion", json.dumps(body), {"X-Api-Key": KEY.encode()})
            yield

    return others
