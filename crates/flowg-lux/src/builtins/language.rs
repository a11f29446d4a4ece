//! Functions of the language itself: lists and records, checks, stages and codecs.

use std::cell::RefCell;

use flowg_ir::trace::{self, Evaluation, Id};
use flowg_ir::{Bindings, CompareOp, Constant, DType, Op};

use super::{Builtin, builtin};
use crate::array_ops::ArrayOps;
use crate::eval::{Bits, Coding, Evaluator, known_text};
use crate::fault::{Fault, Result, fail};
use crate::host::Status;
use crate::labels::{Labels, nullable};
use crate::value::{Bracket, Val};

/// The most iterations of a loop whose result is needed at compile time.
const MAX_ITERATIONS: u64 = 1 << 20;

pub(super) const ALL: &[Builtin] = &[
    builtin("print(...)", |e, x| {
        let spaced = x.iter().flat_map(|value| [Val::Text(" ".into()), value.clone()]).skip(1);
        e.print(&Val::Message(spaced.map(|piece| (piece, None)).collect())).map(|()| Val::None)
    }),
    builtin("assert(condition, message = none)", |e, x| {
        let message = if x[1].is_none() { Val::Text("the assertion does not hold".into()) } else { x[1].clone() };
        match x[0] {
            Val::Bool(true) => {}
            // On the device, it fails only if it is reached.
            Val::Bool(false) if e.trace.is_top() || e.in_library() => fail!("{}", e.spell(&message)),
            _ if e.promote(&x[..1])?.0 != DType::Bool => return Err(e.expected("truth values", &x[0])),
            _ => e.array(&x[0]).and_then(|holds| e.require(holds, &message))?,
        }
        Ok(Val::None)
    }),
    builtin("setting(name, default)", |e, x| e.string(&x[0]).and_then(|name| e.setting(&name, x[1].clone()))),
    builtin("kind(x)", |_, x| Ok(Val::Text(kind(&x[0]).into()))),
    builtin("len(x)", len),
    builtin("int(x)", |e, x| match x[0] {
        Val::Float(value) if value.abs() < i64::MAX as f64 => Ok(Val::int(value as i64)),
        Val::Bool(value) => Ok(Val::int(i32::from(value))),
        Val::Int(_) => e.integer(&x[0]).map(Val::int),
        _ => whole_now(e, &x[0]),
    }),
    builtin("const(x)", |e, x| {
        x[0].map_leaves(&mut |leaf| match leaf {
            Val::Array(id, _) if e.trace.node(*id).is_some_and(|node| matches!(node.op, Op::Constant(_))) => {
                Ok(leaf.clone())
            }
            Val::Array(_, Labels::OpenTexts) => fail!("these texts are known only to a run"),
            Val::Array(id, labels) => {
                let (tensor, inputs) = e.now(*id, &Bindings::new())?;
                e.sources.freeze(inputs);
                Ok(Val::Array(e.trace.constant(Constant::new("const", tensor))?, labels.clone()))
            }
            _ => Ok(leaf.clone()),
        })
    }),
    builtin("unroll(x)", |e, x| Val::list(e.members(&x[0])?)),
    builtin("chain(...)", |e, x| Val::list(x.iter().map(|list| e.members(list)).collect::<Result<Vec<_>>>()?.concat())),
    builtin("each(items, function)", |e, x| {
        let members = x[0].as_record().map_or_else(|| e.members(&x[0]), |record| Ok(record.members.clone()))?;
        let results = members.into_iter().map(|member| e.apply(&x[1], [member])).collect::<Result<Vec<_>>>()?;
        match &x[0] {
            Val::Group(group) if group.bracket != Bracket::Complex => group.with(results),
            _ => Val::list(results),
        }
    }),
    builtin("tuple(items)", |e, x| Val::tuple(e.members(&x[0])?)),
    builtin("fields(record)", |e, x| {
        let record = x[0].as_record().ok_or_else(|| e.expected("a record", &x[0]))?;
        if !e.in_library() {
            e.sources.note_listing(&x[0].arrays());
        }
        Val::list(record.names.iter().cloned().map(Val::Text))
    }),
    builtin("record(names, values)", |e, x| {
        let (names, values) = (e.members(&x[0])?, e.members(&x[1])?);
        if names.len() != values.len() {
            fail!("there are {} names for {} values", names.len(), values.len());
        }
        Val::record(names.iter().map(|name| e.string(name)).collect::<Result<Vec<_>>>()?.into_iter().zip(values))
    }),
    builtin("_has_field(record, name)", |e, x| Ok(Val::Bool(x[0].field(&e.string(&x[1])?).is_some()))),
    builtin("_is_labelled(x)", |_, x| Ok(Val::Bool(x[0].labels() != Labels::None))),
    builtin("_has_gaps(x)", |e, x| {
        Ok(Val::Bool(matches!(&x[0], Val::Array(id, labels) if *labels != Labels::None || e.has_gaps(*id))))
    }),
    builtin("_codes(x)", |e, x| Ok(e.raw(&x[0])?.into())),
    builtin("is_null(x)", |e, x| {
        let (id, labels) = e.labelled_array(&x[0])?;
        Ok(match labels {
            Labels::None if e.trace.dtype(id).is_float() => {
                e.trace.elementwise(Op::Compare(CompareOp::Ne), &[id, id])?
            }
            Labels::None => {
                e.trace.literal(false, DType::Bool).and_then(|no| e.trace.broadcast(no, &e.trace.shape(id)))?
            }
            labels => e.trace.compare(CompareOp::Eq, id, labels.empty())?,
        }
        .into())
    }),
    builtin("null(like)", |e, x| {
        let (id, labels) = e.labelled_array(&x[0])?;
        match (labels, e.trace.dtype(id)) {
            (Labels::None, dtype) if dtype.is_float() => Ok(e.trace.literal(f64::NAN, dtype)?.into()),
            (Labels::None, own) => {
                let labels = Labels::Integers(own);
                Ok(Val::Array(e.trace.literal(labels.empty(), nullable(own))?, labels))
            }
            (labels, dtype) => Ok(Val::Array(e.trace.literal(labels.empty(), dtype)?, labels)),
        }
    }),
    builtin("texts(x)", |e, x| match (x[0].labels(), x[0].items()) {
        (Labels::Texts(all), _) => {
            e.sources.lists_texts = true;
            Ok(Val::Array(e.trace.iota(&[all.len().into()], 0)?, x[0].labels()))
        }
        (_, Some([])) => Ok(Val::Array(e.trace.iota(&[0.into()], 0)?, Labels::Texts(Default::default()))),
        (_, Some(items)) if items.iter().all(|item| matches!(item, Val::Text(_)) || item.labels().are_texts()) => {
            let (codes, labels) = e.alike(items)?;
            Ok(Val::Array(e.array_of(&Val::list(codes.into_iter().map(Val::from))?, DType::I32)?, labels))
        }
        _ => Err(e.expected("a column or a list of texts", &x[0])),
    }),
    builtin("dates(x)", |e, x| match &x[0] {
        Val::Text(text) => Ok(Val::Array(e.moment(text, &Labels::Dates)?, Labels::Dates)),
        Val::Array(_, Labels::Dates) => Ok(x[0].clone()),
        Val::Array(id, Labels::Times(clock)) => e.days_of(*id, clock),
        Val::Array(id, labels @ Labels::Integers(_)) => {
            let (present, days) = (e.is_present(*id, labels)?, e.filled_with(*id, labels, 0)?);
            e.declared(&days.into(), DType::I32).and_then(|days| e.emptied(days, present, Labels::Dates))
        }
        Val::Array(_, labels) if labels.are_texts() => Err(e
            .expected("days, dates or times", &x[0])
            .help(e.why_text(labels).unwrap_or("`strings.to_date` reads texts"))),
        days => Ok(Val::Array(e.integers(days).and_then(|days| e.declared(&days.into(), DType::I32))?, Labels::Dates)),
    }),
    builtin("header(message)", |e, x| e.header(&x[0])),
    builtin("stop()", |e, _| {
        let yes = e.trace.literal(true, DType::Bool)?;
        e.raise(Status::Stopped, yes).map(|()| e.stages.stopping.set(yes)).map(|()| Val::None)
    }),
    builtin("anomaly(message)", |e, x| end(e, &x[0], Status::Anomaly)),
    builtin("ask(message)", |e, x| end(e, &x[0], Status::Asking)),
    builtin("wake(stage)", |e, x| e.set_awake(&x[0], true)),
    builtin("sleep(stage)", |e, x| e.set_awake(&x[0], false)),
    builtin("bits(width, at)", |e, x| match e.integer(&x[0])? {
        width @ 1..=32 => Ok(Val::Bits(Bits(width, x[1].clone()).into())),
        width => fail!("a field has 1 to 32 bits, not {width}"),
    }),
    builtin("decode(codec, data)", |e, x| e.decode(coding(e, &x[0])?, &x[1])),
    builtin("pack(codec, fields)", |e, x| e.pack(coding(e, &x[0])?, &x[1])),
    builtin("stored(model, weight)", |e, x| match &x[0] {
        Val::Model(model) => e.stored_bytes(model, &e.string(&x[1])?),
        other => Err(e.expected("an imported model", other)),
    }),
];

