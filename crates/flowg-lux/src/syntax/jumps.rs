//! Rewrites `break`, `continue` and `return` as variables and branches, which is all that a device has.

use super::tree::{Action, BROKEN, Block, Expr, Kind, Pattern, Statement, Storage};
use super::walk::{Item, each};
use crate::fault::{Fault, Result};
use crate::files::Span;

/// Set once the rest of an iteration is to be left out.
const SKIPPING: &str = "%skipping";

fn expression(span: Span, kind: Kind) -> Statement {
    Statement { span, action: Action::Expr(Expr { span, kind }) }
}

/// The blocks of a statement that is a branch or a block.
fn blocks(statement: &mut Statement) -> Vec<&mut Block> {
    match &mut statement.action {
        Action::Expr(Expr { kind: Kind::If(_, then, otherwise), .. }) => vec![then, otherwise],
        Action::Expr(Expr { kind: Kind::Block(block), .. }) => vec![block],
        _ => vec![],
    }
}

/// Rewrites the `break`s and `continue`s of a loop's body.
pub(super) fn of_loop(body: &mut Block, span: Span) {
    if skip_after_jumps(body) {
        let no = Expr { span, kind: Kind::Bool(false) };
        body.insert(
            0,
            Statement { span, action: Action::Declare(Storage::Var, Pattern::Name(SKIPPING.into()), None, no) },
        );
    }
}

/// Tells whether the block had any.
fn skip_after_jumps(block: &mut Block) -> bool {
    let mut any = false;
    for index in (0..block.len()).rev() {
        let span = block[index].span;
        let name = |name: &str| Expr { span, kind: Kind::Name(name.into()) };
        if let Action::Jump(sign @ ("break" | "continue"), _) = block[index].action {
            let set = |flag| Statement {
                span,
                action: Action::Assign(name(flag), None, Expr { span, kind: Kind::Bool(true) }),
            };
            block.truncate(index);
            block.extend([SKIPPING].into_iter().chain((sign == "break").then_some(BROKEN)).map(set));
            any = true;
        } else if blocks(&mut block[index]).into_iter().map(skip_after_jumps).filter(|&jumps| jumps).count() > 0 {
            let rest = block.split_off(index + 1);
            block.extend((!rest.is_empty()).then(|| expression(span, Kind::If(name(SKIPPING).into(), vec![], rest))));
            any = true;
        }
    }
    any
}

/// Rewrites the `return`s of a function's body, and refuses every jump that is then left.
pub(super) fn of_function(body: &mut Block) -> Result<()> {
    return_at_the_end(body);
    let mut left = None;
    each(body.iter().map(Item::Statement), |item| {
        if let Item::Statement(&Statement { action: Action::Jump(sign, _), span }) = item {
            left = Some((sign, span));
        }
    });
    left.map_or(Ok(()), |(sign, span)| Err(misplaced(sign).at(span)))
}

pub(super) fn misplaced(sign: &str) -> Fault {
    match sign {
        "return" => Fault::new("`return` must end a function, or a branch of an `if` that always returns")
            .help("join nested conditions with `&&`; in a loop, set a variable and `break`"),
        _ => Fault::new(format!("`{sign}` must be a statement of a loop, or of an `if` in one")),
    }
}

fn always_returns(block: &mut Block) -> bool {
    block.iter_mut().any(|statement| match statement.action {
        Action::Jump("return", _) => true,
        _ => !blocks(statement).is_empty() && blocks(statement).into_iter().all(always_returns),
    })
}

/// Moves what follows a branch that returns into the other branch.
fn return_at_the_end(block: &mut Block) {
    let mut index = 0;
    while index < block.len() {
        if let Statement { span, action: Action::Jump("return", value) } = &mut block[index] {
            let (span, value) = (*span, value.take());
            block.truncate(index);
            return block.push(expression(span, value.map_or(Kind::None, |value| value.kind)));
        }
        let returning: Vec<_> = blocks(&mut block[index]).into_iter().map(always_returns).collect();
        if returning.contains(&true) {
            let rest = block.split_off(index + 1);
            if let Some(other) = returning.iter().position(|returns| !returns) {
                let span = block[index].span;
                let branch = blocks(&mut block[index]).swap_remove(other);
                // What the branch declares must not hide anything from the rest.
                let own = (!branch.is_empty()).then(|| expression(span, Kind::Block(std::mem::take(branch))));
                branch.extend(own.into_iter().chain(rest));
            }
        }
        index += 1;
    }
    block.last_mut().into_iter().flat_map(blocks).for_each(|inner| crate::with_stack(|| return_at_the_end(inner)));
}
