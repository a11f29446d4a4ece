//! The lowering of each operator. A family of operators is one file with one table.

mod activation;
mod attention;
mod blocks;
mod cast;
mod computed;
mod control;
mod conv;
mod elementwise;
mod generate;
mod index;
mod iteration;
mod linear;
mod loss;
mod microsoft;
mod microsoft_attention;
mod microsoft_quantized;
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
mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

pub(super) use cast::{decode, exact_codes};
use flowg_ir::DType;

use super::Result;
use super::node::{Item, Node};
use crate::error::{refuse, require};
use crate::formula::plus;
use flowg_ir::dims;
use flowg_ir::trace::Expr;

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
    (
        "com.microsoft",
        &[
            blocks::OPERATORS,
            microsoft::OPERATORS,
            microsoft_attention::OPERATORS,
            microsoft_quantized::OPERATORS,
            recurrent::MICROSOFT,
        ],
    ),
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

/// What a lowering sees of half-precision inputs.
#[derive(Clone, Copy, PartialEq)]
enum Width {
    Following,
    Wide,
    Own,
}

/// One row of a table.
#[derive(Clone, Copy)]
pub(super) struct Operator {
    name: &'static str,
    /// The attributes of all its versions, between spaces. Any other could change the result, and is refused.
    attributes: &'static str,
    lowering: Lowering,
    width: Width,
    moves: bool,
}

/// An operator that gives one tensor.
const fn one(name: &'static str, attributes: &'static str, lower: One) -> Operator {
    Operator { name, attributes, lowering: Lowering::One(lower), width: Width::Following, moves: false }
}

/// An operator that gives several tensors.
const fn many(name: &'static str, attributes: &'static str, lower: Many) -> Operator {
    Operator { name, attributes, lowering: Lowering::Many(lower), width: Width::Following, moves: false }
}

/// An operator that may give sequences, optionals or narrow types.
const fn items(name: &'static str, attributes: &'static str, lower: Items) -> Operator {
    Operator { name, attributes, lowering: Lowering::Items(lower), width: Width::Following, moves: false }
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

impl Operator {
    /// Half-precision inputs reach the lowering as f32, and its f32 results are rounded to the first input's type.
    const fn wide(self) -> Self {
        Self { width: Width::Wide, ..self }
    }

    /// Its lowering takes half-precision weights as they are, and sees to its own rounding.
    const fn own_width(self) -> Self {
        Self { width: Width::Own, ..self }
    }

    /// It only rearranges its first input, which may therefore be of a narrow type.
    const fn moves(self) -> Self {
        Self { moves: true, ..self }
    }

    pub(super) fn has_attribute(&self, name: &str) -> bool {
        self.attributes.split(' ').any(|known| known == name)
    }

    /// Whether its f16 inputs go in as f32. Like ONNX Runtime, it rounds no value on its way from node to node, so an
    /// operator that is exact in f16 is widened too if it takes the result of one that was.
    fn widens<'g>(&self, node: &Node<'g>) -> bool {
        let is_unrounded = |item: &Item<'g>| matches!(item, Item::Tensor(x) if node.unrounded(*x).dtype() != x.dtype());
        let follows = !matches!(self.lowering, Lowering::Items(_)) && !self.has_attribute("dtype");
        self.width == Width::Wide || self.width == Width::Following && follows && node.items.iter().any(is_unrounded)
    }

    pub(super) fn lower<'g>(&self, mut node: Node<'g>) -> Result<Vec<Item<'g>>> {
        if let Some((name, _)) =
            node.attributes.iter().find(|(name, _)| !name.starts_with("__") && !self.has_attribute(name))
        {
            refuse!(Unsupported, "attribute {name:?} is not supported");
        }
        let (given, widens) = (node.items.clone(), self.widens(&node));
        let float = |item: &Item<'g>| item.tensor().ok().map(Expr::dtype).filter(|dtype| dtype.is_float());
        let half = given.iter().find_map(float).filter(|&dtype| widens && is_half(dtype));
        for (index, item) in given.iter().enumerate() {
            node.items[index] = match *item {
                Item::Tensor(x) if widens && is_half(x.dtype()) => Item::Tensor(node.unrounded(x).wide()),
                Item::Narrow(_, codes) if self.moves && index == 0 => Item::Tensor(codes),
                _ => continue,
            };
        }
        let restore = |y: Expr<'g>| match (given.first(), half) {
            (Some(&Item::Narrow(narrow, _)), _) if self.moves => Item::Narrow(narrow, y),
            (_, Some(half)) if y.dtype() == DType::F32 => Item::Tensor(node.rounded(y, half)),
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

/// The most iterations or parts that one operator is unrolled to.
const MAX_UNROLLED: i64 = 100_000;

/// A length that a lowering loops over.
fn unrolled(n: &Node<'_>, length: &flowg_ir::Dim) -> Result<usize> {
    let length = n.tracer.fixed(length)?;
    require!(length >= 0, "{length} is no length");
    if length > MAX_UNROLLED {
        refuse!(Unsupported, "it would unroll to {length} steps, past the limit of {MAX_UNROLLED}");
    }
    Ok(length as usize)
}
