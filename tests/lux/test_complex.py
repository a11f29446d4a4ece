"""Complex numbers, against NumPy."""

import numpy as np
import pytest
from desk import refuses

random = np.random.default_rng(5)
TYPES = [np.complex64, np.complex128]


def numbers(*shape, dtype=complex):
    return (random.normal(size=shape) + 1j * random.normal(size=shape)).astype(dtype)


def check(desk, imports, cases, ulps=16, by_norm=False, **arrays):
    """Each expression's error is within so many roundings of its element, or of the largest one."""
    for name, array in arrays.items():
        np.save(desk.folder / f"{name}.npy", array)
    reads = "".join(f'let {name} = read_array("{name}.npy")\n' for name in arrays)
    found = desk.evaluate(imports, f"{reads}({', '.join(cases)},)")
    epsilon = np.finfo(next(iter(arrays.values())).dtype).eps
    for text, expected in cases.items():
        own = found.pop(0) + 1j * found.pop(0) if np.iscomplexobj(expected) else found.pop(0)
        assert own.shape == np.shape(expected), text
        size = abs(expected).max(initial=0) if by_norm else abs(expected)
        assert (abs(own * 1.0 - expected) <= ulps * epsilon * size).all(), (text, own, expected)
    assert not found


@pytest.mark.vulkan
@pytest.mark.parametrize("dtype", TYPES)
def test_functions_of_each_element(desk, dtype):
    z, w = numbers(40, dtype=dtype), numbers(40, dtype=dtype)
    z[:4] = [-2, 3j, -3j, 1.5]
    a, b, x = z.astype(complex), w.astype(complex), w.real.astype(float)
    cases = {"z + w": a + b, "1 - z": 1 - a, "-z": -a, "z * w": a * b, "z / w": a / b, "2 / z": 2 / a}
    cases |= {"z * w.real": a * x, "w.real - z": x - a, "z / w.real": a / x, "z * (1 - 2i)": a * (1 - 2j)}
    cases |= {"z ** 5": a**5, "z ** -2": a**-2, "z ** 0": a**0, "z ** w": a**b, "z ** 0.5": a**0.5, "2 ** z": 2**a}
    cases |= {f"{name}(z)": getattr(np, name)(a) for name in ["abs", "angle", "conj", "real", "imag", "sqrt", "exp"]}
    cases |= {f"{name}(z)": getattr(np, name)(a) for name in ["sin", "cos", "tan", "tanh", "round"]}
    cases |= {
        "log(z * 9)": np.log(a * 9),
        "log1p(z / 30)": np.log(1 + a.astype(np.clongdouble) / 30),
        "z == -2": a == -2,
        "z != w": a != b,
    }
    check(desk, "", cases, ulps=32, z=z, w=w)


@pytest.mark.parametrize("dtype", TYPES)
def test_the_ends_of_the_range(desk, dtype):
    huge = float(np.finfo(dtype).max) ** 0.9
    z = np.array([huge * (3 + 4j), (3 - 4j) / huge, huge + 1j, -huge - 1j], dtype)
    cases = {"abs(z)": abs(z.astype(complex)), "z / (2 * z)": np.full(4, 0.5 + 0j), "sqrt(z)": np.sqrt(z)}
    cases |= {"log(z)": np.log(z), "tanh(c)": np.array([1, -1], complex), "sqrt(0 * c)": np.zeros(2, complex)}
    cases |= {"(0 * c) ** [0.0, 2.5]": np.array([1, 0], complex)}
    check(desk, "", cases, z=z, c=np.array([900 + 1j, -900 - 2j], dtype))


@pytest.mark.vulkan
def test_whole_arrays(desk):
    z, w, empty = numbers(5, 3), numbers(3, 4), numbers(0, 3)
    cases = {"z @ w": z @ w, "z.real @ w": z.real @ w, "z.T": z.T, "z[1:, ::-1]": z[1:, ::-1], "z[-1]": z[-1]}
    cases |= {"z[abs(z) > 1]": z[abs(z) > 1], "sum(z, 0)": z.sum(0), "mean(z)": z.mean(), "prod(z, 0)": z.prod(0)}
    cases |= {"prod(z)": z.prod(), "cumprod(z, 0)": z.cumprod(0), "cumsum(z)": z.cumsum(), "prod(e, 0)": empty.prod(0)}
    cases |= {"norm(z)": np.linalg.norm(z), "concat([z, w.T.real])": np.concatenate([z, w.T.real])}
    cases |= {"stack([z, z * 1i], 1)": np.stack([z, z * 1j], 1), "roll(z, 2)": np.roll(z, 2, 0)}
    cases |= {"where(z.real > 0, z, 1)": np.where(z.real > 0, z, 1), "diag(z[0])": np.diag(z[0])}
    cases |= {"outer(z[0], w[0])": np.outer(z[0], w[0]), "[1, 2i, z[0, 0]] * 2": np.array([1, 2j, z[0, 0]]) * 2}
    cases |= {'linalg.einsum("ij,jk->k", [z, w])': np.einsum("ij,jk->k", z, w), "sum(e)": empty.sum()}
    cases |= {"signal.convolve(z[0], w[0])": np.convolve(z[0], w[0])}
    check(desk, "linalg signal", cases, by_norm=True, z=z, w=w, e=empty)


