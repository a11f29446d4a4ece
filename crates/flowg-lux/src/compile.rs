//! From a source to a program, in as many attempts as it takes to find its floats and what its files may vary in.

use std::collections::BTreeMap;

use flowg_ir::{Bindings, DType, Module, Tensor, Type};

use crate::effects::{Decoder, Read};
use crate::eval::{Evaluator, Openness};
use crate::fault::Fault;
use crate::labels::Labels;
use crate::source::Stamp;
use crate::syntax::Language;
use crate::{Error, ErrorKind, Source};

/// The most axes of files that are tried one by one, if not all can be left open.
const TRIED_AXES: usize = 24;

/// A compiled program. Its module has one function, `main`.
#[derive(Clone)]
pub struct Program {
    module: Module,
    inputs: Vec<(String, Type)>,
    data: Vec<Tensor>,
    /// Which of the data is a video's frame.
    frame: Option<usize>,
    source: Source,
    sizes: Bindings,
    stamps: Vec<(String, Option<Stamp>)>,
    /// The axes of its files that it uses, with their lengths.
    axes: Vec<(String, usize)>,
    has_texts: bool,
    /// Whether its loops publish what they print.
    prints_live: bool,
    /// Whether it reads integers that have no empty cell.
    has_integers: bool,
    /// Whether it holds something of a file that no input shows, such as its length.
    skips_files: bool,
    /// A URL whose secrets it prints or writes.
    leak: Option<String>,
}

fn float_outputs(module: &Module) -> Vec<DType> {
    let main = &module.functions()[0];
    main.outputs().iter().map(|(_, output)| main.ty(*output).dtype()).filter(|dtype| dtype.is_float()).collect()
}

impl Evaluator {
    fn compiled(&mut self, sizes: &Bindings) -> Result<Program, Error> {
        let mut ports = Vec::new();
        let built = self.program(sizes, &mut ports).and_then(|results| {
            let stores = self.stores()?;
            let built = self.faults.is_empty().then(|| self.module_of(&ports, &results, &stores));
            let wants_f64 = self.wants_f64.get();
            let checked = self.check_the_rest();
            // What nothing calls has no say in that.
            self.wants_f64.set(wants_f64);
            checked.and_then(|()| built.unwrap_or_else(|| Err(Fault::echo())))
        });
        let inputs = self.types_of(&ports);
        let (module, data) = self.verdict(built).map_err(|error| error.with_inputs(&inputs))?;
        let (effects, lookups) = (&self.recorder.effects, &self.sources.lookups);
        let is_whole = |(read, data): (&Read, &Tensor)| {
            matches!(read.decoder, Decoder::Columns(_))
                && read.meaning == Some(Labels::None)
                && data.dtype() == DType::I64
        };
        Ok(Program {
            has_integers: effects.reads.iter().zip(&data).any(is_whole),
            module,
            inputs,
            data,
            frame: effects.reads.iter().position(|read| read.decoder == Decoder::Frame),
            source: self.source.clone(),
            sizes: sizes.clone(),
            stamps: self.source.stamps(),
            axes: self.sources.used_axes.clone(),
            has_texts: !lookups.needs_known_texts
                && (lookups.spells || effects.reads.iter().any(|x| x.meaning.is_none())),
            prints_live: !effects.sections.is_empty(),
            skips_files: self.sources.skips_files,
            leak: self.sources.leak.clone(),
        })
    }
}

impl Source {
    /// Compiles it, with these sizes in the types of its inputs fixed.
    pub fn compile(&self, sizes: &Bindings) -> Result<Program, Error> {
        self.compile_with(sizes, &Openness::default())
    }

    /// Lux's plain numbers are f32, unless the program turns out to compute in f64.
    fn compile_with(&self, sizes: &Bindings, openness: &Openness) -> Result<Program, Error> {
        let start = |float| {
            Evaluator::new(self.clone(), float, openness.clone())
                .map_err(|x| Error::new(ErrorKind::Compile, &x.0.message))
        };
        let mut evaluator = start(if self.language == Language::Lux { DType::F32 } else { DType::F64 })?;
        let program = evaluator.compiled(sizes);
        if evaluator.needs_f64(program.as_ref().ok().map(Program::module)) {
            drop((program, evaluator));
            return start(DType::F64)?.compiled(sizes);
        }
        program
    }
}

