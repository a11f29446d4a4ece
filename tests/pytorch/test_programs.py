"""Exports PyTorch programs to .pt2, runs them in flowg, and compares the results with PyTorch's own."""

import copy
import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torchvision
from architectures import NETWORKS
from harness import ALL, Flowg, Refusal, Relative, check
from programs import PROGRAMS, Function, Program

pytestmark = pytest.mark.filterwarnings("ignore")

SUMS = Relative(1e-4)
EVERY = {name: make for name, make in (PROGRAMS | NETWORKS).items() if ALL or "published" not in name}
# Lavapipe is slow to compile kernels, and PyTorch to decompose.
SAMPLES = {
    ("default", "cpu"): list(EVERY),
    ("default", "vulkan"): ["in_place", "stored", "bert", "gpt2"],
    ("core", "cpu"): ["in_place", "stored", "fourier", "resnet", "gpt2"],
    ("core", "vulkan"): [],
}
UNDECOMPOSED = ["kept_length", *(name for name in EVERY if "published" in name)]
TRIALS = [
    (name, form, device)
    for name in EVERY
    for (form, device), sample in SAMPLES.items()
    if (ALL or name in sample) and (form == "default" or name not in UNDECOMPOSED)
]


@functools.lru_cache(maxsize=1)
def exported(name: str) -> tuple[Program, torch.export.ExportedProgram, list[dict[str, torch.Tensor]]]:
    torch.manual_seed(0)
    program = EVERY[name]()
    model = program.model.eval()
    with torch.no_grad():
        expected = [dict(copy.deepcopy(model)(**feed)) for feed in program.feeds]
    return program, torch.export.export(model, (), program.feeds[0], dynamic_shapes=program.dynamic), expected


def run(path, device, feed):
    return Flowg(path.parent).run(path, device, {name: x.numpy() for name, x in feed.items()}, by_name=True)


@pytest.mark.parametrize(("name", "form", "device"), TRIALS)
def test_a_program_agrees_with_pytorch(tmp_path, name, form, device):
    program, graph, expected = exported(name)
    torch.export.save(graph.run_decompositions() if form == "core" else graph, path := tmp_path / "model.pt2")
    for feed, wanted in zip(program.feeds, expected, strict=True):
        bounds = [program.bounds.get(output, SUMS) for output in wanted]
        check(run(path, device, feed), [x.numpy() for x in wanted.values()], bounds, list(wanted))


def saved(folder, function, x, y):
    torch.export.save(torch.export.export(Function(function), (x, y)), path := folder / "model.pt2")
    return path


@pytest.mark.parametrize(
    ("node", "function"),
    [
        ("embedding", lambda x, i: torch.nn.functional.embedding(i, x)),
        ("index", lambda x, i: x[:, i]),
        ("index_select", lambda x, i: x.index_select(0, i)),
        ("gather", lambda x, i: x.gather(1, i[None])),
        ("scatter", lambda x, i: x.scatter(1, i[None], 1.0)),
        ("index_put", lambda x, i: x.index_put((i,), x[0])),
        ("index_add", lambda x, i: x.index_add(0, i, x[:2])),
        ("one_hot", lambda x, i: torch.nn.functional.one_hot(i, 4)),
    ],
)
def test_an_index_is_an_error_where_pytorch_has_one(tmp_path, node, function):
    x = torch.randn(4, 4)
    path = saved(tmp_path, function, x, torch.tensor([0, 1]))
    for index in (3, 4, -1, -4, -5, 2**32):
        feed = {"x": x, "y": torch.tensor([2, index])}
        try:
            want = function(*feed.values()).numpy()
        except (IndexError, RuntimeError):
            with pytest.raises(Refusal, match=f'node "{node}".*outside'):
                run(path, "cpu", feed)
        else:
            check(run(path, "cpu", feed), [want], SUMS)


def test_complex_numbers_are_refused_where_they_are_not_lowered(tmp_path):
    x = torch.randn(4)
    with pytest.raises(Refusal, match="aten.sin.*not supported for complex numbers"):
        run(saved(tmp_path, lambda x, y: torch.fft.fft(x).sin().real, x, x + 1), "cpu", {"x": x, "y": x})


def test_complex_inputs_weights_and_outputs_are_pairs(tmp_path):
    x, y, turns = (torch.randn(3, 4, dtype=torch.cfloat) for _ in range(3))
    strided = torch.randn(5, 3, dtype=torch.cfloat)[1:].T
    path = saved(tmp_path, lambda x, y: x * turns + y / strided, x, y)
    feed = {"x": torch.view_as_real(x), "y": torch.view_as_real(y)}
    check(run(path, "cpu", feed), [torch.view_as_real(x * turns + y / strided).numpy()], SUMS)


class Found(NamedTuple):
    boxes: torch.Tensor
    scores: torch.Tensor


@dataclass
class Features:
    last: torch.Tensor
    absent: None
    layers: list[torch.Tensor]


torch.utils._pytree._register_namedtuple(Found, serialized_type_name="Found")
torch.export.register_dataclass(Features, serialized_type_name="Features")


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x, y: Found(x + y, x - y), ["boxes", "scores"]),
        (lambda x, y: Features(x + y, None, [-x, -y]), ["last", "layers.0", "layers.1"]),
        (lambda x, y: {"all": [Found(-x, -y)], "none": None, 3: x * y}, ["all.0.boxes", "all.0.scores", "3"]),
        (lambda x, y: (x + y, {"gap": x - y}), ["output_0", "1.gap"]),
    ],
)
def test_outputs_carry_their_names(tmp_path, function, names):
    text = Flowg(tmp_path)("compile", saved(tmp_path, function, torch.randn(4), torch.randn(4)), "--emit", "text")
    assert re.findall(r'output "(.*)"', text) == names


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_non_max_suppression(tmp_path, device):
    def boxes(count):
        corners = torch.rand(count, 2) * 3
        return {"x": torch.cat([corners, corners + torch.rand(count, 2) + 0.5], 1), "y": torch.randn(count)}

    def detect(x, y):
        kept = torchvision.ops.nms(x, y, 0.3)
        return kept, x[kept], torchvision.ops.batched_nms(x, y, (x[:, 0] > 1).long(), 0.1)

    torch.manual_seed(0)
    rows = {0: torch.export.Dim("rows", max=500)}
    graph = torch.export.export(Function(detect), (), boxes(20), dynamic_shapes={"x": rows, "y": rows})
    torch.export.save(graph, path := tmp_path / "model.pt2")
    for feed in (boxes(9), boxes(300)):
        check(run(path, device, feed), [x.numpy() for x in detect(**feed)], SUMS)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest", "nearest-exact"])
@pytest.mark.parametrize("target", [{"scale_factor": 2}, {"scale_factor": (0.7, 2.5)}, {"size": (22, 46)}], ids=str)
def test_resizing_has_one_graph_for_every_size(tmp_path, target, mode):
    model, free = torch.nn.Upsample(**target, mode=mode), {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}
    graph = torch.export.export(model, (torch.randn(1, 2, 9, 8),), dynamic_shapes=(free,))
    torch.export.save(graph, path := tmp_path / "model.pt2")
    stored = Flowg(tmp_path).compile(path, "fg")
    path.unlink()
    for x in (torch.randn(1, 2, *size) for size in [(26, 14), (10, 7)]):
        check(run(stored, "cpu", {"input": x}), [model(x).numpy()], SUMS)
    assert "resize(" in Flowg(tmp_path)("compile", stored, "--emit", "text")
