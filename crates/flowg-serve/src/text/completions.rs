//! OpenAI's `/v1/completions`, which continues texts.

use std::sync::Arc;

use flowg_llm::reply::Reply;
use flowg_llm::{Logprobs, Tokenizer};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::answer::{Dialect, Events};
use super::decoding::{self, Decoding, MAX_CHOICES};
use super::format::Format;
use super::idle::IDLE;
use super::openai::{Wrapper, logprob};
use super::tokens::{self, name_of};
use super::transcript::{Change, Choice, Kind, Progress, Transcript};
use super::{Asked, Parsed, Served};
use crate::fields::Fields;
use crate::refusal::{Checked, Refusal};

/// What OpenAI gives if no limit is named.
const USUAL_LIMIT: usize = 16;
/// The most log probabilities of prompts in one answer, which holds them all at once.
const MAX_SCORES: usize = 1 << 21;

enum Given {
    Text(String),
    Tokens(Vec<u32>),
}

fn prompts(body: &mut Fields<'_>, copies: usize) -> Checked<Vec<Given>> {
    const KIND: &str = "a text or a list of token ids, or a list of those";
    let one = |given: &RawValue| {
        let text = serde_json::from_str(given.get()).map(Given::Text);
        text.or_else(|_| serde_json::from_str(given.get()).map(Given::Tokens)).ok()
    };
    let one_or_more = |given: &RawValue| match one(given) {
        Some(only) => Some(vec![only]),
        None => serde_json::from_str::<Vec<_>>(given.get()).ok()?.into_iter().take(MAX_CHOICES + 1).map(one).collect(),
    };
    let prompts: Vec<_> =
        body.checked("prompt", KIND, one_or_more)?.ok_or_else(|| body.refusal("prompt", format!("must be {KIND}")))?;
    if prompts.len() * copies > MAX_CHOICES {
        return Err(body.refusal("prompt", format!("asks for more than {MAX_CHOICES} choices, with \"n\"")));
    }
    Ok(prompts)
}

impl Given {
    /// `is_bare` leaves out the tokens that the tokenizer would add.
    fn tokens(
        &self,
        Served { model, tokenizer, .. }: &Served,
        suffix: Option<&str>,
        is_bare: bool,
    ) -> Checked<Vec<u32>> {
        match (self, suffix) {
            (Self::Tokens(ids), None) => Ok(ids.clone()),
            (Self::Tokens(_), Some(_)) => Err(Refusal::of_field("suffix", "needs a prompt that is text")),
            (Self::Text(text), None) if is_bare => tokens::encode(tokenizer, "prompt", text, true),
            (Self::Text(text), None) => Ok(model.raw_prompt(tokenizer, text)?),
            (Self::Text(text), Some(suffix)) => model.infill_prompt(tokenizer, text, suffix)?.ok_or_else(|| {
                Refusal::of_field("suffix", "is not supported, since the model has no tokens for filling in the middle")
            }),
        }
    }
}

/// A prompt that goes before its choices' texts.
#[derive(Default)]
struct Echo {
    text: String,
    tokens: Vec<u32>,
}

/// The log probabilities of a run of tokens, by columns.
#[derive(Default, serde::Serialize)]
struct Columns {
    tokens: Vec<String>,
    token_logprobs: Vec<Value>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    /// In characters.
    text_offset: Vec<usize>,
}

fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| !(0x80..0xc0).contains(&byte)).count()
}

impl Columns {
    fn push(&mut self, tokenizer: &Tokenizer, token: u32, logprobs: Option<&Logprobs>, offset: usize) {
        let top = |logprobs: &Logprobs| {
            // Where two tokens have one name, the chosen or else the likelier is the last to be written.
            let all = logprobs.top.iter().rev().copied().chain([(token, logprobs.chosen)]);
            all.map(|(id, value)| (name_of(tokenizer, id), logprob(value))).collect()
        };
        self.tokens.push(name_of(tokenizer, token));
        self.token_logprobs.push(logprobs.map(|logprobs| logprob(logprobs.chosen)).into());
        self.top_logprobs.push(logprobs.map(top));
        self.text_offset.push(offset);
    }

    /// The first token has no probability. One that the tokenizer has added, or a space that it has, is not in the text.
    fn push_echo(&mut self, tokenizer: &Tokenizer, echo: &Echo, logprobs: &[Logprobs]) {
        let (mut rest, mut offset) = (echo.text.as_bytes(), 0);
        for (&token, logprobs) in echo.tokens.iter().zip([None].into_iter().chain(logprobs.iter().map(Some))) {
            self.push(tokenizer, token, logprobs, offset);
            let bytes = tokens::bytes_of(tokenizer, token);
            if let Some(written) =
                [&bytes[..], bytes.trim_ascii_start()].into_iter().find(|bytes| rest.starts_with(bytes))
            {
                (rest, offset) = (&rest[written.len()..], offset + characters(written));
            }
        }
    }
}

struct Completion {
    wrapper: Wrapper,
    /// It is there if log probabilities were asked for.
    tokenizer: Option<Arc<Tokenizer>>,
    /// One for each prompt. They are empty unless they were asked for.
    echoes: Vec<Echo>,
    /// For each choice, the characters of the tokens that have been told of.
    offsets: Vec<usize>,
}

