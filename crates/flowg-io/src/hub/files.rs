//! Which of a repository's files make up a model.

pub(super) const CONFIG: &str = "config.json";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";
/// The tag that stands for a repository's projector of images, and the word by which that file is known.
pub(super) const PROJECTOR: &str = "mmproj";
/// The encodings of a projector, the best first. Half precision loses nothing that matters.
const PROJECTOR_ENCODINGS: [&str; 4] = ["F16", "BF16", "F32", "Q8_0"];
/// How the names of GGUF files start that only draft for the model beside them.
const DRAFTS: [&str; 3] = ["dflash-", "eagle3-", "mtp-"];

/// Which model of a repository a name asks for.
#[derive(Clone, Copy)]
pub(super) enum Choice<'a> {
    Any,
    File(&'a str),
    /// A word of a GGUF file's name, such as its encoding.
    Tag(&'a str),
}

/// The stem that all parts of a split GGUF file share.
fn stem(file: &str) -> &str {
    let parts = file
        .strip_suffix(".gguf")
        .and_then(|rest| rest.rsplit_once("-of-"))
        .and_then(|(first, _)| first.rsplit_once('-'));
    parts.filter(|(_, number)| number.len() == 5 && number.parse::<u32>().is_ok()).map_or(file, |(stem, _)| stem)
}

/// Whether a file is a model, a further part of it, or its external data.
pub(super) fn belongs(file: &str, model: &str) -> bool {
    let is_data = |rest: &str| ["_data", ".data"].iter().any(|data| rest.starts_with(data));
    stem(file) == stem(model) || file.strip_prefix(model).is_some_and(is_data)
}

/// Whether a file is of a module of `sentence-transformers`, such as `1_Pooling/config.json`.
pub(super) fn is_of_module(file: &str) -> bool {
    file.split_once('/').is_some_and(|(folder, name)| {
        [CONFIG, WEIGHTS].contains(&name)
            && folder.split_once('_').is_some_and(|(place, _)| place.parse::<u8>().is_ok())
    })
}

pub(super) fn has_checkpoint(files: &[String]) -> bool {
    let has = |name: &str| files.iter().any(|file| file == name);
    has(CONFIG) && (has(WEIGHTS) || has(INDEX))
}

/// The files that are models or projectors, each by its first part.
pub(super) fn model_files(files: &[String]) -> Vec<&str> {
    let is_model = |file: &&str| [".gguf", ".onnx", ".fg"].iter().any(|ending| file.ends_with(ending));
    let mut models: Vec<_> = files.iter().map(String::as_str).filter(is_model).collect();
    models.sort_unstable();
    models.dedup_by_key(|file| stem(file));
    models
}

/// Whether `tag` is a whole word in the path of a GGUF file. `Q4_K` is none in `Q4_K_M`, nor `F16` in `BF16`.
fn has_tag(file: &str, tag: &str) -> bool {
    let (file, tag) = (file.to_ascii_lowercase(), tag.to_ascii_lowercase());
    let is_word = |(start, _): (usize, &str)| {
        !file[..start].ends_with(|c: char| c.is_ascii_alphanumeric())
            && file[start + tag.len()..].starts_with(['-', '.', '/'])
    };
    file.ends_with(".gguf") && file.match_indices(&tag).any(is_word)
}

fn listed(models: &[&str]) -> String {
    models[..models.len().min(40)].join(", ")
}

fn tagged<'a>(models: &[&'a str], tag: &str) -> Result<&'a str, String> {
    let is_draft =
        |file: &str| DRAFTS.iter().any(|start| file.rsplit('/').next().is_some_and(|name| name.starts_with(start)));
    let mut found: Vec<_> = models.iter().copied().filter(|file| has_tag(file, tag) && !is_draft(file)).collect();
    // Unsloth's dynamic encodings have the tag too, behind one of their own.
    if found.iter().any(|file| !has_tag(file, "UD")) {
        found.retain(|file| !has_tag(file, "UD"));
    }
    // Some repositories have a model both whole and split.
    found.sort_by_key(|file| (stem(file).trim_end_matches(".gguf"), file.len()));
    found.dedup_by_key(|file| stem(file).trim_end_matches(".gguf"));
    match found[..] {
        [only] => Ok(only),
        [] if models.is_empty() => Err(format!("there is no GGUF file, so none of {tag}")),
        [] => Err(format!("there is no GGUF file of {tag}; the models are {}", listed(models))),
        _ => Err(format!("several files are of {tag}; name one after a slash: {}", listed(&found))),
    }
}

/// Of a repository's files, the one that is the model, or none for a checkpoint.
pub(super) fn choose<'a>(files: &'a [String], choice: Choice<'a>) -> Result<Option<&'a str>, String> {
    let (projectors, models): (Vec<_>, Vec<_>) =
        model_files(files).into_iter().partition(|file| file.contains(PROJECTOR));
    match (choice, &models[..]) {
        (Choice::File(file), _) if files.iter().any(|known| known == file) => Ok(Some(file)),
        (Choice::File(file), []) => Err(format!("there is no file {file:?}")),
        (Choice::File(file), _) => Err(format!("there is no file {file:?}; the models are {}", listed(&models))),
        (Choice::Tag(PROJECTOR), _) => {
            let rank =
                |file: &&str| PROJECTOR_ENCODINGS.iter().position(|tag| has_tag(file, tag)).unwrap_or(usize::MAX);
            projectors.into_iter().min_by_key(rank).map(Some).ok_or("there is no mmproj file".into())
        }
        (Choice::Tag(tag), _) => tagged(&models, tag).map(Some),
        (Choice::Any, _) if has_checkpoint(files) => Ok(None),
        (Choice::Any, [only]) => Ok(Some(only)),
        (Choice::Any, []) => Err("it has no safetensors checkpoint, and no GGUF or ONNX file".into()),
        (Choice::Any, _) => {
            Err(format!("name an encoding after a colon, or one of its files after a slash: {}", listed(&models)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_a_whole_word_of_one_model() {
        let files = [
            "BF16/m-BF16-00002-of-00002.gguf",
            "BF16/m-BF16-00001-of-00002.gguf",
            "m-IQ4_K_M.gguf",
            "m-UD-Q4_K_M.gguf",
            "m-UD-Q4_K_XL.gguf",
            "m.q4_k_m.gguf",
            "m.q4_k_m-00001-of-00002.gguf",
            "mtp-m-Q4_K_M.gguf",
            "a-Q8_0.gguf",
            "b-Q8_0.gguf",
            "mmproj-BF16.gguf",
            "mmproj-F16.gguf",
            "mmproj-F32.gguf",
        ]
        .map(String::from);
        let chosen = |tag| choose(&files, Choice::Tag(tag)).map(Option::unwrap);
        assert_eq!(chosen("Q4_K_M").unwrap(), "m.q4_k_m.gguf");
        assert_eq!(chosen("UD-Q4_K_M").unwrap(), "m-UD-Q4_K_M.gguf");
        assert_eq!(chosen("q4_k_xl").unwrap(), "m-UD-Q4_K_XL.gguf");
        assert_eq!(chosen("BF16").unwrap(), "BF16/m-BF16-00001-of-00002.gguf");
        assert_eq!(chosen("mmproj").unwrap(), "mmproj-F16.gguf");
        assert!(chosen("Q8_0").unwrap_err().ends_with("a-Q8_0.gguf, b-Q8_0.gguf"));
        for absent in ["F16", "Q4_K"] {
            assert!(chosen(absent).unwrap_err().starts_with("there is no GGUF file of"));
        }
    }
}
