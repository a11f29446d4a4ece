//! Gives each node a device.
//!
//! The unit is a *holding*: a weight, or the state slots that some node uses together, with all the nodes that use it
//! in any function. Holdings fill the devices in the order in which they are used, which for a network is by layers.
//! A run reads few of a model's experts, so those come last if all else then fits on the first device.

use std::collections::HashMap;

use flowg_ir::{Bindings, Module, Node, Op, Type, Value};
use petgraph::unionfind::UnionFind;

use super::survey::Survey;

/// A constant with more users in one function is a table that they share, and each device gets a copy.
const MOST_USERS: usize = 2;
/// So does one of fewer bytes.
const LEAST_BYTES: u64 = 256;
/// The last holdings that fit, among which the narrowest cut is looked for. A layer has fewer.
const NEAR: usize = 24;

/// For each function and node.
pub(super) type Homes = Vec<Vec<usize>>;

/// Whether a device, by its position, can compute a node of a function.
pub(super) type Supports<'a> = &'a dyn Fn(usize, &Survey<'_>, &Node) -> bool;

#[derive(Clone, Default)]
struct Holding {
    bytes: u64,
    /// As function and node.
    users: Vec<(usize, usize)>,
}

fn bytes(ty: &Type, sizes: &Bindings) -> u64 {
    (ty.elements() * ty.dtype().bytes() as i64).eval(sizes).map_or(0, |bytes| bytes.max(0) as u64)
}

/// The nodes that read what a router chose of a constant, such as experts or their biases, each with whether it starts a
/// mixture. Latent attention also has a matrix for each head, but uses them all.
fn experts(survey: &Survey<'_>) -> HashMap<usize, bool> {
    let (mut nodes, mut chosen, mut is_learned) = (HashMap::new(), None, vec![false; survey.graph.nodes().len()]);
    for (number, node) in survey.nodes() {
        let follows_matmul = |&value: &Value| survey.source(value).is_some_and(|source| is_learned[source]);
        match (node.op(), node.operands()) {
            (Op::ExpertMatMul(_), [_, _, choice]) if follows_matmul(choice) => {
                nodes.insert(number, chosen.replace(choice) != Some(choice));
            }
            (Op::Gather, [table, choice]) if survey.constant(*table).is_some() && follows_matmul(choice) => {
                nodes.insert(number, false);
            }
            _ => {}
        }
        is_learned[number] = matches!(node.op(), Op::MatMul { .. }) || node.operands().iter().any(follows_matmul);
    }
    nodes
}

/// The holdings in their order, each with what a cut in front of it costs: the bytes that would cross it. The first
/// device has `room`.
fn holdings(module: &Module, surveys: &[Survey<'_>], sizes: &Bindings, room: u64) -> Vec<(Holding, u64)> {
    let (states, size) = (module.states().len(), |id| module.constant(id).data().len() as u64);
    let mut joined = UnionFind::new(states + module.constants().len());
    for survey in surveys {
        for (_, node) in survey.nodes() {
            _ = survey.slots(node).reduce(|a, b| if joined.union(a.index(), b.index()) { b } else { a });
        }
    }
    let mut all = vec![Holding::default(); states + module.constants().len()];
    for id in module.state_ids() {
        let holding = &mut all[joined.find(id.index())];
        holding.bytes = holding.bytes.saturating_add(bytes(module.state(id).ty(), sizes));
    }
    module.constant_ids().for_each(|id| all[states + id.index()].bytes = size(id));
    for (function, survey) in surveys.iter().enumerate() {
        let constants = |node: &Node| Vec::from_iter(node.operands().iter().filter_map(|&x| survey.constant(x)));
        let mut users = HashMap::<_, usize>::new();
        survey.nodes().flat_map(|(_, node)| constants(node)).for_each(|id| *users.entry(id).or_default() += 1);
        for (number, node) in survey.nodes() {
            let weight = constants(node)
                .into_iter()
                .filter(|id| users[id] <= MOST_USERS && size(*id) >= LEAST_BYTES)
                .max_by_key(|&id| size(id));
            let slot = survey.slots(node).next().map(|slot| joined.find(slot.index()));
            slot.or(weight.map(|id| states + id.index())).inspect(|&at| all[at].users.push((function, number)));
        }
    }

    let Some((main, survey)) = surveys.iter().enumerate().max_by_key(|(_, survey)| survey.graph.nodes().len()) else {
        return vec![];
    };
    let (graph, mut last_use) = (survey.graph, HashMap::new());
    for (number, node) in survey.nodes() {
        last_use.extend(node.operands().iter().filter_map(|&x| Some((x, (survey.source(x)?, number)))));
    }
    let mut crossing = vec![0u64; graph.nodes().len() + 1];
    for (value, (source, last)) in last_use {
        crossing[source + 1] = crossing[source + 1].wrapping_add(bytes(graph.ty(value), sizes));
        crossing[last + 1] = crossing[last + 1].wrapping_sub(bytes(graph.ty(value), sizes));
    }
    (1..crossing.len()).for_each(|at| crossing[at] = crossing[at].wrapping_add(crossing[at - 1]));
    // A table that is only looked up gains the least from a fast device, and what other functions use comes last too.
    let (end, mut experts) = (graph.nodes().len(), experts(survey));
    let last_user =
        |holding: &Holding| holding.users.iter().rfind(|&&(function, _)| function == main).map(|user| user.1);
    let position =
        |holding: &Holding| last_user(holding).filter(|&node| *graph.nodes()[node].op() != Op::Gather).unwrap_or(end);
    all.retain(|holding| !holding.users.is_empty());
    let is_dense = |holding: &&Holding| position(holding) < end && !experts.contains_key(&position(holding));
    if all.iter().filter(is_dense).fold(0u64, |sum, holding| sum.saturating_add(holding.bytes)) > room {
        experts.clear();
    }
    let rank_and_cut = |holding: &Holding| match last_user(holding).and_then(|node| Some((node, *experts.get(&node)?)))
    {
        Some((node, starts_mixture)) => ((1, node), if starts_mixture { 0 } else { u64::MAX }),
        None if position(holding) == end => ((2, end), crossing[end]),
        None => ((0, position(holding)), crossing[position(holding)]),
    };
    all.sort_by_cached_key(|holding| rank_and_cut(holding).0);
    let cuts: Vec<_> = all.iter().map(|holding| rank_and_cut(holding).1).collect();
    all.into_iter().zip(cuts).collect()
}

/// Each device takes, of what is left, all that it supports and has `room` for. The last takes the rest.
pub(super) fn fill(
    module: &Module,
    surveys: &[Survey<'_>],
    sizes: &Bindings,
    room: &[u64],
    supports: Supports,
) -> Homes {
    let (mut left, last, mut overflows) = (holdings(module, surveys, sizes, room[0]), room.len() - 1, false);
    let mut homes: Vec<_> = surveys.iter().map(|survey| vec![None; survey.graph.nodes().len()]).collect();
    for (device, &room) in room.iter().enumerate() {
        let can = |&(f, node): &(usize, usize)| supports(device, &surveys[f], &surveys[f].graph.nodes()[node]);
        let (mut own, others): (Vec<_>, Vec<_>) =
            left.into_iter().partition(|(holding, _)| device == last || holding.users.iter().all(can));
        let (mut used, mut sums) = (0u64, vec![0]);
        for (holding, _) in &own {
            used = used.saturating_add(holding.bytes);
            sums.push(used);
        }
        let mut taken = if device == last { own.len() } else { sums.partition_point(|&sum| sum <= room) - 1 };
        if taken < own.len() {
            // A mixture is never cut.
            taken -= own[1..=taken].iter().rev().take_while(|(_, cost)| *cost == u64::MAX).count();
            let near = (taken.saturating_sub(NEAR)..=taken).rev().filter(|&cut| sums[cut] >= sums[taken] / 4 * 3);
            (taken, overflows) = (near.min_by_key(|&cut| own[cut].1).unwrap_or(taken), true);
        }
        own.drain(..taken).flat_map(|(holding, _)| holding.users).for_each(|(f, node)| homes[f][node] = Some(device));
        left = [own, others].concat();
    }

    let settle = |(survey, mut homes): (&Survey<'_>, Vec<Option<usize>>)| {
        let from = |first: usize, node| (first..last).find(|&device| supports(device, survey, node)).unwrap_or(last);
        // A node stays with the latest holding that it descends from. One with none, or a broadcast, joins its first user.
        let mut latest = vec![None; homes.len()];
        for (number, node) in survey.nodes().filter(|_| overflows) {
            let sources = node.operands().iter().filter_map(|&operand| survey.source(operand));
            latest[number] = homes[number].map(|home| (number, home)).or(sources.filter_map(|x| latest[x]).max());
            let stays = latest[number].filter(|_| !matches!(node.op(), Op::Broadcast(_)));
            homes[number] = homes[number].or(stays.map(|(_, device)| from(device, node)));
        }
        let mut wanted = vec![0; homes.len()];
        for (number, node) in survey.nodes().rev() {
            let home = *homes[number].get_or_insert_with(|| from(if overflows { wanted[number] } else { 0 }, node));
            node.operands()
                .iter()
                .filter_map(|&operand| survey.source(operand))
                .for_each(|source| wanted[source] = home);
        }
        homes.into_iter().map(Option::unwrap_or_default).collect()
    };
    surveys.iter().zip(homes).map(settle).collect()
}

/// Numbers the sets of nodes that share no computed value and no state, and gives their count.
pub(super) fn components(survey: &Survey<'_>) -> (Vec<usize>, usize) {
    let (mut joined, mut users) = (UnionFind::new(survey.graph.nodes().len()), HashMap::new());
    for (number, node) in survey.nodes() {
        let others = survey.slots(node).map(|slot| *users.entry(slot).or_insert(number));
        for other in others.chain(node.operands().iter().filter_map(|&operand| survey.source(operand))) {
            joined.union(number, other);
        }
    }
    let (mut numbers, mut homes) = (HashMap::new(), vec![0; survey.graph.nodes().len()]);
    for (number, _) in survey.nodes() {
        let next = numbers.len();
        homes[number] = *numbers.entry(joined.find(number)).or_insert(next);
    }
    (homes, numbers.len())
}
