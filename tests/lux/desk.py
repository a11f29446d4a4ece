"""Runs Lux programs with the `flowg` that FLOWG names, and compares what they give."""

import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
FLOWG = str(Path(os.environ.get("FLOWG", ROOT / "target/debug/flowg")).resolve())


class RefusedError(Exception):
    """What flowg said when it ended with status 1."""


@dataclass
class Desk:
    """A folder, and a device to run programs on."""

    device: str
    folder: Path
    out: str = ""
    err: str = ""
    submits: int = 0

    def flowg(self, *words: object, env: dict[str, str] | None = None) -> str:
        """What a command prints."""
        done = subprocess.run(
            [FLOWG, *map(str, words)],
            cwd=self.folder,
            capture_output=True,
            text=True,
            env=os.environ | (env or {}),
            check=False,
            timeout=900,
        )
        self.out, self.err = done.stdout, done.stderr
        if done.returncode == 1:
            raise RefusedError(done.stderr)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def write(self, name: str, content: str | bytes) -> str:
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def read(self, name: str) -> str:
        return (self.folder / name).read_bytes().decode()

    def save(self, name: str, **arrays: ArrayLike) -> str:
        """Writes an .npz file, or an .npy file of one array, in 32 bits."""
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
        words = ["--device", self.device, "--output-dir", "out", "--receipt", "receipt.json", *flags]
        self.flowg("run", program, *words, *(f"--set={name}={value}" for name, value in settings.items()), env=env)
        self.submits = json.loads(self.read("receipt.json"))["submits"]
        return [np.load(self.folder / f"out/output_{at}.npy") for at in range(len(list(self.folder.glob("out/*"))))]

    def prints(self, source: str, *flags: str) -> str:
        """What a program prints, without the last line's end."""
        return self.flowg("run", self.write("case.lux", source), "--device", self.device, *flags).removesuffix("\n")

    def evaluate(self, imports: str, body: str, **arrays: ArrayLike) -> list[Array]:
        """The value of Lux code in which these arrays have their names, and their own types."""
        lines = [f"import {module}" for module in imports.split()]
        if arrays:
            given: dict[str, Any] = arrays
            np.savez(self.folder / "given.npz", **given)
            lines.append(f'let {{{", ".join(arrays)},}} = read_array("given.npz")')
        return self.run(self.write("case.lux", "\n".join([*lines, f"fn main() {{\n{body}\n}}"])))

    def compare(self, imports: str, cases: dict[str, Any], check: Callable[..., None], **arrays: ArrayLike) -> None:
        """Each key is an expression, and its value what that must give: an array, or a tuple of them."""
        found = self.evaluate(imports, f"({', '.join(cases)},)", **arrays)
        for text, expected in cases.items():
            parts = expected if isinstance(expected, tuple) else (expected,)
            try:
                check([found.pop(0) for _ in parts], *parts)
            except AssertionError as error:
                raise AssertionError(f"{text}: {error}") from None
        assert not found


def narrow(value: ArrayLike) -> Array:
    """An array in the types of Lux's plain numbers."""
    array = np.asarray(value)
    return array.astype({"float64": "float32", "int64": "int32"}.get(array.dtype.name, array.dtype.name))


def _bounded(found: list[Array], expected: tuple[ArrayLike, ...], bound: Callable[[Array, Array], Array]) -> None:
    """Integers, infinities and NaN must be equal, and each other float within its own bound."""
    assert len(found) == len(expected), (len(found), len(expected))
    for number, (own, other) in enumerate(zip(found, map(np.asarray, expected), strict=True)):
        assert own.shape == other.shape, f"result {number} is {own.shape}, not {other.shape}"
        if own.dtype.kind != "f":
            assert own.tolist() == other.tolist(), f"result {number} is {own}, not {other}"
            continue
        own, other = np.atleast_1d(own, other.astype(float))
        finite = np.isfinite(other)
        np.testing.assert_array_equal(own[~finite], other[~finite], err_msg=f"result {number}")
        own, other = own[finite], other[finite]
        wrong = ~(abs(own.astype(float) - other) <= bound(own, other))
        assert not wrong.any(), f"result {number} has {own[wrong][:5].tolist()} for {other[wrong][:5].tolist()}"


def same(found: list[Array], *expected: ArrayLike, within: float = 1e-5, terms: float = 1) -> None:
    """Each float is within a share of its own size, or of `terms`: the size of what cancels in a smaller one."""
    _bounded(found, expected, lambda _, other: within * np.maximum(abs(other), min(terms, abs(other).max(initial=0))))


def ulps(count: int) -> Callable[..., None]:
    """A check that each float is within so many units in the last place of its type."""

    def check(found: list[Array], *expected: ArrayLike) -> None:
        _bounded(found, expected, lambda own, other: count * np.spacing(abs(other).astype(own.dtype)).astype(float))

    return check


def exact(found: list[Array], *expected: ArrayLike) -> None:
    """The same types and the same elements."""
    assert [own.dtype for own in found] == [np.asarray(other).dtype for other in expected]
    ulps(0)(found, *expected)


def refuses(cause: str, run: Callable[[], object]) -> None:
    try:
        run()
    except RefusedError as error:
        if cause not in str(error):
            raise
    else:
        raise AssertionError(f"nothing was refused for: {cause}")
