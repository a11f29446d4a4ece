//! The device `wasm`: the emitted WebAssembly module, run by wasmtime on one thread.
//!
//! Its memory holds the module's own tables, then a step's arguments, weights and state, then working buffers.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use flowg_compile::{BUFFER_ALIGNMENT, Plan, Region};
use flowg_emit::WasmProgram;
use flowg_ir::{Bindings, Dim, Tensor};
use wasmtime::{Engine, Instance, Memory, MemoryType, Store, TypedFunc};

use crate::energy::{Chain, metered};
use crate::{Device, DeviceInfo, DeviceKind, Error, Receipt, Result, Session, Signature, Workload};

const ID: &str = "wasm";
const PAGE: u64 = 1 << 16;

pub(crate) struct Wasm;

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::Device(format!("wasm: {cause:#}"))
}

fn word(dim: &Dim, bindings: &Bindings, owner: &str) -> Result<u32> {
    let value = dim.eval(bindings)?;
    value.try_into().map_err(|_| failed(format!("{owner:?} needs a size of {value}, which is no 32-bit count")))
}

impl Device for Wasm {
    fn info(&self) -> DeviceInfo {
        let info = DeviceInfo::new(ID, "WebAssembly on one thread", DeviceKind::Software);
        DeviceInfo { driver: Some("wasmtime".into()), memory_bytes: Some(1 << 32), ..info }
    }

    fn load(&self, workload: &Workload, progress: &mut dyn FnMut(u64, u64)) -> Result<Box<dyn Session>> {
        let program = WasmProgram::compile(&workload.graph()?)?;
        let (plan, mut store) =
            (program.plan().clone(), Store::new(&Engine::new(&Default::default()).map_err(failed)?, ()));
        let module = wasmtime::Module::from_binary(store.engine(), program.binary()).map_err(failed)?;
        let memory = Memory::new(&mut store, MemoryType::new(program.pages(), None)).map_err(failed)?;
        let instance = Instance::new(&mut store, &module, &[memory.into()]).map_err(failed)?;
        let kernels =
            plan.kernels.iter().map(|kernel| instance.get_typed_func(&mut store, &kernel.name).map_err(failed));
        let kernels = kernels.collect::<Result<_>>()?;

        let arguments = program.pages() as usize * PAGE as usize;
        let most = plan.kernels.iter().map(|kernel| kernel.buffers + kernel.scalars).max().unwrap_or(0);
        let mut space = Space { store, memory, places: vec![0..0; plan.buffers.len()] };
        let lasting = (0..plan.buffers.len()).filter(|&buffer| plan.buffers[buffer].region != Region::Registers);
        let working = space.place(&plan, lasting, &workload.fixed, (arguments + 4 * most) as u64)?;
        let heap = plan.buffers.iter().zip(&space.places).filter(|(buffer, _)| buffer.region == Region::Heap);
        let (mut done, total) = (0, heap.map(|(_, place)| place.len() as u64).sum());
        let loaded = program.weights(|buffer, offset, bytes| {
            space.bytes(buffer)[offset as usize..][..bytes.len()].copy_from_slice(bytes);
            done += bytes.len() as u64;
            progress(done, total);
            Ok(())
        });
        loaded.map_err(failed)?;
        let (signatures, fixed, finished) = (workload.model.signatures(), workload.fixed.clone(), VecDeque::new());
        let receipt = Receipt::new(ID, 0, 0);
        let chains = Chain::of_plan(&plan);
        let session = Loaded { plan, space, kernels, arguments, working, signatures, fixed, finished, receipt };
        metered(session, chains, self.info(), workload)
    }
}

/// The module's memory, and where each buffer lies in it.
struct Space {
    store: Store<()>,
    memory: Memory,
    places: Vec<Range<usize>>,
}

impl Space {
    /// Lays buffers out from `start` on, and gives their end.
    fn place(
        &mut self,
        plan: &Plan,
        buffers: impl Iterator<Item = usize>,
        bindings: &Bindings,
        mut start: u64,
    ) -> Result<u64> {
        for index in buffers {
            let (first, buffer) = (start.next_multiple_of(BUFFER_ALIGNMENT), &plan.buffers[index]);
            start = first + u64::from(word(&buffer.bytes, bindings, &buffer.name)?);
            self.places[index] = first as usize..start as usize;
        }
        let end = start.next_multiple_of(BUFFER_ALIGNMENT) + BUFFER_ALIGNMENT;
        if end > u32::MAX.into() {
            return Err(failed(format!("the model needs {end} bytes, and WebAssembly has 4 GiB")));
        }
        let more = end.div_ceil(PAGE).saturating_sub(self.memory.size(&self.store));
        self.memory.grow(&mut self.store, more).map(|_| end).map_err(failed)
    }

