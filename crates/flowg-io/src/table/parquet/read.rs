//! Reading Parquet's flat columns, each in its own type.

use std::panic::{AssertUnwindSafe, catch_unwind};

use flowg_ir::{Bytes, DType, Tensor};
use parquet::basic::{ConvertedType, LogicalType, TimeUnit, Type as Physical};
use parquet::column::reader::get_typed_column_reader;
use parquet::data_type::{
    BoolType, ByteArrayType, DataType, DoubleType, FixedLenByteArrayType, FloatType, Int32Type, Int64Type, Int96,
    Int96Type,
};
use parquet::errors::Result;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::ColumnDescriptor;

use super::arrow::Remarks;
use super::{categories, decimal, refusal};
use crate::table::dictionary::Dictionary;
use crate::table::style::{Annotation, Declared, Unit};
use crate::table::{Clock, Column, Kind, MAX_COLUMNS, Options, Style, Zone};

/// The most cells that a file may unpack to.
const MAX_CELLS: u64 = 1 << 31;
const BATCH_ROWS: usize = 1 << 14;
/// The Julian day of 1970-01-01.
const EPOCH_DAY: i128 = 2_440_588;

/// What a column's cells are in memory.
type Values = (Kind, DType, Vec<u8>);

/// One column of a file, on its way to memory.
struct Reading<'a> {
    file: &'a dyn FileReader,
    index: usize,
    valid: Vec<u8>,
}

impl Reading<'_> {
    /// Visits every cell. `visit` gives `None` for one that it cannot take.
    fn walk<T: DataType>(&mut self, mut visit: impl FnMut(Option<&T::T>) -> Option<()>) -> Result<()> {
        let (mut levels, mut values) = (Vec::new(), Vec::new());
        let rows = self.file.metadata().file_metadata().num_rows() as usize;
        for group in 0..self.file.num_row_groups() {
            let mut reader =
                get_typed_column_reader::<T>(self.file.get_row_group(group)?.get_column_reader(self.index)?);
            while let (count @ 1.., ..) = reader.read_records(BATCH_ROWS, Some(&mut levels), None, &mut values)? {
                levels.resize(count, 1);
                let mut values = values.drain(..);
                for level in levels.drain(..) {
                    let taken = if level == 0 { visit(None) } else { values.next().and_then(|x| visit(Some(&x))) };
                    self.valid.push(u8::from(level != 0));
                    let row = self.valid.len();
                    taken.ok_or_else(|| refusal(format!("row {row} is too large for its type, or is no text")))?;
                }
                if self.valid.len() > rows {
                    return Err(refusal("it has more rows than the file says"));
                }
            }
        }
        Ok(())
    }

    /// Each cell as the low bytes of what `bits` makes of it.
    fn plain<T: DataType>(&mut self, dtype: DType, bits: impl Fn(&T::T) -> Option<u64>) -> Result<Values> {
        let (empty, mut bytes) = (crate::float_bits(dtype, f64::NAN).unwrap_or(0), Vec::new());
        self.walk::<T>(|cell| {
            bytes.extend_from_slice(&cell.map_or(Some(empty), &bits)?.to_le_bytes()[..dtype.bytes()]);
            Some(())
        })?;
        Ok((Kind::Plain, dtype, bytes))
    }

    fn wide<T: DataType>(&mut self, value: impl Fn(&T::T) -> Option<i128>) -> Result<Vec<Option<i128>>> {
        let mut cells = Vec::new();
        self.walk::<T>(|cell| {
            cells.push(if let Some(cell) = cell { Some(value(cell)?) } else { None });
            Some(())
        })?;
        Ok(cells)
    }

    fn texts(&mut self) -> Result<Values> {
        let (mut dictionary, mut codes) = (Dictionary::default(), Vec::new());
        self.walk::<ByteArrayType>(|cell| {
            codes.extend(cell.map_or(Some(-1), |cell| Some(dictionary.code(cell.as_utf8().ok()?)))?.to_le_bytes());
            Some(())
        })?;
        Ok((dictionary.finish(&mut codes, false), DType::I32, codes))
    }

    fn unscaled(&mut self, physical: Physical) -> Result<Vec<Option<i128>>> {
        match physical {
            Physical::INT32 => self.wide::<Int32Type>(|&x| Some(x.into())),
            Physical::INT64 => self.wide::<Int64Type>(|&x| Some(x.into())),
            Physical::BYTE_ARRAY => self.wide::<ByteArrayType>(|x| decimal::from_bytes(x.data())),
            _ => self.wide::<FixedLenByteArrayType>(|x| decimal::from_bytes(x.data())),
        }
    }

    fn times(&mut self, physical: Physical, unit: Unit, zone: Option<Zone>) -> Result<Values> {
        let of_day = |x: &Int96| i128::from(x.data()[0]) | i128::from(x.data()[1]) << 32;
        let cells = match physical {
            Physical::INT96 => self.wide::<Int96Type>(|x| {
                Some((i128::from(x.data()[2].cast_signed()) - EPOCH_DAY) * 86_400_000_000_000 + of_day(x))
            })?,
            _ => self.wide::<Int64Type>(|&x| Some(i128::from(x) * i128::from(unit.nanoseconds())))?,
        };
        let nanoseconds = cells.iter().flatten().any(|time| time % 1000 != 0);
        let count = |time: &Option<i128>| i64::try_from(time.unwrap_or(0) / if nanoseconds { 1 } else { 1000 });
        let counts = cells.iter().map(|time| count(time).map(i64::to_le_bytes)).collect::<Result<Vec<_>, _>>();
        let counts = counts.map_err(|_| refusal("a time is too far from 1970 for 64 bits"))?;
        Ok((Kind::Time(Clock { nanoseconds, zone }), DType::I64, counts.into_flattened()))
    }

    fn numbers(&mut self, about: &ColumnDescriptor) -> Result<Values> {
        use {ConvertedType as C, Physical as P};
        match (about.physical_type(), about.converted_type()) {
            (P::BOOLEAN, _) => self.plain::<BoolType>(DType::Bool, |&x| Some(x.into())),
            (P::FLOAT, _) => self.plain::<FloatType>(DType::F32, |x| Some(x.to_bits().into())),
            (P::DOUBLE, _) => self.plain::<DoubleType>(DType::F64, |x| Some(x.to_bits())),
            (P::INT64, C::UINT_64) => self.plain::<Int64Type>(DType::U64, |&x| Some(x as u64)),
            (P::INT64, _) => self.plain::<Int64Type>(DType::I64, |&x| Some(x as u64)),
            (P::INT32, converted) => {
                let dtype = match converted {
                    C::INT_8 => DType::I8,
                    C::INT_16 => DType::I16,
                    C::UINT_8 => DType::U8,
                    C::UINT_16 => DType::U16,
                    C::UINT_32 => DType::U32,
                    _ => DType::I32,
                };
                let (kind, dtype, bytes) = self.plain::<Int32Type>(dtype, |&x| Some(x as u64))?;
                Ok((if converted == C::DATE { Kind::Date } else { kind }, dtype, bytes))
            }
            _ if about.logical_type_ref() == Some(&LogicalType::Float16) => self
                .plain::<FixedLenByteArrayType>(DType::F16, |x| {
                    Some(u16::from_le_bytes(*x.data().first_chunk()?).into())
                }),
            _ => Err(refusal("binary values cannot be read")),
        }
    }
}

