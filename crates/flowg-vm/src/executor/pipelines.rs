//! A plan's pipelines, built on demand and in parallel.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use flowg_compile::Executable;

use crate::error::Result;
use crate::hal::{Driver, Pipeline};

pub(crate) struct Pipelines(Vec<OnceLock<Pipeline>>);

impl Pipelines {
    pub(crate) fn new(executable: &Executable) -> Self {
        Self(vec![OnceLock::new(); executable.plan().kernels.len()])
    }

    /// The pipeline of a kernel that has been prepared.
    pub(crate) fn get(&self, kernel: usize) -> &Pipeline {
        self.0[kernel].get().expect("kernels are prepared before they are recorded")
    }

    /// Builds the pipelines that `kernels` still lack.
    pub(crate) fn prepare(
        &self,
        driver: &Arc<dyn Driver>,
        executable: &Executable,
        kernels: impl Iterator<Item = usize>,
    ) -> Result<()> {
        let mut missing: Vec<_> = kernels.filter(|&kernel| self.0[kernel].get().is_none()).collect();
        missing.sort_unstable();
        missing.dedup();
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(&kernel) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                let pipeline = driver.clone().pipeline(&executable.plan().kernels[kernel], &executable.code(kernel))?;
                self.0[kernel].get_or_init(|| pipeline);
            }
            Ok(())
        };
        // Not on rayon's pool, where an upload would wait behind these long jobs.
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..rayon::current_num_threads().min(missing.len())).map(|_| scope.spawn(work)).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}
