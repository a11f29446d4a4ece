//! The spelling of operations and their attributes, which `.fg` files use too.

use std::sync::Arc;

use super::scan::Scanner;
use crate::attributes::Attributes;
use crate::tables::{Declared, Tables};
use crate::{ConstId, DType, Module, Op, Result, Scalar, StateId};

/// The shortest spelling that reads back to the same bits; a NaN is spelled as its bits.
pub(crate) fn spell_f32(value: f32) -> String {
    if value.is_nan() { format!("{:#x}", value.to_bits()) } else { format!("{value:?}") }
}

pub(crate) fn spell_f64(value: f64) -> String {
    if value.is_nan() { format!("{:#x}", value.to_bits()) } else { format!("{value:?}") }
}

/// What follows an operation's name and operands; possibly nothing.
pub(crate) fn attributes(op: &Op, tables: &Tables<'_>) -> String {
    match op {
        Op::Constant(id) => format!("@{}", id.index()),
        Op::State(id) | Op::Publish(id) => format!("@{}", id.index()),
        Op::Custom(custom) => format!("@{}", tables.custom(custom)),
        Op::If([then, otherwise]) => format!("then=@{} else=@{}", tables.body(then), tables.body(otherwise)),
        Op::While { body, turns } => format!("body=@{} turns={turns}", tables.body(body)),
        Op::Map { shape, targets, body } => format!("{shape:?} targets={targets} body=@{}", tables.body(body)),
        Op::Atomic(op) => op.to_string(),
        Op::Measure { symbol, bound } => format!("{symbol} bound={bound}"),
        Op::Literal(Scalar::Int(value), DType::U64) => format!("u64 {}", *value as u64),
        Op::Literal(Scalar::Int(value), dtype) => format!("{dtype} {value}"),
        Op::Literal(Scalar::Float(value), dtype) => format!("{dtype} {}", spell_f64(*value)),
        Op::DimValue(dim, dtype) => format!("{dtype} {dim}"),
        Op::Iota { ty, axis } => format!("{ty} axis={axis}"),
        Op::Cast(dtype) | Op::Bitcast(dtype) => dtype.to_string(),
        Op::Broadcast(shape) | Op::Reshape(shape) => format!("{shape:?}"),
        Op::Transpose(permutation) => format!("{permutation:?}"),
        Op::Slice { axis, start, len, step } => format!("axis={axis} start={start} len={len} step={step}"),
        Op::Concat { axis } => format!("axis={axis}"),
        Op::Pad { axis, before, after } => format!("axis={axis} before={before} after={after}"),
        Op::Scatter(combiner) => combiner.to_string(),
        Op::Reduce { op, axis } | Op::Scan { op, axis } => format!("{op} axis={axis}"),
        Op::Sort { axis, descending } | Op::Sorted { axis, descending } => {
            format!("axis={axis} descending={descending}")
        }
        Op::MatMul { transpose_b, precision } => format!("transpose_b={transpose_b} precision={precision}"),
        Op::RmsNorm(attributes) => attributes.spell_fields(),
        Op::LayerNorm(attributes) => attributes.spell_fields(),
        Op::GroupNorm(attributes) => attributes.spell_fields(),
        Op::Rope(attributes) => attributes.spell_fields(),
        Op::CachedAttention(attributes) => attributes.spell_fields(),
        Op::ExpertMatMul(attributes) => attributes.spell_fields(),
        Op::Fft(attributes) => attributes.spell_fields(),
        Op::Conv(attributes) => attributes.spell_fields(),
        Op::ConvTranspose(attributes) => attributes.spell_fields(),
        Op::Pool(attributes) => attributes.spell_fields(),
        Op::Resize(attributes) => attributes.spell_fields(),
        Op::Assert(message) => format!("{message:?}"),
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Gather | Op::Assign => String::new(),
        Op::Softmax | Op::Silu | Op::ArgMax | Op::SelectiveScan | Op::DeltaRule | Op::Clock | Op::Entropy => {
            String::new()
        }
    }
}

