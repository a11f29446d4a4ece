//! Branches. One that the compiler cannot decide runs on the device, and gives the variables that it changes.

use std::collections::BTreeSet;

use flowg_ir::trace::{Id, Region};
use flowg_ir::{DType, Type};

use super::Evaluator;
use super::operators::same;
use super::precision::holds;
use crate::array_ops::ArrayOps;
use crate::fault::{Result, fail};
use crate::labels::Labels;
use crate::syntax::tree::{Expr, Name, Statement};
use crate::syntax::walk::{assigned, changed_by};
use crate::value::{Access, Val, Variable};

pub(super) type Code<'a> = &'a mut dyn FnMut(&mut Evaluator) -> Result<Val>;

impl Evaluator {
    /// The variables that code may change if it assigns to these names.
    pub(super) fn changing(&self, names: &BTreeSet<Name>) -> Vec<Variable> {
        let is_own = |variable: &Variable| {
            variable.access() != Access::Fixed && !self.globals.iter().any(|global| global.is(variable))
        };
        let named = names.iter().filter_map(|name| self.scope.find(name)).filter(is_own);
        self.globals.iter().cloned().chain(self.fuel.clone()).chain(named).collect()
    }

    /// Runs code in a body of its own. It gives the values that the variables had then, and restores them.
    pub(super) fn in_body<T>(
        &mut self,
        variables: &[Variable],
        run: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Region, T, Vec<Val>)> {
        let before: Vec<_> = variables.iter().map(Variable::get).collect();
        self.trace.open();
        let (result, region) = (run(self), self.trace.close());
        let after = variables.iter().map(Variable::get).collect();
        variables.iter().zip(before).for_each(|(variable, value)| variable.set(value));
        Ok((region, result?, after))
    }

    pub(super) fn condition(&mut self, value: &Val) -> Result<Id> {
        match self.array(value) {
            Ok(id) if *self.trace.ty(id) == Type::scalar(DType::Bool) => Ok(id),
            Ok(id) if self.trace.dtype(id) == DType::Bool => Err(self
                .expected("one truth value", value)
                .help("`any` and `all` make one of many, and `where` chooses element by element")),
            _ => Err(self.expected("a truth value", value)),
        }
    }

    pub(super) fn if_else(&mut self, condition: &Expr, then: &[Statement], otherwise: &[Statement]) -> Result<Val> {
        let value = self.eval(condition)?;
        if let Val::Bool(holds) = value {
            return self.block(if holds { then } else { otherwise });
        }
        self.condition(&value).map_err(|fault| fault.at(condition.span))?;
        let has_value = !then.is_empty() && !otherwise.is_empty();
        let run =
            |evaluator: &mut Self, block| evaluator.block(block).map(|value| if has_value { value } else { Val::None });
        self.choose(&value, &assigned(then.iter().chain(otherwise)), &mut |e| run(e, then), &mut |e| run(e, otherwise))
    }

    /// With one truth value on the left, the right is computed only if it decides.
    pub(super) fn logical(&mut self, sign: &str, a: &Expr, b: &Expr) -> Result<Val> {
        let truth = |evaluator: &mut Self, expr: &Expr| match evaluator.eval(expr)? {
            value if evaluator.promote(std::slice::from_ref(&value)).is_ok_and(|x| x.0 == DType::Bool) => Ok(value),
            value => Err(evaluator.expected("truth values", &value).at(expr.span)),
        };
        let (left, decided) = (truth(self, a)?, Val::Bool(sign == "||"));
        if !left.is_weak() && self.condition(&left).is_err() {
            let right = truth(self, b)?;
            return self.binary(&sign[..1], &left, &right);
        }
        let go_on = if sign == "&&" { left } else { self.unary("!", &left)? };
        self.choose(&go_on, &changed_by(b), &mut |e| truth(e, b), &mut |_| Ok(decided.clone()))
    }

