//! ModernBERT (Warner et al., 2024): norms in front, rope, gated perceptrons, and layers that see only their neighbours.

use flowg_ir::trace::Expr;

use super::blocks::Blocks;

pub(super) fn forward<'t>(model: &Blocks<'_, 't>) -> Expr<'t> {
    let network = model.network;
    let [global, local] = network.rope_bases.map(|base| model.rotation(base));
    let mut x = model.norm("token_embd_norm", model.embed());
    for (index, &slides) in network.slides.iter().enumerate() {
        let layer = &format!("blk.{index}");
        // The embedding's norm serves the first layer.
        let normed = if index == 0 { x } else { model.norm(&format!("{layer}.attn_norm"), x) };
        let (rotation, reach) = if slides { (local, Some(network.reach)) } else { (global, None) };
        x = x + model.attend(layer, normed, Some(rotation), reach);
        x = x + model.gated(layer, model.norm(&format!("{layer}.ffn_norm"), x));
    }
    model.norm("output_norm", x)
}
