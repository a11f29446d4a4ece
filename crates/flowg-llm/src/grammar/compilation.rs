//! A grammar on its way to a [`Constraint`], which several requests may wait for, and later ones find done.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::{COMPILERS, Constraint};

/// A grammar that passes the limits and still takes longer than this to compile is refused.
const PATIENCE: Duration = Duration::from_millis(900);
/// How long one may wait for a thread, while all are busy with grammars that have been refused.
const QUEUE_PATIENCE: Duration = Duration::from_secs(30);

type Outcome = Result<Constraint, String>;

enum Stage {
    Queued(Instant),
    Running(Instant),
    Done(Box<Outcome>),
}

pub(super) struct Compilation {
    stage: Mutex<Stage>,
    changed: Condvar,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Compilation {
    pub(super) fn start(compile: impl FnOnce() -> Outcome + Send + 'static) -> Arc<Self> {
        let compilation = Arc::new(Self { stage: Stage::Queued(Instant::now()).into(), changed: Condvar::new() });
        let own = compilation.clone();
        COMPILERS.spawn(move || {
            own.reach(Stage::Running(Instant::now()));
            own.reach(Stage::Done(compile().into()));
        });
        compilation
    }

    fn reach(&self, stage: Stage) {
        *lock(&self.stage) = stage;
        self.changed.notify_all();
    }

    pub(super) fn wait(&self) -> Outcome {
        let mut stage = lock(&self.stage);
        loop {
            let (left, cause) = match &*stage {
                Stage::Queued(since) => {
                    (QUEUE_PATIENCE.checked_sub(since.elapsed()), "other grammars keep all threads busy")
                }
                Stage::Running(since) => {
                    (PATIENCE.checked_sub(since.elapsed()), "it takes a second or more to compile")
                }
                Stage::Done(outcome) => return (**outcome).clone(),
            };
            stage = self.changed.wait_timeout(stage, left.ok_or(cause)?).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}
