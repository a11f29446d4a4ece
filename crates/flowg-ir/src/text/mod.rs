//! The text form, described in `docs/ir.md`.

pub(crate) mod op;
mod parse;
mod print;
pub(crate) mod scan;

use crate::tables::{Declared, Tables};
use crate::{Body, Error, Module, Op, Result, Type};
use scan::Scanner;

const VERSION: u32 = 1;

impl Module {
    /// The whole module as text, which [`Module::from_text`] reads back to an equal module.
    pub fn to_text(&self) -> String {
        print::Printer::new(self, true).to_string()
    }

    /// The text form without large constants and long metadata lists, for reading rather than parsing.
    #[doc(hidden)]
    pub fn to_brief_text(&self) -> String {
        print::Printer::new(self, false).to_string()
    }

    /// Parses and verifies the text form.
    ///
    /// ```
    /// let module = flowg_ir::Module::from_text(
    ///     r#"flowg 1
    ///        symbol N min=1
    ///        function "double" {
    ///          %x = input "x" : f32[N]
    ///          %y = add(%x, %x)
    ///          output "y" %y
    ///        }"#,
    /// )?;
    /// assert!(module.to_text().contains("%1 = add(%0, %0) : f32[N]"));
    /// # Ok::<(), flowg_ir::Error>(())
    /// ```
    pub fn from_text(text: &str) -> Result<Self> {
        parse::module(text.strip_prefix('\u{feff}').unwrap_or(text))
    }
}

/// What `parse` makes of a whole text.
pub(crate) fn parse_all<T>(text: &str, parse: impl FnOnce(&mut Scanner<'_>) -> Result<T>) -> Result<T> {
    let mut scanner = Scanner::new(text);
    parse(&mut scanner).and_then(|value| if scanner.at_end() { Ok(value) } else { Err(scanner.expected("the end")) })
}

/// Reads a type as it prints, such as `f32[N, 4]`.
impl std::str::FromStr for Type {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_all(text, |scanner| scanner.ty()).map_err(|error| Error::invalid(format!("type {text:?}"), error.cause()))
    }
}

impl Op {
    /// The operation of a name, with its attributes as the text form spells them. In those, `@N` is a constant or a
    /// state slot of `module`, or one of `bodies`.
    ///
    /// ```
    /// use flowg_ir::{Module, Op, ReduceOp};
    ///
    /// let op = Op::from_text("reduce", "sum axis=1", &Module::new(), vec![])?;
    /// assert_eq!(op, Op::Reduce { op: ReduceOp::Sum, axis: 1 });
    /// assert_eq!(op.attributes_text().as_deref(), Some("sum axis=1"));
    /// # Ok::<(), flowg_ir::Error>(())
    /// ```
    pub fn from_text(name: &str, attributes: &str, module: &Module, bodies: Vec<Body>) -> Result<Self> {
        let declared = Declared { customs: Vec::new(), bodies };
        let parse = |s: &mut Scanner<'_>| {
            op::parse(name, s, module, &declared)?.ok_or_else(|| s.error("there is no such operation"))
        };
        parse_all(attributes, parse)
            .map_err(|error| Error::invalid(format!("{name} {attributes}").trim_end(), error.cause()))
    }

    /// Its attributes as the text form spells them, unless it has bodies or is custom.
    pub fn attributes_text(&self) -> Option<String> {
        (self.bodies().is_empty() && !matches!(self, Self::Custom(_))).then(|| op::attributes(self, &Tables::default()))
    }
}
