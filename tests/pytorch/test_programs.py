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


@pytest.mark.parametrize(
    "function",
    [lambda x: x + torch.sym_int(x.shape[0] * 0.7), lambda x: x * (torch.arange(x.shape[0]) < x.shape[0] * 0.3)],
)
def test_a_float_of_a_size_is_cut_and_compared_as_python_does(tmp_path, function):
    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    program = torch.export.export(Module(), (torch.ones(11),), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(program, path := tmp_path / "model.pt2")
    for x in map(torch.ones, (12, 50, 90)):
        check(run(path, "cpu", {"x": x}), [function(x).numpy()], SUMS)


VIEWS = {
    "bits": lambda x, y: x.view(torch.int32),
    "diagonal": lambda x, y: torch.einsum("ii->i", x),
    "transpose": lambda x, y: torch.einsum("ji", x),
    "broadcast": lambda x, y: torch.broadcast_tensors(y[None], x)[1],
    "mesh": lambda x, y: torch.meshgrid(y[0, :1], x[0], indexing="ij")[1],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("through_view", [True, False])
def test_a_write_that_cannot_be_followed_is_refused_until_it_is_decomposed(tmp_path, view, through_view):
    def function(x, y):
        base = x + 1
        seen = VIEWS[view](base, y)
        (seen if through_view else base).add_(1)
        return (base if through_view else seen).clone()

    feed = {"x": torch.randn(4, 4), "y": torch.randn(4, 4)}
    with pytest.raises(Refusal, match="write in place.*run_decompositions"):
        run(path := saved(tmp_path, function, *feed.values()), "cpu", feed)
    torch.export.save(torch.export.load(path).run_decompositions(), path)
    check(run(path, "cpu", feed), [function(**feed).numpy()], SUMS)


def test_a_write_beside_such_a_view_runs(tmp_path):
    def function(x, y):
        base, other = x + 1, y + 1
        torch.einsum("ij->i", base).add_(1)
        torch.einsum("ii", base).add_(1)
        return torch.broadcast_tensors(base, other)[1][1:].mul_(2) + base[1:] + other[1:]

    feed = {"x": torch.randn(4, 4), "y": torch.randn(4, 4)}
    check(run(saved(tmp_path, function, *feed.values()), "cpu", feed), [function(**feed).numpy()], SUMS)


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
