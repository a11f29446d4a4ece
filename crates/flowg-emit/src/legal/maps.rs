//! A map as operations on whole arrays: each register holds a number for every element, and branches become masks.

use std::collections::{BTreeMap, BTreeSet};

use flowg_compile::element::{Code, Register, Step, Term, scalarize};
use flowg_ir::{AtomicOp, BinaryOp, Body, Builder, Combiner, DType, Dim, Module, Op, ReduceOp, Result, Type, Value};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Register(Register),
    Operand(usize),
    Result(usize),
    /// Which elements run the steps at hand, unless all do.
    Active,
}

type Values = BTreeMap<Key, Value>;

struct Spread<'a> {
    code: &'a Code,
    shape: &'a [Dim],
    count: Dim,
}

fn combiner(op: AtomicOp) -> Option<Combiner> {
    match op {
        AtomicOp::Add => Some(Combiner::Add),
        AtomicOp::Min => Some(Combiner::Min),
        AtomicOp::Max => Some(Combiner::Max),
        AtomicOp::Swap => Some(Combiner::Replace),
        _ => None,
    }
}

/// The code of a map, or why whole arrays cannot stand for it.
pub(super) fn code(module: &Module, map: &Op, operands: &[&Type]) -> Result<Code, String> {
    let (code, mut formers, mut takes_turns) = (scalarize(module, map, operands)?, BTreeSet::new(), false);
    Step::walk(&code.steps, &mut |step| {
        takes_turns |= step.uses().iter().any(|used| formers.contains(used));
        if let Step::Atomic { former, op, .. } = *step {
            takes_turns |= combiner(op).is_none();
            formers.insert(former);
        }
    });
    if takes_turns { Err("it needs what an atomic update found, which only kernels can tell".into()) } else { Ok(code) }
}

/// The results of a map, unless it has no [`code`].
pub(super) fn spread(b: &mut Builder<'_>, map: &Op, operands: &[Value]) -> Result<Option<Vec<Value>>> {
    let types: Vec<_> = operands.iter().map(|&operand| b.ty(operand)).collect();
    let (Op::Map { shape, targets, .. }, Ok(code)) = (map, code(b.module(), map, &types)) else { return Ok(None) };
    let results = map.result_types(b.module(), &types)?;
    let key = |at: usize| if at < *targets { Key::Result(at) } else { Key::Operand(at) };
    let mut values: Values = operands.iter().enumerate().map(|(at, &operand)| (key(at), operand)).collect();
    for (at, ty) in results.iter().enumerate().skip(*targets) {
        let zero = b.literal(0, ty.dtype())?;
        values.insert(Key::Result(at), b.broadcast(zero, ty.shape())?);
    }
    Spread { code: &code, shape, count: shape.iter().product() }.steps(b, &mut values, &code.steps)?;
    // An operand that no step has changed may be a version of state, which goes stale.
    let fresh = |(at, ty): (usize, &Type)| Ok(b.push(Op::Reshape(ty.shape().into()), &[values[&Key::Result(at)]])?[0]);
    results.iter().enumerate().map(fresh).collect::<Result<_>>().map(Some)
}

