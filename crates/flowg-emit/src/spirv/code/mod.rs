//! The function of a SPIR-V module: one instruction or a few for each statement of the kernel.

mod halves;

use flowg_compile::kernel::{
    Access, Atomic, Binary, Builtin, Elem, Expr, Id, Kernel, Memory, Role, Scope, Stmt, Tile, Ty, Unary,
};
use flowg_compile::{PUSH_CONSTANT_BYTES, Target};
use rspirv::dr::{InsertPoint, Instruction, Operand};
use rspirv::spirv::{
    self, BuiltIn, Capability, Decoration, FunctionControl, GlslStd450Op as Glsl, LoopControl, MemoryAccess,
    MemorySemantics, Op, PackedVectorFormat, SelectionControl, StorageClass, Word,
};

use super::declarations::Declarations;

const ADDRESS: Ty = Ty::Vector(Elem::U32, 2);
const IN_ORDER: &str = "a function and its blocks are opened and closed in order";

struct Printer<'a> {
    kernel: &'a Kernel,
    target: &'a Target,
    d: Declarations,
    glsl: Word,
    /// Matrix tiles need Vulkan's memory model, in which accesses to what threads share must say so.
    vulkan_model: bool,
    values: Vec<Word>,
    variables: Vec<Word>,
    shared: Vec<Word>,
    tables: Vec<Word>,
    /// The buffers' addresses, then the scalars.
    arguments: Vec<Word>,
}

pub(super) fn print(kernel: &Kernel, target: &Target) -> Vec<u32> {
    let mut d = Declarations::new();
    let glsl = d.b.ext_inst_import("GLSL.std.450");
    let mut shared = Vec::new();
    for &(ty, len) in &kernel.shared {
        let array = d.array(ty, len);
        shared.push(d.global(StorageClass::Workgroup, array, None));
    }
    let tables = kernel.tables.iter().map(|table| d.table(table)).collect();
    let void = d.b.type_void();
    let signature = d.b.type_function(void, []);
    let main = d.b.begin_function(void, None, FunctionControl::NONE, signature).expect(IN_ORDER);
    d.b.begin_block(None).expect(IN_ORDER);
    let mut variables = Vec::new();
    for &ty in &kernel.variables {
        let pointer = d.pointer(StorageClass::Function, ty);
        variables.push(d.b.variable(pointer, None, StorageClass::Function, None));
    }
    let vulkan_model = kernel.variables.iter().any(|ty| matches!(ty, Ty::Matrix(..)));
    let values = vec![0; kernel.types.len()];
    let mut printer =
        Printer { kernel, target, d, glsl, vulkan_model, values, variables, shared, tables, arguments: vec![] };
    printer.load_arguments();
    printer.block(&kernel.body);
    printer.d.b.ret().and_then(|()| printer.d.b.end_function()).expect(IN_ORDER);
    printer.d.finish(main, kernel.threads, target.half_conversion)
}

fn ids(words: &[Word]) -> Vec<Operand> {
    words.iter().copied().map(Operand::IdRef).collect()
}

fn aligned(bytes: u32) -> Vec<Operand> {
    vec![Operand::MemoryAccess(MemoryAccess::ALIGNED), Operand::LiteralBit32(bytes)]
}

