//! The files that a program names, and reading them again once it is compiled.

use flowg_io::table::{self, Options};
use flowg_io::{Contents, Source};
use flowg_ir::Tensor;

use super::Host;
use crate::Error;
use crate::builtins::{cells, narrowed};
use crate::effects::{Action, Decoder, Read};

impl Read {
    fn decode(&self, file: &Source, table: &mut Option<(Decoder, table::Table)>) -> Result<Tensor, Error> {
        let changed =
            |what: &str| Error::new(format!("{}: {what} {:?}; compile the program again", file.name(), self.part));
        Ok(match &self.decoder {
            Decoder::Image => flowg_io::image::decode(file)?,
            Decoder::Gif => flowg_io::gif::read(file)?.0,
            Decoder::Sound => flowg_io::wav::read(file)?.0,
            Decoder::Frame => {
                return Err(Error::new(format!("{}: a compiled program takes a frame as an input", file.name())));
            }
            Decoder::Array { doubles } => match flowg_io::parse(file, &|_| None)? {
                Some(Contents::One(tensor)) if self.part.is_empty() => narrowed(tensor, *doubles)?,
                Some(Contents::Named(ref all))
                    if let Some((_, x)) = all.iter().find(|(name, _)| *name == self.part) =>
                {
                    narrowed(x.clone(), *doubles)?
                }
                _ => return Err(changed("it no longer has the array")),
            },
            Decoder::Table(flags) => {
                table.take_if(|(decoder, _)| *decoder != self.decoder);
                let (_, table) = match table {
                    Some(known) => known,
                    None => table.insert((self.decoder.clone(), table::read(file, &table_options(*flags))?)),
                };
                let column = table.column(&self.part).ok_or_else(|| changed("it no longer has the column"))?;
                let (values, labels) = cells(column).map_err(|fault| Error::new(&fault.0.message))?;
                if labels.fingerprint() != self.labels {
                    return Err(changed("it has other texts, or another kind of values, in the column"));
                }
                values
            }
        })
    }
}

/// The options for `doubles`, `decimal_comma`, `day_first` and `header`.
pub(crate) fn table_options(flags: [Option<bool>; 4]) -> Options {
    let setters = [Options::doubles, Options::decimal_comma, Options::day_first, Options::header];
    setters.into_iter().zip(flags).fold(Options::new(), |options, (set, flag)| flag.into_iter().fold(options, set))
}

impl Host {
    /// Each input that a file fills, and that file's path or URL.
    pub fn sources(&self) -> impl Iterator<Item = (&str, &str)> {
        self.effects.reads.iter().map(|read| (&*read.input, &*read.source))
    }

    /// The paths that the program writes.
    pub fn destinations(&self) -> impl Iterator<Item = &str> {
        self.effects.effects.iter().filter_map(|effect| match &effect.action {
            Action::Print(_) => None,
            Action::Write { path, .. } | Action::Frame { path, .. } => Some(&**path),
            Action::Show { path, .. } | Action::Plot { path, .. } => path.as_deref(),
        })
    }

    /// The inputs that one of its [sources](Self::sources) fills, from what that holds now.
    pub fn read(&self, source: &str, file: &Source) -> Result<Vec<(String, Tensor)>, Error> {
        let (reads, mut table) = (self.effects.reads.iter().filter(|read| read.source == source), None);
        reads.map(|read| Ok((read.input.clone(), read.decode(file, &mut table)?))).collect()
    }
}
