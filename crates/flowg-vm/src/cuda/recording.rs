//! Commands as a CUDA graph, which one call launches.
//!
//! The graph is one line of nodes. A kernel that follows a kernel is launched early if it can wait by itself, and is told
//! whether a barrier stands between them.

use std::sync::Arc;

use cudarc::driver::sys::{self as cu, CUresult};

use super::memory::address;
use super::module::Function;
use super::{Action, Device, Handle};
use crate::error::Result;
use crate::hal::{Command, Dispatch, Recording};

pub(super) struct Graph {
    device: Arc<Device>,
    /// Null for a list with no kernel, whose few copies are cheaper to queue one by one.
    executable: Handle<cu::CUgraphExec_st>,
    /// Follows each submit.
    ended: Handle<cu::CUevent_st>,
    timestamps: Vec<Handle<cu::CUevent_st>>,
}

/// What a kernel's `arguments` hold; docs/plan.md has the layout.
fn arguments(dispatch: &Dispatch, is_independent: bool) -> Vec<u8> {
    let header = [dispatch.indirect.as_ref().map_or(0, address), is_independent.into()];
    let addresses = header.into_iter().chain(dispatch.buffers.iter().map(address)).flat_map(u64::to_le_bytes);
    let mut bytes: Vec<_> = addresses.chain(dispatch.scalars.iter().flat_map(|scalar| scalar.to_le_bytes())).collect();
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    bytes
}

/// # Safety
/// The context is current, and the dispatch's blocks and pipeline live until the stream, or its graph, is done.
unsafe fn launch(stream: cu::CUstream, dispatch: &Dispatch, follows_kernel: bool, waits: bool) -> CUresult {
    let function = dispatch.pipeline::<Function>();
    let starts_early = follows_kernel && function.has_dependent_launch;
    let mut arguments = arguments(dispatch, starts_early && !waits);
    let mut early = cu::CUlaunchAttribute {
        id: cu::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        pad: [0; 4],
        value: cu::CUlaunchAttributeValue { pad: [0; 64] },
    };
    early.value.programmaticStreamSerializationAllowed = 1;
    let configuration = cu::CUlaunchConfig {
        gridDimX: dispatch.groups[0],
        gridDimY: dispatch.groups[1],
        gridDimZ: dispatch.groups[2],
        blockDimX: function.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: function.shared_bytes,
        hStream: stream,
        attrs: &mut early,
        numAttrs: starts_early.into(),
    };
    // SAFETY: the caller's promise. The kernel has one parameter, of these bytes, which the call copies.
    unsafe {
        cu::cuLaunchKernelEx(&configuration, function.raw.0, &mut arguments.as_mut_ptr().cast(), std::ptr::null_mut())
    }
}

impl Graph {
    pub(super) fn new(device: Arc<Device>, commands: &[Command]) -> Result<Self> {
        const ACTION: &str = "record commands";
        let _current = device.enter()?;
        let mut graph = Self { device, executable: Handle::null(), ended: Handle::null(), timestamps: Vec::new() };
        // SAFETY: the context is current.
        unsafe {
            cu::cuEventCreate(&mut graph.ended.0, cu::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32).to(ACTION)?;
            for _ in commands.iter().filter(|command| matches!(command, Command::Timestamp)) {
                cu::cuEventCreate(&mut graph.timestamps.push_mut(Handle::null()).0, 0).to(ACTION)?;
            }
        }
        if commands.iter().any(|command| matches!(command, Command::Dispatch(_) | Command::Timestamp)) {
            graph.executable = graph.capture(commands)?;
        }
        Ok(graph)
    }

