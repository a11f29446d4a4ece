//! The part of a SPIR-V module outside its function: capabilities, types, constants and global variables.

use std::collections::BTreeSet;

use flowg_compile::HalfConversion;
use flowg_compile::kernel::{Access, Elem, Role, Ty};
use foldhash::HashMap;
use rspirv::binary::Assemble;
use rspirv::dr::{self, Operand};
use rspirv::spirv::{
    AddressingModel, BuiltIn, Capability, Decoration, ExecutionMode, ExecutionModel, MemoryModel, Scope, StorageClass,
    Word,
};

pub(super) struct Declarations {
    pub(super) b: dr::Builder,
    capabilities: BTreeSet<Capability>,
    types: HashMap<Ty, Word>,
    constants: HashMap<(Ty, u32), Word>,
    buffers: HashMap<(Ty, u8), Word>,
    builtins: HashMap<BuiltIn, Word>,
    interface: Vec<Word>,
}

impl Declarations {
    pub(super) fn new() -> Self {
        let mut b = dr::Builder::new();
        b.set_version(1, 5);
        Self {
            b,
            capabilities: [
                Capability::Shader,
                Capability::SignedZeroInfNanPreserve,
                Capability::PhysicalStorageBufferAddresses,
            ]
            .into(),
            types: HashMap::default(),
            constants: HashMap::default(),
            buffers: HashMap::default(),
            builtins: HashMap::default(),
            interface: Vec::new(),
        }
    }

    pub(super) fn require(&mut self, capabilities: &[Capability]) {
        self.capabilities.extend(capabilities);
    }

    pub(super) fn ty(&mut self, ty: Ty) -> Word {
        if let Some(&known) = self.types.get(&ty) {
            return known;
        }
        let word = match ty {
            Ty::Vector(Elem::Bool, 1) => self.b.type_bool(),
            Ty::Vector(Elem::U32, 1) => self.b.type_int(32, 0),
            Ty::Vector(Elem::I32, 1) => self.b.type_int(32, 1),
            Ty::Vector(Elem::F32, 1) => self.b.type_float(32, None),
            Ty::Vector(Elem::F16, 1) => {
                self.require(&[Capability::Float16]);
                self.b.type_float(16, None)
            }
            Ty::F64 => {
                self.require(&[Capability::Float64]);
                self.b.type_float(64, None)
            }
            Ty::LONG => {
                self.require(&[Capability::Int64]);
                self.b.type_int(64, 0)
            }
            Ty::Vector(elem, lanes) => {
                let component = self.ty(Ty::Vector(elem, 1));
                self.b.type_vector(component, lanes)
            }
            Ty::Matrix(role, rows, columns) => {
                self.require(&[Capability::CooperativeMatrixKHR, Capability::VulkanMemoryModel]);
                let component = self.ty(Ty::Vector(ty.elem(), 1));
                let usage = match role {
                    Role::A => 0,
                    Role::B => 1,
                    Role::Sum => 2,
                    Role::A32 | Role::B32 => unreachable!("no Vulkan target has TF32"),
                };
                let [scope, rows, columns, usage] = [Scope::Subgroup as u32, rows, columns, usage].map(|n| self.u32(n));
                self.b.type_cooperative_matrix_khr(component, scope, rows, columns, usage)
            }
        };
        self.types.insert(ty, word);
        word
    }

    pub(super) fn constant(&mut self, ty: Ty, bits: u32) -> Word {
        if let Some(&known) = self.constants.get(&(ty, bits)) {
            return known;
        }
        let type_word = self.ty(ty);
        let word = match ty {
            Ty::BOOL if bits == 0 => self.b.constant_false(type_word),
            Ty::BOOL => self.b.constant_true(type_word),
            Ty::Vector(_, 1) => self.b.constant_bit32(type_word, bits),
            _ => {
                let component = self.constant(Ty::Vector(ty.elem(), 1), bits);
                self.b.constant_composite(type_word, vec![component; ty.lanes() as usize])
            }
        };
        self.constants.insert((ty, bits), word);
        word
    }

    pub(super) fn u32(&mut self, value: u32) -> Word {
        self.constant(Ty::U32, value)
    }

    pub(super) fn pointer(&mut self, class: StorageClass, ty: Ty) -> Word {
        let pointee = self.ty(ty);
        self.b.type_pointer(None, class, pointee)
    }

    /// A block whose members lie one after another.
    pub(super) fn block(&mut self, members: &[Ty]) -> Word {
        let (id, types): (_, Vec<_>) = (self.b.id(), members.iter().map(|&ty| self.ty(ty)).collect());
        self.b.type_struct_id(Some(id), types);
        self.b.decorate(id, Decoration::Block, []);
        let mut offset = 0;
        for (ty, member) in members.iter().zip(0..) {
            self.b.member_decorate(id, member, Decoration::Offset, [Operand::LiteralBit32(offset)]);
            offset += 4 * ty.lanes();
        }
        id
    }

