"""Files that change while in use, SIGTERM, and clients that stall."""

import json
import os
import resource
import signal
import socket
import subprocess
from contextlib import ExitStack, closing

import pytest
from command import FLOWG, flowg
from server import KEY, serving
from tiny import byte_level_bpe, write_checkpoint, write_gguf

CHANGES = {
    "cut": lambda file: file.truncate(4096),
    "overwritten": lambda file: file.write(bytes(os.fstat(file.fileno()).st_size)),
}
ENDLESS = {"prompt": "a", "temperature": 0, "ignore_eos": True, "stream": True}


def stored(folder, form):
    """A model, and its file of weights, which is large enough to be mapped."""
    if form == "safetensors":
        return write_checkpoint(folder, tokenizer=byte_level_bpe()), folder / "model.safetensors"
    model = write_gguf(folder / "model.gguf", layers=4)
    if form != "gguf":
        flowg("compile", model, "--emit", form, "-o", model := model.with_suffix(f".{form}"))
    return model, model / "weights.bin" if form == "spirv" else model


def change(path, how):
    with path.open("r+b") as file:
        CHANGES[how](file)


@pytest.mark.parametrize("how", CHANGES)
@pytest.mark.parametrize(("form", "device"), [("gguf", "cpu"), ("safetensors", "cpu"), ("fg", "ref")])
def test_the_processor_names_a_file_that_has_changed(tmp_path, form, device, how):
    model, weights = stored(tmp_path, form)
    with serving(model, "--device", device, "--slots", "1", "--ctx", "32", may_end=True) as server:
        server.text("a", 2)
        change(weights, how)
        status, body = server.post("/v1/completions", prompt="b")
        assert status == 500 and f"{weights.name}: the file changed" in body["error"]["message"]
        assert server.process.wait(60) == 1


@pytest.mark.parametrize(("form", "device"), [("gguf", "vulkan"), ("spirv", "vulkan"), ("gguf", "cpu")])
def test_answers_stay_right_where_the_weights_do(tmp_path, form, device):
    model, weights = stored(tmp_path, form)
    with serving(model, "--device", device, "--slots", "1", "--ctx", "32") as server:
        before = server.text("a", 6)
        if device == "cpu":
            (tmp_path / "new").touch()
            (tmp_path / "new").replace(weights)
        else:
            change(weights, "cut")
        assert server.text("a", 6) == before


@pytest.mark.parametrize("how", CHANGES)
def test_a_compilation_from_a_file_that_changes_fails(tmp_path, how):
    model = write_gguf(tmp_path / "model.gguf", layers=8)
    with subprocess.Popen(
        [FLOWG, "compile", model, "--emit", "text"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        assert child.stdout and child.stdout.read(1)
        change(model, how)
        _, said = child.communicate(timeout=60)
    assert child.returncode == 1 and b"model.gguf: the file changed" in said


def test_sigterm_lets_running_and_waiting_answers_end(tmp_path):
    body = json.dumps(ENDLESS | {"max_tokens": 1500}).encode()
    with (
        serving(write_gguf(tmp_path / "m.gguf"), "--device", "cpu", "--slots", "1", may_end=True) as server,
        ExitStack() as stack,
    ):
        stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        responses = [stack.enter_context(closing(server.send("/v1/completions", body))).getresponse() for _ in range(3)]
        server.process.send_signal(signal.SIGTERM)
        for response in responses:
            *_, last, done = response.read().decode().strip().split("\n\n")
            assert '"finish_reason":"length"' in last and done == "data: [DONE]"
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("handles", [64, 1024])
def test_idle_and_stalled_connections_keep_nobody_out(tmp_path, handles):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))
    head = f"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 99\r\n\r\n".encode()
    with serving(write_gguf(tmp_path / "m.gguf"), "--device", "cpu") as server, ExitStack() as stack:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (handles, handles))
        connections = []
        for number in range(700):
            connections.append(stack.enter_context(socket.create_connection(("127.0.0.1", server.port))))
            connections[-1].sendall([b"", head[:9], head + b"{"][number % 3])
        assert server.post("/v1/completions", prompt="a", max_tokens=2)[0] == 200
        # The newest is still open, so the answer did not wait for the server's patience to end.
        connections[-1].setblocking(False)
        with pytest.raises(BlockingIOError):
            connections[-1].recv(1)


def test_a_client_that_reads_nothing_gives_its_place_up(tmp_path):
    with serving(write_gguf(tmp_path / "m.gguf"), "--device", "cpu", "--slots", "1", "--queue", "0") as server:
        with closing(server.send("/v1/completions", json.dumps(ENDLESS | {"max_tokens": 4000}).encode())) as stalled:
            assert stalled.getresponse().status == 200
            server.await_requests(0)
            assert server.text("a", 1)
