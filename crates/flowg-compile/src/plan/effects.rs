//! The ports through which a run draws random bits and reports a failed assertion.

use std::borrow::Cow;

use flowg_ir::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::Port;

/// What an entry's host must do beside moving the function's own inputs and outputs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Effects {
    /// Whether the last input is a `u32[]` that the host fills with new random bits for each run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub entropy: bool,
    /// The place and the cause of each assertion. If there are any, the last output is an `i32[]`, and the run has
    /// failed if that is an index into this list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub assertions: Vec<String>,
}

impl Effects {
    /// Whether the entry has no port but the function's.
    pub fn is_empty(&self) -> bool {
        !self.entropy && self.assertions.is_empty()
    }

    /// Of an entry's inputs and outputs, those of the function.
    pub fn own_ports<'a>(&self, inputs: &'a [Port], outputs: &'a [Port]) -> [&'a [Port]; 2] {
        let own = |ports: &'a [Port], has_more: bool| &ports[..ports.len().saturating_sub(has_more.into())];
        [own(inputs, self.entropy), own(outputs, !self.assertions.is_empty())]
    }

    /// The entry's inputs for one run, given the function's.
    pub fn inputs<'a, T: Clone + From<Tensor>>(&self, given: &'a [T]) -> Cow<'a, [T]> {
        let mut inputs = Cow::Borrowed(given);
        if self.entropy {
            let bits = Tensor::from_bytes(DType::U32, [0; 0], flowg_ir::entropy().to_le_bytes().to_vec());
            inputs.to_mut().push(bits.expect("four bytes are a u32").into());
        }
        inputs
    }

    /// The assertion that failed, given the bytes of the entry's last output.
    pub fn failure(&self, last_output: &[u8]) -> Option<&str> {
        self.assertions.get(u32::from_le_bytes(*last_output.first_chunk()?) as usize).map(String::as_str)
    }

    /// The function's outputs, given the entry's, or the assertion that failed.
    pub fn outputs(&self, mut outputs: Vec<Tensor>) -> Result<Vec<Tensor>, String> {
        let last = outputs.pop_if(|_| !self.assertions.is_empty());
        last.and_then(|last| self.failure(last.bytes())).map_or(Ok(outputs), |failure| Err(failure.into()))
    }
}
