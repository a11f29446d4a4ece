//! The folders for the web, `wgsl` and `wasm`: code, weights, a plan, and the ES module and the page that run them.

use std::path::Path;
use std::{fs, io};

use flowg_compile::{Plan, Target};
use flowg_ir::{Dim, Metadata, Module};
use serde::Serialize;

use crate::folder::{KERNELS, PLAN, Range, WEIGHTS, write_padded};
use crate::{Emitter, Error, Output, WasmProgram, WebProgram};

const BINARY: &str = "model.wasm";
/// In a `wgsl` folder, the plan for [`BINARY`].
const FALLBACK: &str = "fallback.json";
/// Its weights, if they are not laid out as the WGSL reads them.
const FALLBACK_WEIGHTS: &str = "fallback.bin";
/// The plan for adapters with optional features, its weights if they differ, and the folder of its kernels.
const FAST: &str = "fast.json";
const FAST_WEIGHTS: &str = "fast.bin";
const FAST_KERNELS: &str = "kernels/fast";

/// The same for every model: all that differs is in JSON files, so no text of a model's becomes code.
const FILES: &[(&str, &str)] = &[
    ("features.js", include_str!("../web/features.js")),
    ("model.d.ts", include_str!("../web/model.d.ts")),
    ("model.js", include_str!("../web/model.js")),
    ("package.json", include_str!("../web/package.json")),
    ("page-classes.js", include_str!("../web/page-classes.js")),
    ("page-form.js", include_str!("../web/page-form.js")),
    ("page-image.js", include_str!("../web/page-image.js")),
    ("page-numbers.js", include_str!("../web/page-numbers.js")),
    ("page-pixels.js", include_str!("../web/page-pixels.js")),
    ("page-prompt.js", include_str!("../web/page-prompt.js")),
    ("page-sound.js", include_str!("../web/page-sound.js")),
    ("page-text.js", include_str!("../web/page-text.js")),
    ("page-types.d.ts", include_str!("../web/page-types.d.ts")),
    ("page-wordpiece.js", include_str!("../web/page-wordpiece.js")),
    ("page.js", include_str!("../web/page.js")),
    ("plan.d.ts", include_str!("../web/plan.d.ts")),
    ("sizes.js", include_str!("../web/sizes.js")),
    ("text.js", include_str!("../web/text.js")),
    ("tokenizer.js", include_str!("../web/tokenizer.js")),
    ("wasm.js", include_str!("../web/wasm.js")),
    ("weights.js", include_str!("../web/weights.js")),
    ("webgpu.js", include_str!("../web/webgpu.js")),
];

#[derive(Serialize)]
struct Manifest<'a> {
    format: &'static str,
    version: u32,
    plan: &'a Plan,
    /// Dimensions that must not be negative in any run.
    assumed: Vec<Dim>,
    /// The file that holds the weights, unless it is [`WEIGHTS`].
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'static str>,
    /// They follow one another in the file, each padded to whole words.
    weights: Vec<Range>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pages: Option<u32>,
    /// What the kernels of [`FAST`] need. Only a plan that has that beside it lists them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    fast: Vec<&'static str>,
    /// The folder of the kernels, unless it is [`KERNELS`].
    #[serde(skip_serializing_if = "Option::is_none")]
    kernels: Option<&'static str>,
    metadata: &'a Metadata,
}

impl<'a> Manifest<'a> {
    /// `sizes` are the bytes of each buffer of weights, in the file's order.
    fn new(
        format: &'static str,
        plan: &'a Plan,
        module: &'a Module,
        sizes: impl Iterator<Item = (usize, u64)>,
    ) -> Self {
        let range = |end: &mut u64, (buffer, bytes): (usize, u64)| {
            let bytes = bytes.next_multiple_of(4);
            Some(Range { buffer, offset: std::mem::replace(end, *end + bytes), bytes })
        };
        let (assumed, weights) = (crate::legal::assumptions(module), sizes.scan(0, range).collect());
        Self {
            format,
            version: 1,
            plan,
            assumed,
            file: None,
            weights,
            pages: None,
            fast: vec![],
            kernels: None,
            metadata: module.metadata(),
        }
    }

    fn write(&self, path: &Path) -> io::Result<()> {
        fs::write(path, serde_json::to_string(self)? + "\n")
    }
}

