//! Streaming weights to the device: all cores fill one staging block while the device copies the other.

use std::sync::Arc;

use flowg_compile::Contents;
use rayon::prelude::*;

use crate::commands::{Commands, Lane};
use crate::device::Device;
use crate::error::Result;
use crate::layout::padded;
use crate::memory::{Access, Block, Location};

const STAGING_BYTES: u64 = 32 << 20;
/// What one core fills at a time: small enough to share out evenly and to stay in its cache.
const PIECE_BYTES: u64 = 512 << 10;

/// A range of one buffer's image.
struct Piece<'a> {
    contents: &'a Contents,
    to: Location,
    offset: u64,
    bytes: u64,
    /// With the zeros that follow the end of the image.
    staged: u64,
}

fn pieces(contents: &Contents, to: Location) -> impl Iterator<Item = Piece<'_>> {
    let (total, step) = (contents.len(), PIECE_BYTES.next_multiple_of(contents.granule().max(1)));
    (0..total).step_by(step as usize).map(move |offset| {
        let bytes = step.min(total - offset);
        let staged = if offset + bytes == total { padded(total) - offset } else { bytes };
        Piece { contents, to: Location { offset: to.offset + offset, ..to }, offset, bytes, staged }
    })
}

/// Writes each image to its place, and tells `progress` the bytes done and their total.
pub(crate) fn upload(
    device: &Arc<Device>,
    images: &[(&Contents, Location)],
    progress: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    let pieces: Vec<_> = images.iter().flat_map(|&(contents, to)| pieces(contents, to)).collect();
    let total: u64 = pieces.iter().map(|piece| piece.bytes).sum();
    let largest = pieces.iter().map(|piece| piece.staged).max().unwrap_or(0);
    let capacity = pieces.iter().map(|piece| piece.staged).sum::<u64>().min(STAGING_BYTES).max(largest);

    let mut stages: Vec<(Lane, Block)> = Vec::new();
    let (mut rest, mut done, mut turn) = (&pieces[..], 0, 0);
    while !rest.is_empty() {
        if turn == stages.len() {
            stages.push((Lane::new(device)?, Block::new(device, capacity, Access::Host)?));
        }
        let (lane, staging) = &mut stages[turn];
        lane.wait()?;

        let mut room = staging.mapped();
        let batch: Vec<_> =
            rest.iter().map_while(|piece| Some((piece, room.split_off_mut(..piece.staged as usize)?))).collect();
        let (taken, later) = rest.split_at(batch.len());
        batch.into_par_iter().for_each(|(piece, room)| {
            let (image, padding) = room.split_at_mut(piece.bytes as usize);
            piece.contents.fill(piece.offset, image);
            padding.fill(0);
        });

        let mut commands = Commands::begin(device, 0)?;
        let mut from = 0;
        for run in taken.chunk_by(|a, b| a.to.buffer == b.to.buffer && a.to.offset + a.staged == b.to.offset) {
            let bytes = run.iter().map(|piece| piece.staged).sum();
            commands.copy(staging.at(from), run[0].to, bytes);
            from += bytes;
        }
        lane.submit(Arc::new(commands.end()?))?;
        done += taken.iter().map(|piece| piece.bytes).sum::<u64>();
        progress(done, total);
        (rest, turn) = (later, 1 - turn);
    }
    stages.iter_mut().try_for_each(|(lane, _)| lane.wait())
}
