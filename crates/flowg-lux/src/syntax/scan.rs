//! The steps through a text that the lexers of all languages take.

pub(super) trait Scan<'a> {
    /// What has not been read yet.
    fn rest(&self) -> &'a str;

    fn advance(&mut self, bytes: usize);

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest().starts_with(prefix).then(|| self.advance(prefix.len())).is_some()
    }

    fn run(&mut self, accepts: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let len = rest.find(|c| !accepts(c)).unwrap_or(rest.len());
        self.advance(len);
        &rest[..len]
    }

    fn char(&mut self) -> Option<char> {
        self.rest().chars().next().inspect(|c| self.advance(c.len_utf8()))
    }
}
