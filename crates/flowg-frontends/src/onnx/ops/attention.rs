//! Attention and rotary embeddings. Inside, queries, keys and values are `[batch, heads, length, width]`.

use flowg_ir::{DType, Dim};

use super::{Expr, Item, Node, Operator, Result, dims, many, one, unrolled};
use crate::error::{refuse, require};
use crate::formula::index::{checked, counts};
use crate::formula::reduce::blind;

pub(super) const OPERATORS: &[Operator] = &[
    many(
        "Attention",
        "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision left_window_size \
         right_window_size",
        attention,
    ),
    one("RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", rotary_embedding).wide(),
    many("LinearAttention", "chunk_size kv_num_heads q_num_heads scale update_rule", linear_attention),
];

pub(super) const PREVIEW: &[Operator] =
    &[one("FlexAttention", "prob_mod scale score_mod softmax_precision", flex_attention)];

/// From `[batch, length, heads * width]`.
pub(super) fn split_heads(x: Expr<'_>, heads: i64) -> Expr<'_> {
    x.unmerge(2, heads).transpose([0, 2, 1, 3])
}

pub(super) fn join_heads(x: Expr<'_>) -> Expr<'_> {
    x.transpose([0, 2, 1, 3]).merge(2..4)
}

/// Keys or values with each head repeated for the query heads that share it.
fn shared<'g>(x: Expr<'g>, heads: &Dim) -> Expr<'g> {
    x.repeat(1, heads.floor_div(&x.dim(1))).fit(&dims![x.dim(0), heads, x.dim(2), x.dim(3)])
}

/// Queries times keys, by `scale` or else by the inverse root of their width.
pub(super) fn scores<'g>(q: Expr<'g>, k: Expr<'g>, scale: Option<f64>) -> Expr<'g> {
    let products = q.times_transposed(shared(k, &q.dim(1)));
    products * scale.map_or_else(|| products.like(q.dim(3)).rsqrt(), |scale| products.like(scale))
}

pub(super) fn mix<'g>(weights: Expr<'g>, v: Expr<'g>) -> Expr<'g> {
    weights.matmul(shared(v, &weights.dim(1)))
}

pub(super) fn soft_capped(scores: Expr<'_>, cap: f64) -> Expr<'_> {
    if cap > 0.0 { (scores / cap).tanh() * cap } else { scores }
}

/// A cache with the new keys or values behind it.
pub(super) fn extended<'g>(past: Option<Expr<'g>>, new: Expr<'g>) -> Expr<'g> {
    past.map_or(new, |past| new.tracer.concat(&[past, new], 2))
}

/// What the masks add to the scores, if there is any mask.
fn bias<'g>(n: &Node<'g>, scores: Expr<'g>) -> Option<Expr<'g>> {
    let (hidden, key) = (scores.lowest(), scores.positions(3));
    let mut bias = n.optional(3).map(|mask| {
        let mask =
            if mask.dtype() == DType::Bool { mask.select(scores.like(0), hidden) } else { mask.cast(scores.dtype()) };
        let missing = scores.dim(3) - mask.dim(mask.last());
        // From version 24 a short mask hides the keys past its end. Before that it could only broadcast.
        let broadcasts = n.version < 24 && mask.dim(mask.last()).as_const().is_none_or(|length| length == 1);
        if broadcasts || !n.tracer.assume(&missing) { mask } else { mask.pad(mask.last(), 0, missing, hidden) }
    });
    let filled = n.optional(6).map(|lengths| counts(lengths, scores.dim(3), "a number of keys").along(0, 4));
    let past = n.optional(4).map_or(0.into(), |past| past.dim(2));
    let behind = scores.positions(2) + filled.map_or_else(|| key.like(past), |filled| filled - scores.dim(2)) - key;
    let window = |name| n.maybe_int(name).filter(|&size| size >= 0).map(|size| size.min(i32::MAX.into()));
    let rules = [
        n.flag("is_causal").then(|| behind.ge(0)),
        window("left_window_size").map(|size| behind.le(size)),
        window("right_window_size").map(|size| behind.ge(-size)),
        filled.map(|filled| key.lt(filled)),
    ];
    for visible in rules.into_iter().flatten() {
        bias = Some(visible.select(bias.unwrap_or_else(|| scores.like(0)), hidden));
    }
    bias
}

fn attention<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (dtype, packed) = (n.input(0).dtype(), n.input(0).rank() == 3);
    let heads = |index, name| {
        let x = if packed { split_heads(n.input(index), n.positive(name, None)?) } else { n.input(index) };
        x.dims::<4>().map(|_| x)
    };
    let (q, k, v) = (heads(0, "q_num_heads")?, heads(1, "kv_num_heads")?, heads(2, "kv_num_heads")?);
    let (k, v) = (extended(n.optional(4), k), extended(n.optional(5), v));
    let raw = scores(q, k, n.maybe_float("scale"));
    let capped = soft_capped(raw, n.float("softcap", 0.0));
    let bias = bias(n, capped);
    let biased = super::plus(capped, bias.map(|bias| bias.broadcast(capped.shape())));
    // A query that may see no key gives zeros.
    let blind = bias.map(blind);
    let weights = blind.map_or(biased.softmax(3), |blind| blind.select(biased.like(0), biased.softmax(3)));
    let Some(shown) = [raw, capped, biased, weights].get(n.int("qk_matmul_output_mode", 0) as usize).copied() else {
        refuse!(Malformed, "attribute \"qk_matmul_output_mode\" must be from 0 to 3");
    };
    let y = mix(weights, v);
    Ok(vec![if packed { join_heads(y) } else { y }.cast(dtype), k, v, shown.cast(dtype)])
}

