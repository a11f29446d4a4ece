"""Tool calls, reasoning and structured output in chat completions, through OpenAI's client."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import openai
import pytest
from parrot import CALLS, SCHEMAS, SIDE, TOKENS, cue
from server import KEY, serving

ASKED = [{"role": "user", "content": "Go."}]
FUNCTIONS = [{"name": name, "description": "", "parameters": schema} for name, schema in SCHEMAS.items()]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
# A grammar leaves reasoning free, and at random this model would never end it.
UNTHINKING = {"model": "any", "extra_body": {"enable_thinking": False}, "max_tokens": 400}


@pytest.fixture(params=["whole", "streamed"])
def chat(request, parrot):
    """Asks for a completion, which the client puts together if it is streamed."""

    def ask(messages=ASKED, **options):
        create = parrot.client.chat.completions.create
        if request.param == "whole":
            return create(messages=messages, **options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in create(messages=messages, stream=True, stream_options={"include_usage": True}, **options):
            type(chunk).model_validate(chunk.to_dict())
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


def test_reasoning_comes_apart_from_the_answer(chat):
    answer = chat(**cue("B"))
    message = answer.choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "Seven, I am sure.")
    assert 0 < answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens
    assert chat(**cue("B"), stop=["see", " I"]).choices[0].message.content == "Seven,"
    assert chat(**cue("B", reasoning_format="none")).choices[0].message.content.startswith("<think>\nLet")
    assert not hasattr(chat(**cue("B", include_reasoning=False)).choices[0].message, "reasoning_content")


@pytest.mark.parametrize("strict", [False, True])
def test_parallel_calls_follow_content(chat, strict):
    tools = [{"type": "function", "function": function | {"strict": strict}} for function in FUNCTIONS]
    [choice] = chat(**cue("C"), tools=tools).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Two tools.", "One moment.")
    assert choice.finish_reason == "tool_calls" and calls(choice) == CALLS
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_calls_can_be_limited_to_one_or_none(chat):
    assert calls(chat(**cue("C"), tools=TOOLS, parallel_tool_calls=False).choices[0]) == CALLS[:1]
    without = chat(**cue("C"), tools=TOOLS, tool_choice="none")
    assert not calls(without.choices[0]) and without.usage.prompt_tokens == chat(**cue("C")).usage.prompt_tokens


def test_arguments_arrive_in_pieces_and_may_be_cut(parrot):
    stream = parrot.client.chat.completions.create(messages=ASKED, **cue("C"), tools=TOOLS, stream=True)
    deltas = [call for chunk in stream for call in chunk.choices[0].delta.tool_calls or [] if call.index == 0]
    assert deltas[0].function.name == "weather" and len(deltas) > 3 and all(not delta.id for delta in deltas[1:])
    cuts = [
        parrot.client.chat.completions.create(messages=ASKED, **cue("C"), tools=TOOLS, max_tokens=n) for n in (18, 20)
    ]
    for [choice] in (cut.choices for cut in cuts):
        assert choice.finish_reason == "length"
        assert '{"city": "Oslo"'.startswith(choice.message.tool_calls[0].function.arguments)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"weather", "clock"}),
        ({"type": "function", "function": {"name": "clock"}}, {"clock"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}}, {"weather"}),
    ],
    ids=["required", "named", "allowed"],
)
def test_a_forced_call_keeps_its_schema(chat, choice, names):
    answer = chat(**UNTHINKING, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, n=16, seed=1)
    made = [call for one in answer.choices for call in calls(one)]
    assert len(made) == 16 and {name for name, _ in made} == names
    assert all(one.finish_reason == "tool_calls" and not one.message.content for one in answer.choices)
    for name, arguments in made:
        jsonschema.validate(arguments, SCHEMAS[name])


def test_the_older_functions(chat):
    [choice] = chat(**cue("C"), functions=FUNCTIONS).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, json.loads(call.arguments)) == ("function_call", *CALLS[0])
    forced = chat(**UNTHINKING, functions=FUNCTIONS, function_call={"name": "clock"})
    assert forced.choices[0].message.function_call.name == "clock"


def test_an_answer_and_its_results_go_back_into_the_prompt(parrot):
    message = parrot.client.chat.completions.create(messages=ASKED, **cue("C"), tools=TOOLS).choices[0].message
    first, second = (call.id for call in message.tool_calls)
    results = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in [(first, "mild"), (second, "9")]]
    _, body = parrot.post("/apply-template", messages=[*ASKED, message.model_dump(), *results], tools=TOOLS)
    assert body["prompt"] == (
        f"{json.dumps(TOOLS)}<|im_start|>user:Go.<|im_end|><|im_start|>assistant:<think>Two tools.</think>One moment."
        '<call>{"name": "weather", "arguments": {"city": "Oslo"}}</call>'
        '<call>{"name": "clock", "arguments": {"zone": 2}}</call><|im_end|>'
        f"<|im_start|>tool:weather#{first}=mild<|im_end|><|im_start|>tool:clock#{second}=9<|im_end|><|im_start|>assistant:"
    )


def test_a_schema_binds_the_answer_and_not_the_reasoning(chat):
    wanted = {"type": "json_schema", "json_schema": {"name": "side", "schema": SIDE, "strict": True}}
    message = chat(**cue("D"), response_format=wanted).choices[0].message
    assert (message.reasoning_content, message.content) == ("Pick a side.", '{"side": "left"}')
    message = chat(**cue("B"), response_format=wanted).choices[0].message
    assert message.reasoning_content == "Let me see."
    jsonschema.validate(json.loads(message.content), SIDE)
    assert (
        chat(**cue("D"), response_format={"type": "json_object"}, tools=TOOLS).choices[0].message.content
        == '{"side": "left"}'
    )


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"grammar": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"json_schema": {"enum": [1, 2]}}, "[12]"),
        ({"response_format": {"type": "json_object", "schema": {"enum": [1, 2]}}}, "[12]"),
        ({"guided_json": '{"enum": [1, 2]}'}, "[12]"),
        ({"guided_regex": r"\d/\d"}, r"\d/\d"),
        ({"guided_choice": ['a"|', "b.\n"]}, 'a"\\||b\\.\n'),
        ({"structured_outputs": {"grammar": 'start: "x" /[yz]/'}}, "x[yz]"),
    ],
    ids=str,
)
def test_the_other_servers_fields_for_structure(parrot, fields, pattern):
    _, said = parrot.post("/v1/chat/completions", messages=ASKED, enable_thinking=False, n=4, **fields)
    _, continued = parrot.post("/v1/completions", prompt="x", n=4, **fields)
    texts = [one["message"]["content"] for one in said["choices"]] + [one["text"] for one in continued["choices"]]
    assert all(re.fullmatch(pattern, text) for text in texts), texts


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "a"}}}, "tool_choice.function.name"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "cat"}}}], "tool_choice": "required"}, "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format.type"),
        ({"json_schema": {"type": "cat"}, "tools": TOOLS}, "json_schema"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "grammar": 'root ::= "a"'}, "grammar"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"guided_regex": "a", "messages": [*ASKED, {"role": "assistant", "content": "So"}]}, "guided_regex"),
        ({"logit_bias": {str(len(TOKENS)): 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"n": 257}, "n"),
    ],
    ids=str,
)
def test_refusals_name_their_field(parrot, fields, name):
    status, body = parrot.post("/v1/chat/completions", **{"messages": ASKED} | fields)
    assert (status, body["error"]["param"]) == (400, name)


@pytest.mark.slow
def test_the_example_agent_calls_both_tools():
    with serving("hf:ibm-granite/granite-4.0-350m", "--device", "cpu") as server:
        environment = {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.port}/v1", "OPENAI_API_KEY": KEY}
        example = Path(__file__).parents[2] / "examples/agent.py"
        said = subprocess.run(
            [sys.executable, example], env=environment, capture_output=True, text=True, check=True
        ).stdout
    assert "multiply(" in said and "weekday(" in said
    answer = said.rpartition("->")[2]
    assert str(1234 * 5678) in answer.replace(",", "") and "Sunday" in answer
