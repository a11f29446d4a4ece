//! Assignment to a variable or to a part of one, and the atomic updates of a map.

use flowg_ir::trace::Id;
use flowg_ir::{AtomicOp, Combiner, DType, Op};

use super::Evaluator;
use super::index::Pick;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, fail};
use crate::labels::Labels;
use crate::syntax::tree::{Argument, Expr, Kind, Sign, Subscript};
use crate::value::{Access, Val, Variable};

/// Gives the new value of what a place holds, from its old value and the subscripts that select its elements.
type Change<'a> = dyn FnMut(&mut Evaluator, &Val, &[Subscript<Val>]) -> Result<Val> + 'a;

enum Step {
    Field(Val),
    Index(Vec<Subscript<Val>>),
}

impl Evaluator {
    fn steps_to(&mut self, place: &Expr) -> Result<Vec<Step>> {
        let (owner, step) = match &place.kind {
            Kind::Field(owner, name, _) => (self.steps_to(owner)?, Step::Field(Val::Text(name.clone()))),
            Kind::Index(owner, subscripts) => (self.steps_to(owner)?, Step::Index(self.subscripts(subscripts)?)),
            _ => return Ok(vec![]),
        };
        Ok(owner.into_iter().chain([step]).collect())
    }

    fn mutable(&self, place: &Expr) -> Result<Variable> {
        let name = place.root().ok_or_else(|| Fault::new("expected an element of a variable, as `counts[k]`"))?;
        let declare = |fault: Fault| {
            if fault.0.has_help() { fault } else { fault.help(format!("declare it: `var {name} = ...`")) }
        };
        let variable = self.scope.find(name).ok_or_else(|| declare(self.unknown(name)))?;
        match (variable.access(), variable.get()) {
            (_, Val::Poison) => Err(Fault::echo()),
            (Access::Fixed, _) => Err(Fault::new(format!("`{name}` cannot change")).help("declare it with `var`")),
            // A loop could not tell that a call in it changes the variable.
            _ if self.calls > 0
                && self.scope.local(name).is_none()
                && !self.globals.iter().any(|x| x.is(&variable)) =>
            {
                Err(Fault::new(format!("a function cannot change `{name}`, which is not its own"))
                    .help("declare it as `state`"))
            }
            (Access::Mutable(maps), _) if maps != self.maps => {
                fail!("a map can change `{name}` only in its own body, and only if that is an array")
            }
            _ => Ok(variable),
        }
    }

    fn change(&mut self, old: &Val, steps: &[Step], change: &mut Change<'_>) -> Result<Val> {
        let (key, rest) = match (old, steps) {
            (_, []) => return change(self, old, &[]),
            (_, [Step::Field(key), rest @ ..]) => (key, rest),
            (Val::Group(_), [Step::Index(one), rest @ ..])
                if old.as_complex().is_none()
                    && let [Subscript::At(key @ (Val::Text(_) | Val::Int(_)))] = &one[..] =>
            {
                (key, rest)
            }
            (_, [Step::Index(subscripts)]) => return change(self, old, subscripts),
            _ => return Err(Fault::new("an array takes all its indices at once here").help("write `x[i, j]`")),
        };
        let (group, at) = match (old, key) {
            (Val::Group(group), Val::Int(at)) if old.items().is_some() => {
                (group, self.member(at, group.members.len())?)
            }
            (Val::Group(group), Val::Text(name)) if let Some(at) = group.position(name) => (group, at),
            (_, Val::Text(name)) => {
                return self.field(old, name).and(Err(Fault::new(format!("`{name}` cannot change"))));
            }
            _ => return Err(self.expected("the name of a field", key)),
        };
        let mut members = group.members.clone();
        members[at] = self.change(&members[at], rest, change)?;
        if old.as_complex().is_some() { self.complex(&members[0], &members[1]) } else { group.with(members) }
    }

