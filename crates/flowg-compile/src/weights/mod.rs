//! Weights as the device holds them: their layout, the host's repacking into it, and the code that decodes it.

mod contents;
mod layout;
mod repack;
mod unit;

pub use contents::Contents;
pub(crate) use layout::{Layout, TILE, UNIT};
pub(crate) use unit::{LEVEL_PAIRS, Packed, QUAD_ORDER, Unit};
