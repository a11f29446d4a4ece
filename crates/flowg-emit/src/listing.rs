//! What the compiler makes of a module, as text to read: `schedule`, `plan` and `kernels`.

use flowg_compile::{Target, checked_schedule, compile};
use flowg_ir::Module;

use crate::{Emitter, Error, Output};

pub(crate) enum Listing {
    Schedule,
    Plan,
    Kernels,
}

impl Emitter for Listing {
    fn name(&self) -> &str {
        match self {
            Self::Schedule => "schedule",
            Self::Plan => "plan",
            Self::Kernels => "kernels",
        }
    }

    fn compiles(&self) -> bool {
        true
    }

    fn emit(&self, module: &Module, target: &Target, output: Output<'_>) -> Result<(), Error> {
        let text = match self {
            Self::Schedule => checked_schedule(module, target)?.to_string(),
            Self::Plan => compile(module, target)?.plan().to_string(),
            Self::Kernels => {
                let program = compile(module, target)?;
                let kernels = program.plan().kernels.iter().zip(program.kernels());
                kernels.map(|(info, kernel)| format!("kernel {}{kernel}", info.name)).collect::<Vec<_>>().join("\n")
            }
        };
        output.write(|out| out.write_all(text.as_bytes()))
    }
}
