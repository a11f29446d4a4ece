"""A Lux program under `flowg run --ui`."""

import http.client
import json
import struct
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
from command import FLOWG

TYPES = {"u8": np.uint8, "i32": np.int32, "i64": np.int64, "f32": np.float32, "f64": np.float64}


class Window:
    def __init__(self, process):
        self.process, self.run = process, 0
        while "the window is at" not in (line := process.stderr.readline()):
            assert line and not line.startswith("error"), line + process.stderr.read()
        self.url = line.split()[-1]
        self.address = urlsplit(self.url)
        self.widgets = json.loads(self.ask("layout")[1])["window"]["widgets"]

    def ask(self, path, body=None, **headers):
        connection = http.client.HTTPConnection(self.address.netloc, timeout=60)
        path = path if path.startswith("/") else self.address.path + path
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        answer = response.status, response.read()
        connection.close()
        return answer

    def write(self, kind, label, form, *words):
        [slot] = [one["slot"] for one in self.widgets if (one["kind"], one["label"]) == (kind, label)]
        assert self.ask(f"slots/{slot}", struct.pack(f"<{form}", *words))[0] == 200

    def command(self, name):
        assert self.ask(f"commands/{name}", b"")[0] == 200

    def chain(self, until=lambda chain: True):
        deadline = time.monotonic() + 60
        while not until(chain := json.loads(self.ask("chain")[1])):
            assert time.monotonic() < deadline, chain
            time.sleep(0.01)
        return chain

    def frame(self, after=None):
        """The texts and then the arrays of each view in the next frame, by its label."""
        status, body = self.ask(f"frames/{self.run if after is None else after}")
        assert status == 200, body
        end = 4 + int.from_bytes(body[:4], "little")
        head, shown = json.loads(body[4:end]), {}
        for widget, content in zip(self.widgets, head["contents"], strict=True):
            parts = list(content["texts"])
            for array in content["arrays"]:
                end += -end % 8
                values = np.frombuffer(body, TYPES[array["dtype"]], int(np.prod(array["shape"])), end)
                parts.append(values.reshape(array["shape"]))
                end += values.nbytes
            shown |= {widget["label"]: parts} if parts else {}
        self.run = head["run"]
        return shown


@contextmanager
def opened(program, *flags, device="cpu"):
    command = [FLOWG, "run", str(program), "--ui", "--device", device, *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Window(process)
        finally:
            process.kill()
