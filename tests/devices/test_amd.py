"""Mesa's compiler for AMD's GPUs, which needs no card, takes every kernel of the benchmarks. RADV names its folder."""

import json
import os

import pytest

# With the compute units of a card of each, which the driver cannot know.
FAMILIES = {"polaris10": 36, "vega20": 60, "navi21": 80, "navi31": 96, "gfx1201": 64}
HOT = ("matvec", "matmul", "tile_matmul", "attention", "tile_attention", "recurrence")


@pytest.fixture
def radv(monkeypatch, tmp_path):
    root = os.environ["RADV"]
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{root}/usr/lib/x86_64-linux-gnu")
    monkeypatch.setenv("VK_ICD_FILENAMES", f"{root}/usr/share/vulkan/icd.d/radeon_icd.json")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("FLOWG_VALIDATE", raising=False)

    def choose(family, *settings):
        monkeypatch.setenv("RADV_FORCE_FAMILY", family)
        monkeypatch.setenv("FLOWG_TARGET", ",".join(["check=0", f"compute_units={FAMILIES[family]}", *settings]))

    return choose


def spills(flowg, arguments, target, counted_for_hot):
    kernels = [
        json.loads(line) for line in flowg("compile", *arguments, "--emit=statistics", "--target", target).splitlines()
    ]
    assert any(kernel["kernel"].startswith(HOT) for kernel in kernels)
    counted = {True: ["Spilled VGPRs", "Scratch size", *counted_for_hot], False: ["Spilled VGPRs", "Scratch size"]}
    return [
        (kernel["kernel"], kernel["step"], name, kernel["driver"][name])
        for kernel in kernels
        for name in counted[kernel["kernel"].startswith(HOT)]
        if kernel["driver"][name]
    ]


def test_nothing_spills(flowg, radv, benchmark):
    """A scalar register spills into a vector one, so only hot kernels must avoid even that."""
    for arguments in benchmark:
        for family in FAMILIES:
            radv(family)
            assert not spills(flowg, arguments, "vulkan", ["Spilled SGPRs"]), (family, arguments)
        radv("navi21")
        assert not spills(flowg, arguments, "portable", []), arguments


@pytest.mark.parametrize(
    ("family", "facts"),
    [
        ("polaris10", (32, False, False, None, "emulated")),
        ("vega20", (32, True, True, None, "preserving")),
        ("navi21", (32, True, True, None, "preserving")),
        ("navi31", (32, True, True, [16, 16, 16], "preserving")),
    ],
)
def test_each_family_gets_what_it_has(flowg, radv, family, facts):
    radv(family)
    target = json.loads(flowg("devices", "--json"))[0]["target"]
    found = [target["subgroup"], target["integer_dot"], target.get("float16", False), target["matrix"]]
    assert (*found, target.get("half_conversion", "emulated")) == facts