    fn bytes(&mut self, buffer: usize) -> &mut [u8] {
        &mut self.memory.data_mut(&mut self.store)[self.places[buffer].clone()]
    }
}

struct Loaded {
    plan: Plan,
    space: Space,
    kernels: Vec<TypedFunc<(u32, u32, u32, u32), ()>>,
    /// Where a step's arguments go, and where working buffers start.
    arguments: usize,
    working: u64,
    signatures: Vec<Signature>,
    fixed: Bindings,
    finished: VecDeque<Vec<Tensor>>,
    receipt: Receipt,
}

impl Session for Loaded {
    fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<()> {
        let (plan, space) = (&self.plan, &mut self.space);
        let entry = plan.entries.iter().find(|entry| entry.name == function);
        let entry = entry.ok_or_else(|| Error::not_loaded(function))?;
        let signature = Signature::find(&self.signatures, function)?;
        let mut bindings = signature.bind(inputs, &self.fixed)?;
        plan.symbols
            .iter()
            .try_for_each(|symbol| bindings.get(symbol.name()).map_or(Ok(()), |size| symbol.check(size)))?;
        entry.check(&bindings).map_err(Error::Input)?;
        let used: BTreeSet<_> =
            entry.buffers().filter(|&buffer| plan.buffers[buffer].region == Region::Registers).collect();
        space.place(plan, used.into_iter(), &bindings, self.working)?;
        for (port, input) in entry.inputs.iter().zip(&*entry.effects.inputs(inputs)) {
            space.bytes(port.buffer)[..input.bytes().len()].copy_from_slice(input.bytes());
        }
        entry.steering.iter().for_each(|steering| space.bytes(steering.buffer).fill(0));

        let mut dispatches = Vec::new();
        for (number, step) in entry.steps.iter().enumerate() {
            let values =
                |dims: &[Dim]| dims.iter().map(|dim| word(dim, &bindings, &step.name)).collect::<Result<Vec<_>>>();
            let groups = values(&step.groups)?;
            if !groups.contains(&0) {
                let words =
                    step.buffers.iter().map(|&buffer| space.places[buffer].start as u32).chain(values(&step.scalars)?);
                dispatches.push((number, step, groups, words.flat_map(u32::to_le_bytes).collect::<Vec<_>>()));
            }
        }
        let mut first = 0;
        loop {
            for (_, step, groups, arguments) in dispatches.iter().filter(|(number, ..)| *number >= first) {
                let [x, y, z] = [0, 1, 2].map(|axis| match step.indirect.zip(entry.steering.as_ref()) {
                    Some((word, steering)) => {
                        u32::from_le_bytes(space.bytes(steering.buffer).as_chunks().0[word + axis])
                    }
                    None => groups[axis],
                });
                space.memory.write(&mut space.store, self.arguments, arguments).map_err(failed)?;
                self.kernels[step.kernel].call(&mut space.store, (self.arguments as u32, x, y, z)).map_err(failed)?;
                self.receipt.dispatches += 1;
            }
            match &entry.steering {
                Some(steering)
                    if !steering.has_ended(space.bytes(steering.buffer), &mut bindings).map_err(Error::Input)? =>
                {
                    first = steering.resume
                }
                _ => break,
            }
        }
        self.receipt.submits += 1;
        let outputs = entry.outputs.iter().map(|port| Ok(port.tensor(space.bytes(port.buffer), &bindings)?));
        self.finished.push_back(entry.effects.outputs(outputs.collect::<Result<_>>()?).map_err(Error::Input)?);
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<Vec<Tensor>>> {
        Ok(self.finished.pop_front())
    }

    fn reset(&mut self) -> Result<()> {
        let state = (0..self.plan.buffers.len()).filter(|&buffer| self.plan.buffers[buffer].region == Region::Globals);
        state.for_each(|buffer| self.space.bytes(buffer).fill(0));
        Ok(())
    }

    fn receipt(&self) -> Receipt {
        self.receipt.clone()
    }

    fn device_bytes(&self) -> u64 {
        self.space.memory.size(&self.space.store) * PAGE
    }
}
