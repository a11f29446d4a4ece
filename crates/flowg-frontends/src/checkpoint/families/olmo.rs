//! OLMo 2 and Olmo 3.

use super::llama::{LLAMA, WINDOW, plain};
use super::{Defaults, Family, Fault, Translation, family};
use crate::checkpoint::layers::{Sliding, all_but_every};

const OLMO2: Defaults = &[("rms_norm_eps", 1e-5)];
const OLMO3_BASE: f64 = 5e5;

fn olmo3(t: &mut Translation<'_>) -> Result<(), Fault> {
    t.window_in(all_but_every(4, t.layers()))?;
    t.ropes_by_layer_type(OLMO3_BASE)
}

pub(super) const FAMILIES: &[Family] = &[
    family("olmo2", "olmo2", &[OLMO2, LLAMA], |t| plain(t, Sliding::Never)),
    family("olmo3", "olmo2", &[&[("rope_theta", OLMO3_BASE)], OLMO2, WINDOW, LLAMA], olmo3),
];
