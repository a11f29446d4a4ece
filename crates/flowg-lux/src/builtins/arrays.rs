//! Making arrays, moving their elements, and functions of each element.

use flowg_ir::trace::Id;
use flowg_ir::{BinaryOp, Combiner, CompareOp, DType, Dim, Op, UnaryOp};

use super::{Builtin, builtin};
use crate::array_ops::ArrayOps;
use crate::eval::Evaluator;
use crate::fault::{Result, fail};
use crate::host::Status;
use crate::labels::Labels;
use crate::value::Val;

pub(super) const ALL: &[Builtin] = &[
    builtin("fill(value, shape)", |e, x| e.same_labels(&x[0], |e, id| e.stretch(id, &x[1]))),
    builtin("iota(shape, axis = 0)", |e, x| {
        let zero = e.trace.literal(0, DType::I32).and_then(|zero| e.stretch(zero, &x[0]))?;
        Ok(e.trace.iota(&e.trace.shape(zero), e.axis(&x[1], zero)?)?.into())
    }),
    builtin("shape(x)", |e, x| e.raw(&x[0]).and_then(|id| Val::tuple(e.trace.shape(id).into_iter().map(Val::Int)))),
    builtin("dtype(x)", |e, x| match x[0].labels() {
        // The library's formulas take integers with nulls for floats.
        Labels::Integers(own) if !e.in_library() => Ok(Val::DType(own)),
        _ => Ok(Val::DType(e.promote(x)?.0)),
    }),
    builtin("reshape(x, shape)", |e, x| e.same_labels(&x[0], |e, id| reshape(e, id, &x[1]))),
    builtin("transpose(x, axes = none)", |e, x| {
        e.same_labels(&x[0], |e, id| {
            let order = if x[1].is_none() { (0..e.trace.rank(id)).rev().collect() } else { e.axes(&x[1], id)? };
            e.trace.transpose(id, order)
        })
    }),
    builtin("concat(parts, axis = 0)", concat),
    builtin("pad(x, before, after, axis = -1, value = 0)", |e, x| {
        let (id, fill, labels) = e.element_of(&x[0], &x[4])?;
        let op = Op::Pad { axis: e.axis(&x[3], id)?, before: e.size(&x[1])?, after: e.size(&x[2])? };
        Ok(Val::Array(e.trace.one(op, &[id, fill])?, labels))
    }),
    builtin("gather(x, indices, mode = \"raise\")", |e, x| {
        let is_strict = e.is_strict(&x[2], "clip")?;
        e.same_labels(&x[0], |e, id| e.indices(&x[1], id, is_strict).and_then(|at| e.trace.gather(id, &at)))
    }),
    builtin("scatter(x, indices, values, how = \"replace\", mode = \"raise\")", |e, x| {
        let (combiner, is_strict): (Combiner, _) = (e.string(&x[3])?.parse()?, e.is_strict(&x[4], "drop")?);
        let (target, values, labels) = e.operands_of(combiner, &x[0], &x[2])?;
        let indices = e.indices(&x[1], target, is_strict)?;
        Ok(Val::Array(e.scatter(combiner, target, values, &indices)?, labels))
    }),
    builtin("nonzero(mask)", |e, x| {
        let mask = e.array_of(&x[0], DType::Bool).and_then(|mask| e.trace.flat(mask))?;
        Ok(e.nonzero(mask)?[0].into())
    }),
    builtin("fits(count, most)", fits),
    builtin("bounded(count, most)", |e, x| {
        let (count, most) = (e.integers(&x[0])?, e.size(&x[1])?);
        fits(e, x).and_then(|_| e.measure(count, &most)).map(Val::Int)
    }),
    builtin("most(size)", |e, x| Ok(Val::Int(e.trace.most(&e.size(&x[0])?)))),
    builtin("where(condition, then, otherwise)", |e, x| {
        let (condition, (ids, labels)) = (e.array(&x[0])?, e.alike(&x[1..])?);
        if e.trace.dtype(condition) != DType::Bool {
            return Err(e.expected("truth values", &x[0]));
        }
        Ok(Val::Array(e.trace.select(condition, ids[0], ids[1])?, labels))
    }),
    builtin("minimum(a, b)", |e, x| e.binary("min", &x[0], &x[1])),
    builtin("maximum(a, b)", |e, x| e.binary("max", &x[0], &x[1])),
    builtin("bitcast(x, type)", |e, x| {
        Ok(e.array(&x[0]).and_then(|id| e.trace.one(Op::Bitcast(e.dtype(&x[1])?), &[id]))?.into())
    }),
    builtin("abs(x)", |e, x| match &x[0] {
        Val::Int(dim) => Ok(Val::Int(dim.maximum(&(Dim::from(0) - dim)))),
        Val::Float(value) => Ok(Val::Float(value.abs())),
        value => match e.numbers(value)? {
            value if value.labels() != Labels::None => {
                e.unary("-", &value).and_then(|negative| e.binary("max", &value, &negative))
            }
            value => Ok(e.array(&value).and_then(|id| e.trace.one(Op::Unary(UnaryOp::Abs), &[id]))?.into()),
        },
    }),
    builtin("complex(real, imag = none)", |e, x| {
        let [real, imaginary] = match x[0].items() {
            _ if !x[1].is_none() => [x[0].clone(), x[1].clone()],
            Some([real, imaginary]) if !x[0].is_numeric() && !x[0].is_complex() => [real.clone(), imaginary.clone()],
            _ => e.parts(&x[0])?,
        };
        e.complex(&real, &imaginary)
    }),
    builtin("real(x)", |e, x| e.parts(&x[0]).map(|[real, _]| real)),
    builtin("imag(x)", |e, x| e.parts(&x[0]).map(|[_, imaginary]| imaginary)),
    builtin("_is_complex(x)", |_, x| Ok(Val::Bool(x[0].is_complex()))),
    builtin("exp(x)", |e, x| function(e, &x[0], UnaryOp::Exp, Some(f64::exp))),
    builtin("log(x)", |e, x| function(e, &x[0], UnaryOp::Log, Some(f64::ln))),
    builtin("sqrt(x)", |e, x| function(e, &x[0], UnaryOp::Sqrt, Some(f64::sqrt))),
    builtin("rsqrt(x)", |e, x| function(e, &x[0], UnaryOp::Rsqrt, Some(|x| x.sqrt().recip()))),
    builtin("sin(x)", |e, x| function(e, &x[0], UnaryOp::Sin, Some(f64::sin))),
    builtin("cos(x)", |e, x| function(e, &x[0], UnaryOp::Cos, Some(f64::cos))),
    builtin("tanh(x)", |e, x| function(e, &x[0], UnaryOp::Tanh, Some(f64::tanh))),
    builtin("erf(x)", |e, x| function(e, &x[0], UnaryOp::Erf, None)),
    builtin("sigmoid(x)", |e, x| function(e, &x[0], UnaryOp::Sigmoid, None)),
    builtin("floor(x)", |e, x| function(e, &x[0], UnaryOp::Floor, Some(f64::floor))),
    builtin("ceil(x)", |e, x| function(e, &x[0], UnaryOp::Ceil, Some(f64::ceil))),
    builtin("round(x)", |e, x| function(e, &x[0], UnaryOp::Round, Some(f64::round_ties_even))),
];

