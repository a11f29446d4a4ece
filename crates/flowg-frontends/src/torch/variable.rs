//! Tensors that share storage, so that a write in place shows in every view of it.
//!
//! A view knows which elements of the storage it holds: the operations that made it were also applied to their
//! positions. A write through it is a scatter, and a read after another's write is a gather.

use std::cell::Cell;
use std::rc::Rc;

use flowg_ir::Combiner;

use crate::error::refuse;
use flowg_ir::trace::{Expr, Result};

struct Storage<'g> {
    value: Cell<Expr<'g>>,
    writes: Cell<usize>,
    /// Whether a write came through what may have been a copy.
    is_doubtful: Cell<bool>,
}

pub(super) struct Variable<'g> {
    storage: Rc<Storage<'g>>,
    /// `None` for the whole storage as it lies.
    positions: Option<Expr<'g>>,
    /// The value, and how many writes it has seen.
    seen: Cell<(Expr<'g>, usize)>,
    /// Whether PyTorch may have made a copy, which depends on strides.
    is_doubtful: bool,
    /// Whether it is a number of Python's, and no tensor.
    pub is_number: bool,
}

impl<'g> Variable<'g> {
    pub(super) fn new(value: Expr<'g>, is_number: bool) -> Rc<Self> {
        let storage = Rc::new(Storage { value: value.into(), writes: 0.into(), is_doubtful: false.into() });
        Rc::new(Self { storage, positions: None, seen: (value, 0).into(), is_doubtful: false, is_number })
    }

    /// The position in the storage of each element.
    pub(super) fn positions(&self) -> Expr<'g> {
        let whole = self.storage.value.get();
        self.positions.unwrap_or_else(|| whole.tracer.count(whole.elements(), 0, 1).reshape(whole.shape()))
    }

    pub(super) fn view(&self, value: Expr<'g>, positions: Expr<'g>, is_doubtful: bool) -> Rc<Self> {
        Rc::new(Self {
            storage: self.storage.clone(),
            positions: Some(positions).filter(|own| self.positions.is_some() || own.id() != self.positions().id()),
            seen: (value, self.storage.writes.get()).into(),
            is_doubtful: is_doubtful || self.is_doubtful,
            is_number: false,
        })
    }

    /// A view whose positions are not known. Reading it after another's write is refused, and so is the reverse.
    pub(super) fn opaque_view(&self, value: Expr<'g>) -> Rc<Self> {
        self.view(value, value.tracer.count(value.elements(), 0, 1).reshape(value.shape()), true)
    }

    pub(super) fn was_written(&self) -> bool {
        self.storage.writes.get() > 0
    }

    pub(super) fn read(&self) -> Result<Expr<'g>> {
        let (whole, writes) = (self.storage.value.get(), self.storage.writes.get());
        if self.seen.get().1 != writes {
            if self.is_doubtful || self.storage.is_doubtful.get() {
                refuse!(
                    Unsupported,
                    "it reads what a write in place may or may not have changed; save the program after run_decompositions()"
                );
            }
            self.seen.set((self.positions.map_or(whole, |at| whole.flatten().gather(&[at])), writes));
        }
        Ok(self.seen.get().0)
    }

    pub(super) fn write(&self, value: Expr<'g>) {
        let Storage { value: whole, writes, is_doubtful } = &*self.storage;
        let merged = |at| whole.get().flatten().scatter(Combiner::Replace, value, &[at]).reshape(whole.get().shape());
        // After a doubtful write nothing is read from the storage again.
        if !self.is_doubtful {
            whole.set(self.positions.map_or(value, merged));
        }
        writes.set(writes.get() + 1);
        is_doubtful.set(is_doubtful.get() || self.is_doubtful);
        self.seen.set((value, writes.get()));
    }
}
