"""Small PyTorch programs that call every supported operator. Each gives a dictionary, so that a fault has a name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from harness import Bound, Relative, Ulps
from torch import Tensor, nn
from torch.export import Dim

Results = dict[str, Any]


@dataclass
class Program:
    model: nn.Module
    # The first is the example that is traced. All are run.
    feeds: list[dict[str, Tensor]]
    dynamic: dict[str, Any] | None = None
    # For the outputs that are held to more than the usual bound.
    bounds: dict[str, Bound] = field(default_factory=dict)


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor, Tensor], Results]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, y: Tensor) -> Results:
        return self.function(x, y)


class Layers(nn.Module):
    """Applies each layer to one input."""

    def __init__(self, **layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleDict(layers)
        for name, tensor in [*self.named_parameters(), *self.named_buffers()]:
            if tensor.is_floating_point():
                tensor.data = torch.rand_like(tensor) + 0.5 if "var" in name else torch.randn_like(tensor) * 0.4

    def forward(self, x: Tensor) -> Results:
        return {name: layer(x) for name, layer in self.layers.items()}


def pairs(function: Callable[[Tensor, Tensor], Results], *shape: int, **bounds: Bound) -> Program:
    """A function of two tensors of one shape, whose first axis is dynamic."""
    feeds = [{name: torch.randn(rows, *shape[1:]) for name in "xy"} for rows in (shape[0], shape[0] + 3)]
    rows = {0: Dim.AUTO}
    return Program(Function(function), feeds, {"x": rows, "y": rows}, bounds)


EXACT = "abs neg sign floor ceil round trunc frac square relu relu6 hardtanh maximum minimum max filled finite"
ROUNDED = """exp exp2 expm1 atan sinh cosh tanh asinh sigmoid log log2 log10 log1p sqrt rsqrt leaky_relu elu selu
    celu logsigmoid silu mish softplus glu atan2"""
# Near their zeros, or of an argument that is itself rounded, PyTorch's are right only to the last places of 1.
NEAR_ONE = "erf sin cos tan asin acos atanh acosh hardsigmoid hardswish gelu"
ONE_OPERATOR: dict[str, Bound] = {
    name: bound
    for names, bound in [(EXACT, Ulps(0)), (ROUNDED, Ulps(16)), (NEAR_ONE, Ulps(32, 1))]
    for name in names.split()
}


def elementwise(x: Tensor, y: Tensor) -> Results:
    i, j, unit = (x * 9).long(), (y * 4).int().abs() + 1, torch.tanh(x) * 0.99
    odd = torch.where(x > 1, torch.inf, torch.where(x < -1, torch.nan, x))
    names = (
        "abs neg sign floor ceil round trunc frac exp exp2 expm1 erf sin cos atan sinh cosh tanh asinh sigmoid square"
    )
    results = {name: getattr(torch, name)(x) for name in names.split()}
    results |= {name: getattr(torch, name)(x.abs() + 1) for name in "log log2 log10 log1p sqrt rsqrt acosh".split()}
    results |= {name: getattr(torch, name)(unit) for name in "asin acos atanh tan".split()}
    names = "relu relu6 hardtanh leaky_relu elu selu celu logsigmoid hardsigmoid hardswish silu mish softplus gelu glu"
    results |= {name: getattr(F, name)(x * 3) for name in names.split()}
    results |= {name: getattr(torch, name)(x, y) for name in "maximum minimum atan2 max lt ge logical_xor".split()}
    results |= {name: getattr(torch, name)(i, -j) for name in "remainder fmod floor_divide div eq bitwise_and".split()}
    results |= {name: getattr(torch, name)(odd) for name in "isnan isinf isfinite sign".split()}
    return results | {
        "alpha": torch.add(x, i, alpha=2) - (3 - y) + torch.addcmul(x, y, y, value=2) + torch.lerp(x, y, 0.3),
        "powers": x**2 + x.abs() ** 0.5 + 2**y + (x.abs() + 1) ** y + (i**3) + (x.abs() + 1).reciprocal(),
        "modes": torch.div(x, 0.3, rounding_mode="floor") + torch.div(i, j, rounding_mode="trunc") + x % 0.7,
        "clamps": x.clamp(min=-0.5) + x.clamp(-0.2, 0.3) + x.clamp(max=y) + i.clamp_max(2),
        "mixed": ((i > 0.5) & (x < j)) | ~(i == j) ^ (x.half() >= 0.1),
        "flags": (x > 0) + (y > 0),
        "bits": (i << 2) | (i >> 1),
        "filled": x.masked_fill(y > 0, -torch.inf),
        "finite": odd.nan_to_num(2.0, 9.0),
        "shaped": F.gelu(x, approximate="tanh") + F.softplus(x, 2, 1) + F.threshold(x, 0.1, 7) + F.elu(x, 0.3),
        "half": (x.half() * 1.5 + y.half()).float() + x.bfloat16() + x.view(torch.int32).gt(0),
    }


def views(x: Tensor, y: Tensor) -> Results:
    rows = x.shape[0]
    return {
        "reshaped": x.transpose(1, 2).reshape(rows, -1).unflatten(1, (2, -1)).flatten(0, 1).t(),
        "moved": x.permute(2, 0, 1).movedim(0, 1).mT.unsqueeze(-1).squeeze().contiguous(),
        "sliced": x[1:, ::2, -3:-1] + x[:-1, 1:3, 0:100:3] + x[-1, 2, 4:],
        "narrow": x.narrow(2, -4, 2).expand(3, -1, -1, -1),
        "halves": x[: rows // 2],
        "diagonal": x.diagonal(1, 1, 2) + x.diagonal(0, -1, 1),
        "windows": x.unfold(2, 3, 2),
        "parts": torch.cat([*x.split(4, 2), *x.split([1, 5], 2), *x.chunk(4, 2)][::-1], -1),
        "stacked": torch.stack(x.unbind(1), 2) + torch.cat([x, torch.tensor([])]).sum(),
        "repeated": x.repeat(2, 1, 2, 1).tile(2).repeat_interleave(2, 2),
        "turned": x.flip(0, 2) + x.roll((1, -7), (0, 2)) + y.roll(5) + x.triu(1) + y.tril(-1),
        "padded": F.pad(x, (1, -2, 0, 3), value=2.5),
        **{mode: F.pad(x, (2, 1, 1, 3), mode) for mode in ("reflect", "replicate", "circular")},
        "differences": x.diff(2, 2, y),
        "shuffled": F.pixel_unshuffle(F.pixel_shuffle(x[..., None], 2) + 1, 2),
        "mesh": torch.stack(torch.meshgrid(x[:, 0, 0], y[0, 0], indexing="xy")),
        "ranges": torch.arange(rows)[:, None] + torch.arange(1, 2, 0.25) + torch.linspace(0, 3, 4) + torch.eye(rows, 4),
        "made": x.new_ones(rows, 1) + torch.full((2,), 7) + torch.zeros_like(x[:, 0, :2]) + torch.arange(9, 2, -4),
        "sizes": x * rows**-0.5 + rows % 3 + rows / 2 + torch.sym_max(rows, 6),
    }


def indexing(x: Tensor, y: Tensor) -> Results:
    order, picks, twice = y.argsort(2), torch.tensor([3, -4]), torch.tensor([[1, 1], [0, 3]])
    results = {
        "gather": x.gather(2, order[:, :2, :3]) + x.index_select(2, picks.abs())[:, :2, :1],
        "adjacent": x[:, picks, twice],
        "apart": x[twice, :, picks],
        "put": x.index_put((picks.abs() - 2, picks), y[0, 0]) + x.index_put((twice,), y[0], accumulate=True),
        "scatter": x.scatter(2, order, y) + x.scatter(2, order[..., :2], 3.0) + x.scatter_add(2, order // 2, y),
        "rows": x.index_add(1, twice[0], y[:, :2], alpha=2) + x.index_copy(1, twice[1], y[:, 2:]),
        "filled": x.index_fill(2, twice[1], 5) + x.masked_scatter(y > 0, y),
        "through": x.slice_scatter(y[..., :3], 2, 1, None, 2) + x.select_scatter(y[:, 0], 1, -1),
        "embedded": F.embedding(order, x[0].T) + F.one_hot(order % 4, 4),
    }
    for kind in ("sum", "prod", "mean", "amax", "amin"):
        results[kind] = sum(x.scatter_reduce(2, order // 3, y, kind, include_self=own) for own in (False, True))
    return results


def selections(x: Tensor, y: Tensor) -> Results:
    return {"nonzero": (x > 0).nonzero(), "masked": x[y > 0], "rows": x[y[:, 0] > 0] * 2, "all": x.masked_select(y < 0)}


def reductions(x: Tensor, y: Tensor) -> Results:
    results = {name: getattr(x, name)() for name in "sum mean max min argmax argmin var std norm".split()}
    results |= {f"{name}_of": getattr(x, name)((0, -1)) for name in "sum mean amax amin var logsumexp".split()}
    results |= {f"{name}_on": getattr(x, name)(1) for name in "prod argmax cumsum cumprod softmax log_softmax".split()}
    for name, pair in {"max": x.max(1, True), "min": x.min(0), "sort": x.sort(0, True), "top": x.topk(2)}.items():
        results |= {f"{name}_values": pair[0], f"{name}_indices": pair[1]}
    return results | {
        "flags": (x > 1).any(1) ^ (x > -1).all(1) ^ (x > 9).any(),
        "counts": (x > 0).sum(1) + (x > 0).cumsum(2)[:, 0] + torch.count_nonzero(x.relu(), 1),
        "spread": x.var(1, correction=0, keepdim=True) + sum(torch.var_mean(x, 1, keepdim=True)),
        "norms": sum(torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 3, torch.inf)) + F.normalize(x)[:, 0],
        "similar": F.cosine_similarity(x, y, 2)[..., None] + torch.cdist(x, y) + torch.cdist(x, y, 1),
    }


def matmuls(x: Tensor, y: Tensor) -> Results:
    attend, mask = F.scaled_dot_product_attention, y[..., :5] > 0.8
    return {
        "batched": x @ y.mT + torch.baddbmm(x[0, :, :, :5], x[0], y[0].mT, beta=0.5, alpha=2),
        "vectors": x @ y[0, 0, 0] + torch.mv(x[0, 0], y[0, 0, 0]) + torch.dot(x[0, 0, 0], y[0, 0, 0]),
        "added": torch.addmm(y[0, 0, 0, :5], x[0, 0], y[0, 0].T) + torch.outer(x[0, 0, :, 0], y[0, 0, :, 0]),
        "einsum": torch.einsum("bhid,bhjd->bij", x, y),
        "attention": attend(x, y, y) + attend(x[:, 0], y[:, 0], x[:, 1], scale=0.7)[:, None],
        "causal": attend(x[:, :, :3], y, y, is_causal=True),
        "masked": attend(x, y, y, mask) + attend(x, y, y, x[0, 0, :, :5]),
        "grouped": attend(x, y[:, :2], y[:, 2:], enable_gqa=True),
    }


def in_place(x: Tensor, y: Tensor) -> Results:
    z = x.clone()
    row, whole = z[1], z.view(-1)
    z[:, 1:3] = y[:, :2] * 2
    z[0, 0] = 5
    row.mul_(3).relu_()
    z.T[3] += 1
    z[y > 1] = -1
    z[:, torch.tensor([0, 3])] = y[:, 1:3]
    with torch.no_grad():
        z.diagonal().zero_()
    seen = y > 0
    seen &= x > 0
    return {"z": z, "row": row + 0, "whole": whole + 0, "seen": seen}


def control(x: Tensor, y: Tensor) -> Results:
    a, b = torch.cond(x.sum() > y.sum(), lambda x, y: (x + y, x * 2), lambda x, y: (x - y, y.sin()), (x, y))
    c = torch.cond(x.sum() < y.sum(), lambda x: x.cos(), lambda x: x * 2, (x,))
    loop = torch._higher_order_ops.while_loop
    count, grown = loop(lambda n, z: z.abs().sum() < 900, lambda n, z: (n + 1, z * 2 + y), (torch.tensor(0), x))
    return {"a": a, "b": b, "c": c, "count": count, "grown": grown}


def sampling(x: Tensor, y: Tensor) -> Results:
    grid, results = y[:, :2].permute(0, 2, 3, 1), {}
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        results[f"{mode}_scaled"] = F.interpolate(x, scale_factor=(2, 1.7), mode=mode)
        results[f"{mode}_sized"] = F.interpolate(x, (5, 13), mode=mode, align_corners=mode[0] == "b" or None)
    for mode, padding in [("bilinear", "zeros"), ("nearest", "border"), ("bicubic", "reflection")]:
        results[padding] = F.grid_sample(x, grid, mode, padding, align_corners=padding == "border")
    columns = F.unfold(x, (2, 3), dilation=(2, 1), padding=1, stride=2)
    results |= {"columns": columns, "folded": F.fold(columns, (7, 8), (2, 3), (2, 1), 1, 2)}
    results["peaks"], results["places"] = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    return results


def resizing(x: Tensor, y: Tensor) -> Results:
    """Lengths at which PyTorch's products in f32 fall just short of a whole index."""
    results = {"many": F.interpolate(y[..., :9], scale_factor=41)}
    for mode in ("nearest", "nearest-exact"):
        for old, new in [(480, 224), (720, 224), (720, 112), (260, 110), (26, 22), (14, 46), (2, 82), (6, 74)]:
            results[f"{mode}_{old}_{new}"] = F.interpolate(x[..., :old], new, mode=mode)
            results[f"{mode}_{old}_{new}_rows"] = F.interpolate(x[..., :old, None], (new, 2), mode=mode)
    return results


