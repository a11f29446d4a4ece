//! Nomic's BERT (Nussbaum et al., 2024): BERT with rope and gated perceptrons. Its second version has plain perceptrons,
//! and a mixture of them in some layers.

use flowg_ir::trace::Expr;
use flowg_ir::{Dim, ExpertMatMul, Op};

use super::blocks::Blocks;
use super::{Experts, Network};

pub(super) fn forward<'t>(model: &Blocks<'_, 't>) -> Expr<'t> {
    let rotation = model.rotation(model.network.rope_bases[0]);
    let x = model.norm("token_embd_norm", model.embed_with_types());
    model.post_norm_stack(x, Some(rotation), |index, layer, x| match model.network.experts {
        None => model.gated(layer, x),
        Some(experts) if index % experts.period == 1 => {
            mixture(model, layer, x.merge(0..2), experts).reshape(x.shape())
        }
        Some(_) => model.perceptron(layer, x),
    })
}

/// The experts that the router scores highest for each row, weighted by their part in the softmax of all.
fn mixture<'t>(model: &Blocks<'_, 't>, layer: &str, x: Expr<'t>, Experts { count, used, .. }: Experts) -> Expr<'t> {
    let &Network { width, hidden, activation, .. } = model.network;
    let shares = model.w.linear(&format!("{layer}.ffn_gate_inp"), x, count).softmax(1);
    let chosen = shares.argsort(1, true).slice(1, 0, used);
    let expert = |name: &str, x: Expr<'t>, [outputs, inputs]: [usize; 2]| {
        let weights = model.w.stored(x.tracer, &format!("{layer}.{name}_exps.weight"), &[count, outputs, inputs]);
        x.tracer.push(Op::ExpertMatMul(ExpertMatMul::default().precision(model.precision)), &[x, weights, chosen])
    };
    let copies = x.unsqueeze(1).broadcast([x.dim(0), Dim::from(used), Dim::from(width)]);
    let outputs = expert("ffn_down", activation(expert("ffn_up", copies, [hidden, width])), [width, hidden]);
    (outputs * shares.gather(&chosen.coordinates(1)).unsqueeze(2)).sum(1)
}
