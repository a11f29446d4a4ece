//! `.pb` files: one `TensorProto`, `SequenceProto` or `OptionalProto`.

use std::io::{self, Write};

use flowg_io::Datum;
use flowg_ir::Tensor;
use onnx_protobuf::{Message, TypeProto, type_proto};
use protobuf::CodedOutputStream;

use super::Result;
use super::tensors::{Element, Store, to_proto};
use super::wire::{self, Kind};
use crate::error::{refuse, require};

// Sequences and optionals number their fields, and the kinds of their contents, alike.
const NAME_FIELD: u32 = 1;
const KIND_FIELD: u32 = 2;
const TENSOR_FIELD: u32 = 3;
const SEQUENCE_FIELD: u32 = 5;
const TENSOR_KIND: i32 = 1;
const SEQUENCE_KIND: i32 = 3;

/// The messages in one field of a sequence or an optional.
fn members(mut bytes: &[u8], number: u32) -> Result<Vec<&[u8]>> {
    let mut members = Vec::new();
    while !bytes.is_empty() {
        let field = wire::field(&mut bytes)?;
        require!(!field.cut_short, "the file is cut short or damaged");
        let expected = [NAME_FIELD, KIND_FIELD, number].map(u64::from).contains(&field.number);
        require!(expected, "it does not hold the sequence or the optional that this input takes");
        members.extend(field.contents.filter(|_| field.number == u64::from(number)));
    }
    Ok(members)
}

/// The three messages cannot be told apart by their bytes, so `declared` says which it is.
pub(super) fn decode(bytes: &[u8], declared: &TypeProto) -> Result<Datum> {
    let tensor = |bytes| Store::new(None).read(&wire::parse(bytes, Kind::Tensor)?);
    match &declared.value {
        Some(type_proto::Value::SequenceType(_)) => {
            let member = |bytes| match tensor(bytes)? {
                (Element::Plain(_), tensor) => Ok(tensor),
                (element, _) => refuse!(Unsupported, "sequences of {element} are not supported"),
            };
            Ok(Datum::Sequence(members(bytes, TENSOR_FIELD)?.into_iter().map(member).collect::<Result<_>>()?))
        }
        Some(type_proto::Value::OptionalType(optional)) => {
            let field = if optional.elem_type.has_sequence_type() { SEQUENCE_FIELD } else { TENSOR_FIELD };
            let member = members(bytes, field)?.pop().map(|bytes| decode(bytes, &optional.elem_type));
            Ok(Datum::Optional(member.transpose()?.map(Box::new)))
        }
        _ => tensor(bytes).map(|(element, tensor)| element.datum(tensor)),
    }
}

pub(super) fn encode(name: &str, datum: &Datum, out: &mut dyn Write) -> io::Result<()> {
    let plain = |tensor: &Tensor| Datum::Tensor(tensor.clone());
    let (kind, field, members) = match datum {
        Datum::Tensor(tensor) => {
            return Ok(to_proto(name, Element::Plain(tensor.dtype()), tensor).write_to_writer(out)?);
        }
        Datum::Narrow(narrow, codes) => {
            return Ok(to_proto(name, Element::Narrow(*narrow), codes).write_to_writer(out)?);
        }
        Datum::Sequence(tensors) => (TENSOR_KIND, TENSOR_FIELD, tensors.iter().map(plain).collect()),
        Datum::Optional(Some(inner)) if matches!(**inner, Datum::Sequence(_)) => {
            (SEQUENCE_KIND, SEQUENCE_FIELD, vec![Datum::clone(inner)])
        }
        Datum::Optional(Some(inner)) => (TENSOR_KIND, TENSOR_FIELD, vec![Datum::clone(inner)]),
        _ => (0, TENSOR_FIELD, vec![]),
    };
    let mut stream = CodedOutputStream::new(out);
    stream.write_string(NAME_FIELD, name)?;
    stream.write_int32(KIND_FIELD, kind)?;
    for member in members {
        let mut bytes = Vec::new();
        encode("", &member, &mut bytes)?;
        stream.write_bytes(field, &bytes)?;
    }
    Ok(stream.flush()?)
}
