//! `/tokenize` and `/detokenize`, in the forms of both llama-server and vLLM, and how an answer names a token.

use flowg_llm::Tokenizer;
use serde_json::{Value, json};

use super::{Asked, messages};
use crate::fields::Fields;
use crate::refusal::{Checked, Refusal};

const MAX_TEXT_BYTES: usize = 4 << 20;
const MAX_TOKENS: usize = 1 << 20;

/// The bytes of a token, which for a control token are those of its spelling.
pub(super) fn bytes_of(tokenizer: &Tokenizer, id: u32) -> Vec<u8> {
    match tokenizer.spelling(id) {
        Some(spelling) if tokenizer.is_control(id) => spelling.into(),
        _ => tokenizer.token_bytes(id),
    }
}

/// Those as text. A token that is part of a character is written as OpenAI does, such as `bytes:\xe2\x82`.
pub(super) fn name_of(tokenizer: &Tokenizer, id: u32) -> String {
    String::from_utf8(bytes_of(tokenizer, id)).unwrap_or_else(|cause| {
        cause.as_bytes().iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}"))
    })
}

/// The tokens of a field's text, with none added.
pub(super) fn encode(tokenizer: &Tokenizer, field: &str, text: &str, parses_special: bool) -> Checked<Vec<u32>> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(Refusal::of_field(field, format!("has more than {MAX_TEXT_BYTES} bytes")));
    }
    tokenizer
        .try_encode(text, parses_special)
        .map_err(|cause| Refusal::of_field(field, format!("cannot be tokenized: {cause}")))
}

/// The text of tokens, with the spellings of control tokens.
pub(super) fn decode(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    let run = |run: &[u32]| match tokenizer.is_control(run[0]) {
        true => name_of(tokenizer, run[0]),
        false => tokenizer.decode(run),
    };
    ids.chunk_by(|&a, &b| !tokenizer.is_control(a) && !tokenizer.is_control(b)).map(run).collect()
}

/// llama-server's field is `content`, and it adds no token unless it is asked to. vLLM's is `prompt`, and it does.
fn text_tokens(tokenizer: &Tokenizer, body: &mut Fields<'_>) -> Checked<Vec<u32>> {
    let field = if body.has("prompt") { "prompt" } else { "content" };
    let text = body.required_text(field)?;
    let tokens = encode(tokenizer, field, &text, body.flag("parse_special")? != Some(false))?;
    let adds = body.flag("add_special")?.or(body.flag("add_special_tokens")?).unwrap_or(field == "prompt");
    Ok(if adds { tokenizer.framed(tokens) } else { tokens })
}

pub(super) fn tokenize(asked: &Asked<'_>, mut body: Fields<'_>) -> Checked<Value> {
    let tokenizer = &*asked.served.tokenizer;
    let tokens = match body.has("messages") {
        true => messages::read(&mut body, asked.served)?.tokens(asked)?,
        false => text_tokens(tokenizer, &mut body)?,
    };
    let mut answer = json!({"tokens": tokens, "count": tokens.len(), "max_model_len": asked.served.engine.context()});
    let (has_pieces, has_spellings) =
        (body.flag("with_pieces")? == Some(true), body.flag("return_token_strs")? == Some(true));
    if has_pieces && tokens.len() > MAX_TOKENS {
        return Err(body.refusal("with_pieces", format!("is for at most {MAX_TOKENS} tokens")));
    } else if has_pieces {
        let piece =
            |id| String::from_utf8(bytes_of(tokenizer, id)).map_or_else(|cause| cause.as_bytes().into(), Value::from);
        answer["tokens"] = tokens.iter().map(|&id| json!({"id": id, "piece": piece(id)})).collect();
    }
    answer["token_strs"] =
        has_spellings.then(|| Vec::from_iter(tokens.iter().map(|&id| tokenizer.spelling(id)))).into();
    body.pass(&["model"]);
    body.finish(&[]).map(|()| answer)
}

pub(super) fn detokenize(asked: &Asked<'_>, mut body: Fields<'_>) -> Checked<Value> {
    let (tokenizer, size) = (&*asked.served.tokenizer, asked.served.tokenizer.vocabulary_size());
    let kind = format!("a list of up to {MAX_TOKENS} token ids below {size}");
    let is_valid = |ids: &Vec<u32>| ids.len() <= MAX_TOKENS && ids.iter().all(|&id| (id as usize) < size);
    let ids = body.checked("tokens", &kind, |ids| Some(ids).filter(is_valid))?;
    let text = decode(tokenizer, &ids.ok_or_else(|| body.refusal("tokens", "is missing"))?);
    body.pass(&["model"]);
    body.finish(&[]).map(|()| json!({"content": text, "prompt": text}))
}
