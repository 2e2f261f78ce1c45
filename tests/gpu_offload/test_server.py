"""A real server on the llama.cpp engine answers as llama.cpp does."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from manyslot.gpu_offload.devices import find_devices
from tests.gpu_offload.harness import TOLERANCE, reference
from tests.gpu_offload.models import write_adapter, write_gpt2
from tests.slots.driver import text
from tests.support.server import FROM_THIS_CHECKOUT, running_server

SUBJECTS = ("France", "the moon", "music", "a cat", "winter", "the sea", "bread", "chess")
without_a_gpu = pytest.mark.skipif(bool(find_devices()), reason="this machine has a GPU")


def greedy(server, prompt):
    body = {"prompt": prompt, "n_predict": 12, "temperature": 0, "return_tokens": True, "logit_bias": [[258, False]]}
    reply = httpx.post(f"{server.url}/completion", json=body, timeout=120, trust_env=False)
    assert reply.status_code == 200, reply.text
    return reply.json()["tokens"]


def get(server, path):
    return httpx.get(server.url + path, trust_env=False).json()


def is_greedy(alone, prompt, answer):
    """Each token is llama.cpp's own choice, or ties with it within rounding."""
    alone.reset()
    alone.eval([*prompt, *answer])
    rows = alone.scores[len(prompt) - 1 :][: len(answer)].copy()
    rows[:, 258] = rows.min()
    return all(row.max() - row[token] < TOLERANCE * row.std() for row, token in zip(rows, answer, strict=True))


def manyslot(*flags):
    return subprocess.run([*FROM_THIS_CHECKOUT, *map(str, flags)], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_eight_users_of_a_family_that_the_native_engine_lacks(models, family, tmp_path):
    path = write_gpt2(tmp_path / "gpt2.gguf") if family == "gpt2" else models[family]
    prompts = [f"What I like best about {subject} is" for subject in SUBJECTS]
    with running_server("-m", path, "-c", 1024) as server, ThreadPoolExecutor(8) as users:
        answers = list(users.map(lambda prompt: greedy(server, prompt), prompts))
        assert get(server, "/props")["engine"]["name"] == "llama.cpp"
        assert f"with {8 if family == 'mamba' else 128} slots," in server.log()
        assert f"Engine: llama.cpp (The native engine cannot run a model that has the architecture '{family}')" in (
            server.log()
        )
    with closing(reference(path, logits_all=True)) as alone:
        for prompt, answer in zip(prompts, answers, strict=True):
            assert len(answer) == 12 and is_greedy(alone, alone.tokenize(prompt.encode(), add_bos=False), answer)
        if family == "gpt2":
            assert all(
                alone.detokenize(answer).startswith((b" that", b" the", b" its", b" how", b" it")) for answer in answers
            )


@pytest.mark.parametrize(
    ("change", "engine"),
    [
        *((change, "auto") for change in ("--lora", "--lora-scaled")),
        *((change, engine) for change in ("--override-kv", "--rope-scaling") for engine in ("native", "llama.cpp")),
    ],
)
def test_a_flag_changes_the_answer_as_it_does_in_llama_cpp(models, change, engine, tmp_path):
    path, prompt = models["llama"], list(text("prompt", 50))
    adapter = str(write_adapter(tmp_path / "adapter.gguf", path))
    flags, options = {
        "--lora": ([adapter], {"lora_path": adapter}),
        "--lora-scaled": ([f"{adapter}:-0.5"], {"lora_path": adapter, "lora_scale": -0.5}),
        "--override-kv": (
            ["llama.rope.freq_base=float:10,tokenizer.ggml.add_bos_token=bool:true"],
            {"kv_overrides": {"llama.rope.freq_base": 10.0}},
        ),
        "--rope-scaling": (
            ["yarn", "--rope-scale", 8, "--yarn-orig-ctx", 16],
            {"rope_scaling_type": 2, "rope_freq_scale": 1 / 8, "yarn_orig_ctx": 16},
        ),
    }[change]
    with running_server("-m", path, "-c", 512, "--engine", engine, change, *flags) as server:
        answer = greedy(server, prompt)
        assert len(get(server, "/lora-adapters")) == ("lora" in change)
        tokenised = httpx.post(f"{server.url}/tokenize", json={"content": "", "add_special": True}, trust_env=False)
        assert tokenised.json()["tokens"] == ([256] if change == "--override-kv" else [])
    for settings, agrees in ((options, True), ({}, False)):
        with closing(reference(path, logits_all=True, **settings)) as alone:
            assert is_greedy(alone, prompt, answer) == agrees


@pytest.mark.parametrize("engine", ["native", "llama.cpp"])
def test_yarn_lengthens_the_context(models, engine):
    yarn = "--rope-scaling", "yarn", "--rope-scale", 3, "--yarn-orig-ctx", 4096
    with running_server("-m", models["llama"], "-c", 16384, "--engine", engine, *yarn) as server:
        assert get(server, "/props")["default_generation_settings"]["n_ctx"] == 3 * 4096


@without_a_gpu
def test_a_missing_gpu_is_named_loudly_and_the_native_engine_serves(models):
    with running_server("-m", models["llama"], "-ngl", 99) as server:
        assert greedy(server, [1, 2, 3])
        assert get(server, "/props")["engine"] == {"name": "native"}
        assert "A GPU WAS ASKED FOR, BUT 0 LAYERS ARE OFFLOADED AND THE CPU SERVES. This build has" in server.log()
    assert "(none) This build has" in manyslot("--list-devices").stdout


def test_the_plan_shows_the_layout(models):
    said = manyslot("plan", "-m", models["llama"], "--engine", "llama.cpp", "-ngl", 0, "-c", 8192).stdout
    assert "CPU: layers 0-1 and the output head; weights 1 MiB, KV 4 MiB" in said


def test_the_plan_chooses_the_engine_after_the_overrides(models):
    said = manyslot("plan", "-m", models["llama"], "-ngl", 0, "--override-kv", "llama.rope.dimension_count=int:32")
    assert "Engine: llama.cpp (" in said.stdout and "rotates 32 of" in said.stdout


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("mamba", ["--engine", "native"], "architecture 'mamba'. Start without --engine native"),
        ("llama", ["--lora", "missing.gguf"], "Cannot apply missing.gguf"),
        ("llama", ["--override-kv", "llama.block_count=int:9"], "With --override-kv, which may be the cause"),
        ("mamba", ["--override-kv", "mamba.block_count=int:9"], "llama.cpp cannot load"),
        ("llama", ["--engine", "llama.cpp", "-ngl", 0, "-c", 2**30], "Use a smaller -c"),
        ("llama", ["--override-kv", "llama.block_count=str:x"], "expected int but got str"),
        ("llama", ["--override-kv", "llama.attention.causal=bool:false"], "is an encoder"),
        ("gemma3", ["--engine", "llama.cpp", "-ctv", "q8_0", "-fa", "off"], "Use -fa on"),
        ("llama", ["--rpc", "nonsense"], "--rpc takes HOST:PORT"),
    ],
)
def test_a_start_that_cannot_work_says_why(models, family, flags, message):
    done = manyslot("-m", models[family], "--port", 0, *flags)
    assert done.returncode == 1 and message in done.stderr, done.stderr
