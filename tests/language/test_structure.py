"""`flowg run` with schemas and drafts, and the bits of logits on `cpu`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
from command import EVERYTHING, SMOLLM2, flowg, logits, refusal
from server import serving
from tiny import write_gguf

TEXT, NUMBER = {"type": "string", "maxLength": 12}, {"type": "number", "minimum": -5, "exclusiveMaximum": 2.5}


def record(required=None, **properties):
    names = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}


SCHEMAS = [
    {"type": "boolean"},
    {"type": ["null", "integer"], "minimum": 3, "maximum": 999},
    {"type": "integer", "minimum": -50, "maximum": 50, "multipleOf": 7},
    {"enum": ["é", 'a"b', 1.5, None, [1], {"k": True}]},
    {"const": {"a": [1, "\n"]}},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"type": "array", "items": TEXT, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, TEXT], "items": False, "minItems": 2},
    record(name=TEXT, size=NUMBER),
    record(["b"], a=TEXT, b={"type": "boolean"}, c={"type": "null"}),
    record(inner=record(list={"type": "array", "items": record(x={"enum": [1, 2]}), "maxItems": 2})),
    {"anyOf": [TEXT, record(x={"type": "boolean"})]},
    {"oneOf": [record(kind={"const": "cat"}, lives={"enum": [7, 9]}), record(kind={"const": "dog"}, name=TEXT)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    {"$ref": "#/$defs/link", "$defs": {"link": record(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/link"}]})}},
    {"type": "object", "patternProperties": {"^[a-c]$": {"type": "null"}}, "additionalProperties": False},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("structure") / "tiny.gguf"
    write_gguf(path)
    return path


@pytest.mark.parametrize("is_trained", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_answer_that_ends_by_itself_is_valid(model, is_trained):
    schemas = [schema for schema in SCHEMAS if is_trained or json.dumps(schema, ensure_ascii=False).isascii()]
    with serving(f"hf:{SMOLLM2}" if is_trained else model, "--device", "cpu") as server:

        def ask(case):
            response_format = {"type": "json_schema", "json_schema": {"name": "it", "schema": case[0]}}
            return server.client.chat.completions.create(
                model="any",
                messages=[{"role": "user", "content": "Make something up, in JSON."}],
                temperature=1,
                seed=case[1],
                max_tokens=200,
                response_format=response_format,
            ).choices[0]

        cases = [(schema, seed) for schema in schemas for seed in range(10 if EVERYTHING else 3)]
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(ask, cases))
    ended = [
        (case[0], it.message.content) for case, it in zip(cases, answers, strict=True) if it.finish_reason == "stop"
    ]
    print(f"{len(ended)} of {len(cases)} ended by themselves")
    assert len(ended) > len(cases) // 2
    for schema, text in ended:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_run_keeps_to_a_schema(model, tmp_path, encoding):
    schema = record(side={"enum": ["L", "R"]})
    (tmp_path / "schema.json").write_text(json.dumps(schema, indent=1), encoding=encoding, newline="\r\n")
    text = flowg("run", model, "-p", "Well?", "--json-schema", tmp_path / "schema.json", "--device", "cpu")
    jsonschema.validate(json.loads(text), schema)


def test_run_keeps_to_a_grammar_in_each_turn(model, tmp_path):
    (tmp_path / "a.gbnf").write_text('root ::= [0-9]{3} "!"')
    text = flowg("run", model, "--chat", "--grammar", tmp_path / "a.gbnf", "--device", "cpu", text="one\ntwo\n")
    assert re.fullmatch(r"(\d{3}!\n){2}", text)
    assert flowg("run", model, "-p", "Well?", "--regex", "yes|no", "--device", "cpu") in ("yes", "no")


def test_a_schema_that_cannot_be_kept_is_refused_by_its_file_and_keyword(model, tmp_path):
    (tmp_path / "set.json").write_text('{"type": "array", "uniqueItems": true}')
    message = refusal("run", model, "-p", "Well?", "--json-schema", tmp_path / "set.json", "--device", "cpu")
    assert "set.json" in message and "uniqueItems" in message


@pytest.mark.parametrize("sampling", [[], ["--temp", "0.5", "--seed", "4", "--top-p", "0.9"]])
def test_speculation_changes_no_text(model, tmp_path, sampling):
    write_gguf(tmp_path / "draft.gguf", layers=1)
    words = ["run", model, "-p", "Well?", "-n", "150", "--device", "cpu", *sampling]
    expected = flowg(*words)
    assert len(expected) > 10
    for flags in (["--speculate", "15"], ["--draft", model], ["--draft", tmp_path / "draft.gguf"]):
        assert flowg(*words, *flags) == expected


@pytest.mark.parametrize("quantize", [[], ["--quantize", "q8_0"], ["--quantize", "q4_0"]])
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen3moe", "mamba2"])
def test_on_the_cpu_no_bit_depends_on_the_batch(tmp_path, architecture, quantize):
    write_gguf(tmp_path / "a.gguf", architecture)
    tokens = [index * 7 % 90 for index in range(230)]
    first, *others = (
        logits(tmp_path / "a.gguf", tokens, "--device", "cpu", "--batch", n, *quantize) for n in (1, 3, 64)
    )
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_min_tokens_holds_back_the_end(model):
    with serving(model, "--device", "cpu") as server:
        lengths = [len(server.text("Well?", logit_bias={"95": 100}, extra_body={"min_tokens": n})) for n in (0, 1, 7)]
    assert lengths == [0, 1, 7]