pub(crate) struct Folder {
    /// Whether it is `wgsl`, and not `wasm`.
    pub(crate) has_kernels: bool,
    pub(crate) page: crate::Page,
}

impl Emitter for Folder {
    fn name(&self) -> &str {
        if self.has_kernels { "wgsl" } else { "wasm" }
    }

    fn suffix(&self) -> Option<&str> {
        Some(if self.has_kernels { ".wgsl" } else { ".wasm" })
    }

    fn compiles(&self) -> bool {
        true
    }

    fn emit(&self, module: &Module, target: &Target, output: Output<'_>) -> Result<(), Error> {
        let Output::Path(path) = output else {
            return Err(Error::Stream(io::Error::other(format!("{} is a folder, so it needs a path", self.name()))));
        };
        let compile = |mut web: Target| {
            web.usual = target.usual.clone();
            let program = WebProgram::compile(module, &web)?;
            program.validate().map(|()| program)
        };
        let plain = self.has_kernels.then(|| compile(WebProgram::target())).transpose()?;
        let fast = self.has_kernels.then(|| compile(WebProgram::target_with_features())).transpose()?;
        let wasm = WasmProgram::compile(module)?;
        Ok(flowg_io::write_folder(path, belongs, |folder| {
            self.page.write(module, folder, path)?;
            write(module, &wasm, plain.as_ref().zip(fast.as_ref()), folder)
        })?)
    }
}

fn belongs(file: &Path) -> bool {
    let kernel = [KERNELS, FAST_KERNELS].iter().any(|folder| file.parent() == Some(Path::new(folder)))
        && file.extension().is_some_and(|extension| extension == "wgsl");
    kernel
        || FILES
            .iter()
            .chain(crate::WINDOW_FILES)
            .map(|(name, _)| *name)
            .chain([
                PLAN,
                WEIGHTS,
                BINARY,
                FALLBACK,
                FALLBACK_WEIGHTS,
                FAST,
                FAST_WEIGHTS,
                crate::page::HTML,
                crate::page::JSON,
            ])
            .any(|name| file == Path::new(name))
}

/// `web` has the kernels for every adapter, and those for one with optional features.
fn write(
    module: &Module,
    wasm: &WasmProgram,
    web: Option<(&WebProgram, &WebProgram)>,
    folder: &Path,
) -> io::Result<()> {
    FILES.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
    fs::write(folder.join(BINARY), wasm.binary())?;
    let (sizes, constants) = (wasm.constants().map(|(at, it)| (at, it.len())), wasm.constants().map(|(_, it)| it));
    let is_apart = web.is_some_and(|(web, _)| !web.constants().eq(constants.clone()));
    let manifest = Manifest {
        pages: Some(wasm.pages()),
        file: is_apart.then_some(FALLBACK_WEIGHTS),
        ..Manifest::new("flowg-wasm", wasm.plan(), module, sizes)
    };
    write_padded(&folder.join(manifest.file.unwrap_or(WEIGHTS)), constants, 4, |_| ())?;
    let Some((web, fast)) = web else { return manifest.write(&folder.join(PLAN)) };

    if is_apart {
        write_padded(&folder.join(WEIGHTS), web.constants(), 4, |_| ())?;
    }
    manifest.write(&folder.join(FALLBACK))?;
    write_kernels(web, &folder.join(KERNELS))?;
    let of = |web| Manifest::new("flowg-wgsl", WebProgram::plan(web), module, web.part_sizes());
    Manifest { fast: fast.features(), ..of(web) }.write(&folder.join(PLAN))?;
    if fast.features().is_empty() {
        return Ok(());
    }
    let file = (!fast.constants().eq(web.constants())).then_some(FAST_WEIGHTS);
    if let Some(file) = file {
        write_padded(&folder.join(file), fast.constants(), 4, |_| ())?;
    }
    write_kernels(fast, &folder.join(FAST_KERNELS))?;
    Manifest { file, kernels: Some(FAST_KERNELS), ..of(fast) }.write(&folder.join(FAST))
}

fn write_kernels(web: &WebProgram, folder: &Path) -> io::Result<()> {
    fs::create_dir(folder)?;
    let mut kernels = web.plan().kernels.iter().zip(web.sources());
    kernels.try_for_each(|(kernel, source)| fs::write(folder.join(format!("{}.wgsl", kernel.name)), source))
}
