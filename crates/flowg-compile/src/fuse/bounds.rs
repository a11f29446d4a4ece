//! Finds the values that an f16 is sure to hold, so that kernels which round them need no care for overflow.

use flowg_ir::{BinaryOp, DType, FunctionGraph, Module, Node, Op, ReduceOp, UnaryOp, Value};

use crate::Target;
use crate::claims::{Template, Views, plain_attention, result_of};

const LARGEST_HALF: f64 = 65_504.0;
/// The most elements of a constant that are read for their bound: enough for the weights of any norm.
const SMALL: usize = 1 << 16;
/// What rounding may add: that of a norm's sums, or of a result to 16 bits.
const SLACK: f64 = 1.01;
/// With less, squares that underflow could make a norm's results larger than exact arithmetic does.
const LEAST_EPSILON: f64 = 1e-30;

/// By [`Value::index`], whether none of a value's finite elements is too large for an f16.
pub(crate) fn fit_halves(module: &Module, graph: &FunctionGraph, target: &Target) -> Vec<bool> {
    if target.matrix.is_none() {
        return vec![false; graph.value_count()];
    }
    let mut bounds = Bounds { module, graph, of: vec![f64::INFINITY; graph.value_count()] };
    let (views, of_type) = (Views::of(graph), |value| match graph.ty(value).dtype() {
        DType::F16 => LARGEST_HALF,
        _ => f64::INFINITY,
    });
    graph.inputs().iter().for_each(|&(_, input)| bounds.of[input.index()] = of_type(input));
    for (number, node) in graph.nodes().iter().enumerate().filter(|(_, node)| !node.results().is_empty()) {
        let template = match plain_attention(graph, &views, number) {
            Some(_) => Some(Template::for_plain_attention(graph, node, target)),
            None => Template::anchored_by(graph, node, target),
        };
        let result = result_of(node);
        bounds.of[result.index()] = match template {
            // It gives means of halves.
            Some(Template::TileAttention) => LARGEST_HALF,
            _ if !graph.ty(result).dtype().is_float() => f64::INFINITY,
            _ => bounds
                .of_node(node)
                .map_or(f64::INFINITY, |bound| bound * rounding(graph, &views, node))
                .min(of_type(result)),
        };
    }
    bounds.of.into_iter().map(|bound| bound <= LARGEST_HALF).collect()
}

/// The factor by which a node's result may exceed what exact arithmetic gives.
fn rounding(graph: &FunctionGraph, views: &Views, node: &Node) -> f64 {
    match graph.ty(result_of(node)).dtype() {
        _ if views.is_view(node) || *node.op() == Op::Cast(DType::F32) => 1.0,
        DType::F16 | DType::BF16 => SLACK,
        _ => 1.0 + f64::from(f32::EPSILON),
    }
}

struct Bounds<'a> {
    module: &'a Module,
    graph: &'a FunctionGraph,
    /// For each value, a magnitude that none of its finite elements exceeds.
    of: Vec<f64>,
}

impl Bounds<'_> {
    fn of_node(&self, node: &Node) -> Option<f64> {
        let (operands, of) = (node.operands(), |operand: usize| self.of[node.operands()[operand].index()]);
        let largest = |values: &[Value]| values.iter().map(|value| self.of[value.index()]).fold(0.0, f64::max);
        let finite = |x: f64| if x.is_finite() { x.abs() } else { 0.0 };
        Some(match node.op() {
            Op::Literal(number, _) => finite(number.as_f64()),
            Op::Constant(id) => {
                let constant = self.module.constant(*id);
                let is_small = constant.shape().iter().product::<usize>() <= SMALL;
                is_small.then(|| constant.to_tensor().to_f64().into_iter().map(finite).fold(0.0, f64::max))?
            }
            Op::Reshape(_) | Op::Broadcast(_) | Op::Transpose(_) | Op::Slice { .. } | Op::Gather | Op::Silu => of(0),
            Op::Unary(UnaryOp::Neg | UnaryOp::Abs) | Op::Reduce { op: ReduceOp::Min | ReduceOp::Max, .. } => of(0),
            Op::Cast(_) => of(0),
            Op::Unary(UnaryOp::Sigmoid | UnaryOp::Tanh | UnaryOp::Erf | UnaryOp::Sin | UnaryOp::Cos) => 1.0,
            Op::Concat { .. } | Op::Pad { .. } | Op::Binary(BinaryOp::Min | BinaryOp::Max) => largest(operands),
            Op::Select => largest(&operands[1..]),
            Op::Binary(BinaryOp::Add | BinaryOp::Sub) => of(0) + of(1),
            Op::Binary(BinaryOp::Mul) => self.of_normalized(operands[0], operands[1]).unwrap_or(of(0) * of(1)),
            Op::RmsNorm(norm) if f64::from(norm.epsilon.get()) >= LEAST_EPSILON => {
                SLACK * (self.graph.ty(operands[1]).elements().as_const()? as f64).sqrt() * of(1)
            }
            _ => return None,
        })
    }

    /// The operands of the node that gives `value`, if that is such an operation.
    fn operands(&self, value: Value, is_such: impl Fn(&Op) -> bool) -> Option<&[Value]> {
        self.graph.producer(value).filter(|node| is_such(node.op())).map(Node::operands)
    }

    /// The bound of `x × scale`, if that is a norm written out: `scale` is `rsqrt(sum(x²) / n + epsilon)` of each row.
    fn of_normalized(&self, x: Value, scale: Value) -> Option<f64> {
        let (len, rows) = self.graph.ty(x).shape().split_last()?;
        let &[column] = self.operands(scale, |op| matches!(op, Op::Broadcast(_)))? else { return None };
        let &[padded] = self.operands(column, |op| *op == Op::Unary(UnaryOp::Rsqrt))? else { return None };
        let &[mean, epsilon] = self.operands(padded, |op| *op == Op::Binary(BinaryOp::Add))? else { return None };
        let &[sums, count] = self.operands(mean, |op| *op == Op::Binary(BinaryOp::Div))? else { return None };
        let &[sums] = self.operands(sums, |op| matches!(op, Op::Reshape(_)))? else { return None };
        let squares = self.operands(sums, |op| *op == Op::Reduce { op: ReduceOp::Sum, axis: rows.len() })?[0];
        let is_norm = self.operands(squares, |op| *op == Op::Binary(BinaryOp::Mul))? == [x, x]
            && self.graph.ty(column).shape() == [rows, &[1.into()]].concat()
            && self.graph.ty(x).dtype() == DType::F32
            && self.number(count)? == len.as_const()? as f64
            && self.number(epsilon)? >= LEAST_EPSILON;
        is_norm.then_some(SLACK * self.number(count)?.sqrt())
    }

    /// The number that all elements of a value are.
    fn number(&self, value: Value) -> Option<f64> {
        let node = self.graph.producer(value)?;
        match node.op() {
            Op::Literal(number, _) => Some(number.as_f64()),
            Op::DimValue(dim, _) => dim.as_const().map(|count| count as f64),
            Op::Broadcast(_) | Op::Reshape(_) => self.number(node.operands()[0]),
            _ => None,
        }
    }
}