impl Evaluator {
    /// An array's elements, computed at compile time, and the inputs that went into them.
    fn now(&mut self, id: Id, sizes: &Bindings) -> Result<(flowg_ir::Tensor, Vec<Id>)> {
        self.known(&self.trace.most(&self.trace.ty(id).elements()))?;
        self.evaluated(id, sizes)
    }

    /// The same for an array of any size.
    pub(crate) fn evaluated(&mut self, id: Id, sizes: &Bindings) -> Result<(flowg_ir::Tensor, Vec<Id>)> {
        let inputs = RefCell::new(Vec::new());
        let given = |input| self.sources.data(input).inspect(|_| inputs.borrow_mut().push(input));
        let how = Evaluation {
            given: &given,
            sizes,
            remembers: false,
            is_costly: &|_| false,
            most_iterations: MAX_ITERATIONS,
        };
        match self.trace.evaluate(id, &how) {
            Err(trace::Fault::Undetermined(_)) => {
                fail!("this depends on an input, on state or on a loop, so it is not known at compile time")
            }
            outcome => Ok((outcome?, inputs.into_inner())),
        }
    }

    /// A message for an error of the compiler's, with arrays shown as their types.
    fn spell(&self, message: &Val) -> String {
        match message {
            Val::Message(pieces) => pieces.iter().map(|(piece, _)| self.spell(piece)).collect(),
            Val::Int(size) => size.to_string(),
            _ => known_text(message, None).unwrap_or_else(|| self.describe(message)),
        }
    }
}

