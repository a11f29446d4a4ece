//! What only the top level of a file has: functions, stages, kernels, codecs, state and imports.

use super::lex::Token;
use super::tree::{Action, Annotation, Budget, Expr, Form, Function, Layout, Parameter, Role, Storage};
use super::{Parser, jumps};
use crate::fault::{Fault, Result};

/// Words that start a declaration only if a name follows, and are otherwise free for variables.
const WORDS: [&str; 6] = ["state", "control", "stage", "dormant", "kernel", "codec"];

impl Parser<'_> {
    pub(super) fn declaration(&mut self) -> Result<Option<Action>> {
        if let (span, &Token::Budget(joules)) = (self.span(), self.peek()) {
            self.take();
            self.skip_newlines();
            self.expect("fn")?;
            let function = Function { budget: Some(Budget { joules, span }), ..self.function("fn")? };
            return Ok(Some(Action::Function(function.into())));
        }
        let word = match (self.peek(), self.ahead(1)) {
            (Token::Sign(word @ ("fn" | "import")), _) => Some(*word),
            (Token::Name(word), Token::Name(_)) => WORDS.into_iter().find(|known| *known == &**word),
            _ => None,
        };
        let Some(word) = word else { return Ok(None) };
        self.take();
        Ok(Some(match word {
            "import" => self.import()?,
            "state" => self.variable(Storage::State)?,
            "control" => self.variable(Storage::Control)?,
            "dormant" if !self.eat_word("stage") => return Err(self.unexpected("`stage`")),
            _ => Action::Function(self.function(word)?.into()),
        }))
    }

    fn import(&mut self) -> Result<Action> {
        let (name, _) = self.name()?;
        if !self.eat_word("from") {
            return Ok(Action::Import { name, path: None, sizes: vec![] });
        }
        let path = self.expr()?;
        let sizes = if self.eat_word("with") { self.expect("(").and_then(|()| self.arguments())? } else { vec![] };
        Ok(Action::Import { name, path: Some(path), sizes })
    }

    pub(super) fn parameters(&mut self, close: &str) -> Result<Vec<Parameter>> {
        let parameters = self.list(close, |parser| {
            let (name, span) = parser.name()?;
            let annotation = parser.eat(":").then(|| parser.annotation()).transpose()?;
            let default = (close == ")" && parser.eat("=")).then(|| parser.expr()).transpose()?;
            Ok(Parameter { name, span, annotation, default })
        })?;
        let mut seen = std::collections::HashSet::new();
        match parameters.iter().find(|parameter| !seen.insert(parameter.name.clone()) && *parameter.name != *"_") {
            Some(twice) => Err(Fault::new(format!("there are two parameters `{}`", twice.name)).at(twice.span)),
            None => Ok(parameters),
        }
    }

    fn function(&mut self, word: &str) -> Result<Function> {
        let (name, span) = self.name()?;
        self.expect("(")?;
        let parameters = self.parameters(")")?;
        let result = self.eat("->").then(|| self.annotation()).transpose()?;
        let body = |parser: &mut Self| {
            let mut body = parser.block()?;
            jumps::of_function(&mut body).map(|()| body)
        };
        let (body, role) = match word {
            "fn" => (body(self)?, Role::Plain),
            "codec" => (vec![], Role::Codec(self.layout()?)),
            "kernel" if result.is_none() => return Err(self.unexpected("`->` and the kernel's results")),
            "kernel" if !self.eat_word("from") => return Err(self.unexpected("`from` and the kernel's file or source")),
            "kernel" => {
                let (source, threads) = (self.expr()?, self.eat_word("threads").then(|| self.expr()).transpose()?);
                (if self.is("{") { body(self)? } else { vec![] }, Role::Kernel { source, threads })
            }
            _ => {
                let (block, rule) = (body(self)?, self.eat_word("regulate").then(|| body(self)).transpose()?);
                (block, Role::Stage { dormant: word == "dormant", rule })
            }
        };
        Ok(Function { name, span, parameters, result, body, role, budget: None })
    }

    fn setting(&mut self, word: &str) -> Result<Expr> {
        self.skip_newlines();
        if !self.eat_word(word) {
            return Err(self.unexpected(&format!("`{word}`")));
        }
        self.expect("=")?;
        self.expr()
    }

    fn layout(&mut self) -> Result<Layout> {
        self.expect("{")?;
        let (block, bytes, mut fields) = (self.setting("block")?, self.setting("bytes")?, Vec::new());
        self.skip_newlines();
        while self.ahead(1).is(":") {
            let (name, _) = self.name()?;
            self.take();
            let annotation = self.annotation()?;
            self.expect("=")?;
            fields.push((name, annotation, self.expr()?));
            self.skip_newlines();
        }
        let decode = self.setting("decode")?;
        self.skip_newlines();
        self.expect("}").map(|()| Layout { block, bytes, fields, decode })
    }

    pub(super) fn annotation(&mut self) -> Result<Annotation> {
        let start = self.span();
        let form = if self.eat("(") {
            Form::Tuple(self.list(")", Self::annotation)?)
        } else if self.eat("{") {
            let field =
                |parser: &mut Self| Ok((parser.name()?.0, parser.expect(":").and_then(|()| parser.annotation())?));
            Form::Record(self.list("}", field)?)
        } else {
            let (dtype, _) = self.name().map_err(|_| self.unexpected("a type, such as f32[N, 3]"))?;
            let has_axes = self.eat("[");
            let is_open = has_axes && self.eat("...");
            if is_open && !self.is("]") {
                self.expect(",")?;
            }
            Form::Array(dtype, is_open, if has_axes { self.list("]", Self::expr)? } else { vec![] })
        };
        Ok(Annotation { span: self.since(start), form })
    }
}
