"""Today's families and encodings through `.fg` and the emitters, against llama.cpp's logits in ../shared."""

import json
from fnmatch import fnmatchcase
from pathlib import Path

import browser
import consumers
import numpy as np
import pytest
from corpus import Case, Run
from harness import ALL
from test_standard import SHARED


def listed(folder):
    """Each model's path, without its ending, and its tolerance."""
    cases = SHARED / "oracles" / folder / "cases.json"
    entries = json.loads(cases.read_text()) if cases.exists() else []
    return {case["name"]: (cases.parent / case["name"], case["tolerance"]) for case in entries}


# The experts of qwen3moe take the same room in both plans of a wgsl folder, in different orders.
MODELS = {name: model for name, model in listed("gguf").items() if name == "qwen3moe"} | listed("gguf-current")


class Fallback(browser.Node):
    """The WebAssembly in a `wgsl` folder."""

    kind = "wgsl"


SAMPLES = {
    browser.Chromium: ["qwen35moe", "qwen3moe"],
    Fallback: ["qwen35moe", "qwen35"],
    browser.Node: ["gpt-oss", "deepseek2"],
    consumers.OnnxRuntime: ["qwen35"],
}


def file(name, ending):
    return Path(f"{MODELS[name][0]}.{ending}")


def assert_near(logits, name):
    expected = np.load(file(name, "logits.npy"))
    assert np.abs(logits - expected).max() <= MODELS[name][1] * np.abs(expected).max()


@pytest.mark.parametrize("name", MODELS)
def test_through_fg(flowg, name):
    stored, logits = flowg.scratch / "model.fg", flowg.scratch / "logits.npy"
    flowg("compile", file(name, "gguf"), "--emit", "fg", "-o", stored)
    tokens = file(name, "tokens").read_text().strip()
    flowg("run", stored, "--device", "cpu", "--tokens", tokens, "--logits", logits, "--batch", "13")
    assert_near(np.load(logits), name)


def pairs():
    return [
        pytest.param(consumer, name, id=f"{consumer.__name__}-{name}")
        for consumer, globs in SAMPLES.items()
        for name in MODELS
        if ALL or any(fnmatchcase(name, glob) for glob in globs)
    ]


@pytest.mark.parametrize(("consumer", "name"), pairs(), indirect=["consumer"], scope="module")
def test_through_an_emitter(consumer, name):
    """In two runs, of which the second goes on from the state of the first."""
    tokens = np.array(file(name, "tokens").read_text().split(","), np.int32)
    logits = np.load(file(name, "logits.npy"))

    def run(positions):
        count = len(positions)
        feed = {"tokens": tokens[positions], "positions": positions, "sequences": np.zeros(count, np.int32)}
        feed["wanted"] = np.arange(count, dtype=np.int32)
        return Run(feed, {"T": count, "O": count, "S": 1, "C": 64}, [logits[positions]])

    runs = [run(part) for part in np.array_split(np.arange(len(tokens), dtype=np.int32), 2)]
    results = consumer.results(Case(file(name, "gguf"), runs, stateful=True))
    assert_near(np.concatenate([outputs[0] for outputs in results]), name)
