"""Log probabilities, biases, several choices, echo and infill, against the table that the model is made of."""

import json

import numpy as np
import pytest
from parrot import LOGPROBS, SCRIPTS, TOKENS, cue
from pytest import approx

ASKED = [{"role": "user", "content": "Go."}]


def logprob(last, token):
    return approx(LOGPROBS[TOKENS.index(last), TOKENS.index(token)], abs=1e-3)


def likeliest(last, count):
    return [TOKENS[token] for token in np.argsort(-LOGPROBS[TOKENS.index(last)])[:count]]


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_of_a_chat(parrot, stream):
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 6, "seed": 1, "stream": stream}
    answer = parrot.client.chat.completions.create(messages=ASKED, **cue("x", temperature=0.7), **options)
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    scored = [one for choice in choices if choice.logprobs for one in choice.logprobs.content]
    text = "".join((choice.delta if stream else choice.message).content or "" for choice in choices)
    assert len(scored) == 6 and b"".join(bytes(one.bytes) for one in scored) == text.encode()
    for last, one in zip(["x", *(one.token for one in scored)], scored, strict=False):
        assert one.logprob == logprob(last, one.token)
        assert [(top.token, top.logprob) for top in one.top_logprobs] == [
            (t, logprob(last, t)) for t in likeliest(last, 3)
        ]


@pytest.mark.parametrize("limit", [0, 1])
def test_prompts_are_scored_as_an_evaluation_harness_asks(parrot, limit):
    texts = ["the cat", "a dog"]
    prompts = [[TOKENS.index(letter) for letter in text] for text in texts]
    answer = parrot.complete(prompts, limit, echo=True, logprobs=1)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (12, 2 * limit)
    for text, choice in zip(texts, answer.choices, strict=True):
        whole, scores = text + "".join(likeliest(text[-1], limit)), choice.logprobs
        assert (choice.text, scores.tokens, choice.finish_reason) == (whole, list(whole), "length")
        assert scores.text_offset == list(range(len(whole)))
        assert scores.token_logprobs == [None, *map(logprob, whole, whole[1:])]
        tops = [
            {one: logprob(last, one) for one in [*likeliest(last, 1), token]}
            for last, token in zip(whole, whole[1:], strict=False)
        ]
        assert scores.top_logprobs == [None, *tops]


def test_a_streamed_echo_with_parts_of_a_character(parrot):
    options = {
        "model": "any",
        "prompt": "é<|im_end|>A",
        "echo": True,
        "logprobs": 0,
        "temperature": 0,
        "max_tokens": 50,
    }
    [whole] = parrot.client.completions.create(**options).choices
    chunks = [chunk.choices[0] for chunk in parrot.client.completions.create(**options, stream=True)]
    assert whole.text == "".join(chunk.text for chunk in chunks) == options["prompt"] + SCRIPTS["A"]
    assert whole.logprobs.tokens[:4] == [r"bytes:\xc3", r"bytes:\xa9", "<|im_end|>", "A"]
    assert whole.logprobs.text_offset[:6] == [0, 1, 1, 11, 12, 16]
    for column in ["tokens", "token_logprobs", "text_offset"]:
        assert [one for chunk in chunks for one in getattr(chunk.logprobs, column)] == getattr(whole.logprobs, column)


def test_more_choices_than_slots(parrot):
    options = {"temperature": 1, "seed": 3, "n": 5}
    answer = parrot.complete(["A", "some words"], 20, **options)
    texts = [choice.text for choice in answer.choices]
    assert [choice.index for choice in answer.choices] == list(range(10)) and answer.usage.prompt_tokens == 11
    assert texts[:5] == [SCRIPTS["A"]] * 5 and len(set(texts[5:])) == 5
    assert texts[7] == parrot.text("some words", 20, temperature=1, seed=5)
    streamed = [""] * 10
    for chunk in parrot.client.completions.create(
        model="any", prompt=["A", "some words"], max_tokens=20, stream=True, **options
    ):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    parrot.await_requests(0)


def test_biases(parrot):
    first, second = likeliest("x", 2)
    assert parrot.text("x", 3, logit_bias={str(TOKENS.index("q")): 100}) == "qqq"
    assert parrot.text("x", 1, logit_bias={str(TOKENS.index(first)): -100}) == second
    assert parrot.text("x", 1, extra_body={"logit_bias": [[first, False]]}) == second


def test_a_suffix_is_filled_in(parrot):
    answer = parrot.complete("ab", suffix="cde")
    assert (answer.choices[0].text, answer.usage.prompt_tokens) == ("filled in", 8)


def test_timings(parrot):
    timings = parrot.post("/v1/completions", prompt="never seen A", temperature=0, max_tokens=4)[1]["timings"]
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (0, 12, 4)
    assert timings["predicted_per_second"] == approx(3000 / timings["predicted_ms"])
    stream = parrot.send("/v1/completions", b'{"prompt": "A", "stream": true}').getresponse().read().decode()
    *_, last, done = stream.strip().split("\n\n")
    assert json.loads(last.removeprefix("data: "))["timings"]["prompt_n"] == 1 and done == "data: [DONE]"


def test_tokens_in_the_forms_of_both_servers(parrot):
    text, ids = "é<|im_end|>a", [TOKENS.index(token) for token in ["\xc3", "\xa9", "<|im_end|>", "a"]]
    assert parrot.post("/tokenize", content=text)[1]["tokens"] == ids
    assert len(parrot.post("/tokenize", content=text, parse_special=False)[1]["tokens"]) == 13
    pieces = parrot.post("/tokenize", content=text, with_pieces=True)[1]["tokens"]
    assert pieces == [
        {"id": id, "piece": piece} for id, piece in zip(ids, [[0xC3], [0xA9], "<|im_end|>", "a"], strict=True)
    ]
    counted = parrot.post("/tokenize", prompt="a b", return_token_strs=True)[1]
    assert (counted["count"], counted["max_model_len"], counted["token_strs"]) == (3, 2048, ["a", "Ġ", "b"])
    assert parrot.post("/detokenize", tokens=ids)[1] == {"content": text, "prompt": text}
    chat = parrot.post("/tokenize", messages=ASKED)[1]["tokens"]
    assert (
        parrot.post("/detokenize", tokens=chat)[1]["prompt"]
        == parrot.post("/apply-template", messages=ASKED)[1]["prompt"]
    )
    assert parrot.post("/detokenize", tokens=[len(TOKENS)])[0] == 400
