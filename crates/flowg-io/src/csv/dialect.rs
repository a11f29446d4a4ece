//! What separates the cells of a CSV file, and its rows with their lines.

use std::collections::BTreeMap;

use ::csv::StringRecord;

/// How many rows decide what the separator and the header are, and in how many bytes they are looked for.
const SAMPLE_ROWS: usize = 200;
const SAMPLE_BYTES: usize = 1 << 24;
/// How many lines a note names, and how many characters of one it quotes.
const NAMED_LINES: usize = 3;
const QUOTED_CHARACTERS: usize = 60;

/// A file's text, and what separates its cells.
#[derive(Clone, Copy)]
pub(crate) struct Dialect<'a> {
    pub text: &'a str,
    pub separator: u8,
    /// The number of the line that the text starts with.
    first_line: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    pub record: &'a StringRecord,
    /// As it stands in the file.
    pub raw: &'a str,
    pub line: usize,
    /// How many lines with nothing on them stand just above it.
    pub blank_lines: usize,
    start: usize,
}

impl<'a> Row<'a> {
    pub(crate) fn is_blank(self) -> bool {
        self.record.as_slice().trim_start().is_empty()
    }

    /// Without the spaces around it; empty past the end.
    pub(crate) fn cell(self, at: usize) -> &'a str {
        self.record.get(at).unwrap_or_default().trim()
    }

    pub(crate) fn filled(self) -> impl Iterator<Item = &'a str> {
        self.record.iter().map(str::trim).filter(|cell| !cell.is_empty())
    }

    /// The number of cells up to the last that is not empty.
    pub(crate) fn extent(self) -> usize {
        self.record.len() - self.record.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
    }

    /// Whether the row has this text in quotes.
    pub(crate) fn is_quoted(self, text: &str) -> bool {
        self.raw.contains('"') && self.raw.contains(&format!("\"{}\"", text.replace('"', "\"\"")))
    }
}

/// One of the first rows that are not blank.
pub(crate) struct Sample {
    pub record: StringRecord,
    raw: String,
    pub line: usize,
    /// Whether a blank line or row stands just above it.
    pub follows_gap: bool,
}

impl Sample {
    pub(crate) fn row(&self) -> Row<'_> {
        Row { record: &self.record, raw: &self.raw, line: self.line, blank_lines: 0, start: 0 }
    }
}

/// The start of a line, in quotes.
pub(crate) fn excerpt(raw: &str) -> String {
    let start: String = raw.chars().take(QUOTED_CHARACTERS).collect();
    format!("{start:?}{}", if start.len() < raw.len() { "..." } else { "" })
}

/// Lines that one note is about.
#[derive(Default)]
pub(crate) struct Lines {
    pub count: usize,
    first: Vec<usize>,
}

impl Lines {
    pub(crate) fn extend(&mut self, lines: impl IntoIterator<Item = usize>) {
        for line in lines {
            self.first.extend((self.count < NAMED_LINES).then_some(line));
            self.count += 1;
        }
    }

    pub(crate) fn append(&mut self, later: Self) {
        let unnamed = later.count - later.first.len();
        self.extend(later.first);
        self.count += unnamed;
    }

    /// As `lines 3, 5 are empty`; nothing if there are none.
    pub(crate) fn note(&self, what: &str) -> Option<String> {
        let named = self.first.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        match self.count {
            0 => None,
            1 => Some(format!("line {named} is {what}")),
            2..=NAMED_LINES => Some(format!("lines {named} are {what}")),
            count => Some(format!("lines {named} and {} more are {what}", count - NAMED_LINES)),
        }
    }
}

/// How many rows have the commonest length.
fn most_alike(rows: &[Sample]) -> usize {
    let mut counts = BTreeMap::new();
    rows.iter().for_each(|row| *counts.entry(row.record.len()).or_insert(0) += 1);
    counts.into_values().max().unwrap_or(0)
}

fn line_ends(text: &str) -> usize {
    let count = |end: u8| text.bytes().filter(|&byte| byte == end).count();
    Some(count(b'\n')).filter(|&feeds| feeds > 0).unwrap_or_else(|| count(b'\r'))
}

