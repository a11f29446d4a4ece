//! Input and output. A file is read at compile time, which tells its types, and its data is an input of the run.

use std::path::Path;

use flowg_io::table::{self, Column, Kind};
use flowg_io::{Contents, Source};
use flowg_ir::{BinaryOp, DType, Op, Tensor, UnaryOp};

use super::{Builtin, builtin};
use crate::draft::Id;
use crate::effects::{Action, Decoder, Labels};
use crate::eval::Evaluator;
use crate::fault::{Fault, Result, fail};
use crate::value::Val;

const DAY: i64 = 86_400_000_000;
/// The greatest integer up to which an f32 holds them all.
const EXACT: i64 = 1 << 24;

pub(super) const ALL: &[Builtin] = &[
    builtin("read_table(path, doubles = false, decimal_comma = none, day_first = none, header = none)", read_table),
    builtin("read_array(path, doubles = false)", |e, x| {
        let ((path, source), doubles) = (e.fetch(&x[0])?, e.flag(&x[1])?);
        let contents = flowg_io::parse(&source, &|_| None)?;
        let mut input = |name: &str, tensor: Tensor| {
            Ok(e.file_input(&path, name, Decoder::Array { doubles }, narrowed(tensor, doubles)?, Labels::None))
        };
        match contents {
            Some(Contents::One(tensor)) => input("", tensor),
            Some(Contents::Named(all)) => Val::record(
                all.into_iter().map(|(name, x)| Ok((name.clone(), input(&name, x)?))).collect::<Result<Vec<_>>>()?,
            ),
            _ => fail!("{path}: it is no .npy, .npz, .safetensors, JSON or CSV file"),
        }
    }),
    builtin("read_image(path)", |e, x| {
        let (path, source) = e.fetch(&x[0])?;
        Ok(e.levels(&path, Decoder::Image, flowg_io::image::decode(&source)?)?.1)
    }),
    builtin("read_gif(path)", |e, x| {
        let (path, source) = e.fetch(&x[0])?;
        let (frames, rate) = flowg_io::gif::read(&source)?;
        Val::tuple([e.levels(&path, Decoder::Gif, frames)?.1, Val::Float(rate)])
    }),
    builtin("read_sound(path)", |e, x| {
        let (path, source) = e.fetch(&x[0])?;
        let (samples, rate) = flowg_io::wav::read(&source)?;
        Val::tuple([e.file_input(&path, "", Decoder::Sound, samples, Labels::None), Val::int(rate)])
    }),
    builtin("read_frame(path)", |e, x| {
        let path = e.string(&x[0])?;
        e.on_the_host("read_frame")?;
        if e.recorder.stream.is_some() || e.is_interactive {
            fail!("`read_frame` stands once in a program, which then runs once for each frame");
        }
        let (first, rate) = e.source.first_frame(&path)?;
        let (id, frame) = e.levels(&path, Decoder::Frame, first)?;
        e.recorder.stream = Some((id, rate));
        Ok(frame)
    }),
    builtin("write(path, value, rate = none)", |e, x| {
        e.on_the_host("write")?;
        let (path, value) = (e.string(&x[0])?.to_string(), e.on_device(&x[1])?);
        let is_picture = ["png", "jpg", "jpeg", "gif"].contains(&&*crate::host::extension(Path::new(&path)));
        let value = if is_picture { e.pixels(&value)?.into() } else { value };
        let members = value.as_record().map_or(std::slice::from_ref(&value), |record| &record.members);
        if !members.iter().all(|member| matches!(member, Val::Array(..))) {
            return Err(e.expected("an array, or a record of arrays", &value));
        }
        let action = Action::Write { path, value: e.datum(&value)?, rate: e.rate(&x[2])? };
        Ok((e.perform(action), Val::None).1)
    }),
    builtin("write_frame(path, image, rate = none)", |e, x| {
        e.on_the_host("write_frame")?;
        let (image, rate) = (e.pixels(&x[1])?, e.rate(&x[2])?.or(e.recorder.stream.map(|(_, rate)| rate)));
        let action = Action::Frame { path: e.string(&x[0])?.to_string(), image: e.recorder.output(image), rate };
        Ok((e.perform(action), Val::None).1)
    }),
    builtin("show(image, path = none)", |e, x| {
        let image = e.on_the_host("show").and_then(|()| e.pixels(&x[0]))?;
        let action = Action::Show { image: e.recorder.output(image), path: e.path(&x[1])? };
        Ok((e.perform(action), Val::None).1)
    }),
    builtin("plot(x, y = none, path = none, points = false)", |e, given| {
        e.on_the_host("plot")?;
        let lines = e.floats(if given[1].is_none() { &given[0] } else { &given[1] })?;
        let shape = e.d.shape(lines);
        let x = if given[1].is_none() {
            e.d.iota(&shape[shape.len().saturating_sub(1)..], 0)?
        } else {
            e.array(&given[0])?
        };
        if e.d.rank(x) != 1 || shape.len() > 2 || !shape.ends_with(&e.d.shape(x)) {
            fail!("`plot` takes x as [N] and y as [N] or [lines, N], not {} and {}", e.d.ty(x), e.d.ty(lines));
        }
        let [x, lines] = [x, lines].map(|id| e.recorder.output(id));
        let action = Action::Plot { x, lines, path: e.path(&given[2])?, points: e.flag(&given[3])? };
        Ok((e.perform(action), Val::None).1)
    }),
];

