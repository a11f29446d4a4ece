//! The small messages of an ONNX model.

use flowg_ir::{DType, Tensor, Type};
use onnx_protobuf::attribute_proto::AttributeType;
use onnx_protobuf::tensor_proto::DataType;
use onnx_protobuf::tensor_shape_proto::{Dimension, dimension};
use onnx_protobuf::{
    AttributeProto, GraphProto, StringStringEntryProto, TensorProto, TensorShapeProto, TypeProto, ValueInfoProto,
    type_proto,
};

/// The field numbers of `AttributeProto.f` and `AttributeProto.i`. This library's schema leaves out a zero there, and
/// the standard's readers then take the operator's default.
const FLOAT_FIELD: u32 = 2;
const INT_FIELD: u32 = 3;

pub(super) fn element(dtype: DType) -> i32 {
    (match dtype {
        DType::Bool => DataType::BOOL,
        DType::I8 => DataType::INT8,
        DType::U8 => DataType::UINT8,
        DType::I16 => DataType::INT16,
        DType::U16 => DataType::UINT16,
        DType::I32 => DataType::INT32,
        DType::U32 => DataType::UINT32,
        DType::I64 => DataType::INT64,
        DType::U64 => DataType::UINT64,
        DType::F16 => DataType::FLOAT16,
        DType::BF16 => DataType::BFLOAT16,
        DType::F32 => DataType::FLOAT,
        DType::F64 => DataType::DOUBLE,
        _ => DataType::UNDEFINED,
    }) as i32
}

/// A tensor without its elements.
pub(super) fn tensor(name: &str, tensor: &Tensor) -> TensorProto {
    let dims = tensor.shape().iter().map(|&length| length as i64).collect();
    TensorProto { name: name.into(), dims, data_type: element(tensor.dtype()), ..Default::default() }
}

pub(super) fn entry(key: &str, value: String) -> StringStringEntryProto {
    StringStringEntryProto { key: key.into(), value, ..Default::default() }
}

/// An input or an output. A symbolic length is named by its expression.
pub(super) fn port(name: &str, ty: &Type) -> ValueInfoProto {
    let dim = ty.shape().iter().map(|dim| {
        let value =
            dim.as_const().map_or_else(|| dimension::Value::DimParam(dim.to_string()), dimension::Value::DimValue);
        Dimension { value: Some(value), ..Default::default() }
    });
    let shape = Some(TensorShapeProto { dim: dim.collect(), ..Default::default() }).into();
    let tensor = type_proto::Tensor { elem_type: element(ty.dtype()), shape, ..Default::default() };
    let ty = TypeProto { value: Some(type_proto::Value::TensorType(tensor)), ..Default::default() };
    ValueInfoProto { name: name.into(), type_: Some(ty).into(), ..Default::default() }
}

fn attribute(name: &str, kind: AttributeType) -> AttributeProto {
    AttributeProto { name: name.into(), type_: kind.into(), ..Default::default() }
}

pub(super) fn int(name: &str, i: i64) -> AttributeProto {
    let mut attribute = AttributeProto { i, ..attribute(name, AttributeType::INT) };
    if i == 0 {
        attribute.special_fields.mut_unknown_fields().add_varint(INT_FIELD, 0);
    }
    attribute
}

pub(super) fn float(name: &str, f: f32) -> AttributeProto {
    let mut attribute = AttributeProto { f, ..attribute(name, AttributeType::FLOAT) };
    if f == 0.0 {
        attribute.special_fields.mut_unknown_fields().add_fixed32(FLOAT_FIELD, 0);
    }
    attribute
}

pub(super) fn ints(name: &str, values: impl IntoIterator<Item = usize>) -> AttributeProto {
    AttributeProto {
        ints: values.into_iter().map(|value| value as i64).collect(),
        ..attribute(name, AttributeType::INTS)
    }
}

pub(super) fn text(name: &str, value: &str) -> AttributeProto {
    AttributeProto { s: value.into(), ..attribute(name, AttributeType::STRING) }
}

pub(super) fn graph(name: &str, graph: GraphProto) -> AttributeProto {
    AttributeProto { g: Some(graph).into(), ..attribute(name, AttributeType::GRAPH) }
}