    fn capture(&self, commands: &[Command]) -> Result<Handle<cu::CUgraphExec_st>> {
        const ACTION: &str = "build a graph";
        let (mut stream, mut graph, mut executable) = (std::ptr::null_mut(), std::ptr::null_mut(), Handle::null());
        // SAFETY: the caller has made the context current. The stream is this thread's alone, and runs nothing.
        unsafe {
            cu::cuStreamCreate(&mut stream, cu::CUstream_flags::CU_STREAM_NON_BLOCKING as u32).to(ACTION)?;
            let begun = cu::cuStreamBeginCapture_v2(stream, cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
            let queued = begun.to(ACTION).and_then(|()| self.queue(stream, commands));
            let captured = queued.and(cu::cuStreamEndCapture(stream, &mut graph).to(ACTION));
            let built = captured.and_then(|()| cu::cuGraphInstantiateWithFlags(&mut executable.0, graph, 0).to(ACTION));
            if !graph.is_null() {
                let _ = cu::cuGraphDestroy(graph);
            }
            let _ = cu::cuStreamDestroy_v2(stream);
            built.map(|()| executable)
        }
    }

    /// # Safety
    /// As for [`launch`], for all of `commands`. If they have timestamps, the stream is being captured.
    unsafe fn queue(&self, stream: cu::CUstream, commands: &[Command]) -> Result<()> {
        let (mut timestamps, mut follows_kernel, mut waits) = (self.timestamps.iter(), false, false);
        for command in commands {
            // SAFETY: the caller's promise, and spans lie inside their blocks.
            let result = unsafe {
                match command {
                    Command::Barrier => {
                        waits = true;
                        continue;
                    }
                    Command::Dispatch(dispatch) => launch(stream, dispatch, follows_kernel, waits),
                    Command::Copy { from, to } => {
                        cu::cuMemcpyAsync(address(to), address(from), from.bytes as usize, stream)
                    }
                    Command::Fill { to, ones } => cu::cuMemsetD32Async(
                        address(to),
                        if *ones { u32::MAX } else { 0 },
                        to.bytes as usize / 4,
                        stream,
                    ),
                    Command::Timestamp => {
                        let event = timestamps.next().expect("each timestamp has an event").0;
                        cu::cuEventRecordWithFlags(
                            event,
                            stream,
                            cu::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32,
                        )
                    }
                }
            };
            result.to("queue a command")?;
            (follows_kernel, waits) = (matches!(command, Command::Dispatch(_)), false);
        }
        Ok(())
    }
}

impl Recording for Graph {
    unsafe fn submit(&mut self, commands: &[Command]) -> Result<()> {
        let (_current, stream) = (self.device.enter()?, self.device.stream.0);
        // SAFETY: the caller's promise. After a failure, what was queued ends before the caller frees anything.
        unsafe {
            let queued = match self.executable.0 {
                none if none.is_null() => self.queue(stream, commands),
                executable => cu::cuGraphLaunch(executable, stream).to("submit work"),
            };
            let marked = queued.and_then(|()| cu::cuEventRecord(self.ended.0, stream).to("submit work"));
            marked.inspect_err(|_| _ = cu::cuStreamSynchronize(stream))
        }
    }

    fn has_ended(&self) -> bool {
        // SAFETY: a query of its own event.
        self.device
            .enter()
            .ok()
            .is_none_or(|_current| unsafe { cu::cuEventQuery(self.ended.0) } != CUresult::CUDA_ERROR_NOT_READY)
    }

    fn wait(&mut self) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: the event is its own.
        unsafe { cu::cuEventSynchronize(self.ended.0) }.to("finish a run")
    }

    fn intervals(&self) -> Result<Vec<f64>> {
        let _current = self.device.enter()?;
        let interval = |pair: &[Handle<_>]| {
            let mut milliseconds = 0.0;
            // SAFETY: both events were recorded by the submit that has ended.
            unsafe { cu::cuEventElapsedTime(&mut milliseconds, pair[0].0, pair[1].0) }.to("read timestamps")?;
            Ok(f64::from(milliseconds) * 1e6)
        };
        self.timestamps.windows(2).map(interval).collect()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let Ok(_current) = self.device.enter() else { return };
        // SAFETY: whoever submits waits before a drop.
        unsafe {
            if !self.executable.0.is_null() {
                let _ = cu::cuGraphExecDestroy(self.executable.0);
            }
            for event in self.timestamps.iter().chain([&self.ended]).filter(|event| !event.0.is_null()) {
                let _ = cu::cuEventDestroy_v2(event.0);
            }
        }
    }
}
