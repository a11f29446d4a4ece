//! `quantization_config`. Whatever the tensors tell by their shapes and types is taken from them.

use serde_json::Value;

use crate::checkpoint::json::Object;
use crate::error::{Fault, refuse, require};

/// Settings of calibration, of which modules were packed, of kernels, and of rounding what is not a weight.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "act_group_aware", "activation_scale_ub", "activation_scheme", "backend", "batch_size", "block_name_to_quantize",
    "cache_block_outputs", "damp_*", "dataset", "dequantize", "desc_act", "disable_exllama", "do_fuse",
    "exllama_config", "fuse_max_seq_len", "global_compression_ratio", "hyb_act", "ignore", "ignored_layers",
    "kv_cache_scheme", "lm_head", "max_input_length", "meta", "model_file_base_name", "model_name_or_path",
    "model_seqlen", "module_name_preceding_first_block", "modules_*", "pack_impl", "pad_token_id", "quantization_status",
    "scale_fmt", "static_groups", "sym", "tokenizer", "true_sequential", "use_cuda_fp16", "use_exllama", "version",
];

/// The formats of compressed-tensors. With the last, each group of modules names its own.
const COMPRESSED: &[&str] = &[
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
];

pub(in crate::checkpoint) enum Scheme {
    /// Rows are outputs: FP8, MXFP4 and compressed-tensors. A scale may serve a `tile` that does not divide the matrix.
    Rows {
        tile: Option<[usize; 2]>,
    },
    Awq {
        group: Option<usize>,
    },
    /// The first version of the format stores each zero less one.
    Gptq {
        bits: u32,
        group: Option<usize>,
        is_first_version: bool,
    },
}

fn tile(value: &Value) -> Option<[usize; 2]> {
    let side = |axis: usize| usize::try_from(value[axis].as_u64()?).ok().filter(|&side| side > 0);
    Some([side(0)?, side(1)?])
}

/// The columns that share a scale, unless all do.
fn group(config: &mut Object<'_>) -> Result<Option<usize>, Fault> {
    match config.integer("group_size")?.unwrap_or(128) {
        -1 => Ok(None),
        size @ 1.. => Ok(Some(size as usize)),
        _ => Err(config.wrong("group_size", "positive, or -1")),
    }
}

/// Takes a setting that is one of some words, in either case.
fn one_of(config: &mut Object<'_>, key: &str, words: &[&str]) -> Result<Option<String>, Fault> {
    match config.text(key)?.map(|text| text.to_lowercase()) {
        Some(text) if !words.contains(&text.as_str()) => {
            refuse!(Unsupported, "\"quantization_config.{key}\" is {text:?}; supported: {}", words.join(", "))
        }
        text => Ok(text),
    }
}

fn compressed_tensors(config: &mut Object<'_>) -> Result<Scheme, Fault> {
    one_of(config, "format", COMPRESSED)?;
    let mut tiles = Vec::new();
    let mut groups = config.object("config_groups")?;
    for name in groups.keys() {
        let mut group = groups.object(&name)?;
        one_of(&mut group, "format", COMPRESSED)?;
        tiles.extend(tile(&group.peek("weights")["block_structure"]));
    }
    require!(tiles.iter().all(|tile| *tile == tiles[0]), "\"quantization_config\" has blocks of several sizes");
    if config.peek("sparsity_config")["format"] == "dense" {
        config.take("sparsity_config");
    }
    Ok(Scheme::Rows { tile: tiles.pop() })
}

impl Scheme {
    pub(in crate::checkpoint) fn read(model: &mut Object<'_>) -> Result<Option<Self>, Fault> {
        let mut config = model.object("quantization_config")?;
        if config.keys().is_empty() {
            return Ok(None);
        }
        let method =
            one_of(&mut config, "quant_method", &["fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "awq", "gptq"])?;
        let scheme = match method.ok_or_else(|| config.missing("quant_method"))?.as_str() {
            "compressed-tensors" => compressed_tensors(&mut config)?,
            "awq" => {
                for key in ["version", "format", "checkpoint_format"] {
                    one_of(&mut config, key, &["gemm"])?;
                }
                config.allow("bits", 4);
                config.allow("zero_point", true);
                Self::Awq { group: group(&mut config)? }
            }
            "gptq" => {
                let [older, newer] =
                    ["checkpoint_format", "format"].map(|key| one_of(&mut config, key, &["gptq", "gptq_v2"]));
                let is_first_version = older?.or(newer?).is_none_or(|format| format == "gptq");
                let Some(bits @ (2 | 3 | 4 | 8)) = config.integer("bits")? else {
                    return Err(config.wrong("bits", "2, 3, 4 or 8"));
                };
                config.allow("is_marlin_format", false);
                Self::Gptq { bits: bits as u32, group: group(&mut config)?, is_first_version }
            }
            _ => {
                config.allow("fmt", "e4m3");
                Self::Rows { tile: tile(&config.take("weight_block_size")) }
            }
        };
        config.allow("pack_dtype", "int32");
        config.pass(HARMLESS);
        config.finish().map(|()| Some(scheme))
    }
}
