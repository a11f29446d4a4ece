//! What a run has to tell the host: text to print, data to write, and checks that failed.

use flowg_ir::trace::{Id, Trace};
use flowg_ir::{BinaryOp, Combiner, CompareOp, DType, Dim, Op, ReduceOp, UnaryOp};

use super::Evaluator;
use super::expression::known_text;
use crate::array_ops::ArrayOps;
use crate::effects::{Action, Check, Datum, Effect, Effects, LOG_WORDS, Line, NO_FAILURE};
use crate::fault::{Fault, Result, fail};
use crate::host::FORMATTED;
use crate::labels::Labels;
use crate::value::{Access, Bracket, Val, Variable};

/// The most elements in one line of the log.
const LINE_ELEMENTS: i64 = 256;

/// The start of some code, without its texts and comments. Those may hold secrets, and it is compiled in.
fn excerpt(code: &str) -> String {
    let line = code.lines().next().unwrap_or_default();
    let (before, rest) = line.split_at(line.find(['"', '#']).unwrap_or(line.len()));
    let after = rest.rsplit_once('"').filter(|_| line == code && !rest.contains('#')).map_or("", |(_, after)| after);
    let texts = if rest.starts_with('"') { "\"...\"" } else { "" };
    [before, texts, after].concat().trim_end().chars().take(80).collect()
}

pub(crate) struct Recorder {
    pub(crate) effects: Effects,
    /// The outputs that effects name, which follow the results of `main`.
    pub(crate) outputs: Vec<Id>,
    places: foldhash::HashMap<Id, usize>,
    /// The number of the first check that has failed.
    pub(crate) failure: Variable,
    pub(super) log: Variable,
    /// How many words were meant for the log.
    pub(super) logged: Variable,
    /// How many loops on the device enclose the code at hand.
    pub(super) loops: usize,
    /// The row, column or tab of the window that the code at hand fills.
    pub(crate) group: Option<usize>,
}

impl Recorder {
    pub(crate) fn new(trace: &mut Trace) -> Result<Self> {
        let (zero, none) = (trace.literal(0, DType::I32)?, trace.literal(NO_FAILURE, DType::I32)?);
        let empty = trace.broadcast(zero, &[LOG_WORDS.into()])?;
        let [failure, log, logged] = [none, empty, zero].map(|id| Variable::new("", id.into(), Access::Fixed));
        Ok(Self {
            effects: Effects::default(),
            outputs: vec![],
            places: Default::default(),
            failure,
            log,
            logged,
            loops: 0,
            group: None,
        })
    }

    /// Forgets the last run.
    pub(crate) fn restart(&mut self, trace: &mut Trace) -> Result<()> {
        let fresh = Self::new(trace)?;
        self.variables().iter().zip(fresh.variables()).for_each(|(own, fresh)| own.set(fresh.get()));
        (self.effects, self.outputs, self.places) = Default::default();
        Ok(())
    }

    pub(crate) fn variables(&self) -> Vec<Variable> {
        vec![self.failure.clone(), self.log.clone(), self.logged.clone()]
    }

    pub(crate) fn output(&mut self, id: Id) -> usize {
        *self.places.entry(id).or_insert_with(|| {
            self.outputs.push(id);
            self.outputs.len() - 1
        })
    }

    /// Adds the outputs that every effect may need.
    pub(crate) fn finish(&mut self, trace: &Trace) {
        self.effects.failure = trace.uniform(self.failure.id()).is_none().then(|| self.output(self.failure.id()));
        self.effects.log =
            (!self.effects.lines.is_empty()).then(|| [self.log.id(), self.logged.id()].map(|id| self.output(id)));
    }
}

