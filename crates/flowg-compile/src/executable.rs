//! A plan with its kernels' code and its weights: all that a device runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use flowg_ir::{Bytes, Metadata};

use crate::{Contents, Plan, Target};

/// What an emitter hands the executor. Clones share their contents.
#[derive(Clone)]
pub struct Executable {
    target: Target,
    metadata: Metadata,
    plan: Arc<Plan>,
    contents: Arc<BTreeMap<usize, Contents>>,
    code: Arc<dyn Fn(usize) -> Bytes + Send + Sync>,
}

impl Executable {
    /// `contents` has the image of each Heap buffer. `code` gives a kernel's code when a device first needs it.
    pub fn new(
        plan: Plan,
        target: Target,
        contents: BTreeMap<usize, Contents>,
        code: impl Fn(usize) -> Bytes + Send + Sync + 'static,
    ) -> Self {
        Self {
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
