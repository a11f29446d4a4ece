"""Embeddings, scores and perplexity against transformers: tiny random models, and with FLOWG_TEST_ALL trained ones."""

import contextlib
import json
import random
import subprocess
from collections import OrderedDict

import gguf
import numpy as np
import pytest
import torch
import transformers
from harness import ALL, FLOWG, Flowg, Refusal
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

pytestmark = pytest.mark.filterwarnings("ignore")

WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *"abcdefghijklmnopqrstuvwxyz:", "##s", "##at"]
LONGEST = 40
TEXTS = ["a cat", "b", "x y zs " * 7, "The [PAD] hat: c", "q r " * 30, "m n o p q r s t u", ""]
SIZES = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=4, intermediate_size=64, vocab_size=len(WORDS))
SIZES |= dict(max_position_embeddings=LONGEST + 2, pad_token_id=1, bos_token_id=0, eos_token_id=2)
MODERN = dict(local_attention=6, global_attn_every_n_layers=2, cls_token_id=0, sep_token_id=2)
FAMILIES = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "modernbert": MODERN,
    "nomic_bert": {"head_dim": 6},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 16},
}


def rows(*arguments, texts=TEXTS):
    command = [FLOWG, *map(str, arguments)]
    done = subprocess.run(command, input="".join(f"{text}\n" for text in texts), capture_output=True, text=True)
    if done.returncode == 1:
        raise Refusal(done.stderr)
    assert done.returncode == 0, done.stderr
    return np.array([json.loads(line) for line in done.stdout.splitlines()])


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def save_tiny(folder, family, auto=transformers.AutoModel, **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
    torch.manual_seed(0)
    model = auto.from_config(config).eval()
    for name, parameter in model.named_parameters():
        parameter.data = ("norm.weight" in name.lower()) + torch.randn_like(parameter) * 0.2
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordPiece({word: n for n, word in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(WORDS[:4])
    tokenizer.save(f"{folder}/tokenizer.json")
    name = "BertTokenizer" if family in ("bert", "nomic_bert") else "TokenizersBackend"
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": name, "model_max_length": LONGEST, "mask_token": None}
    )
    return model


def save_modules(folder, *modules):
    """Each is a class of sentence-transformers, with its settings."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for place, (name, settings) in enumerate(modules, 1):
        listed.append({"path": f"{place}_{name}", "type": f"sentence_transformers.models.{name}"})
        write_json(folder / f"{place}_{name}/config.json", settings)
    write_json(folder / "modules.json", listed)


@torch.no_grad()
def outputs(folder, model, inputs, **options):
    """Each text, or pair of them, runs alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [model(**tokenizer([one], truncation=True, return_tensors="pt", **options))[0][0] for one in inputs]


def assert_close(got, want, tolerance=1e-4):
    want = torch.stack(want).numpy()
    assert got.shape == want.shape and np.abs(got - want).max() < tolerance


def unit(row):
    return torch.nn.functional.normalize(row, dim=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_are_the_mean_of_transformers_states(family, tmp_path):
    model = save_tiny(folder := tmp_path / "model", family)
    save_modules(folder, ("Pooling", {"pooling_mode_mean_tokens": True}))
    want = [states.mean(0) for states in outputs(folder, model, TEXTS)]
    # A language model keeps its keys and values in f16.
    tolerance = 5e-3 if family == "qwen3" else 1e-4
    for device in ["ref", "cpu", "vulkan"] if ALL or family in ("modernbert", "qwen3") else ["cpu"]:
        assert_close(rows("embed", folder, "--device", device), want, tolerance)
    assert_close(rows("embed", Flowg(tmp_path).compile(folder, "fg"), "--device", "cpu"), want, tolerance)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {}),
        ("xlm-roberta", {"num_labels": 3}),
        ("modernbert", {"classifier_pooling": "mean", "norm_bias": True, "mlp_bias": True, "attention_bias": True}),
        ("nomic_bert", {}),
    ],
)
def test_scores_are_those_of_transformers(family, settings, tmp_path):
    settings = {"num_labels": 1} | settings
    model = save_tiny(tmp_path, family, transformers.AutoModelForSequenceClassification, **settings)
    for query in ["a bat", "c d e " * 8]:
        logits = outputs(tmp_path, model, [(query, text) for text in TEXTS[:-1]])
        want = [row if len(row) > 1 else row[0].sigmoid() for row in logits]
        assert_close(rows("rerank", tmp_path, query, "--device", "cpu", texts=TEXTS[:-1]), want)


