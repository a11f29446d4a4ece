"""The C library, installed and used as its manual says."""

import ctypes
import os
import subprocess
from pathlib import Path

import command
import pytest

VALGRIND = ["valgrind", "-q", "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=definite,indirect"]
VALGRIND += ["--show-leak-kinds=definite,indirect"]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    subprocess.run(
        [command.ROOT / "scripts/install-c", folder, Path(command.FLOWG).with_name("libflowg.so")], check=True
    )
    found = os.environ | {"PKG_CONFIG_PATH": str(folder / "lib/pkgconfig")}
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "flowg"], env=found, text=True).split()
    words = ["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", command.ROOT / "examples/c/main.c", *flags]
    subprocess.run([*words, f"-Wl,-rpath,{folder}/lib", "-o", folder / "example"], check=True)
    return folder


def example(prefix, *words):
    return subprocess.run([*VALGRIND, prefix / "example", "cpu", *words], capture_output=True, text=True, check=False)


def test_the_example_runs_a_graph_cleanly(prefix, layer):
    done = example(prefix, layer)
    assert (done.returncode, done.stderr) == (0, "")
    ports = ["input x [-1, 3]", "output y [-1, 2]", "output total [2]"]
    assert done.stdout.splitlines() == [*ports, "result y [1, 2] starts with 1", "result total [2] starts with 1"]


def test_the_example_generates_cleanly(prefix, language):
    done = example(prefix, language, "Hello")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == command.flowg("run", language, "-p", "Hello", "-n", 32, "--device", "cpu")


class Tensor(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("dtype", ctypes.c_uint32), ("rank", ctypes.c_size_t)]
    _fields_ += [("shape", ctypes.POINTER(ctypes.c_int64)), ("data", ctypes.c_char_p), ("bytes", ctypes.c_size_t)]


def test_each_fault_has_a_status_and_a_message(prefix, layer):
    library, model, outputs = ctypes.CDLL(prefix / "lib/libflowg.so"), ctypes.c_void_p(), ctypes.c_void_p()
    library.flowg_last_error.restype, size = ctypes.c_char_p, ctypes.c_size_t

    def run(name=b"x", dtype=12, shape=(1, 3), data=bytes(12)):
        tensor = Tensor(name, dtype, len(shape), (ctypes.c_int64 * len(shape))(*shape), data, 12)
        return library.flowg_run(model, ctypes.byref(tensor), size(1), ctypes.byref(outputs))

    def load(source):
        return library.flowg_load(source, b"cpu", size(0), ctypes.byref(model))

    for call, status, word in [
        (lambda: load(b"none.onnx"), 2, "none.onnx"),
        (lambda: load(None), 1, "source is null"),
        (run, 1, "model is null"),
        (lambda: load(bytes(layer)) or run(name=b"\xff"), 1, "UTF-8"),
        (lambda: run(name=b"z"), 1, "x: f32[batch, 3]"),
        (lambda: run(dtype=99), 1, "dtype"),
        (lambda: run(dtype=6), 1, "i32[1, 3]"),
        (lambda: run(shape=(-1, 3)), 1, "negative"),
        (lambda: run(shape=(2, 3)), 1, "24 bytes"),
        (lambda: run(data=None), 1, "data is null"),
    ]:
        assert call() == status and word in library.flowg_last_error().decode() and not outputs
    assert run() == 0 and library.flowg_tensors_count(outputs) == 2
    library.flowg_tensors_free(outputs)
    library.flowg_free(model)
