"""Graphs through the Open Inference Protocol, against ONNX Runtime and NumPy."""

import json
import random
from contextlib import ExitStack, closing

import numpy as np
import onnx
import onnxruntime
import pytest
import tritonclient.http as triton
from command import EVERYTHING, ROOT, flowg, refusal
from server import serving
from triton_client import connect, infer, inputs, key, outputs, request
from tritonclient.utils import InferenceServerException

RNG = np.random.default_rng(3)
DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64".split()
ONNX_TYPES = {dtype: {"float32": "float", "float64": "double"}.get(dtype, dtype) for dtype in DTYPES}
ONNX = {
    "network": """(float[N, 2, 4, 4] x, float[3] bias) => (float[N, 3] y, int64[N] best)
        <float[3, 2, 1, 1] w = {1, -2, 0.5, 3, -1, 0.25}>
        { c = Conv(x, w)  r = Relu(c)  p = GlobalAveragePool(r)  f = Flatten(p)  s = Add(f, bias)
          y = Softmax(s)  best = ArgMax <axis = 1, keepdims = 0> (s) }""",
    "lookup": "(int64[N, L] ids) => (float[N, L] y) <float[3] table = {10, 20, 30}> { y = Gather(table, ids) }",
    "tile": "(float[N] x, int64[R] shape) => (float[] y) { y = Expand(x, shape) }",
    "types": "({}) => ({}) {{ {} }}".format(
        ", ".join(f"{name}[N] x_{dtype}" for dtype, name in ONNX_TYPES.items()),
        ", ".join(f"{name}[N] y_{dtype}" for dtype, name in ONNX_TYPES.items()),
        " ".join(f"y_{dtype} = Identity(x_{dtype})" for dtype in DTYPES),
    ),
}
# What a program makes of `x: f32[N, 4]`, the same in NumPy, and whether its rows are independent.
ROWS = [
    ("tanh(x @ ones([4, 2])) * 2.0", lambda x: np.tanh(x @ np.ones((4, 2))) * 2, True),
    ("x - mean(x, -1, keepdims = true)", lambda x: x - x.mean(-1, keepdims=True), True),
    ("transpose(cumsum(transpose(x), 0))", lambda x: x.cumsum(1), True),
    ("reshape(sort(reshape(x, [N * 2, 2]), -1), [N, 4])", lambda x: np.sort(x.reshape(-1, 2)).reshape(-1, 4), True),
    ("x - mean(x, 0)", lambda x: x - x.mean(0), False),
    ("x - min(x)", lambda x: x - x.min(), False),
    ("x / f32(N)", lambda x: x / len(x), False),
    ("x + reshape(f32(arange(N)), [N, 1])", lambda x: x + np.arange(len(x))[:, None], False),
    ("cumsum(x, 0)", lambda x: x.cumsum(0), False),
    ("sort(x, 0)", lambda x: np.sort(x, 0), False),
    ("flip(x, 0)", lambda x: x[::-1], False),
    ("x @ (transpose(x) @ x)", lambda x: x @ (x.T @ x), False),
    ("(x @ transpose(x)) @ x", lambda x: x @ x.T @ x, False),
    ("transpose(reshape(x, [4, N]))", lambda x: x.reshape(4, -1).T, False),
    ("where(all(x < 1.5), x, -x)", lambda x: np.where((x < 1.5).all(), x, -x), False),
    ("x + x[0]", lambda x: x + x[0], False),
]
LUX = {f"rows{n}": f"fn main(x: f32[N, 4]) {{ {code} }}" for n, (code, _, _) in enumerate(ROWS)} | {
    "checked": 'fn main(x: f32[N]) { assert(all(x >= 0.0), "a negative number")\n print(x)\n sqrt(x) }',
    "counter": "state total = 0.0\nfn main(x: f32[N]) { total += sum(x)\n x * 0.0 + total }",
    "scaled": 'let scale = read_array("scale.npy")\nfn main(x: f32[N, 2]) { x * scale }',
}


