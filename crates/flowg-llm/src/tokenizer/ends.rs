//! The tokens that end a text. Files seldom declare them all, so these are the ones that llama.cpp knows too.

use flowg_ir::keys::Reader;

use super::Result;
use super::vocabulary::{Kind, Vocabulary};

/// What ends a turn in widespread chat formats.
#[rustfmt::skip]
const SPELLINGS: &[&str] = &[
    "</s>", "<EOT>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|call|>", "<|calls|>",
    "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<|eom_id|>", "<|eot_id|>", "<|eot|>", "<|flush|>", "<|ifm|im_end|>",
    "<|im_end|>", "<|return|>", "<|tool_response>", "<｜end▁of▁sentence｜>", "[EOS]", "[EOT]", "[e~[", "_<EOT>",
];

/// Keys that declare an end, each with the spellings that stand in for it.
const DECLARED: &[(&str, &[&str])] = &[
    ("eos_token_id", &[]),
    ("eot_token_id", &[]),
    ("eom_token_id", &[]),
    ("fim_pad_token_id", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep_token_id", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep_token_id", &["<|file_sep|>", "<|plamo:file_separator|>"]),
];

/// A spelling that is no end beside all of these others: Harmony and Solar close each message of an answer with `<|end|>`,
/// and some vocabularies have `</s>` for HTML.
const EXCEPTIONS: &[(&str, &[&str])] = &[
    ("<|end|>", &["<|return|>", "<|call|>"]),
    ("<|end|>", &["<|return|>", "<|calls|>"]),
    ("<|end|>", &["<|flush|>", "<|call|>"]),
    ("<|end|>", &["<|flush|>", "<|calls|>"]),
    ("</s>", &["<|tool_response>"]),
    ("</s>", &["<|plamo:eos|>"]),
    ("</s>", &["<rfl:parameter name=\""]),
];

/// Finds the ends, and makes control tokens of those that are known by their spelling. A checkpoint's types of tokens are
/// exact, so an ordinary piece of its vocabulary is none.
pub(super) fn settle(reader: &Reader, vocabulary: &mut Vocabulary<'_>, is_checkpoint: bool) -> Result<Vec<u32>> {
    let (mut ends, mut spellings) = (Vec::new(), SPELLINGS.to_vec());
    for &(key, usual) in DECLARED {
        match vocabulary.declared(reader, key)? {
            Some(id) => ends.push(id),
            None => spellings.extend(usual),
        }
    }
    for key in ["end_token_ids", "eos_token_ids"] {
        ends.extend(vocabulary.declared_list(reader, key)?.unwrap_or_default());
    }
    // One pass over the vocabulary, whose ordinary tokens mostly fail at their first byte.
    let candidates: Vec<_> = vocabulary.iter().filter(|(_, text, _)| text.starts_with(['<', '[', '_'])).collect();
    let exists = |spelling: &&str| candidates.iter().any(|(_, text, _)| text == spelling);
    spellings
        .retain(|spelling| !EXCEPTIONS.iter().any(|(spared, others)| spared == spelling && others.iter().all(exists)));
    for (id, text, kind) in candidates {
        if spellings.contains(&text) && !(is_checkpoint && kind == Kind::Normal) {
            vocabulary.make_control(id);
            ends.push(id);
        }
    }
    Ok(ends)
}
