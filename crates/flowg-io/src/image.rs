//! PNG, JPEG and GIF images as tensors.

use std::io::{self, Cursor};
use std::path::Path;

use flowg_ir::{Bytes, DType, Dim, Tensor, Type};
use image::imageops::FilterType;
use image::{DynamicImage, ExtendedColorType, ImageDecoder, ImageEncoder, ImageReader, RgbImage};

use crate::source::{deliver, extension};
use crate::{Error, Source};

/// The most pixels in an image, before and after it is resized.
const MAX_PIXELS: u64 = 1 << 26;
/// What takes the greatest level of 8 bits to that of 16.
const WIDENING: u16 = 257;
const JPEG_QUALITY: u8 = 90;
/// The frames in a second of a GIF that is given no rate.
const GIF_RATE: f64 = 25.0;

pub(crate) fn is_image(file: &[u8]) -> bool {
    [&b"\x89PNG"[..], b"\xff\xd8\xff", b"GIF87a", b"GIF89a"].iter().any(|magic| file.starts_with(magic))
}

pub(crate) fn check_size(height: usize, width: usize) -> Result<(), String> {
    let fits = (1..=MAX_PIXELS).contains(&(height as u64).saturating_mul(width as u64));
    if fits { Ok(()) } else { Err(format!("an image has 1 to {MAX_PIXELS} pixels, not {width} by {height}")) }
}

/// An image on its way out: a byte for each of grey, grey and opacity, RGB, or RGB and opacity.
pub(crate) struct Pixels {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    pub levels: Bytes,
}

impl Pixels {
    pub(crate) fn of(tensor: &Tensor) -> Result<Self, String> {
        let (height, width, channels) = match *tensor.shape() {
            [height, width] => (height, width, 1),
            [height, width, channels @ 1..=4] => (height, width, channels),
            _ => return Err(format!("an image is [H, W], or [H, W, C] with 1 to 4 channels, not {}", tensor.ty())),
        };
        check_size(height, width)?;
        let scale = match tensor.dtype() {
            DType::U16 => 1.0 / WIDENING as f32,
            dtype if dtype.is_integer() => 1.0,
            _ => 255.0,
        };
        let levels = match tensor.dtype() {
            DType::U8 => tensor.bytes().clone(),
            _ => tensor.to_f32().into_iter().map(|level| (level * scale + 0.5) as u8).collect::<Vec<_>>().into(),
        };
        Ok(Self { height, width, channels, levels })
    }

    pub(crate) fn rgba(&self) -> impl Iterator<Item = [u8; 4]> {
        self.levels.chunks_exact(self.channels).map(|pixel| match *pixel {
            [red, green, blue, ref rest @ ..] => [red, green, blue, rest.first().copied().unwrap_or(255)],
            _ => [pixel[0], pixel[0], pixel[0], pixel.get(1).copied().unwrap_or(255)],
        })
    }

    /// The image in front of white.
    pub(crate) fn rgb(&self) -> Vec<[u8; 3]> {
        let blend = |level: u8, opacity: u8| 255 - ((u32::from(255 - level) * u32::from(opacity) + 127) / 255) as u8;
        match self.channels {
            3 => self.levels.as_chunks().0.to_vec(),
            _ => self.rgba().map(|[rgb @ .., opacity]| rgb.map(|level| blend(level, opacity))).collect(),
        }
    }

    pub(crate) fn rgb_image(&self) -> RgbImage {
        RgbImage::from_raw(self.width as u32, self.height as u32, self.rgb().into_flattened()).expect("the sizes match")
    }
}

fn is_deep(colour: image::ColorType) -> bool {
    colour.bytes_per_pixel() > colour.channel_count()
}

fn load(file: &[u8]) -> image::ImageResult<DynamicImage> {
    if cfg!(not(feature = "media")) {
        return Err(std::io::Error::other(crate::needs_media("images")).into());
    }
    let mut decoder = ImageReader::new(Cursor::new(file)).with_guessed_format()?.into_decoder()?;
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(MAX_PIXELS * if is_deep(decoder.color_type()) { 8 } else { 4 });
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
    let mut image = load(file).map_err(|cause| cause.to_string())?;
    let (height, width) = (height.unwrap_or(image.height().into()), width.unwrap_or(image.width().into()));
    check_size(height as usize, width as usize)?;
    if (width, height) != (image.width().into(), image.height().into()) {
        image = image.resize_exact(width as u32, height as u32, FilterType::Triangle);
    }
    let most = if is_deep(image.color()) { u16::MAX } else { u8::MAX.into() };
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
        let (mean, deviation) = (mean[channel % mean.len()], deviation[channel % deviation.len()]);
        let whole = (level * f32::from(most)).round();
        let bits = match ty.dtype() {
            DType::F64 => ((f64::from(whole) / f64::from(most) - f64::from(mean)) / f64::from(deviation)).to_bits(),
            dtype if let Some(bits) = crate::float_bits(dtype, ((level - mean) / deviation).into()) => bits,
            dtype @ (DType::U8 | DType::I16) if most > 255 => {
                return Err(format!("{dtype} cannot hold the levels of this 16-bit image"));
            }
            DType::Bool | DType::I8 => return Err(format!("{} cannot hold levels from 0 to 255", ty.dtype())),
            _ => whole as u64,
        };
        bytes.extend_from_slice(&bits.to_le_bytes()[..ty.dtype().bytes()]);
    }
    let (height, width) = (height as usize, width as usize);
    let shape = if planar { [1, channels, height, width] } else { [1, height, width, channels] };
    Tensor::from_bytes(ty.dtype(), &shape[4 - ty.rank()..], bytes).map_err(|error| error.to_string())
}

