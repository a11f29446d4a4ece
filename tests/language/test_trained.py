"""Published tokenizers against Hugging Face's `tokenizers`, and a chat with a trained model."""

import json
import os
import pty
import random
import re
import select
import unittest
from pathlib import Path

import pytest
from command import FLOWG, ROOT, SMOLLM2, attempt, flowg
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

ODD = [
    "吾輩は猫である。名前はまだ無い。 你好，世界！ 안녕하세요 สวัสดี مرحبا ١٢٣ नमस्ते",
    "👩‍👩‍👧‍👦 🇳🇿👍🏽 ❤️ e\u0301 ½ Ⅷ ſ İ ǅ \U0010ffff \ufffd",
    " a  b   c\t\td \n \n\n  \r\n\r \u00a0\u00a0x\u2003\u3000\u200b\ufeff\x0b\x0c\x1c\x85\u2028 \x00  ",
    "I'M we'Re 'll don’t 1234567 3.14e-10 $1,000 <|endoftext|> <|im_start|>x<|im_end|> <|im_",
]


def sample() -> str:
    """Prose, code, the odd lines, and scraps of those in random order."""
    rng, odd = random.Random(1), "".join(ODD)
    scraps = (odd[start : start + rng.randint(1, 5)] for start in rng.choices(range(len(odd)), k=20_000))
    files = [
        (ROOT / name).read_text() for name in ("ARCHITECTURE.md", "crates/flowg-llm/src/tokenizer/mod.rs", __file__)
    ]
    return "".join([*files, *ODD, *scraps])


@pytest.mark.slow
class Text(unittest.TestCase):
    def test_ids_are_those_of_the_library(self) -> None:
        for name in [SMOLLM2, "openai-community/gpt2"]:
            library = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
            folder = Path(hf_hub_download(name, "config.json")).parent
            for text in [sample(), *ODD]:
                got = json.loads(flowg("tokenize", folder, text=text))
                self.assertTrue(got == list(library.encode(text, add_special_tokens=False).ids), (name, text[:80]))

    def test_a_checkpoint_is_packed_in_four_bits(self) -> None:
        flags = ["--device", "cpu", "--quantize", "q4_0", "-n", 12]
        self.assertIn("Paris", flowg("run", f"hf:{SMOLLM2}", *flags, "-p", "What is the capital of France?"))

    def test_a_chat_remembers_and_keeps_its_cache(self) -> None:
        chat = ["run", f"hf:{SMOLLM2}", "--device", "cpu", "--quantize", "q8_0", "--chat", "-n", 24]
        done = attempt(*chat, "--system", "Be brief.", text="My name is Ingrid.\r\n\nWhat is my name?\n")
        self.assertIn("Ingrid", done.stdout.decode().splitlines()[-1])
        turns = re.findall(r"read (\d+) tokens, reused (\d+), generated (\d+)", done.stderr.decode())
        (read, none, generated), (_, reused, _) = (map(int, turn) for turn in turns)
        self.assertEqual((none, reused), (0, read + generated - 1))

        done = attempt(*chat, "--ctx", 48, text="Count to fifty.\nGo on.\n")
        self.assertEqual(done.returncode, 1)
        self.assertIn("the context is full", done.stderr.decode())

    def test_ctrl_c_ends_an_answer_and_not_the_chat(self) -> None:
        child, terminal = pty.fork()
        if not child:
            command = [FLOWG, "run", f"hf:{SMOLLM2}", "--device", "cpu", "--quantize", "q8_0"]
            os.execvpe(FLOWG, command, os.environ | {"TERM": "xterm"})

        def expect(text: bytes) -> bytes:
            seen = b""
            while text not in seen:
                self.assertTrue(select.select([terminal], [], [], 300)[0], seen)
                seen += os.read(terminal, 1)
            return seen

        try:
            expect(b"> ")
            os.write(terminal, b"Write a very long story about a lighthouse.\r")
            expect(b" the ")
            os.write(terminal, b"\x03")
            expect(b"generated ")
            self.assertLess(int(expect(b"\n")), 150)
            expect(b"> ")
            os.write(terminal, b"exit\x1b[H/\r")
            self.assertEqual(os.waitpid(child, 0)[1], 0)
        finally:
            os.close(terminal)
