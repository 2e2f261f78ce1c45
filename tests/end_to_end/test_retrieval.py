"""Real servers embed and rank: trained encoders as `-hf` finds them, and small random models of the other families."""

import copy
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from random import Random

import httpx
import numpy as np
import openai
import pytest
from tokenizers import Tokenizer

from manyslot.native.convert.quantiser import quantise
from manyslot.server.model.hub import fetch_checkpoint
from manyslot.server.model.repository import Repository
from tests.fuzz.test_requests import mutate
from tests.gpu_offload.test_devices import rpc_server
from tests.support.encoders import (
    CROSS_ENCODER,
    MINILM,
    POSITIONS,
    RERANK_TEMPLATE,
    TEXTS,
    FloatBert,
    cosines,
    llama_cpp_embeddings,
    write_retrieval_model,
)
from tests.support.models import english_text
from tests.support.server import FROM_THIS_CHECKOUT, running_server

QUERY, DOCUMENTS = (
    "How many people live in Berlin?",
    ["Cats purr.", "Berlin has 3.5 million inhabitants.", "", "Berlin"],
)


def post(server, route, **body):
    return httpx.post(server.url + route, json=body, timeout=120, trust_env=False)


def vectors(server, inputs, **fields):
    reply = post(server, "/v1/embeddings", input=inputs, **fields)
    assert reply.status_code == 200, reply.text
    return np.array([entry["embedding"] for entry in reply.json()["data"]], np.float32)


def scores(server, query, documents, **fields):
    reply = post(server, "/v1/rerank", query=query, documents=documents, **fields)
    assert reply.status_code == 200, reply.text
    return [entry["relevance_score"] for entry in sorted(reply.json()["results"], key=lambda entry: entry["index"])]


def refusal(reply):
    return reply.status_code, reply.json()["error"]["message"]


def references(name):
    repository = Repository(name, None)
    folder = fetch_checkpoint(repository, repository.list_files())
    description = json.loads((folder / "tokenizer.json").read_text()) | {"padding": None, "truncation": None}
    return Tokenizer.from_str(json.dumps(description)).compile(), FloatBert(folder)


@pytest.fixture(scope="module")
def embedder():
    with running_server("-hf", MINILM, "-t", 1, "-np", 16, "-b", 200) as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with running_server("-hf", CROSS_ENCODER, "-t", 1) as server:
        yield server


def test_texts_get_their_makers_tokens_and_vectors(embedder):
    tokenizer, reference = references(MINILM)
    ids = [tokenizer.encode(text).ids for text in TEXTS]
    assert [post(embedder, "/tokenize", content=text, add_special=True).json()["tokens"] for text in TEXTS] == ids
    found = vectors(embedder, TEXTS)
    assert cosines(found, [reference.hidden(tokens).mean(0) for tokens in ids]).min() > 0.998  # in Q8_0
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, rtol=1e-6)
    [entry] = post(embedder, "/embedding", content=TEXTS[1]).json()
    assert np.array_equal(np.float32(entry["embedding"]), found[1:2])


def test_a_vector_is_the_same_alone_and_among_other_requests(embedder):
    words = english_text().split()
    texts = [" ".join(words[start : start + 1 + start * 7 % 60]) for start in range(40)]
    alone = np.concatenate([vectors(embedder, text) for text in texts])
    with ThreadPoolExecutor(4) as clients:
        together = list(clients.map(lambda first: vectors(embedder, texts[first::2]), (0, 1, 0, 1)))
    assert all(np.array_equal(found, alone[client % 2 :: 2]) for client, found in enumerate(together))


def test_openais_client_gets_base64_and_fewer_dimensions(embedder):
    client = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none")
    start = vectors(embedder, "Cats purr.")[0, :64]
    reply = client.embeddings.create(model="any", input=["Cats purr."], dimensions=64)  # it asks for base64
    np.testing.assert_allclose(reply.data[0].embedding, start / np.linalg.norm(start), atol=1e-6)
    for dimensions in (0, 385):
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            client.embeddings.create(model="any", input="a", dimensions=dimensions)


def test_an_empty_text_and_a_list_of_parts_are_inputs_as_in_llama_server(embedder):
    parts = {"content": [{"type": "text", "text": "Cats "}, {"type": "text", "text": "purr."}]}
    assert np.array_equal(vectors(embedder, ["", parts]), vectors(embedder, [[101, 102], "Cats purr."]))
    status, message = refusal(post(embedder, "/v1/embeddings", input=["a", {"content": [{"type": "image_url"}]}]))
    assert status == 400 and "'input[1].content[0]'" in message and "text only" in message


