//! JMax: its expressions.

use std::collections::BTreeSet;

use super::{Origin, Parser};
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::syntax::foreign::build::{
    binary, block, branch, constant, evaluate, int, lambda, list, name, none, not, parameter, prelude, text, truth,
};
use crate::syntax::foreign::{Cursor, Language, Reader, Token, uncovered};
use crate::syntax::tree::{Argument, Expr, Kind, Name};

/// Binary operators, loosest first. Ranges have the empty level, and powers bind tighter than a sign before them.
const LEVELS: &[&[&str]] = &[
    &["||", "or"],
    &["&&", "and"],
    &["==", "!=", "<", "<=", ">", ">="],
    &[],
    &["+", "-", ".+", ".-"],
    &["*", "/", "%", "\\", ".*", "./"],
];
const COMPARISONS: usize = 2;
const RANGES: usize = 3;

const CONSTANTS: [(&str, f64); 7] = [
    ("pi", std::f64::consts::PI),
    ("e", std::f64::consts::E),
    ("tau", std::f64::consts::TAU),
    ("inf", f64::INFINITY),
    ("Inf", f64::INFINITY),
    ("nan", f64::NAN),
    ("NaN", f64::NAN),
];

/// The functions that take a formula as text.
const SOLVERS: [&str; 4] = ["minimize", "root", "grad", "hessian"];

const UNCOVERED: [(&str, &[&str]); 6] = [
    (
        "symbolic algebra",
        &["integrate", "simplify", "expand", "expand_trig", "factor", "collect", "taylor", "limit", "subs"],
    ),
    ("dataframes", &["groupby", "pivot", "join"]),
    ("units", &["convert", "Quantity"]),
    (
        "sequences of letters",
        &["smith_waterman", "needleman_wunsch", "gc_content", "reverse_complement", "translate_dna"],
    ),
    ("linear and quadratic programs", &["lp", "qp"]),
    ("the solvers of JMax's command line", &["ode", "fit"]),
];

pub(super) fn operate(span: Span, sign: &'static str, a: Expr, b: Expr) -> Expr {
    match sign {
        "||" | "or" => binary(span, "||", a, b),
        "&&" | "and" => binary(span, "&&", a, b),
        "*" => prelude(span, "_times", [a, b]),
        "/" => prelude(span, "_over", [a, b]),
        "\\" => prelude(span, "_under", [a, b]),
        "^" => prelude(span, "_power", [a, b]),
        _ => prelude(span, "_elementwise", [text(span, sign.trim_start_matches('.')), a, b]),
    }
}

