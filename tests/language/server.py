"""A running `flowg serve`, with OpenAI's client and with plain HTTP."""

import http.client
import json
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import openai
from command import FLOWG
from prometheus_client.openmetrics.parser import text_string_to_metric_families as read_metrics

KEY = "sesame"


@dataclass
class Server:
    model: object
    port: int
    process: subprocess.Popen[str]
    log: list[str]
    """The lines that it has written since it began to listen."""
    reader: threading.Thread

    @cached_property
    def client(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=KEY, max_retries=0)

    def send(self, path: str, body: bytes | None, **headers: str) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        connection.request("GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {KEY}"} | headers)
        return connection

    def ask(self, path: str, body: bytes | None = None, **headers: str) -> tuple[int, Any]:
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def post(self, path: str, **fields: object) -> tuple[int, Any]:
        return self.ask(path, json.dumps(fields).encode())

    def complete(self, prompt: str, tokens: int = 24, **options: Any) -> openai.types.Completion:
        options = {"temperature": 0} | options
        answer = self.client.completions.create(model="any", prompt=prompt, max_tokens=tokens, **options)
        assert isinstance(answer, openai.types.Completion)
        return answer

    def text(self, prompt: str, tokens: int = 24, **options: Any) -> str:
        return self.complete(prompt, tokens, **options).choices[0].text

    def await_requests(self, count: int) -> None:
        deadline = time.monotonic() + 120
        while self.ask("/health")[1]["requests"] != count:
            assert time.monotonic() < deadline, f"the server never had {count} requests"
            time.sleep(0.02)

    def metric(self, name: str, **labels: object) -> float:
        """The sum of the samples that have these labels."""
        with closing(self.send("/metrics", None)) as connection:
            families = read_metrics(connection.getresponse().read().decode())
        wanted = {key: str(value) for key, value in labels.items()}.items()
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if wanted <= sample.labels.items())

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def serving(model: object, *flags: str, key: bool = True, may_end: bool = False) -> Iterator[Server]:
    command = [FLOWG, "serve", str(model), "--port", "0", *["--api-key", KEY] * key, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        lines: list[str] = []
        reader = threading.Thread(target=lines.extend, args=[process.stderr])
        try:
            log = ""
            while "listening on" not in log:
                line = process.stderr.readline()
                assert line, log
                log += line
            address = log.split()[-1]
            assert address.startswith("http://127.0.0.1:")
            reader.start()
            yield Server(model, int(address.rpartition(":")[2]), process, lines, reader)
            assert may_end or process.poll() is None, "".join(lines[-20:])
        finally:
            process.kill()
            if reader.is_alive():
                reader.join()
