//! Animations in GIF files, as `u8[F, H, W, C]`.

use std::path::Path;

use flowg_ir::Tensor;

use crate::image::Pixels;
use crate::source::deliver;
use crate::{Error, Source};

#[cfg(feature = "media")]
fn decode(file: &[u8]) -> Result<(Tensor, f64), Box<dyn std::error::Error>> {
    use image::{AnimationDecoder, ImageDecoder};
    /// The most bytes that the frames may unpack to.
    const MAX_UNPACKED: usize = 1 << 31;

    let decoder = image::codecs::gif::GifDecoder::new(std::io::Cursor::new(file))?;
    let (width, height) = (decoder.dimensions().0 as usize, decoder.dimensions().1 as usize);
    crate::image::check_size(height, width)?;
    let (mut levels, mut frames, mut seconds) = (Vec::new(), 0, 0.0);
    for frame in decoder.into_frames() {
        let frame = frame?;
        if levels.len() + frame.buffer().len() > MAX_UNPACKED {
            return Err(format!("its frames unpack to more than {MAX_UNPACKED} bytes").into());
        }
        levels.extend_from_slice(frame.buffer());
        (frames, seconds) = (frames + 1, seconds + std::time::Duration::from(frame.delay()).as_secs_f64());
    }
    let opaque = levels.as_chunks().0.iter().all(|&[_, _, _, opacity]| opacity == 255);
    if opaque {
        levels = levels.as_chunks().0.iter().flat_map(|&[red, green, blue, _]| [red, green, blue]).collect();
    }
    let tensor = Tensor::from_bytes(flowg_ir::DType::U8, [frames, height, width, if opaque { 3 } else { 4 }], levels)?;
    // Browsers show frames that state no time for a tenth of a second.
    Ok((tensor, if seconds > 0.0 { frames as f64 / seconds } else { 10.0 }))
}

#[cfg(feature = "media")]
fn encode(
    frames: impl Iterator<Item = Result<Pixels, String>>,
    rate: f64,
) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    use image::codecs::gif::{GifEncoder, Repeat};
    /// One pixel in so many helps to choose a frame's palette.
    const SAMPLING: i32 = 10;

    let mut file = Vec::new();
    let mut encoder = GifEncoder::new_with_speed(&mut file, SAMPLING);
    encoder.set_repeat(Repeat::Infinite)?;
    let delay = image::Delay::from_numer_denom_ms((100.0 / rate).round() as u32 * 10, 1);
    for frame in frames {
        let frame = frame?;
        let buffer =
            image::RgbaImage::from_raw(frame.width as u32, frame.height as u32, frame.rgba().flatten().collect());
        encoder.encode_frame(image::Frame::from_parts(buffer.expect("the sizes match"), 0, 0, delay))?;
    }
    drop(encoder);
    Ok(file)
}

#[cfg(not(feature = "media"))]
fn decode(_: &[u8]) -> Result<(Tensor, f64), String> {
    Err(crate::needs_media("GIF"))
}

#[cfg(not(feature = "media"))]
fn encode(_: impl Iterator<Item = Result<Pixels, String>>, _: f64) -> Result<Vec<u8>, String> {
    Err(crate::needs_media("GIF"))
}

/// The frames, with a fourth channel if any pixel is transparent, and how many make a second on average.
pub fn read(source: &Source) -> Result<(Tensor, f64), Error> {
    decode(source.bytes()).map_err(|cause| source.error(cause))
}

/// Writes `[F, H, W, C]`, or one image, with levels as [`image::write`](crate::image::write) takes them.
/// The format counts time in hundredths of a second, to which `1 / rate` is rounded.
pub fn write(path: &Path, frames: &Tensor, rate: f64) -> Result<(), Error> {
    let (count, shape) = match frames.shape() {
        [count, shape @ ..] if shape.len() == 3 => (*count, shape),
        shape => (1, shape),
    };
    if count == 0 || !(0.01..=100.0).contains(&rate) {
        return Err(Error::new(path, "a GIF needs a frame, and 0.01 to 100 of them a second"));
    }
    let frame = |index: usize| {
        let length = frames.bytes().len() / count;
        let frame =
            Tensor::from_bytes(frames.dtype(), shape, frames.bytes().slice(index * length..(index + 1) * length));
        Pixels::of(&frame.map_err(|cause| cause.to_string())?)
    };
    let file = encode((0..count).map(frame), rate).map_err(|cause| Error::new(path, cause))?;
    deliver(path, |out| out.write_all(&file))
}
