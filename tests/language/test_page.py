"""The chat page in Chromium."""

import re

import numpy as np
import pytest
from devtools import browsing
from server import KEY, serving
from tiny import CHARACTERS, END, HIDDEN, TEMPLATE, WIDTH, write_gguf
from tiny_encoders import write_bert

MARKUP = "<img src=x onerror=document.title=1><script>document.title=2</script>&amp;"
IS_IDLE = "!document.querySelector('#send').hidden"


def write_reciter(path, words, repeats=False):
    """A model that says these words, each as one token, whatever it is asked."""
    vocabulary = [*CHARACTERS.replace(" ", "Ġ"), "<|im_end|>", *words]
    said = list(range(END + 1, len(vocabulary)))
    embedding, output = np.zeros((2, len(vocabulary), WIDTH), np.float32)
    embedding[: END + 1, 0], embedding[said, range(1, len(words) + 1)] = 1, 1
    output[[*said, said[0] if repeats else END], range(len(words) + 1)] = 9
    tensors = {"token_embd.weight": embedding, "output.weight": output, "output_norm.weight": np.ones(WIDTH, "f")}
    tensors |= {"blk.0.attn_output.weight": np.zeros((WIDTH, WIDTH), "f")}
    tensors |= {"blk.0.ffn_down.weight": np.zeros((WIDTH, HIDDEN), "f")}
    thinking = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    metadata = {"tokenizer.ggml.tokens": vocabulary, "tokenizer.ggml.token_type": [1] * END + [3] + [4] * len(words)}
    metadata |= {"tokenizer.chat_template": TEMPLATE.replace("{{ m.content }}", thinking), ".context_length": 1 << 17}
    return str(write_gguf(path, metadata=metadata, tensors=tensors, layers=1))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    thinker = write_reciter(folder / "<i>thinker.gguf", ["<think>", "<b>Hm", "</think>", "Yes:", MARKUP, "!!"])
    endless = write_reciter(folder / "endless.gguf", ["on ", "and\n"], repeats=True)
    with serving(thinker, endless, str(write_bert(folder / "bert")), "--device", "cpu") as server:
        yield server


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with browsing(tmp_path_factory.mktemp("profile")) as page:
        yield page


@pytest.fixture
def page(browser, server):
    browser.value("window.isOld = true")
    browser.call("Page.navigate", url=f"http://127.0.0.1:{server.port}/")
    browser.wait("!window.isOld && document.querySelector('#notice')?.textContent.includes('API key')")
    browser.enter("#key", KEY)
    browser.wait("document.querySelector('#model').length")
    return browser


def test_a_chat_shows_reasoning_and_speed_and_all_text_stays_text(page, server):
    assert page.texts("option") == ["<i>thinker", "endless"]
    before = server.metric("flowg_prompt_tokens_total", model="<i>thinker")
    for turn in (1, 2):
        page.enter("#draft", "<u>Well?")
        page.wait(f"document.querySelectorAll('.assistant').length == {turn} && {IS_IDLE}")
    assert page.texts(".user") == ["<u>Well?"] * 2
    assert page.texts(".assistant .content") == [f"Yes:{MARKUP}!!"] * 2
    assert page.texts("details:not([hidden]) .reasoning") == ["<b>Hm"] * 2
    assert page.texts("main :is(img, script, b, u), i") == [] and page.value("document.title") == "flowg"
    assert re.fullmatch(r"7 tokens( · [\d.]+ tokens/s)? · first after \d+ ms", page.texts(".speed")[0])
    # The second prompt holds the first, and its answer.
    assert server.metric("flowg_prompt_tokens_total", model="<i>thinker") - before > 3 * len(
        "user: <u>Well?assistant: "
    )
    assert page.value("try { document.body.innerHTML = '<b>' } catch (error) { error.name }") == "TypeError"


def test_an_answer_streams_until_it_is_stopped(page, server):
    page.value("document.querySelector('#model').value = 'endless'")
    page.enter("#draft", "Go")
    page.wait("document.querySelector('.speed')?.textContent.includes('tokens/s')")
    page.click("#stop")
    page.wait(IS_IDLE)
    server.await_requests(0)
    assert page.texts(".assistant .content")[0].startswith("on and\n") and page.texts(".speed")[0].endswith("stopped")
    assert server.metric("flowg_generated_tokens_total", model="endless") < 100_000
    page.click("#clear")
    assert page.texts("article") == []


def test_a_refused_question_is_given_back_with_the_cause(page):
    page.enter("#key", "wrong")
    page.enter("#draft", "Hello")
    page.wait(f"document.querySelector('#draft').value == 'Hello' && {IS_IDLE}")
    assert page.texts("article") == [] and "API key" in page.texts("#notice")[0]
