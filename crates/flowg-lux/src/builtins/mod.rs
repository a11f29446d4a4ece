//! The functions that are written in Rust. docs/lux.md describes each, and `std/core.lux` builds the rest on them.
//! Those whose names start with `_` are for the standard library.

mod arrays;
mod columns;
mod files;
mod folds;
mod language;
mod scalars;
mod sums;
mod transforms;
mod widgets;

use crate::eval::Evaluator;
use crate::fault::Result;
use crate::value::Val;

pub(crate) struct Builtin {
    /// As `sum(x, axis = none)`. With `...` it takes any number of arguments.
    pub(crate) signature: &'static str,
    /// Takes one value for each parameter.
    pub(crate) run: fn(&mut Evaluator, &[Val]) -> Result<Val>,
}

const fn builtin(signature: &'static str, run: fn(&mut Evaluator, &[Val]) -> Result<Val>) -> Builtin {
    Builtin { signature, run }
}

pub(crate) fn all() -> impl Iterator<Item = &'static Builtin> {
    [arrays::ALL, columns::ALL, folds::ALL, language::ALL, files::ALL, scalars::ALL, transforms::ALL, widgets::ALL]
        .into_iter()
        .flatten()
}

impl Builtin {
    pub(crate) fn name(&self) -> &'static str {
        self.signature.split('(').next().unwrap_or_default()
    }

    /// Each with its default, unless it takes any number.
    pub(crate) fn parameters(&self) -> Option<Vec<(&'static str, Option<Val>)>> {
        let list = &self.signature[self.name().len() + 1..self.signature.len() - 1];
        let default = |text: &str| match text {
            "none" => Val::None,
            _ if let Ok(flag) = text.parse() => Val::Bool(flag),
            _ if let Ok(number) = text.parse::<i64>() => Val::int(number),
            _ => Val::Text(text.trim_matches('"').into()),
        };
        let parameter =
            |text: &'static str| text.split_once(" = ").map_or((text, None), |(name, x)| (name, Some(default(x))));
        (list != "...").then(|| list.split_terminator(", ").map(parameter).collect())
    }
}
