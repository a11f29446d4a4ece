//! The stages of a Lux program: waking them, and showing their headers while it runs.

use std::io::{IsTerminal, Write};
use std::num::NonZeroUsize;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Result, ensure};
use flowg_runtime::{Call, Monitor, Performance, Session};

const INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Controls {
    /// Wake a dormant stage of a Lux program, or give one of its controls a value
    #[arg(long, alias = "control", value_name = "NAME[=NUMBER]", value_parser = parse_control)]
    wake: Vec<(String, f64)>,
    /// Show the metrics of a Lux program's regulated stages while it runs
    #[arg(long)]
    watch: bool,
    /// Run it this many times; its state lasts from one run to the next [default: 1, or in a window no limit]
    #[arg(long, value_name = "N")]
    pub(crate) runs: Option<NonZeroUsize>,
}

fn parse_control(text: &str) -> Result<(String, f64), std::num::ParseFloatError> {
    let (name, value) = text.split_once('=').unwrap_or((text, "1"));
    Ok((name.into(), value.parse::<bool>().map(f64::from).or_else(|_| value.parse())?))
}

impl Controls {
    pub(crate) fn set(&self, call: &Call, session: &mut dyn Session) -> Result<()> {
        Ok(self.wake.iter().try_for_each(|(name, value)| call.control(session, name, *value))?)
    }

    pub(crate) fn perform(&self, call: &Call, session: &mut dyn Session) -> Result<Performance> {
        let runs = self.runs.map_or(1, NonZeroUsize::get);
        if runs > 1 {
            call.check_repeatable()?;
        }
        self.set(call, session)?;
        let monitor = self.watch.then(|| call.monitor(session)).transpose()?;
        ensure!(monitor.as_ref().is_none_or(|x| x.stages().next().is_some()), "no stage has a regulator to watch");
        let mut run = || call.perform(session, &mut std::io::stdout());
        let mut all = || (1..runs).try_fold(run()?, |last, _| if last.request.is_some() { Ok(last) } else { run() });
        Ok(if let Some(monitor) = &monitor { watching(monitor, all) } else { all() }?)
    }
}

fn rows(monitor: &Monitor) -> Vec<String> {
    let row = |stage: &str| {
        let h = monitor.poll(stage)?;
        let (status, fill) = (format!("{:?}", h.status).to_lowercase(), 100.0 * h.fill);
        let (runs, norm, max_abs, ticks) = (h.runs, h.norm, h.max_abs, h.ticks);
        Some(format!(
            "{stage:<12} runs {runs:<6} norm {norm:<10.3e} max_abs {max_abs:<10.3e} ticks {ticks:<10} fill {fill:>3.0}% {status}"
        ))
    };
    monitor.stages().filter_map(row).collect()
}

/// Runs `job`, and shows the metrics on the standard error whenever they have changed. A terminal shows only the latest.
fn watching<T>(monitor: &Monitor, job: impl FnOnce() -> T) -> T {
    let (running, ended) = channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let (mut shown, mut goes_on) = (Vec::new(), true);
            while goes_on {
                goes_on = ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout);
                let now = rows(monitor);
                if now != shown {
                    let back = if std::io::stderr().is_terminal() {
                        "\x1b[F\x1b[K".repeat(shown.len())
                    } else {
                        String::new()
                    };
                    let _ = writeln!(std::io::stderr(), "{back}{}", now.join("\n"));
                    shown = now;
                }
            }
        });
        let _running = running;
        job()
    })
}
