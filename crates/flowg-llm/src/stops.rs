//! Cuts a stream of text at the first of some strings.

/// Holds back whatever may turn out to begin a stop string.
#[derive(Clone)]
pub struct Stops {
    strings: Vec<String>,
    keeps_string: bool,
    held: String,
}

impl Stops {
    /// With `keeps_string`, the text goes on to the end of the string that stops it.
    pub fn new(mut strings: Vec<String>, keeps_string: bool) -> Self {
        strings.retain(|string| !string.is_empty());
        Self { strings, keeps_string, held: String::new() }
    }

    /// Whether it has no string to stop at.
    pub fn is_empty(&self) -> bool {
        self.strings.is_empty()
    }

    /// The text that is now certain, and the stop string that follows it, if one does.
    pub fn push(&mut self, piece: &str) -> (String, Option<String>) {
        self.held += piece;
        // The one that ends first counts, so that it does not matter where the pieces are cut.
        let found =
            self.strings.iter().filter_map(|string| self.held.find(string).map(|start| (start + string.len(), start)));
        if let Some((end, start)) = found.min() {
            let held = std::mem::take(&mut self.held);
            return (held[..if self.keeps_string { end } else { start }].into(), Some(held[start..end].into()));
        }
        let may_begin = |&start: &usize| self.strings.iter().any(|string| string.starts_with(&self.held[start..]));
        let certain = self.held.char_indices().map(|(start, _)| start).find(may_begin).unwrap_or(self.held.len());
        (self.held.drain(..certain).collect(), None)
    }

    /// What is still held back, at the end of the text.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cut_does_not_depend_on_the_pieces() {
        let cases = [
            ("a été ended", "a ", true),
            ("étage", "étage", false),
            ("une ét", "une ét", false),
            ("xaaab", "xa", true),
        ];
        for (text, kept, is_stopped) in cases {
            for size in 1..5 {
                let (mut stops, mut out, mut stopped) =
                    (Stops::new(["été", "", "aab", "ended"].map(String::from).into(), false), String::new(), false);
                for piece in text.chars().collect::<Vec<_>>().chunks(size).map(String::from_iter) {
                    if !stopped {
                        let (certain, found) = stops.push(&piece);
                        (out, stopped) = (out + &certain, found.is_some());
                    }
                }
                assert_eq!((out + &stops.finish(), stopped), (kept.into(), is_stopped), "{text:?} by {size}");
            }
        }
    }
}
