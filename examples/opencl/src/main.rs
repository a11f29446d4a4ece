//! Compiles a module with flowg, prints its kernels as OpenCL C, runs them, and checks them against the interpreter.
//!
//!     cargo run -- model.fgt

mod host;
mod print;

use flowg_compile::{Target, compile};
use flowg_ir::{Bindings, DType, Interpreter, Module, Tensor};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What every symbol is taken to be.
const SIZE: i64 = 37;

fn main() -> Result<()> {
    let path = std::env::args().nth(1).ok_or("give the path of a .fgt file")?;
    let module = Module::from_text(&std::fs::read_to_string(path)?)?;
    let program = compile(&module, &Target::minimal())?;
    let kernels = program.kernels().iter().zip(&program.plan().kernels);
    let source = print::PRELUDE.to_owned() + &kernels.map(|(code, info)| print::kernel(code, &info.name)).collect::<String>();
    print!("{source}");

    let sizes: Bindings = module.symbols().iter().map(|symbol| (symbol.name(), SIZE)).collect();
    let function = module.functions().first().ok_or("the module has no function")?;
    let mut inputs = Vec::new();
    for (number, (_, value)) in function.inputs().iter().enumerate() {
        let shape = function.ty(*value).eval(&sizes)?;
        let wave: Vec<_> = (0..shape.iter().product()).map(|i: usize| ((i * 7 + number) as f32).sin()).collect();
        inputs.push(match function.ty(*value).dtype() {
            DType::I32 => Tensor::from_i32(shape, &Vec::from_iter(wave.iter().map(|x| (x.abs() * 9.0) as i32)))?,
            _ => Tensor::from_f32(shape, &wave)?,
        });
    }
    let expected = Interpreter::new(&module, &sizes)?.run(function.name(), &inputs)?;
    let found = host::run(&program, &source, &inputs, &sizes)?;
    for ((name, _), (expected, found)) in function.outputs().iter().zip(expected.iter().zip(&found)) {
        let pairs = expected.to_f64().into_iter().zip(found.to_f64());
        if let Some((a, b)) = pairs.into_iter().find(|(a, b)| a != b && !((a - b).abs() / a.abs().max(1.0)).le(&1e-5)) {
            return Err(format!("output {name:?} has {b} where the interpreter has {a}").into());
        }
        eprintln!("{name}: {} agrees with the interpreter", found.ty());
    }
    Ok(())
}
