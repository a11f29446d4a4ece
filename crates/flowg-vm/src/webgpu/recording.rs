//! WebGPU cannot submit a command buffer twice, so a recording keeps the bindings, and each submit encodes anew.

use std::sync::Arc;

use flowg_compile::BUFFER_ALIGNMENT;
use wgpu::BufferUsages;

use super::{Buffer, Device, failed};
use crate::error::Result;
use crate::hal::{Command, Dispatch, Recording, Span};

/// A copy to the host, which passes through a buffer that can be mapped.
struct Download {
    to: Span,
    offset: u64,
}

pub(super) struct Bound {
    device: Arc<Device>,
    /// One for each dispatch.
    arguments: Vec<wgpu::BindGroup>,
    /// One for each copy to the host.
    downloads: Vec<Download>,
    readback: wgpu::Buffer,
    submission: Option<wgpu::SubmissionIndex>,
}

fn raw(span: &Span) -> Option<&wgpu::Buffer> {
    span.buffer().map(|Buffer(raw)| raw)
}

fn on_device(span: &Span) -> &wgpu::Buffer {
    raw(span).expect("kernels and fills reach only the device's memory")
}

/// WebGPU copies whole words.
fn copied(span: &Span) -> u64 {
    span.bytes.next_multiple_of(4)
}

/// The bindings of each dispatch: its buffers, and then its scalars as a uniform if it has any.
fn bind(device: &Device, dispatches: &[&Dispatch]) -> Result<Vec<wgpu::BindGroup>> {
    let (mut image, mut ranges) = (Vec::new(), Vec::new());
    for dispatch in dispatches {
        let start = image.len() as u64;
        image.extend(dispatch.scalars.iter().flat_map(|scalar| scalar.to_le_bytes()));
        image.resize(image.len().next_multiple_of(BUFFER_ALIGNMENT as usize), 0);
        ranges.push((start, image.len() as u64 - start));
    }
    let uniforms = device.buffer(image.len().max(4) as u64, BufferUsages::UNIFORM)?;
    device.queue.write_buffer(&uniforms, 0, &image);

    let most = device.raw.limits().max_storage_buffer_binding_size;
    let group = |(dispatch, (start, scalar_bytes)): (&&Dispatch, (u64, u64))| {
        dispatch.buffers.iter().try_for_each(|span| device.within("binding", span.bytes, most))?;
        let storage = dispatch.buffers.iter().map(|span| (on_device(span), span.offset, span.bytes));
        let all = storage.chain((scalar_bytes > 0).then_some((&uniforms, start, scalar_bytes)));
        let entry = |((buffer, offset, bytes), binding)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer,
                offset,
                size: wgpu::BufferSize::new(bytes),
            }),
        };
        let entries: Vec<_> = all.zip(0..).map(entry).collect();
        let layout = &dispatch.pipeline::<wgpu::ComputePipeline>().get_bind_group_layout(0);
        Ok(device.raw.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries }))
    };
    dispatches.iter().zip(ranges).map(group).collect()
}

impl Bound {
    pub(super) fn new(device: Arc<Device>, commands: &[Command]) -> Result<Self> {
        let (mut dispatches, mut downloads, mut end) = (Vec::new(), Vec::new(), 0);
        for command in commands {
            match command {
                Command::Dispatch(dispatch) => dispatches.push(dispatch),
                Command::Copy { to, .. } if raw(to).is_none() => {
                    downloads.push(Download { to: to.clone(), offset: end });
                    end += copied(to);
                }
                _ => (),
            }
        }
        let (arguments, readback) = (bind(&device, &dispatches)?, device.buffer(end.max(4), BufferUsages::MAP_READ)?);
        device.check("bind a kernel's buffers")?;
        Ok(Self { device, arguments, downloads, readback, submission: None })
    }

