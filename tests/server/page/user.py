"""What a user does in a tab of the page."""

import json
from pathlib import Path

from playwright.sync_api import expect

KEY, PREFIX = "open-sésame", "/llm"
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b>'


class Tab:
    def __init__(self, page):
        self.page, self.script, self.sent = page, None, []
        self.message = page.get_by_label("Message", exact=True)
        self.questions, self.answers = page.locator(".user"), page.locator(".markdown")
        self.chats = page.locator("#chat-list span")
        self.problem, self.headline = page.locator(".problem"), page.locator("#summary")
        self.is_offline = False
        page.route("**/v1/chat/completions", self._add_script)

    def _add_script(self, route):
        if self.is_offline:
            return route.abort("connectionrefused")
        self.sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(self.sent[-1] | {"cache_salt": self.script}))

    @property
    def last_messages(self):
        return [message["content"] for message in self.sent[-1]["messages"]]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def give_key(self, key):
        self.page.get_by_label("This server needs an API key").last.fill(key)
        self.button("Connect").click()

    def model_says(self, text, hold=False):
        self.script = json.dumps({"say": text, "hold": hold})

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def wait_for_ending(self):
        expect(self.page.locator("#stop")).to_be_hidden()

    def ask(self, question, answer="Fine."):
        self.model_says(answer)
        self.send(question)
        self.wait_for_ending()

    def begin(self, question, answer="So far"):
        """The answer then stays open."""
        self.model_says(answer, hold=True)
        self.send(question)
        expect(self.answers.last).to_have_text(answer)

    def download(self, name):
        with self.page.expect_download() as download:
            self.button(name).click()
        return download.value.suggested_filename, Path(download.value.path()).read_text()
