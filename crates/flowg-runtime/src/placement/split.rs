//! Cuts each function into stages, which are the functions of one module for each device.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use flowg_ir::{Builder, DType, Dim, Module, Op, Result, StateId, Type, Value, Wire};

use super::assign::Homes;
use super::survey::Survey;

/// A function of one device's module. Values are named by their numbers in the function that was cut.
#[derive(Clone)]
pub(super) struct Stage {
    pub(super) name: String,
    pub(super) device: usize,
    /// Stages of one level need nothing of one another.
    pub(super) level: usize,
    pub(super) inputs: Vec<usize>,
    /// After those it takes an empty `u8[SYMBOL, 0]` for each of these, which none of its other inputs tells.
    pub(super) symbols: Vec<String>,
    pub(super) outputs: Vec<usize>,
    /// How many nodes it has, and the origins of the first and the last.
    pub(super) nodes: (usize, [String; 2]),
}

/// A function as stages, by rising level.
#[derive(Clone)]
pub(super) struct Route {
    pub(super) function: String,
    pub(super) inputs: Vec<usize>,
    pub(super) outputs: Vec<usize>,
    pub(super) stages: Vec<Stage>,
}

fn bare_symbols<'t>(types: impl Iterator<Item = &'t Type>) -> BTreeSet<&'t str> {
    types.flat_map(Type::shape).filter_map(Dim::as_symbol).collect()
}

struct Cutter<'a, 'm> {
    survey: &'a Survey<'a>,
    b: Builder<'m>,
    copies: HashMap<Value, Value>,
    imports: Vec<Value>,
}

impl Cutter<'_, '_> {
    /// The stage's own copy of a value.
    fn value(&mut self, value: Value) -> Result<Value> {
        let (survey, graph) = (self.survey, self.survey.graph);
        if let Some(slot) = survey.version(value) {
            return self.b.state(slot);
        }
        // A free node has at most one operand, so they form a line.
        let is_free = |value: &Value| graph.producer_index(*value).is_some_and(|node| survey.is_free[node]);
        let line = std::iter::successors(Some(value), |&x| graph.producer(x)?.operands().first().copied());
        let missing: Vec<_> = line.take_while(|x| is_free(x) && !self.copies.contains_key(x)).collect();
        missing.into_iter().rev().filter_map(|x| graph.producer_index(x)).try_for_each(|node| self.copy(node))?;
        Ok(*self.copies.entry(value).or_insert_with(|| {
            self.imports.push(value);
            self.b.input(format!("v{}", value.index()), graph.ty(value).clone())
        }))
    }

    fn copy(&mut self, number: usize) -> Result<()> {
        let node = &self.survey.graph.nodes()[number];
        let operands = node.operands().iter().map(|&operand| self.value(operand)).collect::<Result<Vec<_>>>()?;
        // A value that another stage needs must outlive its last use here.
        let wires: Vec<_> =
            node.wires().iter().map(|&wire| if wire == Wire::Move { Wire::Read } else { wire }).collect();
        self.b.set_origin(node.origin());
        let results = self.b.push_wired(node.op().clone(), &operands, &wires)?;
        self.copies.extend(node.results().iter().copied().zip(results));
        Ok(())
    }
}

