//! The Hub's cache: for each repository, `blobs` named by their hashes, `snapshots` of links to them, and `refs`.
//! A blob may itself be a link into a store that all repositories share, where files are named by another hash.

use std::path::{Path, PathBuf};
#[cfg(feature = "hub")]
use std::{fs, io};

#[cfg(feature = "hub")]
use super::Hub;

fn variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|path| !path.is_empty())?);
    path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest))).or(Some(path))
}

fn home() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// The token that the user has given, or has logged in with.
#[cfg(feature = "hub")]
pub(super) fn token() -> Option<String> {
    let stored = || fs::read_to_string(variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?).ok();
    let token = std::env::var("HF_TOKEN").ok().filter(|token| !token.is_empty()).or_else(stored)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty() && !super::flag("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

pub(super) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn root() -> Result<PathBuf, &'static str> {
    let root =
        variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub")));
    root.ok_or("there is no home folder for the cache; set HF_HOME")
}

/// The paths of the files under a folder, from there.
pub(super) fn files(top: &Path) -> Vec<String> {
    let (mut files, mut folders) = (Vec::new(), vec![String::new()]);
    while let Some(folder) = folders.pop() {
        for entry in std::fs::read_dir(top.join(&folder)).into_iter().flatten().flatten() {
            let path = format!("{folder}{}", entry.file_name().display());
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) { folders.push(path + "/") } else { files.push(path) }
        }
    }
    files
}

/// One repository's part of the cache.
pub(super) struct Cache {
    root: PathBuf,
    name: String,
}

impl Cache {
    pub(super) fn of(repository: &str) -> Result<Self, String> {
        Ok(Self { root: root()?, name: format!("models--{}", repository.replace('/', "--")) })
    }

    /// Each repository of models that has a part, by its name.
    pub(super) fn all() -> Result<Vec<(String, Self)>, crate::Error> {
        let root = root().map_err(|cause| crate::Error::new("hf:".as_ref(), cause))?;
        let entries = match std::fs::read_dir(&root) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(|cause| crate::Error::of_access(&root, cause))?,
        };
        let part = |entry: std::fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let (owner, repository) = name.strip_prefix("models--")?.split_once("--")?;
            Some((format!("{owner}/{repository}"), Self { root: root.clone(), name }))
        };
        Ok(entries.flatten().filter_map(part).collect())
    }

    /// Each snapshot under a revision that stands for it: `main`, another name, or else its commit.
    pub(super) fn snapshots(&self) -> Vec<(String, PathBuf)> {
        let mut names = files(&self.folder("refs"));
        names.retain(|name| !name.contains('/'));
        names.sort_by_key(|name| (name != "main", name.clone()));
        let snapshot = |entry: std::fs::DirEntry| {
            let name = names.iter().find(|name| self.known(name) == Some(entry.path()));
            (name.cloned().unwrap_or_else(|| entry.file_name().display().to_string()), entry.path())
        };
        std::fs::read_dir(self.folder("snapshots")).into_iter().flatten().flatten().map(snapshot).collect()
    }

    fn folder(&self, kind: &str) -> PathBuf {
        self.root.join(&self.name).join(kind)
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder("snapshots").join(commit)
    }

    /// The snapshot that a revision last stood for.
    pub(super) fn known(&self, revision: &str) -> Option<PathBuf> {
        let commit = std::fs::read_to_string(self.folder("refs").join(revision)).unwrap_or(revision.into());
        Some(self.snapshot(commit.trim())).filter(|snapshot| is_hash(commit.trim()) && snapshot.is_dir())
    }
}

#[cfg(feature = "hub")]
impl Cache {
    pub(super) fn remember(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.known(revision) == Some(self.snapshot(commit)) {
            return Ok(());
        }
        fs::create_dir_all(self.folder("refs"))?;
        crate::write_file(&self.folder("refs").join(revision), |out| out.write_all(commit.as_bytes()))
            .map_err(io::Error::other)
    }

    /// Adds a file to a snapshot. Unless its blob is there and whole, `fetch` completes what an earlier try left of it.
    pub(super) fn store(
        &self,
        hub: &Hub<'_>,
        hash: &str,
        commit: &str,
        file: &str,
        fetch: impl FnOnce(&mut fs::File) -> io::Result<()>,
    ) -> io::Result<()> {
        let (blob, link, locks) = (
            self.folder("blobs").join(hash),
            self.snapshot(commit).join(file),
            self.root.join(".locks").join(&self.name),
        );
        for folder in [blob.parent(), link.parent(), Some(&locks)].into_iter().flatten() {
            fs::create_dir_all(folder).map_err(|cause| io::Error::other(format!("{}: {cause}", folder.display())))?;
        }
        let lock = fs::File::create(locks.join(format!("{hash}.lock")))?;
        lock.lock()?;
        if hub.is_whole(&link) {
            return Ok(());
        }
        if !hub.is_whole(&blob) {
            let partial = blob.with_extension("incomplete");
            fetch(&mut fs::File::options().create(true).truncate(false).read(true).write(true).open(&partial)?)?;
            fs::rename(partial, &blob)?;
            hub.note_whole(&blob);
        }
        _ = fs::remove_file(&link);
        #[cfg(unix)]
        if std::os::unix::fs::symlink(format!("{}../../blobs/{hash}", "../".repeat(file.matches('/').count())), &link)
            .is_ok()
        {
            return Ok(());
        }
        fs::rename(blob, link)
    }
}