impl Evaluator {
    fn fetch(&mut self, path: &Val) -> Result<(String, Source)> {
        let path = self.string(path)?.to_string();
        Ok((path.clone(), self.source.fetch(&path, self.is_interactive)?))
    }

    fn path(&self, value: &Val) -> Result<Option<String>> {
        (!value.is_none()).then(|| self.string(value).map(|path| path.to_string())).transpose()
    }

    fn rate(&self, value: &Val) -> Result<Option<f64>> {
        let rate = value.as_f64().filter(|rate| (1e-3..1e9).contains(rate));
        if rate.is_some() || value.is_none() { Ok(rate) } else { Err(self.expected("a rate above 0", value)) }
    }

    /// The input for an image's bytes, and its levels from 0 to 1.
    fn levels(&mut self, path: &str, decoder: Decoder, bytes: Tensor) -> Result<(Id, Val)> {
        let input = self.file_input(path, "", decoder, bytes, Labels::None);
        Ok((input.arrays()[0], self.binary("/", &input, &Val::Float(255.0))?))
    }

    /// An image as bytes. Floats and truth values run from 0 to 1, and integers to 255.
    fn pixels(&mut self, image: &Val) -> Result<Id> {
        let id = self.array(image)?;
        let (is_integer, d) = (self.promote(std::slice::from_ref(image)), &mut self.d);
        let levels = d.cast(id, DType::F32)?;
        let levels = if is_integer?.0.is_integer() { levels } else { d.with(BinaryOp::Mul, levels, 255)? };
        d.one(Op::Unary(UnaryOp::Round), &[levels]).and_then(|whole| d.cast(whole, DType::U8))
    }

    /// A date or a time in any spelling that a table may have.
    pub(crate) fn moment(&mut self, text: &str, labels: &Labels) -> Result<Id> {
        let source = Source::new("the date", format!("when\n\"{}\"\n", text.replace('"', "\"\"")).into_bytes());
        let table = table::read(&source, &table::Options::new().header(true))?;
        match (table.columns().first().map(|column| (column.kind(), column.values().to_i64())), labels) {
            (Some((Kind::Date, days)), Labels::Dates) => self.d.literal(days[0], DType::I32),
            (Some((Kind::Date, days)), _) => self.d.literal(days[0] * DAY, DType::I64),
            (Some((Kind::Time, moment)), Labels::Times) => self.d.literal(moment[0], DType::I64),
            _ => Err(Fault::new(format!("{text:?} is no date")).help("write one as \"2024-12-31\"")),
        }
    }
}

pub(crate) fn narrowed(tensor: Tensor, doubles: bool) -> flowg_ir::Result<Tensor> {
    if tensor.dtype() == DType::F64 && !doubles {
        Tensor::from_f32(tensor.shape(), &tensor.to_f32())
    } else {
        Ok(tensor)
    }
}

/// A column's data with its empty cells marked. Integers that have some become floats that hold them exactly.
pub(crate) fn cells(column: &Column) -> Result<(Tensor, Labels)> {
    let labels = match column.kind() {
        Kind::Text(texts) => Labels::Texts(texts.clone()),
        Kind::Date => Labels::Dates,
        Kind::Time => Labels::Times,
        _ => Labels::None,
    };
    let values = column.values();
    let is_marked = values.dtype().is_float() || matches!(labels, Labels::Texts(_));
    let Some(valid) = column.valid().filter(|_| !is_marked) else { return Ok((values.clone(), labels)) };
    let numbers = values.to_i64();
    let dtype = match labels {
        Labels::None if numbers.iter().all(|number| (-EXACT..=EXACT).contains(number)) => DType::F32,
        Labels::None if numbers.iter().all(|&number| number.unsigned_abs() <= 1 << 53) => DType::F64,
        Labels::None => fail!("column {:?} has empty cells, and integers that no float holds", column.name()),
        _ => values.dtype(),
    };
    let cell = |(&number, &is_valid): (&i64, &u8)| {
        let bits = match (dtype.is_float(), is_valid != 0) {
            (true, is_valid) => {
                flowg_io::float_bits(dtype, if is_valid { number as f64 } else { f64::NAN }).unwrap_or_default()
            }
            (false, is_valid) => (if is_valid { number } else { labels.empty() }) as u64,
        };
        bits.to_le_bytes().into_iter().take(dtype.bytes())
    };
    let bytes: Vec<_> = numbers.iter().zip(valid.bytes().iter()).flat_map(cell).collect();
    Ok((Tensor::from_bytes(dtype, values.shape(), bytes)?, labels))
}

fn read_table(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    let (path, source) = e.fetch(&x[0])?;
    let mut flags = [None; 4];
    for (flag, value) in flags.iter_mut().zip(&x[1..]).filter(|(_, value)| !value.is_none()) {
        *flag = Some(e.flag(value)?);
    }
    let mut columns = Vec::new();
    for column in e.source.table(&source, &crate::host::table_options(flags), e.is_interactive)?.columns() {
        let (values, labels) = cells(column)?;
        e.recorder.strays.extend(column.why_text().map(|why| (labels.clone(), format!("{path}: {why}"))));
        columns.push((
            column.name().to_owned(),
            e.file_input(&path, column.name(), Decoder::Table(flags), values, labels),
        ));
    }
    Val::record(columns)
}
