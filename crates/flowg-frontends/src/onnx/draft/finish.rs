//! From a draft to a module: what no output needs is dropped, and what only constants affect is folded.

use flowg_ir::{Builder, Constant, DType, Dim, Module, Scalar, Symbol, Tensor, Value};

use super::{Draft, Entry, Expr, Source, static_elements};
use crate::onnx::{ASSUMPTIONS_KEY, Result};

/// Up to this many 64-bit elements are folded even where that stores more, since devices are slow with them.
const FEW_ELEMENTS: usize = 64;

/// Folding never makes a model much larger: a broadcast or an index pattern stays an operation.
fn folds(entry: &Entry) -> bool {
    let few = if entry.ty.dtype().bytes() == 8 { FEW_ELEMENTS } else { 1 };
    let sizes = entry.stored.zip(static_elements(&entry.ty));
    sizes.is_some_and(|(stored, count)| count > 0 && count <= stored.max(few))
}

fn constant(b: &mut Builder<'_>, name: &str, tensor: &Tensor) -> flowg_ir::Result<Value> {
    let dtype = tensor.dtype();
    let value = match tensor.elements() {
        1 if dtype.is_float() => Scalar::Float(tensor.to_f64()[0]),
        1 if dtype != DType::U64 => Scalar::Int(tensor.to_i64()[0]),
        _ => return b.constant(Constant::new(name, tensor.clone())),
    };
    let literal = b.literal(value, dtype)?;
    b.broadcast(literal, tensor.shape().iter().copied())
}

fn sizes(b: &mut Builder<'_>, sizes: &[Dim], entry: &Entry) -> flowg_ir::Result<Value> {
    let mut part = |dim| b.dim_value(dim, entry.ty.dtype()).and_then(|value| b.reshape(value, [1]));
    let parts = sizes.iter().map(&mut part).collect::<flowg_ir::Result<Vec<_>>>()?;
    let whole = if let [only] = parts[..] { only } else { b.concat(&parts, 0)? };
    b.reshape(whole, entry.ty.shape())
}

impl Draft {
    /// A module whose function `main` takes every input and gives `outputs`.
    pub fn finish(&self, symbols: &[Symbol], outputs: &[(String, Expr<'_>)]) -> Result<Module> {
        self.check()?;
        let entries = self.entries.borrow().clone();
        let (mut live, mut folded) = (vec![false; entries.len()], Vec::new());
        outputs.iter().for_each(|(_, output)| live[output.id] = true);
        for (id, entry) in entries.iter().enumerate().rev() {
            match &entry.source {
                _ if !live[id] => {}
                _ if folds(entry) => folded.push(id),
                Source::Node(_, operands) => operands.iter().for_each(|&operand| live[operand] = true),
                _ => {}
            }
        }
        self.evaluate(&folded, false)?;

        let mut module = Module::new();
        for symbol in symbols {
            module.add_symbol(symbol.clone())?;
        }
        let assumed: Vec<_> = self.assumed.borrow().iter().map(Dim::to_string).collect();
        if !assumed.is_empty() {
            module.metadata_mut().set(ASSUMPTIONS_KEY, assumed);
        }
        let mut b = Builder::new(&mut module, "main");
        let mut values = vec![None; entries.len()];
        for (id, entry) in entries.iter().enumerate() {
            b.set_origin(&entry.origin);
            let name = if let Source::Constant(constant) = &entry.source { constant.name() } else { &entry.origin };
            values[id] = match (&entry.source, entry.value.get()) {
                (Source::Input(name), _) => Some(b.input(name, entry.ty.clone())),
                _ if !live[id] => None,
                (_, Some(tensor)) if folds(entry) => Some(constant(&mut b, name, tensor)?),
                (Source::Constant(_), Some(empty)) if empty.elements() == 0 => {
                    let zero = b.literal(0, empty.dtype())?;
                    Some(b.broadcast(zero, entry.ty.shape())?)
                }
                (Source::Constant(constant), _) => Some(b.constant(constant.clone())?),
                (Source::Sizes(list), _) => Some(sizes(&mut b, list, entry)?),
                (Source::Node(op, operands), _) => {
                    b.push(op.clone(), &operands.iter().filter_map(|&id| values[id]).collect::<Vec<_>>())?.pop()
                }
            };
        }
        for (name, output) in outputs {
            b.output(name, values[output.id].expect("an output is live"));
        }
        let function = b.finish()?;
        module.add_function(function)?;
        Ok(module)
    }
}
