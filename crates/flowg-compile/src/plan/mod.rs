//! The dispatch chain: all that a host needs to run a compiled module, with no compiler at hand.

mod effects;
mod text;
mod unroll;

use std::ops::Range;

use flowg_ir::{Bindings, DType, Dim, Symbol, Tensor, Type};
use serde::{Deserialize, Serialize};

pub use effects::Effects;
pub(crate) use text::{write_buffers, write_ports};

/// The most bytes of arguments that a kernel takes as push constants: Vulkan's guaranteed minimum.
pub const PUSH_CONSTANT_BYTES: usize = 128;

/// Every buffer starts at a multiple of this and may be read up to the next multiple past its end.
pub const BUFFER_ALIGNMENT: u64 = 256;

/// A compiled module: buffers, kernels, and one chain of steps per entry. Entries share weights and state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// The symbols that sizes refer to. Those in the size of a buffer outside Registers are fixed at load.
    pub symbols: Vec<Symbol>,
    /// All buffers; steps and ports refer to them by index.
    pub buffers: Vec<Buffer>,
    /// All kernels; steps refer to them by index.
    pub kernels: Vec<KernelInfo>,
    /// One per function of the module.
    pub entries: Vec<Entry>,
}

/// A lifetime class of device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Region {
    /// Working memory of one entry, undefined when a run starts. Entries may overlay one another.
    Registers,
    /// What stages report about themselves; mapped, and polled by the host.
    Metrics,
    /// Mutable state that outlives a run; zero at load.
    Globals,
    /// The words that drive indirect dispatch, and small values that the host sets between runs; zero at load.
    Control,
    /// Immutable bulk data, uploaded once.
    Heap,
}

/// A range of device memory. Buffers that one entry uses never overlap.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Buffer {
    /// The name of the constant or state slot, or a label for working memory.
    pub name: String,
    /// Where it lives.
    pub region: Region,
    /// Its size.
    pub bytes: Dim,
}

/// What a host must know of a kernel besides its code.
///
/// The arguments are one 64-bit device address per buffer, then one `u32` per scalar, little-endian and packed. They
/// are the push constants if they fit in [`PUSH_CONSTANT_BYTES`]. If not, the host puts them in device-readable memory
/// aligned to 16 bytes and pushes only that address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KernelInfo {
    /// Unique in the plan, and made of ASCII letters, digits and `_`.
    pub name: String,
    /// How many buffer addresses it takes.
    pub buffers: usize,
    /// How many scalars it takes.
    pub scalars: usize,
    /// Invocations in a workgroup.
    pub threads: u32,
    /// The subgroup size that the pipeline must be created with, in full subgroups, if the code relies on one.
    pub subgroup: Option<u32>,
    /// The bytes of workgroup memory that it uses.
    #[serde(default)]
    pub shared_bytes: u32,
    /// Whether it takes its buffers as the storage bindings of set 0 instead, and any scalars as a uniform after them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub descriptors: bool,
}

/// One function of the module, as a chain of steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// The function's name.
    pub name: String,
    /// What the host writes before the first step.
    pub inputs: Vec<Port>,
    /// What the host reads after the last step.
    pub outputs: Vec<Port>,
    /// Which of those ports the host serves itself.
    #[serde(flatten)]
    pub effects: Effects,
    /// The dispatches, in order.
    pub steps: Vec<Step>,
    /// What the host must check of the symbols' values before a run.
    pub conditions: Vec<Condition>,
    /// How the device chooses its own way, if the function has branches, loops or measured sizes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steering: Option<Steering>,
}

impl Entry {
    /// Every buffer that a run touches, some of them more than once.
    #[doc(hidden)]
    pub fn buffers(&self) -> impl Iterator<Item = usize> {
        let ports = self.inputs.iter().chain(&self.outputs).map(|port| port.buffer);
        let steps = self.steps.iter().flat_map(|step| step.buffers.iter().copied());
        ports.chain(steps).chain(self.steering.as_ref().map(|steering| steering.buffer))
    }

    /// Refuses sizes that break a condition.
    #[doc(hidden)]
    pub fn check(&self, bindings: &Bindings) -> Result<(), String> {
        let broken = self.conditions.iter().find(|condition| !matches!(condition.value.eval(bindings), Ok(0..)));
        broken.map_or(Ok(()), |condition| {
            let size = |name| Some(format!("{name} = {}", bindings.get(name)?));
            let sizes: Vec<_> = condition.value.symbols().into_iter().filter_map(size).collect();
            Err(format!("{}, with {}", condition.fault, sizes.join(", ")))
        })
    }
}

