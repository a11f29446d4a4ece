//! `state`, which outlives a run, and `control`, which the host can also read and write.

use flowg_ir::{CompareOp, DType, Op, State, Type};

use super::Evaluator;
use crate::draft::{Id, Store};
use crate::fault::{Fault, Result, fail};
use crate::syntax::tree::{Pattern, Storage};
use crate::value::{Access, Val, Variable};

pub(crate) struct Stored {
    variable: Variable,
    slots: Vec<Id>,
    /// What the slots were read as, where that need not be written back.
    unchanged: Vec<Id>,
    is_control: bool,
}

impl Evaluator {
    /// A slot whose name no other has.
    fn slot(&mut self, name: &str, ty: Type) -> Id {
        let is_taken =
            self.stored.iter().flat_map(|stored| &stored.slots).any(|&id| self.d.home(id).is_some_and(|x| x.0 == name));
        self.d.slot(&if is_taken { format!("{name}#{}", self.stored.len()) } else { name.into() }, ty)
    }

    /// A variable that starts as zeros, and that any call may change.
    pub(super) fn zero_state(&mut self, name: &str, like: &Val) -> Result<Variable> {
        let mut names = like.named_arrays(name).into_iter();
        let slot = |id| Ok(self.slot(&names.next().expect("each array has a name").0, self.d.ty(id).clone()));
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
            let yes = self.d.literal(true, DType::Bool)?;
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
        let (region, value, after) = self.trace(&globals, |e| first(e).and_then(|value| e.on_device(&value)))?;
        let is_measured = |id: &Id| self.d.shape(*id).iter().any(|dim| self.d.is_measured(dim));
        if value.arrays().is_empty() || value.arrays().iter().any(is_measured) {
            return Err(self.expected("arrays whose sizes do not depend on data", &value));
        }
        let variable = self.zero_state(name, &value)?;
        let is_zero = |id: Id| self.d.uniform(id).is_some_and(|number| number.as_f64().to_bits() == 0);
        let pairs = |old: &Val, new: &Val| old.arrays().into_iter().zip(new.arrays()).collect::<Vec<_>>();
        let mut changes: Vec<_> =
            pairs(&variable.get(), &value).into_iter().filter(|&(_, first)| !is_zero(first)).collect();
        changes
            .extend(globals.iter().zip(&after).flat_map(|(old, new)| pairs(&old.get(), new)).filter(|(a, b)| a != b));
        if !changes.is_empty() {
            let (started, (kept, firsts)): (_, (Vec<_>, _)) = (self.has_started()?, changes.into_iter().unzip());
            let results = self.d.branch(started, [(Default::default(), kept.clone()), (region, firsts)])?;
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
        Ok(variable)
    }

    /// Its slot holds a word that tells whether it was ever set, then its bits.
    pub(super) fn control(&mut self, name: &str, first: &Val) -> Result<Variable> {
        let first = self.array(first)?;
        let dtype = self.d.dtype(first);
        if self.d.rank(first) > 0 || ![DType::F32, DType::I32, DType::Bool].contains(&dtype) {
            return Err(self.expected("one f32, i32 or bool", &first.into()));
        } else if self.recorder.effects.controls.iter().any(|(known, _)| known == name) {
            return Err(Fault::new(format!("there is already a control `{name}`")));
        }
        self.recorder.effects.controls.push((name.into(), dtype));
        let (slot, d) = (self.slot(&format!("{}{name}", State::CONTROL), Type::new(DType::I32, [2])), &mut self.d);
        let [is_set, bits] = [0, 1].map(|at| d.literal(at, DType::I32).and_then(|at| d.gather(slot, &[at])));
        let stored = if dtype == DType::F32 { d.one(Op::Bitcast(dtype), &[bits?])? } else { d.cast(bits?, dtype)? };
        let value = d.compare(CompareOp::Ne, is_set?, 0).and_then(|is_set| d.select(is_set, stored, first))?;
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

    /// A new value of a variable that is stored, with the types that its slots have.
    pub(super) fn fit_to_state(&mut self, variable: &Variable, new: Val) -> Result<Val> {
        if !self.stored.iter().any(|stored| stored.variable.is(variable)) {
            return Ok(new);
        }
        self.next_value(&variable.get(), &new, &variable.name()).map_err(|_| {
            let (old, new) = (self.describe(&variable.get()), self.describe(&new));
            Fault::new(format!("`{}` outlives a run, so it stays {old} and cannot become {new}", variable.name()))
        })
    }

    /// What has to be written when the run ends.
    pub(crate) fn stores(&mut self) -> Result<Vec<Store>> {
        let mut stores = Vec::new();
        for Stored { variable, slots, unchanged, is_control } in &self.stored {
            for ((&slot, mut value), &first) in slots.iter().zip(variable.get().arrays()).zip(unchanged) {
                if value != first && *is_control {
                    let d = &mut self.d;
                    let bits =
                        if d.dtype(value).is_float() { d.one(Op::Bitcast(DType::I32), &[value])? } else { value };
                    let words = [d.literal(1, DType::I32)?, d.cast(bits, DType::I32)?].map(|word| d.flat(word));
                    value = words
                        .into_iter()
                        .collect::<Result<Vec<_>>>()
                        .and_then(|words| d.one(Op::Concat { axis: 0 }, &words))?;
                }
                stores.extend((value != first).then_some((slot, value)));
            }
        }
        Ok(stores)
    }
}
