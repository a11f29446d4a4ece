"""Runs programs through `torch.compile(backend="flowg")`, and compares all that they do with eager PyTorch."""

import copy
import ctypes
import gc
import logging
import re

import flowg
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from architectures import NETWORKS
from harness import ALL, Relative, check
from programs import PROGRAMS, Program
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")

SUMS = Relative(1e-4)


def resnet50() -> Program:
    feeds = [{"x": torch.randn(batch, 3, 64, 64)} for batch in (2, 3)]
    return Program(torchvision.models.resnet50(), feeds if ALL else feeds[:1])


EVERY = PROGRAMS | NETWORKS | {"resnet50": resnet50}
SAMPLE = ["in_place", "control", "selections", "stored", "resnet50", "bert", "gpt2"]


class Watch:
    """What the back end has logged, and what it has asked of flowg."""

    def __init__(self, caplog):
        self.caplog, self.loads, self.runs = caplog, [], 0

    def lines(self, level):
        return [
            it.getMessage()
            for it in self.caplog.get_records("call")
            if it.name == "flowg.dynamo" and it.levelno == level
        ]

    @property
    def warnings(self):
        return "\n".join(self.lines(logging.WARNING))

    @property
    def graphs(self):
        return [line for line in self.lines(logging.INFO) if "nodes run on flowg" in line]


@pytest.fixture(autouse=True)
def watch(caplog, monkeypatch):
    watch, run = Watch(caplog), flowg.Model.run

    def counted(model, *arguments, **keywords):
        outputs = run(model, *arguments, **keywords)
        watch.runs += 1
        if not hasattr(model, "was_counted"):
            model.was_counted = True
            watch.loads.append(model.device)
        return outputs

    monkeypatch.setattr(flowg.Model, "run", counted)
    caplog.set_level(logging.INFO, "flowg.dynamo")
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield watch


def compiled(function, **keywords):
    return torch.compile(function, backend="flowg", **keywords)


def agree(got, want):
    torch.testing.assert_close(got, want, check_stride=True)


@pytest.mark.parametrize("name", list(EVERY) if ALL else SAMPLE)
def test_a_program_is_one_graph_on_flowg_and_agrees_with_pytorch(watch, name):
    program = EVERY[name]()
    model = program.model.eval()
    # Dynamo cannot trace `sym_max` of a size that it has fixed.
    eager, fast = model, compiled(copy.deepcopy(model), fullgraph=True, dynamic=name == "views" or None)
    for count, feed in enumerate(program.feeds, 1):
        with torch._dynamo.config.patch(allow_rnn=True):
            got, want = fast(**feed), eager(**feed)
        if isinstance(want, torch.Tensor):
            got, want = {"output": got}, {"output": want}
        bounds = [program.bounds.get(output, SUMS) for output in want]
        check([got[output].numpy() for output in want], [x.numpy() for x in want.values()], bounds, list(want))
        assert (watch.warnings, watch.runs) == ("", count)
    assert all(re.fullmatch(r"(\d+) of \1 nodes run on flowg, in 1 segments", line) for line in watch.graphs)


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)).eval()


def train(model):
    with torch.enable_grad():
        model(torch.randn(4, 8)).sum().backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def swap(model):
    model[0].bias.data, model[1].bias.data = model[1].bias.data, model[0].bias.data


