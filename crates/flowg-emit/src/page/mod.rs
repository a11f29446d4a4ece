//! What the page of a web folder knows beyond the plan: a title, labels, and how to prepare inputs.
//!
//! It is written to `page.json`, which `web/page-types.d.ts` describes and only the page reads.

mod labels;
mod preprocessing;
pub(crate) mod window;
mod wordpiece;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use flowg_io::{Error as FileError, Source};
use flowg_ir::{FunctionGraph, Module, Op, UnaryOp, Value as GraphValue};
use onnx_protobuf::StringStringEntryProto;
use protobuf::CodedInputStream;
use serde::Serialize;
use serde_json::Value;

use crate::web::Folder;
use crate::{Emitter, Error};
use preprocessing::Settings;
use wordpiece::WordPiece;

pub(crate) const HTML: &str = "index.html";
pub(crate) const JSON: &str = "page.json";
const TEMPLATE: &str = include_str!("../../web/index.html");
/// The keys of ONNX metadata that may hold a model's name, and its labels.
const TITLE_KEYS: [&str; 3] = ["model_name", "name", "title"];
const LABEL_KEYS: [&str; 5] = ["names", "labels", "class_names", "classes", "id2label"];
/// Field 14 of a `ModelProto`, with a length in front.
const METADATA_PROPS_TAG: u32 = 14 << 3 | 2;

/// The metadata of an ONNX model.
type Properties = BTreeMap<String, String>;

/// The page of a `wgsl` or `wasm` folder.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Page {
    /// For a module that has no name of its own.
    #[serde(skip)]
    title: Option<String>,
    labels: Vec<String>,
    is_multi_label: bool,
    /// The outputs that a sigmoid gives, which are probabilities already.
    sigmoids: Vec<String>,
    #[serde(flatten)]
    settings: Settings,
    word_piece: Option<WordPiece>,
    most_tokens: Option<i64>,
    #[serde(skip)]
    notes: Vec<String>,
}

impl Page {
    /// Reads what the file or folder `model`, and the files beside it, say about `module`. `name` is the title of a
    /// model that has none, and the file `labels` takes the place of its own labels.
    ///
    /// Nobody asked for the files beside it, so a fault in one is among the [notes](Self::notes), and no error.
    pub fn read(
        module: &Module,
        model: &Path,
        is_onnx: bool,
        name: &str,
        labels: Option<&Path>,
    ) -> Result<Self, Error> {
        let properties = if is_onnx { onnx_properties(model)? } else { Properties::new() };
        let own_name = TITLE_KEYS.iter().filter_map(|key| properties.get(*key)).find(|name| !name.trim().is_empty());
        let mut page = Self { title: Some(own_name.map_or(name, String::as_str).into()), ..Self::default() };

        for function in module.functions() {
            let outputs = function.outputs().iter().filter(|(_, value)| is_sigmoid(function, *value));
            page.sigmoids.extend(outputs.map(|(name, _)| name.clone()));
        }

        if window::has_widgets(module) && window::has_inputs(module) {
            page.notes.push("the program has inputs or reads files, so its page is not its window".into());
        }

        let config = page.companion(model, "config.json");
        page.settings.add_onnx(&properties);
        if let Some((_, preprocessor)) = page.companion(model, "preprocessor_config.json") {
            page.settings.add_preprocessor(&preprocessor);
        }
        if let Some((_, config)) = &config {
            page.settings.add_timm(&config["pretrained_cfg"]);
            page.is_multi_label = config["problem_type"] == "multi_label_classification";
        }
        page.labels = match labels {
            Some(path) => labels::from_file(path).and_then(|all| labels::fitting(all, module, path))?,
            None => page.or_note(own_labels(module, model, &properties, config.as_ref())).unwrap_or_default(),
        };

        if takes_one_text(module)
            && let Some((path, tokenizer)) = page.companion(model, "tokenizer.json")
        {
            let lacking = || FileError::new(&path, "a page has only BERT's tokenizer for such a model");
            page.word_piece = page.or_note(WordPiece::of(&tokenizer).ok_or_else(lacking));
            let positions = config.and_then(|(_, config)| config["max_position_embeddings"].as_i64());
            page.most_tokens = module.metadata().int("encoder.most_tokens").or(positions);
        }
        Ok(page)
    }

    /// What the page does without, and why.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Whether the format of that name has a page.
    pub fn is_in(format: &str) -> bool {
        ["wgsl", "wasm"].contains(&format)
    }

    /// The emitter of a format that [has a page](Self::is_in), with this one.
    pub fn emitter(self, format: &str) -> Arc<dyn Emitter> {
        Arc::new(Folder { has_kernels: format == "wgsl", page: self })
    }

