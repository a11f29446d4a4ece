//! A mixture of experts: a router chooses a few perceptrons for each token, and weighs their results.

use flowg_ir::{DType, ReduceOp, Type, UnaryOp, Value};

use super::{Activation, Built, Decoder};
use crate::error::refuse;

/// The least sum that shares are divided by: the smallest normal f16, as in llama.cpp.
const LEAST_SUM: f64 = 1.0 / 16_384.0;
/// The same in `transformers`.
const LEAST_SUM_OF_CHECKPOINTS: f64 = 1e-20;

/// What makes probabilities of a router's scores.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::gguf) enum Gating {
    Softmax,
    Sigmoid,
}

/// A family's experts. Its files may state another gating, and whether to normalize.
#[derive(Clone, Copy)]
pub(in crate::gguf) struct Experts {
    pub gating: Gating,
    /// Whether the shares of the chosen experts add up to one.
    pub normalizes: bool,
    pub activation: Activation,
    pub is_gated: bool,
    /// Whether a matrix of both has the rows of the gate and of what it gates in turn, and not in halves.
    pub alternates: bool,
    /// Whether a share multiplies an expert's input, and not its result.
    pub weighs_inputs: bool,
    /// The key of their hidden size.
    pub hidden: &'static str,
}

impl Default for Experts {
    fn default() -> Self {
        let (gating, activation, hidden) = (Gating::Softmax, Activation::Silu, "expert_feed_forward_length");
        Self { gating, normalizes: true, activation, is_gated: true, alternates: false, weighs_inputs: false, hidden }
    }
}

