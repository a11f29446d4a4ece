//! The merge loop of byte-pair encoding.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::ops::Range;

use flowg_ir::Metadata;
use flowg_ir::keys::Reader;

use super::{Result, TokenizerError, setting};

/// The rank and the outcome of joining two tokens.
pub(super) type Merges = HashMap<(u32, u32), (u32, u32)>;

/// The model's list of merges, as far as `id` knows their tokens.
pub(super) fn read(reader: &Reader, id: impl Fn(&str) -> Option<u32>) -> Result<Merges> {
    let rules = setting(reader, "merges", Metadata::texts)?;
    let rules = rules.ok_or_else(|| TokenizerError::new("merges", "it is missing"))?;
    let (mut merges, mut joined) = (HashMap::with_capacity(rules.len()), String::new());
    for (rank, rule) in (0..).zip(rules) {
        let malformed = || TokenizerError::new("merges", format!("merge {rank} is not two tokens and a space"));
        let (left, right) = rule.split_once(' ').ok_or_else(malformed)?;
        joined.clear();
        joined.extend([left, right]);
        if let (Some(left), Some(right), Some(id)) = (id(left), id(right), id(&joined)) {
            merges.entry((left, right)).or_insert((rank, id));
        }
    }
    Ok(merges)
}

/// A stretch of the input, and its token if it has one.
#[derive(Clone)]
pub(super) struct Part {
    pub span: Range<usize>,
    pub id: Option<u32>,
}

/// Joins neighbours until `rule` allows no more: the lowest rank first, and the leftmost among equals.
/// `rule` gives the rank and the id of the joined token. The time is O(n log n).
pub(super) fn merge(
    mut parts: Vec<Part>,
    rule: impl Fn(&Part, &Part) -> Option<(u32, u32)>,
) -> impl Iterator<Item = Part> {
    // A linked list over `parts`. An index past the end means "none"; an absorbed part has an empty span.
    let count = parts.len();
    let mut previous: Vec<usize> = (0..count).map(|index| index.wrapping_sub(1)).collect();
    let mut next: Vec<usize> = (1..=count).collect();
    let candidate = |parts: &[Part], left: usize, right: usize| {
        let (rank, id) = rule(parts.get(left)?, parts.get(right)?)?;
        Some(Reverse((rank, left, parts[right].span.end, id)))
    };
    let mut queue: BinaryHeap<_> = (1..count).filter_map(|right| candidate(&parts, right - 1, right)).collect();
    while let Some(Reverse((_, left, end, id))) = queue.pop() {
        let right = next[left];
        if parts[left].span.is_empty() || parts.get(right).is_none_or(|part| part.span.end != end) {
            continue;
        }
        parts[left] = Part { span: parts[left].span.start..end, id: Some(id) };
        parts[right].span = 0..0;
        next[left] = next[right];
        if let Some(link) = previous.get_mut(next[left]) {
            *link = left;
        }
        queue.extend(candidate(&parts, previous[left], left));
        queue.extend(candidate(&parts, left, next[left]));
    }
    parts.into_iter().filter(|part| !part.span.is_empty())
}
