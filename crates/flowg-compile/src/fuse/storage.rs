//! Decides which of the nodes outside groups are stored, and gives those a group each.

use flowg_ir::{BinaryOp, Dim, FunctionGraph, Node, Op, Value};

use super::{Fusion, Group, MAX_NODES, Sink};
use crate::claims::{MOST_PARTS, Template, is_elementwise, unrolled_length};

/// The most nodes in an integer expression that is computed again by each of its readers.
const MAX_INDEX_NODES: usize = 16;

/// Whether `user` reads elements of `value` so often that computing them each time would be wasteful.
fn rereads(user: &Node, value: Value) -> bool {
    match user.op() {
        Op::MatMul { .. } | Op::CachedAttention(_) | Op::Sort { .. } | Op::Broadcast(_) => true,
        Op::ExpertMatMul(_) | Op::Sorted { .. } => true,
        Op::Map { shape, body, .. } => {
            let given =
                body.inputs()[shape.len()..].iter().zip(user.operands()).filter(|(_, operand)| **operand == value);
            given.into_iter().any(|(&(_, input), _)| !is_gathered_once(body, input, &shape.iter().product()))
        }
        Op::SelectiveScan | Op::DeltaRule => user.operands()[2..].contains(&value),
        Op::Rope(_) | Op::RmsNorm(_) => user.operands()[1..].contains(&value),
        _ => false,
    }
}

/// Whether `count` elements of a map only gather from an input, outside any loop, and together no more than it has.
fn is_gathered_once(body: &FunctionGraph, input: Value, count: &Dim) -> bool {
    let taken = |node: &Node| {
        (*node.op() == Op::Gather && !node.operands()[1..].contains(&input))
            .then(|| body.ty(node.results()[0]).elements())
    };
    let each: Option<Dim> = body.nodes().iter().filter(|node| node.operands().contains(&input)).map(taken).sum();
    each.is_some_and(|each| (body.ty(input).elements() - each * count).lower_bound() >= Some(0))
}

/// Whether `user` takes `value` only in a buffer of its own.
fn needs_memory(user: &Node, value: Value) -> bool {
    match user.op() {
        Op::Map { targets, .. } => user.operands()[..*targets].contains(&value),
        op => matches!(op, Op::Custom(_)),
    }
}

/// For each node, how often each element of its result is read, seen through views: once, or twice for more.
fn reads(fusion: &Fusion<'_>) -> Vec<usize> {
    let mut reads = vec![0; fusion.graph.nodes().len()];
    for number in (0..reads.len()).rev() {
        let count = |&user: &usize| match fusion.node(user) {
            node if rereads(node, fusion.result(number)) => 2,
            // Windows overlap.
            node if *node.op() == Op::Gather && fusion.uses.is_view(node) => 2,
            node if fusion.uses.is_view(node) && fusion.owner[user].is_none() => usize::max(reads[user], 1),
            _ => 1,
        };
        reads[number] = fusion.users_of(number).iter().map(count).sum::<usize>().min(2);
        // Paths that meet again element by element, as in `x × sigmoid(x)`, share each element.
        let is_free = |node: usize| fusion.owner[node].is_none() && is_elementwise(fusion.node(node).op());
        if fusion.users_of(number).len() > 1 && is_free(number) && fusion.epilogue(number, is_free, |_| false).len() > 1
        {
            reads[number] = 1;
        }
    }
    reads
}

/// The version of a state that an expression reads, until a node replaces it.
#[derive(Clone, Copy)]
struct Expiry {
    node: usize,
    /// Whether each element reads only the one of that state that has its own place.
    is_pointwise: bool,
}

impl Expiry {
    const NEVER: Self = Self { node: usize::MAX, is_pointwise: true };