impl Decoder<'_> {
    /// Whether the file has any experts.
    pub(crate) fn has_experts(&self) -> Built<bool> {
        Ok(self.source.optional_count("expert_count")? > Some(0))
    }

    /// Whether this layer is one of the dense ones that come first.
    pub(crate) fn is_dense(&self) -> Built<bool> {
        Ok(self.layer() < self.source.optional_count("leading_dense_block_count")?.unwrap_or(0))
    }

    /// How many experts there are, and how many a token uses.
    fn expert_counts(&self) -> Built<[usize; 2]> {
        let (count, used) = (self.source.size("expert_count")?, self.size("expert_used_count")?);
        if used > count {
            let key = self.source.name("expert_used_count");
            refuse!(Malformed, "{key} is {used}, but there are only {count} experts");
        }
        Ok([count, used])
    }

    fn gating(&self, usual: Gating) -> Built<Gating> {
        const KEY: &str = "expert_gating_func";
        Ok(match self.source.optional_count(KEY)?.unwrap_or(0) {
            0 => usual,
            1 => Gating::Softmax,
            2 => Gating::Sigmoid,
            other => {
                refuse!(Unsupported, "{} is {other}; supported: 1 for softmax, 2 for sigmoid", self.source.name(KEY))
            }
        })
    }

    /// How many groups the experts form, how many of them a token may use if that is not all, and how many experts
    /// speak for a group. That is two, but one for DeepSeek V2 in `transformers`.
    fn groups(&self, gating: Gating, count: usize, used: usize) -> Built<Option<[usize; 3]>> {
        let leaders = if self.source.is_checkpoint() && gating == Gating::Softmax { 1 } else { 2 };
        let groups = self.source.optional_count("expert_group_count")?.unwrap_or(1).max(1);
        let open = self.source.optional_count("expert_group_used_count")?.unwrap_or(groups);
        if groups > 1
            && (!count.is_multiple_of(groups)
                || count < leaders * groups
                || open > groups
                || open * (count / groups) < used)
        {
            refuse!(Malformed, "{used} of {count} experts cannot be chosen from {open} of {groups} equal groups");
        }
        Ok((groups > 1 && open < groups).then_some([groups, open, leaders]))
    }

    /// `merits`, with minus infinity outside the `open` groups whose best `leaders` have the greatest sum.
    fn in_best_groups(&mut self, merits: Value, [groups, open, leaders]: [usize; 3]) -> Built {
        self.formula([merits], |[merits]| {
            let grouped = merits.unmerge(1, groups);
            let best = grouped.argsort(2, true).slice(2, 0, leaders);
            let sums = grouped.gather(&best.coordinates(2)).sum(2);
            let (own, other) = (sums.unsqueeze(2), sums.unsqueeze(1));
            let is_ahead = other.gt(own) | other.eq(own) & other.positions(2).lt(own.positions(1));
            let rank = is_ahead.cast(DType::I32).sum(2).unsqueeze(2);
            rank.lt(open as i32).select(grouped, f64::NEG_INFINITY).merge(1..3)
        })
    }

    /// The chosen experts `[T, used]`, and their shares.
    fn route(&mut self, scores: Value, experts: &Experts, [count, used]: [usize; 2]) -> Built<[Value; 2]> {
        let gating = self.gating(experts.gating)?;
        let normalizes = self.source.optional_flag("expert_weights_norm")?.unwrap_or(experts.normalizes);
        let (bias, groups) = (self.optional_floats("exp_probs_b.bias", &[count])?, self.groups(gating, count, used)?);
        let probabilities = |model: &mut Self, scores| match gating {
            Gating::Softmax => model.b.softmax(scores),
            Gating::Sigmoid => model.b.unary(UnaryOp::Sigmoid, scores),
        };
        // Probabilities have the order of their scores.
        let mut merits = if bias.is_some() || groups.is_some() { probabilities(self, scores)? } else { scores };
        merits = bias.map_or(Ok(merits), |bias| self.b.add(merits, bias))?;
        merits = groups.map_or(Ok(merits), |groups| self.in_best_groups(merits, groups))?;
        let (_, order) = self.b.sort(merits, 1, true)?;
        let chosen = self.b.slice(order, 1, 0, used)?;
        let token = self.b.iota(Type::new(DType::I32, [self.rows(scores), used.into()]), 0)?;

        let mut shares = if gating == Gating::Softmax && !normalizes {
            let all = self.b.softmax(scores)?;
            self.b.gather(all, &[token, chosen])?
        } else {
            let best = self.b.gather(scores, &[token, chosen])?;
            probabilities(self, best)?
        };
        if gating == Gating::Sigmoid && normalizes {
            let least = if self.source.is_checkpoint() { LEAST_SUM_OF_CHECKPOINTS } else { LEAST_SUM };
            shares = self.formula([shares], |[shares]| shares / shares.sum(1).unsqueeze(1).max(least))?;
        }
        Ok([chosen, self.scale(shares, self.source.factor("expert_weights_scale")?.unwrap_or(1.0))?])
    }

    /// The hidden layer of each chosen expert, from `x [T, used, _]`.
    fn hidden_layers(&mut self, x: Value, chosen: Value, experts: &Experts, [count, hidden]: [usize; 2]) -> Built {
        if !experts.is_gated {
            let up = self.routed("ffn_up_exps", x, chosen, [count, hidden])?;
            return self.activate(up, experts.activation);
        }
        let [gate, up] = if self.has("ffn_gate_up_exps") {
            let both = self.routed("ffn_gate_up_exps", x, chosen, [count, 2 * hidden])?;
            let mut every_other = |first| self.formula([both], |[both]| both.unmerge(2, hidden).at(3, first));
            if experts.alternates { [every_other(0usize)?, every_other(1)?] } else { self.cut(both, [hidden; 2])? }
        } else {
            let gate = self.routed("ffn_gate_exps", x, chosen, [count, hidden])?;
            [gate, self.routed("ffn_up_exps", x, chosen, [count, hidden])?]
        };
        self.gate(gate, up, experts.activation)
    }

    /// The weighted sum of the experts that a router's `scores` choose for each token.
    pub(crate) fn routed_experts(&mut self, x: Value, scores: Value, experts: &Experts, width: usize) -> Built {
        let [count, used] = self.expert_counts()?;
        let hidden = match self.source.get(experts.hidden) {
            Some(_) => self.size(experts.hidden)?,
            None => (self.size("feed_forward_length")? / used).max(1),
        };
        let [chosen, shares] = self.route(scores, experts, [count, used])?;
        let (shares, x) = (self.shaped(shares, [used, 1])?, self.shaped(x, [1, width])?);
        let x = match experts.weighs_inputs {
            true => self.mul(x, shares)?,
            false => self.b.broadcast(x, [self.rows(x), used.into(), width.into()])?,
        };
        let active = self.hidden_layers(x, chosen, experts, [count, hidden])?;
        let down = self.routed("ffn_down_exps", active, chosen, [count, width])?;
        let weighted = if experts.weighs_inputs { down } else { self.mul(down, shares)? };
        Ok(self.b.reduce(ReduceOp::Sum, weighted, 1)?)
    }

    /// The router's score of each expert.
    pub(crate) fn router(&mut self, x: Value) -> Built {
        self.linear("ffn_gate_inp", x, self.expert_counts()?[0])
    }

    /// The routed experts, plus a shared one if the file has it.
    pub(crate) fn experts(&mut self, x: Value, experts: &Experts) -> Built {
        let scores = self.router(x)?;
        let shared = self.shared_expert(x, experts)?;
        let routed = self.routed_experts(x, scores, experts, self.width)?;
        Ok(shared.map_or(Ok(routed), |shared| self.b.add(routed, shared))?)
    }

    /// The perceptron that every token passes, behind a sigmoid gate if the file has one.
    pub(crate) fn shared_expert(&mut self, x: Value, experts: &Experts) -> Built<Option<Value>> {
        const COUNT: &str = "expert_shared_count";
        if !self.has("ffn_up_shexp") && self.source.optional_count(COUNT)?.unwrap_or(0) == 0 {
            return Ok(None);
        }
        // Several shared experts are stored as one wider one.
        self.source.accept(&[COUNT]);
        let y =
            self.feed_forward("_shexp", x, self.outputs_of("ffn_up_shexp")?, experts.activation, experts.is_gated)?;
        let Some(gate) = self.optional_floats("ffn_gate_inp_shexp.weight", &[self.width])? else { return Ok(Some(y)) };
        self.formula([y, x, gate], |[y, x, gate]| y * (x * gate).sum(1).sigmoid().unsqueeze(1)).map(Some)
    }
}
