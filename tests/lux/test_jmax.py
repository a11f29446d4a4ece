"""JMax's matrix language and its built-ins, against NumPy, SciPy and pandas."""

import numpy as np
import pandas as pd
import pytest
from desk import ROOT, Desk, RefusedError, same
from scipy import interpolate, optimize, signal, special, stats

RNG = np.random.default_rng(24)
A, TALL, x, y = RNG.normal(size=(4, 4)), RNG.normal(size=(12, 3)), RNG.normal(size=12), RNG.normal(size=12)
S, b, t = A @ A.T + np.eye(4), RNG.normal(size=4), np.cumsum(RNG.uniform(0.5, 1, size=12))
p = np.array([1e-6, 0.3, 1, 2.5, 3.9, 4.1, 10, 24, 26, 100])
GIVEN = {"A": A, "TALL": TALL, "S": S, "b": b, "x": x, "y": y, "t": t, "p": p}


def prints(desk: Desk, source: str, *flags: str, name: str = "case.jm") -> str:
    return desk.flowg("run", desk.write(name, source), "--device", desk.device, *flags).strip()


def check(desk: Desk, cases: dict, within: float = 1e-11, code: str = "") -> None:
    """Each key is an expression, and its value what that must give."""
    lines = [f"let {name} = {array.tolist()}" for name, array in GIVEN.items()]
    lines += [code, *(f'println({text}, ";")' for text in cases)]
    found = prints(desk, "\n".join(lines)).split(";")[:-1]
    for (text, wanted), own in zip(cases.items(), found, strict=True):
        value = eval(own.strip(), {"NaN": np.nan, "inf": np.inf, "true": True, "false": False})
        try:
            same([np.array(value, float)], wanted, within=within)
        except AssertionError as error:
            raise AssertionError(f"{text}: {error}") from None


@pytest.mark.vulkan
def test_operators(desk):
    cases = {
        "A \\ b": np.linalg.solve(A, b),
        "A * A' * b": A @ A.T @ b,
        "b' * S * b": b @ S @ b,
        "b * b'": np.outer(b, b),
        "A^3 - A .^ 2 ./ S": A @ A @ A - A**2 / S,
        "-2^2 + 2^3^2 + 7 / 2 + -7 % 3 + 2^-1": -4 + 512 + 3.5 + 2 + 0.5,
        "[1, 2; 3, 4] .* [[1, 0], [0, 2]]": [[1, 0], [0, 8]],
        "sum(x > 0) / len(x)": np.mean(x > 0),
        "1..4": [1, 2, 3, 4],
        "0:0.1:0.3": [0, 0.1, 0.2, 0.3],
        "5:-2:0": [5, 3, 1],
        "x[2:end/4]": x[1:3],
        "A[end, :] + A[:, 1] + A[2, 3]": A[-1] + A[:, 0] + A[1, 2],
        "A[[1, 3], 2:3]": A[np.ix_([0, 2], [1, 2])],
        "x[x > 0] |> sum": x[x > 0].sum(),
        "map(b, \\v -> if v > 0 then v else v * v)": np.where(b > 0, b, b * b),
    }
    check(desk, cases)


def test_linear_algebra(desk):
    r = np.linalg.qr(TALL)[1]
    cases = {
        "TALL \\ x": np.linalg.lstsq(TALL, x)[0],
        "TALL' \\ b[1:3]": np.linalg.lstsq(TALL.T, b[:3])[0],
        "inv(A) + S^-2": np.linalg.inv(A) + np.linalg.inv(S @ S),
        "[det(A), trace(A), cond(A), rank(b * b'), norm(b), dot(x, y)]": [
            *(np.linalg.det(A), np.trace(A), np.linalg.cond(A)),
            *(1, np.linalg.norm(b), x @ y),
        ],
        "eig(S)": np.linalg.eigvalsh(S)[::-1],
        "svd(TALL)": np.linalg.svd(TALL)[1],
        "qr(TALL)": r * np.sign(np.diag(r))[:, None],
        "chol(S)": np.linalg.cholesky(S),
        "pinv(TALL)": np.linalg.pinv(TALL),
        "eye(2) + ones(2, 2) + diag(zeros(2))": [[2, 1], [1, 2]],
        "polyfit(t, y, 2)": np.polyfit(t, y, 2)[::-1],
        "polyval(b, x)": np.polyval(b[::-1], x),
        "roots([-10, 9, -4, 1])": [[1, 2], [1, -2], [2, 0]],
        "interp1(t, y, 3)": np.interp(3, t, y),
        "spline(t, y, [2, 3])": interpolate.CubicSpline(t, y, bc_type="natural")([2, 3]),
    }
    check(desk, cases)


