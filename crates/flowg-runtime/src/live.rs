//! A run of a Lux program, during which the host prints what its loops have published.

use std::io::Write;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use flowg_ir::Tensor;
use flowg_lux::{Host, Progress};

use crate::{Probe, Result, Session};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// What the main thread has on Linux. Preparing a run recurses as deep as its expressions nest.
const STACK_BYTES: usize = 8 << 20;

/// A probe of each slot, which is cleared of the last run's lines. There are none on a device that cannot show them.
fn probes(session: &mut dyn Session, slots: &[(String, usize)]) -> Result<Vec<Probe>> {
    if slots.iter().any(|(slot, _)| session.probe(slot).is_err()) {
        return Ok(vec![]);
    }
    let cleared = |(slot, words): &(String, usize)| {
        session.write_state(slot, &vec![0; 4 * words])?;
        session.probe(slot)
    };
    slots.iter().map(cleared).collect()
}

/// The outputs of a run, and how much of it has been printed meanwhile.
pub(crate) fn run(
    host: &Host,
    session: &mut dyn Session,
    (function, inputs): (&str, &[Tensor]),
    console: &mut dyn Write,
) -> Result<(Vec<Tensor>, Progress)> {
    let (slots, mut progress) = (host.live_slots(), Progress::default());
    let probes = probes(session, &slots)?;
    if probes.is_empty() {
        return Ok((session.run(function, inputs)?, progress));
    }
    let read = |at: usize| {
        let mut words = vec![0; slots[at].1];
        probes[at](&mut words);
        words
    };
    let (running, ended) = channel::<()>();
    let results = std::thread::scope(|scope| {
        let job = move || (session.run(function, inputs), drop(running)).0;
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, job);
        let (thread, mut printed) = (thread.map_err(flowg_lux::Error::from)?, Ok(()));
        while printed.is_ok() && ended.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            printed = host.poll(&mut progress, &read, console);
        }
        let results = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        printed?;
        results
    })?;
    Ok((results, progress))
}
