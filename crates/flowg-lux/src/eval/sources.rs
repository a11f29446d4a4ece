//! The files that a program reads, imports and writes, and the inputs that they fill.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use flowg_io::table::Style;
use flowg_io::url;
use flowg_ir::files::{destination, recording_inputs};
use flowg_ir::trace::Id;
use flowg_ir::{Bindings, DType, Dim, Op, Symbol, Tensor, Type};
use foldhash::{HashMap, HashSet};

use super::Evaluator;
use super::strings::Lookups;
use crate::array_ops::ArrayOps;
use crate::effects::{Decoder, Effects, Read};
use crate::fault::{Fault, Result, fail};
use crate::files::Span;
use crate::host::{digest, is_same_file, rounded, shape_of};
use crate::labels::{Labels, fingerprint};
use crate::text::Origin;
use crate::value::Val;

/// A shorter password or query could stand in any text by chance.
const SECRET_BYTES: usize = 4;
/// The same for one value in a query, which is as often a year or a format as a key.
const SECRET_VALUE_BYTES: usize = 8;
/// How many moves of its elements an array is followed through, back to its file.
const MAX_MOVES: usize = 64;
const DICTIONARY: &str = "host.texts";

/// An input, with its name.
pub(super) type Port = (String, Id);

/// What a program's files may vary in once it is compiled.
#[derive(Clone, Default)]
pub(crate) struct Openness {
    /// The symbol for each axis that is not fixed, by the axis's own name.
    pub(crate) symbols: BTreeMap<String, String>,
    pub(crate) texts: bool,
    /// Whether a column of `i64` that has no empty cell may get some.
    pub(crate) nulls: bool,
    /// Whether a run looks at every file, also at one of which only the shape, the names or the texts are used.
    pub(crate) checks_all: bool,
    /// Whether loops publish nothing, since no host of flowg's will watch the run.
    pub(crate) defers_prints: bool,
}

/// One call of a function that reads a file.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Reading {
    /// With its secrets.
    pub(crate) path: String,
    pub(crate) encoding: Option<String>,
    pub(crate) decoder: Decoder,
}

/// An array in a file.
pub(crate) struct Part<'a> {
    pub(crate) name: &'a str,
    pub(crate) data: Tensor,
    pub(crate) labels: Labels,
    pub(crate) style: Style,
    pub(crate) rate: Option<f64>,
}

impl<'a> Part<'a> {
    pub(crate) fn plain(name: &'a str, data: Tensor) -> Self {
        Self { name, data, labels: Labels::None, style: Style::default(), rate: None }
    }
}

#[derive(Clone)]
struct Input {
    reading: Reading,
    read: Read,
    data: Tensor,
    axes: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Sources {
    pub(super) openness: Openness,
    inputs: BTreeMap<Id, Input>,
    /// The same by their reading, their part and their element type.
    known: HashMap<(Reading, String, DType), Id>,
    names: HashSet<String>,
    /// Each path or URL that has been named, with what the compiled program calls it.
    paths: Vec<(String, String)>,
    /// The readings, and the parts of files with several arrays, whose axes have names.
    shapes: Vec<(Reading, String)>,
    /// The inputs for the codes of texts in the program, among open ones.
    codes: Vec<(Id, Vec<String>)>,
    pub(crate) lookups: Lookups,
    styles: HashMap<Id, Style>,
    /// The columns of floats in which NaN is an empty cell.
    pub(super) gaps: HashSet<Id>,
    /// The files that constants were computed from.
    frozen: HashSet<String>,
    /// The readings whose names of columns the program has asked for.
    listed: HashSet<Reading>,
    /// Whether it has asked for the different texts of a column.
    pub(crate) lists_texts: bool,
    imported: BTreeSet<PathBuf>,
    written: Vec<(String, Span)>,
    /// For each column that one stray cell made text, where that cell is.
    pub(crate) strays: Vec<(Labels, String)>,
    /// The rate of the video that is read.
    pub(crate) frame_rate: Option<f64>,
    /// Whether an image of 16 bits has been read, and the most bits of a sound.
    pub(crate) has_deep_image: bool,
    pub(crate) sound_bits: Option<u16>,
    /// Of the finished module: the axes of its files, and a URL whose secrets its effects hold.
    pub(crate) used_axes: Vec<(String, usize)>,
    pub(crate) leak: Option<String>,
    /// Whether it lacks inputs that [`Openness::checks_all`] would give it.
    pub(crate) skips_files: bool,
}

fn holds(value: &serde_json::Value, secret: &str) -> bool {
    match value {
        serde_json::Value::String(text) => text.contains(secret),
        serde_json::Value::Array(members) => members.iter().any(|member| holds(member, secret)),
        serde_json::Value::Object(members) => members.values().any(|member| holds(member, secret)),
        _ => false,
    }
}

impl Sources {
    pub(crate) fn new(openness: Openness, own: Option<PathBuf>) -> Self {
        Self { openness, imported: own.into_iter().collect(), ..Self::default() }
    }

