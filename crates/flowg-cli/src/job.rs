//! What all forms of `flowg run` share: loading a workload, and accounting for its runs.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flowg_io::PendingFile;
use flowg_runtime::{Session, Workload};

use crate::energy::{self, parse_joules};
use crate::options::Execution;
use crate::outputs::protect;
use crate::profile;
use crate::terminal::{is_closed_pipe, note};

#[derive(clap::Args)]
pub(crate) struct Job {
    #[command(flatten)]
    pub(crate) execution: Execution,
    /// Refuse a run, or stop a generation, that would take more energy than this
    #[arg(long, value_name = "J", value_parser = parse_joules)]
    pub(crate) max_joules: Option<f64>,
    /// Write the devices, submits and dispatches, and the energy of each, as JSON
    #[arg(long, value_name = "FILE.json")]
    receipt: Option<PathBuf>,
}

impl Job {
    /// Starts an output file, so that a bad path is refused before any work.
    pub(crate) fn create(&self, path: &Path) -> Result<PendingFile> {
        protect(&self.execution.model, path)?;
        Ok(PendingFile::create(path)?)
    }

    /// Loads the workload and lets `work` run it, then gives the profile and the receipt if they were asked for.
    pub(crate) fn execute(&self, workload: &Workload, work: impl FnOnce(&mut dyn Session) -> Result<()>) -> Result<()> {
        let receipt = self.receipt.as_deref().map(|path| self.create(path)).transpose()?;
        let (_, mut session) = self.execution.load(workload, self.max_joules)?;
        if self.execution.profile {
            session.start_profile()?;
        }
        let outcome = work(&mut *session).and_then(|()| Ok(session.drain().map(drop)?));
        if outcome.is_err() && session.receipt().submits == 0 {
            return outcome;
        } else if session.energy().picojoules > 0 && !outcome.as_ref().is_err_and(is_closed_pipe) {
            note(format!("took {}", energy::described(session.energy())));
        }
        if self.execution.profile {
            profile::show(&session.end_profile()?, &session.receipt().device, self.execution.placing.threads);
        }
        if let Some(mut file) = receipt {
            file.append(|out| energy::write_receipt(&session.receipt(), out))?;
            file.commit()?;
        }
        if outcome.is_ok() && self.max_joules.is_some_and(|budget| session.energy().joules() > budget) {
            note("the last run took more than was foreseen, and passed the budget");
        }
        outcome
    }
}
