//! Matmuls and Einstein sums.

use flowg_ir::Dim;

use crate::error::require;
use flowg_ir::trace::{Expr, Result};

/// NumPy's matmul, in which either operand may be a vector.
pub(crate) fn matmul<'g>(a: Expr<'g>, b: Expr<'g>) -> Result<Expr<'g>> {
    let agree =
        a.rank() > 0 && b.rank() > 0 && a.tracer.assume_equal(&a.dim(a.last()), &b.dim(b.rank().saturating_sub(2)));
    require!(agree, "it cannot multiply {} by {}", a.ty(), b.ty());
    let product = a.with_rank(2).matmul(b.along(0, 2));
    let product = if a.rank() == 1 { product.squeeze(product.last().saturating_sub(1)) } else { product };
    Ok(if b.rank() == 1 { product.squeeze(product.last()) } else { product })
}

pub(crate) fn scaled(x: Expr<'_>, factor: f64) -> Expr<'_> {
    match x.dtype() {
        _ if factor == 1.0 => x,
        dtype if dtype.is_integer() && factor.fract() != 0.0 => (x.cast(flowg_ir::DType::F64) * factor).cast(dtype),
        _ => x * factor,
    }
}

/// A letter's code or, for an axis under the ellipsis, its negative distance from the ellipsis's end.
type Label = i32;

/// A tensor with a label for each axis.
struct Term<'g> {
    x: Expr<'g>,
    labels: Vec<Label>,
}

fn labels(text: &str, hidden: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (front, back) = text.split_once("...").unwrap_or((text, ""));
    require!(front.bytes().chain(back.bytes()).all(|c| c.is_ascii_alphabetic()), "{text:?} is no list of axes");
    let hidden = if text.contains("...") { hidden(front.len() + back.len()) } else { 0 };
    Ok(front.bytes().map(Label::from).chain(-(hidden as Label)..0).chain(back.bytes().map(Label::from)).collect())
}

impl<'g> Term<'g> {
    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    /// Takes the diagonal wherever a label repeats.
    fn without_repeats(self) -> Result<Self> {
        let mut distinct = self.labels.clone();
        distinct.sort_unstable();
        distinct.dedup();
        if distinct.len() == self.labels.len() {
            return Ok(self);
        }
        let mut indices = Vec::new();
        for (axis, label) in self.labels.iter().enumerate() {
            let length = self.x.dim(self.axis(label).unwrap_or(axis));
            require!(
                self.x.tracer.assume_equal(&length, &self.x.dim(axis)),
                "a diagonal of {} is not square",
                self.x.ty()
            );
            indices.push(self.x.tracer.count(length, distinct.partition_point(|other| other < label), distinct.len()));
        }
        Ok(Self { x: self.x.gather(&indices), labels: distinct })
    }

    /// Sums over the axes that are not `needed`.
    fn keeping(mut self, needed: &[Label]) -> Self {
        while let Some(axis) = self.labels.iter().rposition(|label| !needed.contains(label)) {
            self.x = self.x.sum(axis);
            self.labels.remove(axis);
        }
        self
    }

    fn lengths(&self, labels: &[Label]) -> Vec<Dim> {
        labels.iter().filter_map(|label| self.axis(label)).map(|axis| self.x.dim(axis)).collect()
    }

    fn arranged(&self, labels: &[Label]) -> Expr<'g> {
        self.x.transpose(labels.iter().filter_map(|label| self.axis(label)))
    }

    /// One matmul, which sums over the shared axes that are not `needed`.
    fn times(self, other: Self, needed: &[Label]) -> Self {
        let other = other.keeping(&[needed, &self.labels].concat());
        let own = self.keeping(&[needed, &other.labels].concat());
        let (shared, rows): (Vec<_>, Vec<_>) = own.labels.iter().partition(|label| other.labels.contains(label));
        let (batch, inner): (Vec<_>, Vec<_>) = shared.into_iter().partition(|label| needed.contains(label));
        let columns: Vec<_> = other.labels.iter().copied().filter(|label| !own.labels.contains(label)).collect();
        let depth = own.x.tracer.common_shape(&[own.lengths(&inner), other.lengths(&inner)]);
        let matrix = |term: &Self, free: &[Label]| {
            let (x, outer) = (term.arranged(&[&batch, free, &inner].concat()), batch.len() + free.len());
            x.broadcast([x.split_shape(outer).0, depth.clone()].concat())
                .merge(outer..x.rank())
                .merge(batch.len()..outer)
        };
        let product = matrix(&own, &rows).times_transposed(matrix(&other, &columns));
        let x = product.regroup(batch.len()..product.rank(), [own.lengths(&rows), other.lengths(&columns)].concat());
        Self { x, labels: [batch, rows, columns].concat() }
    }
}

pub(crate) fn einsum<'g>(equation: &str, operands: &[Expr<'g>]) -> Result<Expr<'g>> {
    let equation = equation.replace(' ', "");
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    require!(left.split(',').count() == operands.len(), "{equation:?} does not have {} operands", operands.len());
    require!(operands.len() <= 64, "it has more than 64 operands");
    let mut terms = Vec::new();
    for (text, &x) in left.split(',').zip(operands) {
        let labels = labels(text, |letters| x.rank().saturating_sub(letters))?;
        require!(labels.len() == x.rank(), "{text:?} does not name the axes of {}", x.ty());
        terms.push(Term { x, labels });
    }
    let mut all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort_unstable();
    let output = match right {
        Some(text) => labels(text, |_| all.first().map_or(0, |&least| -least.min(0) as usize))?,
        None => all.chunk_by(|a, b| a == b).filter(|run| run[0] < 0 || run.len() == 1).map(|run| run[0]).collect(),
    };
    require!(output.iter().all(|label| all.contains(label)), "the result of {equation:?} has an axis of no operand");
    let mut result = terms.remove(0).without_repeats()?;
    while !terms.is_empty() {
        let next = terms.remove(0).without_repeats()?;
        let needed: Vec<_> = output.iter().chain(terms.iter().flat_map(|term| &term.labels)).copied().collect();
        result = result.times(next, &needed);
    }
    Ok(result.keeping(&output).arranged(&output))
}
