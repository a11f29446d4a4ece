//! `flowg run -p` and `flowg tokenize`.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, anyhow, bail};
use flowg_llm::{Error, Generation, LanguageModel, Message, Sampling, Tokenizer};
use flowg_runtime::{LoadOptions, Model};

use crate::Usage;
use crate::run::Arguments;
use crate::terminal::{note, print, read_input, write_text};

/// How many tokens are generated if neither -n nor --ctx sets a limit and the model does not end its text.
const DEFAULT_TOKENS: usize = 4096;

#[derive(clap::Args)]
#[group(conflicts_with = "Scoring")]
pub(crate) struct Text {
    /// The prompt [default: a chat on a terminal, and otherwise standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The most tokens to generate [default: the model's own, else 4096 or what --ctx leaves]
    #[arg(short, value_name = "N")]
    n: Option<usize>,
    /// The system prompt of a chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
    /// Ask the chat template for answers without thinking, if it knows of that
    #[arg(long, conflicts_with = "raw")]
    no_think: bool,
    /// Chat even if standard input is no terminal: each of its lines is a message
    #[arg(long, conflicts_with_all = ["prompt", "raw"])]
    chat: bool,
    /// Continue the prompt as it is, without the model's chat template
    #[arg(long)]
    raw: bool,
    /// The temperature; 0 is greedy [default: the model's own, else 0, or 1 with any of the next three flags]
    #[arg(long, value_name = "T")]
    temp: Option<f32>,
    /// Choose among the K likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Choose among the fewest tokens that hold this share of the probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens less likely than this share of the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Divide the logits of the last 64 tokens by this [default: the model's own, else 1]
    #[arg(long, value_name = "R")]
    repeat_penalty: Option<f32>,
    /// Makes sampling repeatable [default: -1, which is random]
    #[arg(long, value_name = "S", allow_negative_numbers = true, value_parser = parse_seed)]
    seed: Option<i128>,
}

fn parse_seed(text: &str) -> Result<i128, &'static str> {
    text.parse()
        .ok()
        .filter(|seed| (-1..=u64::MAX.into()).contains(seed))
        .ok_or("expected -1, or a whole number below 2^64")
}

impl Text {
    pub(crate) fn given(&self) -> bool {
        self.prompt.is_some()
            || self.n.is_some()
            || self.raw
            || self.system.is_some()
            || self.chat
            || self.no_think
            || self.repeat_penalty.is_some()
            || self.temp.is_some()
            || self.filters()
            || self.seed.is_some()
    }

    fn filters(&self) -> bool {
        self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some()
    }

    /// What comes before the user's first message.
    pub(crate) fn opening(&self) -> Vec<Message> {
        self.system.iter().map(|text| Message::new("system", text)).collect()
    }

    /// The most tokens that the user or the model asks for.
    pub(crate) fn limit(&self, model: &LanguageModel) -> Option<usize> {
        self.n.or(model.token_limit())
    }

    /// The flags, over the model's own settings, over greedy decoding.
    pub(crate) fn sampling(&self, model: &LanguageModel) -> Result<Sampling> {
        let mut sampling = model.sampling(Sampling::default())?;
        let usual = if self.filters() && sampling.temperature == 0.0 { 1.0 } else { sampling.temperature };
        sampling.temperature = self.temp.unwrap_or(usual);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        if let Some(penalty) = self.repeat_penalty {
            (sampling.repetition_penalty, sampling.repetition_window) =
                (penalty, Sampling::default().repetition_window);
        }
        sampling.seed = Sampling::seed_of(self.seed);
        Ok(sampling)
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

pub(crate) fn generate(arguments: &Arguments, model: &LanguageModel) -> Result<()> {
    let options = &arguments.text;
    let model =
        &if options.no_think { model.clone().with_template_flag("enable_thinking", false) } else { model.clone() };
    let tokenizer = model.tokenizer()?;
    if options.chat || options.prompt.is_none() && !options.raw && io::stdin().is_terminal() {
        return crate::chat::chat(arguments, model, &tokenizer);
    }
    let text = options.prompt()?;
    let prompt = if options.raw {
        model.raw_prompt(&tokenizer, &text)?
    } else {
        model.conversation_prompt(&tokenizer, &[options.opening(), vec![Message::new("user", text)]].concat())?
    };
    let limit =
        options.limit(model).unwrap_or(if arguments.execution.ctx.is_some() { usize::MAX } else { DEFAULT_TOKENS });
    let job = Generation::new(model, &prompt, limit, options.sampling(model)?)?;
    arguments.execute(job.workload(), |session| {
        let mut decoder = tokenizer.decoder();
        let (start, mut times, mut ended) = (Instant::now(), Vec::new(), false);
        let mut spent = None;
        for token in job.run(session) {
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
        } else if !ended && options.n != Some(job.limit()) {
            let cause =
                if job.limit() == limit { "-n allows more" } else { "the context is full, and --ctx makes more room" };
            note(format!("stopped after {} tokens; {cause}", job.limit()));
        }
        if let [first, .., last] = times[..] {
            let (reading, writing) = (prompt.len() as f64 / first, (times.len() - 1) as f64 / (last - first));
            let (read, generated, mut each) = (prompt.len(), times.len(), session.energy());
            each.picojoules /= generated as u64;
            let each = crate::energy::described(each);
            note(format!(
                "read {read} tokens at {reading:.1}/s, generated {generated} at {writing:.1}/s and {each} a token"
            ));
        }
        Ok(())
    })
}

pub(crate) fn tokenize(path: &Path, options: &LoadOptions) -> Result<()> {
    let tokenizer =
        Tokenizer::from_metadata(&Model::load_metadata_with(crate::options::locate(path, options)?, options)?)
            .map_err(|cause| anyhow!("{}: {cause}", path.display()))?;
    let tokenizer = tokenizer.ok_or_else(|| anyhow!("{}: it has no tokenizer", path.display()))?;
    print(serde_json::to_string(&tokenizer.encode(&read_input()?, true))?)
}
