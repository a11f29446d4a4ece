//! The hardware abstraction layer: all that the executor asks of a driver.
//!
//! A driver allocates buffers, builds pipelines, records lists of commands, submits them and waits. Regions, sizes,
//! loops, uploads and profiles are the executor's.
#![allow(unsafe_code)]

mod mapping;
mod recorded;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use flowg_compile::{Executable, KernelInfo, Target};
use flowg_ir::Bytes;

#[cfg(any(feature = "wasm", feature = "webgpu"))]
pub(crate) use mapping::HeapBuffer;
pub(crate) use mapping::{Mapping, View, words};
pub(crate) use recorded::Recorded;

use crate::adapter::Description;
use crate::error::{Error, Result};

/// A device that has not been opened.
pub(crate) trait Adapter: Send + Sync {
    fn description(&self) -> Description;

    /// How much memory this process may still take, if the driver tells.
    fn available_bytes(&self) -> Option<u64> {
        None
    }

    /// What to compile for, unless its kind of code is the same for all devices. It fails if the device is unusable.
    fn target(&self) -> Result<Option<Target>> {
        Ok(None)
    }

    /// Whether it has all that kernels for `target` may use.
    fn accepts(&self, _target: &Target) -> bool {
        true
    }

    /// Whether its language leaves so much to the driver that kernels should be checked before it is first used.
    fn wants_check(&self) -> bool {
        false
    }

    /// For each kernel, the names and values of what the driver's compiler reports.
    fn statistics(&self, _executable: &Executable) -> Result<Vec<Vec<(String, f64)>>> {
        let cause = "its driver reports nothing of the kernels that it compiles".into();
        Err(Error::Unsupported { device: self.description().name, cause })
    }

    /// A driver that can run `executable`. Machines that are given the same one can share tensors.
    fn open(&self, executable: &Executable) -> Result<Arc<dyn Driver>>;
}

/// What a driver can do, as far as the executor cares.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    /// The most that a block holds, unless it is a single buffer. At 0, each buffer has a block to itself.
    pub(crate) block_bytes: u64,
    pub(crate) max_groups: [u32; 3],
    /// Whether kernels can reach [`Memory::Host`]. Copies always can.
    pub(crate) kernels_reach_host: bool,
    /// Whether there is [`Memory::Upload`].
    pub(crate) upload_memory: bool,
    /// Whether [`Memory::Host`] and [`Memory::Upload`] are as plentiful and as near to kernels as any.
    pub(crate) unified_memory: bool,
    /// How long a submit may take, if a watchdog may end a longer one.
    pub(crate) longest_submit: Option<Duration>,
    /// Whether a dispatch may have a [first group](Dispatch::first_group) other than zero.
    pub(crate) partial_dispatches: bool,
    pub(crate) timestamps: bool,
    /// Whether the user asked for checks that cost time.
    pub(crate) validates: bool,
    /// How many runs are worth having queued.
    pub(crate) queue_depth: usize,
}

/// Who touches an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    /// Only the device.
    Device,
    /// The host reads it, or writes it in any order.
    Host,
    /// The host writes it, and kernels use it as fast as their own.
    Upload,
}

/// An opened device with one queue, on which submits run in order, each after all effects of the one before.
pub(crate) trait Driver: Send + Sync {
    fn name(&self) -> String;

    fn limits(&self) -> Limits;

    /// The bytes of device memory that may still be allocated.
    fn free_bytes(&self) -> u64;

    /// Memory of undefined contents. `bytes` is a positive multiple of the buffers' alignment.
    fn allocate(self: Arc<Self>, bytes: u64, memory: Memory) -> Result<Block>;

    /// It is called from several threads at once.
    fn pipeline(self: Arc<Self>, kernel: &KernelInfo, code: &Bytes) -> Result<Pipeline>;

    /// Every block and pipeline in `commands` is this driver's.
    fn record(self: Arc<Self>, commands: &[Command]) -> Result<Box<dyn Recording>>;
}

/// One allocation.
pub(crate) trait Buffer: Any + Send + Sync {
    fn bytes(&self) -> u64;

    /// The host's way to it, unless it is [`Memory::Device`].
    fn mapping(&self) -> Option<&Mapping>;
}

