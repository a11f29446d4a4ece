//! ONNX models.
//!
//! Most models have one dynamic graph for all inputs, with symbols for their sizes: [`Source::general`]. Where the value of an
//! input decides a shape that has no bound, [`Source::particular`] gives a graph specialized to one set of inputs.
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

use flowg_io::Datum;
use flowg_ir::trace::{Expr, Result, Tracer};
use flowg_ir::{Bindings, Bytes, Constant, DType, Module, Op, Symbol, Tensor};
use node::Item;
use onnx_protobuf::{Message, ModelProto};
pub use ports::Port;
use ports::{Layout, Namer};
use tensors::{Element, Store};
use walk::Scope;

pub use crate::General;
use crate::error::{Fault, InFile, refuse, require};
use crate::general::pinned;
use crate::{Error, Parts};

/// Models of earlier versions must list their initializers as inputs, and runtimes let no run replace those.
const FIRST_WITH_DEFAULTS: i64 = 4;

/// Whether a file starts as an ONNX model does: with its IR version, then another field of a model.
pub fn is_onnx(head: &[u8]) -> bool {
    matches!(head, [0x08, 1..=0x7f, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42 | 0x72, ..])
}

/// A model that is parsed, and whose operators are all supported.
pub struct Source {
    path: PathBuf,
    /// The path again, if external data may lie beside it.
    on_disk: Option<PathBuf>,
    /// Without the initializers of the main graph.
    model: ModelProto,
    initializers: Vec<(String, (Element, Tensor))>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    symbols: Vec<Symbol>,
}

type Named<'g> = (String, Expr<'g>);

/// What a graph takes upon itself beyond the dynamic one.
#[derive(Clone, Copy, Default)]
struct Reach {
    computes_axes: bool,
    narrow_ports: bool,
    defaults: Defaults,
}

/// What becomes of the inputs that have defaults.
#[derive(Clone, Copy, Default, PartialEq)]
enum Defaults {
    #[default]
    Constants,
    DeclaredInputs,
    /// Inputs of their defaults' own shapes.
    FixedInputs,
}

