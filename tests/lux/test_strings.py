"""The module `strings` against pandas, from the source and as a compiled program that meets other texts."""

import re

import numpy as np
import pandas as pd
import pytest
from desk import refuses

FIRST = ["  Oslo ", "oslo", None, "Straße 12, Köln", "a,b,,c", "İstanbul", "x", "ΟΔΟΣ", "tab\there", "Rome-7", "Oslo"]
OTHER = ["Bern 3", None, None, " 日本,東京 ", "OSLO", "--x--", "zz,9", "oslo"]
CASES = {
    "lower(s)": lambda s: s.str.lower(),
    "upper(s)": lambda s: s.str.upper(),
    "length(s)": lambda s: s.str.len().astype("Int32"),
    "strip(s)": lambda s: s.str.strip(),
    'strip(s, "- O", "left")': lambda s: s.str.lstrip("- O"),
    'strip(s, side = "right")': lambda s: s.str.rstrip(),
    "pad(s, 7)": lambda s: s.str.pad(7),
    'pad(s, 5, "right", "é")': lambda s: s.str.pad(5, "right", "é"),
    'contains(s, "slo")': lambda s: s.str.contains("slo", regex=False, na=False),
    r'contains(s, "(?i)^o.*o$|\\d", regex = true)': lambda s: s.str.contains(r"(?i)^o.*o$|\d", na=False),
    'starts_with(s, "O")': lambda s: s.str.startswith("O", na=False),
    'ends_with(s, "lo")': lambda s: s.str.endswith("lo", na=False),
    'count(s, ",")': lambda s: s.str.count(",").astype("Int32"),
    'count(s, "[a-z]+", true)': lambda s: s.str.count("[a-z]+").astype("Int32"),
    'find(s, "l")': lambda s: s.str.find("l").astype("Int32"),
    'replace(s, ",", "$1", most = 2)': lambda s: s.str.replace(",", "$1", 2),
    r'replace(s, "(\\w)(\\w+)", "$2$1", regex = true)': lambda s: s.str.replace(r"(\w)(\w+)", r"\2\1", regex=True),
    r'extract(s, "(\\d+)")': lambda s: s.str.extract(r"(\d+)")[0],
    "slice(s, 1, -1)": lambda s: s.str.slice(1, -1),
    "slice(s, -3)": lambda s: s.str.slice(-3),
    'split_part(s, ",", 1)': lambda s: s.str.split(",").str[1],
    "split_part(s, none, -1)": lambda s: s.str.split().str[-1],
    'concat(["<", s, strings.upper(s)[::-1]], "|")': lambda s: "<|" + s + "|" + s.str.upper()[::-1].to_numpy(),
    'concat([strings.strip(s), "#", n, s])': lambda s: s.str.strip() + "#" + (7 * s.index).astype(str) + s,
    'lower(strings.strip(s)) == "oslo"': lambda s: s.str.strip().str.lower() == "oslo",
    "upper(s) < s": lambda s: s.str.upper() < s,
}


def save(desk, texts):
    column = pd.Series(texts, dtype=object)
    pd.DataFrame({"s": column.astype("string"), "n": 7 * column.index}).to_parquet(desk.folder / "in.parquet")
    return column


def cells(column):
    return [None if pd.isna(cell) else cell for cell in column]


def compiled(desk, source):
    desk.flowg("compile", desk.write("case.lux", source), "--emit", "fg", "-o", "case.fg")
    return lambda: desk.flowg("run", "case.fg", "--device", desk.device, "--allow-read", ".", "--allow-write", ".")


def test_each_function(host):
    def check(column):
        found = pd.read_parquet(host.folder / "out.parquet")
        for at, (text, peer) in enumerate(CASES.items()):
            assert cells(found[f"c{at}"]) == (cells(peer(column)) if len(column) else []), text

    fields = ", ".join(f"c{at}: strings.{text}" for at, text in enumerate(CASES))
    source = f'import strings\nlet {{s, n}} = read_table("in.parquet")\nwrite("out.parquet", {{{fields}}})'
    column = save(host, FIRST)
    host.prints(source)
    check(column)
    run = compiled(host, source)
    for texts in (OTHER, FIRST, []):
        column = save(host, texts)
        run()
        check(column)


@pytest.mark.vulkan
def test_results_sort_group_and_join_as_text(desk):
    source = """import strings
        import table
        let rows = read_table("in.parquet")
        let towns = {town: strings.lower(strings.strip(rows.s)), n: rows.n}
        let found = table.join(towns, {town: texts(["oslo", "x", "bern 3"]), land: texts(["NO", "?", "CH"])}, "town")
        let groups = table.group_by({key: strings.concat([found.land, found.town], "/")}, "key")
        print(groups.keys.key, groups.count, sort(towns.town)[0])"""
    save(desk, FIRST)
    assert desk.prints(source) == "[?/x, NO/oslo] [1, 3] a,b,,c"
    run = compiled(desk, source)
    save(desk, OTHER)
    assert run() == "[CH/bern 3, NO/oslo] [1, 2] --x--\n"


