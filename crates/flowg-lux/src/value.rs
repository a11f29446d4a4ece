//! What an expression is at compile time. Only arrays are left for the device.

use std::cell::RefCell;
use std::rc::Rc;

use flowg_ir::trace::Id;
use flowg_ir::{DType, Dim};
use foldhash::HashMap;

use crate::builtins::Builtin;
use crate::eval::{Bits, Coding, Derived, Model};
use crate::fault::{Fault, Result, Severity};
use crate::labels::Labels;
use crate::syntax::tree::{Function, Name};

/// The deepest nesting of lists, tuples and records, and the most members in one with all below it.
const MAX_DEPTH: usize = 64;
const MAX_MEMBERS: usize = 1 << 22;

#[derive(Clone)]
pub(crate) enum Val {
    None,
    Bool(bool),
    /// A number or an expression over sizes. It takes the type of the array that it meets.
    Int(Dim),
    Float(f64),
    Text(Name),
    /// Text with values in it that only a run can tell, each with its decimals.
    Message(Rc<[(Val, Option<u8>)]>),
    Array(Id, Labels),
    Group(Rc<Group>),
    Range(Rc<[Val; 2]>),
    DType(DType),
    /// The type of complex numbers whose parts have this one.
    ComplexType(DType),
    Function(Rc<Closure>),
    Builtin(&'static Builtin),
    Derived(Rc<Derived>),
    Module(Scope),
    Model(Rc<Model>),
    Codec(Rc<Coding>),
    Bits(Rc<Bits>),
    /// What JMax or Joule has set on other paths only. It takes the type that those give it.
    Unset,
    /// What an expression with a fault gave. Whatever uses it fails in silence.
    Poison,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bracket {
    List,
    Tuple,
    Record,
    /// A real and an imaginary part: two plain floats, or two arrays of one shape in f32 or f64.
    Complex,
}

pub(crate) struct Group {
    pub(crate) bracket: Bracket,
    /// Of a record's members, or a complex number's parts.
    pub(crate) names: Vec<Name>,
    pub(crate) members: Vec<Val>,
    depth: usize,
    weight: usize,
}

impl Group {
    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        match self.bracket {
            Bracket::Record | Bracket::Complex => self.names.iter().position(|own| **own == *name),
            _ => name.parse().ok().filter(|&index| index < self.members.len()),
        }
    }

    pub(crate) fn with(&self, members: Vec<Val>) -> Result<Val> {
        Val::group(self.bracket, self.names.clone(), members)
    }
}

pub(crate) struct Closure {
    pub(crate) function: Rc<Function>,
    pub(crate) scope: Scope,
}

impl From<Id> for Val {
    fn from(id: Id) -> Self {
        Self::Array(id, Labels::None)
    }
}

impl Val {
    pub(crate) fn int(value: impl Into<Dim>) -> Self {
        Self::Int(value.into())
    }

    fn group(bracket: Bracket, names: Vec<Name>, members: Vec<Val>) -> Result<Self> {
        let inner =
            || members.iter().filter_map(|member| if let Self::Group(group) = member { Some(group) } else { None });
        let depth = 1 + inner().map(|group| group.depth).max().unwrap_or(0);
        let weight = members.len() + inner().map(|group| group.weight).sum::<usize>();
        if depth > MAX_DEPTH || weight > MAX_MEMBERS {
            let cause = format!("lists, tuples and records nest up to {MAX_DEPTH} deep and hold {MAX_MEMBERS} values");
            return Err(Fault::new(cause).with(Severity::Fatal));
        }
        Ok(Self::Group(Rc::new(Group { bracket, names, members, depth, weight })))
    }

    pub(crate) fn list(members: impl IntoIterator<Item = Val>) -> Result<Self> {
        Self::group(Bracket::List, vec![], members.into_iter().collect())
    }

    pub(crate) fn tuple(members: impl IntoIterator<Item = Val>) -> Result<Self> {
        Self::group(Bracket::Tuple, vec![], members.into_iter().collect())
    }