def test_functions_of_each_element(desk):
    names = {
        **{
            name: getattr(np, name)
            for name in ["sin", "cos", "tan", "exp", "log", "log2", "log10", "sqrt", "floor", "ceil"]
        },
        **{name: getattr(special, name) for name in ["gamma", "digamma", "erf", "erfc"]},
        **{f"bessel_{name}": getattr(special, name) for name in ["j0", "j1", "y0", "i0", "k0"]},
        "lgamma": special.gammaln,
        "normal_cdf": stats.norm.cdf,
        "normal_pdf": stats.norm.pdf,
        "sigmoid": special.expit,
        "softmax": special.softmax,
    }
    cases = {f"{name}(p)": function(p) for name, function in names.items()}
    cases |= {
        "log(bessel_k0(p))": np.log(special.k0(p)),
        "round([-2.5, -0.4, 0.5, 1.5, 2.4])": [-3, 0, 1, 2, 2],
        "asin(0.3) - acos(0.3) + beta(2.5, 3)": np.arcsin(0.3) - np.arccos(0.3) + special.beta(2.5, 3),
        "relu(x) + gelu(x) + swish(x) + tanh_act(x)": x.clip(0) + x * (special.ndtr(x) + special.expit(x)) + np.tanh(x),
        "cross_entropy([0.2, 0.8, 0], [0, 1, 0])": -np.log(0.8),
        "[mse_loss(x, y), accuracy([1, 2, 3], [1, 0, 3])]": [np.mean((x - y) ** 2), 2 / 3],
    }
    check(desk, cases)


def test_statistics(desk):
    line = stats.linregress(x, y)
    cases = {
        "[mean(x), std(x), var(x), median(x)]": [x.mean(), x.std(ddof=1), x.var(ddof=1), np.median(x)],
        "percentile(x, 0.9)": np.quantile(x, 0.9),
        "[correlation(x, y), covariance(x, y)]": [np.corrcoef(x, y)[0, 1], np.cov(x, y)[0, 1]],
        "corr(TALL)": np.corrcoef(TALL.T),
        "linear_regression(x, y)": [line.intercept, line.slope, line.rvalue**2],
        "lm(TALL, y)": np.linalg.lstsq(np.c_[np.ones(12), TALL], y)[0],
        "chi_squared([8, 12], [10, 10])": stats.chisquare([8, 12]).statistic,
        "t_test(x, t)": stats.ttest_ind(x, t, equal_var=False).pvalue,
        "anova(x, y, b)": stats.f_oneway(x, y, b).pvalue,
        "levene(x, y, b)": stats.levene(x, y, b).pvalue,
        "friedman(round(TALL))": stats.friedmanchisquare(*TALL.round().T).pvalue,
        "wilcoxon(x, y)": stats.wilcoxon(x, y).pvalue,
        "wilcoxon(sin(1:60), cos(1:60))": stats.wilcoxon(np.sin(np.r_[1:61]), np.cos(np.r_[1:61])).pvalue,
        "mann_whitney(x, y)": stats.mannwhitneyu(x, y).pvalue,
        "ks_two_sample(x, y)": stats.ks_2samp(x, y).pvalue,
        "unique([3, 1, 3, 2, 1])": [3, 1, 2],
        "diff(cumsum(sort(x, descending=true)))": np.sort(x)[-2::-1],
    }
    check(desk, cases)