def test_the_modules_and_settings_of_sentence_transformers_count(tmp_path):
    model, dense = save_tiny(tmp_path, "bert"), torch.nn.Linear(6 * 32, 24)
    modes = ["lasttoken", "weightedmean", "cls", "max", "mean_sqrt_len_tokens", "mean"]
    sizes = {"out_features": 24, "bias": True, "activation_function": "torch.nn.modules.activation.Tanh"}
    save_modules(
        tmp_path, ("Pooling", {"pooling_mode": modes, "include_prompt": False}), ("Dense", sizes), ("Normalize", {})
    )
    save_file({f"linear.{name}": x for name, x in dense.state_dict().items()}, tmp_path / "2_Dense/model.safetensors")
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 11})
    prompts = {"prompts": {"query": "q: ", "document": ""}, "default_prompt_name": "query", "truncate_dim": 10}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)

    @torch.no_grad()
    def pooled(states, start):
        places, x = torch.arange(1.0, len(states) + 1)[start:], states[start:]
        parts = [x[-1], places @ x / places.sum(), x[0], x.amax(0), x.sum(0) / len(x) ** 0.5, x.mean(0)]
        return unit(dense(torch.cat(parts)).tanh())[:10]

    for prompt, start, length, flags in [("q: ", 3, 11, []), ("", 0, 20, ["--prompt-name", "document", "--ctx", 20])]:
        states = outputs(tmp_path, model, [prompt + text for text in TEXTS], max_length=length)
        assert_close(rows("embed", tmp_path, "--device", "cpu", *flags), [pooled(x, start) for x in states])


