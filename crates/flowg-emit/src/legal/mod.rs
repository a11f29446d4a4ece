//! Rewrites a function into what a graph format can say, so that its printer maps one node to one operation.
//!
//! After [`legalize`], a printer may rely on all of this:
//! - There is no state, no encoded constant, no `Pad`, and no operation or type that [`Dialect::has`] denies.
//! - Integers are never divided by 0 nor overflow in a division, shift counts are below the width, and a float that
//!   is cast to an integer fits it. There is no integer `Rem` or `Pow`.
//! - `Gather` and `Scatter` have one index operand, of i32 or i64 and in range; that of a scatter has rank 1.
//! - `Iota` has rank 1 and is i32 or i64. A `Slice` has a positive step, or else reverses its whole axis.
//! - Among static shapes, only `Broadcast`, branches and loops give or take an empty tensor.

mod arithmetic;
mod codec;
mod indexing;
mod maps;
mod order;
mod ports;
mod types;

use std::collections::HashSet;

use flowg_ir::{Body, Builder, Combiner, DType, FunctionGraph, Module, Node, Op, Result, Scalar, Value, Wire};

use crate::Error;

pub(crate) use flowg_compile::outline::{fold_identity as identity, fold_step, merge_step};
pub(crate) use ports::{assumptions, place, unique_names};

/// What a format offers.
pub(crate) struct Dialect {
    pub(crate) name: &'static str,
    /// Whether shapes may hold symbols.
    pub(crate) symbolic: bool,
    /// Whether it has the operation for operands of this type.
    pub(crate) has: fn(&Op, DType) -> bool,
    /// Whether its sorts and its minimum and maximum reductions treat NaN as the IR does.
    pub(crate) orders_nan: bool,
    /// Whether its scatter drops an update whose index is one past the end.
    pub(crate) drops_updates: bool,
    /// Whether consumers approximate powers and sines in ways that fail at special values and large angles.
    pub(crate) rough_functions: bool,
}

/// A function in a dialect, and the module that holds its constants and symbols.
pub(crate) struct Legal {
    pub(crate) module: Module,
    pub(crate) graph: FunctionGraph,
}

/// Adds what stands for a node, given its operands; `None` keeps the node.
type Rule<'a> = dyn FnMut(&mut Builder<'_>, &Op, &[Value]) -> Result<Option<Vec<Value>>> + 'a;

/// The function `main` of `module`, or else its first.
fn chosen(module: &Module) -> Result<&FunctionGraph, Error> {
    let function = module.function("main").or(module.functions().first());
    function.ok_or_else(|| Error::Unsupported(vec!["the model has no function".into()]))
}

/// A module's function in `dialect`. Each pass leaves only what later ones take.
pub(crate) fn legalize(module: &Module, dialect: &Dialect) -> Result<Legal, Error> {
    let (function, mut module) = (chosen(module)?, module.clone());
    let mut graph = ports::without_state(&mut module, function)?;
    graph = decompose(&mut module, graph, dialect)?;
    ports::check_sizes(&module, &graph, dialect)?;
    graph = rewrite(&mut module, &graph, &mut codec::rule())?;
    for rule in [types::empties, order::rule, indexing::rule, arithmetic::rule, types::empties, types::widen] {
        graph = rewrite(&mut module, &graph, &mut |b, op, operands| rule(b, dialect, op, operands))?;
    }
    graph = rewrite(&mut module, &graph, &mut |_, _, _| Ok(None))?;
    Ok(Legal { module, graph })
}

/// A module of one function, for a format of kernels. Those keep state, decode weights and index for themselves, so of
/// the promises above only that on arithmetic holds, and that `dialect` has every operation.
pub(crate) fn for_kernels(module: &Module, dialect: &Dialect) -> Result<Module, Error> {
    let (function, mut module) = (chosen(module)?.clone(), module.clone());
    let mut graph = decompose(&mut module, function, dialect)?;
    for rule in [order::rule, arithmetic::rule] {
        graph = rewrite(&mut module, &graph, &mut |b, op, operands| rule(b, dialect, op, operands))?;
    }
    module.retain_functions(|_| false);
    module.add_function(graph)?;
    Ok(module)
}

/// Replaces each composite that `dialect` lacks, and names the nodes that nothing can replace.
fn decompose(module: &mut Module, mut graph: FunctionGraph, dialect: &Dialect) -> Result<FunctionGraph, Error> {
    let mut changed = true;
    while std::mem::take(&mut changed) {
        graph = rewrite(module, &graph, &mut |b, op, operands| match op {
            Op::Custom(custom) if custom.body().is_none() => Ok(None),
            Op::Map { .. } => maps::spread(b, op, operands).inspect(|results| changed |= results.is_some()),
            _ if op.is_primitive() || (dialect.has)(op, DType::F32) => Ok(None),
            _ => {
                changed = true;
                b.decompose(op, operands).map(Some)
            }
        })?;
    }
    ports::check_nodes(module, &graph, dialect).map(|()| graph)
}

