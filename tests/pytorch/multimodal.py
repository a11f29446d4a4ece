"""Tiny random models that see images, with their processors. `fixtures/mmproj` holds the same towers."""

import zlib

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

# This model has Gemma 4's masks for a static cache, and else lets an image see itself whole in every layer. flowg
# always has Gemma 4's, as llama.cpp does.
unified.create_masks_for_generate = unified.create_masks_for_vision_model

CONTROLS = [
    *"<pad> <eos> <turn> <start_of_image> <image_soft_token> <end_of_image> <|image> <|image|> <image|>".split(),
    *"<|video|> <|audio|> <|vision_start|> <|image_pad|> <|video_pad|> <|vision_end|>".split(),
]
# Two line ends are one token, so those around Gemma 3's images must be tokenized with their neighbours.
SPELLINGS = [*CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
ID = {spelling: index for index, spelling in enumerate(SPELLINGS)}

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<eos>{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
).replace("\n", "{{ '\\n' }}")

TEXT = dict(
    vocab_size=len(SPELLINGS),
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=3,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=2048,
    pad_token_id=0,
    eos_token_id=1,
    bos_token_id=None,
)
SLIDING = dict(head_dim=16, sliding_window=24, layer_types=["sliding_attention"] * 2 + ["full_attention"])


def tokenizer(**names):
    inner = Tokenizer(models.BPE(ID, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(CONTROLS)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>", extra_special_tokens=names
    )


def gemma3():
    names = dict(boi_token="<start_of_image>", image_token="<image_soft_token>", eoi_token="<end_of_image>")
    tower = dict(hidden_size=12, intermediate_size=20, num_hidden_layers=2, num_attention_heads=2)
    config = hf.Gemma3Config(
        text_config=TEXT | SLIDING | dict(query_pre_attn_scalar=16, sliding_window=6),
        vision_config=tower | dict(image_size=24, patch_size=4, vision_use_head=False),
        mm_tokens_per_image=9,
        **{f"{name}_index": ID[token] for name, token in names.items()},
    )
    images = hf.Gemma3ImageProcessor(size=dict(height=24, width=24), image_seq_length=9)
    template = TEMPLATE.replace("IMAGE", "<start_of_image>")
    return config, hf.Gemma3Processor(images, tokenizer(**names), template, image_seq_length=9)


def gemma4(family, text, **tower):
    names = dict(boi_token="<|image>", image_token="<|image|>", eoi_token="<image|>", audio_token="<|audio|>")
    config = getattr(hf, f"{family}Config")(
        text_config=TEXT | SLIDING | dict(global_head_dim=32) | text,
        vision_config=tower | dict(patch_size=2),
        video_token_id=ID["<|video|>"],
        **{f"{name}_id": ID[token] for name, token in names.items()},
    )
    sounds, videos = (getattr(hf, family + part)() for part in ["AudioFeatureExtractor", "VideoProcessor"])
    images = getattr(hf, f"{family}ImageProcessor")(patch_size=2, max_soft_tokens=70)
    template, unused = TEMPLATE.replace("IMAGE", "<|image|>"), dict(boa_token="<|audio|>", eoa_token="<|audio|>")
    return config, getattr(hf, f"{family}Processor")(sounds, images, tokenizer(**names, **unused), videos, template)


def gemma4_with_encoder(text, **tower):
    sizes = dict(hidden_size=16, intermediate_size=20, num_hidden_layers=2, num_attention_heads=2, head_dim=8)
    return gemma4("Gemma4", text, position_embedding_size=64, **sizes, **tower)


def qwen(family, processor, text, rope=None, **tower):
    rope = dict(rope_type="default", rope_theta=100.0, mrope_section=[4, 2, 2]) | (rope or {})
    config = getattr(hf, f"{family}Config")(
        text_config=TEXT | text | dict(rope_parameters=rope),
        vision_config=tower | dict(depth=3, num_heads=2, patch_size=4),
        image_token_id=ID["<|image_pad|>"],
        video_token_id=ID["<|video_pad|>"],
        vision_start_token_id=ID["<|vision_start|>"],
        vision_end_token_id=ID["<|vision_end|>"],
    )
    images = hf.Qwen2VLImageProcessor(patch_size=4, size=dict(shortest_edge=8 * 64, longest_edge=70 * 64))
    videos = (hf.Qwen3VLVideoProcessor if processor is hf.Qwen3VLProcessor else hf.Qwen2VLVideoProcessor)()
    template = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    return config, processor(images, tokenizer(), videos, chat_template=template)


QWEN_TOWER = dict(hidden_size=16, intermediate_size=20, out_hidden_size=32)
QWEN3_TOWER = QWEN_TOWER | dict(num_position_embeddings=25)
DELTA_NET = dict(
    head_dim=32,
    layer_types=["linear_attention", "full_attention", "full_attention"],
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
)
INTERLEAVED = dict(mrope_interleaved=True)

FAMILIES = {
    "gemma3": gemma3,
    "gemma4": lambda: gemma4_with_encoder(
        dict(use_bidirectional_attention="vision", hidden_size_per_layer_input=0),
        num_key_value_heads=1,
        use_clipped_linears=True,
        standardize=True,
    ),
    "gemma4-causal": lambda: gemma4_with_encoder(
        dict(hidden_size_per_layer_input=8, vocab_size_per_layer_input=len(SPELLINGS)), num_key_value_heads=2
    ),
    "gemma4-unified": lambda: gemma4("Gemma4Unified", {}, mm_embed_dim=32, output_proj_dims=32, mm_posemb_size=24),
    "qwen2-vl": lambda: qwen("Qwen2VL", hf.Qwen2VLProcessor, {}, embed_dim=16, hidden_size=32, mlp_ratio=2),
    "qwen2.5-vl": lambda: qwen("Qwen2_5_VL", hf.Qwen2_5_VLProcessor, {}, fullatt_block_indexes=[1], **QWEN_TOWER),
    "qwen3-vl": lambda: qwen(
        "Qwen3VL", hf.Qwen3VLProcessor, dict(head_dim=16), INTERLEAVED, deepstack_visual_indexes=[1], **QWEN3_TOWER
    ),
    "qwen3.5": lambda: qwen(
        "Qwen3_5", hf.Qwen3VLProcessor, DELTA_NET, INTERLEAVED | dict(partial_rotary_factor=0.5), **QWEN3_TOWER
    ),
}


def weights(name, initial):
    """They follow from the name alone, so that any version of PyTorch gives those of the fixtures."""
    shape = tuple(initial.shape)
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith(("_min", "_max")):
        return (1.5 + 0.2 * noise) * (-1 if name.endswith("_min") else 1)
    # Gemma 4 does not scale its scores, and leaves that to these weights.
    if name.endswith("q_norm.weight"):
        return 0.3 + 0.05 * noise
    if len(shape) < 2:
        # Some norms add 1 to their weights, which then start as zeros.
        return 0.2 * noise + (not name.endswith("bias") and (name.endswith("scale") or bool(initial.any())))
    is_table = any(word in name for word in ["embed_tokens", "position_emb", "pos_embed"])
    return noise * (0.3 if is_table else np.prod(shape[1:]) ** -0.5)


def save(family, folder):
    config, processor = FAMILIES[family]()
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    model = hf.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.as_tensor(weights(name, tensor)))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def picture(height, width, mode="RGB"):
    """Waves of colour under noise."""
    rng, (rows, columns) = np.random.default_rng(height), np.mgrid[:height, :width]
    waves = [np.sin(rows * rng.random() / 4 + columns * rng.random() / 4 + channel) for channel in range(len(mode))]
    levels = 128 + 100 * np.stack(waves, axis=-1) + 30 * rng.standard_normal((height, width, len(mode)))
    return Image.frombytes(mode, (width, height), levels.clip(0, 255).astype(np.uint8).tobytes())
