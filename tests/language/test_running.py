"""Running a server: several models, its log, its metrics, and who may use its page."""

import http.client
import re
import signal
import socket
from contextlib import ExitStack, closing

import openai
import pytest
from command import attempt
from server import KEY, serving
from tiny import write_gguf
from tiny_encoders import write_bert

ODD = 'a"b\\\n\x1b[2J'
ENDLESS = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    made = write_gguf(folder / "one.gguf"), write_gguf(folder / "two.gguf", "qwen3"), write_bert(folder / "three")
    return [str(path) for path in made]


def serve(*words, **options):
    return serving(*words, "--device", "cpu", "--ctx", "64", **options)


def complete(server, model, prompt="a secret", tokens=8):
    return server.client.completions.create(model=model, prompt=prompt, max_tokens=tokens, temperature=0, **ENDLESS)


def ended(server):
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0
    server.reader.join()
    return [line for line in server.log if not line.startswith("shutting down")]


def test_a_request_gets_the_model_that_it_names(models):
    alone = []
    for model in models[:2]:
        with serve(model) as server:
            alone.append(complete(server, "whatever").choices[0].text)
    assert alone[0] != alone[1]
    with serve(*models, "--name", "first") as server:
        assert [model.id for model in server.client.models.list()] == ["first", "two", "three"]
        assert server.client.models.retrieve("three").purposes == ["gives embeddings"]
        answers = [complete(server, name) for name in ("first", "two")]
        assert [(one.model, one.choices[0].text) for one in answers] == list(zip(["first", "two"], alone, strict=True))
        for ask in (lambda: complete(server, "one"), lambda: server.client.models.retrieve("one")):
            with pytest.raises(openai.NotFoundError) as refused:
                ask()
            assert refused.value.code == "model_not_found"
        with pytest.raises(openai.BadRequestError, match="gives embeddings"):
            complete(server, "three")
        assert server.post("/v1/completions", prompt="x")[1]["error"]["param"] == "model"
        assert server.post("/v1/embeddings", input="the")[1]["model"] == "three"
    twice = attempt("serve", models[0], models[0], "--port", 0)
    assert twice.returncode == 2 and b"--name" in twice.stderr


def test_the_log_and_the_metrics_count_each_request_and_hold_none_of_its_text(models):
    with serve(models[0], models[2], "--name", ODD, may_end=True) as server:
        usages = [complete(server, ODD, tokens=tokens).usage for tokens in (5, 7)]
        embedded = server.client.embeddings.create(model="three", input="a secret").usage
        assert server.post("/v1/completions", model="secret\n", prompt="x")[0] == 404
        assert server.ask("/secret%0a%1b?secret")[0] == server.ask("/v1/models/secret")[0] == 404
        assert server.ask("/metrics", Authorization="secret")[0] == 401
        server.await_requests(0)

        assert server.metric("flowg_requests_total", model=ODD, route="/v1/completions", status=200) == 2
        assert server.metric("flowg_requests_total", model="", status=404) == 3
        assert server.metric("flowg_prompt_tokens_total", model=ODD) == sum(usage.prompt_tokens for usage in usages)
        assert server.metric("flowg_prompt_tokens_total", model="three") == embedded.prompt_tokens
        assert server.metric("flowg_generated_tokens_total", model=ODD) == 12
        assert server.metric("flowg_time_to_first_token_seconds_count", model=ODD) == 2
        assert server.metric("flowg_inter_token_latency_seconds_count", model=ODD) == 10
        assert server.metric("flowg_open_requests") == 0
        joules, lines = server.metric("flowg_energy_joules_total"), ended(server)
    assert [line.split()[:3] for line in lines] == [
        *[["POST", "/v1/completions", "200"]] * 2,
        ["POST", "/v1/embeddings", "200"],
        ["POST", "/v1/completions", "404"],
        ["GET", "other", "404"],
        ["GET", "/v1/models/{*name}", "404"],
        ["GET", "/metrics", "401"],
    ]
    assert all(line[:-1].isprintable() and "secret" not in line for line in lines)
    assert "generated_tokens=5 first_token_ms=" in lines[0]
    assert 0 < joules == pytest.approx(sum(map(float, re.findall(r"joules=(\S+)", "".join(lines)))), rel=1e-3)


def test_quiet_logs_no_request(models):
    with serve(models[0], "--quiet", may_end=True) as server:
        complete(server, "one")
        assert ended(server) == []


@pytest.mark.parametrize(
    ("key", "flags", "hosts"),
    [
        (False, [], {"127.0.0.1:80": 200, "localhost:80": 200, "[::1]:80": 200, "rebound.example:80": 403}),
        (False, ["--public-host", "llm.example"], {"llm.example": 200, "rebound.example": 403}),
        (False, ["--public-host", "*"], {"192.0.2.1:80": 200, "rebound.example": 403}),
        (True, [], {"llm.example": 200}),
    ],
)
def test_only_the_servers_own_page_may_use_it(models, key, flags, hosts):
    with serve(models[0], *flags, key=key) as server:
        for host, status in hosts.items():
            assert server.ask("/v1/models", Host=host, Origin=f"http://{host}")[0] == status, host
            for other in ("null", "http://localhost:3000", "http://192.0.2.2:80", f"http://{host}.example"):
                assert server.ask("/v1/models", Host=host, Origin=other)[0] == 403, other


def test_large_bodies_that_stall_keep_out_only_other_large_ones(models):
    with serve(models[0], "--max-body", str(2 << 20)) as server:
        large = b'{"prompt": "x", "max_tokens": 1}'.ljust(2 << 20)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        with ExitStack() as stalled:
            for _ in range(40):
                client = stalled.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                client.sendall(f"{head}Content-Length: {len(large)}\r\n\r\n".encode() + large[:-1])
            assert any(server.ask("/v1/completions", large)[0] == 429 for _ in range(200))
            assert complete(server, "one").usage.completion_tokens == 8
        assert any(server.ask("/v1/completions", large)[0] == 200 for _ in range(200))
        assert server.ask("/v1/completions", b"{}", **{"Content-Encoding": "gzip"})[0] == 415
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("GET", "/")
            assert "default-src 'none'" in connection.getresponse().getheader("Content-Security-Policy")
