//! Loops. One over a list is written out; any other runs on the device, and carries the variables that it changes.

use std::collections::BTreeSet;

use flowg_ir::trace::{Carried, Id, Region};
use flowg_ir::{BinaryOp, CompareOp, DType, Dim, Op, Type, UnaryOp};

use super::Evaluator;
use super::branch::Code;
use super::operators::same;
use super::precision::holds;
use crate::array_ops::ArrayOps;
use crate::effects::NO_FAILURE;
use crate::fault::{Fault, Result};
use crate::labels::Labels;
use crate::syntax::tree::{BROKEN, Expr, Name, Pattern, Statement, Subscript};
use crate::syntax::walk::{assigned, changed_by};
use crate::value::{Access, Val, Variable};

/// The most iterations that one element of a map takes in all its loops. Past them a GPU's driver might give it up.
pub(super) const MAP_ITERATIONS: i32 = 1 << 24;

/// What the variables that end a loop were when an iteration began.
struct Ends {
    failure: Id,
    stopping: Id,
    broken: Vec<Id>,
}

struct Iteration {
    region: Region,
    /// What each variable is at its start, and at its end.
    parameters: Vec<Val>,
    after: Vec<Val>,
    conditions: Option<[Id; 2]>,
}

impl Evaluator {
    /// The value that a variable ends an iteration with, as arrays like those that it began with.
    pub(super) fn next_value(&mut self, before: &Val, after: &Val, name: &str) -> Result<Val> {
        let changed = |this: &Self| {
            let (before, after) = (this.describe(before), this.describe(after));
            Fault::new(format!("`{name}` is {before} before an iteration of this loop, but {after} after it"))
                .help("give it its type and shape from the start, as in `var x = 0.0`, `0i` or `zeros([3])`")
        };
        match (before, after) {
            (Val::Poison, _) | (_, Val::Poison) => Err(Fault::echo()),
            (_, Val::Unset) => self.blank(before),
            _ if self.differ_in_length(before, after) => {
                self.opened_like(after, before).and_then(|after| self.next_value(before, &after, name))
            }
            (Val::Array(first, labels), _) if after.is_numeric() => {
                let ty = self.trace.ty(*first).clone();
                let next = match after {
                    Val::Array(id, _) if !holds(ty.dtype(), self.trace.dtype(*id)) => *id,
                    Val::Array(id, _) => self.cast(*id, ty.dtype())?,
                    _ => self.promote(&[before.clone(), after.clone()]).and_then(|(x, _)| self.array_of(after, x))?,
                };
                if *self.trace.ty(next) != ty || after.labels() != *labels {
                    Err(changed(self))
                } else {
                    Ok(Val::Array(next, labels.clone()))
                }
            }
            (Val::Group(x), Val::Group(y)) if x.names == y.names && x.members.len() == y.members.len() => {
                let members = x.members.iter().zip(&y.members).map(|(x, y)| self.next_value(x, y, name));
                x.with(members.collect::<Result<_>>()?)
            }
            _ if same(before, after) == Some(true) => Ok(before.clone()),
            _ => Err(changed(self)),
        }
    }

    pub(super) fn and_not(&mut self, condition: Id, flag: Id) -> Result<Id> {
        let not = self.trace.one(Op::Unary(UnaryOp::Not), &[flag])?;
        self.trace.binary(BinaryOp::And, condition, not)
    }

    /// A variable's first value in the wider types that an iteration gives it, if there are any.
    fn widened(&mut self, first: &Val, next: &Val) -> Result<Val> {
        match (first, next) {
            (Val::Unset, _) => self.blank(next).and_then(|blank| self.on_device(&blank)),
            (_, Val::Unset | Val::Poison) => Ok(first.clone()),
            _ if self.differ_in_length(first, next) => self.opened_like(first, next),
            (Val::Array(id, Labels::None), _) if next.is_numeric() && next.labels() == Labels::None => {
                let (dtype, is_weak) = self.promote(std::slice::from_ref(next))?;
                Ok(if !is_weak && holds(dtype, self.trace.dtype(*id)) { self.cast(*id, dtype)? } else { *id }.into())
            }
            (Val::Group(x), Val::Group(y)) if x.members.len() == y.members.len() => {
                x.with(x.members.iter().zip(&y.members).map(|(x, y)| self.widened(x, y)).collect::<Result<_>>()?)
            }
            _ => Ok(first.clone()),
        }
    }

