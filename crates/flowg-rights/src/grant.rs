//! A set of rights, and whether it holds an effect or another set.

use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::effect::split_port;
use crate::{Effect, Error, Result, require};

/// Paths, hosts and kernels that are allowed, and limits of devices, time and energy.
///
/// Its JSON is what a token signs, so a field that is added must be left out while it has its default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub(crate) read: Vec<String>,
    pub(crate) write: Vec<String>,
    pub(crate) hosts: Vec<String>,
    pub(crate) kernels: bool,
    pub(crate) devices: Option<Vec<String>>,
    /// In seconds since 1970.
    pub(crate) expires: Option<u64>,
    pub(crate) microjoules: Option<u64>,
}

pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(u64::MAX, |since| since.as_secs())
}

/// Where a path leads, through every link and `..`. What does not exist yet may have neither.
fn resolved(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let existing = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok())?;
    let rest = path.strip_prefix(existing).ok()?;
    is_plain(rest).then_some(existing.canonicalize().ok()?.join(rest))
}

fn is_plain(path: &Path) -> bool {
    !path.components().any(|part| part == Component::ParentDir)
}

/// A path as a grant holds it: absolute, so that it means the same in every folder.
fn settled(path: &Path) -> Result<String> {
    let whole = if is_plain(path) { std::path::absolute(path).ok() } else { resolved(path) };
    let text = whole.and_then(|whole| PathBuf::from_iter(whole.components()).into_os_string().into_string().ok());
    text.ok_or_else(|| Error(format!("{path:?} cannot be allowed: it leads nowhere, or is not UTF-8")))
}

/// A name with no port covers all ports.
fn covers_host(granted: &str, asked: &str) -> bool {
    granted == asked || split_port(asked).0 == granted
}

/// `vulkan` covers `vulkan:1`.
pub(crate) fn covers_device(granted: &str, asked: &str) -> bool {
    granted == asked || asked.split_once(':').is_some_and(|(kind, _)| kind == granted)
}

impl Grant {
    /// No effect, and no limit.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also reading a file, or all in a folder.
    pub fn read(mut self, path: impl AsRef<Path>) -> Result<Self> {
        self.read.push(settled(path.as_ref())?);
        Ok(self)
    }

    /// Also writing a file, or all in a folder.
    pub fn write(mut self, path: impl AsRef<Path>) -> Result<Self> {
        self.write.push(settled(path.as_ref())?);
        Ok(self)
    }

    /// Also asking `HOST`, or `HOST:PORT`. That covers no subdomain.
    pub fn host(mut self, host: &str) -> Result<Self> {
        let (name, port) = split_port(host);
        let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._[]:".contains(c));
        require!(is_name && port.is_none_or(|port| port.parse::<u16>().is_ok()), "{host:?} is no HOST or HOST:PORT");
        self.hosts.push(host.to_ascii_lowercase());
        Ok(self)
    }

    /// Whether custom kernels may run.
    #[must_use]
    pub fn kernels(self, kernels: bool) -> Self {
        Self { kernels, ..self }
    }

    /// Confines it to this device, and any others so named.
    #[must_use]
    pub fn device(mut self, device: &str) -> Self {
        self.devices.get_or_insert_default().push(device.into());
        self
    }

    /// Makes it end so long from now.
    #[must_use]
    pub fn expiring(self, after: Duration) -> Self {
        Self { expires: Some(now().saturating_add(after.as_secs())), ..self }
    }

    /// Limits the energy of one command, to the microjoule.
    #[must_use]
    pub fn max_joules(self, joules: f64) -> Self {
        Self { microjoules: Some((joules * 1e6).round() as u64), ..self }
    }

    pub(crate) fn permits(&self, effect: &Effect) -> bool {
        let holds = |granted: &[String], path: &str| {
            let target = resolved(path.as_ref());
            let inside = |root: &String| {
                resolved(root.as_ref()).zip(target.as_ref()).is_some_and(|(root, target)| target.starts_with(root))
            };
            granted.iter().any(inside)
        };
        match effect {
            Effect::Read(path) => holds(&self.read, path),
            Effect::Write(path) => holds(&self.write, path),
            Effect::Host(host) => self.hosts.iter().any(|granted| covers_host(granted, host)),
            Effect::Kernel(_) => self.kernels,
        }
    }

    /// The same with the limits of `wider` where it has none.
    pub(crate) fn inheriting(self, wider: &Self) -> Self {
        let devices = self.devices.or_else(|| wider.devices.clone());
        Self {
            devices,
            expires: self.expires.or(wider.expires),
            microjoules: self.microjoules.or(wider.microjoules),
            ..self
        }
    }

    /// Names the first thing in which it is wider than another.
    pub(crate) fn check_within(&self, wider: &Self) -> Result<()> {
        let covers_path: fn(&str, &str) -> bool =
            |root, path| is_plain(path.as_ref()) && Path::new(path).starts_with(root);
        let lists = [
            ("reading", &self.read, &wider.read, covers_path),
            ("writing", &self.write, &wider.write, covers_path),
            ("the host", &self.hosts, &wider.hosts, covers_host),
        ];
        let devices = self.devices.as_ref().zip(wider.devices.as_ref());
        for (what, own, all, covers) in
            lists.into_iter().chain(devices.map(|(own, all)| ("the device", own, all, covers_device as _)))
        {
            if let Some(item) = own.iter().find(|item| !all.iter().any(|granted| covers(granted, item))) {
                return Err(Error(format!("it adds {what} {item:?}")));
            }
        }
        let is_below = |own: Option<u64>, most: Option<u64>| most.is_none_or(|most| own.is_some_and(|own| own <= most));
        require!(wider.kernels || !self.kernels, "it adds custom kernels");
        require!(self.devices.is_some() || wider.devices.is_none(), "it adds all devices");
        require!(is_below(self.expires, wider.expires), "it expires later");
        require!(is_below(self.microjoules, wider.microjoules), "it allows more energy");
        Ok(())
    }
}
