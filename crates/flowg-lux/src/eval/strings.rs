//! Functions of text columns, as lookups in tables that the host makes. See [`crate::text`].

use std::collections::BTreeSet;
use std::sync::Arc;

use flowg_ir::trace::Id;
use flowg_ir::{BinaryOp, CompareOp, Constant, DType, Op, Symbol, Tensor, Type};
use foldhash::{HashMap, HashSet};

use super::sources::Port;
use super::{Evaluator, Reading};
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, fail};
use crate::host::{tensor, words};
use crate::labels::Labels;
use crate::text::{
    Answer, Function, MAX_PAIRS, Origin, Step, UNFORESEEN, distinct, keyed_tables, pair, spelled, unpair,
};
use crate::value::Val;

/// Up to so many pairs of texts are all joined, which is quicker than finding those that occur.
const FEW_PAIRS: usize = 1 << 12;

/// An array whose elements were taken from a column that the host has, be that in a file or made from one row by row.
#[derive(Clone)]
struct Rows {
    reading: Reading,
    origin: Origin,
    /// The column, unless it has open texts.
    data: Option<Tensor>,
    /// The operations that took them, each with its further operands.
    moves: Vec<(Op, Vec<Id>)>,
}

#[derive(Default)]
pub(crate) struct Lookups {
    /// Each with the name of its input, and the arrays for its answers and perhaps its keys.
    steps: Vec<(String, Step, Vec<Id>)>,
    rows: HashMap<Id, Rows>,
    /// Whether numbers have become texts, which a compiled program then leaves open.
    pub(crate) spells: bool,
    /// Whether pairs of texts were found by running the program, which a compiled one cannot do for other texts.
    pub(crate) needs_known_texts: bool,
}

impl Lookups {
    /// The steps that a run needs, and their inputs.
    pub(super) fn needed(&self, needed: &BTreeSet<Id>) -> (Vec<(String, Step)>, Vec<Port>) {
        let (mut steps, mut inputs) = (Vec::new(), Vec::new());
        for (input, step, ids) in self.steps.iter().filter(|(.., ids)| ids.iter().any(|id| needed.contains(id))) {
            steps.push((input.clone(), step.clone()));
            inputs.extend([input.clone(), Step::keys_input(input)].into_iter().zip(ids.iter().copied()));
        }
        (steps, inputs)
    }
}

fn code_in(sorted: &[String], text: &str) -> i32 {
    sorted.partition_point(|other| **other < *text) as i32
}

fn dictionary<'a>(texts: impl Iterator<Item = &'a str>) -> Arc<[String]> {
    distinct(texts).into_iter().map(String::from).collect()
}

fn keys_of(data: &Tensor) -> Vec<i64> {
    words(data).map(u64::cast_signed).collect()
}

impl Evaluator {
    fn rows_of(&self, mut id: Id) -> Option<Rows> {
        let mut later = Vec::new();
        let mut rows = loop {
            if let Some(rows) = self.sources.lookups.rows.get(&id) {
                break rows.clone();
            } else if let Some((reading, input, data)) = self.sources.column(id) {
                break Rows { reading, origin: Origin::Column(input), data: Some(data), moves: vec![] };
            }
            let node =
                self.trace.node(id).filter(|x| matches!(x.op, Op::Reshape(_) | Op::Slice { .. } | Op::Gather))?;
            later.push((node.op.clone(), node.operands[1..].to_vec()));
            id = node.operands[0];
        };
        rows.moves.extend(later.into_iter().rev());
        Some(rows)
    }

