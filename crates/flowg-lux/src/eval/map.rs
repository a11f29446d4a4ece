//! `map`: a body that runs for each element, as one kernel.

use flowg_ir::trace::{Carried, Id};
use flowg_ir::{BinaryOp, Combiner, CompareOp, DType, Dim, Type};

use super::Evaluator;
use super::loops::MAP_ITERATIONS;
use crate::array_ops::ArrayOps;
use crate::effects::NO_FAILURE;
use crate::fault::{Fault, Result, fail};
use crate::syntax::tree::{Expr, Pattern, Statement};
use crate::syntax::walk::assigned;
use crate::value::{Access, Val, Variable};

impl Evaluator {
    pub(super) fn map(&mut self, sources: &[(Pattern, Expr)], body: &[Statement]) -> Result<Val> {
        if self.maps > 0 {
            return Err(Fault::new("a map cannot hold another").help("give it two axes: `map i in 0..m, j in 0..n`"));
        }
        let mut axes = Vec::new();
        for (_, expr) in sources {
            let source = self.eval(expr)?;
            let source = if source.items().is_some() { self.on_device(&source)? } else { source };
            let ([start, _], len) = self.extent(&source).map_err(|fault| fault.at(expr.span))?;
            let fault =
                || Fault::new("the size of a map cannot come from an array").help("`bounded(n, 1000)` is a size");
            axes.push((source, start, len.ok_or_else(|| fault().at(expr.span))?));
        }
        let is_shared = |variable: &Variable| variable.access() != Access::Fixed;
        let shared: Vec<_> = assigned(body).iter().filter_map(|name| self.scope.find(name)).filter(is_shared).collect();
        let mut firsts = Vec::new();
        for variable in &shared {
            firsts.push(self.on_device(&variable.get())?);
        }
        let (outer_failure, access) =
            (self.recorder.failure.id(), shared.iter().map(Variable::access).collect::<Vec<_>>());
        let variables = [shared.clone(), vec![self.recorder.failure.clone()]].concat();
        self.maps += 1;
        let traced = self.in_body(&variables, |evaluator| {
            evaluator.within(evaluator.scope.inner(), |e| e.element(sources, &axes, body, &shared, &firsts))
        });
        (self.maps, self.fuel) = (0, None);
        shared.iter().zip(access).for_each(|(variable, access)| variable.0.borrow_mut().access = access);
        let (region, Element { indices, parameters, value }, _) = traced?;

        let mut targets = Vec::new();
        let all_firsts: Vec<_> = firsts.iter().flat_map(Val::arrays).chain([outer_failure]).collect();
        for (&[parameter, next], &first) in parameters.iter().zip(&all_firsts) {
            let first = self.trace.reshape(first, &self.trace.shape(parameter))?;
            if parameter == next {
                self.trace.equate(parameter, first)
            } else {
                targets.push(Carried { parameter, first, next })
            }
        }
        let results = self.unordered_map(region, &indices, &targets, &value.arrays())?;
        for (&Carried { parameter, next: last, .. }, &result) in targets.iter().zip(&results) {
            if self.interval(parameter).is_settled(self.interval(last)) {
                self.assume(result, self.interval(parameter).hull(self.interval(last)));
            }
        }
        for (element, &result) in value.arrays().into_iter().zip(&results[targets.len()..]) {
            self.assume(result, self.interval(element));
        }
        let mut results = results.into_iter();
        let mut changed = parameters.iter().map(|[parameter, last]| parameter != last);
        let mut updated = |first: Id| match changed.next() {
            Some(true) => self.trace.reshape(results.next().expect("a target has a result"), &self.trace.shape(first)),
            _ => Ok(first),
        };
        for (variable, first) in variables.iter().zip(firsts.into_iter().chain([outer_failure.into()])) {
            let last = first.map_arrays(&mut updated)?;
            if last.arrays() != first.arrays() {
                variable.set(last);
            }
        }
        value.map_arrays(|_| Ok(results.next().expect("an element has a result")))
    }

    fn element(
        &mut self,
        sources: &[(Pattern, Expr)],
        axes: &[(Val, Val, Dim)],
        body: &[Statement],
        shared: &[Variable],
        firsts: &[Val],
    ) -> Result<Element> {
        let (none, mut indices, mut given) = (self.trace.literal(NO_FAILURE, DType::I32)?, Vec::new(), Vec::new());
        self.recorder.failure.set(none);
        self.fuel =
            Some(Variable::new("fuel", self.trace.literal(MAP_ITERATIONS, DType::I32)?.into(), Access::Mutable(1)));
        for (variable, first) in shared.iter().zip(firsts) {
            let is_scalar = matches!(first, Val::Array(id, _) if self.trace.rank(*id) == 0);
            let parameter = |id: Id| {
                let ty = if is_scalar { Type::new(self.trace.dtype(id), [1]) } else { self.trace.ty(id).clone() };
                let parameter = *given.push_mut(self.trace.given(ty));
                self.assume(parameter, self.interval(id).counting());
                Ok(parameter)
            };
            variable.set(first.map_arrays(parameter)?);
            variable.0.borrow_mut().access = Access::Shared { is_scalar };
        }
        for ((pattern, _), (source, start, len)) in sources.iter().zip(axes) {
            let index = self.trace.given(Type::scalar(DType::I32));
            indices.push((index, len.clone()));
            let mut count = self.trace.known_below(index, len.clone());
            let start = self.size(start)?;
            if start.as_const() != Some(0) {
                count = self.trace.with(BinaryOp::Add, count, &start)?;
                count = if start.lower_bound() >= Some(0) { self.trace.known_below(count, start + len) } else { count };
            }
            self.item(source, count).and_then(|item| self.bind(pattern, item, Access::Fixed))?;
        }
        let value = self.block(body)?;
        let value = self.on_device(&value)?;
        value.map_leaves(&mut |leaf| match leaf {
            Val::Poison => Err(Fault::echo()),
            Val::None | Val::Array(..) => Ok(Val::None),
            _ => fail!("a map gives numbers and arrays, not {}", self.describe(leaf)),
        })?;
        let lasts = shared.iter().flat_map(|variable| variable.get().arrays());
        let mut parameters: Vec<_> = given.into_iter().zip(lasts).map(Into::into).collect();

        // An element that fails no check leaves the shared word alone.
        let (word, own) = (self.trace.given(Type::new(DType::I32, [1])), self.recorder.failure.id());
        let is_sound = self.trace.compare(CompareOp::Eq, own, NO_FAILURE)?;
        let place = self.trace.cast(is_sound, DType::I32)?;
        parameters.push([word, if own == none { word } else { self.scatter(Combiner::Min, word, own, &[place])? }]);
        Ok(Element { indices, parameters, value })
    }
}

struct Element {
    /// Each with the length of its axis.
    indices: Vec<(Id, Dim)>,
    /// The first and the last version of each array that it may update.
    parameters: Vec<[Id; 2]>,
    value: Val,
}
