//! Vision towers: from the pixels of an image to rows of embeddings, which a language model takes in place of tokens.
//!
//! Tensors have the names that llama.cpp's `mmproj` files have for them. A module keeps the description [`Vision`].

mod description;
mod gemma3;
mod gemma4;
pub(crate) mod mmproj;
mod qwen;

use flowg_ir::trace::{Expr, Result, Tracer};
use flowg_ir::{DType, Dim, Module, Op, Rope, Symbol, Type, dims};

use crate::error::require;
use crate::formula::norm;
use crate::layers::{self, Activation, MAX_SIZE, Weights, width};
pub use description::{Family, Sizing, Vision};

/// The widest cell, in pixels.
pub(crate) const MAX_CELL: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Gemma3,
    Gemma4,
    /// Gemma 4 without an encoder.
    Gemma4Unified,
    Qwen2,
    Qwen25,
    Qwen3,
}

/// A tower's settings. The sizes that are not here follow from its tensors.
pub(crate) struct Tower {
    pub kind: Kind,
    /// Whether the tensors are laid out as in a checkpoint, and not as a converter left them.
    pub is_checkpoint: bool,
    pub layers: usize,
    pub heads: usize,
    /// The side of a patch in pixels, and that of a cell in patches.
    pub patch: usize,
    pub merge: usize,
    pub epsilon: f64,
    pub activation: Activation,
    pub rope_base: f64,
    /// The side of a window of attention in pixels, and the layers that have none.
    pub window: usize,
    pub global_layers: Vec<usize>,
    /// The layers that have rows of their own for the language model.
    pub deepstack: Vec<usize>,
    /// A level becomes `(level * scale - mean) / deviation`.
    pub scale: f64,
    pub mean: [f64; 3],
    pub deviation: [f64; 3],
    /// The fewest and the most pixels of an image that has been sized.
    pub pixels: [usize; 2],
    pub is_cubic: bool,
    pub is_bidirectional: bool,
}

