//! The attributes of convolutions, pools and resizing.

use super::attributes;
use crate::op::keywords;
use crate::{Dim, Precision, Real, Scalar};

keywords! {
    /// Where a window's padding comes from.
    Padding {
        /// From [`Window::pads`].
        Explicit = "explicit",
        /// As much as gives `ceil(length / stride)` places, with an odd element behind.
        SameUpper = "same_upper",
        /// The same, with an odd element in front.
        SameLower = "same_lower",
    }
}

keywords! {
    /// The order of a convolution's weights: `o` are the filters, `i` the channels of a group, `hw` all spatial axes.
    WeightLayout {
        /// As in ONNX and PyTorch.
        Oihw = "oihw",
        /// Each filter is a row of the matmul.
        Ohwi = "ohwi",
        /// Neighbouring filters lie side by side.
        Hwio = "hwio",
    }
}

keywords! {
    /// What a pool makes of a window.
    PoolOp {
        /// The maximum; NaN if any element is.
        Max = "max",
        /// The mean.
        Average = "average",
        /// The sum.
        Sum = "sum",
    }
}

keywords! {
    /// How a resize reads between elements.
    Interpolation {
        /// One element, chosen by a [`Rounding`].
        Nearest = "nearest",
        /// Two along each axis.
        Linear = "linear",
        /// Four along each axis, by Keys' kernel.
        Cubic = "cubic",
    }
}

keywords! {
    /// The old coordinate of a new index `i` in a resize: ONNX's `coordinate_transformation_mode`.
    Coordinates {
        /// `(i + 0.5) / scale - 0.5`.
        HalfPixel = "half_pixel",
        /// The same, centered where the new length is rounded.
        HalfPixelSymmetric = "half_pixel_symmetric",
        /// As `HalfPixel`, but 0 for a new length of 1.
        PytorchHalfPixel = "pytorch_half_pixel",
        /// `i * (old - 1) / (new - 1)`.
        AlignCorners = "align_corners",
        /// `i / scale`.
        Asymmetric = "asymmetric",
        /// `(i + 0.5) / scale`.
        TfHalfPixelForNn = "tf_half_pixel_for_nn",
        /// As `AlignCorners`, within [`Resize::region`].
        TfCropAndResize = "tf_crop_and_resize",
    }
}

keywords! {
    /// Which element is nearest to a coordinate.
    Rounding {
        /// Halves go down.
        RoundPreferFloor = "round_prefer_floor",
        /// Halves go up.
        RoundPreferCeil = "round_prefer_ceil",
        /// The one before.
        Floor = "floor",
        /// The one after.
        Ceil = "ceil",
        /// The one before, or the one after where the axis shrinks, as in ONNX before opset 11.
        Simple = "simple",
        /// The floor of a product with `1 / scale` in f32, as in PyTorch.
        FloorF32 = "floor_f32",
    }
}

attributes! {
    /// How a window slides over the spatial axes. Each list has a number for each axis, or is empty for the default.
    Window {
        /// Its lengths, of which there are 1 to 8.
        kernel: Vec<u32> = vec![],
        /// The distance between its places; 1 by default.
        strides: Vec<u32> = vec![],
        /// The distance between its elements; 1 by default.
        dilations: Vec<u32> = vec![],
        /// The padding in front of each axis, then that behind each; 0 by default.
        pads: Vec<u32> = vec![],
        /// Whether `pads` applies.
        padding: Padding = Padding::Explicit,
        /// Whether a last window may hang over the explicit padding, if it starts before that.
        ceil: bool = false,
    }
}