def write_onnx(path, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> graph {text}'), path)
    return path


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def reference(folder, model, **arrays):
    return onnxruntime.InferenceSession(folder / f"{model}.onnx").run(None, arrays)


def close(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert a.shape == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    np.save(folder / "scale.npy", np.float32([2, 3]))
    for name, text in ONNX.items():
        write_onnx(folder / f"{name}.onnx", text)
    for name, code in LUX.items():
        (folder / f"{name}.lux").write_text(code.replace("scale.npy", str(folder / "scale.npy")))
    flowg("compile", folder / "network.onnx", "--emit", "fg", "-o", folder / "stored.fg")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    models = [str(path) for path in folder.iterdir() if path.suffix != ".npy"]
    with serving(*models, str(ROOT / "fixtures/pytorch/small.pt2"), "--device", "cpu") as server:
        yield server


def at_once(server, model, requests):
    """Each request's outputs or error. All bodies lack their last byte until the end, so they arrive together."""
    with ExitStack() as stack:
        held = []
        for body, headers in map(request, requests):
            headers |= {"Content-Length": str(len(body))}
            connection = stack.enter_context(closing(server.send(f"/v2/models/{model}/infer", body[:-1], **headers)))
            held.append((connection, body[-1:]))
        for connection, last in held:
            connection.send(last)
        responses = [connection.getresponse() for connection, _ in held]
        return [outputs(one) if one.status == 200 else (one.status, json.load(one)["error"]) for one in responses]


def is_batched(server, model):
    return "dynamic_batching" in server.ask(f"/v2/models/{model}/config")[1]


def test_the_client_can_look_around(server):
    with connect(server) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert "binary_tensor_data" in client.get_server_metadata(key())["extensions"]
        assert client.is_model_ready("network", "1", key()) and not client.is_model_ready("network", "2", key())
        assert not client.is_model_ready("nothing", headers=key())
        assert {"name": "small", "version": "1", "state": "READY"} in client.get_model_repository_index(key())
        metadata = client.get_model_metadata("network", headers=key())
        assert metadata["inputs"][0] == {"name": "x", "datatype": "FP32", "shape": [-1, 2, 4, 4]}
        assert metadata["outputs"][1] == {"name": "best", "datatype": "INT64", "shape": [-1]}
        assert len(client.get_model_metadata("checked", headers=key())["outputs"]) == 1
        assert client.get_model_config("network", headers=key())["input"][1]["dims"] == [3]
        with pytest.raises(InferenceServerException, match=r"\[401\] the API key"):
            client.get_model_metadata("network")


@pytest.mark.parametrize("model", ["network", "stored"])
@pytest.mark.parametrize("binary", [True, False])
def test_a_network_gives_onnx_runtimes_outputs(server, folder, model, binary):
    arrays = {"bias": floats(3), "x": floats(11, 2, 4, 4)}
    wanted = [triton.InferRequestedOutput("best", binary), triton.InferRequestedOutput("y", not binary)]
    with connect(server) as client:
        result = client.infer(model, inputs(arrays, binary), outputs=wanted, request_id="7", headers=key())
    assert (result.get_response()["id"], result.get_response()["model_name"]) == ("7", model)
    close([result.as_numpy("y"), result.as_numpy("best")], reference(folder, "network", **arrays))


@pytest.mark.parametrize("binary", [True, False])
def test_every_datatype_comes_back_bit_for_bit(server, binary):
    def extremes(dtype):
        if dtype.kind == "f":
            return np.array([np.finfo(dtype).min, np.finfo(dtype).tiny, *RNG.normal(size=48)], dtype)
        return np.array(
            ([False, True] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max]) * 25, dtype
        )

    arrays = {f"x_{dtype}": extremes(np.dtype(dtype)) for dtype in DTYPES}
    wanted = [triton.InferRequestedOutput(f"y_{dtype}", binary) for dtype in DTYPES]
    with connect(server) as client:
        result = client.infer("types", inputs(arrays, binary), outputs=wanted, headers=key())
    for dtype in DTYPES:
        assert result.as_numpy(f"y_{dtype}").tobytes() == arrays[f"x_{dtype}"].tobytes(), dtype


def test_a_pytorch_program_gives_the_interpreters_outputs(server, tmp_path):
    ports = server.ask("/v2/models/small")[1]["inputs"]
    arrays = {port["name"]: floats(*(3 if size < 0 else size for size in port["shape"])) for port in ports}
    np.savez(tmp_path / "in.npz", **arrays)
    model = ROOT / "fixtures/pytorch/small.pt2"
    flowg("run", model, "--input", tmp_path / "in.npz", "--device", "ref", "--output-dir", tmp_path)
    close(infer(server, "small", **arrays), [np.load(path) for path in sorted(tmp_path.glob("output_*"))])


@pytest.mark.parametrize("number", range(len(ROWS)), ids=[code for code, _, _ in ROWS])
def test_only_independent_rows_are_batched(server, number):
    (_, expected, is_independent), requests = ROWS[number], [{"x": floats(1 + n % 3, 4)} for n in range(24)]
    assert is_batched(server, f"rows{number}") == is_independent
    for arrays, got in zip(requests, at_once(server, f"rows{number}", requests), strict=True):
        close(got, [expected(arrays["x"])])


def in_batches(path, slow, requests):
    """The answers to requests that gather while the interpreter works on a slow one, and how many runs they took."""
    with serving(path, "--device", "ref") as server:
        body, headers = request(slow)
        with closing(server.send(f"/v2/models/{path.stem}/infer", body, **headers)):
            server.await_requests(1)
            return at_once(server, path.stem, requests), server.metric("flowg_batches_total")


def test_a_batch_holds_only_requests_that_agree_in_all_but_their_rows(folder):
    biases, peer = [floats(3), floats(3)], onnxruntime.InferenceSession(folder / "network.onnx")
    requests = [{"x": floats(n % 5 * 10, 2, 4, 4), "bias": biases[n % 2]} for n in range(40)]
    answers, runs = in_batches(folder / "network.onnx", {"x": floats(50_000, 2, 4, 4), "bias": biases[0]}, requests)
    for arrays, got in zip(requests, answers, strict=True):
        close(got, peer.run(None, arrays) if len(arrays["x"]) else [np.empty((0, 3)), np.empty(0)])
    assert runs < len(requests)


def test_a_bad_row_fails_only_its_own_request(server, folder):
    assert is_batched(server, "lookup")
    requests = [{"ids": np.full((2, 1 + n % 2), n % 4)} for n in range(40)]
    answers, _ = in_batches(folder / "lookup.onnx", {"ids": np.zeros((1000, 1000), int)}, requests)
    for arrays, got in zip(requests, answers, strict=True):
        if (arrays["ids"] < 3).all():
            close(got, [10.0 + 10 * arrays["ids"]])
        else:
            assert got[0] == 400 and "outside an axis" in got[1]


def test_inputs_whose_values_shape_the_graph_each_get_their_own(server):
    for shape in [[2, 3], [4, 3], [2, 3], [5, 1, 3], [4, 3], [4, 3]]:
        x = floats(3)
        close(infer(server, "tile", x=x, shape=np.array(shape)), [np.broadcast_to(x, shape)])
    with pytest.raises(InferenceServerException, match=r"\[400\].*pass the limit"):
        infer(server, "tile", x=x, shape=np.array([10**4, 10**4, 3]))


def test_a_program_keeps_its_checks_its_state_and_its_files(server, folder):
    close(infer(server, "checked", x=np.float32([4, 9])), [[2, 3]])
    with pytest.raises(InferenceServerException, match=r"\[400\].*a negative number"):
        infer(server, "checked", x=np.float32([4, -9]))
    close(infer(server, "counter", x=np.float32([1, 2])) + infer(server, "counter", x=np.float32([4])), [[3, 3], [7]])
    for rows in (1, 2, 1):
        close(infer(server, "scaled", x=np.ones((rows, 2), np.float32)), [[[2, 3]] * rows])


def test_a_compiled_program_has_only_the_rights_that_it_is_given(folder, tmp_path):
    flowg("compile", folder / "scaled.lux", "--emit", "fg", "-o", tmp_path / "scaled.fg")
    assert "--allow-read" in refusal("serve", tmp_path / "scaled.fg", "--port", 0)
    with serving(tmp_path / "scaled.fg", "--allow-read", str(folder), "--device", "cpu") as server:
        close(infer(server, "scaled", x=np.ones((1, 2), np.float32)), [[[2, 3]]])
        with pytest.raises(InferenceServerException, match="there is no input"):
            infer(server, "scaled", x=np.ones((1, 2), np.float32), scale=np.float32([5, 5]))
    (tmp_path / "writer.lux").write_text(f'fn main(x: f32[2]) {{ write("{tmp_path}/x.npy", x) }}')
    assert "writes no files" in refusal("serve", tmp_path / "writer.lux", "--port", 0)


def test_a_gpu_serves_batches_of_any_size(folder):
    with serving(folder / "network.onnx", str(folder / "lookup.onnx"), "--device", "vulkan") as server:
        for rows in (1, 300, 7):
            arrays = {"x": floats(rows, 2, 4, 4), "bias": floats(3)}
            close(infer(server, "network", **arrays), reference(folder, "network", **arrays))
        with pytest.raises(InferenceServerException, match=r"\[400\].*outside an axis"):
            infer(server, "lookup", ids=np.array([[3]]))
        close(infer(server, "lookup", ids=np.array([[0, 1], [2, -1]])), [[[10, 20], [30, 30]]])


@pytest.mark.parametrize(
    ("own", "fields", "cause"),
    [
        ({"name": "z"}, {}, 'no input "z"'),
        ({"shape": [2, 2], "data": [1, 2, 3, 4]}, {}, 'input "x" must be f32[N, 4]'),
        ({"datatype": "INT32"}, {}, 'input "x" must be f32[N, 4]'),
        ({"datatype": "BYTES"}, {}, '"inputs[0].datatype" must be one of'),
        ({"shape": [-1, 4]}, {}, '"inputs[0].shape"'),
        ({"shape": [2**40, 0], "data": []}, {}, '"inputs[0].shape"'),
        ({"data": [1, 2, 3]}, {}, "fewer than 4"),
        ({"data": [[1], [2], [3], [4]]}, {}, '"inputs[0].data" does not suit the shape [1, 4]'),
        ({"data": [1, 2, 3, 1e39]}, {}, "1e39 is no FP32"),
        ({"datatype": "UINT8", "data": [1, 2, 3, 256]}, {}, "256 is no UINT8"),
        ({"data": None, "parameters": {"binary_data_size": 16}}, {}, "only 0 bytes are left"),
        ({"parameters": {"shared_memory_region": "a"}}, {}, "shared_memory_region"),
        ({"data": [3e38] * 4}, {}, "NaN or infinity"),
        ({}, {"outputs": [{"name": "z"}]}, 'no output "z"'),
        ({}, {"outputs": [{"name": "z", "parameters": {"classification": 2}}]}, "classification"),
        ({}, {"parameters": {"sequence_id": 5}}, '"parameters.sequence_id"'),
        ({}, {"inputs": []}, '"x"'),
    ],
)
def test_a_refusal_names_its_cause(server, own, fields, cause):
    x = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [[1, 2, 3, 4]]}
    status, answer = server.post("/v2/models/rows2/infer", **{"inputs": [x | own]} | fields)
    assert status == 400 and cause in answer["error"]