@pytest.mark.parametrize("dtype", TYPES)
def test_transforms(desk, dtype):
    z, fft = numbers(6, 37, dtype=dtype), np.fft
    a = z.astype(complex)
    cases = {"fft(z)": fft.fft(a), "ifft(z, axis = 0)": fft.ifft(a, axis=0), "fft(z, 50)": fft.fft(a, 50)}
    cases |= {"ifft(z, 8)": fft.ifft(a, 8), "rfft(z.real, 9, 0)": fft.rfft(a.real, 9, 0), "irfft(z)": fft.irfft(a)}
    cases |= {"irfft(z, 15, 0)": fft.irfft(a, 15, 0), "fft2(z.real)": fft.fft2(a.real), "ifft2(z)": fft.ifft2(a)}
    cases |= {"fftshift(z)": fft.fftshift(a), "ifftshift(z, 1)": fft.ifftshift(a, 1)}
    cases |= {f"fftfreq({count}, 0.1)": fft.fftfreq(count, 0.1) for count in (1, 6, 7)}
    check(desk, "fourier", {f"fourier.{text}": value for text, value in cases.items()}, by_norm=True, z=z)


def test_linear_systems(desk):
    a, b, tall = numbers(2, 5, 5), numbers(5), numbers(5, 3)
    positive = a[0] @ a[0].conj().T + np.eye(5)
    cases = {"solve(a, b)": np.linalg.solve(a, b[:, None])[..., 0], "inv(a)": np.linalg.inv(a)}
    cases |= {"solve(a[0].real, t)": np.linalg.solve(a[0].real, tall), "cholesky(p)": np.linalg.cholesky(positive)}
    cases |= {"lstsq(t, b)": np.linalg.lstsq(tall, b)[0]}
    cases = {f"linalg.{text}": value for text, value in cases.items()}
    check(desk, "linalg", cases, ulps=1000, by_norm=True, a=a, b=b, t=tall, p=positive)
    refuses("singular", lambda: desk.evaluate("linalg", "linalg.inv([[1, 1i], [1i, -1]])"))


@pytest.mark.vulkan
def test_loops_maps_updates_and_state(desk):
    source = """
        state turned = 1i
        var z = zeros([3], c64)
        for k in 0..3 { z[k] = 1i ** 3 * k + 1 }
        z[[0, 0]] += 1i
        z[2] *= 2i
        z.imag[1] = 5
        var total = 0i
        for own in z { total = if abs(own) > 5 { total - own } else { total + own } }
        let escapes = map c in [0i, 1 + 1i, -1] {
            var (w, count) = (0i, 0)
            while abs(w) <= 2 && count < 9 { (w, count) = (w * w + c, count + 1) }
            complex(count, w.imag)
        }
        turned *= 1i
        print(z, total, escapes, turned, "{1.5 - 0.25i:.1}", dtype(z), len(z))
    """
    assert desk.prints(source) == "[1+2i, 1+5i, 4+2i] 4-1i [9+0i, 2+3i, 9+0i] -1+0i 1.5-0.2i c64 3"


def test_gradients_follow_pytorch(desk):
    """The gradient of a real function by z is the derivative by its real part, plus i times that by the other."""
    z, w = numbers(4), numbers(4)
    cases = {"grad(|v| sum(abs(v * w) ** 2))(z)": 2 * abs(w) ** 2 * z}
    cases |= {"grad(|v| sum(real(sqrt(v) / w)))(z)": (0.5 / np.sqrt(z) / w).conj()}
    cases |= {"jvp(|v| log(v) * tanh(v), z, w).1": (np.tanh(z) / z + np.log(z) / np.cosh(z) ** 2) * w}
    cases |= {"vmap(|v| v * v)(z)": z * z}
    check(desk, "", cases, ulps=100, z=z, w=w)


@pytest.mark.parametrize("stored", ["<c8", ">c16"])
def test_files_and_inputs(host, stored):
    z = np.asfortranarray(numbers(3, 2, dtype=stored))
    np.save(host.folder / "z.npy", z)
    host.write("copy.lux", 'write("copy.npy", read_array("z.npy"))')
    host.flowg("compile", "copy.lux", "--emit", "fg")
    host.flowg("run", "copy.fg", "--allow-read", "z.npy", "--allow-write", "copy.npy")
    copy = np.load(host.folder / "copy.npy")
    assert copy.itemsize == z.itemsize
    assert (copy == z).all()
    program = host.write("main.lux", f"fn main(z: c{8 * z.itemsize}[M, N]) {{ conj(z) }}")
    for given in ("z.npy", "z=z.npy"):
        real, imaginary = host.run(program, "--input", given)
        assert (real + 1j * imaginary == z.conj()).all()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("print(1i < 2)", "`<` takes no complex numbers"),
        ("print(sort([1i, 2]))", "expected real numbers"),
        ("print(f32(1i))", "expected real numbers"),
        ("import stats; print(stats.std([1i, 2]))", "expected real numbers"),
        ("import linalg; print(linalg.svd([[1i]]))", "expected real numbers"),
        ("var x = zeros([2]); x[0] = 1i", "cannot hold"),
        ("var z = zeros([2], c64); z[[0, 0]] *= 1i", "not `*=`"),
        ('write("z.csv", {z: [1i]})', "an .npy file of its own"),
    ],
)
def test_what_needs_real_numbers_refuses(host, source, cause):
    refuses(cause, lambda: host.prints(source))
