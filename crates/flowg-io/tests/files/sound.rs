//! Recordings, as one channel at a given rate.

use std::f32::consts::TAU;

use flowg_io::{Source, sound, wav};
use flowg_ir::Tensor;

use crate::media::fixture;
use crate::{damage, written};

const RATE: u32 = 16_000;

/// A quarter of a second with a tone in each channel.
fn tones(rate: u32, pitches: &[f32]) -> Source {
    let frame = |index| pitches.iter().map(move |pitch| 0.5 * (TAU * pitch * index as f32 / rate as f32).sin());
    let samples = Vec::from_iter((0..rate / 4).flat_map(frame));
    let samples = Tensor::from_f32([samples.len() / pitches.len(), pitches.len()], &samples).unwrap();
    written("tones.wav", |path| wav::write(path, &wav::Sound { samples, rate, bits: None }))
}

/// Checks that the middle of a sound is a tone of 440 Hz and nothing else, whatever its phase.
fn assert_tone(samples: &[f32], amplitude: f32, within: f32) {
    let waves = |index: usize| (TAU * 440.0 * index as f32 / RATE as f32).sin_cos();
    let middle = || (2400..3600).map(|index| (samples[index], waves(index)));
    let (sin, cos) =
        middle().fold((0.0, 0.0), |sum, (x, wave)| (sum.0 + x * wave.0 / 600.0, sum.1 + x * wave.1 / 600.0));
    let rest = middle().map(|(x, wave)| (x - sin * wave.0 - cos * wave.1).abs()).fold(0.0, f32::max);
    assert!((f32::hypot(sin, cos) - amplitude).abs() < within && rest < within, "{sin}, {cos} and {rest}");
}

#[test]
fn any_rate_and_any_channels_give_the_same_tone() {
    for (rate, channels) in
        [(8000, 1), (16_000, 2), (22_052, 1), (44_100, 2), (48_000, 6), (192_000, 1), (8000, 18), (8000, 40)]
    {
        let samples = sound::read(&tones(rate, &vec![440.0; channels]), RATE, 1).unwrap();
        assert_eq!(samples.len(), 4000);
        assert_tone(&samples, 0.5, 1e-3);
    }
}

#[test]
fn a_pitch_that_the_new_rate_cannot_hold_is_dropped() {
    assert_tone(&sound::read(&tones(44_100, &[440.0, 9000.0]), RATE, 1).unwrap(), 0.25, 1e-3);
}

#[test]
fn compressed_formats_hold_their_tone() {
    for name in ["tone.flac", "tone.m4a", "tone.mp3", "tone.ogg"] {
        assert_tone(&sound::read(&fixture(name), RATE, 1).unwrap(), 0.125, 0.02);
        damage(&fixture(name), |file| sound::read(file, 8000, 1).is_ok());
    }
    damage(&Source::new("t.wav", tones(RATE, &[440.0]).bytes()[..200].to_vec()), |file| {
        sound::read(file, RATE, 1).is_ok()
    });
}

#[test]
fn what_passes_a_limit_or_is_no_sound_is_refused() {
    let refusal = |file: &Source, hours| sound::read(file, RATE, hours).unwrap_err().to_string();
    assert!(refusal(&tones(RATE, &[440.0]), 0).starts_with("tones.wav: it lasts longer than the limit of 0 hours"));
    assert!(refusal(&tones(800, &[44.0]), 1).contains("800 samples a second"));
    assert!(refusal(&tones(RATE, &[f32::NAN]), 1).contains("not finite"));
    assert!(refusal(&fixture("arrow.parquet"), 1).contains("cannot be read as WAV"));
}
