//! Text from a language model.

use std::ffi::{c_char, c_void};
use std::sync::{Arc, Mutex};

use flowg_llm::{Completer, Ending, Engine, Grammar, Grammars, LanguageModel, Message, Request, Sampling, Tokenizer};
use flowg_runtime::{Device, Model};

use crate::error::{FlowgStatus, Result, bad_input, given, guarded, slice, text};
use crate::model::{FlowgModel, Loaded, lock};

/// One turn of a chat.
#[repr(C)]
pub struct FlowgMessage {
    /// "system", "user" or "assistant". A single message whose role is null is a text that is continued as it is.
    pub role: *const c_char,
    /// In UTF-8.
    pub content: *const c_char,
}

/// How a text is generated. All zeros mean greedy decoding until the model ends its text.
#[repr(C)]
pub struct FlowgDecoding {
    /// The most tokens; 0 leaves it to the model and its context.
    pub max_tokens: usize,
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens that hold this share of the probability; 0 keeps all.
    pub top_p: f32,
    /// The same seed gives the same text.
    pub seed: u64,
    /// A JSON schema that the text must match, or null.
    pub json_schema: *const c_char,
}

/// Takes `length` bytes of UTF-8, which are whole characters and are followed by a zero. Returning false ends the text.
pub type FlowgWriter = Option<unsafe extern "C" fn(text: *const c_char, length: usize, user: *mut c_void) -> bool>;

pub(crate) struct Generator {
    model: LanguageModel,
    tokenizer: Arc<Tokenizer>,
    grammars: Grammars,
    completer: Mutex<Completer>,
}

impl Generator {
    pub(crate) fn load(model: Model, device: &dyn Device) -> Result<Self> {
        let model = LanguageModel::new(model)?;
        let (engine, tokenizer) = (Engine::new(&model, None)?, Arc::new(model.tokenizer()?));
        let session = device.load(engine.workload(), &mut |_, _| ())?;
        let completer = Completer::new(engine, session, tokenizer.clone()).into();
        Ok(Self { grammars: Grammars::new(&tokenizer, model.vocabulary()), model, tokenizer, completer })
    }

    /// Each message is a role and a content.
    fn prompt(&self, messages: &[(Option<&str>, &str)]) -> Result<Vec<u32>> {
        let message =
            |&(role, content): &(Option<&str>, &str)| Ok(Message::new(given(role, "a message's role")?, content));
        Ok(match messages {
            [] => return Err(bad_input("there are no messages")),
            [(None, text)] => self.model.raw_prompt(&self.tokenizer, text)?,
            _ => {
                let messages = messages.iter().map(message).collect::<Result<Vec<_>>>()?;
                self.model.conversation_prompt_until(&self.tokenizer, &messages, Ending::usual(&messages))?
            }
        })
    }

    fn request(&self, prompt: Vec<u32>, decoding: Option<&FlowgDecoding>, schema: Option<&str>) -> Result<Request> {
        let mut request = Request::new(prompt, self.model.token_limit().unwrap_or(usize::MAX), Sampling::default());
        match decoding {
            Some(&FlowgDecoding { max_tokens, temperature, top_k, top_p, seed, .. }) => {
                let sampling = &mut request.sampling;
                (sampling.temperature, sampling.top_k, sampling.seed) = (temperature, top_k, seed);
                sampling.top_p = if top_p == 0.0 { 1.0 } else { top_p };
                request.limit = if max_tokens == 0 { request.limit } else { max_tokens };
            }
            None => {
                request.sampling = self.model.sampling(request.sampling)?;
                request.sampling.seed = Sampling::seed_of(None);
            }
        }
        request.constraint =
            schema.map(|schema| self.grammars.compile(&Grammar::JsonSchema(schema.into()))).transpose()?;
        Ok(request)
    }

    /// No lock is held while `write` runs, so it may call the library.
    fn generate(&self, request: Request, mut write: impl FnMut(&str) -> bool) -> Result<()> {
        let ticket = lock(&self.completer).submit(request, Vec::new())?;
        loop {
            let (piece, finish) = lock(&self.completer).advance(ticket)?;
            if !piece.is_empty() && !write(&piece) || finish.is_some() {
                lock(&self.completer).cancel(ticket);
                return Ok(());
            }
        }
    }
}

/// Answers a chat of `count` messages, or continues a last one of the assistant, and hands the text to `writer` piece by piece, with `user`. If `decoding` is null, the
/// model's own settings count. Texts that several threads ask for at once are decoded as one batch.
///
/// # Safety
/// So many messages lie at `messages`. Each string is null, or ends with a zero. `writer` returns, and does not jump or throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowg_generate(
    model: Option<&FlowgModel>,
    messages: *const FlowgMessage,
    count: usize,
    decoding: Option<&FlowgDecoding>,
    writer: FlowgWriter,
    user: *mut c_void,
) -> FlowgStatus {
    guarded(|| {
        let (Loaded::Language(generator), writer) = (&given(model, "model")?.loaded, given(writer, "writer")?) else {
            return Err(bad_input("it is no language model; use flowg_run"));
        };
        // SAFETY: as the caller has promised.
        let (messages, schema) = unsafe {
            let read =
                |it: &FlowgMessage| Ok((text(it.role, "a role")?, given(text(it.content, "a content")?, "a content")?));
            let messages = slice(messages, count, "messages")?.iter().map(read).collect::<Result<Vec<_>>>()?;
            (messages, decoding.map_or(Ok(None), |decoding| text(decoding.json_schema, "the schema"))?)
        };
        generator.generate(generator.request(generator.prompt(&messages)?, decoding, schema)?, |piece| {
            let ended = [piece.as_bytes(), &[0]].concat();
            // SAFETY: the bytes last for the call, as the writer's type says.
            unsafe { writer(ended.as_ptr().cast(), piece.len(), user) }
        })
    })
}
