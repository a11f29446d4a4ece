//! Keeps images channels-last between convolutions.
//!
//! A convolution computes `[N, ..., C]` and ends with a transpose to the model's `[N, C, ...]`. Moving that transpose past
//! elementwise operations and joins lets it cancel against the one with which the next convolution starts.

use crate::Op;

use super::{Expr, Tracer};

impl<'t> Expr<'t> {
    /// Whether this is a view of a channels-last tensor.
    pub fn lies_channels_last(self) -> bool {
        let Some((Op::Transpose(order), _)) = self.producer() else { return false };
        order.len() > 2 && order.iter().copied().eq([0, order.len() - 1].into_iter().chain(1..order.len() - 1))
    }

    /// The channels-last form, if it costs nothing.
    fn free_channels_last(self) -> Option<Self> {
        match self.producer() {
            Some((Op::Broadcast(shape), source)) => {
                let stretched = shape[..1].iter().chain(&shape[2..]).chain([&shape[1]]);
                let source = source[0];
                let source = if source.rank() == 0 { source } else { source.with_rank(shape.len()).channels_last() };
                Some(source.broadcast(stretched))
            }
            _ => self.lies_channels_last().then(|| self.channels_last()),
        }
    }
}

impl Tracer {
    pub(super) fn sink_transposes<'t>(&'t self, op: &Op, operands: &[Expr<'t>]) -> Option<Expr<'t>> {
        let image = operands.iter().find(|x| !x.is_constant() && x.lies_channels_last())?;
        let op = match op {
            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) => op.clone(),
            Op::Concat { axis: 0 } => op.clone(),
            Op::Concat { axis: 1 } => Op::Concat { axis: image.last() },
            Op::Concat { axis } => Op::Concat { axis: axis - 1 },
            _ => return None,
        };
        let operands = operands.iter().map(|x| x.free_channels_last()).collect::<Option<Vec<_>>>()?;
        Some(self.push(op, &operands).channels_first())
    }
}
