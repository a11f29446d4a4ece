//! The mixer of Gated DeltaNet: a short causal convolution, the gated delta rule and a gated norm.

use flowg_ir::{Constant, Tensor, UnaryOp, Value};

use super::state_space::StateSpace;
use super::{Built, Decoder};

/// Which head of the keys each head `h` of the values uses.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::gguf) enum KeyHeads {
    /// Neighbours share one.
    Grouped,
    /// `h` modulo their number.
    Tiled,
}

impl Decoder<'_> {
    /// Cuts a projection that holds, for each head of the keys, a run of each of these lengths.
    fn cut_by_group<const N: usize>(
        &mut self,
        name: &str,
        x: Value,
        groups: usize,
        lengths: [usize; N],
    ) -> Built<[Value; N]> {
        let each = lengths.iter().sum();
        let projected = self.linear(name, x, groups * each)?;
        let grouped = self.shaped(projected, [groups, each])?;
        let mut parts = self.cut(grouped, lengths)?;
        for (part, length) in parts.iter_mut().zip(lengths) {
            *part = self.shaped(*part, [groups * length])?;
        }
        Ok(parts)
    }

    /// The queries, keys and values side by side; the gate; and the raw rate and time step. Converters pack them in
    /// several ways.
    fn delta_inputs(&mut self, x: Value, space: &StateSpace) -> Built<[Value; 4]> {
        let &StateSpace { inner, heads, groups, depth, .. } = space;
        self.split("attn_qkv_gate", &[("attn_qkv", space.channels()), ("attn_gate", inner)])?;
        self.split("ssm_beta_alpha", &[("ssm_beta", heads), ("ssm_alpha", heads)])?;
        let [mixed, gate] = if self.has("ssm_in") {
            let [q, k, v, gate] =
                self.cut_by_group("ssm_in", x, groups, [depth, depth, inner / groups, inner / groups])?;
            [self.b.concat(&[q, k, v], 1)?, gate]
        } else {
            [self.linear("attn_qkv", x, space.channels())?, self.linear("attn_gate", x, inner)?]
        };
        let [rate, step] = match self.has("ssm_ba") {
            true => self.cut_by_group("ssm_ba", x, groups, [heads / groups; 2])?,
            false => [self.linear("ssm_beta", x, heads)?, self.linear("ssm_alpha", x, heads)?],
        };
        Ok([mixed, gate, rate, step])
    }

    /// Each line of `depth` features over its length.
    fn unit_vectors(&mut self, x: Value, depth: usize) -> Built {
        let epsilon = self.inner_epsilon();
        let factors = Tensor::from_f32([depth], &vec![(depth as f32).sqrt().recip(); depth])?;
        let factors = self.b.constant(Constant::new("unit", factors))?;
        Ok(self.b.rms_norm(x, factors, epsilon / depth as f32)?)
    }

    pub(crate) fn delta_net(&mut self, x: Value, key_heads: KeyHeads) -> Built {
        let space @ StateSpace { inner, heads, groups, depth, taps } = self.state_space()?;
        let [mixed, gate, rate, step] = self.delta_inputs(x, &space)?;
        // All that follows a projection comes before the first use of any, so they are one dispatch.
        let (gate, rate) = (self.b.silu(gate)?, self.b.unary(UnaryOp::Sigmoid, rate)?);
        let (gate, [_, decay]) = (self.shaped(gate, [heads, inner / heads])?, self.step_and_decay(step, &[heads])?);
        let mixed = self.convolve("ssm_conv1d", mixed, [space.channels(), taps])?;
        let mixed = self.b.silu(mixed)?;

        self.mark("ssm_qk_norm");
        let [both, v] = self.cut(mixed, [2 * groups * depth, inner])?;
        let (both, v) = (self.shaped(both, [2 * groups, depth])?, self.shaped(v, [heads, inner / heads])?);
        let both = self.unit_vectors(both, depth)?;
        let mut half = |first: usize| {
            self.formula([both], |[both]| match (both.slice(1, first, groups), key_heads) {
                (own, KeyHeads::Grouped) => own,
                (own, KeyHeads::Tiled) => own
                    .unsqueeze(1)
                    .broadcast([own.dim(0), (heads / groups).into(), groups.into(), depth.into()])
                    .merge(1..3),
            })
        };
        let (q, k) = (half(0)?, half(groups)?);
        let slot = self.recurrent_state(&space);
        let y = self.b.delta_rule(slot, [v, decay, k, q, self.inputs.sequences, rate])?;

        let (y, gate) = (self.mixed(y)?, self.wanted(gate)?);
        let y = self.scale(y, (depth as f64).sqrt().recip())?;
        let normed = self.norm("ssm_norm", y)?;
        let gated = self.mul(normed, gate)?;
        let gated = self.shaped(gated, [inner])?;
        self.linear("ssm_out", gated, self.width)
    }
}
