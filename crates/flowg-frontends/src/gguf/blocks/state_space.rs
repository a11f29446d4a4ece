//! The mixer of Mamba-2: a short causal convolution, a selective scan and a gated norm.

use flowg_ir::trace::Expr;
use flowg_ir::{DType, StateId, Type, Value};

use super::{Built, Decoder};
use crate::contract::Size;
use crate::error::refuse;

/// The sizes of a recurrent mixer.
pub(super) struct StateSpace {
    pub(super) inner: usize,
    pub(super) heads: usize,
    pub(super) groups: usize,
    pub(super) depth: usize,
    pub(super) taps: usize,
}

impl StateSpace {
    /// What passes through the convolution: each head's input, and two vectors for each group.
    pub(super) fn channels(&self) -> usize {
        self.inner + 2 * self.groups * self.depth
    }
}

/// `log(1 + exp(x))`, without overflow, and without losing a small `exp(x)` beside the 1.
fn softplus(x: Expr<'_>) -> Expr<'_> {
    let small = (-x.abs()).exp();
    let series = ((small * (1.0 / 3.0) - 0.5) * small + 1.0) * small;
    x.max(0.0) + small.lt(0.02).select(series, (small + 1.0).log())
}

impl Decoder<'_> {
    pub(super) fn state_space(&self) -> Built<StateSpace> {
        let size = |key| self.source.size(key);
        let (inner, heads, groups) = (size("ssm.inner_size")?, size("ssm.time_step_rank")?, size("ssm.group_count")?);
        if !inner.is_multiple_of(heads) || !heads.is_multiple_of(groups) {
            refuse!(Malformed, "an inner size of {inner} does not divide into {heads} heads in {groups} groups");
        }
        Ok(StateSpace { inner, heads, groups, depth: size("ssm.state_size")?, taps: size("ssm.conv_kernel")? })
    }

    /// Answers for the sizes of a mixer in a file that may have none.
    pub(crate) fn accept_state_space(&self) {
        let keys = ["ssm.inner_size", "ssm.time_step_rank", "ssm.group_count", "ssm.state_size", "ssm.conv_kernel"];
        self.source.accept(&keys);
    }

    /// Each head's time step, and what that leaves of its state: nothing where a sequence starts. `shape` is the rates'.
    pub(super) fn step_and_decay(&mut self, raw: Value, shape: &[usize]) -> Built<[Value; 2]> {
        self.mark("ssm_dt");
        let (bias, rate) = (self.floats("ssm_dt.bias", &shape[..1])?, self.floats("ssm_a", shape)?);
        let step = self.formula([raw, bias], |[raw, bias]| softplus(raw + bias))?;
        let decay = self.formula([step, rate, self.inputs.positions], |[step, rate, positions]| {
            positions.ne(0).unsqueeze(1).select((step * rate.flatten()).exp(), 0.0)
        })?;
        Ok([step, decay])
    }

    /// A new state of a matrix for each head of each sequence.
    pub(super) fn recurrent_state(&mut self, &StateSpace { inner, heads, depth, .. }: &StateSpace) -> StateId {
        self.mark("ssm_scan");
        let (name, shape) = (self.named("ssm_scan"), [heads, inner / heads, depth].map(Into::into));
        self.b.module_mut().add_state(name, Type::new(DType::F32, [Size::Sequences.dim()].into_iter().chain(shape)))
    }

    pub(crate) fn mamba2(&mut self, x: Value) -> Built {
        let space @ StateSpace { inner, heads, groups, depth, taps } = self.state_space()?;
        let projected = self.linear("ssm_in", x, inner + space.channels() + heads)?;
        let [gate, mixed, step] = self.cut(projected, [inner, space.channels(), heads])?;
        let mixed = self.convolve("ssm_conv1d", mixed, [space.channels(), taps])?;
        let mixed = self.b.silu(mixed)?;
        let [step, decay] = self.step_and_decay(step, &[heads, 1])?;

        let slot = self.recurrent_state(&space);
        let [x, b, c] = self.cut(mixed, [inner, groups * depth, groups * depth])?;
        let (x, step) = (self.shaped(x, [heads, inner / heads])?, self.shaped(step, [heads, 1])?);
        let (input, b, c) = (self.mul(x, step)?, self.shaped(b, [groups, depth])?, self.shaped(c, [groups, depth])?);
        let y = self.b.selective_scan(slot, [input, decay, b, c, self.inputs.sequences])?;
        let (skip, gate) = (self.floats("ssm_d", &[heads, 1])?, self.b.silu(gate)?);
        let y = self.formula([y, x, skip, gate], |[y, x, skip, gate]| (y + x * skip).merge(1..3) * gate)?;

        let y = self.mixed(y)?;
        let normed = self.norm_of_groups(y, [groups, inner / groups])?;
        self.linear("ssm_out", normed, self.width)
    }

    fn norm_of_groups(&mut self, y: Value, shape @ [groups, width]: [usize; 2]) -> Built {
        self.mark("ssm_norm");
        let weight = self.floats("ssm_norm.weight", &shape)?;
        if groups == 1 {
            let weight = self.b.reshape(weight, [width])?;
            return self.rms_norm(y, weight);
        }
        let y = self.shaped(y, shape)?;
        let factor = self.inverse_rms(y)?;
        self.formula([y, factor, weight], |[y, factor, weight]| (y * factor * weight).merge(1..3))
    }
}