    /// Writes its files in `folder`, which is going to be `destination`.
    pub(crate) fn write(&self, module: &Module, folder: &Path, destination: &Path) -> io::Result<()> {
        let own = module.metadata().text("general.name").filter(|name| !name.trim().is_empty());
        let stem = destination.file_stem().unwrap_or_default().to_string_lossy();
        let title = own.or(self.title.as_deref()).unwrap_or(&stem);
        // It stands only between tags, where no other character has a meaning.
        let escaped = title.replace('&', "&amp;").replace('<', "&lt;");
        if window::has_widgets(module) && !window::has_inputs(module) {
            window::WINDOW_FILES.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
            fs::write(folder.join(HTML), window::window_page("window-local.js"))?;
        } else {
            fs::write(folder.join(HTML), TEMPLATE.replace("{title}", &escaped))?;
        }
        fs::write(folder.join(JSON), serde_json::to_string(self)? + "\n")
    }

    fn or_note<T>(&mut self, outcome: Result<T, FileError>) -> Option<T> {
        outcome.map_err(|fault| self.notes.push(format!("{fault}; the page does without"))).ok()
    }

    /// The JSON file of that name beside the model. The Hugging Face Hub keeps those above its folder `onnx`.
    fn companion(&mut self, model: &Path, name: &str) -> Option<(PathBuf, Value)> {
        let model = std::path::absolute(model).ok()?;
        let folder = if model.is_dir() { &model } else { model.parent()? };
        let above = folder.parent().filter(|_| folder.ends_with("onnx"));
        let path = [folder].into_iter().chain(above).map(|folder| folder.join(name)).find(|path| path.is_file())?;
        let value = self.or_note(read_json(&path))?;
        Some((path, value))
    }
}

fn is_sigmoid(function: &FunctionGraph, mut value: GraphValue) -> bool {
    while let Some(node) = function.producer(value) {
        match node.op() {
            Op::Cast(_) | Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. } => value = node.operands()[0],
            op => return matches!(op, Op::Unary(UnaryOp::Sigmoid)),
        }
    }
    false
}

/// Whether it is an export of Transformers, or an encoder that takes a text as it is.
fn takes_one_text(module: &Module) -> bool {
    let metadata = module.metadata();
    let is_plain_encoder = metadata.text("encoder.default_prompt") == Some("")
        && ["encoder.lowercases", "encoder.scores_pairs"].iter().all(|key| metadata.bool(key) == Some(false));
    let mut inputs = module.functions().iter().flat_map(|function| function.inputs());
    is_plain_encoder || inputs.any(|(name, _)| name == "input_ids")
}

fn read_json(path: &Path) -> Result<Value, FileError> {
    serde_json::from_str(&Source::map(path)?.text()?).map_err(|cause| FileError::new(path, cause))
}

/// The labels in the model's metadata, or else in its `config.json`.
fn own_labels(
    module: &Module,
    model: &Path,
    properties: &Properties,
    config: Option<&(PathBuf, Value)>,
) -> Result<Vec<String>, FileError> {
    if let Some((key, text)) = LABEL_KEYS.iter().find_map(|key| properties.get_key_value(*key)) {
        let all =
            labels::from_text(text).map_err(|cause| FileError::new(model, format!("metadata {key:?}: {cause}")))?;
        return labels::fitting(all, module, model);
    }
    let Some((path, listed)) = config.and_then(|(path, config)| Some((path, labels::in_config(config)?))) else {
        return Ok(Vec::new());
    };
    let all = labels::from_json(listed).map_err(|cause| FileError::new(path, cause))?;
    // Transformers makes these up, even for a model that is no classifier.
    if all.iter().all(|label| label.starts_with("LABEL_")) {
        Ok(Vec::new())
    } else {
        labels::fitting(all, module, path)
    }
}

/// Steps over the graph, so that no weight is read.
fn onnx_properties(path: &Path) -> Result<Properties, FileError> {
    let source = Source::map(path)?;
    let read = || -> protobuf::Result<Properties> {
        let (mut stream, mut properties) = (CodedInputStream::from_bytes(source.bytes()), Properties::new());
        while let Some(tag) = stream.read_raw_tag_or_eof()? {
            if tag == METADATA_PROPS_TAG {
                let entry: StringStringEntryProto = stream.read_message()?;
                properties.insert(entry.key, entry.value);
            } else {
                protobuf::rt::skip_field_for_tag(tag, &mut stream)?;
            }
        }
        Ok(properties)
    };
    read().map_err(|cause| FileError::new(path, cause))
}
