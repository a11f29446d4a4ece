//! Modules, the builder, passes and emitters. Values are their numbers within a function.

use std::path::PathBuf;

use flowg_emit::{Output, Registry};
use flowg_ir::passes::{self, FoldConstants, PassManager, from_fn};
use flowg_ir::{Body, Constant, FunctionGraph, Op, Suspended, Symbol, Tensor, Value};
use pyo3::prelude::*;

use crate::arrays;
use crate::errors::{Failure, Result};
use crate::runner::{Described, described};
use crate::threads::interruptibly;

#[pyfunction]
pub(crate) fn formats() -> Vec<String> {
    Registry::new().names().map(String::from).collect()
}

fn with_pass<'a>(manager: PassManager<'a>, name: &str) -> Result<PassManager<'a>> {
    Ok(match name {
        "cse" => manager.with(from_fn("cse", passes::cse)),
        "dce" => manager.with(from_fn("dce", passes::dce)),
        "decompose" => {
            manager.with(from_fn("decompose", |module, function| passes::decompose(module, function, |_, _| true)))
        }
        "fold-constants" => manager.with(FoldConstants::new()),
        "inline" => manager.with(from_fn("inline", passes::inline)),
        "sink-dequantization" => manager.with(from_fn("sink-dequantization", passes::sink_dequantization)),
        _ => {
            let known = "cse, dce, decompose, fold-constants, inline and sink-dequantization";
            return Err(Failure::Input(format!("there is no pass {name:?}; the passes are {known}")));
        }
    })
}

#[pyclass(module = "flowg._native")]
#[derive(Clone)]
pub(crate) struct Module(pub(crate) flowg_ir::Module);

#[pymethods]
impl Module {
    #[new]
    fn new(text: Option<&str>) -> Result<Self> {
        Ok(Self(text.map_or_else(|| Ok(flowg_ir::Module::new()), flowg_ir::Module::from_text)?))
    }

    fn copy(&self) -> Self {
        self.clone()
    }

    fn text(&self, is_whole: bool) -> String {
        if is_whole { self.0.to_text() } else { self.0.to_brief_text() }
    }

    fn add_symbol(&mut self, name: &str, least: i64, most: Option<i64>) -> Result<()> {
        Ok(self.0.add_symbol(Symbol::new(name, least, most)?).map(drop)?)
    }

    /// It copies the array, which its owner may write later.
    fn add_constant(&mut self, name: &str, array: &Bound<'_, PyAny>) -> Result<usize> {
        let view = arrays::tensor(array)?;
        let tensor = Tensor::from_bytes(view.dtype(), view.shape(), view.bytes().to_vec())?;
        Ok(self.0.add_constant(Constant::new(name, tensor)).index())
    }

    fn constant<'py>(&self, py: Python<'py>, index: usize) -> Result<Bound<'py, PyAny>> {
        let constant =
            self.0.constants().get(index).ok_or_else(|| Failure::Input(format!("there is no constant {index}")))?;
        Ok(arrays::to_python(py, constant.to_tensor().into())?)
    }

    fn add_state(&mut self, name: &str, ty: &str) -> Result<usize> {
        Ok(self.0.add_state(name, ty.parse()?).index())
    }

    fn functions(&self) -> Vec<Function> {
        self.0.functions().iter().cloned().map(Function).collect()
    }

    fn put_function(&mut self, function: &Function, replaces: bool) -> Result<()> {
        let function = function.0.clone();
        Ok(if replaces { self.0.replace_function(function) } else { self.0.add_function(function) }?)
    }

    fn run_passes(&mut self, py: Python<'_>, names: Vec<String>) -> Result<()> {
        let mut module = self.0.clone();
        let run = move || {
            names.iter().try_fold(PassManager::new(), |manager, name| with_pass(manager, name))?.run(&mut module)?;
            Ok(module)
        };
        interruptibly(py, run).map(|module| self.0 = module)
    }

    /// Writes to a path, or else gives the bytes.
    fn emit(&self, py: Python<'_>, format: String, target: String, path: Option<PathBuf>) -> Result<Vec<u8>> {
        let module = self.0.clone();
        interruptibly(py, move || {
            let unknown =
                || Failure::Input(format!("there is no format {format:?}; the formats are {}", formats().join(", ")));
            let (emitter, mut bytes) = (Registry::new().find(&format).ok_or_else(unknown)?, Vec::new());
            let output = path.as_deref().map_or(Output::Stream(&mut bytes), Output::Path);
            emitter.emit(&module, &flowg_runtime::target(&target)?, output).map_err(flowg_runtime::Error::from)?;
            Ok(bytes)
        })
    }
}

#[pyclass(frozen, module = "flowg._native")]
pub(crate) struct Function(FunctionGraph);

