//! A model on a WebGPU device.

use std::collections::VecDeque;
use std::sync::Arc;

use flowg_compile::{Entry, Region};
use flowg_emit::WebProgram;
use flowg_ir::{Bindings, Tensor};

use super::ID;
use super::chain::{self, Chain, value};
use super::gpu::{Gpu, failed};
use crate::{Error, Receipt, Result, Session, Signature, Workload};

/// How many sets of sizes stay bound.
const KEPT_CHAINS: usize = 8;
/// The weights that may wait in staging memory.
const STAGED_BYTES: u64 = 64 << 20;

pub(super) struct Loaded {
    gpu: Gpu,
    program: WebProgram,
    signatures: Vec<Signature>,
    fixed: Bindings,
    /// Those in Registers are made, and grown, for the runs that need them.
    buffers: Vec<Option<wgpu::Buffer>>,
    pipelines: Vec<Option<wgpu::ComputePipeline>>,
    chains: VecDeque<(usize, Bindings, Arc<Chain>)>,
    /// Runs that have ended come before those that have not.
    finished: VecDeque<Result<Vec<Tensor>>>,
    running: VecDeque<Run>,
    receipt: Receipt,
}

struct Run {
    entry: usize,
    bindings: Bindings,
    chain: Arc<Chain>,
    mapped: wgpu::Buffer,
    submission: Option<wgpu::SubmissionIndex>,
}

impl Loaded {
    pub(super) fn new(
        gpu: Gpu,
        program: WebProgram,
        workload: &Workload,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        let (plan, fixed) = (program.plan(), workload.fixed.clone());
        let (mut buffers, mut total) = (Vec::new(), 0);
        for buffer in &plan.buffers {
            let bytes =
                (buffer.region != Region::Registers).then(|| value(&buffer.bytes, &fixed, u64::MAX, &buffer.name));
            let bytes = bytes.transpose()?;
            total += bytes.filter(|_| buffer.region == Region::Heap).unwrap_or(0).next_multiple_of(4);
            buffers.push(bytes.map(|bytes| gpu.storage(&buffer.name, bytes)).transpose()?);
        }
        let (mut done, mut flushed) = (0, 0);
        let uploaded = program.weights(|buffer, offset, bytes| {
            buffers[buffer].iter().for_each(|buffer| gpu.write(buffer, offset, bytes));
            done += bytes.len() as u64;
            if done - flushed >= STAGED_BYTES || done == total {
                flushed = done;
                gpu.wait(gpu.queue.submit([])).map_err(std::io::Error::other)?;
                progress(done, total);
            }
            Ok(())
        });
        uploaded.map_err(|cause| Error::Device(cause.to_string()))?;

        let (pipelines, signatures) = (vec![None; plan.kernels.len()], workload.model.signatures());
        let (chains, finished, running) = Default::default();
        let receipt = Receipt::new(ID, 0, 0);
        Ok(Self { gpu, program, signatures, fixed, buffers, pipelines, chains, finished, running, receipt })
    }

    fn entry(&self, entry: usize) -> &Entry {
        &self.program.plan().entries[entry]
    }

    fn chain(&mut self, number: usize, bindings: &Bindings) -> Result<Arc<Chain>> {
        if let Some((.., chain)) = self.chains.iter().find(|(entry, sizes, _)| (*entry, sizes) == (number, bindings)) {
            return Ok(chain.clone());
        }
        let (plan, entry) = (self.program.plan(), &self.program.plan().entries[number]);
        plan.symbols
            .iter()
            .try_for_each(|symbol| bindings.get(symbol.name()).map_or(Ok(()), |size| symbol.check(size)))?;
        entry.check(bindings).map_err(Error::Input)?;
        let groups = chain::groups(entry, bindings)?;
        for index in entry.buffers() {
            let buffer = &plan.buffers[index];
            let bytes = value(&buffer.bytes, bindings, u64::MAX, &buffer.name)?;
            if self.buffers[index].as_ref().is_none_or(|held| held.size() < bytes) {
                self.buffers[index] = Some(self.gpu.storage(&buffer.name, bytes)?);
                // They may be bound to the buffer that this one replaces.
                self.chains.clear();
            }
        }
        for (step, _) in entry.steps.iter().zip(&groups).filter(|(_, groups)| groups.is_some()) {
            if self.pipelines[step.kernel].is_none() {
                let (name, source) = (&plan.kernels[step.kernel].name, &self.program.sources()[step.kernel]);
                self.pipelines[step.kernel] = Some(self.gpu.pipeline(name, source)?);
            }
        }
        let chain = Arc::new(Chain::new(&self.gpu, (plan, entry), bindings, &groups, &self.buffers, &self.pipelines)?);
        self.chains.push_front((number, bindings.clone(), chain.clone()));
        self.chains.truncate(KEPT_CHAINS);
        Ok(chain)
    }