fn updates_state(node: &Node) -> bool {
    node.wires().first() == Some(&Wire::BorrowMut)
}

/// Adds an update of state. One that merges goes through a copy, so that no kernel need merge in its epilogue.
fn update(b: &mut Builder<'_>, op: Op, operands: &[Value]) -> Result<Vec<Value>> {
    if matches!(op, Op::Scatter(combiner) if combiner != Combiner::Replace) {
        let merged = b.push(op, operands)?[0];
        return b.push(Op::Assign, &[operands[0], merged]);
    }
    let wires: Vec<_> =
        (0..operands.len()).map(|index| if index == 0 { Wire::BorrowMut } else { Wire::Read }).collect();
    b.push_wired(op, operands, &wires)
}

/// Rebuilds the nodes that an output or the state depends on, those in bodies too, through a rule. Moves become reads.
fn rewrite(module: &mut Module, graph: &FunctionGraph, rule: &mut Rule<'_>) -> Result<FunctionGraph> {
    let mut needed: HashSet<_> = graph.outputs().iter().map(|(_, value)| *value).collect();
    let is_live = |node: &&Node| {
        let live = updates_state(node)
            || matches!(node.op(), Op::Measure { .. })
            || node.results().iter().any(|value| needed.contains(value));
        needed.extend(node.operands().iter().filter(|_| live));
        live
    };
    let live: Vec<_> = graph.nodes().iter().rev().filter(is_live).collect();

    let mut b = Builder::new(module, graph.name());
    let mut copies = vec![None; graph.value_count()];
    for (name, input) in graph.inputs() {
        copies[input.index()] = Some(b.input(name, graph.ty(*input).clone()));
    }
    let copy = |copies: &[Option<Value>], value: &Value| copies[value.index()].expect("uses follow definitions");
    for node in live.into_iter().rev() {
        b.set_origin(node.origin());
        let operands: Vec<_> = node.operands().iter().map(|operand| copy(&copies, operand)).collect();
        let op = match node.op() {
            map @ Op::Map { .. } => map.clone(),
            op => op.map_bodies(|body| Body::new(rewrite(b.module_mut(), body, rule)?))?,
        };
        let results = match rule(&mut b, &op, &operands)? {
            // A version of state goes stale, so it cannot stand for a value that was computed from it.
            Some(results)
                if results.len() == 1 && operands.contains(&results[0]) && !b.module().states().is_empty() =>
            {
                b.push(Op::Reshape(b.ty(results[0]).shape().to_vec()), &results)?
            }
            Some(results) => results,
            None if updates_state(node) => update(&mut b, op, &operands)?,
            None => b.push(op, &operands)?,
        };
        node.results().iter().zip(results).for_each(|(value, result)| copies[value.index()] = Some(result));
    }
    graph.outputs().iter().for_each(|(name, value)| b.output(name, copy(&copies, value)));
    b.finish()
}

/// Calls `visit` with each node and its graph, those in bodies too.
pub(crate) fn each_node<'g>(graph: &'g FunctionGraph, visit: &mut impl FnMut(&'g FunctionGraph, &'g Node)) {
    for node in graph.nodes() {
        visit(graph, node);
        node.op().bodies().iter().for_each(|body| each_node(body, visit));
    }
}

/// A number in the element type of `like`.
fn number(b: &mut Builder<'_>, like: Value, value: impl Into<Scalar>) -> Result<Value> {
    b.literal(value, b.ty(like).dtype())
}

/// The least and the greatest value of a type. A `u64` is held as its bits.
fn range(dtype: DType) -> [Scalar; 2] {
    let unused = 64 - 8 * dtype.bytes() as u32;
    match dtype {
        DType::Bool => [false.into(), true.into()],
        _ if dtype.is_float() => [f64::NEG_INFINITY.into(), f64::INFINITY.into()],
        _ if dtype.is_signed() => [(i64::MIN >> unused).into(), (i64::MAX >> unused).into()],
        _ => [0.into(), ((u64::MAX >> unused) as i64).into()],
    }
}

/// A literal as it lies in memory.
pub(crate) fn literal_bytes(value: Scalar, dtype: DType) -> Vec<u8> {
    match dtype {
        DType::F16 => half::f16::from_f64(value.as_f64()).to_le_bytes().into(),
        DType::BF16 => half::bf16::from_f64(value.as_f64()).to_le_bytes().into(),
        DType::F32 => (value.as_f64() as f32).to_le_bytes().into(),
        DType::F64 => value.as_f64().to_le_bytes().into(),
        _ => value.as_i64().to_le_bytes()[..dtype.bytes()].into(),
    }
}
