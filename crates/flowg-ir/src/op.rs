//! The operations of a graph.

use std::sync::Arc;

use crate::attributes::Attributes;
use crate::graph::Effects;
use crate::{
    Body, CachedAttention, ConstId, Conv, ConvTranspose, CustomOp, DType, Dim, ExpertMatMul, Fft, GroupNorm, LayerNorm,
    Pool, Resize, RmsNorm, Rope, Scalar, StateId, Type,
};

/// Declares an enum whose variants each have one spelling, used in messages and stored formats.
macro_rules! keywords {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum $name { $($(#[$doc])* $variant,)+ }

        impl $name {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The spelling in the text form.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                Self::ALL.iter().copied().find(|v| v.name() == text).ok_or_else(|| {
                    let cause = format!("expected one of {}", [$($text),+].join(", "));
                    $crate::Error::new($crate::ErrorKind::Format, format!("{text:?}"), cause)
                })
            }
        }
    };
}
pub(crate) use keywords;

keywords! {
    /// An elementwise function of one operand. All but the first three take floats only.
    UnaryOp {
        /// Negation; integers wrap.
        Neg = "neg",
        /// Magnitude; integers wrap.
        Abs = "abs",
        /// Logical or bitwise complement.
        Not = "not",
        /// `e^x`.
        Exp = "exp",
        /// Natural logarithm.
        Log = "log",
        /// Square root.
        Sqrt = "sqrt",
        /// `1 / sqrt(x)`.
        Rsqrt = "rsqrt",
        /// Sine.
        Sin = "sin",
        /// Cosine.
        Cos = "cos",
        /// Hyperbolic tangent.
        Tanh = "tanh",
        /// The error function.
        Erf = "erf",
        /// `1 / (1 + e^-x)`.
        Sigmoid = "sigmoid",
        /// Rounds down.
        Floor = "floor",
        /// Rounds up.
        Ceil = "ceil",
        /// Rounds to the nearest integer, halves to even.
        Round = "round",
    }
}

keywords! {
    /// An elementwise function of two operands of one type. Integers wrap.
    BinaryOp {
        /// Sum.
        Add = "add",
        /// Difference.
        Sub = "sub",
        /// Product.
        Mul = "mul",
        /// Quotient. Integers truncate, and give 0 for a divisor of 0.
        Div = "div",
        /// Remainder with the dividend's sign. Integers give 0 for a divisor of 0.
        Rem = "rem",
        /// Power. A negative integer exponent truncates as division does.
        Pow = "pow",
        /// The smaller; NaN if either is.
        Min = "min",
        /// The larger; NaN if either is.
        Max = "max",
        /// Logical or bitwise and.
        And = "and",
        /// Logical or bitwise or.
        Or = "or",
        /// Logical or bitwise exclusive or.
        Xor = "xor",
        /// Left shift by the count modulo the width.
        Shl = "shl",
        /// Right shift by the count modulo the width; arithmetic for signed types.
        Shr = "shr",
    }
}

keywords! {
    /// An elementwise comparison. With a NaN, only `Ne` holds.
    CompareOp {
        /// Equal.
        Eq = "eq",
        /// Not equal.
        Ne = "ne",
        /// Less.
        Lt = "lt",
        /// Less or equal.
        Le = "le",
        /// Greater.
        Gt = "gt",
        /// Greater or equal.
        Ge = "ge",
    }
}

keywords! {
    /// How a reduction or a scan folds elements. An empty axis gives the identity.
    ReduceOp {
        /// Sum.
        Sum = "sum",
        /// Product.
        Product = "product",
        /// Minimum; NaN if any element is.
        Min = "min",
        /// Maximum; NaN if any element is.
        Max = "max",
    }
}

keywords! {
    /// How a scatter merges an update into its target.
    Combiner {
        /// The update wins. Which of several updates to one element wins is unspecified.
        Replace = "replace",
        /// Sum.
        Add = "add",
        /// Product.
        Mul = "mul",
        /// Minimum.
        Min = "min",
        /// Maximum.
        Max = "max",
    }
}

keywords! {
    /// How much a back end may round the operands of a matmul.
    Precision {
        /// Operands keep the precision of their types.
        Exact = "exact",
        /// Operands may be rounded to f16 or to 8-bit blocks.
        Reduced = "reduced",
    }
}

keywords! {
    /// What an atomic update makes of an element.
    AtomicOp {
        /// Its sum with the value.
        Add = "add",
        /// The smaller of it and the value.
        Min = "min",
        /// The larger of it and the value.
        Max = "max",
        /// The value.
        Swap = "swap",
        /// The first value if it equals the second, and else itself.
        CompareSwap = "compare_swap",
    }
}

impl ReduceOp {
    /// The operation that it repeats.
    pub fn step(self) -> BinaryOp {
        match self {
            Self::Sum => BinaryOp::Add,
            Self::Product => BinaryOp::Mul,
            Self::Min => BinaryOp::Min,
            Self::Max => BinaryOp::Max,
        }
    }

    /// What it gives for no elements. A `u64` is held as its bits.
    pub fn identity(self, dtype: DType) -> Scalar {
        let (float, integer) = match self {
            Self::Sum => (0.0, 0),
            Self::Product => (1.0, 1),
            Self::Min => (f64::INFINITY, *dtype.range().end()),
            Self::Max => (f64::NEG_INFINITY, *dtype.range().start()),
        };
        if dtype.is_float() { Scalar::Float(float) } else { Scalar::Int(integer as i64) }
    }
}

impl Combiner {
    /// The operation that merges an update into its target, unless the update replaces it.
    pub fn step(self) -> Option<BinaryOp> {
        match self {
            Self::Replace => None,
            Self::Add => Some(BinaryOp::Add),
            Self::Mul => Some(BinaryOp::Mul),
            Self::Min => Some(BinaryOp::Min),
            Self::Max => Some(BinaryOp::Max),
        }
    }
}

impl AtomicOp {
    /// How many values it takes.
    #[doc(hidden)]
    pub fn values(self) -> usize {
        1 + usize::from(self == Self::CompareSwap)
    }
}

/// An operation. Nothing broadcasts or casts implicitly.
///
/// A variant never gains a field. The composites that may grow hold a struct of attributes, which can.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// A constant of the module.
    Constant(ConstId),
    /// A rank-0 number.
    Literal(Scalar, DType),
    /// The value of a dimension, at rank 0.
    DimValue(Dim, DType),
    /// A state slot's version on entry; at most once per slot in a function.
    State(StateId),
    /// Each element's index along an axis.
    Iota {
        /// The result's type.
        ty: Type,
        /// The axis that counts.
        axis: usize,
    },
    /// An elementwise function of one operand.
    Unary(UnaryOp),
    /// An elementwise function of two operands.
    Binary(BinaryOp),
    /// An elementwise comparison that gives booleans.
    Compare(CompareOp),
    /// `(condition, then, otherwise)`, elementwise.
    Select,
    /// Converts values. Float to integer truncates and saturates, with NaN giving 0.
    Cast(DType),
    /// Reinterprets bits as another type of the same width.
    Bitcast(DType),
    /// Stretches to a shape by NumPy's rule.
    Broadcast(Vec<Dim>),
    /// The same elements, in row-major order, under another shape.
    Reshape(Vec<Dim>),
    /// Result axis `i` is operand axis `permutation[i]`.
    Transpose(Vec<usize>),
    /// Elements `start + i * step` of an axis, for `i` below `len`.
    Slice {
        /// The axis that is cut.
        axis: usize,
        /// The first index.
        start: Dim,
        /// The number of indices.
        len: Dim,
        /// The distance between indices; not zero.
        step: i64,
    },
    /// Joins the operands.
    Concat {
        /// The axis that grows.
        axis: usize,
    },
    /// `(x, fill)`: extends an axis with a rank-0 value.
    Pad {
        /// The axis that grows.
        axis: usize,
        /// Elements added in front.
        before: Dim,
        /// Elements added behind.
        after: Dim,
    },
    /// `(x, indices...)`: integer tensors of one shape index the leading axes, clamped into range.
    Gather,
    /// `(target, updates, indices...)`, indexed as in `Gather`; updates out of range are dropped.
    Scatter(Combiner),
    /// `(state version, value)`: overwrites a slot and gives its next version.
    Assign,
    /// Folds an axis away.
    Reduce {
        /// The fold.
        op: ReduceOp,
        /// The axis that is removed.
        axis: usize,
    },
    /// An inclusive running fold.
    Scan {
        /// The fold.
        op: ReduceOp,
        /// The axis that it runs along.
        axis: usize,
    },
    /// A stable sort, giving values and i32 indices. NaN is the largest value.
    Sort {
        /// The axis that is sorted.
        axis: usize,
        /// Whether the largest comes first.
        descending: bool,
    },
    /// `[B.., M, K]` times `[B.., K, N]` or `[K, N]`. Floats up to f32 give f32.
    MatMul {
        /// Whether the second operand ends in `[N, K]`.
        transpose_b: bool,
        /// How far the operands may be rounded.
        precision: Precision,
    },
    /// `(x, weight)`: `x / sqrt(mean(x²) + epsilon) * weight` over the last axis.
    RmsNorm(RmsNorm),
    /// `(x, weight, bias?)`: mean 0 and variance 1 over the last axis, times the weight, plus the bias.
    LayerNorm(LayerNorm),
    /// `(x [N, C, ..], weight [C]?, bias [C]?)`: mean 0 and variance 1 in each group of channels of each image, times
    /// the weight, plus the bias.
    GroupNorm(GroupNorm),
    /// Softmax over the last axis.
    Softmax,
    /// `x * sigmoid(x)`.
    Silu,
    /// The i32 index of the first maximum on the last axis. NaN counts as the maximum.
    ArgMax,
    /// The values of [`Op::Sort`] alone.
    Sorted {
        /// The axis that is sorted.
        axis: usize,
        /// Whether the largest comes first.
        descending: bool,
    },
    /// `(x [T, H, D], cos [T, R/2], sin [T, R/2])`: rotates pairs among the first `R` of `D`.
    Rope(Rope),
    /// `(q [T, H, D], keys [S, C, Hkv, D], values [S, C, Hkv, Dv], sequences [T], positions [T])`, and the
    /// [optional operands](crate::AttentionOperands) that its attributes announce. The result is `[T, H, Dv]`.
    ///
    /// Token `t` attends to slots `0..=positions[t]` of sequence `sequences[t]`, both clamped into
    /// range. Head `h` reads key-value head `h / (H / Hkv)`.
    CachedAttention(CachedAttention),
    /// `(x [R.., K], weights [E, N, K], experts [R..])`: each row times the transpose of the matrix that its i32 names,
    /// clamped into range. Floats up to f32 give f32 `[R.., N]`.
    ExpertMatMul(ExpertMatMul),
    /// `(state [S, H, P, N], x [T, H, P], decay [T, H], b [T, G, N], c [T, G, N], sequences [T])`, f32 but for the last.
    ///
    /// Token after token, the state of its sequence becomes `decay * state + x * b`, and `y` is the sum over `N` of that
    /// times `c`. Head `h` reads group `h / (H / G)`. A decay of 0 forgets even a NaN. A token whose sequence is out of
    /// range changes nothing, and gives 0. The results are the last state and `y [T, H, P]`.
    SelectiveScan,
    /// The gated delta rule: the operands and results of [`Op::SelectiveScan`], and last `rate [T, H]`.
    ///
    /// In place of `x`, a token stores `rate * (x - r)`, where `r` is the sum over `N` of `decay * state * b`. So `x`, `b`
    /// and `c` are what the literature calls value, key and query.
    DeltaRule,
    /// `(condition, arguments...)`: the results of the first body if the rank-0 condition holds, else of the second.
    If([Body; 2]),
    /// `(condition, carried..., fixed...)`: replaces the carried values while the condition holds, and gives the last.
    While {
        /// From `(carried..., fixed...)` to the next `(condition, carried...)`.
        body: Body,
        /// How many iterations a device should prepare for, or 0 if nobody knows. It never changes the results.
        turns: Dim,
    },
    /// Gives a symbol the value of a rank-0 integer, clamped to `0..=bound`. The result is that value, as an i32.
    ///
    /// The symbol may be used only by later nodes of the same function or body, and by their bodies.
    Measure {
        /// Declared with a minimum of 0 and no maximum.
        symbol: Arc<str>,
        /// The most that it can be, which memory is planned for.
        bound: Dim,
    },
    /// `(targets..., fixed...)`: runs a body for each place in a shape, in any order and many at once.
    ///
    /// The results are the targets after all updates, then the body's other outputs, stacked in that shape.
    Map {
        /// The places.
        shape: Vec<Dim>,
        /// How many operands the elements share. The body may only gather from their latest version, and update it by
        /// `Scatter` and `Atomic`. Each such update is indivisible.
        targets: usize,
        /// From `(an i32 index for each axis, targets..., fixed...)` to `(targets..., elements...)`.
        body: Body,
    },
    /// `(target, values..., indices...)`: updates one 32-bit element, indexed as in `Gather`. The results are the new
    /// target and the element's former value.
    Atomic(AtomicOp),
    /// The low 32 bits of the device's clock, read after the rank-0 operand is computed; 0 where there is none.
    Clock,
    /// Gives its operand, and shows it to the host in a slot of [metrics](crate::State::METRICS) while the run goes on.
    Publish(StateId),
    /// Gives its operand, a `bool[]`. If that is false, the run fails with this message.
    Assert(Arc<str>),
    /// A `u32[]` of random bits. It is one value throughout a run, and another in the next.
    Entropy,
    /// `(real, imaginary)`: the discrete Fourier transform along the last axis, as two such parts. They are f32 or f64.
    Fft(Fft),
    /// `(x [N, C, spatial..], weights [M, C / groups, kernel..], bias [M]?)`: the cross-correlation with each filter,
    /// over zeros as padding. Attributes choose other layouts.
    Conv(Arc<Conv>),
    /// `(x [N, M, spatial..], weights [M, C / groups, kernel..], bias [C]?)`: each element adds its multiple of a
    /// filter to the window that [`Op::Conv`] would have read for it.
    ConvTranspose(Arc<ConvTranspose>),
    /// Folds each window of each channel of `[N, C, spatial..]`.
    Pool(Arc<Pool>),
    /// Interpolates along some axes. Their lengths are numbers, unless each element is only repeated.
    Resize(Arc<Resize>),
    /// An operation defined outside this crate.
    Custom(Arc<CustomOp>),
}

