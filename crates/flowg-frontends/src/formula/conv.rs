//! Convolutions. Images go channels-last, and weights into the layout that the decomposition reads as it lies.

use flowg_ir::trace::window::Slide;
use flowg_ir::trace::{Expr, Result};
use flowg_ir::{Conv, ConvTranspose, Dim, Op, WeightLayout, Window};

use super::{plus, window};
use crate::error::require;

/// `[N, C, spatial..]` under weights `[M, C / groups, kernel..]`.
#[derive(Clone)]
pub(crate) struct Convolution<'g> {
    pub x: Expr<'g>,
    pub weights: Expr<'g>,
    pub bias: Option<Expr<'g>>,
    pub window: Window,
    pub groups: i64,
}

impl<'g> Convolution<'g> {
    pub(crate) fn slides(&self) -> Result<Vec<Slide>> {
        window::slides(self.x.tracer, &self.window, &self.x.split_shape(2).1)
    }

    pub(crate) fn lower(&self) -> Result<Expr<'g>> {
        self.slides()?;
        let (filters, channels) = (self.filters()?, self.weights.dim(1) * self.groups);
        let is_depthwise = self.groups > 1 && self.weights.dim(1) == 1.into();
        let layout = if is_depthwise { WeightLayout::Hwio } else { WeightLayout::Ohwi };
        self.push(Op::Conv(self.attributes(layout).into()), layout, [channels, filters])
    }

    /// `(result - mean) * factor + bias`, each of which has one number for each filter, folded into constant weights.
    pub(crate) fn normalized(mut self, mean: Expr<'g>, factor: Expr<'g>, bias: Expr<'g>) -> Option<Result<Expr<'g>>> {
        (self.weights.is_constant() && factor.is_constant() && factor.rank() == 1).then(|| {
            self.weights = self.weights * factor.along(0, self.weights.rank());
            self.bias = Some(plus(-mean, self.bias) * factor + bias);
            self.lower()
        })
    }

    /// The transposed convolution, cut to `lengths` from `starts` on. The window's own padding does not count.
    pub(crate) fn transposed(&self, starts: Vec<Dim>, lengths: Vec<Dim>) -> Result<Expr<'g>> {
        let mut conv = self.attributes(WeightLayout::Hwio);
        conv.window.pads.clear();
        let (layout, channels) = (conv.layout, [self.filters()?, self.weights.dim(1) * self.groups]);
        let attributes = ConvTranspose::default().conv(conv).starts(starts).lengths(lengths);
        self.push(Op::ConvTranspose(attributes.into()), layout, channels)
    }

    /// The weights' first axis, as a multiple of the groups.
    fn filters(&self) -> Result<Dim> {
        let filters = self.weights.dim(0).floor_div(&self.groups.into()) * self.groups;
        let divides = self.x.tracer.assume_equal(&filters, &self.weights.dim(0));
        require!(divides, "the weights {} do not fall into {} groups", self.weights.ty(), self.groups);
        Ok(filters)
    }

    fn attributes(&self, layout: WeightLayout) -> Conv {
        Conv::default().window(self.window.clone()).groups(self.groups as u32).channels_last(true).layout(layout)
    }

    /// Adds an operation from `taken` channels to `given` ones.
    fn push(&self, op: Op, layout: WeightLayout, [taken, given]: [Dim; 2]) -> Result<Expr<'g>> {
        let Self { x, weights, bias, .. } = *self;
        require!(x.rank() == weights.rank(), "input {} does not suit the weights {}", x.ty(), weights.ty());
        require!(x.tracer.assume_equal(&x.dim(1), &taken), "input has {} channels, weights expect {taken}", x.dim(1));
        let weights = weights.slice(0, 0, self.filters()?).transpose(layout.order(weights.rank()));
        let mut operands = vec![x.channels_last().slice(x.last(), 0, taken), weights];
        operands.extend(bias.map(|bias| bias.fit(&[given])));
        Ok(x.tracer.push(op, &operands).channels_first())
    }
}
