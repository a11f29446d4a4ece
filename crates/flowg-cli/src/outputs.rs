//! What no output of a command may overwrite.

use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail};
use flowg_ir::files;

/// Enough of a file to tell a GGUF model or a secret key.
const HEAD_BYTES: u64 = 64;

fn head(path: &Path) -> Vec<u8> {
    let mut head = Vec::new();
    if path.is_file() {
        _ = std::fs::File::open(path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head));
    }
    head
}

/// Refuses an output that is, or is a folder around, a file that this command has read: the model, its shards and
/// external data, what it imports, and its inputs.
pub(crate) fn spare_inputs(output: &Path) -> Result<()> {
    let target = files::destination(output);
    match files::inputs().iter().find(|input| input.starts_with(&target)) {
        Some(input) => bail!(
            "{}: writing there would overwrite the input {}; name another output",
            output.display(),
            input.display()
        ),
        None => Ok(()),
    }
}

pub(crate) fn spare_keys(output: &Path) -> Result<()> {
    if String::from_utf8_lossy(&head(output)).contains("flowg-secret-key-") {
        bail!("{}: writing there would overwrite a secret key", output.display());
    }
    Ok(())
}

/// Refuses an output that is an input, a file of the folder `model`, a secret key or a GGUF model.
pub(crate) fn protect(model: &Path, output: &Path) -> Result<()> {
    spare_keys(output).and_then(|()| spare_inputs(output))?;
    let lost = match (model.canonicalize(), output.canonicalize()) {
        (Ok(model), Ok(output)) if output.starts_with(&model) => "the input",
        _ if head(output).starts_with(b"GGUF") => "a GGUF model",
        _ => return Ok(()),
    };
    bail!("{}: writing there would overwrite {lost}; name another output", output.display())
}
