//! Tables as Parquet.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use flowg_ir::{Bytes, DType, Tensor};
use parquet::basic::{Compression, ConvertedType, LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::column::reader::get_typed_column_reader;
use parquet::data_type::{
    BoolType, ByteArray, ByteArrayType, DataType, DoubleType, FixedLenByteArrayType, FloatType, Int32Type, Int64Type,
    Int96Type,
};
use parquet::errors::{ParquetError, Result};
use parquet::file::properties::WriterProperties;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::Type;

use super::dictionary::Dictionary;
use super::{Column, Kind, MAX_COLUMNS, Options, Table};

/// The most cells that a file may unpack to.
const MAX_CELLS: u64 = 1 << 31;
const BATCH_ROWS: usize = 1 << 14;
const GROUP_ROWS: usize = 1 << 20;

fn refusal(cause: impl ToString) -> ParquetError {
    ParquetError::General(cause.to_string())
}

/// One column of a file, on its way to memory.
struct Reading<'a> {
    file: &'a dyn FileReader,
    index: usize,
    values: Vec<u8>,
    valid: Vec<u8>,
}

impl Reading<'_> {
    /// Reads every cell, as the low bytes of what `bits` makes of it, or of `empty`.
    fn fill<T: DataType>(
        &mut self,
        dtype: DType,
        empty: u64,
        mut bits: impl FnMut(&T::T) -> Option<u64>,
    ) -> Result<DType> {
        let (mut levels, mut values) = (Vec::new(), Vec::new());
        let rows = self.file.metadata().file_metadata().num_rows() as usize;
        for group in 0..self.file.num_row_groups() {
            let mut reader =
                get_typed_column_reader::<T>(self.file.get_row_group(group)?.get_column_reader(self.index)?);
            while let (count @ 1.., ..) = reader.read_records(BATCH_ROWS, Some(&mut levels), None, &mut values)? {
                levels.resize(count, 1);
                let mut values = values.drain(..);
                for level in levels.drain(..) {
                    let value = if level == 0 { Some(empty) } else { values.next().as_ref().and_then(&mut bits) };
                    let row = self.valid.len() + 1;
                    let value = value.ok_or_else(|| refusal(format!("row {row} cannot be read as {dtype} or text")))?;
                    self.values.extend_from_slice(&value.to_le_bytes()[..dtype.bytes()]);
                    self.valid.push(u8::from(level != 0));
                }
                if self.valid.len() > rows {
                    return Err(refusal("it has more rows than the file says"));
                }
            }
        }
        Ok(dtype)
    }

    fn floats<T: DataType>(&mut self, dtype: DType, value: impl Fn(&T::T) -> Option<f64>) -> Result<DType> {
        let fits = |value: &f64| dtype == DType::F64 || value.is_infinite() == (*value as f32).is_infinite();
        let empty = crate::float_bits(dtype, f64::NAN).unwrap_or(0);
        self.fill::<T>(dtype, empty, |stored| crate::float_bits(dtype, value(stored).filter(fits)?))
    }
}

/// A big-endian integer in two's complement.
fn unscaled(bytes: &[u8]) -> Option<f64> {
    let (first, rest) = bytes.split_first()?;
    Some(rest.iter().fold(f64::from(first.cast_signed()), |sum, &byte| sum * 256.0 + f64::from(byte)))
}

