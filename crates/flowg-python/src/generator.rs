//! Text from a language model.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use flowg_llm::{
    CacheType, Completer, DraftModel, Ending, Engine, Finish, Grammar, Grammars, Json, LanguageModel, Message, Request,
    Sampling, Ticket, Tokenizer,
};
use flowg_runtime::Device;
use pyo3::prelude::*;

use crate::errors::{Failure, Result};
use crate::source::{Placing, Source};
use crate::threads::{Shared, interruptibly, lock};

/// What `flowg._options.Options` says of an engine.
#[derive(FromPyObject)]
struct Capacity {
    context: Option<usize>,
    cache_type: String,
    slots: Option<usize>,
    speculate: usize,
}

/// The fields of `flowg._language.Decoding`.
#[derive(FromPyObject)]
struct Decoding {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    seed: Option<i128>,
    logit_bias: BTreeMap<u32, f32>,
    stops: Vec<String>,
    /// A kind and a source.
    constraint: Option<(String, String)>,
}

impl Decoding {
    fn sampling(&self, own: Sampling) -> Sampling {
        let mut sampling = own.overridden(self.temperature, self.top_k, [self.top_p, self.min_p]);
        sampling.frequency_penalty = self.frequency_penalty.unwrap_or(own.frequency_penalty);
        sampling.presence_penalty = self.presence_penalty.unwrap_or(own.presence_penalty);
        if let Some(penalty) = self.repetition_penalty {
            (sampling.repetition_penalty, sampling.repetition_window) = (penalty, usize::MAX);
        }
        sampling.seed = Sampling::seed_of(self.seed);
        sampling
    }

    fn grammar(&self) -> Option<Grammar> {
        self.constraint.clone().map(|(kind, source)| match kind.as_str() {
            "schema" => Grammar::JsonSchema(source),
            "regex" => Grammar::Regex(source),
            "gbnf" => Grammar::Gbnf(source),
            _ => Grammar::Lark(source),
        })
    }
}

/// Texts of JSON, by name.
type Fields = BTreeMap<String, String>;

fn parsed(fields: Fields) -> Result<Vec<(String, Json)>> {
    let parse = |(name, text): (String, String)| match serde_json::from_str(&text) {
        Ok(value) => Ok((name, value)),
        Err(cause) => Err(Failure::Input(format!("{name}: {cause}"))),
    };
    fields.into_iter().map(parse).collect()
}

#[pyclass(frozen, module = "flowg._native")]
pub(crate) struct Generator {
    model: LanguageModel,
    tokenizer: Arc<Tokenizer>,
    grammars: Grammars,
    completer: Shared<Completer>,
    /// The texts that nobody waits for any more. A thread may drop one while another is in a step.
    abandoned: Arc<Mutex<Vec<Ticket>>>,
    #[pyo3(get)]
    device: String,
    #[pyo3(get)]
    context: usize,
}

#[pymethods]
impl Generator {
    #[new]
    fn new(
        py: Python<'_>,
        source: &Source,
        draft: Option<&Source>,
        placing: Placing,
        capacity: Capacity,
    ) -> Result<Self> {
        let (model, draft) = (source.0.clone(), draft.map(|draft| draft.0.clone()));
        interruptibly(py, move || {
            let cache_type = if capacity.cache_type == "q8_0" { CacheType::Q8_0 } else { CacheType::F16 };
            let model = LanguageModel::new(model)?.with_cache_type(cache_type).with_speculation(capacity.speculate);
            let model = capacity.context.into_iter().fold(model, LanguageModel::with_context);
            let (engine, tokenizer) = (Engine::new(&model, capacity.slots)?, Arc::new(model.tokenizer()?));
            let placer = placing.placer()?;
            let load = |workload: &_| Ok::<_, Failure>(placer.load(workload, &mut |_, _| ())?);
            let draft = draft.map(|draft| DraftModel::new(&LanguageModel::new(draft)?, &engine, load)).transpose()?;
            let session = load(engine.workload())?;
            Ok(Self {
                grammars: Grammars::new(&tokenizer, model.vocabulary()),
                abandoned: Arc::default(),
                device: session.receipt().device,
                context: engine.context(),
                completer: Shared::new(Completer::new(engine, session, tokenizer.clone()).with_draft(draft)),
                model,
                tokenizer,
            })
        })
    }

    fn encode(&self, py: Python<'_>, text: &str) -> Result<Vec<u32>> {
        Ok(py.detach(|| self.model.raw_prompt(&self.tokenizer, text))?)
    }

    fn decode(&self, tokens: Vec<u32>) -> Result<String> {
        tokens.iter().try_for_each(|&token| self.model.check(&[token], 1))?;
        Ok(self.tokenizer.decode(&tokens))
    }

    /// Each message is a role, a content and further fields. A last one of the assistant is continued.
    fn encode_chat(
        &self,
        py: Python<'_>,
        messages: Vec<(String, String, Fields)>,
        variables: Fields,
    ) -> Result<Vec<u32>> {
        let message = |(role, content, fields)| {
            Ok(parsed(fields)?
                .into_iter()
                .fold(Message::new(role, content), |message, (name, value)| message.with_field(name, value)))
        };
        let messages = messages.into_iter().map::<Result<Message>, _>(message).collect::<Result<Vec<_>>>()?;
        let model = parsed(variables)?
            .into_iter()
            .fold(self.model.clone(), |model, (name, value)| model.with_template_variable(name, value));
        Ok(py.detach(|| model.conversation_prompt_until(&self.tokenizer, &messages, Ending::usual(&messages)))?)
    }

    fn start(&self, py: Python<'_>, prompt: Vec<u32>, decoding: Decoding) -> Result<Text> {
        py.detach(|| {
            let limit = decoding.max_tokens.or(self.model.token_limit()).unwrap_or(usize::MAX);
            let mut request = Request::new(prompt, limit, decoding.sampling(self.model.sampling(Sampling::default())?));
            request.constraint = decoding.grammar().map(|grammar| self.grammars.compile(&grammar)).transpose()?;
            request.bias = decoding.logit_bias.into_iter().collect();
            let ticket = lock(self.completer.get()).submit(request, decoding.stops)?;
            Ok(Text { ticket, abandoned: self.abandoned.clone() })
        })
    }

    /// More of a text, and why it has ended. A text that `has_begun` waits for no long prefill of its own.
    fn advance(&self, py: Python<'_>, text: &Text, has_begun: bool) -> Result<(String, Option<&'static str>)> {
        let (completer, abandoned, ticket) = (self.completer.get().clone(), self.abandoned.clone(), text.ticket);
        let advance = move || {
            let mut completer = lock(&completer);
            std::mem::take(&mut *lock(&abandoned)).into_iter().for_each(|ticket| completer.cancel(ticket));
            Ok(completer.advance(ticket)?)
        };
        let (piece, finish) = if has_begun { py.detach(advance) } else { interruptibly(py, advance) }?;
        Ok((piece, finish.map(|finish| if finish == Finish::Stop { "stop" } else { "length" })))
    }
}

/// A text that is being generated, for as long as this lives.
#[pyclass(frozen, module = "flowg._native")]
struct Text {
    ticket: Ticket,
    abandoned: Arc<Mutex<Vec<Ticket>>>,
}

impl Drop for Text {
    fn drop(&mut self) {
        lock(&self.abandoned).push(self.ticket);
    }
}