impl Parser<'_> {
    pub(super) fn expr(&mut self) -> Result<Expr> {
        self.nested(|parser| {
            let start = parser.span();
            let mut value = parser.binary(0)?;
            while parser.eat("|>") {
                parser.deepen(1)?;
                let (piped, stage) = (Argument { name: None, value }, parser.postfix()?);
                let kind = match stage.kind {
                    Kind::Call(callee, rest) => Kind::Call(callee, [piped].into_iter().chain(rest).collect()),
                    kind => Kind::Call(Expr { kind, ..stage }.into(), vec![piped]),
                };
                value = Expr { span: parser.since(start), kind };
            }
            Ok(value)
        })
    }

    fn binary(&mut self, level: usize) -> Result<Expr> {
        let (start, depth) = (self.span(), self.depth);
        match level {
            RANGES => return self.range(),
            COMPARISONS if self.eat("not") => return self.nested(|parser| parser.binary(level)).map(not),
            _ if level == LEVELS.len() => return self.unary(),
            _ => {}
        }
        let mut left = self.binary(level + 1)?;
        while let Some(sign) = self.eat_on_line(LEVELS[level]) {
            self.deepen(1)?;
            let right = self.binary(level + 1)?;
            left = operate(self.since(start), sign, left, right);
            if level == COMPARISONS && self.is_any(LEVELS[level]) {
                return Err(uncovered("a chain of comparisons", self.span()).help("join them with `&&`"));
            }
        }
        self.depth = depth;
        Ok(left)
    }

    /// `a..b`, `a:b` or `a:step:b`, each with its end.
    fn range(&mut self) -> Result<Expr> {
        let start = self.span();
        let mut parts = vec![self.binary(RANGES + 1)?];
        let goes_on = |parser: &Self| {
            let opens_block = parser.has_lines && (parser.is_condition || parser.starts_line(1));
            !parser.has_ended() && parser.is(":") && !opens_block
        };
        if self.eat_on_line(&[".."]).is_some() {
            parts.push(self.binary(RANGES + 1)?);
        } else {
            while parts.len() < 3 && goes_on(self) {
                self.take();
                parts.push(self.binary(RANGES + 1)?);
            }
        }
        match parts.len() {
            1 => return Ok(parts.swap_remove(0)),
            2 => parts.insert(1, Expr { span: start, kind: Kind::Float(1.0) }),
            _ => {}
        }
        Ok(prelude(self.since(start), "_range", parts))
    }

    fn unary(&mut self) -> Result<Expr> {
        let start = self.span();
        if let Some(sign) = ["-", "+", "!"].into_iter().find(|sign| self.eat(sign)) {
            let x = self.nested(Self::unary)?;
            return Ok(match (sign, &x.kind) {
                ("-", Kind::Float(value)) => Expr { span: self.since(start), kind: Kind::Float(-value) },
                ("-", _) => prelude(self.since(start), "_negative", [x]),
                ("!", _) => not(x),
                _ => x,
            });
        }
        let base = self.postfix()?;
        let Some(sign) = self.eat_on_line(&["^", ".^"]) else { return Ok(base) };
        let exponent = self.nested(Self::unary)?;
        Ok(operate(self.since(start), sign, base, exponent))
    }

    fn postfix(&mut self) -> Result<Expr> {
        let (start, depth) = (self.span(), self.depth);
        let mut value = self.primary()?;
        while let Some(sign) = self.eat_on_line(&["(", "[", "'"]) {
            self.deepen(2)?;
            value = match sign {
                "(" => self.call(value)?,
                "'" => prelude(self.since(start), "_transposed", [value]),
                _ => match (self.indices()?, self.since(start)) {
                    ((indices, false), span) => prelude(span, "_at", [value, indices]),
                    ((indices, true), span) => {
                        let taken = prelude(span, "_at", [name(span, "%indexed"), indices]);
                        block(span, [constant("%indexed", value), evaluate(taken)])
                    }
                },
            };
        }
        self.depth = depth;
        Ok(value)
    }

    /// Up to and with the closing bracket. It also tells whether they use `end`.
    pub(super) fn indices(&mut self) -> Result<(Expr, bool)> {
        let (start, own) = (self.span(), self.axes.len());
        self.axes.push((0, false));
        let indices = self.list("]", |parser| {
            let index = if parser.eat(":") { none(start) } else { parser.expr()? };
            parser.axes[own].0 += 1;
            Ok(index)
        })?;
        Ok((Expr { span: start, kind: Kind::Tuple(indices) }, self.axes.swap_remove(own).1))
    }

    pub(super) fn argument(&mut self) -> Result<Argument> {
        let name = self.is_at(1, "=").then(|| self.word().map(|word| (word, self.span()))).transpose()?;
        self.next += usize::from(name.is_some());
        Ok(Argument { name, value: self.expr()? })
    }

    fn is_free(&self, name: &str) -> bool {
        !self.is_declared(name) && !self.defined.contains(name)
    }

    fn call(&mut self, callee: Expr) -> Result<Expr> {
        let builtin = callee.root().filter(|name| self.is_free(name)).cloned().unwrap_or_default();
        let (is_solver, mut arguments) = (SOLVERS.contains(&&*builtin), Vec::new());
        self.list(")", |parser| {
            if is_solver && parser.is("-") && parser.is_at(1, "-") && arguments.len() > 1 {
                parser.next += 2;
                let (span, flag) = (parser.span(), parser.word()?);
                // The method decides how a minimum is reached, and not what it is.
                return if *flag == *"newton" { Ok(()) } else { Err(uncovered(format!("`--{flag}`"), span)) };
            }
            let is_formula = is_solver && arguments.is_empty() && matches!(parser.peek(), Token::Text(_));
            arguments.push(if is_formula {
                Argument { name: None, value: parser.formula()? }
            } else {
                parser.argument()?
            });
            Ok(())
        })?;
        let span = self.since(callee.span);
        let is_symbol = |x: &Argument| x.value.root().is_some_and(|name| self.is_free(name));
        match &*builtin {
            "diff" if arguments.len() == 2 => Err(uncovered("symbolic algebra, such as `diff` by a variable", span)),
            "solve" if arguments.get(1).is_some_and(is_symbol) => {
                Err(uncovered("symbolic algebra, such as `solve` for a variable", span))
            }
            "print" | "println" | "anova" | "levene" if arguments.iter().all(|x| x.name.is_none()) => {
                let all = Expr { span, kind: Kind::Tuple(arguments.into_iter().map(|x| x.value).collect()) };
                Ok(prelude(span, &format!("_{builtin}"), [all]))
            }
            _ => Ok(Expr { span, kind: Kind::Call(callee.into(), arguments) }),
        }
    }

    /// Text as a function of the names in it that mean nothing else, in the order of the alphabet.
    fn formula(&mut self) -> Result<Expr> {
        let span = self.span();
        self.take();
        let mut inner =
            Cursor::new(self.text, Span { start: span.start + 1, end: span.end - 1, ..span }, Language::JMax)?;
        let mut unknowns = BTreeSet::new();
        while !inner.is_done() {
            if let Token::Word(word) = inner.take()
                && !inner.is("(")
                && CONSTANTS.iter().all(|(known, _)| **known != *word)
            {
                unknowns.insert(word);
            }
        }
        (inner.next, inner.depth, inner.has_lines) = (0, self.depth, false);
        let outer = std::mem::replace(&mut self.cursor, inner);
        let function = self.function_of(span, unknowns.into_iter().collect())?;
        if !self.is_done() {
            return Err(self.unexpected("the end of the formula"));
        }
        self.cursor = outer;
        Ok(function)
    }

    fn function_of(&mut self, span: Span, names: Vec<Name>) -> Result<Expr> {
        self.scopes.push(names.iter().map(|name| (name.clone(), Origin::Declared)).collect());
        let body = self.expr()?;
        self.scopes.pop();
        Ok(lambda(span, names.into_iter().map(|name| parameter(span, name)).collect(), vec![evaluate(body)]))
    }

    fn primary(&mut self) -> Result<Expr> {
        let (span, first) = (self.span(), self.next);
        match self.take() {
            Token::Float(value) => Ok(Expr { span, kind: Kind::Float(value) }),
            Token::Int(value) => Ok(Expr { span, kind: Kind::Float(value as f64) }),
            Token::Text(own) => Ok(text(span, &own)),
            Token::Word(word) => self.named(span, &word),
            Token::Sign("(") => {
                let value = self.with_lines(false, Self::expr)?;
                self.expect(")").map(|()| Expr { span: self.since(span), ..value })
            }
            Token::Sign("[") => self.with_lines(false, |parser| parser.matrix(span)),
            Token::Sign("\\") => {
                let names = if self.eat("(") {
                    self.list(")", |parser| parser.word()).and_then(|names| self.expect("->").map(|()| names))?
                } else {
                    self.list("->", |parser| parser.word())?
                };
                self.function_of(span, names)
            }
            _ => {
                self.next = first;
                Err(self.unexpected("an expression"))
            }
        }
    }

    fn named(&mut self, span: Span, word: &str) -> Result<Expr> {
        let is_derivative =
            word == "d" && self.is("/") && matches!(self.ahead(1), Token::Word(x) if x.starts_with('d'));
        match word {
            "true" | "false" => Ok(truth(span, word == "true")),
            "if" => {
                let condition = self.condition()?;
                if !self.eat("then") {
                    self.expect(":")?;
                }
                let then = vec![evaluate(self.expr()?)];
                self.expect("else")?;
                self.eat(":");
                let otherwise = vec![evaluate(self.expr()?)];
                Ok(branch(self.since(span), condition, then, otherwise))
            }
            "end" if let Some((axis, is_used)) = self.axes.last_mut() => {
                *is_used = true;
                Ok(prelude(span, "_end", [name(span, "%indexed"), int(span, *axis)]))
            }
            _ if self.expired.contains(word) && !self.is_declared(word) && !self.is("(") => {
                Err(Fault::new(format!("`{word}` may not have been set here"))
                    .at(span)
                    .help("set it first, in this function and outside the branch or the loop"))
            }
            _ if !self.is_free(word) => Ok(name(span, word)),
            _ if is_derivative => Err(uncovered("symbolic algebra, such as `d/dx`", span)),
            _ if let Some((what, _)) = UNCOVERED.iter().find(|(_, names)| names.contains(&word)) => {
                Err(uncovered(format!("{what}, such as `{word}`"), span))
            }
            _ if let Some((_, value)) = CONSTANTS.iter().find(|(known, _)| *known == word) => {
                Ok(Expr { span, kind: Kind::Float(*value) })
            }
            _ => Ok(name(span, word)),
        }
    }

    /// `[1 -2]` is two numbers to those who know MATLAB, and one difference to others.
    fn refuse_spaced_signs(&mut self) -> Result<()> {
        let (first, mut depth, mut follows_operand) = (self.next, 0usize, false);
        while *self.peek() != Token::End && !(depth == 0 && self.is_any(&[")", "]", "}"])) {
            let (span, is_spaced_sign) = (self.span(), self.is_any(&["+", "-"]) && !self.touches());
            depth = depth + usize::from(self.is_any(&["(", "[", "{"])) - usize::from(self.is_any(&[")", "]", "}"]));
            let token = self.take();
            if depth == 0 && follows_operand && is_spaced_sign && self.touches() {
                return Err(Fault::new("this could be a sign or an operator")
                    .at(span)
                    .help("put a comma before it, or a space after it"));
            }
            follows_operand = match token {
                Token::Sign(sign) => [")", "]", "'"].contains(&sign),
                Token::Word(word) => !["if", "else", "then", "and", "or", "not"].contains(&&*word),
                _ => true,
            };
        }
        self.next = first;
        Ok(())
    }

    /// A vector, a list of rows, or rows with semicolons between them.
    fn matrix(&mut self, start: Span) -> Result<Expr> {
        self.refuse_spaced_signs()?;
        let (mut rows, mut row) = (Vec::new(), Vec::new());
        while !self.eat("]") {
            row.push(self.expr()?);
            if self.eat(";") {
                rows.push(list(start, std::mem::take(&mut row)));
            } else if !self.eat(",") && !self.is("]") {
                return Err(self.unexpected("`,`, `;` or `]`"));
            }
        }
        if !rows.is_empty() {
            rows.extend((!row.is_empty()).then(|| list(start, row)));
            row = rows;
        }
        Ok(prelude(self.since(start), "_array", [list(start, row)]))
    }
}
