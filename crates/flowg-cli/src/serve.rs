//! `flowg serve`. docs/serve.md is its manual.

use std::net::TcpListener;

use anyhow::{Result, anyhow, bail};
use flowg_llm::Engine;
use flowg_serve::{Server, Settings};

use crate::options::{Execution, short_name};
use crate::terminal::note;
use crate::usage::Usage;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    execution: Execution,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Refuse requests that do not bear this key, or one of several [default: FLOWG_API_KEY, if it is set]
    #[arg(long, value_name = "KEY")]
    api_key: Vec<String>,
    /// Answer to this name in Host too, as a proxy passes it on; * answers to all
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    public_host: Vec<String>,
    /// Let web pages of this origin, such as http://localhost:3000, use the server; * lets all
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Requests that are decoded together [default: 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    slots: Option<u16>,
    /// Requests that may wait for a slot; any more get 429
    #[arg(long, value_name = "N", default_value_t = 64)]
    queue: u16,
    /// The largest body of a request; a larger one gets 413
    #[arg(long, value_name = "BYTES", default_value_t = 2 << 20)]
    max_body: usize,
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let is_part = |c: char| c.is_ascii_alphanumeric() || "-_.:[]".contains(c);
    let is_name = text == "*" || !text.is_empty() && text.chars().all(is_part);
    is_name.then(|| text.into()).ok_or("expected a host's name, such as llm.example.com, without a scheme or a path")
}

impl Arguments {
    fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.api_keys = match &self.api_key[..] {
            [] => Vec::from_iter(std::env::var_os("FLOWG_API_KEY").map(|key| key.to_string_lossy().into())),
            keys => keys.into(),
        };
        if settings.api_keys.iter().any(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            bail!(Usage("the API key must be one or more visible ASCII characters".into()));
        }
        settings.origins.clone_from(&self.allow_origin);
        settings.public_hosts = self.public_host.iter().chain([&self.host]).cloned().collect();
        (settings.queue, settings.max_body) = (self.queue, self.max_body);
        Ok(settings)
    }
}

/// Makes SIGTERM stop the server gracefully, and a second one end the process at once.
#[cfg(unix)]
fn stop_on_sigterm(stopper: flowg_serve::Stopper) -> std::io::Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([signal_hook::consts::SIGTERM])?;
    let wait = move || {
        let mut caught = signals.forever();
        caught.next();
        note("shutting down once the running answers have ended");
        stopper.stop();
        caught.for_each(|signal| _ = signal_hook::low_level::emulate_default_handler(signal));
    };
    std::thread::Builder::new().name("sigterm".into()).spawn(wait).map(drop)
}

pub(crate) fn serve(arguments: &Arguments) -> Result<()> {
    let (Arguments { execution, host, port, .. }, settings) = (arguments, arguments.settings()?);
    if execution.profile {
        bail!(Usage("a server has no profile; try `flowg bench --sequences N --profile`".into()));
    }
    let listener = TcpListener::bind((host.as_str(), *port))
        .map_err(|cause| anyhow!("cannot listen on {host}:{port}: {cause}"))?;
    let (address, model) = (listener.local_addr()?, execution.language_model(execution.open()?)?);
    let engine = Engine::new(&model, arguments.slots.map(usize::from))?;
    let (workload, room) =
        (engine.workload().clone(), format!("{} slots of {} tokens", engine.slots(), engine.context()));
    let is_open = settings.api_keys.is_empty() && !address.ip().is_loopback();
    let server = Server::new(short_name(&execution.model).to_string_lossy(), &model, engine, settings)?;
    let (device, mut session) = execution.load(&workload, None)?;

    if is_open {
        note("anyone who can reach this address can use the model; --api-key prevents that");
    }
    #[cfg(unix)]
    stop_on_sigterm(server.stopper())?;
    note(format!("{room} on {}", device.id));
    note(format!("listening on http://{address}"));
    Ok(server.run(listener, &mut *session, &mut |line| note(line))?)
}
