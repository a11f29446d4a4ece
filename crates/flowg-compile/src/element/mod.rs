//! The body of a map as code on single numbers, which every back end can run for many elements at once.
//!
//! Small arrays become one register for each element. Larger ones are computed where their elements are read.

mod arrays;
mod prune;
mod trace;
mod writer;

use flowg_ir::{AtomicOp, Combiner, DType, Dim, Op, Scalar};

pub use trace::scalarize;

/// One number of one element. It can be used from its definition to the end of the list of steps that holds that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Register(pub usize);

/// What a register is defined as. Coordinates are i32, and lie inside their array unless that is empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    /// The element's index along an axis of the map.
    Index(usize),
    /// A number.
    Literal(Scalar),
    /// The value of a dimension.
    Size(Dim),
    /// An elementwise primitive.
    Apply(Op, Vec<Register>),
    /// An element of one of the map's operands that is no target.
    Load(usize, Vec<Register>),
    /// An element of a target, as it is now.
    Peek(usize, Vec<Register>),
    /// A variable with this first value. Only `Get`, `Set` and `While` name it.
    Variable(Register),
    /// What a variable holds now.
    Get(Register),
}

/// A statement.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the variants name their fields")]
pub enum Step {
    /// Defines a register.
    Let(Register, Term),
    /// Gives a variable a value.
    Set(Register, Register),
    /// Runs the steps if the register is true.
    If(Register, Vec<Step>),
    /// Repeats the steps while the variable is true.
    While(Register, Vec<Step>),
    /// Merges `value` into an element of one of the map's results, indivisibly.
    Update { result: usize, at: Vec<Register>, value: Register, how: Combiner },
    /// The same as an atomic update, which also defines `former`.
    Atomic { former: Register, op: AtomicOp, result: usize, at: Vec<Register>, values: Vec<Register> },
}

/// What one element of a map does.
#[derive(Clone, Debug, Default)]
pub struct Code {
    /// By register.
    pub types: Vec<DType>,
    /// In order.
    pub steps: Vec<Step>,
}

impl Step {
    /// The registers that it reads or sets, apart from those of its inner steps.
    pub fn uses(&self) -> Vec<Register> {
        match self {
            Self::Let(_, Term::Index(_) | Term::Literal(_) | Term::Size(_)) => vec![],
            Self::Let(_, Term::Apply(_, all) | Term::Load(_, all) | Term::Peek(_, all)) => all.clone(),
            Self::Let(_, Term::Variable(one) | Term::Get(one)) | Self::If(one, _) | Self::While(one, _) => vec![*one],
            Self::Set(variable, value) => vec![*variable, *value],
            Self::Update { at, value, .. } => [&at[..], &[*value]].concat(),
            Self::Atomic { at, values, .. } => [&at[..], values].concat(),
        }
    }

    /// The register that it defines.
    pub fn defines(&self) -> Option<Register> {
        if let Self::Let(register, _) | Self::Atomic { former: register, .. } = self { Some(*register) } else { None }
    }

    /// The steps of a branch or a loop.
    pub fn inner(&self) -> &[Step] {
        if let Self::If(_, steps) | Self::While(_, steps) = self { steps } else { &[] }
    }

    /// Calls `visit` with each of `steps` and those inside them, in order.
    pub fn walk<'s>(steps: &'s [Step], visit: &mut impl FnMut(&'s Step)) {
        for step in steps {
            visit(step);
            Self::walk(step.inner(), visit);
        }
    }
}
