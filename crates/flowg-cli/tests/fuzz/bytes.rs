//! Damage that knows no format.

use fastrand::Rng;

use crate::{File, edge, pick};

pub(crate) fn mutate(rng: &mut Rng, file: &[u8]) -> File {
    let mut file = file.to_vec();
    if file.is_empty() {
        return vec![rng.u8(..)];
    }
    let at = rng.usize(..file.len());
    let end = file.len().min(at + (1 << rng.u8(..6)));
    match rng.u8(..10) {
        0 => file[at] ^= 1 << rng.u8(..8),
        1 => file[at] = *pick(rng, &[0, 1, 0x7f, 0x80, 0xff]),
        2..5 => file[at] = file[at].wrapping_add_signed(rng.i8(-3..4)),
        5 => file[at..end].iter_mut().zip(edge(rng, 0).to_le_bytes()).for_each(|(old, new)| *old = new),
        6 => _ = file.splice(at..=at, varint(edge(rng, 0) as u64)),
        7 => _ = file.drain(at..end),
        8 => _ = file.splice(at..at, file[at..end].to_vec()),
        _ => file.truncate(at),
    }
    file
}

/// As protobuf and postcard write a number.
pub(crate) fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}
