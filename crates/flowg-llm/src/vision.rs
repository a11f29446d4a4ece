//! Images in a chat: from pixels to embeddings, and from there into a prompt.

use flowg_frontends::vision::{Sizing, Vision};
use flowg_ir::{Bindings, DType, Tensor};
use flowg_runtime::{Model, Session, Workload};

use crate::model::only;
use crate::{Ending, Error, Image, LanguageModel, Message, Prompt, Result, Segment, Tokenizer};

const MAIN: &str = "main";
/// How many times one side of an image may be as long as the other.
const MOST_SLENDER: usize = 200;

/// The part of a model that sees: an `mmproj` file, or what `LoadOptions::vision_tower` reads of a checkpoint.
///
/// ```no_run
/// use flowg_llm::{Generation, LanguageModel, Message, Sampling, VisionTower};
/// use flowg_runtime::{LoadOptions, Model};
///
/// let model = LanguageModel::new(Model::load_with("model.gguf", &LoadOptions::new().take_images())?)?;
/// let (tower, tokenizer) = (VisionTower::new(Model::load("mmproj.gguf")?, &model)?, model.tokenizer()?);
/// let pixels = [tower.pixels(&flowg_io::image::decode(&flowg_io::Source::map("cat.png".as_ref())?)?)?];
/// let mut session = flowg_runtime::select("auto")?.load(&tower.workload(&pixels), &mut |_, _| ())?;
/// let images = [tower.embed(&mut *session, &pixels[0])?];
///
/// let messages = [Message::new("user", "What is this?").with_images(1)];
/// let prompt = tower.conversation_prompt(&model, &tokenizer, &messages, &images)?;
/// let job = Generation::from_prompt(&model, prompt, 64, Sampling::default())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct VisionTower {
    model: Model,
    vision: Vision,
}

impl VisionTower {
    /// Whether `model` says that it is one.
    pub fn recognizes(model: &Model) -> bool {
        Vision::is_claimed(model.metadata())
    }

    /// Checks that `tower` is one, and that it suits `model`.
    pub fn new(tower: Model, model: &LanguageModel) -> Result<Self> {
        let refuse = |cause: String| Error::Model(format!("{}: {cause}", tower.name()));
        if !Self::recognizes(&tower) {
            return Err(refuse("it is no vision tower, such as an mmproj file".into()));
        }
        let vision = Vision::read(tower.metadata()).map_err(|key| refuse(format!("its {key} is missing or wrong")))?;
        let (name, contract, known) = (model.model().name(), model.contract(), vision.family.architectures);
        let architecture = model.model().metadata().text("general.architecture").unwrap_or("unknown");
        let cause = match contract.embedding_width.filter(|_| contract.takes_images) {
            _ if !known.contains(&architecture) => {
                format!("it suits {}, and {name} is {architecture}", known.join(", "))
            }
            None => return Err(model.refusal("it takes no images; load its GGUF file or checkpoint with them")),
            Some(width) if width != vision.width => {
                format!("it gives {} numbers for a token, and {name} takes {width}", vision.width)
            }
            Some(_) => return Ok(Self { model: tower, vision }),
        };
        Err(refuse(format!("it is the vision tower of another model: {cause}")))
    }

    /// Sizes images for at most about so many tokens, in place of the model's own limit.
    pub fn with_most_tokens(mut self, tokens: usize) -> Result<Self> {
        let (area, vision) = (self.vision.cell.pow(2), &mut self.vision);
        let pixels = tokens.max(1).saturating_mul(area);
        if vision.sizing != Sizing::Square {
            (vision.fewest_pixels, vision.most_pixels) = (vision.fewest_pixels.min(pixels), pixels);
        } else if pixels < vision.most_pixels {
            let always = vision.most_pixels / area;
            return Err(Error::Input(format!("{}: each of its images takes {always} tokens", self.model.name())));
        }
        Ok(self)
    }

    /// What the tower takes for an image `[H, W, C]` of 1 to 4 channels. It is put in front of white, and resized.
    pub fn pixels(&self, image: &Tensor) -> Result<Tensor> {
        let &[height @ (1..), width @ (1..), _] = image.shape() else {
            return Err(Error::Input(format!("an image is [H, W, C], not {}", image.ty())));
        };
        let ([rows, columns], cell) = (self.vision.grid([height, width]), self.vision.cell);
        let longest = self.model.symbols().iter().filter_map(|symbol| symbol.max()).min().unwrap_or(i64::MAX);
        if height.max(width) > MOST_SLENDER * height.min(width) {
            let cause = format!("one side may be at most {MOST_SLENDER} times as long as the other");
            return Err(Error::Input(format!("the image has {width} by {height} pixels, but {cause}")));
        } else if rows.max(columns) as i64 > longest {
            let cause = format!("the model has positions for {longest} along a side");
            return Err(Error::Input(format!("the image would have {columns} by {rows} tokens, but {cause}")));
        }
        let size = [rows, columns].map(|cells| cells.saturating_mul(cell));
        let resized = flowg_io::resized(image, size, self.vision.is_cubic).map_err(Error::Input)?;
        let pixels = Tensor::from_bytes(DType::U8, [rows, cell, columns, cell, 3], resized.bytes().clone());
        Ok(pixels.map_err(flowg_runtime::Error::from)?)
    }

