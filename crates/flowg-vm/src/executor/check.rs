//! Checks of a plan, which may come from a file, before anything trusts it.

use flowg_compile::{Plan, Region, Repeat, Target};
use flowg_ir::{Bindings, Dim};

use crate::error::{Error, Result, size};

/// Kernels index a buffer with 32 bits.
const BUFFER_LIMIT: u64 = 1 << 32;

/// Refuses an index that leads nowhere, and a kernel that asks for more than its target has.
pub(crate) fn plan(plan: &Plan, target: &Target) -> Result<()> {
    let refuse = |cause: String| Err(Error::Plan(cause));
    for kernel in &plan.kernels {
        let subgroup = kernel.subgroup.unwrap_or(1);
        if !(1..=target.max_threads).contains(&kernel.threads)
            || ![1, target.subgroup].contains(&subgroup)
            || kernel.shared_bytes > target.shared_bytes && !kernel.descriptors
            || !kernel.threads.is_multiple_of(subgroup)
            || kernel.descriptors && kernel.buffers == 0
        {
            let (name, threads) = (&kernel.name, kernel.threads);
            return refuse(format!(
                "kernel {name:?}: {threads} threads in subgroups of {subgroup} do not suit the target"
            ));
        }
    }
    for entry in &plan.entries {
        for port in entry.inputs.iter().chain(&entry.outputs) {
            if plan.buffers.get(port.buffer).is_none_or(|buffer| buffer.region != Region::Registers) {
                return refuse(format!("entry {:?}: port {:?} does not lie in Registers", entry.name, port.name));
            }
        }
        // The words of the control buffer.
        let mut words = 0;
        if let Some(steering) = &entry.steering {
            // Versions 1 and 2 of a stored plan keep these words in Registers.
            let buffer = plan.buffers.get(steering.buffer);
            let buffer = buffer.filter(|buffer| matches!(buffer.region, Region::Control | Region::Registers));
            words = buffer.and_then(|buffer| usize::try_from(buffer.bytes.as_const()?).ok()).unwrap_or(0) / 4;
            if words <= steering.measured.len() || !Repeat::are_nested(&steering.repeats, &(0..entry.steps.len())) {
                return refuse(format!("entry {:?}: its steering has no buffer, or misplaced loops", entry.name));
            }
        }
        for step in &entry.steps {
            let cause = match plan.kernels.get(step.kernel) {
                None => "its kernel does not exist",
                Some(kernel) if (kernel.buffers, kernel.scalars) != (step.buffers.len(), step.scalars.len()) => {
                    "its arguments are not those of its kernel"
                }
                Some(kernel) if step.lengths.len() != kernel.buffers * usize::from(kernel.descriptors) => {
                    "its lengths are not those of its bindings"
                }
                _ if step.buffers.iter().any(|&buffer| buffer >= plan.buffers.len()) => {
                    "one of its buffers does not exist"
                }
                _ if step.indirect.is_some_and(|first| first.saturating_add(3) > words) => {
                    "its group counts lie outside the control buffer"
                }
                _ => continue,
            };
            return refuse(format!("entry {:?}: step {:?}: {cause}", entry.name, step.name));
        }
    }
    Ok(())
}

/// Refuses a value outside its symbol's bounds.
pub(crate) fn bindings(plan: &Plan, bindings: &Bindings) -> Result<()> {
    let mut bound = plan.symbols.iter().filter_map(|symbol| Some((symbol, bindings.get(symbol.name())?)));
    bound.try_for_each(|(symbol, value)| symbol.check(value)).map_err(|error| Error::Input(error.to_string()))
}

/// Refuses a buffer that kernels cannot index.
pub(crate) fn buffer_size(plan: &Plan, buffer: usize, bytes: u64) -> Result<()> {
    if bytes < BUFFER_LIMIT {
        return Ok(());
    }
    let name = &plan.buffers[buffer].name;
    Err(Error::Plan(format!("buffer {name:?} takes {}, and one buffer must stay below 4 GiB", size(bytes))))
}

