"""What a loop prints appears while it runs, in order and once."""

import subprocess
import threading

import pytest
from desk import FLOWG, refuses

SPIN = "fn spin(count) { var x = 1\n for i in 0..count { x = x * 3 + i }\n x }\n"


def first_lines(desk, program, count):
    """Of a program that never ends."""
    command = [FLOWG, "run", program, "--device", desk.device]
    with subprocess.Popen(command, cwd=desk.folder, stdout=subprocess.PIPE, text=True) as run:
        (watchdog := threading.Timer(60, run.kill)).start()
        lines = [run.stdout.readline().rstrip("\n") for _ in range(count)]
        watchdog.cancel()
        run.kill()
    return lines


@pytest.mark.vulkan
def test_a_loop_that_never_ends_shows_its_lines(desk):
    source = """let x = arange(3) * 1.5
        print("start", x, texts(["a"]))
        if sum(x) > 1 { print("branch") }
        for i in 0..2 { print("first", i) }
        print("between", i64(1) << 40)
        var i = 0
        while i >= 0 {
            if i < 5 { print(i, fill(i, [250])[-1], fill(i, [250])) }
            i = minimum(i + 1, 9)
        }
        print("never")"""
    rows = [f"{i} {i} [{i}, {i}, {i}, ..., {i}, {i}, {i}]" for i in range(5)]
    expected = ["start [0, 1.5, 3] [a]", "branch", "first 0", "first 1", f"between {1 << 40}", *rows]
    assert first_lines(desk, desk.write("case.lux", source), 10) == expected


def test_a_compiled_program_does_too(host):
    host.write("case.lux", "var i = 0\nwhile i >= 0 {\nif i < 2 { print(i) }\ni = minimum(i + 1, 9) }")
    host.flowg("compile", "case.lux", "--emit", "fg", "-o", "case.fg")
    assert first_lines(host, "case.fg", 2) == ["0", "1"]


def test_each_line_comes_once_in_each_run(host):
    source = """state run = 0
        run += 1
        print("run", run)
        var total = 0
        for i in 0..3000 {
            total += spin(if i % 1000 == 999 { 100_000 } else { 1 })
            print(run, i)
        }
        print("end", total == total)"""
    expected = [[f"run {run}", *(f"{run} {i}" for i in range(3000)), "end true"] for run in (1, 2)]
    assert host.prints(SPIN + source, "--runs", "2").splitlines() == expected[0] + expected[1]


def test_nothing_appears_that_follows_a_failed_check(host):
    source = """for i in 0..2 { print("before", i) }
        if spin(3) != 0 { print("branch") }
        assert(spin(3) == 0, "it failed")
        print("after")
        for i in 0..2 { print("later", i) }
        print(spin(300_000))"""
    refuses("it failed", lambda: host.prints(SPIN + source))
    assert host.out == "before 0\nbefore 1\nbranch\n"


def test_lines_wait_for_a_long_array_that_comes_before_them(host):
    source = "print(arange(5000))\nfor i in 0..2 { print(i, spin(100_000) != 0) }"
    assert host.prints(SPIN + source) == "[0, 1, 2, ..., 4997, 4998, 4999]\n0 true\n1 true"


def test_only_a_print_in_a_loop_publishes(host):
    def text(source):
        host.flowg("compile", host.write("case.lux", SPIN + source), "--emit", "text", "-o", "case.txt")
        return host.read("case.txt")

    assert "publish" not in text("if spin(3) > 0 { print(1) }\nprint(2)")
    assert "publish" in text("for i in 0..3 { print(i) }")
