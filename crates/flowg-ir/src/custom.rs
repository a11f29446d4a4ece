//! Operations defined outside this crate.

use crate::{Error, FunctionGraph, Metadata, Op, Result, Type};

/// The deepest nesting of custom operations inside the bodies of others.
pub(crate) const MAX_NESTING: usize = 16;

/// A compute kernel that binds the operands, then the results, in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CustomKernel {
    /// WGSL source.
    Wgsl(String),
    /// A SPIR-V module.
    SpirV(Vec<u32>),
}

/// A named operation with a type rule, and a body, a kernel or both.
///
/// A bare symbol in an operand's type is bound at each use, and the result types follow from it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CustomOp {
    name: String,
    attributes: Metadata,
    operands: Vec<Type>,
    results: Vec<Type>,
    body: Option<FunctionGraph>,
    kernel: Option<CustomKernel>,
    pub(crate) nesting: usize,
    /// Of its body, written out.
    pub(crate) nodes: usize,
}

impl CustomOp {
    /// An operation with a type rule alone.
    pub fn new(name: impl Into<String>, operands: impl Into<Vec<Type>>, results: impl Into<Vec<Type>>) -> Self {
        let (name, operands, results) = (name.into(), operands.into(), results.into());
        Self { name, attributes: Metadata::new(), operands, results, body: None, kernel: None, nesting: 1, nodes: 0 }
    }

    /// Sets the attributes.
    pub fn with_attributes(self, attributes: Metadata) -> Self {
        Self { attributes, ..self }
    }

    /// Sets the graph that computes the operation. It has the declared types and touches no state.
    pub fn with_body(self, body: FunctionGraph) -> Result<Self> {
        let fail = |cause: String| Err(Error::invalid(format!("custom op {:?}", self.name), cause));
        let (inputs, outputs) = (body.types_of(body.inputs()), body.types_of(body.outputs()));
        if inputs != self.operands || outputs != self.results {
            let declared = format!("{:?} -> {:?}", self.operands, self.results);
            return fail(format!("its body is {inputs:?} -> {outputs:?}, but it declares {declared}"));
        }
        let mut nesting = 1;
        for node in body.nodes() {
            match node.op() {
                Op::State(_) => return fail("its body uses a state slot".into()),
                Op::Custom(inner) => nesting = nesting.max(inner.nesting + 1),
                op => nesting = op.bodies().iter().map(|inner| inner.nesting + 1).fold(nesting, usize::max),
            }
        }
        if !body.measured().is_empty() {
            return fail("its body measures a symbol".into());
        }
        if body.effects().asserts || body.effects().draws {
            return fail("its body asserts, or draws entropy".into());
        }
        if nesting > MAX_NESTING {
            return fail(format!("custom ops nest more than {MAX_NESTING} deep"));
        }
        Ok(Self { nodes: crate::body::written_out(&body)?, body: Some(body), nesting, ..self })
    }

    pub(crate) fn with_constants(&self, ids: &[crate::ConstId]) -> Self {
        Self { body: self.body.as_ref().map(|body| body.with_constants(ids)), ..self.clone() }
    }

    /// Sets the kernel.
    pub fn with_kernel(self, kernel: CustomKernel) -> Self {
        Self { kernel: Some(kernel), ..self }
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Values that the IR carries but does not interpret.
    pub fn attributes(&self) -> &Metadata {
        &self.attributes
    }

    /// The declared operand types.
    pub fn operands(&self) -> &[Type] {
        &self.operands
    }

    /// The declared result types.
    pub fn results(&self) -> &[Type] {
        &self.results
    }

    /// The graph that it decomposes to.
    pub fn body(&self) -> Option<&FunctionGraph> {
        self.body.as_ref()
    }

    /// The kernel that a back end may run in place of the body.
    pub fn kernel(&self) -> Option<&CustomKernel> {
        self.kernel.as_ref()
    }
}
