//! Columns of texts, dates, times and integers with nulls: how they meet one another, and numbers.

use std::sync::Arc;

use flowg_io::table::{self, Clock, Kind, Zone, are_ranked, compare_numerals, is_numeral};
use flowg_ir::trace::Id;
use flowg_ir::{BinaryOp, CompareOp, Constant, DType, Op, Tensor, UnaryOp};

use super::Evaluator;
use super::operators::comparison;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, fail};
use crate::labels::{Labels, nullable};
use crate::value::Val;

const DAY_MICROSECONDS: i64 = 86_400_000_000;

/// The clock that holds the times of two, unless only one has a zone.
fn common_clock(a: &Clock, b: &Clock) -> Option<Clock> {
    let zone = if a.zone == b.zone {
        a.zone.clone()
    } else {
        Some(a.zone.as_ref().and(b.zone.as_ref()).map(|_| Zone::fixed(0))?)
    };
    Some(Clock { nanoseconds: a.nanoseconds || b.nanoseconds, zone })
}

fn is_number(value: &Val) -> bool {
    value.is_numeric() && value.labels().are_numbers()
}

impl Evaluator {
    /// An array's own elements, whatever they stand for.
    pub(crate) fn raw(&mut self, value: &Val) -> Result<Id> {
        if let Val::Array(id, _) = value { Ok(*id) } else { self.array(value) }
    }

    /// The same with what they stand for, also for a list.
    pub(crate) fn labelled_array(&mut self, value: &Val) -> Result<(Id, Labels)> {
        let value = if value.items().is_some() && value.is_numeric() { self.on_device(value)? } else { value.clone() };
        Ok((self.raw(&value)?, value.labels()))
    }

    /// Where a column has no empty cell.
    pub(crate) fn is_present(&mut self, id: Id, labels: &Labels) -> Result<Id> {
        self.trace.compare(CompareOp::Ne, id, labels.empty())
    }

    /// `id` with a number in its empty cells.
    pub(crate) fn filled_with(&mut self, id: Id, labels: &Labels, number: i64) -> Result<Id> {
        let (present, number) = (self.is_present(id, labels)?, self.trace.literal(number, self.trace.dtype(id))?);
        self.trace.select(present, id, number)
    }

    /// `values` as a column that is empty where `present` is false.
    pub(crate) fn emptied(&mut self, values: Id, present: Id, labels: Labels) -> Result<Val> {
        let values = if let Labels::Integers(own) = labels { self.trace.cast(values, nullable(own))? } else { values };
        let null = self.trace.literal(labels.empty(), self.trace.dtype(values))?;
        Ok(Val::Array(self.trace.select(present, values, null)?, labels))
    }

    /// The integers of a column as plain numbers. An empty cell is NaN or false, and fails the run among integers.
    pub(super) fn unlabelled(&mut self, id: Id, labels: &Labels, dtype: DType) -> Result<Id> {
        let values = self.trace.cast(id, dtype)?;
        if self.trace.uniform(id).is_some_and(|number| number.as_i64() != labels.empty()) {
            return Ok(values);
        }
        let present = self.is_present(id, labels)?;
        if dtype.is_integer() {
            self.require(present, &Val::Text("an empty cell is no integer; `is_null` finds those".into()))?;
            return Ok(values);
        }
        let null =
            if dtype.is_float() { self.trace.literal(f64::NAN, dtype)? } else { self.trace.literal(false, dtype)? };
        let numbers = self.trace.select(present, values, null)?;
        self.sources.gaps.insert(numbers);
        Ok(numbers)
    }

    /// Integers with nulls as f64, for a place that has no other mark for those. Any other value stays as it is.
    pub(crate) fn without_null_integers(&mut self, value: &Val) -> Result<Val> {
        let Val::Array(id, labels @ Labels::Integers(_)) = value else { return Ok(value.clone()) };
        let whole = self.filled_with(*id, labels, 0)?;
        let back =
            self.trace.cast(whole, DType::F64).and_then(|floats| self.trace.cast(floats, self.trace.dtype(whole)))?;
        let is_exact = self.trace.elementwise(Op::Compare(CompareOp::Eq), &[back, whole])?;
        let message = "integers with empty cells become f64 outside a table, and one has too many digits for that";
        self.require(is_exact, &Val::Text(message.into()))?;
        Ok(self.array(value)?.into())
    }

