//! Texts as codes.

use foldhash::HashMap;

use super::{Kind, compare_numerals, is_numeral};

/// Gives each text a code as it comes, and sorts them at the end.
#[derive(Default)]
pub(super) struct Dictionary(HashMap<Box<str>, i32>);

impl Dictionary {
    pub(super) fn code(&mut self, word: &str) -> i32 {
        let next = self.0.len() as i32;
        self.0.get(word).copied().unwrap_or_else(|| *self.0.entry(word.into()).or_insert(next))
    }

    /// Renumbers the little-endian `codes` in the texts' order; negative ones stay. Numerals go `by_value` if asked.
    pub(super) fn finish(self, codes: &mut [u8], by_value: bool) -> Kind {
        let mut words: Vec<_> = self.0.into_iter().collect();
        words.sort_unstable();
        if by_value && words.iter().all(|(word, _)| is_numeral(word)) {
            words.sort_by(|a, b| compare_numerals(&a.0, &b.0));
        }
        let mut ranks = vec![0; words.len()];
        words.iter().zip(0..).for_each(|((_, code), rank)| ranks[*code as usize] = rank);
        for code in codes.as_chunks_mut().0 {
            if let Ok(old) = usize::try_from(i32::from_le_bytes(*code)) {
                *code = i32::to_le_bytes(ranks[old]);
            }
        }
        Kind::Text(words.into_iter().map(|(word, _)| word.into()).collect())
    }
}

/// Whether texts have an order of their own, as ordered categories do: that of neither their letters nor their values.
pub fn are_ranked(texts: &[String]) -> bool {
    let go_by_value =
        || texts.iter().all(|text| is_numeral(text)) && texts.is_sorted_by(|a, b| compare_numerals(a, b).is_le());
    !(texts.is_sorted() || go_by_value())
}
