//! Lowering a graph and its subgraphs, node by node.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use flowg_ir::{DType, Dim};

use super::call::{Call, Given, Item};
use super::ops::{self, Sharing};
use super::schema::{Argument, Graph, Node, TensorMeta};
use super::sizes;
use super::variable::Variable;
use crate::error::{Fault, refuse, require};
use crate::formula::conv::Convolution;
use crate::formula::resize::scaled_length;
use flowg_ir::trace::{Expr, Result, Tracer};

/// Arguments that change no value, or whose effect shows in the result's type.
const IDLE: &[&str] = &[
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "copy",
    "cudnn_enable",
    "cudnn_enabled",
    "half_to_float",
    "implicit",
    "momentum",
    "padding_idx",
    "scale_grad_by_freq",
    "sparse",
    "sparse_grad",
    "sorted",
    "stable",
];

/// The operator that a node calls, and whether it does so in place.
fn operator(node: &Node) -> (&str, bool) {
    let name = match node.target.strip_prefix("torch.ops.aten.") {
        Some(rest) => rest.split_once('.').map_or(rest, |(name, _)| name),
        None => return (&node.target, false),
    };
    match name.strip_suffix('_') {
        Some(rest) if !rest.ends_with('_') => (rest, true),
        _ => (name, name.starts_with("__i")),
    }
}

fn name_of(node: &Node) -> &str {
    node.outputs.iter().find_map(Argument::name).unwrap_or("")
}

fn each_node<'g>(graph: &'g Graph, visit: &mut impl FnMut(&'g Node)) {
    for node in &graph.nodes {
        visit(node);
        for input in &node.inputs {
            if let Argument::Graph(inner) = &input.arg {
                each_node(&inner.graph, visit);
            }
        }
    }
}

/// Refuses a program that calls an operator with no lowering, and lists all such operators.
pub(super) fn check_operators(graph: &Graph) -> Result<()> {
    let mut missing = BTreeMap::new();
    each_node(graph, &mut |node| {
        if ops::find(operator(node).0).or(ops::find_complex(operator(node).0)).is_none()
            && !node.target.ends_with(WRAPPERS[0])
            && !node.target.ends_with(WRAPPERS[1])
        {
            missing.entry(node.target.trim_start_matches("torch.ops.")).or_insert(name_of(node));
        }
    });
    let listed: Vec<_> =
        missing.iter().map(|(target, node)| format!("{} (at {node:?})", target.escape_debug())).collect();
    if !listed.is_empty() {
        refuse!(Unsupported, "unsupported operators: {}. run_decompositions() may replace them", listed.join("; "));
    }
    Ok(())
}

/// Whether a float that Python computes is cut to an integer or compared, so that its last bit can change a result by one.
fn decides_by_floats(graph: &Graph) -> bool {
    let (mut floats, mut decides) = (HashSet::new(), false);
    each_node(graph, &mut |node| {
        let arguments = || node.inputs.iter().map(|input| &input.arg);
        let takes_float = arguments().filter_map(Argument::name).any(|name| floats.contains(name));
        let name = operator(node).0.trim_start_matches("_operator.");
        if matches!(name, "math.trunc" | "torch.sym_int" | "arange" | "eq" | "ne" | "lt" | "le" | "gt" | "ge") {
            decides |= takes_float;
        } else if !node.target.starts_with("torch.ops.")
            && (takes_float
                || arguments().any(Argument::is_float)
                || matches!(name, "truediv" | "torch.sym_float" | "torch.sym_sqrt" | "torch._sym_sqrt"))
        {
            floats.insert(name_of(node));
        }
    });
    decides
}

/// Operators that run their subgraph once, in a mode that changes no more than its types.
const WRAPPERS: [&str; 2] = ["higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast"];