    /// Forgets the inputs and the writes of the last run.
    pub(crate) fn restart(&mut self) {
        (self.inputs, self.known, self.names, self.frozen, self.written, self.lookups) = Default::default();
    }

    /// A text with stars for the secrets of any URL in it, and of those that were read.
    pub(crate) fn masked(&self, text: &str) -> String {
        let whole = || self.paths.iter().flat_map(|(path, _)| url::secrets(path));
        let values = whole().flat_map(|secret| secret.split('&')).filter_map(|pair| Some(pair.split_once('=')?.1));
        let secrets =
            whole().filter(|x| x.len() >= SECRET_BYTES).chain(values.filter(|x| x.len() >= SECRET_VALUE_BYTES));
        secrets.fold(url::masked(text), |text, secret| text.replace(secret, &"*".repeat(secret.len())))
    }

    /// What a compiled program calls a source. URLs that differ only in their secrets are numbered.
    pub(crate) fn public(&mut self, path: &str) -> String {
        if let Some((_, name)) = self.paths.iter().find(|(known, _)| known == path) {
            return name.clone();
        }
        let short = if url::secrets(path).is_empty() { path.into() } else { url::shortened(path) };
        let mut names = [short.clone()].into_iter().chain((2..).map(|number| format!("{short}#{number}")));
        let name = names.find(|name| self.paths.iter().all(|(_, taken)| taken != name)).expect("there are many");
        self.paths.push((path.into(), name.clone()));
        name
    }

    fn find_leak(&self, effects: &Effects) -> Option<String> {
        let mut secret = self.paths.iter().filter(|(path, _)| !url::secrets(path).is_empty()).peekable();
        secret.peek()?;
        let messages: Vec<_> = effects.checks.iter().map(|check| &check.message).collect();
        let said = serde_json::json!([effects.effects, effects.lines, messages, effects.codes, effects.steps]);
        let is_said = |path: &str| {
            let long = url::secrets(path).into_iter().filter(|secret| secret.len() >= SECRET_BYTES);
            long.chain([path]).any(|secret| holds(&said, secret))
        };
        secret.find(|(path, _)| is_said(path)).map(|(_, name)| name.clone())
    }

    pub(crate) fn has_f64(&self) -> bool {
        self.inputs.values().any(|input| input.data.dtype() == DType::F64)
    }

    /// The data of an input that a file fills, unless each run has another.
    pub(crate) fn data(&self, id: Id) -> Option<Tensor> {
        self.inputs.get(&id).filter(|input| input.read.decoder != Decoder::Frame).map(|input| input.data.clone())
    }

    /// The reading, the name and the data of an input that a table's column fills.
    pub(super) fn column(&self, id: Id) -> Option<(Reading, String, Tensor)> {
        let input = self.inputs.get(&id).filter(|input| matches!(input.reading.decoder, Decoder::Columns(_)))?;
        Some((input.reading.clone(), input.read.input.clone(), input.data.clone()))
    }

