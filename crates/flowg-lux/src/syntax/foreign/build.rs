//! Short ways to make Lux's tree. A name that starts with `%` is the parser's, and no program can spell it.

use crate::files::Span;
use crate::syntax::tree::{
    Action, Argument, Block, Expr, Function, Kind, Name, Parameter, Part, Pattern, Role, Statement, Storage,
};

pub(crate) fn name(span: Span, name: &str) -> Expr {
    Expr { span, kind: Kind::Name(name.into()) }
}

pub(crate) fn text(span: Span, text: &str) -> Expr {
    Expr { span, kind: Kind::Text(vec![Part::Plain(text.into())]) }
}

pub(crate) fn truth(span: Span, value: bool) -> Expr {
    Expr { span, kind: Kind::Bool(value) }
}

pub(crate) fn int(span: Span, value: i64) -> Expr {
    Expr { span, kind: Kind::Int(value) }
}

pub(crate) fn none(span: Span) -> Expr {
    Expr { span, kind: Kind::None }
}

/// The value of what has jumped away, or is yet to be set.
pub(crate) fn unset(span: Span) -> Expr {
    name(span, "%unset")
}

pub(crate) fn list(span: Span, items: impl IntoIterator<Item = Expr>) -> Expr {
    Expr { span, kind: Kind::List(items.into_iter().collect()) }
}

pub(crate) fn record(span: Span, fields: impl IntoIterator<Item = (Name, Expr)>) -> Expr {
    let fields = fields.into_iter().map(|(name, value)| Argument { name: Some((name, span)), value });
    Expr { span, kind: Kind::Record(fields.collect()) }
}

pub(crate) fn field(owner: Expr, name: &str) -> Expr {
    let span = owner.span;
    Expr { span, kind: Kind::Field(owner.into(), name.into(), span) }
}

pub(crate) fn not(x: Expr) -> Expr {
    Expr { span: x.span, kind: Kind::Unary("!", x.into()) }
}

pub(crate) fn binary(span: Span, sign: &'static str, a: Expr, b: Expr) -> Expr {
    Expr { span, kind: Kind::Binary(sign, a.into(), b.into()) }
}

pub(crate) fn call(span: Span, callee: Expr, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    let arguments = arguments.into_iter().map(|value| Argument { name: None, value });
    Expr { span, kind: Kind::Call(callee.into(), arguments.collect()) }
}

/// A call of a function that the language's prelude sees.
pub(crate) fn prelude(span: Span, function: &str, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    call(span, name(span, &format!("%{function}")), arguments)
}

pub(crate) fn block(span: Span, statements: impl IntoIterator<Item = Statement>) -> Expr {
    Expr { span, kind: Kind::Block(statements.into_iter().collect()) }
}

pub(crate) fn branch(span: Span, condition: Expr, then: Block, otherwise: Block) -> Expr {
    Expr { span, kind: Kind::If(condition.into(), then, otherwise) }
}

pub(crate) fn evaluate(value: Expr) -> Statement {
    Statement { span: value.span, action: Action::Expr(value) }
}

pub(crate) fn constant(name: &str, value: Expr) -> Statement {
    Statement { span: value.span, action: Action::Declare(Storage::Let, Pattern::Name(name.into()), None, value) }
}

pub(crate) fn variable(name: &str, value: Expr) -> Statement {
    Statement { span: value.span, action: Action::Declare(Storage::Var, Pattern::Name(name.into()), None, value) }
}

pub(crate) fn assign(place: Expr, value: Expr) -> Statement {
    Statement { span: value.span, action: Action::Assign(place, None, value) }
}

pub(crate) fn jump(span: Span, sign: &'static str, value: Option<Expr>) -> Statement {
    Statement { span, action: Action::Jump(sign, value) }
}

/// A loop whose counter is `counter`.
pub(crate) fn count(span: Span, counter: &str, source: Expr, body: Block) -> Statement {
    Statement { span, action: Action::For(Pattern::Name(counter.into()), source, body) }
}

pub(crate) fn parameter(span: Span, name: Name) -> Parameter {
    Parameter { name, span, annotation: None, default: None }
}

pub(crate) fn function(span: Span, name: Name, parameters: Vec<Parameter>, body: Block) -> Function {
    Function { name, span, parameters, result: None, body, role: Role::Plain, budget: None }
}

pub(crate) fn lambda(span: Span, parameters: Vec<Parameter>, body: Block) -> Expr {
    Expr { span, kind: Kind::Lambda(function(span, "the function".into(), parameters, body).into()) }
}
