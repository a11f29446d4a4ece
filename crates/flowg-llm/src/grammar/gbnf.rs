//! llama.cpp's notation for grammars, rewritten as Lark.
//!
//! GBNF has only rules over characters. Lark has a lexer too, and masks are quick only where that does most of the work.
//! So whatever involves no recursion becomes a terminal.

use std::collections::HashMap;
use std::fmt::Write;

/// Parentheses and repetitions inside one another.
const MAX_DEPTH: usize = 24;

type Parsed<T> = Result<T, String>;

enum Item<'a> {
    /// A literal or a class of characters, in Lark's notation.
    Text(String),
    /// A token of the vocabulary, likewise.
    Token(String),
    Rule(&'a str),
    Group(Alternatives<'a>),
    Repeated(Box<Item<'a>>, String),
}

type Alternatives<'a> = Vec<Vec<Item<'a>>>;

impl<'a> Item<'a> {
    /// Whether all that it is made of passes a test.
    fn all(&self, test: &mut impl FnMut(&Self) -> bool) -> bool {
        match self {
            Self::Group(alternatives) => alternatives.iter().flatten().all(|item| item.all(test)),
            Self::Repeated(item, _) => item.all(test),
            _ => test(self),
        }
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    source: &'a str,
    rest: &'a str,
}

impl<'a> Reader<'a> {
    fn fault<T>(&self, cause: impl std::fmt::Display) -> Parsed<T> {
        let line = 1 + self.source[..self.source.len() - self.rest.len()].matches('\n').count();
        Err(format!("line {line}: {cause}"))
    }

    fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, test: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(|c| !test(c)).unwrap_or(self.rest.len()));
        taken
    }

    fn skip_space(&mut self) {
        self.take_while(char::is_whitespace);
        while self.take("#") {
            self.take_while(|c| c != '\n');
            self.take_while(char::is_whitespace);
        }
    }

    fn name(&mut self) -> &'a str {
        self.take_while(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_')
    }

    /// The name before a `::=`, with which the next rule starts.
    fn head(&mut self) -> Option<&'a str> {
        let name = self.name();
        self.skip_space();
        (!name.is_empty() && self.take("::=")).then_some(name)
    }

    fn plain_character(&mut self) -> Parsed<char> {
        let Some(character) = self.rest.chars().next() else { return self.fault("a literal or a class is not closed") };
        self.rest = &self.rest[character.len_utf8()..];
        Ok(character)
    }

    fn character(&mut self) -> Parsed<char> {
        if !self.take("\\") {
            return self.plain_character();
        }
        let digits = match self.plain_character()? {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            't' => return Ok('\t'),
            'r' => return Ok('\r'),
            'n' => return Ok('\n'),
            other if other.is_ascii_punctuation() => return Ok(other),
            other => return self.fault(format!("there is no escape \\{other}")),
        };
        let code = self.rest.get(..digits).and_then(|digits| u32::from_str_radix(digits, 16).ok());
        let Some(character) = code.and_then(char::from_u32) else { return self.fault("an escape names no character") };
        self.rest = &self.rest[digits..];
        Ok(character)
    }

    fn literal(&mut self) -> Parsed<String> {
        let mut text = String::new();
        while !self.take("\"") {
            text.push(self.character()?);
        }
        Ok(serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f"))
    }

    fn class(&mut self) -> Parsed<String> {
        let mut class = String::from(if self.take("^") { "/[^" } else { "/[" });
        while !self.take("]") {
            let first = self.character()?;
            let last = if !self.rest.starts_with("-]") && self.take("-") { self.character()? } else { first };
            _ = write!(class, "\\x{{{:x}}}-\\x{{{:x}}}", u32::from(first), u32::from(last));
        }
        Ok(class + "]/")
    }

    /// `?`, `*`, `+`, or counts in braces.
    fn repetition(&mut self) -> Parsed<Option<String>> {
        if !self.take("{") {
            return Ok(["?", "*", "+"].into_iter().find(|sign| self.take(sign)).map(String::from));
        }
        let counts = self.take_while(|c| c.is_ascii_digit() || c == ',' || c == ' ').replace(' ', "");
        if self.take("}") { Ok(Some(format!("{{{counts}}}"))) } else { self.fault("expected {N}, {N,} or {N,M}") }
    }

    fn item(&mut self, depth: usize) -> Parsed<Item<'a>> {
        if self.take("\"") {
            self.literal().map(Item::Text)
        } else if self.take("[") {
            self.class().map(Item::Text)
        } else if self.take(".") {
            Ok(Item::Text("/(?s:.)/".into()))
        } else if self.take("<") {
            let name = self.take_while(|c| c != '>' && !c.is_whitespace());
            if self.take(">") { Ok(Item::Token(format!("<{name}>"))) } else { self.fault("a token is not closed") }
        } else if self.take("(") {
            let group = self.alternatives(depth + 1)?;
            if self.take(")") { Ok(Item::Group(group)) } else { self.fault("a parenthesis is not closed") }
        } else {
            match self.name() {
                "" => self
                    .fault(format!("expected a rule, a literal or a class before {:?}", format!("{:.20}", self.rest))),
                name => Ok(Item::Rule(name)),
            }
        }
    }

    fn alternatives(&mut self, depth: usize) -> Parsed<Alternatives<'a>> {
        let (mut alternatives, mut sequence, mut own_depth) = (Vec::new(), Vec::new(), depth);
        while own_depth <= MAX_DEPTH {
            self.skip_space();
            if self.rest.is_empty() || self.rest.starts_with(')') || self.clone().head().is_some() {
                alternatives.push(sequence);
                return Ok(alternatives);
            } else if self.take("|") {
                alternatives.push(std::mem::take(&mut sequence));
            } else if let Some(count) = self.repetition()? {
                let Some(item) = sequence.pop() else { return self.fault(format!("nothing stands before {count}")) };
                own_depth += 1;
                sequence.push(Item::Repeated(item.into(), count));
            } else {
                sequence.push(self.item(depth)?);
                own_depth = depth;
            }
        }
        self.fault(format!("it is nested more than {MAX_DEPTH} deep"))
    }
}