    /// One pass for a run of dispatches, between which WebGPU puts its own barriers. Gives how many it took.
    fn encode_pass(encoder: &mut wgpu::CommandEncoder, commands: &[Command], arguments: &[wgpu::BindGroup]) -> usize {
        let dispatches = commands.iter().filter_map(|it| if let Command::Dispatch(it) = it { Some(it) } else { None });
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for (dispatch, arguments) in dispatches.clone().zip(arguments) {
            pass.set_pipeline(dispatch.pipeline());
            pass.set_bind_group(0, arguments, &[]);
            match (&dispatch.indirect, dispatch.groups) {
                (Some(counts), _) => pass.dispatch_workgroups_indirect(on_device(counts), counts.offset),
                (None, [x, y, z]) => pass.dispatch_workgroups(x, y, z),
            }
        }
        dispatches.count()
    }
}

impl Recording for Bound {
    unsafe fn submit(&mut self, commands: &[Command]) -> Result<()> {
        let Device { raw: device, queue, .. } = &*self.device;
        let (mut encoder, mut dispatched, mut downloads) = (None, 0, self.downloads.iter());
        let new_encoder = || device.create_command_encoder(&Default::default());
        let is_transfer = |command: &Command| matches!(command, Command::Copy { .. } | Command::Fill { .. });
        for run in commands.chunk_by(|a, b| !is_transfer(a) && !is_transfer(b)) {
            match &run[0] {
                Command::Copy { from, to } if let Some(mapping) = from.block.mapping() => {
                    // A write takes effect at the start of the next submit, so what came before it goes first.
                    if let Some(earlier) = encoder.take() {
                        queue.submit([wgpu::CommandEncoder::finish(earlier)]);
                    }
                    // SAFETY: the words lie in the mapping, which the caller leaves to the driver until the wait.
                    let bytes = unsafe {
                        std::slice::from_raw_parts(mapping.start().add(from.offset as usize), copied(from) as usize)
                    };
                    queue.write_buffer(on_device(to), to.offset, bytes);
                }
                Command::Copy { from, to } => {
                    let (target, offset) = match raw(to) {
                        Some(target) => (target, to.offset),
                        None => (&self.readback, downloads.next().expect("it was recorded").offset),
                    };
                    let encoder = encoder.get_or_insert_with(new_encoder);
                    encoder.copy_buffer_to_buffer(on_device(from), from.offset, target, offset, copied(from));
                }
                Command::Fill { to, ones } => {
                    assert!(!ones, "only a driver that validates is asked for ones");
                    encoder.get_or_insert_with(new_encoder).clear_buffer(on_device(to), to.offset, Some(to.bytes));
                }
                _ => {
                    let encoder = encoder.get_or_insert_with(new_encoder);
                    dispatched += Self::encode_pass(encoder, run, &self.arguments[dispatched..]);
                }
            }
        }
        self.submission = queue.submit(encoder.map(wgpu::CommandEncoder::finish));
        self.device.check("submit work")?;
        // A failure to map shows when the memory is read.
        self.readback.map_async(wgpu::MapMode::Read, .., drop);
        Ok(())
    }

    /// There is no cheap way to ask, so a wait sleeps at once.
    fn has_ended(&self) -> bool {
        true
    }

    fn wait(&mut self) -> Result<()> {
        const ACTION: &str = "finish a run";
        let wait = wgpu::PollType::Wait { submission_index: self.submission.take(), timeout: None };
        self.device.raw.poll(wait).map_err(|cause| failed(ACTION, cause))?;
        self.device.check(ACTION)?;
        let read = self.readback.get_mapped_range(..).map_err(|cause| failed(ACTION, cause))?;
        for Download { to, offset } in &self.downloads {
            let (bytes, mapping) = (&read[*offset as usize..][..to.bytes as usize], to.block.mapping());
            let start = mapping.expect("a download goes to the host").start();
            // SAFETY: the span lies in its mapping, which is the driver's from the submit until this returns.
            unsafe { start.add(to.offset as usize).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        drop(read);
        self.readback.unmap();
        Ok(())
    }

    fn intervals(&self) -> Result<Vec<f64>> {
        Ok(Vec::new())
    }
}
