//! A map's own code, with one thread for each element.

use std::cell::RefCell;
use std::collections::BTreeMap;

use flowg_ir::{AtomicOp, Combiner, DType, Dim, Node, Op};

use super::{Fused, Launch, independent_threads, scalar};
use crate::element::{Code, Register, Step, Term};
use crate::kernel::{Index, Scope, Shared, Ty, Val, Var, View};

#[derive(Clone, Copy)]
enum Held<'k> {
    Value(Val<'k>),
    Variable(Var<'k>),
}

struct Element<'a, 'k> {
    f: &'a Fused<'k>,
    node: &'k Node,
    code: &'k Code,
    targets: usize,
    indices: Vec<Index<'k>>,
    thread: Index<'k>,
    /// The results that pass through workgroup memory, with their lengths.
    rows: &'a BTreeMap<usize, (u32, Shared<'k>)>,
    /// The registers that are the element's own indices, whose bounds are known.
    axes: RefCell<BTreeMap<Register, usize>>,
    registers: RefCell<Vec<Option<Held<'k>>>>,
}

/// An element as it passes through workgroup memory, if it can.
fn words_of(dtype: DType) -> Option<Ty> {
    if dtype == DType::F64 { Some(Ty::U64) } else { (dtype.bytes() == 4).then_some(Ty::U32) }
}

pub(super) fn write(f: &Fused<'_>) -> Launch {
    let (k, (_, node)) = (f.k, f.anchor());
    let (Op::Map { shape, targets, .. }, Some(code)) = (node.op(), &f.group.code) else {
        unreachable!("the anchor is a map")
    };
    let threads = independent_threads(f.target);
    let (count, thread) = (shape.iter().product::<Dim>(), k.threads(threads));
    let (launch, group) = Launch::line(k, count.ceil_div(&threads.into()));

    // A thread's own long row lies far from its neighbours', so rows go through workgroup memory.
    let (mut rows, mut room) =
        (BTreeMap::new(), if f.target.workgroup_barriers { f.target.shared_bytes / 4 } else { 0 });
    for (number, &result) in node.results().iter().enumerate().skip(*targets) {
        let (ty, len) = (f.graph.ty(result), f.shape(result)[shape.len()..].iter().product::<Dim>().as_const());
        if let Some(len @ 8..=64) = len.map(|len| len.min(u32::MAX.into()) as u32)
            && let Some(words) = words_of(ty.dtype())
            && let Some(left) = room.checked_sub(threads * (len | 1) * words.lanes())
        {
            rows.insert(number, (len, k.shared(words, threads * (len | 1))));
            room = left;
        }
    }
    let position = group * threads + thread;
    k.when(position.lt(f.dim(&count)), || {
        let (registers, indices) = (RefCell::new(vec![None; code.types.len()]), f.unflatten(shape, position));
        Element { f, node, code, targets: *targets, indices, thread, rows: &rows, axes: RefCell::default(), registers }
            .run(&code.steps);
    });
    if !rows.is_empty() {
        k.barrier(Scope::Workgroup);
    }
    for (&number, &(len, staged)) in &rows {
        let (result, ty) = (f.result(node.results()[number]), f.graph.ty(node.results()[number]));
        for place in (0..len).map(|round| thread + round * threads) {
            let ((row, column), at) = (place.div_rem(len), group * threads * len + place);
            let element = || match staged.get(row * (len | 1) + column) {
                words if ty.dtype() == DType::F64 => words.bits(Ty::F64),
                word => word.decode(ty.dtype(), k.index(0)),
            };
            k.when(at.lt(f.dim(&ty.elements())), || result.set(&[(at, element())]));
        }
    }
    launch
}

