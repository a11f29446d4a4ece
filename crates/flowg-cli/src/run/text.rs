//! `flowg run -p`.

use std::io::{self, IsTerminal};
use std::time::Instant;

use anyhow::{Result, bail};
use flowg_llm::{Error, Generation, LanguageModel};

use super::chat::chat;
use super::decoding::Decoding;
use super::images::{Images, Seen, conversation_prompt, first_message};
use crate::job::Job;
use crate::terminal::{note, read_input, write_text};
use crate::usage::Usage;

/// How many tokens are generated if neither -n nor --ctx sets a limit and the model does not end its text.
const DEFAULT_TOKENS: usize = 4096;

#[derive(clap::Args)]
#[group(conflicts_with = "Scoring", args = ["prompt", "no_think", "chat", "raw"])]
pub(super) struct Text {
    /// The prompt [default: a chat on a terminal, and otherwise standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Ask the chat template for answers without thinking, if it knows of that
    #[arg(long, conflicts_with = "raw")]
    no_think: bool,
    /// Chat even if standard input is no terminal: each of its lines is a message
    #[arg(long, conflicts_with_all = ["prompt", "raw"])]
    chat: bool,
    /// Continue the prompt as it is, without the model's chat template
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    decoding: Decoding,
}

impl Text {
    pub(super) fn given(&self) -> bool {
        self.prompt.is_some() || self.raw || self.chat || self.no_think || self.decoding.given()
    }

    /// A prompt from a file loses what editors add: a byte order mark, carriage returns and final line ends.
    fn prompt(&self) -> Result<String> {
        match &self.prompt {
            Some(prompt) => Ok(prompt.clone()),
            None if io::stdin().is_terminal() => {
                bail!(Usage("give a prompt with -p TEXT, or on standard input".into()))
            }
            None => {
                Ok(read_input()?.trim_start_matches('\u{feff}').replace("\r\n", "\n").trim_end_matches('\n').into())
            }
        }
    }
}

pub(super) fn generate(job: &Job, options: &Text, images: &Images, model: LanguageModel) -> Result<()> {
    let decoding = &options.decoding;
    let model = &if options.no_think { model.with_template_flag("enable_thinking", false) } else { model };
    let tokenizer = model.tokenizer()?;
    if options.chat || options.prompt.is_none() && !options.raw && io::stdin().is_terminal() {
        return chat(job, decoding, images, model, &tokenizer);
    }
    let (text, seen) = (options.prompt()?, images.see(job, model)?);
    let prompt = match seen.as_ref() {
        Some(Seen { tower, images }) if options.raw => tower.raw_prompt(model, &tokenizer, &text, images)?,
        None if options.raw => model.raw_prompt(&tokenizer, &text)?.into(),
        seen => conversation_prompt(
            seen,
            model,
            &tokenizer,
            &[decoding.opening(), vec![first_message(seen, text)]].concat(),
        )?,
    };
    let read = prompt.tokens().len();
    let limit = decoding.limit(model).unwrap_or(if job.execution.ctx.is_some() { usize::MAX } else { DEFAULT_TOKENS });
    let generation = Generation::from_prompt(model, prompt, limit, decoding.sampling(model)?)?;
    job.execute(generation.workload(), |session| {
        let mut decoder = tokenizer.decoder();
        let (start, mut times, mut ended) = (Instant::now(), Vec::new(), false);
        let mut spent = None;
        for token in generation.run(session) {
            let token = match token {
                Err(Error::Runtime(cause @ flowg_runtime::Error::Budget { .. })) if !times.is_empty() => {
                    spent = Some(cause);
                    break;
                }
                token => token?,
            };
            times.push(start.elapsed().as_secs_f64());
            ended = tokenizer.is_end(token);
            if ended {
                break;
            }
            write_text(&decoder.push(token))?;
        }
        write_text(&decoder.finish())?;
        // Standard output holds the text alone, so the line is ended on standard error.
        note("");
        if let Some(cause) = spent {
            note(format!("stopped after {} tokens, at the limit of --max-joules: {cause}", times.len()));
        } else if !ended && decoding.n != Some(generation.limit()) {
            let cause = if generation.limit() == limit {
                "-n allows more"
            } else {
                "the context is full, and --ctx makes more room"
            };
            note(format!("stopped after {} tokens; {cause}", generation.limit()));
        }
        if let [first, .., last] = times[..] {
            let (prefill, decode) = (read as f64 / first, (times.len() - 1) as f64 / (last - first));
            let (generated, mut each) = (times.len(), session.energy());
            each.picojoules /= generated as u64;
            let each = crate::energy::described(each);
            note(format!(
                "read {read} tokens at {prefill:.1}/s, generated {generated} at {decode:.1}/s and {each} a token"
            ));
        }
        Ok(())
    })
}
