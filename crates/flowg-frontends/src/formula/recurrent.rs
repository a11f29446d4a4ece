//! Recurrent layers. One matmul projects the inputs of all steps, and all directions take their steps together.

use flowg_ir::trace::{Expr, Result, Tracer};
use flowg_ir::{Combiner, DType, Dim, Type, dims};

use super::activation::Activation;
use super::plus;

/// Up to this many steps are written out. More are a loop.
const FEW_STEPS: i64 = 32;
/// The steps in an iteration of that loop, which share the dispatches that count it and carry its values.
const STEPS_AT_ONCE: i64 = 16;

/// The kind of a cell. An order says where each of the gates lies among the weights' rows.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Simple,
    /// The gates are update, reset and new. The reset gate applies before or after the hidden state's matmul.
    Gru {
        order: [i64; 3],
        resets_after: bool,
    },
    /// The gates are input, forget, output and new. If they are coupled, it forgets as much as it takes in.
    Lstm {
        order: [i64; 4],
        is_coupled: bool,
        /// Whether the activations are sigmoid and tanh, with no clip and no peepholes.
        is_plain: bool,
    },
}

impl Kind {
    pub(crate) fn gates(self) -> i64 {
        match self {
            Self::Simple => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    pub(crate) fn states(self) -> usize {
        1 + usize::from(matches!(self, Self::Lstm { .. }))
    }

    /// Whether each of the weights' rows belongs to the new value. A table is faster to read than a view of one.
    fn rows_of_new<'g>(self, tracer: &'g Tracer, hidden: &Dim) -> Expr<'g> {
        let (Self::Gru { order: [.., new], .. } | Self::Lstm { order: [.., new], .. }) = self else {
            return tracer.literal(1, DType::Bool);
        };
        let each = hidden.as_const().filter(|hidden| (1..=1 << 16).contains(hidden)).unwrap_or(1);
        let flags = tracer.ints((0..self.gates() * each).map(|row| i64::from(row / each == new)), DType::Bool);
        flags.repeat(0, hidden.floor_div(&each.into()))
    }

    /// Whether all gates come out of one matmul, so that it takes a dispatch after that to bring them together.
    fn joins_gates(self) -> bool {
        matches!(self, Self::Lstm { .. } | Self::Gru { resets_after: true, .. })
    }
}

