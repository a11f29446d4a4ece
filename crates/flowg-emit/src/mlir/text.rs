//! MLIR's syntax: values, types, strings, dense elements, and lines in nested regions.

use std::fmt::{self, Write};

use flowg_ir::{DType, Type};

/// A value, which prints as its name.
#[derive(Clone)]
pub(super) struct Typed {
    pub(super) name: String,
    pub(super) ty: Type,
    /// The type in MLIR.
    pub(super) text: String,
}

impl fmt::Display for Typed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

pub(super) struct Text {
    unsigned_types: bool,
    lines: String,
    depth: usize,
    count: usize,
    /// The location of the operations that follow.
    pub(super) origin: String,
}

pub(super) fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub(super) fn types(values: &[Typed]) -> String {
    list(values.iter().map(|value| &value.text))
}

/// The length of each axis.
pub(super) fn lengths(ty: &Type) -> Vec<i64> {
    ty.shape().iter().map(|dim| dim.as_const().expect("the legalizer refuses symbols")).collect()
}

/// A string, with every byte that is not plain written as its code.
pub(super) fn quoted(text: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b" _.:/-[]()=,".contains(&byte);
    let bytes =
        text.bytes().map(|byte| if plain(byte) { char::from(byte).to_string() } else { format!("\\{byte:02X}") });
    format!("\"{}\"", bytes.collect::<String>())
}

/// Elements as their bytes. Truth values are spelled out, since releases of MLIR pack them in different ways.
pub(super) fn dense(ty: &Type, bytes: &[u8]) -> String {
    fn nested(shape: &[i64], bytes: &[u8]) -> String {
        match shape {
            [] => (bytes[0] != 0).to_string(),
            [length, rest @ ..] => {
                format!("[{}]", list(bytes.chunks(bytes.len() / *length as usize).map(|part| nested(rest, part))))
            }
        }
    }
    match ty.dtype() {
        _ if bytes.is_empty() => "dense<>".into(),
        DType::Bool => format!("dense<{}>", nested(&if bytes.len() == 1 { vec![] } else { lengths(ty) }, bytes)),
        _ => {
            let mut text = String::from("dense<\"0x");
            bytes.iter().for_each(|byte| write!(text, "{byte:02X}").expect("a string takes any text"));
            text + "\">"
        }
    }
}

impl Text {
    pub(super) fn new(unsigned_types: bool) -> Self {
        Self { unsigned_types, lines: String::new(), depth: 2, count: 0, origin: String::new() }
    }

    pub(super) fn finish(self) -> String {
        self.lines
    }

    pub(super) fn element(&self, dtype: DType) -> String {
        match dtype {
            DType::Bool => "i1".into(),
            _ if dtype.is_signed() => dtype.name().into(),
            _ => format!("{}i{}", if self.unsigned_types { "u" } else { "" }, 8 * dtype.bytes()),
        }
    }

    pub(super) fn fresh(&mut self) -> String {
        self.count += 1;
        format!("%v{}", self.count)
    }

    /// A new name for a tensor.
    pub(super) fn value(&mut self, ty: &Type) -> Typed {
        let shape: String = lengths(ty).iter().map(|length| format!("{length}x")).collect();
        Typed { name: self.fresh(), ty: ty.clone(), text: format!("tensor<{shape}{}>", self.element(ty.dtype())) }
    }

    /// A new name for one number.
    pub(super) fn number(&mut self, dtype: DType) -> Typed {
        Typed { name: self.fresh(), ty: Type::scalar(dtype), text: self.element(dtype) }
    }

    pub(super) fn line(&mut self, text: &str) {
        self.lines.extend(std::iter::repeat_n("  ", self.depth).chain([text, "\n"]));
    }

    /// The last line of an operation.
    fn located(&mut self, text: &str) {
        match self.origin.as_str() {
            "" => self.line(text),
            origin => self.line(&format!("{text} loc({})", quoted(origin))),
        }
    }

    /// An operation of one line that gives a tensor.
    pub(super) fn assign(&mut self, ty: &Type, operation: impl FnOnce(&Typed) -> String) -> Typed {
        let result = self.value(ty);
        self.located(&format!("{result} = {}", operation(&result)));
        result
    }

    /// An operation of one line that gives anything else.
    pub(super) fn let_be(&mut self, operation: &str) -> String {
        let name = self.fresh();
        self.line(&format!("{name} = {operation}"));
        name
    }

    /// Starts an operation whose first line opens a region.
    pub(super) fn open(&mut self, results: &[Typed], operation: &str) {
        self.line(&format!("{} = {operation}", list(results)));
        self.depth += 1;
    }

    /// A line at the operation's own depth: a block's label, or the step from one region to the next.
    pub(super) fn divide(&mut self, text: &str) {
        self.depth -= 1;
        self.line(text);
        self.depth += 1;
    }

    pub(super) fn label(&mut self, arguments: &[Typed]) {
        self.divide(&format!("^bb0({}):", list(arguments.iter().map(|x| format!("{x}: {}", x.text)))));
    }

    pub(super) fn close(&mut self, text: &str) {
        self.depth -= 1;
        self.located(text);
    }

    /// A terminator.
    pub(super) fn end(&mut self, operation: &str, values: &[Typed]) {
        match values {
            [] => self.line(operation),
            _ => self.line(&format!("{operation} {} : {}", list(values), types(values))),
        }
    }
}