    /// How many tokens such [pixels](Self::pixels) become.
    pub fn tokens(&self, pixels: &Tensor) -> usize {
        grid(pixels).iter().product()
    }

    /// What to load for images of these [pixels](Self::pixels).
    pub fn workload(&self, pixels: &[Tensor]) -> Workload {
        let most = |axis: usize| pixels.iter().map(|pixels| grid(pixels)[axis] as i64).max().unwrap_or(1);
        let sizes = [(Vision::ROWS, most(0)), (Vision::COLUMNS, most(1))];
        let sizes: Bindings = sizes.into_iter().filter(|_| self.vision.sizing != Sizing::Square).collect();
        Workload::new(self.model.clone()).expect(MAIN, sizes)
    }

    /// Runs the tower on a session of its workload.
    pub fn embed(&self, session: &mut dyn Session, pixels: &Tensor) -> Result<Image> {
        let rows = only(Some(session.run(MAIN, std::slice::from_ref(pixels))?))?.to_f32();
        if !rows.iter().all(|number| number.is_finite()) {
            let cause = "its embeddings are not finite: the weights are damaged, or they overflow 16-bit floats";
            return Err(Error::Model(format!("{}: {cause}", self.model.name())));
        }
        let image = Image::new(rows, grid(pixels));
        Ok(if self.vision.is_bidirectional { image.bidirectional() } else { image })
    }

    fn opener(&self, tokenizer: &Tokenizer) -> Result<u32> {
        let opener = self.vision.family.opener;
        let missing = || format!("{}: its images follow the token {opener}, which the model lacks", self.model.name());
        tokenizer.control_token(opener).ok_or_else(|| Error::Model(missing()))
    }

    /// `tokens`, with an image behind each token that opens one.
    pub fn segments<'a>(
        &self,
        tokenizer: &Tokenizer,
        tokens: &'a [u32],
        images: &'a [Image],
    ) -> Result<Vec<Segment<'a>>> {
        let opener = self.opener(tokenizer)?;
        let places = tokens.iter().filter(|&&token| token == opener).count();
        if places != images.len() {
            let (count, opener) = (images.len(), self.vision.family.opener);
            return Err(Error::Input(format!("there are {count} images, but the prompt opens {places} with {opener}")));
        }
        let mut images = images.iter().map(Segment::Image);
        let runs = tokens.split_inclusive(|&token| token == opener);
        Ok(runs.flat_map(|run| [Some(Segment::Tokens(run)), images.next()]).flatten().collect())
    }

    fn prompt(&self, tokenizer: &Tokenizer, tokens: &[u32], images: &[Image]) -> Result<Prompt> {
        let mut prompt = Prompt::default();
        for segment in self.segments(tokenizer, tokens, images)? {
            let start = prompt.tokens.len();
            if let Segment::Image(image) = segment {
                prompt.tokens.resize(start + image.tokens(), self.opener(tokenizer)?);
                prompt = prompt.with_image(start, image.clone());
            } else if let Segment::Tokens(run) = segment {
                prompt.tokens.extend(run);
            }
        }
        Ok(prompt)
    }

    /// [`LanguageModel::conversation_prompt`] for messages [with images](Message::with_images), which are given in order.
    pub fn conversation_prompt(
        &self,
        model: &LanguageModel,
        tokenizer: &Tokenizer,
        messages: &[Message],
        images: &[Image],
    ) -> Result<Prompt> {
        self.conversation_prompt_until(model, tokenizer, messages, images, Ending::NewAnswer)
    }

    /// The same with any ending.
    pub fn conversation_prompt_until(
        &self,
        model: &LanguageModel,
        tokenizer: &Tokenizer,
        messages: &[Message],
        images: &[Image],
        ending: Ending,
    ) -> Result<Prompt> {
        let tokens = model.framed_conversation(tokenizer, messages, ending, Some(self.vision.family))?;
        self.prompt(tokenizer, &tokens, images)
    }

    /// [`LanguageModel::raw_prompt`] for a text that spells, for each image, what a chat template would write for it.
    pub fn raw_prompt(
        &self,
        model: &LanguageModel,
        tokenizer: &Tokenizer,
        text: &str,
        images: &[Image],
    ) -> Result<Prompt> {
        let family = self.vision.family;
        self.prompt(tokenizer, &model.raw_prompt(tokenizer, &text.replace(family.placeholder, family.frame))?, images)
    }
}

fn grid(pixels: &Tensor) -> [usize; 2] {
    [0, 2].map(|axis| pixels.shape().get(axis).copied().unwrap_or(0))
}
