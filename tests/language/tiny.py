"""Tiny language models with random weights, as GGUF files and as checkpoints."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD, EXPERTS = 64, 96, 4, 2, 16, 4
CHARACTERS = "".join(map(chr, range(32, 127)))
END = len(CHARACTERS)
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
PROSE = ["the cat sat on the mat and then the other cat met them there", "a user asks, and the model answers 12 or 345"]


def layer_shapes(architecture):
    if architecture == "mamba2":
        shapes = {"attn_norm.weight": (WIDTH,), "ssm_in.weight": (328, WIDTH), "ssm_out.weight": (WIDTH, 128)}
        shapes |= {"ssm_conv1d.weight": (192, 4), "ssm_conv1d.bias": (192,), "ssm_norm.weight": (2, 64)}
        return shapes | {"ssm_dt.bias": (8,), "ssm_a": (8, 1), "ssm_d": (8, 1)}
    keys = (HEADS if architecture == "gpt2" else KV_HEADS) * HEAD
    shapes = {"attn_norm": (WIDTH,), "attn_q": (WIDTH, WIDTH), "attn_k": (keys, WIDTH), "attn_v": (keys, WIDTH)}
    shapes |= {"attn_output": (WIDTH, WIDTH), "ffn_norm": (WIDTH,)}
    matrices = {"ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    matrices |= {} if architecture == "gpt2" else {"ffn_gate": (HIDDEN, WIDTH)}
    if architecture == "qwen3moe":
        matrices = {f"{name}_exps": (EXPERTS, *shape) for name, shape in matrices.items()}
        matrices |= {"ffn_gate_inp": (EXPERTS, WIDTH)}
    if architecture in ("qwen3", "qwen3moe", "gemma3"):
        shapes |= {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
    if architecture == "gemma3":
        shapes |= {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
    return {f"{name}.weight": shape for name, shape in (shapes | matrices).items()}


def weights(architecture="llama", rows=END + 1, layers=2):
    """Tensors by their names in GGUF."""
    shapes = {"token_embd.weight": (rows, WIDTH), "output_norm.weight": (WIDTH,), "output.weight": (rows, WIDTH)}
    shapes |= {"position_embd.weight": (64, WIDTH)} if architecture == "gpt2" else {}
    for layer in range(layers):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in layer_shapes(architecture).items()}
    rng = np.random.default_rng(1)
    tensors = {name: rng.normal("norm" in name, 0.15, shape).astype(np.float32) for name, shape in shapes.items()}
    return {name: -abs(tensor) if name.endswith("ssm_a") else tensor for name, tensor in tensors.items()}


def write_gguf(path, architecture="llama", metadata=None, tensors=None, controls=("<|im_end|>",), layers=2):
    """Each character is a token, and the controls follow. In `metadata`, a key that starts with a dot is the
    architecture's, and None leaves a key or a tensor out."""
    sizes = {".block_count": layers, ".embedding_length": WIDTH, ".feed_forward_length": HIDDEN}
    sizes |= {".context_length": 64 if architecture == "gpt2" else 4096, ".attention.head_count": HEADS}
    sizes |= {f".attention.layer_norm_{'' if architecture == 'gpt2' else 'rms_'}epsilon": 1e-6}
    sizes |= {".attention.head_count_kv": HEADS if architecture == "gpt2" else KV_HEADS}
    mixer = {"conv_kernel": 4, "inner_size": 128, "state_size": 16, "time_step_rank": 8, "group_count": 2}
    sizes |= {
        "gemma3": {".attention.sliding_window": 10},
        "mamba2": {f".ssm.{key}": size for key, size in mixer.items()},
        "qwen3moe": {".expert_count": EXPERTS, ".expert_used_count": 2, ".expert_feed_forward_length": HIDDEN},
    }.get(architecture, {})
    text = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*CHARACTERS.replace(" ", "Ġ"), *controls],
        "tokenizer.ggml.token_type": [1] * END + [3] * len(controls),
        "tokenizer.ggml.merges": ["a a"],
        "tokenizer.chat_template": TEMPLATE,
    }
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (sizes | text | (metadata or {})).items():
        if value is not None:
            name = architecture + key if key.startswith(".") else key
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (weights(architecture, END + len(controls), layers) | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def checkpoint_tensors(tensors):
    names = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
    names |= {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "ffn_gate_inp": "mlp.gate"}
    names |= {f"attn_{n}": f"self_attn.{n}_proj" for n in "qkv"} | {
        f"attn_{n}_norm": f"self_attn.{n}_norm" for n in "qk"
    }
    names |= {f"ffn_{n}": f"mlp.{n}_proj" for n in ("gate", "up", "down")} | {"attn_output": "self_attn.o_proj"}
    renamed = {}
    for name, tensor in tensors.items():
        *layer, module, kind = name.split(".")
        prefix = f"model.layers.{layer[1]}." if layer else ""
        if module.endswith("_exps"):
            renamed |= {f"{prefix}mlp.experts.{n}.{module[4:-5]}_proj.{kind}": part for n, part in enumerate(tensor)}
        else:
            renamed[f"{prefix}{names[module]}.{kind}"] = tensor
    return renamed


def write_checkpoint(folder: Path, model_type="llama", config=None, tensors=None, tokenizer=None, **files):
    """`files` are further JSON files by their stems. In `config`, Ellipsis leaves a key out."""
    rows = tokenizer.get_vocab_size() + 8 if tokenizer else END + 1
    architecture = {"qwen3": "qwen3", "qwen3_moe": "qwen3moe"}.get(model_type, "llama")
    usual = {"model_type": model_type, "hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": 2}
    usual |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD, "vocab_size": rows}
    if model_type == "qwen3_moe":
        usual |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": HIDDEN}
    files["config"] = {key: value for key, value in (usual | (config or {})).items() if value is not ...}
    folder.mkdir(exist_ok=True)
    save_file(tensors or checkpoint_tensors(weights(architecture, rows)), folder / "model.safetensors")
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
    for stem, contents in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(contents))
    return folder


def byte_level_bpe(*special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        PROSE, trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def wordpiece():
    """As in BERT."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = [*special, *"abcehmnostT,1", *(f"##{letter}" for letter in "aehnst"), "the", "cat", "##at", "on"]
    tokenizer = Tokenizer(models.WordPiece({word: n for n, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(special)
    return tokenizer


def unigram():
    """As in XLM-RoBERTa."""
    special, pieces = ["<s>", "<pad>", "</s>", "<unk>"], [*"▁acehmnost1", "▁the", "▁c", "at", "▁cat", "th", "▁on", "he"]
    scored = [(text, 0.0) for text in special] + [(text, -2 - n * 7 % 11 / 4) for n, text in enumerate(pieces)]
    tokenizer = Tokenizer(models.Unigram(scored, 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens([*special, "<mask>"])
    return tokenizer


def sentencepiece_bpe(prepend_scheme=None):
    """Without a scheme it is the normalizer that spells spaces, as in Llama 2. No merge joins "th" and "e"."""
    merges = [("t", "h"), ("h", "e"), ("t", "he"), ("a", "t"), ("▁", "c"), ("▁c", "at"), ("▁", "th"), ("▁", "▁")]
    special, letters = ["<unk>", "<s>", "</s>"], "▁abcdefghijklmnopqrstuvwxyz"
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *map("".join, merges), *letters]
    vocabulary = {text: number for number, text in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if prepend_scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(special)
    return tokenizer
