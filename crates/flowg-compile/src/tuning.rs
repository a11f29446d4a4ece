//! The templates' parameters, and values for them.

use std::collections::BTreeMap;

/// Values of template parameters, by name.
pub type Settings = BTreeMap<String, u32>;

/// Each parameter, as `template.name`, and the values that it may take.
pub const PARAMETERS: &[(&str, &[u32])] = &[
    ("attention.threads", &[64, 128, 256, 512, 1024]),
    ("attention.batch", &[8, 16, 32, 64]),
    ("attention.heads", &[1, 2, 4]),
    ("attention.resident", &[256, 512, 1024, 2048]),
    ("attention.share", &[64, 128, 256, 512, 1024]),
    ("long_scan.threads", &[128, 256, 512]),
    ("long_scan.rows", &[1, 2, 4, 8]),
    ("map.threads", &[64, 128, 256, 512, 1024]),
    ("matmul.sums", &[16, 32, 64]),
    ("matvec.threads", &[128, 256, 512, 1024]),
    ("matvec.resident", &[256, 512, 1024, 1536, 2048, 4096]),
    ("matvec.words", &[8, 16, 24, 32, 48, 64]),
    ("matvec.rows", &[16, 32, 64, 128, 256]),
    ("radix.share", &[8, 12, 16, 24, 32]),
    ("reduce.places", &[1, 2, 4, 7]),
    ("reduce.threads", &[64, 128, 256, 512, 1024]),
    ("tile_attention.block", &[32, 64]),
    ("tile_attention.subgroups", &[2, 4, 8]),
    ("tile_matmul.height", &[16, 32, 64, 128, 192, 256]),
    ("tile_matmul.columns", &[32, 64, 96, 128, 192, 256]),
    ("tile_matmul.depth", &[32, 64, 128, 256, 512, 1024]),
    ("tile_matmul.across", &[1, 2, 4, 8]),
    ("tile_matmul.down", &[1, 2, 4]),
    ("tile_matmul.distance", &[1, 2, 3, 4]),
    ("tile_matmul.slices", &[1, 2, 4, 8]),
    ("tile_matmul.group_rows", &[16, 64, 256, 1 << 20]),
    ("tile_matmul.direct_rows", &[0, 32, 64]),
    ("tile_matmul.splits", &[1, 2, 3, 4, 6, 8]),
    ("tile_matmul.stages", &[3, 4, 5, 6]),
    ("tile_matmul.batch", &[1, 2, 4, 8]),
];

/// What is wrong with `settings`, if anything.
pub(crate) fn fault(settings: &Settings) -> Option<String> {
    settings.iter().find_map(|(name, value)| match PARAMETERS.iter().find(|(known, _)| known == name) {
        None => Some(format!("no template has a parameter {name:?}")),
        Some((_, values)) if !values.contains(value) => Some(format!("{name} must be one of {values:?}")),
        Some(_) => None,
    })
}

/// What tuning needs to know of one of a program's kernels.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tunable {
    /// Its template, which the names of its parameters start with.
    pub template: &'static str,
    /// The same wherever this build of flowg computes the same thing at about the same sizes.
    pub key: String,
}
