#!/usr/bin/env python3
"""Time `flowg serve` beside llama-server on the same GGUF file, and print Markdown tables.

- load: clients that each send 512 random tokens and take 128, one request after another. Speculation is off, since
  random weights repeat themselves. The servers take turns, and each figure is the median of the rounds.
- repeat: how many of sixteen greedy answers change when they are asked for again, and all at once.
- schema: flowg's time for a token with a schema and without.
- speculation: the same with guesses and without, where a trained model is asked to repeat a text.
"""

import argparse
import http.client
import json
import random
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing import Pool
from pydoc_data.topics import topics
from typing import Any

PROMPT, ANSWER = 512, 128
Request = dict[str, Any]
PERSON = {"name": {"type": "string", "maxLength": 24}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
PERSON |= {"role": {"enum": ["cook", "pilot"]}, "notes": {"type": "string", "maxLength": 80}}
RECORD = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 40}


@dataclass
class Answer:
    """When a request was sent, and when each piece of its text came."""

    sent: float
    times: list[float]
    text: str
    tokens: int

    def seconds_a_token(self) -> float:
        return (self.times[-1] - self.times[0]) / (self.tokens - 1)


def ask(port: int, request: Request) -> Answer:
    body = {"model": "any", "temperature": 0, "max_tokens": ANSWER, "ignore_eos": True, "stream": True} | request
    body["stream_options"] = {"include_usage": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        sent = time.monotonic()
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        lines = [(time.monotonic(), line) for line in response if line.startswith(b"data: {")]
    events = [(when, json.loads(line[5:])) for when, line in lines]
    assert "usage" in events[-1][1], events[-1]
    pieces = [(when, choice["text"]) for when, event in events for choice in event["choices"] if choice["text"]]
    text, tokens = "".join(text for _, text in pieces), events[-1][1]["usage"]["completion_tokens"]
    return Answer(sent, [when for when, _ in pieces], text, tokens)


def ask_each(port: int, requests: list[Request]) -> list[Answer]:
    return [ask(port, request) for request in requests]


def is_up(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except OSError:
        return False


@contextmanager
def serving(*command: object) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_up(port):
                assert process.poll() is None, f"{' '.join(words)} has ended"
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def random_request(length: int = PROMPT) -> Request:
    return {"prompt": [random.randrange(300, 30000) for _ in range(length)]}


def under_load(port: int, clients: int) -> list[float]:
    """Tokens a second, then the median and 99th percentile of the milliseconds to the first token and between two."""
    with Pool(clients) as pool:
        work = [(port, [random_request() for _ in range(max(2, 4 // clients))]) for _ in range(clients)]
        answers = [answer for own in pool.starmap(ask_each, work, 1) for answer in own]
    assert all(answer.tokens == ANSWER for answer in answers)
    span = max(answer.times[-1] for answer in answers) - min(answer.sent for answer in answers)
    firsts = [answer.times[0] - answer.sent for answer in answers]
    gaps = [b - a for answer in answers for a, b in pairwise(answer.times)]
    marks = [statistics.quantiles(times, n=100, method="inclusive") for times in (firsts, gaps)]
    return [ANSWER * len(answers) / span, *(1000 * own[share - 1] for own in marks for share in (50, 99))]


def load(ports: dict[str, int], args: argparse.Namespace) -> None:
    print("| clients | server | tokens/s | first token, ms: median | 99% | between tokens, ms: median | 99% |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    for clients in args.clients:
        rounds = [{name: under_load(port, clients) for name, port in ports.items()} for _ in range(args.rounds + 1)]
        for name in ports:
            speed, *times = map(statistics.median, zip(*(one[name] for one in rounds[1:]), strict=True))
            print(f"| {clients} | {name} | {speed:,.0f} | {' | '.join(f'{ms:,.1f}' for ms in times)} |", flush=True)


def repeat(ports: dict[str, int], _: argparse.Namespace) -> None:
    requests = [random_request(40) | {"max_tokens": 24} for _ in range(16)]
    for name, port in ports.items():
        first, again = ask_each(port, requests), ask_each(port, requests)
        with Pool(len(requests)) as pool:
            together = pool.starmap(ask, [(port, request) for request in requests], 1)
        changed = [sum(a.text != b.text for a, b in zip(first, other, strict=True)) for other in (again, together)]
        print(f"{name}: of 16 answers, {changed[0]} change from the cache, and {changed[1]} in one batch", flush=True)


def compare(title: str, sides: list[tuple[int, Request]], rounds: int) -> list[Answer]:
    turns = [[ask(*side) for side in sides] for _ in range(rounds + 1)][1:]
    without, given = (1000 * statistics.median(map(Answer.seconds_a_token, own)) for own in zip(*turns, strict=True))
    print(f"{title}: {given:.3f} ms a token, and {without:.3f} without: {given / without:.2f} times", flush=True)
    return turns[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a GGUF file with a tokenizer")
    parser.add_argument("tests", nargs="+", choices=["load", "repeat", "schema", "speculation"])
    parser.add_argument("--flowg", default="target/release/flowg")
    parser.add_argument("--peer", default="llama-server")
    parser.add_argument("--peer-flags", default="--cache-ram 0 --backend-sampling", help="those that speed it up")
    parser.add_argument("--device", action="append", help="flowg's; load and repeat take several")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    random.seed(1)
    slots, devices = max(16, *args.clients), args.device or ["auto"]
    with ExitStack() as stack:

        def flowg(device: str, *flags: object) -> int:
            command = [args.flowg, "serve", args.model, "--device", device, "--slots", slots, *flags]
            return stack.enter_context(serving(*command))

        ports = {f"flowg {device}": flowg(device, "--speculate", 0) for device in devices}
        own = next(iter(ports.values()))
        if "schema" in args.tests:
            request = {"prompt": "Some people, in JSON:\n", "temperature": 1, "seed": 1, "max_tokens": 256}
            constrained = request | {"json_schema": SCHEMA, "ignore_eos": False}
            assert compare("schema", [(own, request), (own, constrained)], args.rounds)[1].text.startswith("[")
        if "speculation" in args.tests:
            text = " ".join(topics["with"].split()[:150])
            request = {"prompt": f"{text}\n\nOnce more:\n\n{text[:40]}"}
            plain, guessed = compare("speculation", [(own, request), (flowg(devices[0]), request)], args.rounds)
            print(f"the texts are {'the same' if plain.text == guessed.text else 'not the same'}: {plain.text[:60]!r}")
        if tests := [test for test in (load, repeat) if test.__name__ in args.tests]:
            flags = ["-np", slots, "-c", slots * 1024, "-ngl", 99, "-fa", "on", "--threads-http", slots + 2]
            flags += args.peer_flags.split()
            ports["llama-server"] = stack.enter_context(serving(args.peer, "-m", args.model, *flags))
            for test in tests:
                test(ports, args)


if __name__ == "__main__":
    main()
