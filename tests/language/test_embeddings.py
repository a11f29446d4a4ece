"""Embeddings and reranking through the server, against the reference interpreter."""

import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from command import ROOT, SMOLLM2, flowg
from safetensors.numpy import load_file, save_file
from server import KEY, serving
from tiny import PROSE, wordpiece, write_gguf
from tiny_encoders import MOST_TOKENS, WIDTH, write_bert, write_whisper

WORDS = PROSE[0].split()
TEXTS = [" ".join(random.Random(seed).choices(WORDS, k=1 + seed % 9)) for seed in range(40)]
LONG = "the cat " * MOST_TOKENS


def reference(command, model, *words, texts):
    lines = flowg(command, model, *words, "--device", "ref", text="\n".join(texts)).splitlines()
    return np.array([json.loads(line) for line in lines])


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    write_bert(folder / "embedder")
    write_bert(folder / "raw", normalizes=False)
    write_bert(folder / "reranker", reranks=True)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(*(str(folder / name) for name in ("embedder", "raw", "reranker")), "--device", "cpu") as server:
        yield server


def embed(server, input, model="embedder", **options):
    answer = server.client.embeddings.create(model=model, input=input, **options)
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return np.array([item.embedding for item in answer.data])


def test_every_form_of_input_gives_the_interpreters_embeddings(server, folder):
    expected, ids = reference("embed", folder / "embedder", texts=TEXTS), [wordpiece().encode(t).ids for t in TEXTS]
    # The client asks for base64 unless it is told otherwise.
    close(embed(server, TEXTS), expected)
    close(embed(server, TEXTS, encoding_format="float"), expected)
    close(embed(server, TEXTS[3]), expected[3:4])
    close(embed(server, ids), expected)
    close(embed(server, ids[3]), expected[3:4])
    answer = server.client.embeddings.create(model="owner/embedder", input=TEXTS, user="ann")
    openai.types.CreateEmbeddingResponse.model_validate(answer.to_dict())
    assert answer.model == "embedder"
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, ids))
    prompted = reference("embed", folder / "embedder", "--prompt-name", "query", texts=TEXTS[:2])
    close(embed(server, TEXTS[:2], extra_body={"prompt_name": "query"}), prompted)


def test_fewer_dimensions_are_the_first_and_stay_normalized(server, folder):
    first = reference("embed", folder / "embedder", texts=TEXTS[:3])[:, :8]
    close(embed(server, TEXTS[:3], dimensions=8), first / np.linalg.norm(first, axis=1, keepdims=True))
    close(embed(server, TEXTS[:3], "raw", dimensions=8), reference("embed", folder / "raw", texts=TEXTS[:3])[:, :8])


