//! Recordings as a model of speech hears them: one channel, at a given rate.

#[cfg(feature = "media")]
mod decoding;

use crate::{Error, Source};

/// The mean of a recording's channels, from -1 to 1, with `rate` samples a second. One that lasts longer than `most_hours`
/// is refused.
#[cfg(feature = "media")]
pub fn read(source: &Source, rate: u32, most_hours: u32) -> Result<Vec<f32>, Error> {
    decoding::decode(source, rate, most_hours).map_err(|cause| source.error(cause))
}

/// This build reads no sound.
#[cfg(not(feature = "media"))]
pub fn read(source: &Source, _rate: u32, _most_hours: u32) -> Result<Vec<f32>, Error> {
    Err(source.error(crate::needs_media("sound")))
}
