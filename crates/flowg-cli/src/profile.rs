//! The tables of `--profile`.

use std::collections::BTreeMap;

use flowg_runtime::{Peak, Placer, Timing};

use crate::terminal::note;

#[derive(Clone, Copy, Default)]
struct Totals {
    count: u64,
    nanoseconds: f64,
    bytes: f64,
    operations: f64,
}

impl Totals {
    fn plus(self, timing: &Timing) -> Self {
        Self {
            count: self.count + timing.count,
            nanoseconds: self.nanoseconds + timing.nanoseconds,
            bytes: self.bytes + timing.bytes as f64,
            operations: self.operations + timing.operations as f64,
        }
    }

    /// Its share of the limit that it is nearer to.
    fn nearness(self, peak: Peak) -> String {
        let share = |amount: f64, limit: f64| 1e11 * amount / self.nanoseconds.max(1.0) / limit.max(1.0);
        let (bytes, operations) = (share(self.bytes, peak.bytes), share(self.operations, peak.operations));
        if bytes >= operations { format!("{bytes:.0}% bytes") } else { format!("{operations:.0}% ops  ") }
    }

    fn row(self, all: Self, peak: Option<Peak>, name: &str) -> String {
        let Self { count, nanoseconds, bytes, operations } = self;
        let (microseconds, mean_bytes) = (nanoseconds / 1e3 / count as f64, bytes / count as f64);
        let [bandwidth, speed] = [bytes, operations].map(|amount| amount / nanoseconds.max(1.0));
        let (nearness, share) =
            (peak.map_or(String::new(), |peak| self.nearness(peak)), 100.0 * nanoseconds / all.nanoseconds.max(1.0));
        format!(
            "{count:>7} {microseconds:>10.2} {mean_bytes:>12.0} {bandwidth:>8.1} {speed:>9.0} {nearness:>10} {share:>5.1}%  {name}"
        )
    }
}

/// The limits of the device with this id. Several together have none.
fn peak(id: &str, threads: Option<u16>) -> Option<Peak> {
    let device = (!id.contains(',')).then(|| Placer::named(id, threads.map(usize::from)))?.ok()?;
    Peak::of(&device).inspect_err(|error| note(format!("the limits of {id} could not be measured: {error}"))).ok()
}

/// For each entry, a row for each dispatch, then one for each kernel, the costliest first.
pub(crate) fn show(timings: &[Timing], device: &str, threads: Option<u16>) {
    let peak = peak(device, threads);
    if let Some(Peak { bytes, operations, .. }) = peak {
        note(format!("the limits of {device} are {:.0} GB/s and {:.0} GFLOP/s", bytes / 1e9, operations / 1e9));
    }
    let heading =
        |last: &str| note(format!("  count    mean µs   mean bytes     GB/s   GFLOP/s   of limit  share  {last}"));
    for steps in timings.chunk_by(|a, b| a.entry == b.entry) {
        let (entry, all) = (&steps[0].entry, steps.iter().fold(Totals::default(), Totals::plus));
        let mut kernels = BTreeMap::<_, Totals>::new();
        heading(&format!("dispatch of {entry}"));
        for step in steps {
            note(Totals::default().plus(step).row(
                all,
                peak,
                &format!("{:>3} {} [{}]", step.index, step.step, step.kernel),
            ));
            let totals = kernels.entry(&step.kernel).or_default();
            *totals = totals.plus(step);
        }
        let mut kernels: Vec<_> = kernels.into_iter().collect();
        kernels.sort_by(|a, b| b.1.nanoseconds.total_cmp(&a.1.nanoseconds));
        heading(&format!("kernel of {entry}"));
        kernels.into_iter().for_each(|(kernel, totals)| note(totals.row(all, peak, kernel)));
        let runs = steps.iter().map(|step| step.count).max().unwrap_or(1);
        note(all.row(
            all,
            peak,
            &format!("all: {} dispatches and {:.1} µs a run\n", steps.len(), all.nanoseconds / 1e3 / runs as f64),
        ));
    }
}
