//! The models in the cache.

use std::path::{Path, PathBuf};

use super::cache::{self, Cache};
use super::files::{belongs, has_checkpoint, is_of_module, model_files};
use crate::Error;

/// A model that the cache has.
#[derive(Debug)]
pub struct CachedModel {
    /// What stands for it wherever a model is named.
    pub name: String,
    /// Its file, or the folder of a checkpoint.
    pub path: PathBuf,
    /// The size of all its files.
    pub bytes: u64,
}

fn of_snapshot(name: &str, snapshot: &Path) -> Vec<CachedModel> {
    let files = cache::files(snapshot);
    let bytes = |is_part: &dyn Fn(&str) -> bool| {
        let parts = files.iter().filter(|file| is_part(file));
        parts.filter_map(|file| Some(snapshot.join(file).metadata().ok()?.len())).sum()
    };
    let is_of_checkpoint = |file: &str| {
        is_of_module(file)
            || !file.contains('/') && [".safetensors", ".json", ".jinja"].iter().any(|end| file.ends_with(end))
    };
    let checkpoint = has_checkpoint(&files).then(|| CachedModel {
        name: name.into(),
        path: snapshot.into(),
        bytes: bytes(&is_of_checkpoint),
    });
    let others = model_files(&files).into_iter().map(|model| CachedModel {
        name: format!("{name}/{model}"),
        path: snapshot.join(model),
        bytes: bytes(&|file| belongs(file, model)),
    });
    checkpoint.into_iter().chain(others).collect()
}

/// The checkpoints and the GGUF, ONNX and `.fg` files in the cache, in the order of their names.
pub fn cached_models() -> Result<Vec<CachedModel>, Error> {
    let mut models = Vec::new();
    for (repository, cache) in Cache::all()? {
        for (revision, snapshot) in cache.snapshots() {
            let suffix = if revision == "main" { String::new() } else { format!("@{revision}") };
            models.extend(of_snapshot(&format!("hf:{repository}{suffix}"), &snapshot));
        }
    }
    models.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(models)
}
