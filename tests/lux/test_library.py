"""Compare Lux's standard library with NumPy, SciPy, scikit-learn, Pillow, DuckDB and the gguf package."""

import colorsys
import csv
from functools import partial
from typing import Any

import duckdb
import gguf
import numpy as np
import pytest
from desk import Array, Desk, narrow, refuses, same
from PIL import Image
from scipy import linalg, ndimage, signal, special, stats
from sklearn import cluster, datasets, decomposition, linear_model, metrics, neighbors


def floats(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32).astype(float)


def compare(desk: Desk, imports: str, cases: dict[str, Any], within=1e-5, terms=1, **arrays: Array) -> None:
    """The cases in 32 bits."""
    check = partial(same, within=within, terms=terms)
    desk.compare(imports, cases, check, **{name: narrow(array) for name, array in arrays.items()})


@pytest.mark.vulkan
def test_core(desk: Desk) -> None:
    x, k = floats(5, 7), np.random.default_rng(1).integers(-9, 9, (5, 7))
    order, rising = np.argsort(x), np.sort(x.ravel())
    cases = {
        "(k // 4, k % 4, k // -3, k % -3, x // 0.5, x % 0.3)": (
            k // 4,
            k % 4,
            k // -3,
            k % -3,
            x // 0.5,
            x % np.float32(0.3),
        ),
        "(arange(9, 2, -3), linspace(-1, 2, 7), eye(3))": (np.arange(9, 2, -3), np.linspace(-1, 2, 7), np.eye(3)),
        "(x[1:-1:2, ::-2], x[k[0] % 5, 2:4], x[:, k[:2] % 7])": (x[1:-1:2, ::-2], x[k[0] % 5, 2:4], x[:, k[:2] % 7]),
        "(x[k > 0], x[k[:, 0] > 0], x[none, 2, ..., none])": (x[k > 0], x[k[:, 0] > 0], x[None, 2, ..., None]),
        "(stack([x, x], 1), flip(x, 1), roll(x, -2, 1))": (np.stack([x, x], 1), np.flip(x, 1), np.roll(x, -2, 1)),
        "(repeat(k, 2, 1), diff(x), diag(x), diag(x[0]))": (np.repeat(k, 2, 1), np.diff(x), np.diag(x), np.diag(x[0])),
        "(outer(x[0], x[1]), x @ x.T, x[0] @ x.T, k @ k[0])": (np.outer(x[0], x[1]), x @ x.T, x[0] @ x.T, k @ k[0]),
        "(clip(x, -1, 0.5), sign(k), log1p(abs(x)))": (np.clip(x, -1, 0.5), np.sign(k), np.log1p(abs(x))),
        "(log2(abs(x)), log10(abs(x)), tan(x / 4))": (np.log2(abs(x)), np.log10(abs(x)), np.tan(x / 4)),
        "atan2(x, f32(k))": np.arctan2(x, k),
        "(any(k > 7, 1), all(k > -9, 0), mean(k, 0))": ((k > 7).any(1), (k > -9).all(0), k.mean(0)),
        "(norm(x, 1), argmin(k, 1), argmax(x), prod(x, 0))": (
            linalg.norm(x, axis=1),
            k.argmin(1),
            x.argmax(),
            x.prod(0),
        ),
        "(cumsum(k, 1), cummax(x, 0), cumprod(x[0]))": (k.cumsum(1), np.maximum.accumulate(x), x[0].cumprod()),
        "(sort(x[k > 0]), sort(repeat(flatten(k), 999)))": (np.sort(x[k > 0]), np.sort(k.repeat(999))),
        "top_k(x, 2)": (np.sort(x)[:, :-3:-1], order[:, :-3:-1]),
        "searchsorted(sort(flatten(x)), x, right = true)": np.searchsorted(rising, x, "right"),
        "(bincount(abs(k[0]), 10), softmax(x, 0))": (np.bincount(abs(k[0]), minlength=10), special.softmax(x, 0)),
    }
    compare(desk, "", cases, x=x, k=k)