impl Evaluator {
    /// A value for the host, with `number` giving each array its number.
    fn datum_with(&mut self, value: &Val, number: &mut dyn FnMut(&mut Self, Id) -> Result<usize>) -> Result<Datum> {
        Ok(match value {
            Val::Float(value) if value.is_finite() => Datum::Number(*value),
            _ if let Some(text) = known_text(value, None) => Datum::Text(text),
            Val::Int(_) => {
                Datum::Array(self.array_of(value, DType::I64).and_then(|id| number(self, id))?, Labels::None)
            }
            Val::Array(..) | Val::Range(_) => {
                Datum::Array(self.raw(value).and_then(|id| number(self, id))?, value.labels())
            }
            Val::Message(pieces) => {
                // Text that doubles at each step must not outgrow memory before the steps run out.
                self.steps += 16 * pieces.len();
                self.step()?;
                let pieces = pieces.iter().map(|(piece, decimals)| Ok((self.datum_with(piece, number)?, *decimals)));
                Datum::Message(pieces.collect::<Result<_>>()?)
            }
            _ if let [Some(Val::Text(spec)), Some(shown)] = FORMATTED.map(|name| value.field(name)) => {
                Datum::Formatted(spec.to_string(), self.datum_with(shown, number)?.into())
            }
            Val::Group(group) => {
                let members =
                    group.members.iter().map(|member| self.datum_with(member, number)).collect::<Result<Vec<_>>>()?;
                match group.bracket {
                    Bracket::List => Datum::List(members),
                    Bracket::Tuple => Datum::Tuple(members),
                    Bracket::Complex => Datum::Complex(members),
                    Bracket::Record => {
                        Datum::Record(group.names.iter().map(ToString::to_string).zip(members).collect())
                    }
                }
            }
            Val::Poison => return Err(Fault::echo()),
            _ => Datum::Text(self.describe(value)),
        })
    }

    pub(crate) fn datum(&mut self, value: &Val) -> Result<Datum> {
        self.datum_with(value, &mut |evaluator, id| Ok(evaluator.recorder.output(id)))
    }

    /// Refuses to go on in a branch or a loop that runs on the device.
    pub(crate) fn on_the_host(&self, name: &str) -> Result<()> {
        if self.trace.is_top() {
            return Ok(());
        }
        let fault = Fault::new(format!("`{name}` cannot stand in a branch or a loop that runs on the device"));
        Err(fault.help("move it after the loop, or loop over `unroll(0..n)`"))
    }

    pub(crate) fn perform(&mut self, action: Action) {
        let recorder = &mut self.recorder;
        let logged = (!recorder.effects.lines.is_empty()).then(|| recorder.output(recorder.logged.id()));
        recorder.effects.effects.push(Effect {
            action,
            checks: recorder.effects.checks.len(),
            logged,
            is_widget: false,
        });
    }

    pub(crate) fn print(&mut self, value: &Val) -> Result<()> {
        if self.maps > 0 {
            return Err(Fault::new("a map cannot print").help("let it give the value, and print that"));
        } else if !self.trace.is_top() {
            // A line that follows a failed check is not logged.
            let is_sound = self.trace.compare(CompareOp::Eq, self.recorder.failure.id(), NO_FAILURE)?;
            let start = self.recorder.logged.id();
            return self.log(value, is_sound).and_then(|_| self.publish_log(start, is_sound));
        }
        self.datum(value).map(|text| self.perform(Action::Print(text)))
    }

    /// Adds the vectors of 32-bit words that hold an array, and gives the type that the host takes them for.
    pub(super) fn logged_words(&mut self, id: Id, words: &mut Vec<Id>) -> Result<(DType, Vec<usize>)> {
        let (ty, trace) = (self.trace.ty(id).clone(), &mut self.trace);
        let word = if ty.dtype().is_float() && ty.dtype().bytes() <= 4 { DType::F32 } else { ty.dtype() };
        let flat = trace.flat(id).and_then(|flat| trace.cast(flat, word))?;
        let bits = match word.bytes() {
            _ if !word.is_float() => flat,
            4 => trace.one(Op::Bitcast(DType::I32), &[flat])?,
            _ => trace.one(Op::Bitcast(DType::I64), &[flat])?,
        };
        words.push(trace.cast(bits, DType::I32)?);
        if word.bytes() == 8 {
            words.push(trace.with(BinaryOp::Shr, bits, 32).and_then(|high| trace.cast(high, DType::I32))?);
        }
        Ok((word, ty.eval(&Default::default())?))
    }

