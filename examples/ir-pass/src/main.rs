//! Fuses `x * sigmoid(x)` into one `silu` with the rewriter, runs the result and saves it as `fused.fg`.

use flowg_ir::passes::{PassManager, cse, from_fn};
use flowg_ir::{Bindings, Interpreter, Module, Pattern, Result, Rule, Tensor, UnaryOp};

const PROGRAM: &str = r#"flowg 1
symbol N min=1
function "main" {
  %x = input "x" : f32[N]
  %twice = add(%x, %x)
  %again = add(%x, %x)
  %gate = sigmoid(%again)
  %y = mul(%gate, %twice)
  output "y" %y
}"#;

fn main() -> Result<()> {
    let mut module = Module::from_text(PROGRAM)?;

    // A rule says what replaces a match. The rewriter does the wiring, and verifies the result.
    let x = Pattern::capture(0);
    let fuse = Rule::new("fuse-silu", x.clone() * x.unary(UnaryOp::Sigmoid), |b, captured| b.silu(captured[0]));
    PassManager::new().with(from_fn("cse", cse)).with(fuse).run(&mut module)?;

    let outputs = Interpreter::new(&module, &Bindings::new())?.run("main", &[Tensor::from_f32([2], &[0.0, 20.0])?])?;
    println!("{}{:?}", module.to_text(), outputs[0].to_f32());
    module.save("fused.fg")
}
