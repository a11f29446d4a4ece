//! Random graphs, which try fusion, views and buffer reuse in combinations that no one would write down.
//!
//! Every value is an f32 tensor of rank 3. Steps that amplify rounding, such as comparisons, take only values that
//! every device computes exactly, so that one tolerance serves all graphs.

use std::path::PathBuf;
use std::sync::Arc;

use flowg_ir::{
    BinaryOp, Body, Builder, Combiner, CompareOp, CustomOp, DType, Dim, Op, Precision, ReduceOp, Result, Symbol, Type,
    UnaryOp, Value,
};

use crate::case::{Batch, Case};
use crate::devices::{host_sessions, sessions};

/// Values past this many elements are not built on.
const LARGEST: usize = 4000;

#[derive(Clone, Copy)]
struct Grown {
    value: Value,
    /// Whether no rounding is behind it.
    exact: bool,
}

struct Grower<'c, 'm> {
    c: &'c mut Case<'m>,
    values: Vec<Grown>,
    /// Whether the graph may use state, branches and loops, and measure sizes.
    controls: bool,
}

impl Grower<'_, '_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.c.rng.usize(..choices.len())]
    }

    fn shape(&self, value: Value) -> [usize; 3] {
        std::array::from_fn(|axis| self.c.b.ty(value).shape()[axis].as_const().unwrap() as usize)
    }

    /// Multiples of 1/8, which tie and stay exact in every float type. With `odd`, a few are not finite.
    fn input(&mut self, shape: [usize; 3], odd: bool) -> Grown {
        let mut rng = self.c.rng.fork();
        let element = || match rng.u32(..40) {
            choice @ ..3 if odd => [f64::NAN, f64::INFINITY, f64::NEG_INFINITY][choice as usize],
            _ => f64::from(rng.i32(-16..=16)) / 8.0,
        };
        Grown { value: self.c.given(DType::F32, &shape, std::iter::repeat_with(element)), exact: true }
    }

    /// A value of this shape, or one that broadcasts to it.
    fn partner(&mut self, shape: [usize; 3], exact: bool, broadcasts: bool) -> Grown {
        let fits = |x: &Grown| {
            let lengths = self.shape(x.value).into_iter().zip(shape);
            (x.exact || !exact) && lengths.into_iter().all(|(own, full)| own == full || broadcasts && own == 1)
        };
        let fitting: Vec<_> = self.values.iter().copied().filter(fits).collect();
        if !fitting.is_empty() && self.c.rng.u32(..5) > 0 {
            return self.pick(&fitting);
        }
        let shape = shape.map(|length| if broadcasts && self.c.rng.bool() { 1 } else { length });
        self.input(shape, false)
    }

    fn number(&mut self, value: f64) -> Result<Value> {
        self.c.b.literal(value, DType::F32)
    }

    /// Indices, some of them out of range.
    fn indices(&mut self, shape: &[usize], length: usize) -> Value {
        let (dtype, mut rng) = (self.pick(&[DType::I32, DType::I64]), self.c.rng.fork());
        let index =
            || if rng.u32(..8) == 0 { 2e9 * (rng.f64() - 0.5).signum() } else { rng.i32(-1..=length as i32).into() };
        self.c.given(dtype, shape, std::iter::repeat_with(index))
    }

    fn kept(&mut self, folded: Value, mut shape: [usize; 3], axis: usize) -> Result<Value> {
        shape[axis] = 1;
        let folded = self.c.b.cast(folded, DType::F32)?;
        self.c.b.reshape(folded, shape)
    }

    /// Moves elements, and computes nothing.
    fn view(&mut self, x: Grown, axis: usize) -> Result<Grown> {
        let (dims, Grown { value, mut exact }) = (self.shape(x.value), x);
        let [a, b, c] = dims;
        let value = match self.c.rng.u32(..8) {
            0 => self.c.b.transpose(value, &[[1, 0, 2], [2, 0, 1], [0, 2, 1]][axis]),
            1 => self.c.b.reshape(value, [[c, a, b], [1, a * b, c], [a, 1, b * c]][axis]),
            2 => self.c.b.broadcast(value, dims.map(|length| if length == 1 { 3 } else { length })),
            3 => {
                let len = if self.c.rng.u32(..12) == 0 { 0 } else { dims[axis].div_ceil(2) };
                let (start, step) = self.pick(&[(0, 2), (dims[axis] - len, 1), (dims[axis].saturating_sub(1), -2)]);
                Ok(self.c.b.push(Op::Slice { axis, start: start.into(), len: len.into(), step }, &[value])?[0])
            }
            4 => {
                let other = self.partner(dims, false, false);
                exact &= other.exact;
                self.c.b.concat(&[value, other.value], axis)
            }
            5 if a > 0 && b > 0 => {
                let count = self.c.rng.usize(1..4);
                let indices = [self.indices(&[2, count], a), self.indices(&[2, count], b)];
                self.c.b.gather(value, &indices)
            }
            6 => Ok(self.c.b.sort(value, axis, self.c.rng.bool())?.0),
            _ => {
                let fill = self.number(0.25)?;
                self.c.b.pad(value, fill, axis, self.c.rng.usize(..2), 2)
            }
        }?;
        Ok(Grown { value, exact })
    }

    /// Functions that change little with their operands.
    fn smooth(&mut self, x: Value) -> Result<Value> {
        use UnaryOp::*;
        let other = self.partner(self.shape(x), false, true).value;
        let (choice, [bounded, two]) = (self.c.rng.u32(..6), [self.c.b.unary(Tanh, x)?, self.number(2.0)?]);
        let positive = self.c.b.add(bounded, two)?;
        let (plain, any, arithmetic) = (
            self.pick(&[Neg, Abs, Tanh, Erf, Sigmoid]),
            self.pick(&[Exp, Log, Sqrt, Rsqrt, Sin, Cos]),
            self.pick(&[BinaryOp::Add, BinaryOp::Sub, BinaryOp::Min, BinaryOp::Max]),
        );
        let b = &mut self.c.b;
        match choice {
            0 => b.unary(plain, x),
            1 => b.unary(any, positive),
            2 => b.binary(arithmetic, x, other),
            3 => b.mul(bounded, other),
            4 => b.div(other, positive),
            _ if self.c.rng.bool() => b.binary(BinaryOp::Pow, positive, bounded),
            _ => b.silu(bounded),
        }
    }

    /// Functions with jumps, of exact values.
    fn sharp(&mut self, x: Value, axis: usize) -> Result<Value> {
        use BinaryOp::*;
        let (dims, choice) = (self.shape(x), self.c.rng.u32(..9));
        let other = self.partner(dims, true, true).value;
        let integer = self.pick(&[DType::I8, DType::U8, DType::I16, DType::U16, DType::I32, DType::U32, DType::I64]);
        let result = match choice {
            0 => {
                let op = self.pick(&[UnaryOp::Floor, UnaryOp::Ceil, UnaryOp::Round]);
                self.c.b.unary(op, x)?
            }
            1 | 2 => {
                let (op, logic) = (self.pick(CompareOp::ALL), self.pick(&[And, Or, Xor]));
                let (holds, set) = (self.c.b.compare(op, x, other)?, self.c.b.cast(x, DType::Bool)?);
                let clear = self.c.b.unary(UnaryOp::Not, set)?;
                let holds = if choice == 1 { holds } else { self.c.b.binary(logic, holds, clear)? };
                self.c.b.select(holds, x, other)?
            }
            3 | 4 => {
                let (op, eight) = (self.pick(BinaryOp::ALL), self.number(8.0)?);
                let (b, mask) = (&mut self.c.b, 7);
                let [x, other] = [x, other].map(|x| b.mul(x, eight).and_then(|x| b.cast(x, integer)));
                let (result, mask) = (b.binary(op, x?, other?)?, b.literal(mask, integer)?);
                b.binary(And, result, mask)?
            }
            5 => {
                let narrow = self.pick(&[DType::F16, DType::BF16]);
                self.c.b.cast(x, narrow)?
            }
            6 => {
                let bits = self.c.b.bitcast(x, DType::U32)?;
                self.c.b.bitcast(bits, DType::F32)?
            }
            7 if dims[2] > 0 => {
                let best = self.c.b.argmax(x)?;
                self.kept(best, dims, 2)?
            }
            _ => self.c.b.sort(x, axis, axis == 1)?.1,
        };
        self.c.b.cast(result, DType::F32)
    }

    /// Folds and scatters. Sums and products take bounded values, so that they stay of a modest size.
    fn fold(&mut self, x: Value, axis: usize) -> Result<Value> {
        let (dims, op) = (self.shape(x), self.pick(ReduceOp::ALL));
        let x = if matches!(op, ReduceOp::Min | ReduceOp::Max) { x } else { self.c.b.unary(UnaryOp::Tanh, x)? };
        match self.c.rng.u32(..5) {
            0 => self.c.b.scan(op, x, axis),
            1 => {
                // Which of several replacements wins is open, so there is only one.
                let combiner = self.pick(Combiner::ALL);
                let count = if combiner == Combiner::Replace { 1 } else { 4 };
                let (updates, rows) = (self.input([count, dims[1], dims[2]], false), self.indices(&[count], dims[0]));
                self.c.b.scatter(combiner, x, updates.value, &[rows])
            }
            2 => {
                let iota = self.c.b.iota(Type::new(DType::F32, dims), axis)?;
                let length = self.c.b.dim_value(dims[axis] + 1, DType::F32)?;
                let ramp = self.c.b.div(iota, length)?;
                self.c.b.add(x, ramp)
            }
            choice => {
                let folded = self.c.b.reduce(op, x, axis)?;
                let folded = self.kept(folded, dims, axis)?;
                if choice == 3 { Ok(folded) } else { self.c.b.sub(x, folded) }
            }
        }
    }

    /// Products and composites.
    fn layer(&mut self, x: Value, axis: usize) -> Result<Value> {
        let dims @ [tokens, heads, width] = self.shape(x);
        let (other, x) = (self.partner(dims, false, false).value, self.c.b.unary(UnaryOp::Tanh, x)?);
        match self.c.rng.u32(..8) {
            0 => {
                let weight = self.c.floats(&[width]);
                self.c.b.rms_norm(x, weight, 0.1)
            }
            1 => self.c.b.softmax(x),
            2 => {
                let scores = self.c.b.matmul(x, other, true, Precision::Exact)?;
                let capped = self.c.b.unary(UnaryOp::Tanh, scores)?;
                let weights = self.c.b.softmax(capped)?;
                self.c.b.matmul(weights, other, false, Precision::Exact)
            }
            3 if width > 1 => {
                let pairs = self.c.rng.usize(1..=width / 2);
                let [cos, sin] = [(); 2].map(|()| self.c.floats(&[tokens, pairs]));
                self.c.b.rope(x, cos, sin, axis == 0)
            }
            4 if heads * width > 0 => {
                let cache = [2, 5, if axis == 0 { heads } else { 1 }, width];
                let [keys, values] = [(); 2].map(|()| self.c.floats(&cache));
                let [sequences, positions] = [(); 2].map(|()| self.c.random(DType::I32, &[tokens]));
                self.c.b.cached_attention([x, keys, values, sequences, positions], 0.3, Precision::Exact)
            }
            5 => {
                let body = self.body(dims, |b, x| b.unary(UnaryOp::Sigmoid, x).map(|y| vec![y]))?;
                let types = [Type::new(DType::F32, dims)];
                let custom = CustomOp::new("gate", types.clone(), types).with_body((*body).clone())?;
                Ok(self.c.b.push(Op::Custom(Arc::new(custom)), &[x])?[0])
            }
            _ => {
                let weights = self.c.dense(DType::F32, &[[8, 18, 5][axis], width])?;
                self.c.b.matmul(x, weights, true, Precision::Exact)
            }
        }
    }

    fn body(
        &mut self,
        dims: [usize; 3],
        write: impl FnOnce(&mut Builder<'_>, Value) -> Result<Vec<Value>>,
    ) -> Result<Body> {
        let mut b = Builder::new(self.c.b.module_mut(), "body");
        let x = b.input("x", Type::new(DType::F32, dims));
        write(&mut b, x)?.into_iter().zip(0..).for_each(|(value, number)| b.output(format!("y{number}"), value));
        Body::new(b.finish()?)
    }

    fn control(&mut self, x: Value, axis: usize) -> Result<Value> {
        let (dims, flag) = (self.shape(x), self.c.random(DType::Bool, &[]));
        match self.c.rng.u32(..4) {
            0 => {
                let then = self.body(dims, |b, x| b.scan(ReduceOp::Max, x, axis).map(|y| vec![y]))?;
                let otherwise = self.body(dims, |_, x| Ok(vec![x]))?;
                Ok(self.c.b.push(Op::If([then, otherwise]), &[flag, x])?[0])
            }
            1 => {
                let body = self.body(dims, |b, x| {
                    let (left, other) = (b.input("left", Type::scalar(DType::I32)), b.input("other", b.ty(x).clone()));
                    let (one, squashed) = (b.literal(1, DType::I32)?, b.unary(UnaryOp::Sigmoid, x)?);
                    Ok(vec![b.compare(CompareOp::Gt, left, one)?, b.add(squashed, other)?, b.sub(left, one)?])
                })?;
                let (left, other) = (self.c.random(DType::I32, &[]), self.partner(dims, false, false).value);
                Ok(self.c.b.push(Op::While { body, turns: (2 * axis).into() }, &[flag, x, left, other])?[0])
            }
            2 => {
                let name = format!("n{}", self.values.len());
                let length = self.c.b.module_mut().add_symbol(Symbol::new(&name, 0, None)?)?;
                let count = self.c.random(DType::I32, &[]);
                self.c.b.push(Op::Measure { symbol: name.into(), bound: Dim::from(dims[axis]) }, &[count])?;
                let part = self.c.b.slice(x, axis, 0, length)?;
                let part = self.c.b.unary(UnaryOp::Tanh, part)?;
                let sum = self.c.b.reduce(ReduceOp::Sum, part, axis)?;
                self.kept(sum, dims, axis)
            }
            _ => {
                let slot = self.c.b.module_mut().add_state("sum", Type::new(DType::F32, dims));
                let before = self.c.b.state(slot)?;
                let sum = self.c.b.add(before, x)?;
                self.c.b.assign(slot, sum)
            }
        }
    }

    fn grow(&mut self) -> Result<Grown> {
        let recent = self.values[self.values.len().saturating_sub(4)..].to_vec();
        let (x, axis) = (self.pick(&recent), self.c.rng.usize(..3));
        let rounded = |value| Grown { value, exact: false };
        match self.c.rng.u32(..16) {
            ..4 => self.view(x, axis),
            4..7 => self.smooth(x.value).map(rounded),
            7..10 => {
                let exact: Vec<_> = self.values.iter().copied().filter(|x| x.exact).collect();
                let x = self.pick(&exact);
                self.sharp(x.value, axis).map(|value| Grown { value, exact: true })
            }
            10..12 => self.fold(x.value, axis).map(rounded),
            12 if self.controls => self.control(x.value, axis).map(rounded),
            _ => self.layer(x.value, axis).map(rounded),
        }
    }
}

