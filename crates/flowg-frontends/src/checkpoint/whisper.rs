//! A checkpoint of Whisper: its settings, those of its spectrogram, and the rules of its decoding.

use std::path::Path;

use flowg_ir::{Metadata, Module};
use serde_json::Value;

use super::json::Object;
use super::named::{self, bounded, size};
use super::{CONFIG, GENERATION, defer, generation, tokenizer};
use crate::error::{Fault, InFile, Result, refuse, require};
use crate::gguf::Options;
use crate::layers::{MAX_LAYERS, Weights};
use crate::whisper::{Spectrogram, Speech, Stack, Whisper};

/// The most samples in a frame, and the most mels.
const MAX_FRAME: usize = 1 << 12;

/// Settings of training, of classifiers, of the times of single words, and a copy of `encoder_layers`.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "activation_dropout", "apply_spec_augment", "bos_token_id", "classifier_proj_size", "decoder_layerdrop", "dropout",
    "encoder_layerdrop", "init_std", "mask_*", "median_filter_width", "num_hidden_layers", "pad_token_id",
    "use_scan", "use_weighted_layer_sum",
];

pub(super) fn is_whisper(config: &Object<'_>) -> bool {
    config.peek("model_type") == "whisper"
}

fn stack(config: &mut Object<'_>, name: &str, width: usize, positions: usize) -> Result<Stack, Fault> {
    let heads = size(config, &format!("{name}_attention_heads"), 6)?;
    require!(width.is_multiple_of(heads), "\"d_model\" is {width}, which is no multiple of {heads} heads");
    let layers = bounded(config, &format!("{name}_layers"), 4, MAX_LAYERS)?;
    Ok(Stack { layers, heads, hidden: size(config, &format!("{name}_ffn_dim"), 1536)?, positions })
}

/// The network, with the usual spectrogram.
pub(super) fn network(mut config: Object<'_>) -> Result<Whisper, Fault> {
    let (width, mels) = (size(&mut config, "d_model", 384)?, bounded(&mut config, "num_mel_bins", 80, MAX_FRAME)?);
    let (heard, said) =
        (size(&mut config, "max_source_positions", 1500)?, size(&mut config, "max_target_positions", 448)?);
    let whisper = Whisper {
        spectrogram: Spectrogram { rate: 16_000, frame: 400, hop: 160, mels },
        width,
        vocabulary: size(&mut config, "vocab_size", 51_865)?,
        encoder: stack(&mut config, "encoder", width, heard)?,
        decoder: stack(&mut config, "decoder", width, said)?,
        activation: named::activation(&mut config, "activation_function", "gelu")?,
        is_tied: config.flag("tie_word_embeddings")? != Some(false),
    };
    config.allow("is_encoder_decoder", true);
    config.allow("scale_embedding", false);
    [named::NOTES, HARMLESS, &["decoder_start_token_id", "eos_token_id"]]
        .into_iter()
        .for_each(|keys| config.pass(keys));
    config.finish().map(|()| whisper)
}

fn read_spectrogram(mut file: Object<'_>, whisper: &mut Whisper) -> Result<(), Fault> {
    let (frames, usual) = (whisper.frames(), whisper.spectrogram);
    let rate = size(&mut file, "sampling_rate", usual.rate)?;
    let frame = bounded(&mut file, "n_fft", usual.frame, MAX_FRAME)?;
    let hop = bounded(&mut file, "hop_length", usual.hop, MAX_FRAME)?;
    let mels = size(&mut file, "feature_size", usual.mels)?;
    require!(frame.is_multiple_of(2), "\"n_fft\" is {frame}, which is odd");
    require!(mels == usual.mels, "\"feature_size\" is {mels}, but the model takes {} mels", usual.mels);
    if let Some(seconds) = file.number("chunk_length")? {
        let fits = (seconds * rate as f64) as usize / hop == frames;
        require!(fits, "\"chunk_length\" is {seconds} seconds, but the model takes {frames} frames");
    }
    whisper.spectrogram = Spectrogram { rate, frame, hop, mels };
    ["dither", "padding_value"].into_iter().for_each(|key| file.allow(key, 0));
    file.allow("padding_side", "right");
    // `transformers` computes the last three anew.
    file.pass(&["feature_extractor_type", "processor_class", "return_*", "mel_filters", "n_samples", "nb_max_frames"]);
    file.finish()
}

/// Reads the tokens that `generation_config.json` names.
struct Rules<'a> {
    file: Object<'a>,
    vocabulary: usize,
}

