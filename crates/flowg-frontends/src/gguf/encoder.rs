//! Encoders in GGUF, and language models whose file says how to pool.

use flowg_ir::trace::Result;
use flowg_ir::{MetadataValue, Module, Op};

use super::source::Source;
use super::{Container, Options};
use crate::encoder::{self, Encoding, Experts, Family, Head, Network, Pooling, Step, Tensors, decoder};
use crate::error::{refuse, require};
use crate::layers::{self, Activation, MAX_LAYERS, MAX_SIZE};

pub(super) const ARCHITECTURES: &[(&str, Family)] = &[
    ("bert", Family::Bert),
    ("modern-bert", Family::ModernBert),
    ("nomic-bert", Family::Nomic),
    ("nomic-bert-moe", Family::Nomic),
];

const POOLING: &str = "pooling_type";
/// The value of [`POOLING`] for a model that scores pairs.
const RANK: i64 = 4;
const CLASSIFIER: &str = "cls.output.weight";

/// Whether [`build`] is for this file.
pub(super) fn applies(container: &Container, name: &str, options: &Options) -> bool {
    let is_declared = matches!(container.metadata.int(&format!("{name}.{POOLING}")), Some(1..=RANK));
    ARCHITECTURES.iter().any(|known| known.0 == name) || decoder::is_wanted(options, is_declared)
}

/// How the states are pooled, unless the file leaves that open.
fn pooling(key: &str, value: Option<&MetadataValue>) -> Result<Option<Pooling>> {
    match value {
        None | Some(MetadataValue::Int(-1 | 0 | RANK)) => Ok(None),
        Some(MetadataValue::Int(1)) => Ok(Some(Pooling::Mean)),
        Some(MetadataValue::Int(2)) => Ok(Some(Pooling::First)),
        Some(MetadataValue::Int(3)) => Ok(Some(Pooling::Last)),
        Some(_) => refuse!(Unsupported, "{key} is no type of pooling that is supported"),
    }
}

/// GGUF does not record whether embeddings have a length of 1. llama.cpp gives them so.
fn embedding_head(pooling: Pooling, most_tokens: usize) -> Head {
    Head {
        poolings: vec![pooling],
        steps: vec![Step::Normalize],
        encoding: Encoding { most_tokens, ..Encoding::default() },
    }
}

fn scoring_head(pooling: Pooling, steps: Vec<Step>, most_tokens: usize) -> Head {
    Head {
        poolings: vec![pooling],
        steps,
        encoding: Encoding { most_tokens, scores_pairs: true, ..Encoding::default() },
    }
}

fn bounded(source: &Source, key: &str, most: usize) -> Result<usize> {
    let size = source.size(key)?;
    require!(size <= most, "{} is {size}, past the limit of {most}", source.name(key));
    Ok(size)
}

fn activation(source: &Source, key: &str, usual: &str) -> Result<Activation> {
    let known = match source.get(key) {
        None => layers::activation(usual),
        Some(MetadataValue::Text(name)) => layers::activation(name),
        Some(_) => None,
    };
    let Some(known) = known else { refuse!(Unsupported, "{} is no activation that is supported", source.name(key)) };
    Ok(known)
}

fn rope_base(source: &Source, key: &str) -> Result<f64> {
    let base = source.optional_number(key)?.unwrap_or(10_000.0);
    require!((1.0..).contains(&base), "{} is {base}, expected 1 or more", source.name(key));
    Ok(base)
}

/// Whether each layer of ModernBERT slides. Of each period, the first does not.
fn slides(source: &Source, layers: usize, reach: usize) -> Result<Vec<bool>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let slides: Vec<_> = match source.get(PATTERN) {
        Some(MetadataValue::Ints(flags)) if flags.len() == layers => flags.iter().map(|&flag| flag != 0).collect(),
        _ => {
            let period = source.optional_count(PATTERN)?.unwrap_or(3);
            (0..layers).map(|layer| period == 0 || !layer.is_multiple_of(period)).collect()
        }
    };
    Ok(slides.into_iter().map(|slides| slides && reach > 0).collect())
}

fn experts(source: &Source) -> Result<Option<Experts>> {
    let Some(period @ 1..) = source.optional_count("moe_every_n_layers")? else { return Ok(None) };
    let count = bounded(source, "expert_count", MAX_SIZE)?;
    Ok(Some(Experts { count, used: bounded(source, "expert_used_count", count)?, period }))
}

