"""Tokenizers of checkpoints against `transformers`, and the emitted page's against flowg's."""

import json
import random
import subprocess

import pytest
import transformers
from command import attempt, flowg, refusal
from server import serving
from tiny import byte_level_bpe, sentencepiece_bpe, unigram, wordpiece, write_checkpoint, write_gguf
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

ADDED = [
    AddedToken("<l>", lstrip=True, normalized=False),
    AddedToken("<r>", rstrip=True, special=True),
    AddedToken("sat", single_word=True, normalized=False),
    AddedToken("<note>"),
    AddedToken("é t", rstrip=True),
    AddedToken("<n>", special=True, normalized=True),
    AddedToken("e><", normalized=False),
]
SCRAPS = [
    *(token.content for token in ADDED),
    "<s>",
    "<new>",
    "<pad>",
    "the",
    "cat",
    "e\u0301 t",
    " ",
    "  ",
    "\n",
    "_",
    "猫",
    "1",
]
PAGE = """
import { readFileSync } from "node:fs";
import { promptTokens } from "./text.js";
import { Tokenizer } from "./tokenizer.js";
const { metadata } = JSON.parse(readFileSync("plan.json", "utf8"));
const tokenizer = new Tokenizer(metadata);
const attempt = (work) => { try { return work(); } catch (error) { return error.message; } };
console.log(JSON.stringify(JSON.parse(readFileSync(0, "utf8")).map((text) => ({
  ids: tokenizer.encode(text, true),
  chat: attempt(() => promptTokens(tokenizer, metadata, text, false)),
}))));
"""


def texts(count):
    rng = random.Random(1)
    return ["".join(rng.choices(SCRAPS, k=rng.randint(1, 9))) for _ in range(count)]


def on_page(model, messages):
    flowg("compile", model, "--emit", "wasm", "-o", folder := model.with_name("page"))
    command = ["node", "--input-type=module", "-e", PAGE]
    return json.loads(subprocess.check_output(command, cwd=folder, input=json.dumps(messages), text=True))


def with_rules(kind):
    tokenizer = (
        byte_level_bpe("<s>") if kind in ("bytes", "nfc") else sentencepiece_bpe(None if kind == "prepend" else kind)
    )
    if kind == "nfc":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(ADDED)
    return tokenizer


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in ("bytes", "nfc", "prepend", "first", "always", "never")),
        ("prepend", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("prepend", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("first", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("bytes", {"pad_token": "<pad>", "additional_special_tokens": ["<new>", "cat"]}),
        ("bytes", {"added_tokens_decoder": {"900": {"content": "<new>", "lstrip": True, "special": True}}}),
    ],
    ids=str,
)
def test_ids_are_those_of_transformers(tmp_path, kind, settings):
    model = write_checkpoint(tmp_path / "model", tokenizer=with_rules(kind), tokenizer_config=settings)
    oracle, samples = transformers.AutoTokenizer.from_pretrained(model), texts(400)
    # One long text tries the middle, and the short ones the start and the end.
    for text in ["".join(samples), *samples[:25]]:
        assert json.loads(flowg("tokenize", model, text=text)) == oracle.encode(text, add_special_tokens=False), text
    for text, got in zip(samples, on_page(model, samples), strict=True):
        assert got["ids"] == oracle.encode(text, add_special_tokens=False), text


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (wordpiece, {}),
        (wordpiece, {"tokenizer_class": "BertTokenizer", "do_lower_case": False}),
        (unigram, {"do_lower_case": True}),
        (unigram, {"tokenizer_class": "XLMRobertaTokenizer"}),
    ],
)
def test_wordpiece_and_unigram_are_those_of_transformers_and_a_page_says_that_it_lacks_them(tmp_path, make, settings):
    model = write_checkpoint(tmp_path / "model", tokenizer=make(), tokenizer_config=settings)
    text = "The Cät[SEP] " + "".join(texts(200))
    want = transformers.AutoTokenizer.from_pretrained(model).encode(text, add_special_tokens=False)
    assert json.loads(flowg("tokenize", model, text=text)) == want
    if not settings:
        assert (
            b"takes token ids and no text" in attempt("compile", model, "--emit", "wasm", "-o", tmp_path / "p").stderr
        )
        assert "llm.tokens.kinds" not in json.loads((tmp_path / "p/plan.json").read_text())["metadata"]


def test_wordpiece_and_unigram_from_gguf(tmp_path):
    def ids(name, tokens, controls, **more):
        kinds = [2 if "unk" in token.lower() else 3 if n < controls else 1 for n, token in enumerate(tokens)]
        keys = {"model": name, "tokens": tokens, "token_type": kinds, "merges": None} | more
        model = write_gguf(tmp_path / "m.gguf", metadata={f"tokenizer.ggml.{key}": keys[key] for key in keys})
        return json.loads(flowg("tokenize", model, text=text))

    text = " The  cät sat," + "".join(texts(100)).replace("\n", " ")
    words = sorted(wordpiece().get_vocab(), key=wordpiece().token_to_id)
    spelled = words[:5] + [word[2:] if word.startswith("##") else f"▁{word}" for word in words[5:]]
    assert ids("bert", spelled, 5) == wordpiece().encode(text, add_special_tokens=False).ids
    pieces, scores = map(list, zip(*json.loads(unigram().to_str())["model"]["vocab"], strict=True))
    got = ids("t5", pieces, 4, scores=scores, add_space_prefix=True, remove_extra_whitespaces=True)
    assert got == unigram().encode(text, add_special_tokens=False).ids


