//! Matrix tiles of 16 rows and columns: `mma` for one subgroup, and `wgmma` for four.
//!
//! Both keep sums alike. Of each eight columns, a lane has two neighbours in row `lane / 4` and two more eight rows down.

use flowg_compile::kernel::{Builtin, GroupMatMul, GroupOperands, Id, Memory, Role, Tile, Ty};

use super::writer::{Class, Register, Writer, list};

/// Tiles lie in arrays of vectors of four words.
const VECTOR_BYTES: u32 = 16;

impl Writer<'_> {
    /// The tile's address, plus each of some fields of the lane's number times a step. A field is its first bit and its width.
    fn lane_address(&mut self, tile: Tile, fields: &[([u32; 2], u32)]) -> Register {
        let (lane, start) =
            (self.builtin(Builtin::Lane), self.address(Memory::Shared(tile.shared), tile.index, VECTOR_BYTES));
        let zero = self.word("mov.u32", &[&0]);
        let offset = fields.iter().fold(zero, |sum, ([first, width], step)| {
            let field = self.word("bfe.u32", &[&lane, first, width]);
            self.word("mad.lo.u32", &[&field, step, &sum])
        });
        self.word("add.u32", &[&start, &offset])
    }

    /// The place of each pair of a lane's sums.
    fn sum_places(&mut self, tile: Tile) -> [String; 4] {
        assert!(!tile.column_major, "sums are loaded row by row");
        let row = tile.stride * VECTOR_BYTES;
        let address = self.lane_address(tile, &[([2, 3], row), ([0, 2], 8)]);
        [0, 8 * row, 32, 8 * row + 32].map(|offset| format!("[{address}+{offset}]"))
    }

    fn store_columns(&mut self, tile: Tile, value: Id) {
        let column = tile.stride * VECTOR_BYTES;
        let address = self.lane_address(tile, &[([2, 3], 4), ([0, 2], 2 * column)]);
        for (sum, i) in self.value(value).into_iter().zip(0u32..) {
            let offset = (i / 4 * 8 + i % 2) * column + i / 2 % 2 * 32;
            self.line(format_args!("st.shared.b32 [{address}+{offset}], {sum}"));
        }
    }

    pub(super) fn store_tile(&mut self, tile: Tile, value: Id) {
        if tile.column_major {
            return self.store_columns(tile, value);
        }
        for (place, pair) in self.sum_places(tile).iter().zip(self.value(value).chunks(2)) {
            self.line(format_args!("st.shared.v2.b32 {place}, {}", list(pair)));
        }
    }

    pub(super) fn load_tile(&mut self, tile: Tile, ty: Ty) -> Vec<Register> {
        let (registers, line) = (self.registers(ty), tile.stride * VECTOR_BYTES);
        // Each eight lanes name the lines of one block of 8 by 8. These are the steps from the first block to the others.
        let (down, along) = (8 * line, VECTOR_BYTES);
        let (steps, transposed) = match (ty, tile.column_major) {
            // A row of four f32 moves as one of eight halves.
            (Ty::Matrix(Role::A | Role::A32, ..), false) => (vec![down, along], ""),
            (Ty::Matrix(Role::B, 8, _), true) => (vec![down], ""),
            (Ty::Matrix(Role::B | Role::B32, ..), true) => (vec![along, down], ""),
            (Ty::Matrix(Role::B, 8, _), false) => (vec![along], ".trans"),
            (Ty::Matrix(Role::B, ..), false) => (vec![down, along], ".trans"),
            (Ty::Matrix(Role::Sum, ..), _) => {
                for (place, pair) in self.sum_places(tile).iter().zip(registers.chunks(2)) {
                    self.line(format_args!("ld.shared.v2.b32 {}, {place}", list(pair)));
                }
                return registers;
            }
            _ => unreachable!("a left operand lies row by row"),
        };
        let blocks =
            steps.into_iter().zip(3..).take(registers.len().ilog2() as usize).map(|(step, bit)| ([bit, 1], step));
        let address = self.lane_address(tile, &blocks.chain([([0, 3], line)]).collect::<Vec<_>>());
        let (count, operand) = (registers.len(), list(&registers));
        self.line(format_args!("ldmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16 {operand}, [{address}]"));
        registers
    }

    pub(super) fn multiply_tiles(&mut self, operands: [Id; 3]) -> Vec<Register> {
        let (sums, [a, b, c]) = (self.registers(self.ty(operands[2])), operands.map(|it| self.value(it)));
        let Ty::Matrix(role, _, depth) = self.ty(operands[0]) else { unreachable!("it is a tile") };
        let element = if role == Role::A32 { "tf32" } else { "f16" };
        let opcode = format!("mma.sync.aligned.m16n8k{depth}.row.col.f32.{element}.{element}.f32");
        for ((sums, b), c) in sums.chunks(4).zip(b.chunks(b.len() / 2)).zip(c.chunks(4)) {
            self.line(format_args!("{opcode} {}, {}, {}, {}", list(sums), list(&a), list(b), list(c)));
        }
        sums
    }

    /// An operand's descriptor, in vectors: its address, the step along the depth, and the step over eight lines. Without
    /// a pitch it is swizzled over 128 bytes.
    fn descriptor(&mut self, matmul: &GroupMatMul, start: Id, pitch: Option<u32>) -> Register {
        const SWIZZLED: u32 = 1 << 30;
        let address = self.address(Memory::Shared(matmul.shared), start, VECTOR_BYTES);
        let vectors = self.word("bfe.u32", &[&address, &4, &14]);
        let low = self.word("or.b32", &[&vectors, &(pitch.unwrap_or(0) << 16)]);
        let high = self.word("mov.u32", &[&if pitch.is_some() { 8 } else { SWIZZLED | 64 }]);
        self.op(Class::Long, "mov.b64", &[&list(&[low, high])])
    }

    /// The descriptors of a staged operand, for each 16 elements of its depth.
    fn descriptors(&mut self, first: Register, depth: u32, stride: u32, pitch: Option<u32>) -> Vec<String> {
        let offset = |step: u32| step / 4 * stride + step % 4 * 2 * pitch.unwrap_or(1);
        (0..depth / 16).map(|step| self.op(Class::Long, "add.u64", &[&first, &offset(step)]).to_string()).collect()
    }

    pub(super) fn start_matmul(&mut self, matmul: &GroupMatMul) {
        let sums: Vec<_> = matmul.sums.iter().flat_map(|&sum| self.variables[sum].clone()).collect();
        let opcode = format!("wgmma.mma_async.sync.aligned.m64n{}k16.f32.f16.f16", 16 * matmul.sums.len());
        // Only an operand in workgroup memory says whether it is transposed.
        let (a, b, transposes) = match matmul.operands {
            GroupOperands::Staged { starts, stride, pitch, depth } => {
                let [a, b] = [(starts[0], None), (starts[1], Some(pitch))].map(|(start, pitch)| {
                    let first = self.descriptor(matmul, start, pitch);
                    self.descriptors(first, depth, stride, pitch)
                });
                (a, b, "0, 0")
            }
            GroupOperands::Held { ref a, b } => {
                let first = self.descriptor(matmul, b, None);
                (a.iter().map(|&tile| list(&self.value(tile))).collect(), self.descriptors(first, 64, 0, None), "0")
            }
        };
        let adds = self.op(Class::Predicate, "mov.pred", &[&1]);
        self.line("wgmma.fence.sync.aligned");
        for (a, b) in a.iter().zip(&b) {
            self.line(format_args!("{opcode} {}, {a}, {b}, {adds}, 1, 1, {transposes}", list(&sums)));
        }
        self.line("wgmma.commit_group.sync.aligned");
    }
}