fn graph(c: &mut Case<'_>, number: u32) -> Result<Vec<Value>> {
    c.least = 0.01;
    let mut g = Grower { c, values: vec![], controls: number % 3 == 2 };
    let dims = g.pick(&[[1, 1, 24], [2, 3, 8], [3, 5, 7], [1, 4, 16], [5, 1, 33], [2, 3, 8], [2, 0, 3]]);
    g.values = vec![g.input(dims, number % 4 == 3), g.input(dims, false)];
    for _ in 0..g.c.rng.usize(5..=50) {
        let grown = g.grow()?;
        if g.shape(grown.value).iter().product::<usize>() <= LARGEST {
            g.values.push(grown);
        }
    }
    // Most nodes then matter to some output.
    Ok(g.values.iter().rev().step_by(4).map(|x| x.value).collect())
}

/// `FLOWG_RANDOM_GRAPHS` is a count, or `FIRST..END`. With `FLOWG_WRITE_GRAPHS` they also go to that folder, as text.
#[test]
fn random_graphs() {
    let range = std::env::var("FLOWG_RANDOM_GRAPHS").unwrap_or("24".into());
    let (first, end) = range.split_once("..").unwrap_or(("0", &range));
    let folder = std::env::var_os("FLOWG_WRITE_GRAPHS").map(PathBuf::from);
    // A graph that is written has a module to itself.
    for numbers in
        Vec::from_iter(first.parse().unwrap()..end.parse().unwrap()).chunks(if folder.is_some() { 1 } else { 25 })
    {
        let mut batch = Batch::default();
        for &number in numbers {
            batch.add(&format!("random graph {number}"), |c| {
                let outputs = graph(c, number)?;
                folder.iter().try_for_each(|folder| c.write(&outputs, &folder.join(format!("random_{number}"))))?;
                Ok(outputs)
            });
        }
        batch.check(1e-4, sessions);
    }
}

