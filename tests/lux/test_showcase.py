"""Run examples/lux, and compare what they give with outside implementations."""

import http.server
import os
import pty
import re
import select
import signal
import subprocess
import threading
from functools import partial

import numpy as np
import pytest
from desk import EXAMPLES, FLOWG, Desk, same
from PIL import Image
from scipy import optimize
from sklearn import datasets

FOLDER = EXAMPLES / "lux"


@pytest.mark.vulkan
def test_regression(desk: Desk) -> None:
    rows = np.genfromtxt(FOLDER / "houses.csv", delimiter=",", skip_header=1)[:, 1:]
    rows = rows[~np.isnan(rows).any(1)]
    bias = np.linalg.lstsq(np.c_[rows[:, :-1], np.ones(len(rows))], rows[:, -1])[0][-1]
    text = (FOLDER / "houses.csv").read_text()
    (desk.folder / "saved.csv").write_text("Houses\n\n" + text.replace(",", ";"), "utf-16", newline="\r\n")
    with http.server.HTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=FOLDER)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for data in (FOLDER / "houses.csv", "saved.csv", f"http://127.0.0.1:{server.server_port}/houses.csv"):
            desk.run(FOLDER / "regression.lux", data=data)
            assert "23 of 24 rows" in desk.out
            assert f"bias = {bias:.2f}" in desk.out
        server.shutdown()


def test_kmeans(desk: Desk) -> None:
    desk.run(FOLDER / "kmeans.lux", count=20000)
    rows = [line.split() for line in desk.out.splitlines() if line.strip()[:1] in set("-0123456789")]
    assert sorted((round(float(x)), round(float(y))) for x, y, _ in rows) == [(-6, 0), (0, -6), (0, 6), (6, 0)]


def test_picture(desk: Desk) -> None:
    halves = np.zeros((40, 80, 3), np.uint8)
    halves[:, :40], halves[:, 40:] = (250, 10, 5), (255, 250, 255)
    Image.fromarray(halves).save(desk.folder / "in.png")
    desk.run(FOLDER / "picture.lux", "--set=from=in.png", to="out.png", width=40)
    same([np.asarray(Image.open(desk.folder / "out.png"))[10, [2, 20, 37]]], [(255, 0, 0), (0, 0, 0), (255, 255, 255)])


@pytest.mark.vulkan
def test_video(desk: Desk) -> None:
    header, levels = b"YUV4MPEG2 W4 H2 F25:1 Ip C444\n", [200, 0, 0, 120]
    frames = [b"FRAME\n" + bytes([16 + level] * 8 + [128] * 16) for level in levels]
    (desk.folder / "in.y4m").write_bytes(header + b"".join(frames))
    desk.run(FOLDER / "video.lux", "--set=from=in.y4m", to="out.y4m", fade=0.5)
    written = (desk.folder / "out.y4m").read_bytes().split(b"FRAME\n")[1:]
    assert [frame[0] - 16 for frame in written] == [200, 100, 50, 120]


@pytest.mark.vulkan
def test_prompt(desk: Desk) -> None:
    """On a terminal: completion, Ctrl-C in an endless loop, and history."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "XDG_STATE_HOME": str(desk.folder)}
    command = [FLOWG, "repl", "--device", desk.device]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as child:

        def answers(keys: bytes, wanted: bytes, patience: float = 60) -> bool:
            seen = b""
            os.write(ours, keys)
            while not re.search(wanted + rb".*lux> ", seen, re.DOTALL) and select.select([ours], [], [], patience)[0]:
                seen += os.read(ours, 4096)
            return bool(re.search(wanted + rb".*lux> ", seen, re.DOTALL))

        try:
            assert answers(b"", b"help")
            assert answers(b"var counter = sum(arange(100)); counter\r", b"4950")
            assert not answers(b"while counter > 0 { counter |= 1 }\r", b"interrupted", 1)
            child.send_signal(signal.SIGINT)
            assert answers(b"", b"interrupted")
            assert answers(b"count\t + 1\r", b"4951")
            assert answers(b"\x1b[A + 1\r", b"4952")
        finally:
            child.kill()


def test_fit(desk: Desk) -> None:
    t, y = np.loadtxt(FOLDER / "cooling.csv", delimiter=",", skiprows=1).T
    best = optimize.curve_fit(lambda t, room, excess, rate: room + excess * np.exp(-rate * t), t, y, [20, 70, 0.1])[0]
    same(desk.run(FOLDER / "fit.lux", data=FOLDER / "cooling.csv"), *best)


def test_digits(desk: Desk) -> None:
    digits = datasets.load_digits()
    assert (
        desk.run(FOLDER / "digits.lux", data=desk.save("digits.npz", images=digits.images, target=digits.target))[0]
        >= 0.97
    )


@pytest.mark.vulkan
def test_lora(desk: Desk) -> None:
    losses, *adapters = desk.run(FOLDER / "lora.lux", steps=20)
    assert losses[-1] < losses[0] / 2
    assert all(abs(part).max() > 0.05 for part in adapters)


@pytest.mark.vulkan
def test_throw(desk: Desk) -> None:
    def landing(velocity, drag):
        place, speed, wind = np.zeros(2), velocity.astype(float), np.array([-3.0, 0])
        for _ in range(200):
            speed += 0.01 * ([0, -9.81] - drag * np.linalg.norm(speed - wind) * (speed - wind))
            place += 0.01 * speed
        return place

    velocity, drift = desk.run(FOLDER / "throw.lux")
    same([landing(velocity, 0.02)], [20, 3], within=1e-3)
    same([drift], (landing(velocity, 0.020001) - landing(velocity, 0.019999)) / 2e-6, within=1e-4)