    /// Where the texts of an input come from, if they are open.
    pub(super) fn origin(&self, id: Id) -> Option<Origin> {
        let listed = self.codes.iter().find(|(own, _)| *own == id).map(|(_, texts)| Origin::Listed(texts.clone()));
        let input = self.inputs.get(&id).filter(|input| input.read.meaning == Some(Labels::OpenTexts));
        listed.or(input.map(|input| Origin::Column(input.read.input.clone())))
    }

    /// Notes that a constant has been computed from these inputs.
    pub(crate) fn freeze(&mut self, ids: impl IntoIterator<Item = Id>) {
        self.frozen.extend(ids.into_iter().filter_map(|id| Some(self.inputs.get(&id)?.reading.path.clone())));
    }

    /// Notes that the names of the tables that these arrays are columns of have been asked for.
    pub(crate) fn note_listing(&mut self, ids: &[Id]) {
        self.listed.extend(ids.iter().filter_map(|id| Some(self.inputs.get(id)?.reading.clone())));
    }

    /// What the sizes that are left open are now.
    pub(crate) fn open_sizes(&self) -> Bindings {
        let axes = self.inputs.values().flat_map(|input| input.axes.iter().zip(input.data.shape()));
        axes.filter_map(|(axis, &len)| Some((self.openness.symbols.get(axis)?, len as i64))).collect()
    }

    /// The names of the columns of each table whose result a new column would change.
    fn whole_tables(&self, needed: &BTreeSet<Id>) -> HashMap<Reading, Vec<String>> {
        let used = self.inputs.iter().filter(|(id, _)| needed.contains(id));
        let used: HashSet<_> = used.map(|(_, input)| (&input.reading, &input.read.part)).collect();
        let mut tables = HashMap::<_, Vec<_>>::default();
        for input in
            self.inputs.values().filter(|x| matches!(x.reading.decoder, Decoder::Columns(_)) && !x.read.is_cast)
        {
            tables.entry(&input.reading).or_default().push(input.read.part.clone());
        }
        tables.retain(|&reading, names| {
            self.listed.contains(reading) || names.iter().all(|name| used.contains(&(reading, name)))
        });
        tables.into_iter().map(|(reading, names)| (reading.clone(), names)).collect()
    }

    fn add(&mut self, id: Id, mut input: Input) {
        let name = std::mem::take(&mut input.read.input);
        let mut names = [name.clone()].into_iter().chain((2..).map(|number| format!("{name}:{number}")));
        input.read.input = names.find(|name| self.names.insert(name.clone())).expect("there are many");
        self.known.insert((input.reading.clone(), input.read.part.clone(), input.data.dtype()), id);
        self.inputs.insert(id, input);
    }

    /// The names of the axes of an array in a file. The columns of a table share theirs.
    fn axes(&mut self, reading: &Reading, part: &Part<'_>) -> Vec<String> {
        let is_table = matches!(reading.decoder, Decoder::Columns(_));
        let shape = (reading.clone(), if is_table { "" } else { part.name }.to_owned());
        let number = 1 + self.shapes.iter().position(|known| *known == shape).unwrap_or(self.shapes.len());
        self.shapes.extend((number > self.shapes.len()).then_some(shape));
        let name = |axis| if is_table { format!("file{number}_rows") } else { format!("file{number}_axis{axis}") };
        (0..part.data.shape().len()).map(name).collect()
    }
}

impl Evaluator {
    /// A file is read before the run, and written after it.
    fn refuse_stale(&self, path: &str) -> Result<()> {
        let Some((_, span)) = self.sources.written.iter().find(|(written, _)| is_same_file(written, path)) else {
            return Ok(());
        };
        let fault = Fault::new(format!("{path} is read after {} writes it", self.files.place(*span)));
        Err(fault.help("files are read before the run and written after it, so use the value that is written"))
    }

    /// The path or URL of a file that is about to be read.
    pub(crate) fn readable(&mut self, path: &Val) -> Result<String> {
        let path = self.string(path)?.to_string();
        self.sources.public(&path);
        self.refuse_stale(&path).map(|()| path)
    }

