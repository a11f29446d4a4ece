//! Input and output. A file is read at compile time, which tells its types, and its data is an input of the run.

use std::path::Path;

use flowg_io::table::{ColumnType, Options};
use flowg_io::{Contents, Source};
use flowg_ir::trace::Id;
use flowg_ir::{BinaryOp, CompareOp, DType, Op, Tensor, UnaryOp};

use super::{Builtin, builtin};
use crate::array_ops::ArrayOps;
use crate::effects::{Action, Decoder};
use crate::eval::{Evaluator, Part, Reading};
use crate::fault::{Result, fail};
use crate::host::{cells, extension, rounded};
use crate::labels::Labels;
use crate::value::Val;

pub(super) const ALL: &[Builtin] = &[
    builtin(
        "read_table(path, doubles = true, decimal_comma = none, day_first = none, header = none, total = none, \
         skip = none, encoding = none, types = none)",
        read_table,
    ),
    builtin("read_array(path, doubles = true, encoding = none)", read_array),
    builtin("read_image(path)", |e, x| {
        let (reading, source) = e.fetch(&x[0], Decoder::Image)?;
        e.levels(&reading, Part::plain("", flowg_io::image::decode(&source)?))
    }),
    builtin("read_gif(path)", |e, x| {
        let (reading, source) = e.fetch(&x[0], Decoder::Gif)?;
        let (frames, rate) = flowg_io::gif::read(&source)?;
        Val::tuple([e.levels(&reading, Part { rate: Some(rate), ..Part::plain("", frames) })?, Val::Float(rate)])
    }),
    builtin("read_sound(path)", |e, x| {
        let (reading, source) = e.fetch(&x[0], Decoder::Sound)?;
        let sound = flowg_io::wav::read(&source)?;
        e.sources.sound_bits = e.sources.sound_bits.max(sound.bits);
        let samples = Part { rate: Some(sound.rate.into()), ..Part::plain("", sound.samples) };
        Val::tuple([e.file_input(&reading, samples)?, Val::int(sound.rate)])
    }),
    builtin("read_frame(path)", |e, x| {
        let reading = Reading { path: e.readable(&x[0])?, encoding: None, decoder: Decoder::Frame };
        e.on_the_host("read_frame")?;
        if e.sources.frame_rate.is_some() || e.is_interactive {
            fail!("`read_frame` stands once in a program, which then runs once for each frame");
        }
        let (first, rate) = e.source.first_frame(&reading.path)?;
        e.sources.frame_rate = Some(rate);
        e.levels(&reading, Part::plain("", first))
    }),
    builtin("write(path, value, rate = none, bits = none)", write),
    builtin("write_frame(path, image, rate = none)", |e, x| {
        e.on_the_host("write_frame")?;
        let (image, rate) = (e.pixels(&x[1], DType::U8)?, e.rate(&x[2])?.or(e.sources.frame_rate));
        let action = Action::Frame { path: e.writable(&x[0])?, image: e.recorder.output(image), rate };
        Ok((e.perform(action), Val::None).1)
    }),
    builtin("show(image, path = none)", |e, x| {
        let image = e.on_the_host("show").and_then(|()| e.pixels(&x[0], DType::U8))?;
        let action = Action::Show { image: e.recorder.output(image), path: e.path(&x[1])? };
        Ok((e.perform(action), Val::None).1)
    }),
    builtin("plot(x, y = none, path = none, points = false)", |e, given| {
        e.on_the_host("plot")?;
        let lines = e.numbers(if given[1].is_none() { &given[0] } else { &given[1] })?;
        let lines = e.array(&lines)?;
        let shape = e.trace.shape(lines);
        let x = if given[1].is_none() {
            e.trace.iota(&shape[shape.len().saturating_sub(1)..], 0)?
        } else {
            e.array(&given[0])?
        };
        if e.trace.rank(x) != 1 || shape.len() > 2 || !shape.ends_with(&e.trace.shape(x)) {
            fail!("`plot` takes x as [N] and y as [N] or [lines, N], not {} and {}", e.trace.ty(x), e.trace.ty(lines));
        }
        let [x, lines] = [x, lines].map(|id| e.recorder.output(id));
        let action = Action::Plot { x, lines, path: e.path(&given[2])?, points: e.flag(&given[3])? };
        Ok((e.perform(action), Val::None).1)
    }),
];

impl Evaluator {
    fn fetch(&mut self, path: &Val, decoder: Decoder) -> Result<(Reading, Source)> {
        let path = self.readable(path)?;
        let source = self.source.fetch(&path, None)?;
        Ok((Reading { path, encoding: None, decoder }, source))
    }

