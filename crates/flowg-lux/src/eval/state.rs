//! `state`, which outlives a run, and `control`, which the host can also read and write.

use flowg_ir::trace::Id;
use flowg_ir::{BinaryOp, CompareOp, DType, Op, State, Type};

use super::Evaluator;
use super::precision::holds;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, fail};
use crate::labels::Labels;
use crate::syntax::tree::{Pattern, Storage};
use crate::value::{Access, Val, Variable};

/// A slot, by a value that names it, and what it is to hold at the end.
pub(crate) type Store = (Id, Id);

pub(crate) struct Stored {
    variable: Variable,
    slots: Vec<Id>,
    /// What the slots were read as, where that need not be written back.
    unchanged: Vec<Id>,
    is_control: bool,
}

/// A control's slot holds a word that tells whether it was ever set, then its bits.
pub(super) fn control_slot(dtype: DType) -> Type {
    Type::new(DType::I32, [if dtype == DType::F64 { 3 } else { 2 }])
}

impl Evaluator {
    /// A slot whose name no other has.
    fn slot(&mut self, name: &str, ty: Type) -> Id {
        let is_taken = self
            .stored
            .iter()
            .flat_map(|stored| &stored.slots)
            .any(|&id| self.trace.slot_of(id).is_some_and(|x| x.0 == name));
        let name = if is_taken { format!("{name}#{}", self.stored.len()) } else { name.into() };
        self.trace.slot(&name, ty.clone(), ty)
    }

    /// A variable that starts as zeros, and that any call may change.
    pub(super) fn zero_state(&mut self, name: &str, like: &Val) -> Result<Variable> {
        let mut names = like.named_arrays(name).into_iter();
        let slot = |id| Ok(self.slot(&names.next().expect("each array has a name").0, self.trace.ty(id).clone()));
        let variable = Variable::new(name, like.map_arrays(slot)?, Access::Mutable(0));
        let slots = variable.get().arrays();
        self.stored.push(Stored { variable: variable.clone(), unchanged: slots.clone(), slots, is_control: false });
        self.globals.push(variable.clone());
        Ok(variable)
    }

    /// At a prompt, state is a variable that any call may change.
    pub(super) fn lasting(&mut self, value: Val) -> Variable {
        self.globals.push_mut(Variable::new("", value, Access::Mutable(0))).clone()
    }

    fn has_started(&mut self) -> Result<Id> {
        if self.started.is_none() {
            let yes = self.trace.literal(true, DType::Bool)?;
            let variable = self.zero_state("started", &yes.into())?;
            self.started = Some(variable.id());
            variable.set(yes);
        }
        Ok(self.started.expect("set above"))
    }

    pub(super) fn declare_state(
        &mut self,
        storage: Storage,
        pattern: &Pattern,
        first: impl FnOnce(&mut Self) -> Result<Val>,
    ) -> Result<()> {
        let Pattern::Name(name) = pattern else { fail!("state takes one name; it may hold a record") };
        let variable = if self.is_interactive {
            let variable = first(self).map(|value| self.lasting(value))?;
            variable.0.borrow_mut().name = name.clone();
            variable
        } else if storage == Storage::Control {
            first(self).and_then(|value| self.control(name, &value))?
        } else {
            self.state(name, first)?
        };
        self.scope.0.own.borrow_mut().insert(name.clone(), variable);
        Ok(())
    }

    /// The first value is computed in the first run only.
    fn state(&mut self, name: &str, first: impl FnOnce(&mut Self) -> Result<Val>) -> Result<Variable> {
        let globals = self.globals.clone();
        let (region, value, after) = self.in_body(&globals, |e| first(e).and_then(|value| e.on_device(&value)))?;
        let is_measured = |id: &Id| self.trace.shape(*id).iter().any(|dim| self.trace.is_measured(dim));
        if value.arrays().is_empty() || value.arrays().iter().any(is_measured) {
            return Err(self.expected("arrays whose sizes do not depend on data", &value));
        }
        let variable = self.zero_state(name, &value)?;
        let is_zero = |id: Id| self.trace.uniform(id).is_some_and(|number| number.as_f64().to_bits() == 0);
        let pairs = |old: &Val, new: &Val| old.arrays().into_iter().zip(new.arrays()).collect::<Vec<_>>();
        let mut changes: Vec<_> =
            pairs(&variable.get(), &value).into_iter().filter(|&(_, first)| !is_zero(first)).collect();
        changes
            .extend(globals.iter().zip(&after).flat_map(|(old, new)| pairs(&old.get(), new)).filter(|(a, b)| a != b));
        if !changes.is_empty() {
            let (started, (kept, firsts)): (_, (Vec<_>, _)) = (self.has_started()?, changes.into_iter().unzip());
            let results = self.branch(started, [(Default::default(), kept.clone()), (region, firsts)])?;
            // Variables that hold one array, as two literals do, are told apart by their order.
            let mut results = kept.into_iter().zip(results).peekable();
            for (variable, new) in [(&variable, &value)].into_iter().chain(globals.iter().zip(&after)) {
                let mut news = new.arrays().into_iter();
                let next = |old: Id| {
                    let is_changed = news.next() != Some(old);
                    Ok(results.next_if(|&(kept, _)| is_changed && kept == old).map_or(old, |(_, result)| result))
                };
                variable.set(variable.get().map_arrays(next)?);
            }
        }
        for (now, first) in variable.get().arrays().into_iter().zip(value.arrays()) {
            self.assume(now, self.interval(first).counting());
        }
        Ok(variable)
    }

