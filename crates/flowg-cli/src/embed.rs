//! `flowg embed` and `flowg rerank`.

use anyhow::{Result, anyhow};
use flowg_llm::{Encoder, EncoderInput, EncoderJob};
use flowg_runtime::LoadOptions;

use crate::job::Job;
use crate::terminal::{note, print, read_input};

/// The lines whose rows are held before they are printed. Among them, those of like lengths run together.
const BLOCK: usize = 1024;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    job: Job,
    /// Put this in front of each text, or of the query [default: the model's own, if it has one]
    #[arg(long, value_name = "TEXT", help_heading = "Text")]
    prompt: Option<String>,
    /// The same with a prompt that the model has under this name, such as query
    #[arg(long, value_name = "NAME", conflicts_with = "prompt", help_heading = "Text")]
    prompt_name: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Reranking {
    #[command(flatten)]
    pub(crate) arguments: Arguments,
    /// What each line is scored against
    pub(crate) query: String,
}

/// Prints a row for each line of standard input: its embedding, or its scores against `query`.
pub(crate) fn encode(Arguments { job, prompt, prompt_name }: &Arguments, query: Option<&str>) -> Result<()> {
    let mut model = Encoder::new(job.execution.open_with(LoadOptions::pool_hidden_states)?)?;
    if let Some(tokens) = job.execution.ctx {
        model = model.with_most_tokens(tokens.get())?;
    }
    let prompt = prompt_name.as_deref().map(|name| model.prompt(name)).transpose()?.or(prompt.as_deref());
    let tokenize = |text: &str| query.map_or_else(|| model.text(text, prompt), |query| model.pair(query, text, prompt));
    // A model of the other kind is refused before anything is typed.
    if model.is_reranker() != query.is_some() {
        tokenize("")?;
    }
    let input = read_input()?;
    let lines = input.trim_start_matches('\u{feff}').lines().zip(1..);
    let line =
        |(text, number): (&str, u64)| tokenize(text).map_err(|cause| anyhow!("standard input, line {number}: {cause}"));
    let inputs = lines.map(line).collect::<Result<Vec<_>>>()?;
    let Some(longest) = inputs.iter().map(EncoderInput::tokens).max() else { return Ok(()) };
    if let cut @ 1.. = inputs.iter().filter(|input| input.is_cut()).count() {
        note(format!(
            "{cut} of {} lines are cut to {} tokens; --ctx sets that length",
            inputs.len(),
            model.most_tokens()
        ));
    }

    let encoding = EncoderJob::new(&model, longest);
    job.execute(encoding.workload(), |session| {
        for block in inputs.chunks(BLOCK) {
            for row in encoding.run(session, block)? {
                match row[..] {
                    [score] if query.is_some() => print(serde_json::to_string(&score)?)?,
                    _ => print(serde_json::to_string(&row)?)?,
                }
            }
        }
        Ok(())
    })
}
