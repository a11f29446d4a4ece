//! Values on demand, from the reference interpreter.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::write::Writer;
use super::{Id, Source, Trace, TracedNode};
use crate::trace::fault::{Fault, Result, refuse};
use crate::{Bindings, Builder, Dim, Interpreter, Op, Tensor};

/// How [`Trace::evaluate`] goes about it.
#[derive(Clone, Copy)]
pub struct Evaluation<'a> {
    /// The value of a parameter, if it is known.
    pub given: &'a dyn Fn(Id) -> Option<Tensor>,
    /// The values of the symbols that it may depend on.
    pub sizes: &'a Bindings,
    /// Whether to remember what is computed on the way, for the demands that follow.
    pub remembers: bool,
    /// Whether a value is too costly to compute.
    pub is_costly: &'a dyn Fn(Id) -> bool,
    /// The iterations after which a loop fails.
    pub most_iterations: u64,
}

/// The nodes to run, by their first results, and the known values that they start from.
#[derive(Default)]
struct Needs<'t> {
    nodes: BTreeMap<Id, &'t TracedNode>,
    known: BTreeMap<Id, Tensor>,
}

impl Trace {
    /// Computes a value now. It is undetermined if it depends on state, or on a symbol or a parameter with no value.
    pub fn evaluate(&self, wanted: Id, how: &Evaluation<'_>) -> Result<Tensor> {
        let wanted = self.resolve(wanted);
        let Needs { nodes, mut known } = self.needs(wanted, how)?;
        if let Some(value) = known.remove(&wanted) {
            return Ok(value);
        }
        let is_kept = |node: &&&TracedNode| how.remembers && !matches!(node.op, Op::Broadcast(_));
        let others = nodes.values().filter(is_kept).flat_map(|node| &node.results).copied().filter(|&id| id != wanted);
        let outputs: Vec<_> = [wanted].into_iter().chain(others).collect();

        let mut module = self.module.without_functions();
        let mut b = Builder::new(&mut module, "");
        let input = |(&id, value): (&Id, &Tensor)| {
            let is_bound = self.ty(id).eval(how.sizes).is_ok_and(|shape| shape == value.shape());
            (id, b.input(id.0.to_string(), if is_bound { self.ty(id).clone() } else { value.ty() }))
        };
        let inputs: HashMap<_, _> = known.iter().map(input).collect();
        let mut writer = Writer::new(self, &mut b, inputs);
        nodes.values().try_for_each(|node| writer.node(node))?;
        let values = outputs.iter().map(|&id| writer.value(id)).collect::<Result<Vec<_>>>()?;
        outputs.iter().zip(values).for_each(|(id, value)| b.output(id.0.to_string(), value));
        let function = b.finish()?;
        module.add_function(function)?;

        let mut interpreter = Interpreter::new(&module, how.sizes)?.with_max_iterations(how.most_iterations);
        let values = interpreter.run("", &known.into_values().collect::<Vec<_>>());
        let mut values = values.map_err(|error| Fault::Malformed(error.to_string().replace("function \"\": ", "")))?;
        for (&id, value) in outputs.iter().zip(&values).filter(|_| how.remembers) {
            // One of a measured size would be of no use without its symbol.
            if self.ty(id).static_shape().is_some() {
                self.entry(id).value.get_or_init(|| value.clone());
            }
        }
        Ok(values.swap_remove(0))
    }

    fn needs(&self, wanted: Id, how: &Evaluation<'_>) -> Result<Needs<'_>> {
        let (mut needs, mut pending) = (Needs::default(), vec![wanted]);
        while let Some(id) = pending.pop() {
            let (id, entry) = (self.resolve(id), self.entry(self.resolve(id)));
            let node = match (&entry.source, entry.value.get()) {
                (Source::Node(node), None) => node,
                (Source::Node(node), Some(_)) if matches!(node.op, Op::Measure { .. }) => node,
                (source, value) => {
                    let Some(value) = value.cloned().or_else(|| (how.given)(id)) else { return Err(unknown(source)) };
                    needs.known.insert(id, value);
                    continue;
                }
            };
            if needs.nodes.insert(node.results[0], node).is_some() {
                continue;
            } else if node.op.effects().draws || node.op.effects().publishes {
                refuse!(Undetermined, "it depends on the course of {:?}", node.origin);
            } else if (how.is_costly)(id) {
                refuse!(Undetermined, "it depends on {}, which is too large to compute before a run", entry.ty);
            }
            pending.extend(self.measures_behind(node, how.sizes)?);
            pending.extend(&node.operands);
        }
        Ok(needs)
    }

    /// The measures that give a node's symbols their values, where `sizes` does not.
    fn measures_behind(&self, node: &TracedNode, sizes: &Bindings) -> Result<Vec<Id>> {
        let (mut symbols, own) = (Vec::new(), node.op.bodies().iter().flat_map(|body| body.measured()));
        node.op.map_dims(|dim| {
            symbols.extend(dim.symbols().into_iter().map(String::from));
            Dim::default()
        });
        own.for_each(|(inner, _)| symbols.retain(|symbol| symbol != inner));
        let measure = |symbol: &String| match self.measures.get(symbol) {
            Some(measure) => Ok(measure.results[0]),
            None => refuse!(Undetermined, "it depends on the size {symbol}"),
        };
        symbols.iter().filter(|symbol| sizes.get(symbol).is_none()).map(measure).collect()
    }
}

fn unknown(source: &Source) -> Fault {
    Fault::Undetermined(match source {
        Source::Parameter(name) if name.is_empty() => "it depends on the course of a loop".into(),
        Source::Parameter(name) => format!("it depends on the value of input {name:?}"),
        _ => "it depends on state".into(),
    })
}
