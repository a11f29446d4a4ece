"""Chat templates against Jinja2 under `transformers`."""

import json
import random
import time

import pytest
from command import flowg
from jinja import CHATS, ODD, renderings, said, verdict
from server import serving
from tiny import write_gguf

# Each line is an expression, or a piece of a template if it starts with a brace and a percent sign.
PIECES = r"""
data, data | string, data ~ '', [none, true, (1,), (), 1.0, 1e-5, 1e16, 123456789012345678.0, -0.0], 1e-7, 0.1 + 0.2
data | tojson, data | tojson(indent=2), data | tojson(indent='\t', sort_keys=true), data | tojson(true), {} | tojson(indent=0)
data | tojson(ensure_ascii=true, separators=(',', ':')), {1: 2, none: 0, true: 1.5} | tojson, '\x7f\x08' | tojson
text | trim, text | trim('O\x1f'), text.strip(), text.lstrip('Où'), text.rstrip(), text | length, text[3:7], text[::-1], text[-2]
text.split(), text.split(None, 2), text.rsplit(None, 1), text.rsplit(' ', maxsplit=2), text.split(sep='é'), ''.split(','), ' '.split()
text.find('é'), text.rfind('é', 0, 12), text.index('<', -25), text.count('é'), text.count(''), text.find('', 99), text.find('?', 2, 1)
text.startswith(('a', 'Où')), text.startswith('est', 3), text.endswith('est', 0, 6), text.partition('?'), text.rpartition('#')
text.removeprefix('Où'), text.removesuffix('x'), 'a\r\nb\x0bc\u2028\n'.splitlines(), 'a\r\nb\r'.splitlines(true), text.replace('é', '', 1)
text.title(), text | title, text.capitalize(), text | capitalize, text.swapcase(), 'Straße'.casefold(), text | upper, text.lower()
'é'.center(6, '*'), 'éa'.center(5), 'é' | center(4), 'é'.ljust(3), 'é'.rjust(3, '0'), '-7'.zfill(4), text | wordcount
'12'.isdigit(), '½'.isdigit(), '²'.isdigit(), '²'.isdecimal(), '٣'.isdecimal(), '\x1f'.isspace(), 'é'.isalpha(), ''.isalpha()
'%s=%d' % ('é', 3), '%.2f' % 2.5, '{}:{:>4}'.format('é', 2), '{a}'.format(a=1), '%05d' | format(42), 7 % 3, -7 % 3, -7 // 2, 7 / 2, 2 ** 10
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> ', first=true), text | truncate(12), text | truncate(9, true, '…', 0)
missing | length, missing | list, missing | default('d'), none | default('d'), '' | default('d', true), 0 | d(1, boolean=true), missing | string
missing | default(none), missing | trim, none | trim, missing | join(','), missing | items | list, missing ~ 'a', none ~ 1, 1 in missing
missing is iterable, none is iterable, 1 is iterable, text is iterable, data is sequence, text is sequence, none is sequence, missing is sequence
true is number, true is integer, 1.0 is float, data is mapping, namespace() is mapping, text is string, none is none, range is callable, 1 is callable
data.items is defined, data.items is callable, data['items'], data.keys() | list, data.values() | list, data.get('x', 1), data.get('x'), data.x is defined
data | items | list, data | dictsort, data | list, data | length, data | first, data.items() | map('first') | list, dict(b=1, a=2), data.copy()
[1, 2].index(2), [1, 1].count(1), [1, 2] + [3], [1] * 2, ([1] + [2])[1:] | tojson, [1, 2][5] is defined, [] | first is defined, [3, 1][::-1]
[1.0, 1e-5, none] | join('|'), messages | join(',', attribute='role'), [1, 2] | join, ', '.join(['a', 'b']), ['b', 'A', 'a'] | sort, [1, 2] | sum
not ([] | select), not ([0] | reject | list), none | selectattr('a') | list, messages | map(attribute='x', default=1) | list, ['a', 'A'] | unique | list
messages | selectattr('role', 'in', ['user']) | map(attribute='role') | first, messages | rejectattr('name', 'defined') | list | length
2.5 | round, 3.14159 | round(2), 7 | round, '12' | int, 'x' | int, '1.5' | int, 1.9 | int, '1e3' | float, none | int, '0x1f' | int(base=16), ' 1_0 ' | int, 'x' | float(2), 'x' | int(-1), -3 | abs, true + 1, 1 == 1.0, true == 1
'"' + (text | safe), (text | safe) + '<', (text | safe) ~ '<', text | e, text | e | e, (data | tojson | safe) | trim + '&', 1 + 2
text | replace('é', 1), 12 | replace(1, 'x'), text | replace('é', 'e', 1), text | reverse, text | list | last, text | first, text | urlencode
bos_token, eos_token, pad_token, image_token, unk_token is defined, tools is none, documents is none, add_generation_prompt
'a' if false, 'a' if missing else 'b', '' or 0, 'a' and [], 1 < 2 < 3, 'b' > 'a', 'é' in text, 'x' not in data, "a" 'b', '\u00e9\x41\101\d'
{% for a, b in [(1, 2), (3, 4)] if a %}{{ loop.index }}{{ loop.last }}{{ loop.previtem }}{{ loop.cycle('a', 'b') }}{% else %}none{% endfor %}
{% for x in [1, 2, 3] | select('odd') %}{{ loop.length }}{{ loop.revindex }}{{ loop.last }}{% if x == 3 %}{% break %}{% endif %}{{ x }}{% endfor %}
{% set g = [1, 2] | map('string') %}{{ g | first }}{{ g | list }}{{ g | list }}{% set j = joiner('+') %}{{ j() }}a{{ j() }}b
{% set n = namespace(items=[], x=1) %}{% for i in range(3) %}{% set n.items = n.items + [i] %}{% set y = i %}{% endfor %}{{ n.items }}{{ y }}
{% macro m(a, b=2) %}{{ a }}{{ b }}{{ caller() if caller }}{% endmacro %}{{ m(1) }}{{ m(b=3) }}{{ m(1) + '<' }}{% call m(0) %}c{% endcall %}{{ m is callable }}
{%- generation -%} {% set inner = 1 %}a {%endgeneration%}{{ inner }}{% filter upper %}é{% endfilter %}{% raw %}{{ a }}{% endraw %}{# no #}
""".strip().splitlines()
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
    filters += " title capitalize lower reverse sort unique|list items|list abs round min max sum dictsort wordcount"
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
        {"call": number % len(calls), "x": value("ttttttifbldn"), "a": [value("ttiin") for _ in range(rng.randint(0, 3))]}
        for number in range(4000)
    ]
    outcomes = list(renderings(template, [(CHATS[0][0], {}, case) for case in cases]))
    wrong = [(calls[case["call"]], case, *both) for case, both in zip(cases, outcomes, strict=True) if verdict(*both) == "WRONG"]
    assert not wrong, "\n".join(map(str, wrong))
    assert sum(verdict(*both) == "equal" for both in outcomes) > 1000


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_white_space_and_line_ends(end):
    template = "  {% if true %}\n a\n  {#- c #}\n\t{%+ if true +%}\n{{ 'b\nc' -}}\n {% endif %}\n{% endif %}\nd\n\n"
    [(want, got)] = renderings(template.replace("\n", end), CHATS[:1])
    assert got == want


