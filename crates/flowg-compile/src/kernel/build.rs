//! Writes a kernel: control flow, variables and arrays. Equal pure expressions in scope are computed once.

use std::cell::RefCell;

use foldhash::HashMap;

use super::index::{Forms, IntoIndex};
use super::{
    Access, Atomic, Builtin, Elem, Expr, GroupMatMul, GroupOperands, Id, Index, Kernel, Memory, Scope, Stmt, Tile, Ty,
    Val, prune,
};

/// A kernel being written. Handles borrow it, so that arithmetic on them reads as arithmetic.
pub(crate) struct Builder {
    state: RefCell<Unfinished>,
    pub(super) forms: RefCell<Forms>,
    /// The target's subgroup size.
    pub(super) subgroup: u32,
    /// Whether four scalars that are computed alike should be computed as a vector.
    pub(crate) packs: bool,
}

#[derive(Default)]
struct Unfinished {
    kernel: Kernel,
    definitions: Vec<Expr>,
    /// The open blocks, outermost first.
    blocks: Vec<Block>,
}

#[derive(Default)]
struct Block {
    stmts: Vec<Stmt>,
    pure: HashMap<(Expr, Ty), Id>,
    remembered: HashMap<Vec<usize>, Id>,
}

impl Builder {
    pub(crate) fn new(buffers: Vec<Access>, subgroup: u32) -> Self {
        let kernel = Kernel { buffers, ..Kernel::default() };
        let state = Unfinished { kernel, blocks: vec![Block::default()], ..Unfinished::default() };
        Self { state: RefCell::new(state), forms: RefCell::default(), subgroup, packs: false }
    }

    pub(crate) fn finish(self) -> Kernel {
        let Unfinished { mut kernel, mut blocks, .. } = self.state.into_inner();
        kernel.body = blocks.swap_remove(0).stmts;
        prune::prune(&mut kernel);
        kernel
    }

