"""The page of a web folder in Chromium, against ONNX Runtime, Pillow and the tokenizers library."""

import base64
import io
import json
import os
import random
import subprocess
import tempfile
import wave
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from browser import FLAGS
from harness import FLOWG, Flowg, Refusal
from onnx import helper, numpy_helper
from PIL import Image
from tokenizers import BertWordPieceTokenizer

HOSTILE = '</title><script>throw 1</script> &amp; "it\'s" {title} \\ é'
LABELS = [HOSTILE, "b", "c, d", "e", "f", "g", "h"]
PICKER = "#inputs [type=file]"


@pytest.fixture(scope="module")
def flowg(tmp_path_factory):
    return Flowg(tmp_path_factory.mktemp("page"))


@pytest.fixture(scope="module")
def photo(flowg):
    """Noise, on which filters differ most. It is stored on its side, with a tag that turns it upright."""
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 71, 3), np.uint8))
    (exif := Image.Exif())[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(flowg.scratch / "photo.png", exif=exif)
    return upright


def save(flowg, text, weights=(), metadata=(), beside=(), name="model.onnx"):
    """A model from ONNX's text form in a folder of its own, with JSON files beside it."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> main {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, key) for key, value in dict(weights).items())
    helper.set_model_props(model, dict(metadata))
    folder = Path(tempfile.mkdtemp(dir=flowg.scratch))
    (path := folder / name).parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    for file, value in dict(beside).items():
        (folder / file).write_text(json.dumps(value), "utf-8-sig")
    return path


def emit(flowg, model, *flags, kind="wasm"):
    flowg("compile", model, "--emit", kind, "-o", path := model.with_name("out"), *flags)
    return path


def classifier(flowg, last="Identity", **more):
    weights = {"w": np.random.default_rng(1).normal(0, 0.03, (3 * 16 * 16, len(LABELS))).astype(np.float32)}
    text = f"(float[N,3,16,16] x) => (float[N,7] y) {{ f = Flatten(x) z = MatMul(f, w) y = {last}(z) }}"
    return save(flowg, text, weights, **more)


def mirror(flowg, port, element="float", name="x", **more):
    """Gives its input in one row, which shows how the page prepared it."""
    text = f"({element}[{port}] {name}) => ({element}[1,?] y) {{ y = Flatten<axis=0>({name}) }}"
    return emit(flowg, save(flowg, text, **more))


def check_classes(said, model, image, mean, deviation, activation):
    x = ((np.asarray(image) / 255 - mean) / deviation).transpose(2, 0, 1)[None].astype(np.float32)
    want = activation(onnxruntime.InferenceSession(model).run(None, {"x": x})[0][0])
    best = np.argsort(-want)[:5]
    assert [label for label, _ in said["classes"]] == [LABELS[index] for index in best], said
    np.testing.assert_allclose([share for _, share in said["classes"]], want[best], atol=1e-5)


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum()


def test_a_classifier_with_files_beside_it(flowg, browser, photo):
    mean, deviation = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
    preprocessor = {"image_mean": mean, "image_std": deviation, "resample": 3, "size": {"shortest_edge": 20}}
    preprocessor |= {"do_center_crop": True, "crop_size": {"height": 16, "width": 16}}
    beside = {"config.json": {"id2label": dict(enumerate(LABELS))}, "preprocessor_config.json": preprocessor}
    model = classifier(flowg, beside=beside, name="onnx/birds & bees.onnx")
    folder, rounds = emit(flowg, model, kind="wgsl"), [{}, {PICKER: "/photo.png"}, {}]
    cropped = photo.resize((31, 20), Image.BICUBIC).crop((7, 2, 23, 18))
    for query, device in [("?device=webgpu", "WebGPU"), ("", "WebAssembly")]:
        empty, first, second = browser("page", folder, query=query, rounds=rounds)
        assert empty["error"] == 'input "x": choose an image'
        assert (first["title"], first["name"], first["loaded"]) == ("birds & bees", "birds & bees", 1)
        assert set(first["origins"].values()) == {"from preprocessor_config.json"} and device in first["status"]
        check_classes(first, model, cropped, mean, deviation, softmax)
        assert [part.split(":")[0] for part in second["timings"].split(" · ")] == ["Load", "First run", "Run"]
        assert "again" in first["timings"] and "again" not in second["timings"]


def test_a_classifier_with_metadata(flowg, browser, photo):
    metadata = {"name": HOSTILE, "names": repr(dict(enumerate(LABELS))), "mean": "(0.5, 0.4, 0.3)", "std": "0.25"}
    model = classifier(flowg, "Softmax", metadata=metadata)
    [said] = browser("page", emit(flowg, model), rounds=[{PICKER: "/photo.png"}])
    assert said["title"] == said["name"] == HOSTILE
    assert (said["origins"]["mean"], said["origins"]["fit"]) == ("from the model's metadata", "assumed")
    check_classes(said, model, photo.resize((16, 16), Image.BILINEAR), [0.5, 0.4, 0.3], 0.25, lambda y: y)


def test_a_sigmoid_gets_no_softmax(flowg, browser, photo):
    model = classifier(flowg, "Sigmoid", metadata={"names": json.dumps(LABELS), "mean": "0.5", "std": "0.25"})
    [said] = browser("page", emit(flowg, model), rounds=[{PICKER: "/photo.png"}])
    check_classes(said, model, photo.resize((16, 16), Image.BILINEAR), 0.5, 0.25, lambda y: y)


def test_many_labels_at_once(flowg, browser, photo):
    timm = {"mean": [0.5] * 3, "std": [0.5] * 3, "crop_pct": 0.875, "crop_mode": "squash", "interpolation": "lanczos"}
    config = {"label_names": LABELS, "problem_type": "multi_label_classification", "pretrained_cfg": timm}
    model = classifier(flowg, beside={"config.json": config})
    [said] = browser("page", emit(flowg, model), rounds=[{PICKER: "/photo.png"}])
    cropped = photo.resize((18, 18), Image.LANCZOS).crop((1, 1, 17, 17))
    check_classes(said, model, cropped, 0.5, 0.5, lambda y: 1 / (1 + np.exp(-y)))


def test_resizing(flowg, browser, photo):
    rng = random.Random(0)
    cases = [(name, rng.randint(1, 90), rng.randint(1, 90)) for name in ("bilinear", "bicubic", "lanczos") * 4]
    cases += [("nearest", 31, 19), ("bicubic", 71, 45)]
    rounds = [{"[name=filter]": name, "[name=width]": w, "[name=height]": h} for name, w, h in cases]
    own, *results = browser("page", mirror(flowg, "N,H,W,3", "uint8"), rounds=[{PICKER: "/photo.png"}, *rounds])
    assert own["saved"] == [[np.asarray(photo).ravel().tolist()]] and own["origins"]["width"] == "assumed"
    for (name, *size), said in zip(cases, results, strict=True):
        # In one call, Pillow would choose which axis goes first, and it rounds between them.
        kind = Image.Resampling[name.upper()]
        want = photo.resize((size[0], photo.height), kind).resize(size, kind)
        np.testing.assert_array_equal(np.ravel(said["saved"]), np.ravel(want), f"{name} to {size}")


def test_grey_and_settings(flowg, browser, photo):
    rounds = [{PICKER: "/photo.png", "[name=mean]": "0.13", "[name=deviation]": "0.31"}, {"[name=deviation]": "0"}]
    rounds += [{PICKER: "/jobs.js"}]
    said, zero, script = browser("page", mirror(flowg, "2,1,12,20", "float16"), rounds=rounds)
    want = (np.asarray(photo.convert("L").resize((20, 12), Image.BILINEAR)) / 255 - 0.13) / 0.31
    np.testing.assert_array_equal(np.reshape(said["saved"], (2, 12, 20)), [want.astype(np.float16)] * 2)
    assert (said["origins"]["mean"], said["origins"]["white"]) == ("your choice", "assumed")
    assert '"Then divide by" must be a number above 0' in zero["error"] and "is no image" in script["error"]

    metadata = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}
    beside = {"preprocessor_config.json": {"do_pad": True}}
    [said] = browser(
        "page", mirror(flowg, "3,45,71", metadata=metadata, beside=beside), rounds=[{PICKER: "/photo.png"}]
    )
    np.testing.assert_array_equal(np.reshape(said["saved"], (3, 45, 71)), np.transpose(photo, (2, 0, 1))[::-1])
    assert "also asks for do_pad" in said["inputs"]


def test_an_image_as_output(flowg, browser, photo):
    text = "(float[1,3,H,W] x) => (float[1,H,W,3] y) { z = Sub(one, x) y = Transpose<perm=[0,2,3,1]>(z) }"
    folder = emit(flowg, save(flowg, text, {"one": np.float32(1)}))
    [said] = browser("page", folder, rounds=[{PICKER: "/photo.png"}])
    shown = Image.open(io.BytesIO(base64.b64decode(said["images"][0].split(",")[1])))
    np.testing.assert_array_equal(shown.convert("RGB"), 255 - np.asarray(photo))


def test_sound(flowg, browser):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate // 4) / rate)

    with wave.open(str(flowg.scratch / "tone.wav"), "wb") as file:
        file.setparams((2, 2, 48000, 0, "NONE", ""))
        file.writeframes(np.round(np.outer(tone(48000), [0.2, 0.6]) * 32768).astype("<i2").tobytes())
    # A resampler's filter runs over the ends.
    inner, rounds = slice(100, -100), [{PICKER: "/tone.wav"}, {"[name=rate]": 22050}]
    usual, chosen = browser("page", mirror(flowg, "N,T", name="audio"), rounds=rounds)
    assert (usual["origins"]["rate"], chosen["origins"]["rate"]) == ("assumed", "your choice")
    for said, rate in [(usual, 16000), (chosen, 22050)]:
        np.testing.assert_allclose(np.ravel(said["saved"])[inner], 0.4 * tone(rate)[inner], atol=2e-3)

    beside = {"preprocessor_config.json": {"sampling_rate": 24000, "feature_size": 1, "do_normalize": True}}
    text = "(float[1,7000] x, int64[1,7000] attention_mask) => (float[1,7000] y, int64[1,7000] z)"
    text += "{ y = Identity(x) z = Identity(attention_mask) }"
    [said] = browser("page", emit(flowg, save(flowg, text, beside=beside)), rounds=rounds[:1])
    [[samples], [mask]] = said["saved"]
    np.testing.assert_allclose(samples[:6000][inner], tone(24000)[inner] * 2**0.5, atol=5e-3)
    assert not any(samples[6000:]) and mask == [1] * 6000 + [0] * 1000 and "padded with silence" in said["inputs"]


@pytest.mark.parametrize("lowercase", [True, False])
def test_text(flowg, browser, lowercase):
    rng, letters = (
        random.Random(0),
        [*"abcABÉéßΣİ中文 \t\n\0\u200b\u00a0\u0301\u0378.,$-¿€😀", "[MASK]", "constructor", " "],
    )
    texts = ["".join(rng.choices(letters, k=rng.randrange(20))) for _ in range(30)] + ["a" * 101]
    tokenizer = BertWordPieceTokenizer(lowercase=lowercase)
    tokenizer.train_from_iterator(texts[:20], min_frequency=1, vocab_size=120, show_progress=False)
    tokenizer = BertWordPieceTokenizer(tokenizer.get_vocab(), lowercase=lowercase)
    text = "(int64[N,48] input_ids, int64[N,48] attention_mask, int64[N,48] token_type_ids) => (int64[?,48] y)"
    text += "{ y = Concat<axis=0>(input_ids, attention_mask, token_type_ids) }"
    folder = emit(flowg, save(flowg, text, beside={"tokenizer.json": json.loads(tokenizer.to_str())}))
    *results, long = browser("page", folder, rounds=[{"#inputs textarea": text} for text in [*texts, "a " * 47]])
    tokenizer.enable_padding(length=48)
    for text, want, said in zip(texts, tokenizer.encode_batch(texts), results, strict=True):
        assert said["saved"] == [[want.ids, want.attention_mask, want.type_ids]], repr(text)
    assert long["error"] == 'input "input_ids": the text has 49 tokens, and the model takes at most 48'


def test_files_of_labels(flowg):
    model, rng = classifier(flowg, metadata={"names": "1,2,3,4,5,6,7"}), random.Random(0)

    def read(contents):
        (path := model.with_name("labels")).write_bytes(contents)
        return json.loads((emit(flowg, model, "--labels", path) / "page.json").read_text())["labels"]

    lines = "\r\n\r\n".join(LABELS)
    keras = {index: [f"n{index}", label] for index, label in enumerate(LABELS)}
    for contents in [lines.encode("utf-8-sig"), lines.encode("utf-16"), json.dumps(keras).encode()]:
        assert read(contents) == LABELS
    for _ in range(10):
        labels = ["".join(rng.choices("a7 '\"\\\n\x01\xa0,:{]é😀", k=6)) for _ in LABELS]
        spelled = rng.choice([repr, json.dumps])(rng.choice([labels, dict(enumerate(labels))])).encode()
        assert read(spelled) == labels, spelled
        at = rng.randrange(len(spelled))
        try:
            assert len(read(spelled[:at] + rng.randbytes(1) + spelled[at + 2 :])) == len(LABELS)
        except Refusal as refusal:
            assert "labels: " in str(refusal)
    with pytest.raises(Refusal, match=r"labels: it has 8 labels, but the model gives f32\[N, 7\]"):
        read(f"background\n{lines}".encode())
    with pytest.raises(Refusal, match="labels: class 1 has no label"):
        read(b'{"0": "a", "2": "b"}')


def test_faulty_files_beside_a_model(flowg):
    model = classifier(flowg, beside={"config.json": {"id2label": {"0": "a", "1": "b"}}})
    model.with_name("preprocessor_config.json").write_text("{")
    command = [FLOWG, "compile", model, "--emit=wasm", "-o", folder := model.with_name("out")]
    notes = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "config.json: it has 2 labels" in notes and "preprocessor_config.json: EOF" in notes
    page = json.loads((folder / "page.json").read_text())
    assert not page["labels"] and not page["stated"]


def test_opened_as_a_file(flowg):
    folder = emit(flowg, classifier(flowg))
    command = [os.environ.get("CHROMIUM", "chromium"), *FLAGS, *["--no-sandbox"] * (os.geteuid() == 0), "--disable-gpu"]
    command += [f"--user-data-dir={folder.parent}/profile", "--dump-dom", (folder / "index.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert '<div id="serve">' in shown and "<title>model</title>" in shown
