//! Stages: functions whose result is a message with a header, and which a regulator may watch.

use flowg_ir::trace::{Id, Trace};
use flowg_ir::{BinaryOp, DType, Op, ReduceOp, State, StateId, Type, UnaryOp};
use foldhash::HashMap;

use super::Evaluator;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, fail};
use crate::files::Span;
use crate::host::{METRIC_WORDS, Status};
use crate::syntax::tree::{Function, Name, Role, Statement};
use crate::value::{Access, Val, Variable};
use crate::window::{Slot, Stage};

/// From so many elements on, reading an outbox a second time costs more than another dispatch.
const LARGE_OUTBOX: i64 = 1 << 22;

struct Watched {
    /// That of its latest run.
    header: Variable,
    runs: Variable,
    slot: StateId,
}

pub(crate) struct Stages {
    /// Whether the innermost loop is to end after this iteration.
    pub(crate) stopping: Variable,
    /// The gravest status, and the fullest bounded array, of the stage at hand.
    status: Variable,
    pub(crate) fill: Variable,
    /// The stages that enclose the code at hand.
    open: Vec<Name>,
    watched: HashMap<Span, Watched>,
    awake: HashMap<Span, Variable>,
    /// The header of each regulated outbox, by its arrays.
    outboxes: HashMap<Vec<Id>, Val>,
}

impl Stages {
    pub(crate) fn new(trace: &mut Trace) -> Result<Self> {
        let [stopping, status, fill] = [DType::Bool, DType::I32, DType::F32]
            .map(|dtype| trace.literal(0, dtype).map(|id| Variable::new("", id.into(), Access::Fixed)));
        let (open, watched, awake, outboxes) = Default::default();
        Ok(Self { stopping: stopping?, status: status?, fill: fill?, open, watched, awake, outboxes })
    }

    pub(crate) fn restart(&mut self, trace: &mut Trace) -> Result<()> {
        self.variables().iter().zip(Self::new(trace)?.variables()).for_each(|(own, fresh)| own.set(fresh.get()));
        self.outboxes.clear();
        Ok(())
    }

    pub(crate) fn variables(&self) -> Vec<Variable> {
        vec![self.stopping.clone(), self.status.clone(), self.fill.clone()]
    }

    /// What the names of its dispatches start with.
    pub(super) fn prefix(&self) -> String {
        self.open.iter().map(|name| format!("{name} ")).collect()
    }
}

impl Evaluator {
    /// Sets aside what a stage needs before any loop can run it.
    pub(super) fn prepare_stage(&mut self, function: &Function) -> Result<()> {
        let Role::Stage { dormant, rule } = &function.role else { return Ok(()) };
        let window = &mut self.recorder.effects.window;
        window.stages.push(Stage { name: function.name.to_string(), slot: dormant.then_some(window.slots.len()) });
        if *dormant {
            window.slots.push(Slot::of_control(&function.name, DType::Bool));
            let awake = if self.is_interactive {
                self.lasting(Val::Bool(false))
            } else {
                self.control(&function.name, &Val::Bool(false))?
            };
            self.stages.awake.insert(function.span, awake);
        }
        if rule.is_some() && self.source.regulates {
            if self.recorder.effects.stages.iter().any(|known| *known == *function.name) {
                fail!("there is already a regulated stage `{}`", function.name);
            }
            self.recorder.effects.stages.push(function.name.to_string());
            let (ty, zero) = (Type::new(DType::I32, [METRIC_WORDS]), self.trace.literal(0, DType::I32)?);
            let slot = self.trace.module_mut().add_state(format!("{}{}", State::METRICS, function.name), ty);
            let header = Variable::new("header", self.measured_header(&Val::None, zero, zero, None)?, Access::Fixed);
            let runs = self.zero_state(&format!("{}.runs", function.name), &zero.into())?;
            self.globals.push(header.clone());
            self.stages.watched.insert(function.span, Watched { header, runs, slot });
        }
        Ok(())
    }

