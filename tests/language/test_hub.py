"""`hf:` names against a stand-in for the Hub, and the cache against the Hub's own client."""

import hashlib
import json
import os
import tempfile
import threading
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest
from command import ROOT, attempt, flowg, logits, refusal
from tiny import write_checkpoint, write_gguf

COMMIT = "c" * 40
MODEL = (ROOT / "fixtures/ir/v1.fg").read_bytes()


class Hub(ThreadingHTTPServer):
    """Its first answer with the file's bytes breaks off in the middle."""

    files: tuple[str, ...] = ("sub/model.fg", "README.md", "../outside.fg")
    body = MODEL
    seen: list[tuple[str, str | None, str | None]]


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def answer(self, status: int, body: bytes, **headers: str) -> None:
        self.send_response(status)
        for name, value in ({"Content_Length": str(len(body))} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self) -> None:
        digest = hashlib.sha256(MODEL).hexdigest()
        self.answer(302, b"", Location=self.elsewhere(), X_Linked_Etag=f'"{digest}"', X_Linked_Size=str(len(MODEL)))

    def elsewhere(self) -> str:
        return f"http://localhost:{self.server.server_port}/store"

    def do_GET(self) -> None:
        hub, wanted = self.server, self.headers["Range"]
        hub.seen.append((self.path, self.headers["Authorization"], wanted))
        if self.path == "/api/models/some/model/revision/main":
            self.answer(200, json.dumps({"sha": COMMIT, "siblings": [{"rfilename": f} for f in hub.files]}).encode())
        elif self.path == f"/some/model/resolve/{COMMIT}/sub/model.fg":
            self.answer(302, b"", Location=self.elsewhere())
        elif self.path == "/store" and wanted:
            self.answer(206, hub.body[int(wanted.removeprefix("bytes=").rstrip("-")) :])
        elif self.path == "/store":
            self.answer(200, hub.body[:1000], Content_Length=str(len(hub.body)))
        else:
            self.answer(404, b"")

    def log_message(self, *_: object) -> None:
        pass


class Downloads(unittest.TestCase):
    def setUp(self) -> None:
        self.hub = self.enterContext(Hub(("127.0.0.1", 0), Handler))
        self.hub.seen = []
        threading.Thread(target=self.hub.serve_forever).start()
        self.addCleanup(self.hub.shutdown)
        self.home = self.enterContext(tempfile.TemporaryDirectory())
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.hub.server_port}",
            "HF_HOME": self.home,
            "HF_HUB_CACHE": "",
            "HF_HUB_OFFLINE": "",
            "HF_TOKEN": "made-up",
            "XDG_CACHE_HOME": self.home,
        }

    def refusal(self, name: str, **environment: str) -> str:
        done = attempt("inspect", name, **self.environment | environment)
        self.assertEqual(done.returncode, 1)
        return done.stderr.decode()

    def test_a_broken_download_resumes_and_is_kept(self) -> None:
        self.assertIn("HF_HUB_OFFLINE", self.refusal("hf:some/model", HF_HUB_OFFLINE="1"))
        description = flowg("inspect", "hf:some/model", **self.environment)
        stored = [(token, wanted) for path, token, wanted in self.hub.seen if path == "/store"]
        self.assertEqual(stored, [(None, None), (None, "bytes=1000-")])
        self.assertEqual(self.hub.seen[0][1], "Bearer made-up")

        self.hub.seen.clear()
        offline = self.environment | {"HF_HUB_OFFLINE": "1"}
        self.assertEqual(flowg("inspect", "hf:some/model/sub/model.fg", **offline), description)
        self.assertEqual(flowg("inspect", "hf:some/model", **offline), description)
        self.assertEqual(self.hub.seen, [])
        path = huggingface_hub.try_to_load_from_cache("some/model", "sub/model.fg", cache_dir=f"{self.home}/hub")
        self.assertEqual(Path(str(path)).read_bytes(), MODEL)

    def test_a_damaged_file_is_named_offline_and_else_fetched_again(self) -> None:
        description = flowg("inspect", "hf:some/model", **self.environment)
        [blob] = Path(self.home, "hub/models--some--model/blobs").iterdir()
        for damaged in [MODEL[:100], MODEL[::-1]]:
            blob.write_bytes(damaged)
            self.assertIn("sub/model.fg in the cache is damaged", self.refusal("hf:some/model", HF_HUB_OFFLINE="1"))
            self.assertEqual(flowg("inspect", "hf:some/model", **self.environment), description)
            self.assertEqual(blob.read_bytes(), MODEL)

    def test_a_checkpoint_is_refused_before_its_weights_come(self) -> None:
        snapshot = Path(self.home, "hub/models--some--model/snapshots", COMMIT)
        snapshot.mkdir(parents=True)
        (snapshot / "config.json").write_text('{"model_type": "bart"}')
        self.hub.files = ("config.json", "model.safetensors")
        self.assertIn('"bart" is not supported', self.refusal("hf:some/model"))
        self.assertEqual(len(self.hub.seen), 1)

    def test_refusals(self) -> None:
        self.assertIn("no such model", self.refusal("hf:some/other"))
        self.assertIn("the models are sub/model.fg", self.refusal("hf:some/model/absent.gguf"))
        for name in ["hf:model", "hf:some/model/../outside.fg", "hf:some/model:", "hf:some/model:Q8_0/m.gguf"]:
            self.assertIn("expected hf:OWNER/REPO", self.refusal(name))
        self.hub.body = MODEL[::-1]
        self.assertIn("hash", self.refusal("hf:some/model"))
        self.assertEqual(list(Path(self.home).rglob("*.fg")), [])

    def test_no_message_holds_a_secret(self) -> None:
        place = f"127.0.0.1:{self.hub.server_port}"
        endpoints = [
            f"http://me:hush@{place}",
            f"http://me:hu sh@{place}",
            f"ftp://me:hush@{place}",
            f"me:hush@{place}",
        ]
        for environment in [*({"HF_ENDPOINT": url} for url in endpoints), {"HF_TOKEN": "hu\nsh"}, {"HF_TOKEN": "hush"}]:
            self.assertNotRegex(self.refusal("hf:some/other", **environment), r"hu\W*n?sh")
        self.assertNotIn("hush", self.refusal(f"hf:http://me:hush@{place}/some/model"))
        self.assertNotIn("hush", self.refusal("hf:some/other?token=hush"))