@pytest.mark.vulkan
def test_stats(desk: Desk) -> None:
    x = floats(200, 3) ** 3 + 5
    cases = {
        "(stats.moment(x, 3, 0), stats.variance(x, 0, 1), stats.std(x))": (
            stats.moment(x, 3),
            x.var(0, ddof=1),
            x.std(),
        ),
        "(stats.skew(x, 0), stats.kurtosis(x, 0), stats.zscore(x, 0))": (
            stats.skew(x),
            stats.kurtosis(x),
            stats.zscore(x),
        ),
        "stats.quantile(x, [0.0, 0.25, 0.9, 1.0], 0)": np.quantile(x, [0, 0.25, 0.9, 1], 0),
        "(stats.median(x), stats.median(x, 1))": (np.median(x), np.median(x, 1)),
        "stats.histogram(x, 7)": np.histogram(x, 7),
        "stats.histogram(x, 4, 3, 6)": np.histogram(x, 4, (3, 6)),
        "(stats.covariance(x), stats.correlation(x))": (np.cov(x.T), np.corrcoef(x.T)),
        "stats.correlation(x[:, 0], x[:, 1] + x[:, 0])": np.corrcoef(x[:, 0], x[:, 1] + x[:, 0])[0, 1],
    }
    compare(desk, "stats", cases, x=x)


def test_linalg(desk: Desk) -> None:
    a, b, tall = floats(9, 9), floats(9, 2), floats(40, 5)
    positive = a @ a.T + np.eye(9)
    cases = {
        "(linalg.solve(a, b), linalg.solve(a, b[:, 0]))": (linalg.solve(a, b), linalg.solve(a, b[:, 0])),
        "(linalg.inv(a), linalg.det(a), linalg.cholesky(positive))": (
            linalg.inv(a),
            linalg.det(a),
            np.linalg.cholesky(positive),
        ),
        "linalg.solve_triangular(positive, b, lower = true)": linalg.solve_triangular(positive, b, lower=True),
        "linalg.lstsq(tall[:, 1:], tall[:, 0])": linalg.lstsq(tall[:, 1:], tall[:, 0])[0],
        "each(linalg.eigh(positive), abs)": tuple(map(abs, linalg.eigh(positive))),
    }
    compare(desk, "linalg", cases, 1e-4, a=a, b=b, tall=tall, positive=positive)
    refuses("singular", lambda: desk.evaluate("linalg", "linalg.inv(reshape(arange(9), [3, 3]) + 0.1)"))
    refuses("not positive definite", lambda: desk.evaluate("linalg", "linalg.cholesky([[1.0, 2.0], [2.0, 1.0]])"))
    refuses(
        "depend on one another", lambda: desk.evaluate("linalg", "linalg.lstsq(a[:, [0, 1, 0]], a[0])", a=narrow(a))
    )


def test_ml(desk: Desk) -> None:
    x = floats(300, 4) * [1, 2, 3, 4] + 10
    y = x @ [1, -2, 0.5, 0] + 3 * floats(300)
    labels, blobs = (y > np.median(y)).astype(int), datasets.make_blobs(200, 2, centers=3, random_state=2)[0]
    plain, ridge = linear_model.LinearRegression().fit(x, y), linear_model.Ridge(50).fit(x, y)
    logistic = linear_model.LogisticRegression(C=0.5, tol=1e-10, solver="newton-cholesky").fit(x, labels)
    apart = datasets.make_blobs(200, 6, centers=5, random_state=2)[0]
    means, pca = cluster.KMeans(3, init=blobs[:3], n_init=1, tol=0).fit(blobs), decomposition.PCA(2).fit(x)
    cases = {
        "ml.linear_regression(x, y)": (plain.coef_, plain.intercept_),
        "ml.linear_regression(x, y, ridge = 50)": (ridge.coef_, ridge.intercept_),
        "ml.r2(y, ml.predict(ml.linear_regression(x, y), x))": plain.score(x, y),
        "ml.logistic_regression(x, labels, ridge = 2)": (logistic.coef_[0], logistic.intercept_[0]),
        "ml.kmeans(blobs, 3, start = blobs[:3])": (means.cluster_centers_, means.labels_, means.inertia_),
        "ml.kmeans(apart, 5).inertia": cluster.KMeans(5, n_init=10, random_state=0).fit(apart).inertia_,
        "ml.pca(x, 2)": (pca.components_, pca.explained_variance_, pca.mean_, pca.transform(x)),
        "ml.nearest(x[9:], x[:9], 3)": neighbors.NearestNeighbors(n_neighbors=3).fit(x[9:]).kneighbors(x[:9])[::-1],
    }
    compare(desk, "ml", cases, 1e-4, x=x, y=y, labels=labels, blobs=blobs, apart=apart)


