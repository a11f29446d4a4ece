//! Rewrites `break`, `continue` and `return` as flags and branches, at any depth of loops and blocks.

use super::build::{assign, block, branch, constant, evaluate, name, none, truth, unset, variable};
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::syntax::tree::{Action, BROKEN, Block, Expr, Kind, Statement};
use crate::syntax::walk::{Item, each};

const RETURNED: &str = "%returned";
const RESULT: &str = "%result";
/// Each statement that jumps puts the rest of its block one level deeper.
const MAX_JUMPS: usize = 1000;

/// Which jumps leave a piece of code.
#[derive(Clone, Copy, Default)]
struct Exits {
    jumps: bool,
    returns: bool,
}

impl Exits {
    fn or(self, other: Self) -> Self {
        Self { jumps: self.jumps || other.jumps, returns: self.returns || other.returns }
    }
}

#[derive(Default)]
struct Rewriter {
    /// How many loops enclose the code at hand.
    loops: usize,
    guards: usize,
}

/// The body of a function without its jumps.
pub(crate) fn of_function(mut body: Block, span: Span) -> Result<Block> {
    // A last `return` is only a value.
    if let Some(last) = body.last_mut()
        && let Action::Jump("return", value) = &mut last.action
    {
        last.action = Action::Expr(value.take().unwrap_or(none(span)));
    }
    let mut rewriter = Rewriter::default();
    let exits = rewriter.block(&mut body)?;
    refuse_the_rest(&body)?;
    if !exits.returns {
        return Ok(body);
    }
    let [result, value] = [RESULT, "%value"].map(|own| vec![evaluate(name(span, own))]);
    Ok(vec![
        variable(RESULT, unset(span)),
        variable(RETURNED, truth(span, false)),
        variable(&rewriter.skipping(), truth(span, false)),
        constant("%value", block(span, body)),
        evaluate(branch(span, name(span, RETURNED), result, value)),
    ])
}

/// The same for the top level of a file.
pub(crate) fn of_file(statements: &mut Block) -> Result<()> {
    for statement in statements.iter_mut() {
        let span = statement.span;
        if Rewriter::default().statement(statement)?.returns {
            return Err(Fault::new("`return` belongs in a function").at(span));
        }
    }
    refuse_the_rest(statements)
}

fn refuse_the_rest(body: &Block) -> Result<()> {
    let mut left = None;
    each(body.iter().map(Item::Statement), |item| {
        if let Item::Statement(&Statement { action: Action::Jump(sign, _), span }) = item {
            left = Some(super::uncovered(format!("`{sign}` inside an operand or a condition"), span));
        }
    });
    left.map_or(Ok(()), Err)
}

impl Rewriter {
    /// The flag that leaves out the rest of the iteration or the function at hand.
    fn skipping(&self) -> String {
        format!("%skipping{}", self.loops)
    }

    fn leave(&self, span: Span, ends_loop: bool) -> Block {
        let flags = [self.skipping()].into_iter().chain((ends_loop && self.loops > 0).then(|| BROKEN.into()));
        flags.map(|flag| assign(name(span, &flag), truth(span, true))).collect()
    }

    fn block(&mut self, statements: &mut Block) -> Result<Exits> {
        let mut all = Exits::default();
        for index in (0..statements.len()).rev() {
            let (span, exits) = (statements[index].span, crate::with_stack(|| self.statement(&mut statements[index]))?);
            if exits.jumps && index + 1 < statements.len() {
                self.guards += 1;
                if self.guards > MAX_JUMPS {
                    return Err(
                        Fault::new(format!("jumps cut more than {MAX_JUMPS} blocks of a function short")).at(span)
                    );
                }
                let (skipped, rest) = (vec![evaluate(unset(span))], statements.split_off(index + 1));
                statements.push(evaluate(branch(span, name(span, &self.skipping()), skipped, rest)));
            }
            all = all.or(exits);
        }
        Ok(all)
    }

    fn expr(&mut self, expr: &mut Expr) -> Result<Exits> {
        match &mut expr.kind {
            Kind::Block(statements) => self.block(statements),
            Kind::If(_, then, otherwise) => Ok(self.block(then)?.or(self.block(otherwise)?)),
            _ => Ok(Exits::default()),
        }
    }

    fn body(&mut self, body: &mut Block, span: Span) -> Result<Exits> {
        self.loops += 1;
        let exits = self.block(body)?;
        if exits.jumps {
            body.insert(0, variable(&self.skipping(), truth(span, false)));
        }
        self.loops -= 1;
        Ok(exits)
    }

    fn statement(&mut self, statement: &mut Statement) -> Result<Exits> {
        let span = statement.span;
        let inner = match &mut statement.action {
            Action::Expr(value) | Action::Declare(.., value) => return self.expr(value),
            Action::Jump(sign @ ("break" | "continue"), _) if self.loops == 0 => {
                return Err(Fault::new(format!("`{sign}` belongs in a loop")).at(span));
            }
            Action::Jump(sign, value) => {
                let (returns, mut steps) = (*sign == "return", self.leave(span, *sign != "continue"));
                if returns {
                    steps.insert(0, assign(name(span, RESULT), value.take().unwrap_or(none(span))));
                    steps.push(assign(name(span, RETURNED), truth(span, true)));
                }
                steps.push(evaluate(unset(span)));
                statement.action = Action::Expr(block(span, steps));
                return Ok(Exits { jumps: true, returns });
            }
            Action::For(_, _, body) | Action::While(_, body) | Action::Peeled(_, body) => self.body(body, span)?,
            _ => Exits::default(),
        };
        if inner.returns {
            let own = std::mem::replace(statement, evaluate(none(span)));
            let go_on = branch(span, name(span, RETURNED), self.leave(span, true), vec![]);
            statement.action = Action::Expr(block(span, [own, evaluate(go_on)]));
        }
        Ok(Exits { jumps: inner.returns, returns: inner.returns })
    }
}
