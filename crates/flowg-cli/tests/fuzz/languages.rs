//! Programs in JMax and Joule. Neither can name a file.

use std::path::Path;

use fastrand::Rng;
use flowg_ir::Bindings;
use flowg_runtime::LuxSource;

use crate::{File, Format, Reached, files, graphs, pick, repository, text};

pub(crate) mod jmax {
    use super::*;

    #[rustfmt::skip]
    const VALUES: &[&str] = &[
        "0", "1", "2", "-1", "0.5", "1e308", "nan", "inf", "true", "\"é\"", "\"x^2\"", "[]", "[[]]", "[1, 2]",
        "[1, 2; 3, 4]", "(1:3)", "(3:1)", "eye(3)", "zeros(0)", "ones(3)'", "end", "sum", "(\\x -> x)", "randn(2)", "break", "return",
    ];

    pub(crate) const FORMAT: Format = Format {
        name: "jm",
        quick: 30,
        seeds: || seeds("jm"),
        mutate: |rng, file, seeds| mutate(rng, file, seeds, VALUES),
        check,
    };
}

pub(crate) mod joule {
    use super::*;

    #[rustfmt::skip]
    const VALUES: &[&str] = &[
        "0", "1", "-1", "0.5", "255u8", "u64::MAX", "i64::MIN", "true", "\"é\"", "\"{:é^9.2?}\"", "()", "[]", "[0; 3]",
        "(1, 2.5)", "vec![1, 2]", "Vec::new()", "None", "Some(1)", "(0..3)", "|x| x", "f32", "usize", "Self", "self", "_", "break",
        "continue", "return", "panic!()", "loop {}", "&mut", "@energy(< 1nJ)",
    ];

    pub(crate) const FORMAT: Format = Format {
        name: "joule",
        quick: 30,
        seeds: || seeds("joule"),
        mutate: |rng, file, seeds| mutate(rng, file, seeds, VALUES),
        check,
    };
}

fn seeds(ending: &str) -> Vec<File> {
    let (page, fence) =
        (std::fs::read_to_string(repository().join("docs/languages.md")).unwrap(), format!("```{ending}\n"));
    let blocks = page.split(&fence).skip(1).map(|rest| File::from(rest.split("```").next().unwrap()));
    blocks.chain(files(ending, &["fixtures"])).collect()
}

fn mutate(rng: &mut Rng, file: &[u8], seeds: &[File], values: &[&str]) -> File {
    let other = pick(rng, seeds);
    text::mutate(rng, file, other, values)
}

/// The path's ending tells the language.
fn check(rng: &mut Rng, path: &Path) -> Reached {
    let program = LuxSource::open(path).and_then(|source| source.compile(&Bindings::new()));
    program.map_or(Reached::Refused, |program| graphs::compile(rng, program.module()))
}
