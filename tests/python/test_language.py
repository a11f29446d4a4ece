"""Generation and embeddings, against the command."""

import json
from concurrent.futures import ThreadPoolExecutor

import command
import flowg
import numpy as np
import pytest
from tiny_encoders import write_bert

PROMPTS = [f"Tell me of {number} things." for number in range(20)]


@pytest.fixture(scope="module")
def llm(language):
    return flowg.load(language, "cpu", slots=4)


def test_it_says_what_the_command_says(language, llm):
    run = ["run", language, "--device", "cpu", "-n", 30, "-p", "Hello"]
    assert llm.chat([{"role": "user", "content": "Hello"}], temperature=0, max_tokens=30) == command.flowg(*run)
    assert llm.generate("Hello", max_tokens=30) == command.flowg(*run, "--raw")
    assert llm.chat("Hello", max_tokens=30, top_k=3, seed=5) == command.flowg(*run, "--top-k", 3, "--seed", 5)
    assert llm.generate(llm.tokenize("Hello"), max_tokens=30) == llm.generate("Hello", max_tokens=30)


def test_lists_streams_and_threads_give_the_same_texts(llm):
    alone = [llm.generate(prompt, max_tokens=20) for prompt in PROMPTS]
    assert len(set(alone)) > 1 and llm.generate(PROMPTS, max_tokens=20) == alone
    assert ["".join(stream) for stream in llm.generate(PROMPTS, max_tokens=20, stream=True)[::-1]] == alone[::-1]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, max_tokens=20), PROMPTS)) == alone
    assert llm.generate(iter(PROMPTS), max_tokens=20) == alone
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS[:3]]
    assert llm.chat(chats, max_tokens=9) == [llm.chat(iter(chat), max_tokens=9) for chat in chats]


def test_a_text_tells_why_it_ended(llm):
    endless = {"max_tokens": 12, "logit_bias": {95: -np.inf}}
    text = llm.generate("Hello", **endless)
    cut = llm.generate("Hello", stop=text[5:8], **endless)
    assert (len(text), text.finish_reason) == (12, "length")
    assert (cut, cut.finish_reason) == (text[: text.index(text[5:8])], "stop")
    assert llm.generate("Hello", max_tokens=0) == ""


def test_streams_that_are_dropped_free_their_slots(llm):
    for prompt in PROMPTS:
        next(llm.generate(prompt, stream=True, logit_bias={95: -np.inf}))
    with llm.generate("Hello", stream=True, max_tokens=3, logit_bias={95: -np.inf}) as stream:
        assert len("".join(stream)) == 3


def test_answers_keep_to_a_schema_or_a_grammar(llm):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    assert json.loads(llm.chat("Hello", schema=schema, temperature=1, seed=1)) in ({"n": 1}, {"n": 2})
    assert {llm.chat("Hello", regex="yes|no"), llm.chat("Hello", grammar='root ::= "yes" | "no"')} <= {"yes", "no"}


def test_faults_are_named(llm):
    for call, kind, word in [
        (lambda: llm.chat("Hello", temperature=-1), ValueError, "temperature"),
        (lambda: llm.chat("Hello", max_new_tokens=1), TypeError, "max_tokens"),
        (lambda: llm.chat([{"content": "Hello"}]), ValueError, "message 0"),
        (lambda: llm.generate("x" * 5000), ValueError, "context of 4096"),
        (lambda: llm.generate([-1]), ValueError, "-1 is no token"),
        (lambda: llm.detokenize([999]), ValueError, "999"),
        (lambda: llm.generate([1, 999]), ValueError, "999"),
        (lambda: llm.chat("Hello", schema={"not": {}}), ValueError, "not"),
    ]:
        with pytest.raises(kind, match=word):
            call()


def test_embeddings_and_scores_are_the_commands(tmp_path):
    texts = ["the cat sat on the mat", "a user asks", "12"]
    for folder, reranks in ((tmp_path / "a", False), (tmp_path / "b", True)):
        write_bert(folder, reranks=reranks)
        model, words = flowg.load(folder, "cpu"), ["rerank", folder, "cat"] if reranks else ["embed", folder]
        expected = [json.loads(line) for line in command.flowg(*words, text="\n".join(texts)).splitlines()]
        np.testing.assert_allclose(model.rerank("cat", texts) if reranks else model.embed(texts), expected, 1e-4, 1e-6)
    model = flowg.load(tmp_path / "a", "cpu")
    assert model.embed(texts[0]).shape == model.embed([]).shape[1:] == model.embed(texts).shape[1:]