/// What all scopes of one import share.
pub(super) struct Import<'g> {
    pub tracer: &'g Tracer,
    /// What each of PyTorch's symbols stands for.
    meanings: HashMap<String, Dim>,
    /// The convolution behind a value, so that a batch norm can fold into its weights.
    pub convolutions: RefCell<HashMap<flowg_ir::trace::Id, Convolution<'g>>>,
    /// Whether any node writes in place. If none does, no view need know its storage.
    writes: bool,
    /// Whether it has an LSTM, whose last states PyTorch may record with one axis too many.
    has_lstm: bool,
    /// Whether any of its tensors has floats of 64 bits, or its own floats need them.
    pub has_f64: bool,
}

impl<'g> Import<'g> {
    pub(super) fn new(tracer: &'g Tracer, graph: &Graph, meanings: HashMap<String, Dim>) -> Rc<Self> {
        let (mut writes, mut has_lstm) = (false, false);
        each_node(graph, &mut |node| {
            (writes, has_lstm) = (writes || operator(node).1, has_lstm || operator(node).0 == "lstm")
        });
        let has_f64 =
            graph.tensor_values.values().any(|meta| meta.dtype() == Ok(DType::F64)) || decides_by_floats(graph);
        Rc::new(Self { tracer, meanings, convolutions: RefCell::default(), writes, has_lstm, has_f64 })
    }

    /// Takes margins not to be negative, as PyTorch's `words` demand.
    pub(super) fn guard(&self, margins: &[Dim], words: &str) -> Result<()> {
        require!(
            margins.iter().all(|margin| self.tracer.assume(margin)),
            "it was exported only for sizes with {words}"
        );
        Ok(())
    }

    /// Takes a condition on sizes to hold. Most that compute with fractions can be checked only for fixed sizes.
    pub(super) fn demand(&self, condition: &str, lookup: impl Fn(&str) -> Option<Dim>) -> Result<()> {
        let mut seen = Vec::new();
        let scale = |size: &Dim, factor| scaled_length(self.tracer, size, factor, DType::F64).ok();
        match sizes::condition(condition, |name| lookup(name).inspect(|dim| seen.push(dim.clone())), &scale) {
            Some(margins) => self.guard(&margins, condition),
            None if seen.iter().any(|dim| dim.as_const().is_none()) => {
                refuse!(Undetermined, "it holds only for sizes with {condition}")
            }
            None => refuse!(Unsupported, "it holds only where {condition}, which flowg cannot check; make that static"),
        }
    }

    /// Lowers a graph for one variable for each of its inputs that has a name, and gives those of its outputs.
    pub(super) fn run(
        self: &Rc<Self>,
        graph: &'g Graph,
        inputs: Vec<Rc<Variable<'g>>>,
    ) -> Result<Vec<Option<Rc<Variable<'g>>>>> {
        let names: Vec<_> = graph.inputs.iter().filter_map(Argument::name).collect();
        require!(names.len() == inputs.len(), "a graph of {} inputs is given {}", names.len(), inputs.len());
        let mut scope = Scope { import: self.clone(), graph, names: names.into_iter().zip(inputs).collect() };
        for node in &graph.nodes {
            self.tracer.set_origin(name_of(node));
            let outcome = scope.lower(node);
            let place = format_args!(
                "node {:?} ({})",
                name_of(node),
                node.target.trim_start_matches("torch.ops.").escape_debug()
            );
            // What a lowering says after a kept fault is about placeholders.
            self.tracer.check().and(outcome).map_err(|fault| fault.within(place))?;
        }
        graph.outputs.iter().map(|output| scope.variable(output)).collect()
    }
}

fn lowering(call: &Call<'_, '_>) -> Result<ops::Operator> {
    let takes_complex = call.arguments.iter().any(|given| given.item.is_complex());
    let is_complex = takes_complex || call.results.iter().flatten().any(|meta| meta.is_complex());
    let found = if is_complex { ops::find_complex(call.name) } else { ops::find(call.name) };
    let kind = if is_complex { "complex" } else { "real" };
    found.ok_or_else(|| Fault::Unsupported(format!("the operator is not supported for {kind} numbers")))
}

