#!/usr/bin/env python3
"""Time flowg's cpu device beside llama.cpp (GGUF files) and ONNX Runtime (ONNX files), and print a Markdown table.

Both sides get the same number of threads and take turns, each in a process of its own. A figure is the median of all
its samples; llama.cpp gets the better of flash attention on and off. Memory is the peak resident size of the process,
which for ONNX Runtime includes Python. Before timing, a language model's logits must be finite and a network's outputs
must agree with ONNX Runtime's.

A model is a file, the name of a network in zoo.py, or `zoo` for all of those. `NAME-int8` is that network as ONNX
Runtime quantizes it: dynamically if it reads tokens, and else statically. The last rows are geometric means.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime

# As a share of an output's largest magnitude. Quantization turns one last bit into a whole step.
TOLERANCE, QUANTIZED_TOLERANCE = 1e-4, 1e-1
LENGTH = 128

Samples = dict[str, list[float]]


def measured(*command: object) -> tuple[str, int]:
    """A command's output, and its peak resident bytes. It starts from a small process, whose own peak it inherits."""
    report = "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    launcher = f"import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); {report}"
    words = [str(word) for word in command]
    done = subprocess.run([sys.executable, "-S", "-c", launcher, *words], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    return output, int(peak) * (1 if sys.platform == "darwin" else 1024)


def show(model: Path, threads: int, test: str, speeds: tuple[float, float], peaks: tuple[int, int]) -> None:
    speed = f"{speeds[0]:.1f} | {speeds[1]:.1f} | {speeds[0] / speeds[1]:.2f}"
    memory = f"{peaks[0] >> 20} | {peaks[1] >> 20} | {peaks[0] / peaks[1]:.2f}"
    print(f"| {model.stem} | {threads} | {test} | {speed} | {memory} |", flush=True)


def language_model(args: argparse.Namespace, model: Path, folder: Path) -> None:
    tokens = ",".join(str(7 * index % 97) for index in range(40))
    measured(args.flowg, "run", model, "--device", "cpu", "--tokens", tokens, "--logits", folder / "logits.npy")
    if not np.isfinite(np.load(folder / "logits.npy")).all():
        sys.exit(f"{model}: the logits are not finite, so there is nothing worth timing")
    sizes = ["-p", args.p, "-n", args.n, "-r", args.repeats]
    for threads in args.threads:
        ours: Samples = defaultdict(list)
        theirs: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
        for _ in range(args.rounds):
            flags = ["--device", "cpu", "--threads", threads, "--depth", args.depth, "--json"]
            report, our_peak = measured(args.flowg, "bench", model, *sizes, *flags)
            for result in json.loads(report)["results"]:
                ours[result["test"]] += [1000 * result["tokens"] / ms for ms in result["samples_ms"]]
            flags = ["-t", threads, "-d", args.depth, "-ngl", 0, "-fa", args.flash_attention, "-o", "json"]
            report, their_peak = measured(args.llama_bench, "-m", model, *sizes, *flags)
            for result in json.loads(report):
                test = f"pp{result['n_prompt']}" if result["n_prompt"] else f"tg{result['n_gen']}"
                theirs[test][str(result["flash_attn"])] += result["samples_ts"]
        for test, samples in ours.items():
            peer = max(map(statistics.median, theirs[test].values()))
            show(model, threads, test, (statistics.median(samples), peer), (our_peak, their_peak))


def open_session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def sample(session: onnxruntime.InferenceSession) -> dict[str, Any]:
    """A batch of one, with LENGTH for every other open axis."""
    random = np.random.default_rng(0)
    feed: dict[str, Any] = {}
    for port in session.get_inputs():
        shape = [n if isinstance(n, int) else LENGTH if axis else 1 for axis, n in enumerate(port.shape)]
        if "int" not in port.type:
            feed[port.name] = random.standard_normal(shape, np.float32)
        else:
            low, high = (1, 2) if "mask" in port.name else (0, 2) if "type" in port.name else (0, 30_000)
            feed[port.name] = random.integers(low, high, shape)
    return feed


def write_inputs(model: Path, folder: Path) -> None:
    """One sample, and ONNX Runtime's first output for it."""
    session = open_session(model, 1)
    np.savez(folder / "inputs.npz", **(feed := sample(session)))
    np.save(folder / "wanted.npy", session.run(None, feed)[0])


def time_peer(model: str, inputs: str, threads: str, count: str) -> None:
    session, feed, samples = open_session(Path(model), int(threads)), dict(np.load(inputs)), []
    for _ in range(int(count) + 1):
        start = time.perf_counter()
        session.run(None, feed)
        samples.append(1000 * (time.perf_counter() - start))
    print(json.dumps(samples[1:]))


def network(args: argparse.Namespace, model: Path, folder: Path) -> Iterator[tuple[int, float]]:
    """For each number of threads, flowg's speed over the peer's."""
    write_inputs(model, folder)
    common = [model, "--device", "cpu", "--input", folder / "inputs.npz"]
    measured(args.flowg, "run", *common, "--output-dir", folder)
    wanted = np.load(folder / "wanted.npy")
    error = np.abs(np.load(folder / "output_0.npy") - wanted).max() / np.abs(wanted).max()
    if not error <= (QUANTIZED_TOLERANCE if b"QuantizeLinear" in model.read_bytes() else TOLERANCE):
        sys.exit(f"{model}: flowg differs from ONNX Runtime by {error:.1e}, so there is nothing worth timing")
    for threads in args.threads:
        ours, theirs = [], []
        for _ in range(args.rounds):
            report, our_peak = measured(args.flowg, "bench", *common, "--threads", threads, "-r", args.runs, "--json")
            ours += json.loads(report)["results"][0]["samples_ms"]
            peer = [__file__, "--peer", model, folder / "inputs.npz", threads, args.runs]
            report, their_peak = measured(sys.executable, *peer)
            theirs += json.loads(report)
        speeds = 1000 / statistics.median(ours), 1000 / statistics.median(theirs)
        show(model, threads, f"run, error {error:.0e}", speeds, (our_peak, their_peak))
        yield threads, speeds[0] / speeds[1]


def quantize(source: Path, target: Path) -> None:
    from onnxruntime import quantization

    if any("int" in port.type for port in open_session(source, 1).get_inputs()):
        quantization.quantize_dynamic(source, target)
        return
    feeds = iter([sample(open_session(source, 1))])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantization.quantize_static(source, target, reader, activation_type=quantization.QuantType.QUInt8)


def files(models: list[Path], folder: Path) -> Iterator[Path]:
    """The file of each model. Those of the zoo are made in `folder`, unless they are there."""
    for model in models:
        file = model if model.suffix else folder / f"{model}.onnx"
        if model.suffix or file.exists():
            yield file
            continue
        # Imported late, so that the peer's process is not charged for PyTorch.
        import zoo

        name = model.name.removesuffix("-int8")
        if model.name == "zoo":
            yield from files([Path(name) for name in zoo.NETWORKS], folder)
        elif name not in zoo.NETWORKS:
            sys.exit(f"{name} is no network of the zoo, which has {', '.join(zoo.NETWORKS)}")
        elif name == model.name:
            yield zoo.export(name, folder)
        else:
            quantize(next(files([Path(name)], folder)), file)
            yield file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--llama-bench", default="llama-bench", metavar="PATH", help="built with GGML_NATIVE=ON")
    parser.add_argument("--flash-attention", default="0,1", metavar="LIST", help="the settings that llama.cpp tries")
    parser.add_argument("--threads", type=int, nargs="+", default=[multiprocessing.cpu_count()], metavar="N")
    parser.add_argument("-p", type=int, default=128, metavar="N", help="tokens in the prompt test")
    parser.add_argument("-n", type=int, default=32, metavar="N", help="tokens in the generation test")
    parser.add_argument("--depth", type=int, default=0, metavar="N", help="tokens in the context before each test")
    parser.add_argument("--rounds", type=int, default=2, metavar="N", help="turns that each side takes")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="samples of a language model in a turn")
    parser.add_argument("--runs", type=int, default=20, metavar="N", help="samples of a network in a turn")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where the zoo's files stay for the next time")
    args = parser.parse_args()
    print("| model | threads | test | flowg per second | peer | ratio | flowg MiB | peer | ratio |")
    print("|---|--:|---|--:|--:|--:|--:|--:|--:|")
    ratios: dict[int, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        (kept := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for model in files(args.models, kept):
            if model.suffix == ".gguf":
                language_model(args, model, Path(scratch))
                continue
            for threads, ratio in network(args, model, Path(scratch)):
                ratios[threads].append(ratio)
    for threads, each in ratios.items():
        print(
            f"| geometric mean | {threads} | {len(each)} networks | | | {statistics.geometric_mean(each):.2f} | | | |"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        time_peer(*sys.argv[2:])
    else:
        main()
