//! `flowg run --ui`.

use anyhow::Result;
use flowg_runtime::Model;

use crate::job::Job;
use crate::options::short_name;
use crate::tensors::Inputs;
use crate::terminal::note;

pub(super) fn open(job: &Job, inputs: &Inputs, port: u16, model: &Model) -> Result<()> {
    let (call, name) = (model.reading(|| inputs.call(model, false))?, short_name(&job.execution.model));
    job.execute(call.workload(), |session| {
        inputs.controls.set(&call, session)?;
        let how = (&*name.to_string_lossy(), port, inputs.controls.runs);
        Ok(flowg_serve::open_window(&call, session, how, &mut |line| note(line))?)
    })
}
