"""`hf:` names against a stand-in for the Hub, and the cache against the Hub's own client."""

import hashlib
import json
import tempfile
import threading
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
from command import attempt, flowg

COMMIT = "c" * 40
MODEL = Path("fixtures/ir/v1.fg").read_bytes()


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
        (snapshot / "config.json").write_text('{"model_type": "bert"}')
        self.hub.files = ("config.json", "model.safetensors")
        self.assertIn('"bert" is not supported', self.refusal("hf:some/model"))
        self.assertEqual(len(self.hub.seen), 1)

    def test_refusals(self) -> None:
        self.assertIn("no such model", self.refusal("hf:some/other"))
        self.assertIn("the models are sub/model.fg", self.refusal("hf:some/model/absent.gguf"))
        for name in ["hf:model", "hf:some/model/../outside.fg"]:
            self.assertIn("expected hf:OWNER/REPO", self.refusal(name))
        self.hub.body = MODEL[::-1]
        self.assertIn("hash", self.refusal("hf:some/model"))
        self.assertEqual(list(Path(self.home).rglob("*.fg")), [])
