//! The matmul that takes any operands, and needs no matrix units.
//!
//! A workgroup stages lines of both operands, a unit of the depth at a time, and each thread keeps a tile of sums in its
//! registers. Where the precision allows it, the lines are bytes for integer dot products, or pairs of halves.
//! On NVIDIA's cards they may be TF32, which subgroups multiply as tiles.

mod dense;
mod shape;
mod tiles;

use flowg_ir::{Dim, Op};

use shape::{Form, Shape, columns, element_words, is_dense};

use super::blocks::{self, BLOCK};
use super::{Fused, Launch, scalar};
use crate::fuse::Branch;
use crate::kernel::{Index, Scope, Shared, Ty, Val, Var};
use crate::weights::UNIT;

pub(super) fn write(f: &Fused<'_>) -> Launch {
    let (k, (first, node)) = (f.k, f.anchor());
    let (depth, outer) = f.shape(node.operands()[0]).split_last().expect("a matrix has a last axis");
    let (batch, rows) = outer.split_at(f.shape(node.operands()[1]).len() - 2);
    let count = |dims: &[Dim]| dims.iter().cloned().product::<Dim>();
    let shape = Shape::choose(f, &count(rows), &count(batch));
    let thread = k.threads(shape.threads[0] * shape.threads[1]);
    let lines = shape.height() + first.anchors.len() as u32 * shape.width();
    let (tile, scales) = match shape.form {
        Form::Bytes => (k.shared(Ty::U32X4, 2 * lines), Some(k.shared(Ty::F32X2, 2 * lines))),
        form => (k.shared(Ty::U32X4, lines * form.stride()), None),
    };
    if shape.form == Form::Bytes {
        f.stage_levels();
    }
    let (batch_at, (down, across)) = (f.unflatten(batch, k.group(2)), thread.div_rem(shape.threads[1]));

    let mut start = Dim::from(0);
    for branch in &f.group.branches {
        let groups = columns(f, branch).ceil_div(&shape.width().into());
        let group = k.group(1).val() - f.dim(&start).val();
        k.when(group.lt(f.dim(&groups).val()), || {
            let corner = [k.group(0) * shape.height(), group.index() * shape.width()];
            let batch = &batch_at;
            Matmul { f, branch, shape, rows, batch, depth, corner, down, across, lines, tile, scales }.write();
        });
        start = &start + &groups;
    }
    Launch::of(count(rows).ceil_div(&shape.height().into()), start, count(batch))
}

/// A workgroup's tile of one branch.
struct Matmul<'f, 'k> {
    f: &'f Fused<'k>,
    branch: &'f Branch,
    shape: Shape,
    /// The axes of the left operand that count as rows, and the coordinates along those before them.
    rows: &'k [Dim],
    batch: &'f [Index<'k>],
    depth: &'k Dim,
    /// The first row and column.
    corner: [Index<'k>; 2],
    /// This thread's place in the workgroup.
    down: Index<'k>,
    across: Index<'k>,
    lines: u32,
    /// The left operand's lines, then the right ones'. Of bytes, all first blocks come before all second ones.
    tile: Shared<'k>,
    /// For each block of bytes, its scale and its sum or offset.
    scales: Option<Shared<'k>>,
}

/// For each of a thread's rows, something for each of its columns of all the branch's matmuls.
type Grid<T> = Vec<Vec<T>>;

