#!/usr/bin/env python3
"""Compares chat templates with Jinja2 under `transformers`. As a program, it takes every template in a folder."""

import argparse
import sys
import tempfile
from functools import cache
from pathlib import Path

import transformers
from server import serving
from tiny import byte_level_bpe, write_checkpoint

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "image_token": "<image>"}
ODD = 'Où est l\'été? <b>1 < 2 & "3"</b>\\n 猫 🐈\u00a0\u200b\x1f'
PROPERTIES = {
    "city": {"type": "string", "description": f"A city. {ODD}", "enum": ["Nîmes", "O'Hare"]},
    "days": {"type": "array", "description": "Days", "items": {"type": "integer", "minimum": 0}},
    "step": {"type": "number", "description": "A step", "default": 1e-5, "maximum": 1e16, "nullable": True},
    "more": {"type": "object", "properties": {"b": {"type": ["boolean", "null"]}, "a": {"type": "string"}}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"], "additionalProperties": False}
PLAIN = {"type": "object", "properties": {"z": {"type": "string", "description": "Zone"}}, "required": ["z"]}
TOOLS = [
    {"type": "function", "function": {"name": "now", "description": "It's <now>.", "parameters": PLAIN}},
    {"type": "function", "function": {"name": "weather", "description": ODD, "parameters": PARAMETERS}},
]
ARGUMENTS = {"city": ODD, "days": [1, 2], "step": 1e-7, "more": {"b": None, "a": True}}
CALLS = [
    {"id": "abcdefgh1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}},
    {"id": "abcdefgh2", "type": "function", "function": {"name": "now", "arguments": {}}},
]


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def used(calls):
    results = [
        said("tool", f'{{"sky": "{ODD[:12]}"}}', tool_call_id=c["id"], name=c["function"]["name"]) for c in calls
    ]
    return [said("user", "Go."), said("assistant", "", tool_calls=calls, reasoning_content="Hm."), *results]


TURNS = [said("user", f" {ODD}\n"), said("assistant", "<think>\nSo.\n</think>\n\nThere. "), said("user", "And?")]
# Each is a chat, the fields of its request, and the template's variables.
CHATS = [
    ([said("user", "Hello")], {}, {}),
    ([said("user", "")], {}, {"enable_thinking": False}),
    ([said("system", ODD), *TURNS], {}, {"enable_thinking": True, "reasoning_effort": "high"}),
    ([said("system", "/no_think </s>"), said("user", "<s>a<pad>\r\n", name="Zoë")], {}, {}),
    ([TURNS[0], said("assistant", "4", reasoning_content=" Two pairs. "), TURNS[2]], {}, {}),
    (TURNS[:2], {"add_generation_prompt": False}, {}),
    ([TURNS[0], said("assistant", "It is ")], {"add_generation_prompt": False, "continue_final_message": True}, {}),
    (TURNS[:1], {}, {"tools": TOOLS[:1]}),
    (TURNS[:1], {}, {"tools": []}),
    ([said("system", "Be brief."), TURNS[0]], {}, {"tools": TOOLS}),
    (TURNS[:1], {}, {"tools": [{"type": "function", "function": {"name": "bare"}}]}),
    (TURNS[:1], {}, {"documents": [{"doc_id": 1, "title": "É", "text": ODD}]}),
    (used(CALLS[:1]), {}, {"tools": TOOLS[:1]}),
    ([*used(CALLS), said("assistant", "Sunny."), TURNS[2]], {}, {"tools": TOOLS}),
    (used(CALLS[:1]), {}, {}),
]


@cache
def checkpoint():
    """A model, and its tokenizer in `transformers`. The folder lasts as long as the process."""
    scratch = tempfile.TemporaryDirectory()
    folder = write_checkpoint(Path(scratch.name), tokenizer=byte_level_bpe(*SPECIAL.values()), tokenizer_config=SPECIAL)
    return folder, transformers.AutoTokenizer.from_pretrained(folder), scratch


def renderings(template, chats):
    """For each chat, the text from `transformers` and the text from flowg, or an exception for either's refusal."""
    folder, oracle, _ = checkpoint()
    (folder / "chat_template.jinja").write_bytes(template.encode())
    with serving(folder, "--device", "ref", "--slots", "1", "--ctx", "16") as server:
        for messages, fields, variables in chats:
            options = {"add_generation_prompt": True} | fields | variables
            try:
                want = oracle.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
            except Exception as cause:
                want = cause
            status, got = server.post("/apply-template", messages=messages, chat_template_kwargs=variables, **fields)
            yield want, got["prompt"] if status == 200 else ValueError(got["error"]["message"])


def verdict(want, got):
    if isinstance(got, Exception):
        if isinstance(want, Exception):
            return "both refuse"
        return "it reads no tool calls" if str(got).startswith('"messages[') else "WRONG"
    return "only Jinja2 refuses" if isinstance(want, Exception) else "equal" if want == got else "WRONG"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="such as llama.cpp's models/templates")
    counts: dict[str, int] = {}
    for path in sorted(parser.parse_args().folder.glob("*.jinja")):
        for number, (want, got) in enumerate(renderings(path.read_text(), CHATS)):
            counts[word] = counts.get(word := verdict(want, got), 0) + 1
            if word in ("WRONG", "only Jinja2 refuses"):
                want, got = str(want), str(got)
                start = max(0, next((n for n, (a, b) in enumerate(zip(want, got, strict=False)) if a != b), 0) - 20)
                print(f"{path.name}, chat {number}: {word}: {want[start:][:100]!r}, {got[start:][:100]!r}", flush=True)
    print(counts)
    return "WRONG" in counts


if __name__ == "__main__":
    sys.exit(main())
