"""A request's fields are honoured or refused by name, and parties stay apart."""

import json

import pytest
from server import KEY, serving
from tiny import CHARACTERS, TEMPLATE, write_gguf

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASKED = [{"role": "user", "content": "Go."}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_gguf(tmp_path_factory.mktemp("model") / "m.gguf")
    with serving(model, "--device", "cpu", "--ctx", "256", "--api-key", "other") as server:
        yield server


def answer(server, **fields):
    status, body = server.post(TEXT, **{"prompt": "Once", "temperature": 0, "max_tokens": 20} | fields)
    assert status == 200, body
    return body["choices"][0]["text"], body["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    "fields",
    [
        {"echo": True},
        {"min_tokens": 5, "stop": "a"},
        {"typical_p": 0.5},
        {"mirostat": 2},
        {"samplers": ["temperature", "top_k"]},
        {"options": {"num_predict": 3}},
        {"format": "json"},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"chat_template": "a"},
        {"skip_special_tokens": False},
        {"reasoning_effort": "high"},
        {"documents": [{"text": "a"}]},
        {"prompt": "a"},
        {"never_heard_of": 0},
    ],
    ids=str,
)
def test_a_field_that_would_change_the_answer_is_named(server, fields):
    status, body = server.post(CHAT, messages=ASKED, **fields)
    name = next(iter(fields))
    assert status == 400 and body["error"]["param"].startswith(name) and name in body["error"]["message"]


@pytest.mark.parametrize(
    ("message", "name"),
    [
        ({"role": "user", "content": "a", "images": ["AAAA"]}, "images"),
        (
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}, "text": "a"}]},
            "content[0].type",
        ),
        ({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}, "tool_calls"),
        ({"role": "tool", "content": "a"}, "role"),
    ],
)
def test_a_part_of_a_message_that_would_be_lost_is_named(server, message, name):
    status, body = server.post(CHAT, messages=[*ASKED, message])
    assert (status, body["error"]["param"]) == (400, f"messages[1].{name}")


def test_harmless_fields_and_features_that_are_off_change_nothing(server):
    harmless = {
        "user": "u",
        "metadata": {"a": "b"},
        "store": True,
        "n": 1,
        "typical_p": 1.0,
        "mirostat": 0,
        "grammar": "",
    }
    harmless |= {"mirostat_tau": 5, "tools": [], "tool_choice": "auto", "novel": None, "keep_alive": "5m", "top_k": -1}
    harmless |= {"samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]}
    assert answer(server, **harmless) == answer(server)


def test_fields_that_decide_the_end(server):
    text, _ = answer(server)
    assert answer(server, n_predict=5) == answer(server, max_tokens=None, num_predict=5) == (text[:5], 5)
    before = text[: text.index(text[6])]
    assert answer(server, stop_token_ids=[CHARACTERS.index(text[6])])[0] == before
    assert answer(server, stop=text[6], include_stop_str_in_output=True)[0] == before + text[6]
    hot = {"temperature": 99, "seed": 1, "max_tokens": 250}
    assert answer(server, **hot)[1] < 250 == answer(server, **hot, ignore_eos=True)[1]
    assert answer(server, **hot, ignore_eos=True, stop=["<|im_end|>"]) == answer(server, **hot)


def test_seeds_and_penalties(server):
    assert len({answer(server, temperature=9, seed=-1) for _ in range(4)}) == 4
    long = {"prompt": CHARACTERS[:80] + "~" * 64, "max_tokens": 10}
    whole = answer(server, **long, repetition_penalty=50)
    assert (
        whole
        == answer(server, **long, repeat_penalty=50, repeat_last_n=-1)
        != answer(server, **long, repeat_penalty=50)
    )
    assert answer(server, repeat_penalty=50, repeat_last_n=0) == answer(server)


def test_the_last_message_of_the_assistant_is_continued_unless_the_request_says_otherwise(server):
    def prompt(**fields):
        return server.post("/apply-template", messages=[*ASKED, {"role": "assistant", "content": "So"}], **fields)[1]

    begun = "user: Go.<|im_end|>assistant: So"
    assert prompt() == prompt(continue_final_message=True, add_generation_prompt=False) == {"prompt": begun}
    assert prompt(add_generation_prompt=False) == {"prompt": f"{begun}<|im_end|>"}
    assert prompt(add_generation_prompt=True) == {"prompt": f"{begun}<|im_end|>assistant: "}
    assert "error" in prompt(add_generation_prompt=True, continue_final_message=True)


def test_tool_calls_and_switches_reach_a_template_that_reads_them(tmp_path):
    template = (
        "{{ messages[0].tool_calls[0].function.arguments | tojson }} {{ enable_thinking }} {{ reasoning_effort }}"
    )
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"z":1,"a":"é"}'}}]}
    with serving(
        write_gguf(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": template}), "--device", "ref"
    ) as server:
        got = server.post("/apply-template", messages=[call, *ASKED], think=False, reasoning_effort="low")
    assert got == (200, {"prompt": '{"z": 1, "a": "é"} False low'})


def test_what_a_request_leaves_out_is_the_models_own(tmp_path, server):
    own = {"general.sampling.temp": 3.0, "general.sampling.top_k": 4, "tokenizer.chat_template": TEMPLATE}
    with serving(write_gguf(tmp_path / "m.gguf", metadata=own), "--device", "cpu") as other:
        assert answer(other, temperature=None, seed=1) == answer(server, temperature=3, top_k=4, seed=1)
        assert answer(other, temperature=None, top_k=0, seed=1) == answer(server, temperature=3, seed=1)


def test_parties_share_no_cached_prefix(server):
    def cached(key=KEY, **fields):
        body = json.dumps({"prompt": "A plan that nobody else should learn of.", "max_tokens": 1} | fields).encode()
        return server.ask(TEXT, body, Authorization=f"Bearer {key}")[1]["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    parties: list[dict[str, str]] = [
        {},
        {"key": "other"},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"prompt_cache_key": "a"},
    ]
    assert [cached(**party) for party in parties * 2] == [0] * 5 + [39] * 5
    assert cached(cache_prompt=False) == 0


def test_a_server_without_a_key_answers_only_to_its_own_names(tmp_path, server):
    with serving(
        write_gguf(tmp_path / "m.gguf"), "--device", "ref", "--public-host", "llm.example", key=False
    ) as open_server:
        for host in ["localhost", "LOCALHOST.:1", "127.0.0.1:1", "[::1]:1", "LLM.example:443"]:
            assert open_server.ask("/v1/models", Host=host)[0] == 200, host
        for host in ["pages.example", "localhost.pages.example", "127.0.0.1.example", "a@localhost", "192.0.2.1", ""]:
            status, body = open_server.ask("/v1/models", Host=host)
            assert status == 403 and "--public-host" in body["error"]["message"], host
    assert server.ask("/v1/models", Host="pages.example")[0] == 200