    fn path(&mut self, value: &Val) -> Result<Option<String>> {
        (!value.is_none()).then(|| self.writable(value)).transpose()
    }

    fn encoding(&self, value: &Val) -> Result<Option<String>> {
        (!value.is_none()).then(|| self.string(value).map(|label| label.to_string())).transpose()
    }

    fn rate(&self, value: &Val) -> Result<Option<f64>> {
        let rate = value.as_f64().filter(|rate| (1e-3..1e9).contains(rate));
        if rate.is_some() || value.is_none() { Ok(rate) } else { Err(self.expected("a rate above 0", value)) }
    }

    /// An image's levels from 0 to 1.
    fn levels(&mut self, reading: &Reading, image: Part<'_>) -> Result<Val> {
        let dtype = image.data.dtype();
        self.sources.has_deep_image |= dtype == DType::U16;
        let input = self.file_input(reading, image)?;
        self.binary("/", &input, &Val::int(white(dtype)))
    }

    /// An image as `u8` or `u16`. Floats and truth values run from 0 to 1 and are clamped to that, `u16` runs to
    /// 65,535, and any other integer to the greatest of the result's type.
    pub(super) fn pixels(&mut self, image: &Val, dtype: DType) -> Result<Id> {
        let image = self.numbers(image)?;
        let own = self.promote(std::slice::from_ref(&image))?.0;
        if own == DType::U16 || own == dtype {
            return self.array(&image);
        } else if own.is_integer() {
            let levels = self.array(&image)?;
            let message = format!("a level lies outside 0 to {}; `clip` it, or make it a `u16`", white(dtype));
            self.require_inside(levels, &(white(dtype) + 1).into(), &message)?;
            return self.trace.cast(levels, dtype);
        }
        let (levels, trace) = (self.array_of(&image, DType::F32)?, &mut self.trace);
        let levels = trace.with(BinaryOp::Mul, levels, white(dtype))?;
        trace.one(Op::Unary(UnaryOp::Round), &[levels]).and_then(|whole| trace.cast(whole, dtype))
    }
}

/// The greatest level of an image.
fn white(dtype: DType) -> i64 {
    if dtype == DType::U16 { u16::MAX.into() } else { u8::MAX.into() }
}

fn read_array(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    let (path, doubles, encoding) = (e.readable(&x[0])?, e.flag(&x[1])?, e.encoding(&x[2])?);
    let source = e.source.fetch(&path, encoding.as_deref())?;
    let reading = Reading { path, encoding, decoder: Decoder::Array { doubles } };
    let mut input = |name: &str, data: Tensor| {
        let data = if data.dtype() == DType::F64 && !doubles { rounded(&data, DType::F32)? } else { data };
        e.file_input(&reading, Part::plain(name, data))
    };
    match flowg_io::parse(&source, &|_| None)? {
        Some(Contents::One(tensor)) => input("", tensor),
        Some(Contents::Named(all)) if all.iter().map(|(name, _)| name).eq(flowg_io::npy::COMPLEX_PARTS) => {
            let mut parts = all.into_iter().map(|(name, x)| input(&name, x)).collect::<Result<Vec<_>>>()?;
            Val::complex([parts.remove(0), parts.remove(0)])
        }
        Some(Contents::Named(all)) => Val::record(
            all.into_iter().map(|(name, x)| Ok((name.clone(), input(&name, x)?))).collect::<Result<Vec<_>>>()?,
        ),
        None => fail!("{}: it is no .npy, .npz, .safetensors, JSON or CSV file", source.name()),
    }
}

fn column_type(e: &Evaluator, value: &Val) -> Result<ColumnType> {
    match value {
        Val::DType(dtype) => Ok(ColumnType::Plain(*dtype)),
        Val::Text(name) if **name == *"text" => Ok(ColumnType::Text),
        Val::Text(name) if **name == *"date" => Ok(ColumnType::Date),
        Val::Text(name) if **name == *"time" => Ok(ColumnType::Time),
        _ => Err(e.expected("a type such as f32, or \"text\", \"date\" or \"time\"", value)),
    }
}