    /// Sets the workgroup's size and gives this invocation's number in it.
    pub(crate) fn threads(&self, count: u32) -> Index<'_> {
        self.state.borrow_mut().kernel.threads = count;
        self.builtin(Builtin::Thread).below(count)
    }

    pub(super) fn thread_count(&self) -> u32 {
        self.state.borrow().kernel.threads
    }

    pub(crate) fn builtin(&self, builtin: Builtin) -> Val<'_> {
        self.pure(Ty::U32, Expr::Builtin(builtin))
    }

    pub(crate) fn clock(&self) -> Val<'_> {
        self.fresh(Ty::U32, Expr::Clock)
    }

    /// The workgroup's number along `axis`.
    pub(crate) fn group(&self, axis: u32) -> Index<'_> {
        self.builtin(Builtin::Group(axis)).index()
    }

    pub(crate) fn argument(&self, number: usize) -> Val<'_> {
        let scalars = self.state.borrow().kernel.scalars;
        self.state.borrow_mut().kernel.scalars = scalars.max(number + 1);
        self.pure(Ty::U32, Expr::Argument(number))
    }

    /// Adds a buffer argument after those that the builder was made with.
    pub(crate) fn buffer(&self, access: Access) -> usize {
        let buffers = &mut self.state.borrow_mut().kernel.buffers;
        buffers.push(access);
        buffers.len() - 1
    }

    pub(crate) fn constant(&self, ty: Ty, bits: u32) -> Val<'_> {
        self.pure(ty, Expr::Constant(bits))
    }

    pub(crate) fn u32(&self, value: u32) -> Val<'_> {
        self.constant(Ty::U32, value)
    }

    /// A word that an assembler cannot know. An instruction has room for one constant, so a mask and this fit in one.
    pub(crate) fn in_register(&self, value: u32) -> Val<'_> {
        // No launch has that many workgroups.
        (self.builtin(Builtin::Thread) ^ self.builtin(Builtin::Group(0))).ne(0x7FFF_FFFF).select(self.u32(value), 0)
    }

    pub(crate) fn f32(&self, value: f32) -> Val<'_> {
        self.constant(Ty::F32, value.to_bits())
    }

    /// A number, rounded to a type of floats.
    pub(crate) fn float(&self, ty: Ty, number: f64) -> Val<'_> {
        match ty.elem() {
            Elem::F64 => self.integer(Ty::U64, number.to_bits() as i64).bits(ty),
            Elem::F16 => self.constant(ty, half::f16::from_f64(number).to_bits().into()),
            Elem::F32 => self.constant(ty, (number as f32).to_bits()),
            elem => unreachable!("{elem:?} is no float"),
        }
    }

    pub(crate) fn vector<'k>(&'k self, parts: &[Val<'k>]) -> Val<'k> {
        let ty = Ty::Vector(parts[0].ty().elem(), parts.len() as u32);
        if let Expr::Extract(whole, 0) = parts[0].definition()
            && self.ty(whole) == ty
            && parts.iter().zip(0..).all(|(part, lane)| part.definition() == Expr::Extract(whole, lane))
        {
            return Val::new(self, whole);
        }
        if let Some(packed) = (self.packs && parts.len() == 4).then(|| self.packed(parts)).flatten() {
            return packed;
        }
        match parts {
            [scalar] => *scalar,
            _ => self.pure(ty, Expr::Compose(parts.iter().map(|part| part.id).collect())),
        }
    }

    /// The same values. Where the builder packs, four floats are computed as one vector.
    pub(crate) fn together<'k>(&'k self, values: Vec<Val<'k>>) -> Vec<Val<'k>> {
        if self.packs && values.len() == 4 && values[0].ty() == Ty::F32 {
            return self.vector(&values).lanes().collect();
        }
        values
    }

    pub(super) fn ty(&self, id: Id) -> Ty {
        self.state.borrow().kernel.types[id.0 as usize]
    }

    pub(super) fn definition(&self, id: Id) -> Expr {
        self.state.borrow().definitions[id.0 as usize].clone()
    }

    fn in_block<T>(&self, change: impl FnOnce(&mut Block) -> T) -> T {
        change(self.state.borrow_mut().blocks.last_mut().expect("the outermost block stays open"))
    }

    pub(super) fn push(&self, stmt: Stmt) {
        self.in_block(|block| block.stmts.push(stmt));
    }

    /// Evaluates `expr` here, whatever was evaluated before.
    pub(super) fn fresh(&self, ty: Ty, expr: Expr) -> Val<'_> {
        let id = {
            let mut state = self.state.borrow_mut();
            state.kernel.types.push(ty);
            state.definitions.push(expr.clone());
            Id(state.definitions.len() as u32 - 1)
        };
        self.push(Stmt::Let(id, expr));
        Val::new(self, id)
    }

    pub(super) fn pure(&self, ty: Ty, expr: Expr) -> Val<'_> {
        let key = (expr, ty);
        if let Some(&id) = self.state.borrow().blocks.iter().rev().find_map(|block| block.pure.get(&key)) {
            return Val::new(self, id);
        }
        let value = self.fresh(ty, key.0.clone());
        self.in_block(|block| block.pure.insert(key, value.id));
        value
    }

    /// The value that `compute` gave for `key` in an open block, or else its value now.
    pub(crate) fn remember<'k>(&'k self, key: Vec<usize>, compute: impl FnOnce() -> Val<'k>) -> Val<'k> {
        if let Some(&id) = self.state.borrow().blocks.iter().rev().find_map(|block| block.remembered.get(&key)) {
            return Val::new(self, id);
        }
        let value = compute();
        self.in_block(|block| block.remembered.insert(key, value.id));
        value
    }

    fn block<T>(&self, write: impl FnOnce() -> T) -> (Vec<Stmt>, T) {
        self.state.borrow_mut().blocks.push(Block::default());
        let result = write();
        (self.state.borrow_mut().blocks.pop().expect("pushed above").stmts, result)
    }

    /// What `write` finds out by writing code, which is dropped.
    pub(crate) fn aside<T>(&self, write: impl FnOnce() -> T) -> T {
        self.block(write).1
    }

    /// `if condition { body }`.
    pub(crate) fn when(&self, condition: Val<'_>, body: impl FnOnce()) {
        match condition.as_constant() {
            Some(0) => {}
            Some(_) => body(),
            None => self.push(Stmt::If(condition.id, self.block(body).0)),
        }
    }

    /// What `load` gives if `condition` holds, and else zeros. Assemblers bring loads and their uses together, unless
    /// each is in a branch of its own.
    pub(crate) fn prefetch<'k>(&'k self, condition: Val<'k>, load: impl Fn() -> Vec<Val<'k>>) -> Vec<Val<'k>> {
        let types: Vec<_> = self.aside(|| load().into_iter().map(Val::ty).collect());
        let vars: Vec<_> = types.into_iter().map(|ty| self.var(self.constant(ty, 0))).collect();
        self.when(condition, || vars.iter().zip(load()).for_each(|(var, value)| var.set(value)));
        vars.into_iter().map(Var::get).collect()
    }

    /// `while condition() { body }`.
    pub(crate) fn repeat_while<'k>(&'k self, condition: impl FnOnce() -> Val<'k>, body: impl FnOnce()) {
        let (head, condition) = self.block(condition);
        self.push(Stmt::While { head, condition: condition.id, body: self.block(body).0 });
    }

    /// `for i in 0..count { body(i) }`.
    pub(crate) fn repeat<'k>(&'k self, count: impl IntoIndex<'k>, body: impl FnOnce(Index<'k>)) {
        let count = count.into_index(self);
        match count.as_constant() {
            Some(0) => {}
            Some(1) => body(self.index(0)),
            _ => {
                let (counter, end) = (self.var(self.u32(0)), count.val());
                self.repeat_while(
                    || counter.get().lt(end),
                    || {
                        let i = counter.get();
                        body(i.below(count.bound()));
                        counter.set(i + 1);
                    },
                );
            }
        }
    }

    /// As [`Self::repeat`], with `len` steps to an iteration.
    pub(crate) fn repeat_unrolled<'k>(&'k self, count: u32, len: u32, mut step: impl FnMut(Index<'k>)) {
        self.repeat(count / len, |round| (0..len).for_each(|i| step(round * len + i)));
        (count - count % len..count).for_each(|i| step(self.index(i)));
    }

    /// Shares the tasks `0..count` out among the workgroup's threads, in straight-line code if they are few.
    pub(crate) fn share<'k>(&'k self, count: u32, body: impl Fn(Index<'k>)) {
        let threads = self.thread_count();
        let round = |round: Index<'k>| {
            let task = round * threads + self.threads(threads);
            self.when(task.lt(count), || body(task));
        };
        match count.div_ceil(threads) {
            rounds @ ..=4 => (0..rounds).for_each(|i| round(self.index(i))),
            rounds => self.repeat(rounds, round),
        }
    }

    pub(crate) fn barrier(&self, scope: Scope) {
        self.push(Stmt::Barrier(scope));
    }

    pub(crate) fn await_matmuls(&self, pending: u32) {
        self.push(Stmt::AwaitMatMuls(pending));
    }

    /// See [`Kernel::resident`].
    pub(crate) fn expect_resident(&self, workgroups: u32) {
        self.state.borrow_mut().kernel.resident = workgroups;
    }

    pub(crate) fn var<'k>(&'k self, initial: Val<'k>) -> Var<'k> {
        let ty = initial.ty();
        self.state.borrow_mut().kernel.variables.push(ty);
        let var = Var { k: self, number: self.state.borrow().kernel.variables.len() - 1, ty };
        var.set(initial);
        var
    }

    pub(crate) fn shared(&self, ty: Ty, len: u32) -> Shared<'_> {
        let shared = &mut self.state.borrow_mut().kernel.shared;
        shared.push((ty, len));
        Shared { k: self, number: shared.len() - 1, ty }
    }

    /// `table[index]`.
    pub(crate) fn look_up<'k>(&'k self, table: &[f32], index: Val<'k>) -> Val<'k> {
        let bits: Vec<u32> = table.iter().map(|value| value.to_bits()).collect();
        let number = {
            let tables = &mut self.state.borrow_mut().kernel.tables;
            tables.iter().position(|known| *known == bits).unwrap_or_else(|| {
                tables.push(bits);
                tables.len() - 1
            })
        };
        self.pure(Ty::F32, Expr::Load(Memory::Table(number), index.id))
    }

    /// Loads the `index`-th run of `words` words.
    pub(crate) fn load<'k>(&'k self, buffer: usize, words: u32, index: Index<'k>) -> Val<'k> {
        let (ty, expr) = (Ty::Vector(Elem::U32, words), Expr::Load(Memory::Buffer(buffer), index.val().id));
        let access = self.state.borrow().kernel.buffers[buffer];
        if access.is_read_only() { self.pure(ty, expr) } else { self.fresh(ty, expr) }
    }

    /// Stores the `index`-th run of as many words as `value` has.
    pub(crate) fn store(&self, buffer: usize, index: Index<'_>, value: Val<'_>) {
        self.push(Stmt::Store(Memory::Buffer(buffer), index.val().id, value.id));
    }

    pub(crate) fn atomic<'k>(&'k self, op: Atomic, buffer: usize, index: Index<'k>, value: Val<'k>) -> Val<'k> {
        self.fresh(value.ty(), Expr::Atomic(op, buffer, index.val().id, value.id))
    }
}