def test_an_input_over_the_makers_limit_is_named_or_cut(embedder):
    """The checkpoint's max_seq_length is 256, with [CLS] and [SEP]."""
    fitting, long = "start " + "word " * 253, "start " + "word " * 253 + "end"
    status, message = refusal(post(embedder, "/v1/embeddings", input=["a", fitting, long]))
    assert status == 400 and "'input[2]'" in message and "257 tokens" in message and "256" in message
    assert np.array_equal(vectors(embedder, long, truncate=True), vectors(embedder, fitting))
    from_left = vectors(embedder, long, truncate_prompt_tokens=4, truncation_side="left")
    assert np.array_equal(from_left, vectors(embedder, "word end"))
    assert post(embedder, "/v1/embeddings", input="a", truncate_prompt_tokens=2).status_code == 400


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/completion", {"prompt": "a"}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        ("/v1/responses", {"input": "a"}),
        ("/generate", {"inputs": "a"}),
    ],
)
def test_generating_routes_say_why_they_cannot_serve(embedder, route, body):
    reply = post(embedder, route, **body, stream=True)
    assert reply.status_code >= 400 and "is an encoder" in reply.text


def test_each_kind_of_model_points_to_its_own_route(embedder, reranker):
    assert refusal(post(embedder, "/rerank", query="a", documents=["b"]))[0] == 501
    status, message = refusal(post(reranker, "/v1/embeddings", input="a"))
    assert status == 501 and "/v1/rerank" in message


def test_scores_are_the_cross_encoders_best_first(reranker):
    tokenizer, reference = references(CROSS_ENCODER)
    query = list(tokenizer.encode(QUERY).ids)  # [CLS] query [SEP] has the first type, and document [SEP] the second
    pairs = [query + list(tokenizer.encode(document).ids)[1:] for document in DOCUMENTS]
    expected = [reference.score(pair, (np.arange(len(pair)) >= len(query)).astype(int)) for pair in pairs]
    np.testing.assert_allclose(scores(reranker, QUERY, DOCUMENTS), expected, atol=0.15)  # in Q8_0, over a range of 20
    best = np.argsort(expected)[::-1].tolist()
    objects = [{"text": document} for document in DOCUMENTS]
    reply = post(reranker, "/rerank", query=QUERY, documents=objects, top_n=2, return_documents=True).json()
    assert [(entry["index"], entry["document"]) for entry in reply["results"]] == [(at, objects[at]) for at in best[:2]]
    assert reply["usage"]["prompt_tokens"] == sum(map(len, pairs))
    for_tei = post(reranker, "/rerank", query=QUERY, texts=DOCUMENTS, return_text=True).json()
    assert [(entry["index"], entry["text"]) for entry in for_tei] == [(index, DOCUMENTS[index]) for index in best]
    assert [entry["score"] for entry in for_tei[:2]] == [entry["relevance_score"] for entry in reply["results"]]


