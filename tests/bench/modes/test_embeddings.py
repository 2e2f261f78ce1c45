"""`manyslot bench embeddings` and `manyslot plan`, given an encoder."""

import shlex
import subprocess

import pytest

from manyslot.bench.load.servers import MANYSLOT
from manyslot.native.convert.conversion import converted
from tests.support.encoders import POSITIONS, WIDTH, write_bert_checkpoint


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # the kernels' cache stays the user's
        patch.setenv("MANYSLOT_CACHE", str(tmp_path))
        return converted(write_bert_checkpoint(tmp_path / "checkpoint"), "small", "Q8_0")


def test_passages_are_embedded(bench, encoder):
    embedded = bench("embeddings", "-m", encoder, "-t", 1, "--tokens", 40, "--seconds", 0.01, "--rounds", 1)
    assert embedded.status == 0, embedded.err
    [finding] = embedded.results.findings
    assert finding.values["passages_per_second"] > 0


@pytest.mark.slow
def test_passages_have_the_asked_length_and_a_peer_gets_a_ratio(bench, encoder):
    load = "--tokens", 40, "--inputs", 32, "--seconds", 0.01, "--rounds", 1
    ours, peer = bench("embeddings", "-m", encoder, "-t", 1, *load, "--peer", shlex.join(MANYSLOT)).results.findings
    assert ours.values["tokens_per_second"] / ours.values["passages_per_second"] == pytest.approx(40, rel=0.15)
    assert peer.values["manyslot_ratio"] == ours.values["tokens_per_second"] / peer.values["tokens_per_second"]


def test_plan_says_what_an_encoder_takes_and_gives(encoder):
    done = subprocess.run([*MANYSLOT, "plan", "-m", encoder, "-c", "100"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"{WIDTH} values for each input" in done.stdout
    assert f"at most 100 tokens (-c allows up to {POSITIONS})" in done.stdout
