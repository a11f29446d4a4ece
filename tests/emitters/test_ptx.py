"""NVIDIA's assembler takes every template's PTX for each generation, and spills next to nothing in hot kernels."""

import json
import re
import subprocess
from importlib.metadata import files

import models
import pytest
from harness import ALL, ROOT

PTXAS = next(file.locate() for file in files("nvidia-cuda-nvcc") if file.name == "ptxas")
GENERATIONS = [75, 80, 90, 120]
HOT = ("matvec", "tile_matmul", "attention", "tile_attention")
# A few words that are stored once, outside every loop, cost nothing.
SPILLED_BYTES = 32
CASES = sorted([*ROOT.glob("tests/kernels/*/*.fgt"), *ROOT.glob("fixtures/emitters/*.fgt")])


def assemble(flowg, model, generation, wanted=""):
    """What the assembler says of each kernel whose name starts so."""
    folder = flowg.scratch / "model.ptx"
    flowg("compile", model, "--emit", "ptx", "--target", f"sm_{generation}", "-o", folder)
    names = [kernel["name"] for kernel in json.loads((folder / "plan.json").read_text())["body"]["plan"]["kernels"]]
    reports = {}
    for name in (name for name in names if name.startswith(wanted)):
        path = folder / "kernels" / f"{name}.ptx"
        architecture = "sm_90a" if ".target sm_90a" in path.read_text() else f"sm_{generation}"
        command = [PTXAS, "-v", f"-arch={architecture}", path, "-o", flowg.scratch / "kernel.cubin"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0 and not re.search("warning|Performance Loss", done.stderr), (name, done.stderr)
        reports[name] = done.stderr
    assert reports
    return reports


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("case", CASES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_each_template_assembles(flowg, case, generation):
    assemble(flowg, case, generation)


@pytest.mark.parametrize("generation", GENERATIONS if ALL else [90])
def test_a_language_model_keeps_its_sums_in_registers(flowg, generation):
    models.llama(flowg.scratch / "model.gguf", ["Q4_K", "Q6_K"] if ALL else ["Q4_K"])
    for name, report in assemble(flowg, flowg.scratch / "model.gguf", generation, "" if ALL else HOT).items():
        spilled = int(re.search(r"(\d+) bytes spill stores", report)[1])
        assert spilled <= SPILLED_BYTES or not name.startswith(HOT), (name, report)


@pytest.mark.parametrize("generation", GENERATIONS if ALL else [90])
def test_codebooks_find_room_beside_the_tiles(flowg, generation):
    models.llama(flowg.scratch / "model.gguf", ["IQ1_M", "IQ2_S", "IQ3_S"] if ALL else ["IQ2_XS"])
    assemble(flowg, flowg.scratch / "model.gguf", generation, HOT[:2] if ALL else "tile_matmul")
