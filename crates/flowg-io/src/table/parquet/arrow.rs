//! What Arrow and pandas keep in a Parquet file's metadata: the names of zones, and types that Parquet lacks.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flowg_ir::DType;
use parquet::file::metadata::KeyValue;
use polars_arrow_format::ipc::planus::{self, ReadAsRoot};
use polars_arrow_format::ipc::{self, Field, Type};
use serde_json::{Value, json};

use crate::table::style::{Declared, Unit};
use crate::table::{Column, Kind, Zone, date};

const SCHEMA_KEY: &str = "ARROW:schema";
const PANDAS_KEY: &str = "pandas";
/// What stands before the length of a message, in all but the oldest files.
const CONTINUATION: [u8; 4] = [0xff; 4];

/// What the metadata says of each column.
#[derive(Default)]
pub(super) struct Remarks {
    fields: Vec<Field>,
    pandas: Value,
}

/// A field without its children, which a flat column does not have.
fn flat(field: ipc::FieldRef<'_>) -> planus::Result<Field> {
    Ok(Field {
        name: field.name()?.map(Into::into),
        nullable: field.nullable()?,
        type_: field.type_()?.map(TryInto::try_into).transpose()?,
        dictionary: field.dictionary()?.map(TryInto::try_into).transpose()?.map(Box::new),
        ..Field::default()
    })
}

fn fields(encoded: &str, count: usize) -> Option<Vec<Field>> {
    let bytes = STANDARD.decode(encoded).ok()?;
    let message = ipc::MessageRef::read_as_root(bytes.strip_prefix(&CONTINUATION).unwrap_or(&bytes).get(4..)?).ok()?;
    let ipc::MessageHeaderRef::Schema(schema) = message.header().ok()?? else { return None };
    let fields = schema.fields().ok()?.filter(|fields| fields.len() == count)?;
    fields.iter().map(|field| field.and_then(flat).ok()).collect()
}

impl Remarks {
    /// For a file of `count` columns. What cannot be read is left out, as other readers leave it.
    pub(super) fn read(metadata: &[KeyValue], count: usize) -> Self {
        let find = |key: &str| metadata.iter().find(|entry| entry.key == key)?.value.as_deref();
        Self {
            fields: find(SCHEMA_KEY).and_then(|encoded| fields(encoded, count)).unwrap_or_default(),
            pandas: find(PANDAS_KEY).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default(),
        }
    }

    pub(super) fn zone_name(&self, column: usize) -> Option<&str> {
        let Some(Type::Timestamp(timestamp)) = &self.fields.get(column)?.type_ else { return None };
        timestamp.timezone.as_deref().filter(|name| !name.is_empty())
    }

    pub(super) fn is_ordered(&self, column: usize) -> bool {
        self.fields.get(column).and_then(|field| field.dictionary.as_ref()).is_some_and(|own| own.is_ordered)
    }

    pub(super) fn field(&self, column: usize) -> Option<Value> {
        serde_json::to_value(self.fields.get(column)?).ok()
    }

    /// A column's entry, and whether it is an index.
    pub(super) fn pandas(&self, column: usize, name: &str) -> Option<(Value, bool)> {
        let entry = Some(&self.pandas["columns"][column]).filter(|entry| entry["field_name"] == name)?;
        let is_index = self.pandas["index_columns"].as_array().is_some_and(|names| names.iter().any(|own| own == name));
        Some((entry.clone(), is_index))
    }
}

/// Parquet has one zone for a column, so offsets that change with no name for them become UTC.
fn zone_name(zone: &Zone) -> String {
    let offset = Some(zone.offset(0)).filter(|&offset| zone.changes().is_empty() && offset != 0 && offset % 60 == 0);
    zone.name().map(Into::into).or_else(|| offset.and_then(date::spell_offset)).unwrap_or("UTC".into())
}

