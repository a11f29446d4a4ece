//! Copies the nodes of a function into a trace. Each transformation is such a copy with rules of its own.

use foldhash::HashMap;

use super::ids;
use crate::trace::{Carried, Expr, Fault, Id, Region, Result, Tracer};
use crate::{ConstId, DType, Dim, FunctionGraph, Node, Op, Type};

#[derive(Clone, Copy)]
pub(super) struct Replay<'a, 't> {
    pub(super) tracer: &'t Tracer,
    /// Whether the nodes have run before, so that their assertions and publications are left out.
    pub(super) is_repeat: bool,
    /// Whether a run checks that its loops fit on their tapes.
    pub(super) asserts: bool,
    pub(super) replaced: &'a [(ConstId, Expr<'t>)],
}

/// The arguments of a call, if they have the function's types.
pub(super) fn arguments<'t>(
    tracer: &'t Tracer,
    function: &FunctionGraph,
    given: impl Iterator<Item = Id>,
) -> Result<Vec<Expr<'t>>> {
    let (given, wanted) = (Vec::from_iter(given.map(|id| tracer.expr(id))), function.types_of(function.inputs()));
    match Vec::from_iter(given.iter().map(|x| x.ty())) {
        types if types == wanted => Ok(given),
        types => Err(Fault::Malformed(format!("{:?} takes {wanted:?}, not {types:?}", function.name()))),
    }
}

/// The tangents or cotangents of values of these types, if they suit them.
pub(super) fn derivatives<'a, 't>(
    tracer: &'t Tracer,
    types: impl ExactSizeIterator<Item = &'a Type>,
    given: &[Option<Id>],
) -> Result<Vec<Option<Expr<'t>>>> {
    if types.len() != given.len() {
        return Err(Fault::Malformed(format!("there are {} derivatives for {} values", given.len(), types.len())));
    }
    let checked = |(ty, id): (&Type, &Option<Id>)| match id.map(|id| tracer.expr(id)) {
        Some(x) if x.ty() != *ty || !ty.dtype().is_float() => {
            Err(Fault::Malformed(format!("{} is no derivative of {ty}", x.ty())))
        }
        x => Ok(x),
    };
    types.zip(given).map(checked).collect()
}

/// A length as an i32, which the tracer does not follow as a size and so assumes nothing of.
pub(super) fn length<'t>(tracer: &'t Tracer, dim: &Dim) -> Expr<'t> {
    match dim.as_const() {
        Some(value) => tracer.literal(value.min(i32::MAX.into()), DType::I32),
        None => tracer.push(Op::DimValue(dim.clone(), DType::I32), &[]),
    }
}

