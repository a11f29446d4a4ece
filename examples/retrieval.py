#!/usr/bin/env python3
"""Answers a question from the .md and .txt files in a folder: embeds them, reranks the nearest, and asks a model.

flowg serve hf:HuggingFaceTB/SmolLM2-135M-Instruct hf:sentence-transformers/all-MiniLM-L6-v2 \\
    hf:cross-encoder/ms-marco-MiniLM-L6-v2
examples/retrieval.py FOLDER "QUESTION"
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import openai

CHAT, EMBEDDER, RERANKER = "SmolLM2-135M-Instruct", "all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2"
WORDS, CANDIDATES, SOURCES, BATCH = 100, 20, 3, 256
URL, KEY = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8080/v1"), os.environ.get("FLOWG_API_KEY", "none")
client = openai.OpenAI(base_url=URL, api_key=KEY)


def passages(path: Path) -> list[str]:
    paragraphs = [text.split() for text in path.read_text("utf-8-sig", "replace").split("\n\n")]
    return [" ".join(words[start : start + WORDS]) for words in paragraphs for start in range(0, len(words), WORDS)]


def embed(texts: list[str]) -> list[list[float]]:
    batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
    answers = (client.embeddings.create(model=EMBEDDER, input=one, extra_body={"truncate": True}) for one in batches)
    return [item.embedding for answer in answers for item in answer.data]


def main(folder: str, question: str) -> None:
    paths = sorted(path for path in Path(folder).rglob("*") if path.suffix in (".md", ".txt") and path.is_file())
    files = {text: path for path in paths for text in passages(path)}
    if not (texts := list(files)):
        sys.exit(f"{folder} has no .md or .txt file with text")
    query, *rows = embed([question, *texts])
    nearest = [texts[index] for index in np.argsort(-np.dot(rows, query))[:CANDIDATES]]

    request = {"model": RERANKER, "query": question, "documents": nearest, "top_n": SOURCES}
    ranking = client.post("/rerank", body=request, cast_to=dict[str, Any])
    best = [nearest[result["index"]] for result in ranking["results"]]

    prompt = "\n\n".join([*reversed(best), f"Answer briefly from the text above: {question}"])
    answer = client.chat.completions.create(
        model=CHAT, messages=[{"role": "user", "content": prompt}], temperature=0, max_tokens=120
    )
    print(answer.choices[0].message.content, "\n\nSources:", ", ".join(dict.fromkeys(str(files[x]) for x in best)))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
