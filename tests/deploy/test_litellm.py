"""A chat model and an encoder behind LiteLLM, unmodified, as docs/deployment.md sets them up."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from tests.server.talk import ROOT
from tests.support.ports import free_port
from tests.support.programs import installed_apart
from tests.support.server import Server, running_server

pytestmark = pytest.mark.slow

MANUAL = (ROOT / "docs" / "deployment.md").read_text()
ENCODER = re.search(r"-hf (\S+) --port 8082", MANUAL)[1]
KEY = "sk-a-key-for-this-test-and-no-other"
# Beside those of the manual. LiteLLM would otherwise fetch these lists.
LOCAL_LISTS = ("ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


@contextmanager
def running_litellm(command, chat, encoder, folder):
    settings = (ROOT / "deploy" / "litellm.yaml").read_text()
    for port, server in ((8081, chat), (8082, encoder)):
        settings = settings.replace(f"http://127.0.0.1:{port}/", f"{server.url}/")
    (folder / "litellm.yaml").write_text(settings)
    environment = dict(re.findall(r"(LITELLM_\w+)=(True)", MANUAL)) | {
        f"LITELLM_LOCAL_{name}": "True" for name in LOCAL_LISTS
    }
    assert environment.keys() >= {"LITELLM_TELEMETRY_DISABLED", "LITELLM_LOCAL_MODEL_COST_MAP"}
    environment |= {"LITELLM_MASTER_KEY": KEY, "PATH": os.environ["PATH"], "HOME": str(folder), "HF_HUB_OFFLINE": "1"}
    port = free_port()
    with open(folder / "log", "w") as log:
        arguments = [command, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(
            arguments, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    proxy = Server(process, folder / "log", f"http://127.0.0.1:{port}")
    try:
        proxy.wait_for(lambda: "Uvicorn running" in proxy.log(), "LiteLLM")
        yield proxy
    finally:
        proxy.stop()


def talk(client, count):
    messages = [{"role": "user", "content": f"Name {count} rivers."}]
    chunks = client.chat.completions.create(model="chat", messages=messages, max_tokens=12, temperature=0, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def embed(client, count):
    passages = [f"Passage {number} is about rivers." for number in range(count)]
    return [entry.embedding for entry in client.embeddings.create(model="embed", input=passages).data]


def test_both_answer_at_once_through_one_address_as_each_does_alone(smollm_q4_0, tmp_path, tmp_path_factory):
    command = installed_apart(
        "litellm", "LITELLM", [re.search(r"litellm\[proxy\]==[\d.]+", MANUAL)[0]], tmp_path_factory
    )
    cpus = sorted(os.sched_getaffinity(0))
    with (
        running_server("-m", smollm_q4_0, "-c", 4096, "--cpu-range", f"{cpus[0]}-{cpus[0]}") as chat,
        running_server("-hf", ENCODER, "--cpu-range", f"{cpus[-1]}-{cpus[-1]}") as encoder,
        running_litellm(command, chat, encoder, tmp_path) as proxy,
        ThreadPoolExecutor(8) as threads,
    ):
        both, chat_alone, encoder_alone = (
            openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) for server in (proxy, chat, encoder)
        )
        assert {model.id for model in both.models.list()} == {"chat", "embed"}
        asked = [(threads.submit(talk, both, count), threads.submit(embed, both, count)) for count in range(1, 5)]
        answers = [(text.result(), vectors.result()) for text, vectors in asked]
        assert answers == [(talk(chat_alone, count), embed(encoder_alone, count)) for count in range(1, 5)]
        assert all(text and len(vectors) == count for count, (text, vectors) in enumerate(answers, 1))
        with pytest.raises(openai.BadRequestError, match=r"input\[1\].* the most is"):
            both.embeddings.create(model="embed", input=["short", "long " * 1000])
        with pytest.raises(openai.APIStatusError):
            embed(both.with_options(api_key="sk-wrong"), 1)
