//! Threads that work through a list of phases together.
//!
//! Every task ever posted has a number, and one counter says how many are done. A phase opens when that reaches its
//! first number, so nobody waits for a thread that holds no task: one that the system has put aside only loses its share.
#![allow(unsafe_code)]

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::Error;
use crate::memory::{Disjoint, Memory, Scratch, Writer};
use crate::simd::Level;

/// How often a waiting thread looks before it starts to offer its core to others.
const SPINS: u32 = 400;
/// How long it then stays awake: longer than the host takes between two tokens.
const AWAKE: Duration = Duration::from_millis(2);

/// What every task may use.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) level: Level,
    pub(crate) memory: &'a Memory,
}

/// Tasks that may run in any order, or at once. No result may depend on how the work is cut into tasks.
pub(crate) trait Phase: Disjoint + Send + Sync {
    fn tasks(&self) -> usize;

    /// The bytes of scratch memory that a task needs beyond [`FIXED_SCRATCH`].
    fn scratch(&self) -> usize {
        0
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, scratch: Scratch<'_>);
}

/// Room for tiles, and for the registers of expressions, whose size the compiler bounds. Little of it is ever touched.
pub(crate) const FIXED_SCRATCH: usize = 8 << 20;

pub(crate) type Phases = Arc<[Box<dyn Phase>]>;

#[derive(Clone)]
struct Job {
    phases: Phases,
    range: Range<usize>,
    memory: Arc<Memory>,
    /// The number of its first task.
    first: u64,
}

/// Alone in a pair of cache lines, which processors fetch together.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicU64);

struct Shared {
    level: Level,
    job: Mutex<Option<Job>>,
    posted: Counter,
    done: Counter,
    /// For each thread, a number below which all of its share is taken.
    taken: Vec<Counter>,
    sleepers: Counter,
    bed: Mutex<()>,
    alarm: Condvar,
    failed: AtomicBool,
    closed: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    fn wait(&self, counter: &Counter, least: u64) {
        let reached = || counter.0.load(SeqCst) >= least;
        for _ in 0..SPINS {
            if reached() {
                return;
            }
            std::hint::spin_loop();
        }
        let start = Instant::now();
        while start.elapsed() < AWAKE {
            if reached() {
                return;
            }
            std::thread::yield_now();
        }
        let bed = lock(&self.bed);
        self.sleepers.0.fetch_add(1, SeqCst);
        drop(self.alarm.wait_while(bed, |()| !reached()));
        self.sleepers.0.fetch_sub(1, SeqCst);
    }

    fn wake(&self) {
        if self.sleepers.0.load(SeqCst) > 0 {
            drop(lock(&self.bed));
            self.alarm.notify_all();
        }
    }

    fn perform(&self, phase: &dyn Phase, task: usize, memory: &Memory, me: usize) {
        let run = || {
            // SAFETY: only this thread has the number `me`. A phase opens when all earlier tasks are done, each of its
            // tasks is taken once, and the host waits in `Pool::run`.
            let (mut writer, scratch) = unsafe { memory.lend(me) };
            phase.run(task, Context { level: self.level, memory }, &mut writer, scratch)
        };
        // A task that ended in a panic still counts as done, or all others would wait for ever.
        if self.failed.load(Relaxed) || catch_unwind(AssertUnwindSafe(run)).is_err() {
            self.failed.store(true, Relaxed);
        }
    }

    /// Takes this thread's share of each phase, and then what the others have not yet begun of theirs.
    fn work(&self, job: &Job, me: usize) -> u64 {
        let (threads, mut end) = (self.taken.len(), job.first);
        for phase in &job.phases[job.range.clone()] {
            let (start, tasks) = (end, phase.tasks() as u64);
            end += tasks;
            if tasks <= 1 && me > 0 {
                continue;
            }
            self.wait(&self.done, start);
            for owner in (me..threads).chain(0..me) {
                if self.done.0.load(Acquire) >= end {
                    break;
                }
                let [low, high] = [owner, owner + 1].map(|i| start + (tasks * i as u64).div_ceil(threads as u64));
                let next = |taken: u64| Some(taken.max(low) + 1).filter(|&next| next <= high);
                let mut count = 0;
                while let Some(Ok(taken)) =
                    (low < high).then(|| self.taken[owner].0.fetch_update(Relaxed, Relaxed, next))
                {
                    self.perform(&**phase, (taken.max(low) - start) as usize, &job.memory, me);
                    count += 1;
                }
                if count > 0 && self.done.0.fetch_add(count, SeqCst) + count == end {
                    self.wake();
                    break;
                }
            }
        }
        end
    }

