//! Registers and lines of PTX.

use std::fmt::{self, Display, Write};

use flowg_compile::Kernel;
use flowg_compile::kernel::{Elem, Id, Role, Ty};

use super::Generation;

/// What a register holds. Instructions give the bits their meaning.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Predicate,
    Half,
    Word,
    Long,
}

impl Class {
    const ALL: [Self; 4] = [Self::Predicate, Self::Half, Self::Word, Self::Long];

    pub(super) fn name(self) -> &'static str {
        ["pred", "b16", "b32", "b64"][self as usize]
    }

    fn letter(self) -> char {
        ['p', 'h', 'r', 'd'][self as usize]
    }

    /// The registers of a value in one thread. Two halves share one, and a tile is spread over 32 lanes.
    pub(super) fn of(ty: Ty) -> (Self, u32) {
        match ty {
            Ty::Vector(Elem::Bool, lanes) => (Self::Predicate, lanes),
            Ty::Vector(Elem::F16, lanes) => (Self::Word, lanes.div_ceil(2)),
            Ty::Vector(Elem::F64 | Elem::Long, lanes) => (Self::Long, lanes),
            Ty::Vector(_, lanes) => (Self::Word, lanes),
            Ty::Matrix(Role::Sum | Role::A32 | Role::B32, rows, columns) => (Self::Word, rows * columns / 32),
            Ty::Matrix(_, rows, columns) => (Self::Word, rows * columns / 64),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Register(pub(super) Class, u32);

impl Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}{}", self.0.letter(), self.1)
    }
}

/// `{%r1, %r2}`.
pub(super) fn list(registers: &[Register]) -> String {
    format!("{{{}}}", registers.iter().map(Register::to_string).collect::<Vec<_>>().join(", "))
}

/// A kernel being printed. A value is the registers that its definition wrote, which other values may share.
pub(super) struct Writer<'a> {
    pub(super) kernel: &'a Kernel,
    pub(super) generation: Generation,
    pub(super) values: Vec<Vec<Register>>,
    /// The bits of each value that is a constant.
    pub(super) constants: Vec<Option<u32>>,
    pub(super) variables: Vec<Vec<Register>>,
    /// The address of each buffer argument.
    pub(super) buffers: Vec<Register>,
    /// The address of each workgroup array.
    pub(super) arrays: Vec<Register>,
    counts: [u32; 4],
    labels: u32,
    body: String,
}

impl<'a> Writer<'a> {
    pub(super) fn new(kernel: &'a Kernel, generation: Generation) -> Self {
        let (values, constants) = (vec![vec![]; kernel.types.len()], vec![None; kernel.types.len()]);
        let (variables, buffers, arrays, counts, labels, body) = Default::default();
        Self { kernel, generation, values, constants, variables, buffers, arrays, counts, labels, body }
    }

    pub(super) fn ty(&self, id: Id) -> Ty {
        self.kernel.types[id.0 as usize]
    }

    pub(super) fn value(&self, id: Id) -> Vec<Register> {
        self.values[id.0 as usize].clone()
    }

    pub(super) fn scalar(&self, id: Id) -> Register {
        self.values[id.0 as usize][0]
    }

    pub(super) fn register(&mut self, class: Class) -> Register {
        self.counts[class as usize] += 1;
        Register(class, self.counts[class as usize] - 1)
    }

    pub(super) fn registers(&mut self, ty: Ty) -> Vec<Register> {
        let (class, count) = Class::of(ty);
        (0..count).map(|_| self.register(class)).collect()
    }

    pub(super) fn line(&mut self, instruction: impl Display) {
        writeln!(self.body, "  {instruction};").expect("a string takes any text");
    }

    /// An instruction that writes a new register.
    pub(super) fn op(&mut self, class: Class, opcode: &str, operands: &[&dyn Display]) -> Register {
        let result = self.register(class);
        let operands: String = operands.iter().map(|operand| format!(", {operand}")).collect();
        self.line(format_args!("{opcode} {result}{operands}"));
        result
    }

    pub(super) fn word(&mut self, opcode: &str, operands: &[&dyn Display]) -> Register {
        self.op(Class::Word, opcode, operands)
    }

    pub(super) fn copy(&mut self, to: &[Register], from: &[Register]) {
        to.iter().zip(from).for_each(|(to, from)| self.line(format_args!("mov.{} {to}, {from}", to.0.name())));
    }

    /// The two halves of a word, or the two words of a long.
    pub(super) fn split(&mut self, whole: Register) -> [Register; 2] {
        let parts = [(); 2].map(|()| self.register(if whole.0 == Class::Long { Class::Word } else { Class::Half }));
        self.line(format_args!("mov.{} {}, {whole}", whole.0.name(), list(&parts)));
        parts
    }

    pub(super) fn label(&mut self) -> String {
        self.labels += 1;
        format!("$L{}", self.labels)
    }

    pub(super) fn place(&mut self, label: &str) {
        writeln!(self.body, "{label}:").expect("a string takes any text");
    }

    /// The declarations of the registers, and then the code.
    pub(super) fn finish(self) -> String {
        let used = Class::ALL.into_iter().zip(self.counts).filter(|&(_, count)| count > 0);
        used.map(|(class, count)| format!("  .reg .{} %{}<{count}>;\n", class.name(), class.letter()))
            .collect::<String>()
            + &self.body
    }
}