def fourier(x: Tensor, y: Tensor) -> Results:
    fft, z = torch.fft, torch.complex(x, y)
    spectra = {
        "fft": fft.fft(x),
        "padded": fft.fft(z, 50, norm="ortho"),
        "dynamic": fft.ifft(z, dim=0),
        "rfft": fft.rfft(x, 20, norm="forward"),
        "ihfft": fft.ihfft(x, dim=1),
        "fft2": fft.fft2(z),
        "ifftn": fft.ifftn(z, (4, 9)),
        "rfftn": fft.rfftn(x),
        "rfft2": fft.rfft2(x, dim=(2, 1), norm="ortho"),
        "ihfft2": fft.ihfft2(x),
    }
    return {name: torch.view_as_real(spectrum.resolve_conj()) for name, spectrum in spectra.items()} | {
        "irfft": fft.irfft(z),
        "odd": fft.irfft(z, 21),
        "hfft": fft.hfft(z, dim=1),
        "hfft2": fft.hfft2(z),
        "irfft2": fft.irfft2(z, (5, 80), norm="ortho"),
        "irfftn": fft.irfftn(x, dim=(1, 2)),
        "shifted": fft.fftshift(x) + 2 * fft.ifftshift(y, dim=2),
        "bins": torch.cat([fft.fftfreq(7, 0.5), fft.fftfreq(4), fft.rfftfreq(9)]),
    }