    /// Of two fields with one name, the later value takes the earlier place.
    pub(crate) fn record<S: Into<Name>>(fields: impl IntoIterator<Item = (S, Val)>) -> Result<Self> {
        let (mut names, mut members, mut places) = (Vec::new(), Vec::new(), HashMap::default());
        for (name, value) in fields {
            let name: Name = name.into();
            match *places.entry(name.clone()).or_insert(names.len()) {
                place if place < names.len() => members[place] = value,
                _ => (_, _) = (names.push(name), members.push(value)),
            }
        }
        Self::group(Bracket::Record, names, members)
    }

    /// The parts must be [alike](Bracket::Complex).
    pub(crate) fn complex(parts: [Val; 2]) -> Result<Self> {
        Self::group(Bracket::Complex, vec!["real".into(), "imag".into()], parts.into())
    }

    pub(crate) fn as_complex(&self) -> Option<&[Val]> {
        match self {
            Self::Group(group) if group.bracket == Bracket::Complex => Some(&group.members),
            _ => None,
        }
    }

    /// Whether it is complex, or a list with such a member.
    pub(crate) fn is_complex(&self) -> bool {
        let Self::Group(group) = self else { return false };
        group.bracket == Bracket::Complex
            || group.bracket == Bracket::List && group.members.iter().any(Self::is_complex)
    }

    /// The members of a list or a tuple.
    pub(crate) fn items(&self) -> Option<&[Val]> {
        match self {
            Self::Group(group) if matches!(group.bracket, Bracket::List | Bracket::Tuple) => Some(&group.members),
            _ => None,
        }
    }

    pub(crate) fn as_record(&self) -> Option<&Group> {
        match self {
            Self::Group(group) if group.bracket == Bracket::Record => Some(group),
            _ => None,
        }
    }

    pub(crate) fn field(&self, name: &str) -> Option<&Val> {
        self.as_record().and_then(|record| Some(&record.members[record.position(name)?]))
    }

    pub(crate) fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    /// Whether it is a number or a truth value that has no type yet.
    pub(crate) fn is_weak(&self) -> bool {
        matches!(self, Self::Bool(_) | Self::Int(_) | Self::Float(_))
    }

    /// Whether it can stand for an array.
    pub(crate) fn is_numeric(&self) -> bool {
        match self {
            Self::Array(..) | Self::Range(_) => true,
            Self::Group(group) => group.bracket == Bracket::List && group.members.iter().all(Self::is_numeric),
            _ => self.is_weak(),
        }
    }

    pub(crate) fn as_f64(&self) -> Option<f64> {
        match self {
            Self::Float(value) => Some(*value),
            Self::Int(dim) => dim.as_const().map(|value| value as f64),
            _ => None,
        }
    }

    pub(crate) fn labels(&self) -> Labels {
        if let Self::Array(_, labels) = self { labels.clone() } else { Labels::None }
    }

    /// The same structure with each value that is no group replaced.
    pub(crate) fn map_leaves(&self, f: &mut impl FnMut(&Val) -> Result<Val>) -> Result<Val> {
        match self {
            Self::Group(group) => group.with(group.members.iter().map(|x| x.map_leaves(f)).collect::<Result<_>>()?),
            leaf => f(leaf),
        }
    }

    /// The same structure with each array replaced.
    pub(crate) fn map_arrays(&self, mut f: impl FnMut(Id) -> Result<Id>) -> Result<Val> {
        self.map_leaves(&mut |leaf| match leaf {
            Self::Array(id, labels) => Ok(Self::Array(f(*id)?, labels.clone())),
            other => Ok(other.clone()),
        })
    }

    /// The arrays in it, in order.
    pub(crate) fn arrays(&self) -> Vec<Id> {
        match self {
            Self::Array(id, _) => vec![*id],
            Self::Group(group) => group.members.iter().flat_map(Self::arrays).collect(),
            _ => vec![],
        }
    }

    /// The arrays that it needs, with those in texts and ranges.
    pub(crate) fn held(&self) -> Vec<Id> {
        match self {
            Self::Group(group) => group.members.iter().flat_map(Self::held).collect(),
            Self::Range(ends) => ends.iter().flat_map(Self::held).collect(),
            Self::Message(pieces) => pieces.iter().flat_map(|(piece, _)| piece.held()).collect(),
            _ => self.arrays(),
        }
    }

