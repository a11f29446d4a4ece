//! Lowering graphs, subgraphs and the model's own functions, node by node.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use onnx_protobuf::{AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto};

use super::Result;
use super::node::{Item, Node};
use super::ops;
use super::order::{sorted, subgraphs};
use super::tensors::Store;
use crate::error::{Fault, refuse, require};
use crate::formula::conv::Convolution;
use flowg_ir::trace::{Expr, Tracer};

/// The newest version of the standard's operator set whose meaning is known here.
const NEWEST_OPSET: i64 = 29;
/// The deepest nesting of subgraphs and calls.
const MAX_NESTING: usize = 32;
/// The most nodes and subgraphs that are lowered, counting each call and each iteration of a loop.
pub(super) const MAX_STEPS: usize = 2_000_000;
/// How many nodes are named for each unsupported operator.
const NAMED_NODES: usize = 3;

/// The node's name or, as many have none, that of its first output.
pub(super) fn name_of(node: &NodeProto) -> &str {
    [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty()).map_or("", |name| name)
}

pub(super) fn place(node: &NodeProto) -> String {
    format!("node {:?} ({})", name_of(node), node.op_type.escape_debug())
}

fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

type Functions<'g> = HashMap<[&'g str; 3], &'g FunctionProto>;

fn functions(model: &ModelProto) -> Functions<'_> {
    model
        .functions
        .iter()
        .map(|function| ([domain(&function.domain), &function.name, &function.overload], function))
        .collect()
}

fn callee<'g>(functions: &Functions<'g>, node: &'g NodeProto) -> Option<&'g FunctionProto> {
    functions.get(&[domain(&node.domain), &node.op_type, &node.overload]).copied()
}

/// Refuses a model that can reach an operator with no lowering, and lists all such operators.
pub(super) fn check_operators(model: &ModelProto) -> Result<()> {
    let opsets = model.opset_import.iter().chain(model.functions.iter().flat_map(|function| &function.opset_import));
    if let Some(opset) =
        opsets.into_iter().find(|opset| domain(&opset.domain).is_empty() && opset.version > NEWEST_OPSET)
    {
        refuse!(Unsupported, "it uses opset {}, and the newest that is supported is {NEWEST_OPSET}", opset.version);
    }
    let functions = functions(model);
    let (mut pending, mut called) = (vec![&model.graph.node], HashSet::new());
    let mut missing = BTreeMap::<String, Vec<&str>>::new();
    while let Some(nodes) = pending.pop() {
        for node in nodes {
            pending.extend(subgraphs(node).map(|graph| &graph.node));
            match (callee(&functions, node), domain(&node.domain)) {
                (Some(function), _) => pending.extend(called.insert(&raw const *function).then_some(&function.node)),
                (None, domain) if ops::find(domain, &node.op_type).is_some() => {}
                (None, "") => missing.entry(node.op_type.clone()).or_default().push(name_of(node)),
                (None, domain) => missing.entry(format!("{domain}.{}", node.op_type)).or_default().push(name_of(node)),
            }
        }
    }
    let describe = |(operator, nodes): (&String, &Vec<&str>)| {
        let named: Vec<_> = nodes.iter().take(NAMED_NODES).map(|name| format!("{name:?}")).collect();
        let more =
            if nodes.len() > NAMED_NODES { format!(" and {} more", nodes.len() - NAMED_NODES) } else { "".into() };
        format!("{} (at {}{more})", operator.escape_debug(), named.join(", "))
    };
    if !missing.is_empty() {
        refuse!(Unsupported, "unsupported operators: {}", missing.iter().map(describe).collect::<Vec<_>>().join("; "));
    }
    if certain_steps(&functions, &model.graph.node, &mut HashMap::new(), 0) > MAX_STEPS {
        return Err(too_many_steps());
    }
    Ok(())
}

/// Whether any node may draw random numbers.
pub(super) fn draws_entropy(model: &ModelProto) -> bool {
    let mut pending: Vec<_> =
        model.functions.iter().map(|function| &function.node).chain([&model.graph.node]).collect();
    let mut draws = false;
    while let Some(nodes) = pending.pop() {
        pending.extend(nodes.iter().flat_map(subgraphs).map(|graph| &graph.node));
        draws |= nodes
            .iter()
            .any(|node| ops::find(domain(&node.domain), &node.op_type).is_some_and(|op| op.has_attribute("seed")));
    }
    draws
}

