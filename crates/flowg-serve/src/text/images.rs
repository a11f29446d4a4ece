//! The images of a chat: from a URL in a request to their embeddings.

use std::sync::{Mutex, PoisonError};

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use flowg_io::Source;
use flowg_ir::Tensor;
use flowg_llm::{Image, VisionTower};
use flowg_runtime::Session;

use super::{Asked, fetch};
use crate::refusal::{Checked, Refusal};

pub(super) const MAX_IMAGES: usize = 64;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// A vision tower with its session, which the threads that read requests take in turn.
pub(super) struct Vision {
    pub(super) tower: VisionTower,
    pub(super) session: Mutex<Box<dyn Session>>,
}

/// An image as a request gives it, and the field that has it.
pub(super) struct Picture {
    pub(super) field: String,
    pub(super) url: String,
}

impl Picture {
    fn bytes(&self, asked: &Asked<'_>) -> Result<Vec<u8>, String> {
        let Some(inline) = self.url.strip_prefix("data:") else { return fetch::get(&self.url, asked.settings) };
        let (_, data) = inline.split_once(";base64,").ok_or("a data URL must have the form data:TYPE;base64,DATA")?;
        let digits = Vec::from_iter(data.bytes().filter(|byte| !byte.is_ascii_whitespace()));
        BASE64.decode(digits).map_err(|cause| format!("its Base64 is damaged: {cause}"))
    }

    fn pixels(&self, asked: &Asked<'_>, tower: &VisionTower) -> Result<Tensor, String> {
        let image = flowg_io::image::decode(&Source::new("the image", self.bytes(asked)?));
        tower.pixels(&image.map_err(|cause| cause.to_string())?).map_err(|cause| cause.to_string())
    }
}

impl Vision {
    /// Decodes the pictures, until they have more tokens than the context.
    pub(super) fn pixels(&self, asked: &Asked<'_>, pictures: &[Picture]) -> Checked<Vec<Tensor>> {
        let (mut all, mut tokens, context) = (Vec::new(), 0, asked.served.engine.context());
        for picture in pictures {
            let refuse = |cause| Refusal::of_field(&picture.field, format!("cannot be used: {cause}"));
            let pixels = picture.pixels(asked, &self.tower).map_err(refuse)?;
            tokens += self.tower.tokens(&pixels);
            if tokens > context {
                let cause = format!("the images so far have {tokens} tokens, more than the context of {context}");
                return Err(refuse(cause + "; lower --image-tokens, or raise --ctx"));
            }
            all.push(pixels);
        }
        Ok(all)
    }

    /// What takes as many tokens as the image would, and has no embeddings.
    pub(super) fn blank(&self, pixels: &Tensor) -> Image {
        Image::new([], [1, self.tower.tokens(pixels)])
    }

    pub(super) fn embed(&self, pixels: &Tensor) -> Checked<Image> {
        let mut session = self.session.lock().unwrap_or_else(PoisonError::into_inner);
        self.tower.embed(&mut **session, pixels).map_err(Refusal::failed)
    }
}