/// What a column's type says beyond its values, and whether its times are in UTC.
fn annotation(about: &ColumnDescriptor) -> Result<(Annotation, bool)> {
    use ConvertedType as C;
    let unit = |unit: &TimeUnit| match unit {
        TimeUnit::MILLIS => Unit::Milli,
        TimeUnit::MICROS => Unit::Micro,
        TimeUnit::NANOS => Unit::Nano,
    };
    let digits = |count: i32| u8::try_from(count).map_err(|_| refusal(format!("a decimal cannot have {count} digits")));
    let annotation = match (about.logical_type_ref(), about.converted_type()) {
        (Some(LogicalType::Timestamp(own)), _) => {
            return Ok((Annotation::Timestamp(unit(&own.unit)), own.is_adjusted_to_u_t_c));
        }
        (_, C::TIMESTAMP_MILLIS) => return Ok((Annotation::Timestamp(Unit::Milli), true)),
        (_, C::TIMESTAMP_MICROS) => return Ok((Annotation::Timestamp(Unit::Micro), true)),
        (Some(LogicalType::Time(own)), _) => {
            Annotation::TimeOfDay { unit: unit(&own.unit), is_utc: own.is_adjusted_to_u_t_c }
        }
        (_, C::TIME_MILLIS) => Annotation::TimeOfDay { unit: Unit::Milli, is_utc: true },
        (_, C::TIME_MICROS) => Annotation::TimeOfDay { unit: Unit::Micro, is_utc: true },
        (_, C::DECIMAL) => {
            Annotation::Decimal { precision: digits(about.type_precision())?, scale: digits(about.type_scale())? }
        }
        (_, C::JSON) => Annotation::Json,
        (Some(LogicalType::Unknown), _) => Annotation::Null,
        (None, C::NONE) if about.physical_type() == Physical::BYTE_ARRAY => Annotation::Binary,
        _ if about.physical_type() == Physical::INT96 => Annotation::Timestamp(Unit::Nano),
        _ => Annotation::Usual,
    };
    Ok((annotation, false))
}

