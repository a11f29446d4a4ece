//! A walk over protobuf's wire format before the parser sees it.
//!
//! The parser recurses without bound over groups, and its errors do not say where they are. This refuses deep nesting,
//! and names the node or tensor at which a file is damaged.

use onnx_protobuf::Message;

use super::Result;
use crate::error::{Fault, refuse, require};

/// The deepest nesting of messages. A subgraph takes three levels.
const MAX_DEPTH: usize = 64;

/// The messages that hold other messages, or a name.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    Sparse,
    Port,
    Type,
    /// A type whose field 1 is a type.
    Wrapper,
    /// A type whose field 2 is a type.
    Map,
    TensorType,
    /// A message whose field 1 holds leaves.
    List,
    Training,
    Annotation,
    Leaf,
}

impl Kind {
    fn child(self, field: u64) -> Option<Self> {
        use Kind::*;
        Some(match (self, field) {
            (Model, 7) | (Attribute, 6 | 11) | (Training, 1 | 2) => Graph,
            (Model, 20) => Training,
            (Model, 25) => Function,
            (Graph, 1) | (Function, 7) => Node,
            (Graph, 5) | (Attribute, 5 | 10) | (Sparse, 1 | 2) => Tensor,
            (Graph, 15) | (Attribute, 22 | 23) => Sparse,
            (Graph, 11..=13) | (Function, 12) => Port,
            (Graph, 14) => Annotation,
            (Node, 5) | (Function, 11) => Attribute,
            (Port | Map, 2) | (Wrapper, 1) | (Attribute, 14 | 15) => Type,
            (Type, 1 | 8) => TensorType,
            (Type, 4 | 9) => Wrapper,
            (Type, 5) => Map,
            (TensorType, 2) => List,
            (Model, 8 | 14) | (Function, 9 | 14) | (Graph, 16) | (Node, 9) | (Tensor, 3 | 13 | 16) => Leaf,
            (Port, 4) | (List, 1) | (Training, 3 | 4) | (Annotation, 2) => Leaf,
            _ => return None,
        })
    }

    /// What errors call it, and the fields that may hold a name for it.
    fn naming(self) -> Option<(&'static str, &'static [u64])> {
        match self {
            Self::Node => Some(("node", &[2, 3])),
            Self::Tensor => Some(("tensor", &[8])),
            Self::Function => Some(("function", &[1])),
            _ => None,
        }
    }
}

/// One field of a message.
pub(super) struct Field<'a> {
    pub number: u64,
    /// The contents of a field that has a length, as far as the message goes.
    pub contents: Option<&'a [u8]>,
    pub cut_short: bool,
}

fn varint(bytes: &mut &[u8]) -> Result<u64> {
    let Some(last) = bytes.iter().take(10).position(|byte| byte & 0x80 == 0) else {
        refuse!(Malformed, "the file is cut short or damaged");
    };
    let value = bytes[..=last].iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f));
    *bytes = &bytes[last + 1..];
    Ok(value)
}

/// Takes the next field off `bytes`.
pub(super) fn field<'a>(bytes: &mut &'a [u8]) -> Result<Field<'a>> {
    let tag = varint(bytes)?;
    let length = match tag & 7 {
        0 => varint(bytes).map(|_| 0)?,
        1 => 8,
        2 => usize::try_from(varint(bytes)?).unwrap_or(usize::MAX),
        5 => 4,
        _ => refuse!(Malformed, "the file is damaged: it has a field of a kind that ONNX does not use"),
    };
    let (contents, rest) = bytes.split_at(length.min(bytes.len()));
    *bytes = rest;
    Ok(Field { number: tag >> 3, contents: (tag & 7 == 2).then_some(contents), cut_short: contents.len() < length })
}

fn check(mut bytes: &[u8], kind: Kind, depth: usize, cut_short: bool) -> Result<()> {
    require!(depth <= MAX_DEPTH, "messages nest more than {MAX_DEPTH} deep");
    let mut name = None;
    let mut walk = || {
        while !bytes.is_empty() {
            let field = field(&mut bytes)?;
            if !field.cut_short && kind.naming().is_some_and(|(_, fields)| fields.contains(&field.number)) {
                name = field.contents.filter(|name| !name.is_empty()).or(name);
            }
            if let (Some(contents), Some(child)) = (field.contents, kind.child(field.number)) {
                check(contents, child, depth + 1, field.cut_short)?;
            }
            require!(!field.cut_short, "the file is cut short or damaged");
        }
        require!(!cut_short, "the file is cut short or damaged");
        Ok(())
    };
    walk().map_err(|fault: Fault| match (kind.naming(), name) {
        (Some((what, _)), Some(name)) if depth <= 2 => {
            fault.within(format!("{what} {:?}", String::from_utf8_lossy(name)))
        }
        _ => fault,
    })
}

/// Parses a message of the given kind.
pub(super) fn parse<M: Message>(bytes: &[u8], kind: Kind) -> Result<M> {
    require!(bytes.len() <= i32::MAX as usize, "a protobuf file holds at most 2 GiB; larger models use external data");
    check(bytes, kind, 0, false)?;
    M::parse_from_bytes(bytes).map_err(|error| Fault::Malformed(format!("the file is damaged: {error}")))
}