def complex_numbers(x: Tensor, y: Tensor) -> Results:
    z, w = torch.fft.fft(x), torch.view_as_complex(torch.stack([y, x], -1))
    mixed = torch.cat([(z * w.conj() - 2 * w + x) / w, torch.polar(x.abs(), y)[:, 1:].transpose(1, 2).mT], 1)
    return {
        "real": z.real + 0,
        "imag": z.imag + 0,
        "abs": (z * 1e30).abs(),
        "angle": w.angle(),
        "mixed": torch.view_as_real(mixed.flatten(1).sum(0) + w.exp().mean()),
        "filtered": torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(y), 10),
        "centered": torch.fft.fftshift(z, dim=-1).real + 0,
    }


def spectrogram() -> Program:
    """Lengths that no table of roots would fit."""

    def powers(x: Tensor, y: Tensor) -> Results:
        frames = torch.stft(x, 400, 160, 300, torch.hann_window(300), return_complex=True)
        plain = torch.stft(y, 64, window=torch.hamming_window(64, False), normalized=True, return_complex=True)
        return {"frames": frames.abs(), "plain": torch.view_as_real(plain), "whole": torch.fft.rfft(x).abs()}

    feeds = [{name: torch.randn(2, length) for name in "xy"} for length in (48_000, 20_011)]
    return Program(Function(powers), feeds, {"x": {1: Dim.AUTO}, "y": {1: Dim.AUTO}})