    /// The type of a pointer to a buffer, seen as an array of `ty`.
    pub(super) fn buffer_pointer(&mut self, ty: Ty, access: Access) -> Word {
        if let Some(&known) = self.buffers.get(&(ty, access as u8)) {
            return known;
        }
        let (element, array, block) = (self.ty(ty), self.b.id(), self.b.id());
        self.b.type_runtime_array_id(Some(array), element);
        self.b.decorate(array, Decoration::ArrayStride, [Operand::LiteralBit32(ty.bytes())]);
        self.b.type_struct_id(Some(block), [array]);
        self.b.decorate(block, Decoration::Block, []);
        self.b.member_decorate(block, 0, Decoration::Offset, [Operand::LiteralBit32(0)]);
        match access {
            Access::Constant | Access::Read => self.b.member_decorate(block, 0, Decoration::NonWritable, []),
            Access::Coherent => self.b.member_decorate(block, 0, Decoration::Coherent, []),
            Access::Write => {}
        }
        let pointer = self.b.type_pointer(None, StorageClass::PhysicalStorageBuffer, block);
        self.buffers.insert((ty, access as u8), pointer);
        pointer
    }

    pub(super) fn global(&mut self, class: StorageClass, pointee: Word, initial: Option<Word>) -> Word {
        let (pointer, id) = (self.b.type_pointer(None, class, pointee), self.b.id());
        let operands = [Operand::StorageClass(class)].into_iter().chain(initial.map(Operand::IdRef)).collect();
        let variable = dr::Instruction::new(rspirv::spirv::Op::Variable, Some(pointer), Some(id), operands);
        self.b.insert_types_global_values(dr::InsertPoint::End, variable);
        self.interface.push(id);
        id
    }

    pub(super) fn array(&mut self, ty: Ty, len: u32) -> Word {
        let (element, len) = (self.ty(ty), self.u32(len));
        self.b.type_array(element, len)
    }

    pub(super) fn table(&mut self, bits: &[u32]) -> Word {
        let array = self.array(Ty::F32, bits.len() as u32);
        let entries: Vec<_> = bits.iter().map(|&bits| self.constant(Ty::F32, bits)).collect();
        let initial = self.b.constant_composite(array, entries);
        self.global(StorageClass::Private, array, Some(initial))
    }

    pub(super) fn builtin(&mut self, builtin: BuiltIn, ty: Ty) -> Word {
        if let Some(&known) = self.builtins.get(&builtin) {
            return known;
        }
        let pointee = self.ty(ty);
        let variable = self.global(StorageClass::Input, pointee, None);
        self.b.decorate(variable, Decoration::BuiltIn, [Operand::BuiltIn(builtin)]);
        self.builtins.insert(builtin, variable);
        variable
    }

    pub(super) fn finish(mut self, main: Word, threads: u32, halves: HalfConversion) -> Vec<u32> {
        let has_halves = self.capabilities.contains(&Capability::Float16);
        let rounds = has_halves && matches!(halves, HalfConversion::Rounding | HalfConversion::Preserving);
        let preserves = has_halves && halves == HalfConversion::Preserving;
        self.capabilities.extend(rounds.then_some(Capability::RoundingModeRTE));
        self.capabilities.extend(preserves.then_some(Capability::DenormPreserve));
        let mut model = MemoryModel::GLSL450;
        for &capability in &self.capabilities {
            self.b.capability(capability);
            match capability {
                Capability::VulkanMemoryModel => model = MemoryModel::Vulkan,
                Capability::CooperativeMatrixKHR => self.b.extension("SPV_KHR_cooperative_matrix"),
                Capability::ShaderClockKHR => self.b.extension("SPV_KHR_shader_clock"),
                Capability::DotProduct => self.b.extension("SPV_KHR_integer_dot_product"),
                _ => {}
            }
        }
        self.b.memory_model(AddressingModel::PhysicalStorageBuffer64, model);
        self.b.entry_point(ExecutionModel::GLCompute, main, "main", &self.interface);
        self.b.execution_mode(main, ExecutionMode::LocalSize, [threads, 1, 1]);
        self.b.execution_mode(main, ExecutionMode::SignedZeroInfNanPreserve, [32]);
        if self.capabilities.contains(&Capability::Float64) {
            self.b.execution_mode(main, ExecutionMode::SignedZeroInfNanPreserve, [64]);
        }
        if rounds {
            self.b.execution_mode(main, ExecutionMode::RoundingModeRTE, [16]);
            self.b.execution_mode(main, ExecutionMode::SignedZeroInfNanPreserve, [16]);
        }
        if preserves {
            self.b.execution_mode(main, ExecutionMode::DenormPreserve, [16]);
        }
        self.b.module().assemble()
    }
}
