"""Images in requests, against `flowg run`, and the hosts that they may be fetched from."""

import base64
import http.server
import io
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import anthropic
import numpy as np
import pytest
import tiny
from command import FLOWG
from PIL import Image
from server import KEY, serving

MMPROJ = Path(__file__).parents[2] / "fixtures/mmproj/gemma3.gguf"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def png(seed):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)).save(file, "PNG")
    return file.getvalue()


def inline(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


@contextmanager
def hosting():
    """A server with one image, which redirects `/to/PLACE` to PLACE. It gives its host and a log of paths."""
    paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            place = "/loop" if self.path == "/loop" else self.path.partition("/to/")[2]
            self.send_response(302 if place else 200)
            self.send_header("Location", place)
            self.end_headers()
            self.wfile.write(png(1) + b"\0" * 200_000 * (self.path == "/large"))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", paths
        server.shutdown()


@pytest.fixture(scope="module")
def allowed():
    with hosting() as (host, _):
        yield host


@pytest.fixture(scope="module")
def server(tmp_path_factory, allowed):
    controls = ["<|im_end|>", "<start_of_image>", "<end_of_image>", "<image_soft_token>"]
    metadata = {"tokenizer.chat_template": TEMPLATE}
    with mock.patch.multiple(tiny, WIDTH=32, HEAD=8):
        model = tiny.write_gguf(tmp_path_factory.mktemp("model") / "m.gguf", "gemma3", metadata, controls=controls)
    flags = ["--mmproj", str(MMPROJ), "--fetch-from", allowed, "--max-body", "100000", "--ctx", "256"]
    with serving(model, "--device", "cpu", *flags) as server:
        yield server


def chat(server, *urls, **fields):
    parts = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": "What?"}]
    fields = {
        "messages": [{"role": "user", "content": parts}],
        "temperature": 0,
        "max_tokens": 8,
        "logprobs": True,
    } | fields
    status, body = server.post("/v1/chat/completions", **fields)
    return body["choices"][0] if status == 200 else f"{status} {body['error']['message']}"


def test_each_api_sees_what_the_command_sees(server, tmp_path):
    (tmp_path / "a.png").write_bytes(png(1))
    flags = ["--device=cpu", "-n8", "--temp=0", f"--mmproj={MMPROJ}", f"--image={tmp_path}/a.png", "--prompt=What?"]
    said = subprocess.run([FLOWG, "run", server.model, *flags], capture_output=True, text=True, check=True).stdout
    first = chat(server, inline(png(1)))
    assert first["message"]["content"] == said.removesuffix("\n")
    assert first["logprobs"] != chat(server, inline(png(2)))["logprobs"]

    parts = [
        {"type": "input_image", "image_url": inline(png(1)), "detail": "auto"},
        {"type": "input_text", "text": "What?"},
    ]
    response = server.client.responses.create(
        model="any", input=[{"role": "user", "content": parts}], temperature=0, max_output_tokens=8
    )
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(png(1)).decode()}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]}]
    client = anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key=KEY).messages
    message = client.create(model="any", messages=messages, max_tokens=8, extra_body={"temperature": 0})
    assert response.output_text == message.content[0].text == first["message"]["content"]
    assert client.count_tokens(model="any", messages=messages).input_tokens == response.usage.input_tokens


def test_images_keep_their_places(server):
    image, text = {"type": "image_url", "image_url": {"url": inline(png(1))}}, {"type": "text", "text": "a"}
    messages = [
        {"role": "user", "content": [text, image, text, image]},
        {"role": "assistant", "content": [image, text]},
    ]
    prompt = server.post("/apply-template", messages=messages)[1]["prompt"]
    assert prompt == "user: a#a#<|im_end|>assistant: #a".replace("#", "<start_of_image>")
    assert chat(server, messages=messages)["finish_reason"]


def test_urls_are_fetched_only_from_allowed_hosts(server, allowed):
    expected = chat(server, inline(png(1)))
    for path in ["/a.png", "/to//a.png", f"/to/http://{allowed}/a.png"]:
        assert chat(server, f"http://{allowed}{path}") == expected
    with hosting() as (other, paths):
        for url in [f"http://{other}/a", f"http://{allowed}/to/http://{other}/a", f"http://{allowed}/to///{other}/a"]:
            assert "--fetch-from" in chat(server, url)
        assert "no data, http or https URL" in chat(server, f"http://{allowed}@{other}/a")
        assert not paths
    assert "redirects" in chat(server, f"http://{allowed}/loop")
    assert "100000" in chat(server, f"http://{allowed}/large")


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        ([str(MMPROJ)], "no data, http or https URL"),
        ([MMPROJ.as_uri()], "no data, http or https URL"),
        (["data:image/png;base64,!"], "Base64"),
        ([inline(b"words")], "no PNG, JPEG or GIF"),
        ([inline(png(1)[:50])], "the image"),
        ([inline(png(1))] * 30, "context of 256"),
        ([inline(png(1))] * 65, "64 images"),
    ],
    ids=range(7),
)
def test_a_bad_image_is_named(server, urls, cause):
    refusal = chat(server, *urls)
    assert refusal.startswith('400 "messages[0].content[') and cause in refusal