def test_nn(desk: Desk) -> None:
    x, w, q, labels = floats(2, 3, 8, 6), floats(4, 3, 3, 2), floats(2, 5, 8), np.array([7, 0, 3, 3, 1])
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    conv = np.array([[signal.correlate(image, one, "valid")[0] for one in w] for image in padded])
    scores = np.where(np.tri(5)[2:], q[:, 2:] @ q.mT / 8**0.5, -np.inf)
    turned = (q[..., :4] + 1j * q[..., 4:]) * np.exp(1j * np.outer(labels, 1e4 ** -(np.arange(4) / 4)))
    cases = {
        "nn.linear(q, q[0], q[1, :, 0])": q @ q[0].T + q[1, :, 0],
        "nn.conv2d(x, w, w[:, 0, 0, 0], 2, 1)": conv[:, :, ::2, ::2] + w[:, :1, :1, 0],
        "nn.conv1d(x[..., 0], w[..., 0])": [[signal.correlate(a, b, "valid")[0] for b in w[..., 0]] for a in x[..., 0]],
        "(nn.max_pool2d(x, 2), nn.avg_pool2d(x, 2))": tuple(
            f(x.reshape(2, 3, 4, 2, 3, 2), (3, 5)) for f in (np.max, np.mean)
        ),
        "nn.layer_norm(q, 2.0, 1.0, 0.0)": 2 * stats.zscore(q, -1) + 1,
        "nn.rms_norm(q)": q / np.sqrt((q * q).mean(-1, keepdims=True) + 1e-6),
        "nn.batch_norm(x, mean(x, [0, 2, 3]), [4.0, 4.0, 4.0])": (x - x.mean((0, 2, 3), keepdims=True)) / 2,
        "(nn.relu(q), nn.leaky_relu(q), nn.gelu(q))": (q.clip(0), np.maximum(q, q / 100), q * stats.norm.cdf(q)),
        "(nn.silu(q), nn.softplus(50 * q))": (q * special.expit(q), np.logaddexp(0, 50 * q)),
        "(nn.log_softmax(q), nn.one_hot(labels, 8))": (special.log_softmax(q, -1), np.eye(8)[labels]),
        "nn.cross_entropy(q[0], labels)": metrics.log_loss(labels, special.softmax(q[0], 1), labels=range(8)),
        "nn.rope(q, labels)": np.concatenate([turned.real, turned.imag], -1),
        "nn.attention(q[:, 2:], q, q, causal = true)": special.softmax(scores, -1) @ q,
    }
    compare(desk, "nn", cases, x=x, w=w, q=q, labels=labels)


def parts(z: Array) -> tuple[Array, Array]:
    return z.real, z.imag


@pytest.mark.vulkan
def test_fft(desk: Desk) -> None:
    x = floats(2, 1024)
    cases = {
        f"signal.fft((x[0, :{n}], x[1, :{n}]))": parts(np.fft.fft(x[0, :n] + 1j * x[1, :n]))
        for n in (1, 64, 74, 105, 1024)
    }
    cases |= {
        "signal.ifft(x[:, :48])": parts(np.fft.ifft(x[:, :48])),
        "signal.rfft(x[:, :9])": parts(np.fft.rfft(x[:, :9])),
    }
    cases |= {"signal.irfft((x[0, :9], x[1, :9]))": np.fft.irfft(x[0, :9] + 1j * x[1, :9])}
    compare(desk, "signal", cases, terms=1024**0.5, x=x)