    /// Appends a line to the log if a condition holds, and gives the line's number.
    fn log(&mut self, value: &Val, condition: Id) -> Result<usize> {
        let (number, mut arrays) = (self.recorder.effects.lines.len(), Vec::new());
        let first = self.trace.literal(number as i64, DType::I32)?;
        let mut words = vec![self.trace.reshape(first, &[1.into()])?];
        let text = self.datum_with(value, &mut |e, id| {
            let ty = e.trace.ty(id);
            if ty.elements().as_const().is_none_or(|count| count > LINE_ELEMENTS) {
                fail!("a branch or a loop prints arrays of up to {LINE_ELEMENTS} elements, not {ty}");
            }
            arrays.push(e.logged_words(id, &mut words)?);
            Ok(arrays.len() - 1)
        })?;
        self.recorder.effects.lines.push(Line { text, arrays });
        let (trace, start) = (&mut self.trace, self.recorder.logged.id());
        let words = trace.one(Op::Concat { axis: 0 }, &words)?;
        let count = trace.ty(words).elements();
        let places =
            trace.iota(std::slice::from_ref(&count), 0).and_then(|steps| trace.binary(BinaryOp::Add, steps, start))?;
        // What is written and not counted is overwritten by the next line.
        let end =
            trace.with(BinaryOp::Add, start, count).and_then(|end| trace.with(BinaryOp::Min, end, i32::MAX / 2))?;
        self.recorder.logged.set(trace.select(condition, end, start)?);
        self.recorder.log.set(trace.one(Op::Scatter(Combiner::Replace), &[self.recorder.log.id(), words, places])?);
        Ok(number)
    }

    /// Makes the run fail with a message unless all of a condition holds.
    pub(crate) fn require(&mut self, holds: Id, message: &Val) -> Result<()> {
        self.check(holds, message, false)
    }

    pub(crate) fn check(&mut self, mut holds: Id, message: &Val, is_request: bool) -> Result<()> {
        if self.trace.rank(holds) > 0 {
            holds = self
                .trace
                .flat(holds)
                .and_then(|flat| self.trace.one(Op::Reduce { op: ReduceOp::Min, axis: 0 }, &[flat]))?;
        }
        let (message, line) = match message {
            Val::Message(_) if self.maps > 0 => fail!("in a map, a message cannot show arrays"),
            Val::Message(_) if !self.trace.is_top() => {
                let fails = self.trace.one(Op::Unary(UnaryOp::Not), &[holds])?;
                (Datum::Text(String::new()), Some(self.log(message, fails)?))
            }
            _ => (self.datum(message)?, None),
        };
        let number = self.add_check(message, line, is_request);
        let (own, none) = (self.trace.literal(number, DType::I32)?, self.trace.literal(NO_FAILURE, DType::I32)?);
        let failed = self.trace.select(holds, none, own)?;
        self.note_failure(failed)
    }

    /// Makes the run fail with the message that `failure` numbers, unless that is [`NO_FAILURE`].
    pub(super) fn require_none_of(&mut self, failure: Id, messages: impl Iterator<Item = String>) -> Result<()> {
        let first = self.recorder.effects.checks.len();
        messages.for_each(|message| _ = self.add_check(Datum::Text(message), None, false));
        let (holds, own) =
            (self.trace.compare(CompareOp::Eq, failure, NO_FAILURE)?, self.trace.with(BinaryOp::Add, failure, first)?);
        let failed = self.trace.select(holds, failure, own)?;
        self.note_failure(failed)
    }

    /// Lists a check at the present place, and gives its number.
    fn add_check(&mut self, message: Datum, line: Option<usize>, is_request: bool) -> i64 {
        let place = format!("{}: `{}`", self.files.place(self.here), excerpt(self.files.text(self.here)));
        self.recorder.effects.checks.push(Check { place, message, line, is_request });
        self.recorder.effects.checks.len() as i64 - 1
    }

    /// Folds the number of a check that may have failed into the run's word.
    fn note_failure(&mut self, failed: Id) -> Result<()> {
        let (earlier, none) = (self.recorder.failure.id(), self.trace.literal(NO_FAILURE, DType::I32)?);
        self.recorder.failure.set(if earlier == none {
            failed
        } else {
            self.trace.binary(BinaryOp::Min, earlier, failed)?
        });
        Ok(())
    }

    /// Makes the run fail if a size is negative. If the compiler can tell, it does.
    pub(crate) fn require_size(&mut self, size: &Dim, message: &str) -> Result<()> {
        if size.as_const().is_some_and(|size| size < 0) {
            fail!("{message}");
        } else if size.lower_bound() >= Some(0) || self.is_trusted {
            return Ok(());
        }
        let size = self.trace.size(size, DType::I64)?;
        let holds = self.trace.compare(CompareOp::Ge, size, 0)?;
        self.require(holds, &Val::Text(message.into()))
    }
}
