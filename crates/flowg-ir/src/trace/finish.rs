//! From a tracer to a module: what no output needs is dropped, and what only constants affect is folded.

use super::fault::{Result, refuse};
use super::{ASSUMPTIONS_KEY, Expr, Ports, Tracer};
use crate::passes::{FoldConstants, PassManager, remove_unused_constants};
use crate::{Builder, Dim, Module, Value};

/// The most elements that memory is planned for where the data decides a size.
const MOST_MEASURED: i64 = 1 << 28;

impl Tracer {
    /// A module whose function `main` takes every input and gives `outputs`. Its metadata lists what was assumed.
    pub fn finish(&self, outputs: &[(String, Expr<'_>)]) -> Result<Module> {
        self.finish_with(outputs, true)
    }

    /// The same with a choice. Unfolded, each constant keeps its name and all its uses, as training needs.
    pub fn finish_with(&self, outputs: &[(String, Expr<'_>)], folds: bool) -> Result<Module> {
        self.check()?;
        let outputs: Vec<_> = outputs.iter().map(|(name, output)| (name.clone(), output.id)).collect();
        let inputs = self.facts.borrow().inputs.clone();
        let mut module =
            self.trace.borrow().finish("main", &Ports { inputs: &inputs, outputs: &outputs, stores: &[] })?;
        self.bound_measured_sizes(&module)?;
        if folds {
            PassManager::new().with(FoldConstants::new()).run(&mut module)?;
        }
        remove_unused_constants(&mut module);
        let assumed: Vec<_> = self.assumed.borrow().iter().map(Dim::to_string).collect();
        if !assumed.is_empty() {
            module.metadata_mut().set(ASSUMPTIONS_KEY, assumed);
        }
        Ok(module)
    }

    /// Assumes that no tensor of a measured size is too large to plan for.
    fn bound_measured_sizes(&self, module: &Module) -> Result<()> {
        let mut sizes = Vec::new();
        module.functions()[0].walk(&mut |function, node| {
            let types = node.results().iter().map(|&result| function.ty(result));
            let measured = types.filter(|ty| ty.shape().iter().any(|dim| self.is_measured(dim)));
            sizes.extend(measured.map(|ty| (node.origin(), ty.elements())));
        });
        for (origin, elements) in sizes {
            let room = Dim::from(MOST_MEASURED) - self.most(&elements);
            if room.substitute(|_| Some(1.into())).as_const() < Some(0) || !self.assume(&room) {
                refuse!(Undetermined, "the data may make {origin:?} too large to plan for");
            }
        }
        Ok(())
    }

    /// Adds what was traced to another function, in which each of `arguments` stands for a parameter.
    pub(crate) fn splice<'t>(
        &'t self,
        b: &mut Builder<'_>,
        arguments: impl IntoIterator<Item = (Expr<'t>, Value)>,
        results: &[Expr<'t>],
    ) -> Result<Vec<Value>> {
        self.check()?;
        let arguments = arguments.into_iter().map(|(parameter, value)| (parameter.id, value)).collect();
        self.trace.borrow().splice(b, arguments, &results.iter().map(|result| result.id).collect::<Vec<_>>())
    }
}
