"""Chat templates against Jinja2 under `transformers`."""

import json
import random
import time
from pathlib import Path

import pytest
from command import EVERYTHING, flowg
from jinja import CHATS, ODD, renderings, said, verdict
from server import serving
from tiny import write_gguf

# Each line is an expression, or a piece of a template if it starts with a brace and a percent sign.
PIECES = Path(__file__).with_name("pieces.txt").read_text().splitlines()
DATA = {"z": [1, 2.5e-9, None], "items": {"é": ODD, "": {}}, "a": True, "q": "it's"}


@pytest.mark.parametrize("piece", PIECES, ids=lambda piece: piece[:30])
def test_values_behave_as_in_python(piece):
    template = piece if piece.startswith("{%") else f"{{% for value in [{piece}] %}}{{{{ value }}}}\n{{% endfor %}}"
    [(want, got)] = renderings(template, [([said("user", "a")], {}, {"text": ODD, "data": DATA})])
    assert isinstance(want, str) and isinstance(got, str), (want, got)
    assert got.split("\n") == want.split("\n")


def test_random_calls_give_what_jinja2_gives():
    methods = "find rfind index count startswith endswith split rsplit strip lstrip replace splitlines partition"
    methods += " rpartition removeprefix center zfill title capitalize upper isspace isdigit islower join get"
    filters = "trim indent truncate center tojson string length int float join first last list default replace"
    filters += (
        " title capitalize lower reverse|list sort unique|list items|list abs round min max sum dictsort wordcount"
    )
    calls = [f"x.{name}(*a)" for name in methods.split()] + [f"x | {name}(*a)" for name in filters.split()]
    calls += ["x[a[0]:a[1]]", "x[a[0]]", "x ~ a", "x == a[0]", "x < a[0]", "a[0] in x", "x + a[0]", "x * a[0]", "not x"]
    template = "".join(f"{{% if call == {n} %}}{{{{ [{call}] }}}}{{% endif %}}" for n, call in enumerate(calls))
    rng = random.Random(1)

    def value(kinds):
        text = "".join(rng.choices("aAé猫1 \n'\\-\x1c", k=rng.choice([0, 1, 1, 2, 9])))
        choices = {"t": text, "i": rng.randint(-4, 9), "f": rng.choice([0.5, 2.5, 1e-9]), "b": rng.random() < 0.5}
        kind = rng.choice(kinds)
        items = [value("tti") for _ in range(rng.randint(0, 3))] if kind in "ld" else []
        return (choices | {"l": items, "d": {f"k{item}": item for item in items}, "n": None})[kind]

    cases = [
        {
            "call": number % len(calls),
            "x": value("ttttttifbldn"),
            "a": [value("ttiin") for _ in range(rng.randint(0, 3))],
        }
        for number in range(8000 if EVERYTHING else 1000)
    ]
    outcomes = list(renderings(template, [(CHATS[0][0], {}, case) for case in cases]))
    wrong = [
        (calls[case["call"]], case, *both)
        for case, both in zip(cases, outcomes, strict=True)
        if verdict(*both) == "WRONG"
    ]
    assert not wrong, "\n".join(map(str, wrong))
    assert sum(verdict(*both) == "equal" for both in outcomes) > len(cases) / 4


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_white_space_and_line_ends(end):
    template = "  {% if true %}\n a\n  {#- c #}\n\t{%+ if true +%}\n{{ 'b\nc' -}}\n {% endif %}\n{% endif %}\nd\n\n"
    [(want, got)] = renderings(template.replace("\n", end), CHATS[:1])
    assert got == want


@pytest.mark.parametrize(
    "piece",
    ["missing.a", "'a' + missing", "'a' + 1", "missing | tojson", "[].append(1)", "'a'.index('b')", "none | length"],
)
def test_what_jinja2_refuses_is_refused(piece):
    [outcomes] = renderings(f"{{{{ {piece} }}}}", CHATS[:1])
    assert verdict(*outcomes) == "both refuse"


def test_a_template_with_tools_and_reasoning():
    template = """{{ bos_token }}
{%- if tools %}{% for tool in tools %}{{ tool | tojson }}{{ tool.function.parameters }}{% endfor %}{% endif %}
{%- for message in messages %}
    [{{ message.role }}{{ ' ' + message.name if message.name }}]{{ message.thinking | trim }}
    {{- message.content.split('</think>')[-1] }}
    {%- for call in message.tool_calls %}
        {%- for name, value in call.function.arguments | items %}{{ name }}={{ value }};{% endfor %}
    {%- endfor %}{{ eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{{ '</think>' if enable_thinking is false }}{% endif %}"""
    for want, got in renderings(template, CHATS):
        assert isinstance(want, str) and got == want


def test_the_date_is_local(tmp_path, monkeypatch):
    model = write_gguf(
        tmp_path / "m.gguf", metadata={"tokenizer.chat_template": "{{ strftime_now('%-d %b %Y %H%Z') }}"}
    )
    monkeypatch.setenv("TZ", "EAST-13")
    with serving(model, "--device", "ref") as server:
        before, (_, answer), after = time.time(), server.post("/apply-template", messages=CHATS[0][0]), time.time()
    assert answer["prompt"] in [time.strftime("%-d %b %Y %H", time.gmtime(now + 13 * 3600)) for now in (before, after)]


@pytest.mark.parametrize("step", ["n.a ~ n.a", "n.a + n.a", "n.a.center(9 ** 19)", "[n.a, n.a]", "(n.a | safe) + n.a"])
def test_a_template_that_grows_without_end_is_refused(tmp_path, step):
    loop = "{% set n = namespace(a='a') %}{% for _ in range(999) %}{% set n.a = " + step + " %}{% endfor %}{{ n.a }}"
    with serving(
        write_gguf(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": loop}), "--device", "ref"
    ) as server:
        assert server.post("/apply-template", messages=CHATS[0][0])[0] == 400


def test_a_gguf_files_template_knows_its_special_tokens(tmp_path):
    ids = {"tokenizer.ggml.padding_token_id": 96, "tokenizer.ggml.eos_token_id": 95}
    metadata = ids | {"tokenizer.chat_template": "{{ bos_token + pad_token + eos_token }}"}
    model = write_gguf(tmp_path / "m.gguf", metadata=metadata, controls=["<a>", "<b>"])
    with serving(model, "--device", "ref") as server:
        assert server.post("/apply-template", messages=CHATS[0][0])[1] == {"prompt": "<b><a>"}
    assert json.loads(flowg("tokenize", model, text="<b><a>")) == [96, 95]
