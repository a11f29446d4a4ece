//! A kernel's module: its declarations, and its statements.

use flowg_compile::kernel::{Binary, Builtin, Elem, Expr, Memory, Scope, Stmt, Ty};
use flowg_compile::{Kernel, Target};

use super::Generation;
use super::launch::{HEADER_BYTES, Launch};
use super::writer::{Class, Register, Writer, list};

pub(super) fn print(kernel: &Kernel, name: &str, target: &Target) -> String {
    let is_asynchronous = kernel.any(|stmt| matches!(stmt, Stmt::StartMatMul(_)));
    // Only the kernels that need it are tied to one generation.
    let generation =
        Generation::of(target).min(if is_asynchronous { Generation::HopperOnly } else { Generation::Hopper });
    let mut w = Writer::new(kernel, generation);
    w.declare();
    let mut launch = Launch::begin(&mut w, target.dependent_launch);
    w.block(&kernel.body, &mut launch);
    launch.end(&mut w);

    let mut text = format!(".version 8.0\n.target {}\n.address_size 64\n\n", generation.name());
    if !kernel.shared.is_empty() {
        text += ".extern .shared .align 1024 .b8 workgroup[];\n";
    }
    for (number, table) in kernel.tables.iter().enumerate() {
        let words: Vec<_> = table.iter().map(|word| format!("{word:#x}")).collect();
        text += &format!(".global .align 4 .b32 table{number}[{}] = {{{}}};\n", words.len(), words.join(", "));
    }
    let bytes = (HEADER_BYTES + 8 * kernel.buffers.len() + 4 * kernel.scalars).next_multiple_of(8);
    text += &format!(".visible .entry {name}(.param .align 8 .b8 arguments[{bytes}])\n");
    text += &format!(".maxntid {}, 1, 1\n.minnctapersm {}\n", kernel.threads, kernel.resident.max(1));
    format!("{text}{{\n{}}}\n", w.finish())
}