impl<'k> Element<'_, 'k> {
    fn value(&self, register: Register) -> Val<'k> {
        let held = self.registers.borrow()[register.0].expect("uses follow definitions");
        match held {
            Held::Value(value) => value,
            Held::Variable(variable) => variable.get(),
        }
    }

    fn place(&self, at: &[Register]) -> Vec<Index<'k>> {
        let one = |&index: &Register| match self.value(index) {
            value if let Some(number) = value.as_constant() => self.f.k.index(number),
            _ if let Some(&axis) = self.axes.borrow().get(&index) => self.indices[axis],
            value => value.bits(Ty::U32).index(),
        };
        at.iter().map(one).collect()
    }

    /// A result, and the position of one of its elements.
    fn element(&self, result: usize, at: &[Register]) -> (View<'k>, Index<'k>) {
        let (f, result) = (self.f, self.node.results()[result]);
        (f.result(result), f.flatten(f.shape(result), &self.place(at)))
    }

    fn term(&self, term: &Term, dtype: DType) -> Val<'k> {
        let (f, k) = (self.f, self.f.k);
        match term {
            Term::Index(axis) => self.indices[*axis].val().bits(Ty::I32),
            Term::Literal(number) => scalar::literal(k, *number, dtype),
            Term::Size(dim) => f.dim_value(dim, dtype),
            Term::Apply(op, operands) => {
                let values: Vec<_> = operands.iter().map(|&operand| self.value(operand)).collect();
                scalar::apply(op, &values, self.code.types[operands[0].0], dtype)
            }
            Term::Load(operand, at) => {
                let (operand, at) = (self.node.operands()[*operand], self.place(at));
                let count = f.graph.ty(operand).elements();
                if f.is_read(operand) || count.lower_bound() > Some(0) {
                    return f.at(operand, &at);
                }
                // A view of nothing could lead anywhere.
                let element = k.var(scalar::zero(k, dtype));
                k.when(k.index(0).lt(f.dim(&count.minimum(&1.into()))), || element.set(f.at(operand, &at)));
                element.get()
            }
            Term::Peek(target, at) => {
                let (view, position) = self.element(*target, at);
                view.get(position)
            }
            Term::Variable(other) | Term::Get(other) => self.value(*other),
        }
    }

    fn atomic(&self, op: AtomicOp, result: usize, at: &[Register], values: &[Register]) -> Val<'k> {
        let ((view, position), new) = (self.element(result, at), self.value(values[0]));
        match op {
            AtomicOp::Add if !new.is_float() => view.add(position, new).bits(new.ty()),
            AtomicOp::CompareSwap => view.replace_if(position, self.value(values[1]), new),
            AtomicOp::Add => view.update(position, |old| scalar::combine(Combiner::Add, old, new)),
            AtomicOp::Min => view.update(position, |old| scalar::combine(Combiner::Min, old, new)),
            AtomicOp::Max => view.update(position, |old| scalar::combine(Combiner::Max, old, new)),
            _ => view.update(position, |_| new),
        }
    }

    fn run(&self, steps: &[Step]) {
        let (k, define) = (self.f.k, |register: Register, held| self.registers.borrow_mut()[register.0] = Some(held));
        // Nothing reads an element's own results, so they are stored last, and neighbours together.
        let mut given = BTreeMap::<usize, Vec<_>>::new();
        for step in steps {
            match step {
                Step::Let(register, term) => {
                    let value = self.term(term, self.code.types[register.0]);
                    self.axes.borrow_mut().extend(if let Term::Index(axis) = *term {
                        Some((*register, axis))
                    } else {
                        None
                    });
                    let is_variable = matches!(term, Term::Variable(_));
                    define(*register, if is_variable { Held::Variable(k.var(value)) } else { Held::Value(value) });
                }
                Step::Set(variable, value) => {
                    let Some(Held::Variable(variable)) = self.registers.borrow()[variable.0] else {
                        unreachable!("only variables are set")
                    };
                    variable.set(self.value(*value));
                }
                Step::If(condition, inner) => k.when(self.value(*condition), || self.run(inner)),
                Step::While(again, inner) => k.repeat_while(|| self.value(*again), || self.run(inner)),
                Step::Update { result, at, value, .. } if let Some(&(len, staged)) = self.rows.get(result) => {
                    let (outer, shape) = (self.indices.len(), self.f.shape(self.node.results()[*result]));
                    let column = self.f.flatten(&shape[outer..], &self.place(&at[outer..]));
                    let words = words_of(self.code.types[value.0]).expect("it has a row");
                    staged.set(self.thread * (len | 1) + column, self.value(*value).bits(words));
                }
                Step::Update { result, at, value, .. } if *result >= self.targets => {
                    given.entry(*result).or_default().push((self.element(*result, at).1, self.value(*value)));
                }
                Step::Update { result, at, value, how } => {
                    let (view, position) = self.element(*result, at);
                    scalar::merge(view, *how, position, self.value(*value));
                }
                Step::Atomic { former, op, result, at, values } => {
                    define(*former, Held::Value(self.atomic(*op, *result, at, values)));
                }
            }
        }
        given.iter().for_each(|(&result, elements)| self.f.result(self.node.results()[result]).set(elements));
    }
}