/// The value of `dim`, which must lie in `0..=most`. `owner` and `what` name it in an error.
pub(crate) fn value(dim: &Dim, bindings: &Bindings, most: u64, owner: &str, what: &str) -> Result<u64> {
    let value = dim.eval(bindings).map_err(|error| Error::Plan(format!("{what} of {owner:?}: {error}")))?;
    let within = u64::try_from(value).ok().filter(|&value| value <= most);
    within.ok_or_else(|| Error::Plan(format!("{what} of {owner:?} is {value}, outside the limits of 0 to {most}")))
}

#[cfg(test)]
mod tests {
    use flowg_ir::Module;

    use super::*;
    use crate::executor::chain::BoundEntry;
    use crate::hal::Limits;

    const DOUBLE: &str =
        "flowg 1\nfunction \"f\" {\n%x = input \"x\" : f32[1000]\n%y = add(%x, %x)\noutput \"y\" %y\n}";

    #[test]
    fn a_plan_that_contradicts_itself_or_a_limit_is_refused() {
        let target = Target::portable();
        let sound = flowg_compile::compile(&Module::from_text(DOUBLE).unwrap(), &target).unwrap().plan().clone();
        let limits = Limits {
            block_bytes: 1 << 30,
            max_groups: [65535; 3],
            kernels_reach_host: true,
            upload_memory: true,
            unified_memory: false,
            longest_submit: None,
            partial_dispatches: false,
            timestamps: false,
            validates: false,
            queue_depth: 1,
        };
        let accepts = |candidate: &Plan| {
            plan(candidate, &target)
                .and_then(|()| BoundEntry::new(candidate, 0, &Bindings::new(), Default::default(), &limits))
                .is_ok()
        };
        assert!(accepts(&sound));
        let faults: [fn(&mut Plan); 12] = [
            |plan| plan.entries[0].steps[0].kernel = 99,
            |plan| plan.entries[0].steps[0].buffers[0] = 99,
            |plan| plan.entries[0].steps[0].scalars.push(1.into()),
            |plan| plan.entries[0].steps[0].groups[1] = 65536.into(),
            |plan| plan.entries[0].steps[0].groups[0] = Dim::symbol("unbound"),
            |plan| plan.entries[0].inputs[0].buffer = 99,
            |plan| plan.entries[0].outputs[0].shape[0] = 100_000.into(),
            |plan| plan.buffers.iter_mut().for_each(|buffer| buffer.region = Region::Heap),
            |plan| plan.entries[0].steps[0].indirect = Some(0),
            |plan| plan.kernels[0].threads = 4096,
            |plan| plan.kernels[0].subgroup = Some(0),
            |plan| {
                plan.kernels[0].scalars += 1;
                plan.entries[0].steps[0].scalars.push((1i64 << 32).into());
            },
        ];
        for (index, fault) in faults.into_iter().enumerate() {
            let mut faulty = sound.clone();
            fault(&mut faulty);
            assert!(!accepts(&faulty), "fault {index}");
        }
        assert!(buffer_size(&sound, 0, BUFFER_LIMIT - 1).is_ok() && buffer_size(&sound, 0, BUFFER_LIMIT).is_err());
    }

    #[test]
    fn a_loop_lies_within_the_steps() {
        const COUNT: &str = r#"flowg 1
            body @0 function "turn" {
              %left = input "left" : i32[]
              %one = literal() i32 1
              %next = sub(%left, %one)
              %again = lt(%one, %next)
              output "again" %again
              output "left" %next
            }
            function "f" {
              %start = input "start" : bool[]
              %count = input "count" : i32[]
              %left = while(%start, %count) body=@0 turns=4
              output "left" %left
            }"#;
        let target = Target::portable();
        let sound = flowg_compile::compile(&Module::from_text(COUNT).unwrap(), &target).unwrap().plan().clone();
        assert!(plan(&sound, &target).is_ok());
        for end in [sound.entries[0].steps.len() + 1, 1 << 30] {
            let mut faulty = sound.clone();
            faulty.entries[0].steering.as_mut().unwrap().repeats[0].steps.end = end;
            assert!(plan(&faulty, &target).unwrap_err().to_string().contains("misplaced loops"));
        }
    }
}