def test_signal(desk: Desk) -> None:
    x, (b, a) = floats(2, 96), signal.butter(3, 0.3)
    spectra = (
        signal.stft(x, 1, "hamming", 16, 12, boundary=None, padded=False)[2].mT * signal.get_window("hamming", 16).sum()
    )
    cases = {
        **{f"signal.{name}(12)": signal.get_window(name, 12) for name in ("hann", "hamming", "blackman")},
        "(signal.hann(9, false), signal.frequencies(10, 8000))": (np.hanning(9), np.fft.rfftfreq(10, 1 / 8000)),
        "signal.stft(x, signal.hamming(16), 4)": parts(spectra),
        "signal.magnitude(signal.stft(x, signal.hamming(16), 4))": abs(spectra),
        "signal.istft(signal.stft(x, signal.hamming(16), 4), signal.hamming(16), 4)": x,
        **{f'signal.convolve(x[0], b, "{mode}")': np.convolve(x[0], b, mode) for mode in ("full", "same", "valid")},
        "(signal.lowpass(20, 0.3), signal.highpass(21, 0.3))": (
            signal.firwin(20, 0.3),
            signal.firwin(21, 0.3, pass_zero=False),
        ),
        "signal.lfilter(b, a, x)": signal.lfilter(b, a, x),
    }
    compare(desk, "signal", cases, x=x, a=a, b=b)


def test_image(desk: Desk) -> None:
    x, w = special.expit(floats(13, 18, 3)), floats(3, 4)
    gray, hsv = x @ [0.299, 0.587, 0.114], np.apply_along_axis(lambda rgb: np.array(colorsys.rgb_to_hsv(*rgb)), -1, x)
    picture = Image.fromarray(gray.astype(np.float32))
    cases = {
        "(image.gray(x), image.to_hsv(x), image.from_hsv(hsv))": (gray, hsv, x),
        "(image.blur(x, 1.5), image.blur(gray, 5))": (
            ndimage.gaussian_filter(x, (1.5, 1.5, 0)),
            ndimage.gaussian_filter(gray, 5),
        ),
        "(image.correlate(gray, w), image.median(gray))": (ndimage.correlate(gray, w), ndimage.median_filter(gray, 3)),
        "(image.sobel(gray, 0), image.edges(gray))": (
            ndimage.sobel(gray, 0),
            ndimage.generic_gradient_magnitude(gray, ndimage.sobel),
        ),
        **{
            f"image.resize(gray, {h}, {v})": picture.resize((v, h), Image.Resampling.BILINEAR)
            for h, v in [(5, 7), (30, 19)]
        },
    }
    compare(desk, "image", cases, x=x, w=w, gray=gray, hsv=hsv)


def test_random(desk: Desk) -> None:
    draws = "random.uniform(7, [200, 500]), random.normal(8, [100000], 1, 2), random.integers(7, [100000], -3, 4)"
    body = f"({draws}, random.permutation(1, 1000), random.uniform(8, [200, 500]), random.shuffle(1, arange(1000) * 2))"
    uniform, normal, integers, order, other, shuffled = found = desk.evaluate("random", body)
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-3
    assert stats.kstest(normal, stats.norm(1, 2).cdf).pvalue > 1e-3
    assert stats.chisquare(np.bincount(integers + 3)).pvalue > 1e-3
    assert stats.pearsonr(uniform.ravel(), other.ravel()).pvalue > 1e-3
    assert stats.pearsonr(uniform[:, 1:].ravel(), uniform[:, :-1].ravel()).pvalue > 1e-3
    assert stats.spearmanr(order, np.arange(1000)).pvalue > 1e-3
    same([np.sort(order), shuffled], np.arange(1000), 2 * order)
    desk.device = "ref"
    same(found, *desk.evaluate("random", body))