impl Evaluator {
    /// What `change` makes of an array whose elements keep their meaning.
    pub(super) fn same_labels(&mut self, value: &Val, change: impl FnOnce(&mut Self, Id) -> Result<Id>) -> Result<Val> {
        let (id, labels) = match value {
            Val::Text(_) => self.alike(std::slice::from_ref(value)).map(|(ids, labels)| (ids[0], labels))?,
            _ => self.labelled_array(value)?,
        };
        Ok(Val::Array(change(self, id)?, labels))
    }

    fn stretch(&mut self, id: Id, shape: &Val) -> Result<Id> {
        let shape = self.shape(shape)?;
        self.trace.broadcast(id, &shape)
    }

    pub(super) fn axes(&self, value: &Val, x: Id) -> Result<Vec<usize>> {
        value.items().unwrap_or(std::slice::from_ref(value)).iter().map(|axis| self.axis(axis, x)).collect()
    }

    /// Whether a `mode` asks that an index outside its axis fail the run, and not for the `other` treatment.
    pub(super) fn is_strict(&self, mode: &Val, other: &str) -> Result<bool> {
        match &*self.string(mode)? {
            "raise" => Ok(true),
            mode if mode == other => Ok(false),
            mode => fail!("the mode is \"raise\" or {other:?}, not {mode:?}"),
        }
    }

