//! The format `statistics`: what a driver's compiler says of each kernel.

use flowg_compile::Target;
use flowg_emit::{Emitter, Error, Output, spirv};
use flowg_ir::Module;
use serde_json::{Map, Value, json};

/// Writes a line of JSON for each kernel, as this Vulkan device compiles it.
#[derive(Clone, Debug)]
pub struct Statistics(pub String);

impl Emitter for Statistics {
    fn name(&self) -> &str {
        "statistics"
    }

    fn compiles(&self) -> bool {
        true
    }

    fn emit(&self, module: &Module, target: &Target, output: Output<'_>) -> Result<(), Error> {
        let executable = spirv::compile(module, target)?;
        let report =
            || -> crate::Result<_> { Ok(crate::select::select_gpu(&self.0)?.adapter.statistics(&executable)?) };
        let reports = report().map_err(|cause| Error::Unsupported(vec![cause.to_string()]))?;
        let plan = executable.plan();
        output.write(|out| {
            for (number, (kernel, report)) in plan.kernels.iter().zip(reports).enumerate() {
                let step = plan.entries.iter().flat_map(|entry| &entry.steps).find(|step| step.kernel == number);
                let driver: Map<_, _> = report.into_iter().map(|(name, value)| (name, Value::from(value))).collect();
                let step = step.map(|step| &step.name);
                writeln!(
                    out,
                    "{}",
                    json!({"kernel": kernel.name, "step": step, "threads": kernel.threads, "driver": driver})
                )?;
            }
            Ok(())
        })
    }
}
