//! The files that a program names, and reading them again once it is compiled.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use flowg_io::table::{self, Options, Table};
use flowg_io::{Contents, Source};
use flowg_ir::files::destination;
use flowg_ir::{DType, Dim, Tensor, Type};

use super::columns::cells;
use super::fit::{Allowance, fitted};
use super::{Host, malformed};
use crate::effects::{Decoder, Read};
use crate::labels::{Labels, fingerprint};
use crate::text::Texts;
use crate::{Error, ErrorKind};

/// Whether two sources or destinations are one file, however they are spelled.
pub(crate) fn is_same_file(a: &str, b: &str) -> bool {
    let is_file = |path: &str| path != "-" && !flowg_io::url::is_url(path);
    is_file(a) && is_file(b) && destination(Path::new(a)) == destination(Path::new(b))
}

pub(crate) fn digest(file: &Source) -> String {
    blake3::hash(file.bytes()).to_hex().to_string()
}

/// A tensor with no elements that tells another's shape.
pub(crate) fn shape_of(values: &Tensor) -> Result<Tensor, Error> {
    Ok(Tensor::from_bytes(DType::U8, [values.shape(), &[0]].concat(), Vec::new())?)
}

/// An input's data, and its texts if its codes have yet to be put among those of the whole run.
type Filled = (Tensor, Option<Arc<[String]>>);

/// Codes into `own` as codes into `all`, which is sorted and has those texts.
fn recoded(codes: &Tensor, own: &[String], all: &[String]) -> Result<Tensor, Error> {
    let places: Vec<_> = own.iter().map(|text| all.partition_point(|other| other < text) as i32).collect();
    let place = |code: i32| usize::try_from(code).map_or(code, |code| places[code]);
    Ok(Tensor::from_i32(codes.shape(), &codes.to_i32().into_iter().map(place).collect::<Vec<_>>())?)
}

impl Read {
    /// What its integers stand for, unless that is a list of texts.
    fn expected(&self) -> Option<Labels> {
        // The first compiled programs have only the fingerprint.
        let first = [("None", Labels::None), ("Dates", Labels::Dates), ("Times", Labels::Times(Default::default()))];
        let named = || first.into_iter().find(|(name, _)| fingerprint(name) == self.labels).map(|(_, labels)| labels);
        self.meaning.clone().or_else(named)
    }

    fn changed(&self, file: &Source, what: impl std::fmt::Display) -> Error {
        let part = if self.part.is_empty() { "it".into() } else { format!("{:?}", self.part) };
        Error::new(ErrorKind::Stale, format!("{}: {part} {what}; compile the program again", file.name()))
    }

    fn options(&self) -> Option<Options> {
        match &self.decoder {
            Decoder::Columns(options) => Some(options.clone()),
            Decoder::Table(flags) => {
                let setters = [Options::doubles, Options::decimal_comma, Options::day_first, Options::header];
                let set =
                    |options, (set, flag): (fn(_, _) -> _, &Option<bool>)| flag.iter().copied().fold(options, set);
                Some(setters.into_iter().zip(flags).fold(Options::new().doubles(false), set))
            }
            _ => None,
        }
    }

    fn check_shape(&self, file: &Source, shape: &[usize], ty: &Type) -> Result<(), Error> {
        let wanted = &ty.shape()[..ty.rank().saturating_sub(self.is_shape.into())];
        let fits = |(len, wanted): (&usize, &Dim)| wanted.as_const().is_none_or(|wanted| wanted == *len as i64);
        if shape.len() == wanted.len() && shape.iter().zip(wanted).all(fits) {
            return Ok(());
        }
        Err(self.changed(file, format!("now has the shape {shape:?}, where the program needs {wanted:?}")))
    }

    fn fit(&self, file: &Source, (values, labels): (Tensor, Labels), ty: &Type) -> Result<Filled, Error> {
        self.check_shape(file, values.shape(), ty)?;
        if self.is_shape {
            return Ok((shape_of(&values)?, None));
        }
        let dtype = ty.dtype();
        let is_first = matches!(self.decoder, Decoder::Table(_));
        let allowed = Allowance {
            floats_round: self.is_cast || is_first || self.decoder == Decoder::Array { doubles: false },
            integers_round: self.is_cast,
            spellings_go: self.is_cast || is_first,
        };
        let fit = |wanted: &Labels| {
            fitted((&values, &labels), (dtype, wanted), allowed)
                .map_err(|now| self.changed(file, format!("now has {now}")))
        };
        match (self.expected(), &labels) {
            (wanted, Labels::Texts(texts))
                if table::are_ranked(texts) && (wanted.is_some() || fingerprint(&labels) != self.labels) =>
            {
                Err(self.changed(file, "has ordered categories that the program does not hold"))
            }
            (Some(Labels::OpenTexts), Labels::Texts(texts)) => Ok((values, Some(texts.clone()))),
            (Some(wanted), _) => Ok((fit(&wanted)?, None)),
            (None, _) if fingerprint(&labels) == self.labels => Ok((values, None)),
            (None, Labels::Texts(texts)) => {
                // Numerals may have been sorted as texts.
                let sorted: Arc<[String]> = texts.iter().collect::<BTreeSet<_>>().into_iter().cloned().collect();
                if fingerprint(&Labels::Texts(sorted.clone())) != self.labels {
                    return Err(self.changed(file, "has other texts than those that the program holds"));
                }
                Ok((recoded(&values, texts, &sorted)?, None))
            }
            (None, _) => Err(self.changed(file, "no longer has texts")),
        }
    }

