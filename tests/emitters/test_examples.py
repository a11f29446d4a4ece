"""Runs the examples as their pages say: StableHLO sharded by JAX, and an emitter from outside the workspace."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import models
import numpy as np
import pytest
from corpus import FIXTURES, reference
from harness import ROOT, Flowg, Refusal

EXAMPLES = ROOT / "examples"
# Where examples/emitter-plugin was built.
PLUG_INS = Path(os.environ.get("FLOWG_PLUG_INS", ROOT / "target/tools/examples/debug"))


def test_sharding(flowg: Flowg) -> None:
    folder, ids = flowg.scratch, np.random.default_rng(4).integers(0, models.VOCABULARY, (8, 6))
    models.bert(model := folder / "bert.onnx")
    run = reference(flowg, model, {"ids": ids, "mask": (ids % 5 > 0) * 1}, batch=8, length=6)
    flowg("compile", model, "--emit", "stablehlo", "-o", emitted := folder / "bert.mlir", sizes=run.sizes)
    command = [sys.executable, str(EXAMPLES / "jax-sharding" / "shard.py"), str(emitted)]
    for name, value in run.inputs.items():
        np.save(folder / f"{name}.npy", value)
        command += [f"--input={folder}/{name}.npy"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        together = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--processes=2", "--cpu-devices=2"]
    # glibc then overwrites what is freed, so that a use of MLIR's objects after their end fails every time.
    strict = os.environ | {"MALLOC_PERTURB_": "165"}
    for flags in [[["--cpu-devices=4"]], [[*together, f"--process={index}"] for index in range(2)]]:
        out = folder / f"out-{len(flags)}"
        started = [
            subprocess.Popen([*command, *own, f"--output-dir={out}"], stdout=subprocess.PIPE, text=True, env=strict)
            for own in flags
        ]
        try:
            for process in started:
                said = process.communicate(timeout=180)[0]
                assert process.returncode == 0, f"status {process.returncode}: {said}"
                assert f"on 4 devices, with {[2] * (4 // len(flags))} rows" in said, said
        finally:
            for process in started:
                process.kill()
        np.testing.assert_allclose(np.load(out / "output_0.npy"), run.expected[0], rtol=0, atol=1e-5)


def test_a_plug_in(flowg: Flowg, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PATH", str(PLUG_INS.resolve()), prepend=os.pathsep)
    streamed = flowg("compile", FIXTURES / "control.fgt", "--emit", "census")
    assert '"main"\tif\t2\n' in streamed and '"main"\twhile\t1\n' in streamed, streamed
    flowg("compile", FIXTURES / "control.fgt", "--emit", "census", "-o", path := flowg.scratch / "census.tsv")
    assert path.read_text() == streamed
    with pytest.raises(Refusal, match="(?s)cannot be written.*flowg-emit-census: it failed"):
        flowg("compile", FIXTURES / "control.fgt", "--emit", "census", "-o", flowg.scratch / "missing" / "census.tsv")
