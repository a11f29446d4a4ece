//! Resizing.

use flowg_ir::trace::{Expr, Result, Tracer};
use flowg_ir::{DType, Dim, Op, Resize};

/// What is asked of one axis.
pub(crate) struct Target {
    pub axis: usize,
    pub length: Dim,
    /// `None` follows from the lengths.
    pub scale: Option<f64>,
    /// The part of the axis that is taken, as fractions.
    pub region: (f64, f64),
}

impl Target {
    fn changes(&self, old: &Dim) -> bool {
        self.length != *old || self.scale.is_some_and(|scale| scale != 1.0) || self.region != (0.0, 1.0)
    }
}

/// The length that a scale makes of `old`: their product in floats of type `dtype`, rounded down.
pub(crate) fn scaled_length(tracer: &Tracer, old: &Dim, scale: f64, dtype: DType) -> Result<Dim> {
    if scale.fract() == 0.0 {
        Ok(old * scale as i64)
    } else {
        (tracer.size(old, dtype) * scale).cast(DType::I64).size()
    }
}

/// Resizes the axes that `targets` name, in the way of `method`. A channels-last image stays so.
pub(crate) fn resize(input: Expr<'_>, method: Resize, mut targets: Vec<Target>) -> Result<Expr<'_>> {
    targets.retain(|target| target.changes(&input.dim(target.axis)));
    if targets.is_empty() {
        return Ok(input);
    }
    // An empty axis cannot be stretched to a given length.
    for Target { axis, length, scale, .. } in &targets {
        let old = input.dim(*axis);
        if old.as_const().is_none() && scale.is_none() && length.as_const() != Some(0) {
            input.tracer.prefers(&(old - 1));
        }
    }
    let channels_last = input.lies_channels_last();
    let stored_axis = |target: &Target| match target.axis {
        1 if channels_last => input.last() as u32,
        axis @ 2.. if channels_last => axis as u32 - 1,
        axis => axis as u32,
    };
    let mut resize = method;
    resize.axes = targets.iter().map(stored_axis).collect();
    resize.lengths = targets.iter().map(|target| target.length.clone()).collect();
    if targets.iter().any(|target| target.scale.is_some()) {
        resize.scales = targets.iter().map(|target| target.scale.unwrap_or(0.0).into()).collect();
    }
    if targets.iter().any(|target| target.region != (0.0, 1.0)) {
        let (starts, ends): (Vec<_>, Vec<_>) = targets.iter().map(|target| target.region).unzip();
        resize.region = starts.into_iter().chain(ends).map(Into::into).collect();
    }
    let op = Op::Resize(resize.into());
    Ok(if channels_last { input.channels_last().apply(op).channels_first() } else { input.apply(op) })
}