    pub(super) fn assign(&mut self, place: &Expr, sign: Option<Sign>, value: &Expr) -> Result<()> {
        let variable = self.mutable(place).map_err(|fault| fault.at(place.span))?;
        let (steps, value) = (self.steps_to(place)?, self.eval(value)?);
        let is_shared = matches!(variable.access(), Access::Shared { .. });
        let new = self.placed(place.span, |evaluator| {
            evaluator.change(&variable.get(), &steps, &mut |evaluator, old, subscripts| match (subscripts, sign) {
                ([], _) if variable.access() == (Access::Shared { is_scalar: true }) => {
                    evaluator.put(old, &[Subscript::At(Val::int(0))], sign, &value, true)
                }
                ([], _) if is_shared => fail!("a map changes single elements of `{}`, not all of it", variable.name()),
                ([], None) => Ok(value.clone()),
                ([], Some(sign)) => evaluator.binary(sign, old, &value),
                _ => evaluator.put(old, subscripts, sign, &value, is_shared),
            })
        })?;
        variable.set(self.fit_to_state(&variable, new)?);
        Ok(())
    }

    /// A value as elements of `target`, if nothing is lost on the way.
    pub(crate) fn element_of(&mut self, target: &Val, value: &Val) -> Result<(Id, Id, Labels)> {
        if target.labels() != Labels::None {
            let (ids, labels) = self.alike(&[target.clone(), value.clone()])?;
            return Ok((ids[0], ids[1], labels));
        }
        let (x, value) = (self.array(target)?, &self.numbers(value)?);
        let (dtype, (given, _)) = (self.trace.dtype(x), self.promote(std::slice::from_ref(value))?);
        if given.is_float() && !dtype.is_float() || dtype == DType::Bool && given != dtype {
            let fault = Fault::new(format!("{} cannot hold {}", self.describe(target), self.describe(value)));
            return Err(fault.help(format!("convert it: `{dtype}(x)`")));
        }
        Ok((x, self.stored_as(value, dtype)?, Labels::None))
    }

    /// The same for updates. Adding to integers with nulls takes them as floats, whose NaN stays.
    pub(crate) fn operands_of(&mut self, combiner: Combiner, target: &Val, value: &Val) -> Result<(Id, Id, Labels)> {
        if !matches!(combiner, Combiner::Add | Combiner::Mul) {
            return self.element_of(target, value);
        }
        let target = self.numbers(target).and_then(|numbers| self.without_null_integers(&numbers))?;
        self.element_of(&target, value)
    }

    /// The array with some elements replaced or updated. Updates of one element all count.
    pub(super) fn put(
        &mut self,
        old: &Val,
        subscripts: &[Subscript<Val>],
        sign: Option<Sign>,
        value: &Val,
        is_shared: bool,
    ) -> Result<Val> {
        if old.as_complex().is_some() {
            return self.put_complex(old, subscripts, sign, value, is_shared);
        } else if value.is_complex() {
            let fault = Fault::new(format!("{} cannot hold {}", self.describe(old), self.describe(value)));
            return Err(fault.help("start with a complex array, as `zeros(shape, c64)`"));
        }
        let target = self.raw(old)?;
        if let [Subscript::At(Val::Array(mask, _))] = subscripts
            && *self.trace.ty(*mask) == self.trace.ty(target).with_dtype(DType::Bool)
            && !is_shared
            && (matches!(value, Val::Text(_)) || self.array(value).is_ok_and(|value| self.trace.rank(value) == 0))
        {
            let value = sign.map_or(Ok(value.clone()), |sign| self.binary(sign, old, value))?;
            let (target, value, labels) = self.element_of(old, &value)?;
            return Ok(Val::Array(self.trace.select(*mask, value, target)?, labels));
        }
        let picks = self.picks(target, subscripts)?;
        let may_meet = is_shared || self.may_meet(&picks);
        let (combiner, value) = match sign {
            None => (Combiner::Replace, value.clone()),
            Some("+") if may_meet => (Combiner::Add, value.clone()),
            // The negative of an unsigned value is none of its own type, so it is taken in that of the target.
            Some("-") if may_meet => {
                let own = self.operands_of(Combiner::Add, old, value)?.1;
                (Combiner::Add, self.unary("-", &own.into())?)
            }
            Some("*") if may_meet => (Combiner::Mul, value.clone()),
            Some(sign) if is_shared => fail!("the updates of a map are `=`, `+=`, `-=` and `*=`, not `{sign}=`"),
            Some(sign) => {
                let part = Val::Array(self.take(target, &picks)?, old.labels());
                (Combiner::Replace, self.binary(sign, &part, value)?)
            }
        };
        let (target, value, labels) = self.operands_of(combiner, old, &value)?;
        let indices = self.coordinates(target, &picks)?;
        Ok(Val::Array(self.scatter(combiner, target, value, &indices)?, labels))
    }