struct Writer<'a> {
    numbers: HashMap<&'a str, usize>,
    is_terminal: Vec<bool>,
    /// The bodies of the terminals that are parts of rules.
    parts: Vec<String>,
}

impl<'a> Writer<'a> {
    /// Finds the rules that involve no recursion and no token, starting from those that name no other.
    fn new(rules: &[(&'a str, Alternatives<'a>)]) -> Parsed<Self> {
        let numbers: HashMap<_, _> = rules.iter().enumerate().map(|(number, (name, _))| (*name, number)).collect();
        let (mut users, mut unsettled) = (vec![Vec::new(); rules.len()], vec![0; rules.len()]);
        for (number, (name, body)) in rules.iter().enumerate() {
            let mut missing = None;
            let mut count = |item: &Item<'a>| {
                unsettled[number] += usize::from(!matches!(item, Item::Text(_)));
                let Item::Rule(used) = item else { return true };
                numbers.get(used).map(|&used| users[used].push(number)).ok_or_else(|| missing = Some(*used)).is_ok()
            };
            body.iter().flatten().all(|item| item.all(&mut count));
            if let Some(missing) = missing {
                return Err(format!("the rule {name} uses {missing}, which is not defined"));
            }
        }
        let mut settled: Vec<_> = (0..rules.len()).filter(|&number| unsettled[number] == 0).collect();
        while let Some(number) = settled.pop() {
            for &user in &users[number] {
                unsettled[user] -= 1;
                settled.extend((unsettled[user] == 0).then_some(user));
            }
        }
        Ok(Self { numbers, is_terminal: unsettled.iter().map(|&count| count == 0).collect(), parts: Vec::new() })
    }

    fn name(&self, number: usize) -> String {
        if self.is_terminal[number] { format!("G{number}") } else { format!("g{number}") }
    }

    fn is_regular(&self, item: &Item<'a>) -> bool {
        item.all(&mut |leaf| match leaf {
            Item::Rule(name) => self.is_terminal[self.numbers[name]],
            leaf => matches!(leaf, Item::Text(_)),
        })
    }

    fn item(&mut self, item: &Item<'a>, is_in_terminal: bool) -> String {
        match item {
            Item::Text(text) | Item::Token(text) => text.clone(),
            Item::Rule(name) => self.name(self.numbers[name]),
            Item::Group(group) => format!("({})", self.alternatives(group, is_in_terminal)),
            // Lark refuses a count that can only be 0.
            Item::Repeated(_, count) if count == "{0}" || count.ends_with(",0}") => "\"\"".into(),
            Item::Repeated(inner, count) if matches!(**inner, Item::Repeated(..)) => {
                format!("({}){count}", self.item(inner, is_in_terminal))
            }
            Item::Repeated(inner, count) => self.item(inner, is_in_terminal) + count,
        }
    }

    fn sequence(&mut self, items: &[Item<'a>], is_in_terminal: bool) -> String {
        let stretches: Vec<_> = items.chunk_by(|a, b| self.is_regular(a) == self.is_regular(b)).collect();
        let stretch = |items: &[Item<'a>]| {
            let is_regular = self.is_regular(&items[0]);
            let text = items.iter().map(|item| self.item(item, is_regular)).collect::<Vec<_>>().join(" ");
            if is_in_terminal || !is_regular {
                return text;
            }
            self.parts.push(text);
            format!("GP{}", self.parts.len() - 1)
        };
        if items.is_empty() { "\"\"".into() } else { stretches.into_iter().map(stretch).collect::<Vec<_>>().join(" ") }
    }

    fn alternatives(&mut self, all: &Alternatives<'a>, is_in_terminal: bool) -> String {
        all.iter().map(|items| self.sequence(items, is_in_terminal)).collect::<Vec<_>>().join(" | ")
    }
}

pub(super) fn to_lark(source: &str) -> Parsed<String> {
    let (mut reader, mut rules) = (Reader { source, rest: source.trim_start_matches('\u{feff}') }, Vec::new());
    reader.skip_space();
    while !reader.rest.is_empty() {
        let Some(name) = reader.head() else { return reader.fault("expected a name and ::=") };
        rules.push((name, reader.alternatives(0)?));
    }
    let mut writer = Writer::new(&rules)?;
    let mut lark = format!("start: {}\n", writer.name(*writer.numbers.get("root").ok_or("it has no rule named root")?));
    for (number, (_, body)) in rules.iter().enumerate() {
        _ = writeln!(lark, "{}: {}", writer.name(number), writer.alternatives(body, writer.is_terminal[number]));
    }
    writer.parts.iter().enumerate().for_each(|(number, body)| _ = writeln!(lark, "GP{number}: {body}"));
    Ok(lark)
}
