//! The `stablehlo` and `linalg` formats: MLIR text of static shapes, with the entry `@main`.

mod linalg;
mod scalar;
mod stablehlo;
mod text;

use std::collections::BTreeMap;
use std::io;

use flowg_compile::Target;
use flowg_io::PendingFile;
use flowg_ir::{ConstId, DType, FunctionGraph, Module, Node, Op, Tensor};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::legal::{Dialect, Legal, each_node, legalize, literal_bytes, unique_names};
use crate::{Emitter, Error, Output};
use text::{Text, Typed, quoted};

/// A constant of more bytes than this is an argument, where there is a file to hold it.
const MOST_INLINE_BYTES: usize = 1024;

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
        let beside = output.beside(".safetensors");
        let (text, weights) = self.print(&legalize(module, &self.dialect)?, beside.is_some())?;
        let mut file = beside.filter(|_| !weights.is_empty()).map(|path| PendingFile::create(&path)).transpose()?;
        file.as_mut().map(|file| file.append(|out| write_weights(&weights, out))).transpose()?;
        output.write_with(file, |out| out.write_all(text.as_bytes()))
    }
}

impl Mlir {
    /// The text, and the key and value of each argument that is a weight. Keys sort in the order of the arguments.
    fn print(&self, Legal { module, graph }: &Legal, apart: bool) -> Result<(String, Vec<(String, Tensor)>), Error> {
        let mut p = Printer { format: self, text: Text::new(self.unsigned_types), constants: BTreeMap::new() };
        let [input_names, output_names] = unique_names(graph);
        let inputs: Vec<_> = graph.inputs().iter().map(|(_, input)| p.text.value(graph.ty(*input))).collect();
        let declared = |x: &Typed, key: &str, name: &str| format!("{x}: {} {{flowg.{key} = {}}}", x.text, quoted(name));
        let mut arguments: Vec<_> =
            inputs.iter().zip(&input_names).map(|(x, name)| declared(x, "name", name)).collect();

        let (mut used, mut weights) = (std::collections::BTreeSet::new(), Vec::new());
        each_node(graph, &mut |_, node| used.extend(if let Op::Constant(id) = node.op() { Some(*id) } else { None }));
        let digits = used.len().to_string().len();
        for id in used {
            let (constant, tensor) = (module.constant(id), module.constant(id).to_tensor());
            let value = if apart && tensor.bytes().len() > MOST_INLINE_BYTES {
                let (value, key) =
                    (p.text.value(constant.ty()), format!("{:0digits$}.{}", weights.len(), constant.name()));
                arguments.push(declared(&value, "weight", &key));
                weights.push((key, tensor));
                value
            } else {
                p.text.origin = constant.name().into();
                p.constant(constant.ty(), tensor.bytes())
            };
            p.constants.insert(id, value);
        }

        let results = p.nodes(graph, &inputs)?;
        p.text.end("return", &results);
        let result = |(x, name): (&Typed, &String)| format!("{} {{flowg.name = {}}}", x.text, quoted(name));
        let results: Vec<_> = results.iter().zip(&output_names).map(result).collect();
        let (arguments, results, body) = (arguments.join(",\n    "), results.join(",\n    "), p.text.finish());
        let text = format!(
            "module {{\n  func.func public @main(\n    {arguments}\n  ) -> (\n    {results}\n  ) {{\n{body}  }}\n}}\n"
        );
        Ok((text, weights))
    }
}

impl Printer<'_> {
    /// `bytes` are all the elements, or the one that they all are.
    fn constant(&mut self, ty: &flowg_ir::Type, bytes: &[u8]) -> Typed {
        let elements = text::dense(ty, bytes);
        self.text.assign(ty, |result| format!("{} {elements} : {}", self.format.constant, result.text))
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

/// The library lays out the header; the tensors follow it straight from where they are mapped.
fn write_weights(weights: &[(String, Tensor)], out: &mut dyn io::Write) -> io::Result<()> {
    let mut order: Vec<_> = weights.iter().collect();
    // Wider elements first keeps each tensor aligned.
    order.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().bytes()));
    let mut end = 0;
    let entries = order.iter().map(|(key, tensor)| {
        let data_offsets = (end, end + tensor.bytes().len());
        end = data_offsets.1;
        (key.clone(), TensorInfo { dtype: stored_type(tensor.dtype()), shape: tensor.shape().to_vec(), data_offsets })
    });
    let header = Metadata::new(None, entries.collect()).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    order.iter().try_for_each(|(_, tensor)| out.write_all(tensor.bytes()))
}

fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::U16 => Dtype::U16,
        DType::I32 => Dtype::I32,
        DType::U32 => Dtype::U32,
        DType::I64 => Dtype::I64,
        DType::U64 => Dtype::U64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        _ => Dtype::U8,
    }
}