impl<'a> Dialect<'a> {
    /// Takes the separator that Excel's `sep=` names, or that cuts the most rows alike, or else `otherwise`.
    pub(crate) fn of(text: &'a str, otherwise: u8) -> Self {
        if let [b's', b'e', b'p', b'=', separator, b'\r' | b'\n', ..] = *text.as_bytes() {
            return Self { text: &text[5..], separator, first_line: 1 };
        }
        let with = |separator| Self { text, separator, first_line: 1 };
        let score = |separator| {
            let (cut, whole): (Vec<_>, Vec<_>) =
                with(separator).sample().into_iter().partition(|row| row.record.len() > 1);
            let alike = most_alike(&cut);
            (alike > 0 && (alike >= whole.len() || alike > 1 && whole.len() < 8)).then_some((alike, separator))
        };
        // The last of equals wins.
        with(b",|;\t".iter().copied().filter_map(score).max_by_key(|score| score.0).map_or(otherwise, |score| score.1))
    }

    /// The same for a table below some lines. Spaces separate its cells only as R writes them.
    pub(crate) fn of_table(text: &'a str, skipped: usize) -> Self {
        let end = if text.contains('\n') { '\n' } else { '\r' };
        let text = &text[text.split_inclusive(end).take(skipped).map(str::len).sum()..];
        let spaced = Self { text, separator: b' ', first_line: skipped.saturating_add(1) };
        if spaced.is_of_r() { spaced } else { Self { first_line: spaced.first_line, ..Self::of(text, b',') } }
    }

    /// Whether the header's names are quoted, or the rows numbered, and all rows are as long.
    fn is_of_r(&self) -> bool {
        let sample = self.sample();
        let Some((header, rows)) = sample.split_first() else { return false };
        let (header, count) = (header.row(), header.record.len());
        let is_quoted = header.record.iter().all(|name| !name.contains('"') && header.is_quoted(name));
        let all_have = |count: usize| rows.iter().all(|row| row.record.len() == count);
        let are_numbered = rows.iter().zip(1..).all(|(row, number)| row.row().cell(0).parse() == Ok(number));
        let have_names = all_have(count + 1) && (rows.len() > 1 && are_numbered || is_quoted && !rows.is_empty());
        let are_quoted_alike = rows.iter().all(|row| row.raw.starts_with('"') == is_quoted);
        have_names && are_quoted_alike || is_quoted && count > 1 && all_have(count)
    }

    /// A row's text, for as long as the file's lives.
    pub(crate) fn raw(&self, row: Row<'_>) -> &'a str {
        &self.text[row.start..][..row.raw.len()]
    }

    /// The first rows that are not blank.
    pub(crate) fn sample(&self) -> Vec<Sample> {
        let (mut sample, mut follows_gap) = (Vec::new(), false);
        let head = Self { text: &self.text[..self.text.floor_char_boundary(SAMPLE_BYTES)], ..*self };
        // What is wrong with a row is for the walk through all of them to tell.
        _ = head.walk(|row| {
            follows_gap |= row.blank_lines > 0;
            if !row.is_blank() {
                sample.push(Sample { record: row.record.clone(), raw: row.raw.into(), line: row.line, follows_gap });
            }
            follows_gap = row.is_blank();
            if sample.len() < SAMPLE_ROWS { Ok(()) } else { Err(String::new()) }
        });
        sample
    }

    /// Visits each row, but for lines with nothing on them.
    pub(crate) fn walk(&self, mut visit: impl FnMut(Row<'_>) -> Result<(), String>) -> Result<(), String> {
        let mut builder = ::csv::ReaderBuilder::new();
        builder.delimiter(self.separator).has_headers(false).flexible(true);
        // R puts a backslash before a quotation mark in a text.
        builder.escape((self.separator == b' ' && self.text.contains("\\\"")).then_some(b'\\'));
        let (mut reader, mut record) = (builder.from_reader(self.text.as_bytes()), StringRecord::new());
        let (mut line, mut passed) = (self.first_line, 0);
        while reader.read_record(&mut record).map_err(|cause| cause.to_string())? {
            // The reader's own position lies before the empty lines that it skipped.
            let start = self.text.len() - self.text[passed..].trim_start_matches(['\r', '\n']).len();
            let raw = self.text[start..reader.position().byte() as usize].trim_end_matches(['\r', '\n']);
            let ends = line_ends(&self.text[passed..start]);
            let (blank_lines, inner_ends) = (ends.saturating_sub(usize::from(passed > 0)), line_ends(raw));
            line += ends;
            let is_last = reader.position().byte() as usize == self.text.len();
            if is_last && record.as_slice().contains(['\n', '\r']) && raw.matches('"').count() % 2 == 1 {
                return Err(format!("line {line} opens a quotation that never ends"));
            }
            visit(Row { record: &record, raw, line, blank_lines, start })?;
            (line, passed) = (line + inner_ends, start + raw.len());
        }
        Ok(())
    }
}
