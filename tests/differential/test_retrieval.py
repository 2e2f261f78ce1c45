"""Trained encoders answer as llama-server does on the same file. LLAMA_SERVER names the binary."""

from contextlib import contextmanager

import httpx
import numpy as np
import pytest

from manyslot.server.model.hub import fetch_model
from tests.differential.outline import outline
from tests.differential.peer import llama_server
from tests.support.encoders import CROSS_ENCODER, MINILM, cosines
from tests.support.server import running_server

pytestmark = pytest.mark.slow
TEXTS = ["Berlin has 3.5 million inhabitants.", "Cats purr.", "", "Berlin is known for its museums."]
QUERY = "How many people live in Berlin?"


@contextmanager
def both_servers(name, flags, ours=()):
    """Yields a function that sends one body to each, and returns both replies once their outlines agree."""
    flags = "-m", fetch_model(name, None, None, False), "--host", "127.0.0.1", "-t", 1, "-a", "encoder", *flags
    with running_server(*flags, **llama_server()) as peer, running_server(*flags, *ours) as server:

        def send(route, **body):
            replies = [httpx.post(each.url + route, json=body, timeout=120, trust_env=False) for each in (peer, server)]
            assert outline(replies[0], ()) == outline(replies[1], ())
            return [reply.json() for reply in replies]

        yield send


def test_embeddings():
    with both_servers(MINILM, ["--embeddings"]) as send:
        inputs = [*TEXTS, [101, 7592, 102], {"content": [{"type": "text", "text": "Cats purr."}]}]
        theirs, ours = send("/v1/embeddings", input=inputs)
        assert theirs["usage"] == ours["usage"]
        assert cosines(*([entry["embedding"] for entry in reply["data"]] for reply in (theirs, ours))).min() > 0.999
        send("/v1/embeddings", input="a", encoding_format="base64")
        theirs, ours = ([entry["embedding"] for entry in reply] for reply in send("/embedding", content=TEXTS))
        np.testing.assert_allclose(ours, theirs, atol=0.01)
        send("/v1/embeddings", input=[])
        send("/rerank", query="a", documents=["b"])


def test_ranking():
    """Only on llama.cpp's engine do the scores agree: ours gives the document BERT's second token type."""
    with both_servers(CROSS_ENCODER, ["--rerank"], ours=["--engine", "llama.cpp"]) as send:
        theirs, ours = send("/v1/rerank", query=QUERY, documents=TEXTS, top_n=3)
        assert theirs["usage"] == ours["usage"]
        for their, our in zip(theirs["results"], ours["results"], strict=True):
            assert our == {"index": their["index"], "relevance_score": pytest.approx(their["relevance_score"], abs=0.2)}
        send("/rerank", query={"text": QUERY}, texts=TEXTS, return_text=True)
        send("/rerank", query=QUERY, documents=[])
        send("/rerank", documents=TEXTS)