    /// One array of indices into `x`, or a tuple with one for each leading axis.
    fn indices(&mut self, value: &Val, x: Id, is_strict: bool) -> Result<Vec<Id>> {
        let all = value.items().filter(|_| !value.is_numeric()).unwrap_or(std::slice::from_ref(value));
        if all.len() > self.trace.rank(x) {
            fail!("these are too many indices for {}", self.trace.ty(x));
        }
        let shape = self.trace.shape(x);
        let one =
            |(index, len)| self.integers(index).and_then(|id| if is_strict { self.inside(id, &len) } else { Ok(id) });
        all.iter().zip(shape).map(one).collect()
    }
}

fn function(e: &mut Evaluator, x: &Val, op: UnaryOp, now: Option<fn(f64) -> f64>) -> Result<Val> {
    if matches!(op, UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round)
        && (!e.promote(std::slice::from_ref(x))?.0.is_float() && x.labels() == Labels::None
            || matches!(x.labels(), Labels::Integers(_)))
    {
        return Ok(x.clone());
    }
    match x.as_f64().zip(now) {
        Some((x, function)) => Ok(Val::Float(function(x))),
        None => Ok(e.floats(x).and_then(|id| e.trace.one(Op::Unary(op), &[id]))?.into()),
    }
}

/// One length may be -1, for what the others leave.
fn reshape(e: &mut Evaluator, x: Id, shape: &Val) -> Result<Id> {
    let (mut shape, total) = (e.sizes(shape)?, e.trace.ty(x).elements());
    let wanted = format!("{shape:?}");
    if let Some(open) = shape.iter().position(|len| len.as_const() == Some(-1)) {
        shape[open] = 1.into();
        let others: Dim = shape.iter().product();
        shape[open] = if others.as_const() == Some(0) { others } else { total.floor_div(&others) };
    }
    if shape.iter().product::<Dim>() != total {
        if wanted.contains('/') || wanted.contains("-1") {
            e.known(&total)?;
        }
        fail!("{} has {total} elements, which do not make {wanted}", e.trace.ty(x));
    }
    e.trace.reshape(x, &shape)
}

fn concat(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    let Some(parts) = x[0].items().filter(|parts| !parts.is_empty()) else {
        return Err(e.expected("a list of arrays", &x[0]));
    };
    let (ids, labels) = e.alike(parts)?;
    let op = Op::Concat { axis: e.axis(&x[1], ids[0])? };
    Ok(Val::Array(if let [only] = ids[..] { only } else { e.trace.one(op, &ids)? }, labels))
}

/// A count that passes its bound fails the run, and the stage at hand learns how close it came.
fn fits(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    let (count, most) = (e.integers(&x[0])?, e.size(&x[1])?);
    let trace = &mut e.trace;
    let wide = trace.cast(count, DType::I64)?;
    let fits = trace.compare(CompareOp::Le, wide, &most)?;
    let (share, full) = (trace.cast(count, DType::F32)?, trace.one(Op::Unary(UnaryOp::Not), &[fits])?);
    let share = trace.with(BinaryOp::Div, share, most.maximum(&1.into()))?;
    e.stages.fill.set(trace.binary(BinaryOp::Max, e.stages.fill.id(), share)?);
    e.raise(Status::Full, full)?;
    let pieces = [
        Val::Text("a bounded array is full: it needs room for ".into()),
        count.into(),
        Val::Text(", and has ".into()),
        x[1].clone(),
    ];
    e.require(fits, &Val::Message(pieces.map(|piece| (piece, None)).into()))?;
    Ok(Val::None)
}
