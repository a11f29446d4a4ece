"""Runs the `flowg` that FLOWG names, and compares arrays element by element."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

Array = NDArray[Any]
Feed = dict[str, Array]

ROOT = Path(__file__).parents[2]
FLOWG = os.environ.get("FLOWG", str(ROOT / "target/debug/flowg"))
# Without it, slow suites run a fixed sample.
ALL = os.environ.get("FLOWG_TEST_ALL") == "1"


class Refusal(Exception):
    """What flowg said when it ended with status 1."""


@dataclass
class Flowg:
    scratch: Path

    def __call__(self, *arguments: str | Path, sizes: dict[str, int] | None = None) -> str:
        dims = [f"--dim={name}={size}" for name, size in (sizes or {}).items()]
        done = subprocess.run([FLOWG, *arguments, *dims], capture_output=True, text=True, timeout=900)
        if done.returncode == 1:
            raise Refusal(done.stderr.strip())
        assert done.returncode == 0, f"status {done.returncode}: {done.stderr}"
        return done.stdout

    def compile(self, model: Path, kind: str, sizes: dict[str, int] | None = None) -> Path:
        path = Path(tempfile.mkdtemp(dir=self.scratch)) / f"model.{kind}"
        self("compile", model, "--emit", kind, "-o", path, sizes=sizes)
        return path

    def run(
        self, model: Path, device: str, inputs: Feed, sizes: dict[str, int] | None = None, by_name: bool = False
    ) -> list[Array]:
        """One run in a process of its own. Inputs are in the model's order, unless they go by name."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            folder, flags = Path(name), ["--allow-kernels", "--output-format=pb"]
            for index, (key, value) in enumerate(inputs.items()):
                onnx.save_tensor(numpy_helper.from_array(value), path := folder / f"input_{index}.pb")
                flags.append(f"--input={key}={path}" if by_name else f"--input={path}")
            self("run", model, "--device", device, "--output-dir", folder, *flags, sizes=sizes)
            count = len(list(folder.glob("output_*.pb")))
            return [numpy_helper.to_array(onnx.load_tensor(folder / f"output_{index}.pb")) for index in range(count)]


@dataclass(frozen=True)
class Ulps:
    """So many units in the last place of each element, or of `floor` if that is larger. At most 2 in 16 bits."""

    count: float
    floor: float = 0

    def allowed(self, want: Array) -> Array:
        info, size = ml_dtypes.finfo(want.dtype), np.maximum(np.abs(want.astype(np.float64)), self.floor)
        unit: Array = float(info.eps) * 2 ** np.floor(np.log2(np.maximum(size, float(info.tiny))))
        return unit * (min(self.count, 2) if want.itemsize == 2 else self.count)


@dataclass(frozen=True)
class Relative:
    """A share of each element. Sums cancel, so an element counts as no smaller than the median of those not zero."""

    share: float

    def allowed(self, want: Array) -> Array:
        size = np.abs(want.astype(np.float64))
        filled = size[np.isfinite(size) & (size > 0)]
        bound: Array = self.share * np.maximum(size, np.median(filled) if filled.size else 0)
        return bound


Bound = Ulps | Relative


def difference(got: Array, want: Array, bound: Bound) -> str:
    """How the two differ; empty if they do not. Integers, infinities and NaN must be equal."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    with np.errstate(all="ignore"):
        same = got == want
        if "float" in want.dtype.name:
            x, y = got.astype(np.float64), want.astype(np.float64)
            same = same | np.isnan(x) & np.isnan(y) | np.isfinite(y) & (np.abs(x - y) <= bound.allowed(want))
    wrong = np.flatnonzero(~same)
    shown = ", ".join(f"at {at} {got.flat[at]}, expected {want.flat[at]}" for at in wrong[:3])
    return shown and f"{wrong.size} of {want.size} differ: {shown}"


def check(
    outputs: Sequence[Array], expected: Sequence[Array], bounds: Bound | Sequence[Bound], names: Sequence[str] = ()
) -> None:
    """Asserts that each output is within its bound of the expected one."""
    each = bounds if isinstance(bounds, Sequence) else [bounds] * len(expected)
    rows = zip(names or range(len(expected)), outputs, expected, each, strict=True)
    faults = [f"output {name}: {why}" for name, got, want, bound in rows if (why := difference(got, want, bound))]
    assert not faults, "\n".join(faults)