impl<'k> Matmul<'_, 'k> {
    fn write(&self) {
        let (f, k, [height, width]) = (self.f, self.f.k, self.shape.own);
        if self.shape.form == Form::Tiles {
            return self.write_tiles();
        }
        let sums = self.variables(scalar::zero(k, f.graph.ty(f.node(self.branch.anchors[0]).results()[0]).dtype()));
        let units = f.dim(self.depth).div_ceil(UNIT);
        match self.shape.form {
            Form::Plain(words) if is_dense(f) => self.over_depth(
                words / element_words(f),
                |x| x,
                || self.multiply(words / 4, sums[0][0].get().ty(), &sums),
            ),
            Form::Plain(len) => k.repeat(units, |unit| {
                (0..UNIT / len).for_each(|part| self.plain(unit * UNIT + part * len, len, &sums))
            }),
            Form::Halves => k.repeat(units, |unit| self.halves(unit * UNIT, &sums)),
            _ => k.repeat(units, |unit| self.bytes(unit, &sums)),
        }
        for (sums, i) in sums.iter().zip(0u32..) {
            let (row, column) = (self.corner[0] + self.down * height + i, self.corner[1] + self.across * width);
            let results: Vec<Vec<_>> =
                sums.chunks(width as usize).map(|sums| sums.iter().map(|sum| sum.get()).collect()).collect();
            k.when(row.lt(self.row_count()), || f.finish(self.branch, &self.row(row), column, &results));
        }
    }

    fn variables(&self, initial: Val<'k>) -> Grid<Var<'k>> {
        let row = |_| self.own_columns().map(|_| self.f.k.var(initial)).collect();
        self.own_rows().map(row).collect()
    }

    fn row_count(&self) -> Index<'k> {
        self.f.dim(&self.rows.iter().cloned().product())
    }

    /// The coordinates of a row, without the last.
    fn row(&self, row: Index<'k>) -> Vec<Index<'k>> {
        [self.batch, &self.f.unflatten(self.rows, row)].concat()
    }

    /// The line of a column of a matmul. A thread's columns lie apart, so that neighbouring threads read neighbouring lines.
    fn line(&self, matmul: u32, column: Index<'k>) -> Index<'k> {
        if self.shape.form == Form::Tiles {
            return column + self.shape.height();
        }
        let (thread, own) = column.div_rem(self.shape.own[1]);
        own * self.shape.threads[1] + thread + (self.shape.height() + matmul * self.shape.width())
    }

    /// The lines of this thread's rows.
    fn own_rows(&self) -> impl Iterator<Item = Index<'k>> {
        (0..self.shape.own[0]).map(|i| self.down * self.shape.own[0] + i)
    }

    /// The lines of this thread's columns.
    fn own_columns(&self) -> impl Iterator<Item = Index<'k>> {
        let own = self.shape.own[1];
        (0..self.branch.anchors.len() as u32 * own).map(move |j| self.line(j / own, self.across * own + j % own))
    }

    /// Hands `stage` each line of the left operand in `pieces` of `len` elements from `first` on, with the piece's number.
    fn each_left(&self, first: Index<'k>, [pieces, len]: [u32; 2], stage: impl Fn([Index<'k>; 2], &[Val<'k>])) {
        let (f, left) = (self.f, self.f.node(self.branch.anchors[0]).operands()[0]);
        f.k.share(self.shape.height() * pieces, |task| {
            let (line, piece) = task.div_rem(pieces);
            let outer = self.row((self.corner[0] + line).clamp(self.row_count()));
            stage([line, piece], &f.padded(self.depth, first + piece * len, len, |i| f.along(left, &outer, i)));
        });
    }

    /// Hands `stage` each line of the right operands, with the number of its matmul and its column there.
    fn each_column(&self, stage: impl Fn(Index<'k>, usize, Index<'k>)) {
        for matmul in 0..self.branch.anchors.len() {
            self.f.k.share(self.shape.width(), |column| {
                let source = (self.corner[1] + column).clamp(self.f.dim(columns(self.f, self.branch)));
                stage(self.line(matmul as u32, column), matmul, source);
            });
        }
    }

    /// Hands `stage` each line of the right operands, with `len` of its elements from `first` on.
    fn each_right(&self, first: Index<'k>, len: u32, stage: impl Fn(Index<'k>, &[Val<'k>])) {
        self.each_column(|line, matmul, column| {
            let node = self.f.node(self.branch.anchors[matmul]);
            let transposed = matches!(node.op(), Op::MatMul { transpose_b: true, .. });
            let element = |i| {
                let last = if transposed { [column, i] } else { [i, column] };
                self.f.at(node.operands()[1], &[self.batch, &last].concat())
            };
            stage(line, &self.f.padded(self.depth, first, len, element));
        });
    }

    /// Sets a line's vectors from the `first` on.
    fn set(&self, line: Index<'k>, first: Index<'k>, words: &[Val<'k>]) {
        for (four, i) in words.chunks(4).zip(0u32..) {
            self.tile.set(line * self.shape.form.stride() + first + i, self.f.k.vector(four).bits(Ty::U32X4));
        }
    }

    fn get(&self, line: Index<'k>, vector: Index<'k>) -> Val<'k> {
        self.tile.get(line * self.shape.form.stride() + vector)
    }

    /// Gives each of `sums` what `add` makes of it and of what `read` finds in the lines of its row and its column.
    fn accumulate<T>(
        &self,
        sums: &Grid<Var<'k>>,
        read: impl Fn(Index<'k>) -> T,
        add: impl Fn(Val<'k>, &T, &T) -> Val<'k>,
    ) {
        let columns: Vec<_> = self.own_columns().map(&read).collect();
        for (sums, row) in sums.iter().zip(self.own_rows()) {
            let row = read(row);
            sums.iter().zip(&columns).for_each(|(sum, column)| sum.update(|sum| add(sum, &row, column)));
        }
    }

    /// Adds the products of the first `vectors` of the staged lines, whose elements are of type `ty`.
    fn multiply(&self, vectors: u32, ty: Ty, sums: &Grid<Var<'k>>) {
        self.f.k.repeat(vectors, |vector| {
            let read = |line| {
                let words: Vec<_> = self.get(line, vector).lanes().collect();
                Vec::from_iter(words.chunks(ty.bytes() as usize / 4).map(|element| self.f.k.vector(element).bits(ty)))
            };
            self.accumulate(sums, read, |sum, a, b| a.iter().zip(b).fold(sum, |sum, (a, &b)| a.mul_add(b, sum)));
        });
    }

    fn plain(&self, first: Index<'k>, len: u32, sums: &Grid<Var<'k>>) {
        let k = self.f.k;
        self.each_left(first, [len / 4, 4], |[line, piece], x| self.set(line, piece, x));
        self.each_right(first, len, |line, x| self.set(line, k.index(0), x));
        k.barrier(Scope::Workgroup);
        self.multiply(len / 4, sums[0][0].get().ty(), sums);
        k.barrier(Scope::Workgroup);
    }

    /// A unit's products add up in f16, sixteen in each half of a register, and then join the sums.
    fn halves(&self, first: Index<'k>, sums: &Grid<Var<'k>>) {
        let (k, vectors) = (self.f.k, UNIT / 8);
        let stage = |line, x: &[Val<'k>]| {
            let (words, scale) = blocks::halves(x);
            self.set(line, k.index(0), &[words, vec![scale.bits(Ty::U32); 4]].concat());
        };
        self.each_left(first, [1, UNIT], |[line, _], x| stage(line, x));
        self.each_right(first, UNIT, stage);
        k.barrier(Scope::Workgroup);
        let pairs = self.variables(k.constant(Ty::F16X2, 0));
        self.multiply(vectors, Ty::F16X2, &pairs);
        let scale = |line| self.get(line, k.index(vectors)).lane(0).bits(Ty::F32);
        let columns: Vec<_> = self.own_columns().map(scale).collect();
        for ((sums, pairs), row) in sums.iter().zip(&pairs).zip(self.own_rows().map(scale)) {
            for ((sum, pair), &column) in sums.iter().zip(pairs).zip(&columns) {
                let pair = pair.get();
                sum.update(|sum| (pair.lane(0) + pair.lane(1)).convert(Ty::F32).mul_add(row * column, sum));
            }
        }
        k.barrier(Scope::Workgroup);
    }

    fn bytes(&self, unit: Index<'k>, sums: &Grid<Var<'k>>) {
        let (k, weights, scales) = (self.f.k, self.f.weights(self.branch), self.scales.expect("bytes have scales"));
        let stage = |[line, half]: [Index<'k>; 2], [quads, numbers]: [Val<'k>; 2]| {
            self.tile.set(half * self.lines + line, quads);
            scales.set(half * self.lines + line, numbers);
        };
        self.each_left(unit * UNIT, [2, BLOCK], |place, x| stage(place, blocks::bytes(x)));
        let has_offsets = std::cell::Cell::new(false);
        self.each_column(|line, matmul, column| {
            let fetched = weights[matmul].fetch(column, unit);
            for half in 0..2 {
                let (quads, affine) = fetched.bytes(half);
                has_offsets.update(|any| any || affine.zero != 0.0 || affine.offset.is_some());
                let offset = affine.offset.unwrap_or(k.f32(0.0));
                let offset = if affine.zero == 0.0 { offset } else { affine.scale.mul_add(-affine.zero, offset) };
                stage([line, k.index(half)], [k.vector(&quads), k.vector(&[affine.scale, offset])]);
            }
        });
        k.barrier(Scope::Workgroup);
        k.repeat(2, |half| {
            let read = |line| [self.tile, scales].map(|array| array.get(half * self.lines + line));
            self.accumulate(sums, read, |sum, &[x, of_x], &[w, of_w]| {
                let sum = (blocks::dot(w.lanes(), x) * of_x.lane(0)).mul_add(of_w.lane(0), sum);
                if has_offsets.get() { of_x.lane(1).mul_add(of_w.lane(1), sum) } else { sum }
            });
        });
        k.barrier(Scope::Workgroup);
    }
}
