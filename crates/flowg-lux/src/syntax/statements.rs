//! Statements, blocks and patterns.

use super::lex::Token;
use super::tree::{Action, Block, Expr, Kind, Name, Pattern, Statement, Storage};
use super::{MOST_FAULTS, Parser, jumps};
use crate::fault::{Fault, Result, Severity};
use crate::files::Span;

const COMPOUND: [&str; 11] = ["+=", "-=", "*=", "/=", "//=", "%=", "&=", "|=", "^=", "<<=", ">>="];

impl Parser<'_> {
    fn has_given_up(&self) -> bool {
        self.faults.len() >= MOST_FAULTS || self.faults.last().is_some_and(|last| last.0.severity == Severity::Fatal)
    }

    fn at_end_of_statement(&self) -> bool {
        matches!(self.peek(), Token::Newline | Token::End) || self.is(";") || self.is("}")
    }

    /// Up to a closing brace or the end. A faulty statement is noted and passed over.
    pub(super) fn statements(&mut self, is_top: bool) -> Block {
        let mut block = Vec::new();
        loop {
            while *self.peek() == Token::Newline || self.is(";") {
                self.take();
            }
            if *self.peek() == Token::End || self.is("}") || self.has_given_up() {
                return block;
            }
            let first = self.next;
            match self.statement(is_top) {
                Ok(statement) => block.push(statement),
                Err(_) if self.has_given_up() => {}
                Err(fault) => {
                    self.faults.push(fault);
                    self.next = first;
                    self.pass_statement();
                }
            }
        }
    }

    fn pass_statement(&mut self) {
        let mut braces = 0;
        while *self.peek() != Token::End && (braces > 0 || !self.at_end_of_statement()) {
            braces += i32::from(self.is("{")) - i32::from(self.is("}"));
            self.take();
        }
    }

    pub(super) fn block(&mut self) -> Result<Block> {
        self.expect("{")?;
        let block = self.nested(|parser| Ok(parser.statements(false)))?;
        self.expect("}").map(|()| block)
    }

    fn statement(&mut self, is_top: bool) -> Result<Statement> {
        let start = self.span();
        let action = match self.declaration()? {
            Some(action) if is_top => action,
            Some(_) => {
                let fault = Fault::new("this declaration belongs at the top level of a file").at(start);
                return Err(fault.help("a local function is a value: `let twice = |x| 2 * x`"));
            }
            None => self.action()?,
        };
        if !self.at_end_of_statement() {
            return Err(self.unexpected("the end of the line"));
        }
        let mut block = vec![Statement { span: self.since(start), action }];
        if is_top {
            if let Action::Jump(sign, _) = block[0].action {
                return Err(jumps::misplaced(sign).at(start));
            }
            jumps::of_function(&mut block)?;
        }
        Ok(block.swap_remove(0))
    }

    pub(super) fn variable(&mut self, storage: Storage) -> Result<Action> {
        if matches!((self.peek(), self.ahead(1)), (Token::Name(word), Token::Name(_)) if **word == *"mut") {
            return Err(Fault::new("Lux has no `mut`").at(self.span()).help("`var` declares a variable that changes"));
        }
        let pattern = self.pattern()?;
        let annotation = self.eat(":").then(|| self.annotation()).transpose()?;
        self.expect("=")?;
        Ok(Action::Declare(storage, pattern, annotation, self.operand_on_any_line()?))
    }

    fn action(&mut self) -> Result<Action> {
        let start = self.span();
        let body = |parser: &mut Self| parser.block().map(|mut body| (jumps::of_loop(&mut body, start), body).1);
        if self.eat("let") {
            self.variable(Storage::Let)
        } else if self.eat("var") {
            self.variable(Storage::Var)
        } else if self.eat("for") {
            let pattern = self.pattern()?;
            self.expect("in")?;
            Ok(Action::For(pattern, self.expr()?, body(self)?))
        } else if self.eat("while") {
            Ok(Action::While(self.expr()?, body(self)?))
        } else if let Some(sign) = ["break", "continue", "return"].into_iter().find(|sign| self.eat(sign)) {
            let has_value = sign == "return" && !self.at_end_of_statement();
            Ok(Action::Jump(sign, has_value.then(|| self.expr()).transpose()?))
        } else {
            let expr = self.expr()?;
            match COMPOUND.into_iter().chain(["="]).find(|sign| self.eat(sign)) {
                None if self.is_wasted(&expr) => {
                    let fault = Fault::new("this value is not used").at(expr.span);
                    Err(fault.help("to go on with a line, end it with the operator, or put all of it in parentheses"))
                }
                None => Ok(Action::Expr(expr)),
                Some("=") if let Kind::Tuple(places) = expr.kind => self.assign_each(places, expr.span),
                Some(_) if expr.root().is_none() => {
                    Err(Fault::new("only a variable, or a part of one, can be assigned to").at(expr.span))
                }
                Some(sign) => {
                    let operator = Some(&sign[..sign.len() - 1]).filter(|operator| !operator.is_empty());
                    Ok(Action::Assign(expr, operator, self.operand_on_any_line()?))
                }
            }
        }
    }

    /// Whether an expression that has no effect is followed by a further statement.
    fn is_wasted(&self, expr: &Expr) -> bool {
        let next = (0..).map(|step| self.ahead(step)).find(|token| **token != Token::Newline && !token.is(";"));
        let is_pure = matches!(expr.kind, Kind::Unary(..) | Kind::Name(_))
            || matches!(expr.kind, Kind::Binary(sign, ..) if !["&&", "||"].contains(&sign));
        is_pure && self.at_end_of_statement() && next.is_some_and(|next| *next != Token::End && !next.is("}"))
    }

    /// `(a, b) = value`, as a block that names the parts first.
    fn assign_each(&mut self, places: Vec<Expr>, span: Span) -> Result<Action> {
        let names: Vec<Name> = (0..places.len()).map(|at| format!("%{at}").into()).collect();
        let parts = Pattern::Tuple(names.iter().cloned().map(Pattern::Name).collect(), span);
        let mut actions = vec![Action::Declare(Storage::Let, parts, None, self.operand_on_any_line()?)];
        for (place, name) in places.into_iter().zip(names) {
            actions.push(Action::Assign(place, None, Expr { span, kind: Kind::Name(name) }));
        }
        let block = actions.into_iter().map(|action| Statement { span, action }).collect();
        Ok(Action::Expr(Expr { span, kind: Kind::Block(block) }))
    }

    pub(super) fn pattern(&mut self) -> Result<Pattern> {
        let start = self.span();
        if let Some(close) = [["(", ")"], ["[", "]"]].into_iter().find(|[open, _]| self.eat(open)) {
            Ok(Pattern::Tuple(self.list(close[1], Self::pattern)?, self.since(start)))
        } else if self.eat("{") {
            self.list("}", Self::name).map(Pattern::Record)
        } else {
            Ok(Pattern::Name(self.name()?.0))
        }
    }
}