    /// What a table holds at the places `codes`; -1 gives its first element.
    pub(super) fn looked_up(&mut self, table: Id, codes: Id) -> Result<Id> {
        self.trace.with(BinaryOp::Add, codes, 1).and_then(|places| self.trace.gather(table, &[places]))
    }

    fn numerals_as(&mut self, codes: Id, numerals: &[String], float: DType) -> Result<Val> {
        let integers = Labels::Integers(DType::I64);
        let (table, labels) = match numerals.iter().map(|text| text.parse().ok()).collect::<Option<Vec<i64>>>() {
            Some(all) => (Tensor::from_i64([all.len() + 1], &[&[integers.empty()], &all[..]].concat())?, integers),
            None => {
                let all = [f64::NAN].into_iter().chain(numerals.iter().map(|text| text.parse().unwrap_or(f64::NAN)));
                let bytes: Vec<_> = all.flat_map(f64::to_le_bytes).collect();
                let doubles = Tensor::from_bytes(DType::F64, [numerals.len() + 1], bytes)?;
                self.wants_f64.set(self.wants_f64.get() || float == DType::F64);
                (crate::host::rounded(&doubles, float)?, Labels::None)
            }
        };
        let table = self.trace.constant(Constant::new("numerals", table))?;
        let numbers = self.looked_up(table, codes)?;
        self.sources.gaps.insert(numbers);
        Ok(Val::Array(numbers, labels))
    }

    /// A value for arithmetic. Texts that all spell numbers become those; other texts, and dates, are refused.
    pub(crate) fn numbers(&mut self, value: &Val) -> Result<Val> {
        let Val::Array(id, labels) = value else { return Ok(value.clone()) };
        if labels.are_numbers() {
            return Ok(value.clone());
        } else if let Some(numerals) = labels.numerals() {
            return self.numerals_as(*id, numerals, DType::F64);
        }
        let help = self.why_text(labels).unwrap_or(if labels.are_texts() {
            "`strings.to_number` reads texts, and `strings.concat` joins them"
        } else {
            "`i32(x)` gives the days of dates, and `i64(x)` the microseconds of times"
        });
        Err(self.expected("numbers", value).help(help))
    }

    pub(crate) fn why_text(&self, labels: &Labels) -> Option<&str> {
        self.sources.strays.iter().find(|(own, _)| own == labels).map(|(_, why)| &**why)
    }

    /// What calling a type gives.
    pub(crate) fn converted(&mut self, value: &Val, dtype: DType) -> Result<Id> {
        let Val::Array(id, labels) = value else { return self.array_of(value, dtype) };
        match labels {
            Labels::None => self.array_of(value, dtype),
            Labels::Integers(_) => self.unlabelled(*id, labels, dtype),
            Labels::Texts(_) if let Some(numerals) = labels.numerals() => {
                let numbers = self.numerals_as(*id, numerals, if dtype.is_float() { dtype } else { DType::F64 })?;
                self.array_of(&numbers, dtype)
            }
            Labels::Texts(_) if dtype.is_integer() && self.why_text(labels).is_none() => self.trace.cast(*id, dtype),
            Labels::Texts(_) | Labels::OpenTexts => self.numbers(value).map(|_| *id),
            Labels::Dates => self.unlabelled(*id, labels, dtype),
            Labels::Times(clock) => {
                let microseconds = self.recounted(*id, clock, &Clock::default())?;
                self.unlabelled(microseconds, labels, dtype)
            }
        }
    }

    /// Times in the unit of another clock, rounded down.
    fn recounted(&mut self, id: Id, own: &Clock, other: &Clock) -> Result<Id> {
        if own.nanoseconds == other.nanoseconds {
            return Ok(id);
        }
        let labels = Labels::Times(other.clone());
        let (present, counts) = (self.is_present(id, &labels)?, self.filled_with(id, &labels, 0)?);
        if other.nanoseconds {
            let size = self.trace.one(Op::Unary(UnaryOp::Abs), &[counts])?;
            let fits = self.trace.compare(CompareOp::Le, size, i64::MAX / 1000)?;
            self.require(fits, &Val::Text("a time is too far from 1970 to meet one with nanoseconds".into()))?;
        }
        let counts = self.binary(if other.nanoseconds { "*" } else { "//" }, &counts.into(), &Val::int(1000))?;
        let counts = self.array(&counts)?;
        self.emptied(counts, present, labels).and_then(|times| self.raw(&times))
    }

