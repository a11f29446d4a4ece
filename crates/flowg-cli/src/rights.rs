//! `flowg key`, `sign` and `grant`, and the flags that give a model its rights.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use flowg_io::{Error as FileError, Source};
use flowg_rights::{Effect, Grant, PublicKey, Rights, SecretKey, Signature, Token};
use flowg_runtime::Model;

use crate::outputs::{spare_inputs, spare_keys};
use crate::terminal::{note, print};

fn parsed<T: FromStr<Err = flowg_rights::Error>>(path: &Path) -> Result<T> {
    let file = Source::map(path)?;
    let text = String::from_utf8_lossy(&file.bytes()[..file.bytes().len().min(1 << 20)]);
    Ok(text.parse().map_err(|cause| FileError::new(path, cause))?)
}

fn suffixed(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn write(path: &Path, text: impl std::fmt::Display) -> Result<()> {
    spare_keys(path).and_then(|()| spare_inputs(path))?;
    flowg_io::write_file(path, |out| writeln!(out, "{text}"))?;
    note(format!("wrote {}", path.display()));
    Ok(())
}

/// Who signed a file, if a signature lies beside it.
pub(crate) fn signer(model: &Path) -> Option<Result<PublicKey>> {
    let path = Some(suffixed(model, ".sig")).filter(|path| path.exists())?;
    let check = || {
        Ok(parsed::<Signature>(&path)?
            .check(Source::map(model)?.bytes())
            .map_err(|cause| FileError::new(model, cause))?)
    };
    Some(check())
}

#[derive(Clone, clap::Args)]
struct Allowances {
    /// Let an .fg file read this file, or all in this folder
    #[arg(long, value_name = "PATH")]
    allow_read: Vec<PathBuf>,
    /// Let it write this file, or all in this folder
    #[arg(long, value_name = "PATH")]
    allow_write: Vec<PathBuf>,
    /// Let it read from this HTTP server
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_host: Vec<String>,
    /// Let it run custom kernels
    #[arg(long)]
    allow_kernels: bool,
}

impl Allowances {
    fn grant(&self) -> Result<Grant> {
        let grant = self.allow_read.iter().try_fold(Grant::new().kernels(self.allow_kernels), Grant::read)?;
        let grant = self.allow_write.iter().try_fold(grant, Grant::write)?;
        Ok(self.allow_host.iter().try_fold(grant, |grant, host| grant.host(host))?)
    }
}

#[derive(Clone, clap::Args)]
pub(crate) struct Authority {
    #[command(flatten)]
    allowances: Allowances,
    /// Run only what this key has signed, or has given a token for
    #[arg(long, value_name = "KEY.pub")]
    trust: Vec<PathBuf>,
    /// Give the model what this token grants its signer, within the token's limits
    #[arg(long, value_name = "FILE", requires = "trust")]
    token: Option<PathBuf>,
    #[arg(skip)]
    rights: OnceLock<Rights>,
}

impl Authority {
    /// Checks the signature and the token. That comes before the model is read, since reading Lux source has effects.
    pub(crate) fn admit(&self, model: &Path, load: impl FnOnce() -> Result<Model>) -> Result<Model> {
        let mut rights = Rights::new(self.allowances.grant()?);
        if !self.trust.is_empty() {
            let trusted = self.trust.iter().map(|path| parsed(path)).collect::<Result<Vec<PublicKey>>>()?;
            let unsigned = || anyhow!("{0}: it is not signed: there is no {0}.sig", model.display());
            let signer = signer(model).ok_or_else(unsigned)??;
            ensure!(
                flowg_ir::is_fg(Source::map(model)?.bytes()),
                "{}: a signature counts only on an .fg file",
                model.display()
            );
            match &self.token {
                Some(path) => {
                    let token = parsed(path)?;
                    rights =
                        rights.with_token(&token, &trusted, signer).map_err(|cause| FileError::new(path, cause))?;
                }
                None => ensure!(trusted.contains(&signer), "{}: its signer is not trusted: {signer}", model.display()),
            }
        }
        let model = load()?.with_rights(self.rights.get_or_init(|| rights).clone());
        model.check_rights()?;
        // A source has read its data by now, and may rewrite that; its compiler protects what it imports.
        if model.format() != "lux" {
            let effects = model.effects()?;
            let mut written = effects.iter().filter(|effect| matches!(effect, Effect::Write(_)));
            written.try_for_each(|effect| spare_inputs(effect.object().as_ref()))?;
        }
        Ok(model)
    }

    /// The devices to ask for. Under a token that names some, `auto` is those that this machine has, in its order.
    pub(crate) fn devices(&self, asked: &str) -> Result<String> {
        let Some((rights, named)) = self.rights.get().and_then(|rights| Some((rights, rights.devices()?))) else {
            return Ok(asked.into());
        };
        if asked != "auto" {
            asked.split(',').try_for_each(|device| rights.check_device(device.trim()))?;
            return Ok(asked.into());
        }
        let present: Vec<_> = named.iter().filter(|name| flowg_runtime::select(name).is_ok()).cloned().collect();
        ensure!(!present.is_empty(), "the token allows {}, and this machine has none of them", named.join(", "));
        Ok(present.join(","))
    }

    /// The lower of a budget and the token's.
    pub(crate) fn max_joules(&self, asked: Option<f64>) -> Option<f64> {
        asked.into_iter().chain(self.rights.get().and_then(Rights::max_joules)).reduce(f64::min)
    }
}

pub(crate) fn key(name: &Path) -> Result<()> {
    let ([secret, public], key) = ([".key", ".pub"].map(|suffix| suffixed(name, suffix)), SecretKey::generate()?);
    if let Some(path) = [&secret, &public].into_iter().find(|path| path.symlink_metadata().is_ok()) {
        bail!("{}: it exists already, and a key is never replaced; give another name", path.display());
    }
    flowg_ir::files::uninterrupted(|| key.save(&secret)).map_err(|cause| FileError::new(&secret, cause))?;
    note(format!("wrote {}; keep it secret", secret.display()));
    write(&public, key.public())?;
    print(key.public().to_string())
}

pub(crate) fn sign(model: &Path, key: &Path) -> Result<()> {
    let (key, file) = (parsed(key)?, Source::map(model)?);
    ensure!(
        flowg_ir::is_fg(file.bytes()),
        "{}: only an .fg file can be signed; compile it with --emit fg",
        model.display()
    );
    flowg_ir::Module::open(model)?;
    write(&suffixed(model, ".sig"), Signature::of(file.bytes(), &key))
}

#[derive(clap::Args)]
pub(crate) struct Granting {
    /// The key that signs the grant: one that is trusted, or the holder of --from
    #[arg(long, value_name = "NAME.key")]
    key: PathBuf,
    /// The key whose signed files get the rights
    #[arg(long, value_name = "NAME.pub")]
    to: PathBuf,
    /// Hand on a part of this token. Its limits hold unless they are narrowed
    #[arg(long, value_name = "TOKEN")]
    from: Option<PathBuf>,
    #[command(flatten)]
    allowances: Allowances,
    /// Allow only these devices
    #[arg(long, value_name = "D,...", value_delimiter = ',', value_parser = parse_device)]
    device: Vec<String>,
    /// Let it end after so long, as 90s, 15m, 12h or 30d
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    expires: Option<Duration>,
    /// The most energy that one command may take
    #[arg(long, value_name = "J", value_parser = crate::energy::parse_joules)]
    max_joules: Option<f64>,
    /// Where to write the token [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn parse_device(text: &str) -> Result<String, &'static str> {
    let is_numbered =
        matches!(text.split_once(':'), Some(("vulkan" | "cuda", number)) if number.parse::<u32>().is_ok());
    let is_known = is_numbered || ["vulkan", "cuda", "webgpu", "cpu", "wasm", "ref"].contains(&text);
    is_known.then(|| text.into()).ok_or("expected vulkan, vulkan:N, cuda, cuda:N, webgpu, cpu, wasm or ref")
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = |(unit, each): (char, u64)| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(each);
    let seconds = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)].into_iter().find_map(seconds);
    seconds.map(Duration::from_secs).ok_or("expected a whole number and s, m, h or d")
}

pub(crate) fn grant(arguments: &Granting) -> Result<()> {
    let (key, holder) = (parsed(&arguments.key)?, parsed(&arguments.to)?);
    let grant = arguments.device.iter().fold(arguments.allowances.grant()?, |grant, device| grant.device(device));
    let grant = arguments.expires.into_iter().fold(grant, Grant::expiring);
    let grant = arguments.max_joules.into_iter().fold(grant, Grant::max_joules);
    let token = match &arguments.from {
        Some(path) => {
            parsed::<Token>(path)?.delegate(&key, holder, grant).map_err(|cause| FileError::new(path, cause))?
        }
        None => Token::issue(&key, holder, grant),
    };
    let Some(path) = &arguments.output else { return print(token.to_string()) };
    write(path, token)
}
