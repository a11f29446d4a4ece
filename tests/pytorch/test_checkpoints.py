"""Language models as checkpoints against transformers: one of each architecture, or with FLOWG_TEST_ALL every case."""

import contextlib
import json
import random

import numpy as np
import pytest
import torch
from checkpoints import CONFIGS, VOCABULARY, publish, random_model
from harness import ALL, Flowg, Refusal
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = """deepseek_v2 deepseek_v3 gemma2 gemma3 gemma4-experts gemma4_text glm4_moe gpt_oss granitemoehybrid lfm2_moe
    mistral3 olmo3 phi3-long qwen2_vl qwen3_5_moe qwen3_vl smollm3""".split()
TOKENS = np.random.default_rng(1).integers(3, VOCABULARY, 40).tolist()
# Of the largest logit. The KV cache is f16.
TOLERANCE = 5e-3


def logits(folder, *flags, device="cpu"):
    # LongRoPE goes by the size of the context, and in `transformers` by the number of tokens.
    ids, path = ",".join(map(str, TOKENS)), folder / "logits.npy"
    Flowg(folder)("run", folder, "--device", device, "--ctx", "64", "--tokens", ids, "--logits", path, *flags)
    return np.load(path)


def assert_agrees(folder, model, *flags, device="cpu"):
    with torch.no_grad():
        want = model(torch.tensor([TOKENS])).logits[0].numpy()
    assert abs(logits(folder, *flags, device=device) - want).max() <= TOLERANCE * abs(want).max()


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("name", CONFIGS if ALL else SAMPLE)
def test_a_random_model_gives_transformers_logits(name, tmp_path):
    model = random_model(CONFIGS[name], seed=1)
    model.save_pretrained(tmp_path / "today", max_shard_size="200KB", save_original_format=False)
    assert_agrees(tmp_path / "today", model)
    model.save_pretrained(tmp_path / "published")
    publish(tmp_path / "published", CONFIGS[name])
    assert_agrees(tmp_path / "published", model, "--batch", "1")


@pytest.mark.parametrize(
    ("name", "tensor"), [("qwen3_5", "mtp.fc.weight"), ("glm4_moe", "model.layers.3.shared_head.norm.weight")]
)
def test_the_layers_that_predict_further_tokens_are_left_out(name, tensor, tmp_path):
    (model := random_model(CONFIGS[name], seed=2)).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors | {tensor: torch.ones(64)})
    assert_agrees(tmp_path, model)


def test_gpt_oss_is_published_with_its_experts_in_mxfp4(tmp_path):
    model, packed = random_model(CONFIGS["gpt_oss"], seed=2), {}
    for name, weights in model.state_dict().items():
        if name.endswith("_proj"):
            experts, inputs, outputs = weights.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            weights.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if not k.endswith("_proj")} | packed)
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    publish(tmp_path, CONFIGS["gpt_oss"] | {"quantization_config": quantization})
    assert_agrees(tmp_path, model, device="ref")


def test_qwen3_vls_experts_may_have_a_row_for_each_input(tmp_path):
    (model := random_model(CONFIGS["qwen3_vl_moe"], seed=2)).save_pretrained(tmp_path, save_original_format=False)
    rewrite(tmp_path, lambda tensors: {k: v.mT.contiguous() if ".experts." in k else v for k, v in tensors.items()})
    assert_agrees(tmp_path, model)


@pytest.mark.parametrize(
    ("name", "setting", "cause"),
    [
        ("deepseek_v2", {"norm_topk_prob": True}, '"norm_topk_prob"'),
        ("gemma3_text", {"attn_logit_softcapping": 9.0}, '"attn_logit_softcapping"'),
        ("gemma3", {"novel": 2}, '"novel"'),
        ("gemma3", {"text_config": CONFIGS["gemma3"]["text_config"] | {"novel": 2}}, '"text_config.novel"'),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, '"use_bidirectional_attention"'),
        ("gemma4_text", {"per_layer_config": {"2": {"sliding_window": 3}}}, '"per_layer_config.2.sliding_window"'),
        ("gemma4-ropes", {"attention_k_eq_v": False}, '"attention_k_eq_v".*blk.4.attn_v'),
        ("glm4_moe", {"use_qk_norm": True}, '"use_qk_norm".*attn_q_norm'),
        ("gpt_oss", {"swiglu_alpha": 1.0}, '"swiglu_alpha"'),
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, '"time_step_limit"'),
        ("lfm2_moe", {"layer_types": ["conv"]}, '"layer_types" has 1 entries for 3 layers'),
        ("qwen3_5_text", {"full_attention_interval": 0}, '"full_attention_interval" is not positive'),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(name, setting, cause, tmp_path):
    random_model(CONFIGS[name], seed=1).save_pretrained(tmp_path)
    publish(tmp_path, CONFIGS[name] | setting)
    with pytest.raises(Refusal, match=cause):
        logits(tmp_path)


@pytest.mark.parametrize("name", CONFIGS if ALL else SAMPLE[::2])
def test_any_setting_loads_or_is_refused(name, tmp_path):
    random_model(CONFIGS[name], seed=1).save_pretrained(tmp_path)
    saved, rng = (tmp_path / "config.json").read_text(), random.Random(name)
    for _ in range(20):
        place = config = json.loads(saved)
        place = place.get("text_config", place) if rng.random() < 0.8 else place
        while isinstance(place[key := rng.choice(sorted(place))], dict) and place[key] and rng.random() < 0.9:
            place = place[key]
        place[key] = rng.choice([None, True, "x", [], [1], {"a": 1}, -1, 0, 1, 7, 0.5, 1e300, 2**31, 2**63 - 1])
        publish(tmp_path, config)
        with contextlib.suppress(Refusal):
            assert Flowg(tmp_path)("inspect", tmp_path)
