//! The kernel templates. Each writes the loops of one kind of group and leaves what is fused around them to [`Fused`].

mod affine;
mod attention;
mod blocks;
mod compact;
mod double;
mod each;
mod fused;
mod line;
mod long_scan;
mod map;
mod matmul;
mod matvec;
mod packed;
mod problem;
mod radix;
mod rank;
mod recurrence;
mod reduce;
mod routing;
mod scalar;
mod serial_matmul;
mod stretch;
mod tables;
mod tally;
mod tile_attention;
mod tile_matmul;
mod trig;
mod window;

use flowg_ir::{Dim, FunctionGraph};

pub(crate) use fused::{Fused, Leaf};

use crate::claims::{Template, few, is_batch, known};
use crate::fuse::Group;
use crate::kernel::{Builder, Index};
use crate::{Region, Target};

/// How to dispatch a kernel.
#[derive(Clone)]
pub(crate) struct Launch {
    pub(crate) groups: [Dim; 3],
    /// The region and bytes of each buffer that the template added for itself.
    pub(crate) scratch: Vec<(Region, Dim)>,
}

impl Launch {
    fn of(x: impl Into<Dim>, y: impl Into<Dim>, z: impl Into<Dim>) -> Self {
        Self { groups: [x.into(), y.into(), z.into()], scratch: vec![] }
    }

    /// At least `count` workgroups, and the number of this one. Devices limit each axis, so many take two.
    pub(crate) fn line(k: &Builder, count: Dim) -> (Self, Index<'_>) {
        const WIDTH: u32 = 1 << 15;
        match count.as_const() {
            Some(count) if count <= WIDTH.into() => (Self::of(count, 1, 1), k.group(0).val().below(count as u32)),
            _ => {
                let launch = Self::of(count.minimum(&WIDTH.into()), count.ceil_div(&WIDTH.into()), 1);
                (launch, k.group(1) * WIDTH + k.group(0))
            }
        }
    }
}

/// The dispatches that a group takes, one after another. All of them ask for the same scratch memory.
pub(crate) fn dispatches(graph: &FunctionGraph, group: &Group) -> usize {
    match group.template {
        Template::LongScan => long_scan::PASSES,
        Template::Radix => radix::passes(graph.ty(graph.nodes()[group.branches[0].anchors[0]].operands()[0]).dtype()),
        Template::Custom => 0,
        _ => 1,
    }
}

/// Writes the kernel of one of a group's dispatches.
pub(crate) fn write(fused: &Fused<'_>) -> Launch {
    match fused.group.template {
        Template::Map => tally::write(fused).unwrap_or_else(|| map::write(fused)),
        Template::Each => each::write(fused),
        Template::Reduce if window::applies(fused) => window::write(fused),
        Template::Reduce => reduce::write(fused),
        Template::Scan => line::scan(fused),
        Template::Sort if rank::applies(fused) => rank::write(fused),
        Template::Sort => line::sort(fused),
        Template::LongScan => long_scan::write(fused),
        Template::Radix => radix::write(fused),
        Template::Custom => unreachable!("it has no dispatch to write"),
        Template::Recurrence => recurrence::write(fused),
        Template::Matvec => matvec::write(fused),
        Template::Matmul if fused.target.workgroup_barriers => matmul::write(fused),
        Template::Matmul => serial_matmul::write(fused),
        Template::TileMatmul => tile_matmul::write(fused),
        Template::Attention => attention::write(fused),
        Template::TileAttention => tile_attention::write(fused),
    }
}

/// The largest power of two, up to `limit`, that is known to divide `dim`.
fn run_length(dim: &Dim, limit: u32) -> u32 {
    let divides = |run: &u32| dim.floor_div(&(*run).into()) * i64::from(*run) == *dim;
    (1..=limit.ilog2()).rev().map(|power| 1 << power).find(divides).unwrap_or(1)
}

/// The workgroup size called `name`, within what the target allows.
fn threads(target: &Target, name: &str, default: u32) -> u32 {
    if !target.workgroup_barriers {
        return 1;
    }
    1 << target.tuned(name, default).min(target.max_threads).max(target.subgroup).max(32).ilog2()
}

/// The workgroup size of a kernel whose threads never wait for one another.
fn independent_threads(target: &Target) -> u32 {
    if target.workgroup_barriers { threads(target, "map.threads", 128) } else { 128 }
}

/// The most threads that may share a line of `len` elements: a subgroup, or as many more as keep each one's share in
/// registers.
fn sharing_lanes(target: &Target, len: u32) -> u32 {
    const SHARE: u32 = 16;
    let needed = if target.workgroup_barriers { len.div_ceil(SHARE).next_power_of_two().min(32) } else { 1 };
    needed.max(target.subgroup)
}
