//! Standard input, output and error. Nothing here panics on a closed pipe, as `println!` would.

use std::fmt::Display;
use std::io::{self, IsTerminal, Read, Write};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressStyle};

pub(crate) const INPUT_BYTES: u64 = 64 << 20;

/// Names from a model file must not steer the terminal.
fn printable(text: impl Display) -> String {
    text.to_string().replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

/// Writes a line of results to standard output.
pub(crate) fn print(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", printable(line))?)
}

/// Writes generated text to standard output at once. It must not steer a terminal.
pub(crate) fn write_text(text: &str) -> Result<()> {
    let mut out = io::stdout();
    let steers = |c: char| c.is_control() && !['\n', '\r', '\t'].contains(&c) && out.is_terminal();
    let text = text.replace(steers, "\u{fffd}");
    Ok(out.write_all(text.as_bytes()).and_then(|()| out.flush())?)
}

/// Writes JSON, which escapes its own strings, to standard output.
pub(crate) fn print_json(value: &serde_json::Value) -> Result<()> {
    Ok(writeln!(io::stdout(), "{value:#}")?)
}

/// Writes a line to standard error.
pub(crate) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

/// Whether a reader such as `head` has seen all that it wants.
pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let is_closed = |cause: &io::Error| cause.kind() == io::ErrorKind::BrokenPipe;
    error.chain().any(|cause| cause.downcast_ref().is_some_and(is_closed))
}

/// All of standard input, which must be UTF-8.
pub(crate) fn read_input() -> Result<String> {
    let mut bytes = Vec::new();
    io::stdin().take(INPUT_BYTES + 1).read_to_end(&mut bytes).map_err(|cause| anyhow!("standard input: {cause}"))?;
    ensure!(bytes.len() as u64 <= INPUT_BYTES, "standard input passes the limit of {}", size(INPUT_BYTES));
    String::from_utf8(bytes)
        .map_err(|error| anyhow!("standard input is not UTF-8, from byte {}", error.utf8_error().valid_up_to()))
}

/// Runs `work` under a bar of bytes, which shows only on a terminal.
pub(crate) fn with_progress<T>(doing: &str, work: impl FnOnce(&mut dyn FnMut(u64, u64)) -> T) -> T {
    with_bar(&format!("{{spinner}} {doing} {{wide_bar}} {{bytes}}/{{total_bytes}}"), true, work)
}

/// The same, but nothing shows until a byte has come.
pub(crate) fn with_download<T>(work: impl FnOnce(&mut dyn FnMut(u64, u64)) -> T) -> T {
    with_bar("downloading {wide_bar} {bytes}/{total_bytes}", false, work)
}

/// The same with a bar of steps.
pub(crate) fn with_steps<T>(doing: &str, work: impl FnOnce(&mut dyn FnMut(u64, u64)) -> T) -> T {
    with_bar(&format!("{{spinner}} {doing} {{wide_bar}} {{pos}}/{{len}}"), true, work)
}

fn with_bar<T>(template: &str, spins: bool, work: impl FnOnce(&mut dyn FnMut(u64, u64)) -> T) -> T {
    let style = ProgressStyle::with_template(template);
    let bar = ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    if spins && !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    let result = work(&mut |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    });
    bar.finish_and_clear();
    result
}

pub(crate) fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}
