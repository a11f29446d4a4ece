//! Prompts with images among their tokens.

use std::ops::Range;
use std::sync::Arc;

use flowg_frontends::contract::Contract;
use flowg_ir::Tensor;

use crate::model::{CHUNK, floats, ints};
use crate::{Error, LanguageModel, Result};

/// Stands among token ids for a row of the embeddings.
pub(crate) const EMBEDDED: i32 = -1;

/// What a vision tower has made of an image: a row of embeddings for each cell of a grid, row by row.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    rows: Arc<[f32]>,
    grid: [usize; 2],
    is_causal: bool,
}

impl Image {
    /// `grid` is its height and width in cells, each of which has [`Contract::embedding_width`] numbers.
    pub fn new(rows: impl Into<Arc<[f32]>>, grid: [usize; 2]) -> Self {
        Self { rows: rows.into(), grid, is_causal: true }
    }

    /// Lets its cells see each other in both directions, in the layers where the model allows that.
    #[must_use]
    pub fn bidirectional(self) -> Self {
        Self { is_causal: false, ..self }
    }

    /// How many positions it takes.
    pub fn tokens(&self) -> usize {
        self.grid[0].saturating_mul(self.grid[1])
    }
}

/// Token ids, some of which only hold the places of images. The model must have been loaded with
/// `LoadOptions::take_images` if there are any.
///
/// ```
/// use flowg_llm::{Image, Prompt};
///
/// let image = Image::new(vec![0.0; 6 * 32], [2, 3]);
/// let prompt = Prompt::from(vec![1, 7, 7, 7, 7, 7, 7, 2]).with_image(1, image);
/// assert_eq!(prompt.tokens().len(), 8);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    pub(crate) tokens: Vec<u32>,
    /// Each with its first position, in order.
    images: Vec<(usize, Image)>,
}

impl<T: Into<Vec<u32>>> From<T> for Prompt {
    fn from(tokens: T) -> Self {
        Self { tokens: tokens.into(), images: Vec::new() }
    }
}

/// A token as the model takes it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Token<'a> {
    pub(crate) id: i32,
    pub(crate) position: i32,
    pub(crate) coordinates: [i32; 3],
    pub(crate) horizon: i32,
    /// Empty for text.
    pub(crate) embedding: &'a [f32],
}

impl Prompt {
    /// Puts an image in place of the tokens from position `start` on.
    #[must_use]
    pub fn with_image(mut self, start: usize, image: Image) -> Self {
        self.images.insert(self.images.partition_point(|(other, _)| *other < start), (start, image));
        self
    }

