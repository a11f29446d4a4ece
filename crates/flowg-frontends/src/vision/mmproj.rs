//! llama.cpp's `mmproj` files: GGUF files of the architecture `clip`, each of which holds a tower.

use std::collections::BTreeMap;

use flowg_ir::keys::{self, Reader};
use flowg_ir::trace::Result;
use flowg_ir::{Constant, MetadataValue, Module};

use super::{Kind, MAX_CELL, Tower};
use crate::error::{Fault, refuse};
use crate::gguf::Container;
use crate::layers::{self, MAX_LAYERS, MAX_SIZE, Weights};
use crate::provenance::is_provenance;

pub(crate) const ARCHITECTURE: &str = "clip";

const KINDS: &[(&str, Kind)] = &[
    ("gemma3", Kind::Gemma3),
    ("gemma4v", Kind::Gemma4),
    ("gemma4uv", Kind::Gemma4Unified),
    ("qwen2vl_merger", Kind::Qwen2),
    ("qwen2.5vl_merger", Kind::Qwen25),
    ("qwen3vl_merger", Kind::Qwen3),
];

/// The files state no sizes of images. These are in tokens: Gemma 4's in `transformers`, and Qwen's in llama.cpp.
const GEMMA4_TOKENS: usize = 280;
const QWEN_TOKENS: [usize; 2] = [8, 4096];
/// The widths of Gemma 4 E2B and E4B, which read an image in order. No key says so.
const CAUSAL_WIDTHS: [usize; 2] = [1536, 2560];

/// Keys of the file itself, of an encoder of sound, and sizes that the tensors have too.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "clip.audio", "clip.has_*", "clip.vision.attention.head_count_kv", "clip.vision.attention.head_dim",
    "clip.vision.embedding_length", "clip.vision.feed_forward_length", "clip.vision.image_size",
    "clip.vision.projection_dim", "general", "split",
];

/// Keys are given without `clip.vision.`.
struct Settings(Reader);

impl Settings {
    fn get(&self, key: &str) -> Option<&MetadataValue> {
        self.0.get(&format!("clip.vision.{key}"))
    }

    fn wrong(key: &str, kind: &str) -> Fault {
        Fault::Malformed(format!("metadata \"clip.vision.{key}\" is missing, or is not {kind}"))
    }

    fn size(&self, key: &str, usual: Option<usize>, most: usize) -> Result<usize> {
        match (self.get(key), usual) {
            (None, Some(usual)) => Ok(usual),
            (Some(&MetadataValue::Int(size)), _) if (1..=most as i64).contains(&size) => Ok(size as usize),
            _ => Err(Self::wrong(key, &format!("a size from 1 to {most}"))),
        }
    }

    fn colour(&self, key: &str) -> Result<[f64; 3]> {
        match self.get(key) {
            Some(MetadataValue::Floats(levels)) if levels.iter().all(|level| level.is_finite()) => {
                levels[..].try_into().ok()
            }
            _ => None,
        }
        .ok_or_else(|| Self::wrong(key, "three numbers"))
    }

    fn kind(&self) -> Result<Kind> {
        let [own, shared] = [self.get("projector_type"), self.0.get("clip.projector_type")];
        let Some(MetadataValue::Text(name)) = own.or(shared) else {
            refuse!(Unsupported, "it has no \"clip.projector_type\" for images")
        };
        let Some(&(_, kind)) = KINDS.iter().find(|(known, _)| known == name) else {
            let known = Vec::from_iter(KINDS.iter().map(|(known, _)| *known)).join(", ");
            refuse!(Unsupported, "unknown projector type {:?}; supported: {known}", format!("{name:.80}"))
        };
        Ok(kind)
    }

