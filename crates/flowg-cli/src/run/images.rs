//! `flowg run --image`: running the vision tower.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use flowg_llm::{Image, LanguageModel, Message, Prompt, Tokenizer, VisionTower};

use crate::job::Job;
use crate::terminal::note;

#[derive(clap::Args)]
pub(super) struct Images {
    /// Show the model this PNG, JPEG or GIF image, before the first message's text
    #[arg(long, value_name = "FILE", conflicts_with_all = ["input", "random_inputs", "output_dir", "batch"])]
    image: Vec<String>,
    /// The vision tower [default: a checkpoint's own, or the mmproj file beside a GGUF file]
    #[arg(long, value_name = "FILE", requires = "image")]
    mmproj: Option<PathBuf>,
    /// Resize each image for at most this many tokens [default: the model's own limit]
    #[arg(long, value_name = "N", requires = "image")]
    image_tokens: Option<NonZeroUsize>,
}

/// The images of a run, as a tower saw them.
pub(super) struct Seen {
    pub tower: VisionTower,
    pub images: Vec<Image>,
}

impl Images {
    pub(super) fn given(&self) -> bool {
        !self.image.is_empty()
    }

    fn tower(&self, job: &Job, model: &LanguageModel) -> Result<VisionTower> {
        let tower = crate::towers::find(&job.execution, self.mmproj.as_deref(), model)?;
        Ok(self.image_tokens.iter().try_fold(tower, |tower, most| tower.with_most_tokens(most.get()))?)
    }

    /// Runs the tower, whose memory is free again before the language model is loaded.
    pub(super) fn see(&self, job: &Job, model: &LanguageModel) -> Result<Option<Seen>> {
        if !self.given() {
            return Ok(None);
        }
        let tower = self.tower(job, model)?;
        let read = |name: &String| {
            let file = flowg_io::fetch(name)?;
            tower.pixels(&flowg_io::image::decode(&file)?).map_err(|cause| anyhow!("{}: {cause}", file.name()))
        };
        let pixels = self.image.iter().map(read).collect::<Result<Vec<_>>>()?;
        let tokens: usize = pixels.iter().map(|pixels| tower.tokens(pixels)).sum();
        let context = job.execution.ctx.map_or(model.contract().trained_context, NonZeroUsize::get);
        if tokens > context {
            bail!(
                "the images take {tokens} tokens, more than the context of {context}; lower --image-tokens, or raise --ctx"
            );
        }
        let (_, mut session) = job.execution.load(&tower.workload(&pixels), job.max_joules)?;
        let images = pixels.iter().map(|pixels| tower.embed(&mut *session, pixels)).collect::<Result<_, _>>()?;
        note(format!("the images became {tokens} tokens, which took {}", crate::energy::described(session.energy())));
        Ok(Some(Seen { tower, images }))
    }
}

/// The user's first message, which has the images.
pub(super) fn first_message(seen: Option<&Seen>, text: String) -> Message {
    Message::new("user", text).with_images(seen.map_or(0, |seen| seen.images.len()))
}

pub(super) fn conversation_prompt(
    seen: Option<&Seen>,
    model: &LanguageModel,
    tokenizer: &Tokenizer,
    messages: &[Message],
) -> Result<Prompt, flowg_llm::Error> {
    match seen {
        Some(Seen { tower, images }) => tower.conversation_prompt(model, tokenizer, messages, images),
        None => model.conversation_prompt(tokenizer, messages).map(Prompt::from),
    }
}
