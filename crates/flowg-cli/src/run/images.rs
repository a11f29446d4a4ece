//! `flowg run --image`: finding the vision tower, and running it.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use flowg_llm::{Image, LanguageModel, Message, Prompt, Tokenizer, VisionTower};

use crate::job::Job;
use crate::terminal::note;

/// How the names of one tower's files end. Of several, the first is taken.
const ENCODINGS: [&str; 4] = ["bf16", "f16", "f32", "q8_0"];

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

/// The `mmproj` files in a folder, each with its name without the encoding, in the order in which they are preferred.
fn mmproj_files(folder: &Path) -> Vec<(String, PathBuf)> {
    let described = |path: PathBuf| {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let stem = name.strip_suffix(".gguf").filter(|stem| stem.contains("mmproj"))?;
        let rank = ENCODINGS.iter().position(|encoding| stem.ends_with(encoding));
        Some((stem[..stem.len() - rank.map_or(0, |rank| ENCODINGS[rank].len())].to_owned(), rank, path))
    };
    let mut files =
        Vec::from_iter(folder.read_dir().into_iter().flatten().filter_map(|entry| described(entry.ok()?.path())));
    files.sort();
    files.into_iter().map(|(name, _, path)| (name, path)).collect()
}

/// The one tower beside a GGUF file that suits it.
fn beside(model: &Path, open: impl Fn(&Path) -> Result<VisionTower>) -> Result<VisionTower> {
    let (mut found, mut refusals) = (Vec::<(String, PathBuf, VisionTower)>::new(), String::new());
    for (name, path) in mmproj_files(model.parent().filter(|folder| *folder != "").unwrap_or(".".as_ref())) {
        match open(&path) {
            Ok(_) if found.last().is_some_and(|(last, ..)| *last == name) => {}
            Ok(tower) => found.push((name, path, tower)),
            Err(cause) => refusals += &format!("\n{cause}"),
        }
    }
    let listed = Vec::from_iter(found.iter().map(|(_, path, _)| path.display().to_string())).join(", ");
    match found.pop() {
        None => bail!(
            "{}: no mmproj file beside it suits it; name its vision tower with --mmproj{refusals}",
            model.display()
        ),
        Some(_) if !found.is_empty() => {
            bail!("{}: several files could be its vision tower; name one with --mmproj: {listed}", model.display())
        }
        Some((.., tower)) => {
            note(format!("the vision tower is {listed}"));
            Ok(tower)
        }
    }
}

impl Images {
    pub(super) fn given(&self) -> bool {
        !self.image.is_empty()
    }

    fn tower(&self, job: &Job, model: &LanguageModel) -> Result<VisionTower> {
        let open = |path: &Path| Ok(VisionTower::new(job.execution.open_tower(path)?, model)?);
        let own = Path::new(model.model().name());
        let tower = match &self.mmproj {
            Some(path) => open(path),
            None if model.model().format() == "safetensors" => open(own),
            None if let Some(name) = job.execution.model.to_str().and_then(flowg_io::hub::projector_of) => {
                open(name.as_ref())
            }
            None => beside(own, open),
        }?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_that_differ_in_their_encoding_have_one_name() {
        let folder = tempfile::tempdir().unwrap();
        for name in
            ["mmproj-a-Q8_0.gguf", "a.gguf", "mmproj-a-F16.gguf", "b.mmproj.GGUF", "mmproj-a-BF16.gguf", "mmproj"]
        {
            std::fs::write(folder.path().join(name), "").unwrap();
        }
        let found = mmproj_files(folder.path())
            .into_iter()
            .map(|(name, path)| format!("{name} {}", path.file_name().unwrap().display()));
        let expected = [
            "b.mmproj b.mmproj.GGUF",
            "mmproj-a- mmproj-a-BF16.gguf",
            "mmproj-a- mmproj-a-F16.gguf",
            "mmproj-a- mmproj-a-Q8_0.gguf",
        ];
        assert_eq!(Vec::from_iter(found), expected);
    }
}
