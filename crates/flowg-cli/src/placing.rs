//! The flags that say where a model runs.

use anyhow::Result;
use flowg_runtime::{Calibration, Objective, Placer};

use crate::terminal::note;

#[derive(Clone, clap::Args)]
pub(crate) struct Placing {
    /// auto, vulkan, vulkan:N, cuda, cuda:N, webgpu, cpu, wasm, ref, or a list such as vulkan,cpu
    #[arg(long, value_name = "D", default_value = "auto")]
    pub(crate) device: String,
    /// What the choice among devices keeps low [default: latency for auto; a list is taken in its order]
    #[arg(long, value_name = "COST", value_parser = ["latency", "energy"])]
    objective: Option<String>,
    /// The most that a GPU may hold, as 6G, 500MiB or a number of bytes. What does not fit goes to the next device
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_device_memory: Option<u64>,
    /// Threads for the cpu device, and for loading [default: one for each physical core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(crate) threads: Option<u16>,
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let scale = |(prefix, power): (&str, i32)| match unit.strip_prefix(prefix)? {
        "" | "ib" => Some(1024f64.powi(power)),
        "b" => Some(1000f64.powi(power)),
        _ => None,
    };
    let scale = ["", "k", "m", "g", "t"].into_iter().zip(0..).find_map(scale);
    let bytes = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    bytes.filter(|&bytes| bytes >= 0.0).map(|bytes| bytes as u64).ok_or("expected a size such as 6G, 1.5GiB or 500MB")
}

impl Placing {
    /// A placer for `devices`: the flag's, or those of them that a token allows.
    pub(crate) fn placer(&self, devices: &str) -> Result<Placer> {
        let mut placer = Placer::named(devices, self.threads.map(usize::from))?;
        if let Some(name) = &self.objective {
            placer = placer.with_objective(if name == "energy" { Objective::Energy } else { Objective::Latency });
        }
        if let Some(bytes) = self.max_device_memory {
            placer = placer.with_max_device_memory(bytes);
        }
        for problem in placer.devices().iter().filter_map(|device| Calibration::stored(device).err()) {
            note(format!("a calibration is not used: {problem}"));
        }
        Ok(placer)
    }
}