def double() -> Program:
    """Python's numbers and the epsilons of norms keep their 64 bits."""

    def steps(x: Tensor, y: Tensor) -> Results:
        small = x * 1e-3
        return {
            "scaled": x * x.shape[0] ** -0.5 + 0.1,
            "norms": F.layer_norm(small, (8,)) + F.rms_norm(small, (8,), eps=1e-6) + F.group_norm(small, 2),
            "functions": F.gelu(x) + F.softplus(y) + x.atan() + y.expm1(),
            "fft": torch.fft.rfft(y, 7).abs(),
        }

    program = pairs(steps, 3, 8, **dict.fromkeys(["scaled", "norms", "functions", "fft"], Relative(1e-12)))
    program.feeds = [{name: x.double() for name, x in feed.items()} for feed in program.feeds]
    return program


def kept_length() -> Program:
    """PyTorch's kernel copies an axis whose length stays, but its decomposition resamples it."""
    model = Layers(kept=nn.Upsample(scale_factor=(1.05, 1.5), mode="bilinear"))
    return Program(model, [{"x": torch.randn(2, 3, 7, 9)}])


def images() -> Program:
    model = Layers(
        strided=nn.Sequential(nn.Conv2d(4, 6, (3, 2), 2, (1, 0), bias=False), nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
        grouped=nn.Conv2d(4, 6, 3, groups=2, dilation=2, padding=2, padding_mode="reflect"),
        same=nn.Conv2d(4, 4, 2, groups=4, padding="same"),
        line=nn.Sequential(nn.Flatten(2), nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 3, 5)), nn.AvgPool1d(2)),
        volume=nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2, padding=1), nn.AvgPool3d(2)),
        transposed=nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        peaks=nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        means=nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        inner=nn.AvgPool2d((2, 3), 1, 1, count_include_pad=False),
        divided=nn.AvgPool2d(2, divisor_override=3),
        adaptive=nn.AdaptiveAvgPool2d((3, 5)),
        whole=nn.AdaptiveAvgPool2d(1),
        adaptive_peaks=nn.AdaptiveMaxPool2d(3),
        larger=nn.Upsample(scale_factor=2, mode="bilinear"),
        batch=nn.BatchNorm2d(4, affine=False),
        own=nn.BatchNorm2d(4, track_running_stats=False),
        groups=nn.GroupNorm(2, 4),
        instance=nn.InstanceNorm2d(4, affine=True),
        leaky=nn.PReLU(4),
        dropped=nn.Dropout2d(),
    )
    feeds = [{"x": torch.randn(*shape)} for shape in [(2, 4, 10, 11), (3, 4, 14, 17)]]
    return Program(model, feeds, {"x": {0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO}})


