//! The tokens that go around a text, and around a pair of texts.

use flowg_ir::Metadata;
use flowg_ir::keys::Reader;
use tokenizers::pipeline::{Template, Token};

use super::pipeline::Pipeline;
use super::recipe::{Algorithm, Recipe};
use super::vocabulary::Vocabulary;
use super::{Result, Tokenizer, setting};

pub(super) struct Frame {
    pub leading: Vec<u32>,
    pub trailing: Vec<u32>,
    pub pair: Template,
}

/// The tokens that begin and end a text.
pub(super) fn first_and_last(
    reader: &Reader,
    recipe: &Recipe,
    vocabulary: &Vocabulary<'_>,
) -> Result<[Option<u32>; 2]> {
    let id = |key| vocabulary.declared(reader, key);
    let [usual_first, usual_last] = recipe.usual_ends.map_or([None; 2], |ends| ends.map(|text| vocabulary.find(text)));
    let (mut first, mut last) = (id("bos_token_id")?, id("eos_token_id")?);
    if matches!(recipe.algorithm, Algorithm::WordPiece { .. }) {
        (first, last) = (id("cls_token_id")?.or(first), id("seperator_token_id")?.or(last));
    }
    Ok([first.or(usual_first), last.or(usual_last)])
}

impl Frame {
    pub(super) fn read(
        reader: &Reader,
        recipe: &Recipe,
        pipeline: &Pipeline,
        vocabulary: &Vocabulary<'_>,
    ) -> Result<Self> {
        if setting(reader, "pipeline", Metadata::text)?.is_some() {
            let ids = |run: &[(Token, u8)]| run.iter().map(|(token, _)| token.id()).collect();
            let (single, pair) = (pipeline.post_processor().single(), pipeline.post_processor().pair().clone());
            return Ok(Self { leading: ids(&single.prefix), trailing: ids(&single.suffix), pair });
        }
        let [first, last] = first_and_last(reader, recipe, vocabulary)?;
        let is_bert = matches!(recipe.algorithm, Algorithm::WordPiece { .. });
        let around = |list, flag, usual, id: Option<u32>| {
            let is_added = setting(reader, flag, Metadata::bool)?.unwrap_or(usual) || is_bert;
            Ok(vocabulary.declared_list(reader, list)?.unwrap_or(Vec::from_iter(id.filter(|_| is_added))))
        };
        let leading: Vec<_> = around("leading_token_ids", "add_bos_token", recipe.adds_ends[0], first)?;
        let trailing: Vec<_> = around("trailing_token_ids", "add_eos_token", recipe.adds_ends[1], last)?;

        // GGUF has no template for a pair. RoBERTa's has its end twice between the texts, and BERT's a second type.
        let separators = if last.is_some_and(|id| vocabulary.text(id) == "</s>") { 2 } else { 1 };
        let typed = |ids: &[u32], kind: u8| ids.iter().map(|&id| (id.into(), kind)).collect();
        let second = u8::from(is_bert);
        let pair = Template {
            prefix: typed(&leading, 0),
            infix: typed(&trailing.repeat(separators), 0),
            suffix: typed(&trailing, second),
            a_type_id: 0,
            b_type_id: Some(second),
        };
        Ok(Self { leading, trailing, pair })
    }
}

impl Tokenizer {
    /// The ids of two texts as a model that compares them takes them, each with its token type.
    pub fn join_pair(&self, first: &[u32], second: &[u32]) -> Vec<(u32, u8)> {
        let Template { prefix, infix, suffix, a_type_id, b_type_id } = &self.pair;
        let own = |run: &[(Token, u8)]| Vec::from_iter(run.iter().map(|&(token, kind)| (token.id(), kind)));
        let typed = |ids: &[u32], kind: u8| Vec::from_iter(ids.iter().map(|&id| (id, kind)));
        [own(prefix), typed(first, *a_type_id), own(infix), typed(second, b_type_id.unwrap_or(0)), own(suffix)].concat()
    }
}