fn read_table(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    let setters = [Options::doubles, Options::decimal_comma, Options::day_first, Options::header, Options::total];
    let mut options = Options::new();
    for (set, value) in setters.into_iter().zip(&x[1..]).filter(|(_, value)| !value.is_none()) {
        options = set(options, e.flag(value)?);
    }
    if !x[6].is_none() {
        options = options.skip(e.integer(&x[6])?.try_into().map_err(|_| e.expected("a number of lines", &x[6]))?);
    }
    if !x[8].is_none() {
        let types = x[8].as_record().ok_or_else(|| e.expected("a record of types, as {zip: \"text\"}", &x[8]))?;
        for (name, wanted) in types.names.iter().zip(&types.members) {
            options = options.column_type(&**name, column_type(e, wanted)?);
        }
    }
    let (path, encoding) = (e.readable(&x[0])?, e.encoding(&x[7])?);
    let (table, name) = (e.source.table(&path, encoding.as_deref(), &options)?, e.sources.public(&path));
    let (reading, mut columns) = (Reading { path, encoding, decoder: Decoder::Columns(options) }, Vec::new());
    for column in table.columns() {
        let (data, labels) = cells(column)?;
        e.sources.strays.extend(column.why_text().map(|why| (labels.clone(), format!("{name}: {why}"))));
        let part = Part { labels, style: column.style().clone(), ..Part::plain(column.name(), data) };
        columns.push((column.name(), e.file_input(&reading, part)?));
    }
    Val::record(columns)
}

/// A PNG has 16 bits if the program asks for that, or has read such an image.
fn depth(e: &Evaluator, image: &Val, ending: &str, bits: Option<u16>) -> Result<DType> {
    let is_float = e.promote(std::slice::from_ref(image))?.0.is_float();
    match (bits, ending) {
        (Some(16), "png") => Ok(DType::U16),
        (None, "png") if is_float && e.sources.has_deep_image => Ok(DType::U16),
        (None | Some(8), _) => Ok(DType::U8),
        (Some(bits), _) => fail!("a .{ending} file cannot have {bits} bits"),
    }
}

/// Samples as the nearest that integers of so many bits hold. They must lie from -1 to 1.
fn quantized(e: &mut Evaluator, samples: &Val, bits: u16) -> Result<Val> {
    if ![8, 16, 24, 32].contains(&bits) {
        fail!("a sound has 8, 16, 24 or 32 bits, not {bits}");
    }
    let (samples, scale) = (e.floats(samples)?, 1i64 << (bits - 1));
    let (dtype, trace) =
        (if bits > 24 || e.trace.dtype(samples) == DType::F64 { DType::F64 } else { DType::F32 }, &mut e.trace);
    let samples = trace.cast(samples, dtype)?;
    let fits = trace.one(Op::Unary(UnaryOp::Abs), &[samples]).and_then(|size| trace.compare(CompareOp::Le, size, 1))?;
    let steps = trace.with(BinaryOp::Mul, samples, scale).and_then(|x| trace.one(Op::Unary(UnaryOp::Round), &[x]))?;
    let step = trace.literal(1.0 / scale as f64, dtype)?;
    let nearest =
        trace.with(BinaryOp::Min, steps, scale - 1).and_then(|steps| trace.binary(BinaryOp::Mul, steps, step))?;
    e.require(fits, &Val::Text("a sample lies outside -1 to 1, which integers cannot hold".into()))?;
    Ok(nearest.into())
}

fn write(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    e.on_the_host("write")?;
    let (path, value) = (e.writable(&x[0])?, e.on_device(&x[1])?);
    let bits = (!x[3].is_none()).then(|| e.integer(&x[3]).map(|bits| bits.try_into().unwrap_or(0))).transpose()?;
    let ending = extension(Path::new(&path));
    let value = match (&*ending, bits) {
        ("png" | "jpg" | "jpeg" | "gif", _) => e.pixels(&value, depth(e, &value, &ending, bits)?)?.into(),
        ("wav", Some(bits)) => quantized(e, &value, bits)?,
        (_, Some(_)) => fail!("`bits` is for PNG and WAV files"),
        _ if value.as_record().is_some() && !["npz", "safetensors"].contains(&&*ending) => value,
        _ => value.map_leaves(&mut |leaf| match e.without_null_integers(leaf)? {
            plain if plain.labels() == Labels::None => Ok(plain),
            _ => fail!("texts and dates are written in a record, to a table; `i32(x)` gives their codes or days"),
        })?,
    };
    let members = value.as_record().map_or(std::slice::from_ref(&value), |record| &record.members);
    if members.iter().any(Val::is_complex) && (ending != "npy" || value.as_record().is_some()) {
        fail!("a complex array is written to an .npy file of its own; `real` and `imag` give its parts");
    } else if !members.iter().all(|member| matches!(member, Val::Array(..)) || member.as_complex().is_some()) {
        return Err(e.expected("an array, or a record of arrays", &value));
    }
    let (styles, bits) = (value.arrays().into_iter().map(|id| e.style(id)).collect(), bits.or(e.sources.sound_bits));
    let action = Action::Write { path, value: e.datum(&value)?, rate: e.rate(&x[2])?, styles, bits };
    Ok((e.perform(action), Val::None).1)
}