    /// That of a node, given those of the values before it.
    fn of(fusion: &Fusion<'_>, number: usize, earlier: &[Self]) -> Self {
        let node = fusion.node(number);
        let direct = Self { node: fusion.deadlines[number], is_pointwise: true };
        let all = || node.operands().iter().map(|operand| earlier[operand.index()]).chain([direct]);
        let first = all().map(|own| own.node).min().expect("there is one");
        let keeps_places = is_elementwise(node.op()) || matches!(node.op(), Op::Reshape(_));
        Self { node: first, is_pointwise: keeps_places && all().all(|own| own.node > first || own.is_pointwise) }
    }

    /// Whether `user` reads in time. One that is an expression itself takes the expiry on.
    fn allows(self, fusion: &Fusion<'_>, user: usize) -> bool {
        let node = fusion.node(user);
        match fusion.owner[user] {
            _ if self.node == usize::MAX => true,
            Some(owner) => fusion.candidates[owner].as_ref().is_some_and(|candidate| candidate.position() < self.node),
            // Each thread reads its elements before it writes them, and narrower ones would share words.
            None if user == self.node => {
                *node.op() == Op::Assign
                    && self.is_pointwise
                    && fusion.graph.ty(node.operands()[0]).dtype().bytes() >= 4
            }
            // A view may wait for a merged group that gives its other operands.
            None => user < self.node && (node.operands().len() == 1 || !fusion.uses.is_view(node)),
        }
    }
}

/// Whether a node only scales a view for an attention, which can do that as it stages its operand.
fn scales_for_attention(fusion: &Fusion<'_>, number: usize) -> bool {
    fn ends_in_attention(fusion: &Fusion<'_>, number: usize) -> bool {
        fusion.users_of(number).iter().all(|&user| match fusion.owner[user] {
            Some(owner) => {
                fusion.candidates[owner].as_ref().is_some_and(|candidate| candidate.group.attention.is_some())
            }
            None => {
                matches!(fusion.node(user).op(), Op::Transpose(_) | Op::Reshape(_)) && ends_in_attention(fusion, user)
            }
        })
    }
    let (Op::Binary(BinaryOp::Mul), &[x, factor]) = (fusion.node(number).op(), fusion.node(number).operands()) else {
        return false;
    };
    fusion.graph.uniform(factor).is_some()
        && fusion.graph.producer(x).is_some_and(|source| fusion.uses.is_view(source))
        && ends_in_attention(fusion, number)
}

/// Whether overlapping windows slide over a value, perhaps once it is padded.
fn is_under_windows(fusion: &Fusion<'_>, number: usize) -> bool {
    // Any size that is larger than a window will do for a symbol.
    let elements = |node| fusion.graph.ty(fusion.result(node)).elements().substitute(|_| Some(64.into())).as_const();
    fusion.users_of(number).iter().any(|&user| match fusion.node(user).op() {
        Op::Pad { .. } => is_under_windows(fusion, user),
        Op::Gather => {
            fusion.uses.is_view(fusion.node(user)) && elements(user).map(|count| count / 2) >= elements(number)
        }
        _ => false,
    })
}

/// Whether a node gathers whole vectors of channels from far apart, for windows that would each do so again.
fn scatters_channels(fusion: &Fusion<'_>, number: usize) -> bool {
    let channels = fusion.graph.ty(fusion.result(number)).shape().last().and_then(Dim::as_const);
    matches!(fusion.node(number).op(), Op::Transpose(order) if order.last().is_some_and(|last| last + 1 < order.len()))
        && channels >= Some(8)
        && is_under_windows(fusion, number)
}