    fn array(&self, file: &Source, ty: &Type) -> Result<Tensor, Error> {
        let is_wanted = |name: Option<&str>| name.unwrap_or_default() == self.part && !self.is_cast && !self.is_shape;
        match flowg_io::parse(file, &|name| is_wanted(name).then(|| ty.clone()))? {
            Some(Contents::One(tensor)) if self.part.is_empty() => Ok(tensor),
            Some(Contents::Named(ref all)) if let Some((_, x)) = all.iter().find(|(name, _)| *name == self.part) => {
                Ok(x.clone())
            }
            _ => Err(self.changed(file, "is no longer there as an array")),
        }
    }

    /// For any reader but that of tables.
    fn decode(&self, file: &Source, ty: &Type) -> Result<Filled, Error> {
        let (values, rate) = match &self.decoder {
            Decoder::Array { .. } => (self.array(file, ty)?, None),
            Decoder::Image => (flowg_io::image::decode(file)?, None),
            Decoder::Gif => flowg_io::gif::read(file).map(|(frames, rate)| (frames, Some(rate)))?,
            Decoder::Sound => flowg_io::wav::read(file).map(|sound| (sound.samples, Some(sound.rate.into())))?,
            _ => {
                return Err(Error::new(
                    ErrorKind::Input,
                    format!("{}: a compiled program takes a frame as an input", file.name()),
                ));
            }
        };
        if let Some((was, now)) = self.rate.zip(rate).filter(|(was, now)| (was - now).abs() > 1e-9 * was) {
            return Err(self.changed(file, format!("now has a rate of {now}, not {was}")));
        }
        if self.decoder == Decoder::Image && !self.is_shape && values.dtype() != ty.dtype() {
            return Err(self.changed(file, format!("now has levels of {}", values.dtype())));
        }
        self.fit(file, (values, Labels::None), ty)
    }
}

/// A table for reads that share their options. What was text stays text, whatever it looks like now.
fn read_table(file: &Source, options: Options, reads: &[(&Read, &Type)]) -> Result<Table, Error> {
    let texts = reads.iter().filter(|(read, _)| read.expected().is_none_or(|labels| labels.are_texts()));
    let table = table::read(file, &texts.fold(options, |options, (read, _)| options.text(&read.part)))?;
    table.notes().iter().for_each(|note| file.tell(note));
    let Some(known) = reads.iter().find_map(|(read, _)| read.columns.as_ref()) else { return Ok(table) };
    let (known, found) = (known.iter().map(String::as_str), table.columns().iter().map(|column| column.name()));
    let [known, found] = [known.collect::<BTreeSet<_>>(), found.collect()];
    if let Some(name) = found.symmetric_difference(&known).next() {
        let change = if found.contains(name) { "has a new" } else { "no longer has the" };
        let cause = format!("it {change} column {name:?}, and the program takes all columns; compile that again");
        return Err(Error::new(ErrorKind::Stale, format!("{}: {cause}", file.name())));
    }
    Ok(table)
}

/// The data for reads of one file by one decoder.
fn fill(file: &Source, reads: &[(&Read, &Type)]) -> Result<Vec<Filled>, Error> {
    let first = reads[0].0;
    if first.digest.as_ref().is_some_and(|was| *was != digest(file)) {
        let cause = "it has changed, and the program holds constants that were computed from it; compile that again";
        return Err(Error::new(ErrorKind::Stale, format!("{}: {cause}", file.name())));
    }
    let file = &first.encoding.iter().try_fold(file.clone(), |file, label| file.with_encoding(label))?;
    let Some(options) = first.options() else { return reads.iter().map(|(read, ty)| read.decode(file, ty)).collect() };
    let table = read_table(file, options, reads)?;
    let column = |(read, ty): &(&Read, &Type)| {
        let column = table.column(&read.part).ok_or_else(|| read.changed(file, "is no longer a column"))?;
        read.fit(file, cells(column)?, ty)
    };
    reads.iter().map(column).collect()
}

impl Host {
    /// Each input that a file fills, and that file's path or URL.
    pub fn sources(&self) -> impl Iterator<Item = (&str, &str)> {
        self.effects.reads.iter().map(|read| (&*read.input, &*read.source))
    }

    /// The sources that are URLs whose password and query the program does not hold, in its order. None must be
    /// fetched as it stands.
    pub fn withheld(&self) -> Vec<&str> {
        let mut seen = BTreeSet::new();
        let withheld = self.effects.reads.iter().filter(|read| read.is_withheld);
        withheld.map(|read| &*read.source).filter(|source| seen.insert(*source)).collect()
    }

