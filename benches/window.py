#!/usr/bin/env python3
"""Measure a Lux program's window in headless Chromium over loopback, and print a Markdown table.

The cost of an open window is measured beside the same program under `--ui` with no page, in alternating stretches.
"""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/language"))
browsing, opened = importlib.import_module("devtools").browsing, importlib.import_module("window").opened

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


def visit(page: Any, url: str) -> None:
    page.value("window.isOld = true")
    page.call("Page.navigate", url=url)
    page.wait("!window.isOld" + " && document.querySelector('main')?.dataset.run" * url.startswith("http"))


def delays(page: Any, window: Any) -> list[float]:
    """In milliseconds, beyond the run's own time."""
    visit(page, window.url)
    found = []
    for _ in range(40):
        time.sleep(0.05)
        found.append(page.value(MOVE) - 1000 * window.chain()["seconds"])
    return found


def runs_a_second(page: Any, window: Any, url: str) -> float:
    visit(page, url)
    first, start = window.chain()["runs"], time.perf_counter()
    time.sleep(2)
    return float((window.chain()["runs"] - first) / (time.perf_counter() - start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", default="1", help="for the cpu device; leave the browser some cores")
    parser.add_argument("--side", type=int, default=256, help="of the matrices whose runs are counted")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, browsing(Path(folder) / "profile") as page:
        page.call("Emulation.setDeviceMetricsOverride", width=1400, height=1000, deviceScaleFactor=1, mobile=False)

        def running(code: str) -> Any:
            (Path(folder) / "case.lux").write_text(code)
            return opened(Path(folder) / "case.lux", "--threads", arguments.threads, device=arguments.device)

        print("| | median | worst |\n|---|--:|--:|")
        with running(IMAGE.format(rate=0)) as window:
            found = delays(page, window)
        print(
            f"| From a slider to a 720p image, less the run, ms | {statistics.median(found):.0f} | {max(found):.0f} |"
        )
        with running(IMAGE.format(rate=60)) as window:
            visit(page, window.url)
            found = [page.value(COUNT) for _ in range(3)]
        print(f"| Frames of 720p in a second | {statistics.median(found):.0f} | {min(found):.0f} |")
        with running(WORK.format(side=arguments.side)) as window:
            pairs = [[runs_a_second(page, window, url) for url in (window.url, "about:blank")] for _ in range(5)]
        found = [100 * (1 - shown / alone) for shown, alone in pairs]
        print(f"| Runs lost to an open page, % | {statistics.median(found):.1f} | {max(found):.1f} |")


if __name__ == "__main__":
    main()
