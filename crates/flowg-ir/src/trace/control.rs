//! Branches, loops, maps and sizes that the device settles.

use super::fault::{Fault, Result, refuse};
use super::{Carried, Expr, Id, Region, Tracer};
use crate::{DType, Dim, Type};

pub(crate) fn ids(values: &[Expr<'_>]) -> Vec<Id> {
    values.iter().map(|value| value.id).collect()
}

impl Tracer {
    /// What a loop carries, as one of its iterations sees it.
    pub fn parameter(&self, ty: Type) -> Expr<'_> {
        self.expr(self.trace.borrow_mut().parameter("", ty))
    }

    fn exprs(&self, ids: Vec<Id>) -> Vec<Expr<'_>> {
        ids.into_iter().map(|id| self.expr(id)).collect()
    }

    /// A fault in a body that may never run is no fault of the program, so it only leaves the graph undetermined.
    fn region<T>(&self, write: impl FnOnce() -> Result<T>) -> Result<(Region, T)> {
        self.check()?;
        let assumed = self.assumed.borrow().clone();
        self.trace.borrow_mut().open();
        let outcome = write();
        let region = self.trace.borrow_mut().close();
        self.check().and(outcome).map(|results| (region, results)).map_err(|fault| {
            self.assumed.replace(assumed);
            Fault::Undetermined(fault.to_string())
        })
    }

    /// What `branch(true)` gives if the rank-0 condition holds, and else what `branch(false)` does.
    pub fn branch<'t>(
        &'t self,
        condition: Expr<'t>,
        branch: impl Fn(bool) -> Result<Vec<Expr<'t>>>,
    ) -> Result<Vec<Expr<'t>>> {
        let sides = [self.region(|| branch(true))?, self.region(|| branch(false))?];
        let [one, other] = sides.each_ref().map(|(_, values)| values.iter().map(|x| x.ty()).collect::<Vec<_>>());
        if one != other {
            refuse!(Undetermined, "one branch gives {one:?} and the other {other:?}");
        } else if one.is_empty() {
            // An `If` needs a result, and its branches may assert.
            let sides = sides.map(|(region, _)| (region, vec![condition.id]));
            return self.trace.borrow_mut().branch(condition.id, sides).map(|_| vec![]);
        }
        let results =
            self.trace.borrow_mut().branch(condition.id, sides.map(|(region, values)| (region, ids(&values))));
        Ok(self.exprs(results?))
    }

    /// The last values that a loop carries.
    ///
    /// `iterate` makes a [parameter](Self::parameter) for each of them, and gives those and the next condition and
    /// values. `first` then gives, for those parameters, the first condition and values, and the iterations to expect.
    pub fn repeat<'t>(
        &'t self,
        iterate: impl FnOnce() -> Result<[Vec<Expr<'t>>; 2]>,
        first: impl FnOnce(&[Expr<'t>]) -> (Vec<Expr<'t>>, Dim),
    ) -> Result<Vec<Expr<'t>>> {
        let (region, [parameters, next]) = self.region(|| {
            let [parameters, next] = iterate()?;
            if let Some((old, new)) = parameters.iter().zip(next.iter().skip(1)).find(|(old, new)| old.ty() != new.ty())
            {
                refuse!(Undetermined, "an iteration makes {} of {}", new.ty(), old.ty());
            }
            Ok([parameters, next])
        })?;
        let (first, iterations) = first(&parameters);
        self.check()?;
        if [&first, &next].iter().any(|values| values.len() != 1 + parameters.len()) {
            refuse!(
                Malformed,
                "a loop must have a condition and {} values, at its start and in its body",
                parameters.len()
            );
        }
        let carried = |index: usize| Carried {
            parameter: parameters[index].id,
            first: first[index + 1].id,
            next: next[index + 1].id,
        };
        let carried: Vec<_> = (0..parameters.len()).map(carried).collect();
        let results = self.trace.borrow_mut().repeat(region, [first[0].id, next[0].id], &carried, iterations);
        Ok(self.exprs(results?))
    }

    /// What `element` gives for each place in a shape, stacked in that shape. It gets an i32 index for each axis.
    pub fn map<'t, const AXES: usize, const RESULTS: usize>(
        &'t self,
        shape: [Dim; AXES],
        element: impl FnOnce([Expr<'t>; AXES]) -> [Expr<'t>; RESULTS],
    ) -> [Expr<'t>; RESULTS] {
        let stacked = || {
            let indices = shape.each_ref().map(|_| self.parameter(Type::scalar(DType::I32)));
            let (region, elements) = self.region(|| Ok(element(indices)))?;
            let indices: Vec<_> = ids(&indices).into_iter().zip(shape).collect();
            self.trace.borrow_mut().map(region, &indices, &[], &ids(&elements))
        };
        let results = self.kept(stacked());
        std::array::from_fn(|index| results.as_ref().map_or_else(|| self.placeholder(), |ids| self.expr(ids[index])))
    }

    /// The value of a rank-0 count of at most `bound`, as a length. In a body it must be known now.
    pub fn measure(&self, count: Expr<'_>, bound: &Dim) -> Result<Dim> {
        match count.size() {
            // The names of inputs' dimensions start with a letter.
            Err(Fault::Undetermined(_)) if self.is_top() => self.trace.borrow_mut().measure("_count", count.id, bound),
            known => known,
        }
    }

    /// Whether no body is being traced.
    pub fn is_top(&self) -> bool {
        self.trace.borrow().is_top()
    }

    /// The most that a length can be, whatever is measured.
    pub fn most(&self, dim: &Dim) -> Dim {
        self.trace.borrow().most(dim)
    }

    pub(super) fn is_measured(&self, dim: &Dim) -> bool {
        self.trace.borrow().is_measured(dim)
    }
}
