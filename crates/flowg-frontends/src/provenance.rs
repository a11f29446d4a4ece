//! Keys that say where a model came from, and so never bear on what it computes.

/// The first word of a key, where a tool keeps its notes under it.
#[rustfmt::skip]
const GROUPS: &[&str] = &[
    "bartowski", "imatrix", "mergekit", "metadata", "modelspec", "mradermacher", "provenance", "quantize", "quantizer",
    "training", "unsloth",
];

/// Words that mark a note, in the last part of a key.
#[rustfmt::skip]
const WORDS: &[&str] = &[
    "author", "authors", "calibration", "checksum", "comment", "comments", "commit", "converted", "converter",
    "copyright", "created", "creator", "dataset", "datasets", "date", "description", "homepage", "imatrix", "licence",
    "license", "note", "notes", "quantizer", "repo", "repository", "revision", "sha256", "timestamp", "url", "uuid",
    "version",
];

/// Endings that mark one.
const ENDINGS: &[&str] =
    &["base_model", "model_id", "model_name", "name_or_path", "quantized_at", "quantized_by", "trained_by"];

pub(crate) fn is_provenance(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    let (first, last) = (key.split(['.', '_']).next().unwrap_or(&key), key.rsplit('.').next().unwrap_or(&key));
    GROUPS.contains(&first)
        || last.split(['_', '-']).any(|word| WORDS.contains(&word))
        || ENDINGS.iter().any(|ending| key.ends_with(ending))
}
