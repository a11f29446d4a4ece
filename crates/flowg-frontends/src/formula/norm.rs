//! Normalizations.

use flowg_ir::{Dim, Op};

use flowg_ir::trace::Expr;

/// `x / sqrt(mean(x²) + epsilon) * scale` over the axes from `axis` on.
pub(crate) fn root_mean_scaled<'g>(x: Expr<'g>, axis: usize, epsilon: f64, scale: Expr<'g>) -> Expr<'g> {
    let (row, scale) = (x.split_shape(axis).1, scale.cast(x.dtype()));
    let normalize = |weight: Expr<'g>| {
        let operands = [x.merge(axis..x.rank()), weight.broadcast(&row).flatten()];
        x.tracer.push(Op::RmsNorm { epsilon: (epsilon as f32).into() }, &operands).reshape(x.shape())
    };
    if scale.rank() <= row.len() { normalize(scale) } else { normalize(x.like(1)) * scale }
}

/// `x` less its mean over the axes from `axis` on.
pub(crate) fn centered(x: Expr<'_>, axis: usize) -> Expr<'_> {
    x - x.mean(&Vec::from_iter(axis..x.rank()))
}

/// Mean 0 and variance 1 within each of `groups` runs of channels.
pub(crate) fn standardized(x: Expr<'_>, groups: Dim, epsilon: f64) -> Expr<'_> {
    root_mean_scaled(centered(x.unmerge(1, groups), 2), 2, epsilon, x.like(1)).reshape(x.shape())
}
