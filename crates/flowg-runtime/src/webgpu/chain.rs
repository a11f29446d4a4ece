//! An entry at given sizes, with its arguments bound, ready to be submitted any number of times.

use std::ops::Range;

use flowg_compile::{BUFFER_ALIGNMENT, Entry, Plan};
use flowg_ir::{Bindings, Dim};

use super::gpu::{Gpu, failed};
use crate::Result;

/// WebGPU's default `maxComputeWorkgroupsPerDimension`.
const MOST_GROUPS: u64 = 65_535;

pub(super) fn value(dim: &Dim, bindings: &Bindings, most: u64, owner: &str) -> Result<u64> {
    let value = dim.eval(bindings)?;
    let within = u64::try_from(value).ok().filter(|&value| value <= most);
    within.ok_or_else(|| failed(format!("{owner:?} needs a size of {value}, outside the limits of 0 to {most}")))
}

/// The groups of each step, unless it has none.
pub(super) fn groups(entry: &Entry, bindings: &Bindings) -> Result<Vec<Option<[u32; 3]>>> {
    let of_step = |step: &flowg_compile::Step| {
        let [x, y, z] = step.groups.each_ref().map(|count| value(count, bindings, MOST_GROUPS, &step.name));
        Ok(Some([x? as u32, y? as u32, z? as u32]).filter(|groups| !groups.contains(&0)))
    };
    entry.steps.iter().map(of_step).collect()
}

struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    arguments: wgpu::BindGroup,
    groups: [u32; 3],
    /// Where the group counts lie, if the device chooses them.
    indirect: Option<(wgpu::Buffer, u64)>,
}

pub(super) struct Chain {
    /// One for each step, unless it has no groups.
    dispatches: Vec<Option<Dispatch>>,
    /// The steps in the order of a submit, with loops written out.
    order: Vec<usize>,
    /// The buffers that the host reads, and where they go in the memory that it maps: the outputs, then the steering.
    pub(super) results: Vec<(wgpu::Buffer, Range<u64>)>,
}

impl Chain {
    /// `buffers` and `pipelines` hold all that the steps with `groups` use.
    pub(super) fn new(
        gpu: &Gpu,
        (plan, entry): (&Plan, &Entry),
        bindings: &Bindings,
        groups: &[Option<[u32; 3]>],
        buffers: &[Option<wgpu::Buffer>],
        pipelines: &[Option<wgpu::ComputePipeline>],
    ) -> Result<Self> {
        let buffer = |index: usize| buffers[index].as_ref().expect("it was allocated");
        let (mut scalars, mut spans, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
        for (step, groups) in entry.steps.iter().zip(groups) {
            let start = scalars.len() as u64;
            for scalar in step.scalars.iter().filter(|_| groups.is_some()) {
                scalars.extend((value(scalar, bindings, u32::MAX.into(), &step.name)? as u32).to_le_bytes());
            }
            let bound = |length| {
                value(length, bindings, u32::MAX.into(), &step.name).map(|bytes| bytes.max(1).next_multiple_of(4))
            };
            lengths.push(step.lengths.iter().map(bound).collect::<Result<Vec<_>>>()?);
            scalars.resize(scalars.len().next_multiple_of(BUFFER_ALIGNMENT as usize), 0);
            spans.push((start, wgpu::BufferSize::new(scalars.len() as u64 - start)));
        }
        let uniforms = gpu.buffer("scalars", scalars.len() as u64, wgpu::BufferUsages::UNIFORM)?;
        gpu.write(&uniforms, 0, &scalars);

        let steering = entry.steering.as_ref();
        let dispatches = entry.steps.iter().zip(groups).zip(spans).zip(lengths).map(
            |(((step, groups), (offset, size)), lengths)| {
                let (groups, pipeline) = ((*groups)?, pipelines[step.kernel].clone()?);
                let own = size
                    .map(|_| wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer: &uniforms, offset, size }));
                let storage = |(at, &index): (usize, &usize)| {
                    let size = lengths.get(at).and_then(|&bytes| wgpu::BufferSize::new(bytes));
                    wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer: buffer(index), offset: 0, size })
                };
                let resources = step.buffers.iter().enumerate().map(storage).chain(own);
                let entries: Vec<_> =
                    resources.zip(0..).map(|(resource, binding)| wgpu::BindGroupEntry { binding, resource }).collect();
                let layout = &pipeline.get_bind_group_layout(0);
                let arguments =
                    gpu.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries });
                let indirect = step
                    .indirect
                    .zip(steering)
                    .map(|(word, steering)| (buffer(steering.buffer).clone(), 4 * word as u64));
                Some(Dispatch { pipeline, arguments, groups, indirect })
            },
        );
        let dispatches = dispatches.collect();

        let (mut results, mut end) = (Vec::new(), 0);
        for index in entry.outputs.iter().map(|port| port.buffer).chain(steering.map(|steering| steering.buffer)) {
            let bytes = value(&plan.buffers[index].bytes, bindings, u64::MAX, &entry.name)?.next_multiple_of(4);
            results.push((buffer(index).clone(), end..end + bytes));
            end += bytes;
        }
        gpu.check().map(|()| Self { dispatches, order: entry.order(bindings), results })
    }

    /// Submits the steps from `first` on, and copies the results to `mapped`. Gives the number of dispatches too.
    pub(super) fn submit(
        &self,
        gpu: &Gpu,
        first: usize,
        mapped: &wgpu::Buffer,
    ) -> (Option<wgpu::SubmissionIndex>, u64) {
        let (mut encoder, mut count) = (gpu.device.create_command_encoder(&Default::default()), 0);
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for dispatch in self.order.iter().filter(|&&step| step >= first).flat_map(|&step| &self.dispatches[step]) {
            pass.set_pipeline(&dispatch.pipeline);
            pass.set_bind_group(0, &dispatch.arguments, &[]);
            match (&dispatch.indirect, dispatch.groups) {
                (Some((buffer, offset)), _) => pass.dispatch_workgroups_indirect(buffer, *offset),
                (None, [x, y, z]) => pass.dispatch_workgroups(x, y, z),
            }
            count += 1;
        }
        drop(pass);
        for (buffer, span) in &self.results {
            encoder.copy_buffer_to_buffer(buffer, 0, mapped, span.start, span.end - span.start);
        }
        let submission = gpu.queue.submit([encoder.finish()]);
        // A failure to map shows when the memory is read.
        mapped.map_async(wgpu::MapMode::Read, .., drop);
        (submission, count)
    }
}
