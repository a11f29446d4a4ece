//! Functions of texts. A device sees only codes, so the host applies a function to each different text, and the graph
//! looks the answers up. The compiler does that for the texts that it knows; for open ones each run does, by [`Step`]s.

mod function;
mod steps;

use flowg_ir::{DType, Tensor};
pub(crate) use function::{Answer, Function};
pub(crate) use steps::{Origin, Step, Texts};

use crate::Error;
use crate::host::{element, tensor};
use crate::labels::Labels;

/// The most pairs of texts that are joined without knowing which of them occur.
pub(crate) const MAX_PAIRS: usize = 1 << 22;
/// The code under the last key of a table, which stands for every key that the table lacks.
pub(crate) const UNFORESEEN: i32 = -2;

/// The key of two codes.
pub(crate) fn pair(first: i32, second: i32) -> i64 {
    i64::from(first) << 32 | i64::from(second)
}

pub(crate) fn unpair(key: i64) -> [usize; 2] {
    [(key >> 32) as usize, key as u32 as usize]
}

/// The different ones, in order.
pub(crate) fn distinct<T: Ord + std::hash::Hash>(all: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut distinct = Vec::from_iter(all.into_iter().collect::<foldhash::HashSet<_>>());
    distinct.sort_unstable();
    distinct
}

/// How the element with these bits prints; nothing if it is an empty cell.
pub(crate) fn spelled(bits: i64, dtype: DType, labels: &Labels, decimals: Option<u8>) -> Result<Option<String>, Error> {
    let one = tensor(dtype, &[1], [bits.cast_unsigned()].into_iter())?;
    let is_empty = if *labels == Labels::None { one.to_f64()[0].is_nan() } else { bits == labels.empty() };
    (!is_empty).then(|| element(&one, 0, labels, decimals)).transpose()
}

/// Rising keys and their codes as the two tables that the graph searches.
pub(crate) fn keyed_tables(entries: impl Iterator<Item = (i64, i32)>) -> Result<[Tensor; 2], Error> {
    let (keys, codes): (Vec<_>, Vec<_>) = entries.chain([(i64::MAX, UNFORESEEN)]).unzip();
    Ok([Tensor::from_i64([keys.len()], &keys)?, Tensor::from_i32([codes.len()], &codes)?])
}
