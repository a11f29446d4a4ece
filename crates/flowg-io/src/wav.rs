//! Sound in WAV files, as floats of shape `[samples, channels]` from -1 to 1.

use std::path::Path;

use flowg_ir::Tensor;

use crate::source::deliver;
use crate::{Error, Source};

/// What a WAV file holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sound {
    /// `f32`, or `f64` for integers of more bits than that holds.
    pub samples: Tensor,
    /// How many samples make a second.
    pub rate: u32,
    /// The bits of a sample, if the file has integers.
    pub bits: Option<u16>,
}

/// What the loudest negative integer of so many bits is from zero.
#[cfg(feature = "media")]
fn full_scale(bits: u16) -> f64 {
    2f64.powi(i32::from(bits) - 1)
}

#[cfg(feature = "media")]
pub(crate) fn decode(file: &[u8]) -> Result<Sound, Box<dyn std::error::Error>> {
    use flowg_ir::DType;
    let mut reader = hound::WavReader::new(file)?;
    let (spec, channels) = (reader.spec(), usize::from(reader.spec().channels));
    // A writer to a pipe cannot know the length, and states the largest.
    let stated = reader.len() as usize * usize::from(spec.bits_per_sample / 8);
    let ends = |cause: &hound::Error| stated >= i32::MAX as usize - 4096 && matches!(cause, hound::Error::IoError(_));
    let bits = (spec.sample_format == hound::SampleFormat::Int).then_some(spec.bits_per_sample);
    let samples: Box<dyn Iterator<Item = hound::Result<f64>>> = match bits.map(full_scale) {
        None => Box::new(reader.samples::<f32>().map(|sample| sample.map(f64::from))),
        Some(scale) => Box::new(reader.samples::<i32>().map(move |sample| Ok(f64::from(sample?) / scale))),
    };
    let (dtype, mut bytes) = (if bits > Some(24) { DType::F64 } else { DType::F32 }, Vec::new());
    for sample in samples.take_while(|sample| !sample.as_ref().is_err_and(ends)) {
        bytes.extend_from_slice(&crate::float_bits(dtype, sample?).unwrap_or(0).to_le_bytes()[..dtype.bytes()]);
    }
    let samples = Tensor::from_bytes(dtype, [bytes.len() / dtype.bytes() / channels, channels], bytes)?;
    Ok(Sound { samples, rate: spec.sample_rate, bits })
}

#[cfg(feature = "media")]
fn encode(sound: &Sound, channels: u16) -> hound::Result<Vec<u8>> {
    let samples = sound.samples.to_f64();
    let holds_all = |&bits: &u16| {
        let scale = full_scale(bits);
        samples.iter().all(|sample| (-1.0..1.0).contains(sample) && (sample * scale).fract() == 0.0)
    };
    let bits = sound.bits.filter(|bits| [8, 16, 24, 32].contains(bits)).filter(holds_all);
    let sample_format = if bits.is_some() { hound::SampleFormat::Int } else { hound::SampleFormat::Float };
    let spec = hound::WavSpec { channels, sample_rate: sound.rate, bits_per_sample: bits.unwrap_or(32), sample_format };
    let mut file = std::io::Cursor::new(Vec::new());
    let mut writer = hound::WavWriter::new(&mut file, spec)?;
    match bits.map(full_scale) {
        Some(scale) => samples.iter().try_for_each(|sample| writer.write_sample((sample * scale) as i32))?,
        None => samples.iter().try_for_each(|&sample| writer.write_sample(sample as f32))?,
    }
    writer.finalize().map(|()| file.into_inner())
}

#[cfg(not(feature = "media"))]
fn decode(_: &[u8]) -> Result<Sound, String> {
    Err(crate::needs_media("WAV"))
}

#[cfg(not(feature = "media"))]
fn encode(_: &Sound, _: u16) -> Result<Vec<u8>, String> {
    Err(crate::needs_media("WAV"))
}

/// Reads a file of integers or of 32-bit floats.
pub fn read(source: &Source) -> Result<Sound, Error> {
    decode(source.bytes()).map_err(|cause| source.error(format!("cannot be read as WAV: {cause}")))
}

/// Writes floats of shape `[samples]` or `[samples, channels]`; `-` is the standard output. They become integers of
/// the sound's bits if those hold every sample exactly, and otherwise 32-bit floats.
pub fn write(path: &Path, sound: &Sound) -> Result<(), Error> {
    let samples = &sound.samples;
    let channels = match *samples.shape() {
        [_] if samples.dtype().is_float() => 1,
        [_, channels @ 1..=64] if samples.dtype().is_float() => channels as u16,
        _ => return Err(Error::new(path, format!("sound is floats in up to 64 channels, not {}", samples.ty()))),
    };
    if !(1..=1 << 23).contains(&sound.rate) || samples.elements() >= (1 << 30) - 64 {
        return Err(Error::new(path, "WAV takes a rate from 1 to 2^23, and less than 4 GiB"));
    }
    let file = encode(sound, channels).map_err(|cause| Error::new(path, cause))?;
    deliver(path, |out| out.write_all(&file))
}
