"""The models of the benchmarks, with as few layers as have every kind of kernel."""

import runpy
import sys
from unittest.mock import patch

import pytest
from harness import ROOT, Flowg

sys.path += [str(ROOT / "benches"), str(ROOT.parent / "shared" / "tools")]

import synth_gguf
import zoo

LLAMAS = {"135m": "Q8_0", "1b": "F16", "8b": "Q4_K_M"}
LAYERS = {"qwen3moe": 2, "mamba2": 1, "qwen35": 4, "gpt-oss": 2, "gemma4": 6}


@pytest.fixture
def flowg(tmp_path):
    return Flowg(tmp_path)


@pytest.fixture(scope="session", params=[*LLAMAS, *LAYERS, *zoo.NETWORKS])
def benchmark(request, tmp_path_factory):
    """For each way in which a model is timed, the arguments that compile it."""
    name, folder = request.param, tmp_path_factory.mktemp("model")
    model = folder / f"{name}.gguf"
    if name in LLAMAS:
        fewer = {name: synth_gguf.SHAPES[name]._replace(layers=3)}
        with patch.dict(synth_gguf.SHAPES, fewer), patch("sys.argv", ["", name, LLAMAS[name], str(model)]):
            synth_gguf.main()
    elif name in LAYERS:
        with patch("sys.argv", ["", name, str(model), f"--layers={LAYERS[name]}"]):
            runpy.run_module("shapes", run_name="__main__")
    else:
        model = zoo.export(name, folder)
    yield [[model]] if model.suffix == ".gguf" else [[model, "--precision=f16", f"--dim=batch={n}"] for n in (1, 16)]
    model.unlink()
