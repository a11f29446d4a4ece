//! The functions that get compiled, each derived from the model's one `forward`.
//!
//! They differ in what is constant. One token makes every product a matrix-vector product, and one wanted row does so
//! for the output matrix. `prompt` and `greedy` pass the token and its position through state, so that the host need
//! not stand between two tokens.

use flowg_ir::{
    Builder, CompareOp, Constant, DType, Dim, FunctionGraph, Module, Result, StateId, Tensor, Type, UnaryOp, Value,
};

use crate::engine;

pub(crate) const FORWARD: &str = "forward";
/// `(tokens[T], positions[T]) -> logits[T, V]`
pub(crate) const LOGITS: &str = "logits";
/// `(tokens[1], positions[1]) -> logits[1, V]`
pub(crate) const STEP: &str = "step";
/// `(tokens[T], positions[T], last[1]) -> logits[1, V]`
pub(crate) const LAST_LOGITS: &str = "last_logits";
/// `(tokens[T], positions[T], last[1], next[1]) -> token[1]`, which it leaves for `greedy` at position `next`.
pub(crate) const PROMPT: &str = "prompt";
/// `() -> token[1]`, which it leaves for itself.
pub(crate) const GREEDY: &str = "greedy";
pub(crate) const ALL: [&str; 5] = [LOGITS, STEP, LAST_LOGITS, PROMPT, GREEDY];

pub(crate) const TOKENS: &str = "T";
pub(crate) const SEQUENCES: &str = "S";
pub(crate) const CONTEXT: &str = "C";

pub(crate) fn ids(count: impl Into<Dim>) -> Type {
    Type::new(DType::I32, [count])
}

struct Entries {
    forward: FunctionGraph,
    token: StateId,
    position: StateId,
}

/// `module` with the entries `names` in place of `forward`.
pub(crate) fn derive(module: &Module, forward: &FunctionGraph, names: &[&str]) -> Result<Module> {
    let mut module = module.clone();
    module.retain_functions(|_| false);
    let [token, position] = ["next_token", "next_position"].map(|name| module.add_state(name, ids(1)));
    let entries = Entries { forward: forward.clone(), token, position };
    let logits =
        names.contains(&engine::entries::READ).then(|| engine::entries::declare(&mut module, forward)).transpose()?;
    for &name in names {
        let mut b = Builder::new(&mut module, name);
        match name {
            GREEDY => entries.greedy(&mut b)?,
            _ if let Some(logits) = logits
                && !ALL.contains(&name) =>
            {
                engine::entries::build(&mut b, name, forward, logits)?
            }
            _ => entries.fed(&mut b, name)?,
        }
        let function = b.finish()?;
        module.add_function(function)?;
    }
    Ok(module)
}

impl Entries {
    /// The entries that the host feeds with tokens.
    fn fed(&self, b: &mut Builder, name: &str) -> Result<()> {
        let count = if name == STEP { Dim::from(1) } else { Dim::symbol(TOKENS) };
        let (tokens, positions) = (b.input("tokens", ids(&count)), b.input("positions", ids(&count)));
        let wanted = match name {
            STEP => zeros(b, &count)?,
            LOGITS => b.iota(ids(&count), 0)?,
            _ => b.input("last", ids(1)),
        };
        if name == PROMPT {
            let next = b.input("next", ids(1));
            let logits = self.logits(b, tokens, positions, wanted)?;
            return self.leave_best(b, logits, next);
        }
        let logits = self.logits(b, tokens, positions, wanted)?;
        b.output("logits", logits);
        Ok(())
    }

    fn greedy(&self, b: &mut Builder) -> Result<()> {
        let (token, position, wanted) = (b.state(self.token)?, b.state(self.position)?, zeros(b, &Dim::from(1))?);
        let logits = self.logits(b, token, position, wanted)?;
        b.set_origin("next_position");
        let one = b.literal(1, DType::I32)?;
        let next = b.add(position, one)?;
        self.leave_best(b, logits, next)
    }

    fn logits(&self, b: &mut Builder, tokens: Value, positions: Value, wanted: Value) -> Result<Value> {
        let sequences = zeros(b, &b.ty(tokens).elements())?;
        Ok(b.inline(&self.forward, &[tokens, positions, sequences, wanted])?[0])
    }

    /// Gives and stores the best token of one row of logits, or -1 if its logit is not finite. As NaN counts as the
    /// maximum, that also finds any NaN in the row.
    fn leave_best(&self, b: &mut Builder, logits: Value, position: Value) -> Result<()> {
        b.set_origin("next_token");
        let best = b.argmax(logits)?;
        let row = b.reshape(logits, [b.ty(logits).elements()])?;
        let logit = b.gather(row, &[best])?;
        let token = finite_or_none(b, best, logit)?;
        b.assign(self.token, token)?;
        b.set_origin("next_position");
        b.assign(self.position, position)?;
        b.output("token", token);
        Ok(())
    }
}

/// Each token, or -1 if the logit beside it is not finite.
pub(crate) fn finite_or_none(b: &mut Builder, tokens: Value, logits: Value) -> Result<Value> {
    let (magnitude, limit) = (b.unary(UnaryOp::Abs, logits)?, b.literal(f32::MAX, DType::F32)?);
    let (finite, failed) = (b.compare(CompareOp::Le, magnitude, limit)?, b.literal(-1, DType::I32)?);
    b.select(finite, tokens, failed)
}

/// A single zero is a constant, so that no kernel has to write it.
fn zeros(b: &mut Builder, count: &Dim) -> Result<Value> {
    if count.as_const() == Some(1) {
        return b.constant(Constant::new("zero", Tensor::from_i32([1], &[0])?));
    }
    let zero = b.literal(0, DType::I32)?;
    b.broadcast(zero, [count])
}
