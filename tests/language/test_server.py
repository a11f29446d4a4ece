"""`flowg serve` against OpenAI's client."""

import http.client
import json
import random
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import openai
import pytest
from command import EVERYTHING, SMOLLM2, logits
from server import KEY, Server, serving
from tiny import CHARACTERS, END, write_gguf

# Logits this close, as a share of the largest, may change places with the size of the batch.
NEAR_TIE = 5e-3


class Serving(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def serve(self, name: str, *flags: str, device: str = "cpu") -> Server:
        return self.enterContext(serving(write_gguf(self.folder / f"{name}.gguf", name), "--device", device, *flags))

    def assert_greedy(self, server: Server, prompt: str, answer: openai.types.Completion) -> None:
        """Each token must be the best after those before it, for the interpreter and with no other sequence."""
        choice = answer.choices[0]
        tokens = [CHARACTERS.index(c) for c in prompt + choice.text] + [END] * (choice.finish_reason == "stop")
        rows = logits(server.model, tokens[:-1], "--device", "ref")[len(prompt) - 1 :]
        for row, token in zip(rows, tokens[len(prompt) :], strict=True):
            self.assertLessEqual(row.max() - row[token], NEAR_TIE * abs(rows).max(), (server.model, prompt))

    def crowd(self, server: Server, prompts: list[str], requests: int) -> list[tuple[str, openai.types.Completion]]:
        """32 clients, of whose requests one in eight is no JSON and one in eight is abandoned."""

        def visit(number: int) -> tuple[str, openai.types.Completion] | None:
            prompt = prompts[number % len(prompts)]
            if number % 8 == 3:
                self.assertEqual(server.ask("/v1/completions", b'{"prompt": "a')[0], 400)
            elif number % 8 == 6:
                body = json.dumps({"prompt": prompt, "max_tokens": 9999, "stream": number % 16 == 6})
                with closing(server.send("/v1/completions", body.encode())) as connection:
                    if number % 16 == 6:
                        connection.getresponse().read(1)
            else:
                return prompt, server.complete(prompt, 6 + len(prompt) % 13)
            return None

        with ThreadPoolExecutor(32) as pool:
            answers = [answer for answer in pool.map(visit, range(requests)) if answer]
        server.await_requests(0)
        return answers

    def check_crowd(self, server: Server, requests: int) -> None:
        rng = random.Random(requests)
        openings = ["", "".join(rng.choices(CHARACTERS, k=21))]
        prompts = [rng.choice(openings) + "".join(rng.choices(CHARACTERS, k=rng.randint(1, 20))) for _ in range(21)]
        prompts = [prompt.replace("aa", "ab") for prompt in prompts]
        distinct = {(prompt, a.choices[0].text): a for prompt, a in self.crowd(server, prompts, requests)}
        for (prompt, _), answer in distinct.items():
            self.assert_greedy(server, prompt, answer)

    def test_each_of_a_crowd_gets_its_own_answer(self) -> None:
        pairs = [("qwen3moe", "vulkan"), ("mamba2", "cpu"), ("gemma3", "cpu")]
        pairs += [("qwen3moe", "cpu"), ("gpt2", "cpu"), ("mamba2", "vulkan")] * EVERYTHING
        for name, device in pairs:
            with self.subTest(name=name, device=device):
                self.check_crowd(self.serve(name, "--ctx", "64", "--slots", "8", device=device), 48)

    @pytest.mark.slow
    def test_memory_stays_flat(self) -> None:
        server = self.serve("llama", "--ctx", "128")
        self.check_crowd(server, 400)
        before = server.resident_bytes()
        self.check_crowd(server, 1000)
        after = server.resident_bytes()
        print(f"resident before and after 1,000 requests: {before / 2**20:.1f} and {after / 2**20:.1f} MiB")
        self.assertLess(after - before, 4 << 20)

    def test_streams_stops_seeds_and_usage(self) -> None:
        server, prompt = self.serve("llama"), "Once upon a time, in a valley,"
        whole = server.complete(prompt)
        text, usage = whole.choices[0].text, whole.usage
        assert usage
        self.assertEqual((usage.prompt_tokens, usage.completion_tokens, len(text)), (len(prompt), 24, 24))
        self.assertEqual([model.id for model in server.client.models.list()], ["llama"])
        for stop, reason in [(text[9:12], "stop"), (text[-2:] + "é", "length")]:
            chunks = server.client.completions.create(
                model="any", prompt=prompt, max_tokens=24, temperature=0, stop=[stop], stream=True
            )
            choices = [chunk.choices[0] for chunk in chunks]
            self.assertEqual(
                ("".join(c.text for c in choices), choices[-1].finish_reason), (text.split(stop)[0], reason)
            )
        again = server.complete(prompt + "and").usage
        assert again and again.prompt_tokens_details
        self.assertGreaterEqual(again.prompt_tokens_details.cached_tokens or 0, len(prompt))
        first, second, other = (server.text(prompt, temperature=1.5, top_p=0.9, seed=seed) for seed in (1, 1, 2))
        self.assertEqual(first, second)
        self.assertNotEqual(first, other)

    def test_chats_with_one_opening_keep_their_slots(self) -> None:
        server, opening = self.serve("llama", "--slots", "4"), "You are a help. " * 4
        prompts = [opening + letter * 40 + more for more in ("", "more") for letter in "xy"]
        reused = [server.complete(prompt, 1).model_dump()["usage"]["prompt_tokens_details"] for prompt in prompts]
        self.assertEqual([details["cached_tokens"] for details in reused], [0, 64, 104, 104])

    def test_other_spellings_and_web_pages(self) -> None:
        server = self.serve("llama", "--ctx", "64", "--allow-origin", "http://localhost:3000")
        body = b'\xef\xbb\xbf{"prompt": "b", "temperature": 0, "max_tokens": 24.0, "repeat_penalty": 9}'
        penalized = server.ask("/v1/completions", body)[1]["choices"][0]["text"]
        self.assertEqual(penalized, server.text("b", extra_body={"repetition_penalty": 9}))
        self.assertNotEqual(penalized, server.text("b"))
        long = json.dumps({"prompt": "x" * 65}).encode()
        self.assertEqual(server.ask("/v1/completions", long)[1]["error"]["code"], "context_length_exceeded")
        with self.assertRaises(openai.PermissionDeniedError):
            server.complete("x", extra_headers={"Origin": "http://localhost:3001"})
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("OPTIONS", "/v1/completions", headers={"Origin": "http://localhost:3000"})
            self.assertEqual(connection.getresponse().getheader("Access-Control-Allow-Origin"), "http://localhost:3000")

    def test_refusals(self) -> None:
        server = self.serve("llama", "--ctx", "64", "--max-body", "1000")
        with self.assertRaises(openai.AuthenticationError):
            server.client.with_options(api_key=KEY + "s").models.list()
        with self.assertRaisesRegex(openai.BadRequestError, "more than the context of 64"):
            server.complete("x" * 65)
        for option, value in [("n", 0), ("temperature", -1), ("top_p", "high"), ("stop", [3])]:
            with self.assertRaisesRegex(openai.BadRequestError, option.replace("_", ".")):
                server.complete("x", 1, **{option: value})
        self.assertEqual(server.ask("/v1/completions", b" " * 2_000_000)[0], 413)
        self.assertEqual(server.ask("/v1/completions", b"[" * 999)[0], 400)
        self.assertEqual(server.ask("/v1/chat/completions", b'{"messages": [{"role": "user"}]}')[0], 400)
        self.assertEqual([server.ask(path)[0] for path in ("/v1/completions", "/v3", "/health")], [405, 404, 200])
        self.assertEqual(server.complete("x" * 60, 50).choices[0].finish_reason, "length")

    @pytest.mark.slow
    def test_a_trained_model_chats_and_its_queue_is_bounded(self) -> None:
        flags = ["--device", "cpu", "--quantize", "q8_0", "--slots", "1", "--queue", "1", "--ctx", "8192"]
        server = self.enterContext(serving(f"hf:{SMOLLM2}", *flags))
        chat: dict[str, Any] = {"model": "any", "temperature": 0, "max_tokens": 12}
        chat["messages"] = [{"role": "user", "content": "What is the capital of France?"}]
        answer = server.client.chat.completions.create(**chat).choices[0]
        self.assertEqual((answer.message.role, answer.finish_reason), ("assistant", "stop"))
        self.assertIn("Paris", answer.message.content)
        *chunks, total = server.client.chat.completions.create(
            **chat, stream=True, stream_options={"include_usage": True}
        )
        self.assertEqual("".join(chunk.choices[0].delta.content for chunk in chunks), answer.message.content)
        self.assertEqual(total.usage.prompt_tokens_details.cached_tokens, total.usage.prompt_tokens - 1)

        long = json.dumps({"prompt": "1, 2, 3, " * 300, "max_tokens": 5000, "temperature": 0}).encode()
        with closing(server.send("/v1/completions", long)), closing(server.send("/v1/completions", long)):
            server.await_requests(2)
            with self.assertRaises(openai.RateLimitError):
                server.complete("x")
        server.await_requests(0)
        self.assertTrue(server.text("The capital of France is", 2).startswith(" Paris"))
