//! An ONNX or PyTorch model inside the `.fg` file of its graph, for the inputs that the graph does not serve.
//!
//! The metadata holds the model without its weights. One more function gives those, from the graph's own constants
//! wherever it can, so that the file is hardly larger.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, OnceLock};

use flowg_frontends::{Parts, onnx, torch};
use flowg_io::Datum;
use flowg_ir::{Bindings, Builder, ConstId, Constant, Dim, Interpreter, Module, Op, Precision, Tensor, Value};

use crate::model::{Form, Origin};
use crate::{Call, Error, Model, Result};

const WEIGHTS: &str = "source.weights";
const FORMAT_KEY: &str = "source.format";
const SKELETON_KEY: &str = "source.skeleton";
const ROUNDS_KEY: &str = "source.rounds";
/// Under this key, a module with no functions may hold an ONNX model with its weights.
const WHOLE_ONNX_KEY: &str = "onnx.model";

pub(crate) struct Embedded {
    /// As it is stored.
    module: Module,
    /// If it is an ONNX model: that, with no weights.
    pub(crate) ports: Option<onnx::Source>,
    source: OnceLock<Origin>,
}

impl Model {
    /// The model that a stored module is.
    pub(crate) fn from_stored(name: String, format: &'static str, module: Module) -> Result<Self> {
        let metadata = module.metadata();
        if let Some(file) = metadata.bytes(WHOLE_ONNX_KEY).filter(|_| module.functions().is_empty()) {
            require_feature!("onnx", name);
            let source = onnx::Source::from_bytes(&name, file.to_vec().into())?;
            return Self::from_origin(name, format, Origin::Onnx(source.into()), &Bindings::new());
        }
        let Some(skeleton) = metadata.bytes(SKELETON_KEY).filter(|_| module.function(WEIGHTS).is_some()) else {
            return Ok(Self::new(name, format, Form::Graph(module)));
        };
        let is_onnx = cfg!(feature = "onnx") && metadata.text(FORMAT_KEY) == Some("onnx");
        let ports = is_onnx.then(|| onnx::Source::from_bytes(&name, skeleton.to_vec().into())).transpose()?;
        let precision = if metadata.bool(ROUNDS_KEY) == Some(true) { Precision::Reduced } else { Precision::Exact };
        let (graph, embedded) = (without_source(&module), Embedded { module, ports, source: OnceLock::new() });
        if graph.functions().is_empty() {
            let origin = embedded.origin(&name)?;
            return Self::from_origin(name, format, origin, &embedded.fixed())?.with_precision(precision);
        }
        Ok(Self { origin: Origin::Embedded(embedded.into()), precision, ..Self::new(name, format, Form::Graph(graph)) })
    }

    /// What an `.fg` file holds: the graph, and the source too if that takes inputs which the graph does not.
    #[doc(hidden)]
    pub fn to_stored(&self) -> Result<Module> {
        let (format, parts) = match &self.imported()? {
            Origin::Onnx(source) if source.has_defaults() || self.is_narrower() => ("onnx", source.to_parts()?),
            Origin::Torch(source) if self.is_narrower() => ("pt2", source.to_parts()?),
            _ => return self.graph().cloned(),
        };
        let mut module = self.module().cloned().unwrap_or_default();
        if self.module().is_none() {
            self.symbols().iter().try_for_each(|symbol| module.add_symbol(symbol.clone()).map(drop))?;
        }
        module.metadata_mut().set(FORMAT_KEY, format);
        module.metadata_mut().set(SKELETON_KEY, parts.skeleton.to_vec());
        module.metadata_mut().set(ROUNDS_KEY, self.precision == Precision::Reduced);
        add_weights(&mut module, &parts.weights)?;
        Ok(module)
    }

    /// Whether its graph may refuse sizes that its source takes: by an assumption, or by tying two axes together.
    fn is_narrower(&self) -> bool {
        let Some(main) = self.signatures().pop() else { return true };
        let axes = main.inputs.iter().flat_map(|(_, ty)| ty.shape());
        let mut symbols: Vec<_> = axes.flat_map(Dim::symbols).collect();
        symbols.sort_unstable();
        main.assumed.iter().any(|dim| dim.as_const() < Some(0)) || symbols.windows(2).any(|pair| pair[0] == pair[1])
    }

    /// Its origin, or the model that is embedded in it.
    pub(crate) fn imported(&self) -> Result<Origin> {
        match &self.origin {
            Origin::Embedded(embedded) => embedded.origin(self.name()),
            origin => Ok(origin.clone()),
        }
    }
}

impl Embedded {
    /// The sizes that were fixed when it was stored.
    pub(crate) fn fixed(&self) -> Bindings {
        let pinned = self.module.symbols().iter().filter(|symbol| symbol.max() == Some(symbol.min()));
        pinned.map(|symbol| (symbol.name(), symbol.min())).collect()
    }

