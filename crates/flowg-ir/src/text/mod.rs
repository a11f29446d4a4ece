//! The text form, described in `docs/ir.md`.

pub(crate) mod op;
mod parse;
mod print;
pub(crate) mod scan;

use crate::{Module, Result};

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