/// One direction of a layer.
pub(crate) struct Cell<'g> {
    pub is_reversed: bool,
    /// `[gates * H, inputs]` for the input, and `[gates * H, H]` for the hidden state.
    pub weights: [Expr<'g>; 2],
    pub biases: [Option<Expr<'g>>; 2],
    /// What an LSTM's memory adds to each of its first three gates, in their order.
    pub peepholes: Option<Expr<'g>>,
    /// The bound of what each gate's activation takes.
    pub clip: Option<f64>,
    /// For the gates, for the new value, and for an LSTM's memory.
    pub activations: Vec<Activation>,
    /// The hidden state and an LSTM's memory, `[B, H]` each.
    pub first: Vec<Expr<'g>>,
}

impl<'g> Cell<'g> {
    fn gate(&self, x: Expr<'g>, axis: usize, place: i64) -> Expr<'g> {
        let hidden = self.weights[1].dim(1);
        x.slice(axis, &hidden * place, hidden)
    }

    fn activate(&self, index: usize, x: Expr<'g>) -> Expr<'g> {
        self.activations[index](self.clip.map_or(x, |limit| x.clamp(-limit, limit)))
    }

    /// The hidden state's matmul with its bias.
    fn recurring(&self, h: Expr<'g>) -> Expr<'g> {
        plus(h.times_transposed(self.weights[1]), self.biases[1])
    }

    /// The next states, from the projected input. What needs no other gate is left to the matmul's epilogue.
    fn next(&self, kind: Kind, is_new: Expr<'g>, fed: Expr<'g>, states: &[Expr<'g>]) -> Vec<Expr<'g>> {
        let h = states[0];
        let blend = |update: Expr<'g>, new| vec![(1.0 - update) * self.activate(1, new) + update * h];
        match kind {
            Kind::Simple => vec![self.activate(0, fed + self.recurring(h))],
            Kind::Gru { order, resets_after: true } => {
                let gates = is_new.select(self.recurring(h), self.activate(0, fed + self.recurring(h)));
                let [update, reset, past] = order.map(|place| self.gate(gates, 1, place));
                blend(update, self.gate(fed, 1, order[2]) + reset * past)
            }
            Kind::Gru { order: [update, reset, new], resets_after: false } => {
                let sum = |h: Expr<'g>, place| {
                    let product = h.times_transposed(self.gate(self.weights[1], 0, place));
                    self.gate(fed, 1, place) + plus(product, self.biases[1].map(|bias| self.gate(bias, 0, place)))
                };
                blend(self.activate(0, sum(h, update)), sum(self.activate(0, sum(h, reset)) * h, new))
            }
            Kind::Lstm { order, is_coupled, is_plain } => {
                let sums = fed + self.recurring(h);
                let gates = if is_plain {
                    // As sigmoid(x) is (tanh(x / 2) + 1) / 2, one function serves all gates.
                    let factor = is_new.select(sums.like(1), 0.5);
                    (sums * factor).tanh() * factor + (1.0 - factor)
                } else {
                    is_new
                        .select(self.activate(1, sums), self.peepholes.map_or_else(|| self.activate(0, sums), |_| sums))
                };
                let gate = |place, memory: Expr<'g>| match self.peepholes {
                    Some(all) => self.activate(0, self.gate(gates, 1, place) + self.gate(all, 0, place) * memory),
                    None => self.gate(gates, 1, place),
                };
                let (old, input, new) = (states[1], gate(order[0], states[1]), self.gate(gates, 1, order[3]));
                let forget = if is_coupled { 1.0 - input } else { gate(order[1], old) };
                // A value with two users takes a dispatch of its own. In another order, CSE leaves each user its copy.
                let [memory, copy] = [forget * old + input * new, old * forget + new * input];
                vec![gate(order[2], copy) * self.activations[2](copy), memory]
            }
        }
    }
}

/// The directions of a layer over `x`, which is `[T, B, inputs]`.
pub(crate) struct Layer<'g> {
    pub kind: Kind,
    pub cells: Vec<Cell<'g>>,
    pub x: Expr<'g>,
    /// The i32 length of each sequence. Past it, the states stay and the output is zero.
    pub lengths: Option<Expr<'g>>,
}

/// What one direction gives.
pub(crate) struct Outcome<'g> {
    /// The hidden state at each time, `[T, B, H]`.
    pub history: Expr<'g>,
    pub last: Vec<Expr<'g>>,
}

/// What all steps read.
struct Fed<'g> {
    /// Each cell's projection of the input, `[T, B, gates * H]`.
    projections: Vec<Expr<'g>>,
    /// See [`Kind::rows_of_new`].
    is_new: Expr<'g>,
}

impl<'g> Layer<'g> {
    pub(crate) fn lower(&self) -> Result<Vec<Outcome<'g>>> {
        let project = |cell: &Cell<'g>| plus(self.x.times_transposed(cell.weights[0]), cell.biases[0]);
        let is_new = self.kind.rows_of_new(self.x.tracer, &self.cells[0].weights[1].dim(1));
        let fed = Fed { projections: self.cells.iter().map(project).collect(), is_new };
        let first: Vec<_> = self.cells.iter().flat_map(|cell| cell.first.clone()).collect();
        let (histories, last) = match self.x.dim(0).as_const() {
            Some(steps @ 1..=FEW_STEPS) => {
                let (lists, last) = self.steps(&fed, self.x.tracer.literal(0, DType::I32), steps, first);
                let in_order =
                    |(cell, list): (&Cell<'g>, Expr<'g>)| if cell.is_reversed { list.reverse(0) } else { list };
                (self.cells.iter().zip(lists).map(in_order).collect(), last)
            }
            _ => {
                let blank = self.cells.iter().map(|cell| self.blank_history(cell)).collect();
                let looped = self.x.dim(0).floor_div(&STEPS_AT_ONCE.into()) * STEPS_AT_ONCE;
                let most = self.looped(&fed, [0.into(), looped.clone()], STEPS_AT_ONCE, (blank, first))?;
                let rest = (self.x.dim(0) - &looped).as_const().unwrap_or(1);
                self.looped(&fed, [looped, self.x.dim(0)], rest, most)?
            }
        };
        let inside = self.lengths.map(|lengths| self.x.positions(0).lt(lengths.unsqueeze(1)));
        let outcome = |(history, last): (Expr<'g>, &[Expr<'g>])| Outcome {
            history: inside.map_or(history, |inside| inside.select(history, 0)),
            last: last.into(),
        };
        Ok(histories.into_iter().zip(last.chunks(self.kind.states())).map(outcome).collect())
    }

    fn blank_history(&self, cell: &Cell<'g>) -> Expr<'g> {
        self.x.tracer.zeros(cell.first[0].dtype(), [dims![self.x.dim(0)], cell.first[0].shape()].concat())
    }

    /// The times at which a cell takes `count` steps from step `start` on.
    fn times(&self, cell: &Cell<'g>, start: Expr<'g>, count: i64) -> Expr<'g> {
        let numbers = self.x.tracer.count(count, 0, 1) + start;
        if cell.is_reversed { numbers.like(self.x.dim(0) - 1) - numbers } else { numbers }
    }

    /// The states as parts of one tensor, which takes one dispatch, unless matmuls write them.
    fn joined(&self, states: Vec<Expr<'g>>) -> Vec<Expr<'g>> {
        if !self.kind.joins_gates() {
            return states;
        }
        let (all, batch) = (self.x.tracer.concat(&states, 0), self.x.dim(1));
        (0..states.len() as i64).map(|index| all.slice(0, &batch * index, &batch)).collect()
    }

    /// Writes out `count` steps from step `start` on. Each list has a cell's hidden states in the order of its steps.
    fn steps(&self, fed: &Fed<'g>, start: Expr<'g>, count: i64, states: Vec<Expr<'g>>) -> Progress<'g> {
        let (tracer, each) = (self.x.tracer, self.kind.states());
        let (mut lists, mut states) = (vec![Vec::new(); self.cells.len()], self.joined(states));
        for number in 0..count {
            let mut next = Vec::new();
            for ((cell, projection), old) in self.cells.iter().zip(&fed.projections).zip(states.chunks(each)) {
                let times = self.times(cell, start, count);
                let running = self.lengths.map(|lengths| times.unsqueeze(1).lt(lengths).at(0, number).unsqueeze(1));
                let new = cell.next(self.kind, fed.is_new, projection.gather(&[times]).at(0, number), old);
                next.extend(new.into_iter().zip(old).map(|(new, &old)| running.map_or(new, |is| is.select(new, old))));
            }
            states = self.joined(next);
            lists.iter_mut().zip(states.chunks(each)).for_each(|(list, states)| list.push(states[0]));
        }
        (lists.iter().map(|list| tracer.stack(list, 0)).collect(), states)
    }

    /// Takes the steps from `first` to before `end`, `count` in each iteration, and writes them into the histories.
    fn looped(&self, fed: &Fed<'g>, [first, end]: [Dim; 2], count: i64, before: Progress<'g>) -> Result<Progress<'g>> {
        let (tracer, span) = (self.x.tracer, &end - &first);
        let advance = |start: Expr<'g>, (histories, states): Progress<'g>| {
            let (lists, states) = self.steps(fed, start, count, states);
            let write = |((cell, history), list): ((&Cell<'g>, Expr<'g>), _)| {
                history.scatter(Combiner::Replace, list, &[self.times(cell, start, count)])
            };
            (self.cells.iter().zip(histories).zip(lists).map(write).collect(), states)
        };
        let start = tracer.size(&first, DType::I32);
        match span.as_const() {
            Some(0) => return Ok(before),
            Some(steps) if steps == count => return Ok(advance(start, before)),
            _ => {}
        }
        let flat = |start: Expr<'g>, (histories, states): Progress<'g>| [vec![start], histories, states].concat();
        let going = |start: Expr<'g>, progress| [vec![start.lt(end.clone())], flat(start, progress)].concat();
        let iteration = || {
            let parameters = |all: &[Expr<'g>]| all.iter().map(|x| tracer.parameter(x.ty())).collect();
            let start = tracer.parameter(Type::scalar(DType::I32));
            let progress: Progress<'g> = (parameters(&before.0), parameters(&before.1));
            Ok([flat(start, progress.clone()), going(start + count, advance(start, progress))])
        };
        let iterations = span.floor_div(&count.into());
        let mut histories = tracer.repeat(iteration, |_| (going(start, before.clone()), iterations))?.split_off(1);
        let states = histories.split_off(self.cells.len());
        Ok((histories, states))
    }
}

/// The hidden states so far of each cell, and the states of one cell after the other.
type Progress<'g> = (Vec<Expr<'g>>, Vec<Expr<'g>>);
