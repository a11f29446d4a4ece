//! The vision tower of a checkpoint: `vision_config`, the image processor's settings, and its tensors.

use std::path::Path;

use flowg_ir::{Module, keys};
use serde_json::Value;

use super::CONFIG;
use super::json::Object;
use super::named::{self, activation, bounded, size};
use crate::error::{Fault, InFile, Result, refuse, require};
use crate::layers::{MAX_LAYERS, Weights};
use crate::vision::{Kind, MAX_CELL, Tower};

const KINDS: &[(&str, Kind)] = &[
    ("gemma3", Kind::Gemma3),
    ("gemma4", Kind::Gemma4),
    ("gemma4_unified", Kind::Gemma4Unified),
    ("qwen2_vl", Kind::Qwen2),
    ("qwen2_5_vl", Kind::Qwen25),
    ("qwen3_vl", Kind::Qwen3),
    ("qwen3_vl_moe", Kind::Qwen3),
    ("qwen3_5", Kind::Qwen3),
    ("qwen3_5_moe", Kind::Qwen3),
];

/// Sizes and parts that the tensors tell of, and settings of videos.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "default_output_length", "embed_dim", "global_head_dim", "head_dim", "hidden_size", "in_channels", "in_chans",
    "intermediate_size", "max_position_embeddings", "mlp_ratio", "mm_embed_dim", "mm_posemb_size", "model_patch_size",
    "num_channels", "num_key_value_heads", "num_position_embeddings", "num_soft_tokens", "out_hidden_size",
    "output_proj_dims", "position_embedding_size", "spatial_patch_size", "standardize", "temporal_patch_size",
    "tokens_per_second", "use_clipped_linears", "vision_use_head",
];

/// What the processor returns, and settings of parts that it does not use.
#[rustfmt::skip]
const HARMLESS_TO_IMAGES: &[&str] = &[
    "data_format", "default_to_square", "disable_grouping", "do_convert_rgb", "image_processor_type",
    "image_seq_length", "pan_and_scan_*", "processor_class", "return_tensors", "temporal_patch_size",
];

/// The modules that hold a tower, and those within them that only group others.
const TOWERS: &[&str] = &["embed_vision.", "multi_modal_projector.", "vision_embedder.", "vision_tower.", "visual."];
const GROUPS: &[&str] = &["vision_model.", "encoder.", "embeddings.", "patch_embedder.", "multimodal_embedder."];

/// Modules and parameters by their names in a checkpoint and in an `mmproj` file.
const NAMES: &[(&str, &str)] = &[
    ("patch_embedding", "v.patch_embd"),
    ("patch_embed.proj", "v.patch_embd"),
    ("patch_dense", "v.patch_embd"),
    ("input_proj", "v.patch_embd"),
    ("patch_ln1", "v.patch_norm.1"),
    ("patch_ln2", "v.patch_norm.2"),
    ("pos_norm", "v.patch_norm.3"),
    ("position_embedding", "v.position_embd"),
    ("pos_embed", "v.position_embd"),
    ("position_embedding_table", "v.position_embd.weight"),
    ("pos_embedding", "v.position_embd.weight"),
    ("post_layernorm", "v.post_ln"),
    ("merger.ln_q", "v.post_ln"),
    ("merger.norm", "v.post_ln"),
    ("merger.mlp", "mm"),
    ("merger.linear_fc1", "mm.0"),
    ("merger.linear_fc2", "mm.2"),
    ("std_bias", "v.std_bias"),
    ("std_scale", "v.std_scale"),
    ("mm_soft_emb_norm", "mm.soft_emb_norm"),
    ("mm_input_projection_weight", "mm.input_projection.weight"),
    ("embedding_projection", "mm.input_projection"),
];

