"""OpenAI's Responses API, through its client."""

import json

import openai
import pytest
from openai.types.responses import Response
from parrot import CALLS, LOGPROBS, SCHEMAS, SCRIPTS, SIDE, TOKENS, cue, spelled

TOOLS = [{"type": "function", "name": name, "parameters": schema, "strict": False} for name, schema in SCHEMAS.items()]


def test_a_plain_response(parrot):
    response = parrot.client.responses.create(**cue("A"), input="Go.", instructions="Be brief.", metadata={"a": "b"})
    Response.model_validate(response.to_dict())
    assert (response.output_text, response.status, response.metadata) == (SCRIPTS["A"], "completed", {"a": "b"})
    prompt = "<|im_start|>system:Be brief.<|im_end|><|im_start|>user:Go.<|im_end|><|im_start|>assistant:A"
    counted = parrot.client.responses.input_tokens.count(model="any", input="Go.", instructions="Be brief.")
    assert response.usage.input_tokens == spelled(prompt) == counted.input_tokens + 1
    cut = parrot.client.responses.create(**cue("A"), input="Go.", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output[0].status) == (
        "incomplete",
        "max_output_tokens",
        "incomplete",
    )


def test_the_events_build_the_response(parrot):
    events = list(parrot.client.responses.create(**cue("C"), input="Go.", tools=TOOLS, stream=True))
    assert [type(event).model_validate(event.to_dict()).sequence_number for event in events] == list(range(len(events)))
    kinds = [event.type.removeprefix("response.") for event in events]

    def item(stem, part=True):
        inner = [f"{stem}.delta", f"{stem}.done"]
        return [
            "output_item.added",
            *["content_part.added"] * part,
            *inner,
            *["content_part.done"] * part,
            "output_item.done",
        ]

    call = item("function_call_arguments", part=False)
    expected = ["created", "in_progress", *item("reasoning_text"), *item("output_text"), *call, *call, "completed"]
    assert [kind for kind, last in zip(kinds, [None, *kinds], strict=False) if kind != last] == expected
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    texts = ["".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == one.id) for one in output]
    assert texts == ["Two tools.", "One moment.", *(one.arguments for one in output[2:])]
    assert [(one.name, json.loads(one.arguments)) for one in output[2:]] == CALLS
    with parrot.client.responses.stream(**cue("C"), input="Go.", tools=TOOLS) as stream:
        assert stream.get_final_response().output_text == "One moment."


def test_a_chat_goes_on_by_id_by_items_or_by_references(parrot):
    create = parrot.client.responses.create
    first = create(**cue("C"), input="Go.", tools=TOOLS, instructions="Not carried over.")
    ids = [call.call_id for call in first.output[2:]]
    results = [{"type": "function_call_output", "call_id": id, "output": "fine"} for id in ids]
    calls = "".join(f"<call>{json.dumps({'name': name, 'arguments': given})}</call>" for name, given in CALLS)
    prompt = (
        f"<|im_start|>user:Go.<|im_end|><|im_start|>assistant:<think>Two tools.</think>One moment.{calls}<|im_end|>"
        f"<|im_start|>tool:weather#{ids[0]}=fine<|im_end|><|im_start|>tool:clock#{ids[1]}=fine<|im_end|><|im_start|>assistant:A"
    )
    parrot.complete(prompt, 1)
    asked, references = (
        {"role": "user", "content": "Go."},
        [{"type": "item_reference", "id": one.id} for one in first.output],
    )
    for options in [
        {"input": results, "previous_response_id": first.id},
        {"input": [asked, *first.output, *results]},
        {"input": [asked, *references, *results]},
    ]:
        usage = create(**cue("A"), **options).usage
        assert usage.input_tokens == usage.input_tokens_details.cached_tokens + 1 == spelled(prompt)


def test_stored_responses_belong_to_their_key(parrot):
    own, other = parrot.client.responses, parrot.client.with_options(api_key="other").responses
    kept, unkept = own.create(**cue("A"), input="Go."), own.create(**cue("A"), input="Go.", store=False)
    assert own.retrieve(kept.id) == kept
    for responses, response in [(other, kept), (own, unkept)]:
        with pytest.raises(openai.BadRequestError, match="previous_response_id") as refused:
            responses.create(model="any", input="More.", previous_response_id=response.id)
        assert refused.value.code == "previous_response_not_found"
        with pytest.raises(openai.BadRequestError, match="no item that is stored"):
            responses.create(model="any", input=[{"type": "item_reference", "id": response.output[0].id}])
        for action in [responses.retrieve, responses.delete]:
            with pytest.raises(openai.NotFoundError):
                action(response.id)
    own.delete(kept.id)
    with pytest.raises(openai.NotFoundError):
        own.retrieve(kept.id)


def test_the_store_forgets_the_oldest(parrot):
    large = {"input": "Go.", "max_output_tokens": 1, "user": "u" * 30_000_000}
    ids = [parrot.post("/v1/responses", **large)[1]["id"] for _ in range(5)]
    assert [parrot.ask(f"/v1/responses/{id}")[0] for id in ids[:2]] == [404, 200]


def test_formats_forced_calls_and_log_probabilities(parrot):
    create = parrot.client.responses.create
    shaped = create(**cue("B"), input="Go.", text={"format": {"type": "json_schema", "name": "side", "schema": SIDE}})
    assert shaped.output[0].content[0].text == "Let me see." and json.loads(shaped.output_text)["side"] in (
        "left",
        "right",
    )
    choice = {"type": "function", "name": "clock"}
    [call] = create(model="any", input="Go.", tools=TOOLS, tool_choice=choice, reasoning={"effort": "none"}).output
    assert call.name == "clock" and json.loads(call.arguments)["zone"] in (1, 2)
    scored = create(
        **cue("x"), input="Go.", max_output_tokens=1, top_logprobs=2, include=["message.output_text.logprobs"]
    )
    [token] = scored.output[0].content[0].logprobs
    assert [top.logprob for top in token.top_logprobs] == pytest.approx(
        sorted(LOGPROBS[TOKENS.index("x")])[:-3:-1], abs=1e-3
    )


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"input": []}, "input"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"reasoning": {"effort": "low"}}, "reasoning.effort"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"conversation": "a"}, "conversation"),
    ],
    ids=str,
)
def test_refusals_name_their_field(parrot, fields, name):
    status, body = parrot.post("/v1/responses", **{"input": "Go."} | fields)
    assert (status, body["error"]["param"]) == (400, name)
