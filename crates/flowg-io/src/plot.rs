//! Charts of lines or points, as images.

use flowg_ir::{DType, Tensor};
use font8x8::legacy::BASIC_LEGACY;

use crate::Error;

type Colour = [u8; 3];

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const SERIES: [Colour; 6] =
    [[0, 114, 178], [213, 94, 0], [0, 158, 115], [204, 121, 167], [230, 159, 0], [86, 180, 233]];
const INK: Colour = [40; 3];
const GRID: Colour = [228; 3];
const LETTER: i64 = 8;

/// A range of values, and the round ones in it.
struct Axis {
    low: f64,
    high: f64,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// Values beyond 10^300 are left out, so that no difference overflows.
    fn over(values: impl Iterator<Item = f64>, most_ticks: i64) -> Self {
        let range = values.filter(|&value| drawn(value)).fold(None, |range: Option<(f64, f64)>, value| {
            Some(range.map_or((value, value), |(low, high)| (low.min(value), high.max(value))))
        });
        let (low, high) = range.unwrap_or((0.0, 1.0));
        let size = low.abs().max(high.abs());
        let margin = if high - low > size * 1e-12 + 1e-290 { (high - low) * 0.04 } else { (size * 0.1).max(0.5) };
        let (low, high) = (low - margin, high + margin);
        let least = (high - low) / most_ticks.max(2) as f64;
        let decade = 10f64.powf(least.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|digit| digit * decade)
            .into_iter()
            .find(|&step| step >= least)
            .unwrap_or(10.0 * decade);
        let power = |value: f64| (value.log10() + 1e-9).floor() as i32;
        let label = |value: f64| match (power(step), power(low.abs().max(high.abs()))) {
            _ if value == 0.0 => "0".into(),
            (last, -4..7) => format!("{value:.0$}", (-last).max(0) as usize),
            (last, first) => format!("{value:.0$e}", (first - last).max(0) as usize),
        };
        let ticks = ((low / step).ceil() as i64..=(high / step).floor() as i64).map(|count| count as f64 * step);
        Self { low, high, ticks: ticks.map(|value| (value, label(value))).collect() }
    }

    fn pixel(&self, value: f64, from: i64, to: i64) -> i64 {
        from + ((value - self.low) / (self.high - self.low) * (to - from) as f64).round() as i64
    }

    fn widest(&self) -> i64 {
        self.ticks.iter().map(|(_, label)| label.len() as i64 * LETTER).max().unwrap_or(0)
    }
}

fn drawn(value: f64) -> bool {
    value.abs() < 1e300
}

struct Canvas {
    width: i64,
    pixels: Vec<Colour>,
}

impl Canvas {
    /// A line whose pen is a square of `pen` pixels.
    fn line(&mut self, (x, y): (i64, i64), (to_x, to_y): (i64, i64), pen: i64, colour: Colour) {
        let steps = (to_x - x).abs().max((to_y - y).abs());
        for step in 0..=steps {
            let along =
                |from: i64, to: i64| from + (2 * (to - from) * step + steps).div_euclid(2 * steps.max(1)) - pen / 2;
            let (left, top) = (along(x, to_x), along(y, to_y));
            for (x, y) in (top..top + pen).flat_map(|y| (left..left + pen).map(move |x| (x, y))) {
                if (0..self.width).contains(&x)
                    && let Some(pixel) = self.pixels.get_mut((y * self.width + x) as usize)
                {
                    *pixel = colour;
                }
            }
        }
    }

    fn text(&mut self, (left, top): (i64, i64), text: &str) {
        for (letter, left) in text.bytes().zip((left..).step_by(LETTER as usize)) {
            for (row, y) in BASIC_LEGACY[usize::from(letter & 127)].into_iter().zip(top..) {
                (0..LETTER).filter(|x| row >> x & 1 == 1).for_each(|x| self.line((left + x, y), (left + x, y), 1, INK));
            }
        }
    }
}

