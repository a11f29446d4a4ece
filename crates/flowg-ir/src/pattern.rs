//! Patterns: trees of operations to look for, and rules that replace them.

use std::collections::BTreeMap;
use std::ops;

use crate::passes::{Pass, dce};
use crate::{BinaryOp, Builder, CompareOp, FunctionGraph, Module, Op, Result, Rewriter, UnaryOp, Value, rewrite};

/// A tree of operations. `+`, `-`, `*` and `/` make one of two, and commutative operations match in either order.
#[derive(Clone, Debug)]
pub struct Pattern(Form);

#[derive(Clone, Debug)]
enum Form {
    Capture(usize),
    Number(f64),
    Node(Op, Vec<Pattern>),
}

type Captures = BTreeMap<usize, Value>;

fn commutes(op: &Op) -> bool {
    use BinaryOp::*;
    matches!(op, Op::Binary(Add | Mul | Min | Max | And | Or | Xor) | Op::Compare(CompareOp::Eq | CompareOp::Ne))
}

impl Pattern {
    /// Any value. Captures of one number are the same value.
    pub fn capture(number: usize) -> Self {
        Self(Form::Capture(number))
    }

    /// A literal of this value, possibly broadcast.
    pub fn number(value: f64) -> Self {
        Self(Form::Number(value))
    }

    /// The only result of an operation on these operands.
    pub fn op(op: Op, operands: impl Into<Vec<Self>>) -> Self {
        Self(Form::Node(op, operands.into()))
    }

    /// An elementwise function of this.
    #[must_use]
    pub fn unary(self, op: UnaryOp) -> Self {
        Self::op(Op::Unary(op), [self])
    }

    /// The captured values, in the order of their numbers, if the rewriter's node is the root of this pattern.
    ///
    /// A node below the root matches only if nothing else uses it.
    pub fn matches(&self, rewriter: &Rewriter<'_>) -> Option<Vec<Value>> {
        let ways = self.of_node(rewriter, rewriter.op(), rewriter.operands(), Captures::new());
        ways.into_iter().next().map(|captures| captures.into_values().collect())
    }

    /// All the ways in which the captures can be extended to match a node.
    fn of_node(&self, r: &Rewriter<'_>, op: &Op, operands: &[Value], captures: Captures) -> Vec<Captures> {
        let Form::Node(wanted, patterns) = &self.0 else { return vec![] };
        if wanted != op || patterns.len() != operands.len() {
            return vec![];
        }
        let in_order = |operands: Vec<Value>| {
            patterns.iter().zip(operands).fold(vec![captures.clone()], |ways, (pattern, operand)| {
                ways.into_iter().flat_map(|captures| pattern.of_value(r, operand, captures)).collect()
            })
        };
        let swapped = commutes(op).then(|| operands.iter().rev().copied().collect());
        [operands.to_vec()].into_iter().chain(swapped).flat_map(in_order).collect()
    }

    fn of_value(&self, r: &Rewriter<'_>, value: Value, mut captures: Captures) -> Vec<Captures> {
        let holds = match (&self.0, r.producer(value)) {
            (Form::Capture(number), _) => *captures.entry(*number).or_insert(value) == value,
            (Form::Number(number), _) => r.graph().uniform(value).is_some_and(|found| found.as_f64() == *number),
            (Form::Node(..), Some(node)) if node.results().len() == 1 && r.has_one_user(value) => {
                return self.of_node(r, node.op(), node.operands(), captures);
            }
            _ => false,
        };
        holds.then_some(captures).into_iter().collect()
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),+) => {$(
        impl ops::$trait for Pattern {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                Self::op(Op::Binary(BinaryOp::$trait), [self, other])
            }
        }
    )+};
}
operators!(Add add, Sub sub, Mul mul, Div div);

/// A [`Pass`] that replaces each match of a pattern, and removes what that leaves unused.
///
/// ```
/// use flowg_ir::passes::PassManager;
/// use flowg_ir::{Module, Pattern, Rule, UnaryOp};
///
/// let mut module = Module::from_text(
///     r#"flowg 1
///     function "main" {
///       %x = input "x" : f32[4]
///       %gate = sigmoid(%x)
///       %y = mul(%gate, %x)
///       output "y" %y
///     }"#,
/// )?;
/// let x = Pattern::capture(0);
/// let gated = x.clone() * x.unary(UnaryOp::Sigmoid);
/// PassManager::new().with(Rule::new("fuse-silu", gated, |b, x| b.silu(x[0]))).run(&mut module)?;
/// assert_eq!(module.functions()[0].nodes().len(), 1);
/// # Ok::<(), flowg_ir::Error>(())
/// ```
pub struct Rule<F> {
    name: String,
    pattern: Pattern,
    replace: F,
}

impl<F: FnMut(&mut Builder<'_>, &[Value]) -> Result<Value>> Rule<F> {
    /// `replace` gets the captured values, and gives what stands for the pattern's root.
    pub fn new(name: impl Into<String>, pattern: Pattern, replace: F) -> Self {
        Self { name: name.into(), pattern, replace }
    }
}

impl<F: FnMut(&mut Builder<'_>, &[Value]) -> Result<Value>> Pass for Rule<F> {
    fn name(&self) -> &str {
        &self.name
    }

    fn run(&mut self, module: &mut Module, function: &FunctionGraph) -> Result<FunctionGraph> {
        let replaced = rewrite(module, function, |r| {
            self.pattern.matches(r).map(|captures| Ok(vec![(self.replace)(r, &captures)?])).transpose()
        })?;
        dce(module, &replaced)
    }
}
