//! Assertions, for a format that has no way to fail.

use flowg_ir::passes::Exposed;
use flowg_ir::{Builder, CompareOp, DType, FunctionGraph, Module, Result, Scalar, Value};

/// What stands for every element of a failed run's output, as in JAX's gather: NaN, or the integer farthest from zero.
fn poison(dtype: DType) -> Scalar {
    match dtype {
        _ if dtype.is_float() => f64::NAN.into(),
        _ if dtype.is_signed() => (*dtype.range().start() as i64).into(),
        _ => (*dtype.range().end() as i64).into(),
    }
}

/// An [`Exposed`] function without its last output, and with the others poisoned where an assertion has failed.
pub(super) fn poisoning(module: &mut Module, graph: &FunctionGraph) -> Result<FunctionGraph> {
    let mut b = Builder::new(module, graph.name());
    let inputs: Vec<Value> = graph.inputs().iter().map(|(name, x)| b.input(name, graph.ty(*x).clone())).collect();
    let mut outputs = b.inline(graph, &inputs)?;
    let (failed, none) = (outputs.pop().expect("the function asserts"), b.literal(Exposed::NONE_FAILED, DType::I32)?);
    let holds = b.compare(CompareOp::Eq, failed, none)?;
    for (output, (name, _)) in outputs.into_iter().zip(graph.outputs()) {
        let dtype = b.ty(output).dtype();
        let poisoned = b.literal(poison(dtype), dtype).and_then(|poison| b.select(holds, output, poison))?;
        b.output(name, poisoned);
    }
    b.finish()
}