    /// The sizes that files decide, with the values that they had when the program was compiled.
    pub fn sizes(&self) -> &[(String, i64)] {
        &self.effects.sizes
    }

    /// The paths that the program writes.
    pub fn destinations(&self) -> impl Iterator<Item = &str> {
        self.effects.effects.iter().filter_map(|effect| effect.action.destination())
    }

    /// Refuses to take a source from `path` if the program writes that before it reads it.
    pub fn check_order(&self, source: &str, path: &str) -> Result<(), Error> {
        let reads = self.effects.reads.iter().filter(|read| read.source == source);
        let before = self.effects.effects.iter().take(reads.map(|read| read.after).max().unwrap_or(0));
        match before.filter_map(|effect| effect.action.destination()).find(|written| is_same_file(written, path)) {
            Some(written) => Err(Error::new(
                ErrorKind::Stale,
                format!("{path}: the program writes it, as {written}, before it reads it"),
            )),
            None => Ok(()),
        }
    }

    /// Refuses a further run on the same inputs if the program has rewritten a file that they came from.
    pub fn check_repeatable(&self) -> Result<(), Error> {
        let reads = self.effects.reads.iter().filter(|read| read.decoder != Decoder::Frame);
        let sources: BTreeSet<_> = reads.map(|read| &read.source).collect();
        match sources.into_iter().find(|source| self.destinations().any(|written| is_same_file(source, written))) {
            Some(path) => Err(Error::new(
                ErrorKind::Stale,
                format!(
                    "{path}: the program reads and rewrites it, so a second run would see its old contents; keep the value \
                 in `state`, or start the program anew"
                ),
            )),
            None => Ok(()),
        }
    }

    /// The data of the `open` inputs that files fill, from what each source's file holds now.
    pub fn read(
        &self,
        open: &[(String, Type)],
        files: &BTreeMap<&str, Source>,
    ) -> Result<Vec<(String, Tensor)>, Error> {
        let types: BTreeMap<_, _> = open.iter().map(|(name, ty)| (name, ty)).collect();
        let mut pending: Vec<_> =
            self.effects.reads.iter().filter_map(|read| Some((read, *types.get(&read.input)?))).collect();
        let mut filled = Vec::new();
        while let Some(&(first, _)) = pending.first() {
            let is_alike = |read: &Read| {
                (&read.source, &read.encoding, &read.decoder) == (&first.source, &first.encoding, &first.decoder)
            };
            let alike: Vec<_> = pending.extract_if(.., |(read, _)| is_alike(read)).collect();
            let data = fill(files.get(&*first.source).ok_or_else(malformed)?, &alike)?;
            filled.extend(alike.iter().map(|(read, _)| read.input.clone()).zip(data));
        }
        match self.effects.dictionary.as_ref().filter(|input| types.contains_key(input)) {
            Some(dictionary) => self.with_texts(filled, dictionary),
            None => Ok(filled.into_iter().map(|(input, (values, _))| (input, values)).collect()),
        }
    }

    /// Puts the texts of all columns and of the program in one list, and gives the inputs their codes in it.
    fn with_texts(&self, filled: Vec<(String, Filled)>, dictionary: &str) -> Result<Vec<(String, Tensor)>, Error> {
        let mut open = self.effects.reads.iter().filter(|read| read.meaning == Some(Labels::OpenTexts));
        if let Some(read) = open.find(|read| filled.iter().all(|(input, _)| *input != read.input)) {
            return Err(Error::new(
                ErrorKind::Input,
                format!("input {:?} has texts, so it must come from a table", read.input),
            ));
        }
        let (mut all, mut inputs) = (Texts::default(), Vec::new());
        for (input, (values, texts)) in filled {
            match texts {
                Some(texts) => all.add(&input, &values.to_i32(), &texts),
                None => inputs.push((input, values)),
            }
        }
        for (input, texts) in &self.effects.codes {
            all.add(input, &Vec::from_iter(0..texts.len() as i32), texts);
        }
        let column = |name: &str| inputs.iter().find(|(input, _)| input == name).map(|(_, values)| values.clone());
        let (texts, of_texts) = all.finish(&self.effects.steps, column)?;
        let json = serde_json::to_vec(&texts).expect("texts are plain data");
        inputs.push((dictionary.to_owned(), Tensor::from_bytes(DType::U8, [json.len()], json)?));
        inputs.extend(of_texts);
        Ok(inputs)
    }

    /// Takes the texts of a run from its inputs, by their names, if files decide them.
    pub fn learn_texts(&mut self, input: impl Fn(&str) -> Option<Tensor>) {
        let json = self.effects.dictionary.as_deref().and_then(input);
        if let Some(texts) = json.and_then(|json| serde_json::from_slice(json.bytes()).ok()) {
            self.effects.fix_texts(&Labels::Texts(texts));
        }
    }
}
