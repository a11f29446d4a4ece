//! PNG and JPEG images as tensors.

use std::io::Cursor;
use std::path::Path;

use flowg_ir::{Bytes, DType, Dim, Tensor, Type};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader};

use crate::Error;

/// The most pixels in an image, before and after it is resized.
const MAX_PIXELS: u64 = 1 << 26;

pub(crate) fn is_image(file: &[u8]) -> bool {
    file.starts_with(b"\x89PNG") || file.starts_with(b"\xff\xd8\xff")
}

fn decode(file: &[u8]) -> image::ImageResult<DynamicImage> {
    let mut decoder = ImageReader::new(Cursor::new(file)).with_guessed_format()?.into_decoder()?;
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(MAX_PIXELS * 4);
    limits.reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// The lengths of the channels, the rows and the columns, and whether the channels come first.
fn axes(ty: &Type) -> Result<([Option<i64>; 3], bool), String> {
    let lengths: Vec<_> = ty.shape().iter().map(Dim::as_const).collect();
    match lengths[..] {
        [height, width] => Ok(([Some(1), height, width], true)),
        [a, b, c] | [None | Some(1), a, b, c] => match (a, c) {
            (Some(1 | 3 | 4), _) => Ok(([a, b, c], true)),
            (_, Some(1 | 3 | 4)) => Ok(([c, a, b], false)),
            (None, _) => Ok(([a, b, c], true)),
            _ => Err(format!("{ty} has no axis of 1, 3 or 4 channels for an image")),
        },
        _ => Err(format!("one image cannot fill {ty}")),
    }
}

pub(crate) fn parse(file: &[u8], ty: Option<Type>, mean: &[f32], deviation: &[f32]) -> Result<Tensor, String> {
    let ty = ty.unwrap_or_else(|| Type::new(DType::F32, [1.into(), 3.into(), Dim::symbol("H"), Dim::symbol("W")]));
    let ([channels, height, width], planar) = axes(&ty)?;
    let mut image = decode(file).map_err(|cause| cause.to_string())?;
    let (height, width) = (height.unwrap_or(image.height().into()), width.unwrap_or(image.width().into()));
    if !(1..=MAX_PIXELS).contains(&(height as u64).saturating_mul(width as u64)) {
        return Err(format!("an image has 1 to {MAX_PIXELS} pixels, not {width} by {height}"));
    } else if (width, height) != (image.width().into(), image.height().into()) {
        image = image.resize_exact(width as u32, height as u32, FilterType::Triangle);
    }
    let (channels, levels) = match channels {
        Some(1) => (1, image.to_luma32f().into_raw()),
        Some(4) => (4, image.into_rgba32f().into_raw()),
        _ => (3, image.into_rgb32f().into_raw()),
    };
    if let Some(list) = [mean, deviation].into_iter().find(|list| ![1, channels].contains(&list.len())) {
        return Err(format!("{list:?} does not give one number, or one for each of {channels} channels"));
    } else if mean.iter().chain(deviation).any(|x| !x.is_finite()) || deviation.iter().any(|&x| x <= 0.0) {
        return Err("means must be finite, and deviations positive".into());
    } else if !ty.dtype().is_float() && (mean, deviation) != (&[0.0][..], &[1.0][..]) {
        return Err(format!("only floats can be normalized, not {ty}"));
    }

    let (pixels, mut bytes) = (levels.len() / channels, Vec::with_capacity(levels.len() * ty.dtype().bytes()));
    for index in 0..levels.len() {
        let (pixel, channel) =
            if planar { (index % pixels, index / pixels) } else { (index / channels, index % channels) };
        let level = levels[pixel * channels + channel];
        let value = (level - mean[channel % mean.len()]) / deviation[channel % deviation.len()];
        let bits = match ty.dtype() {
            DType::F64 => f64::from(value).to_bits(),
            DType::F32 => value.to_bits().into(),
            DType::F16 => half::f16::from_f32(value).to_bits().into(),
            DType::BF16 => half::bf16::from_f32(value).to_bits().into(),
            DType::Bool | DType::I8 => return Err(format!("{} cannot hold levels from 0 to 255", ty.dtype())),
            _ => (level * 255.0).round() as u64,
        };
        bytes.extend_from_slice(&bits.to_le_bytes()[..ty.dtype().bytes()]);
    }
    let (height, width) = (height as usize, width as usize);
    let shape = if planar { [1, channels, height, width] } else { [1, height, width, channels] };
    Tensor::from_bytes(ty.dtype(), &shape[4 - ty.rank()..], bytes).map_err(|error| error.to_string())
}

/// Reads an image as a tensor of type `ty`, stretched to the lengths that it fixes. Any other file gives `None`.
///
/// Integers run from 0 to 255. Floats run from 0 to 1 before each channel's `mean` is taken off and the rest divided by
/// its `deviation`; one number stands for all channels.
pub fn read(path: &Path, ty: Option<Type>, mean: &[f32], deviation: &[f32]) -> Result<Option<Tensor>, Error> {
    let file = Bytes::map(path).map_err(|error| Error::new(path, error.cause()))?;
    is_image(&file).then(|| parse(&file, ty, mean, deviation)).transpose().map_err(|cause| Error::new(path, cause))
}
