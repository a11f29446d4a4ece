//! Recurrent layers, written out step by step.

use super::layers::linear;
use super::{Call, Expr, Operator, Result, many};
use crate::error::{refuse, require};

/// The most steps that are written out.
const MAX_STEPS: i64 = 10_000;

pub(super) const OPERATORS: &[Operator] = &[many("lstm gru rnn_tanh rnn_relu", layers)];

/// The next state, from the state and the products of the input and of the hidden state with their weights.
fn cell<'g>(name: &str, state: &[Expr<'g>], fed: Expr<'g>, recurring: Expr<'g>) -> Vec<Expr<'g>> {
    let gate = |x: Expr<'g>, count: i32, index: i32| x.unmerge(1, count).at(1, index);
    match (name, state) {
        ("lstm", &[_, memory]) => {
            let [input, forget, new, output] = [0, 1, 2, 3].map(|index| gate(fed + recurring, 4, index));
            let memory = forget.sigmoid() * memory + input.sigmoid() * new.tanh();
            vec![output.sigmoid() * memory.tanh(), memory]
        }
        ("gru", &[hidden]) => {
            let [reset, update] = [0, 1].map(|index| gate(fed + recurring, 3, index).sigmoid());
            let new = (gate(fed, 3, 2) + reset * gate(recurring, 3, 2)).tanh();
            vec![new + update * (hidden - new)]
        }
        ("rnn_relu", _) => vec![(fed + recurring).max(0)],
        _ => vec![(fed + recurring).tanh()],
    }
}

fn layers<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    c.inference(c.flag("train", false) & (c.float("dropout", 0.0) > 0.0))?;
    let promoted = |name| Vec::from_iter(c.tensors(name).into_iter().map(|x| c.promote(x)));
    let (first, parameters, depth) = (promoted("hx"), promoted("params"), c.count("num_layers") as usize);
    let (directions, each) =
        (1 + usize::from(c.flag("bidirectional", false)), if c.flag("has_biases", true) { 4 } else { 2 });
    require!(first.len() == 1 + usize::from(c.name == "lstm"), "it has {} states", first.len());
    if Some(parameters.len()) != depth.checked_mul(directions * each) {
        refuse!(Unsupported, "it has {} parameters, as a layer with projections does", parameters.len());
    }
    let time = usize::from(c.flag("batch_first", false));
    let mut x = c.input().move_axis(time, 0);
    let steps = c.tracer.fixed(&x.dim(0))?;
    require!((1..=MAX_STEPS).contains(&steps), "it takes from 1 to {MAX_STEPS} steps, not {steps}");
    let mut last = vec![Vec::new(); first.len()];
    for (layer, parameters) in parameters.chunks(directions * each).enumerate() {
        let mut outputs = Vec::new();
        for (direction, weights) in parameters.chunks(each).enumerate() {
            let oriented = |x: Expr<'g>| if direction == 1 { x.reverse(0) } else { x };
            let fed = linear(oriented(x), weights[0], weights.get(2).copied())?;
            let mut state: Vec<_> = first.iter().map(|all| all.at(0, layer * directions + direction)).collect();
            let mut hidden = Vec::new();
            for step in 0..steps {
                state = cell(c.name, &state, fed.at(0, step), linear(state[0], weights[1], weights.get(3).copied())?);
                hidden.push(state[0]);
            }
            outputs.push(oriented(c.tracer.stack(&hidden, 0)));
            last.iter_mut().zip(state).for_each(|(list, value)| list.push(value));
        }
        x = c.tracer.concat(&outputs, 2);
    }
    Ok([x.move_axis(0, time)].into_iter().chain(last.iter().map(|list| c.tracer.stack(list, 0))).collect())
}