    /// Where the open texts of an array can come from.
    fn origins(&self, id: Id) -> Result<Vec<Origin>> {
        let (mut pending, mut seen, mut found) = (vec![id], HashSet::default(), BTreeSet::new());
        while let Some(id) = pending.pop() {
            let step = || self.sources.lookups.steps.iter().find(|(.., ids)| ids[0] == id);
            let rows = || self.sources.lookups.rows.get(&id).map(|rows| rows.origin.clone());
            if !seen.insert(id) {
                continue;
            } else if let Some(origin) =
                self.sources.origin(id).or(step().map(|x| Origin::Step(x.0.clone()))).or(rows())
            {
                found.insert(origin);
                continue;
            }
            match self.trace.node(id).map(|node| (&node.op, &node.operands[..])) {
                Some((Op::Gather, operands)) => pending.push(operands[0]),
                Some((Op::Scatter(_), operands)) => pending.extend(&operands[..2]),
                Some((Op::Select, operands)) => pending.extend(&operands[1..]),
                Some((Op::Reshape(_) | Op::Broadcast(_) | Op::Transpose(_) | Op::Slice { .. }, operands))
                | Some((Op::Concat { .. } | Op::Pad { .. } | Op::Literal(..) | Op::Unary(_), operands))
                | Some((Op::Sort { .. } | Op::Reduce { .. } | Op::Scan { .. }, operands)) => pending.extend(operands),
                // A loop or a later run could bring a function its own answers.
                _ if !self.trace.is_top() || !self.stored.is_empty() => fail!("these texts are known only to a run"),
                _ => return Ok(vec![Origin::Any]),
            }
        }
        Ok(found.into_iter().collect())
    }

    /// The inputs of these types that a run fills by a step, and the origin of what is looked up in the first.
    fn step_inputs(&mut self, step: Step, dtypes: &[DType]) -> Result<(Vec<Id>, Origin)> {
        let steps = &mut self.sources.lookups.steps;
        if let Some((input, _, ids)) = steps.iter().find(|known| known.1 == step) {
            return Ok((ids.clone(), Origin::Step(input.clone())));
        }
        let (input, symbol) = (format!("host.lookup.{}", steps.len()), format!("file_lookup{}", steps.len()));
        let len = self.trace.module_mut().add_symbol(Symbol::new(&symbol, 1, None)?)?;
        let ids: Vec<_> = dtypes.iter().map(|&dtype| self.trace.given(Type::new(dtype, [len.clone()]))).collect();
        steps.push((input.clone(), step, ids.clone()));
        Ok((ids, Origin::Step(input)))
    }

    fn noted(&mut self, id: Id, labels: Labels, rows: Option<Rows>) -> Val {
        self.sources.lookups.rows.extend(rows.map(|rows| (id, rows)));
        if self.trace.dtype(id).is_float() {
            self.sources.gaps.insert(id);
        }
        Val::Array(id, labels)
    }

    /// A function of a text, or of each in an array.
    pub(crate) fn map_texts(&mut self, value: &Val, function: &Function) -> Result<Val> {
        let prepared = function.prepared().map_err(Fault::new)?;
        let (dtype, mut labels) = prepared.result();
        let (id, own) = match value {
            Val::Text(text) => match (prepared.apply(text), &labels) {
                (Answer::Text(text), _) => return self.text(text),
                (Answer::Float(value), _) => return Ok(Val::Float(value)),
                (Answer::Whole(flag), Labels::None) => return Ok(Val::Bool(flag != 0)),
                (Answer::Whole(whole), Labels::Integers(_)) => return Ok(Val::int(whole)),
                _ => (self.trace.literal(0, DType::I32)?, Labels::Texts([text.to_string()].into())),
            },
            Val::Array(id, labels) if labels.are_texts() => (*id, labels.clone()),
            _ => {
                let help = "`strings.of(x)` makes texts, and `types` in `read_table` keeps a column text";
                return Err(self.expected("texts", value).help(help));
            }
        };
        let rows = self.rows_of(id);
        let Labels::Texts(texts) = own else {
            let (tables, origin) =
                self.step_inputs(Step::Apply { function: function.clone(), to: self.origins(id)? }, &[dtype])?;
            let rows = rows.filter(|_| labels.are_texts()).map(|rows| Rows { origin, data: None, ..rows });
            return self.looked_up(tables[0], id).map(|found| self.noted(found, labels, rows));
        };
        let answers: Vec<_> = [Answer::Null].into_iter().chain(texts.iter().map(|text| prepared.apply(text))).collect();
        let sorted = dictionary(answers.iter().filter_map(Answer::text));
        let bits: Vec<_> = answers.iter().map(prepared.bits(|text| code_in(&sorted, text))).collect();
        let table = tensor(dtype, &[bits.len()], bits.iter().copied())?;
        let found = self.trace.constant(Constant::new("answers", table))?;
        let mut rows = rows.filter(|_| labels.are_texts() && !self.sources.openness.texts);
        for data in rows.iter_mut().flat_map(|rows| &mut rows.data) {
            *data = tensor(dtype, data.shape(), data.to_i32().into_iter().map(|code| bits[(code + 1) as usize]))?;
        }
        if labels.are_texts() {
            labels = Labels::Texts(sorted);
        }
        self.looked_up(found, id).map(|found| self.noted(found, labels, rows))
    }

