//! What a session computed, kept so that a faster kernel can be shown to compute the same.

use flowg_ir::{Bindings, DType, Module, State, Tensor};

use crate::{Error, Receipt, Result, Session, Timing};

/// How far an element may move, as a share of its own size and of its tensor's typical one. Another tiling sums in
/// another order, and values that are stored in f16 then round the other way.
pub(crate) const ROUNDED: f64 = 1.0 / 64.0;
/// Larger state slots, which are KV caches, show in the results that read them.
const STATE_BYTES: usize = 64 << 20;

/// A session that remembers the first outputs of each function, and the state that this run left.
///
/// Later runs may feed on a token that was sampled, and a tie that rounding breaks is no fault.
pub(super) struct Witness<'a> {
    inner: Box<dyn Session>,
    /// The name and the empty form of each slot that is compared.
    slots: Vec<(&'a str, DType, Vec<usize>)>,
    seen: Vec<String>,
    /// For each queued run, its outputs if it has been waited for already.
    queued: std::collections::VecDeque<Option<Vec<Tensor>>>,
    pub(super) results: Vec<Tensor>,
}

impl<'a> Witness<'a> {
    pub(super) fn new(inner: Box<dyn Session>, module: &'a Module, fixed: &Bindings) -> Self {
        let slots = module.states().iter().filter_map(|state| {
            let (dtype, shape) = (state.ty().dtype(), state.ty().eval(fixed).ok()?);
            let is_small = shape.iter().product::<usize>() * dtype.bytes() <= STATE_BYTES;
            (dtype.is_float() && is_small && !state.name().starts_with(State::METRICS))
                .then(|| (state.name(), dtype, shape))
        });
        Self { inner, slots: slots.collect(), seen: vec![], queued: Default::default(), results: vec![] }
    }

    /// Waits for all runs, keeping their outputs for `receive`.
    fn settle(&mut self) -> Result<()> {
        for outputs in self.queued.iter_mut().filter(|outputs| outputs.is_none()) {
            *outputs = self.inner.receive()?;
        }
        Ok(())
    }

    fn note_state(&mut self) -> Result<()> {
        for (name, dtype, shape) in &self.slots {
            match self.inner.read_state(name) {
                Ok(bytes) => self.results.push(Tensor::from_bytes(*dtype, shape.clone(), bytes)?),
                // No function that was loaded uses it.
                Err(Error::Input(_)) => (),
                Err(other) => return Err(other),
            }
        }
        Ok(())
    }
}

impl Session for Witness<'_> {
    fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<()> {
        self.inner.submit(function, inputs)?;
        self.queued.push_back(None);
        if !self.seen.iter().any(|seen| seen == function) {
            self.seen.push(function.into());
            self.settle()?;
            self.results.extend(self.queued.back().into_iter().flatten().flatten().cloned());
            self.note_state()?;
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<Vec<Tensor>>> {
        self.queued.pop_front().flatten().map_or_else(|| self.inner.receive(), |outputs| Ok(Some(outputs)))
    }

    fn queue_depth(&self) -> usize {
        self.inner.queue_depth()
    }

    fn reset(&mut self) -> Result<()> {
        self.inner.reset()
    }

    fn receipt(&self) -> Receipt {
        self.inner.receipt()
    }

    fn resize(&mut self, sizes: &flowg_ir::Bindings) -> Result<()> {
        self.inner.resize(sizes)
    }

    fn read_state(&mut self, slot: &str) -> Result<Vec<u8>> {
        self.inner.read_state(slot)
    }

    fn write_state(&mut self, slot: &str, bytes: &[u8]) -> Result<()> {
        self.inner.write_state(slot, bytes)
    }

    fn start_profile(&mut self) -> Result<()> {
        self.inner.start_profile()
    }

    fn end_profile(&mut self) -> Result<Vec<Timing>> {
        self.inner.end_profile()
    }
}

/// The first element that moved by more than `tolerance`, in words. Integers may not move at all.
pub(crate) fn difference(expected: &Tensor, found: &Tensor, tolerance: f64) -> Option<String> {
    if expected.ty() != found.ty() {
        return Some(format!("it is {}, not {}", found.ty(), expected.ty()));
    }
    let (wanted, got) = (expected.to_f64(), found.to_f64());
    let sizes: Vec<_> = wanted.iter().filter(|value| value.is_finite() && **value != 0.0).map(|it| it * it).collect();
    let typical = (sizes.iter().sum::<f64>() / sizes.len().max(1) as f64).sqrt();
    let [wanted_bits, got_bits] = [expected, found].map(|tensor| tensor.bytes().chunks(tensor.dtype().bytes()));
    let is_near = |a: f64, b: f64| {
        a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= tolerance * (a.abs() + typical) && a.is_finite()
    };
    let differs = |(i, (a, b))| if expected.dtype().is_float() { !is_near(wanted[i], got[i]) } else { a != b };
    let i = wanted_bits.zip(got_bits).enumerate().position(differs)?;
    Some(format!("element {i} is {}, not {}", got[i], wanted[i]))
}

/// Whether two sessions' results agree, element by element.
pub(super) fn agree(expected: &[Tensor], found: &[Tensor]) -> bool {
    expected.len() == found.len()
        && expected.iter().zip(found).all(|(expected, found)| difference(expected, found, ROUNDED).is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_agrees_and_one_wrong_element_does_not() {
        let of = |values: [f32; 4]| [Tensor::from_f32([4], &values).unwrap()];
        let expected = of([1.0, -2.0, 0.0, f32::NAN]);
        assert!(agree(&expected, &of([1.001, -2.001, 0.001, f32::NAN])));
        assert!(!agree(&expected, &of([1.0, -2.0, 0.5, f32::NAN])));
        assert!(!agree(&expected, &of([f32::NAN, -2.0, 0.0, f32::NAN])));
        assert!(!agree(&of([f32::INFINITY, 0.0, 0.0, 0.0]), &of([1.0, 0.0, 0.0, 0.0])));
        assert!(!agree(&[Tensor::from_i32([1], &[1000]).unwrap()], &[Tensor::from_i32([1], &[1001]).unwrap()]));
    }
}