def test_signals_finance_and_solvers(desk):
    flows, prices = np.array([-100, 30, 50, 60]), np.array([10, 12, 9, 13, 11])
    value = lambda rate: flows @ (1 + rate) ** -np.arange(4.0)  # noqa: E731
    call = stats.lognorm(0.2, scale=90 * np.exp(0.03)).expect(lambda s: s - 95, lb=95, epsabs=1e-11) * np.exp(-0.05)
    frames = np.lib.stride_tricks.sliding_window_view(x, 6)[::3]
    cases = {
        "fft(x)": abs(np.fft.fft(x)),
        "psd(x)": abs(np.fft.fft(x)) ** 2 / 12,
        "ifft(x)": np.fft.ifft(x).real,
        "convolve(b, x)": np.convolve(b, x),
        "fir_filter(x, b)": signal.lfilter(b, 1, x),
        "spectrogram(x, 6, 3)": abs(np.fft.rfft(frames * np.hanning(6))),
        "hann(7) + hamming(7) + blackman(7)": np.hanning(7) + np.hamming(7) + np.blackman(7),
        "black_scholes_call(90, 95)": call,
        "black_scholes_put(90, 95)": call - 90 + 95 * np.exp(-0.05),
        "sma(x, 3)": pd.Series(x).rolling(3).mean()[2:],
        "ema(x, 4)": pd.Series(x).ewm(span=4, adjust=False).mean(),
        "sharpe(x, 0.1)": (x.mean() - 0.1) / x.std(ddof=1),
        f"max_drawdown({prices.tolist()})": 0.25,
        f"npv(0.1, {flows.tolist()})": value(0.1),
        f"irr({flows.tolist()})": optimize.brentq(value, 0, 1),
        'grad("v^3 * u + exp(u)", [1, 2])': [8 + np.e, 12],
        "hessian(\\v -> v' * S * v, b)": 2 * S,
        "minimize(\\u, v -> (u - 3)^2 + cosh(v + 1), [0, 0])": [3, -1],
        'root("cos(z) - z", 1)': optimize.brentq(lambda z: np.cos(z) - z, 0, 1),
    }
    check(desk, cases, within=1e-8)


@pytest.mark.vulkan
def test_functions_and_loops(desk):
    cases = {
        "gcd(1071, 462)": 21,
        "locate(TALL, 1)": np.argwhere(TALL > 1)[0] + 1,
        "locate(TALL, 9)": [0, 0],
        "steps(27)": 111,
        "areas()": 4,
        "columns(x, y)": [x, 2 * y] * (x >= 0),
    }
    check(desk, cases, code=(ROOT / "fixtures/jmax/control.jm").read_text())


def test_each_draw_is_new(host):
    source = "d = zeros(3, 2000)\nd[1, :] = randn(2000)\nfor i in 2:3:\n  d[i, :] = randn(2000)\nd"
    prints(host, source, "--output-dir=out")
    drawn = np.load(host.folder / "out/output_0.npy")
    assert abs(np.cov(drawn) - np.eye(3)).max() < 5 * np.sqrt(2 / 2000)


def test_inputs_settings_and_files_as_saved(host):
    source = "\ufefffn main(M: matrix, v: vector, by = 1):\r\n\tby * (M \\ (M * (M \\ v))) / length(v)\r\n"
    np.save(host.folder / "M.npy", A)
    np.save(host.folder / "v.npy", b)
    prints(host, source, "--input=M=M.npy", "--input=v=v.npy", "--set=by=8", "--output-dir=out", name="CASE.JM")
    same([np.load(host.folder / "out/output_0.npy")], 2 * np.linalg.solve(A, b), within=1e-12)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("integrate(z^2, z)", "does not cover symbolic algebra"),
        ("solve(z^2 - 4, z)", "does not cover symbolic algebra"),
        ("diff(sin(z), z)", "does not cover symbolic algebra"),
        ("d/dz (z^3)", "does not cover symbolic algebra"),
        ('convert(3, "km", "m")', "does not cover units"),
        ("df sales.csv", "does not cover dataframes"),
        ("plot violin v", "does not cover `plot violin`"),
        ("v[0]", "from 1 to 3"),
        ("v[v[1] * 1.5] = 0", "from 1 to 3"),
        ("if v[1] > 5: w = 1 else: v = w", "`w` may not have been set"),
        ("[1 -2; 3 -4]", "a sign or an operator"),
        ("v * v", "`*` of two vectors"),
        ("v + [1, 2]", "one shape on both sides"),
        ("[1, 2; 2, 4] \\ [1, 1]", "singular"),
        ("eig([1, 2; 3, 4])", "must be symmetric"),
        ("zeros(2.5)", "a whole number"),
        ("argmax(v)", "there is no `argmax`"),
        ("(" * 300 + "1" + ")" * 300, "nests too deep"),
    ],
    ids=lambda text: text[:30],
)
def test_refusals_name_their_line(host, code, cause):
    with pytest.raises(RefusedError) as caught:
        prints(host, f"v = [1, 2, 3]\n{code}\n")
    assert cause in str(caught.value)
    assert "case.jm:2" in str(caught.value)


def test_a_wide_system_of_low_rank_has_its_shortest_solution(host):
    wanted = np.linalg.pinv([[1, 2, 3], [2, 4, 6]]) @ [1, 3]
    check(host, {"[1, 2, 3; 2, 4, 6] \\ [1, 3]": wanted, "[1 - 2, -3, (4 -1)]": np.array([-1.0, -3, 3])})
