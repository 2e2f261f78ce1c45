"""lm-evaluation-harness, unmodified, against our server and against transformers on the same checkpoint."""

import json
import os
import subprocess

import numpy as np
import pytest

from tests.support.models import SMOLLM_REPO
from tests.support.server import running_server

pytestmark = [pytest.mark.slow, pytest.mark.skipif("LM_EVAL" not in os.environ, reason="needs LM_EVAL")]

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Iceland": "Reykjavík", "Togo": "Lomé", "Fiji": "Suva"}
CHOICES = list(CAPITALS.values())
DOCUMENTS = [
    {
        "question": f"The capital of {country} is",
        "answer": CHOICES.index(city),
        "story": f"On day {day} we came to {city}, where it rained. We left {country} by boat 🚢, soaked and cheerful.",
    }
    for day, (country, city) in enumerate(CAPITALS.items())
]
TASKS = {
    "choose": {
        **{"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_target": "answer"},
        **{"doc_to_choice": CHOICES, "metric_list": [{"metric": "acc"}]},
    },
    "read": {
        **{"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "story"},
        "metric_list": [{"metric": "byte_perplexity"}],
    },
}


def evaluate(folder, model, arguments):
    """Returns the summary, and what each task's requests were answered."""
    flags = ("--model", model, "--model_args", arguments, "--tasks", ",".join(TASKS), "--include_path", folder)
    flags += ("--device", "cpu", "--batch_size", 8, "--log_samples", "--output_path", folder / model)
    environment = os.environ | {
        "HF_DATASETS_CACHE": str(folder),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "OMP_NUM_THREADS": "1",
    }
    subprocess.run([os.environ["LM_EVAL"], *map(str, flags)], env=environment, check=True, timeout=600)
    (summary,) = (folder / model).rglob("results*.json")
    samples = {task: next((folder / model).rglob(f"samples_{task}*")).read_text().splitlines() for task in TASKS}
    answers = {task: [json.loads(line)["filtered_resps"] for line in lines] for task, lines in samples.items()}
    return json.loads(summary.read_text())["results"], np.array(answers["choose"]), np.array(answers["read"], float)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "documents.json").write_text(json.dumps(DOCUMENTS))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "documents.json")}}}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test", **source, **task}))
    return folder


@pytest.fixture(scope="module")
def reference(tasks):
    return evaluate(tasks, "hf", f"pretrained={SMOLLM_REPO},dtype=float32")


@pytest.mark.parametrize("engine", ["native", "llama.cpp"])
def test_local_completions_agrees_with_transformers(engine, tasks, reference, smollm_f16, tmp_path):
    for task in tasks.glob("*.yaml"):
        (tmp_path / task.name).symlink_to(task)
    with running_server("-m", smollm_f16, "-c", 2048, "-t", 1, "--engine", engine) as server:
        address = f"model={SMOLLM_REPO},base_url={server.url}/v1/completions"
        summary, choices, stories = evaluate(tmp_path, "local-completions", address)
    their_summary, their_choices, their_stories = reference
    choice_error = np.abs(choices[..., 0].astype(float) - their_choices[..., 0].astype(float)).max()
    story_error = np.abs(stories / their_stories - 1).max()
    print(engine, summary, their_summary, f"choices differ by {choice_error:.4f} nats, stories by {story_error:.3%}")
    assert choice_error < 0.05 and story_error < 0.001
    assert np.array_equal(choices[..., 1], their_choices[..., 1]) and len(set(choices[..., 1].flat)) == 2  # is_greedy
    assert summary["choose"]["acc,none"] == their_summary["choose"]["acc,none"]
