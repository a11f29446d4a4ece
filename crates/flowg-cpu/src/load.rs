//! Gives a schedule its first memory: constants stay in their files, and those that matmuls read are repacked.

use std::collections::HashMap;
use std::sync::Arc;

use flowg_compile::schedule::Schedule;
use flowg_ir::{DType, FunctionGraph, Op, Value};

use crate::Error;
use crate::memory::{Buffer, LINE};
use crate::pool::{Phase, Phases, Pool};
use crate::simd::Level;
use crate::weights::{Packing, Panels};

/// About how many bytes are repacked between two reports of progress.
const REPORTED: usize = 16 << 20;

/// The bytes that a matmul's operand only widens to i32, or else that operand.
pub(crate) fn unwidened(graph: &FunctionGraph, operand: Value) -> Value {
    let source =
        graph.producer(operand).filter(|node| *node.op() == Op::Cast(DType::I32)).map(|node| node.operands()[0]);
    source.filter(|&source| matches!(graph.ty(source).dtype(), DType::I8 | DType::U8)).unwrap_or(operand)
}

/// The matrices to repack into the buffer `packed`, with the buffers of their constants.
pub(crate) fn plan_weights(schedule: &Schedule, level: Level, packed: usize) -> Vec<(usize, Packing)> {
    let (mut plans, mut seen, mut end) = (Vec::new(), vec![false; schedule.buffers.len()], 0);
    for block in schedule.routines.iter().flat_map(|routine| &routine.blocks) {
        for node in block
            .graph
            .nodes()
            .iter()
            .filter(|node| matches!(node.op(), Op::MatMul { transpose_b: true, .. } | Op::ExpertMatMul(_)))
        {
            if let Some(buffer) = block.buffers[unwidened(&block.graph, node.operands()[1]).index()]
                && (block.graph.ty(node.operands()[1]).rank() == 2 || matches!(node.op(), Op::ExpertMatMul(_)))
                && let Some(&id) = schedule.constants.get(&buffer)
                && !std::mem::replace(&mut seen[buffer], true)
                && let Some(packing) = Packing::new(schedule.module.constant(id), level, packed, end)
            {
                end += packing.panels.place.len.next_multiple_of(LINE);
                plans.push((buffer, packing));
            }
        }
    }
    plans
}

pub(crate) fn packed_bytes(plans: &[(usize, Packing)]) -> usize {
    plans.last().map_or(0, |(_, last)| last.panels.place.start + last.panels.place.len)
}

/// The schedule's buffers, with all but the constants still empty.
pub(crate) fn buffers(schedule: &Schedule, empty: &Arc<Buffer>) -> Vec<Arc<Buffer>> {
    let constant = |&id| Arc::new(Buffer::Constant(schedule.module.constant(id).data().clone()));
    (0..schedule.buffers.len())
        .map(|index| schedule.constants.get(&index).map_or_else(|| empty.clone(), constant))
        .collect()
}

pub(crate) fn repack(
    plans: Vec<(usize, Packing)>,
    pool: &mut Pool,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<HashMap<usize, Panels>, Error> {
    let packed = plans.iter().map(|(buffer, packing)| (*buffer, packing.panels.clone())).collect();
    let ends: Vec<_> = plans.iter().map(|(_, packing)| packing.panels.place.start + packing.panels.place.len).collect();
    let (total, mut first) = (packed_bytes(&plans), 0);
    let files: Vec<_> = plans.iter().map(|(_, packing)| packing.constant.data().clone()).collect();
    let phases: Phases = plans.into_iter().map(|(_, packing)| Box::new(packing) as Box<dyn Phase>).collect();
    for batch in ends.chunk_by(|a, b| a / REPORTED == b / REPORTED) {
        pool.run(&phases, first..first + batch.len())?;
        first += batch.len();
        // Reading a page maps its neighbours too, among them some that their own tasks have already let go.
        files[..first].iter().for_each(|data| data.release(0..data.len()));
        progress(ends[first - 1] as u64, total as u64);
    }
    Ok(packed)
}
