//! Sound in WAV files, as `f32[samples, channels]` from -1 to 1.

use std::path::Path;

use flowg_ir::Tensor;

use crate::source::deliver;
use crate::{Error, Source};

#[cfg(feature = "media")]
fn decode(file: &[u8]) -> Result<(Tensor, u32), Box<dyn std::error::Error>> {
    let mut reader = hound::WavReader::new(file)?;
    let (spec, channels) = (reader.spec(), usize::from(reader.spec().channels));
    // A writer to a pipe cannot know the length, and states the largest.
    let stated = reader.len() as usize * usize::from(spec.bits_per_sample / 8);
    let ends = |cause: &hound::Error| stated >= i32::MAX as usize - 4096 && matches!(cause, hound::Error::IoError(_));
    let scale = 0.5f32.powi(i32::from(spec.bits_per_sample) - 1);
    let samples: Box<dyn Iterator<Item = hound::Result<f32>>> = match spec.sample_format {
        hound::SampleFormat::Float => Box::new(reader.samples()),
        hound::SampleFormat::Int => Box::new(reader.samples::<i32>().map(|sample| Ok(sample? as f32 * scale))),
    };
    let samples = samples.take_while(|sample| !sample.as_ref().is_err_and(ends)).collect::<Result<Vec<_>, _>>()?;
    Ok((Tensor::from_f32([samples.len() / channels, channels], &samples)?, spec.sample_rate))
}

#[cfg(feature = "media")]
fn encode(samples: &[f32], channels: u16, sample_rate: u32) -> hound::Result<Vec<u8>> {
    let spec = hound::WavSpec { channels, sample_rate, bits_per_sample: 32, sample_format: hound::SampleFormat::Float };
    let mut file = std::io::Cursor::new(Vec::new());
    let mut writer = hound::WavWriter::new(&mut file, spec)?;
    samples.iter().try_for_each(|&sample| writer.write_sample(sample))?;
    writer.finalize().map(|()| file.into_inner())
}

#[cfg(not(feature = "media"))]
fn decode(_: &[u8]) -> Result<(Tensor, u32), String> {
    Err(crate::needs_media("WAV"))
}

#[cfg(not(feature = "media"))]
fn encode(_: &[f32], _: u16, _: u32) -> Result<Vec<u8>, String> {
    Err(crate::needs_media("WAV"))
}

/// The samples, and how many of them make a second.
pub fn read(source: &Source) -> Result<(Tensor, u32), Error> {
    decode(source.bytes()).map_err(|cause| source.error(format!("cannot be read as WAV: {cause}")))
}

/// Writes floats of shape `[samples]` or `[samples, channels]`, as 32-bit floats; `-` is the standard output.
pub fn write(path: &Path, samples: &Tensor, rate: u32) -> Result<(), Error> {
    let channels = match *samples.shape() {
        [_] if samples.dtype().is_float() => 1,
        [_, channels @ 1..=64] if samples.dtype().is_float() => channels as u16,
        _ => return Err(Error::new(path, format!("sound is floats in up to 64 channels, not {}", samples.ty()))),
    };
    if !(1..=1 << 23).contains(&rate) || samples.elements() >= (1 << 30) - 64 {
        return Err(Error::new(path, "WAV takes a rate from 1 to 2^23, and less than 4 GiB"));
    }
    let file = encode(&samples.to_f32(), channels, rate).map_err(|cause| Error::new(path, cause))?;
    deliver(path, |out| out.write_all(&file))
}
