"""A tiny BERT and a tiny Whisper with random weights, as checkpoints, and sound for the latter."""

import io
import json
import wave

import numpy as np
from safetensors.numpy import save_file
from tiny import wordpiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH, HIDDEN, MOST_TOKENS = 32, 48, 40
RATE, WORDS, TIMES = 16_000, 300, 50
CONTROLS = "endoftext startoftranscript en de translate transcribe startofprev nospeech notimestamps".split()
END, START, EN, DE, TRANSLATE, TRANSCRIBE, _, _, NO_TIMESTAMPS = range(WORDS, WORDS + len(CONTROLS))


def layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def save(folder, shapes, tokenizer, **files):
    rng = np.random.default_rng(2)
    tensors = {
        name: rng.normal("norm.weight" in name.lower(), 0.3 if len(shape) > 1 else 0.1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    for stem, contents in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(contents))
    return folder


def write_bert(folder, reranks=False, normalizes=True):
    tokenizer = wordpiece()
    rows = {"word": tokenizer.get_vocab_size(), "position": MOST_TOKENS, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (count, WIDTH) for name, count in rows.items()}
    shapes |= layer("embeddings.LayerNorm", WIDTH) | layer("pooler.dense", WIDTH, WIDTH)
    parts = {f"attention.{name}": (WIDTH, WIDTH) for name in ("self.query", "self.key", "self.value", "output.dense")}
    parts |= {"intermediate.dense": (HIDDEN, WIDTH), "output.dense": (WIDTH, HIDDEN)}
    for name, shape in (parts | {"attention.output.LayerNorm": (WIDTH,), "output.LayerNorm": (WIDTH,)}).items():
        shapes |= layer(f"encoder.layer.0.{name}", *shape)
    config = {"model_type": "bert", "hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 4, "max_position_embeddings": MOST_TOKENS, "vocab_size": rows["word"]}
    if reranks:
        shapes = {f"bert.{name}": shape for name, shape in shapes.items()} | layer("classifier", 1, WIDTH)
        config |= {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}
        return save(folder, shapes, tokenizer, config=config)
    stages = enumerate(["Transformer", "Pooling", "Normalize"][: 2 + normalizes])
    modules = [{"path": f"{n}_{kind}" * (n > 0), "type": f"sentence_transformers.models.{kind}"} for n, kind in stages]
    prompts = {"prompts": {"query": "the cat "}}
    save(folder, shapes, tokenizer, config=config, modules=modules, config_sentence_transformers=prompts)
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def write_whisper(folder, word="w{}", translates=True):
    """Its window is one second, and each word that it says is spelled as `word`, with its token's id."""
    spellings = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["Ġ" + word.format(id) for id in range(256, WORDS)]
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in CONTROLS])
    tokenizer.add_tokens([f"<|{0.02 * step:.2f}|>" for step in range(TIMES + 1)])
    mels, positions, vocabulary = 20, 20, tokenizer.get_vocab_size()

    shapes = layer("encoder.conv1", WIDTH, mels, 3) | layer("encoder.conv2", WIDTH, WIDTH, 3)
    shapes |= {"encoder.embed_positions.weight": (TIMES, WIDTH), "decoder.embed_positions.weight": (positions, WIDTH)}
    shapes |= {"decoder.embed_tokens.weight": (vocabulary, WIDTH)}
    config = {"model_type": "whisper", "vocab_size": vocabulary, "num_mel_bins": mels, "d_model": WIDTH}
    config |= {"max_source_positions": TIMES, "max_target_positions": positions}
    for stack, attentions in {"encoder": ["self_attn"], "decoder": ["self_attn", "encoder_attn"]}.items():
        config |= {f"{stack}_layers": 1, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": HIDDEN}
        own = f"{stack}.layers.0"
        shapes |= layer(f"{stack}.layer_norm", WIDTH) | layer(f"{own}.final_layer_norm", WIDTH)
        shapes |= layer(f"{own}.fc1", HIDDEN, WIDTH) | layer(f"{own}.fc2", WIDTH, HIDDEN)
        for name in attentions:
            shapes |= layer(f"{own}.{name}_layer_norm", WIDTH) | {f"{own}.{name}.k_proj.weight": (WIDTH, WIDTH)}
            for part in ("q", "v", "out"):
                shapes |= layer(f"{own}.{name}.{part}_proj", WIDTH, WIDTH)
    ids = {"decoder_start_token_id": START, "eos_token_id": END}
    rules = {"max_length": positions, "no_timestamps_token_id": NO_TIMESTAMPS, "max_initial_timestamp_index": 10}
    rules |= {"suppress_tokens": [*range(256), *range(START, NO_TIMESTAMPS)], "begin_suppress_tokens": [END]}
    if translates:
        rules |= {"is_multilingual": True, "lang_to_id": {"<|en|>": EN, "<|de|>": DE}}
        rules |= {"task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE}}
    features = {"feature_size": mels, "chunk_length": 1, "sampling_rate": RATE, "hop_length": 160, "n_fft": 400}
    files = {"config": config | ids, "generation_config": rules | ids, "preprocessor_config": features}
    return save(folder, {f"model.{name}": shape for name, shape in shapes.items()}, tokenizer, **files)


def chirps(seconds, pitch=9000):
    """The bytes of a WAV file."""
    time, out = np.arange(int(seconds * RATE)) / RATE, io.BytesIO()
    with wave.open(out, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((np.sin(pitch * time + 2000 * np.sin(3 * time)) * 15_000).astype("<i2").tobytes())
    return out.getvalue()