def shared_cache(root, folder):
    """The files of `folder` in a cache as `huggingface_hub` lays it out, with large ones in the shared store."""
    repository = root / "models--some--model"
    for source in folder.iterdir():
        data, is_small = source.read_bytes(), source.suffix == ".json"
        digest = hashlib.sha1(b"blob %d\0" % len(data) + data) if is_small else hashlib.sha256(data)
        blob, link = repository / "blobs" / digest.hexdigest(), repository / "snapshots" / COMMIT / source.name
        other = hashlib.sha3_256(data).hexdigest()
        stored = blob if is_small else root / "blobs" / other[:2] / other
        for path in (blob, link, stored, repository / "refs/main"):
            path.parent.mkdir(parents=True, exist_ok=True)
        stored.write_bytes(data)
        for path, target in [(link, blob), (blob, stored)][: 1 if is_small else 2]:
            path.symlink_to(os.path.relpath(target, path.parent))
    (repository / "refs/main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


@pytest.fixture
def cache(tmp_path, monkeypatch):
    for name, value in {"HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 1, "XDG_CACHE_HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    return tmp_path / "hub"


def test_shared_blobs_are_read_and_checked(tmp_path, cache):
    snapshot = shared_cache(cache, folder := write_checkpoint(tmp_path / "model"))
    assert np.array_equal(*(logits(model, [1, 2], "--device", "cpu") for model in ("hf:some/model", folder)))
    (snapshot / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-4] + bytes(4))
    assert "model.safetensors in the cache is damaged" in refusal("inspect", "hf:some/model")


def test_an_encoding_names_a_file_and_the_cache_is_listed(tmp_path, cache):
    assert flowg("list") == ""
    folder = write_checkpoint(tmp_path / "model")
    sizes = {"hf:some/model": sum(path.stat().st_size for path in folder.iterdir())}
    for layers, name in enumerate(["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "mmproj-F16.gguf"], 1):
        sizes[f"hf:some/model/{name}"] = write_gguf(folder / name, layers=layers).stat().st_size
    shared_cache(cache, folder)
    assert flowg("inspect", "hf:some/model:q4_k_s") == flowg("inspect", "hf:some/model/m-Q4_K_S.gguf")
    assert flowg("inspect", "hf:some/model@main:mmproj") == flowg("inspect", "hf:some/model/mmproj-F16.gguf")
    assert "the models are m-Q4_K_M.gguf, m-Q4_K_S.gguf" in refusal("inspect", "hf:some/model:Q4_K")
    assert {model["name"]: model["bytes"] for model in json.loads(flowg("list", "--json"))} == sizes
    assert [line.split()[0] for line in flowg("list").splitlines()] == list(sizes)


def test_external_data_may_lie_among_the_shared_blobs_and_nowhere_else(tmp_path, cache):
    weights, folder = np.arange(600, dtype=np.float32), tmp_path / "model"
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 17]> g () => (float[600] y) { y = Neg(w) }')
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    folder.mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.onnx_data")
    data = shared_cache(cache, folder) / "m.onnx_data"
    flowg("run", "hf:some/model", "--device", "cpu", "--output-dir", tmp_path / "out")
    assert np.array_equal(np.load(tmp_path / "out/output_0.npy"), -weights)
    data.unlink()
    data.symlink_to(folder / "m.onnx_data")
    assert "a link out of the model's folder" in refusal("inspect", "hf:some/model")