fn usual_type(column: &Column, unit: Unit) -> Type {
    let float = |precision| Type::FloatingPoint(Box::new(ipc::FloatingPoint { precision }));
    match (&column.kind, column.values.dtype()) {
        (Kind::Text(_), _) => Type::Utf8(Box::default()),
        (Kind::Date, _) => Type::Date(Box::new(ipc::Date { unit: ipc::DateUnit::Day })),
        (Kind::Time(clock), _) => {
            let unit = match unit {
                Unit::Milli => ipc::TimeUnit::Millisecond,
                Unit::Micro => ipc::TimeUnit::Microsecond,
                Unit::Nano => ipc::TimeUnit::Nanosecond,
            };
            Type::Timestamp(Box::new(ipc::Timestamp { unit, timezone: clock.zone.as_ref().map(zone_name) }))
        }
        (_, DType::Bool) => Type::Bool(Box::default()),
        (_, DType::F16) => float(ipc::Precision::Half),
        (_, DType::F64) => float(ipc::Precision::Double),
        (_, dtype) if dtype.is_float() => float(ipc::Precision::Single),
        (_, dtype) => {
            Type::Int(Box::new(ipc::Int { bit_width: 8 * dtype.bytes() as i32, is_signed: dtype.is_signed() }))
        }
    }
}

fn field(column: &Column, declared: &Declared) -> Field {
    let unit = declared.annotation.unit();
    let own = declared.arrow.clone().filter(|_| !matches!(column.kind, Kind::Time(_)));
    let mut field: Field = own.and_then(|own| serde_json::from_value(own).ok()).unwrap_or_default();
    field.type_.get_or_insert_with(|| usual_type(column, unit));
    let categories = super::categories::of(column);
    if let Some(words) = categories {
        let bit_width = [8, 16].into_iter().find(|bits| words.len() < 1 << (bits - 1)).unwrap_or(32);
        field.dictionary.get_or_insert_default().index_type = Some(Box::new(ipc::Int { bit_width, is_signed: true }));
    }
    field.dictionary.iter_mut().for_each(|dictionary| dictionary.is_ordered = categories.is_some());
    Field { name: Some(column.name.clone()), nullable: !declared.is_required, children: Some(Vec::new()), ..field }
}

fn pandas(columns: &[(&Column, Declared)]) -> Option<String> {
    let (mut entries, mut indices) = (Vec::new(), Vec::new());
    for (column, declared) in columns {
        // Under another name it is another column.
        if let Some((entry, is_index)) = declared.pandas.as_ref().filter(|own| own.0["field_name"] == *column.name) {
            entries.push(entry);
            indices.extend(is_index.then_some(&column.name));
        }
    }
    (!entries.is_empty())
        .then(|| json!({"index_columns": indices, "column_indexes": [], "columns": entries}).to_string())
}

/// The metadata for a file of these columns.
pub(super) fn metadata(columns: &[(&Column, Declared)]) -> Vec<KeyValue> {
    let pandas = pandas(columns);
    let schema = ipc::Schema {
        fields: Some(columns.iter().map(|(column, declared)| field(column, declared)).collect()),
        custom_metadata: pandas
            .clone()
            .map(|text| vec![ipc::KeyValue { key: Some(PANDAS_KEY.into()), value: Some(text) }]),
        ..ipc::Schema::default()
    };
    let header = Some(ipc::MessageHeader::Schema(Box::new(schema)));
    let message = ipc::Message { version: ipc::MetadataVersion::V5, header, body_length: 0, custom_metadata: None };
    let mut bytes = planus::Builder::new().finish(&message, None).to_vec();
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    let encoded = STANDARD.encode([&CONTINUATION[..], &(bytes.len() as u32).to_le_bytes(), &bytes].concat());
    let pandas = pandas.map(|text| KeyValue::new(PANDAS_KEY.into(), text));
    pandas.into_iter().chain([KeyValue::new(SCHEMA_KEY.into(), encoded)]).collect()
}