    fn tower(&self) -> Result<Tower> {
        let mut tower = Tower::usual(self.kind()?);
        let (kind, is_set) = (tower.kind, |key| self.0.get(key) == Some(&MetadataValue::Bool(true)));
        if kind == Kind::Gemma4Unified {
            for key in ["clip.vision.block_count", "clip.vision.attention.head_count"] {
                self.0.allow(key, &[0.0]);
            }
        } else {
            tower.layers = self.size("block_count", None, MAX_LAYERS)?;
            tower.heads = self.size("attention.head_count", None, MAX_SIZE)?;
        }
        tower.patch = self.size("patch_size", None, MAX_CELL)?;
        [tower.mean, tower.deviation] = [self.colour("image_mean")?, self.colour("image_std")?];
        tower.epsilon = match self.get("attention.layer_norm_epsilon") {
            Some(&MetadataValue::Float(epsilon @ 0.0..1.0)) => epsilon,
            _ => return Err(Self::wrong("attention.layer_norm_epsilon", "a small number")),
        };
        let activation = match (is_set("clip.use_gelu"), is_set("clip.use_silu")) {
            (true, true) => refuse!(Malformed, "metadata \"clip.use_gelu\" and \"clip.use_silu\" are both true"),
            (_, true) => "silu",
            (false, _) if kind != Kind::Gemma4 => "quick_gelu",
            _ => "gelu_pytorch_tanh",
        };
        tower.activation = layers::activation(activation).unwrap_or(tower.activation);

        let is_qwen = matches!(kind, Kind::Qwen2 | Kind::Qwen25 | Kind::Qwen3);
        let merge = if is_qwen { "spatial_merge_size" } else { "projector.scale_factor" };
        tower.merge = self.size(merge, Some(tower.merge), MAX_CELL)?;
        let area = tower.cell().pow(2);
        tower.pixels = match kind {
            Kind::Gemma3 => [self.size("image_size", None, MAX_SIZE)?.pow(2); 2],
            _ if is_qwen => [
                self.size("image_min_pixels", Some(QWEN_TOKENS[0] * area), i32::MAX as usize)?,
                self.size("image_max_pixels", Some(QWEN_TOKENS[1] * area), i32::MAX as usize)?,
            ],
            _ => [1, GEMMA4_TOKENS * area],
        };
        match kind {
            Kind::Gemma4 => {
                tower.is_bidirectional = !CAUSAL_WIDTHS.contains(&self.size("projection_dim", None, MAX_SIZE)?)
            }
            Kind::Qwen25 => {
                let period = self.size("n_wa_pattern", None, MAX_LAYERS)?;
                tower.global_layers = (period - 1..tower.layers).step_by(period).collect();
                tower.window = self.size("window_size", Some(tower.window), MAX_SIZE)?;
            }
            Kind::Qwen3 if let Some(MetadataValue::Ints(flags)) = self.get("is_deepstack_layers") => {
                tower.deepstack = (0..flags.len()).filter(|&layer| flags[layer] != 0).collect();
            }
            _ => {}
        }
        Ok(tower)
    }
}

/// Older converters gave the two layers of a feed-forward network each other's names.
fn mend_names(tensors: BTreeMap<String, Constant>) -> BTreeMap<String, Constant> {
    let rows = |name: &str| tensors.get(name).and_then(|tensor| tensor.shape().first().copied());
    if rows("v.blk.0.ffn_down.weight") == rows("v.blk.0.ln1.weight")
        || rows("v.blk.0.ffn_up.weight") != rows("v.blk.0.ln1.weight")
    {
        return tensors;
    }
    let swapped = |name: String| match name.contains("ffn_up") {
        true => name.replace("ffn_up", "ffn_down"),
        false => name.replace("ffn_down", "ffn_up"),
    };
    tensors.into_iter().map(|(name, tensor)| (swapped(name), tensor)).collect()
}

pub(crate) fn build(Container { metadata, mut tensors, .. }: Container) -> Result<Module> {
    let settings = Settings(Reader::new(metadata));
    let tower = settings.tower()?;
    settings.0.finish(|key| !keys::is_named(key, HARMLESS) && !is_provenance(key)).map_err(Fault::Unsupported)?;
    // A file may hold an encoder of sound too.
    tensors.retain(|name, _| !keys::is_named(name, &["a", "mm.a"]));
    tower.build(Weights::new(mend_names(tensors)))
}
