//! The elements of the arrays that one element of a map works with.

use flowg_ir::{BinaryOp, Combiner, CompareOp, DType, Dim, Op, ReduceOp, Scalar, Type};

use super::trace::{Array, Held, Traced, Tracer};
use super::{Register, Step, Term};

fn moved(at: &[Register], axis: usize, to: Register) -> Vec<Register> {
    [&at[..axis], &[to], &at[axis + 1..]].concat()
}

/// Narrow floats are summed in f32.
fn wide(dtype: DType) -> DType {
    if dtype.is_float() && dtype.bytes() < 4 { DType::F32 } else { dtype }
}

impl Tracer {
    pub(super) fn element(&mut self, array: &Array, at: &[Register]) -> Traced<Register> {
        let dtype = array.ty.dtype();
        self.check_size()?;
        Ok(match &array.held {
            _ if array.ty.elements().as_const() == Some(0) => self.w.literal(0, dtype),
            Held::Operand(operand) => self.w.define(Term::Load(*operand, at.into()), dtype),
            Held::Target(target) => self.w.define(Term::Peek(*target, at.into()), dtype),
            Held::Registers(all) => {
                let position = self.w.flatten(array.ty.shape(), at);
                self.pick(all, position)
            }
            Held::Formula(number, _, formula) => {
                let key = (*number, at.to_vec());
                let known = self.w.recall(&key);
                let register = known.map_or_else(|| self.compute(&formula.0, &formula.1, &array.ty, at), Ok)?;
                self.w.remember(key, register);
                register
            }
        })
    }

    fn pick(&mut self, all: &[Register], position: Register) -> Register {
        if let Some(position) = self.w.number(position) {
            return all[(position as usize).min(all.len() - 1)];
        }
        all.iter().zip(0..).skip(1).fold(all[0], |chosen, (&other, number)| {
            let number = self.w.size(number);
            let is_it = self.w.compare(CompareOp::Eq, position, number);
            self.w.select(is_it, other, chosen)
        })
    }

    fn compute(&mut self, op: &Op, x: &[Array], ty: &Type, at: &[Register]) -> Traced<Register> {
        let (dtype, from) = (ty.dtype(), x.first().map_or(&[][..], |x| x.ty.shape()));
        let place = match op {
            Op::Literal(value, _) => return Ok(self.w.define(Term::Literal(*value), dtype)),
            Op::DimValue(dim, _) => return Ok(self.w.define(Term::Size(dim.clone()), dtype)),
            Op::Iota { axis, .. } => return Ok(self.w.cast(at[*axis], dtype)),
            Op::Concat { axis } => return self.patchwork(x, (*axis, 0.into()), None, at),
            Op::Pad { axis, before, .. } => return self.patchwork(&x[..1], (*axis, before.clone()), x.get(1), at),
            &Op::Reduce { op, axis } => {
                let term = &mut |t: &mut Self, i| t.element(&x[0], &[&at[..axis], &[i], &at[axis..]].concat());
                return self.fold(op, dtype, &from[axis], term);
            }
            Op::MatMul { transpose_b, .. } => {
                let (rows, column) = (&at[..at.len() - 1], at[at.len() - 1]);
                return self.fold(ReduceOp::Sum, dtype, &from[rows.len()], &mut |t, i| {
                    let (batch, last) =
                        (&at[..x[1].ty.rank() - 2], if *transpose_b { [column, i] } else { [i, column] });
                    let pair = [t.element(&x[0], &[rows, &[i]].concat())?, t.element(&x[1], &[batch, &last].concat())?];
                    let [a, b] = pair.map(|factor| t.w.cast(factor, dtype));
                    Ok(t.w.binary(BinaryOp::Mul, a, b))
                });
            }
            Op::Broadcast(_) => {
                let (zero, own) = (self.w.size(0), &at[at.len() - from.len()..]);
                from.iter().zip(own).map(|(len, &i)| if len.as_const() == Some(1) { zero } else { i }).collect()
            }
            Op::Reshape(to) => {
                let kept = from.iter().zip(to).take_while(|(a, b)| a == b).count();
                let flat = self.w.flatten(&to[kept..], &at[kept..]);
                [&at[..kept], &self.w.unflatten(&from[kept..], flat)].concat()
            }
            Op::Transpose(order) => {
                let mut place = at.to_vec();
                order.iter().zip(at).for_each(|(&axis, &i)| place[axis] = i);
                place
            }
            Op::Slice { axis, start, step, .. } => {
                let distance = self.w.with(BinaryOp::Mul, at[*axis], *step);
                let index = self.w.with(BinaryOp::Add, distance, start);
                moved(at, *axis, self.w.clamp(index, &from[*axis]))
            }
            Op::Gather => {
                let ((which, rest), mut place) = (at.split_at(x[1].ty.rank()), Vec::new());
                for (indices, len) in x[1..].iter().zip(from) {
                    let index = self.element(indices, which)?;
                    place.push(self.w.clamp(index, len));
                }
                [&place, rest].concat()
            }
            _ => {
                let elements = x.iter().map(|x| self.element(x, at)).collect::<Traced<Vec<_>>>()?;
                return Ok(self.w.apply(op.clone(), &elements, dtype));
            }
        };
        self.element(&x[0], &place)
    }

