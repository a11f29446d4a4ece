//! Joule. Its types are inferred while it is parsed, which gives each literal its type and each method its owner.
//!
//! A struct, a tuple or an enum becomes a record, and an array of them a record of arrays. A `&mut` parameter is copied
//! in and out. `std/_library.joule` declares the library, and `std/_joule.lux` has the operators.

mod annotations;
mod calls;
mod expressions;
mod formats;
mod items;
mod operators;
mod patterns;
mod places;
mod statements;
mod types;

use std::collections::{HashMap, HashSet};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;

use items::{Definition, Owner, Signature};
use places::Local;
use types::{Ty, Types};

use super::foreign::build::{constant, name};
use super::foreign::{Cursor, Language, Reader, exits};
use super::tree::{Block, Name};
use crate::fault::Result;
use crate::files::Span;

/// What the parser knows of the function or the closure at hand.
#[derive(Default)]
struct Context {
    scopes: Vec<HashMap<Name, Local>>,
    /// The first scope that is its own.
    first_scope: usize,
    result: Option<Ty>,
    /// For each open loop, the type that a `break` has given it.
    loops: Vec<Option<Ty>>,
    /// The outermost scope with a vector whose length has changed, since the innermost loop began.
    resized: Option<usize>,
}

struct Parser {
    cursor: Cursor,
    is_library: bool,
    types: Types,
    /// Structs and enums.
    definitions: HashMap<Name, Rc<Definition>>,
    aliases: HashMap<Name, (Vec<Name>, Ty)>,
    type_names: HashSet<Name>,
    /// By their paths, as `Point::new`.
    functions: HashMap<Name, Rc<Signature>>,
    constants: HashMap<Name, Ty>,
    /// The functions that change the length of a vector which they borrow.
    resizing: HashSet<Name>,
    /// The modules and enums whose members need no path.
    opened: Vec<Name>,
    /// The `impl` and `mod` blocks around the place at hand.
    owners: Vec<Owner>,
    generics: HashMap<Name, Ty>,
    context: Context,
    /// The type that the next closure must have.
    closure_type: Option<Ty>,
    /// The type of each literal, which is known at the end.
    literals: Vec<(Span, Ty)>,
    /// Functions and constants, which come before all else.
    hoisted: Block,
    names_made: usize,
}

impl Deref for Parser {
    type Target = Cursor;

    fn deref(&self) -> &Cursor {
        &self.cursor
    }
}

impl DerefMut for Parser {
    fn deref_mut(&mut self) -> &mut Cursor {
        &mut self.cursor
    }
}

impl Reader for Parser {}

/// The statements of a program, given the number and the text of the library's file and of its own.
pub(crate) fn parse([library, program]: [(u32, &str); 2]) -> Result<Block> {
    let open =
        |(file, text): (u32, &str)| Cursor::new(text, Span { file, start: 0, end: text.len() as u32 }, Language::Joule);
    let mut parser = Parser {
        cursor: open(library)?,
        is_library: true,
        types: Types::default(),
        definitions: HashMap::new(),
        aliases: HashMap::new(),
        type_names: HashSet::new(),
        functions: HashMap::new(),
        constants: HashMap::new(),
        resizing: HashSet::new(),
        opened: vec![],
        owners: vec![],
        generics: HashMap::new(),
        context: Context::default(),
        closure_type: None,
        literals: vec![],
        hoisted: vec![],
        names_made: 0,
    };
    parser.file()?;
    (parser.cursor, parser.is_library) = (open(program)?, false);
    let script = parser.file()?;
    let literals = parser.literals.iter().enumerate().map(|(number, &(span, ty))| {
        constant(&literal_type(number), name(span, &format!("%{}", parser.types.element(ty))))
    });
    let mut statements: Block = literals.collect();
    statements.extend(parser.hoisted.into_iter().chain(script));
    exits::of_file(&mut statements).map(|()| statements)
}

fn literal_type(number: usize) -> String {
    format!("%type{number}")
}

impl Parser {
    /// What a file has beside its items.
    fn file(&mut self) -> Result<Block> {
        self.survey()?;
        self.declare_items()?;
        self.context = Context { scopes: vec![HashMap::new()], ..Context::default() };
        let mut body = statements::Body::default();
        while !self.is_done() {
            self.statement(&mut body)?;
        }
        self.unit_block(body)
    }

    /// A name that no other variable has.
    fn fresh(&mut self, stem: &str) -> Name {
        self.names_made += 1;
        format!("{stem}#{}", self.names_made).into()
    }
}