    /// The variables that it brings along.
    pub(crate) fn scope(&self) -> Option<Scope> {
        match self {
            Self::Function(closure) => Some(closure.scope.clone()),
            Self::Derived(derived) => derived.function.scope(),
            Self::Codec(coding) => Some(coding.closure.scope.clone()),
            _ => None,
        }
    }

    /// The arrays in it, each named by the way to it from `name`.
    pub(crate) fn named_arrays(&self, name: &str) -> Vec<(String, Id)> {
        let Self::Group(group) = self else { return self.arrays().into_iter().map(|id| (name.into(), id)).collect() };
        let step = |index: usize| group.names.get(index).map_or(index.to_string(), Name::to_string);
        let path = |index| if name.is_empty() { step(index) } else { format!("{name}.{}", step(index)) };
        group.members.iter().enumerate().flat_map(|(index, member)| member.named_arrays(&path(index))).collect()
    }
}

/// How a variable may change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Fixed,
    /// By code inside as many maps as its declaration.
    Mutable(usize),
    /// All elements of the innermost map update it. One of rank 0 is held at rank 1 meanwhile.
    Shared {
        is_scalar: bool,
    },
}

pub(crate) struct Cell {
    pub(crate) name: Name,
    pub(crate) value: Val,
    pub(crate) access: Access,
}

#[derive(Clone)]
pub(crate) struct Variable(pub(crate) Rc<RefCell<Cell>>);

impl Variable {
    pub(crate) fn new(name: &str, value: Val, access: Access) -> Self {
        Self(Rc::new(RefCell::new(Cell { name: name.into(), value, access })))
    }

    pub(crate) fn name(&self) -> Name {
        self.0.borrow().name.clone()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn access(&self) -> Access {
        self.0.borrow().access
    }

    pub(crate) fn get(&self) -> Val {
        self.0.borrow().value.clone()
    }

    pub(crate) fn set(&self, value: impl Into<Val>) {
        self.0.borrow_mut().value = value.into();
    }

    /// The array of a variable that only the compiler sets.
    pub(crate) fn id(&self) -> Id {
        self.get().arrays()[0]
    }
}

/// The variables of a block or a file.
#[derive(Clone)]
pub(crate) struct Scope(pub(crate) Rc<Names>);

pub(crate) struct Names {
    pub(crate) own: RefCell<HashMap<Name, Variable>>,
    parent: Option<Scope>,
    is_file: bool,
}

impl Scope {
    pub(crate) fn file(parent: Option<Scope>) -> Self {
        Self(Rc::new(Names { own: RefCell::default(), parent, is_file: true }))
    }

    pub(crate) fn inner(&self) -> Self {
        Self(Rc::new(Names { own: RefCell::default(), parent: Some(self.clone()), is_file: false }))
    }

    fn chain(&self) -> impl Iterator<Item = &Scope> {
        std::iter::successors(Some(self), |scope| scope.0.parent.as_ref())
    }

    /// The scope of the file that it is in.
    pub(crate) fn of_file(&self) -> Scope {
        self.chain().find(|scope| scope.0.is_file).expect("every block is in a file").clone()
    }

    /// The scope of what its file has without an import.
    pub(crate) fn of_prelude(&self) -> Scope {
        self.of_file().0.parent.clone().unwrap_or_else(|| self.clone())
    }

    pub(crate) fn own(&self, name: &str) -> Option<Variable> {
        self.0.own.borrow().get(name).cloned()
    }

    pub(crate) fn find(&self, name: &str) -> Option<Variable> {
        self.chain().find_map(|scope| scope.own(name))
    }

    /// A variable of a block, not of a file.
    pub(crate) fn local(&self, name: &str) -> Option<Variable> {
        self.chain().take_while(|scope| !scope.0.is_file).find_map(|scope| scope.own(name))
    }

    pub(crate) fn declare(&self, name: &str, value: Val, access: Access) -> Variable {
        let variable = Variable::new(name, value, access);
        self.0.own.borrow_mut().insert(variable.name(), variable.clone());
        variable
    }

    pub(crate) fn own_names(&self) -> Vec<Name> {
        self.0.own.borrow().keys().cloned().collect()
    }

    pub(crate) fn names(&self) -> Vec<Name> {
        self.chain().flat_map(Self::own_names).collect()
    }
}