class Sequences(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.gru = nn.LSTM(8, 5, 2, batch_first=True, bidirectional=True), nn.GRU(8, 5, bias=False)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.norms = nn.Sequential(nn.RMSNorm(8), nn.LayerNorm((4, 8)), nn.LayerNorm(8, elementwise_affine=False))
        self.bags = nn.ModuleList(nn.EmbeddingBag(9, 3, mode=mode) for mode in ("sum", "mean", "max"))

    def forward(self, x: Tensor) -> Results:
        output, (hidden, memory) = self.lstm(x)
        # PyTorch's own decomposition gives the states an axis too many.
        hidden, memory = hidden.reshape(4, 3, 5), memory.reshape(4, 3, 5)
        bags = [bag(x[0, 0].argsort(), torch.tensor([0, 3, 3, 7])) for bag in self.bags]
        results = {"lstm": output, "hidden": hidden, "memory": memory, "gru": self.gru(x)[0], "bags": torch.cat(bags)}
        return results | {"encoder": self.encoder(x), "norms": self.norms(x)}


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        kinds = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}
        self.layers = nn.ModuleDict({name: kind(4, 6, 2, bidirectional=True) for name, kind in kinds.items()})

    def forward(self, x: Tensor) -> Results:
        return {name: layer(x)[0] for name, layer in self.layers.items()}


