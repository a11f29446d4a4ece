//! Matmuls, Einstein sums and determinants.

use super::{Expr, Node, Operator, Result, one, unrolled};
use crate::error::require;
use crate::formula::linear::{einsum, matmul, scaled};
use crate::formula::reduce::argmax;

pub(super) const OPERATORS: &[Operator] = &[
    one("MatMul", "", |n| Ok(n.rounded(matmul(n.unrounded(n.input(0)), n.unrounded(n.input(1)))?, n.input(0).dtype())))
        .own_width(),
    one("Gemm", "alpha beta transA transB", gemm).own_width(),
    one("Einsum", "equation", |n| einsum(&n.required_text("equation")?, &n.inputs())).wide(),
    one("Det", "", determinant).wide(),
];

pub(super) fn gemm<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let input = |index| n.unrounded(n.input(index));
    let [a, b] =
        [(0, "transA"), (1, "transB")].map(|(i, flag)| if n.flag(flag) { input(i).swap_last() } else { input(i) });
    b.dims::<2>()?;
    let (product, beta) = (scaled(matmul(a, b)?, n.float("alpha", 1.0)), n.float("beta", 1.0));
    let bias = n
        .optional(2)
        .filter(|_| beta != 0.0)
        .map(|c| scaled(n.unrounded(c).cast(product.dtype()), beta).broadcast(product.shape()));
    Ok(n.rounded(super::plus(product, bias), n.input(0).dtype()))
}

/// Gaussian elimination with the largest pivot of each column.
fn determinant<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    require!(
        x.rank() >= 2 && n.tracer.assume_equal(&x.dim(x.last()), &x.dim(x.last() - 1)),
        "{} is not square",
        x.ty()
    );
    let mut rest = x.merge(0..x.rank() - 2);
    let (matrix, mut product) = (n.tracer.count(rest.dim(0), 0, 2), x.like(1).broadcast([rest.dim(0)]));
    for size in (0..unrolled(n, &x.dim(x.last()))?).rev() {
        let (best, row) = (argmax(rest.at(2, 0).abs(), 1), n.tracer.count(size + 1, 1, 2));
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
