//! The `stablehlo` and `linalg` formats: MLIR text of static shapes, with the entry `@main`.

mod linalg;
mod scalar;
mod stablehlo;
mod text;

use std::collections::{BTreeMap, BTreeSet};

use flowg_compile::Target;
use flowg_ir::{ConstId, FunctionGraph, Module, Node, Op};

use crate::legal::{Dialect, Legal, legalize, literal_bytes, unique_names};
use crate::weights::Weights;
use crate::{Emitter, Error, Output};
use text::{Text, Typed, quoted};

/// Prints a node other than a constant, and gives its results.
type PrintNode = fn(&mut Printer<'_>, &FunctionGraph, &Node, &[Typed]) -> Result<Vec<Typed>, Error>;

/// One of the two formats.
pub(crate) struct Mlir {
    dialect: Dialect,
    suffix: &'static str,
    /// Whether unsigned integers have types of their own.
    unsigned_types: bool,
    /// The operation that makes a constant.
    constant: &'static str,
    node: PrintNode,
}

pub(crate) use linalg::LINALG;
pub(crate) use stablehlo::STABLEHLO;

struct Printer<'a> {
    format: &'a Mlir,
    text: Text,
    /// Defined at the start of the function, where every region sees them.
    constants: BTreeMap<ConstId, Typed>,
}

impl Emitter for Mlir {
    fn name(&self) -> &str {
        self.dialect.name
    }

    fn suffix(&self) -> Option<&str> {
        Some(self.suffix)
    }

    fn emit(&self, module: &Module, _: &Target, output: Output<'_>) -> Result<(), Error> {
        let legal = legalize(module, &self.dialect)?;
        let mut weights = Weights::beside(&output, legal.module.constants().len());
        let text = self.print(&legal, &mut weights)?;
        weights.write_with(&text, output)
    }
}

impl Mlir {
    fn print(&self, Legal { module, graph, assertions, .. }: &Legal, weights: &mut Weights) -> Result<String, Error> {
        let mut p = Printer { format: self, text: Text::new(self.unsigned_types), constants: BTreeMap::new() };
        let [input_names, output_names] = unique_names(graph);
        let inputs: Vec<_> = graph.inputs().iter().map(|(_, input)| p.text.value(graph.ty(*input))).collect();
        let declared = |x: &Typed, key: &str, name: &str| format!("{x}: {} {{flowg.{key} = {}}}", x.text, quoted(name));
        let mut arguments: Vec<_> =
            inputs.iter().zip(&input_names).map(|(x, name)| declared(x, "name", name)).collect();

        let mut used = BTreeSet::new();
        graph.walk(&mut |_, node| used.extend(if let Op::Constant(id) = node.op() { Some(*id) } else { None }));
        for id in used {
            let (constant, tensor) = (module.constant(id), module.constant(id).to_tensor());
            let value = if let Some(key) = weights.take(constant.name(), &tensor) {
                let value = p.text.value(constant.ty());
                arguments.push(declared(&value, "weight", &key));
                value
            } else {
                p.text.origin = constant.name().into();
                p.constant(constant.ty(), tensor.bytes())
            };
            p.constants.insert(id, value);
        }

        let mut results = p.nodes(graph, &inputs)?;
        if let Some(failed) = results.pop_if(|_| !assertions.is_empty()) {
            p.assert(&failed, assertions);
        }
        p.text.end("return", &results);
        let result = |(x, name): (&Typed, &String)| format!("{} {{flowg.name = {}}}", x.text, quoted(name));
        let results: Vec<_> = results.iter().zip(&output_names).map(result).collect();
        let (arguments, results, body) = (arguments.join(",\n    "), results.join(",\n    "), p.text.finish());
        let text = format!(
            "module {{\n  func.func public @main(\n    {arguments}\n  ) -> (\n    {results}\n  ) {{\n{body}  }}\n}}\n"
        );
        Ok(text)
    }
}

impl Printer<'_> {
    /// `bytes` are all the elements, or the one that they all are.
    fn constant(&mut self, ty: &flowg_ir::Type, bytes: &[u8]) -> Typed {
        let elements = text::dense(ty, bytes);
        self.text.assign(ty, |result| format!("{} {elements} : {}", self.format.constant, result.text))
    }

    /// Fails with the message that `failed` is the index of, if it is one.
    fn assert(&mut self, failed: &Typed, messages: &[String]) {
        let failed = self.text.extract(failed, &[]);
        for (index, message) in messages.iter().enumerate() {
            let index = self.text.let_be(&format!("arith.constant {index} : i32"));
            let holds = self.text.let_be(&format!("arith.cmpi ne, {failed}, {index} : i32"));
            self.text.line(&format!("cf.assert {holds}, {}", quoted(message)));
        }
    }

    fn nodes(&mut self, graph: &FunctionGraph, arguments: &[Typed]) -> Result<Vec<Typed>, Error> {
        let mut values = vec![None; graph.value_count()];
        graph.inputs().iter().zip(arguments).for_each(|((_, input), x)| values[input.index()] = Some(x.clone()));
        let get =
            |values: &[Option<Typed>], value: &flowg_ir::Value| values[value.index()].clone().expect("it is defined");
        let around = self.text.origin.clone();
        for node in graph.nodes() {
            self.text.origin = node.origin().into();
            let operands: Vec<_> = node.operands().iter().map(|operand| get(&values, operand)).collect();
            let ty = graph.ty(node.results()[0]);
            let results = match *node.op() {
                Op::Constant(id) => vec![self.constants[&id].clone()],
                Op::Literal(value, dtype) => vec![self.constant(ty, &literal_bytes(value, dtype))],
                Op::Broadcast(_) if ty.elements().as_const() == Some(0) => vec![self.constant(ty, &[])],
                _ => (self.format.node)(self, graph, node, &operands)?,
            };
            node.results().iter().zip(results).for_each(|(result, x)| values[result.index()] = Some(x));
        }
        self.text.origin = around;
        Ok(graph.outputs().iter().map(|(_, output)| get(&values, output)).collect())
    }
}
