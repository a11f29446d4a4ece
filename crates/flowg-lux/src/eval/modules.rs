//! Files: the program's own, those that it imports, and the standard library.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::Evaluator;
use crate::fault::{Fault, Result, Severity, fail};
use crate::syntax::parse;
use crate::syntax::tree::{Action, Argument, Expr, Statement};
use crate::value::{Access, Closure, Scope, Val};

/// The deepest chain of imports.
const MAX_IMPORTS: usize = 64;

macro_rules! library {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!("../../std/", $name, ".lux")))),+] };
}

/// Each module's name and source. What `core` declares needs no import. Those that start with `_` serve the others.
pub(crate) const LIBRARY: &[(&str, &str)] = library!(
    "core",
    "calendar",
    "codecs",
    "fourier",
    "geometry",
    "graph",
    "image",
    "integrate",
    "interpolate",
    "linalg",
    "ml",
    "nn",
    "optimize",
    "random",
    "series",
    "signal",
    "sparse",
    "special",
    "stats",
    "strings",
    "table",
    "ui",
    "_blocks",
    "_complex",
    "_einsum",
    "_elimination",
    "_householder",
    "_implicit",
    "_schur",
    "_symmetric"
);

/// The modules that a program is told to import.
fn public() -> impl Iterator<Item = &'static (&'static str, &'static str)> {
    LIBRARY[1..].iter().filter(|(name, _)| !name.starts_with('_'))
}

/// The standard module that is called so, or that has a function of that name.
pub(super) fn home_of(name: &str) -> Option<&'static str> {
    let declaration = format!("\nfn {name}(");
    let found = public().find(|(module, text)| *module == name || text.contains(&declaration));
    found.map(|(module, _)| *module).filter(|_| !name.starts_with('_'))
}

impl Evaluator {
    /// Runs a file's top level in the present scope, and gives the value of its last statement.
    pub(crate) fn file(&mut self, name: &str, text: &str, folder: Option<PathBuf>) -> Result<Val> {
        let file = self.files.add(name, text, folder);
        let statements = parse(file, &self.files.get(file).text.clone()).map_err(|mut faults| {
            let last = faults.pop().expect("a failed parse has a fault");
            self.faults.extend(faults);
            last.with(Severity::Fatal)
        })?;
        self.run_file(file, &statements)
    }

    pub(super) fn run_file(&mut self, file: u32, statements: &[Statement]) -> Result<Val> {
        for statement in statements {
            let Action::Function(function) = &statement.action else { continue };
            let is_here = |known: Val| matches!(known, Val::Function(known) if known.function.span.file == file);
            if self.scope.own(&function.name).is_some_and(|known| is_here(known.get())) {
                self.report(Fault::new(format!("there are two functions `{}`", function.name)).at(function.span))?;
            }
            let closure = Closure { function: function.clone(), scope: self.scope.clone() };
            self.scope.declare(&function.name, Val::Function(Rc::new(closure)), Access::Fixed);
            self.prepare_stage(function).or_else(|fault| self.report(fault.at(function.span)))?;
        }
        self.statements(statements)
    }

    fn module(&mut self, key: PathBuf, load: impl FnOnce(&mut Self) -> Result<Val>) -> Result<Scope> {
        match self.modules.get(&key) {
            Some(Some(scope)) => return Ok(scope.clone()),
            Some(None) => fail!("{} imports itself, directly or through other files", key.display()),
            None if self.modules.values().filter(|scope| scope.is_none()).count() == MAX_IMPORTS => {
                fail!("imports nest more than {MAX_IMPORTS} deep");
            }
            None => {}
        }
        let scope = Scope::file(Some(self.prelude.clone()));
        self.modules.insert(key.clone(), None);
        let loaded = self.within(scope.clone(), load);
        self.modules.remove(&key);
        loaded.map(|_| self.modules.insert(key, Some(scope.clone()))).map(|_| scope)
    }

    pub(super) fn library(&mut self, name: &str) -> Result<Scope> {
        let names = || public().map(|(name, _)| *name);
        let (_, text) = LIBRARY.iter().find(|(known, _)| *known == name).ok_or_else(|| {
            let fault = Fault::new(format!("there is no module `{name}`, nor a {name}.lux beside this file"));
            fault
                .help(format!("the standard ones are {}", names().collect::<Vec<_>>().join(", ")))
                .suggest(name, names())
        })?;
        self.module(name.into(), |evaluator| evaluator.file(&format!("{name}.lux"), text, None))
    }

    /// A path as the file at hand means it: code lies beside the code that names it, unless the user has named it.
    pub(super) fn beside(&self, path: &str) -> PathBuf {
        if self.source.settings.iter().any(|(_, value)| value == path) {
            return path.into();
        }
        self.files.get(self.here.file).folder.clone().unwrap_or_default().join(path)
    }

    pub(super) fn import(&mut self, name: &str, path: Option<&Expr>, sizes: &[Argument]) -> Result<()> {
        let is_standard = LIBRARY.iter().any(|(known, _)| *known == name);
        let path = match path {
            Some(path) => Some(self.eval(path).and_then(|path| self.string(&path)).map(|path| self.beside(&path))?),
            None => Some(self.beside(&format!("{name}.lux"))).filter(|path| !is_standard && path.exists()),
        };
        let value = match path {
            None => Val::Module(self.library(name)?),
            Some(path) if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("lux")) => {
                let text = self.importing(|_| Ok(crate::read_source(&path)?))?;
                let (key, folder) = (path.canonicalize().unwrap_or(path.clone()), path.parent().map(Path::to_owned));
                Val::Module(self.module(key, |evaluator| evaluator.file(&path.display().to_string(), &text, folder))?)
            }
            Some(path) => self.arguments(sizes).and_then(|sizes| self.import_model(name, &path, sizes))?,
        };
        self.scope.declare(name, value, Access::Fixed);
        Ok(())
    }
}
