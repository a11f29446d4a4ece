"""Runs the ONNX standard's node cases as StableHLO in JAX, and judges the results as `judge_onnx.py` does."""

import argparse
import importlib
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import onnx
from consumers import jax_function, weights_beside
from corpus import Flowg


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder with tools/judge_onnx.py and oracles/onnx-node.tar.xz")
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth case")
    parser.add_argument("--at-least", type=int, required=True, metavar="N")
    args = parser.parse_args()
    sys.path.append(str(args.shared / "tools"))
    judge = importlib.import_module("judge_onnx")
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name, tarfile.open(args.shared / "oracles" / "onnx-node.tar.xz") as archive:
        archive.extractall(root := Path(name), filter="data")
        flowg = Flowg(args.flowg, root)
        for model in sorted(root.rglob("model.onnx"))[:: args.every]:
            try:
                flowg("compile", model, "--emit", "stablehlo", "-o", emitted := model.with_suffix(".mlir"))
            except RuntimeError as refusal:
                counts["WRONG" if "panicked" in str(refusal) else "refused"] += 1
                continue
            graph, weights = onnx.load(model).graph, weights_beside(emitted)
            try:
                function = jax_function(emitted.read_text())
                kind, why = judge.worst(
                    [
                        judge.compare(function([*judge.read_inputs(graph, data).values(), *weights]), graph, data, None)
                        for data in model.parent.glob("test_data_set_*")
                    ]
                )
            except Exception as error:
                kind, why = "WRONG", str(error)[:300]
            counts[kind] += 1
            if why:
                print(f"{kind} {model.parent.name}: {why}", flush=True)
    print(f"passed {counts['pass']} of {counts.total()}, refused {counts['refused']}, wrong {counts['WRONG']}")
    return int(counts["WRONG"] > 0 or counts["pass"] < args.at_least)


if __name__ == "__main__":
    sys.exit(main())