impl Builder {
    /// Replaces the word or the long that `atomic` works on by `change` of it, and gives what it was.
    pub(super) fn exchange<'k>(
        &'k self,
        ty: Ty,
        atomic: impl Fn(Atomic, Val<'k>) -> Val<'k>,
        change: impl FnOnce(Val<'k>) -> Val<'k>,
    ) -> Val<'k> {
        let words = Ty::Vector(Elem::U32, ty.bytes() / 4);
        let seen = self.var(atomic(Atomic::Add, self.integer(words, 0).bits(ty)));
        let lost_the_race = || {
            let old = seen.get();
            let found = atomic(Atomic::ReplaceIf(old.id), change(old).bits(ty));
            seen.set(found);
            found.bits(words).ne(old.bits(words))
        };
        self.repeat_while(lost_the_race, || {});
        seen.get()
    }
}

/// A mutable variable of one invocation.
#[derive(Clone, Copy)]
pub(crate) struct Var<'k> {
    k: &'k Builder,
    number: usize,
    ty: Ty,
}

impl<'k> Var<'k> {
    pub(crate) fn get(self) -> Val<'k> {
        self.k.fresh(self.ty, Expr::Get(self.number))
    }

    pub(crate) fn set(self, value: Val<'k>) {
        debug_assert_eq!(value.ty(), self.ty);
        self.k.push(Stmt::Set(self.number, value.id));
    }

    pub(crate) fn update(self, change: impl FnOnce(Val<'k>) -> Val<'k>) {
        self.set(change(self.get()));
    }
}

