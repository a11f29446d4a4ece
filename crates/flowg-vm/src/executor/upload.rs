//! Streaming weights to the device: all cores fill one staging block while the device copies the other.
//! Where the device's own memory is mapped, they fill that.

use std::sync::Arc;

use flowg_compile::Contents;
use rayon::prelude::*;

use super::layout::padded;
use super::memory::allocate;
use crate::error::Result;
use crate::hal::{Block, Command, Driver, Memory, Recorded, Span, View};

const STAGING_BYTES: u64 = 32 << 20;
/// What one core fills at a time: small enough to share out evenly and to stay in its cache.
const PIECE_BYTES: u64 = 512 << 10;

/// A range of one buffer's image.
struct Piece<'a> {
    contents: &'a Contents,
    offset: u64,
    bytes: u64,
    /// With the zeros that follow the end of the image.
    to: Span,
}

impl Piece<'_> {
    fn fill(&self, room: &mut [u8]) {
        let (image, padding) = room.split_at_mut(self.bytes as usize);
        self.contents.fill(self.offset, image);
        padding.fill(0);
    }
}

fn pieces<'a>(contents: &'a Contents, to: &'a Span) -> impl Iterator<Item = Piece<'a>> {
    let (total, step) = (contents.len(), PIECE_BYTES.next_multiple_of(4 * contents.granule()));
    (0..total).step_by(step as usize).map(move |offset| {
        let bytes = step.min(total - offset);
        let staged = if offset + bytes == total { padded(total) - offset } else { bytes };
        Piece { contents, offset, bytes, to: to.at(offset, staged) }
    })
}

/// Fills `room` with as many of `pieces` as fit, and gives their number.
fn stage(pieces: &[Piece<'_>], mut room: &mut [u8]) -> usize {
    let batch: Vec<_> =
        pieces.iter().map_while(|piece| Some((piece, room.split_off_mut(..piece.to.bytes as usize)?))).collect();
    let count = batch.len();
    batch.into_par_iter().for_each(|(piece, room)| piece.fill(room));
    count
}

/// One copy for each run of staged pieces that are neighbours on the device too.
fn copies(staged: &[Piece<'_>], staging: &Block) -> Vec<Command> {
    let touch =
        |a: &Piece<'_>, b: &Piece<'_>| Arc::ptr_eq(&a.to.block, &b.to.block) && a.to.offset + a.to.bytes == b.to.offset;
    let (mut commands, mut from) = (Vec::new(), 0);
    for run in staged.chunk_by(touch) {
        let bytes = run.iter().map(|piece| piece.to.bytes).sum();
        commands.extend(Command::copy(Span::new(staging, from, bytes), &run[0].to));
        from += bytes;
    }
    commands
}

/// Writes a batch of pieces of one mapped block.
fn write_in_place(pieces: &[Piece<'_>]) {
    View::write(&pieces[0].to.block, |mut rest| {
        let (mut batch, mut passed) = (Vec::new(), 0);
        for piece in pieces {
            let (room, later) =
                std::mem::take(&mut rest)[piece.to.range().start - passed..].split_at_mut(piece.to.bytes as usize);
            batch.push((piece, room));
            (rest, passed) = (later, piece.to.range().end);
        }
        // Such memory may be uncached, and so is written once and in order.
        batch.into_par_iter().for_each_init(Vec::new, |image, (piece, room)| {
            image.resize(room.len(), 0);
            piece.fill(image);
            room.copy_from_slice(image);
        });
    });
}

/// Writes each image to its place, and tells `progress` the bytes done and their total.
pub(crate) fn upload(
    driver: &Arc<dyn Driver>,
    images: &[(&Contents, Span)],
    progress: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    let pieces: Vec<_> = images.iter().flat_map(|(contents, to)| pieces(contents, to)).collect();
    let total: u64 = pieces.iter().map(|piece| piece.bytes).sum();
    if pieces.iter().all(|piece| piece.to.block.mapping().is_some()) {
        let follows = |a: &Piece<'_>, b: &Piece<'_>| Arc::ptr_eq(&a.to.block, &b.to.block) && a.to.offset < b.to.offset;
        let mut done = 0;
        for batch in pieces.chunk_by(follows).flat_map(|block| block.chunks((STAGING_BYTES / PIECE_BYTES) as usize)) {
            write_in_place(batch);
            done += batch.iter().map(|piece| piece.bytes).sum::<u64>();
            progress(done, total);
        }
        return Ok(());
    }
    let largest = pieces.iter().map(|piece| piece.to.bytes).max().unwrap_or(0);
    let capacity = pieces.iter().map(|piece| piece.to.bytes).sum::<u64>().min(STAGING_BYTES).max(largest);

    let mut in_flight = std::collections::VecDeque::<(Recorded, Block)>::new();
    let (mut rest, mut done) = (&pieces[..], 0);
    while !rest.is_empty() {
        let both_busy = in_flight.len() == 2;
        let staging = match in_flight.pop_front_if(|_| both_busy) {
            Some((mut older, staging)) => older.wait().map(|()| staging)?,
            None => allocate(driver, capacity, Memory::Host)?,
        };
        let (staged, later) = rest.split_at(View::write(&staging, |room| stage(rest, room)));
        let mut recorded = Recorded::new(driver, copies(staged, &staging))?;
        recorded.submit()?;
        in_flight.push_back((recorded, staging));
        done += staged.iter().map(|piece| piece.bytes).sum::<u64>();
        progress(done, total);
        rest = later;
    }
    in_flight.iter_mut().try_for_each(|(recorded, _)| recorded.wait())
}
