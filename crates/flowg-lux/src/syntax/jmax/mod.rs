//! JMax: its statements. Operators and built-ins are calls into `std/_jmax.lux`.

mod expressions;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::{Deref, DerefMut};

use super::foreign::build::{
    assign, block, branch, constant, count, evaluate, field, function, jump, list, name, none, parameter, prelude,
    text, unset, variable,
};
use super::foreign::{Cursor, Language, Reader, Token, exits, uncovered};
use super::tree::{Action, Annotation, Block, Expr, Form, Kind, Name, Parameter, Pattern, Statement};
use super::walk::{Item, each};
use crate::fault::{Fault, Result};
use crate::files::Span;

/// What starts a statement outside the matrix language.
const UNCOVERED: [(&str, &str); 6] = [
    ("df", "dataframes"),
    ("import", "modules"),
    ("use", "modules"),
    ("struct", "structs"),
    ("match", "`match`"),
    ("sym", "symbolic algebra"),
];

/// How a variable came to be.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Declared,
    Assigned,
}

struct Parser<'a> {
    text: &'a str,
    cursor: Cursor,
    /// The variables of each open block of the function at hand.
    scopes: Vec<BTreeMap<Name, Origin>>,
    /// All that the file defines anywhere.
    defined: HashSet<Name>,
    /// What a block of the function at hand has set, and so no longer means a variable of the file.
    expired: HashSet<Name>,
    /// Whether a colon ends the expression, as it does in a condition.
    is_condition: bool,
    /// For each open index, the number of its axis, and whether `end` has been used.
    axes: Vec<(i64, bool)>,
}

impl Deref for Parser<'_> {
    type Target = Cursor;

    fn deref(&self) -> &Cursor {
        &self.cursor
    }
}

impl DerefMut for Parser<'_> {
    fn deref_mut(&mut self) -> &mut Cursor {
        &mut self.cursor
    }
}

impl Reader for Parser<'_> {}

/// The statements of a file. The value of the last is the program's result.
pub(crate) fn parse(file: u32, text: &str) -> Result<Block> {
    let whole = Span { file, start: 0, end: text.len() as u32 };
    let mut cursor = Cursor::new(text, whole, Language::JMax)?;
    let mut defined = HashSet::new();
    while !cursor.is_done() {
        let follows_fn = cursor.eat("fn");
        if let Token::Word(word) = cursor.take()
            && (follows_fn || cursor.is("="))
        {
            defined.insert(word);
        }
    }
    cursor.next = 0;
    let mut parser = Parser {
        text,
        cursor,
        scopes: vec![BTreeMap::new()],
        defined,
        expired: HashSet::new(),
        is_condition: false,
        axes: vec![],
    };
    let mut statements = Vec::new();
    while !parser.is_done() {
        if parser.is("fn") { statements.push(parser.function()?) } else { parser.statement(&mut statements)? }
    }
    give_result(&mut statements);
    exits::of_file(&mut statements).map(|()| statements)
}

/// Hands the value of a last expression to the host.
fn give_result(statements: &mut Block) {
    let mut last = statements.iter_mut().rfind(|statement| !matches!(statement.action, Action::Function(_)));
    if let Some(Statement { action: Action::Expr(value), span }) = &mut last {
        let own = std::mem::replace(value, none(*span));
        *value = block(*span, [constant("%last", own), evaluate(prelude(*span, "_result", [name(*span, "%last")]))]);
    }
}

/// Makes the branches of a last `if` give nothing, since their values need not agree where nobody takes them.
fn discard_value(statements: &mut Block) {
    if let Some(Statement { action: Action::Expr(Expr { kind: Kind::If(_, then, otherwise), .. }), span }) =
        statements.last_mut()
    {
        for side in [then, otherwise] {
            crate::with_stack(|| discard_value(side));
            side.push(evaluate(none(*span)));
        }
    }
}