    /// The code that `tables` of codes and keys have for each key that is `present`.
    fn searched(&mut self, tables: &[Id], key: Id, present: Id) -> Result<Id> {
        let places = self.call_library("searchsorted", [tables[1].into(), key.into()])?;
        let (places, trace) = (self.array(&places)?, &mut self.trace);
        let (codes, nearest) = (trace.gather(tables[0], &[places])?, trace.gather(tables[1], &[places])?);
        let (null, unforeseen) = (trace.literal(-1, DType::I32)?, trace.literal(UNFORESEEN, DType::I32)?);
        let is_found = trace.elementwise(Op::Compare(CompareOp::Eq), &[nearest, key])?;
        let codes = trace.select(is_found, codes, unforeseen).and_then(|codes| trace.select(present, codes, null))?;
        let is_foreseen = trace.compare(CompareOp::Ne, codes, i64::from(UNFORESEEN))?;
        let message = "this makes a text that it did not when the program was compiled; compile it again";
        self.require(is_foreseen, &Val::Text(message.into()))?;
        // What is printed before a failed check must be a text too.
        self.trace.select(is_foreseen, codes, null)
    }

    /// The texts for an array of keys, which are among the `known` ones. Those are the `rows`' keys, if there are any.
    fn texts_by_key(
        &mut self,
        [key, present]: [Id; 2],
        (known, mut rows): (Vec<i64>, Option<Rows>),
        text: impl Fn(i64) -> Result<Option<String>>,
    ) -> Result<Val> {
        let mut entries = Vec::new();
        for key in distinct(known.iter().copied()) {
            entries.extend(text(key)?.map(|text| (key, text)));
        }
        let sorted = dictionary(entries.iter().map(|(_, text)| &**text));
        let entries: Vec<_> = entries.iter().map(|(key, text)| (*key, code_in(&sorted, text))).collect();
        rows.take_if(|_| self.sources.openness.texts);
        if let Some(rows) = &mut rows {
            let codes: HashMap<_, _> = entries.iter().copied().collect();
            let own: Vec<_> = known.iter().map(|key| codes.get(key).copied().unwrap_or(-1)).collect();
            rows.data = Some(Tensor::from_i32([own.len()], &own)?);
        }
        let [keys, codes] = keyed_tables(entries.into_iter())?;
        let tables =
            [self.trace.constant(Constant::new("codes", codes))?, self.trace.constant(Constant::new("keys", keys))?];
        self.searched(&tables, key, present).map(|codes| self.noted(codes, Labels::Texts(sorted), rows))
    }

    /// The same for keys that a step of each run foresees.
    fn open_texts_by_key(&mut self, [key, present]: [Id; 2], step: Step, rows: Option<Rows>) -> Result<Val> {
        let (tables, origin) = self.step_inputs(step, &[DType::I32, DType::I64])?;
        let rows = rows.map(|rows| Rows { origin, data: None, ..rows });
        self.searched(&tables, key, present).map(|codes| self.noted(codes, Labels::OpenTexts, rows))
    }

    fn keys_now(&mut self, key: Id) -> Result<Vec<i64>> {
        Ok(keys_of(&self.evaluated(key, &self.sources.open_sizes())?.0))
    }

