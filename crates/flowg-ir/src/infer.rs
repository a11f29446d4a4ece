//! The type rule of each operation.

mod images;
mod layers;
mod map;

use std::collections::BTreeMap;

use crate::error::ensure;
use crate::{BinaryOp, DType, Dim, FunctionGraph, Module, Op, ReduceOp, Scalar, State, StateId, Type, UnaryOp};

/// The most axes that a value may have.
const MAX_RANK: usize = 32;

type Checked<T = ()> = Result<T, String>;

/// The result types of `op`, or the reason why the operands do not suit it.
pub(crate) fn infer(module: &Module, op: &Op, operands: &[&Type]) -> Checked<Vec<Type>> {
    let results = match op {
        Op::Sort { axis, .. } => {
            let [x] = exactly(operands)?;
            length(x, *axis)?;
            vec![x.clone(), x.with_dtype(DType::I32)]
        }
        Op::SelectiveScan => layers::selective_scan(exactly(operands)?)?,
        Op::DeltaRule => layers::delta_rule(exactly(operands)?)?,
        Op::Fft(_) => {
            let [real, imaginary] = exactly(operands)?;
            same(real, imaginary).and(last(real))?;
            vec![accepts(matches!(real.dtype(), DType::F32 | DType::F64), real)?; 2]
        }
        Op::Map { shape, targets, body } => map::map(shape, *targets, body, operands)?,
        Op::Atomic(op) => map::atomic(*op, operands)?,
        Op::Custom(custom) => {
            let symbols = unify(custom.operands(), operands)?;
            custom.results().iter().map(|ty| ty.map_dims(|dim| bound(dim, &symbols))).collect()
        }
        Op::If([then, otherwise]) => {
            let results = call(then, conditioned(operands)?)?;
            let others = call(otherwise, &operands[1..])?;
            ensure!(results == others, "one branch gives {results:?} and the other {others:?}");
            ensure!(!results.is_empty(), "its branches give nothing");
            results
        }
        Op::While { body, .. } => {
            let next = call(body, conditioned(operands)?)?;
            let repeats = next.len() <= operands.len() && next.iter().zip(operands).all(|(next, &first)| next == first);
            ensure!(
                repeats && next.len() > 1,
                "its body gives {next:?}, not a condition and the first of {operands:?}"
            );
            next[1..].to_vec()
        }
        _ => vec![single(module, op, operands)?],
    };
    results.iter().try_for_each(well_formed)?;
    Ok(results)
}

/// The operands after the first, which is a condition.
fn conditioned<'a>(operands: &'a [&'a Type]) -> Checked<&'a [&'a Type]> {
    let (&condition, rest) = operands.split_first().ok_or("it needs a condition")?;
    ensure!(*condition == Type::scalar(DType::Bool), "its condition is {condition}, not bool[]");
    Ok(rest)
}

fn call(body: &FunctionGraph, arguments: &[&Type]) -> Checked<Vec<Type>> {
    let taken = body.types_of(body.inputs());
    ensure!(taken.iter().eq(arguments.iter().copied()), "body {:?} takes {taken:?}, not {arguments:?}", body.name());
    Ok(body.types_of(body.outputs()))
}

/// Refuses a type that no tensor can have.
pub(crate) fn well_formed(ty: &Type) -> Checked {
    ensure!(ty.rank() <= MAX_RANK, "rank {} is above the limit of {MAX_RANK}", ty.rank());
    ensure!(!ty.elements().is_overflow(), "the size of {ty} overflows");
    ensure!(!ty.shape().iter().any(negative), "{ty} has a negative length");
    Ok(())
}

/// Binds each bare symbol of the declared types so that they equal the given ones.
pub(crate) fn unify(declared: &[Type], given: &[&Type]) -> Checked<BTreeMap<String, Dim>> {
    ensure!(declared.len() == given.len(), "it takes {} operands, not {}", declared.len(), given.len());
    let mut symbols = BTreeMap::new();
    for (formal, actual) in declared.iter().zip(given).flat_map(|(a, b)| a.shape().iter().zip(b.shape())) {
        if let Some(name) = formal.as_symbol() {
            symbols.entry(name.to_owned()).or_insert_with(|| actual.clone());
        }
    }
    for (index, (formal, actual)) in declared.iter().zip(given).enumerate() {
        let expected = formal.map_dims(|dim| bound(dim, &symbols));
        ensure!(expected == **actual, "operand {index} is {actual}, expected {expected}");
    }
    Ok(symbols)
}

/// A dimension under the outcome of [`unify`].
pub(crate) fn bound(dim: &Dim, symbols: &BTreeMap<String, Dim>) -> Dim {
    dim.substitute(|name| symbols.get(name).cloned())
}

fn negative(dim: &Dim) -> bool {
    dim.as_const().is_some_and(|value| value < 0)
}

fn exactly<'a, const N: usize>(operands: &[&'a Type]) -> Checked<[&'a Type; N]> {
    operands.try_into().map_err(|_| format!("it takes {N} operands, not {}", operands.len()))
}

