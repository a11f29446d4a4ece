"""Exports PyTorch programs to .pt2, runs them in flowg, and compares the results with PyTorch's own."""

import argparse
import copy
import subprocess
import sys
import tempfile
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import torch
from architectures import NETWORKS
from programs import PROGRAMS, Program

# Of the largest expected value of each output.
TOLERANCE = 1e-4


def errors(
    flowg: str, path: Path, device: str, feed: dict[str, torch.Tensor], wanted: dict[str, torch.Tensor]
) -> dict[str, float]:
    """How far each output lies from the wanted one, as a part of its largest value."""
    folder = Path(tempfile.mkdtemp(dir=path.parent))
    np.savez(folder / "in.npz", **{name: value.numpy() for name, value in feed.items()})
    command = [flowg, "run", str(path), "--device", device, f"--input={folder}/in.npz", f"--output-dir={folder}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return {done.stderr.strip(): np.inf}
    found = {}
    for index, (name, value) in enumerate(wanted.items()):
        got, want = np.load(folder / f"output_{index}.npy"), value.numpy()
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            found[f"{name} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"] = np.inf
        elif want.dtype.kind != "f":
            found[name] = np.inf if (got != want).any() else 0
        else:
            apart = np.where((got == want) | np.isnan(got) & np.isnan(want), 0, np.abs(got - want))
            largest = np.abs(want[np.isfinite(want)]).max(initial=1e-30)
            found[name] = np.nan_to_num(apart, nan=np.inf).max(initial=0) / largest
    return found


def check(name: str, program: Program, folder: Path, args: argparse.Namespace) -> bool:
    model, passed = program.model.eval(), True
    with torch.no_grad():
        expected = [dict(copy.deepcopy(model)(**feed)) for feed in program.feeds]
    exported = torch.export.export(model, (), program.feeds[0], dynamic_shapes=program.dynamic)
    for form in (form for form in args.forms if form == "default" or program.decomposes):
        path = folder / f"{name}-{form}.pt2"
        torch.export.save(exported.run_decompositions() if form == "core" else exported, path)
        for device in args.devices:
            runs = [errors(args.flowg, path, device, *run) for run in zip(program.feeds, expected, strict=True)]
            for number, run in enumerate(runs):
                for output in (output for output, error in run.items() if error > TOLERANCE):
                    print(f"FAILED {path.name} on {device}, run {number}: {output}: {run[output]:.1e}")
                    passed = False
            worst = max(max(run.values()) for run in runs)
            print(
                f"{path.name} on {device}: {len(runs)} runs of {len(expected[0])} outputs, within {worst:.1e}",
                flush=True,
            )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB")
    parser.add_argument("--published", action="store_true", help="also fetch and run the published checkpoints")
    parser.add_argument("--devices", nargs="+", default=["cpu", "vulkan"])
    parser.add_argument("--forms", nargs="+", default=["default", "core"], choices=["default", "core"])
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a folder to work in, which is not removed")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    outcomes = []
    for name, make in (PROGRAMS | NETWORKS).items():
        if any(fnmatchcase(name, glob) for glob in args.only) and (args.published or "published" not in name):
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory() as folder:
                outcomes.append(check(name, make(), args.keep or Path(folder), args))
    print(f"{sum(outcomes)} of {len(outcomes)} programs match PyTorch")
    return int(not outcomes or not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
