//! A program's checks as assertions of the IR, for a run that has no Lux host.

use flowg_ir::{Builder, CompareOp, DType, Module, Value, rewrite_outputs};

use crate::Error;
use crate::effects::Effects;

fn assert_each(b: &mut Builder<'_>, effects: &Effects, failure: Value) -> flowg_ir::Result<()> {
    b.set_origin("");
    for (number, check) in (0..).zip(&effects.checks).filter(|(_, check)| !check.is_request) {
        let number = b.literal(number, DType::I32)?;
        let holds = b.compare(CompareOp::Ne, failure, number)?;
        b.assert(holds, &effects.describe(check))?;
    }
    Ok(())
}

/// A module that Lux has made, with an assertion for each of its checks. Any other module stays as it is.
pub fn with_assertions(mut module: Module) -> Result<Module, Error> {
    let effects = Effects::load(module.metadata())?.unwrap_or_default();
    let (Some(failure), Some(main)) = (effects.failure, module.function("main").cloned()) else { return Ok(module) };
    let mut places = 0..;
    let asserting = rewrite_outputs(&mut module, &main, |b, output| {
        if places.next() == effects.results.checked_add(failure) {
            assert_each(b, &effects, output)?;
        }
        Ok(output)
    })?;
    module.retain_functions(|function| function.name() != main.name());
    module.add_function(asserting)?;
    Ok(module)
}