    fn start(&mut self, run: &mut Run, first: usize) {
        let dispatches;
        (run.submission, dispatches) = run.chain.submit(&self.gpu, first, &run.mapped);
        self.receipt.submits += 1;
        self.receipt.dispatches += dispatches;
    }

    /// Waits for a run, and submits it again for as long as a loop in it has not ended.
    fn finish(&mut self, mut run: Run) -> Result<Vec<Tensor>> {
        loop {
            self.gpu.wait(run.submission.take())?;
            let mapped = run.mapped.get_mapped_range(..).map_err(failed)?;
            let mut results: Vec<_> =
                run.chain.results.iter().map(|(_, span)| &mapped[span.start as usize..span.end as usize]).collect();
            let entry = self.entry(run.entry);
            if let Some(steering) = &entry.steering
                && !steering.has_ended(results.pop().unwrap_or_default(), &mut run.bindings).map_err(Error::Input)?
            {
                let first = steering.resume;
                drop(mapped);
                run.mapped.unmap();
                self.start(&mut run, first);
                continue;
            }
            let outputs = entry.outputs.iter().zip(results).map(|(port, bytes)| Ok(port.tensor(bytes, &run.bindings)?));
            return entry.effects.outputs(outputs.collect::<Result<_>>()?).map_err(Error::Input);
        }
    }
}

impl Session for Loaded {
    fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<()> {
        let entry = self.program.plan().entries.iter().position(|entry| entry.name == function);
        let entry = entry.ok_or_else(|| Error::not_loaded(function))?;
        let signature = Signature::find(&self.signatures, function)?;
        let bindings = signature.bind(inputs, &self.fixed)?;
        let chain = self.chain(entry, &bindings)?;
        let Entry { inputs: ports, steering, effects, .. } = self.entry(entry);
        let inputs = effects.inputs(inputs);
        let given = ports.iter().map(|port| port.buffer).zip(inputs.iter().map(|input| &input.bytes()[..]));
        for (buffer, bytes) in given.chain(steering.as_ref().map(|steering| (steering.buffer, &[0; 4][..]))) {
            self.buffers[buffer].iter().for_each(|buffer| self.gpu.write(buffer, 0, bytes));
        }
        let loops = steering.as_ref().is_some_and(|steering| !steering.repeats.is_empty());
        let bytes = chain.results.last().map_or(0, |(_, span)| span.end);
        let mapped = self.gpu.buffer("outputs", bytes, wgpu::BufferUsages::MAP_READ)?;
        let mut run = Run { entry, bindings, chain, mapped, submission: None };
        self.start(&mut run, 0);
        self.running.push_back(run);
        // A loop may need more submits before any other run.
        while let Some(run) = self.running.pop_front_if(|_| loops) {
            let outputs = self.finish(run);
            self.finished.push_back(outputs);
        }
        self.gpu.check()
    }

    fn receive(&mut self) -> Result<Option<Vec<Tensor>>> {
        self.finished.pop_front().or_else(|| self.running.pop_front().map(|run| self.finish(run))).transpose()
    }

    fn queue_depth(&self) -> usize {
        2
    }

    fn reset(&mut self) -> Result<()> {
        let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
        let state = self
            .program
            .plan()
            .buffers
            .iter()
            .zip(&self.buffers)
            .filter(|(buffer, _)| buffer.region == Region::Globals);
        state.flat_map(|(_, held)| held).for_each(|buffer| encoder.clear_buffer(buffer, 0, None));
        self.gpu.queue.submit([encoder.finish()]);
        self.gpu.check()
    }

    fn receipt(&self) -> Receipt {
        self.receipt.clone()
    }

    fn device_bytes(&self) -> u64 {
        self.buffers.iter().flatten().map(wgpu::Buffer::size).sum()
    }
}
