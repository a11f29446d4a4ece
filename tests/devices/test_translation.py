"""Kernels go through the translators that MoltenVK and wgpu use, to the languages of Metal and Direct3D."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import ALL, FLOWG, ROOT

TRANSLATE = Path(FLOWG).parent / "examples" / "translate"
SAMPLE = ["135m", "mamba2", "mobilenetv3", "minilm", "lstm"]
SMALL = sorted((ROOT.parent / "shared" / "oracles").glob("gguf*/*.gguf"))


def to_metal(flowg, monkeypatch, arguments):
    for target in ["portable", f"@{ROOT}/fixtures/devices/apple-m2.txt"]:
        monkeypatch.setenv("FLOWG_TARGET", target)
        flowg("compile", *arguments, "--emit=spirv", "--target=vulkan", "-o", folder := flowg.scratch / "model.spirv")
        kernels = list(folder.glob("kernels/*.spv"))
        assert kernels
        for kernel in kernels:
            done = subprocess.run(
                [os.environ["SPIRV_CROSS"], "--msl", "--msl-version", "30000", kernel], capture_output=True, text=True
            )
            assert done.returncode == 0 and "kernel void" in done.stdout, (kernel.name, done.stderr)
            assert "optnone" not in done.stdout, kernel.name
            # Such a barrier orders nothing between workgroups, and only a sort asks no more of it.
            assert "mem_device" not in done.stdout or kernel.name.startswith("sort"), kernel.name
        shutil.rmtree(folder)


def through_naga(flowg, arguments):
    flowg("compile", *arguments, "--emit=wgsl", "-o", folder := flowg.scratch / "model.wgsl")
    kernels = list(folder.glob("kernels/**/*.wgsl"))
    assert kernels
    subprocess.run([TRANSLATE, *kernels], check=True)
    shutil.rmtree(folder)


def test_benchmarks(flowg, monkeypatch, benchmark):
    if ALL or benchmark[0][0].stem in SAMPLE:
        to_metal(flowg, monkeypatch, benchmark[-1])
        through_naga(flowg, benchmark[-1])
    else:
        pytest.skip("not in the sample")


@pytest.mark.parametrize("model", SMALL if ALL else SMALL[::12], ids=lambda model: model.stem)
def test_architectures_and_encodings(flowg, monkeypatch, model):
    to_metal(flowg, monkeypatch, [model])
    through_naga(flowg, [model])
