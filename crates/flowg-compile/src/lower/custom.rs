//! The steps of a custom operation that runs as its own kernel.

use std::sync::Arc;

use flowg_ir::{CustomOp, Dim, MetadataValue, Op};

use super::{EntryWriter, Lowering};
use crate::error::place;
use crate::foreign::{Foreign, symbols, threads};
use crate::kernel::{Access, Builder, Kernel};
use crate::schedule::{Block, Task, bytes, natural};
use crate::templates::Launch;
use crate::tuning::Tunable;
use crate::{Error, Step};

/// What every device allows along a workgroup's third axis.
const MOST_DEPTH: u32 = 64;
const CLEARING_THREADS: u32 = 128;

impl Lowering<'_> {
    /// The number of a kernel that has nothing to tune, and is added unless it is there.
    pub(super) fn fixed_kernel(&mut self, kernel: Kernel, template: &'static str) -> usize {
        let known = self.fixed_kernels.iter().copied().find(|&known| self.program.kernels[known] == kernel);
        known.unwrap_or_else(|| {
            let number = self.add_kernel(kernel, Tunable { template, key: String::new() });
            *self.fixed_kernels.push_mut(number)
        })
    }

    fn foreign_kernel(&mut self, custom: &Arc<CustomOp>) -> Result<usize, String> {
        if let Some(&known) = self.customs.get(custom) {
            return Ok(known);
        }
        let (foreign, target) = (Foreign::of(custom)?, self.target);
        let threads = foreign.workgroup.into_iter().fold(1, u32::saturating_mul);
        if threads > target.max_threads || foreign.workgroup[2] > MOST_DEPTH {
            let (size, most) = (foreign.workgroup, target.max_threads);
            return Err(format!("its workgroup of {size:?} passes the target's {most} threads, {MOST_DEPTH} deep"));
        } else if foreign.shared_bytes > target.shared_bytes {
            let (needed, most) = (foreign.shared_bytes, target.shared_bytes);
            return Err(format!("its {needed} bytes of workgroup memory pass the target's {most}"));
        }
        let access = |&at: &usize| if at < custom.operands().len() { Access::Read } else { Access::Write };
        let (buffers, scalars) = (foreign.buffers.iter().map(access).collect(), foreign.scalars);
        let kernel = Kernel { threads, buffers, scalars, foreign: Some(Arc::new(foreign)), ..Kernel::default() };
        let number = self.fixed_kernel(kernel, "custom");
        self.customs.insert(custom.clone(), number);
        Ok(number)
    }

    fn clearing(&mut self, name: &str, buffer: usize, bytes: &Dim) -> Step {
        let (k, runs) = (Builder::new(vec![Access::Write], 1), bytes.ceil_div(&16.into()));
        let (Launch { groups, .. }, group) = Launch::line(&k, runs.ceil_div(&CLEARING_THREADS.into()));
        let run = group * CLEARING_THREADS + k.threads(CLEARING_THREADS);
        k.when(run.lt(k.argument(0).index()), || k.store(0, run, k.vector(&[k.u32(0); 4])));
        let kernel = self.fixed_kernel(k.finish(), "clear");
        Step {
            scalars: vec![runs],
            bytes: bytes.clone(),
            ..Step::new(format!("{name} (zeros)"), kernel, vec![buffer], groups)
        }
    }

    /// The steps that clear its results, and then its own.
    pub(super) fn custom(&mut self, writer: &EntryWriter<'_>, block: &Block, task: &Task) -> Result<Vec<Step>, Error> {
        let (graph, number) = (&block.graph, task.group.branches[0].sink.node());
        let (node, refuse) =
            (&graph.nodes()[number], |cause| Error::Unsupported(vec![format!("{}: {cause}", place(graph, number))]));
        let Op::Custom(custom) = node.op() else { unreachable!("the anchor is a custom operation") };
        let kernel = self.foreign_kernel(custom).map_err(refuse)?;
        let foreign = self.program.kernels[kernel].foreign.clone().expect("it was made so");
        let values = [node.operands(), node.results()].concat();
        let buffer = |at: usize| block.buffers[values[at].index()].expect("a kernel's operands and results are stored");
        let length = |at: usize| natural(bytes(graph.ty(values[at])));
        if (0..values.len()).any(|at| writer.routine.is_measured(&length(at))) {
            return Err(refuse("a kernel cannot take a size that the data gives".into()));
        }
        let given = |(name, [operand, axis]): (_, [usize; 2])| (name, graph.ty(values[operand]).shape()[axis].clone());
        let sizes: Vec<(&str, Dim)> = symbols(custom).into_iter().map(given).collect();
        let at_use =
            |dim: &Dim| dim.substitute(|name| sizes.iter().find(|size| size.0 == name).map(|size| size.1.clone()));
        let threads = threads(custom).map_err(refuse)?;
        let groups = [0, 1, 2].map(|axis| natural(at_use(&threads[axis])).ceil_div(&foreign.workgroup[axis].into()));

        let overwrites = custom.attributes().get("overwrites") == Some(&MetadataValue::Bool(true));
        let cleared = (node.operands().len()..values.len()).filter(|_| !overwrites);
        let mut steps: Vec<_> = cleared.map(|at| self.clearing(&task.name, buffer(at), &length(at))).collect();
        steps.push(Step {
            scalars: sizes.iter().take(foreign.scalars).map(|(_, size)| natural(size.clone())).collect(),
            lengths: foreign.buffers.iter().map(|&at| length(at)).collect(),
            barrier: !overwrites,
            bytes: foreign.buffers.iter().map(|&at| length(at)).sum(),
            ..Step::new(task.name.clone(), kernel, foreign.buffers.iter().map(|&at| buffer(at)).collect(), groups)
        });
        Ok(steps)
    }
}