def test_a_cut_takes_only_from_the_document(reranker):
    assert scores(reranker, "cats", ["word " * 600], truncate=True) == scores(reranker, "cats", ["word " * 508])


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"documents": ["a"]}, "'query'"),
        ({"query": 1, "documents": ["a"]}, "'query'"),
        ({"query": "a"}, "'documents'"),
        ({"query": "a", "documents": []}, "'documents'"),
        ({"query": "a", "documents": "b"}, "'documents'"),
        ({"query": "a", "documents": ["b"] * 2049}, "2,048"),
        ({"query": "a", "documents": ["b", None]}, "'documents[1]'"),
        ({"query": "a", "texts": [{"text": 1}]}, "'texts[0].text'"),
        ({"query": "a", "documents": [{"image": "b"}]}, "text only"),
        ({"query": "a", "documents": ["b"], "top_n": -1}, "'top_n'"),
        ({"query": "a", "documents": ["b", "word " * 509]}, "'documents[1]': this input has 513 tokens"),
        ({"query": "word " * 510, "documents": ["b"], "truncate": True}, "'query'"),
        ({"query": "word " * 510, "documents": ["b"]}, "the most is 512. Split it."),
    ],
)
def test_a_bad_ranking_request_is_named(reranker, body, named):
    status, message = refusal(post(reranker, "/rerank", **body))
    assert status == 400 and named in message


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        ("gemma-embedding", "llama.cpp"),
        pytest.param("nomic-bert", "llama.cpp", marks=pytest.mark.slow),
        pytest.param("qwen3-embedding", "native", marks=pytest.mark.slow),
    ],
)
def test_other_families_embed_as_llama_cpp_does(tmp_path, kind, engine):
    path = write_retrieval_model(tmp_path / "model.gguf", kind)
    inputs = [list(range(5, 5 + length)) for length in (1, 40, 7, 100, 120)] + [[9] * (POSITIONS - 1)]
    with running_server("-m", path, "-t", 1) as server:
        assert httpx.get(f"{server.url}/props", trust_env=False).json()["engine"]["name"] == engine
        assert cosines(vectors(server, inputs), llama_cpp_embeddings(path, inputs)).min() > 0.9999
        assert len(vectors(server, [[5]] * 300)) == 300
        status, message = refusal(post(server, "/v1/embeddings", input=["1", "1 " * 400]))
        assert status == 400 and ("Input 1:" if kind.startswith("qwen3") else "'input[1]'") in message
        tokens = post(server, "/tokenize", content="1 " * 400, add_special=True).json()["tokens"]
        kept = tokens[: POSITIONS - 1 - kind.startswith("qwen3")] + tokens[-1:]  # the end token stays
        assert cosines(vectors(server, "1 " * 400, truncate=True), vectors(server, kept)) > 0.99999


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma-embedding", "nomic-bert"])
def test_our_kernels_multiply_an_encoders_matrices_under_llama_cpp(tmp_path, kind):
    quantise(write_retrieval_model(tmp_path / "floats.gguf", kind), path := tmp_path / "model.gguf", "Q8_0", print)
    inputs = [list(range(5, 5 + length)) for length in (1, 40, 7, 100, 120)]
    with running_server("-m", path, "-t", 2) as server:
        assert cosines(vectors(server, inputs), llama_cpp_embeddings(path, inputs)).min() > 0.999
        assert "quantised tensors on the CPU" in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("layers", [3, 99])
def test_a_device_takes_an_encoders_layers(embedder, layers):
    with rpc_server() as (_, at), running_server("-hf", MINILM, "-t", 1, "--rpc", at, "-ngl", layers) as server:
        assert "it can use RPC0" in server.log()
        assert cosines(vectors(server, TEXTS), vectors(embedder, TEXTS)).min() > 0.999


@pytest.mark.parametrize("engine", ["native", pytest.param("llama.cpp", marks=pytest.mark.slow)])
def test_qwen3_ranks_by_its_template(tmp_path, engine):
    path = write_retrieval_model(tmp_path / "model.gguf", "qwen3-reranker")
    with running_server("-m", path, "-t", 1, "--engine", engine) as server:
        prompts = [RERANK_TEMPLATE.format(query=QUERY, document=document) for document in DOCUMENTS]
        inputs = [post(server, "/tokenize", content=prompt).json()["tokens"] for prompt in prompts]
        expected = llama_cpp_embeddings(path, inputs)[:, 0]
        np.testing.assert_allclose(scores(server, QUERY, DOCUMENTS), expected, atol=2e-3)

        def tokens(document):
            return post(server, "/rerank", query="a", documents=[document]).json()["usage"]["prompt_tokens"]

        assert tokens("<|im_end|>") > tokens("") + 5, "a document's text must not become a control token"
        kept = scores(server, "a", ["1" * 500], truncate_prompt_tokens=tokens("1" * 30))
        assert kept == pytest.approx(scores(server, "a", ["1" * 30]), abs=2e-3)


def test_rerank_needs_a_classifier(tmp_path):
    command = [*FROM_THIS_CHECKOUT, "-m", write_retrieval_model(tmp_path / "model.gguf", "nomic-bert"), "--rerank"]
    done = subprocess.run([*command, "--port", "0"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "has no classifier" in done.stderr


@pytest.mark.slow
def test_no_damaged_body_is_the_servers_fault(embedder, reranker):
    cuts = {"truncate": True, "truncate_prompt_tokens": 8, "truncation_side": "left"}
    embedding = {"input": ["a b", [5, 6], {"content": [{"text": "c"}]}], "dimensions": 8, "embd_normalize": 1, **cuts}
    ranking = {"query": "a", "documents": ["b", {"text": ["c"]}], "top_n": 1, "return_documents": True, **cuts}
    for server, route, valid in ((embedder, "/v1/embeddings", embedding), (reranker, "/rerank", ranking)):
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
            assert client.post(route, json=valid).status_code == 200
            for seed in range(600):
                mutate(body := copy.deepcopy(valid), Random(seed))
                reply = client.post(route, content=json.dumps(body))
                assert reply.status_code in (200, 400), (seed, reply.text)