def test_digits_are_grouped_from_the_right_as_by_the_models_own_pattern(tmp_path):
    groups = ["11", "111", "Ġ1"]
    tokens, merges = [*"1xĠ.", *groups], [("1", "1"), ("11", "1"), ("Ġ", "1")]
    oracle = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    patterns = [r"\d{1,3}(?=(?:\d{3})*\b)", r"\d{1,3}"]
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    oracle.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    keys = {"pre": "tiny_aya", "tokens": tokens, "token_type": None, "merges": list(map(" ".join, merges))}
    model = write_gguf(tmp_path / "m.gguf", metadata={f"tokenizer.ggml.{key}": keys[key] for key in keys})
    text = "".join("1" * count + end for count in range(1, 9) for end in ("x", ".", " "))
    assert (
        json.loads(flowg("tokenize", model, text=text)) == oracle.encode(text).ids == on_page(model, [text])[0]["ids"]
    )


def test_a_message_that_becomes_a_control_token_when_normalized_is_refused(tmp_path):
    tokenizer = with_rules("bytes")
    tokenizer.normalizer = normalizers.Lowercase()
    model = write_checkpoint(
        tmp_path, tokenizer=tokenizer, tokenizer_config={"chat_template": "{{ messages[0].content }}"}
    )
    flowg("run", model, "--device", "cpu", "-n", 1, "-p", "the <n>")
    assert "once it is normalized" in refusal("run", model, "--device", "cpu", "-p", "the <N>")


def test_the_older_files_add_tokens_too(tmp_path):
    tokenizer = byte_level_bpe()
    older = {"added_tokens": {"<new>": tokenizer.get_vocab_size()}, "special_tokens_map": {"pad_token": "<pad>"}}
    model = write_checkpoint(tmp_path, tokenizer=tokenizer, tokenizer_config={}, **older)
    want = transformers.AutoTokenizer.from_pretrained(model).encode("the<pad> <new>")
    assert json.loads(flowg("tokenize", model, text="the<pad> <new>")) == want


def test_only_a_bare_text_gets_the_post_processors_tokens(tmp_path):
    tokenizer = byte_level_bpe("<s>", "</s>", "<r>")
    special = [(text, tokenizer.token_to_id(text)) for text in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=special)
    settings = {"bos_token": "<s>", "chat_template": "<r>{{ messages[0].content }}"}
    model = write_checkpoint(tmp_path / "model", tokenizer=tokenizer, tokenizer_config=settings)
    oracle, messages = transformers.AutoTokenizer.from_pretrained(model), [{"role": "user", "content": "the cat"}]
    chat = oracle.apply_chat_template(messages, return_dict=True)["input_ids"]
    with serving(model, "--device", "cpu") as server:
        _, answer = server.post("/v1/chat/completions", messages=messages, max_tokens=1)
        assert answer["usage"]["prompt_tokens"] == len(chat)
        assert server.complete("the cat", 1).usage.prompt_tokens == len(oracle.encode("the cat"))
    assert on_page(model, ["the cat"])[0]["chat"] == chat


def test_a_pages_chat_has_the_templates_ids_or_is_refused(tmp_path):
    template = (
        "{{ bos_token }}{{ strftime_now('%d %b %Y') }}<r> {{ messages[0].content | trim }} <l>"
        "{% if '/fast' in messages[0].content %}now{% endif %}"
    )
    settings = {"bos_token": "<s>", "chat_template": template}
    model = write_checkpoint(tmp_path / "model", tokenizer=with_rules("prepend"), tokenizer_config=settings)
    oracle = transformers.AutoTokenizer.from_pretrained(model)
    messages = ["\x1f the cat\ufeff", "sat<note>", "the <s> cat", "go /fast"]
    *plain, spelled, switched = (one["chat"] for one in on_page(model, messages))
    for text, got in zip(messages, plain, strict=False):
        assert got == oracle.apply_chat_template([{"role": "user", "content": text}], return_dict=True)["input_ids"]
    assert spelled.count(oracle.bos_token_id) == 1 and "does more than to frame" in switched


def test_a_token_without_an_embedding_is_refused_only_where_it_is_used(tmp_path):
    more = {"additional_special_tokens": [f"<{n}>" for n in range(9)]}
    model = write_checkpoint(tmp_path, tokenizer=byte_level_bpe(), tokenizer_config=more)
    flowg("run", model, "--device", "cpu", "--raw", "-n", 1, "-p", "the <7>")
    assert "out of range" in refusal("run", model, "--device", "cpu", "--raw", "-p", "the <8>")


@pytest.mark.parametrize(
    ("controls", "metadata", "ends"),
    [
        (["<|file_sep|>", "<|fim_pad|>", "<|fim_prefix|>", "</s>", "[EOS]"], {}, [0, 1, 3, 4]),
        (["<|end|>", "<|return|>", "<|call|>"], {}, [1, 2]),
        (["</s>", "<|tool_response>", "<turn|>"], {}, [1, 2]),
        (["<a>", "<b>", "<c>", "<|file_sep|>"], {"fim_sep_token_id": 95, "eos_token_ids": [97]}, [0, 2]),
    ],
)
def test_a_text_ends_where_llama_cpp_ends_it(tmp_path, controls, metadata, ends):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    model = write_gguf(tmp_path / "m.gguf", metadata=metadata, controls=controls)
    flowg("compile", model, "--emit", "wasm", "-o", tmp_path / "page")
    found = json.loads((tmp_path / "page/plan.json").read_text())["metadata"]["llm.tokens.ends"]["ints"]
    assert sorted(found) == [95 + end for end in ends]