impl Program {
    /// The graph. What the program prints, writes and checks is further outputs, which `flowg-runtime` acts on.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The inputs that `main` declares. Those for the files that it reads follow them.
    pub fn inputs(&self) -> &[(String, Type)] {
        &self.inputs
    }

    /// The inputs for the files that it reads.
    pub fn data(&self) -> &[Tensor] {
        &self.data
    }

    /// Whether a file that it has read has changed since.
    pub fn is_stale(&self) -> bool {
        self.stamps.iter().any(|(path, stamp)| Stamp::of(path) != *stamp)
    }

    /// Whether it runs once for each frame of a video.
    #[doc(hidden)]
    pub fn reads_frames(&self) -> bool {
        self.frame.is_some()
    }

    /// The [data](Self::data) for the next frame of that video, if there is one.
    #[doc(hidden)]
    pub fn next_data(&self) -> Result<Option<Vec<Tensor>>, Error> {
        let Some(at) = self.frame else { return Ok(None) };
        Ok(self.source.next_frame()?.map(|frame| [&self.data[..at], &[frame], &self.data[at + 1..]].concat()))
    }

    /// Refuses a program that may not be handed on, since it holds the password or the query of a URL.
    pub fn check_secrets(&self) -> Result<(), Error> {
        let Some(url) = &self.leak else { return Ok(()) };
        let cause =
            "the program prints or writes the password or the query of this URL, so a compiled one would hold it";
        Err(Error::new(ErrorKind::Denied, format!("{}: {url}: {cause}", self.source.name())))
    }

    /// The graph without what shows a loop's prints during a run, if it has that.
    #[doc(hidden)]
    pub fn without_live_prints(&self) -> Result<Option<Module>, Error> {
        let openness = Openness { defers_prints: true, ..Openness::default() };
        self.prints_live.then(|| Ok(self.source.compile_with(&self.sizes, &openness)?.module)).transpose()
    }

    /// The program with an input for all that it holds of its files, so that a later run can tell if they differ.
    pub fn standalone(&self) -> Result<Self, Error> {
        if !self.skips_files {
            return Ok(self.clone());
        }
        self.source.compile_with(&self.sizes, &Openness { checks_all: true, ..Openness::default() })
    }

    /// The graph of a [standalone](Self::standalone) program for files of any sizes and texts, but for those that it
    /// needs to know while it is compiled.
    pub fn dynamic(&self) -> Module {
        let (openness, module) = self.with_open_shapes();
        let openness = Openness { nulls: true, ..openness };
        let with_nulls = self.has_integers.then(|| self.source.compile_with(&self.sizes, &openness).ok()).flatten();
        with_nulls
            .map(|program| program.module)
            .filter(|own| float_outputs(own) == float_outputs(&module))
            .unwrap_or(module)
    }

    /// The graph for as many sizes and texts as it can take, and which those are.
    fn with_open_shapes(&self) -> (Openness, Module) {
        let (mut openness, mut module) = (Openness { checks_all: true, ..Openness::default() }, self.module.clone());
        let mut open = |axes: Vec<(&String, &String)>, texts: bool| {
            let mut wider = Openness { texts: texts || openness.texts, ..openness.clone() };
            wider.symbols.extend(axes.into_iter().map(|(axis, symbol)| (axis.clone(), symbol.clone())));
            let found = self.source.compile_with(&self.sizes, &wider);
            found.map(|program| (openness, module) = (wider, program.module)).is_ok()
        };
        if self.has_texts {
            open(vec![], true);
        }
        if self.axes.is_empty() || open(self.axes.iter().map(|(axis, _)| (axis, axis)).collect(), false) {
            return (openness, module);
        }
        // An axis that cannot vary alone may do so together with the others of its length.
        let mut tied: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (axis, len) in self.axes.iter().take(TRIED_AXES) {
            if self.axes.len() == 1 || !open(vec![(axis, axis)], false) {
                tied.entry(len).or_default().push(axis);
            }
        }
        for axes in tied.values().filter(|axes| axes.len() > 1) {
            open(axes.iter().map(|&axis| (axis, axes[0])).collect(), false);
        }
        (openness, module)
    }
}
