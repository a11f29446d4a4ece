//! Recurrent cells. The inputs of all steps are projected by one matmul.

use flowg_ir::Dim;
use onnx_protobuf::attribute_proto::AttributeType::STRINGS;

use super::iteration::{Iteration, Repetition, as_items, tensors};
use super::slice::reverse_each;
use super::{Expr, Item, Node, Operator, Result, dims, many};
use crate::error::{refuse, require};
use crate::formula::activation::{below_zero, elu, hard_sigmoid, softplus};
use crate::formula::index::counts;

pub(super) const OPERATORS: &[Operator] = &[
    many("RNN", "activation_alpha activation_beta activations clip direction hidden_size layout", |n| {
        recur(n, &Kind { gates: 1, states: 1, activations: &["Tanh"], step: simple })
    })
    .wide(),
    many(
        "GRU",
        "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
        |n| recur(n, &Kind { gates: 3, states: 1, activations: &["Sigmoid", "Tanh"], step: gated }),
    )
    .wide(),
    many("LSTM", "activation_alpha activation_beta activations clip direction hidden_size layout input_forget", |n| {
        recur(n, &Kind { gates: 4, states: 2, activations: &["Sigmoid", "Tanh", "Tanh"], step: long_short })
    })
    .wide(),
];

struct Kind {
    gates: i64,
    states: usize,
    activations: &'static [&'static str],
    /// From the projected input `[B, gates * H]` and the states to the next states.
    step: for<'g> fn(&Node<'g>, &Cell<'g>, Expr<'g>, &[Expr<'g>]) -> Vec<Expr<'g>>,
}

type Activation = Box<dyn for<'g> Fn(Expr<'g>) -> Expr<'g>>;

/// One direction of a node.
struct Cell<'g> {
    hidden: Dim,
    recurrence: Expr<'g>,
    bias: Expr<'g>,
    peepholes: Option<Expr<'g>>,
    clip: Option<f64>,
    activations: Vec<Activation>,
}

