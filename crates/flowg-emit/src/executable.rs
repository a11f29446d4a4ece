//! A plan with its SPIR-V and its weights, fresh from the compiler or read from a folder.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use flowg_compile::{Contents, Plan, Program, Target};
use flowg_ir::{Metadata, Module};

use crate::{Error, folder, spirv};

/// All that a Vulkan host runs. Clones share their contents.
#[derive(Clone)]
pub struct Executable {
    pub(crate) target: Target,
    pub(crate) metadata: Metadata,
    pub(crate) code: Arc<Code>,
}

pub(crate) enum Code {
    Compiled(Program),
    Stored { plan: Plan, kernels: Vec<Vec<u32>>, images: BTreeMap<usize, Contents> },
}

impl Executable {
    /// Compiles every function of `module`.
    pub fn compile(module: &Module, target: &Target) -> Result<Self, Error> {
        let program = flowg_compile::compile(module, target)?;
        Ok(Self {
            target: program.needs(target),
            metadata: module.metadata().clone(),
            code: Code::Compiled(program).into(),
        })
    }

    /// Reads a folder that the `spirv` emitter wrote, checking every file against its checksum.
    pub fn load(folder: &Path) -> Result<Self, Error> {
        Ok(folder::read(folder)?)
    }

    /// The buffers, kernels and entries.
    pub fn plan(&self) -> &Plan {
        match &*self.code {
            Code::Compiled(program) => program.plan(),
            Code::Stored { plan, .. } => plan,
        }
    }

    /// What the kernels were built for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The metadata of the module that it came from.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The same, to change.
    #[doc(hidden)]
    pub fn metadata_mut(&mut self) -> &mut Metadata {
        &mut self.metadata
    }

    /// The code of a kernel.
    ///
    /// # Panics
    /// If the plan has no such kernel.
    pub fn spirv(&self, kernel: usize) -> Vec<u32> {
        match &*self.code {
            Code::Compiled(program) => spirv::words(&program.kernels()[kernel]),
            Code::Stored { kernels, .. } => kernels[kernel].clone(),
        }
    }

    /// The image of a Heap buffer.
    pub fn contents(&self, buffer: usize) -> Option<&Contents> {
        match &*self.code {
            Code::Compiled(program) => program.contents(buffer),
            Code::Stored { images, .. } => images.get(&buffer),
        }
    }
}
