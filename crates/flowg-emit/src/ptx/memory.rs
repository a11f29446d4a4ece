//! Loads, stores and atomics.

use flowg_compile::kernel::{Access, AsyncCopy, Atomic, Id, Memory, Ty};

use super::writer::{Class, Register, Writer, list};

/// The type of an access to these registers, and the registers as its operand.
fn moved(registers: &[Register]) -> (String, String) {
    match registers {
        [only] => (only.0.name().into(), only.to_string()),
        _ => (format!("v{}.{}", registers.len(), registers[0].0.name()), list(registers)),
    }
}

impl Writer<'_> {
    /// The address of an element of this many bytes.
    pub(super) fn address(&mut self, memory: Memory, index: Id, bytes: u32) -> Register {
        let index = self.scalar(index);
        let start = match memory {
            Memory::Shared(array) => return self.word("mad.lo.u32", &[&index, &bytes, &{ self.arrays[array] }]),
            Memory::Buffer(buffer) => self.buffers[buffer],
            Memory::Table(table) => self.op(Class::Long, "mov.u64", &[&format_args!("table{table}")]),
        };
        self.op(Class::Long, "mad.wide.u32", &[&index, &bytes, &start])
    }

    /// The state space of an access, and what it may assume.
    fn space(&self, memory: Memory) -> &'static str {
        match memory {
            Memory::Shared(_) => "shared",
            Memory::Table(_) => "global.nc",
            Memory::Buffer(buffer) => match self.kernel.buffers[buffer] {
                Access::Constant => "global.nc",
                // With dependent launch, the kernel before may write it after this one has started.
                Access::Read | Access::Write => "global",
                Access::Coherent => "relaxed.gpu.global",
            },
        }
    }

    pub(super) fn load(&mut self, memory: Memory, index: Id, ty: Ty) -> Vec<Register> {
        let (address, space) = (self.address(memory, index, ty.bytes()), self.space(memory));
        let registers = self.registers(if ty == Ty::BOOL { Ty::U32 } else { ty });
        let (width, operand) = moved(&registers);
        self.line(format_args!("ld.{space}.{width} {operand}, [{address}]"));
        if ty == Ty::BOOL { vec![self.op(Class::Predicate, "setp.ne.u32", &[&operand, &0])] } else { registers }
    }

    pub(super) fn store(&mut self, memory: Memory, index: Id, value: Id) {
        let (ty, mut registers) = (self.ty(value), self.value(value));
        if ty == Ty::BOOL {
            registers = vec![self.word("selp.u32", &[&1, &0, &registers[0]])];
        }
        let (address, space, (width, operand)) =
            (self.address(memory, index, ty.bytes()), self.space(memory), moved(&registers));
        self.line(format_args!("st.{space}.{width} [{address}], {operand}"));
    }

    pub(super) fn start_copy(&mut self, copy: AsyncCopy) {
        let bytes = self.kernel.shared[copy.shared].0.bytes();
        let to = self.address(Memory::Shared(copy.shared), copy.to, bytes);
        let from = self.address(Memory::Buffer(copy.buffer), copy.from, bytes);
        let read = self.word("selp.u32", &[&bytes, &0, &{ self.scalar(copy.condition) }]);
        // Only the widest can pass the first cache by.
        let cache = if bytes == 16 { "cg" } else { "ca" };
        self.line(format_args!("cp.async.{cache}.shared.global [{to}], [{from}], {bytes}, {read}"));
    }

    pub(super) fn atomic(&mut self, op: Atomic, memory: Memory, index: Id, value: Id) -> Register {
        let (bytes, value) = (self.ty(value).bytes(), self.scalar(value));
        let place = format!("[{}]", self.address(memory, index, bytes));
        let (space, bits) = (if let Memory::Shared(_) = memory { "shared" } else { "global" }, 8 * bytes);
        match op {
            Atomic::Add => self.op(value.0, &format!("atom.{space}.add.u{bits}"), &[&place, &value]),
            Atomic::ReplaceIf(expected) => {
                self.op(value.0, &format!("atom.{space}.cas.b{bits}"), &[&place, &{ self.scalar(expected) }, &value])
            }
        }
    }
}
