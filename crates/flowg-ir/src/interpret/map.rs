//! Maps, one element after another.

use super::element::zeroed;
use super::{Held, Interpreter, Slot, decoded};
use crate::{AtomicOp, Bindings, Body, Combiner, Error, ErrorKind, Op, Tensor};

impl Interpreter {
    /// `results` are the shapes of the targets, then those of the stacked elements.
    pub(super) fn map(
        &mut self,
        (shape, targets, body): (&[usize], usize, &Body),
        mut operands: Vec<Held>,
        results: &[Vec<usize>],
        bindings: &Bindings,
    ) -> Result<Vec<Held>, String> {
        let first = self.slots.len();
        for ((number, shape), (_, output)) in results.iter().enumerate().zip(body.outputs()) {
            let dtype = body.ty(*output).dtype();
            let bytes = match operands.get_mut(number).filter(|_| number < targets) {
                Some(operand) => {
                    let given = decoded(std::mem::replace(operand, Held::Slot(first + number)));
                    self.view(&given).bytes.to_vec()
                }
                None => zeroed(dtype, shape).inspect_err(|_| self.slots.truncate(first))?,
            };
            self.slots.push(Slot { dtype, shape: shape.clone(), bytes });
        }
        let element = |position: usize| {
            let index = |axis: usize| position / shape[axis + 1..].iter().product::<usize>() % shape[axis];
            let indices = (0..shape.len()).map(|axis| Tensor::from_i32([0; 0], &[index(axis) as i32]).map(Held::Dense));
            let arguments = indices.chain(operands.iter().cloned().map(Ok)).collect::<Result<_, _>>()?;
            for (number, value) in self.call(body, arguments, bindings)?.into_iter().enumerate().skip(targets) {
                let value = self.tensor(value)?;
                let (bytes, stack) = (value.bytes(), &mut self.slots[first + number].bytes);
                stack[position * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
            }
            Ok(())
        };
        let outcome: crate::Result<()> = (0..shape.iter().product()).try_for_each(element);
        let slots = self.slots.split_off(first).into_iter();
        let tensors = slots.map(|slot| Tensor::from_bytes(slot.dtype, slot.shape, slot.bytes).map(Held::Dense));
        outcome.and_then(|()| tensors.collect()).map_err(|error| error.to_string())
    }

    /// Runs an atomic update on a copy of its one element, and puts that back.
    pub(super) fn atomic(&mut self, op: AtomicOp, operands: Vec<Held>) -> crate::Result<Vec<Held>> {
        let (target, (values, indices)) = (self.view(&operands[0]), operands[1..].split_at(op.values()));
        if target.shape.contains(&0) {
            return Err(Error::new(ErrorKind::Run, "atomic", "it indexes an empty axis"));
        }
        let place =
            indices.iter().zip(&target.shape).map(|(i, &len)| self.integer(i).clamp(0, len as i128 - 1) as usize);
        let place: Vec<_> = place.collect();
        let position = place.iter().zip(&target.shape).fold(0, |position, (index, len)| position * len + index);
        let one = Held::Dense(Tensor::from_bytes(target.dtype, [1], target.bytes[4 * position..][..4].to_vec())?);
        let index = |index: usize| Tensor::from_i32([0; 0], &[index as i32]).map(Held::Dense);
        let [new, old] = &self.composite(&Op::Atomic(op), [&[one], values, &[index(0)?]].concat())?[..] else {
            unreachable!("it has two results")
        };
        let update = [Ok(operands[0].clone()), Ok(new.clone())].into_iter().chain(place.into_iter().map(index));
        Ok(vec![self.update(&Op::Scatter(Combiner::Replace), &update.collect::<crate::Result<Vec<_>>>()?), old.clone()])
    }
}
