//! What `transformers` lays over `tokenizer.json`: `tokenizer_config.json`, the older files that it replaced, and the
//! chat template.

use std::collections::BTreeMap;
use std::path::Path;

use flowg_ir::Bytes;
use serde_json::Value;

use super::vocabulary::{AddedToken, Vocabulary};
use crate::checkpoint::json::Object;
use crate::error::{Error, Fault, InFile, Result, refuse};

/// The special tokens that every tokenizer may have, in the order in which new ones get their ids.
const NAMES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const END: &str = "<|endoftext|>";
/// The special tokens that a class has unless they are named.
const CLASS_TOKENS: &[(&str, &[(&str, &str)])] = &[
    ("GPT2Tokenizer", &[("bos_token", END), ("eos_token", END), ("unk_token", END)]),
    ("LlamaTokenizer", &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")]),
    ("Qwen2Tokenizer", &[("eos_token", END), ("pad_token", END), ("unk_token", END)]),
];

/// Settings of batches, of loading, and of calls that generating does not make. Beside `tokenizer.json`, its
/// post-processor alone says which tokens frame a text.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "add_bos_token", "add_eos_token", "add_special_tokens", "backend", "cache_dir", "clean_up_tokenization_spaces",
    "device_map", "errors", "from_slow", "is_local", "local_files_only", "max_len", "max_length", "merges_file",
    "model_input_names", "model_max_length", "model_type", "pad_to_multiple_of", "pad_token_type_id", "padding*",
    "processor_class", "response_*", "return_*", "sanitize_control_tokens", "sp_model_kwargs",
    "spaces_between_special_tokens", "special_tokens_map_file", "stride", "suffix_first", "token", "tokenizer_file",
    "torch_dtype", "trim_offsets", "truncation*", "trust_remote_code", "use_auth_token", "use_default_system_prompt",
    "use_fast", "vocab_file", "vocab_size",
];

/// The normalizer and the pre-tokenizer that a class puts in place of the file's.
#[derive(Default)]
pub(super) enum ClassStages {
    #[default]
    OfTheFile,
    Llama {
        prepend_scheme: &'static str,
    },
    Bert {
        lowercase: bool,
        strip_accents: Option<bool>,
        handle_chinese_chars: bool,
    },
    /// Of XLM-RoBERTa and T5.
    Unigram,
}

#[derive(Default)]
pub(super) struct Settings {
    /// In the order of their ids.
    pub(super) added: Vec<AddedToken>,
    /// A name that is null has none, whatever the class.
    named: BTreeMap<String, Option<AddedToken>>,
    unnamed: Vec<AddedToken>,
    class: String,
    pub(super) stages: ClassStages,
    pub(super) template: Option<String>,
}

/// The template for chats without tools, of one or of a list of named ones.
fn template(file: &mut Object<'_>) -> Result<Option<String>, Fault> {
    let Some(named) = file.peek("chat_template").as_array().cloned() else { return file.text("chat_template") };
    file.take("chat_template");
    match named.iter().find(|one| one["name"] == "default").and_then(|one| one["template"].as_str()) {
        Some(text) => Ok(Some(text.into())),
        None => refuse!(
            Unsupported,
            "no \"chat_template\" is named \"default\"; --ignore-key chat_template leaves them out"
        ),
    }
}

