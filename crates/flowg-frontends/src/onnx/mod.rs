//! ONNX models.
//!
//! Most models have one graph for all inputs, with symbols for their sizes: [`Source::general`]. Where the value of an
//! input decides a shape that has no bound, [`Source::particular`] gives the graph for one set of inputs.
//!
//! ```no_run
//! use flowg_frontends::onnx::{General, Source};
//!
//! let source = Source::open("model.onnx")?;
//! match source.general(&flowg_ir::Bindings::new())? {
//!     General::Graph(module) => println!("{}", module.to_brief_text()),
//!     General::Undetermined(reason) => println!("it needs its inputs: {reason}"),
//! }
//! # Ok::<(), flowg_frontends::Error>(())
//! ```

mod node;
mod ops;
mod order;
mod pb;
mod ports;
mod tensors;
mod walk;
mod wire;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::draft::{Draft, Result};
use flowg_io::Datum;
use flowg_ir::{Bindings, Bytes, Module, Symbol, Tensor};
use node::Item;
use onnx_protobuf::ModelProto;
pub use ports::Port;
use ports::{Layout, Namer};
use tensors::{Element, Store};
use walk::Scope;

use crate::Error;
pub use crate::General;
use crate::error::{Fault, refuse, require};

/// The metadata key of a list of dimensions, none of which may be negative in a run.
pub const ASSUMPTIONS_KEY: &str = "sizes.assumed";

/// Whether a file starts as an ONNX model does: with its IR version, then another field of a model.
pub fn is_onnx(head: &[u8]) -> bool {
    matches!(head, [0x08, 1..=0x7f, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42 | 0x72, ..])
}

/// A model that is parsed, and whose operators are all supported.
pub struct Source {
    path: PathBuf,
    file: Bytes,
    /// The path again, if external data may lie beside it.
    on_disk: Option<PathBuf>,
    has_external_data: bool,
    /// Without the initializers of the main graph.
    model: ModelProto,
    initializers: Vec<(String, (Element, Tensor))>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    symbols: Vec<Symbol>,
}

/// What a graph takes upon itself beyond the general one.
#[derive(Clone, Copy, Default)]
struct Reach {
    computes_axes: bool,
    narrow_ports: bool,
}

/// A model's graph for one set of inputs. It may give wrong results for any others.
pub struct Particular {
    module: Module,
    inputs: Vec<Tensor>,
    layouts: Vec<Layout>,
}

impl Particular {
    /// The module, with one function: `main`.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// What to run `main` on.
    pub fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    /// The model's outputs, from the results of `main`.
    pub fn outputs(&self, results: Vec<Tensor>) -> Vec<Datum> {
        let mut results = results.into_iter();
        self.layouts.iter().map(|layout| layout.assemble(&mut results)).collect()
    }
}

impl Source {
    /// Reads a model, and maps its external data.
    pub fn open(path: impl AsRef<Path>) -> crate::Result<Self> {
        let path = path.as_ref();

        let file = Bytes::map(path).map_err(Error::Unreadable)?;
        Self::parse(path, file, Some(path.into())).map_err(|fault| fault.in_file(path))
    }

    /// Reads a model that has no external data. Errors call it `path`.
    pub fn from_bytes(path: impl AsRef<Path>, file: Bytes) -> crate::Result<Self> {
        Self::parse(path.as_ref(), file, None).map_err(|fault| fault.in_file(path.as_ref()))
    }

    fn parse(path: &Path, file: Bytes, on_disk: Option<PathBuf>) -> Result<Self> {
        let mut model: ModelProto = wire::parse(&file, wire::Kind::Model)?;
        file.release(0..file.len());
        require!(model.graph.is_some(), "it holds no graph, so it is cut short or is no ONNX model");
        require!(!model.opset_import.is_empty(), "it names no operator set, so it is cut short or is no ONNX model");
        walk::check_operators(&model)?;

        let (store, graph) = (Store::new(on_disk.clone()), model.graph.mut_or_insert_default());
        let mut initializers = Vec::new();
        for mut proto in std::mem::take(&mut graph.initializer) {
            let raw = std::mem::take(&mut proto.raw_data);
            initializers.push((proto.name.clone(), store.read_with(&proto, raw)?));
        }
        for proto in std::mem::take(&mut graph.sparse_initializer) {
            initializers.push((proto.values.name.clone(), store.read_sparse(&proto)?));
        }
        let defaults: HashSet<_> = initializers.iter().map(|(name, _)| name).collect();
        let mut namer = Namer::default();
        let inputs = graph.input.iter().map(|info| namer.port("input", info, defaults.contains(&info.name)));
        let inputs = inputs.collect::<Result<_>>()?;
        let symbols = namer.symbols.clone();
        let outputs = graph.output.iter().map(|info| namer.port("output", info, false)).collect::<Result<_>>()?;
        let has_external_data = store.used_files();
        Ok(Self { path: path.into(), file, on_disk, has_external_data, model, initializers, inputs, outputs, symbols })
    }

    /// The model file, unless weights lie in other files.
    pub fn self_contained(&self) -> Option<&Bytes> {
        (!self.has_external_data).then_some(&self.file)
    }

    /// The inputs, with and without defaults.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The symbols in the shapes of the inputs.
    pub fn symbols(&self) -> &[Symbol] {
        &self.symbols
    }