fn flex_attention<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (q, k, v) = (n.input(0), n.input(1), n.input(2));
    q.dims::<4>()?;
    let modified = |name: &str, x: Expr<'g>| match n.graph(name) {
        Ok(graph) => {
            n.run(graph, vec![Item::Tensor(x)])?.first().unwrap_or(&Item::Absent).tensor().map(|y| y.fit(&x.shape()))
        }
        Err(_) => Ok(x),
    };
    let scores = scores(q, k, n.maybe_float("scale"));
    let scores = modified("score_mod", scores.cast(n.dtype("softmax_precision", scores.dtype())?))?;
    Ok(mix(modified("prob_mod", scores.softmax(3))?, v).cast(q.dtype()))
}

/// Rotates pairs at the front of each head by the angles in `[batch, length, pairs]`.
pub(super) fn rotate<'g>(x: Expr<'g>, cos: Expr<'g>, sin: Expr<'g>, interleaved: bool) -> Expr<'g> {
    let (pairs, by_token) = (cos.dim(2), x.transpose([0, 2, 1, 3]));
    let [cos, sin] = [cos, sin].map(|table| table.broadcast(dims![x.dim(0), x.dim(2), pairs]).merge(0..2));
    let rotated = x.tracer.push(
        flowg_ir::Op::Rope(flowg_ir::Rope::default().interleaved(interleaved)),
        &[by_token.merge(0..2), cos, sin],
    );
    rotated.reshape(by_token.shape()).transpose([0, 2, 1, 3])
}

fn rotary_embedding<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let packed = n.input(0).rank() == 3;
    let x = if packed { split_heads(n.input(0), n.positive("num_heads", None)?) } else { n.input(0) };
    let rows = n.optional(3).map(|at| checked(at, n.input(1).dim(0))).transpose()?;
    let [cos, sin] = [1, 2].map(|index| rows.map_or(n.input(index), |rows| n.input(index).gather(&[rows])));
    let rotated =
        Some(n.int("rotary_embedding_dim", 0)).filter(|&width| width != 0).map_or_else(|| x.dim(3), Dim::from);
    require!(
        n.tracer.assume_equal(&(cos.dim(2) * 2), &rotated),
        "{} does not rotate {rotated} elements",
        n.input(1).ty()
    );
    let y = rotate(x, cos, sin, n.flag("interleaved"));
    Ok(if packed { join_heads(y) } else { y })
}

/// The state of each head is a matrix `[key width, value width]`, which each token decays, corrects and adds to.
fn linear_attention<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (heads, rule) =
        (n.positive("kv_num_heads", None)?, n.choice("update_rule", &["gated_delta", "gated", "delta", "linear"])?);
    require!(
        n.has(4) == rule.contains("gated") && n.has(5) == rule.contains("delta"),
        "its inputs do not suit {rule:?}"
    );
    let q = split_heads(n.input(0).wide(), n.positive("q_num_heads", None)?);
    let [k, v] = [1, 2].map(|index| split_heads(n.input(index).wide(), heads));
    let decay = n.optional(4).map(|decay| split_heads(decay.wide().exp(), heads));
    let rate = n.optional(5).map(|rate| rate.wide().swap_last().unsqueeze(3));
    let shape = dims![k.dim(0), heads, k.dim(3), v.dim(3)];
    let mut state = n.optional(3).map_or_else(|| n.tracer.zeros(q.dtype(), &shape), |past| past.wide().fit(&shape));
    let mut outputs = vec![n.tracer.zeros(q.dtype(), dims![q.dim(0), q.dim(1), 0, v.dim(3)])];
    for step in 0..unrolled(n, &q.dim(2))? {
        let now = |x: Expr<'g>| x.slice(2, step, 1);
        state = decay.map_or(state, |decay| state * now(decay).swap_last());
        let written = rate.map_or(now(v), |rate| now(rate) * (now(v) - now(k).matmul(state)));
        state = state + now(k).swap_last() * written;
        outputs.push(mix(now(q), state));
    }
    let scale =
        n.maybe_float("scale").filter(|&scale| scale != 0.0).map_or_else(|| q.like(q.dim(3)).rsqrt(), |s| q.like(s));
    let y = join_heads(n.tracer.concat(&outputs, 2) * scale);
    Ok(vec![y.cast(n.input(0).dtype()), state.cast(n.optional(3).unwrap_or(n.input(0)).dtype())])
}