    /// Ends an iteration that began with `ends`. It gives whether another is wanted, and whether one follows.
    fn goes_on(&mut self, ends: &Ends, broken: &Variable, condition: Code<'_>) -> Result<[Id; 2]> {
        let raised = [broken.get().arrays(), vec![self.stages.stopping.id()]].concat();
        let mut wanted = condition(self).and_then(|value| self.condition(&value))?;
        for end in raised.into_iter().filter(|end| *end != ends.stopping && !ends.broken.contains(end)) {
            wanted = self.and_not(wanted, end)?;
        }
        if self.recorder.failure.id() != ends.failure {
            let failed = self.trace.compare(CompareOp::Ne, self.recorder.failure.id(), NO_FAILURE)?;
            wanted = self.and_not(wanted, failed)?;
        }
        let Some(fuel) = self.fuel.clone() else { return Ok([wanted; 2]) };
        fuel.set(self.trace.with(BinaryOp::Sub, fuel.id(), 1)?);
        let is_spent = self.trace.compare(CompareOp::Le, fuel.id(), 0)?;
        Ok([wanted, self.and_not(wanted, is_spent)?])
    }

    /// Traces one iteration. Integers are taken for counts, but for those at the places `large` among all arrays.
    /// If a variable needs a wider type, it gives no conditions.
    fn iteration(
        &mut self,
        (variables, broken): (&[Variable], &Variable),
        large: &BTreeSet<usize>,
        condition: Code<'_>,
        body: Code<'_>,
    ) -> Result<Iteration> {
        let (region, (parameters, conditions), after) = self.in_body(variables, |e| {
            let (mut parameters, mut places) = (Vec::new(), 0..);
            for variable in variables {
                variable.set(variable.get().map_arrays(|first| {
                    let parameter = e.trace.given_like(first);
                    if places.next().is_some_and(|place| !large.contains(&place)) {
                        e.assume(parameter, e.interval(first).counting());
                    }
                    Ok(parameter)
                })?);
                parameters.push(variable.get());
            }
            let (failure, stopping) = (e.recorder.failure.id(), e.stages.stopping.id());
            let ends = Ends { failure, stopping, broken: broken.get().arrays() };
            body(e)?;
            for (variable, before) in variables.iter().zip(&parameters) {
                let wider = e.widened(before, &variable.get())?;
                if wider.arrays() != before.arrays() || wider.unset_parts() < before.unset_parts() {
                    return Ok((parameters, None));
                }
            }
            for (variable, before) in variables.iter().zip(&parameters) {
                variable.set(e.next_value(before, &variable.get(), &variable.name())?);
            }
            Ok((parameters, Some(e.goes_on(&ends, broken, condition)?)))
        })?;
        Ok(Iteration { region, parameters, after, conditions })
    }

    /// The places, among the arrays of all variables, of the integers that grow faster than a count does.
    fn unsettled(&self, variables: &[Variable], traced: &Iteration) -> BTreeSet<usize> {
        let pairs =
            variables.iter().zip(&traced.parameters).zip(&traced.after).flat_map(|((variable, before), after)| {
                before.arrays().into_iter().zip(after.arrays()).map(|pair| (!variable.name().is_empty(), pair))
            });
        let grows = |(before, after)| {
            self.trace.dtype(before).is_integer() && !self.interval(before).is_settled(self.interval(after))
        };
        pairs.enumerate().filter(|(_, (is_users, pair))| *is_users && grows(*pair)).map(|(place, _)| place).collect()
    }

    /// Traces an iteration again until the variables have their types. It gives that, and the places of large integers.
    fn settled(
        &mut self,
        own: (&[Variable], &Variable),
        condition: Code<'_>,
        body: Code<'_>,
    ) -> Result<(Iteration, [Id; 2], BTreeSet<usize>)> {
        let mut large = BTreeSet::new();
        let [checks, lines] = [self.recorder.effects.checks.len(), self.recorder.effects.lines.len()];
        loop {
            let guesses = self.guesses.get();
            let traced = self.iteration(own, &large, condition, body)?;
            if let Some(conditions) = traced.conditions {
                let found = self.unsettled(own.0, &traced);
                let is_final = found.is_subset(&large) || guesses == self.guesses.get();
                large.extend(found);
                if is_final {
                    return Ok((traced, conditions, large));
                }
            } else {
                for (variable, after) in own.0.iter().zip(&traced.after) {
                    variable.set(self.widened(&variable.get(), after)?);
                }
            }
            self.recorder.effects.checks.truncate(checks);
            self.recorder.effects.lines.truncate(lines);
        }
    }