impl Op {
    /// The mnemonic in the text form; a custom operation's is `custom`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Constant(_) => "constant",
            Self::Literal(..) => "literal",
            Self::DimValue(..) => "dim",
            Self::State(_) => "state",
            Self::Iota { .. } => "iota",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare(op) => op.name(),
            Self::Select => "select",
            Self::Cast(_) => "cast",
            Self::Bitcast(_) => "bitcast",
            Self::Broadcast(_) => "broadcast",
            Self::Reshape(_) => "reshape",
            Self::Transpose(_) => "transpose",
            Self::Slice { .. } => "slice",
            Self::Concat { .. } => "concat",
            Self::Pad { .. } => "pad",
            Self::Gather => "gather",
            Self::Scatter(_) => "scatter",
            Self::Assign => "assign",
            Self::Reduce { .. } => "reduce",
            Self::Scan { .. } => "scan",
            Self::Sort { .. } => "sort",
            Self::MatMul { .. } => "matmul",
            Self::RmsNorm(_) => "rms_norm",
            Self::LayerNorm(_) => "layer_norm",
            Self::GroupNorm(_) => "group_norm",
            Self::Softmax => "softmax",
            Self::Silu => "silu",
            Self::ArgMax => "argmax",
            Self::Sorted { .. } => "sorted",
            Self::Rope { .. } => "rope",
            Self::CachedAttention { .. } => "cached_attention",
            Self::ExpertMatMul { .. } => "expert_matmul",
            Self::SelectiveScan => "selective_scan",
            Self::DeltaRule => "delta_rule",
            Self::If(_) => "if",
            Self::While { .. } => "while",
            Self::Measure { .. } => "measure",
            Self::Map { .. } => "map",
            Self::Atomic(_) => "atomic",
            Self::Clock => "clock",
            Self::Publish(_) => "publish",
            Self::Assert(_) => "assert",
            Self::Entropy => "entropy",
            Self::Fft(_) => "fft",
            Self::Conv(_) => "conv",
            Self::ConvTranspose(_) => "conv_transpose",
            Self::Pool(_) => "pool",
            Self::Resize(_) => "resize",
            Self::Custom(_) => "custom",
        }
    }

    /// Whether every back end covers this directly. The rest go through [`crate::Builder::decompose`].
    pub fn is_primitive(&self) -> bool {
        use Op::*;
        let is_norm = matches!(self, RmsNorm(_) | LayerNorm(_) | GroupNorm(_) | Softmax);
        let is_layer =
            matches!(self, Silu | Rope(_) | CachedAttention(_) | ExpertMatMul(_) | Fft(_)) || self.is_recurrence();
        let is_spatial = matches!(self, Conv(_) | ConvTranspose(_) | Pool(_) | Resize(_));
        let is_other = matches!(self, ArgMax | Sorted { .. } | Atomic(_) | Clock | Publish(_) | Custom(_));
        !(is_norm || is_layer || is_spatial || is_other)
    }

    /// Whether it carries a state from token to token: [`Op::SelectiveScan`] or [`Op::DeltaRule`].
    pub fn is_recurrence(&self) -> bool {
        matches!(self, Self::SelectiveScan | Self::DeltaRule)
    }

    /// Whether it must run even if nothing uses its results.
    pub fn has_effect(&self) -> bool {
        let Effects { publishes, asserts, .. } = self.effects();
        publishes || asserts || matches!(self, Self::Measure { .. })
    }

    pub(crate) fn effects(&self) -> Effects {
        let own = Effects {
            publishes: matches!(self, Self::Publish(_)),
            asserts: matches!(self, Self::Assert(_)),
            draws: matches!(self, Self::Entropy),
        };
        self.bodies().iter().map(|body| body.effects).fold(own, Effects::and)
    }

    /// The same operation with another precision, if it multiplies matrices.
    #[must_use]
    pub fn with_precision(self, precision: Precision) -> Self {
        match self {
            Self::MatMul { transpose_b, .. } => Self::MatMul { transpose_b, precision },
            Self::ExpertMatMul(attributes) => Self::ExpertMatMul(attributes.precision(precision)),
            Self::Conv(attributes) => Self::Conv(Arc::unwrap_or_clone(attributes).precision(precision).into()),
            Self::ConvTranspose(mut attributes) => {
                Arc::make_mut(&mut attributes).conv.precision = precision;
                Self::ConvTranspose(attributes)
            }
            other => other,
        }
    }

    /// The functions that it owns, if it is a branch, a loop or a map.
    pub fn bodies(&self) -> &[Body] {
        match self {
            Self::If(branches) => branches,
            Self::While { body, .. } | Self::Map { body, .. } => std::slice::from_ref(body),
            _ => &[],
        }
    }

    /// The same operation with each of its bodies replaced.
    pub fn map_bodies<E>(&self, mut f: impl FnMut(&Body) -> Result<Body, E>) -> Result<Op, E> {
        Ok(match self {
            Self::If([then, otherwise]) => Self::If([f(then)?, f(otherwise)?]),
            Self::While { body, turns } => Self::While { body: f(body)?, turns: turns.clone() },
            Self::Map { shape, targets, body } => Self::Map { shape: shape.clone(), targets: *targets, body: f(body)? },
            other => other.clone(),
        })
    }

    /// The types of the results for operands of the given types, or why those do not suit the operation.
    pub fn result_types(&self, module: &crate::Module, operands: &[&Type]) -> crate::Result<Vec<Type>> {
        crate::infer::infer(module, self, operands).map_err(|cause| crate::Error::invalid(self.name(), cause))
    }

    /// The same operation with `f` applied to each dimension among its attributes and in its bodies.
    ///
    /// A custom operation is unchanged: its symbols are bound from its operands at each use.
    pub fn map_dims(&self, mut f: impl FnMut(&Dim) -> Dim) -> Op {
        match self {
            Self::DimValue(dim, dtype) => Self::DimValue(f(dim), *dtype),
            Self::Iota { ty, axis } => Self::Iota { ty: ty.map_dims(f), axis: *axis },
            Self::Broadcast(shape) => Self::Broadcast(shape.iter().map(f).collect()),
            Self::Reshape(shape) => Self::Reshape(shape.iter().map(f).collect()),
            Self::Slice { axis, start, len, step } => {
                Self::Slice { axis: *axis, start: f(start), len: f(len), step: *step }
            }
            Self::Pad { axis, before, after } => Self::Pad { axis: *axis, before: f(before), after: f(after) },
            Self::If(branches) => Self::If(branches.each_ref().map(|body| body.map_dims(&mut f))),
            Self::While { body, turns } => Self::While { turns: f(turns), body: body.map_dims(&mut f) },
            Self::Map { shape, targets, body } => {
                Self::Map { shape: shape.iter().map(&mut f).collect(), targets: *targets, body: body.map_dims(&mut f) }
            }
            Self::Measure { symbol, bound } => Self::Measure { symbol: symbol.clone(), bound: f(bound) },
            Self::ConvTranspose(attributes) => Self::ConvTranspose(attributes.map_field_dims(&mut f).into()),
            Self::Resize(attributes) => Self::Resize(attributes.map_field_dims(&mut f).into()),
            other => other.clone(),
        }
    }
}
