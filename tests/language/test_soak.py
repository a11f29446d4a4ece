"""Mixed requests on all routes, from clients of which some leave, stall, or send damaged schemas, images and sound.

There are 400, or 10,000 with FLOWG_TEST_ALL=1. The right answer to a request is the one that it gets from an idle
server, which the tests of each route hold to their references.
"""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import tiny
import triton_client
from command import EVERYTHING
from parrot import SCHEMAS, SIDE, write_parrot
from server import serving
from test_graphs import ONNX, write_onnx
from test_pictures import MMPROJ, TEMPLATE, inline, png
from tiny_encoders import chirps, write_bert, write_whisper

REQUESTS, CLIENTS = 10_000 if EVERYTHING else 400, 24
# What the allocator, the KV caches and the stored responses may still gain once the first half has warmed them.
SLACK_BYTES = 32 << 20
TEXTS = {"arguments", "content", "delta", "prompt", "reasoning_content", "text"}
NUMBERS = {"data", "embedding", "input_tokens", "relevance_score", "tokens"}


class Request(NamedTuple):
    path: str
    body: bytes | None
    headers: dict[str, str] = {}


def write_seer(path):
    controls = ["<|im_end|>", "<start_of_image>", "<end_of_image>", "<image_soft_token>"]
    with mock.patch.multiple(tiny, WIDTH=32, HEAD=8):
        return tiny.write_gguf(path, "gemma3", {"tokenizer.chat_template": TEMPLATE}, controls=controls)


def post(path, **fields):
    return Request(path, json.dumps(fields).encode())


def chat(model, content, **fields):
    fields = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 24} | fields
    return post("/v1/chat/completions", model=model, **fields)


def shown(image):
    return chat("seer", [{"type": "image_url", "image_url": {"url": image}}])


def held_to(schema, words="x"):
    return chat("seer", words, response_format={"type": "json_schema", "json_schema": {"name": "it", "schema": schema}})


def heard(sound, format=b"json"):
    head = b'--cut\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
    body = head % (b"file", sound) + head % (b"response_format", format) + b"--cut--\r\n"
    return Request("/v1/audio/transcriptions", body, {"Content-Type": "multipart/form-data; boundary=cut"})


def good_requests(seed):
    rng = random.Random(seed)
    words = " ".join(rng.choices(tiny.PROSE[0].split(), k=rng.randint(2, 9)))
    greedy, messages = {"model": "seer", "temperature": 0}, [{"role": "user", "content": words}]
    tools = [{"type": "function", "function": {"name": name, "parameters": own}} for name, own in SCHEMAS.items()]
    ids = rng.choices(range(3), k=4 + 4 * seed)
    return [
        chat("seer", words),
        chat("seer", words, stream=True, max_tokens=100, ignore_eos=True),
        chat("parrot", words, tools=tools, max_tokens=60, stream=seed % 2 == 0, chat_template_kwargs={"cue": "C"}),
        held_to(SIDE, words),
        shown(inline(png(seed))),
        post("/v1/completions", prompt=words, n=2, logprobs=2, **greedy),
        post("/v1/responses", input=words, max_output_tokens=24, **greedy),
        post("/v1/messages", messages=messages, max_tokens=24, stream=seed % 2 == 0, **greedy),
        post("/v1/messages/count_tokens", model="seer", messages=messages),
        post("/tokenize", model="seer", content=words),
        post("/apply-template", model="parrot", messages=messages),
        post("/v1/embeddings", input=[words[start:] for start in range(1 + seed)]),
        post("/v1/rerank", query=words, documents=tiny.PROSE),
        heard(chirps(0.5 + 0.3 * seed, 1000 + 2000 * seed), [b"json", b"verbose_json"][seed % 2]),
        post(
            "/v2/models/lookup/infer",
            inputs=[{"name": "ids", "datatype": "INT64", "shape": [1 + seed, 4], "data": ids}],
        ),
    ]


# Each with its status, and a word of its cause.
BAD_REQUESTS = [
    (held_to({"type": "nothing"}), 400, "response_format"),
    (held_to({"$ref": "#/$defs/absent"}), 400, "response_format"),
    (held_to({"type": "string", "pattern": "("}), 400, "response_format"),
    (shown(inline(b"no image")), 400, "image"),
    (shown("http://127.0.0.1:1/cat.png"), 400, "--fetch-from"),
    (heard(b"no sound"), 400, "file"),
    (chat("absent", "x"), 404, "absent"),
    (chat("seer", "x" * 600), 400, "context"),
    (post("/v1/embeddings", input=[9999]), 400, "9999"),
    (Request("/v2/models/lookup/infer", *triton_client.request({"ids": np.full((1, 4), 7)})), 400, "outside"),
    (Request("/v1/messages", b'{"model": "seer", '), 400, "JSON"),
]