    /// Whether an element may be picked twice.
    pub(super) fn may_meet(&self, picks: &[Pick]) -> bool {
        picks.iter().any(|pick| matches!(pick, Pick::Each(indices) if self.trace.rank(*indices) > 0))
    }

    /// Indices into the leading axes of `x` of the elements that are picked.
    fn coordinates(&mut self, x: Id, picks: &[Pick]) -> Result<Vec<Id>> {
        let is_single = |pick: &&Pick| matches!(pick, Pick::One(_) | Pick::Each(_));
        let (singles, shape) = (picks.iter().take_while(is_single).count(), self.trace.shape(x));
        if singles > 0 && picks[singles..].iter().all(|pick| matches!(pick, Pick::All)) {
            return Ok(self.gathered(picks, true)?.into_iter().map(|(_, index)| index).collect());
        }
        (0..shape.len()).map(|axis| self.trace.iota(&shape, axis).and_then(|grid| self.take(grid, picks))).collect()
    }

    pub(crate) fn scatter(&mut self, combiner: Combiner, target: Id, value: Id, indices: &[Id]) -> Result<Id> {
        let indices = self.trace.broadcast_together(indices)?;
        let part = self.trace.gather(target, &indices)?;
        let Ok(value) = self.trace.broadcast(value, &self.trace.shape(part)) else {
            fail!("{} does not fit the place, which is {}", self.trace.ty(value), self.trace.ty(part));
        };
        self.trace.one(Op::Scatter(combiner), &[&[target, value], &indices[..]].concat())
    }

    /// Updates one element, and gives what it was.
    pub(super) fn atomic(&mut self, name: &str, arguments: &[Argument]) -> Result<Val> {
        let op: AtomicOp = name.trim_start_matches("atomic_").parse()?;
        let count = 2 + usize::from(op == AtomicOp::CompareSwap);
        if arguments.len() != count || arguments.iter().any(|argument| argument.name.is_some()) {
            fail!("`{name}` takes an element, {}a value", if count == 3 { "what it must be, and " } else { "and " });
        }
        let place = &arguments[0].value;
        let variable = self.mutable(place).map_err(|fault| fault.at(place.span))?;
        let (steps, mut former) = (self.steps_to(place)?, Val::None);
        let values =
            arguments[1..].iter().rev().map(|argument| self.eval(&argument.value)).collect::<Result<Vec<_>>>()?;
        let is_scalar = variable.access() == (Access::Shared { is_scalar: true });
        let new = self.change(&variable.get(), &steps, &mut |evaluator, old, subscripts| {
            let (target, first) = (evaluator.array(old)?, [Subscript::At(Val::int(0))]);
            let picks = evaluator.picks(target, if is_scalar { &first } else { subscripts })?;
            let mut operands = vec![target];
            for value in &values {
                operands.push(evaluator.element_of(old, value)?.1);
            }
            operands.extend(evaluator.gathered(&picks, true)?.into_iter().map(|(_, index)| index));
            let results = evaluator.trace.push(Op::Atomic(op), &operands)?;
            former = results[1].into();
            Ok(results[0].into())
        })?;
        variable.set(new);
        Ok(former)
    }
}
