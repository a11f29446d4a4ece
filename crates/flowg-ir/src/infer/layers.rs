//! The type rules of norms, and of the composites that language models are made of.

use super::{Checked, float, last, negative, same};
use crate::error::ensure;
use crate::{AttentionOperands, CachedAttention, DType, Dim, Type};

/// A weight and perhaps a bias, each with `length` floats.
fn affine(operands: &[&Type], length: &Dim) -> Checked {
    ensure!(operands.len() <= 2, "it takes at most 3 operands, not {}", operands.len() + 1);
    operands.iter().try_for_each(|each| {
        ensure!(each.shape() == [length.clone()], "a weight or a bias must have {length} elements, and is {each}");
        float(each)
    })
}

pub(super) fn layer_norm(operands: &[&Type]) -> Checked<Type> {
    let [x, _, ..] = *operands else { return Err("it needs a tensor and a weight".into()) };
    float(x).and(affine(&operands[1..], last(x)?)).map(|()| x.clone())
}

pub(super) fn group_norm(operands: &[&Type], groups: u32) -> Checked<Type> {
    let x = *operands.first().ok_or("it needs a tensor")?;
    let [_, channels, ..] = x.shape() else { return Err(format!("{x} has no channels")) };
    let divides = groups == 0 || channels.floor_div(&groups.into()) * i64::from(groups) == *channels;
    ensure!(divides, "{channels} channels do not fall into {groups} groups");
    float(x).and(affine(&operands[1..], channels)).map(|()| x.clone())
}

pub(super) fn rope([x, cos, sin]: [&Type; 3]) -> Checked<Type> {
    float(x).and(float(cos)).and(same(cos, sin))?;
    let ([tokens, _, width], [rows, pairs]) = (x.shape(), cos.shape()) else {
        return Err(format!("expected [T, H, D] and [T, R/2], not {x} and {cos}"));
    };
    ensure!(tokens == rows, "{x} and {cos} differ in their first axis");
    ensure!(!negative(&(width - pairs * 2)), "{pairs} pairs do not fit in a head of {width}");
    Ok(x.clone())
}

fn divides(part: &Dim, whole: &Dim) -> bool {
    part.as_const() != Some(0) && whole.floor_div(part) * part == *whole
}

/// A cache of floats, or of `i8` with these scales.
fn cache(entries: &Type, scales: Option<&Type>) -> Checked {
    let Some(scales) = scales else {
        ensure!(entries.dtype().is_float(), "the cache must hold floats, not {entries}");
        return Ok(());
    };
    ensure!(entries.dtype() == DType::I8, "a cache with scales must hold i8, not {entries}");
    let fits = scales.rank() == 4
        && scales.shape()[..3] == entries.shape()[..3]
        && divides(&scales.shape()[3], &entries.shape()[3]);
    ensure!(fits, "the scales {scales} are not those of blocks of {entries}");
    float(scales)
}

pub(super) fn attention(operands: &[&Type], attention: &CachedAttention) -> Checked<Type> {
    let (cap, count) = (attention.cap.get(), operands.len());
    let AttentionOperands { queries: q, keys, values, sequences, positions, firsts, sinks, pages, scales } =
        attention.operands(operands).ok_or_else(|| format!("its attributes do not announce {count} operands"))?;
    ensure!(cap.is_finite() && cap >= 0.0, "the cap is {cap}, not a finite number of zero or more");
    let ([tokens, heads, width], [_, _, kv_heads, kv_width]) = (q.shape(), keys.shape()) else {
        return Err(format!("expected queries [T, H, D] and keys [S, C, Hkv, D], not {q} and {keys}"));
    };
    ensure!(q.dtype() == DType::F32, "queries must be f32, not {q}");
    let agree = values.rank() == 4 && keys.shape()[..3] == values.shape()[..3];
    ensure!(agree, "keys {keys} and values {values} differ in shape");
    cache(keys, scales.map(|scales| scales[0])).and(cache(values, scales.map(|scales| scales[1])))?;
    ensure!(width == kv_width, "queries {q} and keys {keys} differ in head width");
    ensure!(divides(kv_heads, heads), "{heads} heads are not a multiple of {kv_heads} key-value heads");

    let ids = Type::new(DType::I32, [tokens]);
    ensure!(*sequences == ids && *positions == ids, "sequences and positions must be {ids}");
    ensure!(firsts.is_none_or(|firsts| *firsts == ids), "the first slots must be {ids}");
    let scores = Type::new(DType::F32, [heads]);
    ensure!(sinks.is_none_or(|sinks| *sinks == scores), "the sinks must be {scores}");
    let is_table = |pages: &Type| pages.dtype() == DType::I32 && pages.rank() == 2;
    ensure!(pages.is_none_or(is_table), "the page table must be a matrix of i32");

    let stored = &values.shape()[3];
    let read = if attention.value_width == 0 { stored.clone() } else { attention.value_width.into() };
    ensure!((stored - &read).lower_bound() >= Some(0), "values {values} do not have {read} features");
    Ok(Type::new(DType::F32, [tokens, heads, &read]))
}

pub(super) fn expert_matmul([x, weights, experts]: [&Type; 3]) -> Checked<Type> {
    let ([rows @ .., depth], [_, columns, inner]) = (x.shape(), weights.shape()) else {
        return Err(format!("expected rows [R.., K] and weights [E, N, K], not {x} and {weights}"));
    };
    for operand in [x, weights] {
        ensure!(
            operand.dtype().is_float() && operand.dtype() != DType::F64,
            "it needs floats up to f32, not {operand}"
        );
    }
    ensure!(depth == inner, "{x} has an inner length of {depth}, but {weights} has {inner}");
    let expected = Type::new(DType::I32, rows);
    ensure!(*experts == expected, "the experts are {experts}, expected {expected}");
    Ok(Type::new(DType::F32, rows.iter().chain([columns])))
}

pub(super) fn selective_scan(operands: [&Type; 6]) -> Checked<Vec<Type>> {
    let [state, x, _, b, ..] = operands;
    let ([streams, heads, width, depth], [tokens, groups, _]) = (state.shape(), b.shape()) else {
        return Err(format!("expected a state [S, H, P, N] and b [T, G, N], not {state} and {b}"));
    };
    let floats = |shape: &[_]| Type::new(DType::F32, shape.iter().copied());
    let expected = [
        floats(&[streams, heads, width, depth]),
        floats(&[tokens, heads, width]),
        floats(&[tokens, heads]),
        floats(&[tokens, groups, depth]),
        floats(&[tokens, groups, depth]),
        Type::new(DType::I32, [tokens]),
    ];
    for (index, (given, expected)) in operands.into_iter().zip(&expected).enumerate() {
        ensure!(given == expected, "operand {index} is {given}, expected {expected}");
    }
    ensure!(divides(groups, heads), "{heads} heads are not a multiple of {groups} groups");
    Ok(vec![state.clone(), x.clone()])
}

pub(super) fn delta_rule([state, x, decay, b, c, sequences, rate]: [&Type; 7]) -> Checked<Vec<Type>> {
    ensure!(rate == decay, "the rate is {rate}, and the decay {decay}");
    selective_scan([state, x, decay, b, c, sequences])
}
