//! `flowg run` as a chat: each line of standard input is a message.

use std::io::{self, BufRead, IsTerminal, Read, Write};

use anyhow::{Result, anyhow, bail};
use flowg_llm::{Engine, Error, LanguageModel, Message, Tokenizer};

use crate::Usage;
use crate::run::Arguments;
use crate::terminal::{INPUT_BYTES, note, write_text};

/// The next message, in which a backslash at the end of a line joins the next. `None` at the end of the input.
fn read_message() -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        if io::stdin().is_terminal() {
            write!(io::stderr(), "{} ", if message.is_empty() { '>' } else { '.' })?;
        }
        let (mut line, room) = (String::new(), INPUT_BYTES.saturating_sub(message.len() as u64));
        if io::stdin().lock().take(room).read_line(&mut line).map_err(|cause| anyhow!("standard input: {cause}"))? == 0
        {
            return Ok(Some(message).filter(|message| !message.is_empty()));
        }
        let line = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        match line.strip_suffix('\\') {
            Some(start) => message.extend([start, "\n"]),
            None => return Ok(Some(message + line)),
        }
    }
}

pub(crate) fn chat(arguments: &Arguments, model: &LanguageModel, tokenizer: &Tokenizer) -> Result<()> {
    if !model.has_chat_template() {
        bail!(Usage(format!("{}: it has no chat template; give a text to continue with -p", model.model().name())));
    }
    let (options, mut engine) = (&arguments.text, Engine::new(model, Some(1))?);
    let (mut sampling, context, is_live) = (options.sampling(), engine.context(), io::stdin().is_terminal());
    sampling.check()?;
    arguments.execute(&engine.workload().clone(), |session| {
        if is_live {
            note("End a line with \\ to write more. /clear starts afresh, and /exit or Ctrl-D ends the chat.");
        }
        let mut messages = options.opening();
        while let Some(message) = read_message()? {
            match message.trim() {
                "" => continue,
                "/exit" => break,
                "/clear" => {
                    messages = options.opening();
                    continue;
                }
                _ => messages.push(Message::new("user", message)),
            }
            let start = |prompt: Vec<u32>| match prompt.len() {
                tokens if tokens > context => Err(Error::Input(format!(
                    "the context is full: the chat has {tokens} tokens, and there is room for {context}; /clear starts afresh, and --ctx makes more room"
                ))),
                tokens => Ok((tokens, engine.start(&prompt, options.n.unwrap_or(usize::MAX), sampling)?)),
            };
            let (tokens, started) = match model.conversation_prompt(tokenizer, &messages).and_then(start) {
                Err(cause) if is_live => {
                    note(cause);
                    messages.pop();
                    continue;
                }
                outcome => outcome?,
            };

            let (mut decoder, mut answer, mut ended, mut count) = (tokenizer.decoder(), String::new(), false, 0);
            while engine.running() > 0 {
                let Some(output) = engine.step(session)?.pop() else { continue };
                let token = output.token?;
                (ended, count) = (tokenizer.is_end(token), count + 1);
                if ended {
                    engine.stop(output.slot);
                }
                let piece = decoder.push(token);
                write_text(&piece)?;
                answer += &piece;
            }
            write_text(&(decoder.finish() + "\n"))?;
            if !ended && options.n.is_none_or(|limit| limit > started.limit) {
                note(format!("the context of {context} tokens is full; /clear starts afresh, and --ctx makes more room"));
            }
            note(format!("read {} tokens, reused {}, generated {count}", tokens - started.reused, started.reused));
            messages.push(Message::new("assistant", answer));
            sampling.seed = sampling.seed.wrapping_add(1);
        }
        Ok(())
    })
}
