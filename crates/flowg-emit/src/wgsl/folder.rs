//! The folder: kernels, weights, `plan.json`, and the ES module and the page that run them.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use flowg_compile::{Plan, Target};
use flowg_ir::{Dim, Metadata, Module};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use rayon::prelude::*;
use serde::Serialize;

use super::WebProgram;
use crate::folder::{KERNELS, PLAN, Range, WEIGHTS};
use crate::{Emitter, Error, Output};

/// The same for every model: all that differs is in `plan.json`, so no text of a model's becomes code.
const FILES: &[(&str, &str)] = &[
    ("index.html", include_str!("../../web/index.html")),
    ("model.d.ts", include_str!("../../web/model.d.ts")),
    ("model.js", include_str!("../../web/model.js")),
    ("package.json", include_str!("../../web/package.json")),
    ("page.js", include_str!("../../web/page.js")),
    ("plan.d.ts", include_str!("../../web/plan.d.ts")),
    ("sizes.js", include_str!("../../web/sizes.js")),
    ("text.js", include_str!("../../web/text.js")),
    ("tokenizer.js", include_str!("../../web/tokenizer.js")),
    ("webgpu.js", include_str!("../../web/webgpu.js")),
];

#[derive(Serialize)]
struct Manifest<'a> {
    format: &'static str,
    version: u32,
    plan: &'a Plan,
    /// Dimensions that must not be negative in any run.
    assumed: Vec<Dim>,
    /// They follow one another in the file, each padded to whole words.
    weights: Vec<Range>,
    metadata: &'a Metadata,
}

pub(crate) struct Folder;

impl Emitter for Folder {
    fn name(&self) -> &str {
        "wgsl"
    }

    fn suffix(&self) -> Option<&str> {
        Some(".wgsl")
    }

    fn compiles(&self) -> bool {
        true
    }

    fn emit(&self, module: &Module, target: &Target, output: Output<'_>) -> Result<(), Error> {
        let Output::Path(path) = output else {
            return Err(Error::Stream(io::Error::other("wgsl is a folder, so it needs a path")));
        };
        let program = WebProgram::compile(module, target)?;
        program.plan.kernels.par_iter().zip(&program.sources).try_for_each(|(kernel, source)| {
            validate(source)
                .map_err(|cause| Error::Unsupported(vec![format!("kernel {} is not valid WGSL: {cause}", kernel.name)]))
        })?;
        Ok(flowg_io::write_folder(path, belongs, |folder| write(&program, module, folder))?)
    }
}

/// With no optional capability, as on any WebGPU device.
fn validate(source: &str) -> Result<(), String> {
    let module = naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
    let mut validator = Validator::new(ValidationFlags::all(), Capabilities::empty());
    validator.validate(&module).map(drop).map_err(|error| error.emit_to_string(source))
}

fn belongs(file: &Path) -> bool {
    let kernel =
        file.parent() == Some(Path::new(KERNELS)) && file.extension().is_some_and(|extension| extension == "wgsl");
    kernel || FILES.iter().map(|(name, _)| *name).chain([PLAN, WEIGHTS]).any(|name| file == Path::new(name))
}

fn write(program: &WebProgram, module: &Module, folder: &Path) -> io::Result<()> {
    FILES.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
    fs::create_dir(folder.join(KERNELS))?;
    for (kernel, source) in program.plan.kernels.iter().zip(&program.sources) {
        fs::write(folder.join(KERNELS).join(format!("{}.wgsl", kernel.name)), source)?;
    }
    let (mut out, mut weights, mut end) = (BufWriter::new(File::create(folder.join(WEIGHTS))?), Vec::<Range>::new(), 0);
    program.weights(|buffer, offset, bytes| {
        let range = if offset == 0 {
            weights.push_mut(Range { buffer, offset: end, bytes: 0 })
        } else {
            weights.last_mut().expect("a buffer starts at 0")
        };
        (range.bytes, end) = (range.bytes + bytes.len() as u64, end + bytes.len() as u64);
        out.write_all(bytes)
    })?;
    out.flush()?;
    let (plan, assumed, metadata) = (&program.plan, crate::legal::assumptions(module), module.metadata());
    let manifest = Manifest { format: "flowg-wgsl", version: 1, plan, assumed, weights, metadata };
    fs::write(folder.join(PLAN), serde_json::to_string(&manifest)? + "\n")
}
