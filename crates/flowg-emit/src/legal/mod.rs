//! Rewrites a function into what a graph format can say, so that its printer maps one node to one operation.
//!
//! After [`legalize`], a printer may rely on all of this:
//! - There is no state, no encoded constant, no `Pad`, and no operation or type that [`Dialect::has`] and
//!   [`Dialect::keeps`] both deny.
//! - Integers are never divided by 0 nor overflow in a division, shift counts are below the width, and a float that
//!   is cast to an integer fits it. There is no integer `Rem` or `Pow`.
//! - `Gather` and `Scatter` have one index operand, of i32 or i64 and in range; that of a scatter has rank 1.
//! - `Iota` has rank 1 and is i32 or i64. A `Slice` has a positive step, or else reverses its whole axis.
//! - There is no `Assert` and no `Entropy`: [`Legal`] says which ports stand for them.
//! - Among static shapes, only `Broadcast`, branches and loops give or take an empty tensor.

mod angles;
mod arithmetic;
mod codec;
mod effects;
mod indexing;
mod layout;
mod maps;
mod order;
mod ports;
mod types;

use flowg_ir::passes::{Exposed, dce, expose_effects};
use flowg_ir::{Builder, Combiner, DType, FunctionGraph, Module, Op, Result, Scalar, Type, Value, with_bodies};

use crate::Error;

pub(crate) use ports::{assumptions, place, unique_names};

/// What a format offers.
pub(crate) struct Dialect {
    pub(crate) name: &'static str,
    /// Whether shapes may hold symbols.
    pub(crate) symbolic: bool,
    /// Whether it has the operation for operands of this type.
    pub(crate) has: fn(&Op, DType) -> bool,
    /// Whether it has a composite whole, for operands of these types.
    pub(crate) keeps: fn(&Op, &[&Type]) -> bool,
    /// Whether its convolutions and pools must be channels-first, with weights as `oihw`.
    pub(crate) channels_first: bool,
    /// Whether its sorts and its minimum and maximum reductions treat NaN as the IR does.
    pub(crate) orders_nan: bool,
    /// Whether its scatter drops an update whose index is one past the end.
    pub(crate) drops_updates: bool,
    /// Whether consumers approximate powers in ways that fail at special values.
    pub(crate) rough_powers: bool,
    /// Whether their sines fail at large angles.
    pub(crate) rough_sines: bool,
    /// Whether a run can be made to fail.
    pub(crate) fails: bool,
}

/// A function in a dialect, and the module that holds its constants and symbols.
pub(crate) struct Legal {
    pub(crate) module: Module,
    pub(crate) graph: FunctionGraph,
    /// Whether the last input is random bits.
    pub(crate) takes_entropy: bool,
    /// If there are any, the last output says which failed, as that of an [`Exposed`] function does.
    pub(crate) assertions: Vec<String>,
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
    let graph = ports::without_state(&mut module, function)?;
    let mut graph = decompose(&mut module, graph, dialect)?;
    if dialect.channels_first {
        graph = layout::channels_first(&mut module, graph)?;
    }
    ports::check_sizes(&module, &graph, dialect)?;
    let Exposed { function: mut graph, takes_entropy, mut assertions, .. } = expose_effects(&mut module, &graph)?;
    if !dialect.fails && !std::mem::take(&mut assertions).is_empty() {
        graph = effects::poisoning(&mut module, &graph)?;
    }
    graph = rewrite(&mut module, &graph, &mut codec::rule())?;
    for rule in [types::empties, order::rule, indexing::rule, arithmetic::rule, types::empties, types::widen] {
        graph = rewrite(&mut module, &graph, &mut |b, op, operands| rule(b, dialect, op, operands))?;
    }
    graph = with_bodies(&mut module, &graph, &mut dce)?;
    Ok(Legal { module, graph, takes_entropy, assertions })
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
            _ if (dialect.keeps)(op, &Vec::from_iter(operands.iter().map(|&x| b.ty(x)))) => Ok(None),
            _ => {
                changed = true;
                b.decompose(op, operands).map(Some)
            }
        })?;
    }
    ports::check_nodes(module, &graph, dialect).map(|()| graph)
}

/// Applies a rule to each live node, those in branches and loops too.
fn rewrite(module: &mut Module, graph: &FunctionGraph, rule: &mut Rule<'_>) -> Result<FunctionGraph> {
    with_bodies(module, graph, &mut |module, graph| {
        flowg_ir::rewrite(module, graph, |r| match (r.op(), &r.operands().to_vec()) {
            (op, operands) if let Some(results) = rule(r, op, operands)? => Ok(Some(results)),
            // An update that merges goes through a copy, so that no kernel need merge in its epilogue.
            (op @ Op::Scatter(combiner), operands) if *combiner != Combiner::Replace && r.node().updates_state() => {
                let merged = r.push(op.clone(), operands)?[0];
                r.push(Op::Assign, &[operands[0], merged]).map(Some)
            }
            _ => Ok(None),
        })
    })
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
