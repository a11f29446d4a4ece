//! Operations that move elements.

use super::arithmetic::combine;
use super::element::{View, write_float};
use crate::error::ensure;
use crate::{BinaryOp, Combiner};

fn strides(shape: &[usize]) -> Vec<isize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect()
}

/// Fills `out`, of the given shape, with the elements of `x` at `first + index · strides`.
fn copy_strided(x: &View<'_>, first: isize, shape: &[usize], strides: &[isize], out: &mut [u8]) {
    match (shape, strides) {
        ([], _) | ([_], [1]) => out.copy_from_slice(&x.bytes[first as usize * x.dtype.bytes()..][..out.len()]),
        _ => {
            for (index, part) in out.chunks_exact_mut(out.len() / shape[0]).enumerate() {
                copy_strided(x, first + index as isize * strides[0], &shape[1..], &strides[1..], part);
            }
        }
    }
}

pub(super) fn broadcast(x: &View<'_>, shape: &[usize], out: &mut [u8]) {
    let mut steps = vec![0; shape.len() - x.shape.len()];
    steps.extend(
        strides(&x.shape).into_iter().zip(&x.shape).map(|(stride, &length)| if length == 1 { 0 } else { stride }),
    );
    copy_strided(x, 0, shape, &steps, out);
}

pub(super) fn transpose(x: &View<'_>, permutation: &[usize], out: &mut [u8]) {
    let strides = strides(&x.shape);
    let (shape, steps): (Vec<_>, Vec<_>) = permutation.iter().map(|&axis| (x.shape[axis], strides[axis])).unzip();
    copy_strided(x, 0, &shape, &steps, out);
}

pub(super) fn slice(
    x: &View<'_>,
    axis: usize,
    start: i64,
    step: i64,
    shape: &[usize],
    out: &mut [u8],
) -> Result<(), String> {
    let last = i128::from(start) + (shape[axis] as i128 - 1) * i128::from(step);
    let valid = 0..x.shape[axis] as i128;
    let inside = valid.contains(&start.into()) && valid.contains(&last);
    ensure!(inside, "indices {start} to {last} lie outside an axis of length {}", valid.end);
    let mut steps = strides(&x.shape);
    let first = start as isize * steps[axis];
    if shape[axis] > 1 {
        steps[axis] *= step as isize;
    }
    copy_strided(x, first, shape, &steps, out);
    Ok(())
}

/// Copies `x` into `out`, starting at index `start` of `axis`.
fn embed(x: &View<'_>, axis: usize, start: usize, shape: &[usize], out: &mut [u8]) {
    let (_, length, inner) = x.around(axis);
    let unit = inner * x.dtype.bytes();
    for (row, out) in out.chunks_exact_mut(shape[axis] * unit).enumerate() {
        out[start * unit..][..length * unit].copy_from_slice(&x.bytes[row * length * unit..][..length * unit]);
    }
}

pub(super) fn concat(parts: &[View<'_>], axis: usize, shape: &[usize], out: &mut [u8]) {
    let mut start = 0;
    for part in parts {
        embed(part, axis, start, shape, out);
        start += part.shape[axis];
    }
}

pub(super) fn pad(
    x: &View<'_>,
    fill: &View<'_>,
    axis: usize,
    [before, after]: [i64; 2],
    shape: &[usize],
    out: &mut [u8],
) -> Result<(), String> {
    ensure!(before >= 0 && after >= 0, "a padding of {before} and {after} is negative");
    broadcast(fill, shape, out);
    embed(x, axis, before as usize, shape, out);
    Ok(())
}

pub(super) fn gather(x: &View<'_>, indices: &[View<'_>], out: &mut [u8]) -> Result<(), String> {
    let (leading, rest) = x.shape.split_at(indices.len());
    ensure!(!leading.contains(&0), "it indexes an empty axis");
    let (inner, size) = (rest.iter().product::<usize>(), x.dtype.bytes());
    // An encoded tensor is decoded in whole blocks.
    let block = x.codec.map_or(1, |codec| codec.block());
    for (position, out) in out.chunks_exact_mut(inner * size).enumerate() {
        let clamped = |index: &View<'_>, length: usize| index.int(position).clamp(0, length as i128 - 1) as usize;
        let first =
            inner * indices.iter().zip(leading).fold(0, |row, (index, &length)| row * length + clamped(index, length));
        if x.codec.is_some() {
            let values = x.read(first - first % block..(first + inner).next_multiple_of(block));
            out.chunks_exact_mut(size).zip(&values[first % block..]).for_each(|(out, &v)| write_float(x.dtype, v, out));
        } else {
            out.copy_from_slice(&x.bytes[first * size..][..inner * size]);
        }
    }
    Ok(())
}

/// Applies the updates in order, so the last of several replacements wins.
pub(super) fn scatter(
    combiner: Combiner,
    shape: &[usize],
    updates: &View<'_>,
    indices: &[View<'_>],
    target: &mut [u8],
) {
    let (leading, rest) = shape.split_at(indices.len());
    let unit = rest.iter().product::<usize>() * updates.dtype.bytes();
    for (position, update) in updates.bytes.chunks_exact(unit.max(1)).enumerate() {
        let row = indices.iter().zip(leading).try_fold(0, |row, (index, &length)| {
            usize::try_from(index.int(position)).ok().filter(|&index| index < length).map(|index| row * length + index)
        });
        let Some(row) = row else { continue };
        let target = &mut target[row * unit..][..unit];
        match combiner {
            Combiner::Replace => target.copy_from_slice(update),
            Combiner::Add => combine(BinaryOp::Add, updates.dtype, target, update),
            Combiner::Mul => combine(BinaryOp::Mul, updates.dtype, target, update),
            Combiner::Min => combine(BinaryOp::Min, updates.dtype, target, update),
            Combiner::Max => combine(BinaryOp::Max, updates.dtype, target, update),
        }
    }
}
