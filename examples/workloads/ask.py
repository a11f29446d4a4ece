#!/usr/bin/env python3
"""Answer a question from a file with one passage on each line, through rag_text.lux. Needs numpy and tokenizers 1."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passages", type=Path)
    parser.add_argument("question")
    parser.add_argument("--encoder", required=True, help="Xenova/all-MiniLM-L6-v2's model.onnx")
    parser.add_argument("--model", required=True, help="HuggingFaceTB/SmolLM2-135M-Instruct as GGUF")
    parser.add_argument("--flowg", default="flowg")
    args, flags = parser.parse_known_args()
    names = ["Xenova/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    words, chat = (Tokenizer.from_pretrained(name).compile() for name in names)
    passages = [line for line in args.passages.read_text().splitlines() if line.strip()]
    embedded = words.encode_batch([*passages, args.question])
    turn = "<|im_start|>user\n{}\n\n{}<|im_end|>\n<|im_start|>assistant\n"
    prompts = [chat.encode(turn.format(passage, args.question)).ids for passage in passages]
    longest = max(map(len, prompts))
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            f"{folder}/library.npz",
            tokens=np.array([one.ids for one in embedded], np.int32),
            mask=np.array([one.attention_mask for one in embedded], np.int32),
            prompts=np.array([ids + [0] * (longest - len(ids)) for ids in prompts], np.int32),
            lengths=np.array([len(ids) for ids in prompts], np.int32),
        )
        settings = {"encoder": args.encoder, "model": args.model, "library": f"{folder}/library.npz"}
        flags += [f"--set={name}={value}" for name, value in (settings | {"context": longest + 24}).items()]
        program = Path(__file__).with_name("rag_text.lux")
        subprocess.run([args.flowg, "run", program, "--output-dir", folder, *flags], check=True)
        found, tokens = (np.load(f"{folder}/output_{at}.npy").tolist() for at in (0, 1))
    print(f"Found: {passages[found]}")
    print(chat.decode(tokens, skip_special_tokens=False).split("<|im_end|>")[0])


if __name__ == "__main__":
    main()
