//! Removes the steps that no update depends on.

use super::{Code, Step};

pub(super) fn prune(code: &mut Code) {
    let mut needed = vec![false; code.types.len()];
    // A loop can make a variable needed after the pass has left the step that sets it.
    let mut count = usize::MAX;
    while std::mem::replace(&mut count, needed.iter().filter(|&&is| is).count()) != count {
        mark(&code.steps, &mut needed);
    }
    sweep(&mut code.steps, &needed);
}

fn is_needed(step: &Step, needed: &[bool]) -> bool {
    match step {
        Step::Let(register, _) | Step::Set(register, _) => needed[register.0],
        Step::If(..) | Step::While(..) => false,
        Step::Update { .. } | Step::Atomic { .. } => true,
    }
}

fn mark(steps: &[Step], needed: &mut [bool]) -> bool {
    let mut any = false;
    for step in steps.iter().rev() {
        if mark(step.inner(), needed) || is_needed(step, needed) {
            step.uses().into_iter().for_each(|register| needed[register.0] = true);
            any = true;
        }
    }
    any
}

fn sweep(steps: &mut Vec<Step>, needed: &[bool]) {
    steps.retain_mut(|step| {
        if let Step::If(_, inner) | Step::While(_, inner) = step {
            sweep(inner, needed);
        }
        !step.inner().is_empty() || is_needed(step, needed)
    });
}
