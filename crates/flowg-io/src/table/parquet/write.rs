//! Writing Parquet: each column in the type that it was read from, or else in the one for its values.

use std::io::Write;
use std::ops::Range;

use flowg_ir::DType;
use parquet::basic::{Compression, LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::data_type::{
    BoolType, ByteArrayType, DataType, DoubleType, FixedLenByteArrayType, FloatType, Int32Type, Int64Type,
};
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::Type;

use super::{arrow, categories, decimal, refusal};
use crate::table::style::{Annotation, Declared, Unit};
use crate::table::{Clock, Column, Kind, Table};

const GROUP_ROWS: usize = 1 << 20;

fn filled(column: &Column, rows: Range<usize>) -> impl Iterator<Item = usize> {
    rows.filter(|&row| column.holds(row))
}

/// A cell's bits, with its sign carried through all 64.
fn bits(column: &Column, row: usize) -> u64 {
    let (dtype, mut bytes) = (column.values.dtype(), [0; 8]);
    bytes[..dtype.bytes()].copy_from_slice(&column.values.bytes()[row * dtype.bytes()..][..dtype.bytes()]);
    let (bits, spare) = (u64::from_le_bytes(bytes), 64 - 8 * dtype.bytes());
    if dtype.is_integer() && dtype.is_signed() { ((bits << spare).cast_signed() >> spare) as u64 } else { bits }
}

/// A time in another unit, if that holds it exactly.
fn in_unit(count: i64, clock: &Clock, unit: Unit) -> Option<i64> {
    let (nanoseconds, unit) =
        (i128::from(count) * i128::from(1000 / clock.per_microsecond()), i128::from(unit.nanoseconds()));
    i64::try_from(nanoseconds / unit).ok().filter(|_| nanoseconds % unit == 0)
}

/// Whether a type that was declared for some column holds all that this one has.
fn fits(declared: &Declared, column: &Column) -> bool {
    let (dtype, mut rows) = (column.values.dtype(), filled(column, 0..column.values.elements()));
    let holds = match (declared.annotation, &column.kind) {
        (Annotation::Decimal { precision, scale }, _) => {
            rows.all(|row| column.cell(row).and_then(|cell| decimal::parse(&cell, precision, scale)).is_some())
        }
        (Annotation::Timestamp(unit), Kind::Time(clock)) => {
            rows.all(|row| in_unit(column.integer(row), clock, unit).is_some())
        }
        (Annotation::Timestamp(_), _) | (_, Kind::Time(_)) => false,
        (Annotation::TimeOfDay { .. }, _) => rows.all(|row| !column.is_number(row)),
        (Annotation::Null, _) => rows.next().is_none(),
        _ => true,
    };
    holds && declared.read_as == (dtype, column.kind.name().into())
}

fn declaration(column: &Column) -> Declared {
    match column.style.parquet.as_deref().filter(|declared| fits(declared, column)) {
        Some(own) => Declared { is_required: own.is_required && column.valid.is_none(), ..own.clone() },
        None => Declared {
            read_as: (column.values.dtype(), column.kind.name().into()),
            annotation: match &column.kind {
                Kind::Time(clock) => Annotation::Timestamp(if clock.nanoseconds { Unit::Nano } else { Unit::Micro }),
                _ => Annotation::Usual,
            },
            is_required: false,
            arrow: None,
            pandas: None,
        },
    }
}

fn time_unit(unit: Unit) -> TimeUnit {
    match unit {
        Unit::Milli => TimeUnit::MILLIS,
        Unit::Micro => TimeUnit::MICROS,
        Unit::Nano => TimeUnit::NANOS,
    }
}

fn field(column: &Column, declared: &Declared) -> Result<Type> {
    let dtype = column.values.dtype();
    let integer = if dtype.bytes() == 8 { Physical::INT64 } else { Physical::INT32 };
    let typed = |physical, logical| Type::primitive_type_builder(&column.name, physical).with_logical_type(logical);
    let field = match (declared.annotation, &column.kind) {
        (Annotation::Decimal { precision, scale }, _) => {
            typed(Physical::FIXED_LEN_BYTE_ARRAY, Some(LogicalType::decimal(scale.into(), precision.into())))
                .with_length(decimal::byte_count(precision) as i32)
                .with_precision(precision.into())
                .with_scale(scale.into())
        }
        (annotation, Kind::Time(clock)) => {
            typed(integer, Some(LogicalType::timestamp(clock.zone.is_some(), time_unit(annotation.unit()))))
        }
        (Annotation::TimeOfDay { unit, is_utc }, _) => typed(integer, Some(LogicalType::time(is_utc, time_unit(unit)))),
        (Annotation::Null, _) => typed(Physical::INT32, Some(LogicalType::Unknown)),
        (Annotation::Binary, Kind::Text(_)) => typed(Physical::BYTE_ARRAY, None),
        (Annotation::Json, Kind::Text(_)) => typed(Physical::BYTE_ARRAY, Some(LogicalType::Json)),
        (_, Kind::Text(_)) => typed(Physical::BYTE_ARRAY, Some(LogicalType::String)),
        (_, Kind::Date) => typed(integer, Some(LogicalType::Date)),
        _ => match dtype {
            DType::Bool => typed(Physical::BOOLEAN, None),
            DType::F16 => typed(Physical::FIXED_LEN_BYTE_ARRAY, Some(LogicalType::Float16)).with_length(2),
            DType::F32 | DType::BF16 => typed(Physical::FLOAT, None),
            DType::F64 => typed(Physical::DOUBLE, None),
            DType::I32 | DType::I64 => typed(integer, None),
            _ => typed(integer, Some(LogicalType::integer(8 * dtype.bytes() as i8, dtype.is_signed()))),
        },
    };
    field.with_repetition(if declared.is_required { Repetition::REQUIRED } else { Repetition::OPTIONAL }).build()
}

/// Some rows of a column, and where they go.
struct Chunk<'a, 'w> {
    column: &'a Column,
    declared: &'a Declared,
    rows: Range<usize>,
    writer: &'a mut SerializedColumnWriter<'w>,
}

impl Chunk<'_, '_> {
    fn put<T: DataType>(self, value: impl Fn(usize) -> T::T) -> Result<()> {
        let levels: Vec<i16> = self.rows.clone().map(|row| self.column.holds(row).into()).collect();
        let values: Vec<_> = filled(self.column, self.rows).map(value).collect();
        self.writer.typed::<T>().write_batch(&values, (!self.declared.is_required).then_some(&levels), None).map(drop)
    }

    fn write(self, physical: Physical) -> Result<()> {
        const CHECKED: &str = "the declaration fits every cell";
        let column = self.column;
        let (bits, text) = (|row| bits(column, row), |row| column.cell(row).unwrap_or_default());
        match (self.declared.annotation, &column.kind, physical) {
            (Annotation::Decimal { precision, scale }, ..) => self.put::<FixedLenByteArrayType>(|row| {
                let unscaled = decimal::parse(&text(row), precision, scale).expect(CHECKED);
                decimal::to_bytes(unscaled, decimal::byte_count(precision)).into()
            }),
            (annotation, Kind::Time(clock), _) => {
                self.put::<Int64Type>(|row| in_unit(column.integer(row), clock, annotation.unit()).expect(CHECKED))
            }
            (.., Physical::BYTE_ARRAY) => self.put::<ByteArrayType>(|row| text(row).into_bytes().into()),
            (.., Physical::BOOLEAN) => self.put::<BoolType>(|row| bits(row) != 0),
            (.., Physical::FIXED_LEN_BYTE_ARRAY) => {
                self.put::<FixedLenByteArrayType>(|row| bits(row).to_le_bytes()[..2].to_vec().into())
            }
            // A bf16 is the upper half of an f32.
            (.., Physical::FLOAT) => self
                .put::<FloatType>(|row| f32::from_bits((bits(row) as u32) << (32 - 8 * column.values.dtype().bytes()))),
            (.., Physical::DOUBLE) => self.put::<DoubleType>(|row| f64::from_bits(bits(row))),
            (.., Physical::INT64) => self.put::<Int64Type>(|row| bits(row) as i64),
            _ => self.put::<Int32Type>(|row| bits(row) as i32),
        }
    }
}

pub(in crate::table) fn write(out: &mut dyn Write, table: &Table) -> Result<()> {
    let columns: Vec<_> = table.columns.iter().map(|column| (column, declaration(column))).collect();
    let fields = columns.iter().map(|(column, declared)| field(column, declared).map(Into::into));
    let fields = fields.collect::<Result<Vec<_>>>()?;
    let schema = Type::group_type_builder("table").with_fields(fields.clone()).build()?;
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_key_value_metadata(Some(arrow::metadata(&columns)));
    let mut file = SerializedFileWriter::new(Vec::new(), schema.into(), properties.build().into())?;
    let descriptors = file.schema_descr().columns().to_vec();
    for start in (0..table.rows()).step_by(GROUP_ROWS) {
        let (rows, mut group) = (start..table.rows().min(start + GROUP_ROWS), file.next_row_group()?);
        for (((column, declared), field), about) in columns.iter().zip(&fields).zip(&descriptors) {
            if let Some(words) = categories::of(column).filter(|_| field.get_physical_type() == Physical::BYTE_ARRAY) {
                let (bytes, closed) = categories::chunk(column, words, rows.clone(), about.clone())?;
                group.append_column(&bytes, closed)?;
                continue;
            }
            let mut writer = group.next_column()?.ok_or_else(|| refusal("the schema lacks a column"))?;
            Chunk { column, declared, rows: rows.clone(), writer: &mut writer }.write(field.get_physical_type())?;
            writer.close()?;
        }
        group.close()?;
    }
    Ok(out.write_all(&file.into_inner()?)?)
}