def mutant(rng, body):
    words = [
        b"-1",
        b"0",
        b"1e999",
        b"18446744073709551616",
        b"2147483647",
        b"null",
        b"[" * 300,
        b"[]",
        b"{}",
        b'"',
        b",",
    ]
    words += [b"BOOL", b"FP16", b"FP64", b"UINT64", b"\xff", b"\\ud800", b'"data":[],', b"true", b"1.5"]
    body = bytearray(body)
    for _ in range(rng.randint(1, 3)):
        digits = [at for at, byte in enumerate(body) if chr(byte).isdigit()]
        at = rng.choice(digits) if digits and rng.random() < 0.5 else rng.randrange(len(body) + 1)
        start = rng.randrange(len(body) + 1)
        pieces = [rng.choice(words), b"%d" % rng.randrange(10), rng.randbytes(1), body[start : start + 30], b""]
        body[at : at + rng.choice([0, 1, 1, 4])] = rng.choice(pieces)
    return bytes(body)


def test_no_mutant_of_a_body_is_the_servers_fault(server):
    rng, seeds = random.Random(4), {"network": {"x": floats(1, 2, 4, 4), "bias": floats(3)}}
    seeds |= {"lookup": {"ids": np.array([[0, 1]])}, "types": {f"x_{name}": np.ones(2, name) for name in DTYPES}}
    statuses = []
    for _ in range(30_000 if EVERYTHING else 1000):
        model = rng.choice(list(seeds))
        seed, headers = request(seeds[model], rng.random() < 0.5)
        body = mutant(rng, seed)
        for name, length in headers.items():
            headers[name] = str(rng.choice([length, int(length) + len(body) - len(seed), rng.randrange(-1, 999)]))
        with closing(server.send(f"/v2/models/{model}/infer", body, **headers)) as connection:
            response = connection.getresponse()
            assert outputs(response) if response.status == 200 else json.load(response)["error"]
            assert response.status in (200, 400), body
            statuses.append(response.status)
    assert 200 in statuses and 400 in statuses