attributes! {
    /// The attributes of [`Op::Conv`](crate::Op::Conv).
    ///
    /// ```
    /// use flowg_ir::{Builder, Conv, DType, Module, Op, Type, Window};
    ///
    /// let mut module = Module::new();
    /// let mut b = Builder::new(&mut module, "main");
    /// let image = b.input("image", Type::new(DType::F32, [1, 3, 224, 224]));
    /// let weights = b.input("weights", Type::new(DType::F32, [64, 3, 7, 7]));
    /// let window = Window::default().kernel([7, 7]).strides([2, 2]).pads([3; 4]);
    /// let y = b.push(Op::Conv(Conv::default().window(window).into()), &[image, weights])?[0];
    /// assert_eq!(b.ty(y).to_string(), "f32[1, 64, 112, 112]");
    /// # Ok::<(), flowg_ir::Error>(())
    /// ```
    Conv {
        /// Its kernel is that of the weights.
        window: Window = Window::default(),
        /// How many runs the channels and the filters fall into. A filter reads the channels of its run.
        groups: u32 = 1,
        /// Whether the image and the result are `[N, spatial.., C]`.
        channels_last: bool = false,
        /// The order of the weights' axes.
        layout: WeightLayout = WeightLayout::Oihw,
        /// How far the operands may be rounded.
        precision: Precision = Precision::Exact,
    }
}

attributes! {
    /// The attributes of [`Op::ConvTranspose`](crate::Op::ConvTranspose).
    ConvTranspose {
        /// The convolution that it is the transpose of. Its window has no padding.
        conv: Conv = Conv::default(),
        /// For each spatial axis, the position at which the result starts. Position 0 is the first window's start.
        starts: Vec<Dim> = vec![],
        /// The result's spatial lengths. A position that no window reaches gives only the bias.
        lengths: Vec<Dim> = vec![],
    }
}

attributes! {
    /// The attributes of [`Op::Pool`](crate::Op::Pool).
    Pool {
        /// What becomes of each window.
        op: PoolOp = PoolOp::Max,
        /// The window.
        window: Window = Window::default(),
        /// Whether padding counts as zeros in a mean. What hangs over the padding never does.
        counts_padding: bool = false,
        /// Whether the image and the result are `[N, spatial.., C]`.
        channels_last: bool = false,
    }
}

attributes! {
    /// The attributes of [`Op::Resize`](crate::Op::Resize).
    Resize {
        /// The axes that change, in the order in which they do.
        axes: Vec<u32> = vec![],
        /// The new length of each.
        lengths: Vec<Dim> = vec![],
        /// The scale of each; by default, or if 0, the new length over the old.
        scales: Vec<Scalar> = vec![],
        /// How it reads between elements.
        interpolation: Interpolation = Interpolation::Nearest,
        /// Where it reads.
        coordinates: Coordinates = Coordinates::HalfPixel,
        /// Which element is nearest.
        rounding: Rounding = Rounding::RoundPreferFloor,
        /// The parameter of the cubic kernel.
        cubic: Real = (-0.75).into(),
        /// Whether the kernel widens where an axis shrinks.
        antialias: bool = false,
        /// Whether what the kernel meets outside the tensor has no weight, rather than the value at the edge.
        exclude_outside: bool = false,
        /// For a crop, where each axis starts and then where each ends, as fractions; by default 0 and 1.
        region: Vec<Scalar> = vec![],
        /// What a crop reads outside the tensor.
        outside: Real = 0.0.into(),
    }
}

impl WeightLayout {
    /// The transpose that takes `oihw` weights of this rank to this layout.
    pub fn order(self, rank: usize) -> Vec<usize> {
        match self {
            Self::Oihw => (0..rank).collect(),
            Self::Ohwi => [0].into_iter().chain(2..rank).chain([1]).collect(),
            Self::Hwio => (2..rank).chain([1, 0]).collect(),
        }
    }

    /// The transpose that takes weights of this layout and rank to `oihw`.
    pub fn inverse_order(self, rank: usize) -> Vec<usize> {
        let (order, mut inverse) = (self.order(rank), Vec::from_iter(0..rank));
        inverse.sort_by_key(|&axis| order[axis]);
        inverse
    }
}
