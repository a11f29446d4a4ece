//! Embeddings of texts, and scores of pairs of texts.

mod batches;

use flowg_frontends::encoder::Encoding;
use flowg_ir::DType;
use flowg_runtime::Model;

use crate::prompt::encoded;
use crate::template::MARKS;
use crate::{Error, Result, Tokenizer};
pub use batches::EncoderJob;

/// The text that a language model scores, with `{query}` and `{document}` in it.
const RERANK_TEMPLATE: &str = "tokenizer.chat_template.rerank";

/// A model that gives a row of numbers for each text: its embedding, or as a reranker its scores against a query.
///
/// ```no_run
/// use flowg_llm::{Encoder, EncoderJob};
/// use flowg_runtime::Model;
///
/// let model = Encoder::new(Model::load("hf:sentence-transformers/all-MiniLM-L6-v2")?)?;
/// let texts = [model.text("A cat sat.", None)?, model.text("It rained.", None)?];
/// let job = EncoderJob::new(&model, model.most_tokens());
/// let mut session = flowg_runtime::select("auto")?.load(job.workload(), &mut |_, _| ())?;
/// let embeddings = job.run(&mut *session, &texts)?;
/// assert_eq!(embeddings[1].len(), model.width());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Encoder {
    model: Model,
    encoding: Encoding,
    tokenizer: Tokenizer,
    width: usize,
}

/// A text or a pair of texts, as the tokens that an [`Encoder`] takes.
#[derive(Clone, Debug)]
pub struct EncoderInput {
    /// Each with its type.
    tokens: Vec<(u32, u8)>,
    /// The first token that is pooled.
    start: usize,
    is_cut: bool,
}

impl EncoderInput {
    /// The number of its tokens, which is never 0.
    pub fn tokens(&self) -> usize {
        self.tokens.len()
    }

    /// Whether its end was left off, to fit [`Encoder::most_tokens`].
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }
}

/// The lengths to which two texts are cut: the shorter keeps up to half of the room, and the longer the rest.
fn longest_first(lengths: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = usize::from(lengths[0] > lengths[1]);
    let mut kept = lengths;
    kept[shorter] = lengths[shorter].min(room / 2);
    kept[1 - shorter] = lengths[1 - shorter].min(room - kept[shorter]);
    kept
}

impl Encoder {
    /// Whether `model` says that it is one. A language model is one if its files say how to pool, or if it was loaded with
    /// [`LoadOptions::pool_hidden_states`](flowg_runtime::LoadOptions::pool_hidden_states).
    pub fn recognizes(model: &Model) -> bool {
        Encoding::is_claimed(model.metadata())
    }

    /// Checks that `model` is an encoder with a tokenizer.
    pub fn new(model: Model) -> Result<Self> {
        let refuse = |cause: &dyn std::fmt::Display| Error::Model(format!("{}: {cause}", model.name()));
        if !Self::recognizes(&model) {
            let usual = "it gives no embeddings; name an encoder, or the GGUF file or checkpoint of a language model";
            return Err(refuse(&model.metadata().text(Encoding::REFUSAL).unwrap_or(usual)));
        }
        let encoding = Encoding::read(model.metadata()).map_err(|cause| refuse(&cause))?;
        let signature = model.signatures().into_iter().find(|signature| signature.name == Encoding::FUNCTION);
        let width = signature.and_then(|signature| match &signature.outputs[..] {
            [(_, rows)] if rows.dtype() == DType::F32 && rows.rank() == 2 => rows.shape()[1].as_const(),
            _ => None,
        });
        let width =
            width.filter(|&width| width > 0).ok_or_else(|| refuse(&"it has no function \"encode\" that gives rows"))?;
        let tokenizer = Tokenizer::from_metadata(model.metadata()).map_err(|cause| refuse(&cause))?;
        let tokenizer = tokenizer.ok_or_else(|| refuse(&"it has no tokenizer"))?;
        Ok(Self { model, encoding, tokenizer, width: width as usize })
    }

    /// Sets the length to which texts are cut, in place of the model's own.
    pub fn with_most_tokens(mut self, tokens: usize) -> Result<Self> {
        let bounds = [Encoding::LENGTH, crate::contract::Size::Context.name()];
        let bounds = self.model.symbols().iter().filter(|symbol| bounds.contains(&symbol.name()));
        let positions = bounds.filter_map(|symbol| symbol.max()).min().unwrap_or(i32::MAX.into()) as usize;
        if !(1..=positions).contains(&tokens) {
            return Err(self.refusal(format!("it has positions for 1 to {positions} tokens, not for {tokens}")));
        }
        self.encoding.most_tokens = tokens;
        Ok(self)
    }

    /// The length to which texts are cut.
    pub fn most_tokens(&self) -> usize {
        self.encoding.most_tokens
    }

    /// The numbers in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Whether it takes [pairs](Self::pair) and gives scores, rather than [texts](Self::text) and gives embeddings.
    pub fn is_reranker(&self) -> bool {
        self.encoding.scores_pairs
    }

    /// The prompt that the model has under a name, such as `query`.
    pub fn prompt(&self, name: &str) -> Result<&str> {
        let prompts = &self.encoding.prompts;
        let names = || Vec::from_iter(prompts.iter().map(|(name, _)| name));
        let prompt = prompts.iter().find(|(known, _)| known == name).map(|(_, prompt)| prompt.as_str());
        prompt.ok_or_else(|| self.refusal(format!("it has no prompt {name:?}, only {:?}", names())))
    }