    /// Each text of one array followed by that of another.
    pub(crate) fn join_texts(&mut self, a: &Val, b: &Val) -> Result<Val> {
        let is_open = [a, b].iter().any(|value| value.labels() == Labels::OpenTexts);
        let ids = if is_open { self.alike(&[a.clone(), b.clone()])?.0 } else { vec![self.raw(a)?, self.raw(b)?] };
        let (trace, null) = (&mut self.trace, Labels::OpenTexts.empty());
        let present = [trace.compare(CompareOp::Ne, ids[0], null)?, trace.compare(CompareOp::Ne, ids[1], null)?];
        let present = trace.binary(BinaryOp::And, present[0], present[1])?;
        let high = trace.cast(ids[0], DType::I64).and_then(|wide| trace.with(BinaryOp::Shl, wide, 32))?;
        let key = trace.cast(ids[1], DType::I64).and_then(|low| trace.binary(BinaryOp::Or, high, low))?;
        let aligned = self.rows_of(ids[0]).zip(self.rows_of(ids[1]));
        let aligned = aligned.filter(|(a, b)| a.reading == b.reading && a.moves == b.moves);

        let (Labels::Texts(left), Labels::Texts(right)) = (a.labels(), b.labels()) else {
            let step = Step::Join { parts: [self.origins(ids[0])?, self.origins(ids[1])?], aligned: aligned.is_some() };
            return self.open_texts_by_key([key, present], step, aligned.map(|(rows, _)| rows));
        };
        let count = left.len().saturating_mul(right.len());
        let all = || (0..left.len() as i32).flat_map(|a| (0..right.len() as i32).map(move |b| pair(a, b))).collect();
        let known = match &aligned {
            Some((rows, other)) if let Some((a, b)) = rows.data.as_ref().zip(other.data.as_ref()) => {
                (a.to_i32().into_iter().zip(b.to_i32()).map(|(a, b)| pair(a, b)).collect(), Some(rows.clone()))
            }
            _ if count <= FEW_PAIRS => (all(), None),
            _ if let Ok(keys) = self.keys_now(key) => {
                self.sources.lookups.needs_known_texts |= count > MAX_PAIRS;
                (keys, None)
            }
            _ if count <= MAX_PAIRS => (all(), None),
            _ => {
                let (left, right) = (left.len(), right.len());
                let fault = Fault::new(format!("{left} and {right} texts make more than {MAX_PAIRS} pairs"));
                return Err(fault.help("join the texts before a loop, an input or state chooses among them"));
            }
        };
        let text = |key| {
            let [a, b] = unpair(key);
            Ok(left.get(a).zip(right.get(b)).map(|(a, b)| [&**a, b].concat()))
        };
        self.texts_by_key([key, present], known, text)
    }

    /// Numbers, dates or times as the texts that they print as.
    pub(crate) fn spell_each(&mut self, value: &Val, decimals: Option<u8>) -> Result<Val> {
        let (id, labels) = self.labelled_array(value)?;
        let is_null = self.call_library("is_null", [Val::Array(id, labels.clone())])?;
        let present = self.unary("!", &is_null).and_then(|present| self.array(&present))?;
        let (dtype, rows) = (self.trace.dtype(id), self.rows_of(id));
        let bits = match dtype {
            DType::F64 => self.trace.one(Op::Bitcast(DType::I64), &[id])?,
            DType::F32 => self.trace.one(Op::Bitcast(DType::U32), &[id])?,
            _ if dtype.is_float() => self.trace.one(Op::Bitcast(DType::U16), &[id])?,
            _ => id,
        };
        let key = self.trace.cast(bits, DType::I64)?;
        self.sources.lookups.spells = true;
        let known = match rows {
            Some(Rows { origin: Origin::Column(ref column), .. }) if self.sources.openness.texts => {
                let step = Step::Spell { column: column.clone(), labels, decimals };
                return self.open_texts_by_key([key, present], step, rows);
            }
            Some(Rows { data: Some(ref data), .. }) => (keys_of(data), rows),
            _ => (self.keys_now(key).map_err(|fault| fault.help("`print` and `write` spell any number"))?, None),
        };
        self.texts_by_key([key, present], known, |bits| Ok(spelled(bits, dtype, &labels, decimals)?))
    }
}
