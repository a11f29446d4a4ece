"""Anthropic's Messages API, through its client."""

import json

import anthropic
import pytest
from parrot import CALLS, SCHEMAS, SCRIPTS, SIDE, cue, spelled
from server import KEY

ASKED = [{"role": "user", "content": "Go."}]
TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(scope="module")
def client(parrot):
    return anthropic.Anthropic(base_url=f"http://127.0.0.1:{parrot.port}", api_key=KEY, max_retries=0)


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(**options):
        options = {"messages": ASKED, "max_tokens": 500} | options
        if request.param == "whole":
            return anthropic.types.Message.model_validate(client.messages.create(**options).to_dict())
        with client.messages.stream(**options) as stream:
            return stream.get_final_message()

    return ask


def test_the_reasons_to_stop(ask):
    def ended(**options):
        message = ask(**cue("A"), **options)
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ended() == (SCRIPTS["A"], "end_turn", None)
    assert ended(max_tokens=2) == (SCRIPTS["A"][:8], "max_tokens", None)
    assert ended(stop_sequences=["never", " END"]) == ("It is mild today.", "stop_sequence", " END")
    assert ended(system="s" * 1995)[1] == "model_context_window_exceeded"


def test_thinking_is_shown_only_if_it_is_asked_for(ask):
    thought, said = ask(**cue("B"), thinking=THINKING).content
    assert (thought.thinking, said.text) == ("Let me see.", "Seven, I am sure.")
    assert ask(**cue("B"), thinking={"type": "adaptive", "display": "omitted"}).content[0].thinking == ""
    assert [block.text for block in ask(**cue("B")).content] == ["Seven, I am sure."]


def test_tools(ask):
    message = ask(**cue("C"), tools=TOOLS)
    assert (message.content[0].text, message.stop_reason) == ("One moment.", "tool_use")
    assert [(block.name, block.input) for block in message.content[1:]] == CALLS
    assert (
        len(ask(**cue("C"), tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True}).content) == 2
    )
    [forced] = ask(model="any", tools=TOOLS, tool_choice={"type": "tool", "name": "clock"}).content
    assert forced.name == "clock" and forced.input["zone"] in (1, 2)
    assert {block.type for block in ask(model="any", tools=TOOLS, tool_choice={"type": "any"}).content} == {"tool_use"}


def test_a_format(ask):
    [block] = ask(model="any", output_config={"format": {"type": "json_schema", "schema": SIDE}}).content
    assert json.loads(block.text)["side"] in ("left", "right")


def test_a_last_message_of_the_assistant_is_continued(ask):
    assert (
        ask(**cue("x"), messages=[*ASKED, {"role": "assistant", "content": "Plan A"}]).content[0].text == SCRIPTS["A"]
    )


def test_the_order_of_events(client):
    events = list(
        client.messages.create(**cue("C"), messages=ASKED, max_tokens=99, tools=TOOLS, thinking=THINKING, stream=True)
    )
    seen = [(type(event).model_validate(event.to_dict()).type, getattr(event, "index", None)) for event in events]
    blocks = [(f"content_block_{step}", index) for index in range(4) for step in ["start", "delta", "stop"]]
    assert list(dict.fromkeys(seen)) == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_a_history_reaches_the_template_and_is_counted(client, ask):
    blocks = ask(**cue("C"), tools=TOOLS, thinking=THINKING).content
    first, second = (block.id for block in blocks[2:])
    results = [
        {"type": "tool_result", "tool_use_id": first, "content": [{"type": "text", "text": "mild"}]},
        {"type": "tool_result", "tool_use_id": second, "content": "late", "is_error": True},
        {"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}},
    ]
    messages = [*ASKED, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    calls = "".join(f"<call>{json.dumps({'name': name, 'arguments': given})}</call>" for name, given in CALLS)
    prompt = (
        "<|im_start|>system:Be brief.<|im_end|><|im_start|>user:Go.<|im_end|>"
        f"<|im_start|>assistant:<think>Two tools.</think>One moment.{calls}<|im_end|>"
        f"<|im_start|>tool:weather#{first}=mild<|im_end|><|im_start|>tool:clock#{second}=Error:\nlate<|im_end|>"
        "<|im_start|>user:So?<|im_end|><|im_start|>assistant:<think></think>"
    )
    options = {"model": "any", "messages": messages, "system": [{"type": "text", "text": "Be brief."}]}
    assert client.messages.count_tokens(**options).input_tokens == spelled(prompt)
    client.post("/v1/completions", cast_to=object, body={"prompt": prompt, "max_tokens": 1})
    usage = ask(**options, max_tokens=1).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (1, spelled(prompt) - 1, 1)


def test_errors_have_anthropics_form(client, ask):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    for options, name in [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [pdf]}]}, "messages[0].content[0].source.type"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"output_config": {"effort": "low"}}, "output_config.effort"),
    ]:
        with pytest.raises(anthropic.BadRequestError) as refused:
            ask(model="any", **options)
        body = refused.value.body
        assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error") and name in body["error"][
            "message"
        ]
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.with_options(api_key="wrong").messages.count_tokens(model="any", messages=ASKED)
    assert refused.value.body["error"]["type"] == "authentication_error"
    assert refused.value.response.headers["connection"] == "close", "its body was not read"
