//! Weights as the device holds them: their layout, and the host's repacking into it.

mod contents;
mod layout;
mod repack;
mod vectors;

pub use contents::Contents;
pub(crate) use layout::{Coded, Format, Layout, Plane, QUAD_ORDER, TILE, UNIT};
pub(crate) use vectors::{Book, Lookup, Nibbles};
pub use vectors::{Vectors, distinct};
