//! Branches, loops and assertions.

use flowg_ir::DType;

use super::{Call, Expr, Item, Operator, Result, many};
use crate::error::refuse;
use crate::torch::variable::Variable;

pub(super) const OPERATORS: &[Operator] = &[
    many("torch.ops.higher_order.cond", branch),
    many("torch.ops.higher_order.while_loop", repeat),
    many("_assert_scalar _assert_async", assertion),
    many("sym_constrain_range sym_constrain_range_for_size", range),
    // The walk has given the tensor the type that this speaks of.
    many("_assert_tensor_metadata", |c| {
        (0..c.arguments.len()).for_each(|index| _ = c.at(index));
        Ok(vec![])
    }),
];

fn assertion<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let message = if let Item::Text(message) = c.at(1) { message } else { "an assertion fails" };
    c.tracer.require(c.x().cast(DType::Bool), message);
    Ok(vec![])
}

fn range<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let least = c.optional("min").or_else(|| c.name.ends_with("_for_size").then(|| c.x().like(0)));
    let bounds = [least.map(|least| c.x().ge(least)), c.optional("max").map(|most| c.x().le(most))];
    bounds
        .into_iter()
        .flatten()
        .for_each(|holds| c.tracer.require(holds, "a number lies outside the range that was promised"));
    Ok(vec![])
}

fn values<'g>(c: &Call<'_, 'g>, index: usize) -> Vec<Expr<'g>> {
    if let Item::List(items) = c.at(index) { items.iter().filter_map(Item::value).collect() } else { vec![] }
}

fn run<'g>(c: &Call<'_, 'g>, index: usize, arguments: &[Expr<'g>]) -> Result<Vec<Expr<'g>>> {
    let Item::Graph(graph) = c.at(index) else { refuse!(Malformed, "argument {index} must be a graph") };
    let is_number =
        graph.inputs.iter().filter_map(|input| input.name()).map(|name| !graph.tensor_values.contains_key(name));
    let inputs = arguments.iter().zip(is_number.chain([false])).map(|(&x, is_number)| Variable::new(x, is_number));
    c.scope.import.run(graph, inputs.collect())?.into_iter().flatten().map(|output| output.read()).collect()
}

fn branch<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (condition, arguments) = (c.x().scalar().cast(DType::Bool), values(c, 3));
    (1..3).for_each(|index| _ = c.at(index));
    let side = |holds: bool| run(c, if holds { 1 } else { 2 }, &arguments);
    if condition.is_undetermined() { c.tracer.branch(condition, side) } else { side(condition.int()? != 0) }
}

fn repeat<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (first, fixed) = (values(c, 2), values(c, 3));
    let with_condition = |carried: &[Expr<'g>]| match run(c, 0, &[carried, &fixed].concat())?[..] {
        [holds] if carried.len() == first.len() => Ok([&[holds.scalar().cast(DType::Bool)], carried].concat()),
        _ => refuse!(Malformed, "its graphs must give one condition and {} values", first.len()),
    };
    let start = with_condition(&first)?;
    let iteration = || {
        let carried: Vec<_> = first.iter().map(|x| c.tracer.parameter(x.ty())).collect();
        let next = with_condition(&run(c, 1, &[&carried[..], &fixed].concat())?)?;
        Ok([carried, next])
    };
    c.tracer.repeat(iteration, |_| (start, 0.into()))
}
