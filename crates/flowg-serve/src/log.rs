//! The lines that a server's threads report.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

/// Past so many unread lines, further ones are lost, so that a stalled reader of the log stalls no request.
const MOST_UNREAD: usize = 4096;

#[derive(Clone)]
pub(crate) struct Log(SyncSender<String>);

impl Log {
    pub(crate) fn new() -> (Self, Receiver<String>) {
        let (sender, lines) = sync_channel(MOST_UNREAD);
        (Self(sender), lines)
    }

    /// Whatever `line` quotes, it stays one line and steers no terminal.
    pub(crate) fn write(&self, line: String) {
        _ = self
            .0
            .try_send(line.replace(|c: char| c.is_control() || ['\u{2028}', '\u{2029}'].contains(&c), "\u{fffd}"));
    }
}
