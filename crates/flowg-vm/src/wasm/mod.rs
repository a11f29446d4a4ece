//! The WebAssembly driver: the emitted module, run by wasmtime on the thread that submits.
//!
//! The module keeps its tables at the start of its memory, so each executable has an instance to itself.
#![allow(unsafe_code)]

mod heap;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use flowg_compile::{BUFFER_ALIGNMENT, Executable, KernelInfo, Language};
use flowg_ir::Bytes;
use wasmtime::{Engine, Instance, MemoryType, Store, TypedFunc};

use heap::Heap;

use crate::adapter::{Description, Kind};
use crate::error::{Error, Result, size};
use crate::hal::{self, Block, Command, Dispatch, Driver, HeapBuffer, Limits, Mapping, Memory, Recording, Span};

const PAGE: u64 = 1 << 16;
const MEMORY_BYTES: u64 = 1 << 32;

/// It takes the address of its arguments and its three group counts.
type Kernel = TypedFunc<(u32, u32, u32, u32), ()>;

fn failed(action: &str) -> impl Fn(wasmtime::Error) -> Error {
    move |cause| Error::Driver { api: "WebAssembly", action: action.into(), cause: format!("{cause:#}") }
}

pub(crate) struct Adapter;

impl hal::Adapter for Adapter {
    fn description(&self) -> Description {
        Description {
            name: "WebAssembly on one thread".into(),
            driver: "wasmtime".into(),
            kind: Kind::Software,
            language: Language::Wasm,
            memory_bytes: Some(MEMORY_BYTES),
            pci_address: None,
        }
    }

    fn open(&self, executable: &Executable) -> Result<Arc<dyn Driver>> {
        let failed = failed("load the module");
        let mut store = Store::new(&Engine::new(&Default::default()).map_err(&failed)?, ());
        let code = (!executable.plan().kernels.is_empty()).then(|| executable.code(0));
        let module =
            code.map(|code| wasmtime::Module::from_binary(store.engine(), &code)).transpose().map_err(&failed)?;
        let imported = module.iter().flat_map(|module| module.imports()).find_map(|it| it.ty().memory().cloned());
        let ty = imported.unwrap_or_else(|| MemoryType::new(1, None));
        let heap = Mutex::new(Heap::new(ty.minimum() * PAGE..MEMORY_BYTES - PAGE));
        let memory = wasmtime::Memory::new(&mut store, ty).map_err(&failed)?;
        let instance = module.map(|module| Instance::new(&mut store, &module, &[memory.into()])).transpose();
        Ok(Arc::new(Device { instance: instance.map_err(failed)?, store: Mutex::new(store), memory, heap }))
    }
}

struct Device {
    store: Mutex<Store<()>>,
    memory: wasmtime::Memory,
    instance: Option<Instance>,
    heap: Mutex<Heap>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A range of the module's memory.
struct Buffer {
    device: Arc<Device>,
    start: u64,
    bytes: u64,
}

impl Buffer {
    fn new(device: &Arc<Device>, bytes: u64) -> Result<Self> {
        let start = lock(&device.heap).take(bytes);
        let too_large = || Error::TooLarge { device: device.name(), needed: size(bytes), free: device.free_bytes() };
        let buffer = Self { device: device.clone(), start: start.ok_or_else(too_large)?, bytes };
        let mut store = lock(&device.store);
        let more = (buffer.start + bytes).div_ceil(PAGE).saturating_sub(device.memory.size(&*store));
        device.memory.grow(&mut *store, more).map_err(failed("grow its memory"))?;
        Ok(buffer)
    }
}

impl hal::Buffer for Buffer {
    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn mapping(&self) -> Option<&Mapping> {
        None
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        lock(&self.device.heap).give(self.start..self.start + self.bytes);
    }
}

/// Where a span starts in the module's memory, unless it lies on the host.
fn address(span: &Span) -> Option<usize> {
    span.buffer::<Buffer>().map(|buffer| (buffer.start + span.offset) as usize)
}

fn on_device(span: &Span) -> usize {
    address(span).expect("kernels and fills reach only the module's memory")
}

impl Driver for Device {
    fn name(&self) -> String {
        "wasm".into()
    }

    fn limits(&self) -> Limits {
        Limits {
            block_bytes: 1 << 28,
            max_groups: [u32::MAX; 3],
            kernels_reach_host: false,
            upload_memory: false,
            unified_memory: false,
            longest_submit: None,
            partial_dispatches: false,
            timestamps: true,
            validates: false,
            queue_depth: 1,
        }
    }

