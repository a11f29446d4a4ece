"""Runs Lux programs on NumPy arrays, and runs checks."""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


class RefusedError(Exception):
    """What flowg said when it ended with status 1."""


@dataclass
class Desk:
    """A folder, and a device to run programs on."""

    flowg: str
    device: str
    folder: Path
    printed: str = ""
    submits: int = 0

    def save(self, name: str, **arrays: ArrayLike) -> str:
        """Writes an .npz file, or an .npy file of one array."""
        narrowed: dict[str, Any] = {key: narrow(value) for key, value in arrays.items()}
        if name.endswith(".npy"):
            np.save(self.folder / name, *narrowed.values())
        else:
            np.savez(self.folder / name, **narrowed)
        return name

    def run(
        self, program: Path | str, *flags: str, env: dict[str, str] | None = None, **settings: object
    ) -> list[Array]:
        """The outputs of a file, with these settings."""
        for old in self.folder.glob("out/*"):
            old.unlink()
        command = [self.flowg, "run", str(program), "--device", self.device, "--output-dir", "out", *flags]
        command += ["--receipt", "receipt.json", *(f"--set={name}={value}" for name, value in settings.items())]
        done = subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, env=os.environ | (env or {}), check=False
        )
        if done.returncode == 1:
            raise RefusedError(done.stderr)
        assert done.returncode == 0, done.stderr
        self.printed = done.stdout + done.stderr
        self.submits = json.loads((self.folder / "receipt.json").read_text())["submits"]
        return [np.load(self.folder / f"out/output_{at}.npy") for at in range(len(list(self.folder.glob("out/*"))))]

    def evaluate(self, imports: str, body: str, **arrays: ArrayLike) -> list[Array]:
        """The value of Lux code in which these arrays have their names."""
        lines = [f"import {module}" for module in imports.split()]
        lines += [f'let {{{", ".join(arrays)},}} = read_array("{self.save("given.npz", **arrays)}")'] * bool(arrays)
        (self.folder / "case.lux").write_text("\n".join([*lines, f"fn main() {{\n{body}\n}}"]))
        return self.run("case.lux")


def narrow(value: ArrayLike) -> Array:
    """An array in Lux's usual types."""
    array = np.asarray(value)
    return array.astype({"float64": "float32", "int64": "int32"}.get(array.dtype.name, array.dtype.name))


def same(found: list[Array], *expected: ArrayLike, within: float = 1e-5) -> None:
    """Integers must be equal, and floats within this share of their array's largest magnitude."""
    assert len(found) == len(expected), (len(found), len(expected))
    for number, (own, other) in enumerate(zip(found, map(np.asarray, expected), strict=True)):
        assert own.shape == other.shape, f"result {number} is {own.shape}, not {other.shape}"
        largest = np.abs(other[np.isfinite(other)].astype(float)).max(initial=0)
        slack = within * largest if own.dtype.kind == "f" else 0
        np.testing.assert_allclose(own, other, rtol=0, atol=slack, err_msg=f"result {number}")


def refuses(cause: str, run: Callable[[], object]) -> None:
    try:
        run()
    except RefusedError as error:
        if cause not in str(error):
            raise
    else:
        raise AssertionError(f"nothing was refused for: {cause}")


def main(checks: dict[str, Any], description: str | None) -> None:
    """Runs each function whose name starts with `check_` on each device."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--flowg", required=True, type=Path)
    parser.add_argument("--devices", nargs="+", default=["cpu", "vulkan"])
    parser.add_argument("--only", default="*", help="a pattern for the names of the checks")
    arguments = parser.parse_args()

    def passes(name: str, device: str) -> bool:
        start, problem = time.monotonic(), ""
        with tempfile.TemporaryDirectory() as folder:
            try:
                checks[f"check_{name}"](Desk(str(arguments.flowg.resolve()), device, Path(folder)))
            except (AssertionError, RefusedError):
                problem = traceback.format_exc()
        print(
            f"{'FAILED' if problem else 'ok':6} {name} on {device}, {time.monotonic() - start:.1f} s\n{problem}",
            end="",
            flush=True,
        )
        return not problem

    names = fnmatch.filter(
        [name.removeprefix("check_") for name in checks if name.startswith("check_")], arguments.only
    )
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = list(
            pool.map(lambda job: passes(*job), [(name, device) for name in names for device in arguments.devices])
        )
    sys.exit(not outcomes or not all(outcomes))
