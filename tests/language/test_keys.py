"""Every key of a model is honoured, harmless, or refused by name."""

import numpy as np
import pytest
from command import attempt, flowg, logits, refusal
from tiny import CHARACTERS, END, EXPERTS, byte_level_bpe, checkpoint_tensors, weights, write_checkpoint, write_gguf

TOKENS = list(range(1, 91, 3))
RUN = ["--device", "cpu", "-p", "hello", "-n", 12]


def scores(model, *flags):
    return logits(model, TOKENS, "--device", "ref", *flags)


def assert_needs_ignoring(model, key, *command):
    """The refusal names the key and the way out, which works."""
    message = refusal(command[0], model, *command[1:])
    assert f'"{key}"' in message and f"--ignore-key {key}" in message, message
    flowg(command[0], model, *command[1:], "--ignore-key", key)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.causal", False),
        ("llama.attention.novel_gate", 0.5),
        ("llama.attention.rope_pattern", [True, False]),
        ("llama.rope.freq_base_swa", 100.0),
        ("llama.tables", [[1], [2]]),
        ("vendor.rotation.size", 32),
        ("tokenizer.ggml.normalizer.lowercase", True),
        ("tokenizer.novel", "x"),
        ("general.sampling.mirostat", 2),
        ("general.sampling.sequence", "temperature;top_k"),
    ],
)
def test_a_gguf_key_that_could_matter_is_refused(tmp_path, key, value):
    assert_needs_ignoring(write_gguf(tmp_path / "m.gguf", metadata={key: value}), key, "run", *RUN)


def test_a_group_of_keys_is_ignored_at_once_and_in_a_compiled_model_too(tmp_path):
    model = write_gguf(tmp_path / "m.gguf", metadata={"a.b.c": 1, "a.b.d": 2, "general.sampling.temp": 9.0})
    assert '"a.b.d"' in refusal("inspect", model, "--ignore-key", "a.b.c")
    flowg("compile", model, "--ignore-key", "a.b", "--emit", "fg", "-o", stored := tmp_path / "m.fg")
    greedy = flowg("run", write_gguf(tmp_path / "plain.gguf"), *RUN)
    assert flowg("run", stored, *RUN, "--ignore-key", "general.samp*") == greedy != flowg("run", stored, *RUN)


def test_what_converters_and_quantizers_write_is_accepted(tmp_path):
    notes = {"general.novel": 1, "general.tags": ["a"], "quantize.imatrix.file": "x", "mradermacher.convert_type": "hf"}
    notes |= {"someone.quantized_by": "x", ".vocab_size": END + 1, ".expert_count": 0, ".expert_used_count": 0}
    notes |= {".rope.scaling.finetuned": True, ".attention.head_dim": 16, ".attention.layer_norm_epsilon": 1e-5}
    notes |= {
        ".attention.causal": True,
        "tokenizer.chat_template.tool_use": "x",
        "tokenizer.chat_templates": ["tool_use"],
    }
    tokenizer = {"add_padding_token": False, "add_space_prefix": False, "add_eos_token": False, "prefix_token_id": 3}
    notes |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    plain, noted = write_gguf(tmp_path / "a.gguf"), write_gguf(tmp_path / "b.gguf", metadata=notes)
    assert flowg("run", noted, *RUN) == flowg("run", plain, *RUN)


@pytest.mark.parametrize("flags", [["--temp", 0], ["--temp", 9], ["--temp", 9, "--top-k", 9]])
def test_a_suppressed_token_is_never_chosen(tmp_path, flags):
    others = [token for token in range(END + 1) if token not in map(CHARACTERS.index, "xy")]
    model = write_gguf(tmp_path / "m.gguf", metadata={"tokenizer.ggml.suppress_tokens": others})
    text = flowg("run", model, *RUN, *flags).strip()
    assert len(text) == 12 and set(text) <= set("xy")


def test_what_publishers_note_of_a_tokenizer_is_accepted(tmp_path):
    notes = {"pretokenize_regex": r"\s+", "remove_space": False, "fast": False, "max_pixels": 9}
    plain = write_checkpoint(tmp_path / "plain", tokenizer=byte_level_bpe())
    noted = write_checkpoint(tmp_path / "noted", tokenizer=byte_level_bpe(), tokenizer_config=notes)
    assert flowg("run", noted, *RUN) == flowg("run", plain, *RUN)


def test_a_checkpoint_suppresses_tokens_too(tmp_path):
    tokenizer = byte_level_bpe()
    others = [token for token in range(tokenizer.get_vocab_size() + 8) if token != tokenizer.token_to_id("x")]
    model = write_checkpoint(tmp_path, tokenizer=tokenizer, generation_config={"suppress_tokens": others})
    assert flowg("run", model, *RUN).strip() == "x" * 12