impl<'t> Replay<'_, 't> {
    pub(super) fn new(tracer: &'t Tracer) -> Self {
        Self { tracer, is_repeat: false, asserts: true, replaced: &[] }
    }

    pub(super) fn repeated(self) -> Self {
        Self { is_repeat: true, ..self }
    }

    fn exprs(self, ids: Vec<Id>) -> Vec<Expr<'t>> {
        ids.into_iter().map(|id| self.tracer.expr(id)).collect()
    }

    /// Runs `rule` under a node's origin, which a fault then names.
    pub(super) fn at<T>(self, node: &Node, rule: impl FnOnce() -> Result<T>) -> Result<T> {
        let outer = self.tracer.trace().set_origin(node.origin());
        let outcome = rule();
        self.tracer.trace().set_origin(outer);
        self.tracer.check().and(outcome).map_err(|fault| match node.origin() {
            origin if fault.to_string().contains(origin) => fault,
            origin => fault.within(origin),
        })
    }

    /// Gives each live node to `rule`, with its position and what stands for its operands, and gives what stands for
    /// the outputs. A size that the function measures gets a new symbol, since the copy may be one of several.
    pub(super) fn walk<V: Copy>(
        self,
        graph: &FunctionGraph,
        arguments: &[V],
        mut rule: impl FnMut(usize, &Op, &[V]) -> Result<Vec<V>>,
    ) -> Result<Vec<V>> {
        let (mut values, mut sizes) = (vec![None; graph.value_count()], HashMap::<&str, Dim>::default());
        graph.inputs().iter().zip(arguments).for_each(|((_, input), &argument)| values[input.index()] = Some(argument));
        let copy_of = |values: &[Option<V>], index: usize| values[index].expect("uses follow definitions");
        for ((position, node), _) in graph.nodes().iter().enumerate().zip(graph.live_nodes()).filter(|(_, live)| *live)
        {
            let operands: Vec<_> = node.operands().iter().map(|operand| copy_of(&values, operand.index())).collect();
            let renamed = |dim: &Dim| dim.substitute(|name| sizes.get(name).cloned());
            let mut op = if sizes.is_empty() { node.op().clone() } else { node.op().map_dims(renamed) };
            if let (Op::Measure { symbol, bound }, Op::Measure { symbol: old, .. }) = (&mut op, node.op()) {
                *symbol = self.tracer.trace().measured_symbol("_count", bound)?.into();
                sizes.insert(old, Dim::symbol(symbol));
            }
            let results = self.at(node, || rule(position, &op, &operands))?;
            node.results().iter().zip(results).for_each(|(result, copy)| values[result.index()] = Some(copy));
        }
        Ok(graph.outputs().iter().map(|(_, output)| copy_of(&values, output.index())).collect())
    }

    /// The function as it is.
    pub(super) fn call(self, graph: &FunctionGraph, arguments: &[Expr<'t>]) -> Result<Vec<Expr<'t>>> {
        self.walk(graph, arguments, |_, op, operands| self.copy(op, operands))
    }

    /// One operation as it is.
    pub(super) fn copy(self, op: &Op, x: &[Expr<'t>]) -> Result<Vec<Expr<'t>>> {
        let measures = op.bodies().iter().any(|body| !body.measured().is_empty());
        let changes = measures || !self.replaced.is_empty() || self.is_repeat && op.has_effect();
        match op {
            Op::Constant(id) => match self.replaced.iter().find(|(own, _)| own == id) {
                Some(&(_, other)) => Ok(vec![other]),
                None => Ok(vec![self.tracer.expr(self.tracer.trace().known_constant(*id)?)]),
            },
            Op::Assign => Ok(vec![x[1]]),
            Op::Assert(_) | Op::Publish(_) if self.is_repeat => Ok(x.into()),
            Op::If(sides) if changes => self.branch(x[0], |side| self.call(&sides[side], &x[1..])),
            Op::While { body, turns } if changes => {
                let (first, fixed) = x.split_at(body.outputs().len());
                self.repeat(first, turns, |carried| self.call(body, &[carried, fixed].concat()))
            }
            Op::Custom(custom) if !self.replaced.is_empty() && custom.body().is_some() => {
                let (graph, arguments) = self.expansion(op, x)?;
                self.call(&graph, &arguments)
            }
            _ => {
                let results = self.tracer.trace().push(op.clone(), &ids(x));
                Ok(self.exprs(results?))
            }
        }
    }

    pub(super) fn region<T>(self, write: impl FnOnce() -> Result<T>) -> Result<(Region, T)> {
        self.tracer.trace().open();
        let outcome = write();
        let region = self.tracer.trace().close();
        self.tracer.check().and(outcome).map(|results| (region, results))
    }

    pub(super) fn parameters(self, likes: &[Expr<'t>]) -> Vec<Expr<'t>> {
        likes.iter().map(|like| self.tracer.parameter(like.ty())).collect()
    }

    /// What `side(0)` gives if the condition holds, and else what `side(1)` does.
    pub(super) fn branch(
        self,
        condition: Expr<'t>,
        mut side: impl FnMut(usize) -> Result<Vec<Expr<'t>>>,
    ) -> Result<Vec<Expr<'t>>> {
        let sides = [self.region(|| side(0))?, self.region(|| side(1))?];
        let results = self.tracer.trace().branch(condition.id(), sides.map(|(region, values)| (region, ids(&values))));
        Ok(self.exprs(results?))
    }

    /// The last values of a loop. `first`, and what `iterate` makes of the values, start with a condition.
    pub(super) fn repeat(
        self,
        first: &[Expr<'t>],
        turns: &Dim,
        iterate: impl FnOnce(&[Expr<'t>]) -> Result<Vec<Expr<'t>>>,
    ) -> Result<Vec<Expr<'t>>> {
        let parameters = self.parameters(&first[1..]);
        let (region, next) = self.region(|| iterate(&parameters))?;
        let carried =
            |at: usize| Carried { parameter: parameters[at].id(), first: first[at + 1].id(), next: next[at + 1].id() };
        let carried: Vec<_> = (0..parameters.len()).map(carried).collect();
        let results = self.tracer.trace().repeat(region, [first[0].id(), next[0].id()], &carried, turns.clone());
        Ok(self.exprs(results?))
    }

    /// A formula as a function, and its arguments: the operands, then what else it uses.
    pub(super) fn outlined(
        self,
        operands: &[Expr<'t>],
        formula: impl FnOnce(&[Expr<'t>]) -> Result<Vec<Expr<'t>>>,
    ) -> Result<(FunctionGraph, Vec<Expr<'t>>)> {
        let parameters = self.parameters(operands);
        let (region, results) = self.region(|| formula(&parameters))?;
        let (mut trace, parameters, results) = (self.tracer.trace(), ids(&parameters), ids(&results));
        let captures = trace.captures(&region, &parameters, &results);
        let graph = trace.function("function", &region, &[parameters, captures.clone()].concat(), &results)?;
        Ok((graph, [operands, &self.exprs(captures)].concat()))
    }
}
