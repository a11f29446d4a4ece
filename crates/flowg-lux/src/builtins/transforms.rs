//! Derivatives, batches, and the weights of a model as values.

use std::rc::Rc;

use super::{Builtin, builtin};
use crate::eval::{Derived, Evaluator, Model};
use crate::fault::Result;
use crate::value::Val;

pub(super) const ALL: &[Builtin] = &[
    builtin("vjp(function, x, cotangent)", |e, x| e.vjp(&x[0], &x[1], &x[2])),
    builtin("jvp(function, x, tangent)", |e, x| e.jvp(&x[0], &x[1], &x[2])),
    builtin("_vectorized(function, rows)", |e, x| e.vectorized(&x[0], &x[1])),
    builtin("_wrapped(function, by, rule)", |_, x| Ok(Derived::wrapped(x[0].clone(), x[1].clone(), x[2].clone()))),
    builtin("_derivative_order()", |e, _| Ok(Val::int(e.derivatives.len()))),
    builtin("_is_in_map()", |e, _| Ok(Val::Bool(e.maps > 0))),
    builtin("_varies(x)", |e, x| Ok(Val::Bool(e.varies(&x[0])))),
    builtin("_zeros_of(function, x)", |e, x| e.zeros_of(&x[0], &x[1])),
    builtin("_on_device(x)", |e, x| e.on_device(&x[0])),
    builtin("weights(model)", |e, x| e.weights(model(e, &x[0])?)),
    builtin("with_weights(model, weights)", |e, x| e.with_weights(model(e, &x[0])?, &x[1])),
];

fn model<'v>(e: &Evaluator, value: &'v Val) -> Result<&'v Rc<Model>> {
    if let Val::Model(model) = value { Ok(model) } else { Err(e.expected("an imported model", value)) }
}