    fn free_bytes(&self) -> u64 {
        lock(&self.heap).free_bytes()
    }

    fn allocate(self: Arc<Self>, bytes: u64, memory: Memory) -> Result<Block> {
        Ok(if memory == Memory::Device {
            Arc::new(Buffer::new(&self, bytes)?)
        } else {
            Arc::new(HeapBuffer::new(bytes))
        })
    }

    fn pipeline(self: Arc<Self>, kernel: &KernelInfo, _: &Bytes) -> Result<hal::Pipeline> {
        let instance = self.instance.expect("a plan with kernels has a module");
        let found: Kernel =
            instance.get_typed_func(&mut *lock(&self.store), &kernel.name).map_err(failed("find a kernel"))?;
        Ok(Arc::new(found))
    }

    fn record(self: Arc<Self>, commands: &[Command]) -> Result<Box<dyn Recording>> {
        let (mut image, mut starts) = (Vec::new(), Vec::new());
        for command in commands {
            starts.push(image.len() as u32);
            if let Command::Dispatch(Dispatch { buffers, scalars, .. }) = command {
                let words = buffers.iter().map(|span| on_device(span) as u32).chain(scalars.iter().copied());
                image.extend(words.flat_map(u32::to_le_bytes));
            }
        }
        let arguments = Buffer::new(&self, (image.len() as u64 + 1).next_multiple_of(BUFFER_ALIGNMENT))?;
        self.memory.data_mut(&mut *lock(&self.store))[arguments.start as usize..][..image.len()]
            .copy_from_slice(&image);
        Ok(Box::new(Calls { arguments, starts, times: Vec::new() }))
    }
}

/// The arguments of a list of commands, which run while they are submitted.
struct Calls {
    arguments: Buffer,
    /// Where each command's arguments start.
    starts: Vec<u32>,
    times: Vec<Instant>,
}

/// # Safety
/// The host holds no slice of either block.
unsafe fn copy(memory: &mut [u8], from: &Span, to: &Span) {
    let len = from.bytes as usize;
    let host =
        |span: &Span| span.block.mapping().expect("it lies on the host").start().wrapping_add(span.offset as usize);
    match (address(from), address(to)) {
        (Some(from), Some(to)) => memory.copy_within(from..from + len, to),
        // SAFETY: the span lies in its mapping, which the caller leaves to the driver.
        (Some(from), None) => unsafe { host(to).copy_from_nonoverlapping(memory[from..][..len].as_ptr(), len) },
        // SAFETY: as above.
        (None, _) => unsafe { host(from).copy_to_nonoverlapping(memory[on_device(to)..][..len].as_mut_ptr(), len) },
    }
}

impl Recording for Calls {
    unsafe fn submit(&mut self, commands: &[Command]) -> Result<()> {
        let Device { store, memory, .. } = &*self.arguments.device;
        let store = &mut *lock(store);
        self.times.clear();
        for (command, start) in commands.iter().zip(&self.starts) {
            match command {
                // SAFETY: the caller's promise.
                Command::Copy { from, to } => unsafe { copy(memory.data_mut(&mut *store), from, to) },
                Command::Fill { to, ones } => {
                    memory.data_mut(&mut *store)[on_device(to)..][..to.bytes as usize].fill(if *ones { !0 } else { 0 })
                }
                Command::Dispatch(dispatch) => {
                    let [x, y, z] = dispatch.indirect.as_ref().map_or(dispatch.groups, |counts| {
                        let words = memory.data(&*store)[on_device(counts)..].as_chunks().0;
                        std::array::from_fn(|axis| u32::from_le_bytes(words[axis]))
                    });
                    if ![x, y, z].contains(&0) {
                        let arguments = (self.arguments.start as u32 + start, x, y, z);
                        dispatch.pipeline::<Kernel>().call(&mut *store, arguments).map_err(failed("run a kernel"))?;
                    }
                }
                Command::Barrier => (),
                Command::Timestamp => self.times.push(Instant::now()),
            }
        }
        Ok(())
    }

    fn has_ended(&self) -> bool {
        true
    }

    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn intervals(&self) -> Result<Vec<f64>> {
        Ok(self.times.windows(2).map(|pair| (pair[1] - pair[0]).as_nanos() as f64).collect())
    }
}