impl Settings {
    /// `tokenizer` is only looked at.
    pub(super) fn read(folder: &Path, config: &Object<'_>, tokenizer: &Object<'_>, ignored: &[String]) -> Result<Self> {
        let mut settings = Self::default();
        let mut read = |name: &str, take: &mut dyn FnMut(&mut Self, &mut Object<'_>) -> Result<(), Fault>| {
            let path = folder.join(name);
            let mut file = Object::read_optional(&path, ignored)?;
            take(&mut settings, &mut file).and_then(|()| file.finish()).map_err(|fault| fault.in_file(&path))
        };
        let mut lists_added_tokens = false;
        read("tokenizer_config.json", &mut |settings, file| {
            lists_added_tokens = file.peek("added_tokens_decoder").is_object();
            settings.take_class(file, config, tokenizer)?;
            settings.take_config(file)
        })?;
        if !lists_added_tokens {
            read("special_tokens_map.json", &mut Self::take_special_tokens)?;
            read("added_tokens.json", &mut |settings, file| settings.take_added_ids(file, tokenizer))?;
        }
        read("chat_template.json", &mut |settings, file| {
            settings.template = settings.template.take().or(template(file)?);
            Ok(())
        })?;
        let path = folder.join("chat_template.jinja");
        if path.symlink_metadata().is_ok() {
            let file = Bytes::map(&path).map_err(Error::Unreadable)?;
            let text = str::from_utf8(&file).map_err(|cause| Fault::Malformed(cause.to_string()).in_file(&path))?;
            settings.template = Some(text.trim_start_matches('\u{feff}').into());
        }
        Ok(settings)
    }

    fn take_class(&mut self, file: &mut Object<'_>, config: &Object<'_>, tokenizer: &Object<'_>) -> Result<(), Fault> {
        let model_type = config.peek("model_type").as_str().unwrap_or_default();
        let is_mistral = matches!(model_type, "ministral" | "ministral3" | "mistral" | "mistral3" | "mixtral");
        let stated = file.text("tokenizer_class")?;
        self.class = match (stated.as_deref().or(config.peek("tokenizer_class").as_str()), model_type) {
            _ if is_mistral => "",
            // For these too `transformers` takes the file as it is, whichever class it names.
            (_, "glm4_moe" | "glm4_moe_lite" | "olmo2" | "olmo3" | "phi3") => "",
            _ if model_type.starts_with("granite") => "",
            (Some(class), _) => class.trim_end_matches("Fast"),
            (None, "gpt2") => "GPT2Tokenizer",
            (None, _) if model_type.starts_with("qwen") => "Qwen2Tokenizer",
            (None, "bert") => "BertTokenizer",
            (None, "roberta") => "RobertaTokenizer",
            (None, "xlm-roberta") => "XLMRobertaTokenizer",
            (None, _) => "",
        }
        .into();
        let is_legacy = file.flag("legacy")? == Some(true);
        let kind = super::model_type(tokenizer.peek("model"));
        match &*self.class {
            "LlamaTokenizer" if tokenizer.peek("model")["byte_fallback"] == true => {
                let scheme = if is_legacy { "always" } else { "first" };
                let prepend_scheme = if file.flag("add_prefix_space")? == Some(false) { "never" } else { scheme };
                self.stages = ClassStages::Llama { prepend_scheme };
            }
            "BertTokenizer" | "DistilBertTokenizer" | "ElectraTokenizer" | "MPNetTokenizer" if kind == "WordPiece" => {
                self.stages = ClassStages::Bert {
                    lowercase: file.flag("do_lower_case")?.unwrap_or(true),
                    strip_accents: file.flag("strip_accents")?,
                    handle_chinese_chars: file.flag("tokenize_chinese_chars")?.unwrap_or(true),
                };
            }
            "T5Tokenizer" | "XLMRobertaTokenizer" if kind == "Unigram" => {
                file.allow("add_prefix_space", true);
                self.stages = ClassStages::Unigram;
            }
            "GPT2Tokenizer" | "Qwen2Tokenizer" | "RobertaTokenizer" => file.allow("add_prefix_space", false),
            _ => file.pass(&["add_prefix_space"]),
        }
        if kind != "BPE" {
            // Encoders of any class have inherited these from BERT's, and T5's further tokens are in the file.
            file.pass(&["do_basic_tokenize", "do_lower_case", "extra_ids", "strip_accents", "tokenize_chinese_chars"]);
        }
        // It asks for Tekken's pattern in place of an older one, which knows no case.
        let has_older_pattern = is_mistral && !tokenizer.peek("pre_tokenizer").to_string().contains("{Lu}");
        file.allow("fix_mistral_regex", false);
        file.allow("fix_mistral_regex", !has_older_pattern);
        Ok(())
    }

