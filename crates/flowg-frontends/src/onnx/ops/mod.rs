//! The lowering of each operator. A family of operators is one file with one table.

mod attention;
mod cast;
mod computed;
mod control;
mod conv;
mod elementwise;
mod generate;
mod index;
mod linear;
mod loss;
mod microsoft;
mod microsoft_attention;
mod norm;
mod pool;
mod quantize;
mod recurrent;
mod reduce;
mod resize;
mod sample;
mod search;
mod sequence;
mod shape;
mod signal;
mod slice;
mod transcendental;
mod turns;
mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

pub(super) use cast::{decode, exact_codes};
use flowg_ir::DType;

use super::Result;
use super::node::{Item, Node};
use crate::draft::{Expr, dims};
use crate::error::{refuse, require};
use crate::formula::plus;

const DOMAINS: &[(&str, &[&[Operator]])] = &[
    (
        "",
        &[
            attention::OPERATORS,
            cast::OPERATORS,
            control::OPERATORS,
            conv::OPERATORS,
            elementwise::OPERATORS,
            generate::OPERATORS,
            index::OPERATORS,
            linear::OPERATORS,
            loss::OPERATORS,
            norm::OPERATORS,
            pool::OPERATORS,
            quantize::OPERATORS,
            recurrent::OPERATORS,
            reduce::OPERATORS,
            resize::OPERATORS,
            sample::OPERATORS,
            search::OPERATORS,
            sequence::OPERATORS,
            shape::OPERATORS,
            signal::OPERATORS,
            slice::OPERATORS,
            transcendental::OPERATORS,
            microsoft::WITHOUT_DOMAIN,
        ],
    ),
    ("ai.onnx.preview", &[attention::PREVIEW]),
    ("com.microsoft", &[microsoft::OPERATORS, microsoft_attention::OPERATORS]),
];

type One = for<'g> fn(&Node<'g>) -> Result<Expr<'g>>;
type Many = for<'g> fn(&Node<'g>) -> Result<Vec<Expr<'g>>>;
type Items = for<'g> fn(&Node<'g>) -> Result<Vec<Item<'g>>>;

#[derive(Clone, Copy)]
enum Lowering {
    One(One),
    Many(Many),
    Items(Items),
}

/// One row of a table.
#[derive(Clone, Copy)]
pub(super) struct Operator {
    name: &'static str,
    /// The attributes of all its versions, between spaces. Any other could change the result, and is refused.
    attributes: &'static str,
    lowering: Lowering,
    wide: bool,
    moves: bool,
}

/// An operator that gives one tensor.
const fn one(name: &'static str, attributes: &'static str, lower: One) -> Operator {
    Operator { name, attributes, lowering: Lowering::One(lower), wide: false, moves: false }
}

/// An operator that gives several tensors.
const fn many(name: &'static str, attributes: &'static str, lower: Many) -> Operator {
    Operator { name, attributes, lowering: Lowering::Many(lower), wide: false, moves: false }
}

/// An operator that may give sequences, optionals or narrow types.
const fn items(name: &'static str, attributes: &'static str, lower: Items) -> Operator {
    Operator { name, attributes, lowering: Lowering::Items(lower), wide: false, moves: false }
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

impl Operator {
    /// Half-precision inputs reach the lowering as f32, and its f32 results are rounded to the first input's type.
    const fn wide(self) -> Self {
        Self { wide: true, ..self }
    }

    /// It only rearranges its first input, which may therefore be of a narrow type.
    const fn moves(self) -> Self {
        Self { moves: true, ..self }
    }

    pub(super) fn lower<'g>(&self, mut node: Node<'g>) -> Result<Vec<Item<'g>>> {
        let known = |name: &str| name.starts_with("__") || self.attributes.split(' ').any(|known| known == name);
        if let Some((name, _)) = node.attributes.iter().find(|(name, _)| !known(name)) {
            refuse!(Unsupported, "attribute {name:?} is not supported");
        }
        let first = node.item(0);
        for (index, item) in node.items.iter_mut().enumerate() {
            match item {
                Item::Tensor(x) if self.wide && is_half(x.dtype()) => *x = x.wide(),
                Item::Narrow(_, codes) if self.moves && index == 0 => *item = Item::Tensor(*codes),
                _ => {}
            }
        }
        let restore = |y: Expr<'g>| match first {
            Item::Tensor(x) if self.wide && is_half(x.dtype()) && y.dtype() == DType::F32 => {
                Item::Tensor(y.cast(x.dtype()))
            }
            Item::Narrow(narrow, _) if self.moves => Item::Narrow(narrow, y),
            _ => Item::Tensor(y),
        };
        match self.lowering {
            Lowering::One(lower) => Ok(vec![restore(lower(&node)?)]),
            Lowering::Many(lower) => Ok(lower(&node)?.into_iter().map(restore).collect()),
            Lowering::Items(lower) => lower(&node),
        }
    }
}

pub(super) fn find(domain: &str, name: &str) -> Option<Operator> {
    static BY_DOMAIN: LazyLock<HashMap<&str, HashMap<&str, Operator>>> = LazyLock::new(|| {
        let index = |tables: &[&[Operator]]| tables.concat().into_iter().map(|row| (row.name, row)).collect();
        DOMAINS.iter().map(|(domain, tables)| (*domain, index(tables))).collect()
    });
    BY_DOMAIN.get(domain)?.get(name).copied()
}

/// The most turns or parts that one operator is unrolled to.
const MAX_UNROLLED: i64 = 100_000;

/// A length that a lowering loops over.
fn unrolled(n: &Node<'_>, length: &flowg_ir::Dim) -> Result<usize> {
    let length = n.draft.fixed(length)?;
    require!(length >= 0, "{length} is no length");
    if length > MAX_UNROLLED {
        refuse!(Unsupported, "it would unroll to {length} steps, past the limit of {MAX_UNROLLED}");
    }
    Ok(length as usize)
}