    fn refusal(&self, cause: impl std::fmt::Display) -> Error {
        Error::Input(format!("{}: {cause}", self.model.name()))
    }

    fn ids(&self, text: &str) -> Result<Vec<u32>> {
        let lowered = self.encoding.lowercases.then(|| self.tokenizer.lowercased(text));
        encoded(&self.tokenizer, lowered.as_deref().unwrap_or(text), true)
    }

    /// The room for texts beside the `frame` tokens around them.
    fn room(&self, most: usize, frame: usize) -> Result<usize> {
        let most = most.min(self.most_tokens());
        let room = most.checked_sub(frame).filter(|&room| room > 0);
        room.ok_or_else(|| self.refusal(format!("{most} tokens leave no room for a text")))
    }

    fn checked(&self, tokens: Vec<(u32, u8)>, prompt: usize, is_cut: bool) -> Result<EncoderInput> {
        if tokens.is_empty() {
            return Err(Error::Input("the text has no tokens".into()));
        } else if let Some((id, _)) = tokens.iter().find(|(id, _)| *id as usize >= self.encoding.vocabulary) {
            return Err(Error::Input(format!("the text has token {id}, for which the model has no embedding")));
        } else if prompt >= tokens.len() {
            return Err(Error::Input("the text has no tokens behind its prompt".into()));
        }
        Ok(EncoderInput { tokens, start: prompt, is_cut })
    }

    /// The tokens that pooling leaves out for a prompt.
    fn skipped(&self, prompt: &str) -> Result<usize> {
        let is_skipped = self.encoding.skips_prompt && !prompt.is_empty();
        Ok(if is_skipped { self.tokenizer.leading.len() + self.ids(prompt)?.len() } else { 0 })
    }

    /// A text to embed, behind `prompt` or else the model's default one. As in `sentence-transformers`, the spelling of a
    /// control token is that token.
    pub fn text(&self, text: &str, prompt: Option<&str>) -> Result<EncoderInput> {
        self.text_within(text, prompt, usize::MAX)
    }

    /// The same, cut to `most` tokens if that is less than [`most_tokens`](Self::most_tokens).
    pub fn text_within(&self, text: &str, prompt: Option<&str>, most: usize) -> Result<EncoderInput> {
        if self.is_reranker() {
            return Err(self.refusal("it scores pairs of texts, and gives no embeddings; use `flowg rerank`"));
        }
        let (prompt, Tokenizer { leading, trailing, .. }) =
            (prompt.unwrap_or(&self.encoding.default_prompt), &self.tokenizer);
        let (ids, room) = (self.ids(&[prompt, text].concat())?, self.room(most, leading.len() + trailing.len())?);
        let tokens = leading.iter().chain(ids.iter().take(room)).chain(trailing).map(|&id| (id, 0)).collect();
        self.checked(tokens, self.skipped(prompt)?, ids.len() > room)
    }

    /// A text that is given as its tokens, to which none is added. It is cut as [`text_within`](Self::text_within) cuts.
    pub fn tokens_within(&self, ids: &[u32], most: usize) -> Result<EncoderInput> {
        let room = self.room(most, 0)?;
        self.checked(ids.iter().take(room).map(|&id| (id, 0)).collect(), 0, ids.len() > room)
    }

    /// A document to score against a query, which stands behind `prompt` or else the model's default one.
    pub fn pair(&self, query: &str, document: &str, prompt: Option<&str>) -> Result<EncoderInput> {
        self.pair_within(query, document, prompt, usize::MAX)
    }

    /// The same, cut to `most` tokens if that is less than [`most_tokens`](Self::most_tokens).
    pub fn pair_within(&self, query: &str, document: &str, prompt: Option<&str>, most: usize) -> Result<EncoderInput> {
        if !self.is_reranker() {
            return Err(self.refusal("it gives embeddings, and scores no pairs of texts; use `flowg embed`"));
        }
        let prompt = prompt.unwrap_or(&self.encoding.default_prompt);
        let query = &[prompt, query].concat();
        if let Some(template) = self.model.metadata().text(RERANK_TEMPLATE) {
            return self.templated(template, query, document, most.min(self.most_tokens()));
        }
        let (query, document) = (self.ids(query)?, self.ids(document)?);
        let lengths = [query.len(), document.len()];
        let kept = longest_first(lengths, self.room(most, self.tokenizer.join_pair(&[], &[]).len())?);
        let tokens = self.tokenizer.join_pair(&query[..kept[0]], &document[..kept[1]]);
        self.checked(tokens, self.skipped(prompt)?, kept != lengths)
    }

    /// The pair as a chat, in which only the template writes control tokens. Its end cannot be left off.
    fn templated(&self, template: &str, query: &str, document: &str, most: usize) -> Result<EncoderInput> {
        let is_free = |mark: &char| [template, query, document].iter().all(|text| !text.contains(*mark));
        let mark = MARKS.clone().find(is_free).ok_or_else(|| self.refusal("the pair has too many noncharacters"))?;
        let [query, document] = [query, document].map(|text| self.tokenizer.marked(text, mark));
        let parts = template.split("{query}").map(|part| part.replace("{document}", &document));
        let ids = self.tokenizer.encode_marked(&Vec::from_iter(parts).join(&query), true, Some(mark));
        let ids = ids.map_err(|cause| self.refusal(cause))?;
        if ids.len() > most {
            return Err(Error::TooLong { tokens: ids.len(), is_exact: true, context: most });
        }
        self.checked(ids.into_iter().map(|id| (id, 0)).collect(), 0, false)
    }
}
