//! Expressions of common f32 and i32 operations alone. They take one pass, and read their operands where those lie.

use std::collections::HashMap;
use std::rc::Rc;

use flowg_ir::{BinaryOp, DType, UnaryOp};

use super::source::advance;
use super::{Affine, Expr, Function, Kind, Reader, Resident, Run, Source, range, register};
use crate::kernels::lanes::{self, Argument, Binary, Instruction, Unary};
use crate::memory::{Place, Scratch, Target};

const MOST_INPUTS: usize = 12;
/// Operands are read where they lie only in pieces of at least this many elements. Shorter ones are copied together.
const SHORTEST_PIECE: usize = 64;

struct Input {
    source: Source,
    lies: Lies,
}

enum Lies {
    /// Its inner axis is contiguous, or repeats one element.
    InMemory(Place, Affine),
    Resident(usize),
    Elsewhere,
}

pub(super) struct Fused {
    code: Vec<Instruction>,
    inputs: Vec<Input>,
    slots: usize,
}

/// The instruction for `a op b` with `a` in the accumulator, and that with `b` there.
pub(super) fn binary(op: BinaryOp, dtype: DType) -> Option<[Binary; 2]> {
    Some(match (dtype, op) {
        (DType::F32, BinaryOp::Add) => [Binary::Add; 2],
        (DType::F32, BinaryOp::Sub) => [Binary::Sub, Binary::SubFrom],
        (DType::F32, BinaryOp::Mul) => [Binary::Mul; 2],
        (DType::F32, BinaryOp::Div) => [Binary::Div, Binary::DivInto],
        (DType::F32, BinaryOp::Min) => [Binary::Min; 2],
        (DType::F32, BinaryOp::Max) => [Binary::Max; 2],
        (DType::I32, BinaryOp::Add) => [Binary::AddInts; 2],
        (DType::I32, BinaryOp::Sub) => [Binary::SubInts, Binary::SubIntsFrom],
        (DType::I32, BinaryOp::Mul) => [Binary::MulInts; 2],
        _ => return None,
    })
}

pub(super) fn unary(function: &Function, [from, to]: [DType; 2]) -> Option<Unary> {
    Some(match (function, register(from), to) {
        (Function::Cast, DType::I32, DType::F32) => Unary::IntsToFloats,
        (Function::Cast, DType::F32, DType::I8 | DType::U8 | DType::I16 | DType::U16) => {
            Unary::FloatsToInts(range(to).0 as f32, range(to).1 as f32)
        }
        (Function::Silu, _, DType::F32) => Unary::Silu,
        (Function::Unary(op), _, DType::F32) => match op {
            UnaryOp::Neg => Unary::Neg,
            UnaryOp::Abs => Unary::Abs,
            UnaryOp::Sqrt => Unary::Sqrt,
            UnaryOp::Rsqrt => Unary::Rsqrt,
            UnaryOp::Round => Unary::Round,
            UnaryOp::Exp => Unary::Exp,
            UnaryOp::Sigmoid => Unary::Sigmoid,
            UnaryOp::Tanh => Unary::Tanh,
            UnaryOp::Erf => Unary::Erf,
            _ => return None,
        },
        _ => return None,
    })
}

#[derive(Default)]
struct Compiler<'a> {
    code: Vec<Instruction>,
    leaves: Vec<&'a Expr>,
    slots: usize,
    uses: HashMap<*const Kind, usize>,
    known: HashMap<*const Kind, Argument>,
}

impl<'a> Compiler<'a> {
    fn count(&mut self, expr: &Expr) {
        let expr = expr.in_register();
        let uses = self.uses.entry(Rc::as_ptr(&expr.kind)).or_default();
        *uses += 1;
        if let (Kind::Apply(_, operands), 1) = (&*expr.kind, *uses) {
            operands.iter().for_each(|operand| self.count(operand));
        }
    }

    /// The expression as an argument, if no code is needed for that.
    fn argument(&mut self, expr: &'a Expr) -> Option<Argument> {
        let expr = expr.in_register();
        match *expr.kind {
            Kind::Constant(bits) => Some(Argument::Constant(bits as u32)),
            Kind::Apply(..) => self.known.get(&Rc::as_ptr(&expr.kind)).copied(),
            _ => Some(*self.known.entry(Rc::as_ptr(&expr.kind)).or_insert_with(|| {
                self.leaves.push(expr);
                Argument::Input(self.leaves.len() - 1)
            })),
        }
    }

    fn save(&mut self) -> Argument {
        self.code.push(Instruction::Save(self.slots));
        self.slots += 1;
        Argument::Slot(self.slots - 1)
    }