CHANGES = {
    "in_place": lambda model: model[0].weight.mul_(2),
    "one_element": lambda model: model[3].weight.data[2, 5].add_(50),
    "numpy": lambda model: np.add(view := model[3].bias.detach().numpy(), 1, out=view),
    "buffer": lambda model: model[1].running_mean.data.sub_(1),
    "state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "assigned": lambda model: model.load_state_dict(network().state_dict(), assign=True),
    "new_data": lambda model: setattr(model[0].weight, "data", torch.randn(8, 8)),
    "new_parameter": lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(8, 8))),
    "swapped": swap,
    "optimizer": train,
    "statistics": lambda model: (model.train()(torch.randn(4, 8)), model.eval()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_weights_takes_effect(watch, change):
    model, x = network(), torch.randn(4, 8)
    fast = compiled(model)
    for _ in range(6):
        got = fast(x)
        agree(got, copy.deepcopy(model)(x))
        CHANGES[change](model)
        assert not torch.equal(got, copy.deepcopy(model)(x))
    assert watch.runs == 6
    assert len(watch.loads) <= 4, "weights that change at every call become inputs"


@pytest.mark.parametrize(
    "kind", ["view_before", "view_after", "from_numpy", "shared_memory", "dlpack", "detached", "pointer"]
)
def test_a_write_to_memory_that_others_hold_takes_effect(kind):
    model, x = network(), torch.randn(4, 8)
    fast = compiled(model, options={"compare_weights": kind == "pointer"})
    if kind == "view_after":
        fast(x)
    if kind == "shared_memory":
        model.share_memory()
    if kind == "from_numpy":
        model[1].running_mean = torch.from_numpy(view := np.zeros(8, np.float32))
    elif kind == "pointer":
        view = np.ctypeslib.as_array((ctypes.c_float * 8).from_address(model[1].running_mean.data_ptr()))
    elif kind in ("dlpack", "detached"):
        view = np.from_dlpack(model[1].running_mean if kind == "dlpack" else model[1].bias.detach())
    else:
        view = model[1].running_mean.numpy()
    for _ in range(2):
        results = [fast(x) for _ in range(5)]
        agree(results[0], model(x))
        view -= 1


def test_weights_that_stay_are_loaded_once_and_not_read_again(watch, monkeypatch):
    models, x = [network() for _ in range(3)], torch.randn(4, 8)
    wanted, held = [model(x) for model in models], models[0].state_dict()
    fast = [compiled(model) for model in models]
    agree([call(x) for call in fast], wanted)
    held.clear()  # While they last, its tensors could be another library's arrays.
    agree([call(x) for call in fast], wanted)
    monkeypatch.delattr("flowg.dynamo._archive.Archive.holds")
    agree([call(x) for call in fast], wanted)
    assert (len(watch.graphs), len(watch.loads)) == (1, 3)


RESHAPINGS = {
    "transposed": lambda model: setattr(model[1].weight, "data", model[1].weight.data.t()),
    "pruned": lambda model: setattr(model[1].weight, "data", model[1].weight.data[:2]),
    "widened": lambda model: model.double(),
    "unfrozen": lambda model: model.requires_grad_(True),
}


@pytest.mark.parametrize("change", RESHAPINGS)
def test_a_weight_that_keeps_its_values_but_not_its_form_takes_effect(change):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4, bias=False)).requires_grad_(False)
    fast, ids = compiled(model), torch.arange(5)
    with torch.enable_grad():
        fast(ids), fast(ids)
        RESHAPINGS[change](model)
        got, want = fast(ids), model(ids)
    torch.testing.assert_close(got, want)
    assert got.requires_grad == want.requires_grad


def test_inputs_that_overlap_in_numpys_memory_see_each_others_writes():
    def function(x, y):
        x.add_(1)
        y.mul_(3)

    memory = np.ones(5, np.float32)
    torch.compile(function, backend="flowg")(torch.from_numpy(memory[:4]), torch.from_numpy(memory[1:]))
    assert memory.tolist() == [2, 6, 6, 6, 3]


def test_graphs_that_share_weights_each_see_a_write():
    model, inputs = network(), [torch.randn(4, 8), torch.randn(2, 8)]
    fast = compiled(model, dynamic=False)
    for _ in range(2):
        agree([fast(x) for x in inputs], [copy.deepcopy(model)(x) for x in inputs])
        model[0].weight.data.neg_()


def test_a_module_that_is_deleted_frees_its_model():
    def alive():
        gc.collect()
        return sum(type(it) is flowg.Model for it in gc.get_objects())

    kept, x = compiled(network()), torch.randn(4, 8)
    kept(x)
    before = alive()
    compiled(network())(x)
    assert alive() == before