    /// The microseconds by which a clock's zone is ahead of UTC, at some microseconds of that.
    pub(crate) fn zone_offset(&mut self, instants: Id, clock: &Clock) -> Result<Val> {
        let Some(zone) = &clock.zone else { return Ok(Val::int(0)) };
        let microseconds = |seconds: i32| Val::int(i64::from(seconds) * 1_000_000);
        let first = microseconds(zone.offset(i64::MIN));
        if zone.changes().is_empty() {
            return Ok(first);
        }
        let starts = Val::list(zone.changes().iter().map(|change| Val::int(change.0)))?;
        let starts = self.array_of(&starts, DType::I64)?;
        let offsets = Val::list([first].into_iter().chain(zone.changes().iter().map(|change| microseconds(change.1))))?;
        let mut instants = Val::from(instants);
        if let Some(cycle) = zone.cycle() {
            let since = self
                .binary("max", &instants, &Val::int(cycle.start))
                .and_then(|x| self.binary("-", &x, &Val::int(cycle.start)))?;
            let within = self.binary("%", &since, &Val::int(cycle.end - cycle.start))?;
            instants = self.binary("-", &since, &within).and_then(|cycles| self.binary("-", &instants, &cycles))?;
        }
        let passed = self.call_library("searchsorted", [starts.into(), instants, Val::Bool(true)])?;
        let (offsets, passed) = (self.array_of(&offsets, DType::I64)?, self.array(&passed)?);
        Ok(self.trace.gather(offsets, &[passed])?.into())
    }

    /// The day that each time lies in, by the wall clock of its zone.
    pub(crate) fn days_of(&mut self, id: Id, clock: &Clock) -> Result<Val> {
        let (labels, instants) = (Labels::Times(clock.clone()), self.recounted(id, clock, &Clock::default())?);
        let wall = self.zone_offset(instants, clock).and_then(|offset| self.binary("+", &instants.into(), &offset))?;
        let days = self.binary("//", &wall, &Val::int(DAY_MICROSECONDS))?;
        let (days, present) = (self.array_of(&days, DType::I32)?, self.is_present(id, &labels)?);
        self.emptied(days, present, Labels::Dates)
    }

    /// A date or a time in any spelling that a table may have. One without a zone is in that of the column it meets.
    pub(crate) fn moment(&mut self, text: &str, labels: &Labels) -> Result<Id> {
        let file = format!("when\n\"{}\"\n", text.replace('"', "\"\""));
        let table =
            table::read(&flowg_io::Source::new("the date", file.into_bytes()), &table::Options::new().header(true))?;
        let found =
            table.columns().first().and_then(|column| Some((column.kind(), *column.values().to_i64().first()?)));
        let (count, own, clock) = match (found, labels) {
            (Some((Kind::Date, days)), Labels::Dates) => return self.trace.literal(days, DType::I32),
            (Some((Kind::Date, days)), Labels::Times(clock)) => (days * DAY_MICROSECONDS, &Clock::default(), clock),
            (Some((Kind::Time(own), count)), Labels::Times(clock)) => (count, own, clock),
            _ => return Err(Fault::new(format!("{text:?} is no date")).help("write one as \"2024-12-31\"")),
        };
        let (microseconds, rest) = (count.div_euclid(own.per_microsecond()), count.rem_euclid(own.per_microsecond()));
        let microseconds = match (&own.zone, &clock.zone) {
            (None, Some(zone)) => zone.instant(microseconds),
            (Some(_), None) => fail!("{text:?} has a zone, but the times that it meets have none"),
            _ => microseconds,
        };
        let count = microseconds.checked_mul(clock.per_microsecond()).filter(|_| clock.nanoseconds || rest == 0);
        let count = count.ok_or_else(|| Fault::new(format!("the times that it meets cannot hold {text:?}")))?;
        self.trace.literal(count + rest, DType::I64)
    }