/// The control buffer: words through which kernels decide what runs.
///
/// The host zeroes the first word, the *position*, before a run. After a submit the run is over if the position is
/// `end`, and has failed if it is [`Self::FIRST_FAULT`] or more. Otherwise the host submits the steps from `resume` on again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Steering {
    /// Index into [`Plan::buffers`]; it lies in Control.
    pub buffer: usize,
    /// The position at the end of a run.
    pub end: u32,
    /// The step at which a further submit starts.
    pub resume: usize,
    /// The symbols whose values follow the position. Of an entry's sizes, only the shapes of outputs name them.
    pub measured: Vec<String>,
    /// Spans of steps that are worth recording several times in a row, in order.
    pub repeats: Vec<Repeat>,
    /// The place and the cause of each fault.
    pub faults: Vec<String>,
}

impl Steering {
    /// The position that stands for the first of the faults.
    pub const FIRST_FAULT: u32 = 1 << 31;

    /// Whether a run whose buffer starts with `bytes` is over. If it is, `bindings` gets the measured symbols.
    #[doc(hidden)]
    pub fn has_ended(&self, bytes: &[u8], bindings: &mut Bindings) -> Result<bool, String> {
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        if let Some(fault) = word(0).checked_sub(Self::FIRST_FAULT) {
            let cause = self.faults.get(fault as usize).map_or("an unknown fault", |cause| cause);
            return Err(format!("{cause}, for a size that the data gave"));
        } else if word(0) == self.end {
            self.measured.iter().zip(1..).for_each(|(symbol, index)| bindings.set(symbol, word(index).into()));
        }
        Ok(word(0) == self.end)
    }
}

/// The steps of a loop. Any number of copies from one up gives the same results, in more or fewer submits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Repeat {
    /// Indices into [`Entry::steps`].
    pub steps: Range<usize>,
    /// How many copies a run is expected to need.
    pub times: Dim,
    /// The positions of a run that is inside it. Versions 1 and 2 of a stored plan do not say.
    #[serde(default)]
    pub positions: Range<u32>,
    /// The loops inside it, in order. Their `times` are for one of its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inner: Vec<Repeat>,
}

/// A condition on sizes, without which kernels would give wrong results or leave their buffers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Condition {
    /// It must not be negative.
    pub value: Dim,
    /// The place and the cause, if it is.
    pub fault: String,
}

/// A dense row-major tensor at the start of a Registers buffer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Port {
    /// The name of the input or output.
    pub name: String,
    /// Its element type.
    pub dtype: DType,
    /// Its dimensions.
    pub shape: Vec<Dim>,
    /// Index into [`Plan::buffers`].
    pub buffer: usize,
}

impl Port {
    /// A copy of the tensor at the start of `bytes`.
    #[doc(hidden)]
    pub fn tensor(&self, bytes: &[u8], bindings: &Bindings) -> flowg_ir::Result<Tensor> {
        let shape = Type::new(self.dtype, &self.shape).eval(bindings)?;
        let len = bytes.len().min(shape.iter().product::<usize>() * self.dtype.bytes());
        Tensor::from_bytes(self.dtype, shape, bytes[..len].to_vec())
    }
}

/// One dispatch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// The operations fused into it, for profiles and errors.
    pub name: String,
    /// Index into [`Plan::kernels`].
    pub kernel: usize,
    /// The kernel's buffer arguments, as indices into [`Plan::buffers`].
    pub buffers: Vec<usize>,
    /// For a kernel with [descriptors](KernelInfo::descriptors), the bytes of each buffer to bind. They are rounded up to
    /// whole words, and to at least one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lengths: Vec<Dim>,
    /// The kernel's scalar arguments.
    pub scalars: Vec<Dim>,
    /// Workgroup counts. A step with a count of zero does nothing.
    pub groups: [Dim; 3],
    /// If given, the counts are the three words from this one on in the [`Steering`] buffer, and `groups` bounds them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub indirect: Option<usize>,
    /// Whether all earlier steps must have ended, and their writes be visible, before this one starts.
    pub barrier: bool,
    /// The bytes that it reads and writes, each counted once.
    pub bytes: Dim,
    /// About how many arithmetic operations it does.
    #[serde(default)]
    pub operations: Dim,
    /// What an attention over a cache adds to both.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[doc(hidden)]
    pub per_key: Option<PerKey>,
}

impl Step {
    pub(crate) fn new(name: String, kernel: usize, buffers: Vec<usize>, groups: [Dim; 3]) -> Self {
        let (lengths, scalars, bytes, operations, per_key) = Default::default();
        Self {
            name,
            kernel,
            buffers,
            lengths,
            scalars,
            groups,
            indirect: None,
            barrier: false,
            bytes,
            operations,
            per_key,
        }
    }
}

/// The work of an attention for each slot of the cache that its tokens see on average, which only the data tell.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PerKey {
    /// As in a [`Step`].
    pub operations: Dim,
    /// As in a [`Step`].
    pub bytes: Dim,
    /// The most slots that a token sees, or 0 for all.
    pub window: u32,
    /// The input of the function that holds the tokens' positions, if one does.
    pub positions: Option<usize>,
}
