"""Other processes, signals, and the command that the package holds."""

import multiprocessing
import pickle
import signal
import subprocess
import sys
import time

import flowg
import numpy as np
import pytest
from conftest import WEIGHTS

X = np.ones((200, 3), np.float32)
ENDLESS = {
    "a loop": """
model = flowg.lux("fn main(n: f32) { var x = f32(0)\\n while x < n { x = minimum(x + 1.0, 9.0) }\\n x }", "cpu")
again = lambda: model(3)
work = lambda: model(10)
""",
    "a generation": """
model = flowg.load(sys.argv[1], "cpu", context=1_000_000)
again = lambda: model.generate("Hello", max_tokens=2)
work = lambda: model.generate("Hello", logit_bias={95: -1e9}, temperature=1)
""",
}
INTERRUPTED = """
import sys, flowg
{}
before = again()
print("ready", flush=True)
try:
    work()
except KeyboardInterrupt:
    print("interrupted", again() == before)
"""


def use(model, llm):
    return model(x=X)["total"].tolist(), llm.generate("Hello", max_tokens=5)


def report(results, work, *arguments):
    try:
        results.put(work(*arguments))
    except flowg.Error as error:
        results.put(str(error))


def in_child(method, work, *arguments):
    context = multiprocessing.get_context(method)
    results = context.Queue()
    child = context.Process(target=report, args=(results, work, *arguments))
    child.start()
    try:
        return results.get(timeout=120)
    finally:
        child.kill()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_models_go_on_in_another_process(layer, language, method, monkeypatch):
    monkeypatch.chdir(layer.parent)
    model, llm = flowg.load(layer.name, threads=2), flowg.load(language, "cpu", threads=2)
    expected = use(model, llm)
    monkeypatch.chdir("/")
    assert expected[0] == (X @ WEIGHTS + 1).sum(0).tolist()
    assert in_child(method, use, model, llm) == expected == use(model, llm)
    assert len(pickle.dumps(llm)) < 1000


def test_what_does_not_survive_a_fork_says_so(layer, language):
    on_gpu, llm = flowg.load(layer, "vulkan"), flowg.load(language, "cpu")
    on_gpu(x=X), llm.chat("Hello", regex="a|b")
    assert "GPU" in in_child("fork", lambda: on_gpu(x=X))
    assert "spawn" in in_child("fork", lambda: llm.chat("Hello", regex="a|b"))


@pytest.mark.parametrize("work", ENDLESS)
def test_ctrl_c_ends_the_work_and_spares_the_model(language, work):
    words = [sys.executable, "-c", INTERRUPTED.format(ENDLESS[work]), language]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "interrupted True\n"
        finally:
            child.kill()


def test_the_package_holds_the_command(layer):
    def run(*words):
        return subprocess.run([sys.executable, "-m", "flowg", *words], capture_output=True, text=True, check=False)

    assert run("--version").stdout == f"flowg {flowg.__version__}\n"
    assert "total: f32[2]" in run("run", layer, "--random-inputs", "--dim", "batch=2", "--device", "cpu").stdout
    assert run("run", "none.onnx").returncode == 1
