//! Any elementwise expression, as straight code that makes one pass over a register for each operation.

use std::collections::HashMap;
use std::rc::Rc;

use bytemuck::{cast_slice, cast_slice_mut};
use flowg_ir::DType;

use super::arithmetic::{binary, compare, in_lanes, select, unary};
use super::convert::{convert, load, narrow, register, store};
use super::{CHUNK, Expr, Function, Kind, Reader, Rotation, Run, Source, fused};
use crate::memory::{LINE, Scratch};
use crate::pool::Context;
use crate::simd::vectorized;

/// Bytes from one register to the next. The odd lines keep registers from competing for the same sets of the cache.
const PITCH: usize = 8 * CHUNK + 5 * LINE;
/// Only the first registers may stand for memory and so spare a copy.
const BORROWERS: usize = 8;

#[derive(Clone, Copy)]
enum Operand {
    /// Its number, and the size of its elements.
    Register(usize, usize),
    /// A register that holds one element for all.
    Single(usize, usize),
}

enum Action {
    Read(Source),
    /// Reads the first element alone.
    ReadOne(Source),
    Apply {
        function: Function,
        types: [DType; 2],
        operands: Vec<Operand>,
    },
}

pub(super) struct Program {
    /// Each with the register that it writes. The last writes the result instead.
    steps: Vec<(Action, usize)>,
    registers: usize,
}

#[derive(Default)]
struct Compiler {
    /// Until registers are given out, operands name steps.
    actions: Vec<Action>,
    known: HashMap<*const Kind, usize>,
}

impl Compiler {
    fn push(&mut self, action: Action) -> usize {
        self.actions.push(action);
        self.actions.len() - 1
    }

    fn step(&mut self, expr: &Expr) -> usize {
        let expr = expr.in_register();
        if let Some(&known) = self.known.get(&Rc::as_ptr(&expr.kind)) {
            return known;
        }
        let action = match &*expr.kind {
            Kind::Apply(function, from) => {
                let takes_single = matches!(function, Function::Binary(_) | Function::Compare(_));
                let operand = |(i, x): (usize, &Expr)| match register(x.dtype).bytes() {
                    size if takes_single && i == 1 && x.is_uniform() => {
                        Operand::Single(self.push(Action::ReadOne(Source::new(x))), size)
                    }
                    size => Operand::Register(self.step(x), size),
                };
                let operands = from.iter().enumerate().map(operand).collect();
                Action::Apply { function: *function, types: [from[0].dtype, expr.dtype], operands }
            }
            _ => Action::Read(Source::new(expr)),
        };
        let step = self.push(action);
        self.known.insert(Rc::as_ptr(&expr.kind), step);
        step
    }
}

fn operands(action: &mut Action) -> impl Iterator<Item = &mut usize> {
    let operands = if let Action::Apply { operands, .. } = action { &mut operands[..] } else { &mut [] };
    operands.iter_mut().map(|(Operand::Register(number, _) | Operand::Single(number, _))| number)
}

impl Program {
    pub(super) fn new(expr: &Expr) -> Self {
        let mut compiler = Compiler::default();
        compiler.step(expr);
        let mut last_use = vec![0; compiler.actions.len()];
        for (number, action) in compiler.actions.iter_mut().enumerate() {
            operands(action).for_each(|step| last_use[*step] = number);
        }
        let (mut program, mut free) = (Self { steps: Vec::new(), registers: 0 }, Vec::new());
        for (number, mut action) in compiler.actions.into_iter().enumerate() {
            let register = free.pop().unwrap_or(program.registers);
            program.registers = program.registers.max(register + 1);
            for operand in operands(&mut action) {
                let step = std::mem::replace(operand, program.steps[*operand].1);
                if last_use[step] == number && !free.contains(operand) {
                    free.push(*operand);
                }
            }
            program.steps.push((action, register));
        }
        program
    }

