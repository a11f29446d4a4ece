//! What `web/page-wordpiece.js` needs of a `tokenizer.json` to give the same ids.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// BERT's tokenizer.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WordPiece {
    vocabulary: BTreeMap<String, u64>,
    /// Tokens that are found in the text before it is normalized.
    added: BTreeMap<String, u64>,
    /// What marks a piece that does not start its word.
    prefix: String,
    longest_word: u64,
    lowercases: bool,
    strips_accents: bool,
    unknown: u64,
    padding: u64,
    /// The tokens before a text, and behind it.
    frame: [u64; 2],
}

impl WordPiece {
    /// `None` if the tokenizer has a stage that the page lacks.
    pub(super) fn of(tokenizer: &Value) -> Option<Self> {
        let (model, normalizer) = (&tokenizer["model"], &tokenizer["normalizer"]);
        let is_bert = normalizer["type"] == "BertNormalizer"
            && normalizer["clean_text"] == true
            && normalizer["handle_chinese_chars"] == true
            && tokenizer["pre_tokenizer"]["type"] == "BertPreTokenizer";
        if !is_bert {
            return None;
        }
        let added_token = |token: &Value| {
            let is_plain = token["normalized"] == false && token["single_word"] == false;
            Some((token["content"].as_str()?.to_owned(), token["id"].as_u64().filter(|_| is_plain)?))
        };
        let lowercases = normalizer["lowercase"].as_bool()?;
        Some(Self {
            vocabulary: BTreeMap::deserialize(&model["vocab"]).ok()?,
            added: tokenizer["added_tokens"].as_array()?.iter().map(added_token).collect::<Option<_>>()?,
            prefix: model["continuing_subword_prefix"].as_str()?.into(),
            longest_word: model["max_input_chars_per_word"].as_u64()?,
            lowercases,
            strips_accents: normalizer["strip_accents"].as_bool().unwrap_or(lowercases),
            unknown: model["vocab"][model["unk_token"].as_str()?].as_u64()?,
            padding: tokenizer["padding"]["pad_id"].as_u64().or(model["vocab"]["[PAD]"].as_u64()).unwrap_or(0),
            frame: frame(&tokenizer["post_processor"])?,
        })
    }
}

fn frame(processor: &Value) -> Option<[u64; 2]> {
    if processor["type"] == "BertProcessing" || processor["type"] == "RobertaProcessing" {
        return Some([processor["cls"][1].as_u64()?, processor["sep"][1].as_u64()?]);
    }
    let [first, _, last] = processor["single"].as_array()?.as_slice() else { return None };
    let id = |piece: &Value| {
        let ids = &processor["special_tokens"][piece["SpecialToken"]["id"].as_str()?]["ids"];
        ids[0].as_u64().filter(|_| ids[1].is_null() && piece["SpecialToken"]["type_id"] == 0)
    };
    Some([id(first)?, id(last)?])
}