def damaged(rng):
    """A request that may or may not be usable."""

    def changed(data, reach):
        data = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(min(reach, len(data)))] = rng.randrange(256)
        return bytes(data[: rng.choice([len(data), rng.randrange(len(data))])])

    kind = rng.randrange(3)
    if kind == 0:
        return shown(inline(changed(png(0), 999)))
    if kind == 1:
        return heard(changed(chirps(0.2), 44))
    keywords = (
        "type enum const items properties required anyOf $ref minimum maxLength pattern format multipleOf".split()
    )
    values = ["string", "array", "#", "[a-", 0, -1, 1e300, 10**9, [], {}, [{}], SIDE, None, True]
    return held_to({rng.choice(keywords): rng.choice(values) for _ in range(3)})


def essence(body):
    """The texts and the numbers of an answer, whether that is one object or a stream."""
    texts, numbers = [], []

    def gather(value, key):
        if isinstance(value, dict):
            for name in value.keys() - {"usage", "timings", "logprobs"}:
                gather(value[name], name)
        elif isinstance(value, list):
            for item in value:
                gather(item, key)
        elif isinstance(value, str) and key in TEXTS:
            texts.append((key, value))
        elif isinstance(value, int | float) and key in NUMBERS:
            numbers.append(value)

    lines = [line.removeprefix(b"data: ") for line in body.splitlines()]
    gather([json.loads(line) for line in lines if line.startswith(b"{")], None)
    return {name: "".join(text for key, text in texts if key == name) for name in TEXTS}, numbers


def ask(server, request, stalls=0.0):
    """The status and the body. A client that stalls does so before its last byte, and before it reads."""
    headers = request.headers | {"Content-Length": str(len(request.body))}
    with closing(server.send(request.path, request.body[:-1], **headers)) as connection:
        time.sleep(stalls)
        connection.send(request.body[-1:])
        time.sleep(stalls)
        response = connection.getresponse()
        return response.status, response.read()


def leave(server, request, rng):
    headers, sent = request.headers | {"Content-Length": str(len(request.body))}, rng.choice([None, None, -5])
    with closing(server.send(request.path, request.body[:sent], **headers)):
        time.sleep(rng.random() / 50)


def cause(body):
    error = json.loads(body)["error"]
    return error if isinstance(error, str) else error["message"]


def test_each_request_gets_its_own_answer_or_its_cause_and_memory_stays_flat(tmp_path):
    models = [write_seer(tmp_path / "seer.gguf"), write_parrot(tmp_path / "parrot.gguf")]
    models += [write_bert(tmp_path / "embedder"), write_bert(tmp_path / "reranker", reranks=True)]
    models += [write_whisper(tmp_path / "whisper"), write_onnx(tmp_path / "lookup.onnx", ONNX["lookup"])]
    with serving(*map(str, models), "--mmproj", str(MMPROJ), "--device", "cpu", "--ctx", "512") as server:
        good = [request for seed in range(6) for request in good_requests(seed)]
        alone = [ask(server, request) for request in good]
        assert [body for status, body in alone if status != 200] == []
        expected = [essence(body) for _, body in alone]
        assert all(any(texts.values()) or numbers for texts, numbers in expected)
        # Most answers differ, so one that went to the wrong client would show.
        assert len(set(map(str, expected))) > len(good) / 2

        def visit(seed):
            rng = random.Random(seed)
            [manner] = rng.choices(["good", "stalls", "leaves", "bad", "damaged"], [5, 1, 2, 1, 2])
            index = rng.randrange(len(good))
            if manner == "leaves":
                leave(server, good[index], rng)
            elif manner == "bad":
                request, wanted, word = rng.choice(BAD_REQUESTS)
                status, body = ask(server, request)
                assert status == wanted and word in cause(body), (seed, body)
            elif manner == "damaged":
                status, body = ask(server, damaged(rng))
                assert status == 200 or status == 400 and cause(body), (seed, body)
            else:
                status, body = ask(server, good[index], rng.random() / 2 * (manner == "stalls"))
                (texts, numbers), (own_texts, own_numbers) = essence(body), expected[index]
                assert (status, texts, numbers) == (200, own_texts, pytest.approx(own_numbers, abs=2e-5)), (seed, body)
            return manner

        manners, resident = Counter(), []
        with ThreadPoolExecutor(CLIENTS) as clients:
            for seeds in np.array_split(range(REQUESTS), 4):
                manners.update(clients.map(visit, seeds.tolist()))
                server.await_requests(0)
                resident.append(server.resident_bytes())
        print(manners, [f"{size >> 20} MiB" for size in resident])
        assert resident[-1] - max(resident[:2]) < SLACK_BYTES
        assert server.metric("flowg_requests_total", status=500) == 0
        assert [line for line in server.log if not line.startswith(("GET ", "POST ", "the upload: "))] == []
