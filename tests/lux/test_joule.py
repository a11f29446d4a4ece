"""Joule's numeric core, and energy budgets. Each program in fixtures/joule is Rust too, which is the reference."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from desk import ROOT, Desk, RefusedError, exact, refuses, same

PROGRAMS = sorted((ROOT / "fixtures/joule").glob("*.joule"))


def prints(desk: Desk, source: str, *flags: str, name: str = "case.joule") -> str:
    return desk.flowg("run", desk.write(name, source), "--device", desk.device, *flags).strip()


def refusal(desk: Desk, source: str, name: str = "case.joule") -> str:
    with pytest.raises(RefusedError) as caught:
        prints(desk, source, name=name)
    return str(caught.value)


@pytest.fixture(scope="module", params=PROGRAMS, ids=lambda path: path.stem)
def program(request, tmp_path_factory) -> tuple[Path, str]:
    binary = tmp_path_factory.mktemp("rust") / "program"
    subprocess.run(["rustc", "-Awarnings", "--edition=2021", "-o", binary, request.param], check=True, cwd=ROOT)
    return request.param, subprocess.run([binary], check=True, capture_output=True, text=True).stdout


def test_programs_print_what_rust_prints(desk, program):
    assert desk.flowg("run", program[0], "--device", desk.device) == program[1]


@pytest.mark.vulkan
def test_inputs_and_results(desk):
    source = """
        fn first_above(xs: &[f64], limit: f64) -> i64 {
            for (at, x) in xs.iter().enumerate() { if x > limit { return at as i64; } }
            -1
        }
        fn main(xs: &[f64], k: [i32; 4]) -> (i64, Vec<i32>, Vec<f64>) {
            let mut large = Vec::new();
            for x in xs { if x > 1.0 { large.push(x); } }
            (first_above(xs, 1.0), k.map(|n| n / 3 + n % 3), large)
        }"""
    xs, k = np.random.default_rng(1).normal(size=40), np.int32([7, -7, 2, -11])
    np.save(desk.folder / "xs.npy", xs)
    desk.save("k.npy", k=k)
    prints(desk, source, "--input=xs=xs.npy", "--input=k=k.npy", "--output-dir=out")
    found = [np.load(path) for path in sorted(desk.folder.glob("out/*"))]
    exact(found, np.argmax(xs > 1), np.int32(np.trunc(k / 3) + np.fmod(k, 3)), xs[xs > 1])


def test_blocks_by_indentation_and_files_as_saved(host):
    source = """
struct Span:
    low: f64
    high: f64

impl Span:
    fn widen(mut self, by: f64):
        self.high = self.high + by

fn sign(x: i32) -> i32:
    if x < 0:
        return -1
    else if x == 0:
        return 0
    1

fn main() -> i32:
    let mut span = Span { low: 0.0, high: 1.0 }
    for i in -1..3:
        if sign(i) > 0:
            span.widen(0.25)
    println("width", span.high - span.low)
    return 0
