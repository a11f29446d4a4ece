//! What a running program shares with the host: the headers of its stages, and its controls.

use flowg_ir::{DType, State, Tensor};

use super::Host;
use crate::{Error, ErrorKind};

/// A header's six numbers, and their sum.
pub(crate) const METRIC_WORDS: usize = 7;

/// What a stage says of itself. A later variant is graver, and hides an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Nothing is amiss.
    Sound,
    /// It has ended its loop.
    Stopped,
    /// It asks the host for data.
    Asking,
    /// A bounded array had too little room.
    Full,
    /// It has raised an anomaly.
    Anomaly,
}

/// The header of a regulated stage's latest message.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Header {
    /// How often the stage has run.
    pub runs: u32,
    /// The root of the sum of the message's squares.
    pub norm: f32,
    /// Its greatest magnitude.
    pub max_abs: f32,
    /// How long the stage took, by the device's clock; 0 if it has none.
    pub ticks: u32,
    /// What the stage says of itself.
    pub status: Status,
    /// How full its fullest bounded array was; 1 is to the brim.
    pub fill: f32,
}

impl Header {
    /// The words of a slot of metrics as a header, unless a write has torn them.
    #[doc(hidden)]
    pub fn from_words(words: [u32; METRIC_WORDS]) -> Option<Self> {
        let [runs, norm, max_abs, ticks, status, fill, sum] = words;
        let status =
            *[Status::Sound, Status::Stopped, Status::Asking, Status::Full, Status::Anomaly].get(status as usize)?;
        let [norm, max_abs, fill] = [norm, max_abs, fill].map(f32::from_bits);
        let is_whole = words[..METRIC_WORDS - 1].iter().fold(0u32, |sum, &word| sum.wrapping_add(word)) == sum;
        is_whole.then_some(Self { runs, norm, max_abs, ticks, status, fill })
    }
}

impl Host {
    /// The regulated stages, each with the name of its state slot.
    #[doc(hidden)]
    pub fn stages(&self) -> Vec<(String, String)> {
        self.effects.stages.iter().map(|name| (name.clone(), format!("{}{name}", State::METRICS))).collect()
    }

    /// The state slot of a control or of a dormant stage, and what sets it to a value.
    #[doc(hidden)]
    pub fn control(&self, name: &str, value: f64) -> Result<(String, Tensor), Error> {
        let controls = &self.effects.controls;
        let slot = format!("{}{name}", State::CONTROL);
        let bits = match controls.iter().find(|(known, _)| known == name).map(|(_, dtype)| *dtype) {
            Some(DType::F64) => {
                return Ok((
                    slot,
                    Tensor::from_i32([3], &[1, value.to_bits() as i32, (value.to_bits() >> 32) as i32])?,
                ));
            }
            Some(DType::F32) => (value as f32).to_bits() as i32,
            Some(DType::I32) if f64::from(value as i32) == value => value as i32,
            Some(DType::Bool) if value == 0.0 || value == 1.0 => value as i32,
            Some(dtype) => {
                return Err(Error::new(
                    ErrorKind::Input,
                    format!("the control {name:?} is {dtype}, so it cannot be {value}"),
                ));
            }
            None => {
                let names: Vec<_> = controls.iter().map(|(name, _)| name).collect();
                return Err(Error::new(
                    ErrorKind::Input,
                    format!("there is no control or dormant stage {name:?}, only {names:?}"),
                ));
            }
        };
        Ok((slot, Tensor::from_i32([2], &[1, bits])?))
    }
}
