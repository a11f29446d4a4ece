//! Models on the Hugging Face Hub, kept in the cache that its own client uses.

mod cache;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod digest;
mod files;
mod listing;

use std::path::{Path, PathBuf};

use crate::Error;
use cache::Cache;
#[cfg(feature = "hub")]
use files::{CONFIG, INDEX, WEIGHTS, belongs, is_of_module};
use files::{Choice, PROJECTOR, choose};
pub use listing::{CachedModel, cached_models};

const ABSENT: &str = "it is not in the cache";

/// What the Hub's client must know of flowg's other parts.
pub struct Hub<'a> {
    /// The files that a checkpoint may have beside its configuration and its weights.
    pub companions: &'a [&'a str],
    /// Refuses a checkpoint by its configuration, before its weights are downloaded.
    pub check_config: &'a dyn Fn(&Path) -> Result<(), String>,
    /// The folder for notes of which files were found whole.
    pub receipts: Option<PathBuf>,
}

/// `OWNER/REPO[@REVISION][:TAG|/FILE]`.
struct Name<'a> {
    repository: String,
    revision: &'a str,
    choice: Choice<'a>,
}

/// Whether a path stays inside the folder that it is joined to, on any system.
fn is_plain(path: &str) -> bool {
    path.split('/')
        .all(|part| !["", ".", ".."].contains(&part) && !part.contains(['\\', ':']) && !part.contains(char::is_control))
}

impl<'a> Name<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let mut parts = text.trim_end_matches('/').splitn(3, '/');
        let (owner, name, file) = (parts.next()?, parts.next()?, parts.next());
        let (name, tag) = name.split_once(':').map_or((name, None), |(name, tag)| (name, Some(tag)));
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        let is_word = |word: &str| {
            is_plain(word) && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        let choice = match (tag, file) {
            (None, None) => Choice::Any,
            (Some(tag), None) if is_word(tag) => Choice::Tag(tag),
            (None, Some(file)) if is_plain(file) => Choice::File(file),
            _ => return None,
        };
        [owner, name, revision].into_iter().all(is_word).then(|| Self {
            repository: format!("{owner}/{name}"),
            revision,
            choice,
        })
    }
}

/// The name of the projector of images in the repository of `model`, if that is an `hf:` name.
pub fn projector_of(model: &str) -> Option<String> {
    let Name { repository, revision, .. } = Name::parse(model.strip_prefix("hf:")?)?;
    Some(format!("hf:{repository}@{revision}:{PROJECTOR}"))
}

/// Whether one of the Hub's flags is set.
fn flag(name: &str) -> bool {
    std::env::var(name).is_ok_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str()))
}

#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
fn cached(hub: &Hub<'_>, cache: &Cache, name: &Name<'_>) -> Result<PathBuf, String> {
    let snapshot = cache.known(name.revision).ok_or(ABSENT)?;
    let files = cache::files(&snapshot);
    let file = choose(&files, name.choice).map_err(|cause| format!("in the cache, {cause}"))?;
    #[cfg(feature = "hub")]
    for other in &files {
        let is_of_checkpoint = || {
            other.ends_with(".safetensors")
                || other == CONFIG
                || is_of_module(other)
                || hub.companions.contains(&&**other)
        };
        if file.map_or_else(is_of_checkpoint, |file| belongs(other, file)) && hub.is_damaged(&snapshot.join(other)) {
            return Err(format!("its file {other} in the cache is damaged, and must be downloaded again"));
        }
    }
    Ok(file.map_or(snapshot.clone(), |file| snapshot.join(file)))
}

