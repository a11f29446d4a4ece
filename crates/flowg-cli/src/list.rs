//! `flowg list`.

use anyhow::Result;
use serde_json::json;

use crate::terminal::{note, print, print_json, size};

pub(crate) fn list(json: bool) -> Result<()> {
    let models = flowg_io::hub::cached_models()?;
    if json {
        let described = models
            .iter()
            .map(|model| json!({"name": model.name, "bytes": model.bytes, "path": model.path.to_string_lossy()}));
        return print_json(&described.collect());
    } else if models.is_empty() {
        note("the cache has no models; `flowg run hf:OWNER/REPO` downloads one");
    }
    let width = models.iter().map(|model| model.name.chars().count()).max().unwrap_or(0);
    models.iter().try_for_each(|model| print(format!("{:<width$}  {:>11}", model.name, size(model.bytes))))
}