/// How a chart is drawn.
///
/// ```
/// let chart = flowg_io::Plot::new().draw(&[0.0, 1.0, 2.0], &[&[0.0, 1.0, 4.0]])?;
/// assert_eq!(chart.shape(), [400, 640, 3]);
/// # Ok::<(), flowg_io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Plot {
    width: usize,
    height: usize,
    points: bool,
}

impl Default for Plot {
    fn default() -> Self {
        Self { width: 640, height: 400, points: false }
    }
}

impl Plot {
    /// Lines, on 640 by 400 pixels.
    pub fn new() -> Self {
        Self::default()
    }

    /// The size in pixels, each from 64 to 8192.
    pub fn size(self, width: usize, height: usize) -> Self {
        Self { width, height, ..self }
    }

    /// Whether the points stand alone.
    pub fn points(self, points: bool) -> Self {
        Self { points, ..self }
    }

    /// Draws each series over `x`, as `u8[H, W, 3]`. What is not finite leaves a gap.
    pub fn draw(&self, x: &[f64], series: &[&[f64]]) -> Result<Tensor, Error> {
        if let Some(y) = series.iter().find(|y| y.len() != x.len()) {
            return Err(Error::at("plot", format!("x has {} values, but y has {}", x.len(), y.len())));
        } else if [self.width, self.height].iter().any(|length| !(64..=8192).contains(length)) {
            return Err(Error::at("plot", "each side has 64 to 8192 pixels"));
        }
        let (width, height) = (self.width as i64, self.height as i64);
        let up = Axis::over(series.iter().flat_map(|y| y.iter().copied()), height / 40);
        let (left, right, top, bottom) = ((up.widest() + 12).min(width / 2), width - 12, 6, height - LETTER - 10);
        let across = Axis::over(x.iter().copied(), (right - left) / 56);
        let across = Axis::over(x.iter().copied(), (right - left) / (across.widest() + 16).max(56));
        let mut canvas = Canvas { width, pixels: vec![[255; 3]; self.width * self.height] };
        for (value, label) in &up.ticks {
            let y = up.pixel(*value, bottom, top);
            canvas.line((left - 3, y), (right, y), 1, GRID);
            canvas.text((left - 6 - LETTER * label.len() as i64, y - LETTER / 2), label);
        }
        for (value, label) in &across.ticks {
            let (x, length) = (across.pixel(*value, left, right), LETTER * label.len() as i64);
            canvas.line((x, top), (x, bottom + 3), 1, GRID);
            canvas.text(((x - length / 2).min(width - length), bottom + 7), label);
        }
        canvas.line((left, top), (left, bottom), 1, INK);
        canvas.line((left, bottom), (right, bottom), 1, INK);
        for (y, &colour) in series.iter().zip(SERIES.iter().cycle()) {
            let mut last = None;
            // What each column of pixels already holds, so that a dense series costs a step for each point.
            let mut covered = vec![(0, -1); self.width];
            for (&x, &y) in x.iter().zip(*y) {
                let point = (drawn(x) && drawn(y)).then(|| (across.pixel(x, left, right), up.pixel(y, bottom, top)));
                match (point, last.filter(|_| !self.points)) {
                    (Some((x, y)), Some((from_x, from_y))) if x == from_x => {
                        let (low, high) = covered[x as usize];
                        if y.min(from_y) < low || y.max(from_y) > high {
                            canvas.line((x, from_y), (x, y), 2, colour);
                            let joined = (low..=high).contains(&from_y);
                            covered[x as usize] =
                                if joined { (low.min(y), high.max(y)) } else { (y.min(from_y), y.max(from_y)) };
                        }
                    }
                    (Some(point), from) => {
                        canvas.line(from.unwrap_or(point), point, if self.points { 3 } else { 2 }, colour)
                    }
                    (None, _) => {}
                }
                last = point;
            }
        }
        Tensor::from_bytes(DType::U8, [self.height, self.width, 3], canvas.pixels.into_flattened())
            .map_err(|cause| Error::at("plot", cause))
    }
}