fn has_break(statements: &Block) -> bool {
    let mut found = false;
    each(statements.iter().map(Item::Statement), |item| {
        found |= matches!(item, Item::Statement(Statement { action: Action::Jump("break", _), .. }));
    });
    found
}

/// Turns the declarations of these variables into assignments.
fn set_outer(statements: &mut Block, names: &BTreeSet<Name>) {
    for statement in statements {
        if let Action::Declare(_, Pattern::Name(own), _, value) = &mut statement.action
            && names.contains(own)
        {
            let value = std::mem::replace(value, none(statement.span));
            *statement = assign(name(statement.span, own), value);
        }
    }
}

impl Parser<'_> {
    fn is_declared(&self, name: &str) -> bool {
        self.scopes.iter().any(|scope| scope.contains_key(name))
    }

    fn declare(&mut self, name: &Name, origin: Origin) {
        self.scopes.last_mut().expect("a file is a scope").insert(name.clone(), origin);
    }

    /// The type after a colon or an arrow. Only the inputs of `main` need theirs.
    fn annotation(&mut self, owner: &str) -> Result<Annotation> {
        let (start, word) = (self.span(), self.word()?.to_lowercase());
        if let Some(close) = [["[", "]"], ["<", ">"]].into_iter().find(|[open, _]| self.eat(open)).map(|x| x[1]) {
            while !self.is_done() && !self.eat(close) {
                self.take();
            }
        }
        let axes: &[&str] = match &*word {
            "vector" | "vec" => &["length"],
            "matrix" | "mat" => &["rows", "columns"],
            _ => &[],
        };
        let lengths = axes.iter().map(|axis| name(start, &format!("{owner}_{axis}")));
        Ok(Annotation { span: self.since(start), form: Form::Array("%f64".into(), false, lengths.collect()) })
    }

    fn parameter(&mut self, is_input: bool) -> Result<Parameter> {
        let (span, own) = (self.span(), self.word()?);
        let annotation = self.eat(":").then(|| self.annotation(&own)).transpose()?.filter(|_| is_input);
        let default = self.eat("=").then(|| self.expr()).transpose()?;
        let annotation = annotation.filter(|_| default.is_none());
        Ok(Parameter { annotation, default, ..parameter(span, own) })
    }

    fn function(&mut self) -> Result<Statement> {
        let indent = self.indent();
        self.take();
        let (span, own) = (self.span(), self.word()?);
        self.expect("(")?;
        let parameters = self.list(")", |parser| parser.parameter(*own == *"main"))?;
        if self.eat("->") {
            self.annotation("")?;
        }
        let scope = parameters.iter().map(|x| (x.name.clone(), Origin::Declared)).collect();
        let outer = std::mem::replace(&mut self.scopes, vec![scope]);
        let expired = std::mem::take(&mut self.expired);
        let mut body: Block = parameters.iter().map(|x| variable(&x.name, name(x.span, &x.name))).collect();
        body.extend(if self.eat("=") { vec![evaluate(self.expr()?)] } else { self.block(indent)? });
        (self.scopes, self.expired) = (outer, expired);
        let mut body = exits::of_function(body, span)?;
        if *own == *"main" {
            body = vec![evaluate(block(span, body))];
            give_result(&mut body);
        }
        Ok(Statement { span, action: Action::Function(function(span, own, parameters, body).into()) })
    }

    /// The statements of a block, and the variables that it has set without a `let`.
    fn open_block(&mut self, indent: u32) -> Result<(Block, BTreeSet<Name>)> {
        let mut statements = Vec::new();
        self.scopes.push(BTreeMap::new());
        self.nested(|parser| parser.indented(indent, |parser| parser.statement(&mut statements)))?;
        let set = self.scopes.pop().into_iter().flatten().filter(|(_, origin)| *origin == Origin::Assigned);
        let set: BTreeSet<_> = set.map(|(name, _)| name).collect();
        self.expired.extend(set.iter().cloned());
        Ok((statements, set))
    }

    fn block(&mut self, indent: u32) -> Result<Block> {
        self.open_block(indent).map(|(statements, _)| statements)
    }

    fn condition(&mut self) -> Result<Expr> {
        let outer = std::mem::replace(&mut self.is_condition, true);
        let value = self.expr();
        self.is_condition = outer;
        value
    }

    /// Adds a statement to a block.
    fn statement(&mut self, statements: &mut Block) -> Result<()> {
        let (start, indent) = (self.span(), self.indent());
        let is_keyword = matches!(self.ahead(1), Token::Word(_)) && !self.starts_line(1);
        discard_value(statements);
        if let Some((_, what)) = UNCOVERED.iter().find(|(word, _)| is_keyword && self.is(word)) {
            return Err(uncovered(what, start));
        } else if self.is("fn") {
            return Err(Fault::new("a function belongs at the top level")
                .at(start)
                .help("or write `let f = \\x -> 2 * x`"));
        } else if self.eat("if") {
            return self.branches(indent, statements);
        } else if self.eat("while") {
            let (condition, body) = (self.condition()?, self.loop_body(indent)?);
            let only_returns = matches!(condition.kind, Kind::Bool(true)) && !has_break(&body);
            statements.push(Statement { span: start, action: Action::While(condition, body) });
            statements.extend(only_returns.then(|| evaluate(unset(start))));
            return Ok(());
        } else if self.eat("for") {
            statements.push(self.for_loop(start, indent)?);
            return Ok(());
        }
        let statement = if is_keyword && self.eat("plot") { self.plot(start)? } else { self.simple()? };
        statements.push(Statement { span: self.since(start), ..statement });
        if self.eat(";") || self.starts_line(0) || self.is_any(&["else", "elif"]) {
            return Ok(());
        }
        Err(self.unexpected("the end of the line"))
    }

    fn loop_body(&mut self, indent: u32) -> Result<Block> {
        let mut body = self.block(indent)?;
        discard_value(&mut body);
        Ok(body)
    }

    /// What follows an `if`. A variable that all its branches set lasts after it.
    fn branches(&mut self, indent: u32, statements: &mut Block) -> Result<()> {
        let condition = self.condition()?;
        let (mut then, set) = self.open_block(indent)?;
        let is_own = self.indent() == indent || !self.starts_line(0);
        let is_chained = is_own && (self.is("elif") || self.is("else") && self.is_at(1, "if"));
        let (mut otherwise, also_set) = if is_chained {
            let mut inner = Vec::new();
            self.next += 1 + usize::from(self.is("else"));
            self.scopes.push(BTreeMap::new());
            self.nested(|parser| parser.branches(indent, &mut inner))?;
            (inner, self.scopes.pop().into_iter().flat_map(BTreeMap::into_keys).collect())
        } else if is_own && self.eat("else") {
            self.open_block(indent)?
        } else {
            Default::default()
        };
        let jumps = |side: &Block| side.last().is_some_and(|last| matches!(last.action, Action::Jump(..)));
        let (span, lasting) = match (jumps(&then), jumps(&otherwise)) {
            (false, false) => (condition.span, &set & &also_set),
            (false, true) => (condition.span, set),
            (true, _) => (condition.span, also_set),
        };
        for own in &lasting {
            self.declare(own, Origin::Assigned);
            statements.push(variable(own, unset(span)));
        }
        [&mut then, &mut otherwise].into_iter().for_each(|side| set_outer(side, &lasting));
        statements.push(evaluate(branch(span, condition, then, otherwise)));
        Ok(())
    }

    fn for_loop(&mut self, span: Span, indent: u32) -> Result<Statement> {
        let own = self.word()?;
        self.expect("in")?;
        let source = self.expr()?;
        self.scopes.push([(own.clone(), Origin::Declared)].into());
        let mut body = self.loop_body(indent)?;
        self.scopes.pop();
        let is_call_of = |callee: &Expr, function: &str| callee.root().is_some_and(|own| **own == *function);
        let source = match source.kind {
            // A range that is only counted through needs no length at compile time.
            Kind::Call(callee, ends) if is_call_of(&callee, "%_range") => {
                prelude(source.span, "_steps", ends.into_iter().map(|end| end.value))
            }
            Kind::Call(callee, items) if is_call_of(&callee, "%_array") => {
                prelude(source.span, "_listed", items.into_iter().map(|item| item.value))
            }
            _ => prelude(source.span, "_rows", [source]),
        };
        body.insert(0, variable(&own, prelude(span, "_item", [name(span, "%source"), name(span, "%place")])));
        let places = field(name(span, "%source"), "places");
        Ok(evaluate(block(span, [constant("%source", source), count(span, "%place", places, body)])))
    }

    fn plot(&mut self, start: Span) -> Result<Statement> {
        let kind = self.word()?;
        if !["line", "scatter"].contains(&&*kind) {
            return Err(uncovered(format!("`plot {kind}`"), self.since(start)).help("it draws `line` and `scatter`"));
        }
        let mut data = vec![self.expr()?];
        while self.eat(",") {
            let argument = self.argument()?;
            data.extend(argument.name.is_none().then_some(argument.value));
        }
        Ok(evaluate(prelude(self.since(start), "_plot", [text(start, &kind), list(start, data)])))
    }

    /// A statement of one line.
    fn simple(&mut self) -> Result<Statement> {
        let start = self.span();
        if let Some(sign) = ["break", "continue", "return"].into_iter().find(|sign| self.eat(sign)) {
            let has_value = sign == "return" && !self.starts_line(0) && !self.is(";");
            return Ok(jump(start, sign, has_value.then(|| self.expr()).transpose()?));
        } else if self.eat("let") {
            self.eat("mut");
            let own = self.word()?;
            if self.eat(":") {
                self.annotation("")?;
            }
            let value = self.expect("=").and_then(|()| self.expr())?;
            self.declare(&own, Origin::Declared);
            return Ok(variable(&own, value));
        }
        if self.is_at(1, "=") {
            return self.assignment();
        }
        let first = self.next;
        let value = self.expr()?;
        if self.has_ended() || !self.is_any(&["=", "+=", "-=", "*=", "/="]) {
            return Ok(evaluate(value));
        }
        self.next = first;
        self.assignment()
    }

    fn assignment(&mut self) -> Result<Statement> {
        let (start, own) = (self.span(), self.word()?);
        let indices = self.eat("[").then(|| self.indices()).transpose()?;
        let Some(sign) = self.eat_on_line(&["=", "+=", "-=", "*=", "/="]) else {
            return Err(Fault::new("only a variable, or `x[i, j]`, can be assigned to").at(start));
        };
        let is_new = !self.is_declared(&own);
        self.expired.extend(is_new.then(|| own.clone()));
        let (mut value, span) = (self.expr()?, self.since(start));
        if is_new && (sign != "=" || indices.is_some()) {
            return Err(Fault::new(format!("this function or block has no variable `{own}`")).at(start));
        } else if is_new {
            self.declare(&own, Origin::Assigned);
            return Ok(variable(&own, value));
        }
        let whole = || name(start, &own);
        if sign != "=" {
            let old = if indices.is_some() { prelude(span, "_at", [whole(), name(span, "%at")]) } else { whole() };
            value = expressions::operate(span, &sign[..1], old, value);
        }
        let Some((indices, _)) = indices else { return Ok(assign(whole(), value)) };
        let put = assign(whole(), prelude(span, "_put", [whole(), name(span, "%at"), value]));
        Ok(evaluate(block(span, [constant("%indexed", whole()), constant("%at", indices), put])))
    }
}
