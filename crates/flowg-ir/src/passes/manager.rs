//! Running passes in order.

use crate::{FunctionGraph, Module, Result, with_bodies};

/// A named step from a function to one that computes the same.
pub trait Pass {
    /// What errors and listings call it.
    fn name(&self) -> &str;

    /// Transforms one function, or one body of a branch or a loop. It may add constants and symbols to the module.
    fn run(&mut self, module: &mut Module, function: &FunctionGraph) -> Result<FunctionGraph>;
}

struct FromFn<F>(String, F);

impl<F: FnMut(&mut Module, &FunctionGraph) -> Result<FunctionGraph>> Pass for FromFn<F> {
    fn name(&self) -> &str {
        &self.0
    }

    fn run(&mut self, module: &mut Module, function: &FunctionGraph) -> Result<FunctionGraph> {
        self.1(module, function)
    }
}

/// The pass that a function is, as in `from_fn("cse", cse)`.
pub fn from_fn(
    name: impl Into<String>,
    run: impl FnMut(&mut Module, &FunctionGraph) -> Result<FunctionGraph>,
) -> impl Pass {
    FromFn(name.into(), run)
}

type Observer<'a> = Box<dyn FnMut(&str, &Module, &FunctionGraph) + 'a>;

/// A pipeline of passes. Each runs on the bodies of a function's branches and loops, and then on the function.
///
/// ```
/// use flowg_ir::Module;
/// use flowg_ir::passes::{FoldConstants, PassManager, cse, from_fn};
///
/// let mut module = Module::from_text(
///     r#"flowg 1
///     function "main" {
///       %x = input "x" : f32[]
///       %two = literal() f32 2.0
///       %four = mul(%two, %two)
///       %a = add(%x, %four)
///       %b = add(%x, %four)
///       %y = mul(%a, %b)
///       output "y" %y
///     }"#,
/// )?;
/// let mut sizes = Vec::new();
/// PassManager::new()
///     .with(FoldConstants::new())
///     .with(from_fn("cse", cse))
///     .after_each(|pass, _, function| sizes.push(format!("{pass}: {}", function.nodes().len())))
///     .run(&mut module)?;
/// assert_eq!(sizes, ["fold-constants: 4", "cse: 3"]);
/// # Ok::<(), flowg_ir::Error>(())
/// ```
#[derive(Default)]
pub struct PassManager<'a> {
    passes: Vec<Box<dyn Pass + 'a>>,
    observer: Option<Observer<'a>>,
}

impl<'a> PassManager<'a> {
    /// An empty pipeline.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a pass at the end.
    #[must_use]
    pub fn with(mut self, pass: impl Pass + 'a) -> Self {
        self.passes.push(Box::new(pass));
        self
    }

    /// Keeps the passes whose names `keep` accepts.
    #[must_use]
    pub fn only(mut self, keep: impl Fn(&str) -> bool) -> Self {
        self.passes.retain(|pass| keep(pass.name()));
        self
    }

    /// Shows `observer` the name of each pass and the function that it has left.
    #[must_use]
    pub fn after_each(mut self, observer: impl FnMut(&str, &Module, &FunctionGraph) + 'a) -> Self {
        self.observer = Some(Box::new(observer));
        self
    }

    /// The names of the passes, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.passes.iter().map(|pass| pass.name())
    }

    /// Transforms every function of a module.
    pub fn run(&mut self, module: &mut Module) -> Result<()> {
        for function in module.clone().functions() {
            let function = self.run_on(module, function)?;
            module.replace_function(function)?;
        }
        Ok(())
    }

    /// Transforms one function that was built on `module`. An error names the pass.
    pub fn run_on(&mut self, module: &mut Module, function: &FunctionGraph) -> Result<FunctionGraph> {
        let mut latest = None;
        for pass in &mut self.passes {
            let next = with_bodies(module, latest.as_ref().unwrap_or(function), &mut |module, f| pass.run(module, f));
            let next = latest.insert(next.map_err(|error| error.within(format_args!("pass {}", pass.name())))?);
            self.observer.iter_mut().for_each(|observer| observer(pass.name(), module, next));
        }
        Ok(latest.unwrap_or_else(|| function.clone()))
    }
}
