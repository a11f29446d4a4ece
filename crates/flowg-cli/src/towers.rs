//! Finding a language model's vision tower.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use flowg_llm::{LanguageModel, VisionTower};

use crate::options::Execution;
use crate::terminal::note;

/// How the names of one tower's files end. Of several, the first is taken.
const ENCODINGS: [&str; 4] = ["bf16", "f16", "f32", "q8_0"];

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| *folder != "").unwrap_or(".".as_ref())
}

/// The `mmproj` files in a folder, each with its name without the encoding, in the order in which they are preferred.
fn mmproj_files(folder: &Path) -> Vec<(String, PathBuf)> {
    let described = |path: PathBuf| {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let stem = name.strip_suffix(".gguf").filter(|stem| stem.contains("mmproj"))?;
        let rank = ENCODINGS.iter().position(|encoding| stem.ends_with(encoding));
        Some((stem[..stem.len() - rank.map_or(0, |rank| ENCODINGS[rank].len())].to_owned(), rank, path))
    };
    let mut files =
        Vec::from_iter(folder.read_dir().into_iter().flatten().filter_map(|entry| described(entry.ok()?.path())));
    files.sort();
    files.into_iter().map(|(name, _, path)| (name, path)).collect()
}

/// The one tower beside a GGUF file that suits it.
fn beside(model: &Path, open: impl Fn(&Path) -> Result<VisionTower>) -> Result<VisionTower> {
    let (mut found, mut refusals) = (Vec::<(String, PathBuf, VisionTower)>::new(), String::new());
    for (name, path) in mmproj_files(folder_of(model)) {
        match open(&path) {
            Ok(_) if found.last().is_some_and(|(last, ..)| *last == name) => {}
            Ok(tower) => found.push((name, path, tower)),
            Err(cause) => refusals += &format!("\n{cause}"),
        }
    }
    let listed = Vec::from_iter(found.iter().map(|(_, path, _)| path.display().to_string())).join(", ");
    match found.pop() {
        None => bail!(
            "{}: no mmproj file beside it suits it; name its vision tower with --mmproj{refusals}",
            model.display()
        ),
        Some(_) if !found.is_empty() => {
            bail!("{}: several files could be its vision tower; name one with --mmproj: {listed}", model.display())
        }
        Some((.., tower)) => {
            note(format!("the vision tower is {listed}"));
            Ok(tower)
        }
    }
}

/// The tower in `mmproj`, or else a checkpoint's own, or the one that lies with a GGUF file.
pub(crate) fn find(execution: &Execution, mmproj: Option<&Path>, model: &LanguageModel) -> Result<VisionTower> {
    let open = |path: &Path| Ok(VisionTower::new(execution.open_tower(path)?, model)?);
    let own = Path::new(model.model().name());
    match mmproj {
        Some(path) => open(path),
        None if model.model().format() == "safetensors" => open(own),
        None if let Some(name) = execution.model.to_str().and_then(flowg_io::hub::projector_of) => open(name.as_ref()),
        None => beside(own, open),
    }
}

/// Whether there is a tower for [`find`] to try, which decides how the language model is read.
#[cfg(feature = "server")]
pub(crate) fn is_likely(execution: &Execution) -> Result<bool> {
    let own = execution.locate()?;
    Ok(if own.is_dir() {
        execution.open_tower(&own).is_ok()
    } else if !own.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf")) {
        false
    } else if let Some(name) = execution.model.to_str().and_then(flowg_io::hub::projector_of) {
        execution.open_tower(name.as_ref()).is_ok()
    } else {
        !mmproj_files(folder_of(&own)).is_empty()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_that_differ_in_their_encoding_have_one_name() {
        let folder = tempfile::tempdir().unwrap();
        for name in
            ["mmproj-a-Q8_0.gguf", "a.gguf", "mmproj-a-F16.gguf", "b.mmproj.GGUF", "mmproj-a-BF16.gguf", "mmproj"]
        {
            std::fs::write(folder.path().join(name), "").unwrap();
        }
        let found = mmproj_files(folder.path())
            .into_iter()
            .map(|(name, path)| format!("{name} {}", path.file_name().unwrap().display()));
        let expected = [
            "b.mmproj b.mmproj.GGUF",
            "mmproj-a- mmproj-a-BF16.gguf",
            "mmproj-a- mmproj-a-F16.gguf",
            "mmproj-a- mmproj-a-Q8_0.gguf",
        ];
        assert_eq!(Vec::from_iter(found), expected);
    }
}
