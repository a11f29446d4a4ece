"""Whisper against transformers: tiny random models, and with FLOWG_TEST_ALL the trained whisper-tiny."""

import json
import shutil
import subprocess
import urllib.request
import wave

import numpy as np
import pytest
import torch
import transformers
from harness import ALL, FLOWG, Flowg, Refusal
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

pytestmark = pytest.mark.filterwarnings("ignore")

RATE = 16_000
WORDS = 400
CONTROLS = "endoftext startoftranscript en de hi translate transcribe startofprev nospeech notimestamps".split()
END, START, EN, DE, HI, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS = range(WORDS, WORDS + len(CONTROLS))
# A window is one second.
POSITIONS = 50


def save_tiny(folder, seed=0, dtype=torch.float32, mels=20, tied=True, **rules):
    spellings = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"Ġw{index}" for index in range(256, WORDS)]
    tokenizer = Tokenizer(models.BPE({text: index for index, text in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in CONTROLS])
    tokenizer.add_tokens([f"<|{0.02 * step:.2f}|>" for step in range(POSITIONS + 1)])
    ids = dict(decoder_start_token_id=START, eos_token_id=END, bos_token_id=END, pad_token_id=END)
    config = transformers.WhisperConfig(
        vocab_size=tokenizer.get_vocab_size(),
        num_mel_bins=mels,
        d_model=32,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=4,
        decoder_attention_heads=2,
        encoder_ffn_dim=48,
        decoder_ffn_dim=40,
        max_source_positions=POSITIONS,
        max_target_positions=20,
        begin_suppress_tokens=None,
        tie_word_embeddings=tied,
        **ids,
    )
    torch.manual_seed(seed)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    for name, parameter in model.named_parameters():
        is_scale = "norm.weight" in name
        parameter.data = (is_scale + torch.randn_like(parameter) * (0.3 if parameter.dim() > 1 else 0.1)).to(dtype)
    model.save_pretrained(folder)
    rules = ids | {
        "max_length": 20,
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": EN, "<|de|>": DE, "<|hi|>": HI},
        "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
        "no_timestamps_token_id": NO_TIMESTAMPS,
        "max_initial_timestamp_index": 10,
        "suppress_tokens": list(range(256)),
        "begin_suppress_tokens": [*range(0, WORDS, 2), END],
        **rules,
    }
    rules = {key: value for key, value in rules.items() if value is not None}
    (folder / "generation_config.json").write_text(json.dumps(rules))
    transformers.WhisperFeatureExtractor(feature_size=mels, chunk_length=1).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def save_sound(path, seconds):
    """Chirps under noise. They are loudest at the end, so the floor of every window depends on the last."""
    time = np.arange(int(seconds * RATE)) / RATE
    noise = np.random.default_rng(1).normal(size=time.size) * (np.sin(7 * time) > 0)
    sound = (np.sin(9000 * time + 2000 * np.sin(3 * time)) + 0.1 * noise) * 15_000 * 30 ** (time / seconds - 1)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(sound.astype("<i2").tobytes())
    return path


def load(folder, sound):
    with wave.open(str(sound)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    return model, transformers.WhisperFeatureExtractor.from_pretrained(folder), samples


def expected(folder, sound, **options):
    """Each phrase as its start, its end and its text."""
    model, extractor, samples = load(folder, sound)
    whole = {}
    if samples.size > extractor.n_samples:
        whole, options = dict(truncation=False, padding="longest"), options | {"return_timestamps": True}
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
    [segments] = model.generate(features, return_segments=True, **options)["segments"]
    tokenizer, last = Tokenizer.from_file(f"{folder}/tokenizer.json"), model.generation_config.no_timestamps_token_id
    phrases = []
    for segment in segments:
        start, end = (f"{min(float(segment[key]), samples.size / RATE):.2f}" for key in ["start", "end"])
        phrases.append((start, end, tokenizer.decode([id for id in segment["tokens"].tolist() if id < last])))
    return [phrase for phrase in phrases if phrase[2]]


def compare(folder, sound, device, flags=(), model=None, **options):
    phrases = expected(folder, sound, **options)
    assert phrases
    got = Flowg(sound.parent)("transcribe", model or folder, sound, "--device", device, *flags)
    if "--timestamps" in flags:
        assert got.splitlines() == [f"{start}\t{end}\t{text.strip()}" for start, end, text in phrases]
    else:
        assert got == "".join(text for _, _, text in phrases).lstrip() + "\n"


ENGLISH = dict(is_multilingual=False, lang_to_id=None, task_to_id=None, forced_decoder_ids=[[1, NO_TIMESTAMPS]])
# The model, the seconds, the flags, and the same as arguments of `generate`.
CASES = {
    "short": ({}, 0.6, [], {}),
    "short with timestamps": ({"seed": 1}, 0.9, ["--timestamps"], {"return_timestamps": True}),
    "long": ({"seed": 2}, 4.3, ["--timestamps"], {}),
    "long as text": ({"seed": 3, "mels": 128, "tied": False}, 3.0, [], {}),
    "a language": ({"seed": 4}, 1.0, ["--language", "German"], {"language": "de"}),
    "translated": ({"seed": 5}, 2.5, ["--translate"], {"task": "translate"}),
    "tuned for a language": ({"seed": 6, "language": "hindi", "task": "transcribe", "max_length": 9}, 0.8, [], {}),
    "English alone": ({"seed": 7, **ENGLISH}, 2.2, ["--timestamps"], {}),
    "half precision": ({"seed": 8, "dtype": torch.float16}, 0.7, [], {}),
}


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, device) for name in CASES for device in ["cpu", "vulkan"] if ALL or device == "cpu" or name == "long"],
)
def test_a_random_model_gives_transformers_words(name, device, tmp_path):
    settings, seconds, flags, options = CASES[name]
    compare(save_tiny(tmp_path, **settings), save_sound(tmp_path / "s.wav", seconds), device, flags, **options)