/// An array in workgroup memory.
#[derive(Clone, Copy)]
pub(crate) struct Shared<'k> {
    pub(super) k: &'k Builder,
    pub(super) number: usize,
    ty: Ty,
}

impl<'k> Shared<'k> {
    pub(crate) fn get(self, index: impl IntoIndex<'k>) -> Val<'k> {
        self.k.fresh(self.ty, Expr::Load(Memory::Shared(self.number), index.into_index(self.k).val().id))
    }

    pub(crate) fn set(self, index: impl IntoIndex<'k>, value: Val<'k>) {
        debug_assert_eq!(value.ty(), self.ty);
        self.k.push(Stmt::Store(Memory::Shared(self.number), index.into_index(self.k).val().id, value.id));
    }

    pub(crate) fn atomic(self, op: Atomic, index: Index<'k>, value: Val<'k>) -> Val<'k> {
        self.k.fresh(self.ty, Expr::SharedAtomic(op, self.number, index.val().id, value.bits(self.ty).id))
    }

    /// Replaces a word, or a long, by `change` of it, atomically.
    pub(crate) fn update(self, index: Index<'k>, change: impl FnOnce(Val<'k>) -> Val<'k>) {
        self.k.exchange(self.ty, |op, value| self.atomic(op, index, value), change);
    }

    fn tile(self, index: Index<'k>, stride: u32, column_major: bool) -> Tile {
        Tile { shared: self.number, index: index.val().id, stride, column_major }
    }

    /// The tile whose rows start `stride` elements apart.
    pub(crate) fn rows(self, ty: Ty, index: Index<'k>, stride: u32) -> Val<'k> {
        self.k.fresh(ty, Expr::LoadTile(self.tile(index, stride, false)))
    }

    /// The tile whose columns start `stride` elements apart.
    pub(crate) fn columns(self, ty: Ty, index: Index<'k>, stride: u32) -> Val<'k> {
        self.k.fresh(ty, Expr::LoadTile(self.tile(index, stride, true)))
    }

    /// See [`GroupOperands::Staged`].
    pub(crate) fn start_matmul(self, sums: &[Var<'k>], starts: [Index<'k>; 2], [stride, pitch]: [u32; 2], depth: u32) {
        self.start(sums, GroupOperands::Staged { starts: starts.map(|start| start.val().id), stride, pitch, depth });
    }

    /// See [`GroupOperands::Held`].
    pub(crate) fn start_matmul_of_tiles(self, sums: &[Var<'k>], a: &[Val<'k>], b: Index<'k>) {
        self.start(sums, GroupOperands::Held { a: a.iter().map(|tile| tile.id).collect(), b: b.val().id });
    }

    fn start(self, sums: &[Var<'k>], operands: GroupOperands) {
        let sums = sums.iter().map(|sum| sum.number).collect();
        self.k.push(Stmt::StartMatMul(GroupMatMul { sums, shared: self.number, operands }));
    }

    pub(crate) fn set_rows(self, index: Index<'k>, stride: u32, tile: Val<'k>) {
        self.k.push(Stmt::StoreTile(self.tile(index, stride, false), tile.id));
    }

    pub(crate) fn set_columns(self, index: Index<'k>, stride: u32, tile: Val<'k>) {
        self.k.push(Stmt::StoreTile(self.tile(index, stride, true), tile.id));
    }
}
