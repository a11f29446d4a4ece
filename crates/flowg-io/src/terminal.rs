//! Images as text for a terminal.

use std::fmt::Write;

use base64::Engine;
use flowg_ir::Tensor;
use image::imageops::{FilterType, resize};
use image::{ImageFormat, RgbImage};

use crate::Error;
use crate::image::Pixels;

/// The width of a character that is assumed, in pixels.
const CELL_PIXELS: usize = 8;
/// The most base 64 digits in one of Kitty's commands.
const KITTY_CHUNK: usize = 4096;

/// How a terminal draws pictures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Graphics {
    /// Kitty's protocol.
    Kitty,
    /// DEC's sixels.
    Sixel,
    /// Two pixels in each character, which any terminal with colours can draw.
    Blocks,
}

impl Graphics {
    /// What `FLOWG_GRAPHICS` says (`kitty`, `sixel` or `blocks`), or else the best that the terminal is known to have.
    pub fn detect() -> Self {
        let variable = |name| std::env::var(name).unwrap_or_default().to_lowercase();
        let terminal = variable("TERM") + " " + &variable("TERM_PROGRAM");
        let is = |names: &[&str]| names.iter().any(|name| terminal.contains(name));
        match &*variable("FLOWG_GRAPHICS") {
            "kitty" => Self::Kitty,
            "sixel" => Self::Sixel,
            "" if is(&["tmux", "screen"]) => Self::Blocks,
            "" if is(&["kitty", "ghostty", "wezterm"]) => Self::Kitty,
            "" if is(&["sixel", "foot", "mlterm", "contour", "iterm", "mintty"]) => Self::Sixel,
            _ => Self::Blocks,
        }
    }
}

fn kitty(image: &RgbImage) -> image::ImageResult<String> {
    let mut png = std::io::Cursor::new(Vec::new());
    image.write_to(&mut png, ImageFormat::Png)?;
    let digits = base64::engine::general_purpose::STANDARD.encode(png.into_inner());
    let command = |start: usize| {
        let (first, end) = (if start == 0 { "a=T,f=100,q=2," } else { "" }, digits.len().min(start + KITTY_CHUNK));
        format!("\x1b_G{first}m={};{}\x1b\\", u8::from(end < digits.len()), &digits[start..end])
    };
    Ok((0..digits.len()).step_by(KITTY_CHUNK).map(command).collect::<String>() + "\n")
}

/// Six levels of each channel, with an ordered dither.
fn sixel(image: &RgbImage) -> String {
    const BAYER: [[u32; 4]; 4] = [[0, 8, 2, 10], [12, 4, 14, 6], [3, 11, 1, 9], [15, 7, 13, 5]];
    let (width, height) = image.dimensions();
    let mut text = format!("\x1bP0;1q\"1;1;{width};{height}");
    (0..216).for_each(|at| _ = write!(text, "#{at};2;{};{};{}", at / 36 * 20, at / 6 % 6 * 20, at % 6 * 20));
    for top in (0..height).step_by(6) {
        let mut layers = vec![Vec::new(); 216];
        for (y, x) in (top..height.min(top + 6)).flat_map(|y| (0..width).map(move |x| (y, x))) {
            let dither = BAYER[y as usize % 4][x as usize % 4] * 16 + 8;
            let colour = image[(x, y)].0.iter().fold(0, |at, &level| at * 6 + (u32::from(level) * 5 + dither) / 255);
            layers[colour as usize].resize(width as usize, 0u8);
            layers[colour as usize][x as usize] |= 1 << (y - top);
        }
        for (colour, layer) in layers.iter().enumerate().filter(|(_, layer)| !layer.is_empty()) {
            _ = write!(text, "#{colour}");
            for run in layer.chunk_by(u8::eq) {
                let letter = char::from(b'?' + run[0]);
                text += &if run.len() > 3 {
                    format!("!{}{letter}", run.len())
                } else {
                    letter.to_string().repeat(run.len())
                };
            }
            text.push('$');
        }
        text.push('-');
    }
    text + "\x1b\\\n"
}

fn blocks(image: &RgbImage) -> String {
    let mut text = String::new();
    for top in (0..image.height()).step_by(2) {
        for x in 0..image.width() {
            for (layer, pixel) in [(38, top), (48, top + 1)].map(|(layer, y)| (layer, image.get_pixel_checked(x, y))) {
                pixel.into_iter().for_each(|rgb| _ = write!(text, "\x1b[{layer};2;{};{};{}m", rgb[0], rgb[1], rgb[2]));
            }
            text.push('▀');
        }
        text += "\x1b[0m\n";
    }
    text
}

/// What to print so that a terminal draws an image, shrunk if need be to `columns` characters across and four times
/// that width down. It takes what [`image::write`](crate::image::write) does.
pub fn show(image: &Tensor, graphics: Graphics, columns: usize) -> Result<String, Error> {
    let fail = |cause: String| Error::at("show", cause);
    let pixels = Pixels::of(image).map_err(fail)?;
    let room = columns.clamp(1, 1024) * if graphics == Graphics::Blocks { 1 } else { CELL_PIXELS };
    let scale = (room as f64 / pixels.width.max(pixels.height / 4) as f64).min(1.0);
    let [width, height] = [pixels.width, pixels.height].map(|length| (length as f64 * scale).round().max(1.0) as u32);
    let image = resize(&pixels.rgb_image(), width, height, FilterType::Triangle);
    match graphics {
        Graphics::Kitty => kitty(&image).map_err(|cause| fail(cause.to_string())),
        Graphics::Sixel => Ok(sixel(&image)),
        Graphics::Blocks => Ok(blocks(&image)),
    }
}
