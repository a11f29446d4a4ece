"""Damaged requests to the routes that generate text get an answer or a 400, and leave nothing behind."""

import copy
import json
import random
from contextlib import closing

import pytest
from command import EVERYTHING
from parrot import SIDE

FUNCTION = {"name": "f", "description": "d", "parameters": SIDE, "strict": True}
CALL = {"name": "f", "arguments": '{"side": "left"}'}
PART = {"type": "text", "text": "Go."}
CHAT = {
    "messages": [
        {"role": "user", "content": [PART]},
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"id": "1", "function": CALL}]},
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": SIDE}},
}
BODIES = {
    "/v1/chat/completions": CHAT | {"n": 2, "logprobs": True, "top_logprobs": 1, "logit_bias": {"1": 1}, "stop": ["a"]},
    "/v1/completions": {
        "prompt": ["a", [1, 2]],
        "echo": True,
        "logprobs": 1,
        "n": 2,
        "guided_regex": "a+",
        "stream": True,
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [PART]},
            {"type": "reasoning", "summary": [PART]},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "Done."},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "text": {"format": {"type": "json_object"}},
        "stream": True,
    },
    "/v1/messages": {
        "system": [PART],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"side": "left"}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [PART]}, PART]},
        ],
        "tools": [{"name": "f", "input_schema": SIDE}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "adaptive"},
    },
    "/tokenize": CHAT | {"with_pieces": True},
    "/detokenize": {"tokens": [1, 2]},
}
ODD = [None, True, 0, -1, 1.5, 2**64, "", "\0é", "\ud800", "<|im_end|>", "assistant", [], [[]], {}, {"$ref": "#"}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("path", BODIES)
def test_mutants(parrot, path):
    rng, statuses = random.Random(1), set()
    for _ in range(2000 if EVERYTHING else 80):
        body = json.loads(json.dumps(BODIES[path]))
        for _ in range(rng.randrange(3)):
            (parent, key), (other, name) = rng.choices(list(places(body)), k=2)
            parent[key] = copy.deepcopy(rng.choice([*ODD, *[other[name]] * 5]))
        limit = {"max_tokens": 3} if path.startswith("/v1") else {}
        with closing(parrot.send(path, json.dumps(body | limit).encode())) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        assert response.status in (200, 400) and "server_error" not in text, (body, text)
        statuses.add(response.status)
    assert statuses == {200, 400}
    parrot.await_requests(0)
