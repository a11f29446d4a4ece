//! Constant folding, and the removal of the constants that it leaves unused.

use foldhash::HashMap;

use super::{Pass, dce};
use crate::{
    Bindings, Builder, ConstId, Constant, DType, Dim, FunctionGraph, Interpreter, Module, Node, Op, Result, Scalar,
    Tensor, Type, Value, rewrite,
};

/// The most elements that are computed out of fewer.
pub(crate) const MOST_COMPUTED: usize = 1 << 20;
/// Up to this many 64-bit elements are folded even where that stores more, since devices are slow with them.
const FEW_ELEMENTS: usize = 64;
/// Up to this many bytes are widened by folding, which costs less than doing so in each run.
const FEW_BYTES: usize = 1024;

/// Whether a constant of this type is taken for quantized weights, which folding does not widen.
pub(crate) fn holds_quantized_weights(ty: &Type) -> bool {
    matches!(ty.dtype(), DType::I8 | DType::U8) && ty.static_elements() > Some(FEW_BYTES)
}

/// Up to this many elements of a scatter are folded even where that stores more, as those of a mask are.
const SMALL_SCATTER: usize = 1 << 16;

/// Whether an operation's attributes name no symbol.
pub(crate) fn is_static(op: &Op) -> bool {
    let mut is_static = true;
    op.map_dims(|dim| {
        is_static &= dim.as_const().is_some();
        Dim::default()
    });
    is_static
}

/// If only constants affect a result of type `ty`, and it is cheap to compute: how many stored elements it is made
/// from. `operands` has the same of each operand.
pub(crate) fn stored_elements(
    module: &Module,
    op: &Op,
    ty: &Type,
    operands: impl IntoIterator<Item = Option<usize>>,
) -> Option<usize> {
    let join = match op {
        Op::Constant(id) => return ty.static_elements().filter(|_| module.constant(*id).codec().is_none()),
        Op::State(_) | Op::Clock | Op::Entropy | Op::Custom(_) => return None,
        _ if op.has_effect() || !op.bodies().is_empty() => return None,
        Op::Concat { .. } => usize::saturating_add,
        _ => usize::max,
    };
    let stored = operands.into_iter().try_fold(1, |total, operand| Some(join(total, operand?)))?;
    (is_static(op) && ty.static_elements()? <= stored.max(MOST_COMPUTED)).then_some(stored)
}

/// Constant folding: computes what only constants affect, with the reference interpreter.
///
/// It never makes a module much larger: a broadcast or a pattern of indices stays an operation, and encoded or
/// quantized weights stay so. Equal computations in several functions or bodies share one constant. One value serves one module.
pub struct FoldConstants {
    most_elements: usize,
    /// A number for each distinct computation.
    numbers: HashMap<(Op, Vec<usize>, usize), usize>,
    /// What stands for those that were folded: a constant or a literal.
    folded: HashMap<usize, Op>,
}

impl Default for FoldConstants {
    fn default() -> Self {
        Self::up_to(usize::MAX)
    }
}

impl FoldConstants {
    /// Folds tensors of any size.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads no constant of more than so many elements. One that is only reshaped is folded at any size.
    pub fn up_to(most_elements: usize) -> Self {
        Self { most_elements, numbers: HashMap::default(), folded: HashMap::default() }
    }

    /// By [`Value::index`], what is known of each value that only constants affect.
    fn survey(&mut self, module: &Module, function: &FunctionGraph) -> Vec<Option<Known>> {
        let mut known: Vec<Option<Known>> = vec![None; function.value_count()];
        for node in function.nodes() {
            let Some(operands) = node.operands().iter().map(|x| known[x.index()]).collect::<Option<Vec<_>>>() else {
                continue;
            };
            let is_free = matches!(node.op(), Op::Constant(_) | Op::Reshape(_));
            for (index, &result) in node.results().iter().enumerate() {
                let ty = function.ty(result);
                let stored = stored_elements(module, node.op(), ty, operands.iter().map(|x| Some(x.stored)));
                let Some(stored) = stored.filter(|&stored| is_free || stored <= self.most_elements) else { continue };
                let key = (node.op().clone(), operands.iter().map(|x| x.number).collect(), index);
                let next = self.numbers.len();
                let is_quantized = holds_quantized_weights(ty) || operands.iter().any(|x| x.is_quantized);
                let number = *self.numbers.entry(key).or_insert(next);
                known[result.index()] = Some(Known { stored, is_quantized, number });
            }
        }
        known
    }
}

/// A value that only constants affect.
#[derive(Clone, Copy)]
struct Known {
    /// How many stored elements it is made from.
    stored: usize,
    /// Whether those may be bytes.
    is_quantized: bool,
    /// Which computation gives it.
    number: usize,
}

/// Whether a constant would be no larger than what a value is made from, and is not what the value is already.
fn is_worth_folding(function: &FunctionGraph, value: Value, known: Known) -> bool {
    let (ty, node) = (function.ty(value), function.producer(value).expect("inputs are not constant"));
    let few = if ty.dtype().bytes() == 8 { FEW_ELEMENTS } else { 1 };
    let room = if known.is_quantized { known.stored / ty.dtype().bytes() } else { known.stored };
    match (node.op(), ty.static_elements().unwrap_or(usize::MAX)) {
        (Op::Constant(_), count) => count <= 1 && ty.dtype() != DType::U64,
        // No device can fuse it into its readers.
        (Op::Scatter(_), 1..=SMALL_SCATTER) => true,
        (_, count) => function.uniform(value).is_none() && (1..=room.max(few)).contains(&count),
    }
}