"""
    assert prints(host, source) == "width 1.5"
    assert prints(host, "\ufeff" + source.replace("\n", "\r\n").replace("    ", "\t"), name="CASE.JOULE") == "width 1.5"


def test_a_long_match(host):
    arms = "".join(f"{key} => {key * key}," for key in range(100))
    source = f"for x in [99, 100, 3, -1, 7] {{ let y = match x {{ {arms} 100 => continue, _ => break }}; println(y); }}"
    assert prints(host, source).split() == ["9801", "9"]


def test_the_library(host):
    source = """
        use std::math::complex::Complex;
        use std::{math, statistics};
        mod tools { pub fn twice(x: f64) -> f64 { 2.0 * x } }
        fn main() -> [f64; 9] {
            let (data, z) = ([1.0, 2.0, 6.0, 11.0], Complex::new(1.0, -2.0));
            let v = math::linear::Vector::new(data);
            let doubled = parallel for x in data { tools::twice(x) };
            let kept = doubled |> filter(|x| x > 3.0) |> fold(0.0, |a, x| a + x);
            [statistics::std_dev(data), statistics::median(data), z.mul(z.conj()).re, z.abs(),
             v.add(v).scale(0.5).norm(), kept, math::atan2(1.0, -2.0), math::pow(math::E, 0.5),
             math::clamp(math::trunc(-2.5), -9.0, 9.0)]
        }"""
    data = np.array([1.0, 2.0, 6.0, 11.0])
    prints(host, source, "--output-dir=out")
    wanted = [data.std(), 4, 5, 5**0.5, np.linalg.norm(data), 38, np.arctan2(1, -2), np.exp(0.5), -2]
    same([np.load(host.folder / "out/output_0.npy")], wanted, within=1e-15)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("let x = [i32::MAX][0] + 1;", "overflows i32"),
        ("let x = i32::MAX + 1;", "overflows i32"),
        ("let x = [0usize][0] - 1;", "overflows u64"),
        ("let x = -[i8::MIN][0];", "overflows i8"),
        ("let x = [1i64 << 32][0].pow(2);", "overflows i64"),
        ("let x = 1 / [0][0];", "divides by zero"),
        ("let x = 1u8 << [8][0];", "shifts a u8 by 8 bits"),
        ("let a = [1, 2]; for i in -1i32..1 { a[i]; }", "outside an array of 2"),
        ("let mut a = [[1, 2]]; a[0][2] = 1;", "outside an array of 2"),
        ("let mut v = vec![1]; if v[0] > 1 { v.push(2); } v[1];", "outside a vector"),
        ("let mut v = vec![1]; for i in 0..70000 { v.push(i); }", "--set capacity=N"),
        ("let x = [1][0].checked_div(0).unwrap();", "`unwrap` met a `None`"),
        ('assert_eq!([1][0], 2, "it was {}", 1);', "it was 1"),
        ("match [3][0] { 1 => {} }", "no arm"),
    ],
)
def test_a_panic_fails_the_run_at_its_line(host, code, cause):
    error = refusal(host, f'fn main() {{\n    println!("before");\n    {code}\n    println!("after");\n}}')
    assert cause in error
    assert "case.joule:3" in error
    assert host.out == "before\n"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("trait Shape { fn area(self) -> f64; }", "does not cover traits"),
        ("struct P; impl Display for P {}", "does not cover traits"),
        ("actor Counter { count: i32 }", "does not cover actors"),
        ("async fn get() {}", "does not cover `async`"),
        ("effect Log { fn log(); }", "does not cover effects"),
        ("use std::collections::HashMap;", "does not cover `std::collections::HashMap`"),
        ("enum List { More(Box<List>), End }", "does not cover the type `Box`"),
        ("fn f(x: &mut i32) -> &mut i32 { x }", "does not cover a `&mut`"),
        ("let mut n = 0; let f = || n += 1;", "a closure that changes"),
        ("#[energy_budget(max_watts = 5.0)] fn f() {}", "does not cover `max_watts`"),
        ("fn f(n: i32) -> i32 { if n < 2 { n } else { f(n - 1) } } let x = f([9][0]);", "recursion"),
        ("let x = 1; x = 2;", "`x` cannot change"),
        ("let x = 1.0 + 2i32;", "expected {float}, found i32"),
        ("let mut it = (0..5).map(|x| x); it.any(|x| x == 2);", "an iterator that a `mut` variable holds"),
        ("let x: u8 = 256;", "256 does not fit in u8"),
        ("fn f() -> i32 { 1; }", "expected i32, found ()"),
        ('let s = format!("{}", 1);' + "let s = s + s;" * 60 + "println(s);", "steps"),
        ("let x = " + "(" * 300 + "1" + ")" * 300, "nests too deep"),
        ("let x = 1" + " + 1" * 2000, "nests too deep"),
    ],
    ids=lambda text: text[:30],
)
def test_refusals_name_their_line(host, code, cause):
    error = refusal(host, f"// A comment\n{code}\n")
    assert cause in error
    assert "case.joule:2" in error


def joules(error: str) -> list[float]:
    scales = {"": 1, "m": 1e-3, "µ": 1e-6, "n": 1e-9, "p": 1e-12}
    return [
        float(amount) * scales[prefix] for amount, prefix in re.findall(r"([\d.]+) ([mµnp]?)J", error.splitlines()[0])
    ]


def test_an_estimate_is_the_priors_price_of_the_work(host):
    """docs/energy.md has the prices: 2.3 pJ for an operation, and 160 for a byte."""
    source = "{}\nfn square(a: f32[N, N]) {{ a @ a }}\nprint(sum(square(f32(iota([100, 100])))) > 0)"
    wanted = 2 * 100**3 * 2.3e-12 + 3 * 4 * 100**2 * 160e-12
    for spelling in ["@energy(< 20uJ)", "#[energy_budget(max_joules = 0.00002)]", "@energy_budget(20.microjoules)"]:
        error = refusal(host, source.format(spelling), "case.lux")
        assert joules(error) == pytest.approx([wanted, 2e-5], rel=5e-3)
        assert "`square` is over its energy budget" in error
    assert prints(host, source.format("@energy(< 24uJ)"), name="case.lux") == "true"


@pytest.mark.parametrize(
    "loop",
    ["for _ in 0..COUNT { x = step(x); }", "let mut i = 0; while i < COUNT { x = step(x); i = i + 1; }"],
)
def test_a_budget_counts_every_iteration_even_if_nothing_calls_it(host, loop):
    source = "fn step(x: f64) -> f64 { x * x + 0.25 }\n@energy(< 1uJ)\nfn orbit(mut x: f64) -> f64 { LOOP x }"
    source = source.replace("LOOP", loop)
    assert prints(host, source.replace("COUNT", "1000")) == ""
    small, large = (joules(refusal(host, source.replace("COUNT", str(count))))[0] for count in [10**6, 10**8])
    assert small >= 2 * 2.3e-12 * 10**6
    assert large == pytest.approx(100 * small, rel=1e-2)


def test_a_budget_needs_a_bound(host):
    for loop in ["while x > 1.0 { x = x / 2.0; }", "for _ in 0..x as i32 { x = x / 2.0; }"]:
        error = refusal(host, f"@energy(< 1J)\nfn halve(mut x: f64) -> f64 {{\n{loop}\nx }}")
        assert "the loop at case.joule:3 has no bound" in error
    assert "over its" in refusal(host, "@energy(< 1pJ)\nfn add(a: i32, b: i32) -> i32 { a + b }\nlet x = add(1, 2);")
    host.write("free.lux", "@energy(< 1uJ)\nfn main(x: f32[N]) { sum(x) }")
    host.flowg("run", "free.lux", "--random-inputs", "--dim", "N=100", "--device", "cpu")
    refuses("over its energy budget", lambda: host.flowg("run", "free.lux", "--random-inputs", "--dim", "N=100000"))
    refuses("grows with the size N", lambda: host.flowg("compile", "free.lux", "--emit", "fg"))


def test_a_compiled_program_prints_the_same(host):
    host.flowg("compile", PROGRAMS[0], "--emit", "fg", "-o", "stored.fg")
    assert host.flowg("run", "stored.fg", "--device", "cpu") == host.flowg("run", PROGRAMS[0], "--device", "cpu")


def test_a_builder_leaves_its_receiver(host):
    source = """struct P { x: i32 }
        impl P { fn with(mut self, v: i32) -> P { self.x += v; self } }
        fn main() { let mut p = P { x: 1 }; let q = p.with(5); println!("{} {}", p.x, q.x); }"""
    assert prints(host, source) == "1 6"