    pub(super) fn stage(&mut self, function: &Function, dormant: bool, rule: Option<&[Statement]>) -> Result<Val> {
        if self.maps > 0 {
            fail!("a map cannot run the stage `{}`", function.name);
        }
        let parameter = |name: &Name| self.scope.find(name).expect("parameters are in scope").get();
        let inbox = function.parameters.first().map_or(Val::None, |first| parameter(&first.name));
        self.stages.open.push(function.name.clone());
        let mut run = |e: &mut Self| match rule.filter(|_| e.stages.watched.contains_key(&function.span)) {
            Some(rule) => e.regulated(function, &inbox, rule),
            None => e.block(&function.body),
        };
        let outbox = match self.stages.awake.get(&function.span).filter(|_| dormant).map(Variable::get) {
            Some(awake) => {
                self.choose(&awake, &Default::default(), &mut run, &mut |_| Ok(inbox.clone())).map_err(|fault| {
                    if fault.0.span.is_some() {
                        fault
                    } else {
                        fault.help("while it sleeps, a stage passes its inbox on")
                    }
                })
            }
            None => run(self),
        };
        self.stages.open.pop();
        outbox
    }

    /// The device's clock, read once a message is complete.
    fn clock(&mut self, message: &Val, otherwise: Id) -> Result<Id> {
        let has_elements = |id: &Id| self.trace.ty(*id).elements().as_const() > Some(0);
        let last = message.arrays().into_iter().filter(has_elements).max().unwrap_or(otherwise);
        let (first, rank) = (self.trace.literal(0, DType::I32)?, self.trace.rank(last));
        let element = if rank == 0 { last } else { self.trace.gather(last, &vec![first; rank])? };
        self.trace.one(Op::Clock, &[element]).and_then(|ticks| self.trace.cast(ticks, DType::I32))
    }

    /// Pairs of vectors: one that has an array's norm, and one whose maximum is its greatest magnitude.
    fn magnitudes(&mut self, array: Id) -> Result<Vec<[Id; 2]>> {
        let (mut rest, mut pairs) = (self.trace.flat(array)?, Vec::new());
        if self.maps == 0 && self.trace.ty(rest).elements().as_const() >= Some(LARGE_OUTBOX) {
            let parts = self.call_library("_partial_sizes", [rest.into()])?.arrays();
            pairs.push([parts[0], parts[1]]);
            rest = parts[2];
        }
        if self.trace.ty(rest).elements().as_const() != Some(0) {
            let values = self.trace.cast(rest, self.float)?;
            pairs.push([values, self.trace.one(Op::Unary(UnaryOp::Abs), &[values])?]);
        }
        Ok(pairs)
    }

    /// The norm and the greatest magnitude of all arrays in a message. The squares are scaled, so as not to overflow.
    fn sizes_of(&mut self, message: &Val) -> Result<[Id; 2]> {
        let pairs = message.arrays().into_iter().map(|array| self.magnitudes(array)).collect::<Result<Vec<_>>>()?;
        let (pairs, zero) = (pairs.concat(), self.trace.literal(0, self.float)?);
        if pairs.is_empty() {
            return Ok([zero; 2]);
        }
        let (mut greatest, mut total) = (zero, zero);
        for &[_, sizes] in &pairs {
            let most = self.trace.one(Op::Reduce { op: ReduceOp::Max, axis: 0 }, &[sizes])?;
            greatest = self.trace.binary(BinaryOp::Max, greatest, most)?;
        }
        let (scale, trace) = (self.call_library("_scale_for_squares", [greatest.into()])?.arrays()[0], &mut self.trace);
        for &[values, _] in &pairs {
            let scaled = trace.binary(BinaryOp::Mul, values, scale)?;
            let squares = trace.binary(BinaryOp::Mul, scaled, scaled)?;
            let sum = trace.one(Op::Reduce { op: ReduceOp::Sum, axis: 0 }, &[squares])?;
            total = trace.binary(BinaryOp::Add, total, sum)?;
        }
        let root = trace.one(Op::Unary(UnaryOp::Sqrt), &[total])?;
        Ok([trace.binary(BinaryOp::Div, root, scale)?, greatest])
    }

    fn measured_header(&mut self, message: &Val, ticks: Id, status: Id, fill: Option<Id>) -> Result<Val> {
        let ([norm, max_abs], zero) = (self.sizes_of(message)?, self.trace.literal(0, DType::F32)?);
        let fields = [
            ("norm", norm),
            ("max_abs", max_abs),
            ("ticks", ticks),
            ("status", status),
            ("fill", fill.unwrap_or(zero)),
        ];
        Val::record(fields.map(|(name, id)| (name, id.into())))
    }