    fn as_dates(&mut self, values: &[Val], mut common: Labels) -> Result<(Vec<Id>, Labels)> {
        for value in values.iter().filter(|value| !matches!(value, Val::Text(_))) {
            common = match (&common, value.labels()) {
                (Labels::Dates, Labels::Dates) => Labels::Dates,
                (Labels::Times(a), Labels::Times(b)) if let Some(clock) = common_clock(a, &b) => Labels::Times(clock),
                _ => return Err(self.expected("dates of one kind, or times that all have a zone or none", value)),
            };
        }
        let recode = |value: &Val| match (value, &common) {
            (Val::Text(text), _) => self.moment(text, &common),
            (Val::Array(id, Labels::Times(own)), Labels::Times(clock)) => self.recounted(*id, own, clock),
            _ => self.raw(value),
        };
        Ok((values.iter().map(recode).collect::<Result<_>>()?, common))
    }

    fn as_open_texts(&mut self, values: &[Val]) -> Result<(Vec<Id>, Labels)> {
        let recode = |value: &Val| match value {
            Val::Text(text) => {
                let code = self.open_codes(&[text.to_string()]);
                self.trace.reshape(code, &[])
            }
            Val::Array(id, Labels::Texts(own)) if own.is_sorted() => {
                let null = self.trace.literal(-1, DType::I32).and_then(|null| self.trace.flat(null))?;
                let codes = self.open_codes(own);
                self.trace.one(Op::Concat { axis: 0 }, &[null, codes]).and_then(|table| self.looked_up(table, *id))
            }
            Val::Array(id, Labels::OpenTexts) => Ok(*id),
            _ => Err(self.expected("text", value)),
        };
        Ok((values.iter().map(recode).collect::<Result<_>>()?, Labels::OpenTexts))
    }

    /// Texts that meet ordered categories take their order, so they must be among them.
    fn as_categories(&mut self, values: &[Val], categories: &Arc<[String]>) -> Result<(Vec<Id>, Labels)> {
        let codes: foldhash::HashMap<_, _> = categories.iter().map(String::as_str).zip(0i32..).collect();
        let code = |text: &str| {
            codes.get(text).copied().ok_or_else(|| Fault::new(format!("{text:?} is none of the ordered categories")))
        };
        let recode = |value: &Val| match value {
            Val::Text(text) => self.trace.literal(code(text)?, DType::I32),
            Val::Array(id, Labels::Texts(own)) if own == categories => Ok(*id),
            Val::Array(_, Labels::Texts(own)) if are_ranked(own) => {
                fail!("the columns have different ordered categories")
            }
            Val::Array(id, Labels::Texts(own)) => {
                let table =
                    [Ok(-1)].into_iter().chain(own.iter().map(|text| code(text))).collect::<Result<Vec<_>>>()?;
                let table = self.trace.constant(Constant::new("codes", Tensor::from_i32([table.len()], &table)?))?;
                self.looked_up(table, *id)
            }
            _ => Err(self.expected("text", value)),
        };
        Ok((values.iter().map(recode).collect::<Result<_>>()?, Labels::Texts(categories.clone())))
    }

    fn as_texts(&mut self, values: &[Val]) -> Result<(Vec<Id>, Labels)> {
        let (mut texts, mut go_by_value) = (Vec::new(), false);
        for value in values {
            match (value, value.labels()) {
                (Val::Text(text), _) => texts.push(text.to_string()),
                (_, Labels::Texts(own)) => {
                    go_by_value |= !own.is_sorted();
                    texts.extend_from_slice(&own);
                }
                _ => return Err(self.expected("text", value)),
            }
        }
        let order: fn(&str, &str) -> _ =
            if go_by_value && texts.iter().all(|text| is_numeral(text)) { compare_numerals } else { str::cmp };
        texts.sort_by(|a, b| order(a, b));
        texts.dedup();
        let code = |text: &str| texts.partition_point(|other| order(other, text).is_lt()) as i32;
        let recode = |value: &Val| match value {
            Val::Text(text) => self.trace.literal(code(text), DType::I32),
            Val::Array(id, Labels::Texts(own)) if **own != texts => {
                let table: Vec<_> = [-1].into_iter().chain(own.iter().map(|text| code(text))).collect();
                let table = self.trace.constant(Constant::new("codes", Tensor::from_i32([table.len()], &table)?))?;
                self.looked_up(table, *id)
            }
            _ => self.raw(value),
        };
        Ok((values.iter().map(recode).collect::<Result<_>>()?, Labels::Texts(Arc::from(texts))))
    }

