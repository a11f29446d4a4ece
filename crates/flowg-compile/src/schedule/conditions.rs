//! What must hold of an entry's sizes for its kernels to be right and to stay inside their buffers.
//!
//! The verifier has checked what it could of constant sizes. The rest is known only to the host of a run.

use flowg_ir::{Dim, FunctionGraph, Node, Op};
use foldhash::HashSet;

use crate::claims::Template;
use crate::error::place;
use crate::{Condition, Error, Target};

/// One workgroup sorts a line, and must end before a driver takes it for hung.
const LONGEST_SORT: i64 = 1 << 22;

/// Expressions that must not be negative, each with what it means if it is.
type Needs = Vec<(Dim, &'static str)>;

pub(crate) fn of_any_device(graph: &FunctionGraph, node: &Node) -> Needs {
    let shape = |operand: usize| graph.ty(node.operands()[operand]).shape();
    let result = graph.ty(node.results()[0]);
    // An empty result reads nothing.
    let if_used = |dim: Dim| dim * result.elements().minimum(&1.into());
    let mut conditions = match node.op() {
        Op::Slice { axis, start, len, step } => [start.clone(), start + (len - 1) * *step]
            .into_iter()
            .flat_map(|end| [&shape(0)[*axis] - &end - 1, end])
            .map(|room| (room * len.minimum(&1.into()), "the slice lies outside its axis"))
            .collect(),
        Op::Pad { before, after, .. } => [before, after].map(|dim| (dim.clone(), "the padding is negative")).into(),
        Op::Gather => {
            let indexed = &shape(0)[..node.operands().len() - 1];
            indexed.iter().map(|dim| (if_used(dim - 1), "it gathers from an empty axis")).collect()
        }
        Op::ArgMax => vec![(if_used(&shape(0)[result.rank()] - 1), "the last axis is empty")],
        Op::CachedAttention(cached) => {
            let pages = cached.operands(node.operands()).and_then(|operands| operands.pages);
            let lengths = shape(1)[..2].iter().chain(pages.into_iter().flat_map(|pages| graph.ty(pages).shape()));
            lengths.map(|dim| (if_used(dim - 1), "the cache is empty")).collect()
        }
        Op::ExpertMatMul(_) => vec![(if_used(&shape(1)[0] - 1), "there are no experts")],
        Op::Map { shape, .. } => {
            let tensors = node.operands().iter().chain(node.results()).map(|&value| graph.ty(value).elements());
            let fits = |count| (Dim::from(i32::MAX) - count, "a map and its arrays have fewer than 2^31 elements");
            let lengths = shape.iter().map(|len| (len.clone(), "an axis has a negative length"));
            tensors.chain([shape.iter().product()]).map(fits).chain(lengths).collect()
        }
        Op::Rope(_) => vec![(&shape(0)[2] - &shape(1)[1] * 2, "there are more angles than pairs")],
        _ => vec![],
    };
    conditions.extend(result.shape().iter().map(|dim| (dim.clone(), "an axis has a negative length")));
    conditions
}

pub(crate) fn of_a_gpu(graph: &FunctionGraph, node: &Node, target: &Target) -> Needs {
    let shape = |operand: usize| graph.ty(node.operands()[operand]).shape();
    let at_most = |most: i64, dim: &Dim| Dim::from(most) - dim;
    let mut conditions = match node.op() {
        Op::Sort { axis, .. }
            if target.multi_dispatch && Template::anchored_by(graph, node, target) == Some(Template::Sort) =>
        {
            vec![(
                at_most(LONGEST_SORT, &shape(0)[*axis]),
                "its kernel was made for short lines, of up to 2^22 elements",
            )]
        }
        // No binding is empty, so the kernel would find an element.
        Op::Custom(_) => {
            let is_used =
                node.results().iter().map(|&result| graph.ty(result).elements()).sum::<Dim>().minimum(&1.into());
            let need =
                |&operand| ((graph.ty(operand).elements() - 1) * &is_used, "a kernel cannot take an empty operand");
            node.operands().iter().map(need).collect()
        }
        Op::Reshape(to) => {
            let moved: Dim = to[shape(0).iter().zip(to).take_while(|(a, b)| a == b).count()..].iter().product();
            vec![(at_most(u32::MAX.into(), &moved), "a GPU reshapes fewer than 2^32 elements")]
        }
        _ => vec![],
    };
    for dim in graph.ty(node.results()[0]).shape() {
        conditions.push((at_most(i32::MAX.into(), dim), "on a GPU an axis has fewer than 2^31 elements"));
    }
    conditions
}

/// The conditions of some forms of one function. One that can never hold is an error.
pub(crate) fn conditions<'a>(
    graphs: impl IntoIterator<Item = &'a FunctionGraph>,
    of_node: impl Fn(&FunctionGraph, &Node) -> Needs,
) -> Result<Vec<Condition>, Error> {
    let (mut seen, mut conditions) = (HashSet::default(), Vec::new());
    for (graph, number) in graphs.into_iter().flat_map(|graph| (0..graph.nodes().len()).map(move |i| (graph, i))) {
        for (value, cause) in of_node(graph, &graph.nodes()[number]) {
            let fault = || format!("{}: {cause}", place(graph, number));
            match value.as_const() {
                Some(0..) => {}
                Some(_) => return Err(Error::Unsupported(vec![fault()])),
                None if seen.insert(value.clone()) => conditions.push(Condition { value, fault: fault() }),
                None => {}
            }
        }
    }
    Ok(conditions)
}
