//! A plan as text, for people and for tests. Hosts read `plan.json`.

use std::fmt;

use flowg_ir::Type;

use super::{Buffer, Condition, Effects, Entry, Plan, Port, Step};

fn list(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub(crate) fn write_buffers(f: &mut fmt::Formatter<'_>, buffers: &[Buffer]) -> fmt::Result {
    for (number, Buffer { name, region, bytes }) in buffers.iter().enumerate() {
        writeln!(f, "buffer b{number} {name:?}: {bytes} bytes in {region:?}")?;
    }
    Ok(())
}

pub(crate) fn write_ports(
    f: &mut fmt::Formatter<'_>,
    ports: [&[Port]; 2],
    effects: &Effects,
    conditions: &[Condition],
) -> fmt::Result {
    for (kind, ports) in ["input", "output"].into_iter().zip(ports) {
        for Port { name, dtype, shape, buffer } in ports {
            writeln!(f, "  {kind} {name:?}: {} in b{buffer}", Type::new(*dtype, shape))?;
        }
    }
    effects.assertions.iter().try_for_each(|assertion| writeln!(f, "  assertion {assertion:?}"))?;
    conditions.iter().try_for_each(|condition| writeln!(f, "  require {} >= 0", condition.value))
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_buffers(f, &self.buffers)?;
        self.entries.iter().try_for_each(|entry| self.write_entry(f, entry))
    }
}

impl Plan {
    fn write_entry(&self, f: &mut fmt::Formatter<'_>, entry: &Entry) -> fmt::Result {
        writeln!(f, "entry {:?}", entry.name)?;
        write_ports(f, [&entry.inputs, &entry.outputs], &entry.effects, &entry.conditions)?;
        let mut repeats: Vec<_> = entry.steering.iter().flat_map(|steering| &steering.repeats).collect();
        for at in 0.. {
            let Some(&outer) = repeats.get(at) else { break };
            repeats.extend(&outer.inner);
        }
        for (number, step) in entry.steps.iter().enumerate() {
            for repeat in repeats.iter().filter(|repeat| repeat.steps.start == number) {
                writeln!(f, "  loop of {} steps, recorded {} times", repeat.steps.len(), repeat.times)?;
            }
            self.write_step(f, step)?;
        }
        Ok(())
    }

    fn write_step(&self, f: &mut fmt::Formatter<'_>, step: &Step) -> fmt::Result {
        if step.barrier {
            writeln!(f, "  barrier")?;
        }
        let buffers = step.buffers.iter().map(|buffer| format!("b{buffer}"));
        let arguments = list(buffers.chain(step.scalars.iter().map(ToString::to_string)));
        let kernel = self.kernels.get(step.kernel).map_or("?", |kernel| &kernel.name);
        let indirect = step.indirect.map_or(String::new(), |word| format!(" at most, from word {word}"));
        writeln!(f, "  {kernel}({arguments}) groups [{}]{indirect}  {:?}", list(&step.groups), step.name)
    }
}
