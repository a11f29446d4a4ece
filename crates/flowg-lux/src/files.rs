//! Source files, and places in them.

use std::path::PathBuf;
use std::rc::Rc;

/// A range of bytes in one file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    pub(crate) file: u32,
    pub(crate) start: u32,
    pub(crate) end: u32,
}

impl Span {
    pub(crate) fn to(self, last: Self) -> Self {
        Self { end: last.end, ..self }
    }
}

pub(crate) struct File {
    pub(crate) name: String,
    pub(crate) text: Rc<str>,
    /// Where its imports are looked for. The standard library has no folder.
    pub(crate) folder: Option<PathBuf>,
    line_starts: Vec<u32>,
}

#[derive(Default)]
pub(crate) struct Files(Vec<File>);

impl Files {
    pub(crate) fn add(&mut self, name: &str, text: &str, folder: Option<PathBuf>) -> u32 {
        let text: Rc<str> =
            text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n").replace('\r', "\n").into();
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at as u32 + 1)).collect();
        self.0.push(File { name: name.into(), text, folder, line_starts });
        self.0.len() as u32 - 1
    }

    pub(crate) fn get(&self, file: u32) -> &File {
        &self.0[file as usize]
    }

    pub(crate) fn is_library(&self, span: Span) -> bool {
        self.get(span.file).folder.is_none()
    }

    pub(crate) fn text(&self, span: Span) -> &str {
        &self.get(span.file).text[span.start as usize..span.end as usize]
    }

    /// Counted from 1.
    pub(crate) fn line(&self, span: Span) -> usize {
        self.get(span.file).line_starts.partition_point(|&start| start <= span.start)
    }

    /// As `file.lux:12`.
    pub(crate) fn place(&self, span: Span) -> String {
        format!("{}:{}", self.get(span.file).name, self.line(span))
    }
}
