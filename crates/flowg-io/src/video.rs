//! Streams of Y4M frames, as `ffmpeg -f yuv4mpegpipe` reads and writes them. A frame is RGB, as `u8[H, W, 3]`.
//!
//! The format does not name its colour matrix. This one is BT.601's, as in ffmpeg.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use flowg_ir::{DType, Tensor};

use crate::image::{Pixels, check_size};
use crate::{Error, PendingFile};

const MAX_LINE: u64 = 4096;
/// The shares of red and blue in the brightness.
const RED: f32 = 0.299;
const BLUE: f32 = 0.114;
const GREEN: f32 = 1.0 - RED - BLUE;

fn level(value: f32) -> u8 {
    (value + 0.5) as u8
}

fn line(stream: &mut dyn BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    stream.take(MAX_LINE).read_until(b'\n', &mut line)?;
    Ok(String::from_utf8_lossy(&line).into())
}

/// The frames of a video, one at a time.
pub struct Reader {
    name: String,
    /// None after the end or an error.
    stream: Option<BufReader<Box<dyn Read + Send>>>,
    size: [usize; 2],
    rate: (u32, u32),
    /// The binary logarithms of the rows and columns that share a colour; none for grey.
    shared: Option<[usize; 2]>,
    full_range: bool,
    frames: usize,
}

impl Reader {
    /// Starts to read what [`fetch`](crate::fetch) would, with no limit to a pipe's length.
    pub fn open(source: &str) -> Result<Self, Error> {
        let (name, stream) = crate::source::open(source, crate::source::MAX_REDIRECTS)?;
        Self::new(name, stream)
    }

    /// Starts to read any stream.
    pub fn new(name: impl Into<String>, stream: Box<dyn Read + Send>) -> Result<Self, Error> {
        let (name, mut stream) = (name.into(), BufReader::new(stream));
        let fail = |cause: &str| Error::at(&name, cause);
        let header = line(&mut stream).map_err(|cause| Error::at(&name, cause))?;
        let words = header.strip_prefix("YUV4MPEG2 ").and_then(|rest| rest.strip_suffix('\n'));
        let words = words.ok_or_else(|| fail("it is no Y4M video; convert it with ffmpeg -f yuv4mpegpipe"))?;
        let tag = |tag: &str| words.split(' ').find_map(|word| word.strip_prefix(tag));
        let [Some(height), Some(width)] = ["H", "W"].map(|name| tag(name)?.parse().ok()) else {
            return Err(fail("its header gives no width or height"));
        };
        check_size(height, width).map_err(|cause| fail(&cause))?;
        let rate = tag("F").and_then(|rate| rate.split_once(':')).and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
        let shared = match tag("C").unwrap_or("420") {
            "420" | "420jpeg" | "420mpeg2" | "420paldv" => Some([1, 1]),
            "411" => Some([0, 2]),
            "422" => Some([0, 1]),
            "444" => Some([0, 0]),
            "mono" => None,
            other => {
                return Err(fail(&format!("pixels of type {other:?} cannot be read; give ffmpeg -pix_fmt yuv420p")));
            }
        };
        let full_range = tag("XCOLORRANGE=").map_or(shared.is_none(), |range| range == "FULL");
        let rate = rate.filter(|&(frames, seconds)| frames > 0 && seconds > 0).unwrap_or((25, 1));
        Ok(Self { name, stream: Some(stream), size: [height, width], rate, shared, full_range, frames: 0 })
    }

    /// The height and the width.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// So many frames in so many seconds.
    pub fn rate(&self) -> (u32, u32) {
        self.rate
    }

    fn frame(&self, stream: &mut dyn BufRead) -> io::Result<Option<Tensor>> {
        match line(stream)? {
            line if line.is_empty() => return Ok(None),
            line if line.starts_with("FRAME") && line.ends_with('\n') => {}
            _ => return Err(io::Error::other("it does not start with FRAME")),
        }
        let ([height, width], [down, across]) = (self.size, self.shared.unwrap_or([0, 0]));
        let stride = width.div_ceil(1 << across);
        let (pixels, colours) = (height * width, stride * height.div_ceil(1 << down));
        let mut planes = vec![128; pixels + 2 * colours];
        let stored = if self.shared.is_some() { planes.len() } else { pixels };
        stream
            .read_exact(&mut planes[..stored])
            .map_err(|cause| io::Error::other(format!("it is cut short: {cause}")))?;
        let (black, gain, colour_gain) =
            if self.full_range { (0.0, 1.0, 1.0) } else { (16.0, 255.0 / 219.0, 255.0 / 224.0) };
        let mut rgb = vec![0; 3 * pixels];
        for (row, (out, bright)) in rgb.chunks_exact_mut(3 * width).zip(planes.chunks_exact(width)).enumerate() {
            let [blues, reds] = [0, colours].map(|plane| &planes[pixels + plane + (row >> down) * stride..][..stride]);
            for (column, (out, &y)) in out.as_chunks_mut().0.iter_mut().zip(bright).enumerate() {
                let y = (f32::from(y) - black) * gain;
                let blue = (f32::from(blues[column >> across]) - 128.0) * (colour_gain * 2.0 * (1.0 - BLUE));
                let red = (f32::from(reds[column >> across]) - 128.0) * (colour_gain * 2.0 * (1.0 - RED));
                *out = [y + red, y - RED / GREEN * red - BLUE / GREEN * blue, y + blue].map(level);
            }
        }
        Tensor::from_bytes(DType::U8, [height, width, 3], rgb).map(Some).map_err(io::Error::other)
    }
}