class Stored(nn.Module):
    """Weights that are strided, shared, empty and of half precision, and buffers, one of which a run changes."""

    def __init__(self) -> None:
        super().__init__()
        self.strided = self.shared = nn.Parameter(torch.randn(5, 9)[1:, 2:8:2].T)
        self.spread, self.empty = torch.randn(4).expand(3, 4), torch.zeros(0, 4)
        self.register_buffer("half_scale", torch.randn(4).half(), persistent=False)
        self.register_buffer("total", torch.randn(4))

    def forward(self, x: Tensor, y: Tensor) -> Results:
        self.total += (x @ self.strided).sum(0)
        rest = torch.cat([x @ (self.shared + self.spread), self.empty]) * self.half_scale
        return {"total": self.total + 0, "rest": rest, "joined": y[1:].view(-1, 2, 3).sum(1) + x}


def stored() -> Program:
    feeds, rows = [{"x": torch.randn(n, 3), "y": torch.randn(2 * n + 1, 3)} for n in (4, 7)], Dim("rows", min=2, max=64)
    return Program(Stored(), feeds, {"x": {0: rows}, "y": {0: 2 * rows + 1}})


PROGRAMS: dict[str, Callable[[], Program]] = {
    "elementwise": lambda: pairs(elementwise, 5, 8, **ONE_OPERATOR),
    "views": lambda: pairs(views, 5, 4, 6),
    "indexing": lambda: pairs(indexing, 5, 4, 6),
    "selections": lambda: pairs(selections, 5, 4),
    "reductions": lambda: pairs(reductions, 5, 4, 6),
    "matmuls": lambda: pairs(matmuls, 3, 4, 5, 16),
    "in_place": lambda: pairs(in_place, 5, 4),
    "control": lambda: pairs(control, 5, 4),
    "sampling": lambda: pairs(sampling, 2, 3, 7, 8),
    "resizing": lambda: pairs(resizing, 2, 2, 720),
    "fourier": lambda: pairs(fourier, 3, 6, 37),
    "complex": lambda: Program(Function(complex_numbers), [{name: torch.randn(3, 4, 10) for name in "xy"}]),
    "spectrogram": spectrogram,
    "double": double,
    "kept_length": kept_length,
    "images": images,
    "sequences": lambda: Program(Sequences(), [{"x": torch.randn(3, 4, 8)}]),
    "long_sequences": lambda: Program(Recurrent(), [{"x": torch.randn(43, 2, 4)}]),
    "stored": stored,
}
