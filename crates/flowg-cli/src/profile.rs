//! The tables of `--profile`.

use std::collections::BTreeMap;

use flowg_runtime::Timing;

use crate::terminal::note;

#[derive(Clone, Copy, Default)]
struct Totals {
    count: u64,
    nanoseconds: f64,
    bytes: f64,
}

impl Totals {
    fn plus(self, timing: &Timing) -> Self {
        Self {
            count: self.count + timing.count,
            nanoseconds: self.nanoseconds + timing.nanoseconds,
            bytes: self.bytes + timing.bytes as f64,
        }
    }

    fn row(self, all: Self, name: &str) -> String {
        let Self { count, nanoseconds, bytes } = self;
        let (microseconds, mean_bytes) = (nanoseconds / 1e3 / count as f64, bytes / count as f64);
        let (bandwidth, share) = (bytes / nanoseconds.max(1.0), 100.0 * nanoseconds / all.nanoseconds.max(1.0));
        format!("{count:>7} {microseconds:>10.2} {mean_bytes:>12.0} {bandwidth:>8.1} {share:>5.1}%  {name}")
    }
}

/// For each entry, a row for each dispatch, then one for each kernel, the costliest first.
pub(crate) fn show(timings: &[Timing]) {
    let heading = |last: &str| {
        note(format!("{:>7} {:>10} {:>12} {:>8} {:>6}  {last}", "count", "mean µs", "mean bytes", "GB/s", "share"))
    };
    for steps in timings.chunk_by(|a, b| a.entry == b.entry) {
        let (entry, all) = (&steps[0].entry, steps.iter().fold(Totals::default(), Totals::plus));
        let mut kernels = BTreeMap::<_, Totals>::new();
        heading(&format!("dispatch of {entry}"));
        for step in steps {
            note(Totals::default().plus(step).row(all, &format!("{:>3} {} [{}]", step.index, step.step, step.kernel)));
            let totals = kernels.entry(&step.kernel).or_default();
            *totals = totals.plus(step);
        }
        let mut kernels: Vec<_> = kernels.into_iter().collect();
        kernels.sort_by(|a, b| b.1.nanoseconds.total_cmp(&a.1.nanoseconds));
        heading(&format!("kernel of {entry}"));
        kernels.into_iter().for_each(|(kernel, totals)| note(totals.row(all, kernel)));
        let runs = steps.iter().map(|step| step.count).max().unwrap_or(1);
        note(all.row(
            all,
            &format!("all: {} dispatches and {:.1} µs a run\n", steps.len(), all.nanoseconds / 1e3 / runs as f64),
        ));
    }
}
