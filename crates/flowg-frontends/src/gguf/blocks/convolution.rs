//! Short causal convolutions over the tokens. Each sequence keeps its last inputs, at their positions modulo the taps.

use flowg_ir::trace::Expr;
use flowg_ir::{Combiner, DType, ReduceOp, Type, Value};

use super::{Built, Decoder};
use crate::contract::{Memory, Size};

/// What all layers share about the tokens.
#[derive(Clone, Copy)]
pub(super) struct Taps {
    /// `[T, taps]`: where each input of the convolution lies among a row of zeros, the kept rows and the tokens' own.
    sources: Value,
    /// `[T]`: the kept row that each token replaces, or none.
    keeps: Value,
}

/// Whether the token at each of `others` exists, and belongs to the sequence beside it.
fn is_kin<'t>(others: Expr<'t>, beside: Expr<'t>, sequences: Expr<'t>) -> Expr<'t> {
    others.ge(0) & others.lt(sequences.dim(0)) & sequences.gather(&[others]).eq(beside)
}

impl Decoder<'_> {
    fn taps(&mut self, count: usize) -> Built<Taps> {
        if let Some(taps) = self.taps {
            return Ok(taps);
        }
        self.b.set_origin("taps");
        let (operands, taps) = ([self.inputs.sequences, self.inputs.positions], count as i32);
        let sources = self.formula(operands, |[sequences, positions]| {
            let (sequence, offset) = (sequences.unsqueeze(1), sequences.tracer().count(count, 1, 2) - (taps - 1));
            let (other, position) = (sequence.positions(0) + offset, positions.unsqueeze(1) + offset);
            let (here, kept) = (other + Size::Sequences.dim() * i64::from(taps), sequence * taps + position % taps);
            position.ge(0).select(is_kin(other, sequence, sequences).select(here, kept) + 1, 0)
        })?;
        let keeps = self.formula(operands, |[sequences, positions]| {
            let is_replaced = is_kin(sequences.positions(0) + taps, sequences, sequences);
            (!is_replaced).select(sequences * taps + positions % taps, -1)
        })?;
        Ok(*self.taps.insert(Taps { sources, keeps }))
    }

    /// Each channel of `x [T, channels]` by its own filter, plus a bias if the file has one.
    pub(crate) fn convolve(&mut self, name: &str, x: Value, [channels, count]: [usize; 2]) -> Built {
        // The file's shape bounds the number of taps.
        let weights = self.floats(&format!("{name}.weight"), &[channels, count])?;
        let taps = self.taps(count)?;
        self.contract.memory = Memory::Recurrent;
        self.mark(name);
        let (state, rows) = (self.named(name), Size::Sequences.dim() * count as i64);
        let slot = self.b.module_mut().add_state(state, Type::new(DType::F32, [rows, channels.into()]));
        let (kept, zero) = (self.b.state(slot)?, self.b.literal(0, DType::F32)?);
        let earlier = self.b.pad(kept, zero, 0, 1, 0)?;
        let inputs = self.b.concat(&[earlier, x], 0)?;
        let (windows, weights) = (self.b.gather(inputs, &[taps.sources])?, self.b.transpose(weights, &[1, 0])?);
        let terms = self.b.mul(windows, weights)?;
        let sum = self.b.reduce(ReduceOp::Sum, terms, 1)?;
        let sum = self.bias(name, sum)?;
        self.b.scatter_state(Combiner::Replace, slot, x, &[taps.keeps])?;
        Ok(sum)
    }

    /// LFM2's mixer: a convolution between two gates.
    pub(crate) fn short_convolution(&mut self, x: Value) -> Built {
        let (width, taps) = (self.width, self.source.size("shortconv.l_cache")?);
        let projected = self.linear("shortconv.in_proj", x, 3 * width)?;
        let [before, after, x] = self.cut(projected, [width; 3])?;
        let x = self.mul(before, x)?;
        let y = self.convolve("shortconv.conv", x, [width, taps])?;
        let y = self.mul(after, y)?;
        let y = self.mixed(y)?;
        self.linear("shortconv.out_proj", y, width)
    }
}