impl Rules<'_> {
    fn id(&self, key: &str, value: &Value) -> Result<usize, Fault> {
        let id = value.as_u64().map(|id| id as usize).filter(|&id| id < self.vocabulary);
        id.ok_or_else(|| self.file.wrong(key, &format!("made of token ids below {}", self.vocabulary)))
    }

    fn token(&mut self, key: &str) -> Result<Option<usize>, Fault> {
        match self.file.take(key) {
            Value::Null => Ok(None),
            Value::Array(ids) if ids.len() == 1 => self.id(key, &ids[0]).map(Some),
            id => self.id(key, &id).map(Some),
        }
    }

    /// An id that the vocabulary lacks suppresses nothing.
    fn suppressed(&mut self, key: &str) -> Result<Vec<usize>, Fault> {
        let ids = self.file.list(key)?.unwrap_or_default();
        let known = ids.iter().filter(|id| id.as_i64().is_none_or(|id| (0..self.vocabulary as i64).contains(&id)));
        known.map(|id| self.id(key, id)).collect()
    }

    fn named(&mut self, key: &str) -> Result<Vec<(String, usize)>, Fault> {
        let table = self.file.object(key)?;
        table.keys().iter().map(|name| Ok((Speech::language_code(name), self.id(key, table.peek(name))?))).collect()
    }

    fn count(&mut self, key: &str) -> Result<Option<usize>, Fault> {
        let count = self.file.integer(key)?.map(|count| usize::try_from(count.min(1 << 20))).transpose();
        count.map_err(|_| self.file.wrong(key, "zero or more"))
    }

    /// The language and the task of older checkpoints, which list the tokens of the prompt by their places.
    fn forced(&mut self, forced: Value, speech: &mut Speech) -> Result<(), Fault> {
        const KEY: &str = "forced_decoder_ids";
        for (place, pair) in (1..).zip(forced.as_array().into_iter().flatten()) {
            let token = (!pair[1].is_null()).then(|| self.id(KEY, &pair[1])).transpose()?;
            match place {
                _ if pair[0] != place => refuse!(Unsupported, "{KEY:?} leaves out place {place} of the prompt"),
                _ if token.is_none() || token == speech.no_timestamps => {}
                1 => speech.language = token,
                2 => speech.task = token,
                _ => refuse!(Unsupported, "{KEY:?} has more than a language and a task"),
            }
        }
        Ok(())
    }

    fn read(mut self, older_forced: Value, speech: &mut Speech) -> Result<(), Fault> {
        speech.start = self.token("decoder_start_token_id")?.ok_or(self.file.missing("decoder_start_token_id"))?;
        speech.end = self.token("eos_token_id")?.ok_or(self.file.missing("eos_token_id"))?;
        speech.no_timestamps = self.token("no_timestamps_token_id")?;
        speech.latest_start = self.count("max_initial_timestamp_index")?;
        speech.has_timestamps = self.file.flag("return_timestamps")? == Some(true);
        speech.most_tokens = self.count("max_new_tokens")?.or(self.count("max_length")?);
        speech.suppressed = self.suppressed("suppress_tokens")?;
        speech.suppressed_first = self.suppressed("begin_suppress_tokens")?;
        speech.languages = self.named("lang_to_id")?;
        let tasks = self.named("task_to_id")?;
        let task = |name: &str| tasks.iter().find(|(known, _)| known == name).map(|&(_, token)| token);
        (speech.transcribe, speech.translate) = (task("transcribe"), task("translate"));

        let forced = Some(self.file.take("forced_decoder_ids")).filter(|ids| !ids.is_null()).unwrap_or(older_forced);
        match (self.file.text("language")?, self.file.text("task")?) {
            (None, None) => self.forced(forced, speech)?,
            (language, name) => {
                let unknown = |key| self.file.wrong(key, "one that the model has a token for");
                speech.language =
                    language.map(|name| speech.language_token(&name).ok_or(unknown("language"))).transpose()?;
                speech.task = name.map(|name| task(&name).ok_or(unknown("task"))).transpose()?.or(speech.transcribe);
            }
        }

        let mut file = self.file;
        ["condition_on_prev_tokens", "do_sample", "force_unique_generate_call"]
            .into_iter()
            .for_each(|key| file.allow(key, false));
        file.allow("repetition_penalty", 1);
        // Only an argument of `generate` makes Whisper sample.
        file.pass(&[
            "alignment_heads",
            "is_multilingual",
            "prev_sot_token_id",
            "use_scan",
            "temperature",
            "top_k",
            "top_p",
        ]);
        generation::translate(file, &mut Metadata::new())
    }
}

pub(super) fn load(folder: &Path, mut config: Object<'_>, options: &Options) -> Result<Module> {
    if options.quantization.is_some() {
        return Err(Fault::Unsupported("Whisper's weights cannot be quantized".into()).in_file(folder));
    }
    let (ignored, mut metadata) = (&options.ignored_keys, Metadata::new());
    let mut older = generation::split_off(&mut config);
    let older_forced = older.peek("forced_decoder_ids").clone();
    for key in ["decoder_start_token_id", "eos_token_id"] {
        older.default_to(key, config.peek(key).clone());
    }
    defer(
        tokenizer::read(folder, &config, Vec::new(), ignored, &mut metadata),
        "tokenizer.ggml.refusal",
        &mut metadata,
    )?;
    let mut whisper = network(config).map_err(|fault| fault.in_file(&folder.join(CONFIG)))?;
    let (path, file) = named::processor(folder, "feature_extractor", ignored)?;
    read_spectrogram(file, &mut whisper).map_err(|fault| fault.in_file(&path))?;

    let (Spectrogram { rate, frame, hop, .. }, vocabulary) = (whisper.spectrogram, whisper.vocabulary);
    let (frames, positions) = (whisper.frames(), whisper.decoder.positions);
    let mut speech = Speech { rate, frame, hop, frames, vocabulary, positions, ..Speech::default() };
    let (file, path) = match folder.join(GENERATION) {
        path if path.symlink_metadata().is_ok() => (Object::read(&path, ignored)?, path),
        _ => (older, folder.join(CONFIG)),
    };
    Rules { file, vocabulary }.read(older_forced, &mut speech).map_err(|fault| fault.in_file(&path))?;
    speech.write(&mut metadata);
    metadata.set("general.architecture", "whisper");

    let tensors = named::read(folder, &|name| Some(name.strip_prefix("model.").unwrap_or(name).into()))?;
    whisper.build(Weights::new(tensors), metadata).map_err(|fault| fault.in_file(folder))
}