/// The same within a layer, or within a merger of DeepStack.
const NAMES_IN_LAYERS: &[(&str, &str)] = &[
    ("layer_norm1", "ln1"),
    ("norm1", "ln1"),
    ("input_layernorm", "ln1"),
    ("attn.qkv", "attn_qkv"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.out_proj", "attn_out"),
    ("self_attn.o_proj", "attn_out"),
    ("attn.proj", "attn_out"),
    ("post_attention_layernorm", "attn_post_norm"),
    ("layer_norm2", "ln2"),
    ("norm2", "ln2"),
    ("pre_feedforward_layernorm", "ln2"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.fc1", "ffn_up"),
    ("mlp.linear_fc1", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.fc2", "ffn_down"),
    ("mlp.linear_fc2", "ffn_down"),
    ("post_feedforward_layernorm", "ffn_post_norm"),
    ("norm", "norm"),
    ("linear_fc1", "fc1"),
    ("linear_fc2", "fc2"),
];

/// A tensor's name in an `mmproj` file, if the tower could use it. One that is unknown keeps its name, to be refused.
fn rename(name: &str, deepstack: &[usize]) -> Option<String> {
    let path = name.strip_prefix("model.").unwrap_or(name).replace(".linear.", ".");
    let path = TOWERS.iter().find_map(|tower| path.strip_prefix(tower))?;
    let path = GROUPS.iter().fold(path, |path, group| path.strip_prefix(group).unwrap_or(path));
    // SigLIP's pooling head has no part in Gemma 3, and the others follow from the configuration.
    if keys::is_named(path, &["head", "position_ids", "rotary_pos_emb"]) {
        return None;
    }
    let translate = |table: &[(&str, &str)], path: &str| {
        let (known, own) = table.iter().find(|(known, _)| keys::is_named(path, &[known]))?;
        Some(format!("{own}{}", &path[known.len()..]))
    };
    let translated = || match path.splitn(3, '.').collect::<Vec<_>>()[..] {
        ["layers" | "blocks", layer, rest] => Some(format!("v.blk.{layer}.{}", translate(NAMES_IN_LAYERS, rest)?)),
        ["deepstack_merger_list", number, rest] => {
            let layer = deepstack.get(number.parse::<usize>().ok()?)?;
            Some(format!("v.deepstack.{layer}.{}", translate(NAMES_IN_LAYERS, rest)?))
        }
        _ => translate(NAMES, path),
    };
    Some(translated().unwrap_or_else(|| name.into()))
}

fn layers(file: &mut Object<'_>, key: &str, usual: &[usize]) -> Result<Vec<usize>, Fault> {
    let Some(listed) = file.list(key)? else { return Ok(usual.into()) };
    let layers: Option<_> = listed.iter().map(|layer| layer.as_u64().map(|layer| layer as usize)).collect();
    layers.ok_or_else(|| file.wrong(key, "a list of layers"))
}

fn read_gemma(config: &mut Object<'_>, file: &mut Object<'_>, tower: &mut Tower) -> Result<(), Fault> {
    let is_third = tower.kind == Kind::Gemma3;
    tower.patch = bounded(file, "patch_size", 16, MAX_CELL)?;
    tower.epsilon = file.number(if is_third { "layer_norm_eps" } else { "rms_norm_eps" })?.unwrap_or(tower.epsilon);
    if tower.kind != Kind::Gemma4Unified {
        tower.layers = bounded(file, "num_hidden_layers", if is_third { 12 } else { 16 }, MAX_LAYERS)?;
        tower.heads = size(file, "num_attention_heads", 12)?;
        tower.activation = activation(file, if is_third { "hidden_act" } else { "hidden_activation" }, "gelu_new")?;
    }
    if is_third {
        let (side, cells) = (size(file, "image_size", 224)?, size(config, "mm_tokens_per_image", 256)?.isqrt());
        require!(side.is_multiple_of(cells * tower.patch), "\"image_size\" is {side}, which is no {cells} whole cells");
        (tower.merge, tower.pixels) = (side / cells / tower.patch, [side * side; 2]);
        return Ok(());
    }
    tower.merge = bounded(file, "pooling_kernel_size", tower.merge, MAX_CELL)?;
    file.allow("attention_bias", false);
    if let Some(direction) = config.peek("text_config").get("use_bidirectional_attention") {
        tower.is_bidirectional = direction == "vision";
    }
    Ok(())
}

fn read_qwen(config: &Object<'_>, file: &mut Object<'_>, tower: &mut Tower) -> Result<(), Fault> {
    let (depth, usual) = match tower.kind {
        Kind::Qwen2 => (32, "quick_gelu"),
        Kind::Qwen25 => (32, "silu"),
        _ => (27, "gelu_new"),
    };
    tower.layers = bounded(file, "depth", depth, MAX_LAYERS)?;
    tower.heads = size(file, "num_heads", 16)?;
    tower.activation = activation(file, "hidden_act", usual)?;
    tower.patch = bounded(file, "patch_size", tower.patch, MAX_CELL)?;
    tower.merge = bounded(file, "spatial_merge_size", tower.merge, MAX_CELL)?;
    if tower.kind == Kind::Qwen25 {
        tower.window = size(file, "window_size", tower.window)?;
        tower.global_layers = layers(file, "fullatt_block_indexes", &[7, 15, 23, 31])?;
    } else if config.peek("model_type").as_str().is_some_and(|name| name.starts_with("qwen3_vl")) {
        tower.deepstack = layers(file, "deepstack_visual_indexes", &[8, 16, 24])?;
    }
    Ok(())
}

/// The other keys of `config` are the language model's to answer for.
fn read_config(mut config: Object<'_>) -> Result<Tower, Fault> {
    let known = KINDS.iter().find(|(name, _)| config.peek("model_type") == name);
    let Some(&(_, kind)) = known.filter(|_| !config.peek("vision_config").is_null()) else {
        let known = Vec::from_iter(KINDS.iter().map(|(name, _)| *name)).join(", ");
        refuse!(Unsupported, "it has no vision tower; those of these model types are supported: {known}")
    };
    let (mut tower, mut file) = (Tower { is_checkpoint: true, ..Tower::usual(kind) }, config.object("vision_config")?);
    match kind {
        Kind::Gemma3 | Kind::Gemma4 | Kind::Gemma4Unified => read_gemma(&mut config, &mut file, &mut tower)?,
        Kind::Qwen2 | Kind::Qwen25 | Kind::Qwen3 => read_qwen(&config, &mut file, &mut tower)?,
    }
    let mut rope = file.object("rope_parameters")?;
    tower.rope_base = rope.number("rope_theta")?.unwrap_or(tower.rope_base);
    ["axial", "default"].into_iter().for_each(|name| rope.allow("rope_type", name));
    rope.finish()?;
    // Older releases of `transformers` wrote every setting that any model has.
    super::generation::split_off(&mut file);
    for key in ["add_cross_attention", "is_decoder", "is_encoder_decoder", "tie_encoder_decoder"] {
        file.allow(key, false);
    }
    file.pass(&["tie_word_embeddings"]);
    [named::NOTES, HARMLESS].into_iter().for_each(|keys| file.pass(keys));
    file.finish().map(|()| tower)
}

fn colour(file: &mut Object<'_>, key: &str, usual: [f64; 3]) -> Result<[f64; 3], Fault> {
    let levels = match file.take(key) {
        Value::Null => Some(usual),
        Value::Array(levels) => {
            levels.iter().map(Value::as_f64).collect::<Option<Vec<_>>>().and_then(|levels| levels.try_into().ok())
        }
        level => level.as_f64().map(|level| [level; 3]),
    };
    levels.ok_or_else(|| file.wrong(key, "three numbers"))
}

/// A size that the processor and the model must agree on is left, and so refused, if they do not.
fn read_processor(mut file: Object<'_>, tower: &mut Tower) -> Result<(), Fault> {
    let mut sizes = file.object("size")?;
    let is_gemma4 = matches!(tower.kind, Kind::Gemma4 | Kind::Gemma4Unified);
    if tower.kind == Kind::Gemma3 {
        ["height", "width"].into_iter().for_each(|key| sizes.allow(key, tower.pixels[0].isqrt()));
    } else if is_gemma4 {
        tower.pixels = [1, size(&mut file, "max_soft_tokens", 280)? * tower.cell().pow(2)];
        sizes.pass(&["height", "width"]);
    } else {
        let limits = [("min_pixels", "shortest_edge", 56 * 56), ("max_pixels", "longest_edge", 28 * 28 * 1280)];
        for (pixels, (key, edge, usual)) in tower.pixels.iter_mut().zip(limits) {
            let most = i32::MAX as usize;
            let usual =
                bounded(&mut sizes, key, usual, most).and_then(|usual| bounded(&mut sizes, edge, usual, most))?;
            *pixels = bounded(&mut file, key, usual, most)?;
        }
    }
    sizes.finish()?;
    file.allow("patch_size", tower.patch);
    ["merge_size", "pooling_kernel_size"].into_iter().for_each(|key| file.allow(key, tower.merge));

    let scale = file.number("rescale_factor")?.unwrap_or(tower.scale);
    tower.scale = if file.flag("do_rescale")? == Some(false) { 1.0 } else { scale };
    let levels = [colour(&mut file, "image_mean", tower.mean)?, colour(&mut file, "image_std", tower.deviation)?];
    [tower.mean, tower.deviation] =
        if file.flag("do_normalize")?.unwrap_or(!is_gemma4) { levels } else { [[0.0; 3], [1.0; 3]] };
    // These are Pillow's numbers.
    if let Some(filter @ (2 | 3)) = file.peek("resample").as_i64() {
        tower.is_cubic = filter == 3;
        file.take("resample");
    }
    file.allow("do_resize", true);
    ["do_center_crop", "do_pad", "do_pan_and_scan"].into_iter().for_each(|key| file.allow(key, false));
    file.pass(HARMLESS_TO_IMAGES);
    file.finish()
}

pub(super) fn load(folder: &Path, config: Object<'_>, ignored: &[String]) -> Result<Module> {
    let mut tower = read_config(config).map_err(|fault| fault.in_file(&folder.join(CONFIG)))?;
    let (path, file) = named::processor(folder, "image_processor", ignored)?;
    read_processor(file, &mut tower).map_err(|fault| fault.in_file(&path))?;
    let tensors = named::read(folder, &|name| rename(name, &tower.deepstack))?;
    tower.build(Weights::new(tensors)).map_err(|fault| fault.in_file(folder))
}