impl Spread<'_> {
    fn each(&self, b: &mut Builder<'_>, values: &Values, registers: &[Register]) -> Result<Vec<Value>> {
        registers.iter().map(|&register| b.broadcast(values[&Key::Register(register)], [&self.count])).collect()
    }

    fn term(&self, b: &mut Builder<'_>, values: &Values, term: &Term, dtype: DType) -> Result<Value> {
        let (array, at) = match term {
            Term::Index(axis) => {
                return b.iota(Type::new(dtype, self.shape), *axis).and_then(|all| b.reshape(all, [&self.count]));
            }
            Term::Literal(value) => return b.literal(*value, dtype),
            Term::Size(dim) => return b.dim_value(dim, dtype),
            Term::Apply(op, operands) => {
                return self.each(b, values, operands).and_then(|operands| Ok(b.push(op.clone(), &operands)?[0]));
            }
            Term::Variable(other) | Term::Get(other) => return Ok(self.each(b, values, &[*other])?[0]),
            Term::Load(operand, at) => (values[&Key::Operand(*operand)], self.each(b, values, at)?),
            Term::Peek(target, at) => (values[&Key::Result(*target)], self.each(b, values, at)?),
        };
        if at.is_empty() { Ok(array) } else { b.gather(array, &at) }
    }

    fn update(
        &self,
        b: &mut Builder<'_>,
        values: &mut Values,
        how: Combiner,
        result: usize,
        x: &[Register],
    ) -> Result<()> {
        let (mut x, target) = (self.each(b, values, x)?, values[&Key::Result(result)]);
        let shape = b.ty(target).shape().to_vec();
        // A further axis of one gives an idle element a place outside the target.
        let (target, [inside, outside]) =
            (b.reshape(target, [&[Dim::from(1)], &shape[..]].concat())?, [0, 1].map(|at| b.literal(at, DType::I32)));
        let first = match values.get(&Key::Active) {
            Some(&is_active) => b.select(is_active, inside?, outside?)?,
            None => b.broadcast(inside?, [&self.count])?,
        };
        let value = std::mem::replace(&mut x[0], first);
        let updated = b.scatter(how, target, value, &x)?;
        values.insert(Key::Result(result), b.reshape(updated, shape)?);
        Ok(())
    }

    /// The elements that are active, and for which a register holds.
    fn active(&self, b: &mut Builder<'_>, values: &Values, condition: Register) -> Result<Value> {
        let holds = self.each(b, values, &[condition])?[0];
        values.get(&Key::Active).map_or(Ok(holds), |&outer| b.binary(BinaryOp::And, outer, holds))
    }

    fn steps(&self, b: &mut Builder<'_>, values: &mut Values, steps: &[Step]) -> Result<()> {
        for step in steps {
            match step {
                Step::Let(register, term) => {
                    let value = self.term(b, values, term, self.code.types[register.0])?;
                    values.insert(Key::Register(*register), value);
                }
                Step::Set(variable, value) => {
                    let x = self.each(b, values, &[*value, *variable])?;
                    let new =
                        values.get(&Key::Active).map_or(Ok(x[0]), |&is_active| b.select(is_active, x[0], x[1]))?;
                    values.insert(Key::Register(*variable), new);
                }
                Step::If(condition, inner) => {
                    let outer = values.insert(Key::Active, self.active(b, values, *condition)?);
                    self.steps(b, values, inner)?;
                    values.remove(&Key::Active);
                    values.extend(outer.map(|outer| (Key::Active, outer)));
                }
                Step::While(again, inner) => self.repeat(b, values, *again, inner)?,
                Step::Update { result, at, value, how } => {
                    self.update(b, values, *how, *result, &[&[*value], &at[..]].concat())?
                }
                Step::Atomic { op, result, at, values: given, .. } => {
                    let how = combiner(*op).expect("other updates are refused");
                    self.update(b, values, how, *result, &[&given[..1], at].concat())?
                }
            }
        }
        Ok(())
    }

    /// A loop that goes on while any element wants it to.
    fn repeat(&self, b: &mut Builder<'_>, values: &mut Values, again: Register, iteration: &[Step]) -> Result<()> {
        let (mut changed, mut used) = (BTreeSet::from([Key::Active]), BTreeSet::from([Key::Register(again)]));
        Step::walk(iteration, &mut |step| {
            used.extend(step.uses().into_iter().map(Key::Register));
            match *step {
                Step::Set(variable, _) => changed.insert(Key::Register(variable)),
                Step::Update { result, .. } | Step::Atomic { result, .. } => changed.insert(Key::Result(result)),
                Step::Let(_, Term::Load(operand, _)) => used.insert(Key::Operand(operand)),
                Step::Let(_, Term::Peek(target, _)) => used.insert(Key::Result(target)),
                _ => false,
            };
        });
        let outer = values.insert(Key::Active, self.active(b, values, again)?);
        changed.retain(|key| values.contains_key(key));
        let keys: Vec<_> =
            changed.iter().chain(used.difference(&changed).filter(|key| values.contains_key(key))).collect();
        let types: Vec<_> = keys.iter().map(|key| b.ty(values[key]).clone()).collect();

        let mut inner = Builder::new(b.module_mut(), "iteration");
        let mut own: Values = keys
            .iter()
            .zip(types)
            .zip(0..)
            .map(|((&&key, ty), at)| (key, inner.input(format!("in{at}"), ty)))
            .collect();
        self.steps(&mut inner, &mut own, iteration)?;
        own.insert(Key::Active, self.active(&mut inner, &own, again)?);
        let any = inner.reduce(ReduceOp::Max, own[&Key::Active], 0)?;
        inner.output("again", any);
        changed.iter().zip(0..).for_each(|(key, at)| inner.output(format!("out{at}"), own[key]));
        let body = Body::new(inner.finish()?)?;

        let any = b.reduce(ReduceOp::Max, values[&Key::Active], 0)?;
        let operands: Vec<_> = [any].into_iter().chain(keys.iter().map(|key| values[key])).collect();
        values.extend(changed.iter().copied().zip(b.push(Op::While { body, turns: 0.into() }, &operands)?));
        values.remove(&Key::Active);
        values.extend(outer.map(|outer| (Key::Active, outer)));
        Ok(())
    }
}