#[cfg(feature = "hub")]
fn download(
    hub: &Hub<'_>,
    cache: &Cache,
    name: &Name<'_>,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<PathBuf, String> {
    let client = client::Client::new(&name.repository)?;
    let (commit, files) = match client.list(name.revision) {
        Ok(listing) => listing,
        Err(cause) => {
            return cached(hub, cache, name)
                .map_err(|stale| if stale == ABSENT { cause } else { format!("{cause}; {stale}") });
        }
    };
    let (model, snapshot) = (choose(&files, name.choice)?, cache.snapshot(&commit));
    let is_part = |file: &&str| match model {
        Some(model) => belongs(file, model),
        None if files.iter().any(|file| file == WEIGHTS) => *file == WEIGHTS,
        None => {
            file.starts_with("model") && file.ends_with(".safetensors") && file.contains("-of-") && !file.contains('/')
        }
    };
    if model.is_none() {
        if !hub.is_whole(&snapshot.join(CONFIG)) {
            let file = client.describe(&commit, CONFIG)?;
            let stored =
                cache.store(hub, &file.hash, &commit, CONFIG, |partial| client.fetch(&file, partial, &mut |_| ()));
            stored.map_err(|cause| format!("{CONFIG}: {cause}"))?;
        }
        (hub.check_config)(&snapshot.join(CONFIG))?;
    }
    // The one file of weights, or else their index, comes last, so that a folder which has it is complete.
    let is_there = |name: &&str| model.is_none() && files.iter().any(|file| file == name);
    let (first, last) = (hub.companions.iter().copied().filter(is_there), Some(INDEX).filter(is_there));
    let modules = files.iter().map(String::as_str).filter(|file| model.is_none() && is_of_module(file));
    let wanted = first.chain(modules).chain(files.iter().map(String::as_str).filter(is_part)).chain(last);
    let missing = wanted.filter(|file| !hub.is_whole(&snapshot.join(file)));
    let remote = missing.map(|file| client.describe(&commit, file)).collect::<Result<Vec<_>, _>>()?;

    let (total, mut done) = (remote.iter().fold(0, |sum: u64, file| sum.saturating_add(file.bytes)), 0);
    let mut progress = |done| {
        if !flag("HF_HUB_DISABLE_PROGRESS_BARS") {
            progress(done, total)
        }
    };
    for file in &remote {
        let fetch = |partial: &mut std::fs::File| client.fetch(file, partial, &mut |bytes| progress(done + bytes));
        cache.store(hub, &file.hash, &commit, &file.name, fetch).map_err(|cause| format!("{}: {cause}", file.name))?;
        done += file.bytes;
    }
    cache.remember(name.revision, &commit).map_err(|cause| cause.to_string())?;
    Ok(model.map_or(snapshot.clone(), |file| snapshot.join(file)))
}

#[cfg(not(feature = "hub"))]
fn download(hub: &Hub<'_>, cache: &Cache, name: &Name<'_>, _: &mut dyn FnMut(u64, u64)) -> Result<PathBuf, String> {
    cached(hub, cache, name).map_err(|cause| format!("{cause}; to download it, build flowg with the feature `hub`"))
}

impl Hub<'_> {
    /// Where the model `OWNER/REPO[@REVISION][:TAG|/FILE]` lies on this machine. It is downloaded unless the cache has it,
    /// while `progress` is told the bytes done and their total.
    pub fn locate(&self, model: &str, progress: &mut dyn FnMut(u64, u64)) -> Result<PathBuf, Error> {
        // What follows a mistyped name may be a URL's password or query.
        let shown = model.split('?').next().filter(|_| !model.contains("://")).unwrap_or("URL");
        let place = PathBuf::from(format!("hf:{shown}"));
        let name = Name::parse(model)
            .ok_or_else(|| Error::new(&place, "expected hf:OWNER/REPO, hf:OWNER/REPO:Q4_K_M or hf:OWNER/REPO/FILE"))?;
        let found = Cache::of(&name.repository).and_then(|cache| match flag("HF_HUB_OFFLINE") {
            true => cached(self, &cache, &name).map_err(|cause| format!("{cause}, and HF_HUB_OFFLINE is set")),
            false => download(self, &cache, &name, progress),
        });
        found.map_err(|cause| Error::of_access(place, cause))
    }
}
