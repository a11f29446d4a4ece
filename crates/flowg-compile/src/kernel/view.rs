//! Typed access to a buffer of words.

use flowg_ir::DType;

use super::{Atomic, Builder, Index, Ty, Val};

/// The register type that holds elements of `dtype`.
pub(crate) fn register(dtype: DType) -> Ty {
    match dtype {
        DType::Bool => Ty::BOOL,
        DType::I64 => Ty::I64,
        DType::U64 => Ty::U64,
        DType::F64 => Ty::F64,
        _ if dtype.is_float() => Ty::F32,
        _ if dtype.is_signed() => Ty::I32,
        _ => Ty::U32,
    }
}

impl<'k> Val<'k> {
    /// The element of `dtype` whose bits start at bit `shift` of this word.
    pub(crate) fn decode(self, dtype: DType, shift: Index<'k>) -> Self {
        let width = 8 * dtype.bytes() as u32;
        let low = || self >> shift.val();
        match (dtype, shift.as_constant()) {
            (DType::F32, _) => self.bits(Ty::F32),
            (DType::F16, Some(shift)) => self.unpack_halves().lane(shift / 16),
            (DType::F16, None) => low().unpack_halves().lane(0),
            (DType::BF16, _) => (low() << 16).bits(Ty::F32),
            (DType::Bool, _) => (low() & 0xFF).ne(0),
            _ if dtype.is_signed() => (low() << (32 - width)).bits(Ty::I32) >> (32 - width),
            _ => low() & (u32::MAX >> (32 - width)),
        }
    }

    /// This number's bits as an element of `dtype`, in the low end of an otherwise zero word.
    pub(crate) fn encode(self, dtype: DType) -> Self {
        match dtype {
            DType::Bool => self.select(self.k.u32(1), 0),
            DType::F16 => self.pack_halves(self.k.f32(0.0)),
            DType::BF16 => {
                let bits = self.bits(Ty::U32);
                self.is_nan().select(
                    (bits & 0x7F_0000).eq(0).select(self.k.u32(0x7FC0), bits >> 16),
                    (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16,
                )
            }
            _ => self.bits(Ty::U32) & (u32::MAX >> (32 - 8 * dtype.bytes())),
        }
    }
}

/// A buffer as an array of one element type.
#[derive(Clone, Copy)]
pub(crate) struct View<'k> {
    k: &'k Builder,
    buffer: usize,
    pub(crate) dtype: DType,
}

impl<'k> View<'k> {
    pub(crate) fn new(k: &'k Builder, buffer: usize, dtype: DType) -> Self {
        Self { k, buffer, dtype }
    }

    fn per_word(self) -> u32 {
        4 / self.dtype.bytes() as u32
    }

    /// The word that holds an element, and the bit at which it starts.
    fn place(self, index: Index<'k>) -> (Index<'k>, Index<'k>) {
        let (word, within) = index.div_rem(self.per_word());
        (word, within * (32 / self.per_word()))
    }

    /// Reads an element with the widest load that is known to be aligned, which its neighbours then share.
    pub(crate) fn get(self, index: Index<'k>) -> Val<'k> {
        if self.dtype.bytes() == 8 {
            return self.k.load(self.buffer, 2, index).bits(register(self.dtype));
        }
        let (word, shift) = self.place(index);
        let words = word.alignment(4);
        let (run, lane) = word.div_rem(words);
        let run: Vec<_> = self.k.load(self.buffer, words, run).lanes().collect();
        Val::pick(&run, lane).decode(self.dtype, shift)
    }

    /// Writes elements, with one store for each aligned run of neighbours.
    pub(crate) fn set(self, mut elements: &[(Index<'k>, Val<'k>)]) {
        if self.dtype.bytes() == 8 {
            return elements.iter().for_each(|&(index, value)| self.k.store(self.buffer, index, value.bits(Ty::U64)));
        }
        while let Some(&(first, value)) = elements.first() {
            let is_run = |len: &u32| {
                (first % *len).as_constant() == Some(0)
                    && (0..*len).all(|i| elements.get(i as usize).is_some_and(|(at, _)| at.key() == (first + i).key()))
            };
            let Some(len) = [4, 2, 1].map(|words| words * self.per_word()).into_iter().find(is_run) else {
                // Other invocations may be writing the rest of the word.
                self.update(first, |_| value);
                elements = &elements[1..];
                continue;
            };
            let (run, rest) = elements.split_at(len as usize);
            let words: Vec<_> = run.chunks(self.per_word() as usize).map(|word| self.pack(word)).collect();
            self.k.store(self.buffer, first / len, self.k.vector(&words));
            elements = rest;
        }
    }

    fn pack(self, word: &[(Index<'k>, Val<'k>)]) -> Val<'k> {
        if self.dtype == DType::F16 {
            return word[0].1.pack_halves(word[1].1);
        }
        let shifts = (0..32u32).step_by(8 * self.dtype.bytes());
        word.iter()
            .zip(shifts)
            .fold(self.k.u32(0), |bits, ((_, value), shift)| bits | value.encode(self.dtype) << shift)
    }

    /// Adds to an integer element of a whole word, atomically, and gives its former bits.
    pub(crate) fn add(self, index: Index<'k>, value: Val<'k>) -> Val<'k> {
        self.k.atomic(Atomic::Add, self.buffer, index, value.bits(Ty::U32))
    }

    /// Adds to a 64-bit integer word by word. The sum is right once all additions have ended.
    pub(crate) fn add_wide(self, index: Index<'k>, value: Val<'k>) {
        let [low, high] = value.words();
        let has_carry = (self.add(index * 2, low) + low).lt(low);
        let high = has_carry.select(high + 1, high);
        self.k.when(high.ne(0), || _ = self.add(index * 2 + 1, high));
    }

    /// Replaces an element of a whole word if it is as expected, and gives what it was.
    pub(crate) fn replace_if(self, index: Index<'k>, expected: Val<'k>, new: Val<'k>) -> Val<'k> {
        self.k
            .atomic(Atomic::ReplaceIf(expected.bits(Ty::U32).id), self.buffer, index, new.bits(Ty::U32))
            .bits(new.ty())
    }

    /// Replaces an element by `change` of it, atomically, and gives what it was.
    pub(crate) fn update(self, index: Index<'k>, change: impl FnOnce(Val<'k>) -> Val<'k>) -> Val<'k> {
        let (k, ty) = (self.k, register(self.dtype));
        if self.dtype.bytes() == 8 {
            let atomic = |op, value| k.atomic(op, self.buffer, index, value);
            return k.exchange(Ty::LONG, atomic, |old| change(old.bits(ty))).bits(ty);
        }
        let (word, shift) = self.place(index);
        let others = !(k.u32(u32::MAX >> (32 - 32 / self.per_word())) << shift.val());
        let change =
            |old: Val<'k>| old & others | change(old.decode(self.dtype, shift)).encode(self.dtype) << shift.val();
        k.exchange(Ty::U32, |op, value| k.atomic(op, self.buffer, word, value), change).decode(self.dtype, shift)
    }
}
