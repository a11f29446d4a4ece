//! The five regions of memory, each spanning as many allocations as it needs.

use std::collections::HashMap;
use std::sync::Arc;

use flowg_compile::{Plan, Region};
use flowg_ir::Bindings;

use super::layout::{Layout, padded};
use super::memory::{allocate, check_budget};
use super::{check, state};
use crate::error::{Error, Result, size};
use crate::hal::{Block, Command, Driver, Limits, Memory, Recorded, Span};

/// The regions whose sizes are fixed at load.
const FIXED: [Region; 4] = [Region::Heap, Region::Globals, Region::Control, Region::Metrics];

/// From this size on, a state slot that may be resized has an allocation of its own, so that it can be freed.
const ALONE_BYTES: u64 = 1 << 20;

fn memory_of(region: Region, limits: &Limits) -> Memory {
    match region {
        Region::Control if limits.upload_memory => Memory::Upload,
        Region::Heap if limits.unified_memory => Memory::Upload,
        Region::Metrics if limits.kernels_reach_host => Memory::Host,
        _ => Memory::Device,
    }
}

pub(crate) struct Regions {
    driver: Arc<dyn Driver>,
    fixed: Vec<(Region, Block)>,
    /// The state slots, by name.
    pub(crate) slots: HashMap<String, Span>,
    /// Every entry lays its working memory over these same blocks.
    registers: Vec<Block>,
    /// By buffer index; none for Registers.
    spans: Vec<Option<Span>>,
}

/// The smallest blocks that hold any one of the lists of sizes.
fn overlay<'a>(lists: impl IntoIterator<Item = &'a Vec<u64>>) -> Vec<u64> {
    lists.into_iter().fold(Vec::new(), |mut blocks, list| {
        blocks.resize(blocks.len().max(list.len()), 0);
        blocks.iter_mut().zip(list).for_each(|(block, &bytes)| *block = bytes.max(*block));
        blocks
    })
}

fn total(blocks: &[u64]) -> u64 {
    blocks.iter().fold(0, |total, &bytes| total.saturating_add(bytes))
}

impl Regions {
    /// Allocates all regions, with Registers that hold any of `working`, or nothing if they do not fit together.
    pub(crate) fn new(
        driver: &Arc<dyn Driver>,
        limits: &Limits,
        plan: &Plan,
        bindings: &Bindings,
        working: &[&Layout],
    ) -> Result<Self> {
        let mut layouts = Vec::new();
        for region in FIXED {
            let buffers = plan.buffers.iter().enumerate().filter(|(_, buffer)| buffer.region == region);
            let sizes = buffers.map(|(index, buffer)| {
                Ok((index, check::value(&buffer.bytes, bindings, u64::MAX, &buffer.name, "the size")?))
            });
            let is_alone =
                |&(index, bytes): &(usize, u64)| bytes >= ALONE_BYTES && plan.buffers[index].bytes.as_const().is_none();
            let (alone, packed): (Vec<_>, Vec<_>) = sizes.collect::<Result<Vec<_>>>()?.into_iter().partition(is_alone);
            layouts.push_mut(Layout::new(packed, limits.block_bytes)).extend(alone, 0);
        }
        let registers = overlay(working.iter().map(|layout| &layout.blocks));
        let (weights, state) = (total(&layouts[0].blocks), total(&layouts[1].blocks));
        check_budget(&**driver, &[("weights", weights), ("state", state), ("working memory", total(&registers))])?;
        for place in layouts.iter().chain(working.iter().copied()).flat_map(|layout| &layout.places) {
            check::buffer_size(plan, place.buffer, place.bytes)?;
        }

        let (fixed, slots, spans) = (Vec::new(), HashMap::new(), vec![None; plan.buffers.len()]);
        let mut regions = Self { driver: driver.clone(), fixed, slots, registers: Vec::new(), spans };
        let drives_dispatch =
            |buffer| plan.entries.iter().flat_map(|entry| &entry.steering).any(|it| it.buffer == buffer);
        for (region, layout) in FIXED.into_iter().zip(layouts) {
            let blocks = layout.blocks.iter().map(|&bytes| allocate(driver, bytes, memory_of(region, limits)));
            let blocks = blocks.collect::<Result<Vec<_>>>()?;
            for place in layout.places {
                let span = Span::new(&blocks[place.block], place.offset, place.bytes);
                if region != Region::Heap && !drives_dispatch(place.buffer) {
                    regions.slots.entry(plan.buffers[place.buffer].name.clone()).or_insert(span.clone());
                }
                regions.spans[place.buffer] = Some(span);
            }
            regions.fixed.extend(blocks.into_iter().map(|block| (region, block)));
        }
        regions.allocate_registers(&registers)?;
        regions.zero_state()?;
        Ok(regions)
    }

    fn allocate_registers(&mut self, sizes: &[u64]) -> Result<()> {
        self.registers =
            sizes.iter().map(|&bytes| allocate(&self.driver, bytes, Memory::Device)).collect::<Result<_>>()?;
        if self.driver.limits().validates {
            // Fresh memory is often zero, which hides a kernel that relies on it. These bits are NaN in every width.
            let poison = |block| Command::Fill { to: Span::whole(block), ones: true };
            Recorded::run(&self.driver, self.registers.iter().map(poison))?;
        }
        Ok(())
    }

