//! What `sentence-transformers` lays over a checkpoint: the modules behind the transformer, prompts, and a text's length.

use std::path::{Component, Path};

use flowg_ir::{Bytes, Module};
use serde_json::Value;

use super::json::Object;
use super::named::{self, size};
use super::{CONFIG, defer};
use crate::contract::Contract;
use crate::encoder::{Encoding, Head, Pooling, Step, Tensors, decoder};
use crate::error::{Error, Fault, InFile, Result, refuse};
use crate::gguf::Options;
use crate::layers::{self, Activation, MAX_SIZE};

const MODULES: &str = "modules.json";
const MAX_MODULES: usize = 64;

/// Each pooling, its name, and its flag in older files, in the order in which those stand side by side.
const POOLINGS: &[(Pooling, &str, &str)] = &[
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
];

#[derive(Default)]
pub(super) struct Sentence {
    /// Empty unless a module pools.
    pub(super) poolings: Vec<Pooling>,
    steps: Vec<Step>,
    tensors: Tensors,
    encoding: Encoding,
    /// The length of a text as `sentence-transformers` has it, and as the tokenizer does.
    stated_length: Option<usize>,
    tokenizer_length: Option<usize>,
    /// What a score goes through, if that is stated.
    score_activation: Option<Activation>,
    truncation: Option<usize>,
}

/// The activation of a class of PyTorch, whose name `key` holds.
fn torch_activation(key: &str, class: &str) -> Result<Activation, Fault> {
    let known: Option<Activation> = match class.strip_prefix("torch.nn.").and_then(|path| path.rsplit('.').next()) {
        Some("Identity") => Some(|x| x),
        Some("Sigmoid") => Some(|x| x.sigmoid()),
        Some(name @ ("GELU" | "ReLU" | "SiLU" | "Tanh")) => layers::activation(&name.to_lowercase()),
        _ => None,
    };
    known.ok_or_else(|| Fault::Unsupported(format!("{key:?} is {class:?}, which is not supported")))
}

fn optional_size(file: &mut Object<'_>, key: &str) -> Result<Option<usize>, Fault> {
    if file.peek(key).is_null() { Ok(None) } else { size(file, key, 1).map(Some) }
}

/// Lets `take` read a file that may be absent, and refuses the keys that it leaves.
fn read_file(path: &Path, ignored: &[String], take: impl FnOnce(&mut Object<'_>) -> Result<(), Fault>) -> Result<()> {
    let mut file = Object::read_optional(path, ignored)?;
    take(&mut file).and_then(|()| file.finish()).map_err(|fault| fault.in_file(path))
}

/// The class and the folder of each module behind the transformer.
fn modules(file: &[u8]) -> Result<Vec<(String, String)>, Fault> {
    let listed: Vec<Value> = serde_json::from_slice(file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file))
        .map_err(|cause| Fault::Malformed(format!("it is not a list in JSON: {cause}")))?;
    if listed.len() > MAX_MODULES {
        refuse!(Unsupported, "it has more than {MAX_MODULES} modules");
    }
    let mut modules = Vec::new();
    for (place, module) in listed.iter().enumerate() {
        let (Some(class), Some(folder)) = (module["type"].as_str(), module["path"].as_str()) else {
            refuse!(Malformed, "module {place} lacks its \"type\" or its \"path\"");
        };
        let is_inside = Path::new(folder).components().all(|part| matches!(part, Component::Normal(_)));
        match (place, class.strip_prefix("sentence_transformers.").and_then(|path| path.rsplit('.').next())) {
            (0, Some("Transformer")) if folder.is_empty() => {}
            (1, Some(name @ "Pooling")) | (2.., Some(name @ ("Dense" | "Dropout" | "LayerNorm" | "Normalize")))
                if is_inside =>
            {
                modules.push((name.into(), folder.into()));
            }
            _ => refuse!(Unsupported, "module {place}, {class:?} in {folder:?}, is not supported"),
        }
    }
    Ok(modules)
}

