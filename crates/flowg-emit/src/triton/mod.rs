//! The `triton` format: a Python file with one kernel for each fused group, and a launcher.

mod elements;
mod kernel;
mod scalar;
mod templates;

use std::collections::HashMap;

use flowg_compile::schedule::{Block, Exit, Schedule, schedule};
use flowg_compile::{Condition, Port, Region, Target};
use flowg_ir::{CachedAttention, DType, Dim, DimOp, Module, Op, ReduceOp, Tensor, Type, UnaryOp};

use crate::legal::{Dialect, assumptions, for_kernels};
use crate::weights::Weights;
use crate::{Emitter, Error, Output};
use kernel::{Kernel, Pointer, list};

const LAUNCHER: &str = include_str!("launcher.py");

const DIALECT: Dialect = Dialect {
    name: "triton",
    symbolic: true,
    has,
    keeps,
    channels_first: false,
    orders_nan: true,
    drops_updates: true,
    rough_powers: true,
    rough_sines: false,
    fails: true,
};

fn has(op: &Op, _: DType) -> bool {
    match op {
        Op::Unary(UnaryOp::Sigmoid | UnaryOp::Rsqrt) | Op::Sort { .. } => false,
        Op::Scan { op, .. } => *op == ReduceOp::Sum,
        _ => op.is_primitive() || *op == Op::Softmax,
    }
}

/// The template takes the plainest attention over a cache.
fn keeps(op: &Op, operands: &[&Type]) -> bool {
    let Op::CachedAttention(given) = op else { return false };
    *given == CachedAttention::default().scale(given.scale).precision(given.precision) && operands[1] == operands[2]
}

pub(crate) struct Triton;

impl Emitter for Triton {
    fn name(&self) -> &str {
        DIALECT.name
    }

    fn suffix(&self) -> Option<&str> {
        Some("_triton.py")
    }

    fn emit(&self, module: &Module, _: &Target, output: Output<'_>) -> Result<(), Error> {
        let schedule = schedule(&for_kernels(module, &DIALECT)?, &Target::minimal())?;
        let mut weights = Weights::beside(&output, schedule.constants.len());
        let text = File { schedule: &schedule, kernels: HashMap::new(), text: LAUNCHER.into(), tables: vec![] }
            .print(&mut weights)?;
        weights.write_with(&text, output)
    }
}

/// A string, with every character that is not plain written as its code.
fn quoted(text: &str) -> String {
    let spell = |c: char| {
        if c == ' ' || c.is_ascii_graphic() && !"\"\\".contains(c) {
            c.into()
        } else {
            format!("\\U{:08x}", u32::from(c))
        }
    };
    format!("\"{}\"", text.chars().map(spell).collect::<String>())
}

fn bytes(bytes: &[u8]) -> String {
    format!("bytes.fromhex(\"{}\")", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
}

/// Over the dictionary `s`.
fn size(dim: &Dim) -> String {
    dim.fold(&i64::to_string, &|symbol| format!("s[\"{symbol}\"]"), &|op, a, b| match op {
        DimOp::Add => format!("({a} + {b})"),
        DimOp::Mul => format!("({a} * {b})"),
        DimOp::Min => format!("min({a}, {b})"),
        DimOp::Max => format!("max({a}, {b})"),
        _ => format!("({a} // {b})"),
    })
}

/// A list or a dictionary's entries, one to a line.
fn lines(depth: usize, items: impl IntoIterator<Item = String>) -> String {
    let indent = "    ".repeat(depth);
    let items: String = items.into_iter().map(|item| format!("\n{indent}    {item},")).collect();
    if items.is_empty() { items } else { format!("{items}\n{indent}") }
}

fn conditions<'a>(depth: usize, given: impl IntoIterator<Item = &'a Condition>, more: Vec<(Dim, String)>) -> String {
    let all = given.into_iter().map(|condition| (condition.value.clone(), condition.fault.clone())).chain(more);
    lines(depth, all.map(|(value, fault)| format!("(lambda s: {}, {})", size(&value), quoted(&fault))))
}

fn port(port: &Port) -> String {
    let symbols = list(port.shape.iter().map(|dim| dim.as_symbol().map_or("None".into(), quoted)));
    let dtype = if port.dtype == DType::Bool { "bool".into() } else { scalar::type_name(port.dtype) };
    format!(
        "Port({}, torch.{dtype}, [{symbols}], lambda s: [{}], {})",
        quoted(&port.name),
        list(port.shape.iter().map(size)),
        port.buffer
    )
}

struct File<'a> {
    schedule: &'a Schedule,
    /// The name of each distinct kernel, by its parameters and its body.
    kernels: HashMap<String, String>,
    text: String,
    /// What the codecs look up. Their buffers follow the schedule's.
    tables: Vec<Vec<u8>>,
}

