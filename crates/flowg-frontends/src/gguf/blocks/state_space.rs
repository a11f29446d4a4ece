//! The mixer of Mamba-2: a short causal convolution, a selective scan and a gated norm.

use flowg_ir::{BinaryOp, Combiner, CompareOp, DType, Dim, ReduceOp, Type, UnaryOp, Value};

use super::{Built, Decoder};
use crate::contract::Size;
use crate::error::refuse;

/// The sizes of a mixer, and what all layers share about the tokens.
pub(in crate::gguf) struct StateSpace {
    inner: usize,
    heads: usize,
    groups: usize,
    depth: usize,
    taps: usize,
    /// `[T, taps]`: where each input of the convolution lies among the kept rows and then the tokens' own.
    sources: Value,
    /// `[T]`: the kept row that each token replaces, or none.
    keeps: Value,
    /// `[T, 1]`: whether a token starts its sequence.
    starts: Value,
}

impl Decoder<'_> {
    fn integer(&mut self, op: BinaryOp, x: Value, number: impl Into<Dim>) -> Built {
        let number = self.b.dim_value(number, DType::I32)?;
        Ok(self.b.binary(op, x, number)?)
    }

    /// Whether the token at each of `others` exists, and belongs to the sequence beside it.
    fn is_kin(&mut self, others: Value, sequences: Value) -> Built {
        let (zero, end) =
            (self.b.literal(0, DType::I32)?, self.b.dim_value(self.rows(self.inputs.tokens), DType::I32)?);
        let (from_first, to_end) =
            (self.b.compare(CompareOp::Ge, others, zero)?, self.b.compare(CompareOp::Lt, others, end)?);
        let theirs = self.b.gather(self.inputs.sequences, &[others])?;
        let (exists, same) =
            (self.b.binary(BinaryOp::And, from_first, to_end)?, self.b.compare(CompareOp::Eq, theirs, sequences)?);
        Ok(self.b.binary(BinaryOp::And, exists, same)?)
    }

    /// Each sequence keeps its last `taps` inputs of the convolution, at their positions modulo `taps`.
    pub(crate) fn state_space(&mut self) -> Built<StateSpace> {
        let size = |key| self.source.size(key);
        let (inner, heads, groups) = (size("ssm.inner_size")?, size("ssm.time_step_rank")?, size("ssm.group_count")?);
        let (depth, taps) = (size("ssm.state_size")?, size("ssm.conv_kernel")?);
        if !inner.is_multiple_of(heads) || !heads.is_multiple_of(groups) {
            refuse!(Malformed, "an inner size of {inner} does not divide into {heads} heads in {groups} groups");
        }
        self.b.set_origin("ssm_taps");
        let (tokens, zero) = (self.rows(self.inputs.tokens), self.b.literal(0, DType::I32)?);
        let column = [tokens.clone(), Dim::from(1)];
        let (positions, sequences) =
            (self.b.reshape(self.inputs.positions, &column)?, self.b.reshape(self.inputs.sequences, &column)?);
        let ring = |model: &mut Self, sequences, positions| {
            let (first, within) =
                (model.integer(BinaryOp::Mul, sequences, taps)?, model.integer(BinaryOp::Rem, positions, taps)?);
            model.add(first, within)
        };

        let grid = Type::new(DType::I32, [tokens.clone(), taps.into()]);
        let (token, tap) = (self.b.iota(grid.clone(), 0)?, self.b.iota(grid, 1)?);
        let offset = self.integer(BinaryOp::Sub, tap, taps - 1)?;
        let (other, position) = (self.add(token, offset)?, self.add(positions, offset)?);
        let (is_here, kept) = (self.is_kin(other, sequences)?, ring(self, sequences, position)?);
        let here = self.integer(BinaryOp::Add, other, Size::Sequences.dim() * taps as i64)?;
        let sources = self.b.select(is_here, here, kept)?;
        let (exists, none) = (self.b.compare(CompareOp::Ge, position, zero)?, self.b.literal(-1, DType::I32)?);
        let sources = self.b.select(exists, sources, none)?;
        // A row of zeros comes first.
        let sources = self.integer(BinaryOp::Add, sources, 1)?;

        let token = self.b.iota(Type::new(DType::I32, [tokens]), 0)?;
        let successor = self.integer(BinaryOp::Add, token, taps)?;
        let (is_replaced, row) =
            (self.is_kin(successor, self.inputs.sequences)?, ring(self, self.inputs.sequences, self.inputs.positions)?);
        let keeps = self.b.select(is_replaced, none, row)?;
        let starts = self.b.compare(CompareOp::Eq, positions, zero)?;
        Ok(StateSpace { inner, heads, groups, depth, taps, sources, keeps, starts })
    }

    fn convolve(&mut self, name: &str, x: Value, channels: usize, space: &StateSpace) -> Built {
        self.b.set_origin(name);
        let rows = Size::Sequences.dim() * space.taps as i64;
        let slot = self.b.module_mut().add_state(name, Type::new(DType::F32, [rows.clone(), channels.into()]));
        let (kept, zero) = (self.b.state(slot)?, self.b.literal(0, DType::F32)?);
        let earlier = self.b.pad(kept, zero, 0, 1, 0)?;
        let inputs = self.b.concat(&[earlier, x], 0)?;
        let windows = self.b.gather(inputs, &[space.sources])?;
        let weights = self.floats(&format!("{name}.weight"), &[channels, space.taps])?;
        let weights = self.b.transpose(weights, &[1, 0])?;
        let terms = self.b.mul(windows, weights)?;
        let sum = self.b.reduce(ReduceOp::Sum, terms, 1)?;
        let sum = self.bias(name, sum, channels)?;
        self.b.scatter_state(Combiner::Replace, slot, x, &[space.keeps])?;
        Ok(self.b.silu(sum)?)
    }

    /// `log(1 + exp(x))`, without overflow, and without losing a small `exp(x)` beside the 1.
    fn softplus(&mut self, x: Value) -> Built {
        let (magnitude, zero) = (self.b.unary(UnaryOp::Abs, x)?, self.b.literal(0, DType::F32)?);
        let falling = self.b.unary(UnaryOp::Neg, magnitude)?;
        let small = self.b.unary(UnaryOp::Exp, falling)?;
        let (sum, third) = (self.shift(small, 1.0)?, self.scale(small, 1.0 / 3.0)?);
        let mut series = third;
        for coefficient in [-0.5, 1.0] {
            series = self.shift(series, coefficient)?;
            series = self.b.mul(series, small)?;
        }
        let (logarithm, limit) = (self.b.unary(UnaryOp::Log, sum)?, self.b.literal(0.02, DType::F32)?);
        let is_tiny = self.b.compare(CompareOp::Lt, small, limit)?;
        let (rest, positive) = (self.b.select(is_tiny, series, logarithm)?, self.b.binary(BinaryOp::Max, x, zero)?);
        self.add(positive, rest)
    }

    /// The mixer, up to but without its norm and output projection.
    pub(crate) fn mix(&mut self, layer: &str, x: Value, space: &StateSpace) -> Built {
        let &StateSpace { inner, heads, groups, depth, .. } = space;
        let (tokens, channels) = (self.rows(x), inner + 2 * groups * depth);
        let projected = self.linear(&format!("{layer}.ssm_in"), x, [inner + channels + heads, self.width])?;
        let (gate, mixed) = (self.b.slice(projected, 1, 0, inner)?, self.b.slice(projected, 1, inner, channels)?);
        let mixed = self.convolve(&format!("{layer}.ssm_conv1d"), mixed, channels, space)?;

        self.b.set_origin(format!("{layer}.ssm_dt"));
        let (step, bias) = (
            self.b.slice(projected, 1, inner + channels, heads)?,
            self.floats(&format!("{layer}.ssm_dt.bias"), &[heads])?,
        );
        let step = self.add(step, bias)?;
        let step = self.softplus(step)?;
        let (rate, zero) = (self.floats(&format!("{layer}.ssm_a"), &[heads, 1])?, self.b.literal(0, DType::F32)?);
        let rate = self.b.reshape(rate, [heads])?;
        let exponent = self.b.mul(step, rate)?;
        let decay = self.b.unary(UnaryOp::Exp, exponent)?;
        let decay = self.b.select(space.starts, zero, decay)?;

        let name = format!("{layer}.ssm_scan");
        self.b.set_origin(&name);
        let mut part = |start: usize, [outer, last]: [usize; 2]| {
            let flat = self.b.slice(mixed, 1, start, outer * last)?;
            self.b.reshape(flat, [tokens.clone(), outer.into(), last.into()])
        };
        let (x, b, c) = (
            part(0, [heads, inner / heads])?,
            part(inner, [groups, depth])?,
            part(inner + groups * depth, [groups, depth])?,
        );
        let step = self.b.reshape(step, [tokens.clone(), heads.into(), 1.into()])?;
        let input = self.b.mul(x, step)?;
        let shape = [Size::Sequences.dim(), heads.into(), (inner / heads).into(), depth.into()];
        let slot = self.b.module_mut().add_state(name, Type::new(DType::F32, shape));
        let y = self.b.selective_scan(slot, [input, decay, b, c, self.inputs.sequences])?;
        let skip = self.floats(&format!("{layer}.ssm_d"), &[heads, 1])?;
        let skipped = self.b.mul(x, skip)?;
        let y = self.add(y, skipped)?;
        let (y, gate) = (self.b.reshape(y, [tokens, inner.into()])?, self.b.silu(gate)?);
        Ok(self.b.mul(y, gate)?)
    }

    /// The norm of each group and the projection that follow [`Decoder::mix`].
    pub(crate) fn mixer_output(
        &mut self,
        layer: &str,
        y: Value,
        &StateSpace { inner, groups, .. }: &StateSpace,
    ) -> Built {
        let (name, tokens) = (format!("{layer}.ssm_norm"), self.rows(y));
        self.b.set_origin(&name);
        let weight = self.floats(&format!("{name}.weight"), &[groups, inner / groups])?;
        let normed = if groups == 1 {
            let weight = self.b.reshape(weight, [inner])?;
            self.b.rms_norm(y, weight, self.epsilon)?
        } else {
            let y = self.b.reshape(y, [tokens.clone(), groups.into(), (inner / groups).into()])?;
            let factor = self.inverse_rms(y)?;
            let unit = self.b.mul(y, factor)?;
            let normed = self.b.mul(unit, weight)?;
            self.b.reshape(normed, [tokens, inner.into()])?
        };
        self.linear(&format!("{layer}.ssm_out"), normed, [self.width, inner])
    }
}
