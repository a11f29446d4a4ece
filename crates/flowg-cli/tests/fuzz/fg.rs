//! `.fg` files. The graph section is changed, and the header made right again.

use fastrand::Rng;

use crate::{File, Format, bytes, files, graphs, pick, text};

pub(crate) const FORMAT: Format = Format { name: "fg", quick: 400, seeds, mutate, check: graphs::check };

const HEADER: usize = 96;
const PAGE: usize = 4096;

fn seeds() -> Vec<File> {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("seed.fg");
    let saved = graphs::modules().into_iter().map(|module| module.save(&path).map(|()| std::fs::read(&path).unwrap()));
    saved.map(Result::unwrap).chain(files("fg", &["fixtures"])).collect()
}

/// The graph and the weights.
fn sections(file: &[u8]) -> Option<(&[u8], &[u8])> {
    let length = u64::from_le_bytes(file.get(16..24)?.try_into().ok()?) as usize;
    Some((file.get(HEADER..)?.get(..length)?, file.get((HEADER + length).next_multiple_of(PAGE)..)?))
}

/// The place of the length of each run of bytes that looks like a string, with its text.
fn strings(graph: &[u8]) -> Vec<(std::ops::Range<usize>, &[u8])> {
    let string = |at: usize| {
        let (length, start) = match graph[at..] {
            [low @ 0x80..=0xff, high @ 1..0x80, ..] => (usize::from(low & 0x7f) | usize::from(high) << 7, at + 2),
            [length @ 1..0x80, ..] => (length.into(), at + 1),
            _ => return None,
        };
        let text =
            graph.get(start..start + length).filter(|text| text.iter().all(|&byte| byte >= b' ' || byte == b'\n'))?;
        Some((at..start + length, text))
    };
    let (mut found, mut at) = (Vec::new(), 0);
    while at < graph.len() {
        found.extend(string(at));
        at = found.last().map_or(0, |(range, _)| range.end).max(at + 1);
    }
    found
}

fn mutate_strings(rng: &mut Rng, graph: &[u8], other: &[u8]) -> Option<File> {
    let own = strings(graph);
    let (range, old) = rng.choice(&own)?;
    let others = strings(if rng.bool() { graph } else { other });
    let other = rng.choice(others)?.1;
    let new = if rng.u8(..4) == 0 { other.into() } else { text::mutate(rng, old, other, graphs::VALUES) };
    let (everywhere, mut graph) = (rng.bool(), graph.to_vec());
    for (range, _) in own.iter().rev().filter(|(at, text)| at == range || everywhere && text == old).take(50) {
        graph.splice(range.clone(), [bytes::varint(new.len() as u64), new.clone()].concat());
    }
    Some(graph)
}

fn mutate(rng: &mut Rng, file: &[u8], seeds: &[File]) -> File {
    let Some((graph, weights)) = sections(file).filter(|_| rng.u8(..30) > 0) else { return bytes::mutate(rng, file) };
    let other = sections(&pick(rng, seeds)[..]).unwrap().0;
    let changed = if rng.u8(..3) > 0 { mutate_strings(rng, graph, other) } else { None };
    let mut graph = changed.unwrap_or_else(|| bytes::mutate(rng, graph));
    let fields = [&file[..16], &(graph.len() as u64).to_le_bytes(), &file[24..64]].concat();
    graph.resize((HEADER + graph.len()).next_multiple_of(PAGE) - HEADER, 0);
    let checksum = blake3::Hasher::new().update(&fields).update(&graph).finalize();
    [&fields, &checksum.as_bytes()[..], &graph, weights].concat()
}
