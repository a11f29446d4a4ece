//! The window of a Lux program; docs/window.md is its manual.
//!
//! The caller's thread runs the program, and only ever replaces the latest frame. Another thread spells and sends a
//! frame when a page asks for one, so no page can hold the device up.

mod inbox;
mod routes;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use flowg_ir::Tensor;
use flowg_runtime::{Call, Frame, Monitor, Receipt, Session, Windowed};
use tokio::sync::watch;

use crate::service::StopOnDrop;
use crate::{Error, Stopper, connections};
use inbox::Inbox;

const USUAL_RATE: f64 = 60.0;
/// How often the joules are worked out.
const RECEIPT_INTERVAL: Duration = Duration::from_millis(500);
/// A page that opens is told what the slots of up to so many words hold.
const REMEMBERED_WORDS: usize = 1 << 14;
const MAX_CONNECTIONS: usize = 128;

/// The latest run that gave a frame.
#[derive(Clone, Default)]
struct Latest {
    run: u64,
    outputs: Arc<[Tensor]>,
}

#[derive(Default)]
struct Status {
    runs: u64,
    /// The time of the latest run.
    seconds: f64,
    /// Why it gave no frame.
    notice: Option<String>,
    /// A receipt, and the runs that it is for.
    receipt: (Receipt, u64),
    /// What each slot holds or is about to, if it is small.
    values: Vec<Vec<u8>>,
}

/// What the two threads share.
struct Board {
    name: String,
    window: flowg_runtime::Window,
    token: blake3::Hash,
    monitor: Option<Monitor>,
    inbox: Inbox,
    latest: watch::Sender<Latest>,
    status: Mutex<Status>,
    stopper: Stopper,
}

impl Board {
    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One run with the page's writes, after which their events are over.
    fn run_once(
        &self,
        program: &mut Windowed<'_>,
        session: &mut dyn Session,
        writes: Vec<inbox::Write>,
    ) -> Result<Option<Frame>, Error> {
        let slots = &self.window.slots;
        writes.iter().try_for_each(|write| session.write_state(&slots[write.slot].name, &write.bytes))?;
        let frame = program.run(session, &mut io::stdout())?;
        for mut write in writes.into_iter().filter(|write| write.is_event) {
            write.bytes[..4 * slots[write.slot].events].fill(0);
            session.write_state(&slots[write.slot].name, &write.bytes)?;
        }
        // A regulator may have woken a stage.
        for slot in self.window.stages.iter().filter_map(|stage| stage.slot) {
            let bytes = session.read_state(&slots[slot].name)?;
            let orders = self.inbox.orders();
            if !orders.is_waiting(slot) {
                self.status().values[slot] = bytes;
            }
        }
        Ok(frame)
    }

    fn run_all(
        &self,
        program: &mut Windowed<'_>,
        session: &mut dyn Session,
        most_runs: u64,
        report: &mut dyn FnMut(&str),
    ) -> Result<(), Error> {
        let rate = self.window.rate.unwrap_or(USUAL_RATE);
        let period = Duration::try_from_secs_f64(rate.recip()).ok();
        let (mut due, mut priced) = (Some(Instant::now()), None::<Instant>);
        for run in 1..=most_runs {
            let Some(writes) = self.inbox.next_run(due) else { break };
            let started = Instant::now();
            let Some(frame) = self.run_once(program, session, writes)? else { break };
            let seconds = started.elapsed().as_secs_f64();
            let notice = match frame {
                Frame::Shown(outputs) => {
                    self.latest.send_replace(Latest { run, outputs: outputs.into() });
                    None
                }
                Frame::Halted(notice) => Some(notice),
            };
            // Counted from when this run was due, so that waking late does not lower the rate.
            let next = |period| (due.unwrap_or(started).min(started) + period).max(started);
            due = period.filter(|_| notice.is_none()).map(next);
            if priced.is_none_or(|priced| priced.elapsed() > RECEIPT_INTERVAL) {
                let receipt = session.receipt();
                (self.status().receipt, priced) = ((receipt, run), Some(Instant::now()));
            }
            notice.iter().for_each(|notice| report(notice));
            let mut status = self.status();
            (status.runs, status.seconds, status.notice) = (run, seconds, notice);
        }
        Ok(())
    }
}

/// Runs a Lux program again and again, and serves its window on a port of loopback; with 0, on any free one.
///
/// `report` is told the page's address, and each check that fails. It returns after so many `runs`, after a video's
/// last frame, or when the page ends the program.
#[doc(hidden)]
pub fn open_window(
    call: &Call,
    session: &mut dyn Session,
    (name, port, runs): (&str, u16, Option<NonZeroUsize>),
    report: &mut dyn FnMut(&str),
) -> Result<(), Error> {
    let mut program = call.windowed()?;
    let window = program.window().clone();
    let values = window.slots.iter().map(|slot| match slot.words {
        ..=REMEMBERED_WORDS => session.read_state(&slot.name),
        _ => Ok(vec![]),
    });
    let status = Mutex::new(Status { values: values.collect::<Result<_, _>>()?, ..Status::default() });
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).map_err(|cause| io::Error::other(cause.to_string()))?;
    let token = format!("{:032x}", u128::from_le_bytes(secret));
    let board = Arc::new(Board {
        name: name.into(),
        window,
        token: blake3::hash(token.as_bytes()),
        // Not every device shows its metrics.
        monitor: call.monitor(session).ok(),
        inbox: Inbox::default(),
        latest: watch::Sender::default(),
        status,
        stopper: Stopper(watch::Sender::new(false)),
    });

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    report(&format!("the window is at http://{}/{token}/", listener.local_addr()?));
    let serve = async {
        connections::accept(listener, routes::router(board.clone()), &board.stopper, MAX_CONNECTIONS)
            .await
            .close()
            .await;
    };
    std::thread::scope(|scope| {
        let _stop = StopOnDrop(board.stopper.clone());
        std::thread::Builder::new().name("window".into()).spawn_scoped(scope, || runtime.block_on(serve))?;
        board.run_all(&mut program, session, runs.map_or(u64::MAX, |runs| runs.get() as u64), report)
    })?;
    if let Some(notice) = board.status().notice.take().filter(|_| runs.is_some()) {
        return Err(flowg_runtime::Error::Input(notice).into());
    }
    Ok(program.finish()?)
}
