//! The blocks that encoders share, on states of `[B, L, W]`.

use flowg_ir::trace::Expr;
use flowg_ir::{DType, Op, Precision, Rope};

use super::Network;
use crate::formula::{norm, plus};
use crate::layers::{Weights, attention, width};

pub(super) struct Blocks<'a, 't> {
    pub network: &'a Network,
    pub w: &'a Weights,
    pub precision: Precision,
    pub vocabulary: usize,
    pub types: usize,
    pub tokens: Expr<'t>,
    pub token_types: Expr<'t>,
    pub lengths: Expr<'t>,
}

/// The cosines and the sines of each token's rotation.
pub(super) type Rotation<'t> = [Expr<'t>; 2];

fn bias<'t>(w: &Weights, name: &str, x: Expr<'t>) -> Option<Expr<'t>> {
    let name = format!("{name}.bias");
    w.has(&name).then(|| w.beside(&name, x))
}

/// `x · weightᵀ`, plus a bias if there is one.
pub(super) fn linear<'t>(w: &Weights, name: &str, x: Expr<'t>, outputs: usize, precision: Precision) -> Expr<'t> {
    let weight = w.stored(x.tracer, &format!("{name}.weight"), &[outputs, width(x)]);
    let product = x.times_transposed_at(weight, precision);
    plus(product, bias(w, name, product))
}

pub(super) fn layer_norm<'t>(w: &Weights, name: &str, x: Expr<'t>, epsilon: f64) -> Expr<'t> {
    norm::layer_norm(x, x.last(), epsilon, w.beside(&format!("{name}.weight"), x), bias(w, name, x))
}

impl<'t> Blocks<'_, 't> {
    pub(super) fn linear(&self, name: &str, x: Expr<'t>, outputs: usize) -> Expr<'t> {
        linear(self.w, name, x, outputs, self.precision)
    }

    pub(super) fn norm(&self, name: &str, x: Expr<'t>) -> Expr<'t> {
        layer_norm(self.w, name, x, self.network.epsilon)
    }

    /// The rows that `indices` name in a table.
    pub(super) fn look_up(&self, name: &str, rows: usize, indices: Expr<'t>) -> Expr<'t> {
        self.w.stored(indices.tracer, &format!("{name}.weight"), &[rows, self.network.width]).gather(&[indices]).wide()
    }

    pub(super) fn embed(&self) -> Expr<'t> {
        self.look_up("token_embd", self.vocabulary, self.tokens)
    }

    /// The embedding of each token, plus that of its type.
    pub(super) fn embed_with_types(&self) -> Expr<'t> {
        let types = if self.network.has_types { self.token_types } else { self.token_types.like(0).with_rank(2) };
        plus(self.embed(), self.w.has("token_types.weight").then(|| self.look_up("token_types", self.types, types)))
    }

    pub(super) fn rotation(&self, base: f64) -> Rotation<'t> {
        let (tracer, pairs) = (self.tokens.tracer, self.network.head_width / 2);
        tracer.set_origin("rope");
        let frequencies = tracer.floats((0..pairs).map(|pair| base.powf(-(pair as f64) / pairs as f64)), DType::F32);
        let positions = self.tokens.positions(1).broadcast(self.tokens.shape()).flatten();
        let angles = positions.cast(DType::F32).unsqueeze(1) * frequencies;
        [angles.cos(), angles.sin()]
    }

    /// Attention of each token to all of its text, or to those within `reach`, with the output projection.
    pub(super) fn attend(
        &self,
        layer: &str,
        x: Expr<'t>,
        rotation: Option<Rotation<'t>>,
        reach: Option<usize>,
    ) -> Expr<'t> {
        let &Network { heads, head_width, .. } = self.network;
        let (tracer, all) = (x.tracer, heads * head_width);
        let parts = if self.w.has(&format!("{layer}.attn_qkv.weight")) {
            let fused = self.linear(&format!("{layer}.attn_qkv"), x, 3 * all);
            [0, 1, 2].map(|part| fused.slice(2, part * all, all))
        } else {
            ["q", "k", "v"].map(|part| self.linear(&format!("{layer}.attn_{part}"), x, all))
        };
        tracer.set_origin(&format!("{layer}.attention"));
        let [q, k, v] = parts.map(|part| part.unmerge(2, heads));
        let rotate = |x: Expr<'t>| {
            let rope = Op::Rope(Rope::default().interleaved(false));
            rotation.map_or(x, |[cos, sin]| tracer.push(rope, &[x.merge(0..2), cos, sin]).reshape(x.shape()))
        };

        let [query, key] = [2, 3].map(|axis| tracer.count(x.dim(1), axis, 4));
        let is_real = key.lt(self.lengths.along(0, 4));
        // Padding far past the text sees itself, since a token that saw nothing would spread NaN.
        let is_near = |reach: usize| (is_real & (query - key).abs().le(reach as i32)) | query.eq(key);
        let visible = reach.map_or(is_real, is_near);
        let mixed = attention([rotate(q), rotate(k), v], (head_width as f64).sqrt().recip(), Some(visible));
        self.linear(&format!("{layer}.attn_output"), mixed, self.network.width)
    }

    /// `down(activation(up(x)))`.
    pub(super) fn perceptron(&self, layer: &str, x: Expr<'t>) -> Expr<'t> {
        let up = self.linear(&format!("{layer}.ffn_up"), x, self.network.hidden);
        self.linear(&format!("{layer}.ffn_down"), (self.network.activation)(up), self.network.width)
    }

    /// `down(activation(gate(x)) * up(x))`. Where the two are one matrix, the gate comes first.
    pub(super) fn gated(&self, layer: &str, x: Expr<'t>) -> Expr<'t> {
        let hidden = self.network.hidden;
        let [gate, up] = if self.w.has(&format!("{layer}.ffn_gate.weight")) {
            ["gate", "up"].map(|part| self.linear(&format!("{layer}.ffn_{part}"), x, hidden))
        } else {
            let both = self.linear(&format!("{layer}.ffn_up"), x, 2 * hidden);
            [0, hidden].map(|start| both.slice(2, start, hidden))
        };
        self.linear(&format!("{layer}.ffn_down"), (self.network.activation)(gate) * up, self.network.width)
    }

    /// The stack of the first transformer: `h = norm(x + attention(x))`, then `x = norm(h + feed_forward(h))`.
    pub(super) fn post_norm_stack(
        &self,
        x: Expr<'t>,
        rotation: Option<Rotation<'t>>,
        feed_forward: impl Fn(usize, &str, Expr<'t>) -> Expr<'t>,
    ) -> Expr<'t> {
        (0..self.network.layers).fold(x, |x, index| {
            let layer = &format!("blk.{index}");
            let h = self.norm(&format!("{layer}.attn_output_norm"), x + self.attend(layer, x, rotation, None));
            self.norm(&format!("{layer}.layer_output_norm"), h + feed_forward(index, layer, h))
        })
    }
}