impl Printer<'_> {
    fn word(&self, id: Id) -> Word {
        self.values[id.0 as usize]
    }

    fn type_of(&self, id: Id) -> Ty {
        self.kernel.types[id.0 as usize]
    }

    fn effect(&mut self, op: Op, operands: Vec<Operand>) {
        self.d.b.insert_into_block(InsertPoint::End, Instruction::new(op, None, None, operands)).expect(IN_ORDER);
    }

    fn instruction(&mut self, op: Op, ty: Word, operands: Vec<Operand>) -> Word {
        let id = self.d.b.id();
        let instruction = Instruction::new(op, Some(ty), Some(id), operands);
        self.d.b.insert_into_block(InsertPoint::End, instruction).expect(IN_ORDER);
        id
    }

    fn with(&mut self, op: Op, ty: Ty, words: &[Word], extra: Vec<Operand>) -> Word {
        let ty = self.d.ty(ty);
        self.instruction(op, ty, [ids(words), extra].concat())
    }

    fn op(&mut self, op: Op, ty: Ty, words: &[Word]) -> Word {
        self.with(op, ty, words, vec![])
    }

    fn glsl(&mut self, op: Glsl, ty: Ty, words: &[Word]) -> Word {
        let operands = [vec![Operand::LiteralExtInstInteger(op as u32)], ids(words)].concat();
        self.with(Op::ExtInst, ty, &[self.glsl], operands)
    }

    fn chain(&mut self, class: StorageClass, ty: Ty, words: &[Word]) -> Word {
        let pointer = self.d.pointer(class, ty);
        self.instruction(Op::AccessChain, pointer, ids(words))
    }

    fn load_arguments(&mut self) {
        let members = [vec![ADDRESS; self.kernel.buffers.len()], vec![Ty::U32; self.kernel.scalars]].concat();
        let in_table = 8 * self.kernel.buffers.len() + 4 * self.kernel.scalars > PUSH_CONSTANT_BYTES;
        let pushed = self.d.block(if in_table { &[ADDRESS] } else { &members });
        let pushed = self.d.global(StorageClass::PushConstant, pushed, None);
        let (mut base, mut class) = (pushed, StorageClass::PushConstant);
        if in_table {
            let address = self.member(base, class, 0, ADDRESS);
            let table = self.d.block(&members);
            class = StorageClass::PhysicalStorageBuffer;
            let pointer = self.d.b.type_pointer(None, class, table);
            base = self.instruction(Op::Bitcast, pointer, ids(&[address]));
        }
        self.arguments = members.into_iter().zip(0..).map(|(ty, i)| self.member(base, class, i, ty)).collect();
    }

    fn member(&mut self, base: Word, class: StorageClass, member: u32, ty: Ty) -> Word {
        let member = self.d.u32(member);
        let pointer = self.chain(class, ty, &[base, member]);
        let access = if class == StorageClass::PushConstant { vec![] } else { aligned(ty.bytes()) };
        self.with(Op::Load, ty, &[pointer], access)
    }

    /// A pointer to an element, and the operands that an access through it needs.
    fn element(&mut self, memory: Memory, index: Id, ty: Ty) -> (Word, Vec<Operand>) {
        let index = self.word(index);
        match memory {
            Memory::Buffer(buffer) => {
                let (mut access, mut operands) = (self.kernel.buffers[buffer], aligned(ty.bytes()));
                if self.vulkan_model && access == Access::Coherent {
                    access = Access::Write;
                    operands[0] = Operand::MemoryAccess(MemoryAccess::ALIGNED | MemoryAccess::NON_PRIVATE_POINTER);
                }
                let pointer = self.d.buffer_pointer(ty, access);
                let base = self.instruction(Op::Bitcast, pointer, ids(&[self.arguments[buffer]]));
                let array = self.d.u32(0);
                (self.chain(StorageClass::PhysicalStorageBuffer, ty, &[base, array, index]), operands)
            }
            Memory::Shared(array) => {
                let access = self.vulkan_model.then_some(Operand::MemoryAccess(MemoryAccess::NON_PRIVATE_POINTER));
                (self.chain(StorageClass::Workgroup, ty, &[self.shared[array], index]), access.into_iter().collect())
            }
            Memory::Table(table) => (self.chain(StorageClass::Private, ty, &[self.tables[table], index]), vec![]),
        }
    }

    /// A pointer to a tile, and the operands that say how it lies.
    fn tile(&mut self, tile: Tile) -> (Word, Vec<Operand>) {
        let (pointer, access) =
            self.element(Memory::Shared(tile.shared), tile.index, self.kernel.shared[tile.shared].0);
        let layout = [self.d.u32(tile.column_major.into()), self.d.u32(tile.stride)];
        (pointer, [ids(&layout), access].concat())
    }

    fn label(&mut self, label: Word) {
        self.d.b.begin_block(Some(label)).expect(IN_ORDER);
    }

    /// Ends the current block with a jump to `target` and begins the block `next`.
    fn jump(&mut self, target: Word, next: Word) {
        self.d.b.branch(target).expect(IN_ORDER);
        self.label(next);
    }

    fn block(&mut self, block: &[Stmt]) {
        block.iter().for_each(|stmt| self.statement(stmt));
    }

    fn statement(&mut self, stmt: &Stmt) {
        match *stmt {
            Stmt::Let(id, ref expr) => self.values[id.0 as usize] = self.expression(self.type_of(id), expr),
            Stmt::Set(variable, value) => self.effect(Op::Store, ids(&[self.variables[variable], self.word(value)])),
            Stmt::Store(memory, index, value) => {
                let (pointer, access) = self.element(memory, index, self.type_of(value));
                self.effect(Op::Store, [ids(&[pointer, self.word(value)]), access].concat());
            }
            Stmt::StoreTile(tile, value) => {
                let (pointer, layout) = self.tile(tile);
                self.effect(Op::CooperativeMatrixStoreKHR, [ids(&[pointer, self.word(value)]), layout].concat());
            }
            Stmt::If(condition, ref body) => {
                let [then, after] = [(); 2].map(|()| self.d.b.id());
                self.effect(Op::SelectionMerge, vec![Operand::IdRef(after), SelectionControl::NONE.into()]);
                self.d.b.branch_conditional(self.word(condition), then, after, []).expect(IN_ORDER);
                self.label(then);
                self.block(body);
                self.jump(after, after);
            }
            Stmt::While { ref head, condition, ref body } => {
                let [header, test, inside, again, after] = [(); 5].map(|()| self.d.b.id());
                self.jump(header, header);
                // Templates unroll what should be unrolled.
                self.effect(Op::LoopMerge, [ids(&[after, again]), vec![LoopControl::DONT_UNROLL.into()]].concat());
                self.jump(test, test);
                self.block(head);
                self.d.b.branch_conditional(self.word(condition), inside, after, []).expect(IN_ORDER);
                self.label(inside);
                self.block(body);
                self.jump(again, again);
                self.jump(header, after);
            }
            Stmt::StartMatMul(_) | Stmt::AwaitMatMuls(_) | Stmt::StartCopy(_) | Stmt::AwaitCopies(_) => {
                unreachable!("no Vulkan target works in the background")
            }
            Stmt::Barrier(scope) => self.barrier(scope),
        }
    }

    fn barrier(&mut self, scope: Scope) {
        let mut semantics = MemorySemantics::ACQUIRE_RELEASE | MemorySemantics::WORKGROUP_MEMORY;
        if self.vulkan_model {
            semantics |= MemorySemantics::MAKE_AVAILABLE | MemorySemantics::MAKE_VISIBLE;
        }
        let (execution, memory) = match scope {
            Scope::Subgroup => (spirv::Scope::Subgroup, spirv::Scope::Subgroup),
            Scope::Workgroup => (spirv::Scope::Workgroup, spirv::Scope::Workgroup),
            Scope::Device => {
                semantics |= MemorySemantics::UNIFORM_MEMORY;
                (spirv::Scope::Workgroup, self.device_scope())
            }
        };
        let operands = [execution as u32, memory as u32, semantics.bits()].map(|n| self.d.u32(n));
        self.effect(Op::ControlBarrier, ids(&operands));
    }

    fn device_scope(&self) -> spirv::Scope {
        if self.vulkan_model { spirv::Scope::QueueFamily } else { spirv::Scope::Device }
    }

    fn expression(&mut self, ty: Ty, expr: &Expr) -> Word {
        match *expr {
            Expr::Constant(bits) => self.d.constant(ty, bits),
            Expr::Builtin(builtin) => self.builtin(builtin),
            Expr::Clock => {
                self.d.require(&[Capability::ShaderClockKHR]);
                let scope = self.d.u32(spirv::Scope::Device as u32);
                let words = self.op(Op::ReadClockKHR, ADDRESS, &[scope]);
                self.with(Op::CompositeExtract, Ty::U32, &[words], vec![Operand::LiteralBit32(0)])
            }
            Expr::Argument(number) => self.arguments[self.kernel.buffers.len() + number],
            Expr::Unary(op, a) => self.unary(op, ty, self.type_of(a).elem(), self.word(a)),
            Expr::Binary(op, a, b) => self.binary(op, ty, self.type_of(a).elem(), [self.word(a), self.word(b)]),
            Expr::MulAdd(a, b, c) => {
                let words = [a, b, c].map(|id| self.word(id));
                if let Ty::Matrix(..) = ty {
                    return self.op(Op::CooperativeMatrixMulAddKHR, ty, &words);
                }
                self.mul_add(ty, words)
            }
            Expr::Select(condition, a, b) => self.op(Op::Select, ty, &[condition, a, b].map(|id| self.word(id))),
            Expr::Compose(ref parts) if matches!(ty, Ty::Matrix(..)) => self.compose_tile(ty, parts),
            Expr::Compose(ref parts) => {
                let parts: Vec<_> = parts.iter().map(|&id| self.word(id)).collect();
                self.op(Op::CompositeConstruct, ty, &parts)
            }
            Expr::Extract(a, lane) => {
                self.with(Op::CompositeExtract, ty, &[self.word(a)], vec![component(self.type_of(a), lane).into()])
            }
            Expr::ShuffleXor(a, mask) => {
                self.d.require(&[Capability::GroupNonUniformShuffle]);
                let words = [self.d.u32(spirv::Scope::Subgroup as u32), self.word(a), self.d.u32(mask)];
                self.op(Op::GroupNonUniformShuffleXor, ty, &words)
            }
            Expr::Get(variable) => self.op(Op::Load, ty, &[self.variables[variable]]),
            Expr::Load(memory, index) => {
                let (pointer, access) = self.element(memory, index, ty);
                self.with(Op::Load, ty, &[pointer], access)
            }
            Expr::LoadTile(tile) => {
                let (pointer, layout) = self.tile(tile);
                self.with(Op::CooperativeMatrixLoadKHR, ty, &[pointer], layout)
            }
            Expr::Atomic(op, array, index, value) | Expr::SharedAtomic(op, array, index, value) => {
                let (memory, scope) = match expr {
                    Expr::Atomic(..) => (Memory::Buffer(array), self.device_scope()),
                    _ => (Memory::Shared(array), spirv::Scope::Workgroup),
                };
                self.d.require(if ty == Ty::LONG { &[Capability::Int64Atomics] } else { &[] });
                let (pointer, _) = self.element(memory, index, ty);
                let (scope, relaxed, value) = (self.d.u32(scope as u32), self.d.u32(0), self.word(value));
                match op {
                    Atomic::Add => self.op(Op::AtomicIAdd, ty, &[pointer, scope, relaxed, value]),
                    Atomic::ReplaceIf(expected) => {
                        let words = [pointer, scope, relaxed, relaxed, value, self.word(expected)];
                        self.op(Op::AtomicCompareExchange, ty, &words)
                    }
                }
            }
        }
    }

    fn mul_add(&mut self, ty: Ty, words: [Word; 3]) -> Word {
        let result = self.glsl(Glsl::Fma, ty, &words);
        self.d.b.decorate(result, Decoration::NoContraction, []);
        result
    }

    fn compose_tile(&mut self, ty: Ty, parts: &[Id]) -> Word {
        let mut elements: Vec<_> = parts.iter().map(|&id| self.word(id)).collect();
        if ty.elem() == Elem::F16 {
            let halves = |word: Word| {
                let pair = self.op(Op::Bitcast, Ty::Vector(Elem::F16, 2), &[word]);
                [0u32, 1]
                    .map(|lane| self.with(Op::CompositeExtract, Ty::Vector(Elem::F16, 1), &[pair], vec![lane.into()]))
            };
            elements = elements.into_iter().flat_map(halves).collect();
        }
        let zero = self.d.constant(ty, 0);
        let insert = |tile, (element, i): (Word, u32)| {
            self.with(Op::CompositeInsert, ty, &[element, tile], vec![component(ty, i).into()])
        };
        elements.into_iter().zip(0..).fold(zero, insert)
    }

    fn builtin(&mut self, builtin: Builtin) -> Word {
        let (name, ty) = match builtin {
            Builtin::Thread => (BuiltIn::LocalInvocationIndex, Ty::U32),
            Builtin::Group(_) => (BuiltIn::WorkgroupId, Ty::Vector(Elem::U32, 3)),
            Builtin::Subgroup => (BuiltIn::SubgroupId, Ty::U32),
            Builtin::Lane => (BuiltIn::SubgroupLocalInvocationId, Ty::U32),
        };
        if matches!(builtin, Builtin::Subgroup | Builtin::Lane) {
            self.d.require(&[Capability::GroupNonUniform]);
        }
        let variable = self.d.builtin(name, ty);
        let value = self.op(Op::Load, ty, &[variable]);
        match builtin {
            Builtin::Group(axis) => self.with(Op::CompositeExtract, Ty::U32, &[value], vec![axis.into()]),
            _ => value,
        }
    }

    fn unary(&mut self, op: Unary, ty: Ty, from: Elem, a: Word) -> Word {
        use Elem::*;
        let core = match (op, from, ty.elem()) {
            (Unary::Neg, F16 | F32 | F64, _) => Ok(Op::FNegate),
            (Unary::Neg, ..) => Ok(Op::SNegate),
            (Unary::Not, Bool, _) => Ok(Op::LogicalNot),
            (Unary::Not, ..) => Ok(Op::Not),
            (Unary::IsNan, ..) => Ok(Op::IsNan),
            (Unary::CountOnes, ..) => Ok(Op::BitCount),
            (Unary::Convert, F16 | F32 | F64, F16 | F32 | F64) => Ok(Op::FConvert),
            (Unary::Convert, F16 | F32 | F64, I32) => Ok(Op::ConvertFToS),
            (Unary::Convert, F16 | F32 | F64, _) => Ok(Op::ConvertFToU),
            (Unary::Convert, I32, F16 | F32 | F64) => Ok(Op::ConvertSToF),
            (Unary::Convert, _, F16 | F32 | F64) => Ok(Op::ConvertUToF),
            (Unary::Convert | Unary::Bitcast, ..) => Ok(Op::Bitcast),
            (Unary::Abs, F16 | F32 | F64, _) => Err(Glsl::FAbs),
            (Unary::Abs, ..) => Err(Glsl::SAbs),
            (Unary::Exp, ..) => Err(Glsl::Exp),
            (Unary::Exp2, ..) => Err(Glsl::Exp2),
            (Unary::Log, ..) => Err(Glsl::Log),
            (Unary::Sqrt, ..) => Err(Glsl::Sqrt),
            (Unary::Rsqrt, ..) => Err(Glsl::InverseSqrt),
            (Unary::Tanh, ..) => Err(Glsl::Tanh),
            (Unary::Floor, ..) => Err(Glsl::Floor),
            (Unary::Ceil, ..) => Err(Glsl::Ceil),
            (Unary::Trunc, ..) => Err(Glsl::Trunc),
            (Unary::RoundEven, ..) => Err(Glsl::RoundEven),
            (Unary::PackHalves, ..) => return self.pack_halves(a),
            (Unary::UnpackHalves, ..) => return self.unpack_halves(a),
        };
        match core {
            Ok(op) => self.op(op, ty, &[a]),
            Err(op) => self.glsl(op, ty, &[a]),
        }
    }

    fn binary(&mut self, op: Binary, ty: Ty, from: Elem, words: [Word; 2]) -> Word {
        fn by_type<T>(from: Elem, float: T, signed: T, unsigned: T) -> T {
            match from {
                Elem::F16 | Elem::F32 | Elem::F64 => float,
                Elem::I32 => signed,
                Elem::U32 | Elem::Long | Elem::Bool => unsigned,
            }
        }
        let op = match op {
            Binary::And if from == Elem::Bool => Op::LogicalAnd,
            Binary::Or if from == Elem::Bool => Op::LogicalOr,
            Binary::Xor | Binary::Ne if from == Elem::Bool => Op::LogicalNotEqual,
            Binary::Eq if from == Elem::Bool => Op::LogicalEqual,
            Binary::Add => by_type(from, Op::FAdd, Op::IAdd, Op::IAdd),
            Binary::Sub if matches!(from, Elem::F16 | Elem::F32) && !self.target.free_no_contraction => {
                let minus_one = self.d.constant(ty, if from == Elem::F16 { 0xBC00 } else { (-1f32).to_bits() });
                return self.mul_add(ty, [words[1], minus_one, words[0]]);
            }
            Binary::Sub => by_type(from, Op::FSub, Op::ISub, Op::ISub),
            Binary::Mul => by_type(from, Op::FMul, Op::IMul, Op::IMul),
            Binary::Div => by_type(from, Op::FDiv, Op::SDiv, Op::UDiv),
            Binary::Rem => Op::UMod,
            Binary::And => Op::BitwiseAnd,
            Binary::Or => Op::BitwiseOr,
            Binary::Xor => Op::BitwiseXor,
            Binary::Shl => Op::ShiftLeftLogical,
            Binary::Shr if from == Elem::I32 => Op::ShiftRightArithmetic,
            Binary::Shr => Op::ShiftRightLogical,
            Binary::Eq => by_type(from, Op::FOrdEqual, Op::IEqual, Op::IEqual),
            Binary::Ne => by_type(from, Op::FUnordNotEqual, Op::INotEqual, Op::INotEqual),
            Binary::Lt => by_type(from, Op::FOrdLessThan, Op::SLessThan, Op::ULessThan),
            Binary::Le => by_type(from, Op::FOrdLessThanEqual, Op::SLessThanEqual, Op::ULessThanEqual),
            Binary::Pow => return self.glsl(Glsl::Pow, ty, &words),
            Binary::Min => return self.glsl(by_type(from, Glsl::FMin, Glsl::SMin, Glsl::UMin), ty, &words),
            Binary::Max => return self.glsl(by_type(from, Glsl::FMax, Glsl::SMax, Glsl::UMax), ty, &words),
            Binary::PickBytes => unreachable!("no target for SPIR-V has it"),
            Binary::DotBytes => {
                self.d.require(&[Capability::DotProduct, Capability::DotProductInput4x8BitPacked]);
                return self.with(Op::SDot, ty, &words, vec![PackedVectorFormat::PackedVectorFormat4x8Bit.into()]);
            }
        };
        let result = self.op(op, ty, &words);
        // Drivers would reassociate the steps of exact remainders.
        if matches!(op, Op::FSub | Op::FDiv) || from == Elem::F64 && matches!(op, Op::FAdd | Op::FMul) {
            self.d.b.decorate(result, Decoration::NoContraction, []);
        }
        result
    }
}

/// SPIR-V's number for a part of a value. In the left operand and the sums, NVIDIA's driver has the blocks across, then down.
fn component(ty: Ty, part: u32) -> u32 {
    if matches!((ty, part), (Ty::Matrix(Role::A | Role::Sum, ..), 2..6)) { part ^ 6 } else { part }
}