    /// A loop on the device. It also ends on `break`, on `stop()` and once a check has failed.
    fn repeat(
        &mut self,
        own: &[Variable],
        names: &BTreeSet<Name>,
        iterations: Dim,
        condition: Code<'_>,
        body: Code<'_>,
    ) -> Result<()> {
        let broken = self.scope.declare(BROKEN, Val::Bool(false), Access::Mutable(self.maps));
        let variables = [own, &self.changing(names)].concat();
        for variable in &variables {
            variable.set(self.on_device(&variable.get())?);
        }
        let outer_stop = self.stages.stopping.get();
        self.stages.stopping.set(self.trace.literal(false, DType::Bool)?);
        let first = condition(self).and_then(|value| self.condition(&value))?;
        self.recorder.loops += 1;
        let settled = self.settled((&variables, &broken), condition, body);
        self.recorder.loops -= 1;
        let (Iteration { region, parameters, after, .. }, [wanted, again], large) = settled?;
        let (mut carried, mut places) = (Vec::new(), Vec::new());
        for ((variable, parameter), next) in variables.iter().zip(&parameters).zip(&after) {
            for ((parameter, first), next) in
                parameter.arrays().into_iter().zip(variable.get().arrays()).zip(next.arrays())
            {
                places.push((parameter != next).then_some(carried.len()));
                if parameter == next {
                    self.trace.equate(parameter, first)
                } else {
                    carried.push(Carried { parameter, first, next })
                }
            }
        }
        if self.maps > 0 {
            carried.push(Carried { parameter: self.trace.given(Type::scalar(DType::Bool)), first, next: wanted });
        }
        let results = if carried.is_empty() {
            vec![]
        } else {
            self.trace.repeat(region, [first, again], &carried, iterations)?
        };
        for at in places.iter().enumerate().filter(|(place, _)| !large.contains(place)).filter_map(|(_, at)| *at) {
            self.assume(results[at], self.interval(carried[at].first).counting().hull(self.interval(carried[at].next)));
        }
        let mut places = places.into_iter();
        for variable in &variables {
            variable.set(variable.get().map_arrays(|id| Ok(places.next().flatten().map_or(id, |at| results[at])))?);
        }
        self.stages.stopping.set(outer_stop);
        if let Some(&unfinished) = results.last().filter(|_| self.maps > 0) {
            // A driver may cut a loop short before the fuel is spent, and that is caught here too.
            let ended = self.trace.one(Op::Unary(UnaryOp::Not), &[unfinished])?;
            let message =
                format!("an element of a map takes more iterations than the device allows (at most {MAP_ITERATIONS})");
            self.require(ended, &Val::Text(message.into()))?;
        }
        Ok(())
    }

    pub(super) fn while_loop(&mut self, condition: &Expr, body: &[Statement]) -> Result<()> {
        let mut names = assigned(body);
        names.extend(changed_by(condition));
        let mut holds = |evaluator: &mut Self| {
            let value = evaluator.eval(condition)?;
            evaluator.condition(&value).map(Val::from).map_err(|fault| fault.at(condition.span))
        };
        // After a `break` the condition may no longer make sense, and its checks must not fail.
        let mut goes_on = |e: &mut Self| {
            let broken = e.scope.find(BROKEN).expect("the loop has declared it");
            if !names.contains(BROKEN) || e.trace.uniform(broken.id()).is_some_and(|flag| flag.as_i64() == 0) {
                return holds(e);
            }
            e.choose(&broken.get(), &changed_by(condition), &mut |_| Ok(Val::Bool(false)), &mut holds)
        };
        self.within(self.scope.inner(), |e| e.repeat(&[], &names, 0.into(), &mut goes_on, &mut |e| e.block(body)))
    }