def test_gradients_come_from_pytorch(watch):
    model, x = network(), torch.randn(4, 8)
    with torch.enable_grad():
        gradients = [torch.autograd.grad(call(x).sum(), model[0].weight) for call in (compiled(model), model)]
    agree(*gradients)
    assert "needs gradients" in watch.warnings and watch.runs == 0
    with torch.inference_mode():
        agree(compiled(model)(x), model(x))
    assert watch.runs == 1


def test_only_an_unsupported_operator_stays_in_pytorch(watch):
    def function(x):
        return (x.exp() + 1).lgamma()[1:].sum(1) * x.shape[0] + x.sort(0)[0][1:, 0]

    fast = compiled(function, dynamic=True)
    for rows in (3, 5, 9):
        agree(fast(x := torch.randn(rows, 4)), function(x))
    assert watch.warnings == "aten.lgamma.default stays in PyTorch: flowg has no lowering for it"
    assert (watch.runs, len(watch.graphs)) == (6, 1)


def writes(x, y):
    row = x[1]
    x.add_(y.data)
    x[:, 0] = row.sum()
    return x, row, x * y


def writes_around_pytorch(x, y):
    z = x * 2
    row = z[0]
    z.lgamma_()
    row += y[0]
    z.T[1].mul_(row)
    return z, row, y.copy_(z + 1)


def writes_through_rare_views(x, y):
    z, w = x + 1, y + 1
    z.view(torch.int32).add_(1 << 23)
    torch.einsum("ii->i", w).mul_(2)
    torch.broadcast_tensors(w, x)[0].sub_(3)
    _, seen = torch.broadcast_tensors(y, x)
    x.add_(1)
    return z * 1, w * 1, seen * 1


def writes_to_copies(x, y):
    z = (x + y).T
    flat, dense = z.reshape(-1).add_(1), z.contiguous()
    return z.mul_(2), flat, dense


def aliases(x, y):
    z = x + y
    return z, z, z.T, *z.split(2), x[1:], y.contiguous(), F.dropout(x, training=False), x.T.reshape(-1), z.detach()


def strides(x, y):
    image = (x + y).view(1, 4, 2, 2).contiguous(memory_format=torch.channels_last)
    turned = x.T * 2
    return image + 1, turned, turned.as_strided((3,), (2,)) + 1, x.sum(0).expand(3, 4), (x * y).t_().unsqueeze_(0) + 1


def random(x, y):
    return F.dropout(x + y, 0.5) + torch.rand_like(x), (x * 2).normal_() + torch.randint(9, (4,))


def numbers(x, y):
    return x + y, x.shape[0] / 3, (x > 0).nonzero().shape[0], (x.long() + 3).sum().item(), None, "text"


def complex_numbers(x, y):
    z = torch.fft.fft(x)
    return z, z.conj(), z.sin() * torch.complex(x, y).conj() + 1


def empty(x, y):
    return x[:0] + 1, (x + y).sum(), x.bfloat16() * 2, x > y


def sharing(values):
    storages = [it.untyped_storage().data_ptr() for it in values if isinstance(it, torch.Tensor) and it.numel()]
    return [storages.index(storage) for storage in storages]


@pytest.mark.parametrize(
    "function",
    [
        writes,
        writes_around_pytorch,
        writes_through_rare_views,
        writes_to_copies,
        aliases,
        strides,
        random,
        numbers,
        complex_numbers,
        empty,
    ],
)
@pytest.mark.parametrize("dynamic", [False, True] if ALL else [False])
def test_effects_aliases_and_strides_are_those_of_eager(watch, function, dynamic):
    outcomes = []
    for call in (compiled(function, fullgraph=True, dynamic=dynamic), function):
        torch.manual_seed(1)
        inputs = [torch.randn(4, 4) for _ in range(2)]
        outcomes.append([it for it in [*call(*inputs), *inputs, torch.rand(1)] if it != "text"])
    agree(*outcomes)
    assert sharing(outcomes[0]) == sharing(outcomes[1])
    assert watch.runs and "the later ones" not in watch.warnings


