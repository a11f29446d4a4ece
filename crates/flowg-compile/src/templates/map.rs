//! Every thread computes a few neighbouring elements.

use super::{Fused, Launch, independent_threads, run_length};
use crate::fuse::Sink;

pub(super) fn write(f: &Fused<'_>) -> Launch {
    let (k, sink) = (f.k, &f.group.branches[0].sink);
    let ty = f.graph.ty(sink.source(f.graph));
    let run = match sink {
        Sink::Fill(..) if !f.target.vector_unit => run_length(&ty.elements(), 4),
        _ => ty.shape().last().map_or(1, |last| run_length(last, 4)),
    };
    let threads = independent_threads(f.target);
    let (launch, group) = Launch::line(k, ty.elements().ceil_div(&(threads * run).into()));

    let first = (group * threads + k.threads(threads)) * run;
    k.when(first.lt(f.dim(&ty.elements())), || {
        f.sink(sink, ty.shape(), &(0..run).map(|i| f.unflatten(ty.shape(), first + i)).collect::<Vec<_>>());
    });
    launch
}
