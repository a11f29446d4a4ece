//! Weights as the device holds them: their layout, and the host's repacking into it.

mod contents;
mod layout;
mod repack;
mod vectors;

pub use contents::Contents;
pub(crate) use layout::{Coded, Format, Layout, Plane, QUAD_ORDER, SPAN, TILE, UNIT};
pub(crate) use vectors::{Book, Lookup, Nibbles};
pub use vectors::{Vectors, distinct};

/// The size of an encoded constant on a GPU, unless none takes its codec.
pub fn packed_bytes(constant: &flowg_ir::Constant) -> Option<u64> {
    Layout::of(constant, false).ok().map(|layout| layout.bytes())
}