    /// Its token ids.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(crate) fn has_images(&self) -> bool {
        !self.images.is_empty()
    }

    fn spans(&self) -> impl Iterator<Item = (Range<usize>, &Image)> {
        self.images.iter().map(|(start, image)| (*start..start.saturating_add(image.tokens()), image))
    }

    pub(crate) fn check(&self, model: &LanguageModel, context: usize) -> Result<()> {
        model.check(&self.tokens, context)?;
        let (contract, mut free) = (model.contract(), 0);
        for ((span, image), number) in self.spans().zip(1..) {
            let Some(width) = contract.embedding_width.filter(|_| contract.takes_images) else {
                return Err(model.refusal("it takes no images; load its source with LoadOptions::take_images"));
            };
            let (tokens, numbers) = (image.tokens(), image.rows.len());
            let fault = if tokens == 0 || tokens.checked_mul(width) != Some(numbers) {
                format!("has {numbers} numbers, which are not {tokens} embeddings of {width}")
            } else if span.start < std::mem::replace(&mut free, span.end) || span.end > self.tokens.len() {
                "overlaps another, or the end of the prompt".into()
            } else if !image.is_causal && tokens > Contract::LONGEST_IMAGE {
                format!("has {tokens} tokens that see each other, more than {}", Contract::LONGEST_IMAGE)
            } else if !image.rows.iter().all(|number| number.is_finite()) {
                "has an embedding that is not finite".into()
            } else {
                continue;
            };
            return Err(Error::Input(format!("image {number} {fault}")));
        }
        Ok(())
    }

    /// `position`, or the start of the image that it would cut.
    pub(crate) fn boundary(&self, position: usize) -> usize {
        self.spans().find(|(span, _)| span.contains(&position)).map_or(position, |(span, _)| span.start)
    }

    /// For how many positions it equals another, up to `most`.
    pub(crate) fn common(&self, other: &Self, most: usize) -> usize {
        let tokens = self.tokens.iter().zip(&other.tokens).take(most).take_while(|(a, b)| a == b).count();
        let same = self.images.iter().zip(&other.images).take_while(|(a, b)| a == b).count();
        let others = [self, other].into_iter().filter_map(|prompt| prompt.images.get(same));
        self.boundary(others.fold(tokens, |common, (start, _)| common.min(*start)))
    }

    /// Where a run from `start` on ends, if it should end by `end`. Tokens that see each other go in one run, which is
    /// longer than was asked for if they come first and `may_exceed`.
    pub(crate) fn end_of_run(&self, start: usize, end: usize, may_exceed: bool) -> usize {
        match self.spans().find(|(span, image)| span.start < end && end < span.end && !image.is_causal) {
            Some((span, _)) if span.start == start && may_exceed => span.end,
            Some((span, _)) => span.start,
            None => end,
        }
    }

    /// The token at a position. An image takes as much time as its longer side has cells.
    pub(crate) fn token(&self, position: usize) -> Token<'_> {
        let (id, own) = (self.tokens[position] as i32, position as i32);
        let mut token = Token { id, position: own, coordinates: [own; 3], horizon: own, embedding: &[] };
        for (span, image) in self.spans().take_while(|(span, _)| span.start <= position) {
            let ([height, width], cell) = (image.grid, position - span.start);
            if position >= span.end {
                token.coordinates = token.coordinates.map(|time| time - (span.len() - height.max(width)) as i32);
                continue;
            }
            let (time, numbers) = (token.coordinates[0] - cell as i32, image.rows.len() / span.len());
            token.coordinates = [0, cell / width, cell % width].map(|offset| time + offset as i32);
            token.horizon = if image.is_causal { own } else { span.end as i32 - 1 };
            (token.id, token.embedding) = (EMBEDDED, &image.rows[cell * numbers..][..numbers]);
        }
        token
    }
}

/// The most tokens of one sequence in a run.
pub(crate) fn longest_run(contract: Contract) -> usize {
    if contract.takes_images { CHUNK.max(Contract::LONGEST_IMAGE) } else { CHUNK }
}

impl Token<'_> {
    pub(crate) fn column(tokens: &[Self], field: impl Fn(&Self) -> i32) -> Result<Tensor> {
        ints(&[tokens.len()], &Vec::from_iter(tokens.iter().map(field)))
    }

    pub(crate) fn coordinates(tokens: &[Self]) -> Result<Tensor> {
        ints(&[tokens.len(), 3], &Vec::from_iter(tokens.iter().flat_map(|token| token.coordinates)))
    }

    /// The inputs that a contract has after the token ids: its embeddings, and for images their coordinates and horizons.
    pub(crate) fn further_inputs(tokens: &[Self], contract: Contract) -> Result<Vec<Tensor>> {
        let Some(width) = contract.embedding_width else { return Ok(Vec::new()) };
        let mut all = vec![0.0; tokens.len() * width];
        for (row, token) in all.chunks_mut(width).zip(tokens) {
            row[..token.embedding.len()].copy_from_slice(token.embedding);
        }
        let mut inputs = vec![floats(&[tokens.len(), width], &all)?];
        if contract.takes_images {
            inputs.extend([Self::coordinates(tokens)?, Self::column(tokens, |token| token.horizon)?]);
        }
        Ok(inputs)
    }
}