    /// An element of `parts` laid end to end along an axis from a start on, or `fill` outside them.
    fn patchwork(
        &mut self,
        parts: &[Array],
        (axis, mut start): (usize, Dim),
        fill: Option<&Array>,
        at: &[Register],
    ) -> Traced<Register> {
        let mut chosen = fill.map(|fill| self.element(fill, &[])).transpose()?;
        for part in parts {
            let (len, within) = (&part.ty.shape()[axis], self.w.with(BinaryOp::Sub, at[axis], &start));
            let [index, is_inside] = self.w.locate(within, len);
            if self.w.number(is_inside) != Some(0) {
                let own = self.element(part, &moved(at, axis, index))?;
                chosen = Some(chosen.map_or(own, |other| self.w.select(is_inside, own, other)));
            }
            start = &start + len;
        }
        Ok(chosen.unwrap_or_else(|| self.w.literal(0, parts[0].ty.dtype())))
    }

    fn fold(
        &mut self,
        op: ReduceOp,
        dtype: DType,
        len: &Dim,
        term: &mut dyn FnMut(&mut Self, Register) -> Traced<Register>,
    ) -> Traced<Register> {
        let identity = op.identity(dtype);
        let identity = if dtype.is_float() { Scalar::Float(identity.as_f64()) } else { identity };
        let first = self.w.define(Term::Literal(identity), wide(dtype));
        let total = self.w.variable(first);
        self.count(len, &mut |t, index| {
            let (new, old) = (term(t, index)?, t.w.get(total));
            let new = t.w.cast(new, wide(dtype));
            let next = t.w.binary(op.step(), old, new);
            t.w.push(Step::Set(total, next));
            Ok(())
        })?;
        let total = self.w.get(total);
        Ok(self.w.cast(total, dtype))
    }

    pub(super) fn scatter(&mut self, how: Combiner, x: &[Array]) -> Traced<Array> {
        let mut elements = self.registers(&x[0])?;
        for from in self.places(&x[1].ty)? {
            let ((at, is_inside), value) = (self.destination(x, &from)?, self.element(&x[1], &from)?);
            let position = self.w.flatten(x[0].ty.shape(), &at);
            for (element, number) in elements.iter_mut().zip(0..) {
                let number = self.w.size(number);
                let is_it = self.w.compare(CompareOp::Eq, position, number);
                let is_it = self.w.binary(BinaryOp::And, is_inside, is_it);
                let new = how.step().map_or(value, |op| self.w.binary(op, *element, value));
                *element = self.w.select(is_it, new, *element);
            }
        }
        Ok(Array::of(x[0].ty.clone(), elements))
    }

    /// The length of an axis of an array that lies in registers, and the distance between its neighbours.
    fn line(ty: &Type, axis: usize) -> [usize; 2] {
        [ty.shape()[axis].clone(), ty.shape()[axis + 1..].iter().product()]
            .map(|dim| dim.as_const().unwrap_or(0) as usize)
    }

    pub(super) fn scan(&mut self, op: ReduceOp, axis: usize, x: &Array) -> Traced<Array> {
        let (mut totals, [len, stride], dtype) = (self.registers(x)?, Self::line(&x.ty, axis), x.ty.dtype());
        for at in 0..totals.len() {
            totals[at] = self.w.cast(totals[at], wide(dtype));
            if at / stride % len > 0 {
                totals[at] = self.w.binary(op.step(), totals[at - stride], totals[at]);
            }
        }
        Ok(Array::of(x.ty.clone(), totals.into_iter().map(|total| self.w.cast(total, dtype)).collect()))
    }

    /// Exchanges of neighbours, which keep equal elements in order.
    pub(super) fn sort(&mut self, axis: usize, descending: bool, x: &Array) -> Traced<Vec<Array>> {
        let (mut keys, [len, stride]) = (self.registers(x)?, Self::line(&x.ty, axis));
        let mut order: Vec<_> = (0..keys.len()).map(|at| self.w.size(at / stride % len)).collect();
        for round in 0..len {
            for at in (0..keys.len()).filter(|at| at / stride % len % 2 == round % 2 && at / stride % len + 1 < len) {
                let [low, high] =
                    if descending { [keys[at + stride], keys[at]] } else { [keys[at], keys[at + stride]] };
                let mut stays = self.w.compare(CompareOp::Le, low, high);
                if x.ty.dtype().is_float() {
                    let is_nan = self.w.compare(CompareOp::Ne, high, high);
                    stays = self.w.binary(BinaryOp::Or, stays, is_nan);
                }
                for list in [&mut keys, &mut order] {
                    let (a, b) = (list[at], list[at + stride]);
                    (list[at], list[at + stride]) = (self.w.select(stays, a, b), self.w.select(stays, b, a));
                }
            }
            self.check_size()?;
        }
        Ok(vec![Array::of(x.ty.clone(), keys), Array::of(x.ty.with_dtype(DType::I32), order)])
    }
}
