"""Runs the examples as their pages say: StableHLO sharded by JAX, and an emitter from outside the workspace."""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import models
import numpy as np
from corpus import FIXTURES, Flowg

EXAMPLES = Path(__file__).parents[2] / "examples"


def sharding(flowg: Flowg) -> None:
    folder, ids = flowg.scratch, np.random.default_rng(4).integers(0, models.VOCABULARY, (8, 6))
    models.bert(model := folder / "bert.onnx")
    run = flowg.reference(model, {"ids": ids, "mask": (ids % 5 > 0) * 1}, batch=8, length=6)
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
        print(f"sharding: 4 devices in {len(flags)} process(es) match ref")


def plug_in(flowg: Flowg, folder: Path) -> None:
    os.environ["PATH"] += os.pathsep + str(folder.resolve())
    streamed = flowg("compile", FIXTURES / "control.fgt", "--emit", "census")
    assert '"main"\tif\t2\n' in streamed and '"main"\twhile\t1\n' in streamed, streamed
    flowg("compile", FIXTURES / "control.fgt", "--emit", "census", "-o", path := flowg.scratch / "census.tsv")
    assert path.read_text() == streamed
    try:
        flowg("compile", FIXTURES / "control.fgt", "--emit", "census", "-o", flowg.scratch / "missing" / "census.tsv")
    except RuntimeError as error:
        assert "cannot be written" in str(error) and "flowg-emit-census: it failed" in str(error), error
    else:
        raise AssertionError("the plug-in's failure was lost")
    print("plug-in: flowg-emit-census runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowg", default="flowg", metavar="PATH")
    parser.add_argument("--plug-ins", type=Path, required=True, metavar="FOLDER", help="where flowg-emit-census is")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sharding(flowg := Flowg(args.flowg, Path(scratch)))
        plug_in(flowg, args.plug_ins)


if __name__ == "__main__":
    main()
