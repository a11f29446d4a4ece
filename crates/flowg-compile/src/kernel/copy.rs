//! Copies to workgroup memory that pass no register.

use super::{AsyncCopy, Builder, Elem, Expr, Id, Index, Memory, Shared, Stmt, Ty, Val};

impl<'k> Val<'k> {
    /// The buffer and the index that these words are loaded from, and the condition without which they are zero.
    fn source(self) -> Option<(usize, Id, Self)> {
        match self.definition() {
            Expr::Load(Memory::Buffer(buffer), index) => Some((buffer, index, self.k.constant(Ty::BOOL, 1))),
            Expr::Compose(parts) if self.ty() == Ty::U32X4 => {
                let Expr::Select(condition, ..) = self.k.definition(parts[0]) else { return None };
                let chosen = |&part: &Id| match self.k.definition(part) {
                    Expr::Select(same, word, zero)
                        if same == condition && self.k.definition(zero) == Expr::Constant(0) =>
                    {
                        Some(Self::new(self.k, word))
                    }
                    _ => None,
                };
                let (buffer, index, inner) =
                    self.k.vector(&parts.iter().map(chosen).collect::<Option<Vec<_>>>()?).source()?;
                Some((buffer, index, inner & Self::new(self.k, condition)))
            }
            _ => None,
        }
    }

    /// The bits of some floats as a vector, in which a load under conditions can still be recognized.
    pub(crate) fn words_of(floats: &[Self]) -> Self {
        fn word(float: Val<'_>) -> Val<'_> {
            let Expr::Select(condition, a, b) = float.definition() else { return float.bits(Ty::U32) };
            Val::new(float.k, condition).select(word(Val::new(float.k, a)), word(Val::new(float.k, b)))
        }
        floats[0].k.vector(&floats.iter().copied().map(word).collect::<Vec<_>>())
    }

    /// Whether [`Shared::start_copy`] can leave these words to the background.
    pub(crate) fn is_copy(self) -> bool {
        self.source().is_some()
    }
}

impl<'k> Shared<'k> {
    /// The `index`-th run of one, two or four words of an array of vectors, which copies fill best.
    pub(crate) fn words(self, words: u32, index: Index<'k>) -> Val<'k> {
        self.k.fresh(Ty::Vector(Elem::U32, words), Expr::Load(Memory::Shared(self.number), index.val().id))
    }

    /// Sets an element by the time that [`Builder::await_copies`] has waited for its batch.
    pub(crate) fn start_copy(self, index: Index<'k>, words: Val<'k>) {
        self.start_copy_if(self.k.constant(Ty::BOOL, 1), index, words);
    }

    /// The same without a branch for words that may not be needed. Unless they are, they are not read, and it
    /// may get any.
    pub(crate) fn start_copy_if(self, is_needed: Val<'k>, index: Index<'k>, words: Val<'k>) {
        let Some((buffer, from, condition)) = words.source() else { return self.set(index, words) };
        let (shared, to, condition) = (self.number, index.val().id, (condition & is_needed).id);
        self.k.push(Stmt::StartCopy(AsyncCopy { shared, to, buffer, from, condition }));
    }
}

impl Builder {
    pub(crate) fn await_copies(&self, pending: u32) {
        self.push(Stmt::AwaitCopies(pending));
    }
}
