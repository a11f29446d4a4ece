//! `flowg devices`.

use anyhow::Result;

use crate::terminal::{note, print, print_json, size};

pub(crate) fn devices(json: bool) -> Result<()> {
    let (devices, problem) = flowg_runtime::list();
    if let Some(problem) = problem {
        note(problem);
    }
    if json {
        return print_json(&serde_json::to_value(devices)?);
    }
    for device in devices {
        let facts = [Some(device.name), device.memory_bytes.map(size), device.driver];
        print(format!("{:<9} {}", device.id, facts.into_iter().flatten().collect::<Vec<_>>().join(", ")))?;
        if let Some(target) = device.target {
            let facts = [
                Some(format!("{:?}", device.kind).to_lowercase()),
                Some(format!("{} compute units", target.compute_units)),
                (target.subgroup > 1).then(|| format!("subgroups of {}", target.subgroup)),
                target.integer_dot.then(|| "integer dot product".into()),
                target.matrix.map(|[m, n, k]| format!("{m}x{n}x{k} matrices")),
            ];
            print(format!("{:<9} {}", "", facts.into_iter().flatten().collect::<Vec<_>>().join(", ")))?;
        }
        if let Some(problem) = device.problem {
            print(format!("{:<9} unusable: {problem}", ""))?;
        }
    }
    Ok(())
}