def test_ollamas_gemma3_is_llama_cpps(tmp_path):
    def gemma(name, metadata, tensors=None):
        return scores(write_gguf(tmp_path / f"{name}.gguf", "gemma3", metadata, tensors, layers=6))

    bases = gemma("a", {".rope.freq_base": 500.0, ".rope.freq_base_swa": 30.0})
    assert np.array_equal(bases, gemma("b", {".rope.global.freq_base": 500.0, ".rope.local.freq_base": 30.0}))
    long = {".context_length": 131072}
    stated = gemma("c", long | {".rope.freq_base": 1e6, ".rope.scaling.type": "linear", ".rope.scaling.factor": 8.0})
    omitted = long | {".attention.layer_norm_rms_epsilon": None, ".vision.block_count": 1}
    assert np.array_equal(stated, gemma("d", omitted, {"v.blk.0.attn_q.weight": np.ones((2, 2), np.float32)}))
    assert not np.allclose(stated, gemma("e", long)) and not np.allclose(stated, bases)


@pytest.mark.parametrize(
    ("model_type", "config", "key"),
    [
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"residual_multiplier": 0.5}, "residual_multiplier"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}, "rope_scaling.alpha"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_a_setting_that_could_matter_is_refused(tmp_path, model_type, config, key):
    assert_needs_ignoring(write_checkpoint(tmp_path, model_type, config), key, "inspect")


@pytest.mark.parametrize(
    ("stem", "contents"),
    [
        ("tokenizer_config", {"split_special_tokens": True}),
        ("tokenizer_config", {"do_lower_case": True}),
        ("generation_config", {"no_repeat_ngram_size": 3}),
        ("generation_config", {"num_beams": 4}),
    ],
)
def test_a_setting_for_text_is_refused_for_text_alone(tmp_path, stem, contents):
    model = write_checkpoint(tmp_path, tokenizer=byte_level_bpe(), **{stem: contents})
    assert_needs_ignoring(model, *contents, "run", *RUN)
    assert np.isfinite(scores(model)).all()


@pytest.mark.parametrize("model_type", ["llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_moe"])
def test_a_whole_configuration_from_transformers_means_what_its_defaults_do(tmp_path, model_type):
    import transformers

    brief = write_checkpoint(tmp_path / "brief", model_type)
    config = transformers.AutoConfig.from_pretrained(brief).to_dict() | {"unsloth_fixed": True, "max_length": 20}
    whole = write_checkpoint(tmp_path / "whole", model_type, config | {"model_max_length": float("inf")})
    assert np.array_equal(scores(brief), scores(whole))
    assert flowg("inspect", brief).replace("brief", "whole") == flowg("inspect", whole)


def test_layer_types_say_which_layers_slide(tmp_path):
    def qwen(name, **config):
        return scores(write_checkpoint(tmp_path / name, "qwen3", {"sliding_window": 8} | config))

    listed = qwen("a", use_sliding_window=True, layer_types=["full_attention", "sliding_attention"])
    assert np.array_equal(listed, qwen("b", use_sliding_window=True, max_window_layers=1))
    pattern = {".attention.sliding_window": 8, ".attention.sliding_window_pattern": [False, True]}
    assert np.array_equal(listed, scores(write_gguf(tmp_path / "m.gguf", "qwen3", pattern)))
    for other in qwen("c"), qwen("d", use_sliding_window=True, max_window_layers=0):
        assert np.array_equal(other[:8], listed[:8]) and not np.allclose(other[8:], listed[8:])


def test_tensors_in_other_layouts_are_the_same_model(tmp_path):
    tensors = checkpoint_tensors(weights("qwen3moe"))
    tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"]
    want = scores(write_checkpoint(tmp_path / "apart", "qwen3_moe", tensors=tensors))
    del tensors["model.embed_tokens.weight"]
    for prefix in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{n}.{name}_proj.weight") for n in range(EXPERTS)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
    fused = write_checkpoint(tmp_path / "fused", "qwen3_moe", {"tie_word_embeddings": True}, tensors)
    assert np.array_equal(scores(fused), want)


def test_run_samples_as_the_model_asks_unless_flags_say_otherwise(tmp_path):
    def answer(*flags, **generation):
        model = write_checkpoint(tmp_path, tokenizer=byte_level_bpe(), generation_config=generation)
        return attempt("run", model, "--device", "cpu", "-p", "the", "--seed", 1, *flags).stdout

    own = {"do_sample": True, "temperature": 2.0, "top_k": 9, "max_new_tokens": 20}
    assert answer(**own) == answer("--temp", 2, "--top-k", 9, "-n", 20) != answer("-n", 20)
    assert answer("--temp", 0, **own) == answer("-n", 20) == answer(**own | {"do_sample": False})
    model = write_gguf(tmp_path / "m.gguf")
    assert len({flowg("run", model, *RUN, "--temp", 9, "--seed", -1) for _ in range(3)}) == 3