fn network(source: &Source, family: Family) -> Result<Network> {
    let size = |key| bounded(source, key, MAX_SIZE);
    let (layers, width, heads) =
        (bounded(source, "block_count", MAX_LAYERS)?, size("embedding_length")?, size("attention.head_count")?);
    let head_width = source.optional_size("attention.key_length")?.unwrap_or(width / heads);
    let implied = [
        ("attention.head_count_kv", heads),
        ("attention.value_length", head_width),
        ("rope.dimension_count", head_width),
    ];
    for (key, size) in implied {
        if source.optional_size(key)?.is_some_and(|stated| stated != size) {
            refuse!(Unsupported, "{} is not {size}, which is not supported in an encoder", source.name(key));
        }
    }
    if source.optional_flag("attention.causal")? == Some(true) {
        refuse!(Unsupported, "{} is true, which is not supported in an encoder", source.name("attention.causal"));
    }
    if source.get("rope.scaling.type").is_some_and(|kind| *kind != "none".into()) {
        refuse!(Unsupported, "{} is not supported in an encoder", source.name("rope.scaling.type"));
    }
    let experts = if family == Family::Nomic { experts(source)? } else { None };
    let mut network = Network {
        family,
        layers,
        width,
        heads,
        head_width,
        hidden: size("feed_forward_length")?,
        positions: size("context_length")?,
        epsilon: source.number("attention.layer_norm_epsilon")?,
        activation: activation(
            source,
            "hidden_activation",
            if family == Family::Nomic && experts.is_none() { "silu" } else { "gelu" },
        )?,
        padding: None,
        has_types: true,
        rope_bases: [rope_base(source, "rope.freq_base")?; 2],
        slides: Vec::new(),
        reach: 0,
        experts,
    };
    if family == Family::ModernBert {
        network.rope_bases[1] = rope_base(source, "rope.freq_base_swa")?;
        network.reach = source.optional_count("attention.sliding_window")?.unwrap_or(0) / 2;
        network.slides = slides(source, layers, network.reach)?;
    }
    Ok(network)
}

fn head(source: &Source, network: &Network, tensors: &Tensors) -> Result<Head> {
    const CLASSIFIER_POOLING: &str = "classifier.pooling_type";
    let is_modern = network.family == Family::ModernBert;
    let own = pooling(&source.name(POOLING), source.get(POOLING))?;
    let classifier = pooling(&source.name(CLASSIFIER_POOLING), source.get(CLASSIFIER_POOLING))?;
    let activation = activation(source, "classifier.activation", if is_modern { "gelu" } else { "tanh" })?;
    if !tensors.contains_key(CLASSIFIER) {
        require!(source.get(POOLING) != Some(&RANK.into()), "tensor {CLASSIFIER:?} is missing");
        return Ok(embedding_head(own.unwrap_or(Pooling::Mean), network.longest()));
    } else if !tensors.contains_key("cls.weight") {
        refuse!(
            Malformed,
            "it has a classifier without the pooler \"cls.weight\", which its converter dropped; use its checkpoint"
        );
    }
    let mut steps = vec![Step::dense("cls", network.width, activation)];
    steps.extend(is_modern.then(|| Step::LayerNorm { name: "cls.norm".into(), epsilon: network.epsilon }));
    steps.push(Step::dense("cls.output", encoder::rows(tensors, CLASSIFIER), |x| x));
    let usual = if is_modern { Pooling::Mean } else { Pooling::First };
    Ok(scoring_head(classifier.unwrap_or(usual), steps, network.longest()))
}

fn of_language_model(mut container: Container, name: &str, options: &Options) -> Result<Module> {
    let key = format!("{name}.{POOLING}");
    let own = pooling(&format!("metadata {key:?}"), container.metadata.get(&key))?;
    let tensors: Tensors = container.tensors.extract_if(.., |name, _| name.starts_with("cls.")).collect();
    let head = if container.metadata.int(&key) == Some(RANK) {
        // The score is the share of the first label, which is "yes".
        let classifier = Step::dense("cls.output", encoder::rows(&tensors, CLASSIFIER), |x| x);
        let steps = vec![classifier, Step::Apply(|x| x.apply(Op::Softmax)), Step::Truncate(1)];
        scoring_head(Pooling::Last, steps, usize::MAX)
    } else {
        embedding_head(own.unwrap_or(Pooling::Last), usize::MAX)
    };
    let mut module = super::build(container, &decoder::inner(options))?;
    decoder::add(&mut module, &head, tensors).map(|()| module)
}

pub(super) fn build(mut container: Container, name: &str, options: &Options) -> Result<Module> {
    let Some(&(_, family)) = ARCHITECTURES.iter().find(|known| known.0 == name) else {
        return of_language_model(container, name, options);
    };
    encoder::apply_options(&mut container, options)?;
    let tensors = std::mem::take(&mut container.tensors);
    let source = Source::new(container, name.into());
    let network = network(&source, family)?;
    let head = head(&source, &network, &tensors)?;
    network.build(tensors, &head, source.finish()?)
}