@pytest.mark.parametrize("seconds", [0.7, 2.4])
def test_a_prompt_guides_the_words_as_in_transformers(seconds, tmp_path):
    folder, sound = save_tiny(tmp_path), save_sound(tmp_path / "s.wav", seconds)
    ids = torch.tensor([PREVIOUS, *Tokenizer.from_file(f"{folder}/tokenizer.json").encode(" Ann").ids])
    assert expected(folder, sound, prompt_ids=ids) != expected(folder, sound)
    compare(folder, sound, "cpu", ["--prompt", "Ann"], prompt_ids=ids)


def test_the_servers_segments_have_transformers_probabilities(tmp_path):
    folder, sound = save_tiny(tmp_path, seed=1), save_sound(tmp_path / "s.wav", 0.9)
    parts = {b"file": sound.read_bytes(), b"response_format": b"verbose_json"}
    head = b'--cut\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
    body, kind = b"".join(head % part for part in parts.items()) + b"--cut--\r\n", "multipart/form-data; boundary=cut"
    command = [FLOWG, "serve", folder, "--device", "cpu", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line.split()[-1] for line in server.stderr if "listening on" in line)
            request = urllib.request.Request(f"{address}/v1/audio/transcriptions", body, {"Content-Type": kind})
            first = json.load(urllib.request.urlopen(request))["segments"][0]
        finally:
            server.kill()

    model, extractor, samples = load(folder, sound)
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    options = dict(return_dict_in_generate=True, output_scores=True, force_unique_generate_call=True)
    window = model.generate(features, return_timestamps=True, **options)
    logprobs, tokens = torch.cat(window.scores).log_softmax(-1), window.sequences[0, -len(window.scores) :]
    total = logprobs[range(len(tokens)), tokens].sum()
    assert first["avg_logprob"] == pytest.approx(float(total / ((tokens != END).sum() + 1)), rel=1e-3)
    opening = model(features, decoder_input_ids=torch.tensor([[START]])).logits[0, 0].softmax(-1)
    assert first["no_speech_prob"] == pytest.approx(float(opening[NO_SPEECH]), rel=1e-3)


def test_a_compiled_model_transcribes(tmp_path):
    folder = save_tiny(tmp_path / "whisper")
    compare(folder, save_sound(tmp_path / "s.wav", 2.1), "ref", model=Flowg(tmp_path).compile(folder, "fg"))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"encoder_window": 3}, '"encoder_window" is 3'),
        ("config.json", {"decoder_layers": 1}, '"decoder.layers.1.encoder_attn.k_proj.weight" has no place'),
        ("config.json", {"encoder_ffn_dim": 47}, '"encoder.layers.0.fc1.weight" has shape'),
        ("config.json", {"encoder_layers": 2**40}, '"encoder_layers" is not a size'),
        ("preprocessor_config.json", {"dither": 0.1}, '"dither" is 0.1'),
        ("preprocessor_config.json", {"feature_size": 80}, "takes 20 mels"),
        ("generation_config.json", {"num_beams": 5}, '"num_beams" is 5'),
        ("generation_config.json", {"eos_token_id": 9999}, '"eos_token_id" is not'),
        ("generation_config.json", {"lang_to_id": {"<|en|>": EN}}, 'does not know the language "de"'),
        ("model.safetensors", "model.encoder.conv1.bias", '"encoder.conv1.bias" is missing'),
    ],
)
def test_what_is_not_implemented_or_damaged_is_refused_by_name(file, change, cause, tmp_path):
    path = save_tiny(tmp_path) / file
    if isinstance(change, str):
        save_file({name: x.clone() for name, x in load_file(path).items() if name != change}, path)
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(Refusal, match=cause):
        Flowg(tmp_path)("transcribe", tmp_path, save_sound(tmp_path / "s.wav", 0.2), "--language", "de")


SENTENCES = [
    "The river rises in the hills, and reaches the sea after two hundred miles.",
    "Boats carry grain and timber along it for most of the year.",
    "In winter the water is often too high, and the bridges are closed.",
]


@pytest.mark.skipif(not ALL or not shutil.which("espeak-ng") or not shutil.which("sox"), reason="needs speech")
@pytest.mark.parametrize(
    ("voice", "text", "device", "flags", "options"),
    [
        ("en", SENTENCES[0], "cpu", [], {}),
        ("en", SENTENCES[1], "vulkan", [], {}),
        ("en", " ".join(SENTENCES * 5), "cpu", ["--timestamps"], {}),
        ("de", "Heute ist das Wetter schön, und wir gehen in den Park.", "cpu", [], {}),
        ("es", "Buenos días. Hoy vamos a la playa.", "cpu", ["--translate"], {"task": "translate"}),
    ],
    ids=["short", "vulkan", "long", "German", "translated"],
)
def test_whisper_tiny_gives_transformers_words(voice, text, device, flags, options, tmp_path):
    from huggingface_hub import snapshot_download

    spoken = subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "--stdout", text], capture_output=True, check=True)
    subprocess.run(["sox", "-R", "-", "-r", str(RATE), tmp_path / "s.wav"], input=spoken.stdout, check=True)
    folder = snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.safetensors"])
    compare(folder, tmp_path / "s.wav", device, flags, model="hf:openai/whisper-tiny", **options)
