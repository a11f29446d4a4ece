//! A function's dispatches as the cost model sees them, whichever device runs them.

use flowg_compile::PerKey;
use flowg_compile::schedule::{Loop, Schedule, Work, operations};
use flowg_compile::{Plan, Port, Repeat};
use flowg_ir::{Bindings, Dim, Module, Op, Type};

use crate::costs::{Amount, Cost, Costs};

/// The iterations of a loop that gives no hint.
const USUAL_ITERATIONS: f64 = 16.0;

/// One dispatch of a function.
#[derive(Clone)]
pub struct Step {
    /// Its origin and its operations.
    pub name: String,
    /// Its template.
    pub kind: String,
    /// Its operations and bytes.
    pub work: Work,
    /// How often a run is expected to pass over it, if it is in a loop.
    pub iterations: Option<Dim>,
}

/// A size that cannot be told counts for nothing.
pub fn number(dim: &Dim, sizes: &Bindings) -> f64 {
    dim.eval(sizes).map_or(0.0, |value| value.max(0) as f64)
}

impl Step {
    /// One dispatch, and what each key of a KV cache adds to it.
    pub fn amounts(&self, sizes: &Bindings) -> [Amount; 2] {
        let amount = |dispatches, operations, bytes| Amount {
            dispatches,
            operations: number(operations, sizes),
            bytes: number(bytes, sizes),
        };
        let per_key = self.work.per_key.as_ref().map(|key| amount(0.0, &key.operations, &key.bytes));
        [amount(1.0, &self.work.operations, &self.work.bytes), per_key.unwrap_or_default()]
    }

    /// The keys that count for it if a token has `keys` before it.
    pub fn seen(&self, keys: f64) -> f64 {
        match self.work.per_key {
            Some(PerKey { window: window @ 1.., .. }) => keys.min(window.into()),
            _ => keys,
        }
    }
}

/// What one function dispatches.
#[derive(Clone)]
pub struct Dispatches {
    /// Its name.
    pub function: String,
    /// In their order.
    pub steps: Vec<Step>,
    /// The bytes of its inputs and outputs.
    pub transfer: Dim,
    /// Whether the data decide which steps run.
    pub has_control_flow: bool,
}

fn bytes(ty: &Type) -> Dim {
    ty.elements() * ty.dtype().bytes() as i64
}

fn transfer(ports: [&[Port]; 2]) -> impl Iterator<Item = Dim> {
    ports.into_iter().flatten().map(|port| bytes(&Type::new(port.dtype, &port.shape)))
}

impl Dispatches {
    /// A step for each fused group of each function.
    pub fn of_schedule(schedule: &Schedule) -> Vec<Self> {
        let functions = schedule.routines.iter().map(|routine| {
            let mut steps = Vec::new();
            for (number, block) in routine.blocks.iter().enumerate() {
                let iterations = Loop::iterations(&routine.loops, number);
                let stored = |value| match block.graph.producer(value)?.op() {
                    Op::Constant(id) => Some(schedule.module.constant(*id).data().len() as u64),
                    _ => None,
                };
                for task in &block.tasks {
                    let mut work = task.work(&block.graph, stored);
                    (work.operations, work.bytes) = (routine.most(&work.operations), routine.most(&work.bytes));
                    let (name, kind) = (task.name.clone(), task.group.template.name().into());
                    steps.push(Step { name, kind, work, iterations: iterations.clone() });
                }
            }
            let transfer = transfer([&routine.inputs, &routine.outputs]).map(|bytes| routine.most(&bytes)).sum();
            Self { function: routine.name.clone(), steps, transfer, has_control_flow: routine.blocks.len() > 1 }
        });
        functions.collect()
    }

    /// A step for each of each entry.
    pub fn of_plan(plan: &Plan) -> Vec<Self> {
        let functions = plan.entries.iter().map(|entry| {
            let repeats = entry.steering.as_ref().map_or(&[][..], |steering| &steering.repeats);
            let steps = entry.steps.iter().enumerate().map(|(index, step)| {
                let kernel = plan.kernels.get(step.kernel).map_or("", |kernel| &kernel.name);
                let (operations, per_key) = (step.operations.clone(), step.per_key.clone());
                Step {
                    name: step.name.clone(),
                    kind: kernel.rsplit_once('_').map_or(kernel, |(template, _)| template).into(),
                    work: Work { operations, bytes: step.bytes.clone(), per_key },
                    iterations: Repeat::iterations(repeats, index),
                }
            });
            let (steps, transfer) = (steps.collect(), transfer([&entry.inputs, &entry.outputs]).sum());
            Self { function: entry.name.clone(), steps, transfer, has_control_flow: entry.steering.is_some() }
        });
        functions.collect()
    }

    /// A step for each node, as the interpreter takes them.
    pub fn of_nodes(module: &Module) -> Vec<Self> {
        let functions = module.functions().iter().map(|graph| {
            let steps = graph.nodes().iter().map(|node| {
                let written = node.results().iter().filter(|_| !node.operands().is_empty());
                let (operations, bytes) = (operations(graph, node), written.map(|&x| bytes(graph.ty(x))).sum());
                let name = match node.origin() {
                    "" => node.op().name().into(),
                    origin => format!("{origin}: {}", node.op().name()),
                };
                Step { name, kind: "map".into(), work: Work { operations, bytes, per_key: None }, iterations: None }
            });
            Self { function: graph.name().into(), steps: steps.collect(), transfer: 0.into(), has_control_flow: false }
        });
        functions.collect()
    }

    /// Each step's part in a run that has not happened, in which a token sees `keys` keys.
    pub fn expected(&self, sizes: &Bindings, keys: f64) -> impl Iterator<Item = (&Step, Amount)> {
        self.steps.iter().map(move |step| {
            let [each, per_key] = step.amounts(sizes);
            let iterations = step.iterations.as_ref().map(|iterations| number(iterations, sizes));
            let iterations =
                iterations.map_or(1.0, |iterations| if iterations > 0.0 { iterations } else { USUAL_ITERATIONS });
            (step, Amount::default().plus(each.plus(per_key, step.seen(keys)), iterations))
        })
    }

    /// What a run will cost, at the start of any KV cache.
    pub fn foresee(&self, costs: &Costs, sizes: &Bindings) -> Cost {
        let steps = self.expected(sizes, 1.0).map(|(step, amount)| costs.of_step(&step.kind, amount));
        let Cost { seconds, joules } = steps.fold(costs.of_runs(1.0, number(&self.transfer, sizes)), Cost::plus);
        Cost { seconds, joules: costs.with_idle(joules, seconds) }
    }
}
