//! What the modules `strings` and `calendar` stand on.

use flowg_io::table::{Clock, Zone};
use flowg_ir::DType;
use flowg_ir::trace::Id;
use serde_json::Value;

use super::{Builtin, builtin};
use crate::eval::{Evaluator, known_text};
use crate::fault::{Fault, Result};
use crate::labels::Labels;
use crate::value::Val;

pub(super) const ALL: &[Builtin] = &[
    builtin("_map_texts(x, function)", |e, x| {
        let function = serde_json::from_value(json(e, &x[1])?).map_err(Fault::new)?;
        e.map_texts(&x[0], &function)
    }),
    builtin("_join_texts(a, b)", |e, x| e.join_texts(&x[0], &x[1])),
    builtin("_spell(x, decimals)", |e, x| {
        let decimals = serde_json::from_value(json(e, &x[1])?).map_err(|_| e.expected("0 to 255 decimals", &x[1]))?;
        match (&x[0], known_text(&x[0], decimals)) {
            (Val::Message(_), _) => e.string(&x[0]).map(Val::Text),
            (_, Some(text)) => Ok(Val::Text(text.into())),
            (value, None) => e.spell_each(value, decimals),
        }
    }),
    builtin("_with_gaps(x)", |e, x| e.array(&x[0]).map(|id| e.with_gaps(id).into())),
    builtin("_clock(x)", |_, x| match x[0].labels() {
        Labels::Times(clock) => {
            Val::record([("ticks", Val::int(clock.per_microsecond())), ("has_zone", Val::Bool(clock.zone.is_some()))])
        }
        _ => Ok(Val::None),
    }),
    builtin("_zone_offset(microseconds, like)", |e, x| {
        let (microseconds, (_, clock)) = (e.array_of(&x[0], DType::I64)?, times(e, &x[1])?);
        e.zone_offset(microseconds, &clock)
    }),
    builtin("_as_times(counts, like)", |e, x| {
        let clock = if x[1].is_none() { Clock::default() } else { times(e, &x[1])?.1 };
        Ok(Val::Array(e.array_of(&x[0], DType::I64)?, Labels::Times(clock)))
    }),
    builtin("_with_zone(times, name)", |e, x| {
        let ((id, clock), name) = (times(e, &x[0])?, (!x[1].is_none()).then(|| e.string(&x[1])).transpose()?);
        let unknown =
            |name| Fault::new(format!("there is no time zone {name:?}")).help("one is \"Europe/Oslo\" or \"+02:00\"");
        let zone = name.map(|name| Zone::named(&name).ok_or_else(|| unknown(name))).transpose()?;
        Ok(Val::Array(id, Labels::Times(Clock { zone, ..clock })))
    }),
];

fn times(e: &Evaluator, value: &Val) -> Result<(Id, Clock)> {
    match value {
        Val::Array(id, Labels::Times(clock)) => Ok((*id, clock.clone())),
        _ => Err(e.expected("times", value)),
    }
}

/// A value that is known at compile time.
fn json(e: &Evaluator, value: &Val) -> Result<Value> {
    Ok(match value {
        Val::None => Value::Null,
        Val::Bool(flag) => (*flag).into(),
        Val::Int(_) => e.integer(value)?.into(),
        Val::Text(_) | Val::Message(_) => (*e.string(value)?).into(),
        _ if let Some(record) = value.as_record() => {
            let fields = record.names.iter().zip(&record.members).map(|(name, x)| Ok((name.to_string(), json(e, x)?)));
            Value::Object(fields.collect::<Result<_>>()?)
        }
        _ => return Err(e.expected("a text, an integer or a truth value that is known at compile time", value)),
    })
}
