//! Multi-head latent attention: the keys and values of all heads are projections of one short vector.

use flowg_ir::Value;

use super::{Attention, Built, Decoder};
use crate::error::refuse;

impl Decoder<'_> {
    /// `attention` has the widths of the projected heads, whose last features take its rope.
    pub(crate) fn attend_latent(&mut self, x: Value, attention: &Attention) -> Built {
        let (&Attention { head_width, value_width, .. }, heads) = (attention, self.size("attention.head_count")?);
        let (rank, turned) = (self.source.size("attention.kv_lora_rank")?, self.source.size("rope.dimension_count")?);
        let Some(still @ 1..) = head_width.checked_sub(turned) else {
            refuse!(Malformed, "a head of {head_width} has no room beside {turned} rotated features");
        };
        let query_rank = self.source.optional_count("attention.q_lora_rank")?.unwrap_or(0);
        let q = if query_rank == 0 {
            self.linear("attn_q", x, heads * head_width)?
        } else {
            self.linear("attn_q_a", x, query_rank)?
        };
        let compressed = self.linear("attn_kv_a_mqa", x, rank + turned)?;
        let q = if query_rank == 0 {
            q
        } else {
            let normed = self.norm_with("attn_q_a_norm", q, self.inner_epsilon())?;
            self.linear("attn_q_b", normed, heads * head_width)?
        };
        let q = self.shaped(q, [heads, head_width])?;
        let ([q, q_rope], [latent, k_rope]) = (self.cut(q, [still, turned])?, self.cut(compressed, [rank, turned])?);
        let latent = self.norm_with("attn_kv_a_norm", latent, self.inner_epsilon())?;
        let k_rope = self.shaped(k_rope, [1, turned])?;
        let (q_rope, k_rope) = (self.rotated(q_rope, attention.rope)?, self.rotated(k_rope, attention.rope)?);

        // With the projections by head, the queries absorb that of the keys, and the cache holds the latent vector alone.
        let is_absorbed = self.has("attn_k_b");
        let (q, cache) = if is_absorbed {
            self.discard("attn_kv_b");
            let latent = self.shaped(latent, [1, rank])?;
            let entry = self.b.concat(&[latent, k_rope], 2)?;
            (self.linear_by_head("attn_k_b", q, [heads, rank])?, [self.remember("latents", entry)?; 2])
        } else {
            let both = self.linear("attn_kv_b", latent, heads * (still + value_width))?;
            let both = self.shaped(both, [heads, still + value_width])?;
            let [k, v] = self.cut(both, [still, value_width])?;
            let k_rope = self.b.broadcast(k_rope, [self.rows(k), heads.into(), turned.into()])?;
            let k = self.b.concat(&[k, k_rope], 2)?;
            (q, [self.remember("keys", k)?, self.remember("values", v)?])
        };
        let q = self.b.concat(&[q, q_rope], 2)?;
        let q = self.warmed(q, attention)?;
        let mixed = self.recall(q, cache, attention, if is_absorbed { rank } else { 0 })?;
        let mut mixed = self.mixed(mixed)?;
        if is_absorbed {
            mixed = self.linear_by_head("attn_v_b", mixed, [heads, value_width])?;
        }
        let mixed = self.shaped(mixed, [heads * value_width])?;
        self.linear("attn_output", mixed, self.width)
    }
}
