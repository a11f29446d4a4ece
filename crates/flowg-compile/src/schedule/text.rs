//! A schedule as text, for people and for tests.

use std::fmt;

use super::{Block, Exit, Routine, Schedule, Task};
use crate::fuse::{Order, Storage};
use crate::plan::{write_buffers, write_ports};

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_buffers(f, &self.buffers)?;
        self.routines.iter().try_for_each(|routine| write_routine(f, routine))
    }
}

fn write_routine(f: &mut fmt::Formatter<'_>, routine: &Routine) -> fmt::Result {
    writeln!(f, "routine {:?}", routine.name)?;
    write_ports(f, [&routine.inputs, &routine.outputs], &routine.effects, &routine.conditions)?;
    for (number, block) in routine.blocks.iter().enumerate() {
        if routine.blocks.len() > 1 {
            writeln!(f, " block {number}")?;
        }
        block.conditions.iter().try_for_each(|condition| writeln!(f, "  require {} >= 0", condition.value))?;
        block.tasks.iter().try_for_each(|task| write_task(f, block, task))?;
        match &block.exit {
            Exit::End => {}
            Exit::Jump(next) => writeln!(f, "  jump to block {next}")?,
            Exit::Branch { flag, then, otherwise } => {
                writeln!(f, "  branch on b{flag} to block {then} or {otherwise}")?
            }
            Exit::Measure { count, symbol, next } => {
                writeln!(f, "  measure {symbol} from b{count}, then block {next}")?
            }
        }
    }
    Ok(())
}

fn write_task(f: &mut fmt::Formatter<'_>, block: &Block, task: &Task) -> fmt::Result {
    let buffers = |values: &[flowg_ir::Value]| {
        let name = |value: &flowg_ir::Value| {
            let form = match block.storage[value.index()] {
                Storage::Plain => "",
                Storage::Twice(_) => " twice",
                Storage::Compact(_) => " compact",
                Storage::Halves(_) => " halves",
            };
            let order = if block.storage[value.index()].order() == Order::Interleaved { " interleaved" } else { "" };
            Some(format!("b{}{form}{order}", block.buffers[value.index()]?))
        };
        values.iter().filter_map(name).collect::<Vec<_>>().join(", ")
    };
    let (reads, writes) = (buffers(&task.reads), buffers(&task.group.destinations(&block.graph)));
    writeln!(f, "  level {}: {}({reads}) -> {writes}  {:?}", task.level, task.group.template.name(), task.name)
}
