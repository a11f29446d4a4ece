"""The ONNX standard's node cases through the formats. They and their judge lie outside the repository, in ../shared."""

import importlib
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from consumers import jax_function, weights_beside
from harness import ALL, FLOWG, ROOT, Refusal

SHARED = Path(os.environ.get("FLOWG_SHARED", ROOT.parent / "shared"))
CASES = SHARED / "oracles" / "onnx-node.tar.xz"
ROUTES = [
    ("--device=ref", "--via=onnx", "--at-least=1548"),
    ("--device=wasm", "--at-least=1646"),
    ("--device=webgpu", "--at-least=1646"),
]
SAMPLE = [("--device=ref", "--via=onnx", "--at-least=50", "--only=*[lr]")]

pytestmark = pytest.mark.skipif(not CASES.exists(), reason=f"there is no {CASES}")


@pytest.mark.parametrize("flags", ROUTES if ALL else SAMPLE, ids=" ".join)
def test_none_is_wrong(flags):
    command = [sys.executable, SHARED / "tools" / "judge_onnx.py", CASES, "--flowg", FLOWG, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_none_is_wrong_as_stablehlo(flowg, monkeypatch):
    monkeypatch.syspath_prepend(SHARED / "tools")
    judge, (every, least), passed = importlib.import_module("judge_onnx"), (1, 1243) if ALL else (16, 65), 0
    with tarfile.open(CASES) as archive:
        archive.extractall(flowg.scratch, filter="data")
    for model in sorted(flowg.scratch.rglob("model.onnx"))[::every]:
        try:
            emitted = flowg.compile(model, "stablehlo")
        except Refusal:
            continue
        graph, weights, function = onnx.load(model).graph, weights_beside(emitted), jax_function(emitted.read_text())
        entropy = [np.uint32(7)] * ('flowg.name = "entropy"' in emitted.read_text())
        for data in model.parent.glob("test_data_set_*"):
            outputs = function([*judge.read_inputs(graph, data).values(), *entropy, *weights])
            assert judge.compare(outputs, graph, data, None) == judge.PASS, model.parent.name
        passed += 1
    assert passed >= least
