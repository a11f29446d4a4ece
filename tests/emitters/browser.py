"""Headless Chromium and Node as consumers of the web folders. CHROMIUM names the browser, if it is not on PATH."""

import base64
import json
import os
import queue
import signal
import subprocess
import threading
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import edges
import numpy as np
from consumers import Consumer
from corpus import Case
from harness import Array, Flowg

FLAGS = """--headless --enable-unsafe-webgpu --disable-gpu-watchdog --disable-quic --no-first-run --disable-sync
--disable-background-networking --disable-component-update --no-proxy-server""".split()
TIMEOUT = 300


class Browser:
    """Serves a folder on localhost to one page, or to Node, which does the jobs of `jobs.js`."""

    def __init__(self, root: Path, in_node: bool = False) -> None:
        jobs: queue.Queue[dict[str, object]] = queue.Queue()
        answers: queue.Queue[dict[str, Any]] = queue.Queue()
        self.root, self.jobs, self.answers = root, jobs, answers

        class Handler(SimpleHTTPRequestHandler):
            def do_POST(self) -> None:
                if answer := json.loads(self.rfile.read(int(self.headers["Content-Length"]))):
                    answers.put(answer)
                job = json.dumps(jobs.get()).encode()
                self.send_response(200)
                self.end_headers()
                self.wfile.write(job)

            def log_message(self, *_: object) -> None:
                pass

        (root / "jobs.js").write_text(Path(__file__).with_name("jobs.js").read_text())
        (root / "index.html").write_text('<!doctype html><body><script type="module" src="jobs.js"></script>')
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(root)))
        self.server.socket.listen(128)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        command = [os.environ.get("CHROMIUM", "chromium"), *FLAGS, f"--user-data-dir={root}/profile"]
        command += ["--no-sandbox"] * (os.geteuid() == 0) + [f"http://127.0.0.1:{self.server.server_port}/"]
        if in_node:
            (root / "package.json").write_text('{"type": "module"}')
            command = ["node", str(root / "jobs.js"), command[-1], root.as_uri()]
        # The browser brings its own Vulkan driver and loader.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("VK_") and k != "LD_LIBRARY_PATH"}
        with (root / "browser.log").open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)

    def __call__(self, job: str, folder: Path, **request: object) -> Any:
        self.jobs.put({"job": job, "folder": f"/{folder.relative_to(self.root)}", **request})
        try:
            answer = self.answers.get(timeout=TIMEOUT)
        except queue.Empty:
            raise TimeoutError(
                f"no answer from the browser:\n{(self.root / 'browser.log').read_text()[-2000:]}"
            ) from None
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["value"]

    def close(self) -> None:
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.server.shutdown()


class Chromium(Consumer):
    offers, rounds = frozenset({"measure", "large"}), True
    kind, device, in_node = "wgsl", "webgpu", False

    def __init__(self, flowg: Flowg) -> None:
        super().__init__(flowg)
        self.browser = Browser(flowg.scratch, self.in_node)

    def results(self, case: Case) -> Iterator[list[Array]]:
        def sent(x: Array) -> object:
            return {"dtype": x.dtype.name, "shape": x.shape, "data": base64.b64encode(x.tobytes()).decode()}

        runs = [[sent(value) for value in run.inputs.values()] for run in case.runs]
        sizes = {name: size for name, size in case.runs[0].sizes.items() if name in ("S", "C")}
        # The bounds allow for operands in f16. `test_optional_features` has the kernels that round them to 8 bits.
        options = {"device": self.device, "sizes": sizes, "features": case.rounded_bounds is None}
        for outputs in self.browser("run", self.emit(case, self.kind), runs=runs, **options):
            yield [
                np.frombuffer(base64.b64decode(x["data"]), edges.TYPES[x["dtype"]]).reshape(x["shape"]) for x in outputs
            ]

    def close(self) -> None:
        self.browser.close()


class Node(Chromium):
    kind, device, in_node = "wasm", "wasm", True
