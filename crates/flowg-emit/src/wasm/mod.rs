//! The `wasm` format: the Kernel IR, written for one thread, as a WebAssembly module with 128-bit SIMD.
//!
//! The module imports only `env.memory`, of which the host may use all past the pages that it asks for. Each kernel
//! is exported under its name, and takes the address of its arguments and its three group counts. The arguments are
//! words: the address of each buffer, then each scalar.

mod code;

use flowg_compile::{Contents, Executable, Language, Plan, Program, Target};
use flowg_ir::{Bytes, Module};
use rayon::prelude::*;

use crate::Error;

const FUNCTIONS: &str = include_str!("functions.wat");
/// Workgroup arrays lie below this, and tables from it on. No buffer starts lower, so an access's constant offset may
/// be this large even if the rest of its index is negative.
const RESERVED_BYTES: u32 = 1 << 16;

fn data(address: u32, words: &[u32]) -> String {
    let bytes: String = words.iter().flat_map(|word| word.to_le_bytes()).map(|byte| format!("\\{byte:02x}")).collect();
    format!("(data (i32.const {address}) \"{bytes}\")\n")
}

/// The bits of a float, or of an integer after `i`.
fn constant(word: &str) -> u32 {
    let float = word.parse().map(f32::to_bits).ok();
    float.or_else(|| word.strip_prefix('i')?.parse().ok()).expect("the functions' constants are numbers")
}

/// A plan whose kernels are the functions of one module.
#[doc(hidden)]
pub struct WasmProgram {
    program: Program,
    kernels_text: String,
    binary: Vec<u8>,
    pages: u32,
}

impl WasmProgram {
    /// What one thread of WebAssembly has.
    pub fn target() -> Target {
        let mut target = Target::minimal();
        (target.workgroup_barriers, target.vector_unit) = (false, true);
        (target.float64, target.atomics64) = (true, true);
        target
    }

    /// Compiles every function of `module`.
    pub fn compile(module: &Module) -> Result<Self, Error> {
        let program = flowg_compile::compile(module, &Self::target())?;
        let (mut tables, mut free) = (Vec::<(&[u32], u32)>::new(), RESERVED_BYTES);
        let mut text = String::new();
        for table in program.kernels().iter().flat_map(|kernel| &kernel.tables) {
            if tables.iter().all(|(known, _)| known != table) {
                text += &data(free, table);
                tables.push((table, free));
                free += 4 * table.len() as u32;
            }
        }
        // Engines build a constant vector in several steps, so the functions load theirs.
        let mut functions = String::new();
        for word in
            FUNCTIONS.lines().filter(|line| !line.trim_start().starts_with(";;")).flat_map(str::split_whitespace)
        {
            let Some(bits) = word.strip_prefix('#').map(constant) else {
                functions.extend([word, " "]);
                continue;
            };
            free = free.next_multiple_of(16);
            text += &data(free, &[bits; 4]);
            functions += &format!("i32.const 0 v128.load offset={free} ");
            free += 16;
        }
        let pages = free.div_ceil(1 << 16);
        text = format!("(module (import \"env\" \"memory\" (memory {pages}))\n{text}{functions}\n");
        let kernels = program.kernels().par_iter().zip(&program.plan().kernels);
        let kernels_text: String = kernels.map(|(kernel, info)| code::print(kernel, &info.name, &tables)).collect();
        let binary = wat::parse_str(text + &kernels_text + ")")
            .map_err(|cause| Error::Unsupported(vec![format!("the module is not valid: {cause}")]))?;
        Ok(Self { program, kernels_text, binary, pages })
    }

    /// The buffers, kernels and entries.
    pub fn plan(&self) -> &Plan {
        self.program.plan()
    }

    /// The same for the VM.
    pub fn into_executable(self) -> Executable {
        let binary = Bytes::from(self.binary);
        self.program.into_executable(Language::Wasm, &Self::target(), move |_, _| binary.clone())
    }

    /// The kernels' functions, in WebAssembly's text format.
    pub fn kernels_text(&self) -> &str {
        &self.kernels_text
    }

    /// The module.
    pub fn binary(&self) -> &[u8] {
        &self.binary
    }

    /// The pages at the start of memory that the module keeps for itself.
    pub(crate) fn pages(&self) -> u32 {
        self.pages
    }

    /// Each Heap buffer, in order, and what it holds.
    pub(crate) fn constants(&self) -> impl Iterator<Item = (usize, &Contents)> + Clone {
        (0..self.plan().buffers.len()).filter_map(|buffer| Some((buffer, self.program.contents(buffer)?)))
    }
}
