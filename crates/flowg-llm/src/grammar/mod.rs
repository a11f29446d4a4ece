//! Structured output: a grammar becomes, for each step, the set of tokens that may follow. `llguidance` does the work.

mod compilation;
mod gbnf;
mod limits;
mod mask;
mod schema;

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use crate::{Error, Result, Tokenizer};
use compilation::{Compilation, lock};
pub(crate) use mask::NextMask;

/// How many compiled grammars are kept for further requests.
const KEPT: usize = 16;

/// `llguidance` recurses along a grammar's references. These stacks hold the longest chain that fits in [`Grammar::MAX_BYTES`].
fn threads() -> rayon::ThreadPool {
    let count = std::thread::available_parallelism().map_or(1, usize::from).clamp(4, 8);
    let builder = rayon::ThreadPoolBuilder::new().num_threads(count).stack_size(128 << 20);
    builder.thread_name(|_| "grammar".into()).build().expect("the system gives a few threads")
}

/// They are apart, so that no mask waits for a grammar.
static COMPILERS: LazyLock<rayon::ThreadPool> = LazyLock::new(threads);
static MASKERS: LazyLock<rayon::ThreadPool> = LazyLock::new(threads);

/// What a generated text must match, as the source that users write.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grammar {
    /// JSON that is valid under this schema. A keyword that cannot be enforced is refused.
    JsonSchema(String),
    /// A regular expression in the syntax of the `regex` crate, which the whole text matches.
    Regex(String),
    /// A grammar in llama.cpp's notation.
    Gbnf(String),
    /// A grammar in `llguidance`'s dialect of Lark, in which `<[7]>` is the token of that id.
    Lark(String),
}

fn refusal(kind: &str, cause: impl std::fmt::Display) -> Error {
    // What follows the first lines is the grammar again, or the state of the parser.
    let cause = cause.to_string().replace("NoExtensionBias", "no text matches it");
    let cause = cause.replace(
        "are not supported. Enable 'coerce_one_of' option to approximate oneOf with",
        "must be few and exclude each other; use",
    );
    let start: Vec<_> = cause.lines().take_while(|line| !line.starts_with('<')).take(4).map(str::trim).collect();
    Error::Input(format!("the {kind} cannot be used: {:.400}", start.join(" ")))
}

fn schema_with_options(source: &str) -> Result<Value> {
    schema::prepared(source).map_err(|cause| refusal("JSON schema", cause))
}

impl Grammar {
    /// The most bytes of a source.
    pub const MAX_BYTES: usize = 256 << 10;

    /// A schema as the body of a rule in a [`Grammar::Lark`].
    pub fn json_rule(schema: &str) -> Result<String> {
        Ok(format!("%json {}", schema_with_options(schema)?))
    }

    /// Any grammar as the source of a [`Grammar::Lark`], whose first rule is `start`.
    pub fn to_lark(&self) -> Result<String> {
        let (Self::JsonSchema(source) | Self::Regex(source) | Self::Gbnf(source) | Self::Lark(source)) = self;
        if source.len() > Self::MAX_BYTES {
            let cause = format!("it has {} bytes, and the limit is {}", source.len(), Self::MAX_BYTES);
            return Err(refusal(self.kind(), cause));
        }
        Ok(match self {
            Self::JsonSchema(_) => format!("start: {}\n", Self::json_rule(source)?),
            Self::Regex(_) if source.is_empty() => "start: \"\"\n".into(),
            Self::Regex(_) => format!("start: /{}/\n", llguidance::regex_to_lark(source, "")),
            Self::Gbnf(_) => gbnf::to_lark(source).map_err(|cause| refusal(self.kind(), cause))?,
            Self::Lark(_) => source.clone(),
        })
    }

    fn kind(&self) -> &'static str {
        match self {
            Self::JsonSchema(_) => "JSON schema",
            Self::Regex(_) => "regular expression",
            Self::Gbnf(_) | Self::Lark(_) => "grammar",
        }
    }
}

/// A [`Grammar`] that has been compiled for a vocabulary, for a [`Request`](crate::Request).
#[derive(Clone)]
pub struct Constraint(Matcher);

/// Compiles grammars for one model.
///
/// ```no_run
/// use flowg_llm::{Grammar, Grammars, LanguageModel, Request, Sampling};
///
/// let model = LanguageModel::new(flowg_runtime::Model::load("model.gguf")?)?;
/// let tokenizer = model.tokenizer()?.into();
/// let grammars = Grammars::new(&tokenizer, model.vocabulary());
/// let mut request = Request::new(model.chat_prompt(&tokenizer, "Is ice cold?")?, 8, Sampling::default());
/// request.constraint = Some(grammars.compile(&Grammar::Regex("yes|no".into()))?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Grammars {
    tokenizer: Arc<Tokenizer>,
    vocabulary: usize,
    /// It takes a few tenths of a second to make, so the first grammar does that.
    factory: OnceLock<Result<Arc<ParserFactory>, String>>,
    /// The one that was used last is last.
    kept: Mutex<VecDeque<(Grammar, Arc<Compilation>)>>,
}

impl Grammars {
    /// For a model with this tokenizer and so many logits.
    pub fn new(tokenizer: &Arc<Tokenizer>, vocabulary: usize) -> Self {
        Self { tokenizer: tokenizer.clone(), vocabulary, factory: OnceLock::new(), kept: Mutex::default() }
    }

    fn factory(&self) -> Result<Arc<ParserFactory>, String> {
        let (tokenizer, ids) = (&self.tokenizer, 0..self.vocabulary as u32);
        let ends: Vec<_> = ids.clone().filter(|&id| tokenizer.is_end(id)).collect();
        let end = *ends.first().ok_or("the model has no token that ends a text")?;
        // No text of a grammar may be spelled by a token that is not decoded as that text.
        let word = |id: u32| match tokenizer.spelling(id) {
            Some(spelling) if tokenizer.is_end(id) || !tokenizer.is_text(id) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], spelling.as_bytes()].concat()
            }
            _ => tokenizer.token_bytes(id),
        };
        let trie = TokTrie::from(&TokRxInfo::new(ids.end, end), &ids.map(word).collect::<Vec<_>>());
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|cause| cause.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory.into())
    }

    /// Refuses a grammar that is malformed or too large, or with which no text can start.
    pub fn compile(&self, grammar: &Grammar) -> Result<Constraint> {
        let refuse = |cause: &dyn std::fmt::Display| refusal(grammar.kind(), cause);
        let lark = grammar.to_lark()?;
        let source = match grammar {
            // This way its errors name places in the schema, and none in a grammar that the user has not seen.
            Grammar::JsonSchema(schema) => TopLevelGrammar::from_json_schema(schema_with_options(schema)?),
            _ => TopLevelGrammar::from_lark(lark.clone()),
        };
        let factory = self.factory.get_or_init(|| self.factory()).clone().map_err(|cause| refuse(&cause))?;
        let compile = move || {
            limits::check_lark(&lark)?;
            let mut matcher = Matcher::new(factory.create_parser(source));
            matcher.compute_mask_or_eos().map_err(|cause| cause.to_string()).map(|_| Constraint(matcher))
        };
        let compilation = {
            let mut kept = lock(&self.kept);
            let known = kept.iter().position(|(own, _)| own == grammar).and_then(|index| kept.remove(index));
            if kept.len() == KEPT {
                kept.pop_front();
            }
            kept.push_back_mut(known.unwrap_or_else(|| (grammar.clone(), Compilation::start(compile)))).1.clone()
        };
        compilation.wait().map_err(|cause| refuse(&cause))
    }
}
