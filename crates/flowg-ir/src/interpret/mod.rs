//! The reference interpreter: naive on purpose, and the oracle for every pass and back end.

mod arithmetic;
mod attention;
pub(crate) mod element;
pub(crate) mod fourier;
mod indexing;
mod map;
mod matmul;
mod recurrence;

use std::borrow::Cow;

use element::{View, zeroed};

use crate::error::ensure;
use crate::graph::place;
use crate::{
    Bindings, Builder, Constant, DType, Dim, Error, ErrorKind, FunctionGraph, Module, Node, Op, Result, Tensor, Type,
    Value, Wire, interrupt,
};

/// Runs the functions of a module on the host, one node at a time.
///
/// Each node computes in f64, or in exact integers, and rounds once to its result type. Encoded
/// weights are decoded a few rows at a time. State is allocated when first used.
///
/// ```
/// use flowg_ir::{Bindings, Builder, DType, Interpreter, Module, ReduceOp, Tensor, Type};
///
/// let mut module = Module::new();
/// let mut b = Builder::new(&mut module, "main");
/// let x = b.input("x", Type::new(DType::I32, [3]));
/// let sums = b.scan(ReduceOp::Sum, x, 0)?;
/// b.output("sums", sums);
/// let function = b.finish()?;
/// module.add_function(function)?;
///
/// let mut interpreter = Interpreter::new(&module, &Bindings::new())?;
/// let outputs = interpreter.run("main", &[Tensor::from_i32([3], &[1, 2, 3])?])?;
/// assert_eq!(outputs[0].to_i32(), [1, 3, 6]);
/// # Ok::<(), flowg_ir::Error>(())
/// ```
pub struct Interpreter {
    module: Module,
    bindings: Bindings,
    /// The module's, then those of the map that is running.
    slots: Vec<Slot>,
    max_iterations: u64,
    /// What [`Op::Entropy`] gives in the run at hand.
    entropy: u32,
}

struct Slot {
    dtype: DType,
    shape: Vec<usize>,
    /// Empty until a function names the slot.
    bytes: Vec<u8>,
}

/// Where a value's elements are.
#[derive(Clone)]
enum Held {
    Dense(Tensor),
    Encoded(Constant),
    Slot(usize),
}

impl Interpreter {
    /// An interpreter with fixed values for some symbols, among them all that size the state.
    pub fn new(module: &Module, bindings: &Bindings) -> Result<Self> {
        module.verify()?;
        check_bounds(module, bindings)?;
        let slot = |state: &crate::State| match state.ty().eval(bindings) {
            Ok(shape) => Ok(Slot { dtype: state.ty().dtype(), shape, bytes: Vec::new() }),
            Err(error) => Err(error.within(format_args!("state {:?}", state.name()))),
        };
        let slots = module.states().iter().map(slot).collect::<Result<_>>()?;
        Ok(Self { module: module.clone(), bindings: bindings.clone(), slots, max_iterations: u64::MAX, entropy: 0 })
    }

    /// Makes a loop fail after so many iterations.
    #[doc(hidden)]
    pub fn with_max_iterations(self, max_iterations: u64) -> Self {
        Self { max_iterations, ..self }
    }

    /// Runs a function. Symbols without a fixed value take theirs from the shapes of the inputs.
    pub fn run(&mut self, function: &str, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let module = self.module.clone();
        let here = format!("function {function:?}");
        let fail = |cause: String| Error::new(ErrorKind::Run, &here, cause);
        let graph = module.function(function).ok_or_else(|| fail("the module has no such function".into()))?;
        if inputs.len() != graph.inputs().len() {
            return Err(fail(format!("it takes {} inputs, not {}", graph.inputs().len(), inputs.len())));
        }
        let mut bindings = self.bindings.clone();
        for ((_, value), tensor) in graph.inputs().iter().zip(inputs) {
            for (name, length) in bare_symbols(graph.ty(*value), tensor.shape()) {
                bindings.set(name, bindings.get(name).unwrap_or(length));
            }
        }
        check_bounds(&module, &bindings).map_err(|error| error.within(&here))?;
        for ((name, value), tensor) in graph.inputs().iter().zip(inputs) {
            let expected = graph.ty(*value).map_dims(|dim| dim.substitute(|name| bindings.get(name).map(Dim::from)));
            if expected != tensor.ty() {
                return Err(fail(format!("input {name:?} is {}, expected {expected}", tensor.ty())));
            }
        }
        self.entropy = crate::entropy();
        let outputs = self.call(graph, inputs.iter().cloned().map(Held::Dense).collect(), &bindings)?;
        outputs.into_iter().map(|held| self.tensor(held)).collect()
    }

