//! The ONNX operators for each node of a legal function.

use flowg_ir::{BinaryOp, CompareOp, DType, Dim, FunctionGraph, Node, Op, ReduceOp, Type, UnaryOp};

use super::graph::{LATER_OPSET, Printer, names};
use super::proto::{self, int, ints, text};
use crate::Error;
use crate::legal::literal_bytes;

/// A value's tensor. A broadcast is left to its readers for as long as they do it themselves.
#[derive(Clone, Default)]
struct Held {
    name: String,
    needs_expanding: bool,
}

fn capitalized(name: &str) -> String {
    name[..1].to_uppercase() + &name[1..]
}

impl Printer<'_> {
    /// Prints the nodes of `graph` for these arguments, and gives the names of its results.
    pub(super) fn nodes(&mut self, graph: &FunctionGraph, arguments: &[String]) -> Result<Vec<String>, Error> {
        let mut held = vec![Held::default(); graph.value_count()];
        graph.inputs().iter().zip(arguments).for_each(|((_, input), name)| held[input.index()].name = name.clone());
        for node in graph.nodes() {
            self.origin = node.origin().into();
            let operands = node.operands();
            if let Op::Broadcast(_) = node.op() {
                held[node.results()[0].index()] = Held { needs_expanding: true, ..held[operands[0].index()].clone() };
                continue;
            }
            let spreads = matches!(node.op(), Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Unary(_) | Op::Cast(_));
            for operand in operands.iter().filter(|_| !spreads) {
                self.expand(&mut held[operand.index()], graph.ty(*operand));
            }
            let needs_expanding = spreads && operands.iter().all(|operand| held[operand.index()].needs_expanding);
            let inputs: Vec<_> = operands.iter().map(|operand| held[operand.index()].name.clone()).collect();
            for (result, name) in node.results().iter().zip(self.operators(graph, node, &names(&inputs))?) {
                held[result.index()] = Held { name, needs_expanding };
            }
        }
        let outputs = graph.outputs().iter().map(|(_, output)| {
            self.expand(&mut held[output.index()], graph.ty(*output));
            held[output.index()].name.clone()
        });
        Ok(outputs.collect())
    }

    fn expand(&mut self, held: &mut Held, ty: &Type) {
        if std::mem::take(&mut held.needs_expanding) {
            let shape = self.shape(ty.shape());
            held.name = match ty.dtype() {
                // ONNX Runtime expands no bf16.
                DType::BF16 => {
                    let wide = self.cast(&held.name, DType::F32);
                    let expanded = self.node("Expand", &[&wide, &shape], []);
                    self.cast(&expanded, DType::BF16)
                }
                _ => self.node("Expand", &[&held.name, &shape], []),
            };
        }
    }

    fn operators(&mut self, graph: &FunctionGraph, node: &Node, x: &[&str]) -> Result<Vec<String>, Error> {
        let (ty, operand) = (graph.ty(node.results()[0]), |index: usize| graph.ty(node.operands()[index]));
        let bitwise = if ty.dtype() == DType::Bool { "" } else { "Bitwise" };
        Ok(vec![match *node.op() {
            Op::Constant(id) => self.constant(id),
            Op::Literal(value, dtype) => self.literal(dtype, &[], literal_bytes(value, dtype)),
            Op::DimValue(ref dim, dtype) => {
                let number = self.number(dim);
                self.cast(&number, dtype)
            }
            Op::Iota { .. } => {
                let bounds = [&0.into(), &ty.shape()[0], &1.into()].map(|dim| self.number(dim));
                let range = self.node("Range", &names(&bounds), []);
                self.cast(&range, ty.dtype())
            }
            Op::Unary(UnaryOp::Not) => self.node(&format!("{bitwise}Not"), x, []),
            Op::Unary(op) => self.node(&capitalized(op.name()), x, []),
            Op::Binary(op @ (BinaryOp::And | BinaryOp::Or | BinaryOp::Xor)) => {
                self.node(&format!("{bitwise}{}", capitalized(op.name())), x, [])
            }
            Op::Binary(BinaryOp::Rem) => self.node("Mod", x, [int("fmod", 1)]),
            Op::Binary(BinaryOp::Shl) => self.node("BitShift", x, [text("direction", "LEFT")]),
            Op::Binary(BinaryOp::Shr) => self.node("BitShift", x, [text("direction", "RIGHT")]),
            Op::Binary(op) => self.node(&capitalized(op.name()), x, []),
            Op::Compare(op) => self.compare(op, x),
            Op::Select => self.node("Where", x, []),
            Op::Cast(dtype) => self.cast(x[0], dtype),
            Op::Bitcast(dtype) => {
                self.opset = LATER_OPSET;
                self.node("BitCast", x, [int("to", proto::element(dtype).into())])
            }
            Op::Reshape(ref shape) => self.reshape(x[0], shape),
            Op::Transpose(ref permutation) if permutation.is_empty() => x[0].into(),
            Op::Transpose(ref permutation) => self.node("Transpose", x, [ints("perm", permutation.iter().copied())]),
            Op::Slice { axis, ref start, ref len, step } => {
                let (start, end) =
                    if step < 0 { ((-1).into(), i64::MIN.into()) } else { (start.clone(), start + len * step) };
                let [start, end, axis, step] = [start, end, axis.into(), step.into()].map(|dim: Dim| self.size(&dim));
                self.node("Slice", &[x[0], &start, &end, &axis, &step], [])
            }
            Op::Concat { axis } => self.node("Concat", x, [int("axis", axis as i64)]),
            Op::Gather => self.node("Gather", x, []),
            Op::Scatter(combiner) => self.scatter(combiner.step(), x, operand(1)),
            Op::Reduce { op, axis } => {
                let name = if op == ReduceOp::Product { "Prod".into() } else { capitalized(op.name()) };
                let axes = self.numbers(&[axis as i64]);
                self.node(&format!("Reduce{name}"), &[x[0], &axes], [int("keepdims", 0)])
            }
            Op::Scan { axis, .. } => {
                let axis = self.number(&axis.into());
                self.node("CumSum", &[x[0], &axis], [])
            }
            Op::Sort { axis, descending } => {
                let attributes = [int("axis", axis as i64), int("largest", descending.into())];
                let count = self.size(&ty.shape()[axis]);
                let sorted = self.node_with("TopK", &[x[0], &count], attributes, 2);
                return Ok(vec![sorted[0].clone(), self.cast(&sorted[1], DType::I32)]);
            }
            Op::MatMul { transpose_b: true, .. } => {
                let rank = operand(1).rank();
                let right = self.node("Transpose", &x[1..], [ints("perm", (0..rank - 2).chain([rank - 1, rank - 2]))]);
                self.node("MatMul", &[x[0], &right], [])
            }
            Op::MatMul { .. } => self.node("MatMul", x, []),
            Op::Softmax => self.node("Softmax", x, []),
            Op::If([ref then, ref otherwise]) => {
                let then = proto::graph("then_branch", self.subgraph(then, &[], 0, &x[1..])?);
                let otherwise = proto::graph("else_branch", self.subgraph(otherwise, &[], 0, &x[1..])?);
                return Ok(self.node_with("If", &x[..1], [then, otherwise], node.results().len()));
            }
            Op::While { ref body, .. } => {
                let carried = node.results().len();
                let counter_and_condition = [DType::I64, DType::Bool].map(Type::scalar).into_iter();
                let own: Vec<_> =
                    counter_and_condition.chain((1..=carried).map(|index| operand(index).clone())).collect();
                let body = proto::graph("body", self.subgraph(body, &own, 2, &x[1 + carried..])?);
                return Ok(self.node_with("Loop", &[&[""], &x[..=carried]].concat(), [body], carried));
            }
            Op::Measure { ref symbol, ref bound } => {
                let (value, zero, bound) = (self.cast(x[0], DType::I64), self.numbers(&[0]), self.size(bound));
                let below = self.node("Min", &[&value, &bound], []);
                let size = self.node("Max", &[&below, &zero], []);
                let number = self.reshape(&size, &[]);
                self.define(symbol, size);
                self.cast(&number, DType::I32)
            }
            _ => self.composite(graph, node, x)?,
        }])
    }

    fn composite(&mut self, graph: &FunctionGraph, node: &Node, x: &[&str]) -> Result<String, Error> {
        let operands: Vec<_> = node.operands().iter().map(|&operand| graph.ty(operand)).collect();
        let operator = super::composites::operator(node.op(), &operands);
        let (name, attributes) = operator.ok_or_else(|| Error::no_operation("onnx", graph, node))?;
        if let Op::Resize(_) = node.op() {
            let sizes = self.shape(graph.ty(node.results()[0]).shape());
            return Ok(self.node(name, &[x[0], "", "", &sizes], attributes));
        }
        Ok(self.node(name, x, attributes))
    }

    fn compare(&mut self, op: CompareOp, x: &[&str]) -> String {
        let name = match op {
            CompareOp::Lt => "Less",
            CompareOp::Le => "LessOrEqual",
            CompareOp::Gt => "Greater",
            CompareOp::Ge => "GreaterOrEqual",
            _ => "Equal",
        };
        let holds = self.node(name, x, []);
        if op == CompareOp::Ne { self.node("Not", &[&holds], []) } else { holds }
    }

    /// `ScatterND` moves whole rows, but only `ScatterElements` is sure to merge updates to one row in turn.
    fn scatter(&mut self, merge: Option<BinaryOp>, x: &[&str], updates: &Type) -> String {
        let mut column = vec![Dim::from(1); if merge.is_some() { updates.rank() } else { 2 }];
        column[0] = updates.shape()[0].clone();
        let rows = self.cast(x[2], DType::I64);
        let rows = self.reshape(&rows, &column);
        let Some(merge) = merge else { return self.node("ScatterND", &[x[0], &rows, x[1]], []) };
        let shape = self.shape(updates.shape());
        let rows = self.node("Expand", &[&rows, &shape], []);
        self.node("ScatterElements", &[x[0], &rows, x[1]], [text("reduction", merge.name())])
    }
}