def write_gguf(path, architecture, tensors, keys, template=None):
    """The tensors get their names from llama.cpp's own table."""
    [number] = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    writer, names = gguf.GGUFWriter(path, architecture), gguf.get_tensor_name_map(number, 3)
    keys = {"block_count": 3, "context_length": LONGEST, "embedding_length": 32, "feed_forward_length": 64} | keys
    for key, value in (keys | {"attention.head_count": 4}).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_tokenizer_model("bert")
    if template:
        writer.add_string("tokenizer.chat_template.rerank", template)
    writer.add_token_list(WORDS[:4] + [word[2:] if word.startswith("##") else f"▁{word}" for word in WORDS[4:]])
    writer.add_token_types([3, 3, 3, 2] + [1] * (len(WORDS) - 4))
    for name, tensor in tensors.items():
        writer.add_tensor(names.get_name(name, (".weight", ".bias")) or name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


EPSILON = "attention.layer_norm_epsilon"
MODERN_KEYS = {EPSILON: 1e-5, "rope.freq_base": 160e3, "rope.freq_base_swa": 10e3, "rope.scaling.type": "none"}
MODERN_KEYS |= {"attention.sliding_window": 6, "attention.sliding_window_pattern": 2, "attention.causal": False}
QWEN_KEYS = {"attention.layer_norm_rms_epsilon": 1e-6, "attention.head_count_kv": 2, "attention.key_length": 16}


@pytest.mark.parametrize(
    ("family", "architecture", "keys", "pool"),
    [
        ("bert", "bert", {EPSILON: 1e-12, "pooling_type": 2}, lambda x: x[0]),
        ("modernbert", "modern-bert", MODERN_KEYS, lambda x: x.mean(0)),
        (
            "nomic_bert",
            "nomic-bert",
            {EPSILON: 1e-12, "rope.freq_base": 1e3, "attention.key_length": 6},
            lambda x: x.mean(0),
        ),
        ("qwen3", "qwen3", QWEN_KEYS | {"pooling_type": 3}, lambda x: x[-1]),
    ],
    ids=list(FAMILIES)[:1] + list(FAMILIES)[2:],
)
def test_a_gguf_file_gives_the_same_embeddings_at_a_length_of_one(family, architecture, keys, pool, tmp_path):
    model = save_tiny(tmp_path, family, max_position_embeddings=LONGEST)
    tensors = {name: x for name, x in load_file(tmp_path / "model.safetensors").items() if "pooler" not in name}
    path = write_gguf(tmp_path / "m.gguf", architecture, tensors, keys)
    want = [unit(pool(states)) for states in outputs(tmp_path, model, TEXTS)]
    assert_close(rows("embed", path, "--device", "cpu"), want, 2e-3 if family == "qwen3" else 1e-4)
    assert_close(rows("embed", path, "--device", "cpu", "--quantize", "q8_0"), want, 3e-2)


def test_a_gguf_reranker_gives_logits_unless_it_lost_its_pooler(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    model = save_tiny(tmp_path, "bert", auto, num_labels=1, max_position_embeddings=LONGEST)
    renamed = {
        name.removeprefix("bert.").replace("classifier", "cls.output"): x for name, x in model.state_dict().items()
    }
    renamed = {name.replace("pooler.dense", "cls"): x for name, x in renamed.items()}
    path = write_gguf(tmp_path / "m.gguf", "bert", renamed, {EPSILON: 1e-12})
    want = [row[0] for row in outputs(tmp_path, model, [("a bat", text) for text in TEXTS[:-1]])]
    assert_close(rows("rerank", path, "a bat", "--device", "cpu", texts=TEXTS[:-1]), want)
    del renamed["cls.weight"], renamed["cls.bias"]
    with pytest.raises(Refusal, match="without the pooler"):
        rows("rerank", write_gguf(path, "bert", renamed, {EPSILON: 1e-12}), "a bat")


def test_a_language_model_reranks_by_its_template(tmp_path):
    model, labels = save_tiny(tmp_path, "qwen3"), torch.randn(2, 32)
    tensors, keys = model.state_dict() | {"cls.output.weight": labels}, QWEN_KEYS | {"pooling_type": 4}
    path = write_gguf(tmp_path / "m.gguf", "qwen3", tensors, keys, "[CLS] q: {query} [SEP] d: {document} [SEP]")
    # The "[SEP]" of a document is text, with the tokens of "[ sep ]".
    states = outputs(tmp_path, model, ["q: a [SEP] d: b c", "q: a [SEP] d: [ sep ]"])
    want = [(labels @ x[-1]).softmax(0)[0] for x in states]
    assert_close(rows("rerank", path, "a", "--device", "cpu", texts=["b c", "[SEP]"]), want, 5e-3)
    with pytest.raises(Refusal, match="line 2: .* more than the context of 40"):
        rows("rerank", path, "a", texts=["b", "c " * 40])


class Mixture(torch.nn.Module):
    """The two best of four perceptrons, each with its share of the softmax over all."""

    def __init__(self):
        super().__init__()
        self.gate_inp, self.up_exps, self.down_exps = (0.3 * torch.randn(4, *s) for s in [(32,), (64, 32), (32, 64)])

    def forward(self, x):
        shares = (x @ self.gate_inp.T).softmax(-1)
        shares = shares * (shares >= shares.topk(2).values[..., 1:])
        hidden = torch.nn.functional.gelu(torch.einsum("btw,ehw->bteh", x, self.up_exps))
        return torch.einsum("bte,bteh,ewh->btw", shares, hidden, self.down_exps)


def test_nomics_experts(tmp_path):
    model = save_tiny(tmp_path, "nomic_bert", head_dim=8)
    tensors = {name: x for name, x in load_file(tmp_path / "model.safetensors").items() if ".mlp." not in name}
    for index, layer in enumerate(model.layers):
        if index == 1:
            layer.mlp = Mixture()
            own = {f"{name}.weight": getattr(layer.mlp, name) for name in ["gate_inp", "up_exps", "down_exps"]}
        else:
            parts = {"up": torch.nn.Linear(32, 64), "activation": torch.nn.GELU(), "down": torch.nn.Linear(64, 32)}
            own = (mlp := torch.nn.Sequential(OrderedDict(parts))).state_dict()
            layer.mlp = mlp
        tensors |= {f"blk.{index}.ffn_{name}": x for name, x in own.items()}
    keys = {EPSILON: 1e-12, "rope.freq_base": 1e3, "moe_every_n_layers": 2, "expert_count": 4, "expert_used_count": 2}
    path = write_gguf(tmp_path / "m.gguf", "nomic-bert-moe", tensors, keys)
    want = [unit(states.mean(0)) for states in outputs(tmp_path, model, TEXTS)]
    for device in ["ref", "cpu", "vulkan"] if ALL else ["cpu"]:
        assert_close(rows("embed", path, "--device", device), want)


def test_damaged_settings_give_rows_or_a_refusal(tmp_path):
    save_tiny(tmp_path, "modernbert")
    save_modules(tmp_path, ("Pooling", {"pooling_mode": "cls", "include_prompt": False}), ("Normalize", {}))
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 11, "do_lower_case": True})
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"a": "b"}, "default_prompt_name": "a"})
    rng, paths = random.Random(1), sorted(tmp_path.rglob("*.json"))
    values = [None, True, -1, 0, 1, 3, 2**20, 2**63, 0.5, "", "..", "Split", [], [[]], {}, {"type": "NFC"}]

    def damaged(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
            return rng.choice(values)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = damaged(value[key])
        return value

    for _ in range(2000 if ALL else 60):
        whole = (path := rng.choice(paths)).read_text()
        write_json(path, damaged(json.loads(whole)))
        with contextlib.suppress(Refusal):
            assert np.isfinite(rows("embed", tmp_path, "--device", "cpu", texts=["A cat"])).all()
        path.write_text(whole)


def test_what_is_not_implemented_is_refused_by_name(tmp_path):
    save_tiny(tmp_path, "bert")
    config, tensors = json.loads((tmp_path / "config.json").read_text()), load_file(tmp_path / "model.safetensors")

    def refused(cause, *command):
        with pytest.raises(Refusal, match=cause):
            rows(*command or ["embed", tmp_path], "--device", "cpu")

    refused("flowg embed", "rerank", tmp_path, "a")
    refused("LoRA adapters", "embed", tmp_path, "--lora", tmp_path)
    refused("positions for 1 to 42", "embed", tmp_path, "--ctx", 43)
    refused('no prompt "query"', "embed", tmp_path, "--prompt-name", "query")
    for key, value in [("position_embedding_type", "relative_key"), ("is_decoder", True), ("hidden_act", "mish")]:
        write_json(tmp_path / "config.json", config | {key: value})
        refused(key)
    write_json(tmp_path / "config.json", config)
    save_modules(tmp_path, ("Pooling", {"pooling_mode_median": True}))
    refused("pooling_mode_median")
    save_modules(tmp_path, ("Pooling", {}), ("LSTM", {}))
    refused("LSTM")
    save_modules(tmp_path, ("Pooling", {}))
    save_file(tensors | {"encoder.layer.0.adapter.weight": torch.zeros(2)}, tmp_path / "model.safetensors")
    refused("encoder.layer.0.adapter.weight")


@pytest.mark.parametrize("context", [LONGEST, 8])
def test_perplexity_scores_each_token_once_with_half_a_window_before_it(context, tmp_path):
    model = save_tiny(tmp_path, "qwen3", transformers.AutoModelForCausalLM)
    (tmp_path / "text.txt").write_text(text := "a cat\nb c d x y zs " * 3)
    first, *ids, _ = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
    window, losses = context - 1, []
    for place, token in enumerate(ids):
        start = next(start for start in range(0, len(ids), (window + 1) // 2) if place < start + window)
        with torch.no_grad():
            losses.append(-model(torch.tensor([[first, *ids[start:place]]])).logits[0, -1].log_softmax(0)[token])
    [got] = rows("perplexity", tmp_path, tmp_path / "text.txt", "--ctx", context, "--device", "cpu")
    assert got == pytest.approx(float(torch.stack(losses).mean().exp()), rel=2e-3)


@pytest.mark.skipif(not ALL, reason="downloads two models")
@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_trained_models(device):
    texts = ["Berlin has 3.7 million inhabitants.", "Ein Café in Zürich, 東京", "The museums are famous. " * 120]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    states = outputs(name, transformers.AutoModel.from_pretrained(name), texts, max_length=256)
    assert_close(rows("embed", f"hf:{name}", "--device", device, texts=texts), [unit(x.mean(0)) for x in states])
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    logits = outputs(name, model, [(query, text) for text in texts])
    assert_close(rows("rerank", f"hf:{name}", query, "--device", device, texts=texts), [row[0] for row in logits])
