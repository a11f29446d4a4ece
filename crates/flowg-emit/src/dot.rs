//! Graphviz drawings: a cluster for each function, a box for each node, and types on the edges.

use std::io::{self, Write};

use flowg_compile::Target;
use flowg_ir::{FunctionGraph, Module, Op, Value, Wire};

use crate::{Emitter, Error, Output};

pub(crate) struct Dot;

impl Emitter for Dot {
    fn name(&self) -> &str {
        "dot"
    }

    fn emit(&self, module: &Module, _: &Target, output: Output<'_>) -> Result<(), Error> {
        output.write(|out| {
            writeln!(out, "digraph module {{\n  node [shape=box];\n  edge [fontsize=10];")?;
            module
                .functions()
                .iter()
                .enumerate()
                .try_for_each(|(index, function)| cluster(out, module, index, function))?;
            writeln!(out, "}}")
        })
    }
}

/// A quoted label that shows each line as it is: Graphviz expands both backslashes and entities.
fn label(lines: &[&str]) -> String {
    let escape = |line: &&str| {
        line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;").replace(char::is_control, " ")
    };
    format!("\"{}\"", lines.iter().filter(|line| !line.is_empty()).map(escape).collect::<Vec<_>>().join("\\n"))
}

fn cluster(out: &mut dyn Write, module: &Module, id: usize, function: &FunctionGraph) -> io::Result<()> {
    let edge = |out: &mut dyn Write, value: Value, to: &str, wire: Wire| {
        let from =
            function.producer_index(value).map_or_else(|| format!("i{}", value.index()), |node| format!("n{node}"));
        let (wire, style) = if wire == Wire::Read { ("", "solid") } else { (wire.name(), "bold") };
        writeln!(
            out,
            "    f{id}{from} -> f{id}{to} [label={}, style={style}];",
            label(&[&function.ty(value).to_string(), wire])
        )
    };
    writeln!(out, "  subgraph cluster{id} {{\n    label={};", label(&[function.name()]))?;
    for (name, value) in function.inputs() {
        writeln!(out, "    f{id}i{} [label={}, shape=ellipse];", value.index(), label(&[name]))?;
    }
    for (index, node) in function.nodes().iter().enumerate() {
        let detail = match node.op() {
            Op::Constant(constant) => module.constant(*constant).name(),
            Op::State(slot) => module.state(*slot).name(),
            Op::Custom(custom) => custom.name(),
            _ => node.origin(),
        };
        writeln!(out, "    f{id}n{index} [label={}];", label(&[node.op().name(), detail]))?;
        for (&operand, &wire) in node.operands().iter().zip(node.wires()) {
            edge(out, operand, &format!("n{index}"), wire)?;
        }
    }
    for (index, (name, value)) in function.outputs().iter().enumerate() {
        writeln!(out, "    f{id}o{index} [label={}, shape=ellipse];", label(&[name]))?;
        edge(out, *value, &format!("o{index}"), Wire::Read)?;
    }
    writeln!(out, "  }}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_stay_text() {
        assert_eq!(super::label(&["a\"]; b\\", "", "\\N\n&lt;"]), r#""a\"]; b\\\n\\N &amp;lt;""#);
    }
}
