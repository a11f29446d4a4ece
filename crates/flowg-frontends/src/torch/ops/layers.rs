//! Matmuls and attention.

use flowg_ir::DType;

use super::{Call, Expr, Operator, Result, one};
use crate::error::require;
use crate::formula::linear::{einsum, matmul, scaled};
use crate::formula::plus;
use crate::formula::reduce::blind;

pub(super) const OPERATORS: &[Operator] = &[
    one("matmul mm bmm mv dot", |c| matmul(factor(c, c.x()), factor(c, c.nth(1)))),
    one("addmm baddbmm addmv", added_product),
    one("linear", |c| linear(factor(c, c.x()), factor(c, c.tensor("weight")), c.maybe_operand("bias"))),
    one("outer", |c| Ok(c.input().unsqueeze(1) * c.promote(c.nth(1)))),
    one("einsum", |c| {
        let (operands, _) = (Vec::from_iter(c.tensors("tensors").into_iter().map(|x| c.promote(x))), c.item("path"));
        einsum(c.text("equation", ""), &operands)
    })
    .opaque_view(),
    one("scaled_dot_product_attention", attention),
];

/// Whether an equation has one operand and sums over no label, so that PyTorch gives a view.
pub(super) fn only_rearranges(equation: &str) -> bool {
    let (operands, result) = equation.split_once("->").map_or((equation, None), |(from, to)| (from, Some(to)));
    let is_kept = |label: char| result.map_or(operands.matches(label).count() == 1, |result| result.contains(label));
    !operands.contains(',') && operands.chars().filter(char::is_ascii_alphabetic).all(is_kept)
}

/// An operand of a matmul, which keeps its half precision: the result is f32 all the same.
fn factor<'g>(c: &Call<'_, 'g>, x: Expr<'g>) -> Expr<'g> {
    x.cast(c.dtype())
}

fn linear<'g>(x: Expr<'g>, weights: Expr<'g>, bias: Option<Expr<'g>>) -> Result<Expr<'g>> {
    Ok(plus(matmul(x, weights.swap_last())?, bias))
}

fn added_product<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (product, beta) = (matmul(factor(c, c.nth(1)), factor(c, c.nth(2)))?, c.float("beta", 1.0));
    Ok(plus(scaled(product, c.float("alpha", 1.0)), Some(scaled(c.input(), beta)).filter(|_| beta != 0.0)))
}

fn attention<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    c.inference(c.float("dropout_p", 0.0) > 0.0)?;
    let [q, mut k, mut v] = [0, 1, 2].map(|index| factor(c, c.nth(index)));
    if c.flag("enable_gqa", false) {
        require!([q, k, v].iter().all(|x| x.rank() == q.rank().max(3)), "{} has no axis of heads", q.ty());
        let heads = q.rank() - 3;
        [k, v] = [k, v].map(|x| x.repeat(heads, q.dim(heads).floor_div(&x.dim(heads))));
    }
    let products = q.times_transposed(k);
    let scores = products * c.maybe_operand("scale").unwrap_or_else(|| products.like(q.dim(q.last())).rsqrt());
    let mut bias = c.optional("attn_mask").map(|mask| match mask.dtype() {
        DType::Bool => mask.select(scores.like(0), scores.lowest()),
        _ => c.promote(mask),
    });
    // A query that may see no key gives zeros. Settling that after the second matmul leaves one attention to fuse.
    let is_blind = bias.map(|bias| blind(bias.with_rank(1)));
    if c.flag("is_causal", false) {
        let visible = scores.positions(scores.last().saturating_sub(1)).ge(scores.positions(scores.last()));
        bias = Some(visible.select(bias.unwrap_or_else(|| scores.like(0)), scores.lowest()));
    }
    let mixed = plus(scores, bias).softmax(scores.last()).matmul(v);
    Ok(is_blind.map_or(mixed, |is_blind| is_blind.select(mixed.like(0), mixed)))
}
