//! Lux programs. They are compiled and never run, so they write nothing; none that could read a URL is compiled.

use std::path::Path;
use std::sync::LazyLock;

use fastrand::Rng;
use flowg_ir::{Bindings, Module};
use flowg_runtime::LuxSource;

use crate::{File, Format, Reached, edge, files, graphs, pick, repository, text};

pub(crate) const FORMAT: Format = Format { name: "lux", quick: 200, seeds: programs, mutate, check };

#[rustfmt::skip]
const VALUES: &[&str] = &[
    "none", "true", "0", "1", "2", "3", "-1", "0.5", "\"\"", "\"é\"", "\"add\"", "[]", "()", "[0]", "[2, 3]", "[-1]", "[1, 0]",
    "[[]]", "(1, 2.5)", "{a: 1}", "f32", "u8", "i64", "bool", "f16", "f64", "sum", "0..3", "3..0", "9223372036854775807",
    "(-9223372036854775807 - 1)", "4294967296", "[65536, 65536]", "zeros([0])", "zeros([0, 3])", "zeros([2, 0], i32)",
    "ones([3])", "ones([3])", "ones([3, 3])", "ones([3, 3])", "ones([2, 3, 4])", "ones([8, 8, 3])", "ones([1, 1, 1, 1])",
    "arange(4)", "arange(3) > 1", "f32(1)", "i32(2)", "u8([1, 2])", "i64([-1])", "ones([3], f16)", "zeros([1099511627776])",
    "nonzero(arange(5) > 1)", "len(nonzero(arange(5) > 1))", "texts([\"a\", \"b\"])", "dates(\"2024-12-31\")",
    "{a: arange(3), b: ones([3])}", "[ones([2]), ones([2])]", "const(arange(3))", "map i in 0..2 { i }",
];

fn read(path: &str) -> String {
    std::fs::read_to_string(repository().join(path)).unwrap()
}

/// Every function that reads a file or a URL has such a name.
fn may_fetch(program: &[u8]) -> bool {
    program.windows(5).any(|word| word == b"read_")
}

pub(crate) fn programs() -> Vec<File> {
    let pages = ["fixtures/lux/cases.md", "docs/lux.md", "docs/stages.md"].map(read);
    let blocks = pages.iter().flat_map(|page| page.split("```lux\n").skip(1));
    let blocks = blocks.map(|rest| File::from(rest.split("```").next().unwrap()));
    let written =
        if crate::setting::<f64>("SECONDS").is_some() { &["fixtures", "examples"][..] } else { &["fixtures"] };
    blocks.chain(files("lux", written)).filter(|program| !may_fetch(program)).collect()
}

/// The module, name and number of parameters of each function that the manual lists.
static FUNCTIONS: LazyLock<Vec<(String, String, usize)>> = LazyLock::new(|| {
    let mut functions = Vec::new();
    for section in read("docs/lux-library.md").split("\n## ").skip(1) {
        let module = section.lines().next().filter(|title| !["Built in", "core"].contains(title)).unwrap_or("");
        for code in section.split('`').skip(1).step_by(2) {
            let name = code.split('(').next().unwrap();
            if !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                let parameters = if code.contains('(') { code.split(',').count() } else { 3 };
                functions.push((module.into(), name.into(), parameters));
            }
        }
    }
    functions
});

/// A program that calls some function with odd arguments.
fn call(rng: &mut Rng) -> File {
    let (module, name, parameters) = pick(rng, &FUNCTIONS);
    let arguments = (0..rng.usize(1..=*parameters).max(rng.usize(1..=*parameters))).map(|index| match rng.u8(..6) {
        0 => edge(rng, 2).to_string(),
        1..4 if index == 0 => pick(rng, &["x", "x[0]", "x.T", "k", "ones([3, 3])", "ones([8, 8, 3])"]).to_string(),
        1 | 2 => pick(rng, &["0", "1", "2", "k", "x"]).to_string(),
        _ => pick(rng, VALUES).to_string(),
    });
    let call = format!("{name}({})", arguments.collect::<Vec<_>>().join(", "));
    let (import, call) = match module.as_str() {
        "" => (String::new(), call),
        _ => (format!("import {module}\n"), format!("{module}.{call}")),
    };
    let rows = pick(rng, &["4", "4", "N"]);
    format!("{import}fn main(x: f32[{rows}, 4], k: i32[{rows}]) {{\n    print({call})\n}}\n").into()
}

fn mutate(rng: &mut Rng, file: &[u8], seeds: &[File]) -> File {
    let other = pick(rng, seeds);
    if rng.u8(..4) == 0 { call(rng) } else { text::mutate(rng, file, other, VALUES) }
}

/// With no services, it can import no model but an `.fg` file.
pub(crate) fn compile(program: &[u8]) -> Option<Module> {
    let source = LuxSource::new("mutant.lux", str::from_utf8(program).ok().filter(|_| !may_fetch(program))?);
    Some(source.compile(&Bindings::new()).ok()?.module().clone())
}

fn check(rng: &mut Rng, path: &Path) -> Reached {
    compile(&std::fs::read(path).unwrap()).map_or(Reached::Refused, |module| graphs::compile(rng, &module))
}
