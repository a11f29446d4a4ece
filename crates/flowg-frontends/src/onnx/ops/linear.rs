//! Matrix products, Einstein sums and determinants.

use flowg_ir::Dim;

use super::reduce::argmax;
use super::{Expr, Node, Operator, Result, one, unrolled};
use crate::error::{refuse, require};

pub(super) const OPERATORS: &[Operator] = &[
    one("MatMul", "", |n| Ok(matmul(n.input(0), n.input(1))?.cast(n.input(0).dtype()))),
    one("Gemm", "alpha beta transA transB", gemm),
    one("Einsum", "equation", einsum).wide(),
    one("Det", "", determinant).wide(),
];

/// NumPy's product, in which either operand may be a vector.
pub(super) fn matmul<'g>(a: Expr<'g>, b: Expr<'g>) -> Result<Expr<'g>> {
    let agree =
        a.rank() > 0 && b.rank() > 0 && a.draft.assume_equal(&a.dim(a.last()), &b.dim(b.rank().saturating_sub(2)));
    require!(agree, "it cannot multiply {} by {}", a.ty(), b.ty());
    let product = a.with_rank(2).matmul(b.along(0, 2));
    let product = if a.rank() == 1 { product.squeeze(product.last().saturating_sub(1)) } else { product };
    Ok(if b.rank() == 1 { product.squeeze(product.last()) } else { product })
}

pub(super) fn scaled(x: Expr<'_>, factor: f64) -> Expr<'_> {
    match x.dtype() {
        _ if factor == 1.0 => x,
        dtype if dtype.is_integer() && factor.fract() != 0.0 => (x.cast(flowg_ir::DType::F64) * factor).cast(dtype),
        _ => x * factor,
    }
}

fn gemm<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let [a, b] =
        [(0, "transA"), (1, "transB")].map(|(i, flag)| if n.flag(flag) { n.input(i).swap_last() } else { n.input(i) });
    b.dims::<2>()?;
    let (product, beta) = (scaled(matmul(a, b)?, n.float("alpha", 1.0)), n.float("beta", 1.0));
    let bias =
        n.optional(2).filter(|_| beta != 0.0).map(|c| scaled(c.cast(product.dtype()), beta).broadcast(product.shape()));
    Ok(super::plus(product, bias).cast(a.dtype()))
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
                self.x.draft.assume_equal(&length, &self.x.dim(axis)),
                "a diagonal of {} is not square",
                self.x.ty()
            );
            indices.push(self.x.draft.count(length, distinct.partition_point(|other| other < label), distinct.len()));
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

    /// One matrix product, which sums over the shared axes that are not `needed`.
    fn times(self, other: Self, needed: &[Label]) -> Self {
        let other = other.keeping(&[needed, &self.labels].concat());
        let own = self.keeping(&[needed, &other.labels].concat());
        let (shared, rows): (Vec<_>, Vec<_>) = own.labels.iter().partition(|label| other.labels.contains(label));
        let (batch, inner): (Vec<_>, Vec<_>) = shared.into_iter().partition(|label| needed.contains(label));
        let columns: Vec<_> = other.labels.iter().copied().filter(|label| !own.labels.contains(label)).collect();
        let depth = own.x.draft.common_shape(&[own.lengths(&inner), other.lengths(&inner)]);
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

fn einsum<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let Some(equation) = n.text("equation").map(|text| text.replace(' ', "")) else {
        refuse!(Malformed, "it has no equation")
    };
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    require!(left.split(',').count() == n.items.len(), "{equation:?} does not have {} operands", n.items.len());
    require!(n.items.len() <= 64, "it has more than 64 operands");
    let mut terms = Vec::new();
    for (text, x) in left.split(',').zip(n.inputs()) {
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

/// Gaussian elimination with the largest pivot of each column.
fn determinant<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    require!(x.rank() >= 2 && n.draft.assume_equal(&x.dim(x.last()), &x.dim(x.last() - 1)), "{} is not square", x.ty());
    let mut rest = x.merge(0..x.rank() - 2);
    let (matrix, mut product) = (n.draft.count(rest.dim(0), 0, 2), x.like(1).broadcast([rest.dim(0)]));
    for size in (0..unrolled(n, &x.dim(x.last()))?).rev() {
        let (best, row) = (argmax(rest.at(2, 0).abs(), 1), n.draft.count(size + 1, 1, 2));
        let source = row.eq(0).select(best.unsqueeze(1), row.eq(best.unsqueeze(1)).select(row.like(0), row));
        let swapped = rest.gather(&[matrix, source]);
        let (top, below) = (swapped.slice(1, 0, 1), swapped.slice(1, 1, size));
        let pivot = top.slice(2, 0, 1);
        product = product * best.eq(0).select(pivot.flatten(), -pivot.flatten());
        rest = below.slice(2, 1, size)
            - below.slice(2, 0, 1) / pivot.eq(0).select(x.like(1), pivot) * top.slice(2, 1, size);
    }
    Ok(product.reshape(x.split_shape(x.rank() - 2).0))
}
