//! The CPU and Vulkan devices against the reference interpreter, on seeded graphs and data.
//!
//! `FLOWG_TARGET` chooses which kernels are tested. The ignored tests use the sizes of real models, for a real GPU.

mod attention;
mod blocks;
mod case;
mod control;
mod dense;
mod devices;
mod effects;
mod experts;
mod graphs;
mod kernels;
mod last_place;
mod long;
mod operations;
mod resident;
mod stages;
mod symbols;
mod weights;
mod wide;
mod windows;