pub(super) fn parse(asked: &Asked<'_>, mut body: Fields<'_>) -> Checked<Parsed> {
    let served = asked.served;
    let limit = decoding::limit(&mut body, 0)?.or(served.model.token_limit()).unwrap_or(USUAL_LIMIT);
    let mut decoding = Decoding::read(&mut body, asked, limit, "stop")?;
    decoding.copies = decoding::copies(&mut body)?;
    body.checked("best_of", "the same as \"n\"", |count: usize| {
        (count == decoding.copies || count == 1).then_some(())
    })?;
    // Some clients send the flag that a chat has.
    let logprobs = body.checked("logprobs", &format!("from 0 to {}", Logprobs::MOST), |count: Value| match count {
        Value::Bool(is_wanted) => Some(is_wanted.then_some(0)),
        count => count.as_u64().map(|count| count as usize).filter(|&count| count <= Logprobs::MOST).map(Some),
    })?;
    let (logprobs, echoes) = (logprobs.flatten(), body.flag("echo")? == Some(true));
    (decoding.request.logprobs, decoding.request.scores_prompt) = (logprobs, echoes && logprobs.is_some());
    let (suffix, is_bare) =
        (body.text("suffix")?.filter(|text| !text.is_empty()), body.flag("add_special_tokens")? == Some(false));
    if echoes && suffix.is_some() {
        return Err(body.refusal("echo", "cannot go with \"suffix\""));
    }
    let (given, format) = (prompts(&mut body, decoding.copies)?, Format::read(&mut body)?);
    let wrapper = Wrapper::read(&mut body, "cmpl", ["text_completion"; 2])?;
    body.finish(IDLE)?;

    let mut completion = Completion {
        wrapper,
        tokenizer: logprobs.map(|_| served.tokenizer.clone()),
        echoes: Vec::new(),
        offsets: vec![0; given.len() * decoding.copies],
    };
    let mut prompts = Vec::new();
    for given in given {
        let tokens = given.tokens(served, suffix.as_deref(), is_bare)?;
        served.model.check(&tokens, served.engine.context())?;
        completion.echoes.push(match given {
            _ if !echoes => Echo::default(),
            Given::Text(text) => Echo { text, tokens: tokens.clone() },
            Given::Tokens(tokens) => Echo { text: tokens::decode(&served.tokenizer, &tokens), tokens },
        });
        prompts.push(tokens.into());
    }
    let echoed = completion.echoes.iter().map(|echo| echo.tokens.len()).sum::<usize>() * decoding.copies;
    if logprobs.is_some_and(|count| echoed * (count + 1) > MAX_SCORES) {
        return Err(Refusal::of_field(
            "echo",
            format!("asks for more than {MAX_SCORES} log probabilities; send fewer prompts"),
        ));
    }
    decoding.constrain(format.map(|format| format.compile(served)).transpose()?)?;
    let streams = decoding.streams;
    Ok(Parsed { streams, task: decoding.task(served, prompts, Reply::default())?, dialect: Box::new(completion) })
}

impl Completion {
    /// A choice with `text` and the log probabilities of `tokens`, behind its echo if this `is_first`.
    fn choice(
        &mut self,
        index: usize,
        choice: &Choice,
        is_first: bool,
        text: &str,
        tokens: &[(u32, Logprobs)],
    ) -> Value {
        let copies = self.offsets.len() / self.echoes.len();
        let echo = Some(&self.echoes[index / copies]).filter(|_| is_first);
        let (before, offset) = (echo.map_or("", |echo| &echo.text), &mut self.offsets[index]);
        *offset += before.chars().count();
        let mut columns = Columns::default();
        if let Some(tokenizer) = &self.tokenizer {
            echo.into_iter().for_each(|echo| columns.push_echo(tokenizer, echo, &choice.prompt_logprobs));
            for (token, logprobs) in tokens {
                columns.push(tokenizer, *token, Some(logprobs), *offset);
                *offset += characters(&tokenizer.token_bytes(*token));
            }
        }
        let reason = choice.finish.as_ref().map(|_| if choice.is_cut() { "length" } else { "stop" });
        let logprobs = self.tokenizer.as_ref().map(|_| columns);
        json!({"index": index, "text": format!("{before}{text}"), "logprobs": logprobs, "finish_reason": reason})
    }
}

impl Dialect for Completion {
    fn whole(&mut self, transcript: &Transcript) -> Value {
        let choice =
            |(index, one): (usize, &Choice)| self.choice(index, one, true, &one.text(Kind::Content), &one.tokens);
        let choices = transcript.choices.iter().enumerate().map(choice).collect();
        self.wrapper.whole(transcript, choices)
    }

    fn progress(&mut self, transcript: &Transcript, progress: Progress<'_>, events: &mut Events) {
        let Progress { index, choice, is_first, changes, tokens } = progress;
        let grown = |change| if let Change::Grow(_, text) = change { Some(text) } else { None };
        let one =
            self.choice(index, choice, is_first, &String::from_iter(changes.into_iter().filter_map(grown)), tokens);
        self.wrapper.chunk(transcript, one, events);
    }

    fn close(&mut self, transcript: &Transcript, events: &mut Events) {
        self.wrapper.close(transcript, events);
    }
}
