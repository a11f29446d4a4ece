//! What the page has asked for, and when that makes a run due.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// How many clicks, keys and other writes may wait for their runs.
pub(super) const MAX_WAITING: usize = 1 << 13;

/// New words for one of the window's slots.
pub(super) struct Write {
    pub(super) slot: usize,
    pub(super) bytes: Vec<u8>,
    /// Whether one run, and only one, must see it.
    pub(super) is_event: bool,
}

#[derive(Default)]
pub(super) struct Orders {
    writes: VecDeque<Write>,
    pub(super) is_paused: bool,
    /// The runs that are due whatever else holds.
    pub(super) steps: u32,
    pub(super) is_ending: bool,
}

impl Orders {
    /// Queues a write in place of one that no run needs to see, and tells whether there was room.
    pub(super) fn push(&mut self, write: Write) -> bool {
        let last = self.writes.iter().rposition(|earlier| earlier.slot == write.slot);
        if let Some(last) = last.filter(|&last| !self.writes[last].is_event) {
            self.writes.remove(last);
        }
        let has_room = self.writes.len() < MAX_WAITING;
        self.writes.extend(has_room.then_some(write));
        has_room
    }

    pub(super) fn is_waiting(&self, slot: usize) -> bool {
        self.writes.iter().any(|write| write.slot == slot)
    }

    /// The writes for one run: in order, up to the first that would hide an event.
    fn take(&mut self) -> Vec<Write> {
        let mut taken: Vec<Write> = Vec::new();
        while let Some(next) = self.writes.pop_front_if(|next| !taken.iter().any(|x| x.is_event && x.slot == next.slot))
        {
            taken.push(next);
        }
        taken
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    orders: Mutex<Orders>,
    changed: Condvar,
}

impl Inbox {
    pub(super) fn orders(&self) -> MutexGuard<'_, Orders> {
        self.orders.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Orders) -> T) -> T {
        let result = change(&mut self.orders());
        self.changed.notify_one();
        result
    }

    /// Waits until `due`, or without that for input, and gives the next run's writes. It gives none at the end.
    pub(super) fn next_run(&self, due: Option<Instant>) -> Option<Vec<Write>> {
        let mut orders = self.orders();
        while !orders.is_ending {
            let wait = due.filter(|_| !orders.is_paused).map(|due| due.saturating_duration_since(Instant::now()));
            let has_input = due.is_none() && !orders.is_paused && !orders.writes.is_empty();
            if orders.steps > 0 || has_input || wait.is_some_and(|wait| wait.is_zero()) {
                orders.steps = orders.steps.saturating_sub(1);
                return Some(orders.take());
            }
            orders = match wait {
                Some(wait) => self.changed.wait_timeout(orders, wait).unwrap_or_else(PoisonError::into_inner).0,
                None => self.changed.wait(orders).unwrap_or_else(PoisonError::into_inner),
            };
        }
        None
    }
}
