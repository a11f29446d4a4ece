#!/usr/bin/env python3
"""Measure a Lux program's window in headless Chromium over loopback, and print a Markdown table.

The cost of an open window is measured beside the same program under `--ui` with no page, in alternating stretches.
"""

import argparse
import importlib
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/language"))
browsing, opened = importlib.import_module("devtools").browsing, importlib.import_module("windowed").opened

IMAGE = """import ui
state time = 0
time += 1
ui.window("", rate = {rate})
ui.image("image", u8(iota([720, 1280, 3], 1) + time + ui.slider("level", 0, 255)))
"""
WORK = """import ui
state x = iota([{side}, {side}]) / {side} + eye({side})
for step in 0..8 {{ x = tanh(x @ x / {side} + 0.5) }}
ui.window("", rate = inf)
ui.line("row", x[0])
ui.heat_map("corner", x[:128, :128])
"""
# From the slider's event to the animation frame after the one that paints its image.
MOVE = """new Promise(done => {
  const [input, canvas] = ["input[type=range]", "canvas"].map(name => document.querySelector(name));
  const start = performance.now();
  const painted = () => requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
  canvas.addEventListener("frame", painted, { once: true });
  input.value = (input.valueAsNumber + 7) % 256;
  input.dispatchEvent(new Event("input"));
})"""
# Counts the animation frames that have a new image.
COUNT = """new Promise(done => {
  let [frames, last] = [0, ""];
  const start = performance.now();
  const tick = () => {
    const { run } = document.querySelector("main").dataset;
    [frames, last] = [frames + (run !== last), run];
    const passed = performance.now() - start;
    passed < 3000 ? requestAnimationFrame(tick) : done(1000 * frames / passed);
  };
  tick();
})"""


class Page(Protocol):
    def call(self, method: str, **params: object) -> object: ...
    def value(self, script: str) -> float: ...
    def wait(self, script: str) -> object: ...


class Window(Protocol):
    url: str
    process: subprocess.Popen[str]

    def chain(self) -> dict[str, Any]: ...


def running(path: Path, code: str, arguments: argparse.Namespace) -> AbstractContextManager[Window]:
    path.write_text(code)
    window: AbstractContextManager[Window] = opened(path, "--threads", arguments.threads, device=arguments.device)
    return window


def visit(page: Page, url: str) -> None:
    page.value("window.isOld = true")
    page.call("Page.navigate", url=url)
    page.wait("!window.isOld" + " && document.querySelector('main')?.dataset.run" * url.startswith("http"))


def delays(page: Page, window: Window) -> list[float]:
    """In milliseconds, beyond the run's own time."""
    visit(page, window.url)
    found = []
    for _ in range(40):
        time.sleep(0.05)
        found.append(page.value(MOVE) - 1000 * window.chain()["seconds"])
    return found


def costs(page: Page, window: Window, url: str) -> list[float]:
    """The seconds of a run: by the clock, and on the processor in all of flowg's threads."""

    def reading() -> list[float]:
        threads = Path(f"/proc/{window.process.pid}/task").glob("*/schedstat")
        busy = sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9
        return [window.chain()["runs"], time.perf_counter(), busy]

    visit(page, url)
    before = reading()
    time.sleep(2)
    runs, *times = (now - then for now, then in zip(reading(), before, strict=True))
    return [own / runs for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", default="1", help="for the cpu device; leave the browser some cores")
    parser.add_argument("--side", type=int, default=256, help="of the matrices whose runs are counted")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, browsing(Path(folder) / "profile") as page:
        page.call("Emulation.setDeviceMetricsOverride", width=1400, height=1000, deviceScaleFactor=1, mobile=False)
        path = Path(folder) / "case.lux"
        print("| | median | worst |\n|---|--:|--:|")
        with running(path, IMAGE.format(rate=0), arguments) as window:
            found = delays(page, window)
        print(
            f"| From a slider to a 720p image, less the run, ms | {statistics.median(found):.0f} | {max(found):.0f} |"
        )
        with running(path, IMAGE.format(rate=60), arguments) as window:
            visit(page, window.url)
            found = [page.value(COUNT) for _ in range(3)]
        print(f"| Frames of 720p in a second | {statistics.median(found):.0f} | {min(found):.0f} |")
        with running(path, WORK.format(side=arguments.side), arguments) as window:
            pairs = [[costs(page, window, url) for url in (window.url, "about:blank")] for _ in range(7)]
        for at, name in enumerate(["Time", "flowg's processor time"]):
            found = [100 * (shown[at] / alone[at] - 1) for shown, alone in pairs]
            print(f"| {name} that an open page adds to a run, % | {statistics.median(found):.1f} | {max(found):.1f} |")


if __name__ == "__main__":
    main()
