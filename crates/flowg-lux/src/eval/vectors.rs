//! Joule's vectors. One is an array for as long as the compiler knows its length. Where a branch or a loop of the run
//! changes that, it becomes *open*: an array of a fixed capacity, with a count. `std/_joule.lux` takes both forms.

use std::collections::BTreeSet;

use flowg_ir::Dim;
use flowg_ir::trace::Region;

use super::Evaluator;
use crate::fault::Result;
use crate::syntax::Language;
use crate::syntax::tree::{BROKEN, Expr, Name, Statement};
use crate::syntax::walk::{assigned, changed_by};
use crate::value::{Access, Val};

/// The most iterations that are written out to keep the length of a vector known.
const MAX_PEELED: usize = 256;

#[derive(PartialEq, Eq)]
enum Length {
    /// Of a vector that has had no element, and so has no type yet.
    Empty,
    Known(Dim),
    Open,
}

fn is_empty(value: &Val) -> bool {
    value.field("%empty").is_some()
}

fn has_open(value: &Val) -> bool {
    value.field("%room").is_some() || value.as_record().is_some_and(|record| record.members.iter().any(has_open))
}

impl Evaluator {
    fn length(&self, value: &Val) -> Option<Length> {
        match value {
            Val::Array(id, _) => self.trace.ty(*id).shape().first().cloned().map(Length::Known),
            _ if is_empty(value) => Some(Length::Empty),
            _ => value.field("%room").map(|_| Length::Open),
        }
    }

    /// Whether these are vectors that must be open to be one variable.
    pub(super) fn differ_in_length(&self, a: &Val, b: &Val) -> bool {
        self.source.language == Language::Joule
            && match (self.length(a), self.length(b)) {
                (Some(a), Some(b)) => a != b,
                // The other is a record of arrays.
                _ => (is_empty(a) || is_empty(b)) && a.as_record().and(b.as_record()).is_some(),
            }
    }

    fn opened(&mut self, vector: &Val) -> Result<Val> {
        let prelude = self.modules.get(std::path::Path::new("_joule.lux")).into_iter().flatten().next();
        let function = prelude.and_then(|scope| scope.own("_opened")).expect("Joule's prelude has it");
        self.apply(&function.get(), [vector.clone()])
    }

    /// A vector in the open form. An empty one takes its type from `other`.
    pub(super) fn opened_like(&mut self, vector: &Val, other: &Val) -> Result<Val> {
        if !is_empty(vector) {
            return self.opened(vector);
        }
        let like = self.blank(other)?;
        self.opened(&like).and_then(|open| self.blank(&open))
    }

    /// The same at the end of a branch.
    pub(super) fn opened_in(&mut self, region: &mut Region, vector: &Val, other: &Val) -> Result<Val> {
        self.trace.reopen(std::mem::take(region));
        let open = self.opened_like(vector, other);
        *region = self.trace.close();
        open
    }

    /// A `while` whose iterations are written out until only the run can tell what they do to a vector's length.
    pub(super) fn peeled_loop(&mut self, condition: &Expr, body: &[Statement]) -> Result<Val> {
        let names: BTreeSet<Name> = assigned(body).into_iter().chain(changed_by(condition)).collect();
        let (broken, faults) =
            (self.scope.declare(BROKEN, Val::Bool(false), Access::Mutable(self.maps)), self.faults.len());
        let nothing = |_: &mut Self| Ok(Val::None);
        let rest = |e: &mut Self| {
            let mut repeat = |e: &mut Self| e.while_loop(condition, body).map(|()| Val::None);
            e.choose(&broken.get(), &names, &mut { nothing }, &mut repeat)
        };
        for _ in 0..MAX_PEELED {
            match self.eval(condition)? {
                Val::Bool(true) => _ = self.block(body)?,
                holds => {
                    return self.choose(&holds, &names, &mut |e| e.block(body).and_then(|_| rest(e)), &mut { nothing });
                }
            }
            let is_open = self.changing(&names).iter().any(|variable| has_open(&variable.get()));
            if is_open || !matches!(broken.get(), Val::Bool(false)) || self.faults.len() > faults {
                break;
            }
        }
        rest(self)
    }
}