    /// A copy of what one of the module's state slots holds.
    pub fn state(&mut self, slot: crate::StateId) -> Result<Tensor> {
        self.allocated(slot.index()).map_err(|cause| Error::new(ErrorKind::Run, "state", cause))?;
        self.tensor(Held::Slot(slot.index()))
    }

    /// Overwrites one of the module's state slots with a tensor of its type.
    pub fn set_state(&mut self, slot: crate::StateId, value: &Tensor) -> Result<()> {
        let (name, slot) = (self.module.state(slot).name(), &mut self.slots[slot.index()]);
        let ty = Type::new(slot.dtype, slot.shape.clone());
        if value.ty() != ty {
            return Err(Error::new(
                ErrorKind::Run,
                format!("state {name:?}"),
                format!("it is {ty}, not {}", value.ty()),
            ));
        }
        slot.bytes = value.bytes().to_vec();
        Ok(())
    }

    /// Gives fixed symbols other values. A state slot that changes its size keeps its first bytes, and gains zeros.
    pub fn resize(&mut self, sizes: &Bindings) -> Result<()> {
        let mut resized = Self::new(&self.module, &self.bindings.iter().chain(sizes.iter()).collect())?;
        for (index, old) in self.slots.iter().enumerate().filter(|(_, old)| !old.bytes.is_empty()) {
            resized.allocated(index).map_err(|cause| Error::new(ErrorKind::Run, "state", cause))?;
            resized.slots[index].bytes.iter_mut().zip(&old.bytes).for_each(|(new, old)| *new = *old);
        }
        (self.bindings, self.slots) = (resized.bindings, resized.slots);
        Ok(())
    }

