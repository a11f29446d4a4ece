//! The flags that shape an answer, whether to one prompt or in a chat.

use anyhow::Result;
use flowg_llm::{LanguageModel, Message, Sampling};

#[derive(clap::Args)]
#[group(conflicts_with = "Scoring")]
pub(super) struct Decoding {
    /// The most tokens to generate [default: the model's own, else 4096 or what --ctx leaves]
    #[arg(short, value_name = "N")]
    pub(super) n: Option<usize>,
    /// The system prompt of a chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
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

impl Decoding {
    pub(super) fn given(&self) -> bool {
        self.n.is_some()
            || self.system.is_some()
            || self.repeat_penalty.is_some()
            || self.temp.is_some()
            || self.filters()
            || self.seed.is_some()
    }

    fn filters(&self) -> bool {
        self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some()
    }

    /// What comes before the user's first message.
    pub(super) fn opening(&self) -> Vec<Message> {
        self.system.iter().map(|text| Message::new("system", text)).collect()
    }

    /// The most tokens that the user or the model asks for.
    pub(super) fn limit(&self, model: &LanguageModel) -> Option<usize> {
        self.n.or(model.token_limit())
    }

    /// The flags, over the model's own settings, over greedy decoding.
    pub(super) fn sampling(&self, model: &LanguageModel) -> Result<Sampling> {
        let mut sampling =
            model.sampling(Sampling::default())?.overridden(self.temp, self.top_k, [self.top_p, self.min_p]);
        if let Some(penalty) = self.repeat_penalty {
            (sampling.repetition_penalty, sampling.repetition_window) =
                (penalty, Sampling::default().repetition_window);
        }
        sampling.seed = Sampling::seed_of(self.seed);
        Ok(sampling)
    }
}