/// Reads an image as a tensor of type `ty`, stretched to the lengths that it fixes. Any other file gives `None`.
///
/// Integers run from 0 to 255, or to 65,535 in an image of 16 bits. Floats run from 0 to 1 before each channel's `mean` is taken off and the rest divided by
/// its `deviation`; one number stands for all channels.
pub fn read(path: &Path, ty: Option<Type>, mean: &[f32], deviation: &[f32]) -> Result<Option<Tensor>, Error> {
    let source = Source::map(path)?;
    is_image(source.bytes())
        .then(|| parse(source.bytes(), ty, mean, deviation))
        .transpose()
        .map_err(|c| source.error(c))
}

/// An image as it is stored, as `u8[H, W, C]` or `u16[H, W, C]`: grey has one channel, colour three, and either with opacity four.
/// A GIF gives its first frame.
pub fn decode(source: &Source) -> Result<Tensor, Error> {
    if !is_image(source.bytes()) {
        return Err(source.error("it is no PNG, JPEG or GIF image"));
    }
    let image = load(source.bytes()).map_err(|cause| source.error(cause))?;
    let (height, width) = (image.height() as usize, image.width() as usize);
    let dtype = if is_deep(image.color()) { DType::U16 } else { DType::U8 };
    let bytes = |levels: Vec<u16>| levels.into_iter().flat_map(u16::to_le_bytes).collect();
    let (channels, levels) = match (image.color().channel_count(), dtype) {
        (1, DType::U8) => (1, image.into_luma8().into_raw()),
        (3, DType::U8) => (3, image.into_rgb8().into_raw()),
        (_, DType::U8) => (4, image.into_rgba8().into_raw()),
        (1, _) => (1, bytes(image.into_luma16().into_raw())),
        (3, _) => (3, bytes(image.into_rgb16().into_raw())),
        _ => (4, bytes(image.into_rgba16().into_raw())),
    };
    Tensor::from_bytes(dtype, [height, width, channels], levels).map_err(|cause| source.error(cause))
}

/// Writes `[H, W]` or `[H, W, C]` as `.png`, `.jpg` or `.gif`, or `[F, H, W, C]` as a GIF of 25 frames a second; `-` is
/// PNG on the standard output. `u16` runs from 0 to 65,535 and gives a PNG of 16 bits, other integers run to 255, and
/// floats and booleans to 1. Levels outside that are clamped.
pub fn write(path: &Path, image: &Tensor) -> Result<(), Error> {
    if cfg!(not(feature = "media")) {
        return Err(Error::new(path, crate::needs_media("images")));
    } else if extension(path) == "gif" {
        return crate::gif::write(path, image, GIF_RATE);
    }
    let pixels = Pixels::of(image).map_err(|cause| Error::new(path, cause))?;
    let (width, height) = (pixels.width as u32, pixels.height as u32);
    let colour = [ExtendedColorType::L8, ExtendedColorType::La8, ExtendedColorType::Rgb8, ExtendedColorType::Rgba8];
    deliver(path, |out| {
        let jpeg = |out| image::codecs::jpeg::JpegEncoder::new_with_quality(out, JPEG_QUALITY);
        let colour = colour[pixels.channels - 1];
        match &*extension(path) {
            "png" | "" if image.dtype() == DType::U16 => {
                use ExtendedColorType::{L16, La16, Rgb16, Rgba16};
                let native = |level: &[u8; 2]| u16::from_le_bytes(*level).to_ne_bytes();
                let levels: Vec<_> = image.bytes().as_chunks().0.iter().flat_map(native).collect();
                let colour = [L16, La16, Rgb16, Rgba16][pixels.channels - 1];
                image::codecs::png::PngEncoder::new(out).write_image(&levels, width, height, colour)
            }
            "png" | "" => image::codecs::png::PngEncoder::new(out).write_image(&pixels.levels, width, height, colour),
            "jpg" | "jpeg" if pixels.channels == 1 => jpeg(out).write_image(&pixels.levels, width, height, colour),
            "jpg" | "jpeg" => jpeg(out).encode_image(&pixels.rgb_image()),
            _ => return Err(io::Error::other("an image's name must end in .png, .jpg or .gif")),
        }
        .map_err(io::Error::other)
    })
}