/// A number that a file decides is checked again in each run, since a compiled program reads that anew.
fn whole_now(e: &mut Evaluator, value: &Val) -> Result<Val> {
    let id = e.converted(value, DType::I64)?;
    let sizes = e.sources.open_sizes();
    let (tensor, inputs) = e.now(id, &sizes)?;
    let [whole] = tensor.to_i64()[..] else { return Err(e.expected("one number", value)) };
    if !inputs.is_empty() || sizes.iter().next().is_some() {
        let is_same = e.trace.compare(CompareOp::Eq, id, whole)?;
        let message = format!("this was {whole} when the program was compiled; compile it again for the new data");
        e.require(is_same, &Val::Text(message.into()))?;
    }
    Ok(Val::int(whole))
}

fn coding<'v>(e: &Evaluator, value: &'v Val) -> Result<&'v Coding> {
    match value {
        Val::Codec(coding) => Ok(coding),
        _ => Err(e.expected("a codec", value).help("a codec is called first, as in `decode(q4_k(), data)`")),
    }
}

fn kind(value: &Val) -> &'static str {
    match value {
        Val::None => "none",
        Val::Bool(_) | Val::Int(_) | Val::Float(_) => "number",
        Val::Text(_) | Val::Message(_) => "text",
        Val::Array(_, Labels::None | Labels::Integers(_)) | Val::Range(_) => "array",
        Val::Array(_, Labels::Texts(_) | Labels::OpenTexts) => "texts",
        Val::Array(..) => "dates",
        Val::Group(group) if group.bracket == Bracket::List => "list",
        Val::Group(group) if group.bracket == Bracket::Tuple => "tuple",
        Val::Group(group) if group.bracket == Bracket::Complex => "complex",
        Val::Group(_) => "record",
        Val::Function(_) | Val::Builtin(_) | Val::Derived(_) | Val::Model(_) => "function",
        _ => "other",
    }
}

/// Of a record, that of its first column.
fn len(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    if let Some(items) = x[0].items() {
        return Ok(Val::int(items.len()));
    }
    let id = e.on_device(&x[0])?.arrays().first().copied().map_or_else(|| e.array(&x[0]), Ok)?;
    e.trace
        .shape(id)
        .into_iter()
        .next()
        .map(Val::Int)
        .ok_or_else(|| Fault::new(format!("{} has no length", e.describe(&x[0]))))
}

/// Ends every loop, and the run with them.
fn end(e: &mut Evaluator, message: &Val, status: Status) -> Result<Val> {
    let (yes, no) = (e.trace.literal(true, DType::Bool)?, e.trace.literal(false, DType::Bool)?);
    e.raise(status, yes).and_then(|()| e.check(no, message, status == Status::Asking)).map(|()| Val::None)
}
