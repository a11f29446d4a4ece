//! `flowg run -p`.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail};
use flowg_llm::{Engine, Error, Generation, LanguageModel, Request, Tokenizer};
use flowg_runtime::Session;

use super::chat::chat;
use super::decoding::Decoding;
use super::images::{Images, Seen, conversation_prompt, first_message};
use super::structure::Structure;
use crate::job::Job;
use crate::speculation::Speculation;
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
    pub(super) decoding: Decoding,
    #[command(flatten)]
    pub(super) structure: Structure,
    #[command(flatten)]
    pub(super) speculation: Speculation,
}

impl Text {
    pub(super) fn given(&self) -> bool {
        self.prompt.is_some() || self.raw || self.chat || self.no_think || self.decoding.given() || self.needs_engine()
    }

    fn needs_engine(&self) -> bool {
        self.structure.given() || self.speculation.given()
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
    let (decoding, model) = (&options.decoding, options.speculation.apply(model, false));
    let model = &if options.no_think { model.with_template_flag("enable_thinking", false) } else { model };
    let tokenizer = Arc::new(model.tokenizer()?);
    if options.chat || options.prompt.is_none() && !options.raw && io::stdin().is_terminal() {
        return chat(job, options, images, model, &tokenizer);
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
    let (sampling, report) =
        (decoding.sampling(model)?, Report { read, asked: limit, was_named: decoding.n.is_some() });
    if !options.needs_engine() || limit == 0 {
        let generation = Generation::from_prompt(model, prompt, limit, sampling)?;
        return job.execute(generation.workload(), |session| {
            let written = write_answer(generation.run(session), &tokenizer)?;
            report.print(written, generation.limit(), session);
            Ok(())
        });
    }
    let (mut engine, mut request) = (Engine::new(model, Some(1))?, Request::new(prompt, limit, sampling));
    request.constraint = options.structure.constraint(model, &tokenizer)?;
    let started = engine.submit(request)?;
    job.execute(&engine.workload().clone(), |session| {
        let mut draft = options.speculation.draft_for(&job.execution, &engine)?;
        let written = write_answer(engine.tokens_of_one(session, draft.as_mut()), &tokenizer)?;
        report.print(written, started.limit, session);
        Ok(())
    })
}

/// When each token of an answer came, and why there were no more.
#[derive(Default)]
struct Written {
    seconds: Vec<f64>,
    has_ended: bool,
    spent: Option<flowg_runtime::Error>,
}

fn write_answer(tokens: impl Iterator<Item = Result<u32, Error>>, tokenizer: &Tokenizer) -> Result<Written> {
    let (start, mut decoder, mut written) = (Instant::now(), tokenizer.decoder(), Written::default());
    for token in tokens {
        let token = match token {
            Err(Error::Runtime(cause @ flowg_runtime::Error::Budget { .. })) if !written.seconds.is_empty() => {
                written.spent = Some(cause);
                break;
            }
            token => token?,
        };
        written.seconds.push(start.elapsed().as_secs_f64());
        written.has_ended = tokenizer.is_end(token);
        if written.has_ended {
            break;
        }
        write_text(&decoder.push(token))?;
    }
    write_text(&decoder.finish())?;
    Ok(written)
}

/// The tokens of the prompt, and those that were asked for: by -n, if the number `was_named`.
struct Report {
    read: usize,
    asked: usize,
    was_named: bool,
}

impl Report {
    /// `limit` is what the context left of the tokens that were asked for.
    fn print(&self, Written { seconds, has_ended, spent }: Written, limit: usize, session: &dyn Session) {
        // Standard output holds the text alone, so the line is ended on standard error.
        note("");
        if let Some(cause) = spent {
            note(format!("stopped after {} tokens, at the limit of --max-joules: {cause}", seconds.len()));
        } else if !has_ended && limit < self.asked {
            note(format!("stopped after {limit} tokens; the context is full, and --ctx makes more room"));
        } else if !has_ended && !self.was_named {
            note(format!("stopped after {limit} tokens; -n allows more"));
        }
        if let [first, .., last] = seconds[..] {
            let (read, generated, mut each) = (self.read, seconds.len(), session.energy());
            let (prefill, decode) = (read as f64 / first, (generated - 1) as f64 / (last - first));
            each.picojoules /= generated as u64;
            let each = crate::energy::described(each);
            note(format!(
                "read {read} tokens at {prefill:.1}/s, generated {generated} at {decode:.1}/s and {each} a token"
            ));
        }
    }
}
