"""Servers that the dialects' tests share. Answers are greedy, so a stream can be compared with a whole reply."""

import httpx
import pytest

from tests.server.chat.toy_chat import template_text
from tests.server.talk import ACTOR, ROOT, parrot_server, speaking_to
from tests.support.server import running_server

FLAGS = ("-c", 2048, "-np", 8, "-t", 1, "--temp", 0, "-a", "smol")


@pytest.fixture(scope="package")
def chat_server(smollm_q4_0):
    with running_server("-m", smollm_q4_0, *FLAGS, "--embeddings", "--pooling", "mean") as server:
        yield server


@pytest.fixture(scope="package")
def thinking_server(smollm_q4_0):
    """Its template opens the thoughts, and the budget closes them, so that even this model thinks."""
    template = ("--chat-template", template_text("hermes"), "--chat-template-kwargs", '{"always_think": true}')
    with running_server("-m", smollm_q4_0, *FLAGS, *template, "--reasoning-budget", 4) as server:
        yield server


@pytest.fixture(scope="package")
def chat_http(chat_server):
    with httpx.Client(base_url=chat_server.url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="package")
def parrot(tiny_model):
    """Its alias has slashes, like the default one, which is a path."""
    with parrot_server(tiny_model, "-c", 4096, "-np", 4, "-a", "/models/a b/parrot.gguf,z/y:Q4", "--metrics") as server:
        yield server


@pytest.fixture(scope="package")
def actor(tiny_model):
    """It can think and call tools, and it says a request's `cache_salt` unless the sampler objects."""
    flags = ("-m", tiny_model, "-c", 4096, "-np", 4, "--chat-template", template_text("hermes"))
    with running_server(*flags, command=ACTOR, cwd=ROOT) as server, speaking_to(server):
        yield server
