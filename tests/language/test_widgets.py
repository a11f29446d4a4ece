"""Chromium drives each kind of widget: against `flowg run --ui`, and in a folder of `--emit wgsl`."""

import functools
import http.server
import json
import threading
from contextlib import contextmanager

import pytest
from command import ROOT, flowg
from devtools import FLAGS, browsing
from PIL import Image
from windowed import opened

WIDGETS = ROOT / "fixtures/lux/widgets.lux"


@contextmanager
def emitted(folder):
    flowg("compile", WIDGETS, "--emit", "wgsl", "-o", folder / "site")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with browsing(tmp_path_factory.mktemp("profile")) as page:
        yield page


def visit(page, url):
    page.call("Emulation.setDeviceMetricsOverride", width=1200, height=1400, deviceScaleFactor=1, mobile=False)
    page.value("window.isOld = true")
    page.call("Page.navigate", url=url)
    page.wait("!window.isOld && document.querySelector('main')?.dataset.run")
    return page


@pytest.fixture(scope="module", params=["served", "wasm", pytest.param("webgpu", marks=pytest.mark.slow)])
def page(request, browser, tmp_path_factory):
    if request.param == "served":
        with opened(WIDGETS) as window:
            yield visit(browser, window.url)
    elif request.param == "wasm":
        with emitted(tmp_path_factory.mktemp("wasm")) as url:
            yield visit(browser, url)
    else:
        flags = [*(flag for flag in FLAGS if flag != "--disable-gpu"), "--enable-unsafe-webgpu"]
        with emitted(folder := tmp_path_factory.mktemp("webgpu")) as url, browsing(folder / "profile", flags) as own:
            yield visit(own, f"{url}?device=webgpu")


def at(label, part=""):
    return f'[data-label="{label}"] {part}'


def of(selector):
    return f"document.querySelector({selector!r})"


def shows(page, label, text):
    page.wait(f"{of(at(label, 'pre'))}.textContent.includes({json.dumps(text)})")


def pixel(label, x, y):
    return f"`${{{of(at(label, 'canvas'))}.getContext('2d').getImageData({x}, {y}, 1, 1).data}}`"


def key(page, name, kinds=("keyDown", "keyUp")):
    code = {"End": 35, "Home": 36, "ArrowUp": 38, "ArrowDown": 40}.get(name, 65)
    for kind in kinds:
        page.call("Input.dispatchKeyEvent", type=kind, key=name, code=name, windowsVirtualKeyCode=code)


def press_in(page, selector, name):
    page.value(f"{of(selector)}.focus()")
    key(page, name)


def pick(page, label, path):
    found = page.call("Runtime.evaluate", expression=of(at(label, "input")))["result"]
    page.call("DOM.setFileInputFiles", files=[str(path)], objectId=found["objectId"])


def test_all_text_stays_text(page):
    assert page.value("document.title") == "<b>Title</b>" and page.texts("h1") == ["<b>Title</b>"]
    assert "<img src=x onerror=document.title=1>" in page.texts("pre")
    assert page.texts("option") == ["<u>a", "b", "c"] and page.texts("[role=tab]") == ["<b>Dials", "Plots"]
    assert page.texts("body :is(b, i, u, img)") == []


def test_inputs_reach_the_program_and_views_show_its_results(page):
    shows(page, "numbers", "1 1 2.50 true 1 0 [3, -4]")
    fields = "input:not([type=file], [type=checkbox]), select"
    firsts = page.value(f"[...document.querySelectorAll({fields!r})].map(field => field.value)")
    assert firsts == ["1", "1", "2.5", "b", "#ff0000", "é"] and page.value(f"{of(at('<i>on', 'input'))}.checked")
    press_in(page, at("gain", "input"), "End")
    press_in(page, at("count", "input"), "ArrowUp")
    page.enter(at("size", "input"), "0.125")
    page.click(at("<i>on", "input"))
    press_in(page, at("way", "select"), "ArrowDown")
    for _ in range(3):
        page.click(at("more"))
    shows(page, "numbers", "2 2 0.12 false 2 3 [6, -8]")
    assert page.value(f"[{of(at('dial', 'canvas'))}.ariaValueNow, {of(at('bar', 'progress'))}.value.toFixed(3)]") == [
        "20",
        "0.200",
    ]
    assert page.texts(at("rows", ":is(th, td, small)")) == ["name", "value", "<b>x", "2", "y", "4", "2 of 3 rows"]

    assert not page.value(f"{of(at('line'))}.checkVisibility()")
    page.click("[role=tab]:last-child")
    assert not page.value(f"{of(at('dial'))}.checkVisibility()")
    ranges = {"line": "1 to 3, y from -2 to 16", "points": "0 to 5, y from 2 to 4", "counts": "0 to 4, y from 0 to 4"}
    for label, ends in ranges.items():
        canvas = of(at(label, "canvas"))
        assert page.value(f"{canvas}.ariaLabel") == f"{label}: x from {ends}"
        # Each has a mark at its top: at the right, or for the histogram at the left.
        page.wait(f"{pixel(label, 70 if label == 'counts' else f'{canvas}.width - 17', 8)}.match(/^4.,12.,20.,/)")
    assert page.texts(at("heat", "small")) == ["dark 2 · light 6"]
    assert [page.value(pixel("heat", x, y)) for x, y in [(1, 0), (0, 1)]] == ["255,230,38,255", "128,128,128,255"]