def test_inputs_that_overlap_see_each_others_writes(watch):
    def function(x, y):
        x.add_(1)
        return x * y

    fast = compiled(function)
    fast(torch.randn(3), torch.randn(3))
    ours, theirs = torch.arange(4.0), torch.arange(4.0)
    agree((fast(ours[1:], ours[:3]), ours), (function(theirs[1:], theirs[:3]), theirs))
    assert "shares its storage" in watch.warnings


def test_batch_norm_in_training_updates_its_statistics(watch):
    model = network().train()
    eager, fast = copy.deepcopy(model), compiled(model)
    for x in torch.randn(3, 4, 8):
        agree((fast(x), model.state_dict()), (eager(x), eager.state_dict()))
    assert "aten.batch_norm.default stays in PyTorch" in watch.warnings and watch.runs == 6


def test_autocast_gives_the_types_of_eager(watch):
    def function(x, y):
        with torch.autocast("cpu", enabled=False):
            exact = x @ y
        with torch.autocast("cpu", torch.float16):
            half = torch.linalg.multi_dot([x + 1, y, y])
        return x @ y, exact, half, F.linear(x, y).relu()

    x, y = torch.randint(-3, 4, (2, 4, 4)).float()
    with torch.autocast("cpu", torch.bfloat16):
        agree(compiled(function, fullgraph=True)(x, y), function(x, y))
    assert watch.runs and not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_a_fused_encoder_layer_runs_on_flowg(watch, norm_first, activation):
    model = nn.TransformerEncoderLayer(8, 2, 16, 0, activation, batch_first=True, norm_first=norm_first).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.4)
    x, causal, padding = torch.randn(2, 5, 8), torch.ones(5, 5).triu(1) > 0, torch.arange(5) > torch.tensor([[2], [4]])
    for masks in [(None, None), (causal, None), (None, padding), (causal, padding)]:
        agree(compiled(model)(x, *masks), model(x, *masks))
    assert (watch.warnings, watch.runs) == ("", 4)


def test_sizes_and_numbers_may_vary(watch):
    def function(x, count, shift, scale):
        rows = torch.utils.checkpoint.checkpoint(torch.sin, x.repeat(count, 1), use_reentrant=False)
        return rows.flatten()[1 : torch.sym_sum([count, len(x), 2])] * scale + shift

    fast = compiled(function, dynamic=True)
    for rows, *rest in [(3, 2, -4, 0.5), (5, 3, 7, 0.25), (6, 4, -2, 3.0)]:
        agree(fast(x := torch.randn(rows, 7), *rest), function(x, *rest))
    assert (watch.warnings, watch.runs) == ("", 3)


def test_a_marked_axis_has_one_graph(watch):
    model = network()
    fast = compiled(model)
    for rows in (4, 7, 30):
        torch._dynamo.mark_dynamic(x := torch.randn(rows, 8), 0)
        agree(fast(x), model(x))
    assert (len(watch.graphs), len(watch.loads), watch.runs) == (1, 1, 3)


def test_a_bad_index_raises_what_pytorch_raises(watch):
    model = nn.Embedding(4, 3)
    fast = compiled(model)
    with pytest.raises(IndexError):
        fast(torch.tensor([4]))
    agree(fast(torch.tensor([3])), model.weight[3:])
    assert (watch.warnings, watch.runs) == ("", 1)


def test_options_choose_the_device_and_wrong_ones_are_refused(watch):
    model, x = network(), torch.randn(4, 8)
    agree(compiled(model, options={"device": "vulkan"})(x), model(x))
    assert watch.loads == ["vulkan:0"]
    for options, words in [({"devise": "cpu"}, "no option"), ({"precision": "f8"}, "f16"), ({"device": "tpu"}, "tpu")]:
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=words):
            compiled(model, options=options)(x)