impl Sentence {
    /// `config` is only looked at.
    pub(super) fn read(folder: &Path, config: &Object<'_>, ignored: &[String]) -> Result<Self> {
        let mut sentence = Self::default();
        let stated = config.peek("sentence_transformers")["activation_fn"].as_str();
        if let Some(class) = stated.or(config.peek("sbert_ce_default_activation_function").as_str()) {
            let activation = torch_activation("activation_fn", class);
            sentence.score_activation = Some(activation.map_err(|fault| fault.in_file(&folder.join(CONFIG)))?);
        }
        read_file(&folder.join("tokenizer_config.json"), ignored, |file| sentence.take_tokenizer(file))?;
        read_file(&folder.join("sentence_bert_config.json"), ignored, |file| sentence.take_transformer(file))?;
        read_file(&folder.join("config_sentence_transformers.json"), ignored, |file| sentence.take_model(file))?;
        let path = folder.join(MODULES);
        if path.symlink_metadata().is_ok() {
            let file = Bytes::map(&path).map_err(Error::Unreadable)?;
            for (class, name) in modules(&file).map_err(|fault| fault.in_file(&path))? {
                sentence.add_module(&class, &folder.join(name), ignored)?;
            }
        }
        Ok(sentence)
    }

    fn take_tokenizer(&mut self, file: &mut Object<'_>) -> Result<(), Fault> {
        let length = file.peek("model_max_length").as_u64().filter(|length| (1..=MAX_SIZE as u64).contains(length));
        self.tokenizer_length = length.map(|length| length as usize);
        file.allow("truncation_side", "right");
        // The tokenizer answers for the others.
        file.keys().into_iter().filter(|key| key != "truncation_side").for_each(|key| _ = file.take(&key));
        Ok(())
    }

    fn take_transformer(&mut self, file: &mut Object<'_>) -> Result<(), Fault> {
        self.stated_length = optional_size(file, "max_seq_length")?;
        self.encoding.lowercases = file.flag("do_lower_case")? == Some(true);
        for (task, output, name) in [
            ("feature-extraction", "last_hidden_state", "token_embeddings"),
            ("sequence-classification", "logits", "scores"),
        ] {
            file.allow("transformer_task", task);
            file.allow(
                "modality_config",
                serde_json::json!({"text": {"method": "forward", "method_output_name": output}}),
            );
            file.allow("module_output_name", name);
        }
        file.pass(&["unpad_inputs"]);
        Ok(())
    }

    fn take_model(&mut self, file: &mut Object<'_>) -> Result<(), Fault> {
        let mut prompts = file.object("prompts")?;
        for name in prompts.keys() {
            let text = prompts.text(&name)?.unwrap_or_default();
            self.encoding.prompts.push((name, text));
        }
        if let Some(name) = file.text("default_prompt_name")? {
            let prompt = self.encoding.prompts.iter().find(|(known, _)| *known == name);
            self.encoding.default_prompt =
                prompt.ok_or_else(|| file.wrong("default_prompt_name", "among the prompts"))?.1.clone();
        }
        if let Some(class) = file.text("activation_fn")? {
            self.score_activation = Some(torch_activation("activation_fn", &class)?);
        }
        self.truncation = optional_size(file, "truncate_dim")?;
        self.encoding.scores_pairs = file.peek("model_type") == "CrossEncoder";
        ["CrossEncoder", "SentenceTransformer"].into_iter().for_each(|kind| file.allow("model_type", kind));
        file.pass(&["keep_in_fp32_modules", "similarity_fn_name"]);
        Ok(())
    }

    fn take_pooling(&mut self, file: &mut Object<'_>) -> Result<(), Fault> {
        for &(pooling, _, flag) in POOLINGS {
            self.poolings.extend((file.flag(flag)? == Some(true)).then_some(pooling));
        }
        let named = |name: &Value| POOLINGS.iter().find(|known| name == known.1).map(|known| known.0);
        let listed = match file.take("pooling_mode") {
            Value::Null if self.poolings.is_empty() => Some(vec![Pooling::Mean]),
            Value::Null => Some(self.poolings.clone()),
            Value::Array(names) if (1..=POOLINGS.len()).contains(&names.len()) => names.iter().map(named).collect(),
            name => named(&name).map(|pooling| vec![pooling]),
        };
        self.poolings = listed.ok_or_else(|| file.wrong("pooling_mode", "a mode of pooling, or a list of them"))?;
        self.encoding.skips_prompt = file.flag("include_prompt")? == Some(false);
        file.pass(&["embedding_dimension", "word_embedding_dimension"]);
        Ok(())
    }