fn length(x: &Type, axis: usize) -> Checked<&Dim> {
    x.shape().get(axis).ok_or_else(|| format!("{x} has no axis {axis}"))
}

fn last(x: &Type) -> Checked<&Dim> {
    x.shape().last().ok_or_else(|| format!("{x} has no axis"))
}

fn with_length(x: &Type, axis: usize, length: Dim) -> Type {
    let mut shape = x.shape().to_vec();
    shape[axis] = length;
    Type::new(x.dtype(), shape)
}

fn float(x: &Type) -> Checked {
    ensure!(x.dtype().is_float(), "it needs floats, not {x}");
    Ok(())
}

fn same(a: &Type, b: &Type) -> Checked {
    ensure!(a == b, "operands {a} and {b} differ");
    Ok(())
}

fn accepts(accepted: bool, x: &Type) -> Checked<Type> {
    ensure!(accepted, "it is not defined for {}", x.dtype());
    Ok(x.clone())
}

fn single(module: &Module, op: &Op, operands: &[&Type]) -> Checked<Type> {
    match op {
        Op::Constant(id) => {
            let [] = exactly(operands)?;
            Ok(module.constants().get(id.index()).ok_or("the module has no such constant")?.ty().clone())
        }
        Op::State(id) => {
            let [] = exactly(operands)?;
            Ok(slot(module, *id)?.ty().clone())
        }
        Op::Publish(id) => {
            let ([x], slot) = (exactly(operands)?, slot(module, *id)?);
            ensure!(slot.name().starts_with(State::METRICS), "only slots of metrics are published to");
            same(slot.ty(), x).map(|()| x.clone())
        }
        Op::Assert(_) => conditioned(operands).and_then(exactly::<0>).map(|[]| Type::scalar(DType::Bool)),
        Op::Entropy => exactly(operands).map(|[]| Type::scalar(DType::U32)),
        Op::Clock => {
            let [x] = exactly(operands)?;
            ensure!(x.rank() == 0, "it waits for a value of rank 0, not {x}");
            Ok(Type::scalar(DType::U32))
        }
        Op::Literal(value, dtype) => {
            let [] = exactly(operands)?;
            ensure!(literal_fits(*value, *dtype), "{value:?} is not a value of {dtype}");
            Ok(Type::scalar(*dtype))
        }
        Op::DimValue(_, dtype) => {
            let [] = exactly(operands)?;
            accepts(*dtype != DType::Bool, &Type::scalar(*dtype))
        }
        Op::Iota { ty, axis } => {
            let [] = exactly(operands)?;
            length(ty, *axis)?;
            accepts(ty.dtype() != DType::Bool, ty)
        }
        Op::Unary(op) => {
            let [x] = exactly(operands)?;
            match op {
                UnaryOp::Neg | UnaryOp::Abs => accepts(x.dtype() != DType::Bool, x),
                UnaryOp::Not => accepts(!x.dtype().is_float(), x),
                _ => accepts(x.dtype().is_float(), x),
            }
        }
        Op::Binary(op) => {
            let [a, b] = exactly(operands)?;
            same(a, b)?;
            match op {
                BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => accepts(!a.dtype().is_float(), a),
                BinaryOp::Shl | BinaryOp::Shr => accepts(a.dtype().is_integer(), a),
                BinaryOp::Min | BinaryOp::Max => Ok(a.clone()),
                _ => accepts(a.dtype() != DType::Bool, a),
            }
        }
        Op::Compare(_) => {
            let [a, b] = exactly(operands)?;
            same(a, b)?;
            Ok(a.with_dtype(DType::Bool))
        }
        Op::Select => {
            let [condition, a, b] = exactly(operands)?;
            same(a, b)?;
            let expected = a.with_dtype(DType::Bool);
            ensure!(*condition == expected, "the condition is {condition}, expected {expected}");
            Ok(a.clone())
        }
        Op::Cast(dtype) => Ok(exactly::<1>(operands)?[0].with_dtype(*dtype)),
        Op::Bitcast(dtype) => {
            let [x] = exactly(operands)?;
            ensure!(x.dtype().bytes() == dtype.bytes(), "{} and {dtype} differ in width", x.dtype());
            ensure!(x.dtype() != DType::Bool && *dtype != DType::Bool, "it is not defined for bool");
            Ok(x.with_dtype(*dtype))
        }
        Op::Broadcast(shape) => {
            let [x] = exactly(operands)?;
            let stretches = |(from, to): (&Dim, &Dim)| from == to || from.as_const() == Some(1);
            let fits = x.rank() <= shape.len() && x.shape().iter().rev().zip(shape.iter().rev()).all(stretches);
            ensure!(fits, "{x} does not broadcast to {shape:?}");
            Ok(Type::new(x.dtype(), shape))
        }
        Op::Reshape(shape) => {
            let [x] = exactly(operands)?;
            let result = Type::new(x.dtype(), shape);
            well_formed(&result)?;
            ensure!(result.elements() == x.elements(), "{x} and {result} differ in their number of elements");
            Ok(result)
        }
        Op::Transpose(permutation) => {
            let [x] = exactly(operands)?;
            let complete = permutation.len() == x.rank() && (0..x.rank()).all(|axis| permutation.contains(&axis));
            ensure!(complete, "{permutation:?} is not a permutation of the axes of {x}");
            Ok(Type::new(x.dtype(), permutation.iter().map(|&axis| &x.shape()[axis])))
        }
        Op::Slice { axis, start, len, step } => {
            let [x] = exactly(operands)?;
            let top = length(x, *axis)? - 1;
            ensure!(*step != 0, "the step is zero");
            let ends = [start.clone(), start + (len - 1) * *step];
            let outside = ends.iter().any(|end| end.is_overflow() || negative(end) || negative(&(&top - end)));
            // A symbolic length may turn out to be zero, and an empty slice lies anywhere.
            ensure!(
                !outside || len.as_const().is_none_or(|len| len == 0) && !ends[1].is_overflow(),
                "indices {ends:?} lie outside axis {axis} of {x}"
            );
            Ok(with_length(x, *axis, len.clone()))
        }
        Op::Concat { axis } => {
            let first = operands.first().ok_or("it needs an operand")?;
            let total = operands.iter().map(|x| length(x, *axis)).sum::<Checked<Dim>>()?;
            let result = with_length(first, *axis, total.clone());
            for x in operands {
                ensure!(with_length(x, *axis, total.clone()) == result, "{first} and {x} differ outside axis {axis}");
            }
            Ok(result)
        }
        Op::Pad { axis, before, after } => {
            let [x, fill] = exactly(operands)?;
            ensure!(*fill == Type::scalar(x.dtype()), "the fill is {fill}, expected {}[]", x.dtype());
            ensure!(!negative(before) && !negative(after), "the padding is negative");
            Ok(with_length(x, *axis, length(x, *axis)? + before + after))
        }
        Op::Gather => {
            let (x, indices) = operands.split_first().ok_or("it needs a tensor and indices")?;
            indexed(x, indices)
        }
        Op::Scatter(combiner) => {
            let [target, updates, indices @ ..] = operands else { return Err("it needs a target and updates".into()) };
            let expected = indexed(target, indices)?;
            ensure!(**updates == expected, "the updates are {updates}, expected {expected}");
            let arithmetic = matches!(combiner, crate::Combiner::Add | crate::Combiner::Mul);
            accepts(!arithmetic || target.dtype() != DType::Bool, target)
        }
        Op::Assign => {
            let [slot, value] = exactly(operands)?;
            same(slot, value)?;
            Ok(slot.clone())
        }
        Op::Reduce { op: fold, axis } | Op::Scan { op: fold, axis } => {
            let [x] = exactly(operands)?;
            length(x, *axis)?;
            accepts(x.dtype() != DType::Bool || matches!(fold, ReduceOp::Min | ReduceOp::Max), x)?;
            let mut shape = x.shape().to_vec();
            if matches!(op, Op::Reduce { .. }) {
                shape.remove(*axis);
            }
            Ok(Type::new(x.dtype(), shape))
        }
        Op::MatMul { transpose_b, .. } => matmul(exactly(operands)?, *transpose_b),
        Op::RmsNorm(_) => {
            let [x, weight] = exactly(operands)?;
            float(x).and(float(weight))?;
            ensure!(weight.shape() == [last(x)?.clone()], "weight {weight} does not match the last axis of {x}");
            Ok(x.clone())
        }
        Op::Softmax => {
            let [x] = exactly(operands)?;
            last(x)?;
            accepts(x.dtype().is_float(), x)
        }
        Op::Silu => {
            let [x] = exactly(operands)?;
            accepts(x.dtype().is_float(), x)
        }
        Op::ArgMax => {
            let [x] = exactly(operands)?;
            ensure!(last(x)?.as_const() != Some(0), "the last axis of {x} is empty");
            Ok(Type::new(DType::I32, &x.shape()[..x.rank() - 1]))
        }
        Op::Sorted { axis, .. } => exactly(operands).and_then(|[x]| length(x, *axis).map(|_| x.clone())),
        Op::Rope(_) => layers::rope(exactly(operands)?),
        Op::CachedAttention(attention) => layers::attention(operands, attention),
        Op::LayerNorm(_) => layers::layer_norm(operands),
        Op::GroupNorm(norm) => layers::group_norm(operands, norm.groups),
        Op::Conv(conv) => images::conv(operands, conv),
        Op::ConvTranspose(conv) => images::conv_transpose(operands, conv),
        Op::Pool(pool) => images::pool(exactly(operands)?, pool),
        Op::Resize(resize) => images::resize(exactly(operands)?, resize),
        Op::ExpertMatMul(_) => layers::expert_matmul(exactly(operands)?),
        Op::Measure { symbol, .. } => {
            let [count] = exactly(operands)?;
            ensure!(count.rank() == 0 && count.dtype().is_integer(), "it measures an integer of rank 0, not {count}");
            let free = module.symbol(symbol).is_some_and(|symbol| symbol.min() == 0 && symbol.max().is_none());
            ensure!(free, "symbol {symbol:?} must be declared with a minimum of 0 and no maximum");
            Ok(Type::scalar(DType::I32))
        }
        Op::Sort { .. }
        | Op::SelectiveScan
        | Op::DeltaRule
        | Op::Fft(_)
        | Op::Custom(_)
        | Op::If(_)
        | Op::While { .. }
        | Op::Map { .. }
        | Op::Atomic(_) => {
            unreachable!("`infer` handles operations with several results")
        }
    }
}

