//! A device's fast paths, and which of them give the right results.

use flowg_compile::{HalfConversion, Target};

use crate::Result;

struct FastPath {
    name: &'static str,
    turn_off: fn(&mut Target),
}

/// Each may need those before it.
const FAST_PATHS: [FastPath; 6] = [
    FastPath {
        name: "subgroups",
        turn_off: |target| (target.subgroup, target.matrix, target.mma_layout) = (1, None, false),
    },
    FastPath { name: "integer dot products", turn_off: |target| target.integer_dot = false },
    FastPath { name: "conversions to f16", turn_off: |target| target.half_conversion = HalfConversion::Emulated },
    FastPath { name: "f16 arithmetic", turn_off: |target| target.float16 = false },
    FastPath { name: "matrices", turn_off: |target| (target.matrix, target.mma_layout) = (None, false) },
    FastPath { name: "the tile layout of mma", turn_off: |target| target.mma_layout = false },
];

/// `target` without the fast paths of these names.
pub(super) fn without(target: &Target, names: &[impl AsRef<str>]) -> Target {
    let mut target = target.clone();
    let named = FAST_PATHS.iter().filter(|path| names.iter().any(|name| name.as_ref() == path.name));
    named.for_each(|path| (path.turn_off)(&mut target));
    target
}

/// The names of the fast paths that `target` has.
pub(super) fn of(target: &Target) -> Vec<&'static str> {
    FAST_PATHS.iter().map(|path| path.name).filter(|name| without(target, &[name]) != *target).collect()
}

/// The fast paths of `target` that must go for `agrees` to hold, or none if it does not hold even without them all.
pub(super) fn faulty(target: &Target, mut agrees: impl FnMut(&Target) -> Result<bool>) -> Result<Option<Vec<String>>> {
    let (all, mut faulty) = (of(target), Vec::new());
    if agrees(target)? {
        return Ok(Some(vec![]));
    } else if !agrees(&without(target, &all))? {
        return Ok(None);
    }
    for (number, &name) in all.iter().enumerate() {
        if !agrees(&without(target, &[&faulty, &all[number + 1..]].concat()))? {
            faulty.push(name);
        }
    }
    Ok(Some(faulty.into_iter().map(String::from).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_disagrees_is_turned_off() {
        let card = Target::cuda(80);
        let found = |is_wrong: fn(&Target) -> bool| faulty(&card, |target| Ok(!is_wrong(target))).unwrap();
        assert_eq!(found(|_| false).unwrap(), [""; 0]);
        assert_eq!(found(|target| target.matrix.is_some()).unwrap(), ["matrices"]);
        assert_eq!(
            found(|target| target.mma_layout || target.integer_dot).unwrap(),
            ["integer dot products", "the tile layout of mma"]
        );
        let names = found(|target| target.subgroup > 1).unwrap();
        let left = without(&card, &names);
        assert_eq!((&names[..], left.matrix, left.integer_dot), (&["subgroups".to_owned()][..], None, true));
        assert_eq!(found(|_| true), None);
    }
}