/// From `[H, W, ..]` to `[H / side, W / side, side * side, ..]`.
fn squares(x: Expr<'_>, side: usize) -> Expr<'_> {
    let [rows, columns] = [0, 1].map(|axis| x.dim(axis).floor_div(&side.into()));
    x.regroup(0..2, dims![rows, side, columns, side]).move_axis(2, 1).merge(2..4)
}

/// The mean of each square of `[H, W, E]`.
fn pooled(x: Expr<'_>, side: usize) -> Expr<'_> {
    squares(x, side).sum(2) / (side * side) as f64
}

/// The row and the column of each element of `[H, W, ..]`, as `i32[H, W]`.
fn places(x: Expr<'_>) -> [Expr<'_>; 2] {
    [0, 1].map(|axis| x.tracer.count(x.dim(axis), axis, 2).broadcast(x.split_shape(2).0))
}

/// Turns the pairs `(i, i + D/2)` of `[H, W, heads, D]` by the angles `[H, W, D/2]`.
fn rotated<'t>(x: Expr<'t>, angles: Expr<'t>) -> Expr<'t> {
    let operands = [x, angles.cos(), angles.sin()].map(|operand| operand.merge(0..2));
    x.tracer.push(Op::Rope(Rope::default().interleaved(false)), &operands).reshape(x.shape())
}

/// Attention among all the patches of `[H, W, heads, D]`.
fn global_attention(parts: [Expr<'_>; 3], scale: f64) -> Expr<'_> {
    layers::attention(parts.map(|x| x.merge(0..2)), scale, None).regroup(0..1, parts[0].split_shape(2).0)
}

impl Tower {
    /// A tower of this kind with no layers, and with the settings that its published models share.
    pub(crate) fn usual(kind: Kind) -> Self {
        let (patch, merge, [mean, deviation]) = match kind {
            Kind::Gemma3 => (14, 4, [[0.5; 3]; 2]),
            Kind::Gemma4 | Kind::Gemma4Unified => (16, 3, [[0.0; 3], [1.0; 3]]),
            Kind::Qwen2 | Kind::Qwen25 | Kind::Qwen3 => (
                if kind == Kind::Qwen3 { 16 } else { 14 },
                2,
                [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]],
            ),
        };
        Self {
            kind,
            is_checkpoint: false,
            layers: 0,
            heads: 1,
            patch,
            merge,
            epsilon: 1e-6,
            activation: crate::formula::activation::tanh_gelu,
            rope_base: if kind == Kind::Gemma4 { 100.0 } else { 10_000.0 },
            window: 112,
            global_layers: Vec::new(),
            deepstack: Vec::new(),
            scale: 1.0 / 255.0,
            mean,
            deviation,
            pixels: [1; 2],
            is_cubic: kind != Kind::Gemma3,
            is_bidirectional: matches!(kind, Kind::Gemma3 | Kind::Gemma4Unified),
        }
    }

    pub(crate) fn cell(&self) -> usize {
        self.patch * self.merge
    }

    fn layer_names(&self) -> impl Iterator<Item = String> + use<> {
        (0..self.layers).map(|index| format!("v.blk.{index}"))
    }

    /// Each patch of `[H, W, 3]` under a convolution's `kernel [E, 3, patch, patch]`.
    fn embed_patches<'t>(&self, image: Expr<'t>, kernel: Expr<'t>) -> Expr<'t> {
        squares(image, self.patch).merge(2..4).times_transposed(kernel.channels_last().merge(1..4))
    }

    fn rms_norm<'t>(&self, x: Expr<'t>, weight: Expr<'t>) -> Expr<'t> {
        norm::rms_norm(x, x.last(), self.epsilon, weight)
    }

    /// The angles `[H, W, count]` of a rope along one axis.
    fn angles<'t>(&self, places: Expr<'t>, count: usize) -> Expr<'t> {
        let frequencies = (0..count).map(|index| self.rope_base.powf(-(index as f64) / count as f64));
        places.cast(DType::F32).unsqueeze(2) * places.tracer.floats(frequencies, DType::F32)
    }

    /// The queries, the keys and the values of a layer whose projections have biases, as `[H, W, heads, D]`.
    fn project<'t>(&self, w: &Weights, layer: &str, x: Expr<'t>) -> [Expr<'t>; 3] {
        let fused = format!("{layer}.attn_qkv");
        let parts = if w.has(&format!("{fused}.weight")) {
            let all = w.affine(&fused, x, 3 * width(x));
            [0, 1, 2].map(|part| all.slice(2, part * width(x), width(x)))
        } else {
            ['q', 'k', 'v'].map(|part| w.affine(&format!("{layer}.attn_{part}"), x, width(x)))
        };
        parts.map(|part| part.unmerge(2, self.heads))
    }

    /// A layer's feed-forward network, with biases. That of Qwen2.5-VL has a gate.
    fn feed_forward<'t>(&self, w: &Weights, layer: &str, x: Expr<'t>) -> Expr<'t> {
        let hidden = w.length(&format!("{layer}.ffn_up.weight"), 0);
        let up = w.affine(&format!("{layer}.ffn_up"), x, hidden);
        let active = match self.kind {
            Kind::Qwen25 => (self.activation)(w.affine(&format!("{layer}.ffn_gate"), x, hidden)) * up,
            _ => (self.activation)(up),
        };
        w.affine(&format!("{layer}.ffn_down"), active, width(x))
    }

    /// The features of a head, where the heads share the width evenly. A rope along two axes needs a multiple of 4.
    fn head_width(&self, width: usize, multiple: usize) -> Result<usize> {
        let (heads, fits) = (self.heads, width.is_multiple_of(self.heads * multiple));
        require!(fits, "a width of {width} does not suit {heads} attention heads");
        Ok(width / heads)
    }

    pub(crate) fn build(&self, w: Weights) -> Result<Module> {
        let (cell, [fewest_pixels, most_pixels]) = (self.cell(), self.pixels);
        require!(cell <= MAX_CELL, "a token stands for {cell} by {cell} pixels, more than {MAX_CELL} by {MAX_CELL}");
        require!(self.deviation.iter().all(|&deviation| deviation > 0.0), "the images' deviations are not positive");
        require!(
            fewest_pixels <= most_pixels && most_pixels < 1 << 31,
            "images cannot have {fewest_pixels} to {most_pixels} pixels"
        );
        let (family, sizing, longest) = match self.kind {
            Kind::Gemma3 => (&description::GEMMA3, Sizing::Square, most_pixels.isqrt() / cell),
            Kind::Gemma4 | Kind::Gemma4Unified => {
                (&description::GEMMA4, Sizing::Largest, gemma4::longest_side(self, &w))
            }
            Kind::Qwen2 | Kind::Qwen25 => (&description::QWEN2, Sizing::Nearest, MAX_SIZE),
            Kind::Qwen3 => (&description::QWEN3, Sizing::Nearest, MAX_SIZE),
        };
        let names = [Vision::ROWS, Vision::COLUMNS].into_iter().filter(|_| sizing != Sizing::Square);
        let symbols = names.map(|name| Symbol::new(name, 1, Some(longest.max(1) as i64)));
        let tracer = Tracer::new(&symbols.collect::<flowg_ir::Result<Vec<_>>>()?)?;
        let [rows, columns] = [Vision::ROWS, Vision::COLUMNS]
            .map(|name| if sizing == Sizing::Square { longest.into() } else { Dim::symbol(name) });

        let pixels = tracer.input("pixels", Type::new(DType::U8, dims![rows, cell, columns, cell, 3]), None);
        let [mean, deviation] = [self.mean, self.deviation].map(|numbers| tracer.floats(numbers, DType::F32));
        let image = (pixels.merge(2..4).merge(0..2).cast(DType::F32) * self.scale - mean) / deviation;
        let cells = match self.kind {
            Kind::Gemma3 => gemma3::forward(self, &w, image),
            Kind::Gemma4 => gemma4::forward(self, &w, image),
            Kind::Gemma4Unified => Ok(gemma4::unified(self, &w, image)),
            Kind::Qwen2 | Kind::Qwen25 | Kind::Qwen3 => qwen::forward(self, &w, image),
        };
        let cells = tracer.check().and(cells)?;
        let mut module = tracer.finish(&[("embeddings".into(), cells.merge(0..2))])?;
        let Self { is_cubic, is_bidirectional, .. } = *self;
        Vision { family, cell, width: width(cells), sizing, fewest_pixels, most_pixels, is_cubic, is_bidirectional }
            .write(module.metadata_mut());
        w.finish("this vision tower").map(|()| module)
    }
}