    /// The graph for all inputs whose sizes agree with `fixed` and meet [`ASSUMPTIONS_KEY`], if there is one.
    pub fn general(&self, fixed: &Bindings) -> crate::Result<General> {
        self.for_all_inputs(fixed, Reach::default())
    }

    /// A graph for a runtime that cannot import again. Unlike [`Self::general`], it computes the axes and lengths that
    /// inputs give, and cannot refuse those that are out of range. With `narrow_ports`, it takes and gives narrow
    /// values as f32, and the metadata `onnx.port_types` lists their types.
    #[doc(hidden)]
    pub fn exported(&self, fixed: &Bindings, narrow_ports: bool) -> crate::Result<General> {
        let mut graph = self.for_all_inputs(fixed, Reach { computes_axes: true, narrow_ports })?;
        let ports = self.inputs.iter().filter(|port| !port.has_default()).chain(&self.outputs);
        let codes: Vec<_> = ports.map(|port| port.narrow_code().unwrap_or(0)).collect();
        if let General::Graph(module) = &mut graph
            && codes.iter().any(|&code| code != 0)
        {
            module.metadata_mut().set("onnx.port_types", codes);
        }
        Ok(graph)
    }

    fn for_all_inputs(&self, fixed: &Bindings, reach: Reach) -> crate::Result<General> {
        let is_taken = |port: &Port| port.is_plain() || reach.narrow_ports && port.narrow_code().is_some();
        let import = || {
            let symbols = Draft::pinned(&self.symbols, fixed)?;
            if let Some(port) = self.outputs.iter().find(|port| !is_taken(port)) {
                refuse!(Undetermined, "output {port} is no plain tensor");
            }
            let (module, layouts) = self.import(Draft::dynamic(), reach, &symbols, |draft, port| {
                (!port.has_default()).then(|| port.general(draft, fixed, reach.narrow_ports)).transpose()
            })?;
            if !layouts.iter().all(|layout| layout.is_plain()) {
                refuse!(Undetermined, "an output is no plain tensor");
            }
            Ok(module)
        };
        General::of(import(), &self.path)
    }

    /// The graph for the named inputs. What decides a shape or a branch is computed here, by the interpreter.
    pub fn particular(&self, given: &[(String, Datum)]) -> crate::Result<Particular> {
        let import = || {
            if let Some((name, _)) = given.iter().find(|(name, _)| self.inputs.iter().all(|port| port.name() != name)) {
                refuse!(Malformed, "there is no input {name:?}");
            }
            let mut inputs = Vec::new();
            let (module, layouts) = self.import(Draft::default(), Reach::default(), &[], |draft, port| match given
                .iter()
                .find(|(name, _)| name == port.name())
            {
                Some((_, datum)) => port.particular(draft, datum, &mut inputs).map(Some),
                None if port.has_default() => Ok(None),
                None if port.declared.has_optional_type() => Ok(Some(Item::Absent)),
                None => refuse!(Malformed, "input {port} is missing"),
            })?;
            Ok(Particular { module, inputs, layouts })
        };
        import().map_err(|fault: Fault| fault.in_file(&self.path))
    }

    fn import(
        &self,
        draft: Draft,
        reach: Reach,
        symbols: &[Symbol],
        mut input: impl for<'g> FnMut(&'g Draft, &Port) -> Result<Option<Item<'g>>>,
    ) -> Result<(Module, Vec<Layout>)> {
        let store = Store::new(self.on_disk.clone());
        let scope = Scope::root(&draft, &store, &self.model, reach.computes_axes);
        for (name, stored) in &self.initializers {
            scope.define(name, Item::constant(&draft, name, stored.clone()));
        }
        for port in &self.inputs {
            input(&draft, port)?.into_iter().for_each(|item| scope.define(port.name(), item));
        }
        scope.lower_all(&self.model.graph.node)?;
        let mut results = Vec::new();
        let mut output = |port: &Port| {
            let layout = scope.lookup(port.name()).and_then(|item| port.output(item, reach.narrow_ports, &mut results));
            layout.map_err(|fault| fault.within(format_args!("output {:?}", port.name())))
        };
        let layouts = self.outputs.iter().map(&mut output).collect::<Result<_>>()?;
        // A graph may list one value as several outputs, but a function's results have distinct names.
        let mut names = HashSet::new();
        for (index, (name, _)) in results.iter_mut().enumerate() {
            while !names.insert(name.clone()) {
                *name = format!("{name}#{index}");
            }
        }
        Ok((draft.finish(symbols, &results)?, layouts))
    }
}

/// Reads a `.pb` file: a tensor, or the sequence or optional that `port` takes.
pub fn read_pb(path: &Path, port: Option<&Port>) -> crate::Result<Datum> {
    let file = Bytes::map(path).map_err(Error::Unreadable)?;
    pb::decode(&file, port.map_or(Default::default(), |port| &port.declared)).map_err(|fault| fault.in_file(path))
}

/// Writes a `.pb` file.
pub fn write_pb(path: &Path, name: &str, datum: &Datum) -> std::result::Result<(), flowg_io::Error> {
    flowg_io::write_file(path, |out| pb::encode(name, datum, out))
}