    /// Sets every state slot back to zero.
    pub fn reset(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.bytes = Vec::new());
    }

    fn call(&mut self, graph: &FunctionGraph, arguments: Vec<Held>, bindings: &Bindings) -> Result<Vec<Held>> {
        let mut bindings = Cow::Borrowed(bindings);
        let mut last_use = vec![0; graph.value_count()];
        for (index, node) in graph.nodes().iter().enumerate() {
            node.operands().iter().chain(node.results()).for_each(|value| last_use[value.index()] = index);
        }
        graph.outputs().iter().for_each(|(_, value)| last_use[value.index()] = usize::MAX);

        let mut values = vec![None; graph.value_count()];
        for ((_, input), argument) in graph.inputs().iter().zip(arguments) {
            values[input.index()] = Some(argument);
        }
        let fetch =
            |values: &[Option<Held>], value: Value| values[value.index()].clone().expect("the graph is verified");
        for (index, node) in graph.nodes().iter().enumerate() {
            let operands = node.operands().iter().map(|&operand| fetch(&values, operand)).collect();
            // With no other holder left, a scatter can update its target where it lies.
            let forget = |values: &mut [Option<Held>], done: &[Value]| {
                done.iter()
                    .filter(|value| last_use[value.index()] == index)
                    .for_each(|value| values[value.index()] = None)
            };
            forget(&mut values, node.operands());
            let results = self
                .step(graph, node, operands, &bindings)
                .map_err(|cause| Error::new(ErrorKind::Run, place(graph.name(), node.origin(), node.op()), cause))?;
            if let (Op::Measure { symbol, .. }, [Held::Dense(count)]) = (node.op(), &results[..]) {
                bindings.to_mut().set(symbol, count.to_i64()[0]);
            }
            for (value, held) in node.results().iter().zip(results) {
                values[value.index()] = Some(held);
            }
            forget(&mut values, node.results());
        }
        graph.outputs().iter().map(|(_, value)| self.lasting(fetch(&values, *value))).collect()
    }

    fn is_target(&self, held: &Held) -> bool {
        matches!(held, Held::Slot(slot) if *slot >= self.module.states().len())
    }

    /// A value that stays as it is when state changes.
    fn lasting(&self, held: Held) -> Result<Held> {
        if self.is_target(&held) { Ok(held) } else { self.tensor(held).map(Held::Dense) }
    }

    fn allocated(&mut self, slot: usize) -> Result<Held, String> {
        let Slot { dtype, shape, bytes } = &mut self.slots[slot];
        if bytes.is_empty() {
            *bytes = zeroed(*dtype, shape)?;
        }
        Ok(Held::Slot(slot))
    }

    /// The value of an integer or a boolean of rank 0.
    fn integer(&self, held: &Held) -> i128 {
        let view = self.view(held);
        crate::tensor::read_int(view.dtype, view.bytes)
    }

    fn tensor(&self, held: Held) -> Result<Tensor> {
        match held {
            Held::Dense(tensor) => Ok(tensor),
            Held::Encoded(constant) => Ok(constant.to_tensor()),
            Held::Slot(slot) => {
                let slot = &self.slots[slot];
                Tensor::from_bytes(slot.dtype, slot.shape.clone(), slot.bytes.clone())
            }
        }
    }

    fn step(
        &mut self,
        graph: &FunctionGraph,
        node: &Node,
        mut operands: Vec<Held>,
        bindings: &Bindings,
    ) -> Result<Vec<Held>, String> {
        let shape_of = |value: &Value| graph.ty(*value).eval(bindings).map_err(|error| error.to_string());
        let shapes = node.results().iter().map(shape_of).collect::<Result<Vec<_>, _>>()?;
        let dense = |tensors: Vec<Tensor>| tensors.into_iter().map(Held::Dense).collect::<Vec<_>>();
        let one = |tensor: Result<Tensor>| Ok(vec![Held::Dense(tensor.map_err(|error| error.to_string())?)]);
        match node.op() {
            Op::Constant(id) => Ok(vec![match self.module.constant(*id) {
                constant if constant.codec().is_some() => Held::Encoded(constant.clone()),
                constant => Held::Dense(constant.to_tensor()),
            }]),
            Op::State(id) => Ok(vec![self.allocated(id.index())?]),
            Op::Publish(id) => {
                let slot = self.allocated(id.index())?;
                let written = self.update(&Op::Assign, &[slot, operands[0].clone()]);
                Ok(vec![self.lasting(written).map_err(|error| error.to_string())?])
            }
            Op::Map { shape, targets, body } => {
                let shape = Type::new(DType::I32, shape).eval(bindings).map_err(|error| error.to_string())?;
                self.map((&shape, *targets, body), operands, &shapes, bindings)
            }
            op @ Op::Scatter(_) if self.is_target(&operands[0]) => Ok(vec![self.update(op, &operands)]),
            Op::Atomic(op) if self.is_target(&operands[0]) => {
                self.atomic(*op, operands).map_err(|error| error.cause().into())
            }
            op if node.wires().first() == Some(&Wire::BorrowMut) => Ok(vec![self.update(op, &operands)]),
            Op::Scatter(combiner) if let Held::Dense(_) = operands[0] => {
                let target = self.tensor(operands.remove(0)).map_err(|error| error.to_string())?;
                let (dtype, mut bytes) = (target.dtype(), target.into_bytes().into_vec());
                let rest: Vec<_> = operands.into_iter().map(decoded).collect();
                let views: Vec<_> = rest.iter().map(|held| self.view(held)).collect();
                if !bytes.is_empty() {
                    indexing::scatter(*combiner, &shapes[0], &views[0], &views[1..], &mut bytes);
                }
                one(Tensor::from_bytes(dtype, shapes[0].clone(), bytes))
            }
            Op::Reshape(_) if let Held::Dense(x) = &operands[0] => {
                one(Tensor::from_bytes(x.dtype(), shapes[0].clone(), x.bytes().clone()))
            }
            Op::Assert(message) if self.integer(&operands[0]) == 0 => Err(message.to_string()),
            Op::Assert(_) => one(self.tensor(operands.remove(0))),
            Op::Entropy => one(Tensor::from_bytes(DType::U32, [0; 0], self.entropy.to_le_bytes().to_vec())),
            Op::Custom(custom) => {
                let body = custom.body().ok_or("this custom op has no body, so the interpreter cannot run it")?;
                let mut inner = bindings.clone();
                for (ty, operand) in custom.operands().iter().zip(node.operands()) {
                    bare_symbols(ty, &shape_of(operand)?).for_each(|(name, length)| inner.set(name, length));
                }
                self.call(body, operands, &inner).map_err(|error| error.to_string())
            }
            Op::If(branches) => {
                let branch = &branches[usize::from(self.integer(&operands[0]) == 0)];
                self.call(branch, operands.split_off(1), bindings).map_err(|error| error.to_string())
            }
            Op::While { body, .. } => {
                let (fixed, mut iterations) = (operands.split_off(1 + shapes.len()), 0);
                while self.integer(&operands[0]) != 0 {
                    iterations += 1;
                    ensure!(
                        iterations <= self.max_iterations,
                        "a loop passes the limit of {} iterations",
                        self.max_iterations
                    );
                    ensure!(!interrupt::is_requested(), "{}", interrupt::MESSAGE);
                    let arguments = operands.drain(1..).chain(fixed.iter().cloned()).collect();
                    operands = self.call(body, arguments, bindings).map_err(|error| error.to_string())?;
                }
                // A value that no iteration has replaced may be a version of state, which the results must outlive.
                let results = operands.drain(1..).map(|held| self.lasting(held));
                results.collect::<Result<_>>().map_err(|error| error.to_string())
            }
            Op::Measure { bound, .. } => {
                let bound = bound.eval(bindings).map_err(|error| error.to_string())?;
                let count = i32::try_from(self.integer(&operands[0]).min(bound.into()).max(0));
                let count = count.map_err(|_| "a measured size must stay below 2^31")?;
                one(Tensor::from_i32([0; 0], &[count]))
            }
            // The decompositions of these copy a cache, a matrix or a state for each token, so they are not used. That of
            // the Fourier transform would round in every pass.
            op if !op.is_primitive()
                && !matches!(op, Op::CachedAttention(_) | Op::ExpertMatMul(_) | Op::Fft(_))
                && !op.is_recurrence() =>
            {
                let op = op.map_dims(|dim| dim.substitute(|name| bindings.get(name).map(Dim::from)));
                self.composite(&op, operands).map_err(|error| error.cause().into())
            }
            op => {
                let decodes_itself =
                    |index| matches!((op, index), (Op::Gather, 0) | (Op::MatMul { .. } | Op::ExpertMatMul(_), 1));
                let operands: Vec<_> = (operands.into_iter().enumerate())
                    .map(|(index, held)| if decodes_itself(index) { held } else { decoded(held) })
                    .collect();
                let views: Vec<_> = operands.iter().map(|held| self.view(held)).collect();
                let dtypes: Vec<_> = node.results().iter().map(|&value| graph.ty(value).dtype()).collect();
                let allocate = |(&dtype, shape): (_, &Vec<usize>)| zeroed(dtype, shape);
                let mut buffers = dtypes.iter().zip(&shapes).map(allocate).collect::<Result<Vec<_>, _>>()?;
                if !buffers[0].is_empty() {
                    evaluate(op, &views, dtypes[0], &shapes[0], &mut buffers, bindings)?;
                }
                let tensors = dtypes.into_iter().zip(shapes).zip(buffers);
                let tensors = tensors.map(|((dtype, shape), bytes)| Tensor::from_bytes(dtype, shape, bytes));
                tensors.collect::<Result<_>>().map(dense).map_err(|error| error.to_string())
            }
        }
    }

    /// Runs a scatter or an assignment in a slot's own memory.
    fn update(&mut self, op: &Op, operands: &[Held]) -> Held {
        let &[Held::Slot(slot), ref rest @ ..] = operands else { unreachable!("only a slot is updated in place") };
        let rest: Vec<_> = rest.iter().cloned().map(decoded).collect();
        let mut bytes = std::mem::take(&mut self.slots[slot].bytes);
        let views: Vec<_> = rest.iter().map(|held| self.view(held)).collect();
        match op {
            Op::Scatter(combiner) => {
                indexing::scatter(*combiner, &self.slots[slot].shape, &views[0], &views[1..], &mut bytes)
            }
            _ => bytes.copy_from_slice(views[0].bytes),
        }
        self.slots[slot].bytes = bytes;
        Held::Slot(slot)
    }

    /// Decomposes a composite for the shapes at hand, and runs the primitives.
    fn composite(&mut self, op: &Op, operands: Vec<Held>) -> Result<Vec<Held>> {
        let mut scratch = Module::new();
        let mut b = Builder::new(&mut scratch, op.name());
        let types = operands.iter().map(|held| self.view(held)).map(|view| Type::new(view.dtype, view.shape));
        let inputs: Vec<_> = types.enumerate().map(|(index, ty)| b.input(index.to_string(), ty)).collect();
        b.decompose(op, &inputs)?.into_iter().for_each(|result| b.output("", result));
        if b.module().constants().is_empty() {
            return self.call(b.graph(), operands, &Bindings::new());
        }
        // Its tables are constants of another module.
        let operands = operands.into_iter().map(|held| self.tensor(held).map(Held::Dense)).collect::<Result<_>>()?;
        Self::new(b.module(), &Bindings::new())?.call(b.graph(), operands, &Bindings::new())
    }

    fn view<'a>(&'a self, held: &'a Held) -> View<'a> {
        match held {
            Held::Dense(x) => View { dtype: x.dtype(), shape: x.shape().to_vec(), bytes: x.bytes(), codec: None },
            Held::Encoded(x) => View {
                dtype: x.ty().dtype(),
                shape: x.shape(),
                bytes: x.data(),
                codec: x.codec().map(|codec| &**codec),
            },
            Held::Slot(slot) => {
                let slot = &self.slots[*slot];
                View { dtype: slot.dtype, shape: slot.shape.clone(), bytes: &slot.bytes, codec: None }
            }
        }
    }
}