/// Reads the tensors of nodes and subgraphs that lie in other files into the model.
pub(super) fn inline_external_data(model: &mut ModelProto, store: &Store) -> Result<()> {
    let mut pending: Vec<_> = model.functions.iter_mut().map(|function| &mut function.node).collect();
    pending.push(&mut model.graph.mut_or_insert_default().node);
    while let Some(nodes) = pending.pop() {
        for attribute in nodes.iter_mut().flat_map(|node| &mut node.attribute) {
            let mut tensors: Vec<_> = attribute.t.as_mut().into_iter().collect();
            if let Some(graph) = attribute.g.as_mut() {
                tensors.extend(&mut graph.initializer);
                pending.push(&mut graph.node);
            }
            for proto in tensors.into_iter().filter(|proto| !proto.external_data.is_empty()) {
                let (element, tensor) = store.read(proto)?;
                *proto = super::tensors::to_proto(&proto.name, element, &tensor);
            }
        }
    }
    Ok(())
}

fn too_many_steps() -> Fault {
    Fault::Unsupported(format!("its loops and calls unroll to more than {MAX_STEPS} nodes"))
}

/// How many nodes these are with their calls written out, whatever their branches and loops do.
fn certain_steps<'g>(
    functions: &Functions<'g>,
    nodes: &'g [NodeProto],
    known: &mut HashMap<*const FunctionProto, usize>,
    nesting: usize,
) -> usize {
    let called = nodes.iter().filter_map(|node| callee(functions, node)).filter(|_| nesting < MAX_NESTING);
    called.fold(nodes.len(), |steps, function| {
        let key = &raw const *function;
        if !known.contains_key(&key) {
            known.insert(key, 0);
            let own = certain_steps(functions, &function.node, known, nesting + 1);
            known.insert(key, own);
        }
        steps.saturating_add(known[&key])
    })
}

/// What all scopes of one import share.
pub(super) struct Import<'g> {
    pub tracer: &'g Tracer,
    pub store: Store,
    /// The random bits that operators with no seed start from.
    pub entropy: Expr<'g>,
    /// For f16 values, the f32 ones that they were rounded from.
    pub unrounded: RefCell<HashMap<flowg_ir::trace::Id, Expr<'g>>>,
    /// The convolution behind a value, so that a batch norm can fold into its weights.
    pub convolutions: RefCell<HashMap<flowg_ir::trace::Id, Convolution<'g>>>,
    /// The iteration of each loop on the device that is being lowered, outermost first.
    pub iterations: RefCell<Vec<Expr<'g>>>,
    /// Whether axes and lengths that the inputs' values give are left to the device.
    pub computes_axes: bool,
    /// Whether PyTorch wrote the model, whose meaning it then has where runtimes disagree.
    pub is_from_pytorch: bool,
    functions: Functions<'g>,
    /// The initializers of subgraphs, so that the iterations of a loop share them.
    initializers: RefCell<HashMap<*const GraphProto, Vec<(&'g str, Item<'g>)>>>,
    steps: Cell<usize>,
}

/// The names of one graph, within those of the graphs around it.
pub(super) struct Scope<'g> {
    pub import: Rc<Import<'g>>,
    outer: Option<Rc<Scope<'g>>>,
    items: RefCell<HashMap<&'g str, Item<'g>>>,
    opsets: &'g [OperatorSetIdProto],
    /// The attributes that the enclosing function was called with.
    arguments: Vec<(&'g str, &'g AttributeProto)>,
    nesting: usize,
}

impl<'g> Scope<'g> {
    pub(super) fn root(entropy: Expr<'g>, store: Store, model: &'g ModelProto, computes_axes: bool) -> Rc<Self> {
        let (convolutions, unrounded, iterations, initializers, steps) = Default::default();
        let import = Rc::new(Import {
            tracer: entropy.tracer,
            store,
            entropy,
            unrounded,
            convolutions,
            iterations,
            computes_axes,
            is_from_pytorch: model.producer_name == "pytorch",
            functions: functions(model),
            initializers,
            steps,
        });
        let (items, opsets) = (RefCell::default(), &model.opset_import[..]);
        Rc::new(Self { import, outer: None, items, opsets, arguments: vec![], nesting: 0 })
    }

    pub(super) fn define(&self, name: &'g str, item: Item<'g>) {
        self.items.borrow_mut().insert(name, item);
    }

