//! Weights as the device holds them: their layout, and the host's repacking into it.

mod contents;
mod layout;
mod repack;

pub use contents::Contents;
pub(crate) use layout::{Coded, Format, Layout, Plane, QUAD_ORDER, TILE, UNIT};