    /// The path of a file that is to be written.
    pub(crate) fn writable(&mut self, path: &Val) -> Result<String> {
        let path = self.string(path)?.to_string();
        if url::is_url(&path) {
            fail!("{}: a URL cannot be written", url::shortened(&path));
        } else if self.sources.imported.contains(&destination(Path::new(&path))) {
            fail!("{path}: writing there would overwrite the program, or what it imports");
        }
        self.sources.written.push((path.clone(), self.here));
        Ok(path)
    }

    /// Loads code or a model. No file that this reads may be written, before or after.
    pub(super) fn importing<T>(&mut self, load: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let (loaded, files) = recording_inputs(|| load(self));
        files.iter().try_for_each(|file| self.refuse_stale(&file.to_string_lossy()))?;
        self.sources.imported.extend(files);
        loaded
    }

    /// An input that the host fills from a file.
    pub(crate) fn file_input(&mut self, reading: &Reading, part: Part<'_>) -> Result<Val> {
        // Numerals in the order of their values have no place among texts in the order of their letters.
        let is_open = self.sources.openness.texts && matches!(&part.labels, Labels::Texts(texts) if texts.is_sorted());
        let is_open = is_open && !part.style.is_ordered();
        let labels = if is_open { Labels::OpenTexts } else { part.labels.clone() };
        let is_column = matches!(reading.decoder, Decoder::Columns(_));
        let is_whole = is_column && labels == Labels::None && part.data.dtype() == DType::I64;
        let labels = if is_whole && self.sources.openness.nulls { Labels::Integers(DType::I64) } else { labels };
        let after = self.recorder.effects.effects.len();
        if let Some(id) = self.sources.known.get(&(reading.clone(), part.name.into(), part.data.dtype())) {
            self.sources.inputs.entry(*id).and_modify(|input| input.read.after = after);
            return Ok(Val::Array(*id, labels));
        }
        let (axes, mut shape) = (self.sources.axes(reading, &part), Vec::new());
        for (axis, &len) in axes.iter().zip(part.data.shape()) {
            shape.push(match self.sources.openness.symbols.get(axis) {
                Some(symbol) => self.trace.module_mut().add_symbol(Symbol::new(symbol, 0, None)?)?,
                None => Dim::from(len),
            });
        }
        let (id, source) = (self.trace.given(Type::new(part.data.dtype(), shape)), self.sources.public(&reading.path));
        let read = Read {
            input: [&source, part.name].join(":").trim_end_matches(':').into(),
            is_withheld: !url::secrets(&reading.path).is_empty(),
            source,
            encoding: reading.encoding.clone(),
            part: part.name.into(),
            decoder: reading.decoder.clone(),
            labels: fingerprint(&labels),
            meaning: Some(labels.clone()).filter(|labels| !matches!(labels, Labels::Texts(_))),
            is_cast: false,
            after,
            rate: part.rate,
            digest: None,
            columns: None,
            is_shape: false,
        };
        let is_compiled = self.sources.openness.checks_all;
        let are_floats = is_column && part.data.dtype().is_float();
        if are_floats && (is_compiled || part.data.to_f64().iter().any(|value| value.is_nan())) {
            self.sources.gaps.insert(id);
        }
        self.sources.styles.insert(id, if is_compiled { part.style.for_any_cells() } else { part.style });
        self.sources.add(id, Input { reading: reading.clone(), read, data: part.data, axes });
        Ok(Val::Array(id, labels))
    }