    fn origin(&self, name: &str) -> Result<Origin> {
        if let Some(origin) = self.source.get() {
            return Ok(origin.clone());
        }
        let metadata = self.module.metadata();
        let skeleton = metadata.bytes(SKELETON_KEY).unwrap_or_default().to_vec().into();
        let parts = Parts { skeleton, weights: Interpreter::new(&self.module, &Bindings::new())?.run(WEIGHTS, &[])? };
        let origin = if metadata.text(FORMAT_KEY) == Some("onnx") {
            require_feature!("onnx", name);
            Origin::Onnx(Arc::new(onnx::Source::from_parts(name, parts)?))
        } else {
            require_feature!("pytorch", name);
            Origin::Torch(Arc::new(torch::Source::from_parts(name, parts)?))
        };
        Ok(self.source.get_or_init(|| origin).clone())
    }

    /// A call of the source, for inputs that the graph of `model` has refused so. Fixed sizes stay fixed.
    pub(crate) fn call(
        &self,
        model: &Model,
        given: &[(String, Datum)],
        sizes: &Bindings,
        refusal: Error,
    ) -> Result<Call> {
        let keeps_size = |(name, ty): &(String, flowg_ir::Type)| match given.iter().find(|(key, _)| key == name) {
            Some((_, Datum::Tensor(x))) => {
                ty.shape().iter().zip(x.shape()).all(|(dim, &len)| dim.as_const().is_none_or(|own| own == len as i64))
            }
            _ => false,
        };
        if !model.signatures().iter().all(|signature| signature.inputs.iter().all(keeps_size)) {
            return Err(refusal);
        }
        Model { origin: self.origin(model.name())?, ..model.clone() }.call("main", given, sizes)
    }
}

fn without_source(stored: &Module) -> Module {
    let mut module = stored.clone();
    module.retain_functions(|function| function.name() != WEIGHTS);
    [FORMAT_KEY, SKELETON_KEY, ROUNDS_KEY].into_iter().for_each(|key| _ = module.metadata_mut().remove(key));
    flowg_ir::passes::remove_unused_constants(&mut module);
    module
}

/// Adds the function that gives the weights.
fn add_weights(module: &mut Module, weights: &[Tensor]) -> Result<()> {
    let (hasher, mut by_contents) = (RandomState::new(), HashMap::<_, Vec<_>>::new());
    let salt = hasher.hash_one(0) | 1;
    for id in module.constant_ids().filter(|&id| module.constant(id).codec().is_none()) {
        by_contents.entry(contents_key(&module.constant(id).to_tensor(), salt)).or_default().push(id);
    }
    let mut b = Builder::new(module, WEIGHTS);
    for (number, weight) in weights.iter().enumerate() {
        let kin = by_contents.get(&contents_key(weight, salt)).map_or(&[][..], Vec::as_slice);
        let found = kin.iter().find_map(|&id| Some((id, order_in(weight, &b.module().constant(id).to_tensor())?)));
        let value = match found {
            Some((id, order)) => restored(&mut b, id, weight.shape(), &order)?,
            None => b.constant(Constant::new(format!("{WEIGHTS}.{number}"), weight.clone()))?,
        };
        b.output(number.to_string(), value);
    }
    let function = b.finish()?;
    Ok(module.add_function(function)?)
}

/// The same for tensors that have the same elements, in any order.
fn contents_key(tensor: &Tensor, salt: u64) -> (flowg_ir::DType, usize, u64) {
    let mixed = |element: &[u8]| {
        let bits = element.iter().fold(0, |bits: u64, &byte| bits << 8 | u64::from(byte)).wrapping_mul(salt);
        (bits ^ bits >> 32).wrapping_mul(salt)
    };
    let sum = tensor.bytes().chunks_exact(tensor.dtype().bytes()).map(mixed).fold(0, u64::wrapping_add);
    (tensor.dtype(), tensor.elements(), sum)
}

/// The order in which `stored` has the axes of `weight`, if it is one of those that importers choose.
fn order_in(weight: &Tensor, stored: &Tensor) -> Option<Vec<usize>> {
    let rank = weight.shape().len();
    let moved_last = |axis: usize| (0..rank).filter(|&other| other != axis).chain([axis]).collect();
    let mut orders = [(0..rank).collect()].into_iter().chain((0..rank.saturating_sub(1)).map(moved_last));
    orders.find(|order: &Vec<usize>| is_transposed(weight, order, stored.bytes()))
}

fn is_transposed(weight: &Tensor, order: &[usize], stored: &[u8]) -> bool {
    let (shape, size) = (weight.shape(), weight.dtype().bytes());
    let strides: Vec<usize> = (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect();
    let source = |mut position: usize| {
        let offset = |&axis: &usize| (position % shape[axis] * strides[axis], position /= shape[axis]).0;
        order.iter().rev().map(offset).sum::<usize>()
    };
    match order.is_sorted() {
        true => **weight.bytes() == *stored,
        false => stored.chunks_exact(size).enumerate().all(|(at, x)| *x == weight.bytes()[source(at) * size..][..size]),
    }
}

fn restored(b: &mut Builder<'_>, constant: ConstId, shape: &[usize], order: &[usize]) -> flowg_ir::Result<Value> {
    let stored = b.push(Op::Constant(constant), &[])?[0];
    let stored = b.reshape(stored, order.iter().map(|&axis| shape[axis]))?;
    let mut back = order.to_vec();
    order.iter().enumerate().for_each(|(to, &from)| back[from] = to);
    if order.is_sorted() { Ok(stored) } else { b.transpose(stored, &back) }
}