impl File<'_> {
    fn print(mut self, weights: &mut Weights) -> Result<String, Error> {
        let (schedule, module, routine) = (self.schedule, &self.schedule.module, &self.schedule.routines[0]);
        let blocks = routine.blocks.iter().map(|block| self.block(block)).collect::<Result<Vec<_>, _>>()?;
        let mut constants = Vec::new();
        for (buffer, constant) in schedule.constants.iter().map(|(buffer, id)| (buffer, module.constant(*id))) {
            let data = constant.data();
            let tensor = if constant.codec().is_some() {
                Tensor::from_bytes(DType::U8, [data.len()], data.clone())?
            } else {
                constant.to_tensor()
            };
            constants.push(format!(
                "{buffer}: {}",
                weights.take(constant.name(), &tensor).map_or_else(|| bytes(data), |key| quoted(&key))
            ));
        }
        constants.extend(
            self.tables
                .iter()
                .zip(schedule.buffers.len()..)
                .map(|(table, buffer)| format!("{buffer}: {}", bytes(table))),
        );
        let sizes = |region: Region| {
            let buffers = schedule.buffers.iter().enumerate().filter(|(_, buffer)| buffer.region == region);
            lines(1, buffers.map(|(index, buffer)| format!("{index}: lambda s: {}", size(&buffer.bytes))))
        };
        let bounds = module.symbols().iter().map(|symbol| {
            format!(
                "\"{}\": ({}, {})",
                symbol.name(),
                symbol.min(),
                symbol.max().map_or("math.inf".into(), |max| max.to_string())
            )
        });
        let assumed = assumptions(module).into_iter().filter(|dim| !routine.is_measured(dim));
        let assumed = assumed.map(|dim| (dim.clone(), format!("the graph holds only where {dim} >= 0"))).collect();
        let arguments = [
            format!("bounds={{{}}}", list(bounds)),
            format!("constants={{{}}}", lines(1, constants)),
            format!("states={{{}}}", sizes(Region::Globals)),
            format!("working={{{}}}", sizes(Region::Registers)),
            format!("inputs=[{}]", lines(1, routine.inputs.iter().map(port))),
            format!("outputs=[{}]", lines(1, routine.outputs.iter().map(port))),
            format!("entropy={}", if routine.effects.entropy { "True" } else { "False" }),
            format!("assertions=[{}]", lines(1, routine.effects.assertions.iter().map(|text| quoted(text)))),
            format!("conditions=[{}]", conditions(1, &routine.conditions, assumed)),
            format!("blocks=[{}]", lines(1, blocks)),
        ];
        Ok(format!(
            "{}\n\nPROGRAM = Program({})\nrun, reset = PROGRAM.run, PROGRAM.reset\n",
            self.text,
            lines(0, arguments)
        ))
    }

    fn block(&mut self, block: &Block) -> Result<String, Error> {
        let (mut launches, mut limits) = (Vec::new(), Vec::new());
        for task in &block.tasks {
            let mut kernel = Kernel::new(&self.schedule.module, block, task);
            let programs = kernel.write_group();
            let written = kernel.finish()?;
            for count in written.counts {
                let (room, fault) =
                    (Dim::from(i32::MAX) - count, format!("{:?}: a tensor has 2^31 elements or more", task.name));
                match room.as_const() {
                    Some(..0) => return Err(Error::Unsupported(vec![fault])),
                    None if limits.iter().all(|(known, _)| *known != room) => limits.push((room, fault)),
                    _ => {}
                }
            }
            let count = self.kernels.len();
            let name = self.kernels.entry(written.code).or_insert_with_key(|code| {
                // Triton would compile again for each size that is 1, and treat it as no tensor.
                let scalars = list((0..written.sizes.len()).map(|index| format!("\"n{index}\"")));
                self.text += &format!("\n\n@triton.jit(do_not_specialize=[{scalars}])\ndef kernel_{count}{code}");
                format!("kernel_{count}")
            });
            let buffers = written.pointers.into_iter().map(|pointer| match pointer {
                Pointer::Buffer(buffer) => buffer,
                Pointer::Table(table) => {
                    let known = self.tables.iter().position(|known| *known == table).unwrap_or(self.tables.len());
                    self.tables.extend((known == self.tables.len()).then_some(table));
                    self.schedule.buffers.len() + known
                }
            });
            let sizes = list([&programs].into_iter().chain(&written.sizes).map(size));
            launches.push(format!("Launch({}, {name}, [{}], lambda s: [{sizes}])", quoted(&task.name), list(buffers)));
        }
        let after = match &block.exit {
            Exit::End => "None".into(),
            Exit::Jump(next) => next.to_string(),
            Exit::Branch { flag, then, otherwise } => format!("{then} if read({flag}, torch.uint8) else {otherwise}"),
            Exit::Measure { count, symbol, next } => {
                format!("s.update({{\"{symbol}\": read({count}, torch.int32)}}) or {next}")
            }
        };
        Ok(format!(
            "Block([{}], [{}], lambda read, s: {after})",
            conditions(2, &block.conditions, limits),
            lines(2, launches)
        ))
    }
}