    pub(super) fn choose(
        &mut self,
        condition: &Val,
        names: &BTreeSet<Name>,
        then: Code<'_>,
        otherwise: Code<'_>,
    ) -> Result<Val> {
        if let Val::Bool(holds) = condition {
            return if *holds { then(self) } else { otherwise(self) };
        }
        let (condition, variables) = (self.condition(condition)?, self.changing(names));
        let (first, value, mut these) = self.in_body(&variables, then)?;
        let (second, other, mut those) = self.in_body(&variables, otherwise)?;
        these.push(value);
        those.push(other);
        let mut branches = [(first, vec![]), (second, vec![])];
        let mut merged = Vec::new();
        for (at, (a, b)) in these.iter().zip(&those).enumerate() {
            merged.push(self.merge([a, b], &mut branches).map_err(|mut fault| {
                let what = variables.get(at).map_or("the value".into(), |variable| format!("`{}`", variable.name()));
                let (a, b) = (self.describe(a), self.describe(b));
                fault.0.message = format!("{what} is {a} after one branch, but {b} after the other");
                fault
            })?);
        }
        // Each merged array stands for one of the results.
        let stand_ins: Vec<_> = branches[0].1.iter().map(|&(stand_in, _)| stand_in).collect();
        let pairs: Vec<_> = branches[0].1.iter().zip(&branches[1].1).map(|(a, b)| [a.1, b.1]).collect();
        let results =
            self.branch(condition, branches.map(|(region, ids)| (region, ids.iter().map(|x| x.1).collect())))?;
        for (&result, [a, b]) in results.iter().zip(pairs) {
            self.assume(result, self.interval(a).hull(self.interval(b)));
        }
        let actual = |id| Ok(stand_ins.iter().position(|&stand_in| stand_in == id).map_or(id, |at| results[at]));
        let mut merged = merged.iter().map(|value| value.map_arrays(actual)).collect::<Result<Vec<_>>>()?;
        let value = merged.pop().expect("the value comes last");
        variables.iter().zip(merged).for_each(|(variable, value)| variable.set(value));
        Ok(value)
    }

    /// Whether the elements of one array have the type of the other's, or a wider one of their kind.
    fn are_akin(&self, values: [&Val; 2], ids: [Id; 2]) -> bool {
        let [a, b] = ids.map(|id| self.trace.dtype(id));
        a == b || holds(a, b) || holds(b, a) || values.iter().any(|value| value.labels() != Labels::None)
    }

    /// What a value is after either branch. Where they differ, it has a stand-in for the pair that is added to their results.
    fn merge(&mut self, [a, b]: [&Val; 2], branches: &mut [(Region, Vec<(Id, Id)>); 2]) -> Result<Val> {
        match (a, b) {
            (Val::Poison, _) | (_, Val::Poison) => return Ok(Val::Poison),
            (Val::Unset, Val::Unset) => return Ok(Val::Unset),
            (Val::Unset, _) => return self.blank(b).and_then(|a| self.merge([&a, b], branches)),
            (_, Val::Unset) => return self.blank(a).and_then(|b| self.merge([a, &b], branches)),
            _ if self.differ_in_length(a, b) => {
                let (a, b) = (self.opened_in(&mut branches[0].0, a, b)?, self.opened_in(&mut branches[1].0, b, a)?);
                return self.merge([&a, &b], branches);
            }
            (Val::Array(x, _), Val::Array(y, _)) if x == y => return Ok(a.clone()),
            (Val::Array(x, _), Val::Array(y, _)) if !self.are_akin([a, b], [*x, *y]) => fail!("their types differ"),
            (Val::Group(x), Val::Group(y)) if std::rc::Rc::ptr_eq(x, y) => return Ok(a.clone()),
            (Val::Group(x), Val::Group(y))
                if x.names == y.names && x.members.len() == y.members.len() && !a.is_numeric() =>
            {
                let members = x.members.iter().zip(&y.members).map(|(a, b)| self.merge([a, b], branches));
                return x.with(members.collect::<Result<_>>()?);
            }
            _ if same(a, b) == Some(true) => return Ok(a.clone()),
            _ => {}
        }
        // Each side converts its own value. Converting both in a body that is dropped tells the common type.
        let (_, (shape, labels), _) = self.in_body(&[], |evaluator| {
            let (ids, labels) = evaluator.alike(&[a.clone(), b.clone()])?;
            let shapes = [0, 1].map(|side| evaluator.trace.shape(ids[side]));
            if shapes[0] != shapes[1] && !a.is_weak() && !b.is_weak() {
                fail!("their shapes differ");
            }
            Ok((Type::new(evaluator.trace.dtype(ids[0]), evaluator.trace.common_shape(&ids)?), labels))
        })?;
        let stand_in = self.trace.given(shape.clone());
        for (side, (region, results)) in branches.iter_mut().enumerate() {
            self.trace.reopen(std::mem::take(region));
            let id =
                self.alike(&[a.clone(), b.clone()]).and_then(|(ids, _)| self.trace.broadcast(ids[side], shape.shape()));
            *region = self.trace.close();
            results.push((stand_in, id?));
        }
        Ok(Val::Array(stand_in, labels))
    }
}