    /// Brings the expression into the accumulator.
    fn emit(&mut self, expr: &'a Expr) -> Option<()> {
        let expr = expr.in_register();
        let (Kind::Apply(function, operands), None) = (&*expr.kind, self.argument(expr)) else {
            let argument = self.argument(expr)?;
            self.code.push(Instruction::Binary(Binary::Load, argument));
            return Some(());
        };
        let (first, instruction) = match (function, &operands[..]) {
            (&Function::Binary(op), [a, b]) => match (binary(op, expr.dtype)?, self.argument(a), self.argument(b)) {
                ([op, _], _, Some(b)) => (a, Instruction::Binary(op, b)),
                ([_, reversed], Some(a), _) => (b, Instruction::Binary(reversed, a)),
                ([op, _], ..) => {
                    self.emit(b)?;
                    (a, Instruction::Binary(op, self.argument(b).unwrap_or_else(|| self.save())))
                }
            },
            (_, [x]) => (x, Instruction::Unary(unary(function, [x.dtype, expr.dtype])?)),
            _ => return None,
        };
        self.emit(first)?;
        self.code.push(instruction);
        if self.uses[&Rc::as_ptr(&expr.kind)] > 1 {
            let slot = self.save();
            self.known.insert(Rc::as_ptr(&expr.kind), slot);
        }
        Some(())
    }
}

/// Where results go.
pub(super) enum Output<'a> {
    /// One run after another.
    Register(&'a mut [u8]),
    /// Each to its own position.
    Memory(Target<'a>),
}

impl Fused {
    pub(super) fn new(expr: &Expr) -> Option<Self> {
        let mut compiler = Compiler::default();
        compiler.count(expr);
        compiler.emit(expr).filter(|()| compiler.leaves.len() <= MOST_INPUTS)?;
        let lies_well = |map: &Affine| {
            map.is_uniform() || matches!(map.inner().stride, 0 | 1) && map.inner().len >= SHORTEST_PIECE.min(map.len())
        };
        let input = |leaf: &Expr| Input {
            source: Source::new(leaf),
            lies: match (&*leaf.kind, leaf.in_memory()) {
                (Kind::Resident(number), _) => Lies::Resident(*number),
                (_, Some((place, map))) if leaf.dtype.bytes() == 4 && lies_well(&map) => Lies::InMemory(place, map),
                _ => Lies::Elsewhere,
            },
        };
        Some(Self {
            code: compiler.code,
            inputs: compiler.leaves.into_iter().map(input).collect(),
            slots: compiler.slots,
        })
    }

    /// The inputs that have each element at its own position.
    pub(super) fn dense_inputs(&self) -> impl Iterator<Item = Place> {
        self.inputs.iter().filter_map(|input| match &input.lies {
            Lies::InMemory(place, map)
                if map.offset == 0 && map.inner().stride == 1 && map.inner().len == map.len() =>
            {
                Some(*place)
            }
            _ => None,
        })
    }

    pub(super) fn run(&self, reader: Reader<'_>, runs: &[Run], mut out: Output<'_>, mut scratch: Scratch<'_>) {
        let (slots, mut copies) = (scratch.take(self.slots), [&[][..]; MOST_INPUTS]);
        let count: usize = runs.iter().map(|run| run.len).sum();
        let at_once = matches!(out, Output::Register(_)) && runs.len() > 1 && count <= runs.len() * SHORTEST_PIECE;
        for (Input { source, lies }, copy) in self.inputs.iter().zip(&mut copies) {
            *copy = match lies {
                Lies::InMemory(place, map) if map.is_uniform() => {
                    reader.cx.memory.at(*place).read(4 * map.offset as usize, 4)
                }
                Lies::InMemory(..) | Lies::Resident(_) if !at_once => continue,
                _ => source.borrow(reader, runs).unwrap_or_else(|| {
                    let room = scratch.take(4 * count);
                    source.read(reader, runs, room, scratch.rest());
                    room
                }),
            };
        }
        if let (Output::Register(out), true) = (&mut out, at_once) {
            return lanes::run(reader.cx.level, &self.code, &copies, slots, out);
        }
        let (mut inputs, mut done) = ([&[][..]; MOST_INPUTS], 0);
        for (number, run) in runs.iter().enumerate() {
            let mut within = 0;
            while within < run.len {
                // The piece ends where the first of the inputs' inner axes does. Inputs may be longer than it.
                let (start, mut len) = (run.start + within, run.len - within);
                for ((input, bytes), copy) in self.inputs.iter().zip(&mut inputs).zip(&copies) {
                    *bytes = match &input.lies {
                        _ if copy.len() == 4 => copy,
                        Lies::Elsewhere => &copy[4 * done..],
                        Lies::Resident(resident) => {
                            let Resident { bytes, pitch } = reader.residents[*resident];
                            &bytes[number * pitch + 4 * within..][..4 * len]
                        }
                        Lies::InMemory(place, map) => {
                            let (at, room) = map.locate(start);
                            len = len.min(room);
                            reader.cx.memory.at(*place).read(4 * at, if map.inner().stride == 0 { 4 } else { 4 * len })
                        }
                    };
                }
                let out = match &mut out {
                    Output::Register(rest) => advance(rest, 4 * len),
                    Output::Memory(target) => target.bytes(4 * start, 4 * len),
                };
                lanes::run(reader.cx.level, &self.code, &inputs, slots, out);
                (within, done) = (within + len, done + len);
            }
        }
    }
}
