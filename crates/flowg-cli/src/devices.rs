//! `flowg devices`.

use anyhow::{Result, ensure};
use flowg_runtime::{DeviceInfo, DeviceKind, Report};
use serde_json::json;

use crate::terminal::{note, print, print_json, size, with_steps};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Compare each GPU and the CPU with the reference, for up to a minute each, and print a report to paste into a bug
    #[arg(long)]
    check: bool,
    /// Check only this device
    #[arg(long, value_name = "D", requires = "check")]
    device: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn more(line: impl std::fmt::Display) -> Result<()> {
    print(format!("{:<9} {line}", ""))
}

fn describe(device: &DeviceInfo) -> Result<()> {
    let facts = [Some(device.name.clone()), device.memory_bytes.map(size), device.driver.clone()];
    print(format!("{:<9} {}", device.id, facts.into_iter().flatten().collect::<Vec<_>>().join(", ")))?;
    if let Some(target) = &device.target {
        let facts = [
            Some(format!("{:?}", device.kind).to_lowercase()),
            Some(format!("{} compute units", target.compute_units)),
            (target.subgroup > 1).then(|| format!("subgroups of {}", target.subgroup)),
            target.integer_dot.then(|| "integer dot product".into()),
            target.float16.then(|| "f16 arithmetic".into()),
            target.matrix.map(|[m, n, k]| format!("{m}x{n}x{k} matrices")),
        ];
        more(facts.into_iter().flatten().collect::<Vec<_>>().join(", "))?;
    }
    device.problem.iter().try_for_each(|problem| more(format!("unusable: {problem}")))
}

pub(crate) fn devices(arguments: &Arguments) -> Result<()> {
    let (devices, problem) = flowg_runtime::list();
    if let Some(problem) = problem {
        note(problem);
    }
    match arguments {
        Arguments { check: true, .. } => check(devices, arguments),
        Arguments { json: true, .. } => print_json(&serde_json::to_value(devices)?),
        _ => devices.iter().try_for_each(describe),
    }
}

fn show(report: &Result<Report, String>) -> Result<()> {
    let Report { turned_off, findings, left_out, .. } = match report {
        Ok(report) => report,
        Err(cause) => return more(format!("FAILED to start: {cause}")),
    };
    turned_off.iter().try_for_each(|path| more(format!("turned off, for wrong results: {path}")))?;
    let faults: Vec<_> = findings.iter().filter_map(|finding| Some((&finding.name, finding.fault.as_ref()?))).collect();
    faults.iter().try_for_each(|(name, fault)| more(format!("FAILED {name}: {fault}")))?;
    let rest = if *left_out > 0 { format!("; there was no time for {left_out} more") } else { String::new() };
    more(format!("{} of {} checks passed{rest}", findings.len() - faults.len(), findings.len()))
}

fn check(mut devices: Vec<DeviceInfo>, arguments: &Arguments) -> Result<()> {
    match &arguments.device {
        Some(name) => devices = vec![flowg_runtime::select(name)?.info()],
        None => devices.retain(|device| device.kind <= DeviceKind::Cpu),
    }
    let system = format!("flowg {} on {} {}", env!("CARGO_PKG_VERSION"), std::env::consts::OS, std::env::consts::ARCH);
    let settings = ["FLOWG_TARGET", "FLOWG_SIMD"].map(|name| Some(format!("{name}={}", std::env::var(name).ok()?)));
    let system = [system].into_iter().chain(settings.into_iter().flatten()).collect::<Vec<_>>().join(", ");
    if !arguments.json {
        print(&system)?;
    }
    let mut checked = Vec::new();
    for device in devices {
        // A driver may end the process, and then the report should say whose turn it was.
        (!arguments.json).then(|| describe(&device)).transpose()?;
        if device.problem.is_none() {
            let report = with_steps("checking", |progress| flowg_runtime::check(&device.id, progress));
            let report = report.map_err(|cause| cause.to_string());
            (!arguments.json).then(|| show(&report)).transpose()?;
            checked.push((device, report));
        }
    }
    if arguments.json {
        let entry = |(device, report): &(_, Result<_, _>)| json!({"device": device, "report": report.as_ref().ok(), "error": report.as_ref().err()});
        print_json(&json!({"system": system, "devices": checked.iter().map(entry).collect::<Vec<_>>()}))?;
    }
    let passed = |report: &Report| report.findings.iter().all(|finding| finding.fault.is_none());
    ensure!(checked.iter().all(|(_, report)| report.as_ref().is_ok_and(passed)), "a device failed its check");
    Ok(())
}