@pytest.mark.vulkan
def test_table(desk: Desk) -> None:
    rng = np.random.default_rng(1)
    rows = [
        [rng.choice(["Oslo", "Rome", "Lima", ""]), rng.integers(4), rng.choice([f"{n / 4}", ""], p=[0.9, 0.1])]
        for n in range(90)
    ]
    tables: dict[str, list[Any]] = {
        "sales": [["city", "shop", "amount"], *rows],
        "cities": [["city", "shop"], ["Rome", 1], ["Bern", 2], ["Oslo", 3], ["Rome", 4], ["", 5]],
    }
    database = duckdb.connect()
    for name, content in tables.items():
        with (desk.folder / f"{name}.csv").open("w") as file:
            csv.writer(file).writerows(content)
        database.sql(f"create table {name} as from '{desk.folder / name}.csv'")
    folds = ", ".join(f"{fold}: g.{fold}(sales.amount)" for fold in ("sum", "mean", "min", "max"))
    cases = {
        'table.filter(sales, (sales.city > "M") & (sales.amount > 5))': "from sales where city > 'M' and amount > 5",
        'table.sort_by(sales, ["city", "amount"], [true, false])': "from sales order by city desc, amount, rowid",
        'table.sort_by(sales, "amount", descending = true)': "from sales order by amount desc, rowid",
        f"{{...g.keys, count: g.count, {folds}}}": "select city, shop, count(*), sum(amount), avg(amount),"
        " min(amount), max(amount) from sales group by all order by city, shop",
        'table.join(sales, cities, "city")': "select s.*, c.shop from sales s join cities c using (city)"
        " order by s.rowid, c.rowid",
        "table.drop_nulls(sales)": "from sales where city is not null and amount is not null",
        "{city: table.unique(sales.city)}": "select distinct city from sales order by city",
        'table.append(cities, table.select(sales, ["city", "shop"]))': "from cities union all"
        " select city, shop from sales",
    }
    start = 'let (sales, cities) = (read_table("sales.csv"), read_table("cities.csv"))\n'
    start += 'let g = table.group_by(sales, ["city", "shop"])\n'
    desk.evaluate("table", start + "\n".join(f'write("{at}.parquet", {text})' for at, text in enumerate(cases)))
    for at, (text, query) in enumerate(cases.items()):
        own, other = (database.sql(sql).fetchall() for sql in (f"from '{desk.folder}/{at}.parquet'", query))
        assert own == other, text


@pytest.mark.vulkan
def test_codecs(desk: Desk) -> None:
    k, w, x = np.random.default_rng(1).integers(-5, 100, (2, 70)), floats(16, 512), floats(3, 512)
    cases = {
        "decode(codecs.bitpacked(7, -5), codecs.encode_bitpacked(k, 7, -5))[:, :70]": k,
        "cumsum(decode(codecs.delta(8), codecs.encode_delta(cumsum(k[0]), 8))[:70])": k[0].cumsum().cumsum(),
        "decode(codecs.dictionary(values), codecs.encode_dictionary(k[1] / 2, values))[:70]": k[1] / 2,
        "codecs.encode_bitpacked(k[0, :32] & 1, 1)": np.packbits(k[0, :32] & 1, bitorder="little").view(np.uint32),
        "codecs.encode_q8_0(w)": gguf.quantize(w.astype(np.float32), gguf.GGMLQuantizationType.Q8_0),
    }
    compare(desk, "codecs", cases, k=k, w=w, values=np.unique(k) / 2)
    refuses("does not fit the 3 bits", lambda: desk.evaluate("codecs", "codecs.encode_bitpacked(k, 3)", k=k))

    kind, writer = gguf.GGMLQuantizationType.Q4_K, "codecs.encode_q4_k(w)"
    blocks = desk.evaluate("codecs", writer, w=narrow(w))[0]
    decoded = gguf.dequantize(blocks.view(np.uint8), kind)
    assert abs(decoded - w).max() < 0.3
    cases = {"decode(codecs.q4_k(), blocks)": decoded, "x @ decode(codecs.q4_k(), blocks).T": x @ decoded.T}
    cases |= {"x @ decode(codecs.q4_k(), const(blocks)).T": x @ decoded.T}
    compare(desk, "codecs", cases, terms=512**0.5, blocks=blocks, x=x)
