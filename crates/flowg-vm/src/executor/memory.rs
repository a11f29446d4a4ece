//! Allocating on any driver.

use std::sync::Arc;

use flowg_compile::BUFFER_ALIGNMENT;

use crate::error::{Error, Result, size};
use crate::hal::{Block, Driver, Memory};

pub(crate) fn allocate(driver: &Arc<dyn Driver>, bytes: u64, memory: Memory) -> Result<Block> {
    driver.clone().allocate(bytes.max(1).next_multiple_of(BUFFER_ALIGNMENT), memory)
}

/// Refuses unless the device has room for all of `parts`, which are names and sizes.
pub(crate) fn check_budget(driver: &dyn Driver, parts: &[(&str, u64)]) -> Result<()> {
    let (free, total) = (driver.free_bytes(), parts.iter().fold(0, |total: u64, part| total.saturating_add(part.1)));
    if total <= free {
        return Ok(());
    }
    let parts: Vec<_> = parts.iter().map(|(name, bytes)| format!("{name} {}", size(*bytes))).collect();
    Err(Error::TooLarge { device: driver.name(), needed: format!("{} ({})", size(total), parts.join(", ")), free })
}
