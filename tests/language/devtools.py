"""A page in headless Chromium, driven over the DevTools protocol. CHROMIUM names the browser, if it is not on PATH."""

import itertools
import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

FLAGS = """--headless --remote-debugging-pipe --disable-gpu --no-first-run --disable-sync --no-proxy-server
--disable-background-networking --disable-component-update""".split()
TIMEOUT = 60


class Page:
    def __init__(self, pipe):
        self.pipe, self.unread, self.ids, self.session = pipe, b"", itertools.count(1), {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)

    def call(self, method, **params):
        id = next(self.ids)
        self.pipe.sendall(json.dumps({"id": id, "method": method, "params": params} | self.session).encode() + b"\0")
        while True:
            while b"\0" not in self.unread:
                self.unread += (piece := self.pipe.recv(1 << 16))
                assert piece, "the browser has ended"
            text, _, self.unread = self.unread.partition(b"\0")
            if (message := json.loads(text)).get("id") == id:
                return message["result"]

    def value(self, script):
        result = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def wait(self, script):
        deadline = time.monotonic() + TIMEOUT
        while not (value := self.value(script)):
            assert time.monotonic() < deadline, f"{script} never held in {self.value('document.body.innerText')}"
            time.sleep(0.02)
        return value

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({selector!r})].map(one => one.textContent)")

    def enter(self, selector, text):
        """Types into a field, and presses Enter."""
        self.value(f"document.querySelector({selector!r}).select()")
        self.value(f"document.querySelector({selector!r}).focus()")
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def click(self, selector):
        box = self.value(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")
        assert box["width"], f"{selector} is not shown"
        for kind in ("mousePressed", "mouseReleased"):
            self.call(
                "Input.dispatchMouseEvent", type=kind, x=box["x"] + 5, y=box["y"] + 5, button="left", clickCount=1
            )


@contextmanager
def browsing(profile, flags=FLAGS):
    command = [os.environ.get("CHROMIUM", "chromium"), *flags, f"--user-data-dir={profile}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("VK_") and k != "LD_LIBRARY_PATH"}
    ours, theirs = socket.socketpair()
    ours.settimeout(TIMEOUT)
    with ours:
        with theirs:
            # The browser reads descriptor 3, and writes 4.
            shell = ["sh", "-c", 'exec "$@" 3<&0 4>&0 </dev/null >/dev/null 2>&1', "sh", *command]
            process = subprocess.Popen(shell, stdin=theirs, env=environment, start_new_session=True)
        try:
            yield Page(ours)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