impl Writer<'_> {
    fn declare(&mut self) {
        let kernel = self.kernel;
        self.variables = kernel.variables.iter().map(|&ty| self.registers(ty)).collect();
        for number in 0..kernel.buffers.len() {
            let place = format!("[arguments+{}]", HEADER_BYTES + 8 * number);
            let address = self.op(Class::Long, "ld.param.u64", &[&place]);
            self.buffers.push(address);
        }
        // With the widest elements first, every array is aligned and none needs padding.
        let offset = |number: usize| -> u32 {
            let rank = |number: usize| (std::cmp::Reverse(kernel.shared[number].0.bytes()), number);
            let earlier = kernel.shared.iter().enumerate().filter(|&(other, _)| rank(other) < rank(number));
            earlier.map(|(_, (ty, len))| ty.bytes() * len).sum()
        };
        for number in 0..kernel.shared.len() {
            let start = self.word("mov.u32", &[&"workgroup"]);
            let address = self.word("add.u32", &[&start, &offset(number)]);
            self.arrays.push(address);
        }
    }

    fn block(&mut self, block: &[Stmt], launch: &mut Launch) {
        for stmt in block {
            launch.before(self, stmt);
            self.statement(stmt, *launch);
        }
    }

    /// What a nested block waits for does not count after it, so it has a copy of `launch`.
    fn statement(&mut self, stmt: &Stmt, mut launch: Launch) {
        match *stmt {
            Stmt::Let(id, ref expr) => {
                self.constants[id.0 as usize] = if let Expr::Constant(bits) = expr { Some(*bits) } else { None };
                self.values[id.0 as usize] = self.expression(self.ty(id), expr);
            }
            Stmt::Set(variable, value) => self.copy(&self.variables[variable].clone(), &self.value(value)),
            Stmt::Store(memory, index, value) => self.store(memory, index, value),
            Stmt::StoreTile(tile, value) => self.store_tile(tile, value),
            Stmt::StartMatMul(ref matmul) => self.start_matmul(matmul),
            Stmt::AwaitMatMuls(pending) => self.line(format_args!("wgmma.wait_group.sync.aligned {pending}")),
            Stmt::StartCopy(copy) => self.start_copy(copy),
            Stmt::AwaitCopies(pending) => {
                self.line("cp.async.commit_group");
                self.line(format_args!("cp.async.wait_group {pending}"));
            }
            Stmt::If(condition, ref body) => {
                let (after, condition) = (self.label(), self.scalar(condition));
                self.line(format_args!("@!{condition} bra {after}"));
                self.block(body, &mut launch);
                self.place(&after);
            }
            Stmt::While { ref head, condition, ref body } => {
                let (again, after) = (self.label(), self.label());
                self.place(&again);
                // Templates unroll what should be unrolled.
                self.line(".pragma \"nounroll\"");
                self.block(head, &mut launch);
                let condition = self.scalar(condition);
                self.line(format_args!("@!{condition} bra {after}"));
                self.block(body, &mut launch);
                self.line(format_args!("bra {again}"));
                self.place(&after);
            }
            Stmt::Barrier(scope) => self.barrier(scope),
        }
    }

    fn barrier(&mut self, scope: Scope) {
        match scope {
            Scope::Subgroup => return self.line("bar.warp.sync 0xffffffff"),
            Scope::Device => self.line("fence.acq_rel.gpu"),
            Scope::Workgroup => (),
        }
        if self.generation == Generation::HopperOnly {
            // The matrix units read workgroup memory through another proxy than stores write it.
            self.line("fence.proxy.async.shared::cta");
        }
        self.line("bar.sync 0");
    }

    fn expression(&mut self, ty: Ty, expr: &Expr) -> Vec<Register> {
        match *expr {
            Expr::Constant(bits) => vec![self.constant(ty.elem(), bits); Class::of(ty).1 as usize],
            Expr::Builtin(builtin) => vec![self.builtin(builtin)],
            Expr::Clock => vec![self.word("mov.u32", &[&"%globaltimer_lo"])],
            Expr::Argument(number) => {
                let offset = HEADER_BYTES + 8 * self.kernel.buffers.len() + 4 * number;
                vec![self.word("ld.param.u32", &[&format_args!("[arguments+{offset}]")])]
            }
            Expr::Unary(op, a) => self.unary(op, ty, a),
            Expr::Binary(Binary::PickBytes, words, selector) => {
                let (words, selector) = (self.value(words), self.scalar(selector));
                vec![self.word("prmt.b32", &[&words[0], &words[1], &selector])]
            }
            Expr::Binary(op, a, b) => self.binary(op, a, b),
            Expr::MulAdd(a, b, c) if matches!(ty, Ty::Matrix(..)) => self.multiply_tiles([a, b, c]),
            Expr::MulAdd(a, b, c) => self.mul_add([a, b, c]),
            Expr::Select(condition, a, b) => self.select(condition, a, b),
            Expr::Compose(ref parts) => parts.iter().map(|&part| self.scalar(part)).collect(),
            Expr::Extract(a, lane) => vec![self.value(a)[lane as usize]],
            Expr::ShuffleXor(a, mask) => self.value(a).into_iter().map(|part| self.shuffle(part, mask)).collect(),
            Expr::Get(variable) => {
                let copy = self.registers(ty);
                self.copy(&copy, &self.variables[variable].clone());
                copy
            }
            Expr::Load(memory, index) => self.load(memory, index, ty),
            Expr::LoadTile(tile) => self.load_tile(tile, ty),
            Expr::Atomic(op, buffer, index, value) => {
                vec![self.atomic(op, Memory::Buffer(buffer), index, value)]
            }
            Expr::SharedAtomic(op, array, index, value) => {
                vec![self.atomic(op, Memory::Shared(array), index, value)]
            }
        }
    }

    fn constant(&mut self, elem: Elem, bits: u32) -> Register {
        match elem {
            Elem::Bool => self.op(Class::Predicate, "mov.pred", &[&u32::from(bits != 0)]),
            Elem::F16 => self.word("mov.b32", &[&format_args!("{:#x}", (bits & 0xFFFF) * 0x1_0001)]),
            _ => self.word("mov.b32", &[&format_args!("{bits:#x}")]),
        }
    }

    pub(super) fn builtin(&mut self, builtin: Builtin) -> Register {
        match builtin {
            Builtin::Group(axis) => self.word("mov.u32", &[&["%ctaid.x", "%ctaid.y", "%ctaid.z"][axis as usize]]),
            Builtin::Thread => self.word("mov.u32", &[&"%tid.x"]),
            Builtin::Subgroup | Builtin::Lane => {
                let thread = self.builtin(Builtin::Thread);
                let (opcode, operand) = if builtin == Builtin::Lane { ("and.b32", 31) } else { ("shr.u32", 5) };
                self.word(opcode, &[&thread, &operand])
            }
        }
    }

    /// All lanes of a subgroup shuffle together.
    fn shuffle(&mut self, part: Register, mask: u32) -> Register {
        match part.0 {
            Class::Long => {
                let words = self.split(part).map(|word| self.shuffle(word, mask));
                self.op(Class::Long, "mov.b64", &[&list(&words)])
            }
            Class::Predicate => {
                let word = self.word("selp.u32", &[&1, &0, &part]);
                let other = self.shuffle(word, mask);
                self.op(Class::Predicate, "setp.ne.u32", &[&other, &0])
            }
            _ => self.word("shfl.sync.bfly.b32", &[&part, &mask, &31, &"0xffffffff"]),
        }
    }
}
