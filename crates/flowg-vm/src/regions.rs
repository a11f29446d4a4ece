//! The five regions of memory, each spanning as many allocations as it needs.

use std::collections::HashMap;
use std::sync::Arc;

use flowg_compile::{Plan, Region};
use flowg_ir::Bindings;

use crate::check;
use crate::commands::Commands;
use crate::device::Device;
use crate::error::Result;
use crate::layout::Layout;
use crate::memory::{Access, Block, Location, check_budget};
use crate::state::Home;

/// The regions whose sizes are fixed at load.
const FIXED: [(Region, Access); 4] = [
    (Region::Heap, Access::Device),
    (Region::Globals, Access::Device),
    (Region::Control, Access::Host),
    (Region::Metrics, Access::Host),
];

pub(crate) struct Regions {
    device: Arc<Device>,
    fixed: Vec<(Region, Arc<Block>)>,
    /// The state slots, by name.
    pub(crate) homes: HashMap<String, Home>,
    /// Every entry lays its working memory over these same blocks.
    registers: Vec<Block>,
    /// By buffer index; blank for Registers.
    locations: Vec<Location>,
}

/// The smallest blocks that hold any one of the lists of sizes.
pub(crate) fn overlay<'a>(lists: impl IntoIterator<Item = &'a Vec<u64>>) -> Vec<u64> {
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
        device: &Arc<Device>,
        plan: &Plan,
        bindings: &Bindings,
        working: &[&Layout],
        block_bytes: u64,
    ) -> Result<Self> {
        let mut layouts = Vec::new();
        for (region, _) in FIXED {
            let buffers = plan.buffers.iter().enumerate().filter(|(_, buffer)| buffer.region == region);
            let sizes = buffers.map(|(index, buffer)| {
                Ok((index, check::value(&buffer.bytes, bindings, u64::MAX, &buffer.name, "the size")?))
            });
            layouts.push(Layout::new(sizes.collect::<Result<Vec<_>>>()?, block_bytes));
        }
        let registers = overlay(working.iter().map(|layout| &layout.blocks));
        let (weights, state) = (total(&layouts[0].blocks), total(&layouts[1].blocks));
        check_budget(device, &[("weights", weights), ("state", state), ("working memory", total(&registers))])?;
        for place in layouts.iter().chain(working.iter().copied()).flat_map(|layout| &layout.places) {
            check::buffer_size(plan, place.buffer, place.bytes)?;
        }

        let locations = vec![Location::default(); plan.buffers.len()];
        let (fixed, homes) = Default::default();
        let mut regions = Self { device: device.clone(), fixed, homes, registers: Vec::new(), locations };
        for ((region, access), layout) in FIXED.into_iter().zip(layouts) {
            let blocks = layout
                .blocks
                .iter()
                .map(|&bytes| Block::new(device, bytes, access).map(Arc::new))
                .collect::<Result<Vec<_>>>()?;
            for place in layout.places {
                regions.locations[place.buffer] = blocks[place.block].at(place.offset);
                if region != Region::Heap {
                    let home = Home { block: blocks[place.block].clone(), offset: place.offset, bytes: place.bytes };
                    regions.homes.entry(plan.buffers[place.buffer].name.clone()).or_insert(home);
                }
            }
            regions.fixed.extend(blocks.into_iter().map(|block| (region, block)));
        }
        regions.allocate_registers(&registers)?;
        regions.zero_state()?;
        Ok(regions)
    }

    fn allocate_registers(&mut self, sizes: &[u64]) -> Result<()> {
        self.registers =
            sizes.iter().map(|&bytes| Block::new(&self.device, bytes, Access::Device)).collect::<Result<_>>()?;
        if self.device.adapter.instance.validates() {
            // Fresh memory is often zero, which hides a kernel that relies on it. These bits are NaN in every width.
            let mut commands = Commands::begin(&self.device, 0)?;
            self.registers.iter().for_each(|block| commands.fill(block, u32::MAX));
            commands.run()?;
        }
        Ok(())
    }

    pub(crate) fn holds(&self, working: &Layout) -> bool {
        working.blocks.len() <= self.registers.len()
            && working.blocks.iter().zip(&self.registers).all(|(&bytes, block)| bytes <= block.bytes)
    }

    /// Replaces Registers with blocks that also hold `working`. No pending or recorded commands may use the old ones.
    pub(crate) fn grow(&mut self, plan: &Plan, working: &Layout) -> Result<()> {
        let present: Vec<_> = self.registers.drain(..).map(|block| block.bytes).collect();
        let sizes = overlay([&present, &working.blocks]);
        check_budget(&self.device, &[("working memory", total(&sizes))])?;
        working.places.iter().try_for_each(|place| check::buffer_size(plan, place.buffer, place.bytes))?;
        self.allocate_registers(&sizes)
    }

    /// Zeroes all that runs may have changed, after those already submitted.
    pub(crate) fn zero_state(&self) -> Result<()> {
        let mut commands = Commands::begin(&self.device, 0)?;
        self.fixed.iter().filter(|(region, _)| *region != Region::Heap).for_each(|(_, block)| commands.fill(block, 0));
        commands.run()
    }

    /// Copies each slot of `other` that has the name and the size of one of its own.
    pub(crate) fn inherit(&self, other: &Self) -> Result<()> {
        let mut commands = Commands::begin(&self.device, 0)?;
        for (name, own) in &self.homes {
            if let Some(old) = other.homes.get(name).filter(|old| old.bytes == own.bytes) {
                commands.copy(old.block.at(old.offset), own.block.at(own.offset), own.bytes);
            }
        }
        commands.run()
    }

    /// The place of each buffer, by index, when Registers hold `working`.
    pub(crate) fn locations(&self, working: &Layout) -> Vec<Location> {
        let mut locations = self.locations.clone();
        for place in &working.places {
            locations[place.buffer] = self.registers[place.block].at(place.offset);
        }
        locations
    }
}