impl Iterator for Reader {
    type Item = Result<Tensor, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut stream = self.stream.take()?;
        self.frames += 1;
        let frame = self.frame(&mut stream).transpose()?;
        self.stream = frame.is_ok().then_some(stream);
        Some(frame.map_err(|cause| Error::at(&self.name, format!("frame {}: {cause}", self.frames))))
    }
}

/// Planes of 4:2:0 in the limited range, which every player takes.
fn planes(image: &Pixels) -> Vec<u8> {
    let (height, width, rgb) = (image.height, image.width, image.rgb());
    let bright = |[red, green, blue]: [f32; 3]| RED * red + GREEN * green + BLUE * blue;
    let mut planes: Vec<_> =
        rgb.iter().map(|pixel| level(16.0 + bright(pixel.map(f32::from)) * (219.0 / 255.0))).collect();
    let mut reds = Vec::new();
    for row in (0..height).step_by(2) {
        let rows = [row, (row + 1).min(height - 1)].map(|row| &rgb[row * width..][..width]);
        for left in (0..width).step_by(2) {
            let right = (left + 1).min(width - 1);
            let sum =
                |at: usize| rows.iter().map(|row| f32::from(row[left][at]) + f32::from(row[right][at])).sum::<f32>();
            let mean = [0, 1, 2].map(|channel| sum(channel) / 4.0);
            planes.push(level(128.0 + (mean[2] - bright(mean)) * (112.0 / 255.0 / (1.0 - BLUE))));
            reds.push(level(128.0 + (mean[0] - bright(mean)) * (112.0 / 255.0 / (1.0 - RED))));
        }
    }
    planes.append(&mut reds);
    planes
}

enum Sink {
    Pending(PendingFile),
    /// A file that has its name, and takes further frames at its end.
    Named(File),
    StandardOutput,
}

/// Adds to a file all that `bytes` holds, or nothing.
fn append(file: &mut File, bytes: &[u8]) -> io::Result<()> {
    let length = file.metadata()?.len();
    let written = flowg_ir::files::uninterrupted(|| file.write_all(bytes));
    written.inspect_err(|_| _ = file.set_len(length).and_then(|()| file.seek(SeekFrom::End(0))))
}

/// A video in the making. A file takes its name at [`Writer::finish`].
pub struct Writer {
    path: PathBuf,
    sink: Sink,
    rate: (u32, u32),
    size: Option<[usize; 2]>,
}

impl Writer {
    /// Starts a file, or the standard output for `-`, of so many frames in so many seconds.
    pub fn create(path: &Path, rate: (u32, u32)) -> Result<Self, Error> {
        if rate.0 == 0 || rate.1 == 0 {
            return Err(Error::new(path, "the rate of frames must be positive"));
        }
        let sink =
            if path == Path::new("-") { Sink::StandardOutput } else { Sink::Pending(PendingFile::create(path)?) };
        Ok(Self { path: path.into(), sink, rate, size: None })
    }

    /// Adds an image, of any kind that [`image::write`](crate::image::write) takes. The first fixes the size.
    pub fn push(&mut self, frame: &Tensor) -> Result<(), Error> {
        let image = Pixels::of(frame).map_err(|cause| Error::new(&self.path, cause))?;
        let ([height, width], (frames, seconds)) = ([image.height, image.width], self.rate);
        let header = match self.size {
            None => format!("YUV4MPEG2 W{width} H{height} F{frames}:{seconds} Ip A1:1 C420jpeg XCOLORRANGE=LIMITED\n"),
            Some(size) if size == [height, width] => String::new(),
            Some(size) => return Err(Error::new(&self.path, format!("{} follows frames of {size:?}", frame.ty()))),
        };
        self.size = Some([height, width]);
        let bytes = [header.as_bytes(), b"FRAME\n", &planes(&image)].concat();
        match &mut self.sink {
            Sink::Pending(file) => file.append(|out| out.write_all(&bytes)),
            Sink::Named(file) => append(file, &bytes).map_err(|cause| Error::of_writing(&self.path, cause)),
            Sink::StandardOutput => crate::source::deliver(&self.path, |out| out.write_all(&bytes)),
        }
    }

    /// Makes the video whole, and gives its file its name. Further frames may follow.
    pub fn finish(&mut self) -> Result<(), Error> {
        self.size.ok_or_else(|| Error::new(&self.path, "a video needs a frame"))?;
        self.sink = match std::mem::replace(&mut self.sink, Sink::StandardOutput) {
            Sink::Pending(file) if self.path.is_file() || !self.path.exists() => Sink::Named(file.commit_open()?),
            // A pipe has no name to take.
            Sink::Pending(mut pipe) => pipe.append(|out| out.flush()).map(|()| Sink::Pending(pipe))?,
            other => other,
        };
        Ok(())
    }
}
