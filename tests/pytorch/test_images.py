"""Images in a chat against transformers, on tiny random models of each family."""

import functools
import shutil
import subprocess

import multimodal
import numpy as np
import pytest
import torch
from harness import ALL, FLOWG, ROOT, Flowg, Refusal

pytestmark = pytest.mark.filterwarnings("ignore")

# llama.cpp's converter wrote these from the checkpoints of `multimodal.save`.
MMPROJ = {path.stem: path for path in (ROOT / "fixtures/mmproj").glob("*.gguf")}
QUESTION = "What is this?"
# The first is shrunk, and is wider than a window of Qwen2.5-VL. The second is stretched, and can be seen through.
PICTURES = [(70, 333, "RGB"), (19, 13, "RGBA")]
# The KV cache is in f16. A wrong mask or position is off by more than 0.5.
WITHIN = 0.02


class Case:
    def __init__(self, family, folder):
        self.model, self.processor = multimodal.save(family, folder)
        self.folder, self.flowg = folder, Flowg(folder)
        self.pictures = [multimodal.picture(*picture) for picture in PICTURES]
        self.flags = [f"--image={folder}/{number}.png" for number in range(len(PICTURES))]
        for number, picture in enumerate(self.pictures):
            picture.save(folder / f"{number}.png")
        parts = [*({"type": "image"} for _ in PICTURES), {"type": "text", "text": QUESTION}]
        self.messages = [{"role": "user", "content": parts}]

    def inputs(self, messages):
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        return self.processor(text=[text], images=[self.pictures], return_tensors="pt")

    def answer(self, messages):
        inputs = self.inputs(messages)
        tokens = self.model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs.input_ids.shape[1] :]
        return self.processor.decode(tokens, skip_special_tokens=True)

    def compare_logits(self, device, *flags):
        inputs = self.inputs(self.messages)
        with torch.no_grad():
            expected = self.model(**inputs).logits[0].numpy()
        tokens = ",".join(str(id) for id in inputs.input_ids[0].tolist() if id != self.model.config.image_token_id)
        path = self.folder.with_suffix(".npy")
        self.flowg("run", self.folder, "--device", device, "--tokens", tokens, "--logits", path, *self.flags, *flags)
        np.testing.assert_allclose(np.load(path), expected, rtol=0, atol=WITHIN)

    def run(self, *flags, stdin=""):
        command = [FLOWG, "run", self.folder, "--device=cpu", "-n6", "--temp=0", *self.flags, *flags]
        done = subprocess.run(command, input=stdin.encode(), capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode(), done.stderr.decode()


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return functools.cache(lambda family: Case(family, tmp_path_factory.mktemp(family)))


@pytest.mark.parametrize(
    ("family", "device"),
    [
        (family, device)
        for family in multimodal.FAMILIES
        for device in ["cpu", "vulkan"]
        if ALL or device == "cpu" or family == "qwen2.5-vl"
    ],
)
def test_a_checkpoint_gives_transformers_logits(case, family, device):
    case(family).compare_logits(device)


@pytest.mark.parametrize("family", sorted(MMPROJ))
def test_an_mmproj_file_gives_the_same(case, family):
    case(family).compare_logits("cpu", "--mmproj", MMPROJ[family], "--image-tokens=70")


@pytest.mark.parametrize("family", multimodal.FAMILIES)
def test_a_question_gets_transformers_prompt_and_answer(case, family):
    case = case(family)
    answer, notes = case.run("-p", QUESTION)
    assert f"read {case.inputs(case.messages).input_ids.shape[1]} tokens" in notes
    assert answer == case.answer(case.messages)


@pytest.mark.parametrize("family", ["gemma3", "qwen3-vl"])
def test_a_chat_keeps_its_images(case, family):
    case = case(family)
    first = case.answer(case.messages)
    second = case.answer([*case.messages, {"role": "assistant", "content": first}, {"role": "user", "content": "And?"}])
    answers, notes = case.run("--chat", stdin=f"{QUESTION}\nAnd?\n")
    assert answers == f"{first}\n{second}\n"
    assert notes.count("reused 0,") == 1


def test_a_placeholder_is_text_in_a_message_and_an_image_in_a_raw_prompt(case):
    case = case("gemma3")
    length = case.inputs(case.messages).input_ids.shape[1]
    assert f"read {length + len('<start_of_image>')} tokens" in case.run("-p", QUESTION + "<start_of_image>")[1]
    raw = case.processor.apply_chat_template(case.messages, add_generation_prompt=True)
    assert case.run("--raw", "-p", raw)[0] == case.answer(case.messages)


def replaced(old, new):
    return lambda file: file.replace(old, new)


@pytest.mark.parametrize(
    ("family", "damage", "cause"),
    [
        ("qwen3-vl", lambda file: file, "vision tower of another model: it suits qwen3vl"),
        ("qwen2-vl", lambda file: file[:-100], "truncated"),
        ("qwen2-vl", replaced(b"v.blk.1.ln2.bias", b"v.blk.1.ln3.bias"), '"v.blk.1.ln2.bias" is missing'),
        ("qwen2-vl", replaced(b"qwen2vl_merger", b"qwen9vl_merger"), 'unknown projector type "qwen9vl_merger"'),
        ("qwen2-vl", replaced(b"clip.vision.image_size", b"clip.vision.tiles_size"), '"clip.vision.tiles_size" is'),
    ],
)
def test_a_damaged_or_foreign_mmproj_is_refused_by_name(case, family, damage, cause, tmp_path):
    case, path = case("qwen2-vl"), tmp_path / "mmproj.gguf"
    path.write_bytes(damage(MMPROJ[family].read_bytes()))
    with pytest.raises(Refusal, match=f"{path}: .*{cause}"):
        case.flowg("run", case.folder, "-p", QUESTION, *case.flags, "--mmproj", path)


@pytest.mark.parametrize(
    ("family", "size", "flags", "cause"),
    [
        ("qwen2-vl", (2, 500), [], "big.png: .* at most 200 times as long"),
        ("gemma4", (8, 400), [], "big.png: .* positions for 21 along a side"),
        ("gemma4", (90, 90), ["--ctx=50"], "the images take 64 tokens"),
        ("gemma3", (8, 8), ["--image-tokens=8"], "each of its images takes 9 tokens"),
        ("gemma3", (8, 8), ["--raw"], "the prompt opens 0"),
    ],
)
def test_an_image_past_a_limit_is_refused(case, family, size, flags, cause, tmp_path):
    multimodal.picture(*size).save(tmp_path / "big.png")
    with pytest.raises(Refusal, match=cause):
        Flowg(tmp_path)("run", case(family).folder, "-p", QUESTION, "--image", tmp_path / "big.png", *flags)


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("config.json", '"num_heads"', '"cls_token": true, "num_heads"', '"vision_config.cls_token" is true'),
        ("processor_config.json", '"resample": 3', '"resample": 1', '"image_processor.resample" is 1'),
        ("config.json", '"depth": 3', '"depth": 2', '"v.blk.2.attn_out.bias" has no place'),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(case, file, old, new, cause, tmp_path):
    folder = shutil.copytree(case("qwen2-vl").folder, tmp_path / "model")
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    with pytest.raises(Refusal, match=cause):
        Flowg(tmp_path)("run", folder, "-p", QUESTION, *case("qwen2-vl").flags)
