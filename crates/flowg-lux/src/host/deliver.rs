//! One effect: text, a file or a picture.

use std::collections::hash_map::Entry;
use std::io::Write;
use std::path::Path;

use flowg_io::table::{self, Style, Table};
use flowg_io::{Contents, Graphics, Plot, gif, image, video, wav};
use flowg_ir::Tensor;

use super::columns::column;
use super::{Host, format, malformed};
use crate::effects::{Action, Datum};
use crate::labels::Labels;
use crate::{Error, ErrorKind};

const USUAL_FRAME_RATE: f64 = 25.0;
const USUAL_COLUMNS: usize = 80;

pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// How a value is to be stored, where its format has a choice.
struct Form<'a> {
    rate: Option<f64>,
    styles: &'a [Style],
    bits: Option<u16>,
}

fn write(path: &Path, value: &Datum, outputs: &[Tensor], Form { rate, styles, bits }: Form<'_>) -> Result<(), Error> {
    let array = |datum: &Datum| match datum {
        Datum::Array(output, labels) => Ok((outputs.get(*output).ok_or_else(malformed)?, labels.clone())),
        _ => Err(malformed()),
    };
    let refuse = |cause| Err(flowg_io::Error::new(path, cause).into());
    match (value, &*extension(path)) {
        (Datum::Record(fields), "npz" | "safetensors") => {
            let named = fields.iter().map(|(name, datum)| Ok((name.clone(), array(datum)?.0.clone())));
            flowg_io::write(path, &Contents::Named(named.collect::<Result<_, Error>>()?))?
        }
        (Datum::Record(fields), _) => {
            let styles = styles.iter().cloned().chain(std::iter::repeat_with(Style::default));
            let columns = (fields.iter().zip(styles))
                .map(|((name, datum), style)| array(datum).and_then(|(x, labels)| column(name, x, &labels, style)));
            table::write(path, &Table::new(columns.collect::<Result<_, _>>()?)?)?
        }
        (Datum::Complex(parts), _) if let [real, imaginary] = &parts[..] => {
            flowg_io::npy::write_complex(path, array(real)?.0, array(imaginary)?.0)?
        }
        (_, "wav") if let Some(rate) = rate => {
            wav::write(path, &wav::Sound { samples: array(value)?.0.clone(), rate: rate.round() as u32, bits })?
        }
        (_, "wav") => return refuse("a sound needs its rate, as in `write(path, samples, rate = 44100)`"),
        (_, "gif") => gif::write(path, array(value)?.0, rate.unwrap_or(USUAL_FRAME_RATE))?,
        (Datum::Array(_, labels), _) if *labels != Labels::None => {
            return refuse("texts and dates are written in a record");
        }
        (_, "") if path == Path::new("-") => return refuse("only a record can go to the standard output"),
        _ => flowg_io::write(path, &Contents::One(array(value)?.0.clone()))?,
    }
    Ok(())
}

/// So many frames in so many seconds. Television's rates are in thousand-and-firsts.
fn ratio(rate: f64) -> (u32, u32) {
    let is_whole = |seconds: &u32| (rate * f64::from(*seconds) - (rate * f64::from(*seconds)).round()).abs() < 1e-6;
    let seconds = (1..=1001).find(is_whole).unwrap_or(1000);
    ((rate * f64::from(seconds)).round() as u32, seconds)
}

impl Host {
    fn writable<'p>(&self, path: &'p str) -> Result<&'p Path, Error> {
        let refusal = || Error::new(ErrorKind::Denied, format!("{path}: this host was not allowed to write files"));
        self.may_write.then_some(Path::new(path)).ok_or_else(refusal)
    }

    fn picture(&self, picture: &Tensor, path: Option<&str>, console: &mut dyn Write) -> Result<(), Error> {
        if let Some(path) = path {
            return Ok(image::write(self.writable(path)?, picture)?);
        }
        let columns = terminal_size::terminal_size().map_or(USUAL_COLUMNS, |(width, _)| width.0.into());
        Ok(writeln!(console, "{}", flowg_io::show(picture, Graphics::detect(), columns)?.trim_end_matches('\n'))?)
    }

    pub(super) fn deliver(
        &mut self,
        action: &Action,
        outputs: &[Tensor],
        console: &mut dyn Write,
    ) -> Result<(), Error> {
        let output = |output: &usize| outputs.get(*output).ok_or_else(malformed);
        match action {
            Action::Print(text) => Ok(write!(console, "{}", format::line(text, outputs)?)?),
            Action::Write { path, value, rate, styles, bits } => {
                write(self.writable(path)?, value, outputs, Form { rate: *rate, styles, bits: *bits })
            }
            Action::Frame { path, image, rate } => {
                let file = self.writable(path)?;
                let video = match self.videos.entry(flowg_ir::files::destination(file)) {
                    Entry::Occupied(open) => open.into_mut(),
                    Entry::Vacant(new) => {
                        new.insert(video::Writer::create(file, ratio(rate.unwrap_or(USUAL_FRAME_RATE)))?)
                    }
                };
                Ok(video.push(output(image)?)?)
            }
            Action::Show { image, path } => self.picture(output(image)?, path.as_deref(), console),
            Action::Plot { x, lines, path, points } => {
                let (x, lines) = (output(x)?.to_f64(), output(lines)?.to_f64());
                let picture =
                    Plot::new().points(*points).draw(&x, &lines.chunks(x.len().max(1)).collect::<Vec<_>>())?;
                self.picture(&picture, path.as_deref(), console)
            }
        }
    }
}
