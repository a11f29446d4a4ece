#!/usr/bin/env python3
"""Time embeddings through `flowg serve` on `cpu` beside sentence-transformers, and print a Markdown table.

Both have the same threads and the same texts, which are drawn from this project's manual. sentence-transformers is
called in this process, with its usual batches of 32; flowg's time includes HTTP and decoding its base64. They take
turns, and each figure is the median. Before timing, the embeddings are compared, and the script fails if they differ.
Needs sentence-transformers.
"""

import argparse
import base64
import json
import random
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

ROOT = Path(__file__).parents[1]
TOLERANCE = 1e-4
Rows = NDArray[np.float32]


class Case(NamedTuple):
    name: str
    texts: int
    fewest_words: int
    most_words: int
    texts_in_a_request: int
    clients: int


CASES = [
    Case("queries, one at a time", 128, 3, 12, 1, 1),
    Case("sentences, in one request", 512, 5, 30, 512, 1),
    Case("passages, in one request", 128, 30, 180, 128, 1),
    Case("sentences, one in each request of 16 clients", 512, 5, 30, 1, 16),
]


def texts_of(case: Case) -> list[str]:
    words = [word for page in sorted(ROOT.glob("docs/*.md")) for word in page.read_text().split() if word.isalpha()]
    rng = random.Random(0)
    starts = rng.sample(range(len(words) - case.most_words), case.texts)
    return [" ".join(words[start : start + rng.randint(case.fewest_words, case.most_words)]) for start in starts]


@contextmanager
def serving(flowg: str, model: str, threads: int) -> Iterator[str]:
    command = [flowg, "serve", f"hf:{model}", "--device", "cpu", "--threads", str(threads), "--port", "0", "--quiet"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while "listening on" not in log:
                line = process.stderr.readline() if process.stderr else ""
                if not line:
                    sys.exit(f"flowg serve has ended:\n{log}")
                log += line
            yield log.split()[-1]
        finally:
            process.kill()


def ask(address: str, texts: list[str]) -> Rows:
    body = json.dumps({"input": texts, "encoding_format": "base64", "truncate": True}).encode()
    with urllib.request.urlopen(f"{address}/v1/embeddings", body) as response:
        return np.stack([np.frombuffer(base64.b64decode(x["embedding"]), "<f4") for x in json.load(response)["data"]])


def through_flowg(address: str, case: Case, texts: list[str]) -> Rows:
    size = case.texts_in_a_request
    with ThreadPoolExecutor(case.clients) as clients:
        requests = [texts[start : start + size] for start in range(0, len(texts), size)]
        return np.concatenate(list(clients.map(partial(ask, address), requests)))


def through_peer(peer: SentenceTransformer, case: Case, texts: list[str]) -> Rows:
    """It gets at once all the texts that flowg's clients have open."""
    size = case.texts_in_a_request * case.clients
    return np.concatenate([peer.encode(texts[start : start + size]) for start in range(0, len(texts), size)])


def seconds(run: Callable[[], Rows]) -> float:
    # The other side's threads spin for a while after their work.
    time.sleep(0.3)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flowg", default=str(ROOT / "target/release/flowg"))
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    peer = SentenceTransformer(arguments.model, device="cpu")
    print(f"| texts a second on {arguments.threads} threads | flowg | sentence-transformers | ratio | largest error |")
    print("|---|---|---|---|---|")
    with serving(arguments.flowg, arguments.model, arguments.threads) as address:
        for case in CASES:
            texts = texts_of(case)
            runs = [partial(through_flowg, address, case, texts), partial(through_peer, peer, case, texts)]
            error = float(abs(runs[0]() - runs[1]()).max())
            if not error <= TOLERANCE:
                sys.exit(f"{case.name}: the embeddings differ by {error:.1e}")
            rounds = [[seconds(run) for run in runs] for _ in range(arguments.rounds)]
            ours, theirs = (case.texts / statistics.median(times) for times in zip(*rounds, strict=True))
            print(f"| {case.name} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
