//! The attributes of attention over a KV cache, and the optional operands that they announce.

use super::attributes;
use crate::{Op, Precision, Real};

attributes! {
    /// The attributes of [`Op::CachedAttention`].
    ///
    /// ```
    /// use flowg_ir::{CachedAttention, Op};
    ///
    /// let op = Op::CachedAttention(CachedAttention::default().scale(0.125).window(512u32));
    /// assert!(matches!(op, Op::CachedAttention(CachedAttention { window: 512, .. })));
    /// ```
    CachedAttention {
        /// Multiplies the scores before the softmax.
        scale: Real = 1.0.into() => SPELLED,
        /// How far the operands may be rounded.
        precision: Precision = Precision::Exact => SPELLED,
        /// If not 0, a token sees at most this many slots, ending with its own.
        window: u32 = 0,
        /// If not 0, a scaled score `s` becomes `cap * tanh(s / cap)`.
        cap: Real = 0.0.into(),
        /// If not 0, only so many leading features of the values are read, as where the keys serve as values.
        value_width: u32 = 0,
        /// Whether [`AttentionOperands::firsts`] is given.
        firsts: bool = false,
        /// Whether [`AttentionOperands::sinks`] is given.
        sinks: bool = false,
        /// Whether [`AttentionOperands::pages`] is given.
        pages: bool = false,
        /// Whether [`AttentionOperands::scales`] are given.
        scales: bool = false,
    }
}

/// The operands of [`Op::CachedAttention`] by name, in their order.
///
/// ```
/// use flowg_ir::{AttentionOperands, CachedAttention, Op};
///
/// let mut operands = AttentionOperands::new(["q", "k", "v", "sequences", "positions"]);
/// operands.pages = Some("table");
/// let (Op::CachedAttention(attention), list) = CachedAttention::default().over(operands) else { unreachable!() };
/// assert_eq!((attention.pages, list.len()), (true, 6));
/// assert_eq!(attention.operands(&list), Some(operands));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AttentionOperands<T> {
    /// `f32[T, H, D]`.
    pub queries: T,
    /// `[S, C, Hkv, D]`, or with a page table `[P, L, Hkv, D]`: pages of `L` slots.
    pub keys: T,
    /// As the keys, but of any width.
    pub values: T,
    /// `i32[T]`: the sequence of each token.
    pub sequences: T,
    /// `i32[T]`: the last slot that each token sees.
    pub positions: T,
    /// `i32[T]`: a slot before which each token sees nothing. It is clamped so that the token sees its last.
    pub firsts: Option<T>,
    /// `f32[H]`: for each head, a score that takes part in the softmax and has no value.
    pub sinks: Option<T>,
    /// `i32[S, N]`: slot `j` of sequence `s` is slot `j % L` of page `pages[s, j / L]`, clamped into range.
    pub pages: Option<T>,
    /// For keys and values of `i8`: floats `[_, _, Hkv, B]`, which multiply each of a head's `B` blocks of features.
    pub scales: Option<[T; 2]>,
}

impl<T> AttentionOperands<T> {
    /// The five that every attention has.
    pub fn new([queries, keys, values, sequences, positions]: [T; 5]) -> Self {
        Self { queries, keys, values, sequences, positions, firsts: None, sinks: None, pages: None, scales: None }
    }
}

impl CachedAttention {
    /// Names a node's operands, if there are as many as these attributes announce.
    pub fn operands<T: Copy>(&self, list: &[T]) -> Option<AttentionOperands<T>> {
        let (&usual, rest) = list.split_first_chunk()?;
        let mut rest = rest.iter().copied();
        let mut take = |is_given: bool| if is_given { rest.next().map(Some) } else { Some(None) };
        let (firsts, sinks, pages) = (take(self.firsts)?, take(self.sinks)?, take(self.pages)?);
        let scales = take(self.scales)?.zip(take(self.scales)?).map(Into::into);
        let named = AttentionOperands { firsts, sinks, pages, scales, ..AttentionOperands::new(usual) };
        rest.next().is_none().then_some(named)
    }

    /// The operation that announces these operands, and their list.
    pub fn over<T>(self, operands: AttentionOperands<T>) -> (Op, Vec<T>) {
        let AttentionOperands { queries, keys, values, sequences, positions, firsts, sinks, pages, scales } = operands;
        let attention =
            self.firsts(firsts.is_some()).sinks(sinks.is_some()).pages(pages.is_some()).scales(scales.is_some());
        let mut list = vec![queries, keys, values, sequences, positions];
        list.extend([firsts, sinks, pages].into_iter().flatten().chain(scales.into_iter().flatten()));
        (Op::CachedAttention(attention), list)
    }
}
