//! Decoding, mixing and resampling, packet by packet.

use std::io::{Cursor, ErrorKind};
use std::ops::RangeInclusive;

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Async, FixedAsync, Resampler, SincInterpolationParameters, WindowFunction};
use symphonia::core::errors::Error;
use symphonia::core::formats::TrackType;
use symphonia::core::io::MediaSourceStream;

use crate::Source;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const RATES: RangeInclusive<u32> = 1000..=768_000;
/// The samples that the resampler takes at once, and the length of its filter.
const CHUNK: usize = 4096;
const TAPS: usize = 256;
/// `symphonia` must give each channel a speaker, and WAV names no more of those.
const MOST_SPEAKERS: u16 = 18;

/// Changes the rate of samples as they come, so that memory never holds all of them at the file's rate.
struct Converter {
    rate: u32,
    most_hours: u32,
    /// `None` if the rate stays.
    resampler: Option<Async<f32>>,
    taken: u64,
    pending: Vec<f32>,
    converted: Vec<f32>,
}

impl Converter {
    fn new(rate: u32, wanted: u32, most_hours: u32) -> Result<Self> {
        if !RATES.contains(&rate) {
            Err(format!("it has {rate} samples a second, not {} to {}", RATES.start(), RATES.end()))?;
        }
        let filter = SincInterpolationParameters::new(TAPS, WindowFunction::BlackmanHarris2);
        let make = || Async::new_sinc(f64::from(wanted) / f64::from(rate), 1.0, &filter, CHUNK, 1, FixedAsync::Input);
        let resampler = (rate != wanted).then(make).transpose()?;
        Ok(Self { rate, most_hours, resampler, taken: 0, pending: Vec::new(), converted: Vec::new() })
    }

    fn seconds(&self) -> f64 {
        self.taken as f64 / f64::from(self.rate)
    }

    /// Takes the mean of interleaved channels.
    fn mix(&mut self, samples: &[f32], channels: usize) -> Result<()> {
        let (seconds, hours) = (self.seconds(), self.most_hours);
        if seconds + (samples.len() / channels) as f64 / f64::from(self.rate) > f64::from(hours) * 3600.0 {
            Err(format!("it lasts longer than the limit of {hours} hours; cut it into parts"))?;
        } else if !samples.iter().all(|sample| sample.is_finite()) {
            Err(format!("a sample after {seconds:.1} seconds is not finite"))?;
        }
        self.push(samples.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32))
    }

    fn push(&mut self, samples: impl ExactSizeIterator<Item = f32>) -> Result<()> {
        self.taken += samples.len() as u64;
        let Some(resampler) = &mut self.resampler else {
            self.converted.extend(samples);
            return Ok(());
        };
        self.pending.extend(samples);
        for chunk in self.pending.chunks_exact(CHUNK) {
            self.converted.extend(resampler.process(&InterleavedSlice::new(chunk, 1, CHUNK)?, None)?.take_data());
        }
        self.pending.drain(..self.pending.len() / CHUNK * CHUNK);
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<f32>> {
        if let Some(resampler) = &self.resampler {
            let delay = resampler.output_delay();
            let length = (self.taken as f64 * resampler.resample_ratio()).round() as usize;
            // Silence pushes the last samples through the filter.
            self.push(std::iter::repeat_n(0.0, 2 * CHUNK))?;
            self.converted.truncate(delay + length);
            self.converted.drain(..delay);
        }
        Ok(self.converted)
    }
}

/// A WAV file from an array of microphones.
fn decode_array(source: &Source, rate: u32, most_hours: u32) -> Result<Vec<f32>> {
    let sound = crate::wav::decode(source.bytes())?;
    let mut converter = Converter::new(sound.rate, rate, most_hours)?;
    converter.mix(&sound.samples.to_f32(), sound.samples.shape()[1])?;
    converter.finish()
}

pub(super) fn decode(source: &Source, rate: u32, most_hours: u32) -> Result<Vec<f32>> {
    if hound::WavReader::new(&source.bytes()[..]).is_ok_and(|file| file.spec().channels > MOST_SPEAKERS) {
        return decode_array(source, rate, most_hours);
    }
    let stream = MediaSourceStream::new(Box::new(Cursor::new(source.bytes().clone())), Default::default());
    let mut file = symphonia::default::get_probe()
        .probe(&Default::default(), stream, Default::default(), Default::default())
        .map_err(|cause| format!("cannot be read as WAV, FLAC, MP3, Ogg Vorbis or AAC: {cause}"))?;
    let track = file.default_track(TrackType::Audio).ok_or("it has no track of sound")?;
    let codec = track.codec_params.as_ref().and_then(|codec| codec.audio()).ok_or("its sound names no codec")?;
    let mut decoder = symphonia::default::get_codecs()
        .make_audio_decoder(codec, &Default::default())
        .map_err(|cause| format!("its sound is no PCM, FLAC, MP3, Vorbis or AAC-LC that can be read: {cause}"))?;
    let (track, mut interleaved) = (track.id, Vec::<f32>::new());
    let mut converter = Converter::new(codec.sample_rate.ok_or("its sound states no rate")?, rate, most_hours)?;
    loop {
        let seconds = converter.seconds();
        let damaged = |cause: &dyn std::fmt::Display| format!("it is damaged after {seconds:.1} seconds: {cause}");
        let packet = match file.next_packet() {
            Ok(Some(packet)) if packet.track_id != track => continue,
            Ok(Some(packet)) => packet,
            Ok(None) => break,
            // A writer to a pipe cannot know the length, and a recorder that was stopped has not written it.
            Err(Error::IoError(cause)) if cause.kind() == ErrorKind::UnexpectedEof => {
                source.tell(&format!("it ends after {seconds:.1} seconds, sooner than its header says"));
                break;
            }
            Err(Error::ResetRequired) => Err(format!("another stream starts after {seconds:.1} seconds"))?,
            Err(cause) => Err(damaged(&cause))?,
        };
        let decoded = decoder.decode(&packet).map_err(|cause| damaged(&cause))?;
        let channels = decoded.spec().channels().count().max(1);
        decoded.copy_to_vec_interleaved(&mut interleaved);
        if decoded.spec().rate() != converter.rate {
            Err(format!("its rate changes after {seconds:.1} seconds"))?;
        }
        converter.mix(&interleaved, channels)?;
    }
    converter.finish()
}