pub(super) fn store_the_rest(fusion: &Fusion<'_>) -> (Vec<Group>, Vec<bool>) {
    let (graph, reads) = (fusion.graph, reads(fusion));
    let (mut stored, mut expiries) = (vec![true; graph.value_count()], vec![Expiry::NEVER; graph.value_count()]);
    // For each value, the parts of its expression with the nodes in each, and the position from which it can be had.
    let (mut sizes, mut ready) =
        (vec![Vec::<(usize, usize)>::new(); graph.value_count()], vec![0; graph.value_count()]);
    let mut groups: Vec<_> =
        fusion.candidates.iter().flatten().map(|candidate| (candidate.position(), candidate.group.clone())).collect();
    for (position, group) in &groups {
        group.destinations(graph).iter().for_each(|destination| ready[destination.index()] = *position);
    }
    for (number, node) in graph.nodes().iter().enumerate() {
        let result = fusion.result(number).index();
        if fusion.owner[number].is_some() || matches!(node.op(), Op::Constant(_) | Op::State(_)) {
            stored[result] = fusion.owner[number].is_none();
            continue;
        }
        let is_formula = fusion.uses.is_formula(fusion.result(number));
        let copies = unrolled_length(graph, node).unwrap_or(1) as usize;
        let mut parts: Vec<_> = node.operands().iter().flat_map(|operand| &sizes[operand.index()]).copied().collect();
        if is_elementwise(node.op()) && !is_formula {
            // Its operands are all taken at one place, so what they share is computed once.
            parts.sort_unstable();
            parts.dedup();
            parts.push((number, 1));
        } else {
            let below = parts.iter().map(|(_, size)| size).sum::<usize>().max(usize::from(copies > 1));
            parts = vec![(number, if is_formula { 1 } else { 1 + copies * below })];
        }
        let size: usize = parts.iter().map(|(_, size)| size).sum();
        // A little integer arithmetic or a look-up costs less to repeat than the barrier after a dispatch does.
        let is_table = |value| graph.producer(value).is_some_and(|node| matches!(node.op(), Op::Constant(_)));
        let only_spread =
            || fusion.users_of(number).iter().all(|&user| matches!(fusion.node(user).op(), Op::Broadcast(_)));
        let is_matmul = |&&user: &&usize| matches!(fusion.node(user).op(), Op::MatMul { .. });
        let is_index = size <= MAX_INDEX_NODES
            && fusion.users_of(number).iter().filter(is_matmul).count() <= 1
            && (node.operands().iter().all(|&operand| !graph.ty(operand).dtype().is_float())
                || *node.op() == Op::Gather && is_table(node.operands()[0]) && only_spread());
        let is_scalar = |&number: &usize| graph.ty(fusion.result(number)).elements().as_const() == Some(1);
        let takes_once = |user: &usize| is_scalar(user) && !rereads(fusion.node(*user), fusion.result(number));
        let is_among_scalars = is_scalar(&number) && fusion.users_of(number).iter().all(takes_once);
        ready[result] = node.operands().iter().map(|operand| ready[operand.index()]).fold(number, usize::max);
        let expiry = Expiry::of(fusion, number, &expiries);
        stored[result] = fusion.uses.is_output(fusion.result(number))
            || matches!(node.op(), Op::Scatter(_) | Op::Assign | Op::Clock)
            || !fusion.users_of(number).iter().all(|&user| expiry.allows(fusion, user))
            || fusion.users_of(number).iter().any(|&user| needs_memory(fusion.node(user), fusion.result(number)))
            || matches!(node.op(), Op::Concat { .. }) && node.operands().len() == MOST_PARTS
            || size > MAX_NODES
            || scatters_channels(fusion, number)
            || reads[number] > 1
                && !fusion.uses.is_view(node)
                && !is_formula
                && !is_index
                && !is_among_scalars
                && !scales_for_attention(fusion, number);
        if !stored[result] {
            (sizes[result], expiries[result]) = (parts, expiry);
            continue;
        }
        let mut map = |sink| groups.push((ready[result], Group::new(Template::Map, vec![], sink)));
        if matches!(node.op(), Op::Scatter(_)) && !node.updates_state() {
            map(Sink::Fill(number, node.operands()[0]));
        }
        map(Sink::of(graph, number));
    }
    // Stable, so a view that waits for a merged group follows it.
    groups.sort_by_key(|(position, _)| *position);
    for branch in groups.iter().flat_map(|(_, group)| &group.branches) {
        stored[branch.sink.destination(graph).index()] = true;
    }
    (groups.into_iter().map(|(_, group)| group).collect(), stored)
}
