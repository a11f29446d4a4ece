//! Texts from an engine, for callers that each wait for their own.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use flowg_runtime::Session;

use crate::{Decoder, DraftModel, Engine, Error, Output, Request, Result, Stops, Tokenizer};

/// Why a text has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it, or a stop string came.
    Stop,
    /// It reached its limit, or the end of the context.
    Length,
}

/// Names a request that a [`Completer`] has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(u64);

struct Progress {
    stops: Stops,
    /// The start of a character.
    pending: Vec<u8>,
    /// What its caller has yet to take.
    text: String,
    end: Option<Result<Finish>>,
}

impl Progress {
    fn take(&mut self, output: Output, tokenizer: &Tokenizer) {
        let token = match output.token {
            Ok(token) => token,
            Err(cause) => return self.end = Some(Err(cause)),
        };
        let (is_end, mut decoder) =
            (tokenizer.is_end(token), Decoder::resume(tokenizer, std::mem::take(&mut self.pending)));
        let mut piece = if is_end { String::new() } else { decoder.push(token) };
        if is_end || output.is_last {
            piece += &decoder.finish();
        } else {
            self.pending = decoder.suspend();
        }
        let (certain, stop) = self.stops.push(&piece);
        self.text += &certain;
        if is_end || stop.is_some() || output.is_last {
            self.text += &self.stops.finish();
            self.end = Some(Ok(if is_end || stop.is_some() { Finish::Stop } else { Finish::Length }));
        }
    }
}

/// An engine with its session and a queue. Whoever asks for more of one text moves all the others on too.
///
/// ```no_run
/// use flowg_llm::{Completer, Engine, LanguageModel, Request, Sampling};
///
/// let model = LanguageModel::new(flowg_runtime::Model::load("model.gguf")?)?;
/// let (engine, tokenizer) = (Engine::new(&model, None)?, model.tokenizer()?);
/// let request = Request::new(model.chat_prompt(&tokenizer, "Hello")?, 64, Sampling::default());
/// let session = flowg_runtime::select("auto")?.load(engine.workload(), &mut |_, _| ())?;
/// let mut completer = Completer::new(engine, session, tokenizer.into());
/// let ticket = completer.submit(request, vec![])?;
/// loop {
///     let (text, finish) = completer.advance(ticket)?;
///     print!("{text}");
///     if finish.is_some() {
///         break;
///     }
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Completer {
    engine: Engine,
    session: Box<dyn Session>,
    draft: Option<DraftModel>,
    tokenizer: Arc<Tokenizer>,
    tickets: u64,
    waiting: VecDeque<(Ticket, Request)>,
    /// By slot.
    running: HashMap<usize, Ticket>,
    texts: HashMap<Ticket, Progress>,
}

impl Completer {
    /// `session` is one of the engine's workload.
    pub fn new(engine: Engine, session: Box<dyn Session>, tokenizer: Arc<Tokenizer>) -> Self {
        let (draft, tickets, waiting, running, texts) = Default::default();
        Self { engine, session, draft, tokenizer, tickets, waiting, running, texts }
    }

    /// Takes guesses from a draft model that was made for its engine.
    #[must_use]
    pub fn with_draft(self, draft: Option<DraftModel>) -> Self {
        Self { draft, ..self }
    }

    /// Checks a request and queues it. Its text ends before the first of the `stops`.
    pub fn submit(&mut self, request: Request, stops: Vec<String>) -> Result<Ticket> {
        self.engine.check(&request)?;
        self.tickets += 1;
        let (ticket, stops) = (Ticket(self.tickets), Stops::new(stops, false));
        let end = (request.limit == 0).then_some(Ok(Finish::Length));
        self.waiting.extend(end.is_none().then_some((ticket, request)));
        self.texts.insert(ticket, Progress { stops, pending: Vec::new(), text: String::new(), end });
        Ok(ticket)
    }

    /// Forgets a request, whether or not it has ended.
    pub fn cancel(&mut self, ticket: Ticket) {
        self.texts.remove(&ticket);
        self.waiting.retain(|(own, _)| *own != ticket);
        self.running.extract_if(|_, own| *own == ticket).for_each(|(slot, _)| self.engine.stop(slot));
    }

    fn step(&mut self) {
        while self.running.len() < self.engine.slots()
            && let Some((ticket, request)) = self.waiting.pop_front()
        {
            let started = self.engine.submit(request).expect("it has been checked, and a slot is free");
            self.running.insert(started.slot, ticket);
        }
        let outputs = self.engine.step_with(&mut *self.session, self.draft.as_mut()).unwrap_or_else(|cause| {
            self.running.keys().map(|&slot| Output::failure(slot, Error::Model(cause.to_string()))).collect()
        });
        for output @ Output { slot, .. } in outputs {
            let Some(progress) = self.running.get(&slot).and_then(|ticket| self.texts.get_mut(ticket)) else {
                continue;
            };
            progress.take(output, &self.tokenizer);
            if progress.end.is_some() {
                self.running.remove(&slot);
                self.engine.stop(slot);
            }
        }
    }

    /// The text that has come since the last call, and why it has ended if it has. Where there is no news it first takes
    /// one step, which may bring none either. After the end or an error, the ticket is forgotten.
    pub fn advance(&mut self, ticket: Ticket) -> Result<(String, Option<Finish>)> {
        if self.texts.get(&ticket).is_some_and(|progress| progress.text.is_empty() && progress.end.is_none()) {
            self.step();
        }
        let progress = self.texts.get_mut(&ticket).ok_or_else(|| Error::Input("the text has ended".into()))?;
        let (text, end) = (std::mem::take(&mut progress.text), progress.end.take());
        if end.is_some() {
            self.texts.remove(&ticket);
        }
        Ok((text, end.transpose()?))
    }
}
