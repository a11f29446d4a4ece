//! Files from Ollama's converter, which has its own names for some architectures, keys and tensors, omits some keys, and
//! adds the towers for images and sound.

mod families;

use flowg_ir::{Metadata, MetadataValue, keys};

use super::Container;

/// Ollama's name for an architecture, and llama.cpp's. The keys of a file keep the former as their prefix.
const ARCHITECTURES: &[(&str, &str)] =
    &[("glm4moelite", "deepseek2"), ("gptoss", "gpt-oss"), ("olmo3", "olmo2"), ("qwen25vl", "qwen2vl")];

const SECTIONS: &str = "rope.dimension_sections";

/// Ollama's spelling of a key, and llama.cpp's.
const SPELLINGS: &[(&str, &str)] = &[
    ("attention.chunk_size", "attention.sliding_window"),
    ("attention.head_dim", "attention.key_length"),
    ("head_dim", "attention.key_length"),
    ("max_position_embeddings", "context_length"),
    ("mrope_sections", SECTIONS),
    ("norm_top_k_prob", "expert_weights_norm"),
    ("rope.freq_base_local", "rope.freq_base_swa"),
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.mrope_section", SECTIONS),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"),
    ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("rope.scaling_beta", "attention.temperature_scale"),
];

/// How Ollama ends the name of a layer's tensor, and how llama.cpp does.
const ENDINGS: &[(&str, &str)] = &[
    (".attn_out.bias", ".attn_output.bias"),
    (".attn_out.weight", ".attn_output.weight"),
    (".attn_sinks", ".attn_sinks.weight"),
    (".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale"),
    (".ffn_latent_in.weight", ".ffn_latent_down.weight"),
    (".ffn_latent_out.weight", ".ffn_latent_up.weight"),
    (".ssm_dt", ".ssm_dt.bias"),
];

/// Groups of tensors that only images and sounds pass through, or that predict further tokens.
const TOWERS: &[&str] = &["a", "mm", "model.vision_tower", "mtp", "v"];
/// Their keys.
#[rustfmt::skip]
const OF_TOWERS: &[&str] = &[
    "audio", "image_token_id", "image_token_index", "mm", "spatial_merge_size", "vision", "vision_end_token_id",
    "vision_start_token_id",
];

/// The patterns that cut words in the families whose files name none.
const PRE_TOKENIZERS: &[(&str, &str)] = &[("gptoss", "gpt-4o"), ("lfm2", "lfm2"), ("mistral3", "tekken")];

/// A file on its way to llama.cpp's form. Keys are given without the architecture's prefix.
struct File<'a> {
    container: &'a mut Container,
    architecture: &'a str,
}

/// A list of sections may end in an empty one.
fn is_same(one: &MetadataValue, other: &MetadataValue) -> bool {
    match (one, other) {
        (MetadataValue::Ints(one), MetadataValue::Ints(other)) => {
            one.strip_suffix(&[0]).unwrap_or(one) == other.strip_suffix(&[0]).unwrap_or(other)
        }
        _ => one == other,
    }
}

impl File<'_> {
    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn get(&self, key: &str) -> Option<&MetadataValue> {
        self.container.metadata.get(&self.key(key))
    }

    fn set(&mut self, key: &str, value: impl Into<MetadataValue>) {
        let key = self.key(key);
        self.container.metadata.set(key, value);
    }

    fn default_to(&mut self, key: &str, value: impl Into<MetadataValue>) {
        if self.get(key).is_none() {
            self.set(key, value);
        }
    }

    fn remove(&mut self, keys: &[&str]) {
        let keys: Vec<_> = keys.iter().map(|key| self.key(key)).collect();
        keys::remove(&mut self.container.metadata, &keys);
    }

    /// Removes a key if it says what happens anyway. Otherwise it stays, and is refused.
    fn allow(&mut self, key: &str, value: impl Into<MetadataValue>) {
        if self.get(key) == Some(&value.into()) {
            self.remove(&[key]);
        }
    }

    /// A key whose two spellings disagree stays, and is refused.
    fn respell(&mut self, own: &str, usual: &str) {
        let Some(value) = self.get(own).cloned() else { return };
        if self.get(usual).is_none_or(|stated| is_same(stated, &value)) {
            self.remove(&[own]);
            self.default_to(usual, value);
        }
    }

    fn rename_tensors(&mut self, own: &str, usual: &str) {
        let tensors = &mut self.container.tensors;
        let renamed = |name: &String| Some((name.clone(), format!("{}{usual}", name.strip_suffix(own)?)));
        for (own, usual) in tensors.keys().filter_map(renamed).collect::<Vec<_>>() {
            if !tensors.contains_key(&usual) {
                tensors.remove(&own).and_then(|tensor| tensors.insert(usual, tensor));
            }
        }
    }

    /// The number of inputs of the first matrix whose name ends so.
    fn inputs_of(&self, ending: &str) -> Option<i64> {
        let (_, matrix) = self.container.tensors.iter().find(|(name, _)| name.ends_with(ending))?;
        matrix.shape().last().map(|&inputs| inputs as i64)
    }
}

/// The name that llama.cpp has for an architecture.
pub(super) fn usual_name(architecture: &str) -> &str {
    ARCHITECTURES.iter().find(|(own, _)| *own == architecture).map_or(architecture, |(_, usual)| usual)
}

/// States what Ollama knows of a tokenizer from the architecture.
pub(super) fn complete_tokenizer(metadata: &mut Metadata) {
    const PRE: &str = "tokenizer.ggml.pre";
    let architecture = metadata.text("general.architecture").unwrap_or_default().to_owned();
    let usual = PRE_TOKENIZERS.iter().find(|(known, _)| *known == architecture).map(|&(_, pre)| pre);
    if let Some(usual) = usual.filter(|_| metadata.text(PRE) == Some("default")) {
        metadata.set(PRE, usual);
    }
    families::gemma_tokenizer(metadata, &architecture);
}

/// Brings a file into llama.cpp's form.
pub(super) fn normalize(container: &mut Container, architecture: &str) {
    complete_tokenizer(&mut container.metadata);
    let has_towers = container.tensors.extract_if(.., |name, _| keys::is_named(name, TOWERS)).count() > 0;
    let mut file = File { container, architecture };
    ENDINGS.iter().for_each(|(own, usual)| file.rename_tensors(own, usual));
    families::complete(&mut file, has_towers);
    SPELLINGS.iter().for_each(|(own, usual)| file.respell(own, usual));
    file.remove(OF_TOWERS);
    ["", "default", "mrope"].into_iter().for_each(|unscaled| file.allow("rope.scaling.type", unscaled));
    if let Some(hidden) = file.inputs_of(".ffn_down_exps.weight") {
        file.default_to("expert_feed_forward_length", hidden);
    }
}
