"""Every relative link in the Markdown files leads to a file, and its anchor to a heading."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """GitHub lowers a heading, drops its punctuation, and joins its words with hyphens."""
    parsed = tokens(page)
    headings = [parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, address):
    link = urlsplit(address)
    if link.scheme:
        return True
    target = page.parent / unquote(link.path) if link.path else page
    return target.exists() and (not link.fragment or link.fragment in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    spans = [span for token in tokens(page) for span in token.children or ()]
    addresses = [span.attrs.get("href") or span.attrs["src"] for span in spans if span.type in ("link_open", "image")]
    assert [address for address in addresses if not resolves(page, address)] == []