    /// The first number, the end and the length (if it is known) of what a loop or a map counts through.
    pub(super) fn extent(&mut self, source: &Val) -> Result<([Val; 2], Option<Dim>)> {
        match (source, source.arrays().first()) {
            (Val::Range(ends), _) => {
                for end in ends.iter() {
                    let id = self
                        .integers(end)
                        .ok()
                        .filter(|&id| self.trace.rank(id) == 0 && self.trace.dtype(id).is_integer());
                    let (id, trace) = (id.ok_or_else(|| self.expected("a range of integers", end))?, &mut self.trace);
                    if !end.is_weak() && (trace.dtype(id).bytes() == 8 || trace.dtype(id) == DType::U32) {
                        let [own, cut] = [id, trace.cast(id, DType::I32)?].map(|x| trace.cast(x, DType::I64));
                        let fits = trace.elementwise(Op::Compare(CompareOp::Eq), &[own?, cut?])?;
                        self.require(fits, &Val::Text("the end of a range does not fit in i32".into()))?;
                    }
                }
                Ok(((**ends).clone(), self.range_len(ends).ok()))
            }
            (Val::Array(..) | Val::Group(_), Some(&first))
                if source.items().is_none() && self.trace.rank(first) > 0 =>
            {
                let len = self.trace.shape(first).swap_remove(0);
                Ok(([Val::int(0), Val::int(&len)], Some(len)))
            }
            _ => Err(self.expected("a range, an array or a table", source)),
        }
    }

    /// What a loop or a map takes of its source at a count.
    pub(super) fn item(&mut self, source: &Val, count: Id) -> Result<Val> {
        if matches!(source, Val::Range(_)) {
            Ok(count.into())
        } else {
            self.index(source, &[Subscript::At(count.into())])
        }
    }

    pub(super) fn for_loop(&mut self, pattern: &Pattern, source: &Expr, body: &[Statement]) -> Result<()> {
        let (value, names) = (self.eval(source)?, assigned(body));
        let iterate = |evaluator: &mut Self, item: Val| {
            evaluator
                .within(evaluator.scope.inner(), |e| e.bind(pattern, item, Access::Fixed).and_then(|()| e.block(body)))
        };
        if let Some(items) = value.items() {
            return self.within(self.scope.inner(), |evaluator| evaluator.unrolled(items, &names, iterate));
        }
        let ([start, end], iterations) = self.extent(&value).map_err(|fault| fault.at(source.span))?;
        if iterations.as_ref().and_then(Dim::as_const) == Some(0) {
            return Ok(());
        }
        let counter = Variable::new("the count", self.array_of(&start, DType::I32)?.into(), Access::Mutable(self.maps));
        let limit =
            self.size(&end).ok().filter(|_| self.size(&start).is_ok_and(|start| start.lower_bound() >= Some(0)));
        let end = self.array_of(&end, DType::I32)?;
        let mut remains =
            |e: &mut Self| Ok(e.trace.elementwise(Op::Compare(CompareOp::Lt), &[counter.id(), end])?.into());
        let mut step = |e: &mut Self| {
            let count = limit.clone().map_or(counter.id(), |limit| e.trace.known_below(counter.id(), limit));
            counter.set(e.trace.with(BinaryOp::Add, count, 1)?);
            e.item(&value, count).and_then(|item| iterate(e, item))
        };
        let (own, iterations) =
            ([counter.clone()], iterations.map_or(0.into(), |iterations| self.trace.most(&iterations)));
        self.within(self.scope.inner(), |evaluator| evaluator.repeat(&own, &names, iterations, &mut remains, &mut step))
    }

    /// Writes out an iteration for each item.
    fn unrolled(
        &mut self,
        items: &[Val],
        names: &BTreeSet<Name>,
        iterate: impl Fn(&mut Self, Val) -> Result<Val>,
    ) -> Result<()> {
        let broken = self.scope.declare(BROKEN, Val::Bool(false), Access::Mutable(self.maps));
        let (outer_stop, running) = (self.stages.stopping.get(), self.trace.literal(false, DType::Bool)?);
        self.stages.stopping.set(running);
        for item in items {
            let stopping = self.stages.stopping.id();
            let ended =
                if stopping == running { broken.get() } else { self.binary("|", &broken.get(), &stopping.into())? };
            self.choose(&ended, names, &mut |_| Ok(Val::None), &mut |e| iterate(e, item.clone()).map(|_| Val::None))?;
        }
        self.stages.stopping.set(outer_stop);
        Ok(())
    }
}
