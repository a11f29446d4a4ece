//! The inputs that a caller gives, the symbols in their shapes, and the names of the outputs.

use std::collections::{HashMap, HashSet};

use flowg_ir::{DType, Dim, Symbol, Type};
use serde_json::Value;

use super::schema::{Argument, InputSpec, Program, Size};
use super::sizes;
use crate::error::{refuse, require};
use flowg_ir::trace::Result;

pub(super) struct Ports {
    pub inputs: Vec<(String, Type)>,
    pub symbols: Vec<Symbol>,
    /// What each of PyTorch's symbols stands for.
    pub meanings: HashMap<String, Dim>,
    /// What derived dimensions need not to be negative, each with words for it.
    pub guards: Vec<(Dim, String)>,
}

impl Ports {
    /// A symbol named after the axis that it first is. PyTorch traces for 2 or more, and then lets 1 pass too.
    fn symbol(&mut self, program: &Program, text: &str, input: &str, axis: usize) -> Result<Dim> {
        let range = program.range_constraints.get(text);
        let least = range.and_then(|range| range.min_val).map_or(0, |least| if least == 2 { 1 } else { least.max(0) });
        let mut name = format!("{}_{axis}", input.replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
        if !name.starts_with(|c: char| c.is_ascii_alphabetic()) {
            name.insert_str(0, "dim");
        }
        self.symbols.push(Symbol::new(&name, least, range.and_then(|range| range.max_val))?);
        Ok(Dim::symbol(&name))
    }

    /// The length of an axis, once all symbols that are whole axes are known.
    fn length(&mut self, program: &Program, text: &str, input: &str, axis: usize) -> Result<Dim> {
        let (placeholder, mut unknown) = (Dim::symbol("_"), Vec::new());
        let known = |name: &str| self.meanings.get(name).cloned();
        let or_placeholder =
            |name: &str| known(name).or_else(|| Some(placeholder.clone()).inspect(|_| unknown.push(name.to_owned())));
        let Some(dim) = sizes::size(text, or_placeholder) else { refuse!(Unsupported, "its length is {text}") };
        let [root] = &unknown[..] else {
            require!(unknown.is_empty(), "no input gives the symbols in {text}");
            return Ok(dim);
        };
        // A derived dimension is a multiple of its root, plus a number.
        let at = |value: i64| dim.substitute(|name| (name == "_").then(|| value.into()));
        let (offset, factor) = (at(0), at(1) - at(0));
        require!(factor.as_const() > Some(0) && dim == &placeholder * &factor + &offset, "no input gives {root}");
        let length = self.symbol(program, "", input, axis)?;
        let meaning = (&length - &offset).floor_div(&factor);
        let range = program.range_constraints.get(root);
        let above = range.and_then(|range| range.min_val).filter(|&least| least > 2).map(|least| &meaning - least);
        let below = range.and_then(|range| range.max_val).map(|most| Dim::from(most) - &meaning);
        let words = format!("{length} = {factor} * n + {offset}, for an n within its bounds");
        let margins = [&meaning * factor + offset - &length].into_iter().chain(above).chain(below);
        self.guards.extend(margins.map(|margin| (margin, words.clone())));
        self.meanings.insert(root.clone(), meaning);
        Ok(length)
    }

    pub(super) fn of(program: &Program) -> Result<Self> {
        let (graph, specs) = (&program.graph_module.graph, &program.graph_module.signature.input_specs);
        require!(specs.len() == graph.inputs.len(), "its signature does not list its {} inputs", graph.inputs.len());
        let given = graph.inputs.iter().zip(specs).filter(|(_, spec)| matches!(spec, InputSpec::UserInput(_)));
        let given: Vec<_> = given.filter_map(|(input, _)| Some((input, input.name()?))).collect();
        let mut ports = Self { inputs: vec![], symbols: vec![], meanings: HashMap::new(), guards: vec![] };
        for (name, meta) in given.iter().filter_map(|(_, name)| graph.tensor_values.get_key_value(*name)) {
            for (axis, size) in meta.sizes.iter().enumerate() {
                if let Size::Free(expression) = size
                    && let Some((symbol, _)) =
                        expression.expr_str.strip_prefix("Symbol('").and_then(|rest| rest.split_once('\''))
                    && !ports.meanings.contains_key(symbol)
                {
                    let dim = ports.symbol(program, symbol, name, axis)?;
                    ports.meanings.insert(symbol.into(), dim);
                }
            }
        }
        for (input, name) in given {
            let mut ty = || match (input, graph.tensor_values.get(name)) {
                (Argument::Tensor(_), Some(meta)) => {
                    let length = |(axis, size): (usize, &Size)| match size {
                        Size::Fixed(length) => Ok(Dim::from(*length)),
                        Size::Free(expression) => ports.length(program, &expression.expr_str, name, axis),
                    };
                    let shape = meta.sizes.iter().enumerate().map(length).collect::<Result<Vec<_>>>()?;
                    Ok(Type::new(meta.dtype()?, shape.into_iter().chain(meta.is_complex().then(|| 2.into()))))
                }
                (Argument::One(_), None) => Ok(Type::scalar(DType::I64)),
                _ => refuse!(Malformed, "it has no type"),
            };
            let ty = ty().map_err(|fault| fault.within(format_args!("input {name:?}")))?;
            ports.inputs.push((name.into(), ty));
        }
        Ok(ports)
    }

    /// The length that a guard calls `INPUT.AXIS`. A strict export numbers its arguments, and has no names for them.
    pub(super) fn axis(&self, program: &Program, path: &str) -> Option<Dim> {
        let (input, axis) = path.rsplit_once('.')?;
        let numbered = || {
            let specs = program.graph_module.graph.inputs.iter().zip(&program.graph_module.signature.input_specs);
            let mut arguments = specs.filter(|(_, spec)| !matches!(spec, InputSpec::Parameter(_)));
            arguments.nth(input.strip_prefix("flat_args_")?.parse().ok()?)?.0.name()
        };
        // `L['kwargs']['mask']` is the input `mask`.
        let mut names = [Some(input), numbered(), input.strip_prefix("kwargs_")].into_iter().flatten();
        let (_, ty) = names.find_map(|name| self.inputs.iter().find(|(own, _)| own == name))?;
        ty.shape().get(axis.parse::<usize>().ok()?).cloned()
    }
}

/// The keys of a node of PyTorch's tree of results, if it is a dictionary, a named tuple or a data class.
fn keys(program: &Program, node: &Value) -> Option<Vec<String>> {
    let context = node["context"].as_str()?;
    if node["type"] == "collections.namedtuple" {
        return Some(program.graph_module.treespec_namedtuple_fields.get(context)?.field_names.clone());
    }
    let listed: Vec<Value> = serde_json::from_str(context).ok()?;
    // A data class lists the fields that it has, and then those that are `None`.
    let listed = listed.first().and_then(Value::as_array).unwrap_or(&listed);
    Some(listed.iter().map(|key| key.as_str().map_or_else(|| key.to_string(), String::from)).collect())
}

/// Adds the way to each result under a node, with dots between its steps. One with no key in it is `None`.
fn add_paths(program: &Program, node: &Value, path: &[&str], has_key: bool, paths: &mut Vec<Option<String>>) {
    if node["type"].is_null() {
        return paths.push(has_key.then(|| path.join(".")));
    }
    let children = node["children_spec"].as_array().map_or(&[][..], Vec::as_slice);
    let keys = keys(program, node).filter(|keys| keys.len() == children.len());
    for (index, child) in children.iter().enumerate() {
        let step = keys.as_ref().map_or_else(|| index.to_string(), |keys| keys[index].clone());
        add_paths(program, child, &[path, &[&step]].concat(), has_key || keys.is_some(), paths);
    }
}

/// The name of each result: the keys and indices that lead to it, or `output_N` if there are only indices.
pub(super) fn output_names(program: &Program, count: usize) -> Vec<String> {
    let numbered = |index: usize| format!("output_{index}");
    let named = || {
        let signature = program.graph_module.module_call_graph.first()?.signature.as_ref()?;
        let (spec, mut paths) = (serde_json::from_str::<Value>(&signature.out_spec).ok()?, Vec::new());
        add_paths(program, &spec[1], &[], false, &mut paths);
        let names = paths.into_iter().enumerate().map(|(index, path)| path.unwrap_or_else(|| numbered(index)));
        Some(Vec::from_iter(names))
            .filter(|names| names.len() == count && HashSet::<_>::from_iter(names).len() == count)
    };
    named().unwrap_or_else(|| (0..count).map(numbered).collect())
}