/// Reads the attributes of the operation called `name`. Gives `None` if there is no such operation.
pub(crate) fn parse(name: &str, s: &mut Scanner<'_>, module: &Module, declared: &Declared) -> Result<Option<Op>> {
    let Declared { customs, bodies } = declared;
    let body = |s: &mut Scanner<'_>, key| s.key(key)?.reference("body", bodies.len()).map(|i| bodies[i].clone());
    let axis = |s: &mut Scanner<'_>| s.key("axis")?.integer();
    Ok(Some(match name {
        "constant" => Op::Constant(ConstId(s.reference("constant", module.constants().len())? as u32)),
        "state" => Op::State(StateId(s.reference("state", module.states().len())? as u32)),
        "custom" => Op::Custom(customs[s.reference("custom op", customs.len())?].clone()),
        "if" => Op::If([body(s, "then")?, body(s, "else")?]),
        "while" => Op::While { body: body(s, "body")?, turns: s.key("turns")?.dim()? },
        "map" => {
            Op::Map { shape: s.list(Scanner::dim)?, targets: s.key("targets")?.integer()?, body: body(s, "body")? }
        }
        "atomic" => Op::Atomic(s.keyword()?),
        "clock" => Op::Clock,
        "assert" => Op::Assert(s.string()?.into()),
        "entropy" => Op::Entropy,
        "publish" => Op::Publish(StateId(s.reference("state", module.states().len())? as u32)),
        "measure" => Op::Measure { symbol: s.word("a symbol")?.into(), bound: s.key("bound")?.dim()? },
        "literal" => match s.keyword()? {
            DType::U64 => Op::Literal(Scalar::Int(s.integer::<u64>()? as i64), DType::U64),
            dtype if dtype.is_float() => Op::Literal(Scalar::Float(s.f64()?), dtype),
            dtype => Op::Literal(Scalar::Int(s.integer()?), dtype),
        },
        "dim" => {
            let dtype = s.keyword()?;
            Op::DimValue(s.dim()?, dtype)
        }
        "iota" => Op::Iota { ty: s.ty()?, axis: axis(s)? },
        "select" => Op::Select,
        "cast" => Op::Cast(s.keyword()?),
        "bitcast" => Op::Bitcast(s.keyword()?),
        "broadcast" => Op::Broadcast(s.list(Scanner::dim)?),
        "reshape" => Op::Reshape(s.list(Scanner::dim)?),
        "transpose" => Op::Transpose(s.list(Scanner::integer)?),
        "slice" => Op::Slice {
            axis: axis(s)?,
            start: s.key("start")?.dim()?,
            len: s.key("len")?.dim()?,
            step: s.key("step")?.integer()?,
        },
        "concat" => Op::Concat { axis: axis(s)? },
        "pad" => Op::Pad { axis: axis(s)?, before: s.key("before")?.dim()?, after: s.key("after")?.dim()? },
        "gather" => Op::Gather,
        "scatter" => Op::Scatter(s.keyword()?),
        "assign" => Op::Assign,
        "reduce" => Op::Reduce { op: s.keyword()?, axis: axis(s)? },
        "scan" => Op::Scan { op: s.keyword()?, axis: axis(s)? },
        "sorted" => Op::Sorted { axis: axis(s)?, descending: s.key("descending")?.flag()? },
        "sort" => Op::Sort { axis: axis(s)?, descending: s.key("descending")?.flag()? },
        "matmul" => {
            Op::MatMul { transpose_b: s.key("transpose_b")?.flag()?, precision: s.key("precision")?.keyword()? }
        }
        "softmax" => Op::Softmax,
        "silu" => Op::Silu,
        "argmax" => Op::ArgMax,
        "rms_norm" => Op::RmsNorm(Attributes::read_fields(s)?),
        "layer_norm" => Op::LayerNorm(Attributes::read_fields(s)?),
        "group_norm" => Op::GroupNorm(Attributes::read_fields(s)?),
        "rope" => Op::Rope(Attributes::read_fields(s)?),
        "cached_attention" => Op::CachedAttention(Attributes::read_fields(s)?),
        "expert_matmul" => Op::ExpertMatMul(Attributes::read_fields(s)?),
        "fft" => Op::Fft(Attributes::read_fields(s)?),
        "conv" => Op::Conv(Arc::new(Attributes::read_fields(s)?)),
        "conv_transpose" => Op::ConvTranspose(Arc::new(Attributes::read_fields(s)?)),
        "pool" => Op::Pool(Arc::new(Attributes::read_fields(s)?)),
        "resize" => Op::Resize(Arc::new(Attributes::read_fields(s)?)),
        "selective_scan" => Op::SelectiveScan,
        "delta_rule" => Op::DeltaRule,
        _ => {
            let binary = || name.parse().map(Op::Binary).or_else(|_| name.parse().map(Op::Compare));
            return Ok(name.parse().map(Op::Unary).or_else(|_| binary()).ok());
        }
    }))
}
