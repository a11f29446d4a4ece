//! A plan with its kernels' code and its weights: all that a device runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use flowg_ir::{Bytes, Metadata};
use serde::{Deserialize, Serialize};

use crate::{Contents, Plan, Target};

/// What an executable's kernels are written in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    /// One SPIR-V module for each kernel.
    #[default]
    Spirv,
    /// One PTX module for each kernel.
    Ptx,
    /// One WGSL source for each kernel.
    Wgsl,
    /// One WebAssembly module, which is the code of every kernel and exports each by name.
    Wasm,
}

/// What an emitter hands the executor. Clones share their contents.
#[derive(Clone)]
pub struct Executable {
    language: Language,
    target: Target,
    metadata: Metadata,
    plan: Arc<Plan>,
    contents: Arc<BTreeMap<usize, Contents>>,
    code: Arc<dyn Fn(usize) -> Bytes + Send + Sync>,
}

impl Executable {
    /// `contents` has the image of each Heap buffer. `code` gives a kernel's code when a device first needs it.
    pub fn new(
        language: Language,
        plan: Plan,
        target: Target,
        contents: BTreeMap<usize, Contents>,
        code: impl Fn(usize) -> Bytes + Send + Sync + 'static,
    ) -> Self {
        Self {
            language,
            target,
            metadata: Metadata::default(),
            plan: plan.into(),
            contents: contents.into(),
            code: Arc::new(code),
        }
    }

    /// The same, with the metadata of the module that it came from.
    #[must_use]
    pub fn with_metadata(self, metadata: Metadata) -> Self {
        Self { metadata, ..self }
    }

    /// The buffers, kernels and entries.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// What the kernels are written in.
    pub fn language(&self) -> Language {
        self.language
    }

    /// What the kernels need of a device.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The metadata of the module that it came from.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The same, to change.
    pub fn metadata_mut(&mut self) -> &mut Metadata {
        &mut self.metadata
    }

    /// The code of a kernel.
    ///
    /// # Panics
    /// If the plan has no such kernel.
    pub fn code(&self, kernel: usize) -> Bytes {
        (self.code)(kernel)
    }

    /// The image of a Heap buffer.
    pub fn contents(&self, buffer: usize) -> Option<&Contents> {
        self.contents.get(&buffer)
    }
}