pub(crate) type Block = Arc<dyn Buffer>;

/// A compiled kernel, of a type that only its driver knows.
pub(crate) type Pipeline = Arc<dyn Any + Send + Sync>;

/// A range inside a block. It starts at a whole word, and a copy may run on to the end of its last word.
#[derive(Clone)]
pub(crate) struct Span {
    pub(crate) block: Block,
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
}

impl Span {
    pub(crate) fn new(block: &Block, offset: u64, bytes: u64) -> Self {
        assert!(offset.is_multiple_of(4) && offset.checked_add(bytes).is_some_and(|end| end <= block.bytes()));
        Self { block: block.clone(), offset, bytes }
    }

    pub(crate) fn whole(block: &Block) -> Self {
        Self::new(block, 0, block.bytes())
    }

    /// `bytes` of the same block, from `skip` bytes past this span's start.
    pub(crate) fn at(&self, skip: u64, bytes: u64) -> Self {
        Self::new(&self.block, self.offset + skip, bytes)
    }

    /// The block as its driver's own type, if it has that.
    pub(crate) fn buffer<B: Buffer>(&self) -> Option<&B> {
        (&*self.block as &dyn Any).downcast_ref()
    }

    pub(crate) fn range(&self) -> std::ops::Range<usize> {
        self.offset as usize..(self.offset + self.bytes) as usize
    }
}

#[derive(Clone)]
pub(crate) struct Dispatch {
    pub(crate) pipeline: Pipeline,
    pub(crate) buffers: Vec<Span>,
    pub(crate) scalars: Vec<u32>,
    /// None is zero. If the dispatch is indirect, they only bound its counts.
    pub(crate) groups: [u32; 3],
    /// The number of its first workgroup along each axis.
    pub(crate) first_group: [u32; 3],
    /// The three words that hold its counts. Only a direct dispatch writes them, and a barrier follows it.
    pub(crate) indirect: Option<Span>,
}

impl Dispatch {
    /// The pipeline as its driver's own type.
    pub(crate) fn pipeline<P: Any>(&self) -> &P {
        self.pipeline.downcast_ref().expect("a driver is given only its own pipelines")
    }
}

/// Dispatches may overlap until a barrier, and so may copies and fills. The two kinds never overlap each other.
#[derive(Clone)]
pub(crate) enum Command {
    /// Between spans of the same size, which is not zero.
    Copy {
        from: Span,
        to: Span,
    },
    /// Sets every byte of whole words to zero, or else to all ones.
    Fill {
        to: Span,
        ones: bool,
    },
    Dispatch(Dispatch),
    /// Later commands wait for earlier ones, and see what they wrote.
    Barrier,
    /// Notes when all earlier commands have ended.
    Timestamp,
}

impl Command {
    /// Copies all of `from` to the start of `to`, if that is anything.
    pub(crate) fn copy(from: Span, to: &Span) -> Option<Self> {
        (from.bytes > 0).then(|| Self::Copy { to: to.at(0, from.bytes), from })
    }

    fn spans(&self) -> Vec<&Span> {
        match self {
            Self::Copy { from, to } => vec![from, to],
            Self::Fill { to, .. } => vec![to],
            Self::Dispatch(dispatch) => dispatch.buffers.iter().chain(&dispatch.indirect).collect(),
            Self::Barrier | Self::Timestamp => vec![],
        }
    }
}

/// Commands in a driver's own form. The executor reaches them only through [`Recorded`].
pub(crate) trait Recording: Send {
    /// Queues the commands.
    ///
    /// # Safety
    /// They are not pending. Until [`Self::wait`] returns, the recording lives, as do the blocks and pipelines of
    /// `commands`, which it was recorded from, and the host holds no slice of those blocks.
    unsafe fn submit(&mut self, commands: &[Command]) -> Result<()>;

    /// Whether a wait would return at once.
    fn has_ended(&self) -> bool;

    /// Waits for the pending submit. After an error, too, the device no longer touches its blocks.
    fn wait(&mut self) -> Result<()>;

    /// The nanoseconds from each timestamp to the next, in the submit that last ended.
    fn intervals(&self) -> Result<Vec<f64>>;
}
