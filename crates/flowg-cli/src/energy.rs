//! `flowg calibrate`, receipts, and the estimates of `flowg inspect`.

use std::io::{self, Write};

use anyhow::Result;
use flowg_runtime::{Calibration, EnergyEstimate, Placement, Placer, Receipt};
use serde_json::json;

use crate::terminal::{note, print, size, with_steps};

/// Past this many dispatches, a receipt lists each step once, with its count.
const LISTED_DISPATCHES: u64 = 1 << 18;

pub(crate) fn parse_joules(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|joules| (0.0..=1e7).contains(joules)).ok_or("expected a number of joules, up to 1e7")
}

/// An amount, and what is behind it.
pub(crate) fn described(energy: EnergyEstimate) -> String {
    format!("{energy} ({})", if energy.measured { "calibrated" } else { "estimated" })
}

pub(crate) fn calibrate(device: &str, threads: Option<usize>) -> Result<()> {
    for info in Placer::named(device, threads)?.devices() {
        if device == "auto" && info.kind == flowg_runtime::DeviceKind::Software {
            continue;
        }
        let device = Placer::named(&info.id, threads)?;
        let calibration = with_steps(&info.id, |progress| flowg_runtime::calibrate(&device, progress))?;
        print(match calibration.counter() {
            Some(counter) => format!("{} ({}): time, and energy against {counter}", info.id, info.name),
            None => format!(
                "{} ({}): time alone, since no power counter can be read; the joules are still the prior's",
                info.id, info.name
            ),
        })?;
        print(&calibration)?;
        Calibration::path(&info).inspect(|path| note(format!("wrote {}", path.display())));
    }
    Ok(())
}

pub(crate) fn write_receipt(receipt: &Receipt, out: &mut dyn Write) -> io::Result<()> {
    let Receipt { device, submits, dispatches, energy: EnergyEstimate { picojoules, measured, .. }, steps, .. } =
        receipt;
    let head = format!(r#""device": {}, "submits": {submits}, "dispatches": {dispatches}"#, json!(device));
    write!(out, r#"{{{head}, "picojoules": {picojoules}, "measured": {measured}, "steps": ["#)?;
    let (is_listed, mut separator) = (*dispatches <= LISTED_DISPATCHES, "");
    for function in steps.chunk_by(|a, b| a.function == b.function) {
        let mut left = Vec::from_iter(function);
        for round in 0.. {
            for step in &left {
                let (mut line, all) = (json!(step), step.energy.picojoules);
                if is_listed {
                    let share = all / step.count + u64::from(round < all % step.count);
                    (line["count"], line["picojoules"]) = (1.into(), share.into());
                }
                write!(out, "{}\n{line}", std::mem::replace(&mut separator, ","))?;
            }
            left.retain(|step| is_listed && step.count > round + 1);
            if left.is_empty() {
                break;
            }
        }
    }
    writeln!(out, "\n]}}")
}

/// A label and a line for each function, and with `parts` for each part and each reason too.
pub(crate) fn lines(placement: &Placement, with_parts: bool) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    for parts in placement.parts.chunk_by(|a, b| a.function == b.function) {
        let slowest = |level: &[flowg_runtime::Part]| level.iter().map(|part| part.seconds).fold(0.0, f64::max);
        let seconds: f64 = parts.chunk_by(|a, b| a.level == b.level).map(slowest).sum();
        let devices = std::collections::BTreeSet::from_iter(parts.iter().map(|part| &*part.device));
        let (energy, devices) =
            (described(parts.iter().map(|part| part.energy).sum()), Vec::from_iter(devices).join(" and "));
        lines.push((
            "energy",
            format!("{}: {energy} and {:.3} ms a run, on {devices}", parts[0].function, seconds * 1e3),
        ));
        lines.extend(parts.iter().filter(|_| with_parts).map(|part| {
            let figures = format!("{} dispatches, {:.3} ms, {}", part.dispatches, part.seconds * 1e3, part.energy);
            let place = format!("{} at level {}, which holds {}", part.device, part.level, size(part.device_bytes));
            ("part", format!("{}: on {place}: {figures}", part.nodes))
        }));
    }
    lines.extend(placement.reasons.iter().filter(|_| with_parts).map(|reason| ("because", reason.clone())));
    lines
}