/// The names of one graph.
pub(super) struct Scope<'g> {
    pub import: Rc<Import<'g>>,
    graph: &'g Graph,
    names: HashMap<&'g str, Rc<Variable<'g>>>,
}

impl<'g> Scope<'g> {
    fn lookup(&self, name: &str) -> Result<Rc<Variable<'g>>> {
        self.names.get(name).cloned().ok_or_else(|| Fault::Malformed(format!("no input or node gives {name:?}")))
    }

    fn variable(&self, argument: &'g Argument) -> Result<Option<Rc<Variable<'g>>>> {
        match argument.name() {
            Some(name) => self.lookup(name).map(Some),
            None => Ok(self.item(argument)?.value().map(|number| Variable::new(number, true))),
        }
    }

    fn item(&self, argument: &'g Argument) -> Result<Item<'g>> {
        let tracer = self.import.tracer;
        let named = |name: &str| {
            let variable = self.lookup(name)?;
            variable.read().map(match self.meta(Some(name)) {
                Some(meta) if meta.is_complex() => Item::Complex,
                _ if variable.is_number => Item::Number,
                _ => Item::Tensor,
            })
        };
        let int = |value: &i64| Item::Number(tracer.literal(*value, DType::I64));
        let float = |value: &super::schema::Float| Ok(Item::Number(tracer.literal(value.value()?, DType::F64)));
        Ok(match argument {
            Argument::None(_) => Item::None,
            Argument::Tensor(tensor) => named(&tensor.name)?,
            Argument::Name(name) => named(name)?,
            Argument::Int(value) => int(value),
            Argument::Float(value) => float(value)?,
            Argument::Bool(value) => Item::Number(tracer.literal(*value, DType::Bool)),
            Argument::Text(text) => Item::Text(text),
            Argument::Graph(inner) => Item::Graph(&inner.graph),
            Argument::One(inner) => self.item(inner)?,
            Argument::Tensors(list) => Item::List(list.iter().map(|x| named(&x.name)).collect::<Result<_>>()?),
            Argument::Ints(list) => Item::List(list.iter().map(int).collect()),
            Argument::Floats(list) => Item::List(list.iter().map(float).collect::<Result<_>>()?),
            Argument::List(list) => Item::List(list.iter().map(|inner| self.item(inner)).collect::<Result<_>>()?),
            Argument::Other(_) => Item::Other,
        })
    }

    fn meta(&self, name: Option<&str>) -> Option<&'g TensorMeta> {
        self.graph.tensor_values.get(name?)
    }

    /// A result in the type that PyTorch found, whose fixed lengths it must have.
    fn typed(&self, value: Expr<'g>, meta: Option<&TensorMeta>) -> Result<Expr<'g>> {
        let Some(meta) = meta else { return Ok(value) };
        if self.import.has_lstm && meta.sizes.len() > value.rank() && !meta.is_complex() {
            return Ok(value.cast(meta.dtype()?));
        }
        let length =
            |(axis, size): (usize, &super::schema::Size)| size.fixed().map_or_else(|| value.dim(axis), Dim::from);
        let shape: Vec<_> =
            meta.sizes.iter().enumerate().map(length).chain(meta.is_complex().then(|| 2.into())).collect();
        Ok(value.fit(&shape).cast(meta.dtype()?))
    }

    fn wrap(&self, node: &'g Node) -> Result<Vec<Rc<Variable<'g>>>> {
        let mut arguments = node.inputs.iter().map(|input| &input.arg);
        let Some(Argument::Graph(inner)) = arguments.find(|argument| matches!(argument, Argument::Graph(_))) else {
            refuse!(Malformed, "it has no subgraph")
        };
        let inputs = arguments.filter_map(|argument| self.variable(argument).transpose()).collect::<Result<_>>()?;
        let or_nothing =
            |output: Option<_>| output.unwrap_or_else(|| Variable::new(self.import.tracer.placeholder(), true));
        Ok(self.import.run(&inner.graph, inputs)?.into_iter().map(or_nothing).collect())
    }

    fn call(&self, node: &'g Node, results: Vec<Option<&'g TensorMeta>>) -> Result<Vec<Rc<Variable<'g>>>> {
        let (name, in_place) = operator(node);
        let given = |input: &'g super::schema::NamedArgument| {
            let (name, was_read) = (&*input.name, IDLE.contains(&&*input.name).into());
            Ok(Given { name, item: self.item(&input.arg)?, meta: self.meta(input.arg.name()), was_read })
        };
        let arguments = node.inputs.iter().map(given).collect::<Result<_>>()?;
        let mut call = Call { tracer: self.import.tracer, scope: self, name, arguments, results };
        let operator = lowering(&call)?;
        let values = operator.lower(&call)?;
        call.tracer.check()?;
        if let Some(given) =
            call.arguments.iter().find(|given| !given.was_read.get() && !matches!(given.item, Item::None))
        {
            refuse!(Unsupported, "argument {:?} is not supported", given.name);
        }
        let typed = values.into_iter().zip(&call.results).map(|(value, meta)| self.typed(value, *meta));
        let values = typed.collect::<Result<Vec<_>>>()?;

        let first = node.inputs.first().and_then(|input| self.names.get(input.arg.name()?));
        match (first, operator.sharing(&call), &values[..]) {
            (Some(target), Sharing::Copies, &[value]) if in_place => {
                target.write(value.fit(&target.read()?.shape()));
                Ok(vec![target.clone()])
            }
            (_, Sharing::Opaquely, _) if self.import.writes => {
                let tensors = node.inputs.iter().map(|input| &input.arg).find(|argument| argument.name().is_some());
                let sources = tensors.into_iter().flat_map(Argument::names).flatten();
                let view = |(source, &value): (&str, &Expr<'g>)| {
                    let source = self.lookup(source)?;
                    let is_itself = name == "broadcast_tensors" && source.read()?.shape() == value.shape();
                    Ok(if is_itself { source } else { source.opaque_view(value) })
                };
                sources.zip(&values).map(view).collect()
            }
            (Some(source), sharing @ (Sharing::Views | Sharing::Perhaps | Sharing::Lazily), _)
                if self.import.writes =>
            {
                let kind = if call.at(0).is_complex() { Item::Complex } else { Item::Tensor };
                call.arguments[0].item = kind(source.positions());
                let view = |(&value, at): (&Expr<'g>, Expr<'g>)| {
                    source.view(value, at.fit(&value.shape()), sharing != Sharing::Views)
                };
                Ok(values.iter().zip(operator.lower(&call)?).map(view).collect())
            }
            _ => Ok(values
                .into_iter()
                .zip(&call.results)
                .map(|(value, meta)| Variable::new(value, meta.is_none()))
                .collect()),
        }
    }

    fn lower(&mut self, node: &'g Node) -> Result<()> {
        if operator(node).0 == "_assert_scalar"
            && let Some(name) = node.inputs.first().and_then(|input| input.arg.name())
            && let Some(expression) =
                self.graph.sym_bool_values.get(name).and_then(|condition| condition.as_expr.as_ref())
            && sizes::symbols(&expression.expr_str).all(|name| self.import.meanings.contains_key(name))
        {
            self.import.demand(&expression.expr_str, |name| self.import.meanings.get(name).cloned())?;
        }
        let names: Vec<_> = node.outputs.iter().flat_map(Argument::names).collect();
        let variables = match WRAPPERS.iter().any(|wrapper| node.target.ends_with(wrapper)) {
            true => self.wrap(node)?,
            false => self.call(node, names.iter().map(|name| self.meta(*name)).collect())?,
        };
        // A result that a lowering leaves out is refused only where it is used.
        self.names.extend(names.into_iter().zip(variables).filter_map(|(name, variable)| Some((name?, variable))));
        Ok(())
    }
}
