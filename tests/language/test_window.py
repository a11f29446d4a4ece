"""`flowg run --ui` as its page uses it, and the programs in examples/windows."""

import json
import random
import socket

import numpy as np
import pytest
from command import ROOT, flowg, refusal
from windowed import opened

WIDGETS = ROOT / "fixtures/lux/widgets.lux"
EXAMPLES = ROOT / "examples/windows"


@pytest.fixture
def program(tmp_path):
    def write(code):
        (tmp_path / "case.lux").write_text(f"import ui\n{code}")
        return tmp_path / "case.lux"

    return write


def test_without_a_window_the_defaults_count_and_the_terminal_shows_all():
    printed = flowg("run", WIDGETS, "--device", "cpu", "--control", "count=4")
    for line in [
        "numbers: 1 4 2.50 true 1 0 [3, -4]",
        "bytes: [195, 169] 0 0",
        "dial: 10",
        "bar: 40%",
        "heat: from 1",
    ]:
        assert line in printed
    assert "▀" in printed and "<b>x" in printed
    assert "count is 10, which is above 9" in refusal("run", WIDGETS, "--device", "cpu", "--control", "count=10")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ('ui.slider("a", 0, 1)\nui.checkbox("a")', "already a control `a`"),
        ('ui.slider("a", 0, 1, 2)', "the default of a lies outside 0 to 1"),
        ('ui.pointer("a")', 'needs one `ui.image` or `ui.heat_map` with the label "a"'),
        ('if ui.button("a") { ui.text("b", 1) }', "`ui.text` cannot stand in a branch"),
        ('ui.tabs(|| ui.button("a"))', "holds only `ui.tab`"),
        ('ui.file("a", 1 << 30)', "up to 128 MiB"),
        ('ui.image("a", zeros([4, 4, 2]))', "1, 3 or 4 channels"),
    ],
)
def test_a_mistake_is_named(program, code, cause):
    assert cause in refusal("run", program(code), "--device", "cpu")


def test_only_its_own_page_gets_in_and_odd_requests_are_refused(program):
    with opened(program('ui.window("", 0)\nui.text("a", ui.slider("b", 0, 9))')) as window:
        own, token = window.address.netloc, window.address.path.strip("/")
        assert window.address.hostname == "127.0.0.1" and len(token) == 32
        for path in ["", "layout", "chain", "frames/0", "window.js"]:
            assert window.ask(path, Origin=f"http://{own}")[0] == 200
            assert window.ask(f"/{token[::-1]}/{path}")[0] == window.ask(f"/{path}")[0] == 403
        for headers in [{"Origin": "http://a.example"}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}]:
            assert window.ask("commands/end", b"", **headers)[0] == 403
        assert window.ask("layout", Host="a.example", Origin="http://a.example")[0] == 403
        rng = random.Random(1)
        for _ in range(60):
            path = f"{rng.choice(['slots', 'commands', 'frames'])}/{rng.choice(['0', '1', '-1', '9' * 30, '%ff', ''])}"
            assert 400 <= window.ask(path, rng.randbytes(rng.choice([0, 1, 7, 9, 12])))[0] < 500
        assert window.frame()["a"] == [["0"]] and window.chain(lambda chain: chain["runs"])["runs"] == 1
        window.command("end")
        assert window.process.wait(30) == 0


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_each_click_gets_a_run_and_each_run_is_one_submit(program, device, tmp_path):
    code = """
        state clicks = 0
        ui.window("", 0)
        clicks += i32(ui.button("b"))
        ui.text("a", (clicks, ui.slider("s", 0.0, 1.0), sum(ui.file("f", 400))))
        print("run")
    """
    with opened(program(code), "--runs", 5, "--receipt", tmp_path / "receipt.json", device=device) as window:
        window.frame()
        window.command("pause")
        window.write("file", "f", "ii400s", 1, 3, bytes([200, 100, 1, 77]))
        for share in (0.25, 0.5, 0.75):
            window.write("slider", "s", "if", 1, share)
            window.write("button", "b", "ii", 1, 1)
        assert window.chain()["runs"] == 1
        window.command("resume")
        assert window.frame(after=3)["a"] == [["(3, 0.75, 301)"]]
        window.command("step")
        assert window.process.wait(30) == 0 and window.process.stdout.read() == "run\n" * 5
    assert json.loads((tmp_path / "receipt.json").read_text())["submits"] == 5


def test_a_page_that_reads_nothing_does_not_stall_the_runs(program):
    code = 'state t = 0\nt += 1\nui.window("", inf)\nui.image("a", fill(u8(t), [1000, 1000]))'
    with opened(program(code)) as window, socket.create_connection(("127.0.0.1", window.address.port)) as stuck:
        stuck.sendall(f"GET {window.address.path}frames/0 HTTP/1.1\r\nHost: localhost\r\n\r\n".encode() * 100)
        assert stuck.recv(12) == b"HTTP/1.1 200"
        later = window.chain()["runs"] + 50
        assert (window.frame(after=later)["a"][0] == window.run % 256).all()