    pub(super) fn run(&self, reader: Reader<'_>, runs: &[Run], result: &mut [u8], mut scratch: Scratch<'_>) {
        let (registers, count) =
            (scratch.take::<u8>(self.registers * PITCH), runs.iter().map(|run| run.len).sum::<usize>());
        let mut borrowed = [None; BORROWERS];
        for (number, &(ref action, target)) in self.steps.iter().enumerate() {
            let (below, rest) = registers.split_at_mut(target * PITCH);
            let (out, above) = rest.split_at_mut(PITCH);
            let mut stands_for = None;
            match action {
                Action::Read(source) => {
                    stands_for = if target < BORROWERS { source.borrow(reader, runs) } else { None };
                    if stands_for.is_none() {
                        source.read(reader, runs, &mut out[..count * source.size], scratch.rest());
                    }
                }
                Action::ReadOne(source) => {
                    source.read(reader, &[Run { start: 0, len: 1 }], &mut out[..source.size], scratch.rest())
                }
                Action::Apply { function, types, operands } => {
                    let mut values: [&[u8]; 3] = [&[]; 3];
                    for (value, operand) in values.iter_mut().zip(operands) {
                        let (register, len) = match *operand {
                            Operand::Register(register, size) => (register, count * size),
                            Operand::Single(register, size) => (register, size),
                        };
                        *value = match borrowed.get(register) {
                            Some(&Some(bytes)) => bytes,
                            _ if register < target => &below[register * PITCH..][..len],
                            _ => &above[(register - target - 1) * PITCH..][..len],
                        };
                    }
                    let is_last = number + 1 == self.steps.len();
                    let out = if is_last { &mut *result } else { &mut out[..count * register(types[1]).bytes()] };
                    apply(reader.cx, function, *types, values, runs, out, scratch.rest());
                }
            }
            if target < BORROWERS {
                borrowed[target] = stands_for;
            }
        }
    }
}

#[inline]
pub(crate) fn apply(
    cx: Context<'_>,
    function: &Function,
    [from, to]: [DType; 2],
    values @ [a, b, _]: [&[u8]; 3],
    runs: &[Run],
    out: &mut [u8],
    mut scratch: Scratch<'_>,
) {
    let wide = if to.is_float() && !matches!(function, Function::Cast) { register(to) } else { to };
    match *function {
        _ if let Some(op) = fused::unary(function, [from, wide]) => in_lanes(cx.level, op, a, out),
        Function::Compare(op) => return compare(cx.level, op, from, a, b, out),
        Function::Select => return select(cx.level, values, out),
        Function::Bitcast => {
            let bits = scratch.take(a.len() / register(from).bytes() * from.bytes());
            store(cx.level, from, a, bits);
            return load(cx.level, to, bits, out);
        }
        Function::Unary(op) => unary(cx.level, op, from, a, out),
        Function::Binary(op) => binary(cx.level, op, from, a, b, out),
        Function::Cast => convert([from, to], a, out),
        Function::Silu => unreachable!("it has an instruction"),
        Function::Rotate(ref rotation) => rotate(cx, rotation, runs, cast_slice(a), cast_slice_mut(out)),
    }
    narrow(cx.level, to, out);
}

fn rotate(cx: Context<'_>, rotation: &Rotation, runs: &[Run], x: &[[f32; 2]], out: &mut [[f32; 2]]) {
    let Rotation { cos, sin, pairs, heads, width } = *rotation;
    let [cos, sin] = [cos, sin].map(|table| cx.memory.at(table).whole().as_chunks::<4>().0);
    let mut done = 0;
    for run in runs {
        let (mut head, mut pair, end) = (run.start / width, run.start % width / 2, done + run.len / 2);
        while done < end {
            let len = (end - done).min(width / 2 - pair);
            let (turned, angle) = (len.min(pairs.saturating_sub(pair)), head / heads * pairs + pair.min(pairs));
            let (x, out) = (&x[done..][..len], &mut out[done..][..len]);
            let angles = cos[angle..][..turned].iter().zip(&sin[angle..][..turned]);
            vectorized!(cx.level, |_s| {
                for ((out, &[a, b]), (&cos, &sin)) in out.iter_mut().zip(x).zip(angles) {
                    let (cos, sin) = (f32::from_le_bytes(cos), f32::from_le_bytes(sin));
                    *out = [a * cos - b * sin, a * sin + b * cos];
                }
            });
            out[turned..].copy_from_slice(&x[turned..]);
            (head, pair, done) = (head + 1, 0, done + len);
        }
    }
}