    /// Floats from a file in a narrower type, rounded by the host so that the device need not have their own.
    pub(super) fn rounded_by_host(&mut self, id: Id, dtype: DType, moves: usize) -> Result<Option<Id>> {
        if let Some(input) = self.sources.inputs.get(&id) {
            if let Some(&known) = self.sources.known.get(&(input.reading.clone(), input.read.part.clone(), dtype)) {
                return Ok(Some(known));
            }
            let read = Read { input: format!("{}:{dtype}", input.read.input), is_cast: true, ..input.read.clone() };
            let input = Input { read, data: rounded(&input.data, dtype)?, ..input.clone() };
            let own = self.trace.given(self.trace.ty(id).with_dtype(dtype));
            self.sources.add(own, input);
            if self.sources.gaps.contains(&id) {
                self.sources.gaps.insert(own);
            }
            return Ok(Some(own));
        }
        let is_move = |op: &Op| matches!(op, Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. } | Op::Gather);
        // Doing a move again in a body would do it at each iteration.
        let node = self.trace.node(id).filter(|node| is_move(&node.op) && self.trace.is_local(id) && moves < MAX_MOVES);
        let Some((op, mut operands)) = node.map(|node| (node.op.clone(), node.operands.clone())) else {
            return Ok(None);
        };
        let Some(source) = self.rounded_by_host(operands[0], dtype, moves + 1)? else { return Ok(None) };
        operands[0] = source;
        self.trace.one(op, &operands).map(Some)
    }

    /// How a file stored the column that an array's elements were taken from.
    pub(crate) fn style(&self, id: Id) -> Style {
        let mut pending = vec![id];
        for _ in 0..MAX_MOVES {
            let Some(id) = pending.pop() else { break };
            if let Some(style) = self.sources.styles.get(&id) {
                return style.clone();
            }
            let Some(node) = self.trace.node(id).filter(|node| node.results[0] == id) else { continue };
            pending.extend(match node.op {
                Op::Reshape(_) | Op::Slice { .. } | Op::Gather | Op::Sort { .. } | Op::Scatter(_) => {
                    &node.operands[..1]
                }
                Op::Concat { .. } => &node.operands[..1],
                Op::Select => &node.operands[1..],
                _ => &[],
            });
        }
        Style::default()
    }

    /// Notes that NaN among these floats is an empty cell.
    pub(crate) fn with_gaps(&mut self, id: Id) -> Id {
        self.sources.gaps.insert(id);
        id
    }

    /// Whether a vector of floats is computed row by row from a column that may have empty cells.
    pub(crate) fn has_gaps(&self, id: Id) -> bool {
        let (mut pending, mut seen) = (vec![id], HashSet::default());
        while let Some(id) = pending.pop().filter(|_| !self.sources.gaps.is_empty()) {
            if self.trace.rank(id) != 1 || !self.trace.dtype(id).is_float() || !seen.insert(id) {
                continue;
            } else if self.sources.gaps.contains(&id) {
                return true;
            }
            let Some(node) = self.trace.node(id) else { continue };
            pending.extend(match node.op {
                Op::Reshape(_) | Op::Slice { .. } | Op::Gather | Op::Sort { .. } | Op::Scan { .. } => {
                    &node.operands[..1]
                }
                Op::Unary(_) | Op::Binary(_) | Op::Cast(_) | Op::Select => &node.operands[..],
                Op::Concat { .. } | Op::Pad { .. } | Op::Scatter(_) => &node.operands[..],
                _ => &[],
            });
        }
        false
    }

    /// Keeps what is known of a value whose computation is about to be forgotten.
    pub(crate) fn remember(&mut self, id: Id) {
        self.interval(id);
        if self.has_gaps(id) {
            self.sources.gaps.insert(id);
        }
        let style = self.style(id);
        self.sources.styles.insert(id, style);
    }

    /// The input that gives some texts of the program their codes among the open ones.
    pub(super) fn open_codes(&mut self, texts: &[String]) -> Id {
        let known = self.sources.codes.iter().find(|(_, own)| own == texts).map(|(id, _)| *id);
        known.unwrap_or_else(|| {
            self.sources.codes.push_mut((self.trace.given(Type::new(DType::I32, [texts.len()])), texts.into())).0
        })
    }