#[test]
fn random_graphs_cut_at_random() {
    let cut = |label: &str, workload: &flowg_runtime::Workload| {
        let (mut sessions, mut rng) = (host_sessions(label, workload), fastrand::Rng::with_seed(label.len() as u64));
        let placer = flowg_runtime::Placer::named("ref,cpu", Some(1)).unwrap();
        sessions.truncate(2);
        sessions.extend(placer.load_cut(workload, || rng.usize(..2)).unwrap().map(|session| ("both".into(), session)));
        // Only a graph that measures a size stays whole.
        assert!(sessions.len() == 3 || label.ends_with("control"));
        sessions
    };
    for number in 0..120 {
        let mut batch = Batch::default();
        batch.add(&format!("cut graph {number}{}", if number % 3 == 2 { " with control" } else { "" }), |c| {
            graph(c, number)
        });
        batch.check(1e-4, cut);
    }
}

/// Each of these once took time or stack that grew far faster than the graph.
#[test]
fn long_chains_and_repeated_operands_compile() {
    crate::case::check("chains", crate::case::EXACT, |c| {
        let x = c.floats(&[4, 6]);
        let flat = c.b.unary(flowg_ir::UnaryOp::Abs, x).and_then(|x| c.b.reshape(x, [24]))?;
        let largest = (0..6000).try_fold(flat, |y, _| c.b.binary(flowg_ir::BinaryOp::Max, y, flat))?;
        let places = c.b.iota(flowg_ir::Type::new(flowg_ir::DType::I32, [5]), 0)?;
        let doubled = (0..28).try_fold(places, |i, _| c.b.add(i, i))?;
        Ok(vec![c.b.reshape(largest, [4, 6])?, c.b.gather(flat, &[doubled])?])
    });
}