/// The nodes to replace: the last of each run of nodes that fold.
fn frontier(function: &FunctionGraph, folds: impl Fn(Value) -> bool) -> Vec<(usize, &Node)> {
    let mut needed = vec![false; function.value_count()];
    function.outputs().iter().for_each(|(_, output)| needed[output.index()] = true);
    let mut frontier = Vec::new();
    for (position, node) in function.nodes().iter().enumerate().rev() {
        if !node.must_run() && !node.results().iter().any(|result| needed[result.index()]) {
            continue;
        }
        match node.results().iter().all(|&result| folds(result)) {
            true => frontier.push((position, node)),
            false => node.operands().iter().for_each(|operand| needed[operand.index()] = true),
        }
    }
    frontier
}

/// The values of `wanted`, which only constants affect.
fn evaluate(module: &Module, function: &FunctionGraph, wanted: &[Value]) -> Result<Vec<Tensor>> {
    let mut scratch = module.without_functions();
    let mut b = Builder::new(&mut scratch, function.name());
    let mut needed = vec![false; function.value_count()];
    wanted.iter().for_each(|value| needed[value.index()] = true);
    let is_needed = |node: &&Node| {
        let is_needed = node.results().iter().any(|result| needed[result.index()]);
        node.operands().iter().for_each(|operand| needed[operand.index()] |= is_needed);
        is_needed
    };
    let nodes: Vec<_> = function.nodes().iter().rev().filter(is_needed).collect();
    let mut copies = HashMap::default();
    for node in nodes.into_iter().rev() {
        b.set_origin(node.origin());
        let operands: Vec<_> = node.operands().iter().map(|operand| copies[operand]).collect();
        copies.extend(node.results().iter().copied().zip(b.push(node.op().clone(), &operands)?));
    }
    wanted.iter().enumerate().for_each(|(index, value)| b.output(index.to_string(), copies[value]));
    let computation = b.finish()?;
    scratch.add_function(computation)?;
    Interpreter::new(&scratch, &Bindings::new())?.run(function.name(), &[])
}

/// The literal or the new constant that holds a tensor.
fn holder(module: &mut Module, name: &str, tensor: Tensor) -> Op {
    match tensor.dtype() {
        dtype if tensor.elements() > 1 || dtype == DType::U64 => {
            Op::Constant(module.add_constant(Constant::new(name, tensor)))
        }
        dtype if dtype.is_float() => Op::Literal(Scalar::Float(tensor.to_f64().pop().unwrap_or(0.0)), dtype),
        dtype => Op::Literal(Scalar::Int(tensor.to_i64().pop().unwrap_or(0)), dtype),
    }
}

impl Pass for FoldConstants {
    fn name(&self) -> &str {
        "fold-constants"
    }

    fn run(&mut self, module: &mut Module, function: &FunctionGraph) -> Result<FunctionGraph> {
        let known = self.survey(module, function);
        let folds = |x: Value| known[x.index()].is_some_and(|known| is_worth_folding(function, x, known));
        let number = |x: &Value| known[x.index()].expect("what folds is known").number;
        let frontier: HashMap<_, _> = frontier(function, folds).into_iter().collect();
        if frontier.is_empty() {
            return Ok(function.clone());
        }
        let mut wanted: Vec<_> = frontier.values().flat_map(|node| node.results()).copied().collect();
        wanted.retain(|value| !self.folded.contains_key(&number(value)));
        wanted.sort_unstable();
        for (value, tensor) in wanted.iter().zip(evaluate(module, function, &wanted)?) {
            let name = function.producer(*value).map_or("", Node::origin);
            self.folded.entry(number(value)).or_insert_with(|| holder(module, name, tensor));
        }
        let folded = rewrite(module, function, |r| {
            let Some(node) = frontier.get(&r.position()) else { return Ok(None) };
            let constant = |result: &Value| {
                let held = r.push(self.folded[&number(result)].clone(), &[])?[0];
                r.broadcast(held, function.ty(*result).shape())
            };
            node.results().iter().map(constant).collect::<Result<_>>().map(Some)
        })?;
        dce(module, &folded)
    }
}

/// Drops the constants that no function names. The others get new [`ConstId`]s, in their old order.
pub fn remove_unused_constants(module: &mut Module) {
    let mut is_used = vec![false; module.constants().len()];
    for function in module.functions() {
        function.walk(&mut |_, node| {
            if let Op::Constant(id) = node.op() {
                is_used[id.index()] = true;
            }
        });
    }
    if is_used.contains(&false) {
        let before =
            |count: &mut u32, &is_used: &bool| Some(ConstId(std::mem::replace(count, *count + u32::from(is_used))));
        let ids: Vec<_> = is_used.iter().scan(0, before).collect();
        module.renumber_constants(&is_used, &ids);
    }
}
