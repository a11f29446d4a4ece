//! The file's tensors, and matmuls with them.

use flowg_ir::{DType, Precision, Type, Value};

use super::{Built, Decoder};

impl Decoder<'_> {
    /// A tensor of the file, as f32.
    pub(crate) fn floats(&mut self, name: &str, shape: &[usize]) -> Built {
        let tensor = self.b.constant(self.source.tensor(&self.named(name), shape)?)?;
        Ok(self.b.cast(tensor, DType::F32)?)
    }

    pub(super) fn optional_floats(&mut self, name: &str, shape: &[usize]) -> Built<Option<Value>> {
        self.source.has(&self.named(name)).then(|| self.floats(name, shape)).transpose()
    }

    /// The length of the outermost axis of some weights.
    pub(crate) fn outputs_of(&self, name: &str) -> Built<usize> {
        self.source.rows(&self.named(&format!("{name}.weight")))
    }

    /// Leaves out all the tensors under a name.
    pub(super) fn discard(&mut self, name: &str) {
        self.source.discard(&self.named(name));
    }

    /// If this layer has several matmuls as one, cuts it into theirs, of so many outputs each.
    pub(crate) fn split(&mut self, whole: &str, parts: &[(&str, usize)]) -> Built<()> {
        self.source.split(&format!("blk.{}", self.layer()), whole, parts)
    }

    pub(super) fn matrix(&mut self, name: &str, shape: &[usize]) -> Built<(Value, Precision)> {
        self.mark(name);
        // It says how to quantize the input, which stays as it is here.
        self.discard(&format!("{name}.input_scale"));
        let weight = self.source.tensor(&self.named(&format!("{name}.weight")), shape)?;
        // A file that keeps f32 weights is taken to want f32 arithmetic. Others keep only a few so, such as a router's.
        let is_wide = weight.codec().is_none() && weight.ty().dtype() == DType::F32;
        let is_exact = is_wide && self.embedding.is_none_or(|(_, precision)| precision == Precision::Exact);
        let precision = if is_exact { Precision::Exact } else { Precision::Reduced };
        Ok((self.b.constant(weight)?, precision))
    }

    fn width_of(&self, x: Value) -> usize {
        self.b.ty(x).shape().last().and_then(|width| width.as_const()).expect("features have a fixed number") as usize
    }

    /// `x · weightᵀ`, times a scale and plus a bias if the file has them.
    pub(crate) fn linear(&mut self, name: &str, x: Value, outputs: usize) -> Built {
        let matmul = self.matmul(name, x, outputs)?;
        let scale = self.optional_floats(&format!("{name}.scale"), &[1])?;
        let scaled = scale.map_or(Ok(matmul), |scale| self.b.mul(matmul, scale))?;
        self.bias(name, scaled)
    }

    /// `x · weightᵀ` alone.
    pub(crate) fn matmul(&mut self, name: &str, x: Value, outputs: usize) -> Built {
        let (weight, precision) = self.matrix(name, &[outputs, self.width_of(x)])?;
        Ok(self.b.matmul(x, weight, true, precision)?)
    }

    pub(super) fn bias(&mut self, name: &str, x: Value) -> Built {
        let bias = self.optional_floats(&format!("{name}.bias"), &[self.width_of(x)])?;
        Ok(bias.map_or(Ok(x), |bias| self.b.add(x, bias))?)
    }

    /// As [`Self::linear`] for `x [T, R, K]`, with the one of `count` matrices that `chosen [T, R]` names for each row.
    pub(super) fn routed(&mut self, name: &str, x: Value, chosen: Value, [count, outputs]: [usize; 2]) -> Built {
        let (weights, precision) = self.matrix(name, &[count, outputs, self.width_of(x)])?;
        let mut y = self.b.expert_matmul(x, weights, chosen, precision)?;
        if let Some(scales) = self.optional_floats(&format!("{name}.scale"), &[count])? {
            y = self.formula([y, scales, chosen], |[y, scales, chosen]| y * scales.gather(&[chosen]).unsqueeze(2))?;
        }
        if let Some(biases) = self.optional_floats(&format!("{name}.bias"), &[count, outputs])? {
            y = self.formula([y, biases, chosen], |[y, biases, chosen]| y + biases.gather(&[chosen]))?;
        }
        Ok(y)
    }

    /// As [`Self::linear`] for `x [T, heads, K]`, with a matrix for each head.
    pub(crate) fn linear_by_head(&mut self, name: &str, x: Value, [heads, outputs]: [usize; 2]) -> Built {
        let chosen = self.b.iota(Type::new(DType::I32, [self.rows(x), heads.into()]), 1)?;
        self.routed(name, x, chosen, [heads, outputs])
    }
}