def test_a_histogram_counts_as_numpy_does(program, tmp_path):
    values = np.random.default_rng(1).normal(size=999)
    np.save(tmp_path / "x.npy", values)
    with opened(program(f'ui.histogram("h", read_array("{tmp_path}/x.npy"), 13)')) as window:
        (edges, counts), expected = window.frame()["h"], np.histogram(values, 13)
    assert counts.tolist() == expected[0].tolist()
    np.testing.assert_allclose(edges, expected[1], atol=1e-14)


def test_a_compiled_program_keeps_its_window_and_integers_stay_exact(program, tmp_path):
    code = 'ui.line("a", i64([2 ** 53 + 1, 0]), [true, false])\nui.table("b", {day: dates([1, 2]), x: [0.5, nan]})'
    flowg("compile", program(code), "--emit", "fg", "-o", tmp_path / "case.fg")
    with opened(tmp_path / "case.fg") as window:
        shown = window.frame()
    assert [array.tolist() for array in shown["a"]] == [[2**53 + 1, 0], [1, 0]]
    assert shown["b"][:2] == [["1970-01-02", "1970-01-03"], ["0.5", "NaN"]]


def test_at_the_prompt_inputs_give_their_defaults():
    lines = 'import ui\nui.slider("a", 0, 9, 4) + len(ui.entry("b", "xyz"))\nui.gauge("c", 0.5)\n'
    assert flowg("repl", "--device", "cpu", text=lines).splitlines() == ["7", "c: 0.5"]


def test_views_take_no_values_at_all(program):
    code = 'let x = arange(4.0)\nlet few = x[x > ui.slider("s", 0, 9, 9)]\nui.histogram("h", few, 2)\nui.line("l", few)'
    assert "l:" in flowg("run", program(code), "--device", "cpu")
    with opened(program(code)) as window:
        shown = window.frame()
    assert [array.tolist() for array in shown["h"] + shown["l"]] == [[0, 0.5, 1], [0, 0], [], []]


def test_the_fractal_zooms_at_the_pointer():
    with opened(EXAMPLES / "fractal.lux", "--set", "width=64", "--set", "height=32") as window:
        [image] = window.frame()["plane"]
        assert not image[16, 38].any() and image[0, 0].any()
        window.write("pointer", "plane", "ifffii", 0, 1.0, 0.75, 0.5, 1, 0)
        assert window.frame()[""] == [["centre [-0.390000, 0.000000], width 3.360000"]]


def test_the_training_lowers_its_loss():
    with opened(EXAMPLES / "training.lux") as window:
        losses = window.frame(after=19)["loss"][1]
        assert losses[19] < 0.5 * losses[0] and np.isnan(losses[-1])


def test_the_search_stops_four_in_a_column():
    with opened(EXAMPLES / "game.lux") as window:
        window.write("choice", "it looks ahead", "ii", 1, 0)
        window.chain(lambda chain: chain["runs"])
        window.command("pause")
        for _ in range(4):
            window.write("keys", "board", "ii", 1, 0)
            window.command("step")
        shown = window.frame(after=4)
        window.chain(lambda chain: chain["stages"][1]["header"]["runs"] >= 4)
    green = shown["board"][0][32::64, 32::64, 1]
    yellow, red = 204, 51
    assert green[5, 0] == yellow and red in green[:, 0] and shown[""] == [["Your move."]]


def test_stirring_adds_energy_and_the_dormant_stage_takes_it_out():
    with opened(EXAMPLES / "physics.lux", "--set", "box=6") as window:
        calm = window.frame()["energy"][1][-1]
        window.write("pointer", "box", "ifffii", 0, 0, 0.5, 0.5, 1, 1)
        stirred = window.frame(after=window.chain()["runs"] + 10)["energy"][1][-1]
        window.write("pointer", "box", "ifffii", 0, 0, 0.5, 0.5, 1, 0)
        assert window.ask("slots/0", np.int32([1, 1]).tobytes())[0] == 200
        start = window.frame(after=window.chain()["runs"] + 2)["energy"][1][-1]
        assert stirred > 1.5 * calm and window.frame(after=window.run + 10)["energy"][1][-1] < 0.8 * start


def test_a_video_is_filtered_to_its_end(tmp_path):
    frames = b"".join(b"FRAME\n" + bytes([level] * 16 + [128] * 32) for level in (36, 56, 76))
    (tmp_path / "in.y4m").write_bytes(b"YUV4MPEG2 W4 H4 F5:1 C444\n" + frames)
    files = ["--set", f"from={tmp_path}/in.y4m", "--set", f"to={tmp_path}/out.y4m"]
    with opened(EXAMPLES / "video.lux", *files, "--control", "gain=2") as window:
        assert window.process.wait(30) == 0
    written = [frame[0] for frame in (tmp_path / "out.y4m").read_bytes().split(b"FRAME\n")[1:]]
    np.testing.assert_allclose(written, [56, 96, 136], atol=1)
