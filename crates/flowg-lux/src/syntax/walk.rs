//! Questions about all of a tree.

use std::collections::BTreeSet;

use super::tree::{Action, Expr, Function, Kind, Name, Part, Statement, Subscript};

/// The functions that change the element which their first argument names.
pub(crate) const ATOMICS: [&str; 5] = ["atomic_add", "atomic_min", "atomic_max", "atomic_swap", "compare_swap"];

#[derive(Clone, Copy)]
pub(crate) enum Item<'t> {
    Expr(&'t Expr),
    Statement(&'t Statement),
}

/// Visits `roots` and all below them, with the bodies of lambdas.
pub(crate) fn each<'t>(roots: impl IntoIterator<Item = Item<'t>>, mut visit: impl FnMut(Item<'t>)) {
    let mut waiting: Vec<_> = roots.into_iter().collect();
    while let Some(item) = waiting.pop() {
        visit(item);
        let (mut exprs, mut blocks) = (Vec::<&Expr>::new(), Vec::<&[Statement]>::new());
        match item {
            Item::Statement(statement) => match &statement.action {
                Action::Declare(.., value) | Action::Expr(value) => exprs.push(value),
                Action::Assign(place, _, value) => exprs.extend([place, value]),
                Action::For(_, head, body) | Action::While(head, body) | Action::Peeled(head, body) => {
                    (exprs, blocks) = (vec![head], vec![&body[..]])
                }
                Action::Jump(_, value) => exprs.extend(value),
                Action::Function(_) | Action::Import { .. } => {}
            },
            Item::Expr(expr) => match &expr.kind {
                Kind::None | Kind::Bool(_) | Kind::Int(_) | Kind::Float(_) | Kind::Imaginary(_) | Kind::Name(_) => {}
                Kind::Text(parts) => {
                    exprs.extend(parts.iter().filter_map(|p| if let Part::Hole(x, _) = p { Some(x) } else { None }))
                }
                Kind::List(items) | Kind::Tuple(items) => exprs.extend(items),
                Kind::Record(fields) => exprs.extend(fields.iter().map(|field| &field.value)),
                Kind::Unary(_, x) | Kind::Field(x, ..) => exprs.push(x),
                Kind::Binary(_, a, b) => exprs.extend([&**a, b]),
                Kind::Call(callee, arguments) => exprs.extend(arguments.iter().map(|a| &a.value).chain([&**callee])),
                Kind::Index(x, subscripts) => {
                    exprs.push(x);
                    for subscript in subscripts {
                        match subscript {
                            Subscript::At(index) => exprs.push(index),
                            Subscript::Slice(parts) => exprs.extend(parts.iter().flatten()),
                            Subscript::Ellipsis => {}
                        }
                    }
                }
                Kind::Block(block) => blocks.push(block),
                Kind::If(condition, then, otherwise) => {
                    (exprs, blocks) = (vec![&**condition], vec![&then[..], otherwise])
                }
                Kind::Lambda(function) => waiting.extend(parts(function)),
                Kind::Map(sources, body) => (exprs, blocks) = (sources.iter().map(|s| &s.1).collect(), vec![&body[..]]),
            },
        }
        waiting.extend(exprs.into_iter().map(Item::Expr).chain(blocks.into_iter().flatten().map(Item::Statement)));
    }
}

fn parts(function: &Function) -> impl Iterator<Item = Item<'_>> {
    let defaults = function.parameters.iter().filter_map(|parameter| parameter.default.as_ref());
    function.body.iter().map(Item::Statement).chain(defaults.map(Item::Expr))
}

/// The names that a function mentions.
pub(crate) fn mentioned(function: &Function) -> BTreeSet<Name> {
    let mut names = BTreeSet::new();
    each(parts(function), |item| {
        if let Item::Expr(Expr { kind: Kind::Name(name), .. }) = item {
            names.insert(name.clone());
        }
    });
    names
}

/// The names of the variables that statements may change.
pub(crate) fn assigned<'t>(statements: impl IntoIterator<Item = &'t Statement>) -> BTreeSet<Name> {
    changed(statements.into_iter().map(Item::Statement))
}

/// The same for an expression.
pub(crate) fn changed_by(expr: &Expr) -> BTreeSet<Name> {
    changed([Item::Expr(expr)])
}

fn changed<'t>(roots: impl IntoIterator<Item = Item<'t>>) -> BTreeSet<Name> {
    let mut names = BTreeSet::new();
    each(roots, |item| match item {
        Item::Statement(Statement { action: Action::Assign(place, ..), .. }) => names.extend(place.root().cloned()),
        Item::Expr(Expr { kind: Kind::Call(callee, arguments), .. }) if matches!(&callee.kind, Kind::Name(name) if ATOMICS.contains(&&**name)) => {
            names.extend(arguments.first().and_then(|first| first.value.root()).cloned())
        }
        _ => {}
    });
    names
}
