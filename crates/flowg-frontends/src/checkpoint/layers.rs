//! The settings that tell layers apart: which slide, which attend, and which have experts.

use flowg_ir::keys;
use serde_json::Value;

use super::config::Translation;
use super::forms::Implied;
use crate::error::{Fault, refuse};

/// As many layers as a GGUF file may have tensors.
const MAX_LAYERS: i64 = 1 << 16;

/// Which layers have a sliding window, in the families that follow Llama and Qwen.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sliding {
    Never,
    /// All, if `sliding_window` is set.
    All,
    /// Those of `layer_types`, or else all.
    Listed,
    /// All, with `use_sliding_window`.
    AllOnRequest,
    /// With `use_sliding_window`, those of `layer_types`, or else those from `max_window_layers` on.
    ListedOnRequest,
}

/// For each layer, whether it is not the last of its `period`.
pub(super) fn all_but_every(period: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|layer| !layer.is_multiple_of(period)).collect()
}

impl Translation<'_> {
    pub(super) fn layers(&self) -> usize {
        self.size("block_count").min(MAX_LAYERS) as usize
    }

    pub(super) fn set_flags(&mut self, key: &str, flags: &[bool]) {
        self.set(key, flags.iter().copied().map(i64::from).collect::<Vec<_>>());
    }

    /// [`all_but_every`] with the period of this name.
    pub(super) fn all_but_every(&mut self, name: &str, usual: i64) -> Result<Vec<bool>, Fault> {
        match self.config.integer(name)?.unwrap_or(usual) {
            period @ 1.. => Ok(all_but_every(period as usize, self.layers())),
            _ => Err(self.config.wrong(name, "positive")),
        }
    }

    /// For each layer, whether a list of numbers has it.
    pub(super) fn listed_layers(&mut self, name: &str) -> Result<Option<Vec<bool>>, Fault> {
        let Some(numbers) = self.config.integers(name)? else { return Ok(None) };
        let mut flags = vec![false; self.layers()];
        for number in numbers {
            flags.get_mut(number as usize).into_iter().for_each(|flag| *flag = true);
        }
        Ok(Some(flags))
    }

    /// For each layer, whether `layer_types` calls it one of `names`, and not full attention. A list with any other
    /// type is left, to be refused.
    pub(super) fn layer_types(&mut self, names: &[&str], usual: Vec<bool>) -> Result<Vec<bool>, Fault> {
        let is_named = |kind: &Value| match kind.as_str()? {
            "attention" | "full_attention" => Some(false),
            kind => names.contains(&kind).then_some(true),
        };
        let listed = self.config.peek("layer_types").as_array().and_then(|kinds| kinds.iter().map(is_named).collect());
        let Some(listed): Option<Vec<_>> = listed else { return Ok(usual) };
        if listed.len() != self.layers() {
            refuse!(Malformed, "\"layer_types\" has {} entries for {} layers", listed.len(), self.layers());
        }
        self.config.take("layer_types");
        Ok(listed)
    }

    fn set_window(&mut self, window: Option<i64>, slides: &[bool]) {
        if let Some(window) = window {
            self.set("attention.sliding_window", window);
            self.set_flags("attention.sliding_window_pattern", slides);
        }
    }

    /// Gives `sliding_window` to the layers that `layer_types` names, or else to the `usual` ones.
    pub(super) fn window_in(&mut self, usual: Vec<bool>) -> Result<(), Fault> {
        let (window, slides) =
            (self.config.integer("sliding_window")?, self.layer_types(&["sliding_attention"], usual)?);
        // Without a key an architecture would take its usual window.
        self.set_window(window.or(self.int("context_length")), &slides);
        Ok(())
    }

    /// A setting that `transformers` does not apply in this family is left, unless it says what happens anyway.
    pub(super) fn sliding_window(&mut self, sliding: Sliding) -> Result<(), Fault> {
        let (context, config) = (self.int("context_length"), &mut self.config);
        let is_on_request = matches!(sliding, Sliding::AllOnRequest | Sliding::ListedOnRequest);
        let is_declined = config.peek("use_sliding_window") == false;
        let window = match sliding {
            Sliding::Never if !is_declined && config.peek("sliding_window").as_i64() < context => None,
            Sliding::Never => config.integer("sliding_window").map(|_| None)?,
            _ if is_on_request && config.peek("use_sliding_window") != true => {
                config.integer("sliding_window").map(|_| None)?
            }
            _ => config.integer("sliding_window")?,
        };
        config.allow("use_sliding_window", window.is_some());
        if window.is_none() && sliding != Sliding::Never {
            config.take("use_sliding_window");
        }

        let first = config.integer("max_window_layers")?.filter(|_| sliding == Sliding::ListedOnRequest).unwrap_or(0);
        let mut slides: Vec<_> = (0..self.layers() as i64).map(|layer| window.is_some() && layer >= first).collect();
        if matches!(sliding, Sliding::Listed | Sliding::ListedOnRequest) {
            slides = self.layer_types(&["sliding_attention"], slides)?;
        } else {
            let kind = if window.is_some() { "sliding_attention" } else { "full_attention" };
            self.config.allow("layer_types", vec![kind; slides.len()]);
        }
        self.set_window(window, &slides);
        Ok(())
    }

    /// GGUF marks a layer that has another mixer by giving it no key-value heads.
    pub(super) fn without_attention_in(&mut self, layers: &[bool]) {
        let heads = self.int("attention.head_count_kv").unwrap_or(self.size("attention.head_count"));
        let counts: Vec<_> = layers.iter().map(|&lacks| if lacks { 0 } else { heads }).collect();
        self.set("attention.head_count_kv", counts);
    }

    /// Drops the settings of experts, since no layer has any.
    pub(super) fn without_experts(&mut self) {
        let all = self.key("expert_*");
        keys::remove(&mut self.container.metadata, &[all]);
    }

    /// So many layers come before the first with experts.
    pub(super) fn dense_at_first(&mut self, count: i64) {
        self.set("leading_dense_block_count", count);
        if count >= self.layers() as i64 {
            self.without_experts();
        }
    }

    /// Notes for each layer whether a setting gives it the weights of a module, if it says anything of that.
    pub(super) fn implies(&mut self, key: &'static str, module: &str, is_there: impl Fn(usize) -> Option<bool>) {
        let of_layer =
            |layer| Some(Implied { key, tensor: format!("blk.{layer}.{module}.weight"), is_there: is_there(layer)? });
        let layers = self.layers();
        self.layout.implied.extend((0..layers).filter_map(of_layer));
    }
}