fn column(file: &dyn FileReader, index: usize, floats: DType) -> Result<Column> {
    let about = file.metadata().file_metadata().schema_descr().column(index);
    if about.max_rep_level() > 0 || about.path().parts().len() > 1 {
        return Err(refusal("lists, maps and structures cannot be read; flatten them first"));
    }
    let (mut kind, mut dictionary) = (Kind::Plain, None);
    let mut cells = Reading { file, index, values: Vec::new(), valid: Vec::new() };
    let scale = 10f64.powi(about.type_scale());
    let nanoseconds = matches!(about.logical_type_ref(), Some(LogicalType::Timestamp(t)) if t.unit == TimeUnit::NANOS);
    use {ConvertedType as C, Physical as P};
    let mut dtype = match (about.physical_type(), about.converted_type()) {
        (P::INT32, C::DECIMAL) => cells.floats::<Int32Type>(floats, |&x| Some(f64::from(x) / scale)),
        (P::INT64, C::DECIMAL) => cells.floats::<Int64Type>(floats, |&x| Some(x as f64 / scale)),
        (P::BYTE_ARRAY, C::DECIMAL) => cells.floats::<ByteArrayType>(floats, |x| Some(unscaled(x.data())? / scale)),
        (_, C::DECIMAL) => cells.floats::<FixedLenByteArrayType>(floats, |x| Some(unscaled(x.data())? / scale)),
        (P::FLOAT, _) => cells.floats::<FloatType>(floats, |&x| Some(x.into())),
        (P::DOUBLE, _) => cells.floats::<DoubleType>(floats, |&x| Some(x)),
        (P::FIXED_LEN_BYTE_ARRAY, _) if about.logical_type_ref() == Some(&LogicalType::Float16) => {
            cells.floats::<FixedLenByteArrayType>(floats, |x| {
                Some(half::f16::from_le_bytes(*x.data().first_chunk()?).into())
            })
        }
        (P::FIXED_LEN_BYTE_ARRAY, _) => Err(refusal("binary values cannot be read")),
        (P::BOOLEAN, _) => cells.fill::<BoolType>(DType::Bool, 0, |&x| Some(x.into())),
        (P::INT32, C::UINT_32) => cells.fill::<Int32Type>(DType::I64, 0, |&x| Some(x.cast_unsigned().into())),
        (P::INT32, converted) => {
            kind = if converted == C::DATE { Kind::Date } else { kind };
            cells.fill::<Int32Type>(DType::I32, 0, |&x| Some(x as u64))
        }
        (P::INT64, C::UINT_64) => cells.fill::<Int64Type>(DType::I64, 0, |&x| u64::try_from(x).ok()),
        (P::INT64, converted) => {
            let is_time = nanoseconds || matches!(converted, C::TIMESTAMP_MILLIS | C::TIMESTAMP_MICROS);
            kind = if is_time { Kind::Time } else { kind };
            let (times, over) =
                (if converted == C::TIMESTAMP_MILLIS { 1000 } else { 1 }, if nanoseconds { 1000 } else { 1 });
            cells.fill::<Int64Type>(DType::I64, 0, |x| Some(x.checked_mul(times)?.div_euclid(over) as u64))
        }
        (P::INT96, _) => {
            kind = Kind::Time;
            cells.fill::<Int96Type>(DType::I64, 0, |x| Some(x.to_micros() as u64))
        }
        (P::BYTE_ARRAY, _) => {
            let dictionary = dictionary.insert(Dictionary::default());
            cells.fill::<ByteArrayType>(DType::I32, u64::MAX, |x| Some(dictionary.code(x.as_utf8().ok()?) as u64))
        }
    }?;
    let Reading { mut values, valid, .. } = cells;
    let narrow = |bytes: &[u8; 8]| i32::try_from(i64::from_le_bytes(*bytes));
    if let Some(dictionary) = dictionary {
        kind = dictionary.finish(&mut values);
    } else if (&kind, dtype) == (&Kind::Plain, DType::I64) && values.as_chunks().0.iter().all(|x| narrow(x).is_ok()) {
        (dtype, values) =
            (DType::I32, values.as_chunks().0.iter().flat_map(narrow).flat_map(i32::to_le_bytes).collect());
    }
    let rows = valid.len();
    let tensor = |dtype, bytes: Vec<u8>| Tensor::from_bytes(dtype, [rows], bytes).map_err(refusal);
    let valid = valid.contains(&0).then(|| tensor(DType::Bool, valid)).transpose()?;
    Column::new(about.name(), kind, tensor(dtype, values)?, valid).map_err(|error| refusal(error.cause))
}