def test_a_long_text_is_cut_only_if_the_request_allows_it(server, folder):
    with pytest.raises(openai.BadRequestError) as refused:
        embed(server, ["the", LONG])
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "input[1]")
    close(embed(server, LONG, extra_body={"truncate": True}), reference("embed", folder / "embedder", texts=[LONG]))
    short = reference("embed", folder / "embedder", "--ctx", 7, texts=[LONG])
    close(embed(server, LONG, extra_body={"truncate_prompt_tokens": 7}), short)


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("embeddings", {"input": None}, "input"),
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": ["a", 1]}, "input"),
        ("embeddings", {"input": ["a"] * 4097}, "input"),
        ("embeddings", {"input": [[1], []]}, "input[1]"),
        ("embeddings", {"input": [9999]}, "input[0]"),
        ("embeddings", {"input": "a" * 2**20 + "a", "truncate": True}, "input[0]"),
        ("embeddings", {"dimensions": WIDTH + 1}, "dimensions"),
        ("embeddings", {"dimensions": 0}, "dimensions"),
        ("embeddings", {"encoding_format": "int8"}, "encoding_format"),
        ("embeddings", {"prompt_name": "passage"}, "prompt_name"),
        ("embeddings", {"input_type": "query"}, "input_type"),
        ("embeddings", {"model": "reranker"}, "model"),
        ("embeddings", {"model": None}, "model"),
        ("rerank", {"query": None}, "query"),
        ("rerank", {"documents": [{"image": "cat.png"}]}, "documents"),
        ("rerank", {"documents": [LONG], "truncation": False}, "documents[0]"),
        ("rerank", {"top_n": -1}, "top_n"),
        ("rerank", {"rank_fields": ["title"]}, "rank_fields"),
        ("rerank", {"max_tokens_per_doc": 5}, "max_tokens_per_doc"),
        ("rerank", {"model": "embedder"}, "model"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(server, route, fields, param):
    usual = {"embeddings": {"model": "embedder", "input": "a"}, "rerank": {"query": "a", "documents": ["a"]}}[route]
    status, answer = server.post(f"/v1/{route}", **usual | fields)
    assert (status, answer["error"]["param"]) == (400, param), answer


def test_concurrent_requests_keep_their_own_rows(server, folder):
    expected = reference("embed", folder / "embedder", texts=TEXTS)
    picks = [random.Random(seed).choices(range(len(TEXTS)), k=1 + seed % 4 * 150) for seed in range(48)]
    with ThreadPoolExecutor(16) as clients:
        answers = clients.map(lambda own: embed(server, [TEXTS[index] for index in own]), picks)
        for own, rows in zip(picks, answers, strict=True):
            close(rows, expected[own])


def test_a_text_that_overflows_the_model_fails_only_its_own_request(tmp_path):
    path = write_bert(tmp_path / "embedder") / "model.safetensors"
    tensors = load_file(path)
    tensors["embeddings.word_embeddings.weight"][wordpiece().token_to_id("1")] = np.inf
    save_file(tensors, path)
    with serving(path.parent, "--device", "cpu") as server, ThreadPoolExecutor(8) as clients:
        inputs = [TEXTS * 20 + ["1"] * (n % 2) for n in range(16)]
        assert [*clients.map(lambda input: server.post("/v1/embeddings", input=input)[0], inputs)] == [200, 500] * 8


def test_a_ranking_has_the_interpreters_scores_in_each_dialect(server, folder):
    documents = [*TEXTS[:9], LONG]
    scores = reference("rerank", folder / "reranker", "the cat", texts=documents)
    order = list(np.argsort(-scores, kind="stable"))

    answer = server.client.post("/rerank", cast_to=object, body={"query": "the cat", "documents": documents})
    assert [result["index"] for result in answer["results"]] == order
    assert [result["document"]["text"] for result in answer["results"]] == [documents[index] for index in order]
    close([result["relevance_score"] for result in answer["results"]], scores[order])
    pairs = [len(wordpiece().encode("the cat", text).ids) for text in documents]
    assert (answer["model"], answer["usage"]["total_tokens"]) == ("reranker", sum(min(n, MOST_TOKENS) for n in pairs))

    cohere = {"documents": [{"text": text, "id": "x"} for text in documents], "top_n": 3, "return_documents": False}
    _, answer = server.post("/v2/rerank", model="reranker", query="the cat", max_tokens_per_doc=4096, **cohere)
    assert [list(result) for result in answer["results"]] == [["index", "relevance_score"]] * 3
    assert [result["index"] for result in answer["results"]] == order[:3]

    _, answer = server.post("/rerank", query="the cat", texts=documents)
    close([result["score"] for result in answer], scores[order])
    assert server.post("/v1/rerank", query="the cat", documents=[])[1]["results"] == []


def test_a_language_model_gives_embeddings_if_it_is_asked_to_or_its_file_says_how(tmp_path):
    plain, pooled = write_gguf(tmp_path / "a.gguf"), write_gguf(tmp_path / "b.gguf", metadata={".pooling_type": 3})
    expected = reference("embed", plain, "--ctx", 64, texts=TEXTS[:3])
    with serving(plain, str(write_whisper(tmp_path / "w")), "--embeddings", "--device", "cpu", "--ctx", "64") as server:
        np.testing.assert_allclose(embed(server, TEXTS[:3], "a"), expected, atol=5e-3)
    with serving(pooled, "--device", "cpu", "--ctx", "64") as server:
        np.testing.assert_allclose(embed(server, TEXTS[:3], "any"), expected, atol=5e-3)
        assert server.complete("x", 2, extra_body={"ignore_eos": True}).usage.completion_tokens == 2


@pytest.mark.slow
def test_the_example_of_retrieval_answers_from_the_right_file(tmp_path):
    facts = {
        "boats.md": "The ferry to Hamna leaves at noon.",
        "cats.txt": "Our cat is called Pepper.",
        "x.md": PROSE[1],
    }
    for name, fact in facts.items():
        (tmp_path / name).write_text(fact)
    models = [SMOLLM2, "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
    with serving(*(f"hf:{model}" for model in models), "--device", "cpu") as server:
        environment = os.environ | {"OPENAI_BASE_URL": str(server.client.base_url), "FLOWG_API_KEY": KEY}
        command = [sys.executable, ROOT / "examples/retrieval.py", tmp_path, "What is our cat called?"]
        said = subprocess.check_output(command, env=environment, text=True)
    assert "Pepper" in said and f"Sources: {tmp_path / 'cats.txt'}" in said