    fn regulated(&mut self, function: &Function, inbox: &Val, rule: &[Statement]) -> Result<Val> {
        let Watched { header, runs, slot } = &self.stages.watched[&function.span];
        let (latest, runs, slot) = (header.clone(), runs.clone(), *slot);
        let own = [self.stages.status.clone(), self.stages.fill.clone()];
        let outer = own.each_ref().map(Variable::id);
        for variable in &own {
            variable.set(self.trace.literal(0, self.trace.dtype(variable.id()))?);
        }
        let start = self.clock(inbox, runs.id())?;
        let outbox = self.block(&function.body).and_then(|outbox| self.on_device(&outbox))?;
        let ticks = self.clock(&outbox, start).and_then(|end| self.trace.binary(BinaryOp::Sub, end, start))?;
        self.assume(ticks, super::Interval::of_type(DType::U16).counting());
        let header = self.measured_header(&outbox, ticks, own[0].id(), Some(own[1].id()))?;

        let scope = self.scope.inner();
        scope.declare("header", header.clone(), Access::Fixed);
        let outbox = scope.declare("outbox", outbox, Access::Mutable(0));
        self.within(scope, |evaluator| evaluator.block(rule))?;

        let mut fields = header.arrays();
        fields[3] = own[0].id();
        let mut updated = fields.iter().copied();
        latest.set(header.map_arrays(|id| Ok(updated.next().unwrap_or(id)))?);
        runs.set(self.trace.with(BinaryOp::Add, runs.id(), 1)?);
        self.publish(slot, [vec![runs.id()], fields].concat())?;
        for (variable, outer) in own.iter().zip(outer) {
            variable.set(self.trace.binary(BinaryOp::Max, outer, variable.id())?);
        }
        self.stages.outboxes.insert(outbox.get().arrays(), latest.get());
        Ok(outbox.get())
    }

    /// The last word is the sum of the others, by which the host knows a reading that a write has torn.
    fn publish(&mut self, slot: StateId, mut words: Vec<Id>) -> Result<()> {
        let trace = &mut self.trace;
        for word in &mut words {
            if trace.dtype(*word).is_float() {
                *word =
                    trace.cast(*word, DType::F32).and_then(|single| trace.one(Op::Bitcast(DType::I32), &[single]))?;
            }
        }
        words.push(words[1..].iter().try_fold(words[0], |sum, &word| trace.binary(BinaryOp::Add, sum, word))?);
        let words = words.into_iter().map(|word| trace.flat(word)).collect::<Result<Vec<_>>>()?;
        let record = trace.one(Op::Concat { axis: 0 }, &words)?;
        trace.push(Op::Publish(slot), &[record])?;
        Ok(())
    }

    /// The header of a message, or of a regulated stage's latest run.
    pub(crate) fn header(&mut self, message: &Val) -> Result<Val> {
        let known = match message {
            Val::Function(stage) => self.stages.watched.get(&stage.function.span).map(|watched| watched.header.get()),
            _ => self.stages.outboxes.get(&message.arrays()).cloned(),
        };
        let zero = self.trace.literal(0, DType::I32)?;
        known.map_or_else(|| self.on_device(message).and_then(|x| self.measured_header(&x, zero, zero, None)), Ok)
    }

    /// Raises the status of the stage at hand, if a condition holds.
    pub(crate) fn raise(&mut self, status: Status, condition: Id) -> Result<()> {
        if self.maps > 0 {
            return Err(Fault::new("a map cannot change a stage's status").help("`assert` and `break` work in a map"));
        }
        let old = self.stages.status.id();
        let new = self.trace.with(BinaryOp::Max, old, status as i32)?;
        self.stages.status.set(self.trace.select(condition, new, old)?);
        Ok(())
    }

    pub(crate) fn set_awake(&mut self, stage: &Val, is_awake: bool) -> Result<Val> {
        let flag = if let Val::Function(stage) = stage { self.stages.awake.get(&stage.function.span) } else { None };
        flag.filter(|_| self.maps == 0)
            .cloned()
            .ok_or_else(|| self.expected("a dormant stage", stage))?
            .set(self.trace.literal(is_awake, DType::Bool)?);
        Ok(Val::None)
    }
}
