//! Orders dispatches by what they read and write, and lets working buffers be reused once they are dead.

use std::collections::BTreeSet;
use std::hash::Hash;

use flowg_ir::Dim;
use foldhash::HashMap;
use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};

/// The earliest level of each dispatch, given its reads and writes in an order that is right when run one by one.
///
/// Dispatches of one level touch nothing that another of them writes, so barriers are needed only between levels.
pub(crate) fn levels<'a, P: Eq + Hash + 'a>(accesses: impl IntoIterator<Item = (&'a [P], &'a [P])>) -> Vec<usize> {
    let mut hazards = DiGraph::<usize, ()>::new();
    // For each place, its last writer and its readers since.
    let mut history: HashMap<&P, (Option<NodeIndex>, Vec<NodeIndex>)> = HashMap::default();
    for (reads, writes) in accesses {
        let this = hazards.add_node(0);
        let mut earlier = Vec::new();
        for place in reads {
            let (writer, readers) = history.entry(place).or_default();
            earlier.extend(*writer);
            readers.push(this);
        }
        for place in writes {
            let (writer, readers) = history.entry(place).or_default();
            earlier.extend(writer.replace(this).into_iter().chain(readers.drain(..)));
        }
        hazards.extend_with_edges(earlier.into_iter().filter(|&other| other != this).map(|other| (other, this)));
    }
    for this in hazards.node_indices() {
        let after = hazards.neighbors_directed(this, Direction::Incoming).map(|other| hazards[other] + 1);
        hazards[this] = after.max().unwrap_or(0);
    }
    hazards.node_weights().copied().collect()
}

/// Working memory that is in use from level `first` to level `last`.
pub(crate) struct Lifetime {
    pub(crate) bytes: Dim,
    pub(crate) first: usize,
    pub(crate) last: usize,
}

/// The size of each buffer that is needed, and the buffer of each lifetime.
pub(crate) fn share_buffers(lifetimes: &[Lifetime]) -> (Vec<Dim>, Vec<usize>) {
    let mut order: Vec<_> = (0..lifetimes.len()).collect();
    order.sort_by_key(|&i| lifetimes[i].first);
    // Sizes can be compared only where they differ by a constant, so each is split into its symbolic part and the rest.
    let mut classes = HashMap::<Dim, usize>::default();
    let (mut sizes, mut homes) = (Vec::<(Dim, i64)>::new(), vec![0; lifetimes.len()]);
    // The class, the rest and the number of each free buffer, and before those the last level of each busy one.
    let (mut free, mut busy) = (BTreeSet::<(usize, i64, usize)>::new(), BTreeSet::new());
    for i in order {
        let Lifetime { bytes, first, last } = &lifetimes[i];
        while busy.first().is_some_and(|(until, _)| until < first) {
            free.extend(busy.pop_first().map(|(_, buffer)| buffer));
        }
        let rest = bytes.substitute(|_| Some(0.into())).as_const().unwrap_or(0);
        let (symbolic, count) = (bytes - rest, classes.len());
        let class = *classes.entry(symbolic.clone()).or_insert(count);
        let nearest = [free.range((class, rest, 0)..).next(), free.range(..(class, rest, 0)).next_back()];
        let nearest = nearest.into_iter().flatten().filter(|buffer| buffer.0 == class).copied();
        homes[i] = match nearest.min_by_key(|buffer| buffer.1.abs_diff(rest)).and_then(|buffer| free.take(&buffer)) {
            Some((.., buffer)) => buffer,
            None => {
                sizes.push((symbolic, rest));
                sizes.len() - 1
            }
        };
        sizes[homes[i]].1 = sizes[homes[i]].1.max(rest);
        busy.insert((*last, (class, sizes[homes[i]].1, homes[i])));
    }
    (sizes.into_iter().map(|(symbolic, rest)| symbolic + rest).collect(), homes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_waits_for_earlier_reads_and_independent_work_does_not() {
        let accesses: [(&[char], &[char]); 4] =
            [(&['s'], &['a']), (&['s'], &['b']), (&[], &['s']), (&['a', 's'], &['c'])];
        assert_eq!(levels(accesses), [0, 0, 1, 2]);
    }

    #[test]
    fn a_buffer_is_reused_only_across_a_barrier() {
        let lifetime = |bytes: i64, first, last| Lifetime { bytes: bytes.into(), first, last };
        let (sizes, homes) = share_buffers(&[lifetime(8, 0, 1), lifetime(8, 1, 2), lifetime(16, 2, 3)]);
        assert_eq!((sizes, homes), (vec![16.into(), 8.into()], vec![0, 1, 0]));
    }
}
