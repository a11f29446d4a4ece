//! Values as text.

use flowg_io::table::{Style, Table};
use flowg_ir::{DType, Tensor};

use super::columns::column;
use super::malformed;
use super::spec::{Spec, UNENDED};
use crate::Error;
use crate::effects::Datum;
use crate::labels::Labels;

/// An array of more elements shows only the ends of each axis.
const SHOWN_WHOLE: usize = 200;
const SHOWN_AT_EACH_END: usize = 3;

/// The shortest spelling that reads back the same, or one with so many decimals.
pub(crate) fn spell_float(value: f64, is_single: bool, decimals: Option<u8>) -> String {
    let is_extreme = value != 0.0 && value.is_finite() && !(1e-5..1e16).contains(&value.abs());
    match (decimals, is_single) {
        (Some(decimals), _) => format!("{value:.*}", usize::from(decimals)),
        (None, true) if is_extreme => format!("{:e}", value as f32),
        (None, true) => (value as f32).to_string(),
        (None, false) if is_extreme => format!("{value:e}"),
        (None, false) => value.to_string(),
    }
}

fn spell_complex(real: &str, imaginary: &str) -> String {
    format!("{real}{}{imaginary}i", if imaginary.starts_with('-') { "" } else { "+" })
}

pub(crate) fn element(array: &Tensor, at: usize, labels: &Labels, decimals: Option<u8>) -> Result<String, Error> {
    let (dtype, size) = (array.dtype(), array.dtype().bytes());
    let one = Tensor::from_bytes(dtype, [1], array.bytes().slice(at * size..(at + 1) * size))?;
    Ok(match dtype {
        _ if *labels != Labels::None => column("", &one, labels, Style::default())?.cell(0).unwrap_or("null".into()),
        DType::Bool => (one.to_i64()[0] != 0).to_string(),
        DType::U64 => one.bytes().iter().rev().fold(0u64, |number, &byte| number << 8 | u64::from(byte)).to_string(),
        _ if dtype.is_float() => spell_float(one.to_f64()[0], dtype != DType::F64, decimals),
        _ => one.to_i64()[0].to_string(),
    })
}

/// The part of an array that starts at element `first` and has the axes from `axis` on.
fn part(
    array: &Tensor,
    [axis, first]: [usize; 2],
    element: &dyn Fn(usize) -> Result<String, Error>,
) -> Result<String, Error> {
    let Some((&len, inner)) = array.shape()[axis..].split_first() else {
        return element(first);
    };
    let is_cut = (array.elements() > SHOWN_WHOLE || array.elements() == 0) && len > 2 * SHOWN_AT_EACH_END;
    let (head, tail) = if is_cut { (0..SHOWN_AT_EACH_END, len - SHOWN_AT_EACH_END..len) } else { (0..len, 0..0) };
    let row = |at: usize| part(array, [axis + 1, first + at * inner.iter().product::<usize>()], element);
    let rows =
        head.map(row).chain(is_cut.then(|| Ok("...".into()))).chain(tail.map(row)).collect::<Result<Vec<_>, _>>()?;
    let between = if inner.is_empty() { ", ".into() } else { format!(",\n{}", " ".repeat(axis + 1)) };
    Ok(format!("[{}]", rows.join(&between)))
}

/// A record of columns of one length, as a table.
fn table(fields: &[(String, Datum)], outputs: &[Tensor]) -> Option<Table> {
    let one = |(name, datum): &(String, Datum)| match datum {
        Datum::Array(output, labels) => column(name, outputs.get(*output)?, labels, Style::default()).ok(),
        _ => None,
    };
    Table::new(fields.iter().map(one).collect::<Option<_>>()?).ok()
}

/// What `print` writes.
pub(super) fn line(datum: &Datum, outputs: &[Tensor]) -> Result<String, Error> {
    match datum {
        Datum::Message(pieces)
            if let [(Datum::Formatted(spec, shown), _)] = &pieces[..]
                && spec == UNENDED =>
        {
            text(shown, outputs, None)
        }
        _ => Ok(text(datum, outputs, None)? + "\n"),
    }
}

pub(crate) fn text(datum: &Datum, outputs: &[Tensor], decimals: Option<u8>) -> Result<String, Error> {
    let output_at = |output: &usize| outputs.get(*output).ok_or_else(malformed);
    let joined = |members: &[Datum]| {
        members.iter().map(|x| text(x, outputs, decimals)).collect::<Result<Vec<_>, _>>().map(|x| x.join(", "))
    };
    Ok(match datum {
        Datum::Text(text) => text.clone(),
        Datum::Number(value) => spell_float(*value, false, decimals),
        Datum::Array(output, labels) => {
            let array = output_at(output)?;
            part(array, [0, 0], &|at| element(array, at, labels, decimals))?
        }
        Datum::Complex(parts) => match &parts[..] {
            [Datum::Array(real, _), Datum::Array(imaginary, _)] => {
                let (real, imaginary) = (output_at(real)?, output_at(imaginary)?);
                if real.shape() != imaginary.shape() {
                    return Err(malformed());
                }
                let of = |array, at| element(array, at, &Labels::None, decimals);
                part(real, [0, 0], &|at| Ok(spell_complex(&of(real, at)?, &of(imaginary, at)?)))?
            }
            [real, imaginary] => spell_complex(&text(real, outputs, decimals)?, &text(imaginary, outputs, decimals)?),
            _ => return Err(malformed()),
        },
        Datum::Message(pieces) => {
            pieces.iter().map(|(piece, own)| text(piece, outputs, own.or(decimals))).collect::<Result<_, _>>()?
        }
        Datum::Formatted(spec, shown) => Spec::parse(spec).ok_or_else(malformed)?.text(shown, outputs)?,
        Datum::List(members) => format!("[{}]", joined(members)?),
        Datum::Tuple(members) => format!("({}{})", joined(members)?, if members.len() == 1 { "," } else { "" }),
        Datum::Record(fields) if let Some(table) = table(fields, outputs).filter(|_| decimals.is_none()) => {
            table.to_string().trim_end().into()
        }
        Datum::Record(fields) => {
            let fields = fields.iter().map(|(name, field)| Ok(format!("{name}: {}", text(field, outputs, decimals)?)));
            format!("{{{}}}", fields.collect::<Result<Vec<_>, Error>>()?.join(", "))
        }
    })
}