/// An operation's name and attributes, its operands and its results.
type Node = (&'static str, Option<String>, Vec<usize>, Vec<usize>);

fn numbered(ports: &[(String, Value)]) -> Vec<(String, usize)> {
    ports.iter().map(|(name, value)| (name.clone(), value.index())).collect()
}

#[pymethods]
impl Function {
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// Each with its type as the text form has it.
    fn inputs(&self) -> Vec<(String, usize, String)> {
        self.0
            .inputs()
            .iter()
            .map(|(name, value)| (name.clone(), value.index(), self.0.ty(*value).to_string()))
            .collect()
    }

    fn outputs(&self) -> Vec<(String, usize)> {
        numbered(self.0.outputs())
    }

    fn nodes(&self) -> Vec<Node> {
        let numbers = |values: &[Value]| values.iter().map(|value| value.index()).collect();
        let nodes = self.0.nodes().iter();
        nodes
            .map(|it| (it.op().name(), it.op().attributes_text(), numbers(it.operands()), numbers(it.results())))
            .collect()
    }
}

#[pyclass(module = "flowg._native")]
pub(crate) struct Builder {
    module: Py<Module>,
    /// Until it is finished.
    suspended: Option<Suspended>,
    /// Those that Python has been given, which it knows by their places here.
    values: Vec<Value>,
}

impl Builder {
    fn take(&mut self) -> Result<Suspended> {
        self.suspended.take().ok_or_else(|| Failure::Input("the function has been finished".into()))
    }

    /// Lets `add` add nodes, and gives the number and the type of each value that it returns.
    fn build(
        &mut self,
        py: Python<'_>,
        operands: &[usize],
        add: impl FnOnce(&mut flowg_ir::Builder<'_>, &[Value]) -> flowg_ir::Result<Vec<Value>>,
    ) -> Result<Vec<(usize, Described)>> {
        let operands = operands.iter().map(|&number| self.values.get(number).copied()).collect::<Option<Vec<_>>>();
        let operands = operands.ok_or_else(|| Failure::Input("an operand belongs to another function".into()))?;
        let (suspended, mut module) = (self.take()?, self.module.try_borrow_mut(py).map_err(PyErr::from)?);
        let mut b = flowg_ir::Builder::resume(&mut module.0, suspended);
        let results = add(&mut b, &operands).map(|results| {
            let numbered = (self.values.len()..).zip(results.iter().map(|&value| described(b.ty(value)))).collect();
            self.values.extend(results);
            numbered
        });
        self.suspended = Some(b.suspend());
        Ok(results?)
    }
}

#[pymethods]
impl Builder {
    #[new]
    fn new(module: Bound<'_, Module>, name: &str) -> PyResult<Self> {
        let suspended = flowg_ir::Builder::new(&mut module.try_borrow_mut()?.0, name).suspend();
        Ok(Self { module: module.unbind(), suspended: Some(suspended), values: Vec::new() })
    }

    fn input(&mut self, py: Python<'_>, name: &str, ty: &str) -> Result<Vec<(usize, Described)>> {
        self.build(py, &[], |b, _| Ok(vec![b.input(name, ty.parse()?)]))
    }

    fn output(&mut self, py: Python<'_>, name: &str, value: usize) -> Result<()> {
        let add = |b: &mut flowg_ir::Builder<'_>, value: &[Value]| {
            b.output(name, value[0]);
            Ok(Vec::new())
        };
        self.build(py, &[value], add).map(drop)
    }

    /// Adds an operation as the text form spells it. Elementwise ones broadcast their operands.
    fn push(
        &mut self,
        py: Python<'_>,
        name: &str,
        attributes: &str,
        operands: Vec<usize>,
        bodies: Vec<PyRef<'_, Function>>,
    ) -> Result<Vec<(usize, Described)>> {
        let bodies = bodies.iter().map(|body| Body::new(body.0.clone())).collect::<flowg_ir::Result<_>>()?;
        self.build(py, &operands, |b, operands| {
            let value = match (Op::from_text(name, attributes, b.module(), bodies)?, operands) {
                (Op::Binary(op), &[x, y]) => b.binary(op, x, y),
                (Op::Compare(op), &[x, y]) => b.compare(op, x, y),
                (Op::Select, &[condition, x, y]) => b.select(condition, x, y),
                (Op::State(slot), []) => b.state(slot),
                (op, _) => return b.push(op, operands),
            };
            Ok(vec![value?])
        })
    }

    fn assign(&mut self, py: Python<'_>, slot: usize, value: usize) -> Result<Vec<(usize, Described)>> {
        let slot = self.module.try_borrow(py).map_err(PyErr::from)?.0.state_ids().nth(slot);
        let slot = slot.ok_or_else(|| Failure::Input("the state slot belongs to another module".into()))?;
        self.build(py, &[value], |b, value| Ok(vec![b.assign(slot, value[0])?]))
    }

    /// Adds a node of another function of the module, on other operands.
    fn copy(
        &mut self,
        py: Python<'_>,
        function: &Function,
        position: usize,
        operands: Vec<usize>,
    ) -> Result<Vec<(usize, Described)>> {
        let node = function.0.nodes().get(position).ok_or_else(|| Failure::Input("there is no such node".into()))?;
        // A rewrite may have given an operand further users, so nothing is moved.
        let is_kept = |wire: &flowg_ir::Wire| if *wire == flowg_ir::Wire::Move { flowg_ir::Wire::Read } else { *wire };
        self.build(py, &operands, |b, operands| {
            b.set_origin(node.origin());
            b.push_wired(node.op().clone(), operands, &Vec::from_iter(node.wires().iter().map(is_kept)))
        })
    }

    fn finish(&mut self, py: Python<'_>) -> Result<Function> {
        let (suspended, mut module) = (self.take()?, self.module.try_borrow_mut(py).map_err(PyErr::from)?);
        Ok(Function(flowg_ir::Builder::resume(&mut module.0, suspended).finish()?))
    }
}