pub(super) fn read(bytes: &Bytes, options: &Options) -> Result<Vec<Column>, String> {
    let read = || {
        let file =
            SerializedFileReader::new(bytes::Bytes::from_owner(bytes.clone())).map_err(|cause| cause.to_string())?;
        let about = file.metadata().file_metadata();
        let (rows, columns) = (about.num_rows() as u64, about.schema_descr().columns());
        if columns.len() > MAX_COLUMNS || rows.saturating_mul(columns.len() as u64) > MAX_CELLS {
            return Err(format!("{rows} rows of {} columns pass the limit of {MAX_CELLS} cells", columns.len()));
        }
        let named = |index: usize, cause| format!("column {:?}: {cause}", columns[index].path().parts()[0]);
        (0..columns.len())
            .map(|index| column(&file, index, options.floats()).map_err(|cause| named(index, cause)))
            .collect()
    };
    // The decoders index by what the file says.
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err("its pages are damaged".into()))
}

fn field(column: &Column) -> Result<Type> {
    let (physical, logical) = match (&column.kind, column.values.dtype()) {
        (Kind::Text(_), _) => (Physical::BYTE_ARRAY, Some(LogicalType::String)),
        (Kind::Date, _) => (Physical::INT32, Some(LogicalType::Date)),
        (Kind::Time, _) => (Physical::INT64, Some(LogicalType::timestamp(false, TimeUnit::MICROS))),
        (_, DType::Bool) => (Physical::BOOLEAN, None),
        (_, DType::F64) => (Physical::DOUBLE, None),
        (_, dtype) if dtype.is_float() => (Physical::FLOAT, None),
        (_, DType::U64) => (Physical::INT64, Some(LogicalType::integer(64, false))),
        (_, DType::I64 | DType::U32) => (Physical::INT64, None),
        _ => (Physical::INT32, None),
    };
    let field = Type::primitive_type_builder(&column.name, physical);
    field.with_logical_type(logical).with_repetition(Repetition::OPTIONAL).build()
}

fn put<T: DataType>(
    writer: &mut SerializedColumnWriter<'_>,
    levels: &[i16],
    values: impl IntoIterator<Item = T::T>,
) -> Result<usize> {
    let values: Vec<_> = values.into_iter().zip(levels).filter(|(_, level)| **level == 1).map(|pair| pair.0).collect();
    writer.typed::<T>().write_batch(&values, Some(levels), None)
}

pub(super) fn write(out: &mut dyn Write, table: &Table) -> Result<()> {
    let fields = table.columns.iter().map(|column| field(column).map(Into::into)).collect::<Result<Vec<_>>>()?;
    let schema = Type::group_type_builder("table").with_fields(fields.clone()).build()?;
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut file = SerializedFileWriter::new(Vec::new(), schema.into(), properties.into())?;
    for start in (0..table.rows()).step_by(GROUP_ROWS) {
        let (rows, mut group) = (start..table.rows().min(start + GROUP_ROWS), file.next_row_group()?);
        for (column, field) in table.columns.iter().zip(&fields) {
            let mut writer = group.next_column()?.ok_or_else(|| refusal("the schema lacks a column"))?;
            let (dtype, levels): (_, Vec<_>) =
                (column.values.dtype(), rows.clone().map(|row| column.holds(row).into()).collect());
            let bytes = column.values.bytes().slice(rows.start * dtype.bytes()..rows.end * dtype.bytes());
            let part = Tensor::from_bytes(dtype, [rows.len()], bytes.clone()).map_err(refusal)?;
            let text = |row| ByteArray::from(column.cell(row).unwrap_or_default().into_bytes());
            let (to, longs) = (&mut writer, bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)));
            match field.get_physical_type() {
                Physical::BYTE_ARRAY => put::<ByteArrayType>(to, &levels, rows.clone().map(text)),
                Physical::BOOLEAN => put::<BoolType>(to, &levels, bytes.iter().map(|&byte| byte != 0)),
                Physical::DOUBLE => put::<DoubleType>(to, &levels, part.to_f64()),
                Physical::FLOAT => put::<FloatType>(to, &levels, part.to_f32()),
                Physical::INT64 if dtype.bytes() == 8 => put::<Int64Type>(to, &levels, longs),
                Physical::INT64 => put::<Int64Type>(to, &levels, part.to_i64()),
                _ => put::<Int32Type>(to, &levels, part.to_i32()),
            }?;
            writer.close()?;
        }
        group.close()?;
    }
    Ok(out.write_all(&file.into_inner()?)?)
}
