//! Builds a graph with a custom operation, rewrites it with a pass, checks it, runs it and saves it as `cube.fg`.

use std::collections::HashMap;

use flowg_ir::{BinaryOp, Bindings, Builder, CustomOp, DType, FunctionGraph, Interpreter, Module, Op, Result};
use flowg_ir::{Symbol, Tensor, Type};

/// A pass is a function from graph to graph. This one turns `x + x` into `x * 2`.
fn doubled(module: &mut Module, graph: &FunctionGraph) -> Result<FunctionGraph> {
    let mut b = Builder::new(module, graph.name());
    let inputs = graph.inputs().iter().map(|(name, x)| (*x, b.input(name, graph.ty(*x).clone())));
    let mut copies: HashMap<_, _> = inputs.collect();
    for node in graph.nodes() {
        let operands: Vec<_> = node.operands().iter().map(|x| copies[x]).collect();
        let results = match (node.op(), &operands[..]) {
            (Op::Binary(BinaryOp::Add), &[x, y]) if x == y => {
                let two = b.literal(2, b.ty(x).dtype())?;
                vec![b.mul(x, two)?]
            }
            (op, _) => b.push_wired(op.clone(), &operands, node.wires())?,
        };
        copies.extend(node.results().iter().copied().zip(results));
    }
    graph.outputs().iter().for_each(|(name, x)| b.output(name, copies[x]));
    b.finish()
}

fn main() -> Result<()> {
    let mut module = Module::new();
    let vector = Type::new(DType::F32, [module.add_symbol(Symbol::new("N", 1, None)?)?]);

    // The body says what the operation means, so every device and format takes it.
    let mut b = Builder::new(&mut module, "cube");
    let x = b.input("x", vector.clone());
    let cubed = b.mul(x, x).and_then(|square| b.mul(square, x))?;
    b.output("y", cubed);
    let cube = CustomOp::new("cube", [vector.clone()], [vector.clone()]).with_body(b.finish()?)?;

    let mut b = Builder::new(&mut module, "main");
    let x = b.input("x", vector);
    let y = b.add(x, x).and_then(|twice| b.push(Op::Custom(cube.into()), &[twice]))?;
    b.output("y", y[0]);
    let graph = b.finish()?;

    let graph = doubled(&mut module, &graph)?;
    module.add_function(graph)?;
    module.verify()?;
    let outputs = Interpreter::new(&module, &Bindings::new())?.run("main", &[Tensor::from_f32([2], &[1.0, -1.5])?])?;
    println!("{}{:?}", module.to_text(), outputs[0].to_f32());
    module.save("cube.fg")
}