fn route(
    survey: &Survey<'_>,
    homes: &[usize],
    slots: &HashMap<StateId, usize>,
    modules: &mut [Module],
) -> Result<Route> {
    let (graph, mut levels, mut touched) = (survey.graph, vec![0; homes.len()], HashMap::new());
    let mut stages = BTreeMap::<(usize, usize), (Vec<usize>, BTreeSet<Value>)>::new();
    for (number, node) in survey.nodes() {
        let sources = || node.operands().iter().filter_map(|&operand| Some((operand, survey.source(operand)?)));
        let after = sources().map(|(_, source)| levels[source] + usize::from(homes[source] != homes[number]));
        // The uses of a slot keep their order.
        let level = after.chain(survey.slots(node).filter_map(|slot| touched.get(&slot).copied())).max().unwrap_or(0);
        levels[number] = level;
        touched.extend(survey.slots(node).map(|slot| (slot, level)));
        stages.entry((level, homes[number])).or_default().0.push(number);
        for (operand, source) in
            sources().filter(|&(_, source)| (levels[source], homes[source]) != (level, homes[number]))
        {
            stages.entry((levels[source], homes[source])).or_default().1.insert(operand);
        }
    }
    let first = stages.keys().next().copied().unwrap_or_default();
    for &(_, output) in graph.outputs().iter().filter(|(_, output)| graph.producer(*output).is_some()) {
        let place = match (survey.source(output), survey.version(output)) {
            (Some(source), _) => (levels[source], homes[source]),
            (_, Some(slot)) => (touched.get(&slot).copied().unwrap_or(0), slots.get(&slot).copied().unwrap_or(0)),
            _ => first,
        };
        stages.entry(place).or_default().1.insert(output);
    }

    let given = bare_symbols(graph.inputs().iter().map(|(_, input)| graph.ty(*input)));
    let stage = |((level, device), (nodes, exports)): ((usize, usize), (Vec<usize>, BTreeSet<Value>))| {
        let name = format!("{}#{level}", graph.name());
        let b = Builder::new(&mut modules[device], &name);
        let mut cutter = Cutter { survey, b, copies: HashMap::new(), imports: vec![] };
        nodes.iter().try_for_each(|&node| cutter.copy(node))?;
        for &export in &exports {
            let copy = cutter.value(export)?;
            cutter.b.output(format!("v{}", export.index()), copy);
        }
        let Cutter { mut b, imports, .. } = cutter;
        let told = bare_symbols(imports.iter().map(|&import| graph.ty(import)));
        let symbols: Vec<_> = given.difference(&told).map(|&symbol| symbol.to_owned()).collect();
        for symbol in &symbols {
            b.input(format!("size {symbol}"), Type::new(DType::U8, [Dim::symbol(symbol), 0.into()]));
        }
        let function = b.finish()?;
        modules[device].add_function(function)?;
        let label = |node: Option<&usize>| match node.map(|&node| &graph.nodes()[node]) {
            Some(node) if !node.origin().is_empty() => node.origin().to_owned(),
            node => node.map_or(Op::Assign.name(), |node| node.op().name()).to_owned(),
        };
        let (inputs, outputs) =
            (imports.iter().map(|x| x.index()).collect(), exports.iter().map(|x| x.index()).collect());
        let nodes = (nodes.len(), [label(nodes.first()), label(nodes.last())]);
        Ok(Stage { name, device, level, inputs, symbols, outputs, nodes })
    };
    let [inputs, outputs] =
        [graph.inputs(), graph.outputs()].map(|ports| ports.iter().map(|(_, x)| x.index()).collect());
    Ok(Route {
        function: graph.name().into(),
        inputs,
        outputs,
        stages: stages.into_iter().map(stage).collect::<Result<_>>()?,
    })
}

/// A module for each of so many devices, and a route for each function. All users of a state slot must share a home.
pub(super) fn split(
    module: &Module,
    surveys: &[Survey<'_>],
    homes: &Homes,
    devices: usize,
) -> Result<(Vec<Module>, Vec<Route>)> {
    let (mut empty, mut slots) = (module.clone(), HashMap::new());
    empty.retain_functions(|_| false);
    for (survey, homes) in surveys.iter().zip(homes) {
        survey.nodes().for_each(|(number, node)| slots.extend(survey.slots(node).map(|slot| (slot, homes[number]))));
    }
    let mut modules = vec![empty; devices];
    let routes = surveys.iter().zip(homes).map(|(survey, homes)| route(survey, homes, &slots, &mut modules));
    routes.collect::<Result<_>>().map(|routes| (modules, routes))
}