    /// The type that values have in common, if they are integers or truth values and some may be null.
    fn nullable_type(&self, values: &[Val]) -> Result<Option<DType>> {
        let mut types = Vec::new();
        for value in values {
            types.push(match value.labels() {
                Labels::Integers(own) => own,
                _ => self.promote(std::slice::from_ref(value))?.0,
            });
        }
        let has_nulls = values.iter().any(|value| value.labels() != Labels::None);
        if !has_nulls || types.iter().any(|dtype| dtype.is_float()) {
            return Ok(None);
        }
        let typed = values.iter().zip(&types).filter(|(value, _)| !value.is_weak()).map(|(_, dtype)| *dtype);
        let wide = nullable(typed.into_iter().try_fold(DType::Bool, super::convert::join)?);
        Ok(Some(if types.iter().all(|&dtype| dtype == types[0]) { types[0] } else { wide }))
    }

    /// Values as arrays of one type, whose elements mean the same.
    pub(crate) fn alike(&mut self, values: &[Val]) -> Result<(Vec<Id>, Labels)> {
        let mut labels = values.iter().map(Val::labels);
        if let Some(calendar) = labels.clone().find(|labels| matches!(labels, Labels::Dates | Labels::Times(_))) {
            return self.as_dates(values, calendar);
        } else if labels.any(|labels| labels == Labels::OpenTexts) {
            return self.as_open_texts(values);
        }
        let has_texts = values.iter().any(|value| matches!(value, Val::Text(_)) || value.labels().are_texts());
        if has_texts && (!values.iter().any(is_number) || values.iter().any(|value| matches!(value, Val::Text(_)))) {
            return match values.iter().find_map(|value| value.labels().categories()) {
                Some(categories) => self.as_categories(values, &categories),
                None => self.as_texts(values),
            };
        }
        let values = values.iter().map(|value| self.numbers(value)).collect::<Result<Vec<_>>>()?;
        let Some(own) = self.nullable_type(&values)? else {
            let (dtype, _) = self.promote(&values)?;
            return Ok((values.iter().map(|value| self.array_of(value, dtype)).collect::<Result<_>>()?, Labels::None));
        };
        let wide = |value: &Val| match value {
            Val::Array(id, _) => self.trace.cast(*id, nullable(own)),
            _ => self.array_of(value, nullable(own)),
        };
        Ok((values.iter().map(wide).collect::<Result<_>>()?, Labels::Integers(own)))
    }

    /// An operator on integers with nulls gives such integers. For truth values, null is a value that is unknown.
    fn on_nullable(&mut self, sign: &str, a: &Val, b: &Val) -> Result<Val> {
        let own = self.nullable_type(&[a.clone(), b.clone()])?.filter(|_| !["/", "**"].contains(&sign));
        let Some(own) = own else {
            let mut plain = |x: &Val| match x.labels() {
                Labels::None => Ok(x.clone()),
                _ if sign == "**" => self.array(x).map(Val::from),
                _ => self.converted(x, DType::F64).map(Val::from),
            };
            let (a, b) = (plain(a)?, plain(b)?);
            return self.binary(sign, &a, &b);
        };
        let (mut present, mut operands) = (self.trace.literal(true, DType::Bool)?, [a.clone(), b.clone()]);
        for operand in &mut operands {
            if let Val::Array(id, labels @ Labels::Integers(_)) = &operand.clone() {
                present =
                    self.is_present(*id, labels).and_then(|own| self.trace.binary(BinaryOp::And, present, own))?;
                *operand = self.filled_with(*id, labels, (sign != "|").into())?.into();
            }
        }
        let result = self.binary(sign, &operands[0], &operands[1]).and_then(|result| self.array(&result))?;
        if let Some(op) = comparison(sign) {
            let missing = self.trace.literal(op == CompareOp::Ne, DType::Bool)?;
            return Ok(self.trace.select(present, result, missing)?.into());
        } else if own == DType::Bool && ["&", "|"].contains(&sign) {
            let is_decided = self.trace.compare(CompareOp::Eq, result, i64::from(sign == "|"))?;
            present = self.trace.binary(BinaryOp::Or, present, is_decided)?;
        }
        let is_kept = ["&", "|", "^", "min", "max"].contains(&sign);
        self.emptied(result, present, Labels::Integers(if is_kept { own } else { nullable(own) }))
    }