fn decoded(held: Held) -> Held {
    match held {
        Held::Encoded(constant) => Held::Dense(constant.to_tensor()),
        other => other,
    }
}

fn check_bounds(module: &Module, bindings: &Bindings) -> Result<()> {
    module
        .symbols()
        .iter()
        .try_for_each(|symbol| bindings.get(symbol.name()).map_or(Ok(()), |value| symbol.check(value)))
}

fn bare_symbols<'a>(ty: &'a Type, shape: &[usize]) -> impl Iterator<Item = (&'a str, i64)> {
    ty.shape().iter().zip(shape).filter_map(|(dim, &length)| Some((dim.as_symbol()?, length as i64)))
}

/// Fills the zeroed, non-empty results of a primitive. The type and shape are those of the first.
fn evaluate(
    op: &Op,
    operands: &[View<'_>],
    dtype: DType,
    shape: &[usize],
    results: &mut [Vec<u8>],
    bindings: &Bindings,
) -> Result<(), String> {
    let eval = |dim: &Dim| dim.eval(bindings).map_err(|error| error.to_string());
    let (out, more) = results.split_first_mut().expect("a primitive has a result");
    match (op, operands) {
        (Op::Literal(value, _), []) => arithmetic::literal(*value, dtype, out),
        (Op::DimValue(dim, _), []) => arithmetic::literal(eval(dim)?.into(), dtype, out),
        (Op::Iota { axis, .. }, []) => arithmetic::iota(dtype, shape, *axis, out),
        (Op::Unary(op), [x]) => arithmetic::unary(*op, x, out),
        (Op::Binary(op), [a, b]) => arithmetic::binary(*op, a, b, out),
        (Op::Compare(op), [a, b]) => arithmetic::compare(*op, a, b, out),
        (Op::Select, [condition, a, b]) => arithmetic::select(condition, a, b, out),
        (Op::Cast(_), [x]) => arithmetic::cast(x, dtype, out),
        (Op::Reduce { op, axis }, [x]) => arithmetic::fold(*op, x, *axis, false, out),
        (Op::Scan { op, axis }, [x]) => arithmetic::fold(*op, x, *axis, true, out),
        (Op::Sort { axis, descending }, [x]) => arithmetic::sort(x, *axis, *descending, out, &mut more[0]),
        (Op::Bitcast(_) | Op::Reshape(_), [x]) => out.copy_from_slice(x.bytes),
        (Op::Broadcast(_), [x]) => indexing::broadcast(x, shape, out),
        (Op::Transpose(permutation), [x]) => indexing::transpose(x, permutation, out),
        (Op::Slice { axis, start, step, .. }, [x]) => indexing::slice(x, *axis, eval(start)?, *step, shape, out)?,
        (Op::Concat { axis }, parts) => indexing::concat(parts, *axis, shape, out),
        (Op::Pad { axis, before, after }, [x, fill]) => {
            indexing::pad(x, fill, *axis, [eval(before)?, eval(after)?], shape, out)?
        }
        (Op::Gather, [x, indices @ ..]) => indexing::gather(x, indices, out)?,
        (Op::Scatter(combiner), [target, updates, indices @ ..]) => {
            out.copy_from_slice(target.bytes);
            indexing::scatter(*combiner, shape, updates, indices, out)
        }
        (Op::MatMul { transpose_b, .. }, [a, b]) => matmul::matmul(a, b, *transpose_b, dtype, out),
        (Op::CachedAttention(cached), all) => attention::attend(&all.iter().collect::<Vec<_>>(), cached, out)?,
        (Op::ExpertMatMul(_), [x, weights, experts]) => matmul::expert_matmul(x, weights, experts, out)?,
        (Op::SelectiveScan | Op::DeltaRule, [state, x, decay, b, c, sequences, rate @ ..]) => {
            recurrence::advance([state, x, decay, b, c, sequences], rate.first(), out, &mut more[0])
        }
        (Op::Fft(fft), [real, imaginary]) => fourier::transform([real, imaginary], fft.inverse, [out, &mut more[0]]),
        _ => unreachable!("the graph is verified"),
    }
    Ok(())
}
