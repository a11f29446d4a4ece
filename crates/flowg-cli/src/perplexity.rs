//! `flowg perplexity`.

use anyhow::{Result, anyhow, ensure};
use flowg_llm::Perplexity;

use crate::job::Job;
use crate::terminal::{INPUT_BYTES, note, print, size, with_steps};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    job: Job,
    /// The text to predict; - is standard input
    text_file: String,
}

pub(crate) fn perplexity(Arguments { job, text_file }: &Arguments) -> Result<()> {
    let source = flowg_io::fetch(text_file)?;
    ensure!(
        source.bytes().len() as u64 <= INPUT_BYTES,
        "{}: it passes the limit of {}",
        source.name(),
        size(INPUT_BYTES)
    );
    let text = source.text()?.replace("\r\n", "\n");
    let model = job.execution.language_model(job.execution.open()?)?;
    let measure =
        Perplexity::new(&model, &model.tokenizer()?, &text).map_err(|cause| anyhow!("{}: {cause}", source.name()))?;
    job.execute(measure.workload(), |session| {
        let perplexity = with_steps("scoring", |progress| measure.run(session, progress))?;
        note(format!("scored {} tokens", measure.tokens()));
        print(format!("{perplexity:.4}"))
    })
}
