//! Operators that make tensors: constants, ranges and random numbers.

use std::f64::consts::TAU;

use flowg_ir::{DType, Dim};
use onnx_protobuf::attribute_proto::AttributeType::{SPARSE_TENSOR, TENSOR};

use super::{Expr, Item, Node, Operator, Result, items, many, one};
use crate::error::{refuse, require};
use crate::formula::slice::float_range_length;
use crate::onnx::walk::name_of;

pub(super) const OPERATORS: &[Operator] = &[
    items("Constant", "value sparse_value value_float value_floats value_int value_ints", constant),
    items("ConstantOfShape", "value", constant_of_shape),
    one("Range", "stash_type", range).wide(),
    one("EyeLike", "dtype k", eye_like),
    one("RandomUniform", "dtype low high seed shape", |n| random_uniform(n, &listed_shape(n)?, DType::F32)),
    one("RandomUniformLike", "dtype low high seed", |n| random_uniform(n, &n.input(0).shape(), n.input(0).dtype())),
    one("RandomNormal", "dtype mean scale seed shape", |n| random_normal(n, &listed_shape(n)?, DType::F32)),
    one("RandomNormalLike", "dtype mean scale seed", |n| random_normal(n, &n.input(0).shape(), n.input(0).dtype())),
    one("Bernoulli", "dtype seed", bernoulli),
    many("Dropout", "ratio seed", dropout).wide(),
];

fn stored<'g>(n: &Node<'g>) -> Result<Option<Item<'g>>> {
    let store = &n.scope.import.store;
    let dense = n.attribute("value", TENSOR).map(|attribute| store.read(&attribute.t));
    let sparse =
        || n.attribute("sparse_value", SPARSE_TENSOR).map(|attribute| store.read_sparse(&attribute.sparse_tensor));
    Ok(dense.or_else(sparse).transpose()?.map(|stored| Item::constant(n.tracer, name_of(n.proto), stored)))
}

fn constant<'g>(n: &Node<'g>) -> Result<Vec<Item<'g>>> {
    let listed = (n.maybe_float("value_float").map(|value| n.tracer.literal(value, DType::F32)))
        .or_else(|| n.maybe_int("value_int").map(|value| n.tracer.literal(value, DType::I64)))
        .or_else(|| n.floats("value_floats").map(|values| n.tracer.floats(values, DType::F32)))
        .or_else(|| n.ints("value_ints").map(|values| n.tracer.ints(values, DType::I64)));
    let Some(item) = stored(n)?.or(listed.map(Item::Tensor)) else { refuse!(Malformed, "it has no value") };
    Ok(vec![item])
}

fn constant_of_shape<'g>(n: &Node<'g>) -> Result<Vec<Item<'g>>> {
    let (element, value) = stored(n)?.unwrap_or_else(|| Item::Tensor(n.tracer.literal(0, DType::F32))).stored()?;
    Ok(vec![Item::new(element, value.scalar().broadcast(n.input(0).sizes()?))])
}

fn range<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let [start, limit, delta] = [0, 1, 2].map(|index| n.input(index).scalar());
    require!(delta.float()? != 0.0, "the step is zero");
    let count = if start.dtype().is_float() {
        float_range_length(start, limit, delta)?
    } else {
        let step = delta.int()?;
        ((limit.size()? - start.size()?) * step.signum() - 1).floor_div(&step.saturating_abs().into()) + 1
    };
    let steps = n.tracer.count(if n.tracer.assume(&count) { count } else { 0.into() }, 0, 1);
    Ok(steps.cast(start.dtype()) * delta + start)
}

fn eye_like<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, [rows, columns]) = (n.input(0), n.input(0).dims()?);
    let above = n.tracer.count(columns, 1, 2) - n.tracer.count(rows, 0, 2);
    Ok(above.eq(n.tracer.literal(n.int("k", 0), DType::I64).index()).cast(n.dtype("dtype", x.dtype())?))
}

fn listed_shape(n: &Node<'_>) -> Result<Vec<Dim>> {
    let Some(shape) = n.ints("shape") else { refuse!(Malformed, "attribute \"shape\" is missing") };
    Ok(shape.into_iter().map(Dim::from).collect())
}

/// Numbers strictly between 0 and 1: a hash of the node, each position and iteration, and the seed or the run's entropy.
fn uniform<'g>(n: &Node<'g>, shape: &[Dim]) -> Result<Expr<'g>> {
    let attribute = n.attributes.iter().find(|(name, _)| *name == "seed");
    let seed = attribute.map(|(_, seed)| n.tracer.literal(seed.f.to_bits() ^ seed.i as u32, DType::U32));
    let stream = seed.unwrap_or(n.scope.import.entropy) ^ i64::from((n.scope.step()? as u32).wrapping_mul(0x9e37_79b9));
    let stir = |x: Expr<'g>| {
        [(16, 0x85eb_ca6b_i64), (13, 0xc2b2_ae35), (16, 1)]
            .into_iter()
            .fold(x, |x, (shift, odd)| (x ^ (x >> shift)) * odd)
    };
    let position = n.tracer.count(shape.iter().product::<Dim>(), 0, 1).cast(DType::U32);
    let bits = stir(stir(position + 1) ^ stream);
    let bits = n
        .scope
        .import
        .iterations
        .borrow()
        .iter()
        .fold(bits, |bits, iteration| stir(bits ^ stir(iteration.cast(DType::U32) + 1)));
    Ok((((bits >> 9).cast(DType::F32) + 0.5) * 0.5f64.powi(23)).reshape(shape))
}

fn random_uniform<'g>(n: &Node<'g>, shape: &[Dim], dtype: DType) -> Result<Expr<'g>> {
    let (low, high) = (n.float("low", 0.0), n.float("high", 1.0));
    Ok((uniform(n, shape)? * (high - low) + low).cast(n.dtype("dtype", dtype)?))
}

fn random_normal<'g>(n: &Node<'g>, shape: &[Dim], dtype: DType) -> Result<Expr<'g>> {
    let radius = (-2.0 * uniform(n, shape)?.log()).max(0).sqrt();
    let standard = radius * (TAU * (uniform(n, shape)? - 0.5)).cos();
    Ok((standard * n.float("scale", 1.0) + n.float("mean", 0.0)).cast(n.dtype("dtype", dtype)?))
}

fn bernoulli<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let chance = n.input(0);
    Ok(uniform(n, &chance.shape())?.lt(chance.cast(DType::F32)).cast(n.dtype("dtype", chance.dtype())?))
}

fn dropout<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let x = n.input(0);
    let training = match n.optional(2) {
        Some(flag) if !flag.is_constant() || flag.int()? != 0 => flag.scalar(),
        _ => {
            return Ok(vec![
                x,
                n.tracer.literal(1, if n.version < 10 { x.dtype() } else { DType::Bool }).broadcast(x.shape()),
            ]);
        }
    };
    let ratio = training.select(n.optional(1).map_or_else(|| x.like(0.5), |ratio| ratio.scalar().cast(x.dtype())), 0);
    let kept = uniform(n, &x.shape())?.ge(ratio.cast(DType::F32));
    Ok(vec![kept.select(x / (1.0 - ratio), 0), kept])
}
