//! The entries for a single sequence.

use flowg_frontends::contract::{Inputs, Size};
use flowg_ir::{Builder, Constant, DType, Dim, Result, Tensor, Value};

use super::sampler::without_suppressed;
use super::{Entry, Rows, Source, finite_or_none, further_inputs, id_inputs, ids};

/// The inputs for tokens of sequence 0.
fn inputs(b: &mut Builder, tokens: Value, positions: Value, wanted: Value) -> Result<Inputs> {
    let sequences = zeros(b, &b.ty(tokens).elements())?;
    Ok(Inputs::new(tokens, positions, sequences, wanted))
}

fn logits_of(b: &mut Builder, source: &Source, [tokens, positions, wanted]: [Value; 3]) -> Result<Value> {
    let inputs = inputs(b, tokens, positions, wanted)?;
    Ok(source.call(b, inputs)?.logits)
}

pub(super) fn logits(b: &mut Builder, source: &Source, entry: Entry) -> Result<()> {
    let count = if entry == Entry::Step { Dim::from(1) } else { Size::Tokens.dim() };
    let [tokens, positions] = id_inputs(b, ["tokens", "positions"], &count);
    let wanted = match entry {
        Entry::Step => zeros(b, &count)?,
        Entry::Logits => b.iota(ids(&count), 0)?,
        _ => b.input("last", ids(1)),
    };
    let logits = logits_of(b, source, [tokens, positions, wanted])?;
    b.output("logits", logits);
    Ok(())
}

pub(super) fn pass(b: &mut Builder, source: &Source, rows: Rows) -> Result<()> {
    let count = Size::Tokens.dim();
    let [tokens, positions] = id_inputs(b, ["tokens", "positions"], &count);
    let wanted = b.iota(ids(&count), 0)?;
    let mut inputs = inputs(b, tokens, positions, wanted)?;
    further_inputs(b, source.contract, &mut inputs);
    let outputs = source.call(b, inputs)?;
    match rows {
        Rows::Logits => b.output("logits", outputs.logits),
        Rows::Hidden => b.output("hidden", outputs.hidden.expect("the job has checked the contract")),
    }
    Ok(())
}

pub(super) fn prompt(b: &mut Builder, source: &Source) -> Result<()> {
    let [tokens, positions] = id_inputs(b, ["tokens", "positions"], &Size::Tokens.dim());
    let [last, next] = id_inputs(b, ["last", "next"], &1.into());
    let logits = logits_of(b, source, [tokens, positions, last])?;
    leave_best(b, source, logits, next)
}

pub(super) fn greedy(b: &mut Builder, source: &Source) -> Result<()> {
    let (token, position) = (b.state(source.next_token)?, b.state(source.next_position)?);
    let wanted = zeros(b, &1.into())?;
    let logits = logits_of(b, source, [token, position, wanted])?;
    b.set_origin("next_position");
    let one = b.literal(1, DType::I32)?;
    let next = b.add(position, one)?;
    leave_best(b, source, logits, next)
}

/// Gives and stores the best token of one row of logits, or -1 if its logit is not finite. As NaN counts as the
/// maximum, that also finds any NaN in the row.
fn leave_best(b: &mut Builder, source: &Source, logits: Value, position: Value) -> Result<()> {
    b.set_origin("next_token");
    let logits = without_suppressed(b, logits)?;
    let best = b.argmax(logits)?;
    let row = b.reshape(logits, [b.ty(logits).elements()])?;
    let logit = b.gather(row, &[best])?;
    let token = finite_or_none(b, best, logit)?;
    b.assign(source.next_token, token)?;
    b.set_origin("next_position");
    b.assign(source.next_position, position)?;
    b.output("token", token);
    Ok(())
}

/// A single zero is a constant, so that no kernel has to write it.
fn zeros(b: &mut Builder, count: &Dim) -> Result<Value> {
    if count.as_const() == Some(1) {
        return b.constant(Constant::new("zero", Tensor::from_i32([1], &[0])?));
    }
    let zero = b.literal(0, DType::I32)?;
    b.broadcast(zero, [count])
}