    fn serve(&self, me: usize) {
        let mut seen = 0;
        loop {
            self.wait(&self.posted, seen + 1);
            seen = self.posted.0.load(SeqCst);
            if self.closed.load(SeqCst) {
                return;
            }
            let job = lock(&self.job).clone();
            job.inspect(|job| _ = self.work(job, me));
        }
    }
}

/// Threads, and the memory that they work on. The thread that calls [`Pool::run`] is one of them.
pub(crate) struct Pool {
    memory: Arc<Memory>,
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// It has a thread for each scratch buffer.
    pub(crate) fn new(level: Level, memory: Memory) -> Result<Self, Error> {
        let threads = memory.scratch.len();
        let shared = Shared {
            level,
            job: Mutex::default(),
            posted: Counter::default(),
            done: Counter::default(),
            taken: (0..threads).map(|_| Counter::default()).collect(),
            sleepers: Counter::default(),
            bed: Mutex::default(),
            alarm: Condvar::new(),
            failed: false.into(),
            closed: false.into(),
        };
        let mut pool = Self { memory: Arc::new(memory), shared: Arc::new(shared), workers: Vec::new() };
        for me in 1..threads {
            let shared = pool.shared.clone();
            let worker = std::thread::Builder::new().name(format!("flowg-cpu-{me}")).spawn(move || shared.serve(me));
            let refuse = |cause| Error::Setting(format!("thread {} of {threads} cannot be started: {cause}", me + 1));
            pool.workers.push(worker.map_err(refuse)?);
        }
        Ok(pool)
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }

    /// For replacing buffers.
    pub(crate) fn memory_mut(&mut self) -> &mut Memory {
        // A worker may not yet have dropped the last job, but it touches none of its memory.
        Arc::make_mut(&mut self.memory)
    }

    /// The bytes of a buffer, for the host to write.
    pub(crate) fn buffer_mut(&mut self, buffer: usize) -> &mut [u8] {
        // SAFETY: tasks run only within `run`, and the host reads only through `memory`. Both borrow the pool.
        let (writer, _) = unsafe { self.memory.lend(0) };
        writer.into_buffer(buffer)
    }

    /// Runs some of `phases`, one after another.
    pub(crate) fn run(&mut self, phases: &Phases, range: Range<usize>) -> Result<(), Error> {
        let (shared, memory) = (&*self.shared, &self.memory);
        if self.workers.is_empty() || phases[range.clone()].iter().all(|phase| phase.tasks() <= 1) {
            for phase in &phases[range] {
                (0..phase.tasks()).for_each(|task| shared.perform(&**phase, task, memory, 0));
            }
        } else {
            let job = Job { phases: phases.clone(), range, memory: memory.clone(), first: shared.done.0.load(SeqCst) };
            *lock(&shared.job) = Some(job.clone());
            shared.posted.0.fetch_add(1, SeqCst);
            shared.wake();
            shared.wait(&shared.done, shared.work(&job, 0));
            *lock(&shared.job) = None;
        }
        if shared.failed.swap(false, Relaxed) { Err(Error::Kernel) } else { Ok(()) }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.shared.posted.0.fetch_add(1, SeqCst);
        self.shared.wake();
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Buffer;

    /// Counts its tasks, each of which must find all those of earlier phases counted, and none of later ones.
    struct Counting(Range<u64>, Arc<AtomicU64>);

    // SAFETY: it touches no buffer.
    unsafe impl Disjoint for Counting {}

    impl Phase for Counting {
        fn tasks(&self) -> usize {
            self.0.clone().count()
        }

        fn run(&self, _: usize, _: Context<'_>, _: &mut Writer<'_>, _: Scratch<'_>) {
            assert!(self.0.contains(&self.1.fetch_add(1, SeqCst)));
        }
    }

    #[test]
    fn more_threads_than_cores_keep_phases_in_order_and_outlive_a_panic() {
        let (threads, count, mut end) = (23, Arc::new(AtomicU64::new(0)), 0);
        let scratch = (0..threads).map(|_| Buffer::zeroed("scratch", 0, false).unwrap()).collect();
        let phase = |i: u64| -> Box<dyn Phase> {
            let start = end;
            end += i * i % 61;
            Box::new(Counting(start..end, count.clone()))
        };
        let phases: Phases = (0..300).map(phase).collect();
        let mut pool = Pool::new(Level::PORTABLE, Memory { buffers: vec![], scratch }).unwrap();
        for round in 0..50 {
            count.store(if round == 7 { end } else { 0 }, SeqCst);
            assert_eq!(pool.run(&phases, 0..phases.len()).is_err(), round == 7);
            assert!(round == 7 || count.load(SeqCst) == end);
        }
    }
}
