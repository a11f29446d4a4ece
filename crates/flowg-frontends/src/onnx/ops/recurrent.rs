//! Recurrent layers.

use flowg_ir::Dim;
use onnx_protobuf::attribute_proto::AttributeType::STRINGS;

use super::quantize::dequantized;
use super::{Expr, Node, Operator, Result, activation, dims, many};
use crate::error::require;
use crate::formula::activation::Activation;
use crate::formula::index::counts;
use crate::formula::recurrent::{Cell, Kind, Layer};

pub(super) const OPERATORS: &[Operator] = &[
    many("RNN", "activation_alpha activation_beta activations clip direction hidden_size layout", |n| {
        recur(n, Kind::Simple, plain_weights)
    })
    .wide(),
    many(
        "GRU",
        "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
        |n| recur(n, Kind::Gru { order: [0, 1, 2], resets_after: n.flag("linear_before_reset") }, plain_weights),
    )
    .wide(),
    many("LSTM", "activation_alpha activation_beta activations clip direction hidden_size layout input_forget", |n| {
        recur(n, lstm(n), plain_weights)
    })
    .wide(),
];

pub(super) const MICROSOFT: &[Operator] = &[many(
    "DynamicQuantizeLSTM",
    "activation_alpha activation_beta activations clip direction hidden_size input_forget",
    |n| recur(n, lstm(n), quantized_weights),
)];

fn lstm(n: &Node<'_>) -> Kind {
    let is_plain = n.attribute("activations", STRINGS).is_none() && n.maybe_float("clip").is_none() && !n.has(7);
    Kind::Lstm { order: [0, 2, 1, 3], is_coupled: n.flag("input_forget"), is_plain }
}

/// From an input's number, the number of directions and one of them, to that direction's matrix.
type Weights = for<'g> fn(&Node<'g>, usize, usize, usize) -> Result<Expr<'g>>;

fn plain_weights<'g>(n: &Node<'g>, input: usize, directions: usize, direction: usize) -> Result<Expr<'g>> {
    let [_, rows, columns] = n.input(input).dims()?;
    Ok(n.input(input).fit(&dims![directions, rows, columns]).at(0, direction))
}

/// They are stored transposed, with a scale and a zero point for each direction, or for each of its rows.
fn quantized_weights<'g>(n: &Node<'g>, input: usize, directions: usize, direction: usize) -> Result<Expr<'g>> {
    let codes = plain_weights(n, input, directions, direction)?.swap_last();
    let [scale, zero] = [6, 7].map(|first| {
        let all = n.input(first + 2 * input).along(0, 2);
        all.fit(&dims![directions, all.dim(1)]).at(0, direction).unsqueeze(1)
    });
    Ok(dequantized(codes, scale, Some(zero)))
}

/// The activations of each direction. Each takes the next alpha and beta, if it has a use for them.
fn activations(n: &Node<'_>, kind: Kind, directions: usize) -> Result<Vec<Vec<Activation>>> {
    let defaults: &[_] = match kind {
        Kind::Simple => &["Tanh"],
        Kind::Gru { .. } => &["Sigmoid", "Tanh"],
        Kind::Lstm { .. } => &["Sigmoid", "Tanh", "Tanh"],
    };
    let listed =
        n.attribute("activations", STRINGS).map(|list| list.strings.iter().map(|name| String::from_utf8_lossy(name)));
    let names: Vec<_> =
        listed.map_or_else(|| defaults.repeat(directions).into_iter().map(Into::into).collect(), Vec::from_iter);
    require!(names.len() >= defaults.len() * directions, "it needs {} activations", defaults.len() * directions);
    let mut parameters =
        ["activation_alpha", "activation_beta"].map(|name| n.floats(name).unwrap_or_default().into_iter());
    let mut named = |name: &str| activation::named(name, |index| parameters.get_mut(index)?.next());
    names.chunks(defaults.len()).take(directions).map(|names| names.iter().map(|name| named(name)).collect()).collect()
}

fn recur<'g>(n: &Node<'g>, kind: Kind, weights: Weights) -> Result<Vec<Expr<'g>>> {
    let swapped = |x: Expr<'g>| if n.flag("layout") { x.move_axis(0, 1) } else { x };
    let (x, direction) = (swapped(n.input(0)), n.choice("direction", &["forward", "reverse", "bidirectional"])?);
    let ([_, batch, width], directions) = (x.dims()?, 1 + usize::from(direction == "bidirectional"));
    let mut cells = Vec::new();
    for (index, activations) in activations(n, kind, directions)?.into_iter().enumerate() {
        let (fed, recurring) = (weights(n, 1, directions, index)?, weights(n, 2, directions, index)?);
        let (hidden, rows) = (recurring.dim(1), recurring.dim(1) * kind.gates());
        let own = |all: Expr<'g>, shape: &[Dim]| all.fit(&[&dims![directions], shape].concat()).at(0, index);
        let first = |input| match n.optional(input) {
            Some(all) => own(swapped(all), &dims![batch, hidden]),
            None => n.tracer.zeros(x.dtype(), [&batch, &hidden]),
        };
        let bias = |half: i64| Some(own(n.optional(3)?, &[&rows * 2]).slice(0, &rows * half, &rows));
        cells.push(Cell {
            is_reversed: direction == "reverse" || index == 1,
            weights: [fed.fit(&dims![rows, width]), recurring.fit(&dims![rows, hidden])],
            biases: [0, 1].map(bias),
            peepholes: n.optional(7).map(|all| own(all, &[&hidden * 3])),
            clip: n.maybe_float("clip"),
            activations,
            first: (5..5 + kind.states()).map(first).collect(),
        });
    }
    let lengths = n.optional(4).map(|lengths| counts(lengths, x.dim(0), "a sequence's length").fit(&dims![batch]));
    let outcomes = Layer { kind, cells, x, lengths }.lower()?;
    let history = n.tracer.stack(&Vec::from_iter(outcomes.iter().map(|outcome| outcome.history)), 1);
    let last = |state: usize| {
        let all = n.tracer.stack(&Vec::from_iter(outcomes.iter().map(|outcome| outcome.last[state])), 0);
        // As in ONNX Runtime, an empty sequence leaves zeros.
        swapped(lengths.map_or(all, |lengths| lengths.gt(0).unsqueeze(1).select(all, 0)))
    };
    let history = if n.flag("layout") { history.move_axis(2, 0) } else { history };
    Ok([history].into_iter().chain((0..kind.states()).map(last)).collect())
}
