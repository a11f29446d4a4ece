"""Tests in Chromium what a folder holds besides kernels: the tokenizer, `generate` and errors."""

import json
import unicodedata
from pathlib import Path

import models
import numpy as np
import pytest
from browser import Browser
from corpus import FIXTURES
from harness import Flowg


@pytest.fixture(scope="module")
def flowg(tmp_path_factory):
    return Flowg(tmp_path_factory.mktemp("web"))


def folder(flowg: Flowg, model: Path) -> Path:
    flowg("compile", model, "--emit", "wgsl", "-o", path := flowg.scratch / f"{model.stem}.wgsl")
    return path


def test_tokenizers(flowg: Flowg, browser: Browser) -> None:
    """Against the ids of the libraries that trained the vocabularies."""
    for name in ("byte-level", "sentencepiece"):
        fixture = json.loads((FIXTURES.parent / "tokenizers" / f"{name}.json").read_text())
        metadata = {key: next(iter(value.values())) for key, value in fixture["metadata"].items()}
        if "tokenizer.ggml.scores" in metadata:
            metadata["tokenizer.ggml.scores"] = [float(score) for score in metadata["tokenizer.ggml.scores"]]
        texts = [*fixture["texts"], "a" * 50_000, " " * 50_000 + "x"]
        for family, ids in fixture["ids"].items():
            model = flowg.scratch / f"{name}-{family}.gguf"
            models.llama(model, ["F16"], metadata | {"tokenizer.ggml.pre": family})
            results = browser("tokenize", folder(flowg, model), texts=texts)
            for text, want, got in zip(texts, ids, results, strict=False):
                assert got["ids"] == want, f"{family}: {text!r} gives {got['ids']}, not {want}"
            for text, got in zip(texts, results, strict=True):
                whole = " " + text if name == "sentencepiece" and text else text
                whole = unicodedata.normalize("NFC", whole) if family == "qwen2" else whole
                assert got["text"] == whole, f"{family}: {text[:99]!r}"


def test_generation(flowg: Flowg, browser: Browser) -> None:
    models.llama(model := flowg.scratch / "llama.gguf", ["F32"])

    def expected(prompt: str, count: int, *flags: str) -> str:
        return flowg("run", model, "--device=ref", "--ctx=200", "-p", prompt, f"-n{count}", *flags).removesuffix("\n")

    # The second spells a control token, and the third takes two runs and then fills the context.
    cases = [("BAD CAB", 8, True), ("A</s>B", 8, False), ("CDE " * 49, 9, True)]
    requests: list[dict[str, object]] = [{"prompt": text, "maxTokens": count, "raw": raw} for text, count, raw in cases]
    wanted = [expected(text, count, *["--raw"] * raw) for text, count, raw in cases]
    requests += [requests[0] | {"temperature": 1, "topK": 1}, {"prompt": "C" * 201, "raw": True}]
    wanted += [wanted[0], "RangeError: the prompt has 201 tokens, more than the context of 200"]
    got = browser("generate", path := folder(flowg, model), sizes={"C": 200}, requests=requests)
    assert all(wanted) and got == wanted, (got, wanted)
    # This browser's only adapter is software, so the page takes the fallback unless it is told otherwise.
    for query, device in [("?device=webgpu", "WebGPU"), ("", "WebAssembly")]:
        [said] = browser("page", path, query=query, rounds=[{"#prompt": cases[1][0], "#tokens": 8}])
        assert (said["output"], said["error"], said["loaded"]) == (wanted[1], "", 1) and device in said["status"], said


@pytest.mark.parametrize("encoding", ["Q8_0", "Q4_K"])
def test_optional_features(flowg: Flowg, browser: Browser, encoding: str) -> None:
    models.llama(model := flowg.scratch / f"coded-{encoding}.gguf", [encoding])
    tokens, path = [1, 5, 9, 4, 7, 3], flowg.scratch / "logits.npy"
    flowg("run", model, "--device=ref", "--tokens", ",".join(map(str, tokens)), "--logits", path)
    wanted, compiled = np.load(path).ravel(), folder(flowg, model)
    for features in (True, False):
        got = browser("logits", compiled, features=features, tokens=tokens)
        assert got["device"].endswith("with subgroups, packed_4x8_integer_dot_product") == features, got["device"]
        assert np.abs(got["logits"] - wanted).max() < 0.02 * np.abs(wanted).max()


def test_names_and_errors(flowg: Flowg, browser: Browser) -> None:
    rounds = [{"#inputs textarea": text} for text in ("[1, 2, 3, 4]", "[[1, 2], [3], 4]")]
    said, ragged = browser("page", path := folder(flowg, FIXTURES / "names.fgt"), rounds=rounds)
    assert ragged["error"].endswith("its lists differ in length"), ragged
    assert said["name"].startswith("</title></script>") and "</script> `${x}`" in said["inputs"], said
    assert said["output"].startswith("y \"'\n*/ </script>\\: f32[4]") and "1.5, -1, 7, 13" in said["output"], said
    path = path.rename(path.with_name("cut.wgsl"))
    (path / "weights.bin").write_bytes(b"\0" * 8)
    assert "does not have the 16 bytes" in browser("page", path, rounds=[{}])[0]["error"]

    x, wanted = {"shape": [1, 2], "data": [1, 2]}, {"shape": [], "data": [1]}
    runs = {
        'input "wanted" is missing': {"x": x},
        'there is no input "y"': {"x": x, "wanted": wanted, "y": x},
        "must have the shape [N,2]": {"x": x | {"shape": [2, 1]}, "wanted": wanted},
        "has 2 elements, but its shape": {"x": x | {"shape": [2, 2]}, "wanted": wanted},
        "is i32, which cannot hold 0.5": {"x": x, "wanted": wanted | {"data": [0.5]}},
        "": {"x": x, "wanted": wanted},
    }
    got = browser("refusals", path := folder(flowg, FIXTURES / "measure.fgt"), options={}, runs=list(runs.values()))
    assert all(cause in said for cause, said in zip(runs, got, strict=True)) and not got[-1], got
    assert browser("refusals", path, options={"sizes": {"M": 1}}, runs=[]) == ['the model has no size "M"']