fn slot(module: &Module, id: StateId) -> Checked<&State> {
    Ok(module.states().get(id.index()).ok_or("the module has no such state slot")?)
}

fn literal_fits(value: Scalar, dtype: DType) -> bool {
    let bits = 8 * dtype.bytes() as u32;
    match value {
        Scalar::Float(_) => dtype.is_float(),
        Scalar::Int(_) if dtype.is_float() => false,
        Scalar::Int(_) if bits == 64 => true,
        Scalar::Int(value) if dtype == DType::Bool => value >> 1 == 0,
        Scalar::Int(value) if dtype.is_signed() => matches!(value >> (bits - 1), 0 | -1),
        Scalar::Int(value) => value >> bits == 0,
    }
}

/// The type of what `indices` select from `x`.
fn indexed(x: &Type, indices: &[&Type]) -> Checked<Type> {
    let first = indices.first().ok_or("it needs at least one index operand")?;
    ensure!(indices.len() <= x.rank(), "{} index operands are too many for {x}", indices.len());
    for index in indices {
        ensure!(index.dtype().is_integer(), "indices must be integers, not {index}");
        ensure!(index.shape() == first.shape(), "indices {first} and {index} differ in shape");
    }
    Ok(Type::new(x.dtype(), first.shape().iter().chain(&x.shape()[indices.len()..])))
}

fn matmul([a, b]: [&Type; 2], transpose_b: bool) -> Checked<Type> {
    let ([batch @ .., m, k], [b_batch @ .., rows, columns]) = (a.shape(), b.shape()) else {
        return Err(format!("{a} and {b} must both have rank 2 or more"));
    };
    let (inner, n) = if transpose_b { (columns, rows) } else { (rows, columns) };
    ensure!(k == inner, "{a} has an inner length of {k}, but {b} has {inner}");
    ensure!(b_batch.is_empty() || batch == b_batch, "{a} and {b} differ in their batch axes");
    let dtype = match (a.dtype(), b.dtype()) {
        (x, y) if x.is_float() && y.is_float() && (x == DType::F64 || y == DType::F64) => DType::F64,
        (x, y) if x.is_float() && y.is_float() => DType::F32,
        (x, y) if x == y && x.is_integer() => x,
        (x, y) => return Err(format!("it cannot multiply {x} by {y}")),
    };
    Ok(Type::new(dtype, batch.iter().chain([m, n])))
}
