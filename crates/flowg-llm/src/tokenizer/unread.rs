//! The keys of `tokenizer.*` that a tokenizer may leave unread.

use flowg_ir::keys::{self, Reader};

use crate::entries::sampler::SUPPRESSED;

/// Features that are implemented only as being off, where they were not read.
const OFF: &[&str] = &[
    "add_space_prefix",
    "dna_auto_tags",
    "normalizer.lowercase",
    "normalizer.nfc",
    "normalizer.strip_accents",
    "remove_extra_whitespaces",
];

/// What belongs to another kind of tokenizer, to an encoder's graph, or to decoding a whole text at once.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "add_cls_token", "add_mask_token", "add_padding_token", "add_sep_token", "add_seperator_token", "add_unknown_token",
    "clean_spaces", "merges", "pre", "scores", "token_type_count",
];

const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";

/// Templates have a reader of their own, and the other key holds a copy of the tokenizer.
const OUTSIDE: &[&str] = &["tokenizer.chat_template", "tokenizer.chat_templates", "tokenizer.huggingface.json"];

pub(super) fn refuse_the_rest(reader: &Reader) -> Result<(), String> {
    OFF.iter().for_each(|key| reader.allow(&format!("tokenizer.ggml.{key}"), &[0.0]));
    if reader.metadata().text(PREPEND_SCHEME) == Some("never") {
        reader.get(PREPEND_SCHEME);
    }
    reader.allow(SUPPRESSED, &[]);
    if reader.metadata().ints(SUPPRESSED).is_some() {
        reader.get(SUPPRESSED);
    }
    reader.finish(|key| match key.strip_prefix("tokenizer.ggml.") {
        // To name a token, as for filling in code, changes nothing until a prompt asks for it.
        Some(key) => !HARMLESS.contains(&key) && !key.ends_with("_token_id") && !key.ends_with("_token_ids"),
        None => key.starts_with("tokenizer.") && !keys::is_named(key, OUTSIDE),
    })
}