    fn take_config(&mut self, file: &mut Object<'_>) -> Result<(), Fault> {
        let mut added = BTreeMap::new();
        if let Value::Object(listed) = file.take("added_tokens_decoder") {
            for (id, value) in listed {
                let id: u64 = id.parse().map_err(|_| file.wrong("added_tokens_decoder", "a table by ids"))?;
                added.insert(id, AddedToken::read(file, "added_tokens_decoder", value, false)?);
            }
        }
        self.added = added.into_values().collect();
        self.template = template(file)?;
        ["do_lower_case", "remove_space", "split_special_tokens"].into_iter().for_each(|key| file.allow(key, false));
        // Publishers' notes, which `transformers` does not read. The pattern that counts is in `tokenizer.json`.
        file.pass(&["fast", "max_pixels", "min_pixels", "pretokenize_regex"]);
        file.pass(HARMLESS);
        self.take_special_tokens(file)
    }

    fn take_special_tokens(&mut self, file: &mut Object<'_>) -> Result<(), Fault> {
        let is_token = |value: &Value| value.is_null() || value.is_string() || value["content"].is_string();
        let mut named = Vec::new();
        for key in file.keys().into_iter().filter(|key| key.ends_with("_token")) {
            if is_token(file.peek(&key)) {
                named.push((file.take(&key), key));
            }
        }
        for key in ["additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"] {
            match file.take(key) {
                Value::Object(more) => named.extend(more.into_iter().map(|(name, value)| (value, name))),
                Value::Array(more) => {
                    for value in more {
                        self.unnamed.push(AddedToken::read(file, key, value, true)?);
                    }
                }
                Value::Null => {}
                _ => return Err(file.wrong(key, "a list of tokens")),
            }
        }
        for (value, name) in named {
            let token = (!value.is_null()).then(|| AddedToken::read(file, &name, value, true)).transpose()?;
            self.named.insert(name, token);
        }
        Ok(())
    }

    /// `added_tokens.json` has only spellings and ids, and yields to `tokenizer.json`.
    fn take_added_ids(&mut self, file: &mut Object<'_>, tokenizer: &Object<'_>) -> Result<(), Fault> {
        let mut added = BTreeMap::new();
        for text in file.keys() {
            let is_special = self.special_tokens().any(|token| token.text == text);
            added.insert(file.integer(&text)?, AddedToken::new(text, is_special));
        }
        for token in tokenizer.peek("added_tokens").as_array().into_iter().flatten() {
            added.remove(&token["id"].as_i64());
        }
        self.added = added.into_values().collect();
        Ok(())
    }

    /// In the order in which new ones get their ids.
    pub(super) fn special_tokens(&self) -> impl Iterator<Item = &AddedToken> {
        let others = self.named.iter().filter(|(name, _)| !NAMES.contains(&name.as_str())).map(|(_, token)| token);
        NAMES.iter().filter_map(|name| self.named.get(*name)).chain(others).flatten().chain(&self.unnamed)
    }

    /// The spellings that a chat template knows by name.
    pub(super) fn named(&self, vocabulary: &Vocabulary) -> BTreeMap<String, String> {
        let of_class = CLASS_TOKENS.iter().filter(|(class, _)| *class == self.class).flat_map(|(_, tokens)| *tokens);
        let implied =
            of_class.filter(|(name, text)| !self.named.contains_key(*name) && vocabulary.find(text).is_some());
        let stated = self.named.iter().filter_map(|(name, token)| Some((name.clone(), token.as_ref()?.text.clone())));
        implied.map(|&(name, text)| (name.into(), text.into())).chain(stated).collect()
    }
}