    pub(crate) fn holds(&self, working: &Layout) -> bool {
        working.blocks.len() <= self.registers.len()
            && working.blocks.iter().zip(&self.registers).all(|(&bytes, block)| bytes <= block.bytes())
    }

    /// Replaces Registers with blocks that also hold `working`. The old ones are freed once no recording names them.
    pub(crate) fn grow(&mut self, plan: &Plan, working: &Layout) -> Result<()> {
        let present: Vec<_> = self.registers.drain(..).map(|block| block.bytes()).collect();
        let sizes = overlay([&present, &working.blocks]);
        check_budget(&*self.driver, &[("working memory", total(&sizes))])?;
        working.places.iter().try_for_each(|place| check::buffer_size(plan, place.buffer, place.bytes))?;
        self.allocate_registers(&sizes)
    }

    pub(crate) fn bytes_of(&self, buffer: usize) -> u64 {
        self.spans[buffer].as_ref().map_or(0, |span| span.bytes)
    }

    /// The buffers in Globals whose sizes differ for `bindings`, with those sizes. It refuses if they would not fit the
    /// device, or would bring all regions past `most`.
    pub(crate) fn plan_resize(&self, plan: &Plan, bindings: &Bindings, most: u64) -> Result<Vec<(usize, u64)>> {
        let (mut changes, mut growth, mut largest) = (Vec::new(), 0u64, 0);
        for (index, buffer) in plan.buffers.iter().enumerate().filter(|(_, buffer)| buffer.region == Region::Globals) {
            let old = self.bytes_of(index);
            let new = check::value(&buffer.bytes, bindings, u64::MAX, &buffer.name, "the size")?;
            if new != old {
                check::buffer_size(plan, index, new)?;
                (growth, largest) = (growth.saturating_add(new.saturating_sub(old)), largest.max(new.min(old)));
                changes.push((index, new));
            }
        }
        let free = most.saturating_sub(self.bytes());
        if growth > free {
            return Err(Error::TooLarge { device: self.driver.name(), needed: format!("{} more", size(growth)), free });
        }
        check_budget(&*self.driver, &[("more state", growth), ("a slot being moved", largest)]).map(|()| changes)
    }

    /// Moves a buffer in Globals to an allocation of another size. It keeps its first bytes, and gains zeros. No
    /// recording may name it.
    pub(crate) fn resize(&mut self, plan: &Plan, buffer: usize, bytes: u64) -> Result<()> {
        let block = allocate(&self.driver, padded(bytes), Memory::Device)?;
        let (old, new) = (self.spans[buffer].clone().expect("it lies in Globals"), Span::new(&block, 0, bytes));
        Recorded::run(&self.driver, [Command::Fill { to: Span::whole(&block), ones: false }])?;
        Recorded::run(&self.driver, Command::copy(Span::new(&old.block, old.offset, old.bytes.min(bytes)), &new))?;
        let is_old = |span: &Span| Arc::ptr_eq(&span.block, &old.block);
        if let Some(named) =
            self.slots.get_mut(&plan.buffers[buffer].name).filter(|it| is_old(it) && it.offset == old.offset)
        {
            *named = new.clone();
        }
        self.spans[buffer] = Some(new);
        if !self.spans.iter().flatten().any(is_old) {
            self.fixed.retain(|(_, block)| !Arc::ptr_eq(block, &old.block));
        }
        self.fixed.push((Region::Globals, block));
        Ok(())
    }

    /// Zeroes all that runs may have changed, after those already submitted.
    pub(crate) fn zero_state(&self) -> Result<()> {
        let changed = self.fixed.iter().filter(|(region, _)| *region != Region::Heap);
        Recorded::run(&self.driver, changed.map(|(_, block)| Command::Fill { to: Span::whole(block), ones: false }))
    }

    /// Copies each slot of `other` that has the name and the size of one of its own.
    pub(crate) fn inherit(&self, other: &Self) -> Result<()> {
        let pairs = self.slots.iter().filter_map(|(name, own)| Some((other.slots.get(name)?, own)));
        let mut pairs = pairs.filter(|(old, own)| old.bytes == own.bytes);
        if Arc::ptr_eq(&self.driver, &other.driver) {
            return Recorded::run(&self.driver, pairs.filter_map(|(old, own)| Command::copy(old.clone(), own)));
        }
        pairs.try_for_each(|(old, own)| state::write(&self.driver, own, &state::read(&other.driver, old)?))
    }

    /// The place of each buffer, by index, when Registers hold `working`.
    pub(crate) fn spans(&self, working: &Layout) -> Vec<Option<Span>> {
        let mut spans = self.spans.clone();
        for place in &working.places {
            spans[place.buffer] = Some(Span::new(&self.registers[place.block], place.offset, place.bytes));
        }
        spans
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.fixed.iter().map(|(_, block)| block).chain(&self.registers).map(|block| block.bytes()).sum()
    }
}