fn rounded_to_f32(values: &Tensor) -> Result<Tensor> {
    let singles = values.to_f32();
    match values.to_f64().iter().zip(&singles).position(|(own, single)| own.is_finite() && single.is_infinite()) {
        Some(row) => Err(refusal(format!("row {} is too large for f32; read the table with doubles", row + 1))),
        None => Tensor::from_f32(values.shape(), &singles).map_err(refusal),
    }
}

fn column(file: &dyn FileReader, index: usize, remarks: &Remarks, floats: DType) -> Result<Column> {
    let about = file.metadata().file_metadata().schema_descr().column(index);
    if about.max_rep_level() > 0 || about.path().parts().len() > 1 {
        return Err(refusal("lists, maps and structures cannot be read; flatten them first"));
    }
    let ((annotation, is_utc), physical) = (annotation(&about)?, about.physical_type());
    let (mut cells, mut style) = (Reading { file, index, valid: Vec::new() }, Style::default());
    let (kind, dtype, bytes) = match annotation {
        Annotation::Decimal { scale, .. } => {
            style.decimals = Some(scale);
            decimal::values(&cells.unscaled(physical)?, scale, floats == DType::F32)
        }
        Annotation::Timestamp(unit) => {
            let name = is_utc.then(|| remarks.zone_name(index).unwrap_or("UTC"));
            let zone = name.map(|name| Zone::named(name).ok_or_else(|| refusal(format!("there is no zone {name:?}"))));
            cells.times(physical, unit, zone.transpose()?)?
        }
        _ if physical == Physical::BYTE_ARRAY => match cells.texts()? {
            (Kind::Text(words), dtype, mut codes) if remarks.is_ordered(index) => {
                style.is_ordered = true;
                (categories::read(file, index, &words, &mut codes)?, dtype, codes)
            }
            texts => texts,
        },
        _ => cells.numbers(&about)?,
    };
    style.parquet = Some(Box::new(Declared {
        read_as: (dtype, kind.name().into()),
        annotation,
        is_required: about.max_def_level() == 0,
        arrow: remarks.field(index),
        pandas: remarks.pandas(index, about.name()),
    }));
    let rows = cells.valid.len();
    let tensor = |dtype, bytes: Vec<u8>| Tensor::from_bytes(dtype, [rows], bytes).map_err(refusal);
    let (values, valid) = (tensor(dtype, bytes)?, cells.valid.contains(&0).then(|| tensor(DType::Bool, cells.valid)));
    let values = if (dtype, floats) == (DType::F64, DType::F32) { rounded_to_f32(&values)? } else { values };
    let column = Column::new(about.name(), kind, values, valid.transpose()?).map_err(|error| refusal(error.cause))?;
    Ok(column.with_style(style))
}

pub(in crate::table) fn read(bytes: &Bytes, options: &Options) -> Result<Vec<Column>, String> {
    let read = || {
        let file =
            SerializedFileReader::new(bytes::Bytes::from_owner(bytes.clone())).map_err(|cause| cause.to_string())?;
        let about = file.metadata().file_metadata();
        let (rows, columns) = (about.num_rows() as u64, about.schema_descr().columns());
        if columns.len() > MAX_COLUMNS || rows.saturating_mul(columns.len() as u64) > MAX_CELLS {
            return Err(format!("{rows} rows of {} columns pass the limit of {MAX_CELLS} cells", columns.len()));
        }
        let remarks = Remarks::read(about.key_value_metadata().map_or(&[], |entries| entries), columns.len());
        let named = |index: usize, cause| format!("column {:?}: {cause}", columns[index].path().parts()[0]);
        (0..columns.len())
            .map(|index| column(&file, index, &remarks, options.floats()).map_err(|cause| named(index, cause)))
            .collect()
    };
    // The decoders index by what the file says.
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err("its pages are damaged".into()))
}