/// A model's graph, specialized to one set of inputs. It may give wrong results for any others.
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
        Self::parse(path, &file, Some(path.into()), vec![]).map_err(|fault| fault.in_file(path))
    }

    /// Reads a model that has no external data. Errors call it `path`.
    pub fn from_bytes(path: impl AsRef<Path>, file: Bytes) -> crate::Result<Self> {
        Self::from_parts(path, Parts { skeleton: file, weights: vec![] })
    }

    /// Reads what [`Self::to_parts`] gave. With no weights, the skeleton is a whole model.
    pub fn from_parts(path: impl AsRef<Path>, parts: Parts) -> crate::Result<Self> {
        Self::parse(path.as_ref(), &parts.skeleton, None, parts.weights).map_err(|fault| fault.in_file(path.as_ref()))
    }

    /// The initializers of the main graph, and the model with empty ones in their place and without its notes.
    pub fn to_parts(&self) -> crate::Result<Parts> {
        let mut model = ModelProto { doc_string: String::new(), metadata_props: vec![], ..self.model.clone() };
        let graph = model.graph.mut_or_insert_default();
        graph.value_info.clear();
        for node in &mut graph.node {
            (node.doc_string, node.metadata_props) = Default::default();
        }
        let store = Store::new(self.on_disk.clone());
        let mut write = || {
            walk::inline_external_data(&mut model, &store)?;
            for (name, (element, tensor)) in &self.initializers {
                let empty = tensors::to_proto(name, *element, &Tensor::from_bytes(tensor.dtype(), [0], vec![])?);
                model.graph.mut_or_insert_default().initializer.push(empty);
            }
            model.write_to_bytes().map_err(|cause| Fault::Unsupported(cause.to_string()))
        };
        let skeleton = write().map_err(|fault| fault.in_file(&self.path))?.into();
        Ok(Parts { skeleton, weights: self.initializers.iter().map(|(_, (_, tensor))| tensor.clone()).collect() })
    }

    fn parse(path: &Path, file: &Bytes, on_disk: Option<PathBuf>, weights: Vec<Tensor>) -> Result<Self> {
        let mut model: ModelProto = wire::parse(file, wire::Kind::Model)?;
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
        require!([0, initializers.len()].contains(&weights.len()), "its weights are not those of its graph");
        for ((name, (_, tensor)), weight) in initializers.iter_mut().zip(weights) {
            require!(tensor.dtype() == weight.dtype(), "the weight {name:?} is not of its declared type");
            *tensor = weight;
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
        Ok(Self { path: path.into(), on_disk, model, initializers, inputs, outputs, symbols })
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

    /// The dynamic graph for all inputs whose sizes agree with `fixed` and meet the module's assumptions, if there is one.
    pub fn general(&self, fixed: &Bindings) -> crate::Result<General> {
        self.for_all_inputs(fixed, Reach::default(), true)
    }

    /// The same with the weights as the file has them: none is folded into another constant.
    pub fn unfolded(&self, fixed: &Bindings) -> crate::Result<General> {
        self.for_all_inputs(fixed, Reach::default(), false)
    }

    /// Whether a run in another runtime may replace an input's default.
    pub fn has_defaults(&self) -> bool {
        self.model.ir_version >= FIRST_WITH_DEFAULTS && self.inputs.iter().any(Port::has_default)
    }

    /// A graph for a runtime that cannot import again. Unlike [`Self::general`], it computes the axes and lengths that
    /// inputs give.
    ///
    /// `for_onnx` keeps all ports. Narrow values are then taken and given as f32, and the metadata `onnx.port_types`
    /// lists their types. `onnx.defaults` lists the inputs that have defaults, which are constants of the same names.
    #[doc(hidden)]
    pub fn exported(&self, fixed: &Bindings, for_onnx: bool) -> crate::Result<General> {
        let import = |defaults| {
            self.for_all_inputs(fixed, Reach { computes_axes: true, narrow_ports: for_onnx, defaults }, true)
        };
        let keeps_defaults = for_onnx && self.has_defaults();
        let mut graph = match import(if keeps_defaults { Defaults::DeclaredInputs } else { Defaults::Constants })? {
            General::Undetermined(_) if keeps_defaults => import(Defaults::FixedInputs)?,
            graph => graph,
        };
        let General::Graph(module) = &mut graph else { return Ok(graph) };
        let inputs = || self.inputs.iter().filter(|port| !port.has_default() || keeps_defaults && port.is_plain());
        let codes: Vec<_> = inputs().chain(&self.outputs).map(|port| port.narrow_code().unwrap_or(0)).collect();
        if codes.iter().any(|&code| code != 0) {
            module.metadata_mut().set("onnx.port_types", codes);
        }
        let mut names = Vec::new();
        for (port, default) in inputs().filter_map(|port| Some((port, self.default_of(port)?))) {
            module.add_constant(Constant::new(port.name(), default.clone()));
            names.push(port.name().to_owned());
        }
        if !names.is_empty() {
            module.metadata_mut().set("onnx.defaults", names);
        }
        Ok(graph)
    }

    fn default_of(&self, port: &Port) -> Option<&Tensor> {
        self.initializers
            .iter()
            .find(|(name, _)| port.has_default() && name == port.name())
            .map(|(_, (_, tensor))| tensor)
    }

    fn for_all_inputs(&self, fixed: &Bindings, reach: Reach, folds: bool) -> crate::Result<General> {
        let is_taken = |port: &Port| port.is_plain() || reach.narrow_ports && port.narrow_code().is_some();
        let import = || {
            let tracer = Tracer::new(&pinned(&self.symbols, fixed)?)?;
            if let Some(port) = self.outputs.iter().find(|port| !is_taken(port)) {
                refuse!(Undetermined, "output {port} is no plain tensor");
            }
            let entropy = tracer.push(Op::Entropy, &[]);
            let (results, layouts) = self.lower(&tracer, reach, entropy, |port| match self.default_of(port) {
                None => port.dynamic(&tracer, fixed, reach.narrow_ports).map(Some),
                Some(_) if reach.defaults == Defaults::Constants || !port.is_plain() => Ok(None),
                Some(default) => {
                    Ok(Some(port.with_default(&tracer, fixed, default, reach.defaults == Defaults::FixedInputs)))
                }
            })?;
            if !layouts.iter().all(|layout| layout.is_plain()) {
                refuse!(Undetermined, "an output is no plain tensor");
            }
            for (name, input, default) in tracer.consulted() {
                tracer.set_origin(&name);
                let is_default = input.eq(tracer.constant(&name, default));
                tracer.require(is_default, "this input decides a shape, so it must have its default");
            }
            tracer.finish_with(&results, folds)
        };
        General::of(import(), &self.path)
    }

    /// The graph for the named inputs. What decides a shape or a branch is computed here, by the interpreter.
    pub fn particular(&self, given: &[(String, Datum)]) -> crate::Result<Particular> {
        let import = || {
            if let Some((name, _)) = given.iter().find(|(name, _)| self.inputs.iter().all(|port| port.name() != name)) {
                refuse!(Malformed, "there is no input {name:?}");
            }
            let (tracer, mut inputs) = (Tracer::new(&[])?, Vec::new());
            // Noise may decide a shape, so the run must see what the import has seen.
            let entropy = match walk::draws_entropy(&self.model) {
                true => {
                    let bits = Tensor::from_bytes(DType::U32, [0; 0], flowg_ir::entropy().to_le_bytes().to_vec())?;
                    tracer.input("#entropy", bits.ty(), Some(inputs.push_mut(bits).clone()))
                }
                false => tracer.literal(0, DType::U32),
            };
            let (results, layouts) = self.lower(&tracer, Reach::default(), entropy, |port| {
                match given.iter().find(|(name, _)| name == port.name()) {
                    Some((_, datum)) => port.specialized(&tracer, datum, &mut inputs).map(Some),
                    None if port.has_default() => Ok(None),
                    None if port.declared.has_optional_type() => Ok(Some(Item::Absent)),
                    None => refuse!(Malformed, "input {port} is missing"),
                }
            })?;
            Ok(Particular { module: tracer.finish(&results)?, inputs, layouts })
        };
        import().map_err(|fault: Fault| fault.in_file(&self.path))
    }

    /// The tensors that the outputs are made of, with distinct names, and how to put those together again.
    fn lower<'g>(
        &'g self,
        tracer: &'g Tracer,
        reach: Reach,
        entropy: Expr<'g>,
        mut input: impl FnMut(&Port) -> Result<Option<Item<'g>>>,
    ) -> Result<(Vec<Named<'g>>, Vec<Layout>)> {
        let scope = Scope::root(entropy, Store::new(self.on_disk.clone()), &self.model, reach.computes_axes);
        for (name, stored) in &self.initializers {
            scope.define(name, Item::constant(tracer, name, stored.clone()));
        }
        for port in &self.inputs {
            input(port)?.into_iter().for_each(|item| scope.define(port.name(), item));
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
        Ok((results, layouts))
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
