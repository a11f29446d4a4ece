//! Mistakes in a program, and how they are shown.

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use flowg_ir::trace;

use crate::files::{Files, Span};

pub(crate) type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Severity {
    Ordinary,
    /// It follows from a fault that is already reported.
    Echo,
    /// It would vanish if the sizes of the inputs were known.
    NeedsSizes,
    /// A limit was passed, so nothing more is looked at.
    Fatal,
}

#[derive(Debug)]
pub(crate) struct Details {
    pub(crate) message: String,
    pub(crate) severity: Severity,
    pub(crate) span: Option<Span>,
    labels: Vec<(Span, String)>,
    help: Option<String>,
    /// The calls that led here, innermost first.
    calls: Vec<Span>,
}

#[derive(Debug)]
pub(crate) struct Fault(pub(crate) Box<Details>);

/// Returns a fault with a formatted message.
macro_rules! fail {
    ($($message:tt)+) => {
        return Err($crate::fault::Fault::new(format!($($message)+)))
    };
}
pub(crate) use fail;

impl Fault {
    pub(crate) fn new(message: impl ToString) -> Self {
        let (message, severity) = (message.to_string(), Severity::Ordinary);
        Self(Box::new(Details { message, severity, span: None, labels: vec![], help: None, calls: vec![] }))
    }

    pub(crate) fn echo() -> Self {
        Self::new("").with(Severity::Echo)
    }

    pub(crate) fn with(mut self, severity: Severity) -> Self {
        self.0.severity = severity;
        self
    }

    /// Places it, unless it has a place.
    pub(crate) fn at(mut self, span: Span) -> Self {
        self.0.span.get_or_insert(span);
        self
    }

    pub(crate) fn label(mut self, span: Span, text: impl ToString) -> Self {
        self.0.labels.push((span, text.to_string()));
        self
    }

    pub(crate) fn help(mut self, text: impl ToString) -> Self {
        self.0.help = Some(text.to_string());
        self
    }

    /// Suggests the name that is most like `wrong`, if any is close.
    pub(crate) fn suggest<S: AsRef<str>>(self, wrong: &str, names: impl IntoIterator<Item = S>) -> Self {
        let distance = |name: &str| strsim::osa_distance(&wrong.to_lowercase(), &name.to_lowercase());
        let ranked = names.into_iter().map(|name| (distance(name.as_ref()), name.as_ref().to_owned()));
        let is_close = |(edits, name): &(usize, String)| {
            *edits <= wrong.len().div_ceil(4) && *edits < wrong.len() && !name.starts_with(['%', '_'])
        };
        match ranked.filter(is_close).min() {
            Some((_, name)) => self.help(format!("did you mean `{name}`?")),
            None => self,
        }
    }

    pub(crate) fn called_from(mut self, span: Span) -> Self {
        self.0.calls.push(span);
        self
    }

    /// The innermost place that the user wrote.
    pub(crate) fn place(&self, files: &Files) -> Option<Span> {
        self.0.span.iter().chain(&self.0.calls).copied().find(|&span| !files.is_library(span)).or(self.0.span)
    }

    /// `masked` hides the secrets in a text, and keeps all else in its place.
    pub(crate) fn render(&self, files: &Files, masked: impl Fn(&str) -> String) -> String {
        let Details { message, labels, help, calls, .. } = &*self.0;
        let message = masked(message);
        let Some(span) = self.place(files) else { return format!("error: {message}") };
        let (file, range) = (files.get(span.file), |span: Span| span.start as usize..span.end as usize);
        let labels: Vec<_> = labels.iter().filter(|(at, _)| at.file == span.file).collect();
        let first_line = files.text(span).find('\n').map_or(span.end, |len| span.start + len as u32);
        let snippet = Snippet::source(masked(&file.text))
            .path(&file.name)
            .annotation(AnnotationKind::Primary.span(range(Span { end: first_line, ..span })))
            .annotations(labels.iter().map(|(at, text)| AnnotationKind::Context.span(range(*at)).label(text)));
        let outermost = calls.iter().rfind(|&&call| !files.is_library(call) && call != span);
        let note = outermost.map(|&call| Level::NOTE.message(format!("called from {}", files.place(call))));
        let help = help.iter().map(|text| Level::HELP.message(masked(text)));
        Renderer::plain().render(&[Level::ERROR.primary_title(message).element(snippet).elements(note).elements(help)])
    }
}

impl From<flowg_ir::Error> for Fault {
    fn from(error: flowg_ir::Error) -> Self {
        Self::new(error)
    }
}

impl From<trace::Fault> for Fault {
    fn from(fault: trace::Fault) -> Self {
        match fault {
            trace::Fault::Unsupported(limit) => Self::new(limit)
                .with(Severity::Fatal)
                .help("a function can call itself only if the compiler can tell where that ends"),
            other => Self::new(other),
        }
    }
}

impl From<flowg_io::Error> for Fault {
    fn from(error: flowg_io::Error) -> Self {
        Self::new(error)
    }
}

impl From<crate::Error> for Fault {
    fn from(error: crate::Error) -> Self {
        Self::new(error)
    }
}

impl Details {
    pub(crate) fn has_help(&self) -> bool {
        self.help.is_some()
    }
}
