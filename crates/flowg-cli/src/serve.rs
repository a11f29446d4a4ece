//! `flowg serve`. docs/serve.md is its manual.

mod kinds;

use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use flowg_ir::{DType, Tensor};
use flowg_llm::{Encoder, Engine, LanguageModel, SpeechModel, VisionTower};
use flowg_runtime::LoadOptions;
use flowg_serve::{Generator, Service, Settings};

use crate::options::{Execution, short_name};
use crate::speculation::Speculation;
use crate::terminal::note;
use crate::towers;
use crate::usage::Usage;

/// The side, in pixels, of the images that a vision tower's kernels are shaped for.
const USUAL_SIDE: usize = 512;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    execution: Execution,
    /// More models; a request's "model" chooses among them
    #[arg(value_name = "MODEL")]
    more: Vec<PathBuf>,
    /// What clients call a model; give it for each, in their order [default: its file's or its folder's name]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Vec<String>,
    /// Serve language models for their embeddings alone, as `flowg embed` gives them
    #[arg(long, conflicts_with = "mmproj")]
    embeddings: bool,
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
    #[arg(long, value_name = "BYTES", default_value_t = Settings::default().max_body)]
    max_body: usize,
    /// Fetch the URLs in requests that name this host [default: none]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = host_name)]
    fetch_from: Vec<String>,
    /// Write no line for each request on standard error
    #[arg(long)]
    quiet: bool,
    #[command(flatten)]
    speculation: Speculation,
    /// The first model's vision tower [default: a checkpoint's own, or the mmproj file beside a GGUF file]
    #[arg(long, value_name = "FILE", help_heading = "Images")]
    mmproj: Option<PathBuf>,
    /// Load no vision tower, and take no images
    #[arg(long, conflicts_with = "mmproj", help_heading = "Images")]
    no_mmproj: bool,
    /// Resize each image for at most this many tokens [default: the model's own limit]
    #[arg(long, value_name = "N", help_heading = "Images")]
    image_tokens: Option<NonZeroUsize>,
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
        settings.fetch_hosts.clone_from(&self.fetch_from);
        settings.logs_requests = !self.quiet;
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
        stopper.stop();
        note("shutting down once the running answers have ended");
        caught.for_each(|signal| _ = signal_hook::low_level::emulate_default_handler(signal));
    };
    std::thread::Builder::new().name("sigterm".into()).spawn(wait).map(drop)
}

/// A language model with its vision tower, if `--mmproj` names one or it has one.
fn seeing(
    arguments: &Arguments,
    execution: &Execution,
    mmproj: Option<&Path>,
) -> Result<Option<(LanguageModel, VisionTower)>> {
    let open = || {
        let model = execution.language_model(execution.open_with(LoadOptions::take_images)?)?;
        let tower = towers::find(execution, mmproj, &model)?;
        let sized = |tower: VisionTower, most: &NonZeroUsize| tower.with_most_tokens(most.get());
        anyhow::Ok((model, arguments.image_tokens.iter().try_fold(tower, sized)?))
    };
    if mmproj.is_some() {
        return open().map(Some);
    } else if arguments.no_mmproj || !towers::is_likely(execution)? {
        return Ok(None);
    }
    Ok(open().inspect_err(|cause| note(format!("it is served without images: {cause}"))).ok())
}

fn add_language_model(
    service: &mut Service<'_>,
    arguments: &Arguments,
    execution: &Execution,
    name: &str,
    (model, tower): (LanguageModel, Option<VisionTower>),
) -> Result<()> {
    let model = arguments.speculation.apply(model, true);
    let engine = Engine::new(&model, arguments.slots.map(usize::from))?;
    let draft = arguments.speculation.draft_for(execution, &engine)?;
    let room = format!("{} slots of {} tokens", engine.slots(), engine.context());
    let mut generator = Generator::new(&model, engine)?.with_draft(draft);
    if let Some(tower) = tower {
        let usual =
            tower.pixels(&Tensor::from_bytes(DType::U8, [USUAL_SIDE, USUAL_SIDE, 1], vec![0u8; USUAL_SIDE.pow(2)])?)?;
        let (_, session) = execution.load(&tower.workload(&[usual]), None)?;
        generator = generator.with_vision_tower(tower, session);
    }
    let (device, session) = execution.load(generator.workload(), None)?;
    note(format!("{name}: {room} on {}", device.id));
    Ok(service.add_generator(name, generator, session)?)
}

/// Serves a model as what it is. A language model whose files say how to pool gives both text and embeddings.
fn add(
    service: &mut Service<'_>,
    arguments: &Arguments,
    execution: &Execution,
    name: &str,
    mmproj: Option<&Path>,
) -> Result<()> {
    let (model, tower) = match arguments.embeddings {
        true => (execution.open_with(LoadOptions::pool_hidden_states)?, None),
        false if let Some((model, tower)) = seeing(arguments, execution, mmproj)? => {
            (model.model().clone(), Some(tower))
        }
        false => (execution.open()?, None),
    };
    let generates = LanguageModel::recognizes(&model) && !arguments.embeddings;
    let encodes = Encoder::recognizes(&model) || LanguageModel::recognizes(&model) && arguments.embeddings;
    if encodes {
        kinds::add_encoder(service, execution, name, model.clone(), arguments.more.is_empty() && !generates)?;
    }
    if generates {
        add_language_model(service, arguments, execution, name, (execution.language_model(model)?, tower))
    } else if encodes {
        Ok(())
    } else if SpeechModel::recognizes(&model) {
        kinds::add_speech_model(service, execution, name, model)
    } else {
        kinds::add_graph(service, execution, name, model)
    }
}

/// What clients call each model.
fn names(Arguments { execution, more, name, .. }: &Arguments) -> Result<Vec<String>> {
    let own = [&execution.model].into_iter().chain(more).map(|model| short_name(model).to_string_lossy().into());
    let names = Vec::from_iter(name.iter().cloned().chain(own.skip(name.len())));
    if names.len() > 1 + more.len() {
        bail!(Usage("--name is given more often than there are models".into()));
    } else if let Some((_, name)) = names.iter().enumerate().find(|(index, name)| names[..*index].contains(name)) {
        bail!(Usage(format!("two models have the name {name:?}; give each a --name")));
    }
    Ok(names)
}

pub(crate) fn serve(arguments: &Arguments) -> Result<()> {
    let (Arguments { execution, more, host, port, .. }, settings) = (arguments, arguments.settings()?);
    if execution.profile {
        bail!(Usage("a server has no profile; try `flowg bench --sequences N --profile`".into()));
    }
    let listener = TcpListener::bind((host.as_str(), *port))
        .map_err(|cause| anyhow!("cannot listen on {host}:{port}: {cause}"))?;
    let address = listener.local_addr()?;
    let is_open = settings.api_keys.is_empty() && !address.ip().is_loopback();
    let mut service = Service::new(settings);
    let (names, further) = (names(arguments)?, Vec::from_iter(more.iter().map(|model| execution.for_further(model))));
    add(&mut service, arguments, execution, &names[0], arguments.mmproj.as_deref())?;
    for (execution, name) in further.iter().zip(&names[1..]) {
        add(&mut service, arguments, execution, name, None)?;
    }

    if is_open {
        note("anyone who can reach this address can use the models; --api-key prevents that");
    }
    #[cfg(unix)]
    stop_on_sigterm(service.stopper())?;
    note(format!("listening on http://{address}"));
    Ok(service.run(listener, &mut |line| note(line))?)
}