impl<'g> Cell<'g> {
    /// `count` gates from `first` on, along `axis`.
    fn gates(&self, x: Expr<'g>, axis: usize, first: i64, count: i64) -> Expr<'g> {
        x.slice(axis, &self.hidden * first, &self.hidden * count)
    }

    /// What the hidden state adds to some gates.
    fn recur(&self, h: Expr<'g>, first: i64, count: i64) -> Expr<'g> {
        h.times_transposed(self.gates(self.recurrence, 0, first, count)) + self.gates(self.bias, 0, first, count)
    }

    fn activate(&self, index: usize, x: Expr<'g>) -> Expr<'g> {
        self.activations[index](self.clip.map_or(x, |limit| x.clamp(-limit, limit)))
    }
}

fn simple<'g>(_: &Node<'g>, cell: &Cell<'g>, x: Expr<'g>, states: &[Expr<'g>]) -> Vec<Expr<'g>> {
    vec![cell.activate(0, x + cell.recur(states[0], 0, 1))]
}

fn gated<'g>(n: &Node<'g>, cell: &Cell<'g>, x: Expr<'g>, states: &[Expr<'g>]) -> Vec<Expr<'g>> {
    let h = states[0];
    let both = cell.activate(0, cell.gates(x, 1, 0, 2) + cell.recur(h, 0, 2));
    let (update, reset) = (cell.gates(both, 1, 0, 1), cell.gates(both, 1, 1, 1));
    let past = if n.flag("linear_before_reset") { reset * cell.recur(h, 2, 1) } else { cell.recur(reset * h, 2, 1) };
    vec![(1.0 - update) * cell.activate(1, cell.gates(x, 1, 2, 1) + past) + update * h]
}

fn long_short<'g>(n: &Node<'g>, cell: &Cell<'g>, x: Expr<'g>, states: &[Expr<'g>]) -> Vec<Expr<'g>> {
    let sums = x + cell.recur(states[0], 0, 4);
    let gate = |index, memory: Expr<'g>| {
        let peeked = cell.peepholes.map(|weights| cell.gates(weights, 0, index, 1) * memory);
        cell.activate(0, super::plus(cell.gates(sums, 1, index, 1), peeked))
    };
    let input = gate(0, states[1]);
    let forget = if n.flag("input_forget") { 1.0 - input } else { gate(2, states[1]) };
    let memory = forget * states[1] + input * cell.activate(1, cell.gates(sums, 1, 3, 1));
    vec![gate(1, memory) * cell.activations[2](memory), memory]
}

/// The activations of all directions. Each takes the next alpha and beta, if it has a use for them.
fn activations(n: &Node<'_>, defaults: &[&str], directions: usize) -> Result<Vec<Activation>> {
    let listed =
        n.attribute("activations", STRINGS).map(|list| list.strings.iter().map(|name| String::from_utf8_lossy(name)));
    let names: Vec<_> =
        listed.map_or_else(|| defaults.repeat(directions).into_iter().map(Into::into).collect(), Vec::from_iter);
    require!(names.len() >= defaults.len() * directions, "it needs {} activations", defaults.len() * directions);
    let [mut alphas, mut betas] =
        ["activation_alpha", "activation_beta"].map(|name| n.floats(name).unwrap_or_default().into_iter());
    let mut all = Vec::<Activation>::new();
    for name in names {
        let name = name.to_lowercase();
        let (alpha, beta) = match &*name {
            "affine" => (alphas.next().unwrap_or(1.0), betas.next().unwrap_or(0.0)),
            "scaledtanh" => (alphas.next().unwrap_or(1.0), betas.next().unwrap_or(1.0)),
            "hardsigmoid" => (alphas.next().unwrap_or(0.2), betas.next().unwrap_or(0.5)),
            "leakyrelu" => (alphas.next().unwrap_or(0.01), 0.0),
            "thresholdedrelu" | "elu" => (alphas.next().unwrap_or(1.0), 0.0),
            _ => (0.0, 0.0),
        };
        all.push(match &*name {
            "relu" => Box::new(|x| x.max(0)),
            "tanh" => Box::new(|x| x.tanh()),
            "sigmoid" => Box::new(|x| x.sigmoid()),
            "softsign" => Box::new(|x| x / (x.abs() + 1)),
            "softplus" => Box::new(softplus),
            "affine" => Box::new(move |x| alpha * x + beta),
            "scaledtanh" => Box::new(move |x| alpha * (beta * x).tanh()),
            "hardsigmoid" => Box::new(move |x| hard_sigmoid(x, alpha, beta)),
            "leakyrelu" => Box::new(move |x| below_zero(x, alpha * x)),
            "thresholdedrelu" => Box::new(move |x| x.gt(alpha).select(x, 0)),
            "elu" => Box::new(move |x| elu(x, alpha)),
            _ => refuse!(Malformed, "there is no activation {name:?}"),
        });
    }
    Ok(all)
}

fn recur<'g>(n: &Node<'g>, kind: &Kind) -> Result<Vec<Expr<'g>>> {
    let swapped = |x: Expr<'g>| if n.flag("layout") { x.move_axis(0, 1) } else { x };
    let (x, direction) = (swapped(n.input(0)), n.choice("direction", &["forward", "reverse", "bidirectional"])?);
    let ([steps, batch, width], [_, _, hidden]) = (x.dims()?, n.input(2).dims()?);
    let (directions, rows) = (1 + usize::from(direction == "bidirectional"), &hidden * kind.gates);
    let given =
        |index, shape: Vec<Dim>| n.optional(index).map_or_else(|| n.tracer.zeros(x.dtype(), &shape), |x| x.fit(&shape));
    let (weights, biases) = (n.input(1).fit(&dims![directions, rows, width]), given(3, dims![directions, &rows * 2]));
    let lengths = n.optional(4).map(|lengths| counts(lengths, x.dim(0), "a sequence's length").fit(&dims![batch]));
    let mut activations = activations(n, kind.activations, directions)?.into_iter();
    let mut outputs = vec![Vec::new(); 1 + kind.states];
    for index in 0..directions {
        let oriented = |x: Expr<'g>| match lengths {
            _ if direction != "reverse" && index == 0 => x,
            Some(lengths) => reverse_each(x, lengths),
            None => x.reverse(0),
        };
        let cell = Cell {
            hidden: hidden.clone(),
            recurrence: n.input(2).fit(&dims![directions, rows, hidden]).at(0, index),
            bias: biases.at(0, index).slice(0, &rows, &rows),
            peepholes: n.optional(7).map(|weights| weights.fit(&dims![directions, &hidden * 3]).at(0, index)),
            clip: n.maybe_float("clip"),
            activations: activations.by_ref().take(kind.activations.len()).collect(),
        };
        let projected = oriented(x).times_transposed(weights.at(0, index)) + biases.at(0, index).slice(0, 0, &rows);
        let zeros = n.tracer.zeros(x.dtype(), [&batch, &hidden]);
        let initial =
            |input| n.optional(input).map_or(zeros, |x| swapped(x).fit(&dims![directions, batch, hidden]).at(0, index));
        let iteration = |step: Expr<'g>, states: Vec<Item<'g>>| {
            let states = tensors(&states)?;
            let next = (kind.step)(n, &cell, projected.gather(&[step]), &states);
            let running = |new, old| lengths.map_or(new, |lengths| lengths.gt(step).unsqueeze(1).select(new, old));
            let carried = as_items(next.iter().zip(states).map(|(&new, old)| running(new, old)));
            Ok(Iteration { again: None, carried, listed: vec![running(next[0], zeros)] })
        };
        let carried = as_items((5..5 + kind.states).map(initial));
        let (states, mut lists) =
            Repetition { limit: Some(steps.clone()), start: None, carried, iteration: &iteration }.run(n)?;
        // As in ONNX Runtime, an empty sequence leaves zeros.
        let last = |state| lengths.map_or(state, |lengths| lengths.gt(0).unsqueeze(1).select(state, 0));
        let history = lists.pop().unwrap_or_else(|| n.tracer.zeros(x.dtype(), dims![0, batch, hidden]));
        let results = [oriented(history.fit(&dims![steps, batch, hidden]))]
            .into_iter()
            .chain(tensors(&states)?.into_iter().map(last));
        outputs.iter_mut().zip(results).for_each(|(list, result)| list.push(result));
    }
    let history = n.tracer.stack(&outputs[0], 1);
    let history = if n.flag("layout") { history.move_axis(2, 0) } else { history };
    Ok([history].into_iter().chain(outputs[1..].iter().map(|states| swapped(n.tracer.stack(states, 0)))).collect())
}
