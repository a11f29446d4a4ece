//! Branches, loops and sizes that the device settles.
//!
//! The entries of a body lie in one run of ids, before the entry that owns it.

use std::collections::BTreeSet;
use std::ops::Range;

use flowg_ir::{DType, Dim, Op, Type};

use super::Result;
use super::{Draft, Expr, Id, Source};
use crate::error::{Fault, refuse};

pub(super) struct Region {
    pub(super) entries: Range<Id>,
    /// What stands for the carried values in it.
    pub(super) parameters: Vec<Id>,
    pub(super) outputs: Vec<Id>,
}

/// An `If` of two regions, or a `While` of one.
pub(super) struct Control {
    pub(super) regions: Vec<Region>,
    /// The condition and the first carried values, then the captures.
    pub(super) operands: Vec<Id>,
    pub(super) turns: Dim,
}

fn ids(values: &[Expr<'_>]) -> Vec<Id> {
    values.iter().map(|value| value.id).collect()
}

impl Draft {
    /// A draft in which what only the inputs' values settle is left to the device.
    pub(crate) fn dynamic() -> Self {
        Self { is_dynamic: true, ..Self::default() }
    }

    /// Whether it may hold branches, loops and measures.
    pub(crate) fn is_dynamic(&self) -> bool {
        self.is_dynamic
    }

    /// What a loop carries, as one of its turns sees it.
    pub(crate) fn parameter(&self, ty: Type) -> Expr<'_> {
        self.add(Source::Parameter, ty, None, None)
    }

    /// A fault in a body that may never run is no fault of the model, so it only rules out the general graph.
    fn region<'g>(&'g self, write: impl FnOnce() -> Result<Vec<Expr<'g>>>) -> Result<(Region, Vec<Expr<'g>>)> {
        self.check()?;
        let (start, assumed) = (self.entries.borrow().len(), self.assumed.borrow().clone());
        self.scopes.borrow_mut().push(vec![]);
        let outputs = write();
        let keys = self.scopes.borrow_mut().pop().expect("pushed above");
        keys.iter().for_each(|key| _ = self.shared.borrow_mut().remove(key));
        match self.check().and(outputs) {
            Ok(outputs) => {
                let entries = start..self.entries.borrow().len();
                Ok((Region { entries, parameters: vec![], outputs: ids(&outputs) }, outputs))
            }
            Err(Fault::Malformed(cause) | Fault::Unsupported(cause) | Fault::Undetermined(cause)) => {
                self.assumed.replace(assumed);
                Err(Fault::Undetermined(cause))
            }
        }
    }

    fn control<'g>(&'g self, regions: Vec<Region>, given: &[Expr<'g>], turns: Dim, like: &[Expr<'g>]) -> Vec<Expr<'g>> {
        let (start, mut seen) = (regions[0].entries.start, BTreeSet::new());
        let mut stack: Vec<_> = regions.iter().flat_map(|region| region.outputs.clone()).collect();
        while let Some(id) = stack.pop() {
            let entry = self.entry(id);
            if !entry.is_written_at_each_use() && seen.insert(id) && id >= start {
                stack.extend(entry.operands());
            }
        }
        let operands = ids(given).into_iter().chain(seen.range(..start).copied()).collect();
        let control = Source::Control(Control { regions, operands, turns });
        let control = self.add(control, Type::scalar(DType::Bool), None, None).id;
        like.iter().enumerate().map(|(index, x)| self.add(Source::Result(control, index), x.ty(), None, None)).collect()
    }

    /// What `branch(true)` gives if the rank-0 condition holds, and else what `branch(false)` does.
    pub(crate) fn branch<'g>(
        &'g self,
        condition: Expr<'g>,
        branch: impl Fn(bool) -> Result<Vec<Expr<'g>>>,
    ) -> Result<Vec<Expr<'g>>> {
        let ((then, results), (otherwise, others)) = (self.region(|| branch(true))?, self.region(|| branch(false))?);
        let [one, other] = [&results, &others].map(|values| values.iter().map(|x| x.ty()).collect::<Vec<_>>());
        if one != other {
            refuse!(Undetermined, "one branch gives {one:?} and the other {other:?}");
        }
        Ok(self.control(vec![then, otherwise], &[condition], 0.into(), &results))
    }

    /// The last values that a loop carries.
    ///
    /// `turn` makes a [parameter](Self::parameter) for each of them, and gives those and the next condition and values.
    /// `first` then gives, for those parameters, the first condition and values, and the turns to expect.
    pub(crate) fn repeat<'g>(
        &'g self,
        turn: impl FnOnce() -> Result<[Vec<Expr<'g>>; 2]>,
        first: impl FnOnce(&[Expr<'g>]) -> (Vec<Expr<'g>>, Dim),
    ) -> Result<Vec<Expr<'g>>> {
        let mut parameters = Vec::new();
        let (region, _) = self.region(|| {
            let [carried, next] = turn()?;
            if let Some((old, new)) = carried.iter().zip(&next[1..]).find(|(old, new)| old.ty() != new.ty()) {
                refuse!(Undetermined, "a turn makes {} of {}", new.ty(), old.ty());
            }
            parameters = carried;
            Ok(next)
        })?;
        let region = Region { parameters: ids(&parameters), ..region };
        let (first, turns) = first(&parameters);
        Ok(self.control(vec![region], &first, turns, &parameters))
    }

    /// The value of a rank-0 count of at most `bound`, as a length.
    pub(crate) fn measure(&self, count: Expr<'_>, bound: &Dim) -> Result<Dim> {
        match count.size() {
            Err(Fault::Undetermined(_)) if self.is_dynamic && self.scopes.borrow().is_empty() => {}
            known => return known,
        }
        let most = self.most(bound);
        let mut measured = self.measured.borrow_mut();
        if !measured.iter().any(|(_, known, _)| *known == count.id) {
            // The names of inputs' dimensions start with a letter.
            let symbol = format!("_count{}", measured.len());
            let op = Op::Measure { symbol: symbol.as_str().into(), bound: bound.clone() };
            self.add(Source::Node(op, vec![count.id]), Type::scalar(DType::I32), None, None);
            measured.push((symbol, count.id, most));
        }
        Ok(Dim::symbol(&measured.iter().find(|(_, known, _)| *known == count.id).expect("added above").0))
    }

    /// The least and the most that a length can be, whatever is measured.
    pub(super) fn range(&self, dim: &Dim) -> [Dim; 2] {
        let measured = self.measured.borrow();
        dim.range(&|name| measured.iter().find(|(symbol, ..)| symbol == name).map(|(.., most)| most.clone()))
    }

    /// The most that a length can be, whatever is measured.
    pub(crate) fn most(&self, dim: &Dim) -> Dim {
        let [_, most] = self.range(dim);
        most
    }

    pub(super) fn is_measured(&self, dim: &Dim) -> bool {
        self.measured.borrow().iter().any(|(symbol, ..)| dim.symbols().contains(&**symbol))
    }
}
