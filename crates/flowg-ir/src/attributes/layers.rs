//! The attributes of norms, transforms and the layers of language models.

use super::attributes;
use crate::{Precision, Real};

attributes! {
    /// The attributes of [`Op::RmsNorm`](crate::Op::RmsNorm).
    RmsNorm {
        /// Added to the mean square.
        epsilon: Real = 1e-5.into() => SPELLED,
    }
}

attributes! {
    /// The attributes of [`Op::LayerNorm`](crate::Op::LayerNorm).
    LayerNorm {
        /// Added to the variance.
        epsilon: Real = 1e-5.into(),
    }
}

attributes! {
    /// The attributes of [`Op::GroupNorm`](crate::Op::GroupNorm).
    GroupNorm {
        /// How many runs the channels fall into. With 0 each channel is its own, which is an instance norm.
        groups: u32 = 0,
        /// Added to the variance.
        epsilon: Real = 1e-5.into(),
    }
}

attributes! {
    /// The attributes of [`Op::Rope`](crate::Op::Rope).
    Rope {
        /// Whether pairs are `(2i, 2i + 1)` rather than `(i, i + R/2)`.
        interleaved: bool = false => SPELLED,
    }
}

attributes! {
    /// The attributes of [`Op::ExpertMatMul`](crate::Op::ExpertMatMul).
    ExpertMatMul {
        /// How far the operands may be rounded.
        precision: Precision = Precision::Exact => SPELLED,
    }
}

attributes! {
    /// The attributes of [`Op::Fft`](crate::Op::Fft).
    Fft {
        /// Whether the roots of unity turn the other way. Neither direction divides by the length.
        inverse: bool = false,
    }
}
