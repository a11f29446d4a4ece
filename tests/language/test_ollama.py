"""A model in the spelling of Ollama's converter is the same model as in llama.cpp's."""

import gguf
import numpy as np
import pytest
from command import ROOT, flowg, logits, refusal
from tiny import write_gguf

ORACLES = ROOT.parent / "shared/oracles/gguf-current"
TOKENS = [n * 7 % 23 for n in range(30)]
TOWERS = {name: np.ones((2, 2), np.float32) for name in ("v.blk.0.attn_out.weight", "mm.0.weight", "a.conv.weight")}
OF_TOWERS = {"vision.block_count": 1, "image_token_id": 5}


class Model:
    """Keys lose the architecture's prefix."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.architecture = reader.fields["general.architecture"].contents()
        own = [(key.split(".", 1), field) for key, field in reader.fields.items()]
        self.keys = {key: field.contents() for (prefix, key), field in own if prefix == self.architecture}
        self.tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}

    def respell(self, **endings):
        for usual, own in endings.items():
            (key,) = (key for key in self.keys if key.endswith(usual))
            self.keys[own] = self.keys.pop(key)

    def rename(self, usual, own):
        assert any(usual in name for name in self.tensors)
        self.tensors = {name.replace(usual, own): tensor for name, tensor in self.tensors.items()}

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in (self.keys | OF_TOWERS).items():
            writer.add_key_value(f"{self.architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
        for name, tensor in (self.tensors | TOWERS).items():
            writer.add_tensor(name, np.ascontiguousarray(tensor))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def gptoss(model):
    model.architecture = "gptoss"
    del model.keys["rope.scaling.type"], model.keys["expert_feed_forward_length"]
    model.rename("attn_output", "attn_out")
    model.rename("attn_sinks.weight", "attn_sinks")
    model.rename("post_attention_norm", "ffn_norm")


def first_gptoss(model):
    gptoss(model)
    for name in [name for name in model.tensors if "ffn_gate_exps" in name]:
        both = np.stack([model.tensors.pop(name), model.tensors.pop(name.replace("gate", "up"))], 2)
        model.tensors[name.replace("gate", "gate_up")] = both.reshape(len(both), -1, *both.shape[3:])


def gemma3n(model):
    model.respell(key_length="head_dim", freq_base_swa="rope.freq_base_local")
    del model.keys["attention.value_length"], model.keys["final_logit_softcapping"]
    model.keys |= {"altup.correct_scale": True, "altup.lr_multiplier": 1.0}


def gemma4(model):
    model.rename("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    model.keys["audio.block_count"] = 1


def glm4moelite(model):
    model.architecture = "glm4moelite"
    for key in ("attention.key_length", "attention.value_length"):
        model.keys[key], model.keys[f"{key}_mla"] = model.keys[f"{key}_mla"], model.keys[key]
    model.keys["attention.head_count_kv"] = model.keys["attention.head_count"]


def lfm2(model):
    model.rename("token_embd_norm", "output_norm")
    model.keys["feed_forward_length"] = 72


def llama4(model):
    model.keys |= {"use_qk_norm": True, "attention.chunk_size": 8192}


def mistral3(model):
    model.respell(beta_fast="rope.scaling.beta_fast", beta_slow="rope.scaling.beta_slow")
    model.respell(log_multiplier="rope.scaling.mscale_all_dim", temperature_scale="rope.scaling_beta")
    model.keys |= {"rope.scaling.mscale": 1.0, "spatial_merge_size": 2, "mm.projector_bias": False}


def olmo3(model):
    model.architecture = "olmo3"


def qwen35(model):
    model.rename("ssm_dt.bias", "ssm_dt")
    sections = model.keys["rope.dimension_sections"][:3]
    model.keys |= {"mrope_sections": sections, "rope.mrope_section": sections, "attention.head_count_kv": [0, 0, 0, 1]}
    model.keys |= {"rope.mrope_interleaved": True, "ssm.v_head_reordered": True, "feed_forward_length": 0}
    model.tensors |= {name: gate[None] for name, gate in model.tensors.items() if "gate_inp_shexp" in name}
    model.tensors["mtp.fc.weight"] = np.ones((2, 2), np.float32)


def assert_same(path, spell, folder):
    spell(model := Model(path))
    got, want = (logits(file, TOKENS, "--device", "ref") for file in (model.write(folder / "ollama.gguf"), path))
    assert np.array_equal(got, want)


@pytest.mark.skipif(not ORACLES.exists(), reason="the oracles are not there")
@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("deepseek2", glm4moelite),
        ("gemma3n", gemma3n),
        ("gemma4-moe", gemma4),
        ("gpt-oss-f16", first_gptoss),
        ("gpt-oss-f16", gptoss),
        ("lfm2", lfm2),
        ("llama4", llama4),
        ("mistral3", mistral3),
        ("olmo2-window", olmo3),
        ("qwen35moe", qwen35),
    ],
)
def test_ollamas_spelling_gives_the_same_logits(tmp_path, name, spell):
    assert_same(ORACLES / f"{name}.gguf", spell, tmp_path)


def test_qwen25vl_is_qwen2vl(tmp_path):
    def qwen25vl(model):
        model.architecture = "qwen25vl"
        model.respell(dimension_sections="rope.mrope_section")

    path = write_gguf(tmp_path / "m.gguf", "qwen2vl", {".rope.dimension_sections": [2, 3, 3]})
    assert_same(path, qwen25vl, tmp_path)


def test_a_key_that_says_something_else_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "mistral3", {".rope.scaling.mscale": 2.0})
    assert '"mistral3.rope.scaling.mscale"' in refusal("inspect", path)


def test_a_file_that_names_no_pattern_gets_its_familys(tmp_path):
    def ids(architecture, pre):
        text = {"tokenizer.ggml.pre": pre, "tokenizer.ggml.merges": ["a B"], "tokenizer.ggml.token_type": None}
        return flowg("tokenize", write_gguf(tmp_path / "m.gguf", architecture, text, controls=["aB"]), text="aB")

    assert ids("gptoss", "default") == ids("llama", "gpt-4o") != ids("llama", "default")
