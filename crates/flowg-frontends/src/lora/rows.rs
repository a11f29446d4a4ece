//! An adapter from PEFT on a GGUF file, or the other way round. Converting a model to GGUF may reorder its rows.

use flowg_ir::Constant;

use super::Base;
use crate::error::{Fault, refuse, require};
use crate::graft;

/// The architectures whose matrices are converted as they are,
const UNCHANGED: &[&str] = &["gemma2", "gemma3", "gemma4", "gpt2", "lfm2", "phi3", "qwen2", "qwen3", "qwen3moe"];
/// and those in which only the two halves of each head of queries and keys are interleaved.
const INTERLEAVED: &[&str] = &["granite", "llama", "mistral3", "smollm3"];

/// The `B` for a tensor, with its rows in the order that `base` has, from that of the other format.
pub(super) fn as_in(base: &Base, name: &str, b: &Constant) -> Result<Constant, Fault> {
    let architecture = base.architecture.as_str();
    if !UNCHANGED.contains(&architecture) && !INTERLEAVED.contains(&architecture) {
        refuse!(Unsupported, "for the {architecture} architecture, model and adapter must both be GGUF, or neither");
    }
    let count = |key| base.attention.int(key).and_then(|count| usize::try_from(count).ok());
    let heads = match name.rsplit('.').nth(1).filter(|_| INTERLEAVED.contains(&architecture)) {
        Some("attn_q") => count("head_count"),
        Some("attn_k") => count("head_count_kv").or(count("head_count")),
        Some("attn_qkv") => None,
        _ => return Ok(b.clone()),
    };
    let (rows, heads) = (b.shape()[0], heads.unwrap_or(0));
    require!(rows > 0 && rows.is_multiple_of(2 * heads), "the rows of {name:?} are not those of whole heads");
    let (size, head) = (b.data().len() / rows, rows / heads);
    let source = |at: usize| {
        if base.is_checkpoint { at % (head / 2) * 2 + at / (head / 2) } else { at % 2 * (head / 2) + at / 2 }
    };
    let row = |row: usize| &b.data()[(row / head * head + source(row % head)) * size..][..size];
    Ok(graft::like(b, b.name(), b.shape(), (0..rows).map(row).collect::<Vec<_>>().concat())?)
}
