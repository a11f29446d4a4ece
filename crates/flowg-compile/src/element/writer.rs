//! Writes steps. Equal terms in scope are computed once, and arithmetic on known indices is done now.

use flowg_ir::{BinaryOp, CompareOp, DType, Dim, Op, Scalar};
use foldhash::HashMap;

use super::{Code, Register, Step, Term};

#[derive(Default)]
struct Scope {
    steps: Vec<Step>,
    terms: HashMap<(Term, DType), Register>,
    /// By an array's number and the coordinates.
    elements: HashMap<(usize, Vec<Register>), Register>,
}

pub(super) struct Writer {
    pub(super) types: Vec<DType>,
    scopes: Vec<Scope>,
    /// The values of i32 and bool registers, where they are known.
    numbers: HashMap<Register, i32>,
    /// What some registers are known to stay below, from 0 on.
    pub(super) below: HashMap<Register, Dim>,
}

impl Writer {
    pub(super) fn new() -> Self {
        Self { types: vec![], scopes: vec![Scope::default()], numbers: HashMap::default(), below: HashMap::default() }
    }

    pub(super) fn finish(mut self) -> Code {
        Code { steps: self.close(), types: self.types }
    }

    fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("the outermost scope stays open")
    }

    pub(super) fn open(&mut self) {
        self.scopes.push(Scope::default());
    }

    pub(super) fn close(&mut self) -> Vec<Step> {
        self.scopes.pop().expect("a scope is open").steps
    }

    pub(super) fn push(&mut self, step: Step) {
        self.scope().steps.push(step);
    }

    pub(super) fn register(&mut self, dtype: DType) -> Register {
        self.types.push(dtype);
        Register(self.types.len() - 1)
    }

    pub(super) fn define(&mut self, term: Term, dtype: DType) -> Register {
        let (is_pure, key) = (!matches!(term, Term::Peek(..) | Term::Variable(_) | Term::Get(_)), (term, dtype));
        if let Some(&known) = self.scopes.iter().find_map(|scope| scope.terms.get(&key)) {
            return known;
        }
        let register = self.register(dtype);
        if let (Term::Literal(value), DType::I32 | DType::Bool) = key {
            self.numbers.insert(register, value.as_i64() as i32);
        }
        self.push(Step::Let(register, key.0.clone()));
        self.scope().terms.extend(is_pure.then_some((key, register)));
        register
    }

    pub(super) fn recall(&self, key: &(usize, Vec<Register>)) -> Option<Register> {
        self.scopes.iter().find_map(|scope| scope.elements.get(key)).copied()
    }

    pub(super) fn remember(&mut self, key: (usize, Vec<Register>), register: Register) {
        self.scope().elements.insert(key, register);
    }

    pub(super) fn number(&self, register: Register) -> Option<i32> {
        self.numbers.get(&register).copied()
    }

    pub(super) fn literal(&mut self, value: i64, dtype: DType) -> Register {
        self.define(Term::Literal(if dtype.is_float() { Scalar::Float(value as f64) } else { value.into() }), dtype)
    }

    pub(super) fn size(&mut self, dim: impl Into<Dim>) -> Register {
        let dim = dim.into();
        match dim.as_const() {
            Some(value) => self.literal((value as i32).into(), DType::I32),
            None => self.define(Term::Size(dim), DType::I32),
        }
    }

    pub(super) fn variable(&mut self, first: Register) -> Register {
        self.define(Term::Variable(first), self.types[first.0])
    }

    pub(super) fn get(&mut self, variable: Register) -> Register {
        self.define(Term::Get(variable), self.types[variable.0])
    }

    pub(super) fn apply(&mut self, op: Op, x: &[Register], dtype: DType) -> Register {
        use BinaryOp::{Add, And, Div, Max, Min, Mul, Rem, Sub};
        let known = |at: usize| x.get(at).and_then(|&register| self.number(register));
        let value = match (&op, known(0), known(1)) {
            (Op::Select, Some(holds), _) => return x[2 - holds as usize],
            (Op::Select, ..) if x[1] == x[2] => return x[1],
            (Op::Cast(_), ..) if self.types[x[0].0] == dtype => return x[0],
            (Op::Binary(Add | Sub), _, Some(0)) | (Op::Binary(Mul | Div), _, Some(1)) => return x[0],
            (Op::Binary(Add), Some(0), _) | (Op::Binary(Mul), Some(1), _) => return x[1],
            (Op::Binary(And), Some(1), _) if dtype == DType::Bool => return x[1],
            (Op::Binary(Mul | And), Some(0), _) | (Op::Binary(Mul | And), _, Some(0)) => 0,
            (Op::Binary(Rem), _, Some(1)) => 0,
            (Op::Binary(Add), Some(a), Some(b)) => a.wrapping_add(b),
            (Op::Binary(Sub), Some(a), Some(b)) => a.wrapping_sub(b),
            (Op::Binary(Mul), Some(a), Some(b)) => a.wrapping_mul(b),
            (Op::Binary(Div), Some(a), Some(b @ 1..)) => a / b,
            (Op::Binary(Rem), Some(a), Some(b @ 1..)) => a % b,
            (Op::Binary(Min), Some(a), Some(b)) => a.min(b),
            (Op::Binary(Max), Some(a), Some(b)) => a.max(b),
            (Op::Compare(CompareOp::Eq), Some(a), Some(b)) => (a == b).into(),
            (Op::Compare(CompareOp::Lt), Some(a), Some(b)) => (a < b).into(),
            (Op::Compare(CompareOp::Ge), Some(a), Some(b)) => (a >= b).into(),
            _ => return self.define(Term::Apply(op, x.into()), dtype),
        };
        self.literal(value.into(), dtype)
    }

    pub(super) fn binary(&mut self, op: BinaryOp, a: Register, b: Register) -> Register {
        self.apply(Op::Binary(op), &[a, b], self.types[a.0])
    }

    /// An i32 and a dimension.
    pub(super) fn with(&mut self, op: BinaryOp, a: Register, b: impl Into<Dim>) -> Register {
        let b = self.size(b);
        self.binary(op, a, b)
    }

    pub(super) fn compare(&mut self, op: CompareOp, a: Register, b: Register) -> Register {
        self.apply(Op::Compare(op), &[a, b], DType::Bool)
    }

    pub(super) fn select(&mut self, condition: Register, then: Register, otherwise: Register) -> Register {
        self.apply(Op::Select, &[condition, then, otherwise], self.types[then.0])
    }

    pub(super) fn cast(&mut self, x: Register, dtype: DType) -> Register {
        self.apply(Op::Cast(dtype), &[x], dtype)
    }

    /// An integer of any type as an i32 that is inside or outside an axis just as it is.
    fn narrowed(&mut self, mut index: Register) -> Register {
        let dtype = self.types[index.0];
        if dtype.bytes() == 8 || dtype == DType::U32 {
            let [least, most] = [-i64::from(dtype.is_signed()), i32::MAX.into()].map(|end| self.literal(end, dtype));
            index = self.binary(BinaryOp::Max, index, least);
            index = self.binary(BinaryOp::Min, index, most);
        }
        self.cast(index, DType::I32)
    }

    /// An integer brought into an axis.
    pub(super) fn clamp(&mut self, index: Register, len: &Dim) -> Register {
        if self.below.get(&index) == Some(len) {
            return index;
        }
        let index = self.narrowed(index);
        let index = self.with(BinaryOp::Min, index, len - 1);
        self.with(BinaryOp::Max, index, 0)
    }

    /// The same, and whether it lay there.
    pub(super) fn locate(&mut self, index: Register, len: &Dim) -> [Register; 2] {
        if self.below.get(&index) == Some(len) {
            return [index, self.literal(1, DType::Bool)];
        }
        let (index, first, end) = (self.narrowed(index), self.size(0), self.size(len));
        let (from_first, to_end) = (self.compare(CompareOp::Ge, index, first), self.compare(CompareOp::Lt, index, end));
        [self.clamp(index, len), self.binary(BinaryOp::And, from_first, to_end)]
    }

    pub(super) fn flatten(&mut self, shape: &[Dim], at: &[Register]) -> Register {
        let zero = self.size(0);
        shape.iter().zip(at).fold(zero, |flat, (len, &index)| {
            let scaled = self.with(BinaryOp::Mul, flat, len);
            self.binary(BinaryOp::Add, scaled, index)
        })
    }

    pub(super) fn unflatten(&mut self, shape: &[Dim], mut flat: Register) -> Vec<Register> {
        let mut at = vec![flat; shape.len()];
        for axis in (1..shape.len()).rev() {
            at[axis] = self.with(BinaryOp::Rem, flat, &shape[axis]);
            flat = self.with(BinaryOp::Div, flat, &shape[axis]);
            at[0] = flat;
        }
        at
    }
}
