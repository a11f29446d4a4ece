//! The IR's own two stored forms.

use flowg_compile::Target;
use flowg_ir::Module;

use crate::{Emitter, Error, Output};

/// Text in a stream is for reading, so it leaves out the weights when there are more than this. A file has them all.
const STREAMED_BYTES: usize = 16 << 20;

pub(crate) struct Binary;

impl Emitter for Binary {
    fn name(&self) -> &str {
        "fg"
    }

    fn suffix(&self) -> Option<&str> {
        Some(".fg")
    }

    fn emit(&self, module: &Module, _: &Target, output: Output<'_>) -> Result<(), Error> {
        match output {
            // Saving renames a new file into place, which must not befall a pipe or a device.
            Output::Path(path) if path.is_file() || !path.exists() => Ok(module.save(path)?),
            _ => Err(Error::Stream(std::io::Error::other("fg needs the path of a regular file"))),
        }
    }
}

pub(crate) struct Text;

impl Emitter for Text {
    fn name(&self) -> &str {
        "text"
    }

    fn emit(&self, module: &Module, _: &Target, output: Output<'_>) -> Result<(), Error> {
        let bytes: usize = module.constants().iter().map(|constant| constant.data().len()).sum();
        let brief = matches!(output, Output::Stream(_)) && bytes > STREAMED_BYTES;
        output.write(|out| out.write_all(if brief { module.to_brief_text() } else { module.to_text() }.as_bytes()))
    }
}
