//! `flowg repl`.

mod evaluator;

use std::cell::RefCell;
use std::io::{BufRead, IsTerminal};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Result, bail};
use flowg_ir::interrupt;
use rustyline::error::ReadlineError;
use rustyline::validate::{ValidationContext, ValidationResult};

use crate::terminal::{is_closed_pipe, note, print};
use evaluator::Repl;

const HELP: &str = "Type Lux; a value at the end is printed. Tab completes, and Ctrl-C ends a run.
:type EXPRESSION   its type, without running it
:quit              or Ctrl-D";
const HISTORY_LINES: usize = 1000;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// auto, vulkan, vulkan:N, cpu or ref
    #[arg(long, default_value = "auto")]
    device: String,
}

struct Helper(Rc<RefCell<Repl>>);

impl rustyline::Helper for Helper {}
impl rustyline::highlight::Highlighter for Helper {}

impl rustyline::hint::Hinter for Helper {
    type Hint = String;
}

impl rustyline::validate::Validator for Helper {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        Ok(if Repl::is_unfinished(context.input()) {
            ValidationResult::Incomplete
        } else {
            ValidationResult::Valid(None)
        })
    }
}

impl rustyline::completion::Completer for Helper {
    type Candidate = String;

    fn complete(&self, line: &str, end: usize, _: &rustyline::Context<'_>) -> rustyline::Result<(usize, Vec<String>)> {
        let start = line[..end].trim_end_matches(|c: char| c.is_alphanumeric() || "_.".contains(c)).len();
        Ok((start, self.0.borrow().completions(&line[start..end]).into_iter().collect()))
    }
}

fn history_file() -> Option<PathBuf> {
    let folder = flowg_io::folders::state()?;
    std::fs::create_dir_all(&folder).ok().map(|()| folder.join("history"))
}

/// Whether it went well, or `None` for the end.
fn answer(repl: &mut Repl, text: &str) -> Option<bool> {
    interrupt::request(false);
    let outcome = match text.trim().split_once(' ').unwrap_or((text.trim(), "")) {
        ("", _) => Ok(()),
        (":quit" | ":q", _) => return None,
        (":help", _) => print(HELP),
        (":type" | ":t", expression) => repl.type_of(expression).and_then(print),
        (other, _) if other.starts_with(':') => Err(anyhow::anyhow!("there is no command {other}; try :help")),
        _ => repl.run(text, &mut std::io::stdout()),
    };
    if outcome.as_ref().is_err_and(is_closed_pipe) {
        return None;
    }
    Some(outcome.inspect_err(|error| note(format!("error: {error}"))).is_ok())
}

/// Lines from a pipe run as if they were typed, and any that failed fails the command at the end.
fn follow(mut repl: Repl) -> Result<()> {
    let (mut text, mut failures) = (String::new(), 0);
    for line in std::io::stdin().lock().lines().map(|line| line.map(Some)).chain([Ok(None)]) {
        let line = line?;
        text.extend([line.as_deref().unwrap_or_default(), "\n"]);
        if line.is_none() || !Repl::is_unfinished(&text) {
            let Some(is_well) = answer(&mut repl, &std::mem::take(&mut text)) else { break };
            failures += usize::from(!is_well);
        }
    }
    if failures > 0 {
        bail!("{failures} of the lines failed");
    }
    Ok(())
}

pub(crate) fn repl(arguments: &Arguments) -> Result<()> {
    // Its state stays where its first line puts it, so that line's cost must not decide.
    let device = flowg_runtime::select(&flowg_runtime::select(&arguments.device)?.info().id)?;
    let (info, repl) = (device.info(), Repl::new(device)?);
    let catch_interrupts = || crate::signals::on_interrupt(|| interrupt::request(true));
    if !std::io::stdin().is_terminal() {
        catch_interrupts()?;
        return follow(repl);
    }
    note(format!("Lux on {} ({}). Type :help for help.", info.id, info.name));
    let (repl, history) = (Rc::new(RefCell::new(repl)), history_file());
    let config = rustyline::Config::builder().max_history_size(HISTORY_LINES)?.auto_add_history(true);
    let mut editor = rustyline::Editor::<_, rustyline::history::FileHistory>::with_config(
        config.completion_type(rustyline::CompletionType::List).build(),
    )?;
    // Making the editor replaces the signal's handler.
    catch_interrupts()?;
    editor.set_helper(Some(Helper(repl.clone())));
    history.iter().for_each(|file| _ = editor.load_history(file));
    loop {
        let text = match editor.readline("lux> ") {
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            other => other?,
        };
        history.iter().for_each(|file| _ = editor.append_history(file));
        if answer(&mut repl.borrow_mut(), &text).is_none() {
            return Ok(());
        }
    }
}
