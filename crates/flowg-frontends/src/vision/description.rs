//! What makes a module a vision tower. The names here are stored in `.fg` files, so none of them may change.

use flowg_ir::Metadata;

const FAMILY: &str = "vision.family";
const SIZING: &str = "vision.sizing";
const CUBIC: &str = "vision.cubic";
const BIDIRECTIONAL: &str = "vision.bidirectional";
/// The keys of the cell, the width, and the fewest and the most pixels.
const SIZES: [&str; 4] = ["vision.cell", "vision.width", "vision.fewest_pixels", "vision.most_pixels"];

/// The language models that a tower is made for, and how their prompts hold an image.
#[derive(Debug, PartialEq, Eq)]
pub struct Family {
    /// Their `general.architecture`s. The first names the family.
    pub architectures: &'static [&'static str],
    /// What a chat template writes for an image.
    pub placeholder: &'static str,
    /// The text that takes its place.
    pub frame: &'static str,
    /// The token that the image's rows follow.
    pub opener: &'static str,
}

pub(super) const GEMMA3: Family = Family {
    architectures: &["gemma3"],
    placeholder: "<start_of_image>",
    frame: "\n\n<start_of_image><end_of_image>\n\n",
    opener: "<start_of_image>",
};
pub(super) const GEMMA4: Family =
    Family { architectures: &["gemma4"], placeholder: "<|image|>", frame: "<|image><image|>", opener: "<|image>" };
pub(super) const QWEN2: Family =
    Family { architectures: &["qwen2vl"], placeholder: "<|image_pad|>", frame: "", opener: "<|vision_start|>" };
pub(super) const QWEN3: Family = Family { architectures: &["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"], ..QWEN2 };

/// How an image's size becomes a grid of cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sizing {
    /// It is stretched to a square of the most pixels.
    Square,
    /// It is scaled to as many pixels as it may have.
    Largest,
    /// It is rounded to whole cells, and scaled only if it then has too few or too many pixels.
    Nearest,
}

const SIZINGS: [(&str, Sizing); 3] =
    [("square", Sizing::Square), ("largest", Sizing::Largest), ("nearest", Sizing::Nearest)];

/// The description of a vision tower. Its function `main` takes `pixels: u8[R, cell, C, cell, 3]`, which is an RGB image
/// of `R` by `C` cells as it lies in memory, and gives `embeddings: f32[R * C, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vision {
    /// Whom it is for.
    pub family: &'static Family,
    /// The side of the square of pixels that becomes one token.
    pub cell: usize,
    /// The numbers for each token.
    pub width: usize,
    /// How an image is sized.
    pub sizing: Sizing,
    /// The fewest pixels of an image that has been sized.
    pub fewest_pixels: usize,
    /// The most.
    pub most_pixels: usize,
    /// Whether an image is resized with the cubic kernel, and not the linear one.
    pub is_cubic: bool,
    /// Whether the tokens of an image see each other in both directions.
    pub is_bidirectional: bool,
}

impl Vision {
    /// The name of the symbol for the rows of cells.
    pub const ROWS: &str = "R";
    /// The same for the columns.
    pub const COLUMNS: &str = "C";

    /// Whether the module that has this metadata says that it is a vision tower.
    pub fn is_claimed(metadata: &Metadata) -> bool {
        metadata.get(FAMILY).is_some()
    }

    pub(super) fn write(&self, metadata: &mut Metadata) {
        metadata.set(FAMILY, self.family.architectures[0]);
        for (name, _) in SIZINGS.into_iter().filter(|&(_, sizing)| sizing == self.sizing) {
            metadata.set(SIZING, name);
        }
        for (key, size) in SIZES.into_iter().zip([self.cell, self.width, self.fewest_pixels, self.most_pixels]) {
            metadata.set(key, size as i64);
        }
        metadata.set(CUBIC, self.is_cubic);
        metadata.set(BIDIRECTIONAL, self.is_bidirectional);
    }

    /// The description that a module's metadata states, or the key that is wrong.
    pub fn read(metadata: &Metadata) -> Result<Self, &'static str> {
        let mut families = [&GEMMA3, &GEMMA4, &QWEN2, &QWEN3].into_iter();
        let sizing = SIZINGS.into_iter().find(|(name, _)| metadata.text(SIZING) == Some(name));
        let [cell, width, fewest_pixels, most_pixels] =
            SIZES.map(|key| metadata.int(key).filter(|size| (1..1 << 31).contains(size)).ok_or(key));
        Ok(Self {
            family: families.find(|family| metadata.text(FAMILY) == Some(family.architectures[0])).ok_or(FAMILY)?,
            cell: cell? as usize,
            width: width? as usize,
            sizing: sizing.ok_or(SIZING)?.1,
            fewest_pixels: fewest_pixels? as usize,
            most_pixels: most_pixels? as usize,
            is_cubic: metadata.bool(CUBIC) == Some(true),
            is_bidirectional: metadata.bool(BIDIRECTIONAL) == Some(true),
        })
    }

    /// The rows and the columns of cells for an image of this size, as the image processors of `transformers` have them.
    pub fn grid(&self, size: [usize; 2]) -> [usize; 2] {
        let (size, cell) = (size.map(|side| side as f64), self.cell as f64);
        let (pixels, fewest, most) = (size[0] * size[1], self.fewest_pixels as f64, self.most_pixels as f64);
        let grid = match self.sizing {
            Sizing::Square => [(most.sqrt() / cell).floor(); 2],
            Sizing::Largest => {
                let line = |long: f64, short: f64| (long / short).floor().min((most / (cell * cell)).floor());
                match size.map(|side| ((most / pixels).sqrt() * side / cell).floor()) {
                    [0.0, _] => [1.0, line(size[1], size[0])],
                    [_, 0.0] => [line(size[0], size[1]), 1.0],
                    grid => grid,
                }
            }
            Sizing::Nearest => match size.map(|side| (side / cell).round_ties_even()) {
                [rows, columns] if rows * columns * cell * cell > most => {
                    size.map(|side| (side / (pixels / most).sqrt() / cell).floor())
                }
                [rows, columns] if rows * columns * cell * cell < fewest => {
                    size.map(|side| (side * (fewest / pixels).sqrt() / cell).ceil())
                }
                grid => grid,
            },
        };
        grid.map(|cells| (cells as usize).max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each size has the grids of `smart_resize` and of `get_aspect_ratio_preserving_size` in `transformers`.
    #[test]
    fn images_get_the_grids_of_their_processors() {
        let tower = |sizing, tokens: usize| Vision {
            family: &QWEN2,
            cell: 28,
            width: 1,
            sizing,
            fewest_pixels: 56 * 56,
            most_pixels: tokens * 28 * 28,
            is_cubic: true,
            is_bidirectional: false,
        };
        for (size, nearest, largest) in [
            ([480, 640], [17, 23], [7, 9]),
            ([70, 98], [2, 4], [7, 9]),
            ([10, 30], [2, 4], [4, 14]),
            ([3000, 4000], [30, 41], [7, 9]),
            ([30, 5000], [1, 179], [1, 70]),
            ([5000, 26], [179, 1], [70, 1]),
            ([1080, 1920], [26, 47], [6, 11]),
            ([500, 500], [18, 18], [8, 8]),
        ] {
            assert_eq!(tower(Sizing::Nearest, 1280).grid(size), nearest, "{size:?}");
            assert_eq!(tower(Sizing::Largest, 70).grid(size), largest, "{size:?}");
        }
    }
}
