//! BERT (Devlin et al., 2018), with RoBERTa and XLM-RoBERTa, which only count positions otherwise.

use flowg_ir::trace::Expr;
use flowg_ir::{DType, ReduceOp};

use super::blocks::Blocks;

pub(super) fn forward<'t>(model: &Blocks<'_, 't>) -> Expr<'t> {
    let positions = match model.network.padding.map(|padding| padding as i32) {
        None => model.tokens.positions(1),
        Some(padding) => {
            let counts = model.tokens.ne(padding).cast(DType::I32);
            counts.scan(ReduceOp::Sum, 1) * counts + padding
        }
    };
    let x = model.embed_with_types() + model.look_up("position_embd", model.network.positions, positions);
    model.post_norm_stack(model.norm("token_embd_norm", x), None, |_, layer, x| model.perceptron(layer, x))
}