    /// The value of a control's words.
    fn of_words(&mut self, words: &[Id], dtype: DType) -> Result<Id> {
        let trace = &mut self.trace;
        match *words {
            [low, high] => {
                let low = trace.cast(low, DType::U32).and_then(|low| trace.cast(low, DType::I64))?;
                let high = trace.cast(high, DType::I64).and_then(|high| trace.with(BinaryOp::Shl, high, 32))?;
                trace.binary(BinaryOp::Or, low, high).and_then(|bits| trace.one(Op::Bitcast(dtype), &[bits]))
            }
            _ if dtype.is_float() => trace.one(Op::Bitcast(dtype), words),
            _ => trace.cast(words[0], dtype),
        }
    }

    /// What a control's slot holds once it is set to a value.
    fn words_of(&mut self, value: Id) -> Result<Id> {
        let trace = &mut self.trace;
        let mut words = vec![trace.literal(1, DType::I32)?];
        match trace.dtype(value) {
            DType::F64 => {
                let bits = trace.one(Op::Bitcast(DType::I64), &[value])?;
                words.extend([bits, trace.with(BinaryOp::Shr, bits, 32)?]);
            }
            DType::F32 => words.push(trace.one(Op::Bitcast(DType::I32), &[value])?),
            _ => words.push(value),
        }
        let words = words.into_iter().map(|word| trace.cast(word, DType::I32).and_then(|word| trace.flat(word)));
        let words = words.collect::<Result<Vec<_>>>()?;
        trace.one(Op::Concat { axis: 0 }, &words)
    }

    /// Declares a control, and gives its slot and its value at the start of a run.
    pub(crate) fn read_control(&mut self, name: &str, first: &Val) -> Result<(Id, Id)> {
        let first = self.array(first)?;
        let dtype = self.trace.dtype(first);
        if self.trace.rank(first) > 0 || ![DType::F32, DType::F64, DType::I32, DType::Bool].contains(&dtype) {
            return Err(self.expected("one f32, f64, i32 or bool", &first.into()));
        } else if self.recorder.effects.controls.iter().any(|(known, _)| known == name) {
            return Err(Fault::new(format!("there is already a control `{name}`")));
        }
        self.recorder.effects.controls.push((name.into(), dtype));
        let (slot, trace) = (self.slot(&format!("{}{name}", State::CONTROL), control_slot(dtype)), &mut self.trace);
        let count = trace.ty(slot).elements().as_const().unwrap_or_default();
        let words = (0..count).map(|at| trace.literal(at, DType::I32).and_then(|at| trace.gather(slot, &[at])));
        let words = words.collect::<Result<Vec<_>>>()?;
        let (stored, trace) = (self.of_words(&words[1..], dtype)?, &mut self.trace);
        let value = trace.compare(CompareOp::Ne, words[0], 0).and_then(|is_set| trace.select(is_set, stored, first))?;
        self.assume(value, self.interval(first).counting());
        Ok((slot, value))
    }

    pub(super) fn control(&mut self, name: &str, first: &Val) -> Result<Variable> {
        let (slot, value) = self.read_control(name, first)?;
        let variable = Variable::new(name, value.into(), Access::Mutable(0));
        self.stored.push(Stored {
            variable: variable.clone(),
            slots: vec![slot],
            unchanged: vec![value],
            is_control: true,
        });
        self.globals.push(variable.clone());
        Ok(variable)
    }

    /// `new` with each array that is wider than its like in `old` in that one's type.
    fn in_types_of(&mut self, old: &Val, new: &Val) -> Result<Val> {
        match (old, new) {
            (Val::Array(x, Labels::None), Val::Array(y, Labels::None))
                if holds(self.trace.dtype(*y), self.trace.dtype(*x)) =>
            {
                Ok(self.stored_as(new, self.trace.dtype(*x))?.into())
            }
            (Val::Group(x), Val::Group(y)) if x.members.len() == y.members.len() => {
                y.with(x.members.iter().zip(&y.members).map(|(x, y)| self.in_types_of(x, y)).collect::<Result<_>>()?)
            }
            _ => Ok(new.clone()),
        }
    }

    /// A new value of a variable that is stored, with the types that its slots have.
    pub(super) fn fit_to_state(&mut self, variable: &Variable, new: Val) -> Result<Val> {
        if !self.stored.iter().any(|stored| stored.variable.is(variable)) {
            return Ok(new);
        }
        let new = self.in_types_of(&variable.get(), &new)?;
        self.next_value(&variable.get(), &new, &variable.name()).map_err(|_| {
            let (old, new) = (self.describe(&variable.get()), self.describe(&new));
            Fault::new(format!("`{}` outlives a run, so it stays {old} and cannot become {new}", variable.name()))
        })
    }

    /// What has to be written when the run ends.
    pub(crate) fn stores(&mut self) -> Result<Vec<Store>> {
        let mut changed = Vec::new();
        for Stored { variable, slots, unchanged, is_control } in &self.stored {
            let pairs = slots.iter().copied().zip(variable.get().arrays()).zip(unchanged);
            changed.extend(pairs.filter(|((_, value), first)| value != *first).map(|(store, _)| (store, *is_control)));
        }
        let store = |((slot, value), is_control)| Ok((slot, if is_control { self.words_of(value)? } else { value }));
        changed.into_iter().map(store).collect()
    }
}