    /// The inputs by which a run sees what the `needed` ones do not show of the files: other shapes, and listed texts.
    fn witnesses(&mut self, needed: &BTreeSet<Id>) -> Result<Vec<(Id, Input)>> {
        let Sources { inputs, lists_texts, .. } = &self.sources;
        let is_listed = |input: &Input| *lists_texts && input.read.meaning.is_none();
        let shown = inputs.iter().filter(|(id, input)| needed.contains(id) || is_listed(input));
        let (mut axes, mut witnesses) = (shown.map(|(_, input)| &input.axes).collect::<HashSet<_>>(), Vec::new());
        for (&id, input) in inputs.iter().filter(|(id, x)| !needed.contains(id) && x.read.decoder != Decoder::Frame) {
            if is_listed(input) {
                witnesses.push((id, input.clone()));
            } else if !input.axes.is_empty() && axes.insert(&input.axes) {
                let name = format!("{}:shape", input.read.input);
                let read = Read { input: name, is_shape: true, meaning: Some(Labels::None), ..input.read.clone() };
                let ty = Type::new(DType::U8, [self.trace.shape(id), vec![0.into()]].concat());
                witnesses.push((self.trace.given(ty), Input { read, data: shape_of(&input.data)?, ..input.clone() }));
            }
        }
        Ok(witnesses)
    }

    /// The inputs that the host fills and a run needs, and the data of those that come from files.
    pub(super) fn host_inputs(&mut self, needed: &BTreeSet<Id>) -> Result<(Vec<Port>, Vec<Tensor>)> {
        let (witnesses, mut tables) = (self.witnesses(needed)?, self.sources.whole_tables(needed));
        let (sources, effects) = (&mut self.sources, &mut self.recorder.effects);
        sources.skips_files = !witnesses.is_empty() && !sources.openness.checks_all;
        let witnesses = witnesses.iter().map(|(id, input)| (id, input)).filter(|_| sources.openness.checks_all);
        let (mut inputs, mut data, mut axes, mut digests) = (Vec::new(), Vec::new(), Vec::new(), HashMap::default());
        for path in &sources.frozen {
            digests.insert(path, digest(&self.source.fetch(path, None)?));
        }
        for (&id, input) in sources.inputs.iter().filter(|(id, _)| needed.contains(id)).chain(witnesses) {
            let (digest, columns) = (digests.get(&input.reading.path).cloned(), tables.remove(&input.reading));
            effects.reads.push(Read { digest, columns, ..input.read.clone() });
            inputs.push((input.read.input.clone(), id));
            data.push(input.data.clone());
            axes.extend(input.axes.iter().cloned().zip(input.data.shape().iter().copied()));
        }
        // The rows of tables come first, since they are the likeliest to change.
        axes.sort_by_key(|(axis, _)| (!axis.ends_with("rows"), axis.len(), axis.clone()));
        axes.dedup();
        let is_symbol = |axis: &String| sources.openness.symbols.get(axis) == Some(axis);
        effects.sizes =
            axes.iter().filter(|(axis, _)| is_symbol(axis)).map(|(x, len)| (x.clone(), *len as i64)).collect();
        for (id, texts) in sources.codes.iter().filter(|(id, _)| needed.contains(id)) {
            let name = format!("{DICTIONARY}.{}", effects.codes.len());
            effects.codes.push((name.clone(), texts.clone()));
            inputs.push((name, *id));
        }
        let (steps, lookups) = sources.lookups.needed(needed);
        let lengths: BTreeSet<_> = lookups.iter().map(|(_, id)| self.trace.shape(*id)[0].to_string()).collect();
        effects.sizes.extend(lengths.into_iter().map(|symbol| (symbol, 1)));
        (effects.steps, inputs) = (steps, [inputs, lookups].concat());
        let reads_texts = effects.reads.iter().any(|read| read.meaning == Some(Labels::OpenTexts));
        if reads_texts || !effects.codes.is_empty() || !effects.steps.is_empty() {
            let symbol = Symbol::new("file_texts", 0, None)?;
            effects.sizes.push((symbol.name().into(), 1));
            effects.dictionary = Some(DICTIONARY.into());
            let len = self.trace.module_mut().add_symbol(symbol)?;
            inputs.push((DICTIONARY.into(), self.trace.given(Type::new(DType::U8, [len]))));
        }
        (sources.leak, sources.used_axes) = (sources.find_leak(effects), axes);
        Ok((inputs, data))
    }
}
