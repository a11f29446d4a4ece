//! The decomposition of attention over a KV cache, in which each token gets a view of its whole sequence.

use crate::trace::Expr;
use crate::{AttentionOperands, CachedAttention, DType, Op, ReduceOp};

/// Each token's keys or values, `f32[T, Hkv, C, D]`.
fn view<'t>(cache: Expr<'t>, scales: Option<Expr<'t>>, x: &AttentionOperands<Expr<'t>>) -> Expr<'t> {
    let own = |entries: Expr<'t>| match x.pages {
        Some(pages) => entries.gather(&[pages.gather(&[x.sequences])]).merge(1..3).cast(DType::F32),
        None => entries.gather(&[x.sequences]).cast(DType::F32),
    };
    let entries = match scales {
        Some(scales) => (own(cache).unmerge(3, scales.dim(3)) * own(scales).unsqueeze(4)).merge(3..5),
        None => own(cache),
    };
    entries.transpose([0, 2, 1, 3])
}

/// Whether each token sees each of the `slots`, `[T, 1, 1, C]`.
fn visible<'t>(slots: Expr<'t>, x: &AttentionOperands<Expr<'t>>, window: u32) -> Expr<'t> {
    let latest = x.positions.clamp(0, slots.dim(3) - 1).along(0, 4);
    let mut visible = slots.le(latest);
    if window > 0 {
        visible = visible & (latest - slots).lt(window.min(i32::MAX as u32) as i32);
    }
    x.firsts.map_or(visible, |firsts| visible & slots.ge(firsts.along(0, 4).min(latest)))
}

pub(super) fn attend<'t>(operands: &[Expr<'t>], attention: &CachedAttention) -> Expr<'t> {
    let x = attention.operands(operands).expect("the types have been checked");
    let (tracer, kv_heads, precision) = (x.queries.tracer(), x.keys.dim(2), attention.precision);
    let keys = view(x.keys, x.scales.map(|scales| scales[0]), &x);
    let mut values = view(x.values, x.scales.map(|scales| scales[1]), &x);
    if attention.value_width > 0 {
        values = values.slice(3, 0, attention.value_width as usize);
    }
    let visible = visible(tracer.count(keys.dim(2), 3, 4), &x, attention.window);

    let products = x.queries.unmerge(1, &kv_heads).times_transposed_at(keys, precision);
    let (mut scores, cap) = (products * f64::from(attention.scale.get()), f64::from(attention.cap.get()));
    if cap != 0.0 {
        scores = (scores / cap).tanh() * cap;
    }
    let scores = visible.select(scores, f64::NEG_INFINITY);
    let peak = scores.fold(ReduceOp::Max, &[3]);
    let weights = (scores - peak).exp();
    let total = weights.fold(ReduceOp::Sum, &[3]);
    let total = x.sinks.map_or(total, |sinks| total + (sinks.unmerge(0, &kv_heads).along(1, 4) - peak).exp());

    // A weight of zero would not hide an infinity or a NaN in a slot that is out of sight.
    let values = visible.swap_last().select(values, 0.0);
    tracer.push(Op::MatMul { transpose_b: false, precision }, &[weights / total, values]).merge(1..3)
}