    pub(super) fn lookup(&self, name: &str) -> Result<Item<'g>> {
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer.as_deref());
        let item = scopes.find_map(|scope| scope.items.borrow().get(name).cloned());
        item.ok_or_else(|| Fault::Malformed(format!("no input, initializer or node gives {name:?}")))
    }

    /// Counts one step against the limit, and gives its number.
    pub(super) fn step(&self) -> Result<usize> {
        let step = self.import.steps.replace(self.import.steps.get() + 1);
        if step >= MAX_STEPS {
            return Err(too_many_steps());
        }
        Ok(step)
    }

    /// An empty scope one level down, which sees this one.
    fn inner(self: &Rc<Self>) -> Result<Self> {
        self.step()?;
        require!(self.nesting < MAX_NESTING, "subgraphs and calls nest more than {MAX_NESTING} deep");
        let (import, arguments, outer) = (self.import.clone(), self.arguments.clone(), Some(self.clone()));
        Ok(Self { import, outer, items: RefCell::default(), opsets: self.opsets, arguments, nesting: self.nesting + 1 })
    }

    fn initializers(&self, graph: &'g GraphProto) -> Result<Vec<(&'g str, Item<'g>)>> {
        let Import { tracer, store, initializers, .. } = &*self.import;
        if let Some(items) = initializers.borrow().get(&(&raw const *graph)) {
            return Ok(items.clone());
        }
        let dense = graph.initializer.iter().map(|proto| (&*proto.name, store.read(proto)));
        let sparse = graph.sparse_initializer.iter().map(|proto| (&*proto.values.name, store.read_sparse(proto)));
        let items = dense.chain(sparse).map(|(name, stored)| Ok((name, Item::constant(tracer, name, stored?))));
        let items = items.collect::<Result<Vec<_>>>()?;
        initializers.borrow_mut().insert(graph, items.clone());
        Ok(items)
    }

    pub(super) fn subgraph(self: &Rc<Self>, graph: &'g GraphProto, arguments: Vec<Item<'g>>) -> Result<Vec<Item<'g>>> {
        let (taken, given) = (graph.input.len(), arguments.len());
        require!(taken == given, "its subgraph takes {taken} inputs, but must take {given}");
        let scope = Rc::new(self.inner()?);
        self.initializers(graph)?.into_iter().for_each(|(name, item)| scope.define(name, item));
        graph.input.iter().zip(arguments).for_each(|(input, item)| scope.define(&input.name, item));
        scope.lower_all(&graph.node)?;
        graph.output.iter().map(|output| scope.lookup(&output.name)).collect()
    }

    fn call(self: &Rc<Self>, function: &'g FunctionProto, node: Node<'g>) -> Result<Vec<Item<'g>>> {
        require!(node.items.len() <= function.input.len(), "the function takes {} inputs", function.input.len());
        let defaults = function.attribute_proto.iter().map(|attribute| (&*attribute.name, attribute));
        let arguments = node.attributes.iter().copied().chain(defaults).collect();
        let scope = Rc::new(Self { outer: None, opsets: &function.opset_import, arguments, ..self.inner()? });
        function.input.iter().enumerate().for_each(|(index, name)| scope.define(name, node.item(index)));
        scope.lower_all(&function.node)?;
        function.output.iter().map(|name| scope.lookup(name)).collect()
    }

    pub(super) fn lower_all(self: &Rc<Self>, nodes: &'g [NodeProto]) -> Result<()> {
        sorted(nodes)?.into_iter().try_for_each(|node| {
            let outcome = self.lower(node);
            // What a lowering says after a kept fault is about placeholders.
            self.import.tracer.check().and(outcome).map_err(|fault| fault.within(place(node)))
        })
    }

    fn lower(self: &Rc<Self>, proto: &'g NodeProto) -> Result<()> {
        self.step()?;
        let (tracer, own_domain) = (self.import.tracer, domain(&proto.domain));
        tracer.set_origin(name_of(proto));
        let input = |name: &String| if name.is_empty() { Ok(Item::Absent) } else { self.lookup(name) };
        let resolve = |attribute: &'g AttributeProto| match &*attribute.ref_attr_name {
            "" => Some((&*attribute.name, attribute)),
            wanted => {
                self.arguments.iter().find(|(name, _)| *name == wanted).map(|(_, found)| (&*attribute.name, *found))
            }
        };
        let opset = self.opsets.iter().find(|opset| domain(&opset.domain) == own_domain);
        let node = Node {
            tracer,
            scope: self.clone(),
            proto,
            version: opset.map_or(0, |opset| opset.version),
            items: proto.input.iter().map(input).collect::<Result<_>>()?,
            attributes: proto.attribute.iter().filter_map(resolve).collect(),
        };
        let results = match (callee(&self.import.functions, proto), ops::find(own_domain, &proto.op_type)) {
            (Some(function), _) => self.call(function, node)?,
            (None, Some(operator)) => {
                require!(opset.is_some() || !own_domain.is_empty(), "the model imports no version of its operator set");
                operator.lower(node)?
            }
            (None, None) => refuse!(Unsupported, "the operator is not supported"),
        };
        for (index, name) in proto.output.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let Some(item) = results.get(index) else {
                refuse!(Unsupported, "it cannot give output {index}, {name:?}")
            };
            self.define(name, item.clone());
        }
        Ok(())
    }
}
