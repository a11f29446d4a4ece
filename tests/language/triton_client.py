"""Triton's client, for a server of `server.py`."""

from contextlib import closing

import tritonclient.http as triton
from server import KEY
from tritonclient.utils import np_to_triton_dtype


def key():
    """New headers for each call, since the client adds to them."""
    return {"Authorization": f"Bearer {KEY}"}


def connect(server):
    return closing(triton.InferenceServerClient(f"127.0.0.1:{server.port}", network_timeout=300))


def inputs(arrays, binary=True):
    made = [triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)) for name, x in arrays.items()]
    return [one.set_data_from_numpy(x, binary) for one, x in zip(made, arrays.values(), strict=True)]


def infer(server, model, **arrays):
    with connect(server) as client:
        result = client.infer(model, inputs(arrays), headers=key())
    return [result.as_numpy(output["name"]) for output in result.get_response()["outputs"]]


def request(arrays, binary=True):
    """A body and its headers."""
    body, length = triton.InferenceServerClient.generate_request_body(inputs(arrays, binary))
    return body, {"Inference-Header-Content-Length": str(length)} if length else {}


def outputs(response):
    """Those in a response of `http.client`."""
    length = response.getheader("Inference-Header-Content-Length")
    result = triton.InferResult.from_response_body(response.read(), header_length=length)
    return [result.as_numpy(output["name"]) for output in result.get_response()["outputs"]]