def test_columns_with_more_pairs_than_can_be_listed(host):
    def check(seed):
        a, b = (
            pd.Series(np.random.default_rng(seed + at).integers(9000, size=5000)).map("t{}".format) for at in (0, 1)
        )
        pd.DataFrame({"a": a, "b": b, "n": a.index}).to_csv(host.folder / "in.csv", index=False)
        return list((a + b)[a.index % 3 == 0]), list(a + b[::-1].to_numpy())

    start = 'import strings\nlet all = read_table("in.csv")\nlet some = all[all.n % 3 == 0]\n'
    aligned, reverse = (
        start + f'write("out.csv", {{c: strings.concat([{x}])}})' for x in ("some.a, some.b", "all.a, all.b[::-1]")
    )
    for source, expected in zip((aligned, reverse), check(0), strict=True):
        host.prints(source)
        assert host.read("out.csv").split()[1:] == expected
    run = compiled(host, aligned)
    expected, _ = check(2)
    run()
    assert host.read("out.csv").split()[1:] == expected


def test_a_computed_number_that_is_new_is_refused(host):
    host.write("in.csv", "n\n1\n2\n")
    run = compiled(host, 'import strings\nprint(strings.of(2 * read_table("in.csv").n))')
    host.write("in.csv", "n\n2\n2\n1\n")
    assert run() == "[4, 4, 2]\n"
    host.write("in.csv", "n\n1\n3\n")
    refuses("compile it again", run)


def test_numbers_and_dates_from_texts_and_back(host):
    source = """import strings
        let {a, d, t} = read_table("in.csv", types = {a: "text", d: "text", t: "text"})
        let (numbers, days) = (strings.to_number(a, strict = false), strings.to_date(d, "%d.%m.%y"))
        let times = strings.to_time(t, zone = "Europe/Oslo")
        print(numbers, sum(numbers), strings.to_integer(a, strict = false), days, times)
        let plain = read_table("more.csv")
        print(strings.concat([strings.of(plain.x, 1), plain.day, plain.n], " "))"""
    host.write("in.csv", 'a,d,t\n"1,200",31.01.24,2024-07-01 12:00\nsome,NA,2024-01-01T00:00Z\n2.5,,\n')
    host.write("more.csv", "x,day,n\n0.26,2024-02-29,7\n,2024-03-01,8\n")
    assert host.prints(source).splitlines() == [
        "[1200, NaN, 2.5] 1202.5 [1200, null, null] [2024-01-31, null, null]"
        " [2024-07-01T12:00:00+02:00, 2024-01-01T01:00:00+01:00, null]",
        "[0.3 2024-02-29 7, null]",
    ]
    run = compiled(host, source)
    host.write("in.csv", "a,d,t\n9007199254740993,01.02.99,1999-02-01\n")
    host.write("more.csv", "x,day,n\n-4,1999-01-01,-1\n")
    assert run().splitlines() == [
        "[9007199254740992] 9007199254740992 [9007199254740993] [1999-02-01] [1999-02-01T00:00:00+01:00]",
        "[-4.0 1999-01-01 -1]",
    ]


def test_plain_texts_give_plain_values(host):
    assert (
        host.prints("""import strings
        let name = strings.lower(strings.concat(["A", 1, 2.5], "_"))
        print(record([name], [3])["a_1_2.5"], zeros([strings.length("né")]), strings.to_number("5%"))
        print(strings.upper(["b", "a"]))
        print(strings.extract("a", "(b)"), strings.to_date("13/01/2024") + 1, strings.of(arange(3) * 5) == "10")""")
        == "3 [0, 0] 0.05\n[B, A]\nnull 2024-01-14 [false, false, true]"
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("lower([1, 2])", "expected"),
        ('contains("a", "(", true)', "unclosed group"),
        ('extract("a", "a")', "no group 1"),
        ('replace("a", "(a)", "$1st", true)', 'no group "1st"'),
        ('pad("a", 1 << 40)', "at most 4096"),
        ('split_part("a", "", 0)', "separator is empty"),
        ('to_number(["1", "1x", "NA"])', '"1x" is no number'),
        ('to_integer(["1.5"])', '"1.5" is no whole number'),
        ('to_date(["01/02/2024"])', "order of day and month"),
        ('to_time(["2024-10-27 02:30"], zone = "Europe/Oslo")', "is no time in Europe/Oslo"),
        ('to_time(["2024-01-01T00:00Z"])', "without a zone"),
    ],
)
def test_what_is_refused(host, call, cause):
    refuses(cause, lambda: host.prints(f"import strings\nprint(strings.{call})"))


def test_random_patterns_match_as_in_python(host):
    rng, patterns = np.random.default_rng(0), []
    while len(patterns) < 150:
        pattern = "".join(rng.choice(["a", "b", ".", "(a|b)", "[^a]", "b*", "a+?", "^", "$", "é", r"\d"], 3))
        patterns.append(pattern)
    texts = ["", "ab", "ba7", "éb", "aab"]
    listed = ", ".join(f'"{text}"' for text in texts)
    calls = ", ".join('strings.contains(x, "{}", true)'.format(pattern.replace("\\", "\\\\")) for pattern in patterns)
    [found] = host.evaluate("strings", f"let x = texts([{listed}])\n(stack([{calls}]),)")
    assert found.tolist() == [[bool(re.search(pattern, text)) for text in texts] for pattern in patterns]
