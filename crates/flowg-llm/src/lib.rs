//! Language models on flowg: tokenizers, chat templates and generation.
//!
//! Each job checks its input when it is made, before anything is loaded on a device.
//!
//! ```no_run
//! use flowg_llm::{Generation, LanguageModel, Sampling};
//! use flowg_runtime::Model;
//!
//! let model = LanguageModel::new(Model::load("model.gguf")?)?;
//! let tokenizer = model.tokenizer()?;
//! let prompt = model.chat_prompt(&tokenizer, "What is the capital of France?")?;
//! let job = Generation::new(&model, &prompt, 64, Sampling::default())?;
//! let mut session = flowg_runtime::select("auto")?.load(job.workload(), &mut |_, _| ())?;
//! let mut decoder = tokenizer.decoder();
//! for token in job.run(&mut *session) {
//!     match token? {
//!         token if tokenizer.is_end(token) => break,
//!         token => print!("{}", decoder.push(token)),
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod benchmark;
mod cache;
mod chat;
mod completer;
mod defaults;
mod encoder;
mod engine;
mod entries;
mod frame;
mod generation;
mod grammar;
mod images;
mod logits;
mod model;
mod pass;
mod perplexity;
mod prompt;
pub mod reply;
mod sampling;
mod speech;
mod stops;
mod template;
mod tokenizer;
mod vision;

#[doc(hidden)]
pub use benchmark::{Benchmark, Test};
pub use cache::CacheType;
pub use chat::{Ending, Message};
pub use completer::{Completer, Finish, Ticket};
pub use encoder::{Encoder, EncoderInput, EncoderJob};
pub use engine::{DraftModel, Engine, Logprobs, Output, Request, Started};
pub use entries::Rows;
#[doc(inline)]
pub use flowg_frontends::contract::{self, Contract};
pub use generation::Generation;
pub use grammar::{Constraint, Grammar, Grammars};
pub use images::{Image, Prompt};
pub use logits::Logits;
pub use model::LanguageModel;
pub use pass::{ForwardPass, Segment};
pub use perplexity::Perplexity;
pub use sampling::Sampling;
pub use speech::{Phrase, SpeechModel, SpeechOptions, Transcription};
pub use stops::Stops;
pub use template::Json;
pub use tokenizer::{Decoder, Tokenizer, TokenizerError};
pub use vision::VisionTower;

/// Why a language model could not do a job.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device refused the model, or a run failed.
    #[error(transparent)]
    Runtime(#[from] flowg_runtime::Error),
    /// The model lacks something that the job needs.
    #[error("{0}")]
    Model(String),
    /// The prompt or a setting cannot be used.
    #[error("{0}")]
    Input(String),
    /// The prompt does not fit the context.
    #[error(
        "the prompt has {}{tokens} tokens, more than the context of {context}; shorten it, or raise --ctx",
        if *is_exact { "" } else { "at least " }
    )]
    #[non_exhaustive]
    TooLong {
        /// Its tokens.
        tokens: usize,
        /// False if it was too long to be worth tokenizing, so that `tokens` is the fewest that it could have.
        is_exact: bool,
        /// The tokens that fit.
        context: usize,
    },
    /// The model computed NaN or infinity.
    #[error("the logits are not finite: the weights are damaged, or the model overflows 16-bit floats")]
    NotFinite,
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
