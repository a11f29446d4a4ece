//! Convolutions, as windows times weights.

use flowg_ir::Dim;

use super::plus;
use super::window::{Slide, overlapped, padded, windows};
use crate::error::require;
use flowg_ir::dims;
use flowg_ir::trace::{Expr, Result};

/// `[N, C, spatial..]` under weights `[M, C / groups, kernel..]`.
#[derive(Clone)]
pub(crate) struct Convolution<'g> {
    pub x: Expr<'g>,
    pub weights: Expr<'g>,
    pub bias: Option<Expr<'g>>,
    pub slides: Vec<Slide>,
    pub groups: i64,
}

impl<'g> Convolution<'g> {
    pub(crate) fn lower(&self) -> Result<Expr<'g>> {
        let (zero, channels) = (self.x.like(0), self.weights.dim(1) * self.groups);
        let agree = self.x.tracer.assume_equal(&self.x.dim(1), &channels);
        require!(agree, "input has {} channels, weights expect {channels}", self.x.dim(1));
        let x = self.x.channels_last().slice(self.x.last(), 0, channels);
        Ok(self.weigh(windows(padded(x, &self.slides, zero), &self.slides, zero)))
    }

    /// From `[N, places.., K, C]` to `[N, M, places..]`.
    pub(crate) fn weigh(&self, patches: Expr<'g>) -> Expr<'g> {
        let (filters, within) = (self.weights.dim(0), self.slides.len() + 1);
        let rows = self.weights.channels_last().merge(1..self.weights.rank());
        let sums = if self.groups == 1 {
            patches.merge(within..within + 2).times_transposed(rows)
        } else if self.weights.dim(1) == 1.into() {
            (patches.repeat(within + 1, filters.floor_div(&self.groups.into())) * rows.swap_last()).sum(within)
        } else {
            let grouped = patches.merge(0..within).unmerge(2, self.groups).move_axis(2, 0).merge(2..4);
            let sums = grouped.times_transposed(rows.unmerge(0, self.groups)).move_axis(0, 1);
            sums.reshape([patches.split_shape(within).0, dims![filters]].concat())
        };
        plus(sums, self.bias.map(|bias| bias.fit(&[filters]))).channels_first()
    }

    /// `(result - mean) * factor + bias`, each of which has one number for each filter, folded into constant weights.
    pub(crate) fn normalized(mut self, mean: Expr<'g>, factor: Expr<'g>, bias: Expr<'g>) -> Option<Result<Expr<'g>>> {
        (self.weights.is_constant() && factor.is_constant() && factor.rank() == 1).then(|| {
            self.weights = self.weights * factor.along(0, self.weights.rank());
            self.bias = Some(plus(-mean, self.bias) * factor + bias);
            self.lower()
        })
    }

    /// The transposed convolution onto axes of `lengths`. Its weights are `[C, M / groups, kernel..]`.
    pub(crate) fn transposed(&self, lengths: &[Dim]) -> Result<Expr<'g>> {
        let Self { x, weights, groups, .. } = *self;
        let agree = x.rank() == weights.rank() && x.tracer.assume_equal(&x.dim(1), &weights.dim(0));
        require!(agree, "input {} does not suit the weights {}", x.ty(), weights.ty());
        let (places, kernel) = (x.split_shape(2).1, weights.split_shape(2).1);
        // Each place gives a whole window of each filter: [G, kernel.. * M / G, C / G].
        let rows = weights.channels_last().merge(1..weights.rank()).unmerge(0, groups).swap_last();
        let pixels = x.channels_last().merge(0..x.last());
        let products = match groups {
            1 => pixels.times_transposed(rows.squeeze(0)),
            _ => {
                let grouped = pixels.unmerge(1, groups).move_axis(1, 0).times_transposed(rows);
                grouped.unmerge(2, kernel.iter().product::<Dim>()).move_axis(0, 2)
            }
        };
        let filters = weights.dim(1) * groups;
        let spread = products.reshape([dims![x.dim(0)], places, kernel, dims![filters]].concat());
        Ok(plus(overlapped(spread, &self.slides, lengths), self.bias.map(|bias| bias.fit(&[filters]))).channels_first())
    }
}