@pytest.mark.parametrize(
    "piece", ["missing.a", "'a' + missing", "'a' + 1", "missing | tojson", "[].append(1)", "'a'.index('b')", "none | length"]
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
    model = write_gguf(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": "{{ strftime_now('%-d %b %Y %H%Z') }}"})
    monkeypatch.setenv("TZ", "EAST-13")
    with serving(model, "--device", "ref") as server:
        before, (_, answer), after = time.time(), server.post("/apply-template", messages=CHATS[0][0]), time.time()
    assert answer["prompt"] in [time.strftime("%-d %b %Y %H", time.gmtime(now + 13 * 3600)) for now in (before, after)]


@pytest.mark.parametrize("step", ["n.a ~ n.a", "n.a + n.a", "n.a.center(9 ** 19)", "[n.a, n.a]", "(n.a | safe) + n.a"])
def test_a_template_that_grows_without_end_is_refused(tmp_path, step):
    loop = f"{{% set n = namespace(a='a') %}}{{% for _ in range(999) %}}{{% set n.a = {step} %}}{{% endfor %}}{{{{ n.a }}}}"
    with serving(write_gguf(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": loop}), "--device", "ref") as server:
        assert server.post("/apply-template", messages=CHATS[0][0])[0] == 400


def test_a_gguf_files_template_knows_its_special_tokens(tmp_path):
    ids = {"tokenizer.ggml.padding_token_id": 96, "tokenizer.ggml.eos_token_id": 95}
    metadata = ids | {"tokenizer.chat_template": "{{ bos_token + pad_token + eos_token }}"}
    model = write_gguf(tmp_path / "m.gguf", metadata=metadata, controls=["<a>", "<b>"])
    with serving(model, "--device", "ref") as server:
        assert server.post("/apply-template", messages=CHATS[0][0])[1] == {"prompt": "<b><a>"}
    assert json.loads(flowg("tokenize", model, text="<b><a>")) == [96, 95]
