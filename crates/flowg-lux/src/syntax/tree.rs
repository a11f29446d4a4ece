//! The syntax tree.

use std::rc::Rc;

use crate::files::Span;

pub(crate) type Name = Rc<str>;
/// An operator, by its spelling.
pub(crate) type Sign = &'static str;

/// The variable that `break` sets. No program can spell it.
pub(crate) const BROKEN: &str = "%broken";

pub(crate) struct Expr {
    pub(crate) span: Span,
    pub(crate) kind: Kind,
}

pub(crate) enum Kind {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Imaginary(f64),
    Text(Vec<Part>),
    Name(Name),
    List(Vec<Expr>),
    Tuple(Vec<Expr>),
    /// A field with no name is a record whose fields are taken over.
    Record(Vec<Argument>),
    Unary(Sign, Box<Expr>),
    Binary(Sign, Box<Expr>, Box<Expr>),
    Call(Box<Expr>, Vec<Argument>),
    Field(Box<Expr>, Name, Span),
    Index(Box<Expr>, Vec<Subscript<Expr>>),
    Block(Block),
    If(Box<Expr>, Block, Block),
    Lambda(Rc<Function>),
    Map(Vec<(Pattern, Expr)>, Block),
}

pub(crate) enum Part {
    Plain(String),
    /// With the number of decimals, if it is given.
    Hole(Expr, Option<u8>),
}

pub(crate) struct Argument {
    pub(crate) name: Option<(Name, Span)>,
    pub(crate) value: Expr,
}

#[derive(Clone)]
pub(crate) enum Subscript<T> {
    At(T),
    /// Start, stop and step.
    Slice([Option<T>; 3]),
    Ellipsis,
}

/// Its value is that of its last statement, if that is an expression.
pub(crate) type Block = Vec<Statement>;

pub(crate) struct Statement {
    pub(crate) span: Span,
    pub(crate) action: Action,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Storage {
    Let,
    Var,
    State,
    Control,
}

pub(crate) enum Action {
    Declare(Storage, Pattern, Option<Annotation>, Expr),
    /// With the operator of a compound assignment.
    Assign(Expr, Option<Sign>, Expr),
    Expr(Expr),
    For(Pattern, Expr, Block),
    While(Expr, Block),
    /// A `while` that changes the length of one of Joule's vectors.
    Peeled(Expr, Block),
    /// `break`, `continue` or `return`, until the parser has rewritten it.
    Jump(Sign, Option<Expr>),
    Function(Rc<Function>),
    Import {
        name: Name,
        path: Option<Expr>,
        sizes: Vec<Argument>,
    },
}

pub(crate) enum Pattern {
    Name(Name),
    Tuple(Vec<Pattern>, Span),
    Record(Vec<(Name, Span)>),
}

pub(crate) struct Annotation {
    pub(crate) span: Span,
    pub(crate) form: Form,
}

pub(crate) enum Form {
    /// An element type, whether any axes may come first, and the lengths of the last.
    Array(Name, bool, Vec<Expr>),
    Tuple(Vec<Annotation>),
    Record(Vec<(Name, Annotation)>),
}

pub(crate) struct Parameter {
    pub(crate) name: Name,
    pub(crate) span: Span,
    pub(crate) annotation: Option<Annotation>,
    pub(crate) default: Option<Expr>,
}

pub(crate) struct Function {
    pub(crate) name: Name,
    pub(crate) span: Span,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) result: Option<Annotation>,
    pub(crate) body: Block,
    pub(crate) role: Role,
    pub(crate) budget: Option<Budget>,
}

/// The most energy that one call may take.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    pub(crate) joules: f64,
    pub(crate) span: Span,
}

pub(crate) enum Role {
    Plain,
    Stage {
        dormant: bool,
        rule: Option<Block>,
    },
    /// An empty body means that only the kernel computes it.
    Kernel {
        source: Expr,
        threads: Option<Expr>,
    },
    Codec(Layout),
}

pub(crate) struct Layout {
    pub(crate) block: Expr,
    pub(crate) bytes: Expr,
    /// Each with its type and its bits.
    pub(crate) fields: Vec<(Name, Annotation, Expr)>,
    pub(crate) decode: Expr,
}

impl Pattern {
    pub(crate) fn names(&self) -> Vec<Name> {
        match self {
            Self::Name(name) => vec![name.clone()],
            Self::Tuple(parts, _) => parts.iter().flat_map(Self::names).collect(),
            Self::Record(fields) => fields.iter().map(|(name, _)| name.clone()).collect(),
        }
    }
}

impl Expr {
    /// The variable that an assignment to this changes.
    pub(crate) fn root(&self) -> Option<&Name> {
        match &self.kind {
            Kind::Name(name) => Some(name),
            Kind::Field(owner, ..) | Kind::Index(owner, _) => owner.root(),
            _ => None,
        }
    }
}

impl Annotation {
    /// The names that stand for element types and lengths.
    pub(crate) fn names(&self) -> Vec<Name> {
        match &self.form {
            Form::Array(dtype, _, lengths) => lengths.iter().filter_map(Expr::root).chain([dtype]).cloned().collect(),
            Form::Tuple(parts) => parts.iter().flat_map(Self::names).collect(),
            Form::Record(fields) => fields.iter().flat_map(|(_, part)| part.names()).collect(),
        }
    }
}
