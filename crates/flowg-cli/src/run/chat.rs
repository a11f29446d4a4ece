//! `flowg run` as a chat: each line of standard input is a message.

use std::io::{self, BufRead, IsTerminal, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow, bail};
use flowg_llm::{Engine, Error, LanguageModel, Message, Prompt, Request, Tokenizer};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use super::images::{Images, conversation_prompt, first_message};
use super::text::Text;
use crate::job::Job;
use crate::terminal::{INPUT_BYTES, note, write_text};
use crate::usage::Usage;

const HELP: &str =
    "End a line with \\ to write more. Ctrl-C ends an answer, /clear starts afresh, and /exit or Ctrl-D leaves.";

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// A line editor, if a person is typing.
fn editor() -> Result<Option<DefaultEditor>> {
    if !io::stdin().is_terminal() {
        return Ok(None);
    }
    let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm);
    let editor = DefaultEditor::with_config(config.build())?;
    // Only now, since making an editor replaces the handler.
    crate::signals::on_interrupt(|| INTERRUPTED.store(true, Ordering::Relaxed))?;
    note(HELP);
    Ok(Some(editor))
}

/// The next message, in which a backslash at the end of a line joins the next. `None` at the end of the input.
fn read_message(editor: &mut Option<DefaultEditor>) -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        let line = match editor.as_mut().map(|editor| editor.readline(if message.is_empty() { "> " } else { ". " })) {
            Some(Err(ReadlineError::Interrupted)) => return Ok(Some(String::new())),
            Some(Err(ReadlineError::Eof)) => return Ok(None),
            Some(line) => line?,
            None => {
                let (mut line, room) = (String::new(), INPUT_BYTES.saturating_sub(message.len() as u64));
                let read = io::stdin().lock().take(room).read_line(&mut line);
                if read.map_err(|cause| anyhow!("standard input: {cause}"))? == 0 {
                    return Ok(Some(message).filter(|message| !message.is_empty()));
                }
                line
            }
        };
        let line = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        match line.strip_suffix('\\') {
            Some(start) => message.extend([start, "\n"]),
            None => return Ok(Some(message + line)),
        }
    }
}

pub(super) fn chat(
    job: &Job,
    Text { decoding: options, structure, speculation, .. }: &Text,
    images: &Images,
    model: &LanguageModel,
    tokenizer: &Arc<Tokenizer>,
) -> Result<()> {
    if !model.has_chat_template() {
        bail!(Usage(format!("{}: it has no chat template; give a text to continue with -p", model.model().name())));
    }
    let mut engine = Engine::new(model, Some(1))?;
    let (mut sampling, context, is_live) = (options.sampling(model)?, engine.context(), io::stdin().is_terminal());
    sampling.check()?;
    let (mut seen, constraint) = (images.see(job, model)?, structure.constraint(model, tokenizer)?);
    job.execute(&engine.workload().clone(), |session| {
        let mut draft = speculation.draft_for(&job.execution, &engine)?;
        let (mut editor, mut messages) = (editor()?, options.opening());
        while let Some(message) = read_message(&mut editor)? {
            match message.trim() {
                "" => continue,
                "/exit" => break,
                "/clear" => {
                    (messages, seen) = (options.opening(), None);
                    continue;
                }
                word if is_live && word.strip_prefix('/').is_some_and(|rest| rest.chars().all(char::is_alphabetic)) => {
                    note(HELP);
                    continue;
                }
                _ if messages.len() == options.opening().len() => messages.push(first_message(seen.as_ref(), message)),
                _ => messages.push(Message::new("user", message)),
            }
            let start = |prompt: Prompt| match prompt.tokens().len() {
                tokens if tokens > context => Err(Error::Input(format!(
                    "the context is full: the chat has {tokens} tokens, and there is room for {context}; /clear starts afresh, and --ctx makes more room"
                ))),
                tokens => {
                    let mut request = Request::new(prompt, options.limit(model).unwrap_or(usize::MAX), sampling);
                    request.constraint.clone_from(&constraint);
                    Ok((tokens, engine.submit(request)?))
                }
            };
            let (tokens, started) = match conversation_prompt(seen.as_ref(), model, tokenizer, &messages).and_then(start) {
                Err(cause) if is_live => {
                    note(cause);
                    messages.pop();
                    continue;
                }
                outcome => outcome?,
            };

            let (mut decoder, mut answer, mut ended, mut count) = (tokenizer.decoder(), String::new(), false, 0);
            INTERRUPTED.store(false, Ordering::Relaxed);
            while engine.running() > 0 && !ended {
                ended = INTERRUPTED.load(Ordering::Relaxed);
                for output in engine.step_with(session, draft.as_mut())? {
                    count += 1;
                    match output.token {
                        Ok(token) if !tokenizer.is_end(token) => {
                            let piece = decoder.push(token);
                            write_text(&piece)?;
                            answer += &piece;
                            continue;
                        }
                        Ok(_) => {}
                        Err(cause) if is_live => note(cause),
                        Err(cause) => return Err(cause.into()),
                    }
                    ended = true;
                    break;
                }
            }
            engine.stop(started.slot);
            write_text(&(decoder.finish() + "\n"))?;
            if !ended && options.limit(model).is_none_or(|limit| limit > started.limit) {
                note(format!("the context of {context} tokens is full; /clear starts afresh, and --ctx makes more room"));
            }
            note(format!("read {} tokens, reused {}, generated {count}", tokens - started.reused, started.reused));
            messages.push(Message::new("assistant", answer));
            sampling.seed = sampling.seed.wrapping_add(1);
        }
        Ok(())
    })
}
