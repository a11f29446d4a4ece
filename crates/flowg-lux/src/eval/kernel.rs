//! A function that is a WGSL or SPIR-V kernel, as a custom operation.

use std::sync::Arc;

use flowg_ir::{CustomKernel, CustomOp, Metadata, Op};

use super::Evaluator;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, fail};
use crate::syntax::tree::{Expr, Function};
use crate::value::Val;

impl Evaluator {
    fn kernel_code(&mut self, source: &Expr) -> Result<CustomKernel> {
        let text = self.eval(source).and_then(|source| self.string(&source))?;
        if text.contains("@compute") {
            return Ok(CustomKernel::Wgsl(text.to_string()));
        }
        let path = self.placed(source.span, |evaluator| evaluator.beside(&text));
        let bytes = self.importing(|_| Ok(flowg_io::Source::map(&path)?))?.bytes().to_vec();
        match (String::from_utf8(bytes.clone()), bytes.as_chunks()) {
            (_, (words @ [[3, 2, 0x23, 7], ..], [])) => {
                Ok(CustomKernel::SpirV(words.iter().map(|x| u32::from_le_bytes(*x)).collect()))
            }
            (Ok(text), _) => Ok(CustomKernel::Wgsl(text.trim_start_matches('\u{feff}').into())),
            _ => fail!("{} holds neither WGSL nor SPIR-V", path.display()),
        }
    }

    pub(super) fn kernel(&mut self, function: &Function, source: &Expr, threads: Option<&Expr>) -> Result<Val> {
        let (code, mut attributes) =
            (self.kernel_code(source).map_err(|fault| fault.at(source.span))?, Metadata::new());
        if let Some(threads) = threads {
            let counts = self.eval(threads).and_then(|counts| self.shape(&counts))?;
            if counts.len() > 3 {
                return Err(Fault::new("threads have up to three axes").at(threads.span));
            }
            ["threads", "threads_y", "threads_z"]
                .iter()
                .zip(counts)
                .for_each(|(key, count)| attributes.set(*key, count.to_string()));
        }
        let (mut operands, mut parameters) = (Vec::new(), Vec::new());
        for parameter in &function.parameters {
            let variable = self.scope.own(&parameter.name).expect("parameters are in scope");
            let value = self.on_device(&variable.get())?;
            operands.extend(value.arrays());
            variable.set(value.map_arrays(|id| Ok(*parameters.push_mut(self.trace.given_like(id))))?);
        }
        let wanted = function.result.as_ref().expect("the parser asks for a kernel's results");
        let shaped = self.instance(wanted, &mut |_, name| fail!("no parameter gives `{name}` a size"))?;
        let [takes, gives] = [&operands, &shaped.arrays()]
            .map(|ids| ids.iter().map(|&id| self.trace.ty(id).clone()).collect::<Vec<_>>());
        let mut custom = CustomOp::new(&*function.name, takes, gives).with_attributes(attributes).with_kernel(code);
        self.source.check_kernel(&custom).map_err(|cause| Fault::new(cause).at(source.span))?;
        if !function.body.is_empty() {
            let (globals, checks) = (self.globals.clone(), self.recorder.effects.checks.len());
            let (region, value, after) =
                self.in_body(&globals, |e| e.block(&function.body).and_then(|x| e.returned(function, x)))?;
            let is_pure = globals.iter().zip(&after).all(|(variable, after)| variable.get().arrays() == after.arrays());
            if !is_pure && checks == self.recorder.effects.checks.len() {
                fail!("the body of the kernel `{}` may use only its parameters", function.name);
            }
            custom = custom.with_body(self.trace.function("kernel", &region, &parameters, &value.arrays())?)?;
        }
        let mut results = self.trace.push(Op::Custom(Arc::new(custom)), &operands)?.into_iter();
        shaped.map_arrays(|_| Ok(results.next().expect("it has the declared results")))
    }
}