    /// An operator with a labelled operand. Empty cells compare as NaN does.
    pub(super) fn labelled(&mut self, sign: &str, a: &Val, b: &Val) -> Result<Val> {
        let op = comparison(sign);
        let is_moment = |value: &Val| matches!(value.labels(), Labels::Dates | Labels::Times(_));
        let has_times = [a, b].iter().any(|value| matches!(value.labels(), Labels::Times(_)));
        if sign == "+" && is_number(a) && is_moment(b) {
            return self.labelled(sign, b, a);
        } else if has_times && is_moment(a) && is_number(b) && ["+", "-"].contains(&sign) {
            return self.call_calendar("_days_later", [a.clone(), b.clone(), Val::Bool(sign == "-")]);
        } else if has_times && sign == "-" && !is_number(a) {
            return self.call_calendar("difference", [a.clone(), b.clone()]);
        } else if op.is_some() && has_times && [a, b].iter().any(|value| value.labels() == Labels::Dates) {
            let both = self.call_calendar("_on_one_clock", [a.clone(), b.clone()]).and_then(|x| self.members(&x))?;
            return self.labelled(sign, &both[0], &both[1]);
        } else if ["min", "max"].contains(&sign) && (is_moment(a) || is_moment(b)) {
            let (ids, labels) = self.alike(&[a.clone(), b.clone()])?;
            let present = [self.is_present(ids[0], &labels)?, self.is_present(ids[1], &labels)?];
            let present = self.trace.binary(BinaryOp::And, present[0], present[1])?;
            let found = self.trace.binary(if sign == "min" { BinaryOp::Min } else { BinaryOp::Max }, ids[0], ids[1])?;
            return self.emptied(found, present, labels);
        }
        if let (Val::Array(days, Labels::Dates), "+" | "-", true) = (a, sign, is_number(b)) {
            let (mut present, mut count) = (self.is_present(*days, &Labels::Dates)?, b.clone());
            if let Val::Array(id, labels @ Labels::Integers(_)) = b {
                present =
                    self.is_present(*id, labels).and_then(|own| self.trace.binary(BinaryOp::And, present, own))?;
                count = self.filled_with(*id, labels, 0)?.into();
            }
            let step =
                self.integers(&count).map_err(|fault| fault.help("`calendar.to_time(x)` takes parts of a day"))?;
            let step = self.declared(&step.into(), DType::I32)?;
            let [days, step] =
                [self.filled_with(*days, &Labels::Dates, 0)?, step].map(|x| self.trace.cast(x, DType::I64));
            let moved = self.trace.binary(if sign == "+" { BinaryOp::Add } else { BinaryOp::Sub }, days?, step?)?;
            let moved = self.declared(&moved.into(), DType::I32)?;
            return self.emptied(moved, present, Labels::Dates);
        }
        let is_span = sign == "-" && [a, b].iter().any(|value| value.labels() == Labels::Dates);
        if is_number(a) || is_number(b) || op.is_none() && !is_span {
            let (a, b) = (self.numbers(a)?, self.numbers(b)?);
            return self.on_nullable(sign, &a, &b);
        }
        let operands = [a.clone(), b.clone()];
        // Categories may equal any text, whatever their order.
        let is_unordered = ["==", "!="].contains(&sign) && [a, b].iter().any(|x| x.labels().categories().is_some());
        let (ids, labels) = if is_unordered { self.as_texts(&operands)? } else { self.alike(&operands)? };
        let present = [self.is_present(ids[0], &labels)?, self.is_present(ids[1], &labels)?];
        let (trace, float) = (&mut self.trace, self.float);
        let present = trace.binary(BinaryOp::And, present[0], present[1])?;
        let (result, missing) = match op {
            Some(op) => (trace.elementwise(Op::Compare(op), &ids)?, trace.literal(op == CompareOp::Ne, DType::Bool)?),
            None => {
                let days = trace.binary(BinaryOp::Sub, ids[0], ids[1])?;
                (trace.cast(days, float)?, trace.literal(f64::NAN, float)?)
            }
        };
        let found = trace.select(present, result, missing)?;
        Ok(if op.is_some() { found } else { self.with_gaps(found) }.into())
    }

    fn call_calendar(&mut self, name: &str, arguments: impl IntoIterator<Item = Val>) -> Result<Val> {
        let function = self.library("calendar")?.own(name).expect("the module has it").get();
        self.apply(&function, arguments)
    }
}