def test_a_colour_a_text_and_files(page, tmp_path):
    assert page.value(pixel("flag", 0, 0)) == "255,0,0,255"
    # The dialog for colours is the system's, which DevTools cannot reach.
    page.value(f"Object.assign({of(at('tint', 'input'))}, {{value: '#1280fe'}}).dispatchEvent(new Event('input'))")
    page.wait(f"{pixel('flag', 3, 1)} == '18,128,254,255'")
    page.enter(at("word", "input"), "a€b")
    (tmp_path / "data").write_bytes(bytes(range(256)) * 19 + b"\xff")
    pick(page, "data", tmp_path / "data")
    shows(page, "bytes", f"{list('a€b'.encode())} 4865 {19 * sum(range(256)) + 255}")
    (tmp_path / "large").write_bytes(bytes(5001))
    pick(page, "data", tmp_path / "large")
    page.wait(f"{of(at('data', '.fault'))}.textContent.includes('takes up to 5000')")
    Image.new("RGB", (8, 4), (10, 200, 30)).save(tmp_path / "photo.png")
    pick(page, "photo", tmp_path / "photo.png")
    page.wait(f"{pixel('flag', 5, 1)} == '10,200,30,255'")


def test_the_pointer_and_keys(page):
    box = page.value(f"{of(at('flag', 'canvas'))}.getBoundingClientRect().toJSON()")

    def mouse(kind, x, y, **more):
        x, y = box["x"] + x * box["width"], box["y"] + y * box["height"]
        page.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, **more)

    mouse("mousePressed", 0.2, 0.7, button="left", buttons=1, clickCount=1)
    shows(page, "pointer", "0.2 0.7 true true 1 0")
    mouse("mouseMoved", 0.9, 0.1, button="left", buttons=1)
    mouse("mouseReleased", 0.9, 0.1, button="left", buttons=0)
    for _ in range(3):
        mouse("mouseWheel", 0.9, 0.1, deltaX=0, deltaY=-100)
    shows(page, "pointer", "0.9 0.1 true false 1 3")
    mouse("mouseMoved", 0.5, 1.5)
    shows(page, "pointer", "false false 1 3")
    for name in ["a", "a", "b"]:
        key(page, name)
    key(page, "ArrowUp", ["keyDown"])
    shows(page, "keys", "[false, true] [2, 1]")
    key(page, "ArrowUp", ["keyUp"])
    shows(page, "keys", "[false, false] [2, 1]")


def test_the_panel_shows_the_chain_and_pauses_steps_and_wakes(page):
    press_in(page, at("gain", "input"), "End")
    page.wait(f"{of('#chain tr:last-child')}.cells[3].textContent == '10'")
    name, _, runs, _, most, _, _, status, energy = page.texts("#chain tr:last-child td")
    assert (name, most, status) == ("ramp", "8", "sound") and int(runs) > 1
    assert energy.endswith("J") or "Web" in page.texts("#status")[0]
    page.click("#pause")
    page.value(f"{of('#chain input')}.click()")
    run = int(
        page.value("new Promise(done => setTimeout(() => done(document.querySelector('main').dataset.run), 300))")
    )
    shows(page, "numbers", "[6, -8]")
    page.click("#step")
    shows(page, "numbers", "[12, -16]")
    assert int(page.value(f"{of('main')}.dataset.run")) == run + 1
    page.click("#pause")

    page.enter(at("size", "input"), "13")
    page.wait(f"{of('#notice')}.textContent.includes('<s>size is')")
    page.enter(at("size", "input"), "14")
    shows(page, "numbers", "14.00")
    page.wait(f"!{of('#notice')}.textContent")
    page.click("#end")
    page.wait(f"{of('#ended')}?.textContent == 'The program has ended.'")


def test_a_page_that_opens_later_shows_the_present_values(browser):
    with opened(WIDGETS, "--control", "gain=0.3") as window:
        window.write("entry", "word", "ii8s", 1, 2, b"ok")
        visit(browser, window.url)
        assert [browser.value(f"{of(at(label, 'input'))}.value") for label in ("gain", "word")] == ["0.3", "ok"]


def test_a_program_in_f64_gets_and_draws_all_digits(browser, tmp_path):
    code = 'import ui\nlet x = f64(1) * ui.number("x", 0.5)\nui.text("a", x)\nui.gauge("b", i64(x) + 2 ** 40)'
    (tmp_path / "case.lux").write_text(code)
    with opened(tmp_path / "case.lux") as window:
        visit(browser, window.url).enter(at("x", "input"), "3.000000000123")
        shows(browser, "a", "3.000000000123")
        assert browser.value(f"{of(at('b', 'canvas'))}.ariaValueNow") == str(2**40 + 3)
