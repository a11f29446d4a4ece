//! Recurrent layers.

use super::{Call, Expr, Operator, Result, many};
use crate::error::{refuse, require};
use crate::formula::activation::Activation;
use crate::formula::recurrent::{Cell, Kind, Layer};

pub(super) const OPERATORS: &[Operator] = &[
    many("lstm", |c| layers(c, Kind::Lstm { order: [0, 1, 3, 2], is_coupled: false, is_plain: true })),
    many("gru", |c| layers(c, Kind::Gru { order: [1, 0, 2], resets_after: true })),
    many("rnn_tanh rnn_relu", |c| layers(c, Kind::Simple)),
];

fn activations(name: &str) -> Vec<Activation> {
    match name {
        "rnn_relu" => vec![Box::new(|x| x.max(0))],
        "rnn_tanh" => vec![Box::new(|x| x.tanh())],
        _ => vec![Box::new(|x| x.sigmoid()), Box::new(|x| x.tanh()), Box::new(|x| x.tanh())],
    }
}

fn layers<'g>(c: &Call<'_, 'g>, kind: Kind) -> Result<Vec<Expr<'g>>> {
    c.inference(c.flag("train", false) & (c.float("dropout", 0.0) > 0.0))?;
    let promoted = |name| Vec::from_iter(c.tensors(name).into_iter().map(|x| c.promote(x)));
    let (first, parameters, depth) = (promoted("hx"), promoted("params"), c.count("num_layers") as usize);
    let (directions, each) =
        (1 + usize::from(c.flag("bidirectional", false)), if c.flag("has_biases", true) { 4 } else { 2 });
    require!(first.len() == kind.states(), "it has {} states", first.len());
    if Some(parameters.len()) != depth.checked_mul(directions * each) {
        refuse!(Unsupported, "it has {} parameters, as a layer with projections does", parameters.len());
    }
    let time = usize::from(c.flag("batch_first", false));
    let (mut x, mut last) = (c.input().move_axis(time, 0), vec![Vec::new(); first.len()]);
    for (layer, parameters) in parameters.chunks(directions * each).enumerate() {
        let cell = |(direction, own): (usize, &[Expr<'g>])| Cell {
            is_reversed: direction == 1,
            weights: [own[0], own[1]],
            biases: [2, 3].map(|index| own.get(index).copied()),
            peepholes: None,
            clip: None,
            activations: activations(c.name),
            first: first.iter().map(|all| all.at(0, layer * directions + direction)).collect(),
        };
        let cells = parameters.chunks(each).enumerate().map(cell).collect();
        let outcomes = Layer { kind, cells, x, lengths: None }.lower()?;
        x = c.tracer.concat(&Vec::from_iter(outcomes.iter().map(|outcome| outcome.history)), 2);
        for outcome in outcomes {
            last.iter_mut().zip(outcome.last).for_each(|(list, state)| list.push(state));
        }
    }
    Ok([x.move_axis(0, time)].into_iter().chain(last.iter().map(|list| c.tracer.stack(list, 0))).collect())
}
