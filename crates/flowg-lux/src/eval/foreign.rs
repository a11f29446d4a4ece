//! What JMax and Joule need of the evaluator: their preludes, and values that are set on some paths only.

use std::rc::Rc;

use super::Evaluator;
use crate::array_ops::ArrayOps;
use crate::fault::Result;
use crate::syntax::tree::{Action, Pattern, Statement, Storage};
use crate::syntax::{Language, jmax, joule, parse};
use crate::value::{Access, Closure, Scope, Val};

const JMAX: &str = include_str!("../../std/_jmax.lux");
const JOULE: &str = include_str!("../../std/_joule.lux");
const JOULE_DECLARATIONS: &str = include_str!("../../std/_library.joule");

impl Val {
    /// How many of its parts have not been set.
    pub(super) fn unset_parts(&self) -> usize {
        match self {
            Self::Group(group) => group.members.iter().map(Self::unset_parts).sum(),
            _ => usize::from(matches!(self, Self::Unset)),
        }
    }
}

impl Evaluator {
    /// What stands for a value on a path that has not set it, and so never reads it.
    pub(super) fn blank(&mut self, like: &Val) -> Result<Val> {
        like.map_arrays(|id| {
            let zero = self.trace.literal(0, self.trace.dtype(id))?;
            self.trace.broadcast(zero, &self.trace.shape(id))
        })
    }

    /// Runs a prelude, and gives the scope of a program that has it.
    ///
    /// Its public functions are the program's alone, so that it can wrap those of Lux under their own names. All that
    /// it sees itself is there with a `%` in front, for the parser to call.
    fn prelude_of(&mut self, name: &str, text: &str) -> Result<Scope> {
        let file = self.files.add(name, text, None);
        let statements = parse(file, &self.files.get(file).text.clone()).map_err(|mut faults| faults.swap_remove(0))?;
        let (own, exported) = (Scope::file(Some(self.prelude.clone())), Scope::file(None));
        self.modules.insert(name.into(), Some(own.clone()));
        self.within(own.clone(), |evaluator| evaluator.statements(&statements))?;
        for Statement { action, .. } in &statements {
            match action {
                Action::Function(function) => {
                    let closure = Val::Function(Rc::new(Closure { function: function.clone(), scope: own.clone() }));
                    // A name that is a keyword of Lux ends in `_`.
                    let home = if function.name.starts_with('_') { &own } else { &exported };
                    home.declare(function.name.trim_end_matches('_'), closure, Access::Fixed);
                }
                Action::Declare(Storage::Var, Pattern::Name(name), ..) => self.globals.extend(own.own(name)),
                _ => {}
            }
        }
        for variable in own.names().iter().filter_map(|name| own.find(name)) {
            exported.declare(&format!("%{}", variable.name()), variable.get(), Access::Fixed);
        }
        exported.declare("%unset", Val::Unset, Access::Fixed);
        Ok(Scope::file(Some(exported)))
    }

    /// Runs the top level of the program, in whichever language it is.
    pub(super) fn top_level(&mut self) -> Result<Val> {
        let source = self.source.clone();
        let folder = Some(source.folder.clone());
        self.scope = match source.language {
            Language::Lux => return self.file(&source.name, &source.text, folder).map(|_| Val::None),
            Language::JMax => self.prelude_of("_jmax.lux", JMAX)?,
            Language::Joule => self.prelude_of("_joule.lux", JOULE)?,
        };
        let file = self.files.add(&source.name, &source.text, folder);
        let text = self.files.get(file).text.clone();
        let statements = if source.language == Language::JMax {
            jmax::parse(file, &text)?
        } else {
            let library = self.files.add("_library.joule", JOULE_DECLARATIONS, None);
            joule::parse([(library, &self.files.get(library).text), (file, &text)])?
        };
        self.run_file(file, &statements)
    }
}