    fn take_dense(&mut self, file: &mut Object<'_>, name: String) -> Result<(), Fault> {
        const ACTIVATION: &str = "activation_function";
        let activation = torch_activation(ACTIVATION, &file.text(ACTIVATION)?.unwrap_or("torch.nn.Tanh".into()))?;
        let outputs = optional_size(file, "out_features")?.ok_or_else(|| file.missing("out_features"))?;
        let residual = file.flag("use_residual")? == Some(true);
        file.allow("bias", self.tensors.contains_key(&format!("{name}.bias")));
        file.allow("module_output_name", "scores");
        file.pass(&["in_features"]);
        self.steps.push(Step::Dense { name, outputs, activation, residual });
        Ok(())
    }

    fn add_module(&mut self, class: &str, folder: &Path, ignored: &[String]) -> Result<()> {
        let (name, path) = (format!("module.{}", self.steps.len()), folder.join(CONFIG));
        if matches!(class, "Dense" | "LayerNorm") {
            let own = |tensor: &str| tensor.trim_start_matches("linear.").trim_start_matches("norm.").to_owned();
            self.tensors.extend(named::read(folder, &|tensor| Some(format!("{name}.{}", own(tensor))))?);
        } else if class == "Pooling" {
            Bytes::map(&path).map_err(Error::Unreadable)?;
        }
        read_file(&path, ignored, |file| {
            ["module_input_name", "module_output_name"]
                .into_iter()
                .for_each(|key| file.allow(key, "sentence_embedding"));
            match class {
                "Pooling" => self.take_pooling(file)?,
                "Dense" => self.take_dense(file, name)?,
                "LayerNorm" => self.steps.push(Step::LayerNorm { name, epsilon: 1e-5 }),
                "Normalize" => self.steps.push(Step::Normalize),
                _ => {}
            }
            file.pass(&["dimension", "dropout"]);
            Ok(())
        })
    }

    /// Takes the checkpoint's own classifier for its modules.
    pub(super) fn classify(&mut self, pooling: Pooling, steps: Vec<Step>) {
        (self.poolings, self.steps, self.encoding.scores_pairs) = (vec![pooling], steps, true);
    }

    /// The head with its tensors. A text has at most `positions` tokens, unless more are stated and the model `extrapolates`.
    pub(super) fn head(mut self, usual: Pooling, positions: usize, extrapolates: bool) -> (Head, Tensors) {
        self.encoding.most_tokens = match self.stated_length {
            Some(length) if extrapolates => length,
            stated => stated.or(self.tokenizer_length).unwrap_or(positions).min(positions),
        };
        if self.encoding.scores_pairs {
            let has_one_label = matches!(self.steps.last(), Some(Step::Dense { outputs: 1, .. }));
            let usual: Option<Activation> = has_one_label.then_some(|x| x.sigmoid());
            self.steps.extend(self.score_activation.or(usual).map(Step::Apply));
        }
        self.steps.extend(self.truncation.map(Step::Truncate));
        let poolings = if self.poolings.is_empty() { vec![usual] } else { self.poolings };
        (Head { poolings, steps: self.steps, encoding: self.encoding }, self.tensors)
    }
}

/// Whether the language model in `folder` is to be an encoder too.
pub(super) fn is_wanted(folder: &Path, options: &Options) -> bool {
    decoder::is_wanted(options, folder.join(MODULES).exists())
}

/// A language model with the function of an encoder.
pub(super) fn load_decoder(folder: &Path, config: &Object<'_>, options: &Options) -> Result<Module> {
    let class = config.peek("architectures")[0].as_str().unwrap_or_default();
    // A bare decoder has no output matrix, unless that is its embedding.
    let is_headless =
        class.ends_with("Model") && !class.contains("LMHead") && config.peek("tie_word_embeddings") == false;
    let mut inner = decoder::inner(options);
    inner.ignored_keys.extend(is_headless.then(|| "tie_word_embeddings".into()));
    let mut module = super::load(folder, &inner)?;
    let outcome = Sentence::read(folder, config, &options.ignored_keys).and_then(|sentence| {
        let usual = if class.ends_with("ForCausalLM") { Pooling::Last } else { Pooling::Mean };
        let (head, tensors) = sentence.head(usual, usize::MAX, false);
        decoder::add(&mut module, &head, tensors).map_err(|fault| fault.in_file(folder))
    });
    if is_headless {
        outcome?;
        module.retain_functions(|function| function.name() != Contract::FORWARD);
        flowg_ir::keys::remove(module.metadata_mut(), &["llm"]);
    } else if options.pools {
        outcome?;
    } else {
        defer(outcome, Encoding::REFUSAL, module.metadata_mut())?;
    }
    Ok(module)
}
